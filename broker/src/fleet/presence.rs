//! Which brokers may be giving access.
//!
//! etcd can end a lease early: a leader that has stalled revokes all of them when it wakes. So a
//! broker's *tenure* is a key under no lease. It ends when the broker gives it up, or when another
//! has seen the broker without a lease for as long as a renewal is good.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use leasefs_proto::etcd::Pair;

use super::{Fleet, decode, encode, last_part};
use crate::error::{Error, Result};
use crate::lease::{Deadline, Moment};

/// A broker counts a renewal as spent this much before the others do.
const MARGIN: Duration = Duration::from_millis(500);

/// What this broker holds in etcd. Each is 0 while it has none.
#[derive(Clone, Copy, Default)]
pub(super) struct Held {
    lease: i64,
    /// The revision at which its tenure began. A new lease does not change it.
    pub tenure: i64,
    modified: i64,
}

/// Since when each tenure, at each revision, has been seen without a lease.
pub(super) type Absences = HashMap<(String, i64), Instant>;

/// A broker that may be giving access.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    /// The revision since which it has had a lease, if it has one.
    pub present_since: Option<i64>,
    pub lease_time: Duration,
}

impl Fleet {
    /// Renews the lease, or takes a new one. Returns until when that keeps the broker in touch,
    /// once it has applied the orders that it finds afterwards.
    pub fn renew(&self) -> Result<Deadline> {
        let (start, mut lease) = (Moment::now(), self.held.lock().lease);
        let mut steps = Vec::new();
        if lease == 0 || !self.etcd.renew_lease(lease)? {
            lease = self.etcd.grant_lease(self.lease_time)?;
            steps.push(self.etcd.put(format!("present/{}", self.id), [], lease));
            steps.push(self.etcd.put(format!("tenures/{}", self.id), encode(&self.lease_time.as_secs()), 0));
        }
        // A stalled leader also renews leases that are gone, so only what is read here counts.
        steps.extend(["present", "tenures"].map(|kind| self.etcd.get(format!("{kind}/{}", self.id))));
        let [present, tenure] = &self.etcd.run(steps)?.concat()[..] else {
            self.held.lock().lease = 0;
            return Err(Error::Fleet("it has ended this broker's lease".into()));
        };
        if present.lease != lease {
            // Each would take the other's progress through the orders for its own.
            self.contact.end();
            return Err(Error::Fleet(
                "another broker has joined with a copy of this state folder; give each a new one".into(),
            ));
        }
        *self.held.lock() = Held { lease, tenure: tenure.created, modified: tenure.modified };
        self.sweep_turns()?;
        Ok(Deadline::new(start, self.lease_time - MARGIN))
    }

    /// Call it once no task has access any more, so that nobody waits for this broker.
    pub fn give_up_lease(&self) {
        let Held { lease, modified, .. } = std::mem::take(&mut *self.held.lock());
        if lease != 0 && self.etcd.end_lease(lease) {
            self.end_tenure(&self.id, modified).ok();
        }
    }

    /// Does nothing if the broker has taken a lease since the revision `modified`.
    fn end_tenure(&self, broker: &str, modified: i64) -> Result<Option<Pair>> {
        let key = format!("tenures/{broker}");
        self.etcd.run_if(&key, modified, vec![self.etcd.delete(&key), self.etcd.delete(format!("turns/{broker}/"))])
    }

    /// By id. It also ends the tenures of those that have been away for long enough.
    pub(super) fn standing(&self) -> Result<HashMap<String, Standing>> {
        let asked = Instant::now();
        let [present, tenures] = self.etcd.get_each(["present/", "tenures/"])?;
        let with_lease = |pair: &Pair| Standing { present_since: Some(pair.created), lease_time: Duration::ZERO };
        let mut standing: HashMap<_, _> = present.iter().map(|pair| (last_part(pair), with_lease(pair))).collect();
        for tenure in &tenures {
            let (broker, lease_time) = (last_part(tenure), Duration::from_secs(decode(tenure)?));
            let present_since = standing.get(&broker).and_then(|broker| broker.present_since);
            let is_spent = present_since.is_none() && {
                let mut absences = self.absences.lock();
                asked - *absences.entry((broker.clone(), tenure.modified)).or_insert_with(Instant::now) > lease_time
            };
            if !is_spent || self.end_tenure(&broker, tenure.modified)?.is_some() {
                standing.insert(broker, Standing { present_since, lease_time });
            }
        }
        self.absences.lock().retain(|(_, modified), _| tenures.iter().any(|tenure| tenure.modified == *modified));
        Ok(standing)
    }
}
