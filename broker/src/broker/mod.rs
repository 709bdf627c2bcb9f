//! The tasks of one state folder: finding, loading and deleting them.

mod access;
mod grants;
mod resolve;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use leasefs_schema::TaskName;
use parking_lot::Mutex;

pub use access::Target;

use crate::audit::{Audit, Entry, Kind};
use crate::config::Config;
use crate::database::{Database, TaskRow};
use crate::disk::if_present;
use crate::error::{Doing, Error, Result};
use crate::gate::{self, Check, Gate};
use crate::lease::Ended;
use crate::state::StateFolder;
use crate::task::{Grant, Task, Work};

/// A task that nobody has used for this long gives its memory back.
const UNLOAD_AFTER: Duration = Duration::from_secs(30);
/// What is known of a history that no task has used for this long is deleted.
const HISTORY_LIFETIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);

pub struct Broker {
    pub state: StateFolder,
    pub gate: Gate,
    pub audit: Arc<Audit>,
    pub config: Config,
    /// Set once the broker has been told to stop.
    pub is_stopping: AtomicBool,
    refused_tokens: AtomicU64,
    /// The tasks in memory, each with when it was last asked for. At most one instance of a task
    /// exists, since two would append to one journal.
    loaded: Mutex<HashMap<TaskName, (Arc<Task>, Instant)>>,
    /// Held while a task is made, so that two grants of a new name make one task.
    creating: Mutex<()>,
    /// How many requests and mounts are under way, and when the last one ended.
    activity: Mutex<(usize, Instant)>,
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
    pub fn open(state: StateFolder, config: Config) -> Result<Self> {
        let database = Database::open(&state)?;
        let key = state.signing_key()?;
        let broker = Self {
            audit: Audit::open(&state.audit(), key.clone()).doing(|| "open the audit record".into())?.into(),
            is_stopping: false.into(),
            refused_tokens: 0.into(),
            gate: Gate::new(key, database, Check { command: config.check.clone(), timeout: config.check_timeout.0 }),
            config,
            state,
            loaded: Mutex::default(),
            creating: Mutex::default(),
            activity: Mutex::new((0, Instant::now())),
        };
        for row in broker.gate.database.tasks()? {
            if Gate::has_interrupted_commit(&broker.state.task(&row.id))
                && let Err(error) = broker.with_work(&row.name, |_| Ok(()))
            {
                tracing::error!(task = %row.name, %error, "an interrupted commit is still unfinished");
            }
        }
        broker.prune_histories();
        broker.keep_house();
        Ok(broker)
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
        let mut loaded = self.loaded.lock();
        let task = match loaded.remove(name) {
            Some((task, _)) => task,
            None => {
                let row = self.gate.database.task(name)?.ok_or_else(|| Error::NoTask(name.clone()))?;
                Arc::new(Task::new(&self.state, &self.audit, self.verified(row)?))
            }
        };
        loaded.insert(name.clone(), (task.clone(), Instant::now()));
        Ok(task)
    }

    pub fn tasks(&self) -> Result<Vec<Arc<Task>>> {
        let existing = |row: TaskRow| match self.task(&row.name) {
            Err(Error::NoTask(_)) => None,
            task => Some(task),
        };
        self.gate.database.tasks()?.into_iter().filter_map(existing).collect()
    }

    fn verified(&self, row: TaskRow) -> Result<Grant> {
        let claims = row
            .token
            .verify(&self.gate.key.verifying_key())
            .doing(|| format!("trust the stored grant of task {}", row.name))?;
        Ok(Grant { committed: self.gate.database.committed(&row.id)?, row, claims })
    }

    /// Runs `action` with the task's work lock, and with no commit of the task half done.
    pub fn with_work<T>(&self, name: &TaskName, action: impl FnOnce(&mut Work) -> Result<T>) -> Result<T> {
        let task = self.task(name)?;
        let mut work = task.work()?;
        self.gate.recover(&mut work)?;
        action(&mut work)
    }

    /// Returns the commits and stashes that went with the task.
    pub fn discard(&self, name: &TaskName) -> Result<Vec<String>> {
        self.with_work(name, |work| {
            let task = work.task;
            Task::end_sessions(&[task], |name| format!("task {name} was discarded"));
            // A task whose store is gone can still be discarded.
            let unlanded = gate::unlanded(work).unwrap_or_default();
            let mut loaded = self.loaded.lock();
            self.gate.database.delete_task(&task.id)?;
            loaded.remove(name);
            drop(loaded);
            work.mark_discarded();
            // Most tasks have one, and one that is left behind does no harm.
            self.state.sandbox_door(name.as_str()).and_then(std::fs::remove_file).ok();
            if_present(std::fs::remove_dir_all(&task.folder)).doing(|| format!("delete {}", task.folder.display()))?;
            self.record_ending(task, Entry::new(Kind::Discard, "discard"));
            Ok(unlanded)
        })
    }

    pub fn end_all_sessions(&self, reason: &str) {
        let tasks: Vec<_> = self.loaded.lock().values().map(|(task, _)| task.clone()).collect();
        Task::end_sessions(&tasks.iter().map(Arc::as_ref).collect::<Vec<_>>(), |_| reason.into());
    }

    /// Signs and prunes the record, and frees what idle tasks hold.
    pub fn keep_house(&self) {
        self.audit.seal();
        if let Err(error) = self.audit.prune(self.config.keep_audit.0) {
            tracing::warn!(%error, "old audit records could not be deleted");
        }
        self.unload_idle_tasks();
    }

    fn unload_idle_tasks(&self) {
        let is_idle = |_: &TaskName, (task, used): &mut (Arc<Task>, Instant)| {
            // A revocation that could not be saved exists only here.
            let is_unsaved = || {
                task.lease.check() == Err(Ended::Revoked)
                    && !matches!(self.gate.database.task(&task.name), Ok(Some(TaskRow { revoked: true, .. })))
            };
            Arc::strong_count(task) == 1 && used.elapsed() > UNLOAD_AFTER && !is_unsaved()
        };
        // Collected, so that they are freed after the lock is released.
        let _idle: Vec<_> = self.loaded.lock().extract_if(is_idle).collect();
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
