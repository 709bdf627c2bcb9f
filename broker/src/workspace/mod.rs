//! One mount's filesystem: the overlay over the source, with every operation put to the rules.
//!
//! It needs no kernel and trusts no argument. A path shows the overlay's own node if there is one;
//! else nothing, if the task has displaced the store's entry; else the store's entry. Callers hold
//! the workspace's one lock for a whole operation.

mod attributes;
mod content;
mod copy_up;
mod decisions;
mod deletions;
mod host_edits;
mod lookup;
mod names;
mod rebase;
mod remote;
mod rename;
mod roll_back;
mod rules;
mod settle;

use std::sync::Arc;
use std::time::{Duration, Instant};

use leasefs_schema::{Allowed, Name, Refusal, RelPath};
use rustc_hash::{FxHashMap, FxHashSet};

pub use attributes::{Attributes, Changes, NodeType};
pub use content::Allocation;
pub use copy_up::MAX_KEPT_BYTES;
pub use names::NewNode;
pub use rename::RenameMode;

use self::remote::Ahead;
use crate::audit::Trail;
use crate::descriptors::Descriptors;
use crate::error::FsResult;
use crate::notice::Notice;
use crate::overlay::{Body, Ino, Node, Overlay, ROOT, Record, Tie};
use crate::quota::Usage;
use crate::source::Source;
use crate::store::folder::watch::{Inbox, Watch};
use crate::time::Time;

/// Something that the kernel may have cached, and that no longer holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Stale {
    Entry {
        folder: Ino,
        name: Name,
    },
    /// A node's attributes and content.
    Node(Ino),
}

pub struct Workspace {
    pub overlay: Overlay,
    pub source: Source,
    pub trail: Trail,
    /// Where the task can read what it was refused, and the path at which it has this mount.
    pub notice: Option<(Arc<Notice>, String)>,
    /// Reading and deleting count against the quota. They do not in a toolchain or the home.
    is_metered: bool,
    /// The deletions that are on the meter and not yet committed.
    deleted: FxHashSet<RelPath>,
    /// Open store files, by node.
    descriptors: Descriptors,
    /// Where the store has the files that the task unlinked, for whoever still holds one open.
    former_paths: FxHashMap<Ino, RelPath>,
    /// Changes from an earlier grant that this one's rules hide.
    concealed: FxHashSet<(Ino, Name)>,
    /// Nodes that have no name but concealed ones. Even an open descriptor cannot use them.
    barred: FxHashSet<Ino>,
    /// The task's own names under which the store has something too.
    shadowing: FxHashSet<(Ino, Name)>,
    has_served: bool,
    /// The kernel has looked into the root, so it has the root's attributes. Until then they are
    /// neither cached nor invalidated: an invalidation voids an answer that is on its way, and the
    /// caller would meet a root with no permissions.
    is_entered: bool,
    pub is_for_call: bool,
    /// Set while a mount is attached.
    inbox: Option<Arc<Inbox>>,
    /// The store folders that were looked into. Those that could not be watched are polled; a
    /// remote store's need neither.
    watches: FxHashMap<Ino, Option<Watch>>,
    ahead: Ahead,
    polled: FxHashSet<Ino>,
    stale: Vec<Stale>,
    /// When a file of the task's last lost its name while the kernel still knew it.
    last_unlinked: Option<Instant>,
}

impl Workspace {
    pub fn new(overlay: Overlay, source: Source, trail: Trail, is_metered: bool) -> Self {
        let mut workspace = Self {
            trail,
            notice: None,
            is_metered,
            deleted: Default::default(),
            overlay,
            source,
            descriptors: Descriptors::new(),
            former_paths: Default::default(),
            concealed: Default::default(),
            barred: Default::default(),
            shadowing: Default::default(),
            has_served: false,
            is_entered: false,
            is_for_call: false,
            inbox: None,
            watches: Default::default(),
            ahead: Ahead::default(),
            polled: Default::default(),
            stale: Vec::new(),
            last_unlinked: None,
        };
        workspace.recount_all_deletions();
        workspace
    }

    /// Takes it off the meter and away from its files, which another instance may now open.
    pub fn retire(&mut self) {
        self.overlay.meter().replace(Usage::deletions(std::mem::take(&mut self.deleted).len()), Usage::default());
        self.overlay.retire();
    }

    /// Prepares a freshly opened workspace for a mount, whose host events go to `inbox`.
    pub fn attach(&mut self, inbox: Arc<Inbox>, owner: (u32, u32)) -> FsResult<()> {
        self.source.report_to(Some(inbox.clone()));
        (self.inbox, self.has_served) = (Some(inbox), true);
        self.source.git.settings.owner = owner;
        self.fit_to_rules_and_store()?;
        self.stale.clear();
        Ok(())
    }

    /// Whether it has had no mount, and knows nothing of the store that could have changed unheard.
    pub fn is_fresh(&self) -> bool {
        !self.has_served && self.overlay.nodes().all(|(ino, node)| !node.listed && (node.is_journaled() || ino == ROOT))
    }

