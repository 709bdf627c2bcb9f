//! Where files come from and where commits go. A store lists, reads and applies a change set; it
//! knows nothing of rules or overlays.

mod folder;
pub mod plan;
mod staging;
pub mod watch;

use serde::{Deserialize, Serialize};

pub use folder::{Folder, Identity};
pub use staging::{Edit, NewEntry, Staging};

use crate::time::Time;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Folder,
    Symlink,
    /// A device, a socket, a pipe or the broker's own state: never shown, opened or replaced.
    Untouchable,
}

/// Tells one state of a store's file from another.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub ino: u64,
    pub size: u64,
    pub mtime: Time,
    pub ctime: Time,
}

impl Version {
    /// Equal but for the change time, which a rename or an unlink moves.
    pub fn is_same_file(&self, other: &Self) -> bool {
        (self.ino, self.size, self.mtime) == (other.ino, other.size, other.mtime)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub kind: Kind,
    /// Permission bits.
    pub mode: u16,
    pub links: u32,
    pub version: Version,
}

pub fn is_executable(mode: u16) -> bool {
    mode & 0o100 != 0
}
