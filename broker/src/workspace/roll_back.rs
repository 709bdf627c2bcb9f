//! Puts an earlier overlay in place of the present one, under a running mount too.

use leasefs_schema::RelPath;
use rustc_hash::FxHashSet;
use rustix::io::Errno;

use super::{Stale, Workspace};
use crate::error::FsResult;
use crate::overlay::{Ino, Overlay, ROOT, Tree};

impl Workspace {
    /// A file that is in both keeps its inode, so descriptors and working folders go on working.
    pub fn roll_back(&mut self, to: &Overlay) -> FsResult<()> {
        let root = self.source.store().stat(&RelPath::root())?.ok_or(Errno::NOENT)?;
        let old = self.overlay.restore(to, &root)?;
        self.overlay.tidy_at_rest();
        self.descriptors.close_all();
        (self.former_paths, self.concealed, self.barred, self.shadowing, self.watches, self.polled) =
            Default::default();
        self.recount_all_deletions();
        self.trail.start_afresh();
        if self.inbox.is_none() {
            return Ok(());
        }
        self.compare_names(&old);
        for (ino, node) in old.nodes().filter(|(ino, node)| node.lookups > 0 || *ino == ROOT) {
            self.overlay.inherit_references(ino, node);
            self.mark_stale(Stale::Node(ino));
        }
        self.fit_to_rules_and_store()
    }

    /// Marks each name that differs, in the folders that the kernel knows.
    fn compare_names(&mut self, old: &Tree) {
        let is_known_folder =
            |ino: &Ino| old.node(*ino).is_ok_and(|node| node.is_folder() && (node.lookups > 0 || *ino == ROOT));
        let mut pending: Vec<Ino> = self.overlay.nodes().map(|(ino, _)| ino).filter(is_known_folder).collect();
        let mut visited: FxHashSet<Ino> = pending.iter().copied().collect();
        while let Some(folder) = pending.pop() {
            // What cannot be listed now is looked up again when it is next used.
            self.fill(folder).ok();
            let (Ok(before), Ok(now)) = (old.node(folder), self.overlay.node(folder)) else { continue };
            let names = before.entries.iter().chain(now.entries.iter()).map(|(name, _)| name);
            let differing = names.filter(|name| before.entries.get(name) != now.entries.get(name));
            self.stale.extend(differing.map(|name| Stale::Entry { folder, name: name.clone() }));
            pending.extend(
                now.entries.iter().map(|(_, ino)| ino).filter(|ino| is_known_folder(ino) && visited.insert(*ino)),
            );
        }
    }
}
