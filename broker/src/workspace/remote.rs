//! What a workspace does for a remote store: it fetches ahead, and moves on to newer views.

use std::time::{Duration, Instant};

use leasefs_schema::RelPath;
use rustc_hash::FxHashMap;

use super::Workspace;
use crate::error::FsResult;
use crate::overlay::Ino;
use crate::store::remote::Wanted;
use crate::store::{Kind, SharedStore};

/// Requests further apart than this are not one sweep.
const SWEEP_GAP: Duration = Duration::from_secs(2);
const FIRST_IN_SWEEP: usize = 3;
const MAX_FETCHED_PER_REQUEST: usize = 32;

#[derive(Default)]
pub(super) struct Ahead {
    /// How many requests of each kind have come in a row, and when the last did.
    sweeps: FxHashMap<Wanted, (usize, Instant)>,
    /// How far each folder has been fetched.
    positions: FxHashMap<(Ino, Wanted), u64>,
}

impl Workspace {
    /// Gets what a listing did not say of a file. Says whether that was needed.
    pub(super) fn complete(&mut self, ino: Ino) -> FsResult<bool> {
        let node = self.overlay.node(ino)?;
        let Some((folder, name)) = node.is_partial().then(|| node.links.first().cloned()).flatten() else {
            return Ok(false);
        };
        // A task that is reading files will read this one too, and one request gives both.
        let is_reading = self.ahead.sweeps.get(&Wanted::Content).is_some_and(|(_, last)| last.elapsed() < SWEEP_GAP);
        let (path, store) = (self.overlay.path(ino)?, self.source.store().clone());
        let reading = self.ahead.sweeps.get(&Wanted::Content).copied();
        self.read_ahead_of(ino, if is_reading { Wanted::Content } else { Wanted::Details });
        // Only real reads keep that going.
        self.ahead.sweeps.extend(reading.map(|sweep| (Wanted::Content, sweep)));
        store.describe(&path)?;
        self.refresh(folder, &name).map(|_| true)
    }

    /// In a sweep through the store, has the node's visible neighbours fetched into the broker's cache.
    pub(super) fn read_ahead_of(&mut self, ino: Ino, wanted: Wanted) {
        let Some(remote) = self.source.store().remote() else { return };
        let (count, last) = self.ahead.sweeps.entry(wanted).or_insert((0, Instant::now()));
        (*count, *last) = (if last.elapsed() < SWEEP_GAP { *count + 1 } else { 1 }, Instant::now());
        let batch = if *count < FIRST_IN_SWEEP { 0 } else { (*count * 2).min(MAX_FETCHED_PER_REQUEST) };
        let folder = self.overlay.node(ino).ok().and_then(|node| node.links.first()).map(|(folder, _)| *folder);
        let Some((folder, node)) =
            folder.and_then(|folder| Some((folder, self.overlay.node(folder).ok().filter(|node| node.listed)?)))
        else {
            return;
        };

        let (position, policy) = (self.ahead.positions.entry((folder, wanted)).or_default(), self.source.policy());
        let kind = if wanted == Wanted::Listing { Kind::Folder } else { Kind::File };
        let mut paths = Vec::new();
        while paths.len() < batch
            && let Some((at, _, ino)) = node.entries.after(*position)
        {
            *position = at;
            let is_wanted = self.overlay.node(ino).is_ok_and(|node| !node.is_own() && node.kind() == kind);
            let is_free = |path: &RelPath| !policy.has_asks() || policy.cite_ask(&policy.place(path)).is_none();
            paths.extend(self.overlay.path(ino).ok().filter(|path| is_wanted && is_free(path)));
        }
        remote.read_ahead(paths, wanted);
    }

    /// From now on, what the task has not touched shows as `view` has it. A folder needs none of this.
    pub fn move_to(&mut self, view: &SharedStore) -> FsResult<()> {
        let Some(remote) = view.remote() else { return Ok(()) };
        remote.pin()?;
        self.source.swap_view(view.clone());
        self.ahead = Ahead::default();
        let folders: Vec<Ino> = self.watches.keys().copied().collect();
        remote
            .read_ahead(folders.iter().filter_map(|&folder| self.overlay.path(folder).ok()).collect(), Wanted::Listing);
        folders.into_iter().for_each(|folder| self.poll(folder));
        Ok(())
    }
}
