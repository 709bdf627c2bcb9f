//! What the brokers of several hosts share, through etcd.
//!
//! Each broker keeps its own database, and no file operation asks etcd. What must hold everywhere
//! goes out as an [`Order`], which every broker applies in turn. A broker is *in touch* while its last
//! renewal is good and it has applied every order from before that. Only then do its tasks have access.
//! So once an order has been answered by all who have a [tenure](presence), it holds everywhere.
//!
//! | Key | Value | Lasts |
//! |---|---|---|
//! | `members/BROKER` | Its host, an id, and the revision up to which it has applied the orders | |
//! | `present/BROKER` | | as the lease |
//! | `tenures/BROKER` | The seconds for which its renewals are good | until it can have no access |
//! | `orders/ID`, `answers/ID/BROKER` | An order, and what it did on a host | until all have applied it |
//! | `turns/BROKER/ID` | The stores that a commit wants. Its revision is the fencing number | as the tenure |
//! | `tasks/NAME` | Its broker, and its description | |
//! | `keys/ID/TRUST`, `labels/PATH\0LABEL`, `touches/PATH\0WORKFLOW` | What a broker that joins has to know | |
//! | `checkpoints/BROKER` | The latest checkpoint of its audit record | |
//!
//! These are a stored format. Values are JSON, but for tasks and answers, which are protobuf.

mod etcd;
mod facts;
mod members;
mod orders;
mod presence;
mod roster;
mod settings;
mod turns;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use leasefs_proto::etcd::Pair;
use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use members::Membership;
pub use orders::{Action, Given, Order, Report, Target};
pub use settings::Settings;
pub use turns::Turn;

use self::etcd::Etcd;
use self::presence::{Absences, Held};
use crate::error::{Doing, Error, Result};
use crate::lease::Contact;

/// How long a call waits for a broker that has just started, or has just lost touch.
const JOINING_TIME: Duration = Duration::from_secs(3);

pub struct Fleet {
    etcd: Etcd,
    /// The id of this broker's key.
    id: String,
    pub host: String,
    pub lease_time: Duration,
    held: Mutex<Held>,
    absences: Mutex<Absences>,
    started: Instant,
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
            held: Mutex::default(),
            absences: Mutex::default(),
            started: Instant::now(),
            contact: Arc::default(),
            orders_bell,
            roster_bell: Bell::default(),
            moved_names: Mutex::default(),
            turns: Mutex::default(),
            unsent: state.join("unsent"),
            member_id: Mutex::default(),
        }))
    }

    pub fn check_is_in_touch(&self) -> Result<()> {
        if self.contact.wait(JOINING_TIME) { Ok(()) } else { Err(Error::Fleet(self.contact.obstacle())) }
    }
}
