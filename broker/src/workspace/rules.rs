//! Applies a mount's rules to what the task holds already: from an earlier grant, or from a moment ago.

use leasefs_schema::{Mount, Name, Operation, Refusal, RelPath};
use rustc_hash::FxHashSet;

use super::{Stale, Workspace};
use crate::error::FsResult;
use crate::overlay::{Ino, Node, ROOT};

impl Workspace {
    /// Once the kernel has dropped what this makes stale, the new rules hold for open files too.
    pub fn set_rules(&mut self, mount: &Mount) -> FsResult<()> {
        self.source.set_rules(mount)?;
        for ino in self.overlay.nodes().map(|(ino, _)| ino).collect::<Vec<_>>() {
            self.overlay.cached_mut(ino)?.writable = None;
        }
        if self.inbox.is_none() {
            return Ok(());
        }
        self.conceal_hidden_changes()?;
        let looked_into: Vec<Ino> = self.watches.keys().chain(&self.polled).copied().collect();
        for folder in looked_into {
            if self.overlay.node(folder).is_ok() && !self.barred.contains(&folder) && self.rescan(folder).is_err() {
                // What cannot be checked against the new rules must not stay.
                self.take_out_entries(folder)?;
                self.overlay.cached_mut(folder)?.listed = false;
            }
        }
        // A store file without a name cannot be judged, so it is taken back.
        let is_nameless = |ino: Ino, node: &Node| !node.is_own() && node.links.is_empty() && ino != ROOT;
        for ino in
            self.overlay.nodes().filter(|(ino, node)| is_nameless(*ino, node)).map(|(ino, _)| ino).collect::<Vec<_>>()
        {
            self.former_paths.remove(&ino);
            self.descriptors.close(ino);
            self.mark_stale(Stale::Node(ino));
        }
        Ok(())
    }

    /// The task's changes at paths that it may not see stay in the overlay, out of its reach.
    pub(super) fn conceal_hidden_changes(&mut self) -> FsResult<()> {
        let (was_concealed, was_barred) = (std::mem::take(&mut self.concealed), std::mem::take(&mut self.barred));
        let restricts_reading = self.source.policy().restricts_reading();
        let changes =
            if restricts_reading { self.overlay.journaled_under(ROOT, &RelPath::root())? } else { Vec::new() };
        let policy = self.source.policy().clone();
        // A file that was moved or linked away from a path that is hidden now is hidden with it.
        let is_hidden = |path: &&RelPath| restricts_reading && policy.place(path).is_hidden();
        let copies = self.overlay.bases().filter(is_hidden).filter_map(|path| self.overlay.base(path)?.copy);
        let tainted: FxHashSet<Ino> =
            copies.filter(|&ino| self.overlay.node(ino).is_ok_and(|node| !node.is_folder())).collect();
        self.barred.extend(&tainted);
        let mut reachable = FxHashSet::default();
        for (path, ino) in changes {
            let node = self.overlay.node(ino)?;
            let folder = path.parent().and_then(|above| self.overlay.find(&above)).map_or(ROOT, |(folder, _)| folder);
            if self.barred.contains(&folder)
                || tainted.contains(&ino)
                || self
                    .source
                    .policy()
                    .place(&path)
                    .decide(self.on_node(&path, node, Operation::Read { folder: node.is_folder() }))
                    .is_err()
            {
                self.concealed.insert((folder, Name::new(path.file_name())?));
                self.barred.insert(ino);
            } else {
                reachable.insert(ino);
            }
        }
        self.barred.retain(|ino| !reachable.contains(ino));
        for ino in self.barred.symmetric_difference(&was_barred).copied().collect::<Vec<_>>() {
            // Emptying one folder may have taken another away.
            if let Ok(node) = self.overlay.cached_mut(ino) {
                node.listed = false;
                self.take_out_entries(ino)?;
            }
        }
        for (folder, name) in self.concealed.symmetric_difference(&was_concealed).cloned().collect::<Vec<_>>() {
            self.mark_stale(Stale::Entry { folder, name });
            self.mark_stale(Stale::Node(folder));
        }
        Ok(())
    }

    /// The node, unless the rules have been changed to keep it from the task.
    pub(super) fn reach(&self, ino: Ino) -> FsResult<&Node> {
        if self.barred.contains(&ino) { Err(Refusal::Hidden.into()) } else { self.overlay.node(ino) }
    }
}
