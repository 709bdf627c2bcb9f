//! How far a task's commit has come.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub struct Progress {
    /// Files, then bytes.
    done: [AtomicU64; 2],
    total: [AtomicU64; 2],
}

impl Progress {
    pub fn start(&self, files: u64, bytes: u64) {
        for (counter, value) in self.done.iter().chain(&self.total).zip([0, 0, files, bytes]) {
            counter.store(value, Ordering::Relaxed);
        }
    }

    pub fn advance(&self, files: u64, bytes: u64) {
        self.done[0].fetch_add(files, Ordering::Relaxed);
        self.done[1].fetch_add(bytes, Ordering::Relaxed);
    }

    /// Files and bytes: done, then in all.
    pub fn read(&self) -> [[u64; 2]; 2] {
        [&self.done, &self.total].map(|counters| counters.each_ref().map(|counter| counter.load(Ordering::Relaxed)))
    }
}
