//! What the journal stores. This is an on-disk format: add variants at the end, and change none.

use leasefs_schema::{Name, RelPath};
use serde::{Deserialize, Serialize};

use super::extents::{Content, Extent};
use crate::quota::MAX_FILE_BYTES;
use crate::store::{Entry, Kind, Version};
use crate::time::Time;

pub type Ino = u64;
pub type Hash = [u8; 32];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Record {
    /// Makes a node, or gives a known one new substance; its names and entries stay.
    Put {
        ino: Ino,
        meta: Meta,
        body: Body,
        tie: Tie,
    },
    /// Sets a folder's entry, in place of any other of that name.
    Link {
        folder: Ino,
        name: Name,
        ino: Ino,
    },
    Unlink {
        folder: Ino,
        name: Name,
    },
    SetMeta {
        ino: Ino,
        meta: Meta,
    },
    /// Sets the change time, and with `modified` the modification time too.
    Touch {
        ino: Ino,
        time: Time,
        modified: bool,
    },
    CountSubfolders {
        ino: Ino,
        count: u32,
    },
    Write {
        ino: Ino,
        at: u64,
        extent: Extent,
    },
    Resize {
        ino: Ino,
        size: u64,
    },
    Punch {
        ino: Ino,
        start: u64,
        end: u64,
    },
    /// From now on the store's entry at this path is not shown.
    Displace {
        path: RelPath,
        base: Box<Base>,
    },
    Serve {
        path: RelPath,
        seen: Box<Seen>,
    },
    /// Forgets what the task displaced and saw at this path.
    Settle {
        path: RelPath,
    },
    ForgetServed,
    /// Adds to what the task has read from the store.
    CountRead {
        bytes: u64,
    },
    /// No later node gets a number below this.
    ReserveInos {
        below: Ino,
    },
}

impl Record {
    /// Whether its numbers are ones that a broker could have written.
    pub(super) fn is_sound(&self) -> bool {
        match self {
            Self::Put { ino, body, .. } => {
                *ino < u64::MAX && if let Body::File(content) = body { content.is_sound() } else { true }
            }
            Self::Write { at, extent, .. } => at.saturating_add(extent.len.into()) <= MAX_FILE_BYTES,
            Self::Resize { size, .. } => *size <= MAX_FILE_BYTES,
            Self::Displace { base, .. } => base.content.iter().all(Content::is_sound),
            _ => true,
        }
    }

    pub fn extents(&self) -> Vec<&Extent> {
        match self {
            Self::Put { body: Body::File(content), .. } => content.extents().collect(),
            Self::Write { extent, .. } => vec![extent],
            Self::Displace { base, .. } => base.content.iter().flat_map(Content::extents).collect(),
            Self::Serve { seen, .. } => seen.outline.iter().collect(),
            _ => Vec::new(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta {
    /// Permission bits.
    pub mode: u16,
    /// `None` stands for whoever the mount shows as its owner.
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub atime: Time,
    pub mtime: Time,
    pub ctime: Time,
}

impl From<&Entry> for Meta {
    fn from(entry: &Entry) -> Self {
        let Version { mtime, ctime, .. } = entry.version;
        Self { mode: entry.mode, uid: None, gid: None, atime: mtime, mtime, ctime }
    }
}

/// A node's substance. While a node follows the store, its content and target are empty.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Body {
    File(Content),
    Folder {
        subfolders: u32,
    },
    Symlink(Box<[u8]>),
    /// Exists in the overlay only; the sandbox's kernel gives it its behaviour.
    Special(Special),
}

impl From<&Entry> for Body {
    fn from(entry: &Entry) -> Self {
        match entry.kind {
            Kind::Folder => Self::Folder { subfolders: entry.links.saturating_sub(2) },
            Kind::Symlink => Self::Symlink(Box::default()),
            Kind::File | Kind::Untouchable => Self::File(Content::default()),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Special {
    Fifo,
    Socket,
    CharDevice(u32),
    BlockDevice(u32),
}

/// How a node depends on the store. One that does is always at its path in the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tie {
    /// The store's, as it is now. Only a cache: it does not come back from the journal.
    Follows(Version),
    /// A folder that shows the store's entries, and leads to something that the task changed.
    Leads,
    /// The task's. `store_mode` is the permissions that it had, if it came from the store.
    Own { store_mode: Option<u16> },
}

/// What stood in the store at a path when the task displaced it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Base {
    pub entry: Entry,
    /// Absent for a folder, and for a large file that was not read.
    pub hash: Option<Hash>,
    /// The old bytes or link target, if there was room to keep them.
    pub content: Option<Content>,
    /// The node that was copied up from it. If that has another name now, the task moved it.
    pub copy: Option<Ino>,
    /// The task's own commit put it there.
    pub is_committed: bool,
}

impl Base {
    /// For an entry of which nothing more is known.
    pub fn of(entry: Entry) -> Self {
        Self { entry, hash: None, content: None, copy: None, is_committed: false }
    }
}

/// The version of a path that the task was served first.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Seen {
    pub entry: Entry,
    pub hash: Option<Hash>,
    /// A hash of each line, from which the gate can prove that an edit was kept.
    pub outline: Option<Extent>,
}
