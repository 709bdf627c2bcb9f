//! A task: its grant, its lease, a workspace for each mount, and the sessions attached to those.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use leasefs_schema::{Claims, Manifest, Mount, Policy, RelPath, TaskName};
use parking_lot::{Mutex, MutexGuard};

use crate::asks::Asks;
use crate::audit::{Audit, Entry, Trail};
use crate::credential::Credential;
use crate::database::{Origin, TaskRow};
use crate::disk::if_present;
use crate::error::{Doing, Error, Result};
use crate::fleet::Fleet;
use crate::fuse::Session;
use crate::git::GitSettings;
use crate::lease::{Lease, Terms};
use crate::monitor::{Monitor, Subject};
use crate::notice::Notice;
use crate::overlay::Overlay;
use crate::progress::Progress;
use crate::quota::{Meter, Usage};
use crate::source::Source;
use crate::state::StateFolder;
use crate::store::Folder;
use crate::store::named::Stores;
use crate::workspace::Workspace;

/// How long a mount's kernel gets to write back or drop what it has cached.
const KERNEL_TIME: Duration = Duration::from_secs(10);

pub type SharedWorkspace = Arc<Mutex<Workspace>>;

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
    pub credentials: BTreeMap<String, Arc<Credential>>,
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
    /// The config's, and those that were lent to it.
    pub credentials: Mutex<BTreeMap<String, Arc<Credential>>>,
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

#[derive(Default)]
struct Loaded {
    /// By mount.
    workspaces: BTreeMap<String, SharedWorkspace>,
    discarded: bool,
}

impl Loaded {
    fn unload(&mut self) {
        for workspace in std::mem::take(&mut self.workspaces).into_values() {
            workspace.lock().retire();
        }
    }
}

/// A parent's meter outlives its delegates.
impl Drop for Loaded {
    fn drop(&mut self) {
        self.unload();
    }
}

