//! Orders the commits of all hosts to one store.

use std::io;
use std::time::{Duration, Instant};

use super::{Fleet, decode, encode};
use crate::disk::random_hex;
use crate::error::{Error, Result};
use crate::reservations::any_overlap;

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// The sole right to write to some stores. It ends with the tenure in which it was taken.
pub struct Turn<'a> {
    fleet: &'a Fleet,
    key: Option<String>,
    tenure: i64,
    /// A later turn at any of its stores has a higher one.
    pub number: i64,
}

impl Fleet {
    /// A turn of this broker's that nobody uses would bar its stores for as long as the tenure lasts.
    pub(super) fn sweep_turns(&self) -> Result<()> {
        // The writes of a broker that has crashed may still be on their way.
        if self.started.elapsed() < self.lease_time {
            return Ok(());
        }
        let mut own = self.etcd.list(format!("turns/{}/", self.id))?;
        own.retain(|turn| self.turns.lock().iter().all(|key| key.as_bytes() != turn.key));
        own.iter().try_for_each(|turn| self.etcd.run(vec![self.etcd.delete(&turn.key)]).map(drop))
    }

    /// Waits for all earlier turns at these stores, or above or under them.
    pub fn take_turn(&self, stores: &[String]) -> Result<Turn<'_>> {
        self.check_is_in_touch()?;
        let shared: Vec<_> = stores.iter().filter(|store| Self::shares(store.as_ref())).cloned().collect();
        let mut turn = Turn { fleet: self, key: None, tenure: self.held.lock().tenure, number: 0 };
        if shared.is_empty() {
            return Ok(turn);
        }
        let key = turn.key.insert(format!("turns/{}/{}", self.id, random_hex()));
        self.turns.lock().push(key.clone());
        let own = self.etcd.run_if(key, 0, vec![self.etcd.put(&*key, encode(&shared), 0)])?;
        turn.number = own.map_or(0, |own| own.created);
        let start = Instant::now();
        loop {
            let ahead = self.turns_before(turn.number, &shared)?;
            turn.time_left().map_err(|error| Error::Fleet(error.to_string()))?;
            if ahead == 0 {
                return Ok(turn);
            }
            // Only the next in line, behind a short commit, gains by looking often.
            std::thread::sleep((SHORTEST_PAUSE * ahead).max(start.elapsed() / 20).min(LONGEST_PAUSE));
        }
    }

    fn turns_before(&self, number: i64, stores: &[String]) -> Result<u32> {
        let mut earlier = Vec::new();
        for turn in self.etcd.list("turns/")?.into_iter().filter(|turn| turn.created < number) {
            earlier.extend(any_overlap(&decode::<Vec<_>>(&turn)?, stores).then_some(turn.key));
        }
        if !earlier.is_empty() {
            let standing = self.standing()?;
            earlier.retain(|key| standing.keys().any(|broker| key.starts_with(format!("turns/{broker}/").as_bytes())));
        }
        Ok(earlier.len() as u32)
    }
}

impl Turn<'_> {
    /// For how long nobody else can have a turn, whatever happens to this broker.
    pub fn time_left(&self) -> io::Result<Duration> {
        let left = self.fleet.contact.left();
        if left.is_zero() || self.fleet.held.lock().tenure != self.tenure {
            return Err(io::Error::other("this broker lost touch with its fleet, and with that its turn to commit"));
        }
        Ok(left)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Some(key) = &self.key else { return };
        self.fleet.turns.lock().retain(|other| other != key);
        // The next renewal sweeps up one that stays.
        self.time_left().is_ok().then(|| self.fleet.etcd.run(vec![self.fleet.etcd.delete(key)]));
    }
}
