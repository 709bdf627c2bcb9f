//! The tasks of one state folder, and what can be done to them.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use leasefs_proto::v1::GrantRequest;
use leasefs_schema::text::quote_path;
use leasefs_schema::token::key_id;
use leasefs_schema::{Amendment, Claims, Manifest, Mount, RelPath, TaskName, Token};
use parking_lot::Mutex;

use crate::asks::Answer;
use crate::audit::{Audit, Entry, Kind};
use crate::config::Config;
use crate::database::{Database, TaskRow};
use crate::disk::{if_present, random_hex};
use crate::error::{Doing, Error, Result};
use crate::gate::{self, Check, Gate, Selection};
use crate::grant::Resolver;
use crate::lease::{Ended, Terms};
use crate::state::StateFolder;
use crate::task::{Grant, Task, Work};
use crate::time::{format_ms, now_ms};

/// A task that nobody has used for this long gives its memory back.
const UNLOAD_AFTER: Duration = Duration::from_secs(30);
/// What is known of a history that no task has used for this long is deleted.
const HISTORY_LIFETIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// After so many bad tokens, only their number is recorded.
const MAX_RECORDED_TOKEN_REFUSALS: u64 = 1000;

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

pub struct Granted {
    pub task: Arc<Task>,
    pub token: Token,
    pub created: bool,
}

/// Which tasks a request is about.
pub enum Target {
    Task(TaskName),
    Agent(String),
    Workflow(String),
    All,
}

