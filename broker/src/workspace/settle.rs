//! Hands paths back to the store: after a commit, or to drop their changes.

use leasefs_schema::{Name, RelPath};

use super::{Stale, Workspace};
use crate::error::FsResult;
use crate::overlay::{Base, Hash, Meta, Record, Tie};
use crate::store::{Entry, Kind};
use crate::time::Time;

impl Workspace {
    /// The store needs no change at `path`, so from here on the path follows it again and costs no
    /// quota. `hash` is given if the store has the task's very content. Settle a folder before its
    /// entries.
    pub fn settle(&mut self, path: &RelPath, hash: Option<Hash>) -> FsResult<()> {
        self.deleted.remove(path);
        if self.overlay.find(path).is_some() {
            let is_own = |above: &RelPath| self.overlay.find(above).is_some_and(|(_, node)| node.is_own());
            let own_folders: Vec<RelPath> = path.ancestors().take_while(is_own).collect();
            own_folders.iter().rev().try_for_each(|folder| self.settle_one(folder, None))?;
        }
        self.settle_one(path, hash)
    }

    fn settle_one(&mut self, path: &RelPath, hash: Option<Hash>) -> FsResult<()> {
        let Some((ino, node)) = self.overlay.find(path).filter(|(_, node)| node.is_own()) else {
            return self.drop_change(path);
        };
        let (kind, meta, body, has_one_name) = (node.kind(), node.meta, node.body.clone(), node.links.len() == 1);
        let above = path
            .parent()
            .and_then(|above| Some((self.overlay.find(&above).filter(|(_, node)| !node.is_own())?.0, above)));
        if let Some((folder, above)) = &above {
            self.watch(*folder, above)?;
        }
        let Some(entry) = self.source.store().stat(path)?.filter(|entry| entry.kind == kind) else {
            return if kind == Kind::Untouchable { self.forget_base(path) } else { self.drop_change(path) };
        };
        let place = self.source.policy().place(path);
        let can_follow = has_one_name && above.is_some() && self.source.find(path, &place)?.visible().is_some();
        let record = match kind {
            Kind::Untouchable => return Ok(()),
            Kind::Folder if can_follow => {
                Record::Put { ino, meta: Meta { mode: entry.mode, ..meta }, body, tie: Tie::Leads }
            }
            _ if can_follow => {
                Record::Put { ino, meta: (&entry).into(), body: (&entry).into(), tie: Tie::Follows(entry.version) }
            }
            // A file with hard links, which do not travel, or with a name that the host now hides,
            // stays the task's, on a new base.
            _ if hash.is_some() => {
                let base = Base { hash, is_committed: true, ..Base::of(Entry { mode: meta.mode, ..entry }) };
                Record::Displace { path: path.clone(), base: base.into() }
            }
            _ => return Ok(()),
        };
        self.overlay.record([Record::Settle { path: path.clone() }, record])?;
        let node = self.overlay.cached_mut(ino)?;
        (node.writable, node.served) = (None, false);
        self.mark_stale(Stale::Node(ino));
        if kind == Kind::Folder && can_follow && self.inbox.is_some() {
            // The kernel may have cached its listing, and names that it lacks.
            self.polled.insert(ino);
        }
        Ok(())
    }

    pub fn forget_base(&mut self, path: &RelPath) -> FsResult<()> {
        self.overlay.record([Record::Settle { path: path.clone() }])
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

    /// Drops the task's changes at these sorted paths. A folder stays if something in it
    /// does, unless it is in the way of a file of the store's.
    pub fn revert(&mut self, paths: &[RelPath]) -> FsResult<()> {
        for path in paths.iter().rev() {
            if let Some((folder, _)) = self.overlay.find(path)
                && self.overlay.base(path).is_some_and(|base| base.entry.kind != Kind::Folder)
            {
                self.overlay
                    .journaled_under(folder, path)?
                    .iter()
                    .rev()
                    .try_for_each(|(path, _)| self.drop_change(path))?;
            }
            self.drop_change(path)?;
        }
        paths.iter().try_for_each(|path| self.settle_one(path, None))?;
        self.recount_all_deletions();
        Ok(())
    }

    /// Shows the store at `path` again. A folder with something in it is left as it is.
    fn drop_change(&mut self, path: &RelPath) -> FsResult<()> {
        let own = self.overlay.find(path).filter(|(_, node)| node.is_own());
        if own.is_some_and(|(_, node)| !node.entries.is_empty()) {
            return Ok(());
        }
        let own = own.map(|(ino, node)| (ino, node.is_folder()));
        let above = path.parent().and_then(|above| self.overlay.find(&above));
        let Some((folder, _)) = above.filter(|(_, node)| node.is_folder()) else { return self.forget_base(path) };
        let name = Name::new(path.file_name())?;
        if let Some((ino, is_folder)) = own {
            let mut records = self.entries_changed(folder, -i32::from(is_folder), Time::now())?;
            records.extend([Record::Settle { path: path.clone() }, Record::Unlink { folder, name: name.clone() }]);
            self.overlay.record(records)?;
            self.release(ino);
            self.mark_stale(Stale::Entry { folder, name: name.clone() });
            self.mark_stale(Stale::Node(folder));
        } else {
            self.forget_base(path)?;
        }
        if self.inbox.is_some() { self.refresh(folder, &name).map(drop) } else { Ok(()) }
    }
}
