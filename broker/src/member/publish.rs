//! Tells the fleet of this broker's tasks, its audit record and the keys that it has stopped trusting.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use leasefs_proto::v1;

use crate::api::messages;
use crate::broker::{Broker, task_name};
use crate::database::Trust;
use crate::error::{Doing, Error, Result};
use crate::fleet::Fleet;
use crate::task::Task;
use crate::time::now_ms;

const INTERVAL: Duration = Duration::from_secs(1);
const CHORE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Publisher {
    /// The membership that the rest is about.
    member_id: String,
    has_compared: bool,
    /// The names whose entries may be wrong, besides those of the tasks in memory.
    due: BTreeSet<String>,
    /// What was last published of the tasks in memory.
    published: HashMap<String, v1::Task>,
    /// When each active task will lapse, which it may do out of memory.
    lapses_ms: HashMap<String, u64>,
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
        let is_in_touch = fleet.check_is_in_touch().is_ok();
        let member_id = fleet.member_id.lock().clone();
        if !is_in_touch || member_id != self.member_id {
            // Tasks may change and leave memory meanwhile, and etcd may have been emptied.
            *self = Self { member_id, ..Self::default() };
        }
        if is_in_touch
            && let Err(error) =
                fleet.send_unsent().and(self.do_chores(broker, fleet)).and(self.publish_tasks(broker, fleet))
        {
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
        self.due.extend(self.lapses_ms.extract_if(|_, time| *time <= now_ms()).map(|(name, _)| name));
        let mut describe = |task: &Task| {
            let mut message = messages::task(task);
            let lapse = task.lineage().filter_map(|task| Some(task.lease.terms().lapse?.wall_ms())).min();
            self.lapses_ms
                .extend(lapse.filter(|_| task.lease.check().is_ok()).map(|time| (message.name.clone(), time)));
            keep_what_lasts(&mut message);
            message
        };
        while let Some(name) = self.due.first() {
            let not_being_made = broker.creating.take(vec![name.clone()]);
            let task = match task_name(name).and_then(|name| broker.task(&name)) {
                Err(Error::NoTask(_)) => fleet.publish(name, None).map(|()| None)?,
                // One that cannot be loaded keeps its name.
                task => task.ok().map(|task| describe(&task)),
            };
            drop(not_being_made);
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