/// The sole right to load a task's workspaces, attach to them, review them or replace its grant.
pub struct Work<'a> {
    pub task: &'a Task,
    pub grant: Arc<Grant>,
    loaded: MutexGuard<'a, Loaded>,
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
            credentials: credentials.clone().into(),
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
        self.lineage().find_map(|task| task.credentials.lock().get(name).cloned())
    }

    pub fn check_is_not_evidence(&self) -> Result<()> {
        if !self.subject.is_quarantined() {
            return Ok(());
        }
        let name = &self.name;
        Err(Error::Denied(format!(
            "task {name} is quarantined, so its work is kept as it is\n`leasefs diff {name}` shows it, and `leasefs discard {name} --quarantined` deletes it."
        )))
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

    pub fn work(&self) -> Result<Work<'_>> {
        let loaded = self.loaded.lock();
        if loaded.discarded {
            Err(Error::NoTask(self.name.clone()))
        } else {
            Ok(Work { task: self, grant: self.grant(), loaded })
        }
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

impl Work<'_> {
    pub fn record(&self, entry: Entry) -> Result<()> {
        self.grant.record(&self.task.audit, entry)
    }

    pub fn mounts(&self) -> Vec<Mount> {
        self.grant.claims.manifest.mounts.clone()
    }

    pub fn authored_mounts(&self) -> Vec<Mount> {
        self.grant.claims.manifest.authored_mounts().cloned().collect()
    }

    /// Puts the overlays of all mounts on the meter.
    pub fn load_all(&mut self) -> Result<()> {
        for mount in &self.grant.clone().claims.manifest.mounts {
            if !self.loaded.workspaces.contains_key(&mount.name) && self.overlay_folder(mount).exists() {
                self.workspace(mount)?;
            }
        }
        Ok(())
    }

    pub fn bytes_read(&mut self) -> Result<u64> {
        self.load_all()?;
        Ok(self.loaded.workspaces.values().map(|workspace| workspace.lock().overlay.bytes_read()).sum())
    }

    pub fn overlay_folder(&self, mount: &Mount) -> PathBuf {
        self.task.folder.join("overlays").join(&mount.name)
    }

    /// The mount's workspace under the task's own rules.
    pub fn workspace(&mut self, mount: &Mount) -> Result<SharedWorkspace> {
        let Some(workspace) = self.loaded.workspaces.get(&mount.name) else { return self.open(mount, &[]) };
        let (name, locked) = (&self.task.name, workspace.lock());
        let obstacle = if !locked.source.store().folder().is_none_or(Folder::is_at_its_path) {
            format!(
                "{} was moved or replaced while task {name} had it mounted\nEnd that mount, and try again.",
                mount.store
            )
        } else if locked.overlay.is_retired() {
            format!("a mount of task {name} is ending after a fault\nTry again.")
        } else if locked.is_for_call {
            format!("a delegated call is running in task {name}\nTry again when it has ended.")
        } else {
            return Ok(workspace.clone());
        };
        drop(locked);
        self.task.wait_for_unmount(|name| name == mount.name).map_err(|_| Error::Precondition(obstacle))?;
        self.open(mount, &[])
    }

    /// Loads the mount's workspace afresh. The mount must have no session.
    fn open(&mut self, mount: &Mount, calls: &[Manifest]) -> Result<SharedWorkspace> {
        // The old one stays on the meter until the new one is on it, so the quota never opens up.
        let old = self.loaded.workspaces.get(&mount.name).cloned();
        let mut old = old.as_ref().map(|old| old.lock());
        let (mut folder, mut call) = (self.overlay_folder(mount), Vec::new());
        if !mount.is_implicit() {
            call.extend(calls.iter().map(|call| call.rules_for(mount)));
        } else if !calls.is_empty() {
            // A call gets a copy of the home and the caches, since the task would run what it left there.
            let copy = self.task.folder.join("call").join(&mount.name);
            let copied =
                if_present(std::fs::remove_dir_all(&copy)).and_then(|_| if_present(Overlay::freeze(&folder, &copy)));
            folder = copied.map(|_| copy).doing(|| "copy the task's home for a call".into())?;
        }
        let mut opened = self.load(mount, call, &folder, self.task.meter())?;
        opened.is_for_call = !calls.is_empty();
        let workspace = Arc::new(Mutex::new(opened));
        old.iter_mut().for_each(|old| old.retire());
        self.loaded.workspaces.insert(mount.name.clone(), workspace.clone());
        Ok(workspace)
    }

    /// A copy of the mount's overlay, only to be looked at.
    pub fn load_copy(&self, mount: &Mount, folder: &Path) -> Result<Workspace> {
        self.load(mount, Vec::new(), folder, Meter::new(Default::default(), Usage::default(), None))
    }

    fn load(&self, mount: &Mount, call: Vec<Mount>, folder: &Path, meter: Arc<Meter>) -> Result<Workspace> {
        let load = || -> std::io::Result<Workspace> {
            let store = self.task.stores.open(mount, Some(self.task.folder.join("git/~pins")))?;
            let root = store.stat(&RelPath::root())?.ok_or(std::io::ErrorKind::NotFound)?;
            let overlay = Overlay::open(folder, &root, meter)?;
            let git = GitSettings {
                seeds: self.task.folder.join("git").join(&mount.name),
                histories: self.task.state.histories(),
                rules: serde_json::to_string(mount)?,
                monitor: self.task.subject.monitor.clone(),
                trust_history: mount.layers().all(|layer| layer.git_history),
                owner: (0, 0),
            };
            let manifest = &self.grant.claims.manifest;
            let trail =
                Trail::new(self.task.audit.clone(), self.task.name.as_str(), &manifest.agent, manifest.quota.files);
            Ok(Workspace::new(
                overlay,
                Source::new(store, mount, call, git, self.task.subject.clone())?,
                trail,
                !mount.is_implicit(),
            ))
        };
        load().doing(|| format!("open {} for task {}", mount.store, self.task.name))
    }

    /// Runs `action` while no overlay of the task changes.
    pub fn hold_still<T>(&self, action: impl FnOnce() -> T) -> Result<T> {
        self.collect_mapped_writes()?;
        let _locked: Vec<_> = self.loaded.workspaces.values().map(|workspace| workspace.lock()).collect();
        Ok(action())
    }

    fn announce_rights(&self, mount: &Mount, workspace: &mut Workspace) -> std::io::Result<()> {
        if mount.is_implicit() {
            return Ok(());
        }
        workspace.notice = Some((self.task.notice.clone(), mount.at.clone()));
        self.task.notice.set_rights(mount, workspace.source.call(), workspace.source.policy())
    }

    /// Makes `session` the one session of a mount, and gives it a workspace with nothing cached.
    pub fn attach(
        &mut self,
        mount: &Mount,
        calls: &[Manifest],
        session: &Arc<Session>,
        owner: (u32, u32),
    ) -> Result<SharedWorkspace> {
        self.task.wait_for_unmount(|name| name == mount.name)?;
        let is_fresh = self.loaded.workspaces.get(&mount.name).is_none_or(|workspace| workspace.lock().is_fresh());
        let workspace = if is_fresh && calls.is_empty() { self.workspace(mount) } else { self.open(mount, calls) }?;
        self.load_all()?;
        let mounting = || format!("mount {}", mount.store);
        workspace.lock().attach(session.inbox.clone(), owner).doing(mounting)?;
        self.announce_rights(mount, &mut workspace.lock()).doing(mounting)?;
        self.task.sessions.lock().insert(mount.name.clone(), session.clone());
        Ok(workspace)
    }

    /// Brings in what running processes wrote through mappings.
    pub fn collect_mapped_writes(&self) -> Result<()> {
        let reviewed = self.grant.claims.manifest.authored_mounts();
        for workspace in reviewed.filter_map(|mount| self.loaded.workspaces.get(&mount.name)) {
            workspace.lock().call_for_mapped_writes(|_, _| true);
        }
        self.flush()
    }

    /// Waits until the kernels have dropped what is stale.
    pub fn flush(&self) -> Result<()> {
        self.task.flush(|name| self.grant.claims.manifest.authored_mounts().any(|mount| mount.name == name))
    }

    pub fn wait_until_unmounted(&self) -> Result<()> {
        self.task.wait_for_unmount(|_| true)
    }

    /// Its grant as it stands now, under its parent's present rules.
    pub fn rebound(&self) -> Grant {
        let mut grant = Grant::clone(&self.grant);
        grant.row.terms = self.task.lease.terms();
        self.task.parent.iter().for_each(|parent| grant.bind_to(parent));
        grant
    }

    /// Call [`Work::wait_until_unmounted`] first.
    pub fn replace_grant(&mut self, grant: Grant) {
        self.loaded.unload();
        self.task.subject.follow(&grant.claims.manifest);
        *self.task.meter.lock() = grant.meter(self.task.parent.as_deref());
        self.task.lease.change(|terms| *terms = Terms { freeze: terms.freeze, ..grant.row.terms });
        self.grant = Arc::new(grant);
        *self.task.grant.lock() = self.grant.clone();
    }

    /// Changes the rules of the present grant, under running mounts too.
    pub fn amend_grant(&mut self, grant: Grant) -> Result<()> {
        self.task.subject.follow(&grant.claims.manifest);
        let earlier = std::mem::replace(&mut self.grant, Arc::new(grant));
        *self.task.grant.lock() = self.grant.clone();
        self.task.changed.notify_waiters();
        let mounts = self.grant.claims.manifest.mounts.iter().zip(&earlier.claims.manifest.mounts);
        let applied = mounts.filter(|(new, old)| new != old).try_for_each(|(mount, _)| {
            let Some(workspace) = self.loaded.workspaces.get(&mount.name) else { return Ok(()) };
            let changing = || format!("change the rules for {}", mount.store);
            // Mapped writes that were made under the old rules should still arrive.
            let policy = Policy::new(mount).doing(changing)?;
            let is_hidden = |path: RelPath| policy.place(&path).is_hidden();
            workspace.lock().call_for_mapped_writes(|workspace, ino| {
                workspace.overlay.node(ino).is_ok_and(|node| node.is_own())
                    || workspace.overlay.path(ino).is_ok_and(is_hidden)
            });
            self.flush().ok();
            workspace.lock().set_rules(mount).doing(changing)?;
            self.announce_rights(mount, &mut workspace.lock()).doing(changing)
        });
        if applied.is_err() {
            Task::end_sessions(&[self.task], |task| {
                format!("the rules of task {} changed, and its mount could not follow", task.name)
            });
        }
        applied.and_then(|()| self.flush())
    }

    pub fn mark_discarded(&mut self) {
        self.loaded.unload();
        self.loaded.discarded = true;
    }
}
