//! Keeps what the task has not touched in step with the host.
//!
//! A file that the host rewrites in place keeps its node. One that the host replaces gets a new
//! node if the task may have begun to read the old, which then lives on as on any disk.

use leasefs_schema::{Name, RelPath};
use rustc_hash::FxHashMap;

use super::{Stale, Workspace};
use crate::error::FsResult;
use crate::git::GIT_FOLDER;
use crate::overlay::{Ino, Record, Tie};
use crate::source::Found;
use crate::store::folder::watch::{HostEvents, Watch};
use crate::store::{Entry, Kind, Opened};
use crate::time::Time;

/// A file that the host changed this recently is likely to be changed again.
const CHANGING_SECONDS: i64 = 2;

impl Workspace {
    pub fn absorb(&mut self, mut events: HostEvents) {
        if events.overflowed {
            let folders: Vec<Ino> = self.watches.keys().copied().collect();
            folders.into_iter().for_each(|folder| self.poll(folder));
        }
        let in_git_folders: Vec<_> = events.names.extract_if(|(folder, _)| *folder == GIT_FOLDER).collect();
        if in_git_folders.iter().any(|(_, name)| name.as_bytes() == b"index") {
            let entry =
                |path: RelPath| Some((self.overlay.find(&path.parent()?)?.0, Name::new(path.file_name()).ok()?));
            events.names.extend(self.source.secrets().into_iter().filter_map(entry));
        }
        let mut changed_folders = Vec::new();
        for (folder, name) in events.names {
            let stale_before = self.stale.len();
            match self.refresh(folder, &name) {
                // Two writes within one tick of the host's clock leave the same version.
                Ok(Some(Found::Visible(Entry { kind: Kind::File, .. }))) if self.stale.len() == stale_before => {
                    let served = self.folder(folder).ok().and_then(|node| node.entries.get(&name));
                    served.into_iter().for_each(|ino| self.mark_stale(Stale::Node(ino)));
                }
                Ok(_) => {}
                Err(error) => tracing::debug!(%error, "a change on the host was not followed"),
            }
            changed_folders.extend((self.stale.len() > stale_before).then_some(folder));
        }
        changed_folders.sort_unstable();
        changed_folders.dedup();
        for folder in changed_folders {
            self.refresh_folder_itself(folder).ok();
        }
        let repacked = self.source.git.take_repacked();
        let known: Vec<Ino> = repacked.iter().filter_map(|path| Some(self.overlay.find(path)?.0)).collect();
        known.into_iter().for_each(|folder| self.poll(folder));
    }

    /// The folders that have to be polled, for want of a watch.
    pub fn unwatched(&self) -> Vec<Ino> {
        self.polled.iter().copied().collect()
    }

    pub fn has_unwatched(&self) -> bool {
        !self.polled.is_empty()
    }

    pub fn poll(&mut self, folder: Ino) {
        if let Err(error) = self.rescan(folder) {
            tracing::debug!(%error, "a host folder could not be polled");
        }
    }

    /// Call before the first look into a store folder, so that no change can fall in between.
    pub(super) fn watch(&mut self, folder: Ino, path: &RelPath) -> FsResult<()> {
        if !self.watches.contains_key(&folder) && !self.polled.contains(&folder) {
            self.rewatch(folder, path)?;
        }
        Ok(())
    }

    /// Says whether the watch is certainly on the same host folder as before.
    fn rewatch(&mut self, folder: Ino, path: &RelPath) -> FsResult<bool> {
        let Some(inbox) = self.inbox.clone() else { return Ok(false) };
        if self.source.store().remote().is_some() {
            self.unwatch(folder);
            self.watches.insert(folder, None);
            return Ok(true);
        }
        let watch =
            self.source.locate(path)?.and_then(|(store, path)| Watch::new(store.folder()?, &path, &inbox, folder));
        let is_same = watch
            .as_ref()
            .zip(self.watches.get(&folder).and_then(Option::as_ref))
            .is_some_and(|(new, old)| new.is_same_folder(old));
        self.unwatch(folder);
        match watch {
            Some(watch) => drop(self.watches.insert(folder, Some(watch))),
            None => {
                if self.polled.is_empty() {
                    inbox.ring();
                }
                self.polled.insert(folder);
            }
        }
        Ok(is_same)
    }

