//! One commit at a time to a store: on this host, and in its fleet.

use std::sync::Arc;

use leasefs_schema::Mount;
use parking_lot::{Condvar, Mutex};

use crate::error::{Doing, Result};
use crate::fleet::{self, Fleet};

pub struct Turns {
    /// The stores that a commit is writing to.
    busy_stores: Mutex<Vec<String>>,
    store_freed: Condvar,
    fleet: Option<Arc<Fleet>>,
}

/// Keeps other commits out of some stores.
pub struct Turn<'a> {
    turns: &'a Turns,
    stores: Vec<String>,
    /// Keeps those of other hosts out too.
    in_fleet: Option<fleet::Turn<'a>>,
}

impl Turns {
    pub fn new(fleet: Option<Arc<Fleet>>) -> Self {
        Self { busy_stores: Mutex::default(), store_freed: Condvar::new(), fleet }
    }

    pub fn take_here(&self, mounts: &[Mount]) -> Turn<'_> {
        let stores: Vec<String> = mounts.iter().map(|mount| mount.store.clone()).collect();
        let mut busy = self.busy_stores.lock();
        self.store_freed.wait_while(&mut busy, |busy| fleet::overlap(busy, &stores));
        busy.extend(stores.iter().cloned());
        Turn { turns: self, stores, in_fleet: None }
    }

    pub fn take(&self, mounts: &[Mount]) -> Result<Turn<'_>> {
        let mut turn = self.take_here(mounts);
        turn.in_fleet = self.fleet.as_ref().map(|fleet| fleet.take_turn(&turn.stores)).transpose()?;
        Ok(turn)
    }
}

impl Turn<'_> {
    pub fn fencing_number(&self) -> Option<i64> {
        self.in_fleet.as_ref().map(|turn| turn.number).filter(|&number| number > 0)
    }

    pub fn time_left(&self) -> std::io::Result<Option<std::time::Duration>> {
        self.in_fleet.as_ref().map(fleet::Turn::time_left).transpose()
    }

    /// Call it just before the first write.
    pub fn check(&self) -> Result<()> {
        self.time_left().map(drop).doing(|| "commit, so nothing was changed".into())
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.in_fleet = None;
        self.turns.busy_stores.lock().retain(|store| !self.stores.contains(store));
        self.turns.store_freed.notify_all();
    }
}
