//! What one sandbox may do on the network right now, and the record of that.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use leasefs_proto::v1::sandbox_event::Stopped;
use leasefs_schema::Network;
use leasefs_schema::network::{Destination, is_public};
use leasefs_schema::text::quote_path;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::tls::Authority;
use crate::audit::{Entry, Kind, Trail};
use crate::broker::Access;
use crate::credential::Credential;
use crate::database::Database;
use crate::error::{Doing, Result};
use crate::monitor::rules::Trigger;
use crate::task::Task;

/// More wait their turn, so that one sandbox cannot take all of the broker's descriptors.
const MAX_CONNECTIONS: usize = 256;
/// A killed broker forgets at most this much of a budget.
const UNSAVED_BYTES: u64 = 4 << 20;
const MAX_RECORDED_CHARACTERS: usize = 500;

/// What a connection is used for.
#[derive(Clone)]
pub enum Purpose {
    /// Its requests are put to the rules one by one.
    Inspected(Destination),
    /// With its method, without which anything may pass, and the credentials that were added.
    Traffic(Destination, Option<String>, Vec<String>),
    Port(Port),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Port {
    Proxy,
    Connect(u16),
    Publish(u16),
}

impl Port {
    pub fn number(self) -> u16 {
        if let Self::Connect(number) | Self::Publish(number) = self { number } else { leasefs_proto::PROXY_PORT }
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "localhost:{}", self.number())
    }
}

pub struct Permit {
    access: Access,
    database: Arc<Database>,
    trail: Mutex<Trail>,
    bytes: AtomicU64,
    pub authority: Authority,
    pub connections: Arc<Semaphore>,
}

fn shortened(text: &str) -> String {
    text.chars().take(MAX_RECORDED_CHARACTERS).collect()
}

impl Permit {
    pub fn new(access: Access, database: Arc<Database>) -> Result<Self> {
        let (task, grant) = (&access.task, access.task.grant());
        for task in task.lineage() {
            task.traffic.fetch_max(database.traffic(&task.id)?, Ordering::Relaxed);
        }
        Ok(Self {
            trail: Trail::new(task.audit.clone(), task.name.as_str(), &grant.claims.manifest.agent, 0).into(),
            authority: Authority::new(task.name.as_str())
                .doing(|| "make the sandbox's certificate authority".into())?,
            connections: Semaphore::new(MAX_CONNECTIONS).into(),
            bytes: 0.into(),
            access,
            database,
        })
    }

    pub fn task(&self) -> &Task {
        &self.access.task
    }

    /// Whether the task, each that it was delegated from, and each call agree.
    fn all(&self, agrees: impl Fn(&Network) -> bool) -> bool {
        self.task().lineage().all(|task| agrees(&task.grant().claims.manifest.network))
            && self.access.calls.iter().all(|call| agrees(&call.network))
    }

    fn has(&self, port: Port) -> bool {
        self.all(|network| match port {
            Port::Proxy => true,
            Port::Connect(number) => network.connect.iter().any(|own| own.get() == number),
            Port::Publish(number) => network.publish.iter().any(|own| own.get() == number),
        })
    }

    /// What should be listening. A pause leaves them open, and refuses their connections.
    pub fn ports(&self) -> Vec<Port> {
        let network = &self.task().grant().claims.manifest.network;
        let connected = network.connect.iter().map(|port| Port::Connect(port.get()));
        let ports = connected.chain(network.publish.iter().map(|port| Port::Publish(port.get())));
        let is_over = self.access.lease.is_over();
        [Port::Proxy].into_iter().chain(ports.filter(|port| !is_over && self.has(*port))).collect()
    }

    /// The error is the reason, for the agent and the record.
    pub fn check(&self, purpose: &Purpose) -> Result<(), String> {
        self.access.check().map_err(|error| error.to_string().lines().next().unwrap_or_default().to_owned())?;
        self.task().subject.network_bar().map_or(Ok(()), Err)?;
        let is_spent = |task: &Task| {
            task.grant()
                .claims
                .manifest
                .network
                .bytes
                .is_some_and(|budget| task.traffic.load(Ordering::Relaxed) > budget.0)
        };
        Err(match purpose {
            Purpose::Port(port) if !self.has(*port) => "no rule grants the port",
            Purpose::Inspected(to) | Purpose::Traffic(to, ..) if !self.all(|network| network.names(to)) => {
                leasefs_proto::UNLISTED_HOST
            }
            Purpose::Traffic(.., names)
                if !self.all(|network| names.iter().all(|name| network.credentials.contains(name))) =>
            {
                "its credential was withdrawn"
            }
            Purpose::Traffic(to, method, _) if !self.all(|network| network.allows(to, method.as_deref())) => {
                "no rule allows the method"
            }
            _ if self.task().lineage().any(is_spent) => "the task's network budget is used up",
            _ => return Ok(()),
        }
        .into())
    }