    pub(super) fn unwatch(&mut self, folder: Ino) {
        self.watches.remove(&folder);
        self.polled.remove(&folder);
    }

    /// Opens a file that the host is busy with before its size is given out, so that a reader who
    /// trusts that size gets the bytes that belong to it. False if the host was quicker.
    pub(super) fn hold_if_changing(&mut self, ino: Ino) -> bool {
        if let Ok(node) = self.overlay.node(ino)
            && let (Tie::Follows(version), Kind::File) = (node.tie, node.kind())
            && Time::now().secs.saturating_sub(version.ctime.secs) < CHANGING_SECONDS
            && self.descriptors.get(ino).is_none()
            && self.pin(ino).is_none()
            && self.source.store().folder().is_some()
            && let Ok(path) = self.overlay.path(ino)
            && let Ok(opened) = self.source.open_file(&path)
        {
            let held = opened.filter(|(_, entry)| entry.version.is_same_file(&version));
            let Some((Opened::File(file), _)) = held else { return false };
            self.descriptors.insert(ino, file);
        }
        true
    }

    /// Compares one name with the store. Returns what is there, unless the task has covered it.
    pub(super) fn refresh(&mut self, folder: Ino, name: &Name) -> FsResult<Option<Found>> {
        let Some(folder_path) = self.mirrored_path(folder)? else { return Ok(None) };
        let path = folder_path.join(name)?;
        if self.is_covered(folder, name, &path)? {
            return Ok(None);
        }
        self.watch(folder, &folder_path)?;
        let place = self.source.policy().place(&path);
        let found = self.source.find(&path, &place)?;
        self.reconcile(folder, name, &path, found.visible())?;
        Ok(Some(found))
    }

    fn is_covered(&mut self, folder: Ino, name: &Name, path: &RelPath) -> FsResult<bool> {
        if self.overlay.base(path).is_some() || self.is_concealed(folder, name) {
            return Ok(true);
        }
        let known = self.folder(folder)?.entries.get(name);
        let is_own = known.is_some_and(|ino| self.overlay.node(ino).is_ok_and(|node| node.is_own()));
        if is_own {
            self.shadowing.insert((folder, name.clone()));
        }
        Ok(is_own)
    }

    pub(super) fn rescan(&mut self, folder: Ino) -> FsResult<()> {
        let Some(folder_path) = self.mirrored_path(folder)? else { return Ok(()) };
        self.rewatch(folder, &folder_path)?;
        let stale_before = self.stale.len();
        let known = self.folder(folder)?.entries.iter().map(|(name, _)| (name.clone(), None));
        let mut entries: FxHashMap<Name, Option<Entry>> = known.collect();
        entries.extend(self.source.list(&folder_path)?.into_iter().map(|(name, _, entry)| (name, Some(entry))));
        self.overlay.cached_mut(folder)?.listed = true;
        for (name, entry) in entries {
            let path = folder_path.join(&name)?;
            if !self.is_covered(folder, &name, &path)? {
                self.reconcile(folder, &name, &path, entry)?;
            }
        }
        if self.stale.len() > stale_before { self.refresh_folder_itself(folder) } else { Ok(()) }
    }

