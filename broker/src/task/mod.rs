//! A task: its grant, its lease, a workspace for each mount, and the sessions attached to those.

mod work;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use leasefs_schema::{Claims, TaskName};
use parking_lot::Mutex;

pub use work::{SharedWorkspace, Work};

use self::work::Loaded;
use crate::asks::Asks;
use crate::audit::{Audit, Entry};
use crate::credential::Credential;
use crate::database::{Origin, TaskRow};
use crate::error::{Error, Result};
use crate::fleet::Fleet;
use crate::fuse::Session;
use crate::lease::Lease;
use crate::monitor::{Monitor, Subject};
use crate::notice::Notice;
use crate::progress::Progress;
use crate::quota::{Meter, Usage};
use crate::state::StateFolder;
use crate::store::named::Stores;

/// How long a mount's kernel gets to write back or drop what it has cached.
const KERNEL_TIME: Duration = Duration::from_secs(10);

type Credentials = BTreeMap<String, Arc<Credential>>;

pub struct Loan {
    pub credential: Arc<Credential>,
    pub for_one_run: bool,
}

/// A task's row, with the claims of its token once they have verified.
#[derive(Clone)]
pub struct Grant {
    pub row: TaskRow,
    pub claims: Claims,
    /// What its family had used up for good when this was loaded or made.
    pub spent: Usage,
}

impl Grant {
    pub fn record(&self, audit: &Audit, entry: Entry) -> Result<()> {
        audit.attest(entry.of(self.row.name.as_str(), &self.claims.manifest.agent))
    }

    /// Puts a delegate's grant under its parent's present rules.
    pub fn bind_to(&mut self, parent: &Task) {
        self.claims.manifest.bound_by(&parent.grant().claims.manifest, self.row.manifest_file.is_some());
    }

    fn meter(&self, parent: Option<&Task>) -> Arc<Meter> {
        Meter::new(self.claims.manifest.quota, self.spent, parent.map(Task::meter))
    }
}

/// What all tasks of a broker use.
pub struct Services {
    pub state: StateFolder,
    pub stores: Arc<Stores>,
    pub audit: Arc<Audit>,
    pub monitor: Arc<Monitor>,
    pub credentials: Arc<Credentials>,
    pub fleet: Option<Arc<Fleet>>,
}

pub struct Task {
    pub id: String,
    pub name: TaskName,
    /// Empty outside a fleet.
    pub host: String,
    pub folder: PathBuf,
    pub lease: Arc<Lease>,
    pub audit: Arc<Audit>,
    pub asks: Arc<Asks>,
    pub notice: Arc<Notice>,
    pub progress: Progress,
    pub subject: Arc<Subject>,
    /// The config's.
    credentials: Arc<Credentials>,
    /// Those that were lent to it, which are kept nowhere else.
    pub loans: Mutex<BTreeMap<String, Loan>>,
    /// What it and its delegates have sent and received, once a sandbox has asked.
    pub traffic: AtomicU64,
    /// Rung when its lease or its rules have changed.
    pub changed: tokio::sync::Notify,
    /// The task that it was delegated from, unless that was discarded.
    pub parent: Option<Arc<Task>>,
    /// Shared with all its relatives. Held, before any work lock, while one's grant changes.
    pub family: Arc<Mutex<()>>,
    meter: Mutex<Arc<Meter>>,
    pub stores: Arc<Stores>,
    state: StateFolder,
    grant: Mutex<Arc<Grant>>,
    loaded: Mutex<Loaded>,
    /// By mount. Finished ones are cleared out when the map is next used.
    sessions: Mutex<BTreeMap<String, Arc<Session>>>,
}

pub fn kept_as_evidence(name: &TaskName) -> Error {
    Error::Denied(format!(
        "task {name} is quarantined, so its work is kept as it is\n`leasefs diff {name}` shows it, and `leasefs discard {name} --quarantined` deletes it."
    ))
}

impl Task {
    pub fn new(services: &Services, grant: Grant, parent: Option<Arc<Self>>) -> Result<Self> {
        let Services { state, stores, audit, monitor, credentials, fleet } = services;
        let origin = Origin { id: grant.row.id.clone(), name: grant.row.name.to_string() };
        let subject = Subject::load(
            monitor,
            origin,
            &grant.claims.manifest,
            parent.as_ref().map(|parent| parent.subject.clone()),
        )?;
        let is_revoked =
            grant.row.revoked || grant.row.parent.is_some() != parent.is_some() || subject.is_quarantined();
        Ok(Self {
            subject: subject.into(),
            credentials: credentials.clone(),
            loans: Mutex::default(),
            traffic: 0.into(),
            changed: Default::default(),
            host: fleet.as_ref().map(|fleet| fleet.host.clone()).unwrap_or_default(),
            id: grant.row.id.clone(),
            name: grant.row.name.clone(),
            folder: state.task(&grant.row.id),
            lease: Lease::new(
                grant.row.name.clone(),
                grant.row.terms,
                is_revoked,
                parent.as_ref().map(|parent| parent.lease.clone()),
                fleet.as_ref().map(|fleet| fleet.contact.clone()),
            ),
            family: parent.as_ref().map(|parent| parent.family.clone()).unwrap_or_default(),
            meter: grant.meter(parent.as_deref()).into(),
            parent,
            audit: audit.clone(),
            asks: Arc::default(),
            notice: Notice::new(&state.task(&grant.row.id)).into(),
            progress: Progress::default(),
            state: state.clone(),
            stores: stores.clone(),
            grant: Mutex::new(Arc::new(grant)),
            loaded: Mutex::default(),
            sessions: Mutex::default(),
        })
    }

