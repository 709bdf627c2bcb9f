//! Gives orders to the other brokers, and finds those that this one has not applied.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use leasefs_proto::etcd::{Pair, Step};
use leasefs_proto::v1;
use leasefs_schema::TaskName;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::etcd::PAGE;
use super::members::{Member, Membership};
use super::{Fleet, decode, encode, last_part};
use crate::database::{Key, Origin};
use crate::disk::{self, random_hex};
use crate::error::{Doing, Error, Result};
use crate::time::now_ms;

/// How long a broker that is in touch may take to empty a stuck kernel's caches.
const WORKING_TIME: Duration = Duration::from_secs(12);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Which tasks a request is about.
#[derive(Clone, Serialize, Deserialize)]
pub enum Target {
    Task(TaskName),
    Agent(String),
    Workflow(String),
    /// The id of the key that signed them.
    Issuer(String),
    /// Those with these ids.
    Ids(Vec<String>),
    All,
}

impl Target {
    /// `id` is empty where it is not known.
    pub fn covers(&self, id: &str, name: &str, agent: &str, workflow: &str, issuer: &str) -> bool {
        match self {
            Self::Task(wanted) => wanted.as_str() == name,
            Self::Agent(wanted) => wanted == agent,
            Self::Workflow(wanted) => wanted == workflow,
            Self::Issuer(wanted) => wanted == issuer,
            Self::Ids(ids) => ids.iter().any(|wanted| wanted == id),
            Self::All => true,
        }
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Revoke,
    Quarantine,
    Freeze,
    /// It lifts no freeze from after `asked_ms`, however late it arrives.
    Thaw {
        person: String,
        asked_ms: u64,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    Act(Action, Target),
    Key(Key),
    Label { paths: Vec<Vec<u8>>, label: String, from: Origin },
    ClearLabels(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
pub struct Given {
    by: String,
    pub order: Order,
    /// When, by its giver's clock. 0.3.0 leaves it out.
    #[serde(default = "now_ms")]
    pub time_ms: u64,
}

/// What an action did.
pub type Report = v1::RevokeResponse;

/// The orders that this broker has to apply, oldest first, each with its id.
pub struct Backlog {
    pub orders: Vec<(String, Given)>,
    /// The revision of the newest, its own included.
    pub last: Option<i64>,
}

impl Fleet {
    /// Makes the `facts` true with it. Returns its id.
    pub(super) fn give(&self, order: Order, facts: Vec<Step>) -> Result<String> {
        let id = random_hex();
        self.send(&id, self.wrap(order), facts).map(|()| id)
    }

    fn wrap(&self, order: Order) -> Vec<u8> {
        encode(&Given { by: self.id.clone(), order, time_ms: now_ms() })
    }

    /// Sending it again does nothing.
    fn send(&self, id: &str, given: Vec<u8>, mut facts: Vec<Step>) -> Result<()> {
        let key = format!("orders/{id}");
        facts.push(self.etcd.put(&key, given, 0));
        self.etcd.run_if(&key, 0, facts).map(drop)
    }

    /// Returns when every other broker has answered, or can give no access until it has applied the
    /// order. With the answers come the ids of the brokers that gave them.
    pub(super) fn collect(&self, order: &str) -> Result<BTreeMap<String, Report>> {
        let (start, mut pause, mut awaited) = (Instant::now(), Duration::from_millis(2), self.standing()?);
        // One that comes back later applies the order before it gives any access.
        awaited.remove(&self.id);
        let mut answers = BTreeMap::new();
        loop {
            let given = self.etcd.list(format!("answers/{order}/"))?;
            let report = |answer: &Pair| (last_part(answer), Report::decode(&*answer.value).unwrap_or_default());
            answers.extend(given.iter().map(report));
            awaited.retain(|broker, _| !answers.contains_key(broker));
            if !awaited.is_empty() {
                let standing = self.standing()?;
                awaited.retain(|broker, then| {
                    standing.get(broker).is_some_and(|now| {
                        let has_its_lease = now.present_since.is_some() && now.present_since == then.present_since;
                        has_its_lease || start.elapsed() < then.lease_time
                    })
                });
            }
            if awaited.is_empty() {
                return Ok(answers);
            }
            if start.elapsed() > self.lease_time + WORKING_TIME {
                let mut late = self.etcd.list("members/")?;
                late.retain(|member| awaited.contains_key(&last_part(member)));
                let hosts = late.iter().map(|member| Ok(decode::<Member>(member)?.host)).collect::<Result<Vec<_>>>()?;
                return Err(Error::Fleet(format!("these hosts have not answered: {}", hosts.join(", "))));
            }
            std::thread::sleep(pause);
            pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        }
    }

    /// Has the other brokers act. The tasks of one that is away are reported as it will leave them.
    pub fn command(&self, action: &Action, target: &Target) -> Result<Report> {
        let answers = self.collect(&self.give(Order::Act(action.clone(), target.clone()), Vec::new())?)?;
        let mut report = Report::default();
        for mut task in self.others_tasks(target, |broker| !answers.contains_key(broker))? {
            task.set_state(match action {
                Action::Revoke => v1::TaskState::Revoked,
                Action::Quarantine => v1::TaskState::Quarantined,
                Action::Freeze if task.state() == v1::TaskState::CutOff => v1::TaskState::Frozen,
                Action::Freeze | Action::Thaw { .. } => task.state(),
            });
            if task.state() != v1::TaskState::CutOff {
                self.foretell(&task)?;
            }
            report.tasks.push(task);
        }
        answers.into_values().for_each(|answer| report.absorb(answer));
        Ok(report)
    }

    /// Has the order given, however long etcd or this broker is away, and waits for no answer.
    pub fn insist(&self, order: Order) -> Result<()> {
        let (id, given) = (random_hex(), self.wrap(order));
        let saved = disk::create_private_folder(&self.unsent)
            .and_then(|()| disk::sync_parent(&self.unsent))
            .and_then(|()| disk::replace_durably(&self.unsent.join(&id), &given));
        self.roster_bell.ring();
        // A full disk must not keep it from the others.
        saved.or_else(|_| self.send(&id, given, Vec::new()))
    }

    fn unsent_ids(&self) -> impl Iterator<Item = String> {
        let names = std::fs::read_dir(&self.unsent).into_iter().flatten().flatten().map(|entry| entry.file_name());
        // A draft has an extension.
        names.filter_map(|name| name.into_string().ok()).filter(|name| !name.contains('.'))
    }

    pub fn has_unsent(&self) -> bool {
        !self.contact.has_ended() && self.unsent_ids().next().is_some()
    }

    pub fn send_unsent(&self) -> Result<()> {
        self.unsent_ids().try_for_each(|id| {
            let (file, sending) = (self.unsent.join(&id), || "pass an order on to the fleet".to_owned());
            self.send(&id, std::fs::read(&file).doing(sending)?, Vec::new())?;
            disk::remove_durably(&file).doing(sending)
        })
    }

    pub fn backlog(&self, membership: &Membership) -> Result<Backlog> {
        let list = || self.etcd.list_from(b"orders/", membership.applied + 1);
        let mut orders = list()?;
        let last = orders.iter().map(|order| order.created).max();
        if orders.len() >= PAGE {
            // One that was given between two pages may be missing, though a later one is there.
            orders = list()?;
            orders.retain(|order| Some(order.created) <= last);
        }
        orders.sort_by_key(|order| order.created);
        let mut backlog = Backlog { orders: Vec::new(), last };
        for pair in &orders {
            let given: Given = decode(pair)?;
            // Its own labels are added again, in case an older order has cleared them since.
            let is_due = given.by != self.id || matches!(given.order, Order::Label { .. });
            backlog.orders.extend(is_due.then(|| (last_part(pair), given)));
        }
        Ok(backlog)
    }

    pub fn answer(&self, order: &str, report: &Report) -> Result<()> {
        let key = format!("orders/{order}");
        let answer = self.etcd.put(format!("answers/{order}/{}", self.id), report.encode_to_vec(), 0);
        // Nothing would delete an answer to an order that is gone.
        let Some(given) = self.etcd.list(&key)?.pop() else { return Ok(()) };
        self.etcd.run_if(&key, given.modified, vec![answer]).map(drop)
    }
}
