//! A task's changes at one moment. It stays readable whatever the task does next.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use leasefs_schema::{Hold, Operation, RelPath, TaskName};

use crate::database::Committed;
use crate::error::{Error, Result};
use crate::overlay::{Content, Hash, Reader};
use crate::progress::Progress;
use crate::store::{Entry, FOLDER_MODE, Kind, SYMLINK_MODE, SharedStore};

/// A path before or after a change.
#[derive(Clone)]
pub struct Side {
    pub mode: u32,
    pub hash: Hash,
    pub size: u64,
    pub bytes: Bytes,
}

#[derive(Clone)]
pub enum Bytes {
    None,
    Overlay(Content),
    Inline(Box<[u8]>),
    /// The store's present copy.
    Store,
    Snapshot(Arc<Reader>, Content),
    /// A file that a commit displaced.
    Kept(PathBuf),
}

impl Side {
    pub fn is_folder(&self) -> bool {
        self.mode == FOLDER_MODE
    }

    pub fn kind(&self) -> Kind {
        match self.mode {
            FOLDER_MODE => Kind::Folder,
            SYMLINK_MODE => Kind::Symlink,
            _ => Kind::File,
        }
    }

    pub fn is_file(&self) -> bool {
        self.kind() == Kind::File
    }

    pub fn is_same_type(&self, other: &Self) -> bool {
        self.mode >> 12 == other.mode >> 12
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    #[error("changed on the host too")]
    Changed,
    #[error("created on the host too")]
    Created,
    #[error("deleted on the host")]
    Deleted,
    #[error("its folder is no longer a folder on the host")]
    Blocked,
    #[error("the host's folder holds files that stay")]
    Occupied,
    #[error("{0}")]
    Unstorable(&'static str),
}

#[derive(Clone)]
pub struct Change {
    pub path: RelPath,
    pub old: Option<Side>,
    pub new: Option<Side>,
    pub hold: Option<Hold>,
    pub conflict: Option<Conflict>,
    /// What the store has there now.
    pub on_host: Option<Entry>,
    /// The permissions that it had in the store under another name.
    pub moved_mode: Option<u16>,
    /// A folder that comes or goes with the changes in it, and needs no line of its own.
    pub implied: bool,
    /// It reached the store, in a commit that then stopped.
    pub has_landed: bool,
    /// The deleted path that it comes from.
    pub renamed_from: Option<RelPath>,
}

impl Change {
    pub fn new(path: RelPath, old: Option<Side>, new: Option<Side>) -> Self {
        Self {
            path,
            old,
            new,
            hold: None,
            conflict: None,
            on_host: None,
            moved_mode: None,
            implied: false,
            has_landed: false,
            renamed_from: None,
        }
    }

    /// The right that this change needs.
    pub fn operation(&self) -> Operation {
        match (&self.old, &self.new) {
            (None, Some(new)) => Operation::Create { folder: new.is_folder() },
            (_, None) => Operation::Delete,
            _ => Operation::Modify,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum LeftOutBecause {
    #[error("scratch")]
    Scratch,
    #[error("ignored by git")]
    Ignored,
    #[error("git folder")]
    Git,
    #[error("hidden on the host")]
    Hidden,
    #[error("not a file, folder or symlink")]
    Special,
    #[error("git holds no empty folders")]
    EmptyFolder,
}

impl LeftOutBecause {
    pub fn is_by_product(self) -> bool {
        matches!(self, Self::Scratch | Self::Ignored)
    }

    pub fn is_work(self) -> bool {
        matches!(self, Self::Hidden | Self::Git)
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub written: u64,
    pub deleted: u64,
}

pub struct MountChanges {
    /// Empty for the workspace.
    pub label: String,
    /// Sorted by path.
    pub changes: Vec<Change>,
    /// By the topmost path that the reason covers.
    pub left_out: BTreeMap<(RelPath, LeftOutBecause), Counts>,
    /// Paths that the task touched and that need no change in the store, with the task's hash.
    pub unchanged: Vec<(RelPath, Option<Hash>)>,
    /// Folders that the task removed, and that stay for what else is in them.
    pub staying: Vec<RelPath>,
    pub reader: Reader,
    pub store: SharedStore,
}

#[derive(Default)]
pub struct ChangeSet {
    pub mounts: Vec<MountChanges>,
    /// The commit that a branch is to point at.
    pub tip: Option<String>,
    /// The size of the pack that would bring that branch to the host.
    pub history_bytes: u64,
    /// Selected paths at which the task has changed nothing.
    pub untouched: Vec<RelPath>,
    pub unlanded: Vec<String>,
    pub notes: Vec<String>,
}

impl MountChanges {
    pub fn new(label: String, reader: Reader, store: SharedStore) -> Self {
        Self {
            label,
            changes: Vec::new(),
            left_out: BTreeMap::new(),
            unchanged: Vec::new(),
            staying: Vec::new(),
            reader,
            store,
        }
    }

    pub fn change(&self, path: &RelPath) -> Option<&Change> {
        self.changes.binary_search_by(|change| change.path.cmp(path)).ok().map(|index| &self.changes[index])
    }

    pub fn stream(&self, path: &RelPath, side: &Side, sink: &mut dyn Write) -> io::Result<()> {
        let changed = || io::Error::other(format!("{path} changed on the host meanwhile; try again"));
        match &side.bytes {
            Bytes::None => Ok(()),
            Bytes::Overlay(content) => self.reader.stream(content, sink),
            Bytes::Snapshot(reader, content) => reader.stream(content, sink),
            Bytes::Kept(file) => io::copy(&mut std::fs::File::open(file)?, sink).map(drop),
            Bytes::Inline(bytes) => sink.write_all(bytes),
            Bytes::Store if side.mode == SYMLINK_MODE => {
                sink.write_all(&self.store.read_link(path)?.ok_or_else(changed)?)
            }
            Bytes::Store => {
                let (file, _) = self.store.open_file(path)?.ok_or_else(changed)?;
                if file.stream(sink)? == side.size { Ok(()) } else { Err(changed()) }
            }
        }
    }

    /// The id that git gives this side's content.
    pub fn blob_id(&self, path: &RelPath, side: Option<&Side>, hash: gix_hash::Kind) -> io::Result<gix_hash::ObjectId> {
        let Some(side) = side else { return Ok(hash.null()) };
        let mut hasher = gix_hash::io::Write::new(io::sink(), hash);
        write!(hasher, "blob {}\0", side.size)?;
        self.stream(path, side, &mut hasher)?;
        hasher.hash.try_finalize().map_err(|error| io::Error::other(error.to_string()))
    }

    pub fn read(&self, path: &RelPath, side: &Side) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stream(path, side, &mut bytes).map(|()| bytes)
    }
}

impl ChangeSet {
    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.mounts.iter().flat_map(|mount| &mount.changes)
    }

    pub fn is_empty(&self) -> bool {
        self.changes().next().is_none() && self.tip.is_none()
    }

    /// A selected path without a change is likely a slip.
    pub fn check_selection(&self, task: &TaskName) -> Result<()> {
        let Some(path) = self.untouched.first() else { return Ok(()) };
        Err(Error::Invalid(format!(
            "task {task} has no change at {path}, so nothing was done\n`leasefs diff {task} --name-status` lists its changes."
        )))
    }

    pub fn start_progress(&self, progress: &Progress) {
        let sizes =
            || self.changes().filter_map(|change| change.new.as_ref()).filter(|new| new.is_file()).map(|new| new.size);
        progress.start(sizes().count() as u64, sizes().sum());
    }

    /// Whether the task holds more than scratch and ignored files.
    pub fn has_work(&self) -> bool {
        let mut left_out = self.mounts.iter().flat_map(|mount| mount.left_out.keys());
        !self.is_empty() || !self.unlanded.is_empty() || left_out.any(|(_, reason)| reason.is_work())
    }

    /// Each hard link becomes a file of its own, so the bytes can exceed what the overlay holds.
    pub fn size(&self) -> Committed {
        let is_file = |side: &Option<Side>| side.as_ref().is_some_and(|side| !side.is_folder());
        Committed {
            bytes: self
                .changes()
                .filter_map(|change| change.new.as_ref())
                .map(|new| new.size)
                .fold(self.history_bytes, u64::saturating_add),
            deletions: self.changes().filter(|change| is_file(&change.old) && !is_file(&change.new)).count() as u64,
        }
    }

    /// BLAKE3 over the tip and each change's mount, path, modes and hashes.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new_derive_key("leasefs change set v1");
        let mut field = |bytes: &[u8]| {
            hasher.update(&(bytes.len() as u32).to_le_bytes()).update(bytes);
        };
        field(self.tip.as_deref().unwrap_or_default().as_bytes());
        for mount in &self.mounts {
            for change in &mount.changes {
                field(mount.label.as_bytes());
                field(change.path.as_bytes());
                for side in [&change.old, &change.new] {
                    field(&side.as_ref().map_or(0, |side| side.mode).to_le_bytes());
                    field(side.as_ref().map_or(&[], |side| &side.hash));
                }
            }
        }
        hasher.finalize().to_hex().to_string()
    }
}
