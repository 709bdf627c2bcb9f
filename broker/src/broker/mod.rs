//! The tasks of one state folder: finding, loading and deleting them.

mod access;
mod actions;
mod copies;
mod grants;
mod keys;
mod names;
mod resolve;
mod responses;
mod slips;
mod tokens;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use leasefs_proto::v1::GrantRequest;
use leasefs_schema::token::key_id;
use leasefs_schema::{ManifestFile, TaskName};
use parking_lot::Mutex;

pub use actions::Acted;
pub use grants::Granted;
pub use tokens::Access;

use self::resolve::Resolver;
use crate::audit::{Audit, Entry, Kind};
use crate::config::Config;
use crate::database::{Database, TaskRow};
use crate::disk::if_present;
use crate::error::{Doing, Error, Result};
use crate::fleet::Fleet;
use crate::gate::{self, Check, Gate};
use crate::lease::Ended;
use crate::monitor::Monitor;
use crate::quota::Usage;
use crate::snapshots::{self, Snapshot};
use crate::state::StateFolder;
use crate::store::named::Stores;
use crate::task::{Grant, Services, Task, Work};

/// A task that nobody has used for this long gives its memory back.
const UNLOAD_AFTER: Duration = Duration::from_secs(30);
/// What is known of a history that no task has used for this long is deleted.
const HISTORY_LIFETIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);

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
    /// Held while a task is made, so that two grants of a new name make one task.
    creating: Mutex<()>,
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

/// The broker, kept from counting as idle.
pub struct Busy(Arc<Broker>);

impl std::ops::Deref for Busy {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut activity = self.0.activity.lock();
        *activity = (activity.0 - 1, Instant::now());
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
        let (monitor, orders) =
            Monitor::open(config.rules.clone(), config.labels.clone(), database.clone(), audit.clone(), fleet.clone())?;
        let stores = Stores::new(&state, config.cache_bytes.0, |path| Ok(Config::load(path)?.stores)).into();
        let broker = Arc::new(Self {
            services: Services {
                state,
                stores,
                audit,
                monitor,
                credentials: config.credentials.clone(),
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
            creating: Mutex::default(),
            saving_terms: Mutex::default(),
            activity: Mutex::new((0, Instant::now())),
        });
        broker.obey(orders)?;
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

    pub fn while_none_is_made<T>(&self, action: impl FnOnce() -> T) -> T {
        let _creating = self.creating.lock();
        action()
    }

    pub fn busy(self: &Arc<Self>) -> Busy {
        self.activity.lock().0 += 1;
        Busy(self.clone())
    }

    pub fn idle_time(&self) -> Duration {
        let (under_way, since) = *self.activity.lock();
        if under_way == 0 { since.elapsed() } else { Duration::ZERO }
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
        let claims = verified.doing(|| format!("trust the stored grant of task {name}"))?.claims;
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

    pub fn tasks(&self) -> Result<Vec<Arc<Task>>> {
        self.existing(self.gate.database.task_names((0, ""), u32::MAX)?)
    }

    /// The tasks in memory, which include all that are mounted.
    pub fn loaded_tasks(&self) -> Vec<Arc<Task>> {
        self.loaded.lock().values().map(|(task, _)| task.clone()).collect()
    }

    /// The tasks that were delegated from this one, each after its parent.
    pub fn delegates(&self, task: &Task) -> Result<Vec<Arc<Task>>> {
        self.existing(self.gate.database.delegates(&task.id)?)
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
            self.fleet.iter().for_each(|fleet| fleet.note_moved(name.as_str()));
            // Most tasks have one, and one that is left behind does no harm.
            self.state.sandbox_door(name.as_str()).and_then(std::fs::remove_file).ok();
            if_present(std::fs::remove_dir_all(&task.folder)).doing(|| format!("delete {}", task.folder.display()))?;
            self.record_ending(task, Entry::new(Kind::Discard, "discard"));
            Ok(unlanded)
        })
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

    /// Signs and prunes the record, and frees what idle tasks hold.
    pub fn keep_house(&self) {
        self.audit.seal();
        if let Err(error) = self.audit.prune(self.config.keep_audit.0) {
            tracing::warn!(%error, "old audit records could not be deleted");
        }
        if let Err(error) = self.gate.database.prune_answers() {
            tracing::warn!(%error, "old answers could not be deleted");
        }
        self.gate.shown.drop_unused();
        self.unload_idle_tasks();
    }

    fn unload_idle_tasks(&self) {
        let mut loaded = self.loaded.lock();
        let is_busy = |(task, used): &&(Arc<Task>, Instant)| task.is_mounted() || used.elapsed() <= UNLOAD_AFTER;
        // Unloading a task takes it off the meter that its relatives draw on.
        let busy: HashSet<String> = loaded.values().filter(is_busy).map(|(task, _)| task.root().id.clone()).collect();
        let is_idle = |_: &TaskName, (task, _): &mut (Arc<Task>, Instant)| {
            // A revocation that could not be saved exists only here.
            let is_unsaved = || {
                task.lease.check() == Err(Ended::Revoked)
                    && !matches!(self.gate.database.task(&task.name), Ok(Some(TaskRow { revoked: true, .. })))
            };
            Arc::strong_count(task) == 1 && !busy.contains(&task.root().id) && !is_unsaved()
        };
        // Collected, so that they are freed after the lock is released.
        let _idle: Vec<_> = loaded.extract_if(is_idle).collect();
        drop(loaded);
    }

    /// They are caches, so failing to delete one loses nothing.
    fn prune_histories(&self) {
        for entry in std::fs::read_dir(self.state.histories()).into_iter().flatten().flatten() {
            let last_used = entry.path().join("lock").metadata().and_then(|lock| lock.modified());
            if last_used.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > HISTORY_LIFETIME)) {
                std::fs::remove_dir_all(entry.path()).ok();
            }
        }
    }
}
