//! Finding and listing names. The store's entries enter the tree here, as they are asked for.

use leasefs_schema::{Name, RelPath};
use rustix::io::Errno;

use super::{Attributes, Workspace};
use crate::error::FsResult;
use crate::overlay::{Body, Entries, Ino, Node, ROOT, Tie};
use crate::priority::heavy_if;
use crate::store::Kind;
use crate::store::remote::Wanted;

/// How often to chase a file that the host keeps replacing.
const HOLD_TRIES: usize = 8;

/// After this many lookups in one host folder more will follow, and listing it is cheaper.
const RUN_OF_LOOKUPS: u8 = 4;
/// A host folder of this size has up to about 2,000 entries.
const SMALL_FOLDER_BYTES: u64 = 64 << 10;

pub struct Listed<'a> {
    pub name: &'a [u8],
    /// Where a listing goes on after this entry.
    pub position: u64,
    pub attributes: Attributes,
}

impl Workspace {
    /// A found node gains a reference, which [`Workspace::forget`] gives back.
    pub fn lookup(&mut self, folder: Ino, name: &Name) -> FsResult<Option<Attributes>> {
        self.is_entered = true;
        let mut found = self.child(folder, name)?;
        for _ in 0..HOLD_TRIES {
            if found.is_none_or(|ino| self.hold_if_changing(ino)) {
                break;
            }
            self.refresh(folder, name)?;
            found = self.child(folder, name)?;
        }
        if let Some(ino) = found
            && self.complete(ino)?
        {
            found = self.child(folder, name)?;
        }
        if found.is_none() {
            self.record_if_hidden(folder, name)?;
        }
        found.map(|ino| self.hand_out(ino)).transpose()
    }

    pub fn forget(&mut self, ino: Ino, references: u64) {
        if let Ok(node) = self.overlay.cached_mut(ino) {
            node.lookups = node.lookups.saturating_sub(references);
            self.release(ino);
        }
    }

    /// Offers the entries after `position` until `take` refuses one. With `referenced`, each one
    /// taken gains a reference, except `.` and `..`.
    pub fn list(
        &mut self,
        folder: Ino,
        mut position: u64,
        referenced: bool,
        mut take: impl FnMut(Listed) -> bool,
    ) -> FsResult<()> {
        self.is_entered = true;
        self.fill(folder)?;
        let above = self.folder(folder)?.links.first().map_or(folder, |(above, _)| *above);
        for (name, at, ino) in [(".", 1, folder), ("..", Entries::FIRST_POSITION - 1, above)] {
            if position < at && !take(Listed { name: name.as_bytes(), position: at, attributes: self.describe(ino)? }) {
                return Ok(());
            }
        }
        while let Some((at, name, ino)) = self.folder(folder)?.entries.after(position) {
            position = at;
            if self.is_concealed(folder, &name) {
                continue;
            }
            if !take(Listed { name: name.as_bytes(), position, attributes: self.describe(ino)? }) {
                break;
            }
            self.overlay.cached_mut(ino)?.lookups += u64::from(referenced);
        }
        Ok(())
    }

    /// Whether a change on the host in this folder is reported at once, so that the kernel may cache.
    pub fn is_watched(&self, folder: Ino) -> bool {
        !self.polled.contains(&folder)
    }

    pub(super) fn hand_out(&mut self, ino: Ino) -> FsResult<Attributes> {
        self.overlay.cached_mut(ino)?.lookups += 1;
        self.describe(ino)
    }

    pub(super) fn folder(&self, ino: Ino) -> FsResult<&Node> {
        Ok(Some(self.reach(ino)?).filter(|node| node.is_folder()).ok_or(Errno::NOTDIR)?)
    }

    pub(super) fn is_concealed(&self, folder: Ino, name: &Name) -> bool {
        !self.concealed.is_empty() && self.concealed.contains(&(folder, name.clone()))
    }

    /// The folder's path, if it shows the store's entries.
    pub(super) fn mirrored_path(&self, folder: Ino) -> FsResult<Option<RelPath>> {
        let node = self.folder(folder)?;
        let is_mirror = !node.is_own() && (folder == ROOT || !node.links.is_empty());
        is_mirror.then(|| self.overlay.path(folder)).transpose()
    }

    pub(super) fn child(&mut self, folder: Ino, name: &Name) -> FsResult<Option<Ino>> {
        let node = self.folder(folder)?;
        if !self.is_watched(folder) && (node.listed || node.entries.get(name).is_some()) {
            self.refresh(folder, name)?;
        }
        let node = self.folder(folder)?;
        if let Some(ino) = node.entries.get(name) {
            return Ok((!self.is_concealed(folder, name)).then_some(ino));
        }
        let is_listed = node.listed;
        let Some(folder_path) = self.mirrored_path(folder)?.filter(|_| !is_listed) else { return Ok(None) };
        let path = folder_path.join(name)?;
        if self.overlay.base(&path).is_some() {
            return Ok(None);
        }
        let misses = &mut self.overlay.cached_mut(folder)?.misses;
        *misses = misses.saturating_add(1);
        if *misses == RUN_OF_LOOKUPS && self.is_small(folder, &folder_path) && self.fill(folder).is_ok() {
            return self.child(folder, name);
        }
        self.watch(folder, &folder_path)?;
        let place = self.source.policy().place(&path);
        Ok(self.source.find(&path, &place)?.visible().map(|entry| self.overlay.follow(folder, name, &path, &entry)))
    }

    /// Brings all of the store's entries of a folder into the tree.
    pub(super) fn fill(&mut self, folder: Ino) -> FsResult<()> {
        if self.folder(folder)?.listed {
            return Ok(());
        }
        let Some(folder_path) = self.mirrored_path(folder)? else { return Ok(()) };
        self.watch(folder, &folder_path)?;
        self.read_ahead_of(folder, Wanted::Listing);
        let is_large = self.source.store().folder().is_some() && !self.is_small(folder, &folder_path);
        heavy_if(is_large, || self.take_listing(folder, &folder_path))
    }

    /// Whether the host has it as a folder that is quick to list.
    fn is_small(&self, folder: Ino, path: &RelPath) -> bool {
        let size = match self.overlay.node(folder).map(|node| node.tie) {
            _ if self.source.store().folder().is_none() => None,
            Ok(Tie::Follows(version)) => Some(version.size),
            _ => self.source.store().stat(path).ok().flatten().map(|entry| entry.version.size),
        };
        size.is_some_and(|size| size <= SMALL_FOLDER_BYTES)
    }

    fn take_listing(&mut self, folder: Ino, folder_path: &RelPath) -> FsResult<()> {
        for (name, path, entry) in self.source.list(folder_path)? {
            match self.folder(folder)?.entries.get(&name) {
                _ if self.overlay.base(&path).is_some() => {}
                None => drop(self.overlay.follow(folder, &name, &path, &entry)),
                Some(ino) if self.overlay.node(ino)?.is_own() => drop(self.shadowing.insert((folder, name))),
                Some(_) => {}
            }
        }
        self.overlay.cached_mut(folder)?.listed = true;
        self.recount_subfolders(folder)
    }

    pub(super) fn recount_subfolders(&mut self, folder: Ino) -> FsResult<()> {
        let is_folder = |ino| self.overlay.node(ino).is_ok_and(|node| node.kind() == Kind::Folder);
        let subfolders = self.folder(folder)?.entries.iter().filter(|&(_, ino)| is_folder(ino)).count() as u32;
        self.overlay.cached_mut(folder)?.body = Body::Folder { subfolders };
        Ok(())
    }
}
