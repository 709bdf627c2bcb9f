//! One mount's changes: a tree in memory, the journal that rebuilds it, and the data it points to.
//!
//! A change's data is written first, then its records, and only then does the tree change and the
//! caller get an answer. So a killed broker loses nothing that was acknowledged. After a power
//! failure, everything up to the last sync is there, and the replay stops at the first record
//! whose data is not.
//!
//! The overlay keeps the meter, which the workspace asks. It knows no rules and reads no store.

mod copies;
mod data;
mod extents;
mod journal;
mod reclaim;
mod record;
mod tree;
mod write_behind;

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use leasefs_schema::{Name, RelPath};
use rustix::io::Errno;

pub use data::{CHUNK_BYTES, Reader};
pub use extents::{Content, Extent};
pub use record::{Base, Body, Hash, Ino, Meta, Record, Seen, Special, Tie};
pub use tree::{Entries, Node, ROOT, Tree, store_ino};

use self::data::{Data, Unsynced};
use self::journal::Journal;
use crate::disk;
use crate::error::{FsError, FsResult};
use crate::quota::{Meter, Usage};
use crate::store::Entry;

/// Tasks get `ENOSPC` while this much of the disk is still free, so that the broker can still
/// record deletions, revoke, diff and discard.
const RESERVE_BYTES: u64 = 64 << 20;
/// How much may be written between two looks at the free space.
const SPACE_CHECK_BYTES: u64 = 1 << 20;
/// The disk space that a change is reckoned to take besides its data.
const RECORD_BYTES: u64 = 256;

pub struct Overlay {
    folder: PathBuf,
    tree: Tree,
    journal: Journal,
    data: Data,
    meter: Arc<Meter>,
    /// Dead bytes below this are not worth a reclaim.
    slack: u64,
    /// The journal is rewritten when it grows past this.
    journal_limit: u64,
    /// Bytes that the last reclaim had to leave though they are not charged.
    unreclaimable: u64,
    unchecked_room: u64,
    /// How many segments had been made when the folder was last synced.
    synced_names: Option<u32>,
    retired: bool,
}

/// A sync that can run without the overlay's lock.
pub struct Sync {
    segments: Unsynced,
    journal: Option<Arc<File>>,
    folder: Option<(PathBuf, u32)>,
}

impl Deref for Overlay {
    type Target = Tree;

    fn deref(&self) -> &Tree {
        &self.tree
    }
}

impl Overlay {
    pub fn open(folder: &Path, store_root: &Entry, meter: Arc<Meter>) -> io::Result<Self> {
        let slack = (meter.limit.bytes / 4).clamp(2 << 20, 256 << 20);
        let data = Data::open(folder, (slack / 4) as u32)?;
        let mut tree = Tree::new(store_root);
        let journal = Journal::open(folder, |records| {
            let complete = records.iter().flat_map(Record::extents).all(|extent| data.holds(extent));
            if complete {
                records.into_iter().for_each(|record| tree.replay(record));
            }
            complete
        })?;
        tree.drop_unreachable();
        if !tree.is_a_tree() {
            return Err(journal::unknown_format());
        }
        meter.replace(Usage::default(), tree.usage);
        let journal_limit = reclaim::journal_limit(&tree, slack);
        let (unreclaimable, unchecked_room, synced_names) = (0, 0, None);
        Ok(Self {
            folder: folder.into(),
            tree,
            journal,
            data,
            meter,
            slack,
            journal_limit,
            unreclaimable,
            unchecked_room,
            synced_names,
            retired: false,
        })
    }

    pub fn meter(&self) -> &Arc<Meter> {
        &self.meter
    }

    pub fn reader(&self) -> &Reader {
        self.data.reader()
    }

    /// Whether `bytes` more of old contents or outlines may be kept.
    pub fn may_keep(&self, bytes: u64) -> bool {
        self.tree.kept_bytes.saturating_add(bytes) <= (self.meter.limit.bytes / 2).max(1 << 20)
    }

    pub fn new_ino(&mut self) -> Ino {
        self.tree.next_ino += 1;
        self.tree.next_ino - 1
    }

