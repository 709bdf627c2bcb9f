//! Whether a task has access right now. Every file operation asks.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use leasefs_schema::TaskName;

use crate::time::{format_ms, now_ms};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ended {
    Expired { at_ms: u64 },
    Revoked,
}

impl Ended {
    /// What happened and what to do, for a person.
    pub fn explain(self, task: &TaskName) -> String {
        match self {
            Self::Expired { at_ms } => format!(
                "the token for task {task} expired at {}\n\
                 Its work is kept. `leasefs run --name {task}` or `leasefs grant --name {task}` goes on with it.",
                format_ms(at_ms)
            ),
            Self::Revoked => format!(
                "task {task} was revoked\nIts work is kept: `leasefs diff {task}` shows it, and `leasefs discard {task}` deletes it."
            ),
        }
    }
}

pub struct Lease {
    expires_ms: AtomicU64,
    revoked: AtomicBool,
}

impl Lease {
    pub fn new(expires_ms: u64, revoked: bool) -> Self {
        Self { expires_ms: expires_ms.into(), revoked: revoked.into() }
    }

    pub fn check(&self) -> Result<(), Ended> {
        match self.expires_ms() {
            _ if self.revoked.load(Ordering::SeqCst) => Err(Ended::Revoked),
            at_ms if now_ms() >= at_ms => Err(Ended::Expired { at_ms }),
            _ => Ok(()),
        }
    }

    pub fn expires_ms(&self) -> u64 {
        self.expires_ms.load(Ordering::SeqCst)
    }

    pub fn extend_to(&self, expires_ms: u64) {
        self.expires_ms.store(expires_ms, Ordering::SeqCst);
    }

    pub fn revoke(&self) {
        self.revoked.store(true, Ordering::SeqCst);
    }
}
