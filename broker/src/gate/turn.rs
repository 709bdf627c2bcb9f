//! One commit at a time to a store: on this host, and in its fleet.

use std::sync::Arc;

use leasefs_schema::Mount;

use crate::error::{Doing, Result};
use crate::fleet::{self, Fleet};
use crate::reservations::{Reservation, Reservations};

pub struct Turns {
    stores: Reservations,
    fleet: Option<Arc<Fleet>>,
}

/// Keeps other commits out of some stores.
pub struct Turn<'a> {
    /// Keeps those of other hosts out too. It ends first.
    in_fleet: Option<fleet::Turn<'a>>,
    here: Reservation<'a>,
}

impl Turns {
    pub fn new(fleet: Option<Arc<Fleet>>) -> Self {
        Self { stores: Reservations::default(), fleet }
    }

    pub fn take_here(&self, mounts: &[Mount]) -> Turn<'_> {
        Turn { in_fleet: None, here: self.stores.take(mounts.iter().map(|mount| mount.store.clone()).collect()) }
    }

    pub fn take(&self, mounts: &[Mount]) -> Result<Turn<'_>> {
        let mut turn = self.take_here(mounts);
        turn.in_fleet = self.fleet.as_ref().map(|fleet| fleet.take_turn(&turn.here.names)).transpose()?;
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
