//! The renames that make a staged commit visible.
//!
//! Every step can be undone until the clean-up, and can be run again after a crash. What a step
//! displaces is checked after it is out of the way, so an edit that races with it is not lost.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use leasefs_schema::RelPath;
use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{Folder, path_of, unless_gone};
use crate::disk::if_present;
use crate::store::{Kind, StepError, Store, Version};

/// Up to this many files and folders are synced one by one; more, with their whole filesystem.
pub(super) const FEW: usize = 32;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Step {
    /// Moves a file or link aside.
    Remove {
        path: RelPath,
        aside: RelPath,
        old: Version,
    },
    RemoveFolder {
        path: RelPath,
        mode: u16,
    },
    /// Moves a staged file, link or whole folder to where nothing is.
    Place {
        path: RelPath,
        staged: RelPath,
    },
    /// Exchanges what is staged with the file or link that is there.
    Swap {
        path: RelPath,
        staged: RelPath,
        old: Version,
    },
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Plan {
    pub(super) steps: Vec<Step>,
    /// How many of them [`Plan::apply`] has run.
    #[serde(skip)]
    pub(super) applied: Cell<usize>,
}

impl Plan {
    fn folders(&self) -> BTreeSet<RelPath> {
        let touched = self.steps.iter().flat_map(|step| step.temporary().into_iter().chain([step.path()]));
        touched.filter_map(RelPath::parent).collect()
    }

    /// `store`, holding the folders that the steps work in and do not remove.
    pub fn hold(&self, store: &Folder) -> Result<Folder, StepError> {
        let mut folders = self.folders();
        for step in self.steps.iter().filter(|step| matches!(step, Step::RemoveFolder { .. })) {
            folders.remove(step.path());
        }
        store.holding(folders)
    }

    /// Runs every step. After an error, call [`Plan::undo`].
    pub fn apply(&self, store: &Folder) -> Result<(), StepError> {
        store.check_held()?;
        self.steps.iter().try_for_each(|step| step.run(store).map(|()| self.applied.update(|count| count + 1)))
    }

    /// Runs what a crash left undone. Returns the steps that the host has since made impossible.
    pub fn resume(&self, store: &Folder) -> Vec<StepError> {
        let run = |step: &Step| {
            let done = step.is_done(store).map_err(|error| step.failed(error))?;
            if done { Ok(()) } else { step.run(store) }
        };
        self.steps.iter().filter_map(|step| run(step).err()).collect()
    }

    pub fn undo(&self, store: &Folder) -> Result<(), StepError> {
        self.steps[..self.applied.take()]
            .iter()
            .rev()
            .try_for_each(|step| step.undo(store).map_err(|error| step.failed(error)))
    }

    /// After every step has run: moves the files and links that were displaced into `folder`.
    pub fn keep_displaced(&self, store: &Folder, folder: &Path) {
        for step in &self.steps {
            if let Step::Remove { path, aside: from, .. } | Step::Swap { path, staged: from, .. } = step
                && let Ok(parent) = store.open_parent(from)
            {
                // An undo notices what is missing, and refuses.
                move_out(&path_of(&parent).join(OsStr::from_bytes(from.file_name())), &kept_path(folder, path)).ok();
            }
        }
    }

    /// Deletes what was staged and not used, and what was moved aside.
    pub fn clean_up(&self, store: &Folder) -> io::Result<()> {
        for temporary in self.steps.iter().filter_map(Step::temporary) {
            let Some(parent) = unless_gone(store.open_parent(temporary))? else { continue };
            match rustix::fs::unlinkat(&parent, temporary.file_name(), AtFlags::empty()) {
                Err(Errno::ISDIR) => {
                    if_present(fs::remove_dir_all(path_of(&parent).join(OsStr::from_bytes(temporary.file_name()))))?;
                }
                result => drop(unless_gone(result)?),
            }
        }
        Ok(())
    }

    /// Makes the steps' folders durable; with `whole`, everything else on their filesystems too.
    pub fn sync(&self, store: &Folder, whole: bool) -> io::Result<()> {
        let folders = self.folders();
        let mut synced_devices = BTreeSet::new();
        for path in &folders {
            let Some(folder) = unless_gone(store.open_folder(path))? else { continue };
            if !whole && folders.len() <= FEW {
                rustix::fs::fsync(folder)?;
            } else if synced_devices.insert(rustix::fs::fstat(&folder)?.st_dev) {
                rustix::fs::syncfs(folder)?;
            }
        }
        Ok(())
    }
}

impl Step {
    fn path(&self) -> &RelPath {
        match self {
            Self::Remove { path, .. }
            | Self::RemoveFolder { path, .. }
            | Self::Place { path, .. }
            | Self::Swap { path, .. } => path,
        }
    }

    fn temporary(&self) -> Option<&RelPath> {
        match self {
            Self::Remove { aside, .. } => Some(aside),
            Self::Place { staged, .. } | Self::Swap { staged, .. } => Some(staged),
            Self::RemoveFolder { .. } => None,
        }
    }

    fn failed(&self, error: io::Error) -> StepError {
        match Errno::from_io_error(&error) {
            Some(Errno::EXIST | Errno::NOENT | Errno::NOTEMPTY | Errno::NOTDIR | Errno::LOOP) => {
                StepError::Changed(self.path().clone())
            }
            _ => StepError::Failed(self.path().clone(), error),
        }
    }

    fn is_done(&self, store: &Folder) -> io::Result<bool> {
        Ok(match self {
            Self::Remove { path, .. } => store.stat(path)?.is_none(),
            Self::RemoveFolder { path, .. } => store.stat(path)?.is_none_or(|entry| entry.kind != Kind::Folder),
            Self::Place { staged, .. } => store.stat(staged)?.is_none(),
            Self::Swap { path, staged, old } => {
                finish_exchange(store, staged, path)?;
                store.stat(staged)?.is_none_or(|entry| entry.version.ino == old.ino)
            }
        })
    }

    fn run(&self, store: &Folder) -> Result<(), StepError> {
        let still_holds = |path, old: &Version| -> io::Result<bool> {
            Ok(store.stat(path)?.is_some_and(|entry| entry.version.is_same_file(old)))
        };
        let run = || -> io::Result<bool> {
            let (displaced, old) = match self {
                Self::RemoveFolder { path, .. } => {
                    rustix::fs::unlinkat(store.open_parent(path)?, path.file_name(), AtFlags::REMOVEDIR)?;
                    return Ok(true);
                }
                Self::Place { path, staged } => return move_to_free(store, staged, path).map(|()| true),
                Self::Remove { path, old, .. } | Self::Swap { path, old, .. } if !still_holds(path, old)? => {
                    return Ok(false);
                }
                Self::Remove { path, aside, old } => move_to_free(store, path, aside).map(|()| (aside, old))?,
                Self::Swap { path, staged, old } => exchange(store, staged, path).map(|()| (staged, old))?,
            };
            let unchanged = still_holds(displaced, old)?;
            if !unchanged {
                self.undo(store)?;
            }
            Ok(unchanged)
        };
        match run() {
            Ok(true) => Ok(()),
            Ok(false) => Err(StepError::Changed(self.path().clone())),
            Err(error) => Err(self.failed(error)),
        }
    }

    fn undo(&self, store: &Folder) -> io::Result<()> {
        match self {
            Self::Remove { path, aside, .. } => move_to_free(store, aside, path),
            Self::RemoveFolder { path, mode } => {
                let (parent, mode) = (store.open_parent(path)?, Mode::from_raw_mode((*mode).into()));
                rustix::fs::mkdirat(parent, path.file_name(), mode)?;
                Ok(rustix::fs::fchmod(store.open_folder(path)?, mode)?)
            }
            Self::Place { path, staged } => if_present(move_to_free(store, path, staged)).map(drop),
            Self::Swap { path, staged, .. } => if_present(exchange(store, staged, path)).map(drop),
        }
    }
}

/// Where [`Plan::keep_displaced`] puts what stood at `path`.
pub fn kept_path(folder: &Path, path: &RelPath) -> PathBuf {
    folder.join(&blake3::hash(path.as_bytes()).to_hex()[..32])
}

fn move_out(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
        moved => return moved,
    }
    let metadata = fs::symlink_metadata(from)?;
    if metadata.is_symlink() {
        return std::os::unix::fs::symlink(fs::read_link(from)?, to);
    }
    let disk = rustix::fs::statvfs(to.parent().unwrap_or(to))?;
    if metadata.len() > disk.f_bavail.saturating_mul(disk.f_frsize) / 4 {
        return Err(io::ErrorKind::StorageFull.into());
    }
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let (source, mut copy) =
        (File::from(rustix::fs::open(from, flags, Mode::empty())?), crate::disk::private_file().open(to)?);
    io::copy(&mut io::Read::take(source, metadata.len()), &mut copy)?;
    copy.set_modified(metadata.modified()?)
}

