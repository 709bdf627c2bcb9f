//! Where files come from and where commits go. A store lists, reads and applies a change set; it
//! knows nothing of rules or overlays.

mod cache;
mod ephemeral;
pub mod folder;
pub mod git;
mod modes;
pub mod named;
mod opened;
pub mod remote;
mod s3;
pub mod settings;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use leasefs_schema::{Name, RelPath};
use serde::{Deserialize, Serialize};

pub use folder::{Folder, Identity};
pub use modes::{EXECUTABLE_MODE, FOLDER_MODE, SYMLINK_MODE, git_mode};
pub use opened::Opened;

use self::remote::Remote;
use crate::time::Time;

pub trait Store: Send + Sync {
    /// The folder's path, or the URL.
    fn path(&self) -> &Path;

    /// A store is one of these two.
    fn folder(&self) -> Option<&Folder> {
        None
    }

    fn remote(&self) -> Option<&dyn Remote> {
        None
    }

    /// The entry may be [partial](Version::is_partial).
    fn stat(&self, path: &RelPath) -> io::Result<Option<Entry>>;

    /// As `stat`, but never partial.
    fn describe(&self, path: &RelPath) -> io::Result<Option<Entry>> {
        self.stat(path)
    }

    /// A folder that is gone is empty.
    fn list(&self, path: &RelPath) -> io::Result<Vec<(Name, Entry)>>;

    /// `None` unless a regular file is there.
    fn open_file(&self, path: &RelPath) -> io::Result<Option<(Opened, Entry)>>;

    /// `None` unless a symlink is there.
    fn read_link(&self, path: &RelPath) -> io::Result<Option<Vec<u8>>>;

    /// For messages and the audit record.
    fn host_path(&self, path: &RelPath) -> PathBuf {
        path.under(self.path())
    }

    /// A regular file's first `limit` bytes.
    fn read_file(&self, path: &RelPath, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let Some((file, entry)) = self.open_file(path)? else { return Ok(None) };
        let mut bytes = Vec::new();
        file.read_at(0, entry.version.size.min(limit) as usize, &mut bytes)?;
        Ok(Some(bytes))
    }
}

pub type SharedStore = Arc<dyn Store>;

/// Why a commit stopped.
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error("{0} changed in the store during the commit")]
    Changed(RelPath),
    #[error("{0}: {1}")]
    Failed(RelPath, io::Error),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Folder,
    Symlink,
    /// A device, a socket, a pipe or the broker's own state: never shown, opened or replaced.
    Untouchable,
}

/// Tells one state of a store's file from another. In a remote store, `ino` stands for the content.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub ino: u64,
    pub size: u64,
    pub mtime: Time,
    pub ctime: Time,
}

impl Version {
    const UNKNOWN_CHANGE: Time = Time { secs: 0, nanos: 1 };

    /// It is from a listing that does not give the execute bit.
    pub fn is_partial(&self) -> bool {
        self.ctime == Self::UNKNOWN_CHANGE
    }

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

impl Entry {
    /// What a store with no permissions of its own shows.
    pub fn plain(kind: Kind, is_executable: bool, version: Version) -> Self {
        let mode = match kind {
            Kind::Symlink => 0o777,
            _ if kind == Kind::Folder || is_executable => 0o755,
            _ => 0o644,
        };
        Self { kind, mode, links: if kind == Kind::Folder { 2 } else { 1 }, version }
    }

    fn plain_folder(time: Time) -> Self {
        Self::plain(Kind::Folder, true, Version { mtime: time, ctime: time, ..Version::default() })
    }
}

pub fn is_executable(mode: u16) -> bool {
    mode & 0o100 != 0
}