    /// For a tree that has just come from a journal.
    fn fit_to_rules_and_store(&mut self) -> FsResult<()> {
        self.conceal_hidden_changes()?;
        // The host may have removed a folder that only led to a change.
        for (path, ino) in self.overlay.journaled_under(ROOT, &RelPath::root())? {
            let leads = self.overlay.node(ino).ok().filter(|node| node.tie == Tie::Leads);
            if let Some((folder, name)) = leads.and_then(|node| node.links.first().cloned())
                && !self.source.policy().place(&path).is_git()
                && !self.barred.contains(&ino)
            {
                self.refresh(folder, &name)?;
            }
        }
        Ok(())
    }

    /// Lets go of everything that only the mount needed.
    pub fn detach(&mut self) {
        self.inbox = None;
        self.source.report_to(None);
        self.trail.report_count();
        self.watches.clear();
        self.descriptors.close_all();
        for ino in self.known_to_kernel() {
            self.forget(ino, u64::MAX);
        }
        self.overlay.tidy_at_rest();
    }

    pub fn known_to_kernel(&self) -> Vec<Ino> {
        self.overlay.nodes().filter(|(ino, node)| node.lookups > 0 || *ino == ROOT).map(|(ino, _)| ino).collect()
    }

    /// The files whose cached pages could hold writes that have not arrived. Only a mapping makes
    /// those, and its pages were read or written first.
    pub fn maybe_mapped(&self) -> Vec<Ino> {
        let is_cached =
            |node: &Node| node.lookups > 0 && matches!(node.body, Body::File(_)) && (node.is_own() || node.served);
        self.overlay.nodes().filter(|(_, node)| is_cached(node)).map(|(ino, _)| ino).collect()
    }

    /// Has the next flush bring in the mapped writes to the files that `select` picks. That also
    /// drops their cached pages.
    pub fn call_for_mapped_writes(&mut self, select: impl Fn(&Self, Ino) -> bool) {
        let mut files = if self.inbox.is_some() { self.maybe_mapped() } else { Vec::new() };
        files.retain(|&ino| select(self, ino));
        self.stale.extend(files.into_iter().map(Stale::Node));
    }

    /// Whether quota may be about to come free. An unlinked file is charged until the kernel says
    /// that nobody has it open, and that word can arrive after the caller's next request.
    pub fn may_be_freeing(&self) -> bool {
        self.last_unlinked.is_some_and(|when| when.elapsed() < Duration::from_millis(100))
    }

    pub fn stale(&self) -> &[Stale] {
        &self.stale
    }

    pub fn take_stale(&mut self) -> Vec<Stale> {
        std::mem::take(&mut self.stale)
    }

    fn mark_stale(&mut self, stale: Stale) {
        let may_be_cached = self.inbox.is_some() && (self.is_entered || stale != Stale::Node(ROOT));
        if may_be_cached && self.stale.last() != Some(&stale) {
            self.stale.push(stale);
        }
    }

    /// The one way in which a task changes its overlay.
    fn change(&mut self, _: Allowed, records: impl AsRef<[Record]> + IntoIterator<Item = Record>) -> FsResult<()> {
        if self.is_metered && self.source.subject().is_read_only() {
            return Err(Refusal::Monitored.into());
        }
        self.overlay.record(records)
    }

    /// Records that make `folder` and the folders above it part of the journal.
    fn lead_to(&self, folder: Ino) -> FsResult<Vec<Record>> {
        let (mut records, mut next) = (Vec::new(), Some(folder));
        while let Some(ino) = next
            && let node = self.overlay.node(ino)?
            && !node.is_journaled()
        {
            next = node.links.first().map(|(folder, _)| *folder);
            records.extend(node.links.iter().map(|(folder, name)| Record::Link {
                folder: *folder,
                name: name.clone(),
                ino,
            }));
            records.push(Record::Put { ino, meta: node.meta, body: node.body.clone(), tie: Tie::Leads });
        }
        records.reverse();
        Ok(records)
    }

    /// Records for a folder whose entries change, `subfolders` of them being folders gained or lost.
    fn entries_changed(&self, folder: Ino, subfolders: i32, time: Time) -> FsResult<Vec<Record>> {
        let mut records = self.lead_to(folder)?;
        records.push(Record::Touch { ino: folder, time, modified: true });
        if let Body::Folder { subfolders: count } = self.overlay.node(folder)?.body
            && subfolders != 0
        {
            records.push(Record::CountSubfolders { ino: folder, count: count.saturating_add_signed(subfolders) });
        }
        Ok(records)
    }

    fn release(&mut self, ino: Ino) {
        let Some(node) = self.overlay.node(ino).ok().filter(|node| node.links.is_empty() && ino != ROOT) else {
            return;
        };
        if node.is_own() && node.lookups > 0 {
            self.last_unlinked = Some(Instant::now());
        }
        self.unwatch(ino);
        if self.overlay.release(ino) {
            self.former_paths.remove(&ino);
            self.descriptors.close(ino);
        }
    }
}
