//! Hands paths back to the store: after a commit, or to leave them out of a new task.

use leasefs_schema::{Name, RelPath};

use super::{Stale, Workspace};
use crate::error::FsResult;
use crate::overlay::{Base, Body, Hash, Meta, Record, Tie};
use crate::source::Found;
use crate::store::Kind;

impl Workspace {
    /// The store now holds the task's version of `path`, whose content has this hash. From here on
    /// the path follows the store again and costs no quota. Settle a folder before its entries.
    pub fn settle(&mut self, path: &RelPath, hash: Option<Hash>) -> FsResult<()> {
        let own_folders: Vec<RelPath> =
            path.ancestors().filter(|above| self.overlay.find(above).is_some_and(|(_, node)| node.is_own())).collect();
        let is_gone = self.overlay.find(path).is_none();
        own_folders.iter().rev().filter(|_| !is_gone).try_for_each(|folder| self.settle_one(folder, None))?;
        self.settle_one(path, hash)
    }

    fn settle_one(&mut self, path: &RelPath, hash: Option<Hash>) -> FsResult<()> {
        let place = self.source.policy().place(path);
        let found = self.source.find(path, &place)?;
        let settled = Record::Settle { path: path.clone() };
        let Some((ino, node)) = self.overlay.find(path).filter(|(_, node)| node.is_own()) else {
            self.overlay.record([settled])?;
            return self.show_store_at(path);
        };
        // What the task made under a secret's name is hidden on the host now, and stays its own.
        let Some(entry) = found.visible().filter(|entry| entry.kind == node.kind()) else {
            return if found == Found::Hidden { self.overlay.record([settled]) } else { Ok(()) };
        };
        let is_mirrored = |above: RelPath| self.overlay.find(&above).is_some_and(|(_, folder)| !folder.is_own());
        let record = match entry.kind {
            Kind::Folder if path.parent().is_some_and(is_mirrored) => Record::Put {
                ino,
                meta: Meta { mode: entry.mode, ..node.meta },
                body: node.body.clone(),
                tie: Tie::Leads,
            },
            _ if node.links.len() == 1 && path.parent().is_some_and(is_mirrored) => {
                Record::Put { ino, meta: (&entry).into(), body: Body::from(&entry), tie: Tie::Follows(entry.version) }
            }
            // Hard links do not travel, so such a file stays the task's, on a new base.
            _ => Record::Displace { path: path.clone(), base: Base { entry, hash, content: None }.into() },
        };
        self.overlay.record([settled, record])?;
        let node = self.overlay.cached_mut(ino)?;
        (node.writable, node.served) = (None, false);
        self.mark_stale(Stale::Node(ino));
        if entry.kind == Kind::Folder && self.inbox.is_some() {
            // The kernel may have cached its listing, and names that it lacks.
            self.polled.insert(ino);
        }
        Ok(())
    }

    /// After a commit of everything, earlier reads no longer make a base.
    pub fn forget_served(&mut self) -> FsResult<()> {
        self.overlay.record([Record::ForgetServed])?;
        let served: Vec<_> =
            self.overlay.nodes().filter(|(_, node)| node.served && !node.is_own()).map(|(ino, _)| ino).collect();
        for ino in served {
            self.overlay.cached_mut(ino)?.served = false;
            self.mark_stale(Stale::Node(ino));
        }
        Ok(())
    }

    /// Drops the task's changes at these sorted paths, and what it has read. A folder stays if
    /// something in it does.
    pub fn revert(&mut self, paths: &[RelPath]) -> FsResult<()> {
        paths.iter().rev().try_for_each(|path| self.revert_one(path))?;
        let staying: Vec<_> = paths.iter().filter(|path| self.overlay.find(path).is_some()).collect();
        staying.into_iter().try_for_each(|folder| self.settle_one(folder, None))?;
        self.forget_served()
    }

    fn revert_one(&mut self, path: &RelPath) -> FsResult<()> {
        let mut records = vec![Record::Settle { path: path.clone() }];
        let found = self.overlay.find(path).map(|(ino, node)| (ino, node.entries.is_empty()));
        if let Some((_, false)) = found {
            return Ok(());
        }
        if let Some((folder, _)) = path.parent().and_then(|above| self.overlay.find(&above)) {
            records.push(Record::Unlink { folder, name: Name::new(path.file_name())? });
        }
        self.overlay.record(records)?;
        found.into_iter().for_each(|(ino, _)| self.release(ino));
        Ok(())
    }

    fn show_store_at(&mut self, path: &RelPath) -> FsResult<()> {
        if let Some((folder, _)) = path.parent().and_then(|above| self.overlay.find(&above)) {
            self.refresh(folder, &Name::new(path.file_name())?)?;
        }
        Ok(())
    }
}