    pub fn room_on_disk(&self) -> FsResult<u64> {
        let disk = self.folder.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok()).ok_or(Errno::IO)?;
        let reserve = RESERVE_BYTES.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 8);
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize).saturating_sub(reserve))
    }

    /// Fails if the disk has only the reserve left. Call it before any change that is not a removal.
    pub fn need_room(&mut self, bytes: u64) -> FsResult<()> {
        let bytes = bytes + RECORD_BYTES;
        if bytes > self.unchecked_room {
            let room = self.room_on_disk()?;
            if room < bytes {
                return Err(Errno::NOSPC.into());
            }
            self.unchecked_room = room.min(SPACE_CHECK_BYTES.max(bytes));
        }
        self.unchecked_room -= bytes;
        Ok(())
    }

    /// Stores bytes for a record to point to. Nothing keeps them until one does.
    pub fn append(&mut self, bytes: &[u8]) -> FsResult<Extent> {
        self.need_room(bytes.len() as u64)?;
        Ok(self.data.append(bytes)?)
    }

    /// Makes one operation's records take effect, all or none.
    pub fn record(&mut self, records: impl AsRef<[Record]> + IntoIterator<Item = Record>) -> FsResult<()> {
        if self.retired {
            return Err(FsError::Cut);
        }
        self.journal.append(records.as_ref())?;
        self.change_tree(|tree| records.into_iter().for_each(|record| tree.apply(record)));
        Ok(())
    }

    /// Adds the store's entry to the tree, as a cache.
    pub fn follow(&mut self, folder: Ino, name: &Name, path: &RelPath, entry: &Entry) -> Ino {
        let derived = store_ino(path.as_bytes());
        let ino = if self.tree.nodes.contains_key(&derived) { self.new_ino() } else { derived };
        self.tree.apply(Record::Put { ino, meta: entry.into(), body: entry.into(), tie: Tie::Follows(entry.version) });
        self.tree.apply(Record::Link { folder, name: name.clone(), ino });
        ino
    }

    /// Takes an entry that only followed the store out of the tree again.
    pub fn unfollow(&mut self, folder: Ino, name: &Name) {
        self.tree.apply(Record::Unlink { folder, name: name.clone() });
    }

    /// For what is not journaled: reference counts, flags, and whatever follows the store.
    pub fn cached_mut(&mut self, ino: Ino) -> FsResult<&mut Node> {
        Ok(self.tree.nodes.get_mut(&ino).ok_or(Errno::STALE)?)
    }

    /// Drops the node if it has no name and the kernel no reference. Says whether it did.
    pub fn release(&mut self, ino: Ino) -> bool {
        let unused = ino != ROOT && self.node(ino).is_ok_and(|node| node.links.is_empty() && node.lookups == 0);
        if unused {
            self.change_tree(|tree| tree.remove(ino));
        }
        unused
    }

    fn change_tree(&mut self, change: impl FnOnce(&mut Tree)) {
        let before = self.tree.usage;
        change(&mut self.tree);
        if !self.retired {
            self.meter.replace(before, self.tree.usage);
        }
    }

    /// Takes it off the meter and away from its files, which another instance may now open.
    pub fn retire(&mut self) {
        if !std::mem::replace(&mut self.retired, true) {
            self.meter.replace(self.tree.usage, Usage::default());
        }
    }

    pub fn is_retired(&self) -> bool {
        self.retired
    }

    pub fn sync(&mut self) -> io::Result<()> {
        let sync = self.begin_sync();
        sync.run().map(|()| self.end_sync(&sync))
    }

    pub fn begin_sync(&self) -> Sync {
        let names = self.data.segments_made();
        let folder = (self.synced_names != Some(names) && self.journal.len() > 0).then(|| (self.folder.clone(), names));
        Sync { segments: self.data.unsynced(), journal: self.journal.file(), folder }
    }

    pub fn end_sync(&mut self, sync: &Sync) {
        self.data.mark_synced(&sync.segments);
        if let Some((_, names)) = sync.folder {
            self.synced_names = Some(names);
        }
    }
}

impl Sync {
    pub fn run(&self) -> io::Result<()> {
        self.segments.sync()?;
        if let Some((folder, _)) = &self.folder {
            // Each of these may be new: the overlay's folder, up to the one that holds the tasks.
            folder.ancestors().take(4).try_for_each(disk::sync_folder)?;
        }
        self.journal.as_ref().map_or(Ok(()), |journal| journal.sync_data())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Kind;

    #[test]
    fn a_journal_that_no_broker_could_have_written_is_refused_untouched() {
        let root = Entry::plain(Kind::Folder, false, Default::default());
        let impossible = [
            Record::Link { folder: ROOT, name: Name::new(b"itself").unwrap(), ino: ROOT },
            Record::Write { ino: 2, at: u64::MAX, extent: Extent { segment: 0, offset: 0, len: 1 } },
        ];
        for record in impossible {
            let folder = tempfile::tempdir().unwrap();
            let mut journal = Journal::open(folder.path(), |_| true).unwrap();
            journal.append(&[record]).unwrap();
            let opened = Overlay::open(folder.path(), &root, Meter::new(Default::default(), Usage::default(), None));
            assert!(opened.is_err_and(|error| error.to_string().contains("damaged")));
            assert_eq!(folder.path().join("journal").metadata().unwrap().len(), journal.len());
        }
    }
}