fn host_path(mount: &Mount, path: &RelPath) -> PathBuf {
    Path::new(&mount.store).join(OsStr::from_bytes(path.as_bytes()))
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

    /// The task that `token` gives access to right now.
    pub fn authorize(&self, token: &Token) -> Result<Arc<Task>> {
        self.check_token(token).inspect_err(|error| {
            let count = self.refused_tokens.fetch_add(1, Ordering::Relaxed) + 1;
            if count <= MAX_RECORDED_TOKEN_REFUSALS || count.is_power_of_two() {
                let reason = error.to_string();
                let entry = Entry::new(Kind::Refusal, "attach").because(reason.lines().next().unwrap_or_default());
                // It is refused either way.
                self.audit.record(Entry { count: Some(count), ..entry }).ok();
            }
        })
    }

    fn check_token(&self, token: &Token) -> Result<Arc<Task>> {
        let claims = token.verify(&self.gate.key.verifying_key())?;
        let task = self.task(&claims.task)?;
        let name = &task.name;
        if task.grant().claims.grant != claims.grant {
            return Err(Error::Denied(format!(
                "the token was replaced by a later grant of task {name}\nUse the newest token."
            )));
        }
        task.lease.check().map_err(|ended| Error::Denied(ended.explain(name)))?;
        Ok(task)
    }

    pub fn grant(&self, request: &GrantRequest) -> Result<Granted> {
        let resolver = Resolver { request, state: &self.state };
        let name = task_name(&if request.task.is_empty() {
            format!("task-{}", &random_hex()[..8])
        } else {
            request.task.clone()
        })?;
        let creating = self.creating.lock();
        let created = self.gate.database.task(&name)?.is_none();
        if created {
            let (manifest, default_manifest) = resolver.authored(None)?;
            let row = TaskRow {
                id: random_hex(),
                name: name.clone(),
                token: Token::new(""),
                revoked: false,
                default_manifest,
                created_ms: now_ms(),
                audit_seq: self.audit.last_seq(),
                terms: Terms::starting_now(&manifest),
            };
            let grant = self.sign(row, manifest, &resolver)?;
            let made = self.inherit(&grant, &request.from_task).and_then(|()| self.save_grant(&grant));
            if made.is_err() {
                std::fs::remove_dir_all(self.state.task(&grant.row.id)).ok();
            }
            made?;
            return Ok(Granted { task: self.task(&name)?, token: grant.row.token, created });
        }
        drop(creating);
        if !request.from_task.is_empty() {
            return Err(Error::Precondition(format!(
                "task {name} exists, so it cannot start from another\nUse a new task name."
            )));
        }
        let token = self.with_work(&name, |work| {
            if work.task.lease.check() == Err(Ended::Revoked) {
                return Err(Error::Denied(Ended::Revoked.explain(&name)));
            }
            let (manifest, default_manifest) = resolver.authored(Some(&work.grant))?;
            work.wait_until_unmounted()?;
            let grant = self.sign(
                TaskRow { default_manifest, terms: Terms::starting_now(&manifest), ..work.grant.row.clone() },
                manifest,
                &resolver,
            )?;
            self.save_grant(&grant)?;
            work.replace_grant(grant);
            Ok(work.grant.row.token.clone())
        })?;
        Ok(Granted { task: self.task(&name)?, token, created })
    }

    fn save_grant(&self, grant: &Grant) -> Result<()> {
        let expiry = format!("until {}", format_ms(grant.claims.expires_ms));
        for mount in grant.claims.manifest.mounts.iter().filter(|mount| !mount.is_implicit()) {
            grant.record(
                &self.audit,
                Entry::new(Kind::Grant, "grant").at(mount.store.as_ref(), None).with_detail(&expiry),
            )?;
        }
        self.gate.database.save_task(&grant.row)
    }

    fn sign(&self, row: TaskRow, mut manifest: Manifest, resolver: &Resolver) -> Result<Grant> {
        resolver.add_implicit(&mut manifest, &self.state.task(&row.id))?;
        let claims = Claims {
            broker: key_id(&self.gate.key.verifying_key()),
            task: row.name.clone(),
            grant: random_hex(),
            issued_ms: row.terms.expiry.start_ms(),
            expires_ms: row.terms.expiry.wall_ms(),
            manifest,
        };
        Ok(Grant {
            committed: self.gate.database.committed(&row.id)?,
            row: TaskRow { token: Token::sign(&claims, &self.gate.key), ..row },
            claims,
        })
    }

    /// Gives a task that is not saved yet the scratch and ignored files of the task named `from`.
    fn inherit(&self, grant: &Grant, from: &str) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        let heir = Task::new(&self.state, &self.audit, grant.clone());
        let mut heir = heir.work()?;
        self.with_work(&task_name(from)?, |giver| {
            let (givers, heirs) = (giver.mounts(), heir.mounts());
            if givers[0].store != heirs[0].store {
                return Err(Error::Precondition(format!(
                    "task {from} belongs to {}\nName a task of this project.",
                    givers[0].store
                )));
            }
            giver.flush()?;
            for mount in &heirs {
                let is_twin =
                    |other: &&Mount| other.name == mount.name && (mount.is_implicit() || other.store == mount.store);
                let Some(twin) = givers.iter().find(is_twin).filter(|twin| giver.overlay_folder(twin).exists()) else {
                    continue;
                };
                let copying = || format!("copy the files of task {from}");
                let source = giver.workspace(twin)?;
                let mut source = source.lock();
                source.overlay.fork_to(&heir.overlay_folder(mount)).doing(copying)?;
                if !mount.is_implicit() {
                    let dropped = gate::all_but_by_products(&mut source).doing(copying)?;
                    let inherited = heir.workspace(mount)?;
                    let mut inherited = inherited.lock();
                    inherited.revert(&dropped).doing(copying)?;
                    // What only the giver's own rules left out would be a change of the heir's.
                    gate::all_but_by_products(&mut inherited)
                        .and_then(|rest| inherited.revert(&rest))
                        .doing(copying)?;
                }
            }
            Ok(())
        })
    }

    pub fn select(&self, target: &Target) -> Result<Vec<Arc<Task>>> {
        let is_meant = |task: &Arc<Task>| match target {
            Target::Agent(agent) => task.grant().claims.manifest.agent == *agent,
            Target::Workflow(workflow) => task.grant().claims.manifest.workflow == *workflow,
            Target::Task(_) | Target::All => true,
        };
        match target {
            Target::Task(name) => Ok(vec![self.task(name)?]),
            _ => Ok(self.tasks()?.into_iter().filter(is_meant).collect()),
        }
    }

    /// Starts the task's lease afresh. Its token's end does not move.
    pub fn renew(&self, task: &Task) -> Result<()> {
        if let Err(ended @ (Ended::Expired { .. } | Ended::Revoked)) = task.lease.check() {
            return Err(Error::Precondition(ended.explain(&task.name)));
        }
        let terms = task.lease.renew();
        task.wake_sessions();
        self.gate.database.save_terms(&task.id, terms)
    }

    /// Grants or withdraws single paths. The task's token stays good.
    pub fn amend(&self, name: &TaskName, amendment: Amendment, paths: &Selection) -> Result<()> {
        self.with_work(name, |work| {
            let mut grant = Grant::clone(&work.grant);
            let mounts = &mut grant.claims.manifest.mounts;
            let authored = mounts.iter().take_while(|mount| !mount.is_implicit()).count();
            let (selected, mut amended) = (paths.resolve(&mounts[..authored])?, Vec::new());
            for (mount, paths) in mounts.iter_mut().zip(selected) {
                for path in paths {
                    mount.amend(amendment, &path).map_err(Error::Invalid)?;
                    amended.push(host_path(mount, &path));
                }
            }
            let (kind, action) = match amendment {
                Amendment::Read => (Kind::Grant, "allow"),
                Amendment::Write => (Kind::Grant, "allow writing"),
                Amendment::StopAsking => (Kind::Grant, "stop asking"),
                Amendment::Withdraw => (Kind::Revocation, "withdraw"),
            };
            amended.iter().try_for_each(|path| work.record(Entry::new(kind, action).at(path, None)))?;
            grant.row.token = Token::sign(&grant.claims, &self.gate.key);
            grant.row.terms = work.task.lease.terms();
            self.gate.database.save_task(&grant.row)?;
            work.amend_grant(grant)
        })
    }

    /// Answers the opens that wait for these paths. `for_task` spares later ones the wait.
    pub fn answer_asks(
        &self,
        name: &TaskName,
        paths: &Selection,
        answer: Answer,
        for_task: bool,
        person: &str,
    ) -> Result<()> {
        let task = self.task(name)?;
        let (grant, waiting) = (task.grant(), task.asks.list());
        let mounts: Vec<_> =
            grant.claims.manifest.mounts.iter().filter(|mount| !mount.is_implicit()).cloned().collect();
        let selected = mounts.iter().zip(paths.resolve(&mounts)?);
        let files: Vec<_> =
            selected.flat_map(|(mount, paths)| paths.into_iter().map(|path| host_path(mount, &path))).collect();
        if let Some(file) = files.iter().find(|file| waiting.iter().all(|ask| ask.path != **file)) {
            let file = quote_path(file.as_os_str().as_bytes());
            return Err(Error::Precondition(format!(
                "task {name} is not waiting to open {file}\n`leasefs approve` lists what is waiting."
            )));
        }
        for file in &files {
            let action = if answer == Answer::Yes { "approve" } else { "deny" };
            grant.record(
                &self.audit,
                Entry::new(Kind::Approval, action).at(file, None).with_detail(format!("by {person}")),
            )?;
        }
        if for_task && answer == Answer::Yes {
            self.amend(name, Amendment::StopAsking, paths)?;
        }
        files.iter().for_each(|file| task.asks.answer(file, answer));
        Ok(())
    }

    /// Returns what could not be stopped.
    pub fn revoke(&self, tasks: &[Arc<Task>]) -> Vec<String> {
        let tasks: Vec<&Task> = tasks.iter().map(Arc::as_ref).collect();
        for task in &tasks {
            task.lease.revoke();
            task.wake_sessions();
        }
        let saved = self.gate.database.revoke_tasks(&tasks.iter().map(|task| task.id.as_str()).collect::<Vec<_>>());
        let mut unstopped = Task::end_sessions(&tasks, |name| Ended::Revoked.explain(name));
        unstopped.extend(
            saved.err().map(|error| {
                format!("the revocation was not saved, so it lasts only until the broker restarts: {error}")
            }),
        );
        tasks.iter().for_each(|task| self.record_ending(task, Entry::new(Kind::Revocation, "revoke")));
        self.audit.seal();
        unstopped
    }

    /// Ending access must work even where recording it does not.
    fn record_ending(&self, task: &Task, entry: Entry) {
        if let Err(error) = task.grant().record(&self.audit, entry) {
            tracing::warn!(task = %task.name, %error, "the end of a task is not on the record");
        }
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
