//! Tells the fleet of this broker's tasks, its audit record and the keys that it has stopped trusting.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use leasefs_proto::v1;

use crate::api::messages;
use crate::broker::{Broker, task_name};
use crate::database::Trust;
use crate::error::{Doing, Error, Result};
use crate::fleet::Fleet;

const INTERVAL: Duration = Duration::from_secs(1);
const CHORE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Publisher {
    has_compared: bool,
    /// The names whose entries may be wrong, besides those of the tasks in memory.
    due: BTreeSet<String>,
    /// What was last published of the tasks in memory.
    published: HashMap<String, v1::Task>,
    last_chores: Option<Instant>,
    checkpoint_seq: u64,
    applied_by_all: i64,
}

/// Leaves out what changes all the time, and what only the task's own host can use.
fn keep_what_lasts(task: &mut v1::Task) {
    (task.usage, task.progress, task.lapses_ms, task.notice, task.sandbox, task.placeholders) = Default::default();
    task.mounts.retain(|mount| !mount.implicit);
}

pub fn before_leaving(broker: &Broker, fleet: &Fleet) {
    let mut publisher = Publisher { has_compared: true, ..Default::default() };
    if let Err(error) =
        publisher.publish_tasks(broker, fleet).and_then(|()| publisher.publish_checkpoint(broker, fleet))
    {
        tracing::warn!(%error, "the fleet was not told the latest");
    }
}

impl Publisher {
    /// Returns how soon the next is due.
    pub fn round(&mut self, broker: &Broker, fleet: &Fleet) -> Duration {
        if fleet.check_is_in_touch().is_err() {
            self.last_chores = None;
        } else if let Err(error) = self.do_chores(broker, fleet).and(self.publish_tasks(broker, fleet)) {
            tracing::debug!(%error, "the fleet was not told the latest");
        }
        INTERVAL
    }

    fn publish_tasks(&mut self, broker: &Broker, fleet: &Fleet) -> Result<()> {
        if !self.has_compared {
            self.due.extend(fleet.own_names()?);
            self.due.extend(broker.gate.database.task_names((0, ""), u32::MAX)?.iter().map(ToString::to_string));
            self.has_compared = true;
        }
        self.due.extend(fleet.take_moved());
        let describe = |task: &_| {
            let mut message = messages::task(task);
            keep_what_lasts(&mut message);
            message
        };
        while let Some(name) = self.due.first() {
            let task = broker.while_none_is_made(|| {
                match task_name(name).and_then(|name| broker.task(&name)) {
                    Err(Error::NoTask(_)) => fleet.publish(name, None).map(|()| None),
                    // One that cannot be loaded keeps its name.
                    task => Ok(task.ok().map(|task| describe(&task))),
                }
            })?;
            self.published.remove(name);
            if let Some(task) = task {
                fleet.publish(name, Some(&task))?;
                self.published.insert(name.clone(), task);
            }
            self.due.pop_first();
        }
        let loaded: HashMap<_, _> =
            broker.loaded_tasks().iter().map(|task| (task.name.to_string(), describe(task))).collect();
        self.published.retain(|name, _| loaded.contains_key(name));
        for (name, task) in loaded {
            if self.published.get(&name) != Some(&task) {
                fleet.publish(&name, Some(&task))?;
                self.published.insert(name, task);
            }
        }
        Ok(())
    }

    fn do_chores(&mut self, broker: &Broker, fleet: &Fleet) -> Result<()> {
        if self.last_chores.is_some_and(|last| last.elapsed() < CHORE_INTERVAL) {
            return Ok(());
        }
        // These were distrusted while the broker was out of touch.
        let shared = fleet.keys()?;
        for key in broker.gate.database.keys()?.iter().filter(|key| key.trust != Trust::Trusted) {
            if !shared.iter().any(|shared| shared.id == key.id && shared.trust >= key.trust) {
                fleet.share_key(key)?;
            }
        }
        self.applied_by_all = fleet.sweep_orders(self.applied_by_all)?;
        self.last_chores = Some(Instant::now());
        self.publish_checkpoint(broker, fleet)
            .inspect_err(|error| tracing::error!(%error, "no checkpoint was published"))
    }

    fn publish_checkpoint(&mut self, broker: &Broker, fleet: &Fleet) -> Result<()> {
        if broker.audit.last_seq() == self.checkpoint_seq {
            return Ok(());
        }
        let reading = || "read the audit record".to_owned();
        // The earlier one is the evidence, and must stay.
        if fleet.checkpoint()?.map(|earlier| broker.audit.leads_to(&earlier)).transpose().doing(reading)? == Some(false)
        {
            return Err(Error::Precondition("the audit record no longer leads to the fleet's checkpoint of it".into()));
        }
        fleet.save_checkpoint(broker.audit.checkpoint().doing(reading)?.trim_end())?;
        self.checkpoint_seq = broker.audit.last_seq();
        Ok(())
    }
}
