//! Renews the broker's lease and applies the fleet's orders, which together keep it in touch.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use leasefs_proto::v1::Task;

use crate::api::messages;
use crate::audit::{Entry, Kind};
use crate::broker::{Acted, Broker};
use crate::database::{Key, Trust};
use crate::disk;
use crate::error::{Doing, Error, Result};
use crate::fleet::{Action, Fleet, Given, Membership, Order, Report, Target};
use crate::lease::Deadline;
use crate::time::now_ms;

const RENEWALS_PER_LEASE: u32 = 5;
const MAX_REPORTED: usize = 5000;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Follower {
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
                if !fleet.contact.left().is_zero() {
                    return RETRY_PAUSE;
                }
                // The others should not wait for a broker that cannot apply their orders.
                fleet.give_up_lease();
                5 * RETRY_PAUSE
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
        let membership = fleet.membership()?;
        if *fleet.member_id.lock() != membership.id {
            make_up_for_removal(broker, fleet, &membership)?;
            learn_facts(broker, fleet)?;
            fleet.member_id.lock().clone_from(&membership.id);
        }
        let backlog = fleet.backlog(&membership)?;
        for (id, given) in backlog.orders {
            if !self.applied.contains(&id) {
                apply(broker, fleet, id.clone(), given)?;
                self.applied.insert(id);
            }
        }
        backlog.last.map(|last| fleet.note_applied(&membership, last)).transpose()?;
        self.applied.clear();
        Ok(*self.renewed.insert(renewed))
    }
}

/// A broker that was removed, or whose etcd was emptied, may have missed a revocation of any task.
fn make_up_for_removal(broker: &Broker, fleet: &Fleet, membership: &Membership) -> Result<()> {
    let file = broker.state.path().join("membership");
    let noting = || format!("use {}", file.display());
    match disk::if_present(std::fs::read_to_string(&file)).doing(noting)? {
        Some(earlier) if earlier == membership.id => return Ok(()),
        Some(_) => {
            tracing::warn!(
                "this broker was removed from its fleet and may have missed orders, so its tasks are frozen"
            );
            for task in must_last(broker.begin(&Action::Freeze, &Target::All, now_ms())?)?.tasks {
                task.grant().record(
                    &broker.audit,
                    Entry::new(Kind::Alert, "freeze")
                        .because("the broker missed orders of its fleet, and the task may have been revoked"),
                )?;
                fleet.note_moved(task.name.as_str());
            }
        }
        None => {}
    }
    disk::replace_durably(&file, membership.id.as_bytes()).doing(noting)
}

fn must_last(acted: Acted) -> Result<Acted> {
    if acted.is_saved { Ok(acted) } else { Err(Error::Fleet("an order could not be saved on this host".into())) }
}

/// What was settled before the broker joined.
fn learn_facts(broker: &Broker, fleet: &Fleet) -> Result<()> {
    for key in fleet.keys()? {
        learn_key(broker, &key)?
            .map(|target| must_last(broker.begin(&Action::Revoke, &target, now_ms())?))
            .transpose()?;
    }
    let known: HashSet<_> = broker.gate.database.labels()?.into_iter().map(|(path, label, _)| (path, label)).collect();
    let mut news: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (path, label, from) in fleet.labels()? {
        if !known.contains(&(path.clone(), label.clone())) {
            news.entry((label, from)).or_default().push(path);
        }
    }
    news.iter().try_for_each(|((label, from), paths)| broker.monitor.add_label(paths, label, from))
}

/// Returns the tasks to revoke with it.
fn learn_key(broker: &Broker, key: &Key) -> Result<Option<Target>> {
    let own = broker.gate.database.keys()?;
    if own.iter().all(|own| own.id != key.id || own.trust < key.trust) {
        // Two hosts may have given one name to two keys before they were a fleet.
        let is_taken = own.iter().any(|own| own.name == key.name && own.id != key.id);
        let suffix = if is_taken { format!("-{:.6}", blake3::hash(key.id.as_bytes()).to_hex()) } else { String::new() };
        broker.set_trust(&Key { name: key.name.clone() + &suffix, ..key.clone() })?;
    }
    Ok((key.trust == Trust::Revoked).then(|| Target::Issuer(key.id.clone())))
}

/// An error leaves the order to be tried again, and the broker out of touch until then.
fn apply(broker: &Arc<Broker>, fleet: &Arc<Fleet>, id: String, Given { order, time_ms, .. }: Given) -> Result<()> {
    let path = |bytes: &Vec<u8>| PathBuf::from(OsStr::from_bytes(bytes));
    let to_do = match order {
        Order::Act(action, target) => Some((action, target)),
        Order::Key(key) => learn_key(broker, &key)?.map(|target| (Action::Revoke, target)),
        Order::Label { paths, label, from } => {
            broker.monitor.add_label(&Vec::from_iter(paths.iter().map(path)), &label, &from).map(|()| None)?
        }
        Order::ClearLabels(above) => broker.monitor.clear_under(&path(&above)).map(|()| None)?,
    };
    let Some((action, target)) = to_do else { return fleet.answer(&id, &Report::default()) };
    let begun = match broker.begin(&action, &target, time_ms) {
        Err(Error::NoTask(_)) => Acted::default(),
        Err(Error::Precondition(fault)) => Acted { faults: vec![fault], ..Default::default() },
        begun => must_last(begun?)?,
    };
    let (busy, fleet) = (broker.busy(), fleet.clone());
    super::start("order", move || {
        let report = in_brief(messages::report(busy.finish(&action, begun)), &fleet.host);
        fleet.answer(&id, &report).unwrap_or_else(|error| tracing::warn!(%error, "an order was not answered"));
        fleet.roster_bell.ring();
    })
}

/// It has to fit one value of etcd's.
fn in_brief(Report { tasks, unstopped, exports, .. }: Report, host: &str) -> Report {
    let brief = |Task { name, host, state, .. }| Task { name, host, state, ..Default::default() };
    Report {
        tasks: tasks.into_iter().rev().take(MAX_REPORTED).rev().map(brief).collect(),
        unstopped: unstopped.iter().take(MAX_REPORTED / 10).map(|fault| format!("on {host}: {fault}")).collect(),
        exports: exports.iter().take(MAX_REPORTED / 10).map(|folder| format!("{host}:{folder}")).collect(),
        broker: String::new(),
    }
}
