//! A store as one mount may see it: without what is hidden, and with private git folders.

use std::io;
use std::sync::Arc;

use leasefs_schema::{Mount, Name, Operation, Place, Policy, RelPath, Secrecy};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::git::{GitFolders, GitSettings, Repositories, Route, Sensitivity};
use crate::monitor::Subject;
use crate::store::folder::watch::Inbox;
use crate::store::{Entry, Kind, Opened, SharedStore, Store};

/// A file with a key's name that is larger than this is hidden unread.
const MAX_SNIFFED_BYTES: u64 = 4 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Found {
    Absent,
    /// Something is there that the task must not see or replace.
    Hidden,
    Visible(Entry),
}

impl Found {
    pub fn visible(self) -> Option<Entry> {
        if let Self::Visible(entry) = self { Some(entry) } else { None }
    }
}

/// The store with the rules applied.
struct Screen {
    store: SharedStore,
    policy: Arc<Policy>,
    pins: FxHashMap<RelPath, blake3::Hash>,
    /// A tool can do without its config, but not with one that it cannot read.
    hides_unpinned: bool,
    repositories: Repositories,
    /// The paths that are hidden unless git tracks them.
    secrets: FxHashSet<RelPath>,
}

pub struct Source {
    screen: Screen,
    pub git: GitFolders,
    call: Vec<Mount>,
    subject: Arc<Subject>,
}

impl Screen {
    fn admit(&mut self, path: &RelPath, place: &Place, entry: Entry) -> io::Result<Found> {
        let folder = entry.kind == Kind::Folder;
        let is_secret = || -> io::Result<bool> {
            Ok(match place.secrecy(folder) {
                Secrecy::Public => false,
                Secrecy::Secret => true,
                Secrecy::SecretIfKey if entry.version.size > MAX_SNIFFED_BYTES => true,
                Secrecy::SecretIfKey => self.store.read_file(path, MAX_SNIFFED_BYTES).map_or(true, |bytes| {
                    bytes.is_some_and(|bytes| memchr::memmem::find(&bytes, b"PRIVATE KEY").is_some())
                }),
            })
        };
        let hidden = entry.kind == Kind::Untouchable
            || place.decide(Operation::Read { folder }).is_err()
            || (entry.kind != Kind::File && self.pins.contains_key(path))
            || (self.hides_unpinned && self.is_unpinned(path))
            || (is_secret()? && !self.tracks_secret(path));
        Ok(if hidden { Found::Hidden } else { Found::Visible(entry) })
    }

    fn is_unpinned(&self, path: &RelPath) -> bool {
        let hash = || self.store.open_file(path).ok()??.0.hash().ok();
        self.pins.get(path).is_some_and(|pin| hash() != Some(*pin))
    }

    fn tracks_secret(&mut self, path: &RelPath) -> bool {
        self.secrets.insert(path.clone());
        // An index that cannot be read tracks nothing, which hides more.
        self.tracks(path).unwrap_or(false)
    }

    fn tracks(&mut self, path: &RelPath) -> io::Result<bool> {
        match self.store.remote() {
            Some(remote) => Ok(remote.is_git() && self.store.stat(path)?.is_some()),
            None => self.repositories.tracks(&self.store.host_path(path)),
        }
    }

    /// How sensitive a path in git's history is.
    fn judge(&mut self, path: &RelPath) -> io::Result<Sensitivity> {
        let place = self.policy.place(path);
        if place.decide(Operation::Read { folder: false }).is_err() || self.policy.cite_ask(&place).is_some() {
            return Ok(Sensitivity::Forbidden);
        }
        if place.secrecy(false) == Secrecy::Public {
            return Ok(Sensitivity::Free);
        }
        let found = self.store.stat(path)?.map(|entry| self.admit(path, &place, entry)).transpose()?;
        Ok(if found == Some(Found::Hidden) { Sensitivity::Forbidden } else { Sensitivity::Guarded })
    }
}

impl Source {
    /// `call` is the rules of a delegated call, which narrow the mount's.
    pub fn new(
        store: SharedStore,
        mount: &Mount,
        call: Vec<Mount>,
        git: GitSettings,
        subject: Arc<Subject>,
    ) -> io::Result<Self> {
        let mut pins: FxHashMap<_, _> = FxHashMap::default();
        for (path, pin) in mount.layers().chain(&call).flat_map(|layer| &layer.pin) {
            let hash = blake3::Hash::from_hex(pin.hex()).map_err(io::Error::other)?;
            let known = pins.entry(RelPath::new(path.as_bytes()).map_err(io::Error::other)?).or_insert(hash);
            if *known != hash {
                // No content has both hashes, and none has this one.
                *known = [0; 32].into();
            }
        }
        let policy = Arc::new(Policy::for_call(mount, &call).map_err(io::Error::other)?);
        let screen = Screen {
            store,
            policy,
            pins,
            hides_unpinned: mount.is_implicit(),
            repositories: Repositories::default(),
            secrets: Default::default(),
        };
        Ok(Self { screen, git: GitFolders::new(git), call, subject })
    }