    fn refresh_folder_itself(&mut self, folder: Ino) -> FsResult<()> {
        let Some(path) = self.mirrored_path(folder)? else { return Ok(()) };
        let entry = self.source.locate(&path)?.map(|(store, path)| store.stat(&path)).transpose()?.flatten();
        if let Some(entry) = entry.filter(|entry| entry.kind == Kind::Folder) {
            let node = self.overlay.cached_mut(folder)?;
            node.meta.mtime = node.meta.mtime.max(entry.version.mtime);
            node.meta.ctime = node.meta.ctime.max(entry.version.ctime);
            if node.listed {
                self.recount_subfolders(folder)?;
            }
        }
        self.mark_stale(Stale::Node(folder));
        Ok(())
    }

    fn reconcile(&mut self, folder: Ino, name: &Name, path: &RelPath, entry: Option<Entry>) -> FsResult<()> {
        let known = self.folder(folder)?.entries.get(name);
        if let Some((ino, entry)) = known.zip(entry)
            && self.can_adopt(ino, &entry)?
        {
            return self.adopt(ino, path, &entry);
        }
        if known.is_none() && entry.is_none() {
            return Ok(());
        }
        let is_free = known.map_or(Ok(true), |ino| self.take_out(folder, name, ino))?;
        if let Some(entry) = entry.filter(|_| is_free)
            && self.folder(folder)?.listed
        {
            self.overlay.follow(folder, name, path, &entry);
        }
        if is_free {
            self.mark_stale(Stale::Entry { folder, name: name.clone() });
            self.mark_stale(Stale::Node(folder));
        }
        Ok(())
    }

    fn can_adopt(&self, ino: Ino, entry: &Entry) -> FsResult<bool> {
        let node = self.overlay.node(ino)?;
        Ok(match (node.tie, entry.kind) {
            (_, kind) if kind != node.kind() => false,
            (Tie::Follows(version), Kind::File) => {
                version.ino == entry.version.ino || (!node.served && self.descriptors.get(ino).is_none())
            }
            (Tie::Follows(version), Kind::Symlink) => version == entry.version,
            _ => true,
        })
    }

    fn adopt(&mut self, ino: Ino, path: &RelPath, entry: &Entry) -> FsResult<()> {
        let node = self.overlay.cached_mut(ino)?;
        if let Tie::Follows(version) = node.tie
            && version != entry.version
        {
            (node.tie, node.meta) = (Tie::Follows(entry.version), entry.into());
            if version.is_partial() && version.is_same_file(&entry.version) {
                // The kernel was told not to cache it.
                return Ok(());
            }
            // Dropping the entry first waits for a lookup that still carries the old attributes.
            if let Some((folder, name)) = node.links.first().cloned().filter(|_| entry.kind == Kind::File) {
                self.mark_stale(Stale::Entry { folder, name });
            }
            self.mark_stale(Stale::Node(ino));
            if self.pin(ino).is_some() {
                self.descriptors.close(ino);
            }
        }
        if self.watches.contains_key(&ino) && !self.rewatch(ino, path)? {
            self.rescan(ino)?;
        }
        Ok(())
    }

    pub(super) fn take_out_entries(&mut self, folder: Ino) -> FsResult<()> {
        let entries: Vec<(Name, Ino)> =
            self.overlay.node(folder)?.entries.iter().map(|(name, ino)| (name.clone(), ino)).collect();
        for (name, child) in entries {
            if !self.overlay.node(child)?.is_own() && self.take_out(folder, &name, child)? {
                self.mark_stale(Stale::Entry { folder, name });
            }
        }
        self.mark_stale(Stale::Node(folder));
        Ok(())
    }

    /// Takes away what followed the store. A folder stays if the task has something in it.
    fn take_out(&mut self, folder: Ino, name: &Name, ino: Ino) -> FsResult<bool> {
        self.take_out_entries(ino)?;
        let node = self.overlay.node(ino)?;
        if !node.entries.is_empty() {
            return Ok(false);
        }
        if node.is_journaled() {
            self.overlay.record([Record::Unlink { folder, name: name.clone() }])?;
        } else {
            self.overlay.unfollow(folder, name);
        }
        self.release(ino);
        Ok(true)
    }
}
