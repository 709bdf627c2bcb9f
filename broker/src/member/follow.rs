//! Renews the broker's lease and applies the fleet's orders, which together keep it in touch.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::api::messages;
use crate::broker::{Acted, Broker};
use crate::database::{Key, Trust};
use crate::error::{Error, Result};
use crate::fleet::{Action, Fleet, Order, Report, Target};
use crate::lease::Deadline;

const RENEWALS_PER_LEASE: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Follower {
    has_facts: bool,
    /// The last renewal, and what it is good for.
    renewed: Option<(Instant, Deadline)>,
    /// The orders that were applied, and that etcd does not know of as such yet.
    applied: HashSet<String>,
}

impl Follower {
    /// Returns how soon the next is due.
    pub fn round(&mut self, broker: &Arc<Broker>, fleet: &Arc<Fleet>) -> Duration {
        let interval = fleet.lease_time / RENEWALS_PER_LEASE;
        let was_ending = fleet.contact.left() < fleet.lease_time / 2;
        match self.catch_up(broker, fleet, interval) {
            Ok((renewed, until)) => {
                fleet.contact.extend(until);
                broker.loaded_tasks().iter().filter(|_| was_ending).for_each(|task| task.wake_sessions());
                interval.saturating_sub(renewed.elapsed())
            }
            Err(error) => {
                let obstacle = if let Error::Fleet(cause) = error { cause } else { error.to_string() };
                if fleet.contact.note_obstacle(obstacle.clone()) {
                    tracing::warn!(obstacle, "the broker is losing touch with its fleet");
                }
                RETRY_PAUSE
            }
        }
    }

    fn catch_up(
        &mut self,
        broker: &Arc<Broker>,
        fleet: &Arc<Fleet>,
        interval: Duration,
    ) -> Result<(Instant, Deadline)> {
        let renewed = match self.renewed.take().filter(|(when, until)| when.elapsed() < interval && !until.has_passed())
        {
            Some(renewed) => renewed,
            None => (Instant::now(), fleet.renew()?),
        };
        if !self.has_facts {
            learn_facts(broker, fleet)?;
            self.has_facts = true;
        }
        let backlog = fleet.backlog()?;
        for (id, order) in backlog.orders {
            if !self.applied.contains(&id) {
                apply(broker, fleet, id.clone(), order)?;
                self.applied.insert(id);
            }
        }
        backlog.last.map(|last| fleet.note_applied(last)).transpose()?;
        self.applied.clear();
        Ok(*self.renewed.insert(renewed))
    }
}

/// What was settled before the broker joined.
fn learn_facts(broker: &Broker, fleet: &Fleet) -> Result<()> {
    fleet.keys()?.iter().try_for_each(|key| learn_key(broker, key))?;
    let known: HashSet<_> = broker.gate.database.labels()?.into_iter().map(|(path, label, _)| (path, label)).collect();
    let mut news: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (path, label, from) in fleet.labels()? {
        if !known.contains(&(path.clone(), label.clone())) {
            news.entry((label, from)).or_default().push(path);
        }
    }
    news.iter().try_for_each(|((label, from), paths)| broker.monitor.add_label(paths, label, from))
}

fn learn_key(broker: &Broker, key: &Key) -> Result<()> {
    let own = broker.gate.database.keys()?;
    if own.iter().any(|own| own.id == key.id && own.trust as u8 >= key.trust as u8) {
        return Ok(());
    }
    // Two hosts may have given one name to two keys before they were a fleet.
    let is_taken = own.iter().any(|own| own.name == key.name && own.id != key.id);
    let name = if is_taken {
        format!("{}-{}", key.name, &blake3::hash(key.id.as_bytes()).to_hex()[..6])
    } else {
        key.name.clone()
    };
    broker.set_trust(&Key { name, ..key.clone() })?;
    if key.trust == Trust::Revoked {
        // They may have started since the order to revoke the key's tasks.
        broker.begin(&Action::Revoke, &Target::Issuer(key.id.clone()))?;
    }
    Ok(())
}

/// An error leaves the order to be tried again, and the broker out of touch until then.
fn apply(broker: &Arc<Broker>, fleet: &Arc<Fleet>, id: String, order: Order) -> Result<()> {
    let path = |bytes: &Vec<u8>| PathBuf::from(OsStr::from_bytes(bytes));
    match order {
        Order::Key(key) => learn_key(broker, &key)?,
        Order::Label { paths, label, from } => {
            broker.monitor.add_label(&Vec::from_iter(paths.iter().map(path)), &label, &from)?
        }
        Order::ClearLabels(above) => broker.monitor.clear_under(&path(&above))?,
        Order::Act(action, target) => match broker.begin(&action, &target) {
            Err(Error::NoTask(_)) => {}
            Err(Error::Precondition(fault)) => {
                return fleet.answer(&id, &Report { unstopped: vec![fault], ..Default::default() });
            }
            Ok(Acted { is_saved: false, .. }) => {
                return Err(Error::Fleet("an order could not be saved on this host".into()));
            }
            begun => {
                let (begun, busy, fleet) = (begun?, broker.busy(), fleet.clone());
                return super::start("order", move || {
                    let mut report = messages::report(busy.finish(&action, begun));
                    report.tasks.iter_mut().for_each(super::publish::keep_what_lasts);
                    report.unstopped.iter_mut().for_each(|fault| *fault = format!("on {}: {fault}", fleet.host));
                    report.exports.iter_mut().for_each(|folder| *folder = format!("{}:{folder}", fleet.host));
                    fleet
                        .answer(&id, &report)
                        .unwrap_or_else(|error| tracing::warn!(%error, "an order was not answered"));
                    fleet.roster_bell.ring();
                });
            }
        },
    }
    fleet.answer(&id, &Report::default())
}
