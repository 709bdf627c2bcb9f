//! Copies of whole overlays. They share their bytes by hard link.

use std::collections::{BTreeMap, btree_map};

use std::io;
use std::path::Path;

use super::data::Data;
use super::journal::Journal;
use super::reclaim::{extents_mut, journal_limit};
use super::{Ino, Node, Overlay, Record, Tie, Tree};
use crate::disk;
use crate::store::{Entry, Version};

impl Overlay {
    /// Makes `to` a copy of the overlay in `from`, which must hold still. The time does not grow
    /// with the changes. Returns a text that is equal for two copies of one state.
    pub fn freeze(from: &Path, to: &Path) -> io::Result<String> {
        disk::create_private_folder(to)?;
        Data::share(from, to)?;
        Journal::freeze(from, to)
    }

    pub fn is_blank(&self) -> bool {
        self.journal.len() == 0
    }

    /// Durably becomes what `other` is, but for what it has read. Returns the tree that it had.
    pub fn restore(&mut self, other: &Self, store_root: &Entry) -> io::Result<Tree> {
        let mut tree = Tree::new(store_root);
        let own = [
            Record::ReserveInos { below: self.tree.next_ino },
            Record::CountRead { bytes: self.tree.usage.read_bytes },
        ];
        let others = other.tree.records().filter(|record| !matches!(record, Record::CountRead { .. }));
        others.chain(own).for_each(|record| tree.replay(record));
        tree.drop_unreachable();

        // Under new numbers, since an earlier reader may still use the present ones.
        let mut numbers = BTreeMap::new();
        self.data.close_head();
        for extent in extents_mut(&mut tree) {
            extent.segment = match numbers.entry(extent.segment) {
                btree_map::Entry::Occupied(known) => *known.get(),
                btree_map::Entry::Vacant(new) => *new.insert(self.data.adopt(&other.data, extent.segment)?),
            };
        }
        // The agent still remembers what it has read since, and may write that back.
        for (path, seen) in &self.tree.seen {
            if tree.seen(path).is_none() && tree.base(path).is_none() && tree.find(path).is_none() {
                tree.apply(Record::Serve { path: path.clone(), seen: seen.clone().into() });
            }
        }
        self.data.sync_except(&Default::default())?;
        self.journal.rewrite(tree.records())?;
        self.meter.replace(self.tree.usage, tree.usage);
        self.journal_limit = journal_limit(&tree, self.slack);
        Ok(std::mem::replace(&mut self.tree, tree))
    }

    /// Takes over the kernel's references to a node of the tree before. If this tree lacks the node,
    /// a nameless one keeps its number from being used again.
    pub fn inherit_references(&mut self, ino: Ino, old: &Node) {
        if self.node(ino).is_err() {
            let entry = Entry { kind: old.kind(), mode: old.meta.mode, links: 0, version: Version::default() };
            self.tree.apply(Record::Put {
                ino,
                meta: old.meta,
                body: (&entry).into(),
                tie: Tie::Follows(entry.version),
            });
        }
        self.tree.nodes.entry(ino).and_modify(|node| node.lookups = old.lookups);
    }
}
