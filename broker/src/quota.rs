//! What a task holds, against what it may hold. All its mounts draw on one meter.

use std::ops::{Add, Sub};
use std::sync::Arc;

use leasefs_schema::Quota;
use parking_lot::Mutex;

use crate::error::{FsError, FsResult};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub bytes: u64,
    pub files: u64,
}

impl Usage {
    pub fn bytes(bytes: u64) -> Self {
        Self { bytes, files: 0 }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_add(other.bytes), files: self.files.saturating_add(other.files) }
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_sub(other.bytes), files: self.files.saturating_sub(other.files) }
    }
}

pub struct Meter {
    pub limit: Usage,
    used: Mutex<Usage>,
}

/// Room set aside for a change that is under way, so that another mount cannot take it.
pub struct Reservation(Arc<Meter>, Usage);

impl Meter {
    pub fn new(quota: Quota) -> Arc<Self> {
        Arc::new(Self { limit: Usage { bytes: quota.bytes.0, files: quota.files }, used: Mutex::default() })
    }

    pub fn used(&self) -> Usage {
        *self.used.lock()
    }

    pub fn reserve(self: &Arc<Self>, growth: Usage) -> FsResult<Reservation> {
        let mut used = self.used.lock();
        let excess = *used + growth - self.limit;
        if (growth.bytes > 0 && excess.bytes > 0) || (growth.files > 0 && excess.files > 0) {
            return Err(FsError::Quota);
        }
        *used = *used + growth;
        Ok(Reservation(self.clone(), growth))
    }

    pub fn replace(&self, before: Usage, after: Usage) {
        if before != after {
            let mut used = self.used.lock();
            *used = *used + after - before;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.replace(self.1, Usage::default());
    }
}
