//! A folder on the host. Every access is relative to its root descriptor and follows no symlink,
//! so a folder swapped for a link leads nowhere.

mod held;
pub mod plan;
pub mod staging;
pub mod watch;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use leasefs_schema::{Name, RelPath};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use self::held::Held;
use super::{Entry, Kind, Opened, Store, Version};
use crate::time::Time;

/// Opens a folder only to reach what is in it.
const TO_REACH: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);

/// A folder's device and inode, which name it by whatever path it is reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Identity(u64, u64);

impl Identity {
    pub fn of(path: &Path) -> io::Result<Self> {
        Ok(Self::from(&rustix::fs::stat(path)?))
    }

    fn of_open(opened: &OwnedFd) -> io::Result<Self> {
        Ok(Self::from(&rustix::fs::fstat(opened)?))
    }
}

impl From<&Stat> for Identity {
    fn from(stat: &Stat) -> Self {
        Self(stat.st_dev, stat.st_ino)
    }
}

pub struct Folder {
    root: OwnedFd,
    path: PathBuf,
    state_folder: Identity,
    held: Held,
}

impl Folder {
    pub fn open(path: &Path, state_folder: Identity) -> io::Result<Self> {
        let root = rustix::fs::open(path, TO_REACH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { root, path: path.into(), state_folder, held: Held::default() })
    }

    /// Another folder that keeps the same state folder out of reach.
    pub fn open_other(&self, path: &Path) -> io::Result<Self> {
        Self::open(path, self.state_folder)
    }

    /// False once another folder has taken this one's path.
    pub fn is_at_its_path(&self) -> bool {
        Identity::of_open(&self.root).is_ok_and(|opened| Identity::of(&self.path).is_ok_and(|named| named == opened))
    }

    fn open_beneath(&self, path: &RelPath, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let (start, rest) = self.held.nearest(path.as_bytes()).unwrap_or((&self.root, path.as_bytes()));
        open_from(start, rest, flags)
    }

    fn open_folder(&self, path: &RelPath) -> rustix::io::Result<OwnedFd> {
        self.open_beneath(path, OFlags::RDONLY | OFlags::DIRECTORY)
    }

    fn open_parent(&self, path: &RelPath) -> rustix::io::Result<OwnedFd> {
        self.open_beneath(&path.parent().unwrap_or_default(), TO_REACH)
    }

    /// `None` unless a regular file is there.
    pub fn open_regular(&self, path: &RelPath) -> io::Result<Option<(File, Entry)>> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
        let Some(opened) = unless_gone(self.open_beneath(path, flags))? else { return Ok(None) };
        let entry = self.entry_of(&opened)?;
        Ok((entry.kind == Kind::File).then(|| (opened.into(), entry)))
    }

    fn entry_of(&self, opened: impl AsFd) -> io::Result<Entry> {
        Ok(self.entry(&rustix::fs::fstat(opened)?))
    }

    fn entry(&self, stat: &Stat) -> Entry {
        let is_state = Identity::from(stat) == self.state_folder;
        if is_state { Entry { kind: Kind::Untouchable, ..entry(stat) } } else { entry(stat) }
    }
}

impl Store for Folder {
    fn path(&self) -> &Path {
        &self.path
    }

    fn folder(&self) -> Option<&Folder> {
        Some(self)
    }

    fn open_file(&self, path: &RelPath) -> io::Result<Option<(Opened, Entry)>> {
        Ok(self.open_regular(path)?.map(|(file, entry)| (Opened::File(file.into()), entry)))
    }

    fn stat(&self, path: &RelPath) -> io::Result<Option<Entry>> {
        let opened = self.open_beneath(path, OFlags::PATH | OFlags::NOFOLLOW);
        unless_gone(opened)?.map(|opened| self.entry_of(opened)).transpose()
    }

    fn list(&self, path: &RelPath) -> io::Result<Vec<(Name, Entry)>> {
        let Some(opened) = unless_gone(self.open_folder(path))? else { return Ok(Vec::new()) };
        let mut folder = Dir::new(opened)?;
        let mut entries = Vec::new();
        while let Some(item) = folder.read() {
            let item = item?;
            let Ok(name) = Name::new(item.file_name().to_bytes()) else { continue };
            if let Some(stat) =
                unless_gone(rustix::fs::statat(folder.fd()?, item.file_name(), AtFlags::SYMLINK_NOFOLLOW))?
            {
                entries.push((name, self.entry(&stat)));
            }
        }
        Ok(entries)
    }

    fn read_link(&self, path: &RelPath) -> io::Result<Option<Vec<u8>>> {
        let target =
            self.open_parent(path).and_then(|parent| rustix::fs::readlinkat(parent, path.file_name(), Vec::new()));
        match target {
            Err(Errno::INVAL) => Ok(None),
            target => Ok(unless_gone(target)?.map(|target| target.into_bytes())),
        }
    }
}

#[allow(clippy::unnecessary_cast, reason = "the fields' types differ between architectures")]
pub(super) fn entry(stat: &Stat) -> Entry {
    let kind = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Kind::File,
        FileType::Directory => Kind::Folder,
        FileType::Symlink => Kind::Symlink,
        _ => Kind::Untouchable,
    };
    let version = Version {
        ino: stat.st_ino,
        size: stat.st_size as u64,
        mtime: Time { secs: stat.st_mtime, nanos: stat.st_mtime_nsec as u32 },
        ctime: Time { secs: stat.st_ctime, nanos: stat.st_ctime_nsec as u32 },
    };
    Entry { kind, mode: (stat.st_mode & 0o7777) as u16, links: stat.st_nlink as u32, version }
}

fn open_from(folder: &OwnedFd, path: &[u8], flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let path = if path.is_empty() { b"." } else { path };
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    match rustix::fs::openat2(folder, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve) {
        // The host moved it out of `folder` while the kernel walked there.
        Err(Errno::XDEV) => Err(Errno::NOENT),
        opened => opened,
    }
}

/// A path to an open descriptor, for calls that take no descriptor.
fn path_of(opened: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", opened.as_raw_fd()).into()
}

/// A path is gone when it is missing, or when something on the way is no longer a folder.
fn unless_gone<T>(result: rustix::io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NXIO) => Ok(None),
        result => Ok(Some(result?)),
    }
}