fn rename(store: &Folder, from: &RelPath, to: &RelPath, flags: RenameFlags) -> rustix::io::Result<()> {
    rustix::fs::renameat_with(store.open_parent(from)?, from.file_name(), store.open_parent(to)?, to.file_name(), flags)
}

fn move_to_free(store: &Folder, from: &RelPath, to: &RelPath) -> io::Result<()> {
    match rename(store, from, to, RenameFlags::NOREPLACE) {
        // Network filesystems take no flags.
        Err(Errno::INVAL) if store.stat(to)?.is_some() => Err(Errno::EXIST.into()),
        Err(Errno::INVAL) => Ok(rename(store, from, to, RenameFlags::empty())?),
        result => Ok(result?),
    }
}

fn exchange(store: &Folder, staged: &RelPath, path: &RelPath) -> io::Result<()> {
    match rename(store, staged, path, RenameFlags::EXCHANGE) {
        Err(Errno::INVAL) => {
            move_to_free(store, path, &parking_place(staged)?)?;
            finish_exchange(store, staged, path)
        }
        result => Ok(result?),
    }
}

/// The last two of the three renames that stand in for an exchange.
fn finish_exchange(store: &Folder, staged: &RelPath, path: &RelPath) -> io::Result<()> {
    let parked = parking_place(staged)?;
    if store.stat(&parked)?.is_some() {
        if_present(move_to_free(store, staged, path))?;
        move_to_free(store, &parked, staged)?;
    }
    Ok(())
}

fn parking_place(staged: &RelPath) -> io::Result<RelPath> {
    RelPath::new(&[staged.as_bytes(), b"~"].concat()).map_err(io::Error::other)
}
