//! One mount's part of the record. It says each thing once, and counts a flood.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_128;

use super::{Audit, Entry, Kind};
use crate::error::{FsError, FsResult};

/// So many distinct refusals are recorded for a mount. The rest, and all repeats, are counted.
const MAX_REFUSALS: u64 = 1000;

pub struct Trail {
    audit: Arc<Audit>,
    task: String,
    agent: String,
    /// The process whose request is being served.
    pub pid: Option<u32>,
    /// A task that needs more lines than this is refused, so that it cannot fill the disk.
    max_lines: usize,
    said: RefCell<FxHashSet<u128>>,
    /// Refusals with a line of their own, and those without.
    refusals: Cell<(u64, u64)>,
}

impl Trail {
    pub fn new(audit: Arc<Audit>, task: &str, agent: &str, max_files: u64) -> Self {
        let max_lines = max_files.saturating_mul(4).saturating_add(1_000_000) as usize;
        Self {
            audit,
            task: task.into(),
            agent: agent.into(),
            pid: None,
            max_lines,
            said: Default::default(),
            refusals: Default::default(),
        }
    }

    /// Call it before the access, which must not happen if this fails.
    pub fn access(&self, entry: Entry) -> FsResult<()> {
        let (key, mut said) = (key_of(&entry), self.said.borrow_mut());
        if !said.contains(&key) {
            if said.len() >= self.max_lines {
                return Err(FsError::Quota);
            }
            self.write(entry)?;
            said.insert(key);
        }
        Ok(())
    }

    /// Says whether it got a record of its own.
    pub fn refusal(&self, entry: Entry) -> bool {
        let (written, counted) = self.refusals.get();
        if written < MAX_REFUSALS && self.said.borrow_mut().insert(key_of(&entry)) && self.write(entry).is_ok() {
            self.refusals.set((written + 1, counted));
            return true;
        }
        self.refusals.set((written, counted + 1));
        // So that a crash loses at most half of the count.
        if counted + 1 >= 1024 && (counted + 1).is_power_of_two() {
            self.report_count();
        }
        false
    }

    pub fn report_count(&self) {
        if let (_, count @ 1..) = self.refusals.get() {
            let entry =
                Entry::new(Kind::Refusal, "more").with_detail("repeats and further refusals on this mount, in all");
            // They were refused either way.
            self.write(Entry { count: Some(count), pid: None, ..entry }).ok();
        }
    }

    /// After a commit, the same change is news again.
    pub fn start_afresh(&mut self) {
        self.said.get_mut().clear();
    }

    fn write(&self, entry: Entry) -> std::io::Result<()> {
        self.audit
            .record(Entry { pid: self.pid.filter(|_| entry.count.is_none()), ..entry }.of(&self.task, &self.agent))
    }
}

fn key_of(entry: &Entry) -> u128 {
    let parts = [
        &[entry.kind as u8][..],
        entry.action.as_bytes(),
        entry.path.as_bytes(),
        entry.to.as_bytes(),
        entry.rule.as_bytes(),
        &entry.exact.concat(),
    ];
    xxh3_128(&parts.join(&0))
}
