//! The list of all hosts' tasks. A name belongs to one broker.

use std::collections::HashSet;

use leasefs_proto::etcd::Pair;
use leasefs_proto::v1::{self, TaskState};
use leasefs_schema::TaskName;
use prost::Message;

use super::{Fleet, Target, last_part};
use crate::error::{Error, Result};
use crate::time::now_ms;

#[derive(Clone, PartialEq, Message)]
struct Listing {
    #[prost(string, tag = 1)]
    broker: String,
    #[prost(message, required, tag = 2)]
    task: v1::Task,
}

fn listing(pair: &Pair) -> Listing {
    Listing::decode(&*pair.value).unwrap_or_default()
}

impl Fleet {
    /// Writes or deletes the name's entry, unless another broker has it. Returns that one's host.
    fn set_entry(&self, name: &str, task: Option<&v1::Task>) -> Result<Option<String>> {
        let key = format!("tasks/{name}");
        let value = task.map(|task| Listing { broker: self.id.clone(), task: task.clone() }.encode_to_vec());
        let step = value.clone().map_or_else(|| self.etcd.delete(&key), |value| self.etcd.put(&key, value, 0));
        let mut modified = 0;
        loop {
            match self.etcd.run_if(&key, modified, vec![step.clone()])? {
                Some(pair)
                    if listing(&pair).broker != self.id && (task.is_none() || self.keeps_name(&listing(&pair))?) =>
                {
                    return Ok(Some(listing(&pair).task.host));
                }
                found if found.as_ref().map(|pair| &pair.value) == value.as_ref() => return Ok(None),
                found => modified = found.map_or(0, |pair| pair.modified),
            }
        }
    }

    /// Takes the name for a new task. Call [`Fleet::note_moved`] when that has been made, or has failed.
    pub fn claim(&self, name: &str) -> Result<()> {
        self.check_is_in_touch()?;
        let task = v1::Task { name: name.into(), host: self.host.clone(), created_ms: now_ms(), ..Default::default() };
        self.set_entry(name, Some(&task))?.map_or(Ok(()), |host| Err(Error::Elsewhere { task: name.into(), host }))
    }

    pub fn note_moved(&self, name: &str) {
        self.moved_names.lock().push(name.into());
        self.roster_bell.ring();
    }

    pub fn take_moved(&self) -> Vec<String> {
        std::mem::take(&mut self.moved_names.lock())
    }

    /// `None` gives the name up.
    pub fn publish(&self, name: &str, task: Option<&v1::Task>) -> Result<()> {
        self.set_entry(name, task).map(drop)
    }

    /// The name and the host, if another broker has this task and that is quick to find out.
    pub fn host_of(&self, name: &TaskName) -> Option<(String, String)> {
        let found = (!self.contact.left().is_zero()).then(|| self.others_tasks(&Target::Task(name.clone()), |_| true));
        found?.ok()?.pop().map(|task| (task.name, task.host))
    }

    /// Shows a task as its broker will have it when it is back.
    pub(super) fn foretell(&self, task: &v1::Task) -> Result<()> {
        let key = format!("tasks/{}", task.name);
        let Some(pair) = self.etcd.list(&key)?.pop() else { return Ok(()) };
        let value = Listing { task: task.clone(), ..listing(&pair) }.encode_to_vec();
        self.etcd.run_if(&key, pair.modified, vec![self.etcd.put(&key, value, 0)]).map(drop)
    }

    /// A revoked task of a broker that is away, perhaps for good, does not keep its name.
    fn keeps_name(&self, Listing { broker, task }: &Listing) -> Result<bool> {
        Ok(task.state() != TaskState::Revoked || !self.etcd.list(format!("present/{broker}"))?.is_empty())
    }

    pub fn own_names(&self) -> Result<Vec<String>> {
        Ok(self.etcd.list("tasks/")?.iter().filter(|pair| listing(pair).broker == self.id).map(last_part).collect())
    }

    /// The target's tasks on the other brokers that `select` picks.
    pub fn others_tasks(&self, target: &Target, select: impl Fn(&str) -> bool) -> Result<Vec<v1::Task>> {
        let name = if let Target::Task(name) = target { name.as_str() } else { "" };
        let present: HashSet<_> = self.etcd.list("present/")?.iter().map(last_part).collect();
        let mut found = Vec::new();
        for Listing { broker, mut task } in self.etcd.list(format!("tasks/{name}"))?.iter().map(listing) {
            if broker == self.id
                || !select(&broker)
                || !target.covers("", &task.name, &task.agent, &task.workflow, &task.issuer)
            {
                continue;
            }
            task.mounted &= present.contains(&broker);
            match task.state() {
                TaskState::Revoked | TaskState::Quarantined | TaskState::Unspecified => {}
                _ if task.expires_ms <= now_ms() => task.set_state(TaskState::Expired),
                TaskState::Active if !present.contains(&broker) => task.set_state(TaskState::CutOff),
                _ => {}
            }
            found.push(task);
        }
        Ok(found)
    }
}