    pub fn may_use(&self, to: &Destination, address: IpAddr) -> bool {
        // Only an address of this machine can be bound, and its services are no more public than its loopback's.
        let is_elsewhere = is_public(address) && std::net::UdpSocket::bind((address, 0)).is_err();
        is_elsewhere || self.all(|network| network.names_address(to, address))
    }

    pub fn credentials(&self, to: &Destination) -> Vec<(String, Arc<Credential>)> {
        let names = &self.task().grant().claims.manifest.network.credentials;
        let names = names.iter().filter(|name| self.all(|network| network.credentials.contains(*name)));
        names
            .filter_map(|name| Some((name.clone(), self.task().credential(name).filter(|known| known.is_for(to))?)))
            .collect()
    }

    pub fn must_inspect(&self, to: &Destination) -> bool {
        !self.all(|network| network.allows(to, None)) || !self.credentials(to).is_empty()
    }

    pub fn charge(&self, bytes: usize) {
        let (bytes, before) = (bytes as u64, self.bytes.fetch_add(bytes as u64, Ordering::Relaxed));
        for task in self.task().lineage() {
            task.traffic.fetch_add(bytes, Ordering::Relaxed);
        }
        if before / UNSAVED_BYTES != (before + bytes) / UNSAVED_BYTES {
            self.save_traffic();
        }
    }

    fn save_traffic(&self) {
        for task in self.task().lineage().filter(|task| task.grant().claims.manifest.network.bytes.is_some()) {
            if let Err(error) = self.database.save_traffic(&task.id, task.traffic.load(Ordering::Relaxed)) {
                tracing::warn!(task = %task.name, %error, "what the task has used of its network budget was not saved");
            }
        }
    }

    /// Call it before the access, which must not happen if this fails.
    pub fn record(&self, action: &str, place: &str, credentials: &str) -> Result<(), String> {
        let place = shortened(place);
        let entry = Entry::new(Kind::Network, action).at(place.as_ref(), None).because(credentials);
        self.trail.lock().access(entry).map_err(|error| format!("it cannot be recorded: {error}"))
    }

    pub fn refuse(&self, action: &str, place: &str, reason: &str) {
        self.refuse_process(&shortened(action), &shortened(place), reason, None);
    }

    fn refuse_process(&self, action: &str, what: &str, reason: &str, pid: Option<u32>) {
        let mut trail = self.trail.lock();
        trail.pid = pid;
        if trail.refusal(Entry::new(Kind::Refusal, action).at(what.as_ref(), None).because(reason)) {
            self.task().notice.add_refusal(format!("{action} {}: {reason}", quote_path(what.as_bytes())));
        }
        trail.pid = None;
        self.task().subject.observe(Trigger::Refusal, what.as_ref());
    }

    pub fn note_stopped(&self, stopped: &Stopped, pid: u32) {
        let (action, what, reason, trigger) = match stopped {
            Stopped::SystemCall(name) => ("call", name, "the system-call filter", Some(Trigger::SystemCall)),
            Stopped::Program(path) => ("start", path, "it is not in `programs`", Some(Trigger::Program)),
            Stopped::OutOfMemory(name) => ("keep", name, "killed, since `memory` is used up", None),
        };
        let what = shortened(what);
        self.refuse_process(action, &what, reason, Some(pid));
        trigger.map(|trigger| self.task().subject.observe(trigger, Path::new(&what)));
    }

    pub fn close(&self) {
        self.trail.lock().report_count();
        if let bytes @ 1.. = self.bytes.load(Ordering::Relaxed) {
            self.save_traffic();
            let entry = Entry { count: Some(bytes), ..Entry::new(Kind::Network, "bytes") };
            // Each use was recorded before it began.
            self.task().grant().record(&self.task().audit, entry).ok();
        }
    }
}
