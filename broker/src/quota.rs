//! What a task holds and has done, against what it may. All its mounts draw on one meter, and
//! a delegate draws on its parent's too.

use std::ops::{Add, Sub};
use std::sync::Arc;
use std::time::{Duration, Instant};

use leasefs_schema::Quota;
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::error::{FsError, FsResult};

pub const MAX_FILE_BYTES: u64 = 1 << 44;
/// A task that has been quiet may do this much time's worth of operations at once.
const BURST: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub bytes: u64,
    pub files: u64,
    pub read_bytes: u64,
    pub deletions: u64,
}

impl Usage {
    pub fn bytes(bytes: u64) -> Self {
        Self { bytes, ..Self::default() }
    }

    /// One file of this length.
    pub fn file(bytes: u64) -> Self {
        Self { bytes, files: 1, ..Self::default() }
    }

    pub fn read(read_bytes: u64) -> Self {
        Self { read_bytes, ..Self::default() }
    }

    pub fn deletions(deletions: usize) -> Self {
        Self { deletions: deletions as u64, ..Self::default() }
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            bytes: with(self.bytes, other.bytes),
            files: with(self.files, other.files),
            read_bytes: with(self.read_bytes, other.read_bytes),
            deletions: with(self.deletions, other.deletions),
        }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

pub struct Meter {
    pub quota: Quota,
    pub limit: Usage,
    used: Mutex<Usage>,
    /// When the operations so far will have been paid for.
    paid_until: Mutex<Instant>,
    outer: Option<Arc<Self>>,
}

/// Room set aside for a change that is under way, so that another mount cannot take it.
pub struct Reservation(Arc<Meter>, Usage);

impl Meter {
    /// `spent` is what commits have used up for good. `outer` has counted that already.
    pub fn new(quota: Quota, spent: Usage, outer: Option<Arc<Self>>) -> Arc<Self> {
        let (read_bytes, deletions) =
            (quota.read_bytes.map_or(u64::MAX, |size| size.0), quota.deletions.unwrap_or(u64::MAX));
        let limit = Usage { bytes: quota.bytes.0, files: quota.files, read_bytes, deletions };
        Arc::new(Self { quota, limit, used: spent.into(), paid_until: Instant::now().into(), outer })
    }

    fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |meter| meter.outer.as_deref())
    }

    pub fn used(&self) -> Usage {
        *self.used.lock()
    }

    pub fn free(&self) -> Usage {
        self.chain().fold(self.limit, |free, meter| free.combine(meter.limit - meter.used(), u64::min))
    }

    pub fn reserve(self: &Arc<Self>, growth: Usage) -> FsResult<Reservation> {
        self.take(growth).map(|()| Reservation(self.clone(), growth))
    }

    fn take(&self, growth: Usage) -> FsResult<()> {
        let mut used = self.used.lock();
        // A task that is over one limit may still do what adds nothing to that one.
        if (*used + growth - self.limit).combine(growth, u64::min) != Usage::default() {
            return Err(FsError::Quota);
        }
        self.outer.iter().try_for_each(|outer| outer.take(growth))?;
        *used = *used + growth;
        Ok(())
    }

    /// Reserves what a file of length `size` needs to reach `end`.
    pub fn reserve_growth(self: &Arc<Self>, size: u64, end: u64) -> FsResult<Reservation> {
        if end > size && self.quota.file_bytes.is_some_and(|most| end > most.0) {
            return Err(Errno::FBIG.into());
        }
        self.reserve(Usage::bytes(end.saturating_sub(size)))
    }

    pub fn replace(&self, before: Usage, after: Usage) {
        for meter in self.chain().take_while(|_| before != after) {
            let mut used = meter.used.lock();
            *used = *used + after - before;
        }
    }

    /// Counts one operation. Returns when it may run, if its rate is limited.
    pub fn schedule_operation(&self) -> Option<Instant> {
        let turn = |meter: &Self| {
            let cost = Duration::from_secs(1) / meter.quota.operations_per_second?.get();
            let mut paid_until = meter.paid_until.lock();
            let start = (*paid_until).max(Instant::now());
            *paid_until = start + cost;
            start.checked_sub(BURST)
        };
        self.chain().filter_map(turn).max()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.replace(self.1, Usage::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operations_beyond_the_burst_are_spaced_at_the_rate() {
        let start = Instant::now();
        let meter =
            Meter::new(Quota { operations_per_second: 10.try_into().ok(), ..Quota::default() }, Usage::default(), None);
        let last = (0..=1000).filter_map(|_| meter.schedule_operation()).max().unwrap();
        assert_eq!((last + BURST - start).as_secs(), 100);
    }
}