    /// Which git objects may be lent is worked out again too.
    pub fn set_rules(&mut self, mount: &Mount) -> io::Result<()> {
        self.screen.policy = Arc::new(Policy::for_call(mount, &self.call).map_err(io::Error::other)?);
        self.git.set_rules(serde_json::to_string(mount)?);
        Ok(())
    }

    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    pub fn call(&self) -> &[Mount] {
        &self.call
    }

    pub fn store(&self) -> &SharedStore {
        &self.screen.store
    }

    /// Returns the view that it had.
    pub fn swap_view(&mut self, view: SharedStore) -> SharedStore {
        std::mem::replace(&mut self.screen.store, view)
    }

    pub fn policy(&self) -> &Arc<Policy> {
        &self.screen.policy
    }

    pub fn pin(&self, path: &RelPath) -> Option<blake3::Hash> {
        self.screen.pins.get(path).copied()
    }

    pub fn has_pins(&self) -> bool {
        !self.screen.pins.is_empty()
    }

    pub fn report_to(&mut self, inbox: Option<Arc<Inbox>>) {
        self.screen.repositories.report_to(inbox);
    }

    /// The paths that a change of git's index can hide or show.
    pub fn secrets(&self) -> Vec<RelPath> {
        self.screen.secrets.iter().cloned().collect()
    }

    pub fn is_tracked(&mut self, path: &RelPath) -> io::Result<bool> {
        self.screen.tracks(path)
    }

    fn route(&mut self, path: &RelPath, enter: bool) -> io::Result<Route> {
        let Self { screen, git, .. } = self;
        match screen.store.clone().folder() {
            Some(folder) => git.route(folder, path, enter, &mut |path| screen.judge(path)),
            None => Ok(Route::Store),
        }
    }

    /// The real folder and path behind a path that was found visible.
    pub fn locate(&mut self, path: &RelPath) -> io::Result<Option<(SharedStore, RelPath)>> {
        Ok(match self.route(path, true)? {
            Route::Store => Some((self.screen.store.clone(), path.clone())),
            Route::Inside { folder, path } => Some((folder as SharedStore, path)),
            Route::GitFolder | Route::Hidden => None,
        })
    }

    /// What is at `path`, whose folder is visible.
    pub fn find(&mut self, path: &RelPath, place: &Place) -> io::Result<Found> {
        self.examine(path, place, None)
    }

    /// `listed` is what a listing of the real folder showed there, to save looking again.
    fn examine(&mut self, path: &RelPath, place: &Place, listed: Option<Entry>) -> io::Result<Found> {
        let look = |folder: &dyn Store, path| listed.map_or_else(|| folder.stat(path), |entry| Ok(Some(entry)));
        if !place.is_git() {
            let entry = look(&*self.screen.store, path)?;
            return entry.map_or(Ok(Found::Absent), |entry| self.screen.admit(path, place, entry));
        }
        let entry = match self.route(path, false)? {
            Route::Inside { folder, path: inside } => look(&*folder, &inside)?,
            Route::GitFolder => look(&*self.screen.store, path)?.map(|entry| Entry {
                kind: Kind::Folder,
                mode: 0o755,
                links: 2,
                ..entry
            }),
            // On a store that ignores letter case, `.GIT` would be the real git folder.
            Route::Store if self.screen.store.remote().is_some() && look(&*self.screen.store, path)?.is_none() => None,
            Route::Store | Route::Hidden => return Ok(Found::Hidden),
        };
        entry.map_or(Ok(Found::Absent), |entry| self.screen.admit(path, place, entry))
    }

    /// The visible entries of a visible folder.
    pub fn list(&mut self, path: &RelPath) -> io::Result<Vec<(Name, RelPath, Entry)>> {
        let Some((folder, real_path)) = self.locate(path)? else { return Ok(Vec::new()) };
        let place = self.policy().place(path);
        let mut visible = Vec::new();
        for (name, entry) in folder.list(&real_path)? {
            let Ok(path) = path.join(&name) else { continue };
            let place = self.policy().step(&place, name.as_bytes());
            if let Found::Visible(entry) = self.examine(&path, &place, Some(entry))? {
                visible.push((name, path, entry));
            }
        }
        Ok(visible)
    }

    pub fn open_file(&mut self, path: &RelPath) -> io::Result<Option<(Opened, Entry)>> {
        self.locate(path)?.map_or(Ok(None), |(folder, path)| folder.open_file(&path))
    }

    pub fn read_link(&mut self, path: &RelPath) -> io::Result<Option<Vec<u8>>> {
        self.locate(path)?.map_or(Ok(None), |(folder, path)| folder.read_link(&path))
    }
}
