//! Orders the commits of all hosts to one store.

use std::io;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Fleet, decode, encode};
use crate::disk::random_hex;
use crate::error::{Error, Result};

const LOOK_INTERVAL: Duration = Duration::from_millis(10);

/// The sole right to write to some stores. It ends with the lease under which it was taken.
pub struct Turn<'a> {
    fleet: &'a Fleet,
    key: Option<String>,
    lease: i64,
    /// A later turn at any of its stores has a higher one.
    pub number: i64,
}

pub fn overlap(a: &[String], b: &[String]) -> bool {
    a.iter().any(|a| b.iter().any(|b| Path::new(a).starts_with(b) || Path::new(b).starts_with(a)))
}

impl Fleet {
    /// Waits for all earlier turns at these stores, or above or under them.
    pub fn take_turn(&self, stores: &[String]) -> Result<Turn<'_>> {
        self.check_is_in_touch()?;
        let shared: Vec<_> = stores.iter().filter(|store| Self::shares(store.as_ref())).cloned().collect();
        let mut turn = Turn { fleet: self, key: None, lease: self.lease.load(Ordering::SeqCst), number: 0 };
        if shared.is_empty() {
            return Ok(turn);
        }
        let key = turn.key.insert(format!("turns/{}", random_hex()));
        let own = self.etcd.run_if(key, 0, vec![self.etcd.put(&*key, encode(&shared), turn.lease)])?;
        turn.number = own.map_or(0, |own| own.created);
        loop {
            let mut is_first = true;
            for earlier in self.etcd.list("turns/")?.iter().filter(|other| other.created < turn.number) {
                is_first &= !overlap(&decode::<Vec<_>>(earlier)?, &shared);
            }
            turn.time_left().map_err(|error| Error::Fleet(error.to_string()))?;
            if is_first {
                return Ok(turn);
            }
            std::thread::sleep(LOOK_INTERVAL);
        }
    }
}

impl Turn<'_> {
    /// For how long nobody else can have a turn, whatever happens to this broker.
    pub fn time_left(&self) -> io::Result<Duration> {
        let left = self.fleet.contact.left();
        if left.is_zero() || self.fleet.lease.load(Ordering::SeqCst) != self.lease {
            return Err(io::Error::other("this broker lost touch with its fleet, and with that its turn to commit"));
        }
        Ok(left)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Some(key) = &self.key else { return };
        // One that stayed would bar the store for as long as the lease is renewed.
        if self.time_left().is_err() || self.fleet.etcd.run(vec![self.fleet.etcd.delete(key)]).is_err() {
            self.fleet.stale_turns.lock().push(key.clone());
        }
    }
}
