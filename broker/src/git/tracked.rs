//! What the host's git tracks, which decides whether a file with a secret's name is one.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustc_hash::FxHashMap;

use super::Repository;
use crate::disk::if_present;
use crate::store::folder::watch::{Inbox, Watch};

/// The number by which an inbox knows a git folder. No node has it.
pub const GIT_FOLDER: u64 = 0;

/// Tells one state of an index file from the next.
type Stamp = Option<(u64, u64, i64, i64)>;

/// Answers what git tracks, from indexes that are read again only when they change.
#[derive(Default)]
pub struct Repositories {
    indexes: FxHashMap<PathBuf, (Stamp, gix_index::File)>,
    inbox: Option<Arc<Inbox>>,
    watches: FxHashMap<PathBuf, Option<Watch>>,
}

impl Repositories {
    /// From now on `inbox` hears of changes in each git folder that is asked.
    pub fn report_to(&mut self, inbox: Option<Arc<Inbox>>) {
        self.watches.clear();
        self.inbox = inbox;
    }

    /// Whether the nearest repository tracks this host path, or anything under it.
    pub fn tracks(&mut self, path: &Path) -> io::Result<bool> {
        let Some(repository) = path.parent().and_then(Repository::enclosing) else { return Ok(false) };
        if let Some(inbox) = &self.inbox {
            self.watches
                .entry(repository.git_dir.clone())
                .or_insert_with_key(|folder| Watch::at(folder, inbox, GIT_FOLDER));
        }
        let metadata = if_present(fs::metadata(repository.index_path()))?;
        let stamp = metadata.map(|index| (index.ino(), index.len(), index.ctime(), index.ctime_nsec()));
        if self.indexes.get(&repository.git_dir).is_none_or(|(known, _)| *known != stamp) {
            self.indexes.insert(
                repository.git_dir.clone(),
                (stamp, crate::priority::heavy(|| repository.read_index(&repository.index_path()))?),
            );
        }
        let (_, index) = &self.indexes[&repository.git_dir];
        let inside = path.strip_prefix(&repository.work_tree).map_err(io::Error::other)?.as_os_str().as_bytes();
        let first_from = |key: &[u8]| {
            let position = index.entries().partition_point(|entry| &**entry.path(index) < key);
            index.entries().get(position).map(|entry| &**entry.path(index))
        };
        let under = [inside, b"/"].concat();
        Ok(first_from(inside) == Some(inside) || first_from(&under).is_some_and(|path| path.starts_with(&under)))
    }
}
