//! Loading a task's workspaces, attaching to them, and changing the grant that they follow.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use leasefs_schema::{Manifest, Mount, Policy, RelPath};
use parking_lot::{Mutex, MutexGuard};

use super::{Grant, Task};
use crate::audit::{Entry, Trail};
use crate::disk::if_present;
use crate::error::{Doing, Error, Result};
use crate::fuse::Session;
use crate::git::GitSettings;
use crate::lease::Terms;
use crate::overlay::Overlay;
use crate::quota::{Meter, Usage};
use crate::source::Source;
use crate::store::Folder;
use crate::workspace::Workspace;

pub type SharedWorkspace = Arc<Mutex<Workspace>>;

#[derive(Default)]
pub(super) struct Loaded {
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
    pub fn work(&self) -> Result<Work<'_>> {
        let loaded = self.loaded.lock();
        if loaded.discarded {
            Err(Error::NoTask(self.name.clone()))
        } else {
            Ok(Work { task: self, grant: self.grant(), loaded })
        }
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