    /// One that was lent to it or to a task that it was delegated from, else the config's.
    pub fn credential(&self, name: &str) -> Option<Arc<Credential>> {
        let lent = self.lineage().find_map(|task| Some(task.loans.lock().get(name)?.credential.clone()));
        lent.or_else(|| self.credentials.get(name).cloned())
    }

    /// Whether it still has a use for something that is kept in memory only.
    pub fn relies_on_memory(&self) -> bool {
        !self.lease.is_over()
            && (self.loans.lock().values().any(|loan| !loan.for_one_run) || self.subject.is_counting())
    }

    pub fn check_is_not_evidence(&self) -> Result<()> {
        if self.subject.is_quarantined() { Err(kept_as_evidence(&self.name)) } else { Ok(()) }
    }

    pub fn grant(&self) -> Arc<Grant> {
        self.grant.lock().clone()
    }

    /// It counts only the overlays that are loaded; see [`Work::load_all`].
    pub fn meter(&self) -> Arc<Meter> {
        self.meter.lock().clone()
    }

    /// Itself, then each task that it was delegated from.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |task| task.parent.as_deref())
    }

    pub fn root(&self) -> &Self {
        self.lineage().last().unwrap_or(self)
    }

    fn sessions(&self) -> Vec<(String, Arc<Session>)> {
        let mut sessions = self.sessions.lock();
        sessions.retain(|_, session| !session.is_finished());
        sessions.clone().into_iter().collect()
    }

    pub fn is_mounted(&self) -> bool {
        self.sessions().iter().any(|(_, session)| !session.is_leaving())
    }

    /// Has each mount's keeper look at the lease again.
    pub fn wake_sessions(&self) {
        self.changed.notify_waiters();
        self.sessions().iter().for_each(|(_, session)| session.inbox.ring());
    }

    /// The keepers would call a quarantine a revocation.
    pub fn announce_ending(&self) {
        if let Err(reason) = self.check_is_not_evidence() {
            self.sessions().iter().for_each(|(_, session)| session.end(&reason.to_string()));
        }
    }

    /// Waits until its kernels have dropped what is stale, or what a pause has taken from them.
    pub fn flush(&self, select: impl Fn(&str) -> bool) -> Result<()> {
        let (deadline, name) = (Instant::now() + KERNEL_TIME, &self.name);
        if self.sessions().iter().filter(|(mount, _)| select(mount)).all(|(_, session)| session.flush(deadline)) {
            return Ok(());
        }
        Err(Error::Precondition(format!(
            "the mount of task {name} does not answer\nTry again once it has ended, as a relay that was cut does by itself. `leasefs revoke {name}` ends it for good."
        )))
    }

    /// Ends every mount of these tasks, all at once. Returns a line for each mount whose kernel may
    /// still hold cached content.
    pub fn end_sessions(tasks: &[&Task], reason: impl Fn(&Task) -> String) -> Vec<String> {
        let sessions: Vec<_> =
            tasks.iter().flat_map(|task| task.sessions().into_iter().map(|session| (*task, session))).collect();
        sessions.iter().for_each(|(task, (_, session))| session.end(&reason(task)));
        let deadline = Instant::now() + KERNEL_TIME;
        let stuck = sessions.iter().filter(|(_, (_, session))| {
            !session.wait_until_finished(deadline) || session.is_unconfirmed.load(Ordering::SeqCst)
        });
        stuck.map(|(task, (mount, _))| format!("the kernel behind mount {mount} of task {} did not drop its cache, so what it has read stays readable", task.name)).collect()
    }

    /// Waits for the sessions that `select` picks to go, unless one of them means to stay.
    fn wait_for_unmount(&self, select: impl Fn(&str) -> bool) -> Result<()> {
        let deadline = Instant::now() + KERNEL_TIME;
        for (_, session) in self.sessions().iter().filter(|(mount, _)| select(mount)) {
            if !(session.is_leaving() && session.wait_until_finished(deadline)) {
                let name = &self.name;
                return Err(Error::Precondition(format!(
                    "task {name} is mounted already\nEach of its mounts serves one sandbox at a time. End that one first. A relay that was cut or killed ends when its `--patience` does."
                )));
            }
        }
        Ok(())
    }
}
