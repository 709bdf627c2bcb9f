//! What the brokers of several hosts share, through etcd.
//!
//! Each broker keeps its own database, and no file operation asks etcd. What must hold everywhere
//! goes out as an [`Order`], which every broker applies in turn. A broker is *in touch* while its
//! etcd lease lasts and it has applied every order from before it last renewed that. Only then do its
//! tasks have access. So once an order has been answered by all who hold a lease, it holds everywhere.
//!
//! | Key | Value | Lasts |
//! |---|---|---|
//! | `members/BROKER` | Its host, an id, and the revision up to which it has applied the orders | |
//! | `present/BROKER` | | as the lease |
//! | `orders/ID`, `answers/ID/BROKER` | An order, and what it did on a host | until all have applied it |
//! | `turns/BROKER/ID` | The stores that a commit wants. Its revision is the fencing number | as the lease |
//! | `tasks/NAME` | Its broker, and its description | |
//! | `keys/ID/TRUST`, `labels/PATH\0LABEL`, `touches/PATH\0WORKFLOW` | What a broker that joins has to know | |
//! | `checkpoints/BROKER` | The latest checkpoint of its audit record | |
//!
//! These are a stored format. Values are JSON, but for tasks and answers, which are protobuf.

mod etcd;
mod facts;
mod members;
mod orders;
mod roster;
mod settings;
mod turns;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use leasefs_proto::etcd::Pair;
use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use members::Membership;
pub use orders::{Action, Given, Order, Report, Target};
pub use settings::Settings;
pub use turns::Turn;

use self::etcd::Etcd;
use crate::error::{Doing, Error, Result};
use crate::lease::{Contact, Deadline, Moment};

/// A broker counts its lease as ended this much before etcd may.
const MARGIN: Duration = Duration::from_millis(500);
/// How long a call waits for a broker that has just started, or has just lost touch.
const JOINING_TIME: Duration = Duration::from_secs(3);

pub struct Fleet {
    etcd: Etcd,
    /// The id of this broker's key.
    id: String,
    pub host: String,
    pub lease_time: Duration,
    /// 0 before the first.
    lease: AtomicI64,
    pub contact: Arc<Contact>,
    /// Rung when there may be new orders.
    pub orders_bell: Arc<Bell>,
    /// Rung when this broker has something to tell the others.
    pub roster_bell: Bell,
    /// The names that were claimed or given up since the roster was last brought up to date.
    moved_names: Mutex<Vec<String>>,
    /// The keys of the turns that are in use or awaited.
    turns: Mutex<Vec<String>>,
    /// The folder of the orders that have yet to reach etcd.
    unsent: PathBuf,
    /// The id of the membership for which it has learnt the facts.
    pub member_id: Mutex<String>,
}

#[derive(Default)]
pub struct Bell(Mutex<bool>, Condvar);

impl Bell {
    pub fn ring(&self) {
        *self.0.lock() = true;
        self.1.notify_all();
    }

    pub fn wait(&self, limit: Duration) {
        let mut was_rung = self.0.lock();
        self.1.wait_while_for(&mut was_rung, |was_rung| !*was_rung, limit);
        *was_rung = false;
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("it has only text for keys")
}

fn decode<T: DeserializeOwned>(pair: &Pair) -> Result<T> {
    let reading = || format!("read {} in etcd, which a newer leasefs may have written", pair.key.escape_ascii());
    serde_json::from_slice(&pair.value).doing(reading)
}

/// What follows the key's last `/`.
fn last_part(pair: &Pair) -> String {
    String::from_utf8_lossy(pair.key.rsplit(|&byte| byte == b'/').next().unwrap_or_default()).into()
}

impl Fleet {
    pub fn new(settings: &Settings, state: &Path, id: String) -> Result<Arc<Self>> {
        let etcd = Etcd::new(settings.endpoints(state)?, settings.prefix());
        let orders_bell = Arc::<Bell>::default();
        let bell = orders_bell.clone();
        etcd.watch("orders/", move || bell.ring());
        Ok(Arc::new(Self {
            etcd,
            id,
            host: settings.host(),
            lease_time: settings.lease(),
            lease: 0.into(),
            contact: Arc::default(),
            orders_bell,
            roster_bell: Bell::default(),
            moved_names: Mutex::default(),
            turns: Mutex::default(),
            unsent: state.join("unsent"),
            member_id: Mutex::default(),
        }))
    }

    /// Renews the lease, or takes a new one. Returns until when that keeps the broker in touch,
    /// once it has applied the orders that it finds afterwards.
    pub fn renew(&self) -> Result<Deadline> {
        let (start, lease) = (Moment::now(), self.lease.load(Ordering::SeqCst));
        if lease == 0 || !self.etcd.renew_lease(lease)? {
            let lease = self.etcd.grant_lease(self.lease_time)?;
            self.etcd.run(vec![self.etcd.put(format!("present/{}", self.id), [], lease)])?;
            self.lease.store(lease, Ordering::SeqCst);
        }
        let (present, lease) = (self.etcd.list(format!("present/{}", self.id))?, self.lease.load(Ordering::SeqCst));
        if present.iter().any(|broker| broker.lease != lease) {
            // Each would take the other's progress through the orders for its own.
            self.contact.end();
            return Err(Error::Fleet(
                "another broker has joined with a copy of this state folder; give each a new one".into(),
            ));
        }
        self.sweep_turns()?;
        Ok(Deadline::new(start, self.lease_time - MARGIN))
    }

    /// Call it once no task has access any more, so that nobody waits for this broker.
    pub fn give_up_lease(&self) {
        self.etcd.end_lease(self.lease.swap(0, Ordering::SeqCst));
    }

    pub fn check_is_in_touch(&self) -> Result<()> {
        if self.contact.wait(JOINING_TIME) { Ok(()) } else { Err(Error::Fleet(self.contact.obstacle())) }
    }
}
