//! The tasks of one state folder: finding, loading and deleting them.

mod access;
mod actions;
mod copies;
mod damaged;
mod evidence;
mod grants;
mod housekeeping;
mod implicit;
mod keys;
mod names;
mod resolve;
mod responses;
mod slips;
mod tokens;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use leasefs_proto::v1::GrantRequest;
use leasefs_schema::token::key_id;
use leasefs_schema::{ManifestFile, TaskName};
use parking_lot::Mutex;

pub use actions::Acted;
pub use grants::Granted;
pub use housekeeping::Busy;
pub use tokens::Access;

use self::resolve::Resolver;
use crate::audit::{Audit, Entry, Kind};
use crate::config::Config;
use crate::database::Database;
use crate::disk::if_present;
use crate::error::{Doing, Error, Result};
use crate::fleet::Fleet;
use crate::gate::{self, Check, Gate};
use crate::monitor::Monitor;
use crate::quota::Usage;
use crate::reservations::Reservations;
use crate::snapshots::{self, Snapshot};
use crate::state::StateFolder;
use crate::store::named::Stores;
use crate::task::{Grant, Services, Task, Work};

pub struct Broker {
    services: Services,
    pub gate: Gate,
    pub config: Config,
    /// Set once the broker has been told to stop.
    pub is_stopping: AtomicBool,
    refused_tokens: AtomicU64,
    /// The tasks in memory, each with when it was last asked for. At most one instance of a task
    /// exists, since two would append to one journal.
    loaded: Mutex<HashMap<TaskName, (Arc<Task>, Instant)>>,
    /// The names of the tasks that are being made, so that two grants of one make one task.
    pub creating: Reservations,
    trusting_key: Mutex<()>,
    /// Held so that changes of terms are saved in the order in which they were made.
    saving_terms: Mutex<()>,
    /// How many requests and mounts are under way, and when the last one ended.
    activity: Mutex<(usize, Instant)>,
}

impl std::ops::Deref for Broker {
    type Target = Services;

    fn deref(&self) -> &Services {
        &self.services
    }
}

pub fn task_name(text: &str) -> Result<TaskName> {
    text.parse().map_err(|error| Error::Invalid(format!("{error}")))
}

impl Broker {
    /// The caller holds the state folder's broker lock.
    pub fn open(state: StateFolder, config: Config) -> Result<Arc<Self>> {
        let database = Arc::new(Database::open(&state)?);
        let key = state.signing_key()?;
        let audit = Arc::new(Audit::open(&state.audit(), key.clone()).doing(|| "open the audit record".into())?);
        let fleet = config
            .fleet
            .as_ref()
            .map(|settings| Fleet::new(settings, state.path(), key_id(&key.verifying_key())))
            .transpose()?;
        let (monitor, alarms) =
            Monitor::open(config.rules.clone(), config.labels.clone(), database.clone(), audit.clone(), fleet.clone())?;
        let stores = Stores::new(&state, config.cache_bytes.0, |path| Ok(Config::load(path)?.stores)).into();
        let broker = Arc::new(Self {
            services: Services {
                state,
                stores,
                audit,
                monitor,
                credentials: config.credentials.clone().into(),
                fleet: fleet.clone(),
            },
            is_stopping: false.into(),
            refused_tokens: 0.into(),
            gate: Gate::new(
                key,
                database,
                Check { command: config.check.clone(), timeout: config.check_timeout.0 },
                fleet,
            ),
            config,
            loaded: Mutex::default(),
            creating: Reservations::default(),
            trusting_key: Mutex::default(),
            saving_terms: Mutex::default(),
            activity: Mutex::new((0, Instant::now())),
        });
        broker.obey(alarms)?;
        broker.finish_commits(Gate::has_interrupted_commit)?;
        broker.prune_histories();
        broker.keep_house();
        Ok(broker)
    }

    /// Recovers the tasks whose folders `select` picks.
    pub fn finish_commits(&self, select: fn(&Path) -> bool) -> Result<()> {
        for name in self.gate.database.task_names((0, ""), u32::MAX)? {
            if self.gate.database.task(&name)?.is_some_and(|row| select(&self.state.task(&row.id)))
                && let Err(error) = self.with_work(&name, |_| Ok(()))
            {
                tracing::error!(task = %name, %error, "an interrupted commit is still unfinished");
            }
        }
        Ok(())
    }

    /// What a grant would refuse the manifest for, or else what looks like a slip in it.
    pub fn check_manifest(&self, request: &GrantRequest) -> Result<Vec<String>> {
        let file = request.manifest.as_ref().ok_or_else(|| Error::Invalid("the request has no manifest".into()))?;
        let file = ManifestFile { name: &file.name, text: &file.text };
        let manifest = Resolver { request, state: &self.state, stores: &self.stores }.parse(file)?;
        Ok(slips::warnings(file, &manifest))
    }

    pub fn task(&self, name: &TaskName) -> Result<Arc<Task>> {
        self.load(&mut self.loaded.lock(), name)
    }

