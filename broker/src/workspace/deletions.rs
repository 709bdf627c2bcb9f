//! Counts the store's files that are missing from the task's view, where a quota or a rule needs that.
//!
//! It goes by path, as the change set does, so no order of renames can hide a deletion. Putting a
//! file back takes it off the count; committing does not.

use leasefs_schema::RelPath;

use super::Workspace;
use crate::error::FsResult;
use crate::monitor::rules::Trigger;
use crate::overlay::{Ino, Node};
use crate::quota::{Reservation, Usage};
use crate::store::Kind;

impl Workspace {
    pub(super) fn counts_deletions(&self) -> bool {
        self.is_metered
            && (self.overlay.meter().quota.deletions.is_some()
                || self.source.subject().monitor.watches(Trigger::Deletion))
    }

    /// Whether taking the node away from `path` would be a deletion.
    pub(super) fn is_deletion(&self, path: &RelPath, ino: Ino) -> bool {
        let is_stores = |node: &Node| {
            matches!(node.kind(), Kind::File | Kind::Symlink) && (!node.is_own() || self.replaces_a_file(path))
        };
        self.counts_deletions()
            && self.overlay.node(ino).is_ok_and(is_stores)
            && !self.source.policy().place(path).is_never_committed()
    }

    pub(super) fn reserve_deletions(&self, count: usize) -> FsResult<Reservation> {
        self.overlay.meter().reserve(Usage::deletions(count))
    }

    pub(super) fn recount_all_deletions(&mut self) {
        let displaced = self.overlay.bases().take_while(|_| self.counts_deletions());
        displaced.chain(&self.deleted).cloned().collect::<Vec<_>>().iter().for_each(|path| self.recount_deletion(path));
    }

    /// Call it for each path that has just gained or lost a name.
    pub(super) fn recount_deletion(&mut self, path: &RelPath) {
        if !self.counts_deletions() {
            return;
        }
        let before = Usage::deletions(self.deleted.len());
        let is_deleted = self.replaces_a_file(path)
            && self.overlay.find(path).is_none_or(|(_, node)| !matches!(node.kind(), Kind::File | Kind::Symlink))
            && !self.source.policy().place(path).is_never_committed();
        if is_deleted {
            self.deleted.insert(path.clone());
        } else {
            self.deleted.remove(path);
        }
        self.overlay.meter().replace(before, Usage::deletions(self.deleted.len()));
    }

    fn replaces_a_file(&self, path: &RelPath) -> bool {
        self.overlay.base(path).is_some_and(|base| base.entry.kind != Kind::Folder)
    }
}