    fn load(&self, loaded: &mut HashMap<TaskName, (Arc<Task>, Instant)>, name: &TaskName) -> Result<Arc<Task>> {
        if let Some((task, used)) = loaded.get_mut(name) {
            *used = Instant::now();
            return Ok(task.clone());
        }
        let database = &self.gate.database;
        let row = database.task(name)?.ok_or_else(|| Error::NoTask(name.clone()))?;
        let parent = row.parent.as_ref().map(|id| database.task_by_id(id)).transpose()?.flatten();
        let parent = parent.map(|parent| self.load(loaded, &parent.name)).transpose()?;
        let verified = row.token.verify(&self.gate.key.verifying_key());
        let claims = verified.map_err(|cause| Error::Damaged { task: name.clone(), cause })?.claims;
        let mut grant = Grant { spent: database.spent(&row.id)?, row, claims };
        parent.iter().for_each(|parent| grant.bind_to(parent));
        let task = Arc::new(Task::new(self, grant, parent)?);
        loaded.insert(name.clone(), (task.clone(), Instant::now()));
        Ok(task)
    }

    /// Those of the named tasks that still exist.
    pub fn existing(&self, names: Vec<TaskName>) -> Result<Vec<Arc<Task>>> {
        names.iter().map(|name| self.task(name)).filter(|task| !matches!(task, Err(Error::NoTask(_)))).collect()
    }

    /// The tasks in memory, which include all that are mounted.
    pub fn loaded_tasks(&self) -> Vec<Arc<Task>> {
        self.loaded.lock().values().map(|(task, _)| task.clone()).collect()
    }

    /// The tasks that were delegated from this one, each after its parent. A damaged one has no access, and is left out.
    pub fn delegates(&self, task: &Task) -> Result<Vec<Arc<Task>>> {
        let delegates = self.gate.database.delegates(&task.id)?.into_iter().map(|name| self.task(&name));
        delegates
            .filter(|task| !matches!(task, Err(Error::NoTask(_) | Error::Damaged { .. } | Error::Failed { .. })))
            .collect()
    }

    /// Puts on the meters all that draws on the same quotas as `task`, but for the task itself.
    pub fn load_relatives(&self, task: &Task) -> Result<()> {
        let root = task.root();
        let delegates = self.delegates(root)?;
        let relatives = delegates.iter().map(Arc::as_ref).chain([root]).filter(|relative| relative.id != task.id);
        relatives.into_iter().try_for_each(|relative| match relative.work() {
            Err(Error::NoTask(_)) => Ok(()),
            work => work?.load_all(),
        })
    }

    /// Runs `action` with the task's work lock, and with no commit of the task half done.
    pub fn with_work<T>(&self, name: &TaskName, action: impl FnOnce(&mut Work) -> Result<T>) -> Result<T> {
        let task = self.task(name)?;
        let mut work = task.work()?;
        self.gate.recover(&mut work)?;
        action(&mut work)
    }

    /// Returns the commits and stashes that went with the task.
    pub fn discard(&self, name: &TaskName, may_go: impl FnOnce(&mut Work) -> Result<()>) -> Result<Vec<String>> {
        let task = self.task(name)?;
        let _family = task.family.lock();
        self.with_work(name, |work| {
            let task = work.task;
            may_go(work)?;
            let delegates = self.delegates(task)?;
            if !delegates.is_empty() {
                self.revoke(&delegates);
            }
            Task::end_sessions(&[task], |_| format!("task {name} was discarded"));
            // A task whose store is gone can still be discarded.
            let unlanded = gate::unlanded(work).unwrap_or_default();
            let is_metered = task.parent.is_some() && work.grant.claims.manifest.quota.read_bytes.is_some();
            let read = if is_metered { work.bytes_read().unwrap_or_default() } else { 0 };
            if read > 0 {
                self.gate.database.save_reading(&work.grant.claims.grant, read)?;
                task.meter().replace(Usage::default(), Usage::read(read));
            }
            let mut loaded = self.loaded.lock();
            self.gate.database.delete_task(&task.id)?;
            loaded.remove(name);
            drop(loaded);
            work.mark_discarded();
            self.delete_files(name, &task.folder)?;
            self.record_ending(task, Entry::new(Kind::Discard, "discard"));
            Ok(unlanded)
        })
    }

    /// What remains of a task that is out of the database.
    fn delete_files(&self, name: &TaskName, folder: &Path) -> Result<()> {
        self.fleet.iter().for_each(|fleet| fleet.note_moved(name.as_str()));
        // Most tasks have one, and one that is left behind does no harm.
        self.state.sandbox_door(name.as_str()).and_then(std::fs::remove_file).ok();
        if_present(std::fs::remove_dir_all(folder)).map(drop).doing(|| format!("delete {}", folder.display()))
    }

    /// Succeeds if discarding the task would lose only by-products, and disturb nobody.
    pub fn check_is_finished(&self, work: &mut Work) -> Result<()> {
        let (task, grant) = (work.task, work.grant.clone());
        let has_ended = task.lease.is_over();
        let reason = if task.is_mounted() {
            "it is running"
        } else if !self.delegates(task)?.is_empty() {
            "it has delegates"
        } else if !has_ended && task.lease.terms().freeze.is_some() {
            "it is frozen"
        } else if !has_ended && !grant.row.default_manifest && self.gate.database.receipts(&task.id)?.is_empty() {
            "its token may still be used"
        } else if !snapshots::list(work)?.iter().all(Snapshot::is_expendable) {
            "it has snapshots, which may hold work; `leasefs discard` deletes it anyway"
        } else if gate::review(work, &Default::default())?.has_work() {
            "it has uncommitted work"
        } else {
            return Ok(());
        };
        Err(Error::Precondition(reason.into()))
    }

    pub fn end_all_sessions(&self, reason: &str) {
        let tasks = self.loaded_tasks();
        Task::end_sessions(&tasks.iter().map(Arc::as_ref).collect::<Vec<_>>(), |_| reason.into());
    }
}
