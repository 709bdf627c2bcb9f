//! Gives dead space back, so that the disk used stays near the quota charged.
//!
//! Live extents move out of mostly dead segments, the journal is rewritten to point at the copies,
//! and only when both are durable do the old segments go. Call none of this in the middle of an
//! operation: bytes that no record points to yet count as dead.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use rustc_hash::FxHashMap;

use super::{Body, CHUNK_BYTES, Content, Extent, Ino, Overlay, Record, Tree};
use crate::error::FsResult;
use crate::priority::heavy;

/// Holes shorter than this are filled when a file is rewritten in one piece.
const SMALL_HOLE_BYTES: u64 = 4096;
/// About what one node, base or served version takes in a rewritten journal.
const BYTES_PER_ITEM: u64 = 160;

pub(super) fn journal_limit(tree: &Tree, slack: u64) -> u64 {
    let items = tree.nodes.len() + tree.bases.len() + tree.seen.len();
    slack.min(32 << 20) + 2 * BYTES_PER_ITEM * items as u64
}

impl Overlay {
    /// Reclaims if that is due. A failure loses nothing, so it is logged and tried again later.
    pub fn tidy(&mut self) {
        self.tidy_beyond(self.slack);
    }

    /// As [`Overlay::tidy`], with the lower threshold that suits a task that is not running.
    pub fn tidy_at_rest(&mut self) {
        self.tidy_beyond(self.slack.min(8 << 20));
    }

    fn tidy_beyond(&mut self, slack: u64) {
        let live = self.tree.usage.bytes + self.tree.kept_bytes;
        let dead = self.data.total_bytes().saturating_sub(live + self.unreclaimable);
        if self.retired || (dead <= slack + live / 2 && self.journal.len() <= self.journal_limit) {
            return;
        }
        let outcome = heavy(|| self.reclaim());
        self.unreclaimable = match &outcome {
            Ok(true) => 0,
            Ok(false) => self.unreclaimable + dead,
            Err(error) => {
                tracing::warn!(%error, folder = ?self.folder, "dead space could not be reclaimed");
                self.unreclaimable + dead
            }
        };
        self.journal_limit = journal_limit(&self.tree, self.slack).max(2 * self.journal.len());
    }

    /// Says whether anything could go.
    fn reclaim(&mut self) -> io::Result<bool> {
        let mut live: BTreeMap<u32, u64> = BTreeMap::new();
        let mut distinct: FxHashMap<(u32, u32, u32), Option<Extent>> = FxHashMap::default();
        let key = |extent: &Extent| (extent.segment, extent.offset, extent.len);
        for extent in extents_mut(&mut self.tree) {
            if distinct.insert(key(extent), None).is_none() {
                *live.entry(extent.segment).or_default() += u64::from(extent.len);
            }
        }
        let live_in = |number: &u32| live.get(number).copied().unwrap_or(0);
        let sparse = self.data.lengths().iter().filter(|&(number, &len)| live_in(number) * 4 <= u64::from(len) * 3);
        let mut sparse: Vec<u32> = sparse.map(|(&number, _)| number).collect();
        // On a filling disk, those that need the least copying go first, to make room.
        sparse.sort_by_key(live_in);
        let mut room = self.room_on_disk().unwrap_or(0);
        let fits = |number: &u32| room.checked_sub(live_in(number)).map(|left| room = left).is_some();
        let doomed: BTreeSet<u32> = sparse.into_iter().take_while(fits).collect();

        self.data.close_head();
        let mut bytes = Vec::new();
        for extent in extents_mut(&mut self.tree).filter(|extent| doomed.contains(&extent.segment)) {
            let moved = distinct.entry(key(extent)).or_default();
            *extent = match *moved {
                Some(copy) => copy,
                None => {
                    bytes.resize(extent.len as usize, 0);
                    self.data.reader().read_extent(*extent, &mut bytes)?;
                    *moved.insert(self.data.append(&bytes)?)
                }
            };
        }
        self.data.sync_except(&doomed)?;
        self.journal.rewrite(self.tree.records())?;
        doomed.iter().for_each(|&number| self.data.retire(number));
        Ok(!doomed.is_empty())
    }

    /// Rewrites a file that tiny scattered writes have broken into so many extents that they would
    /// cost more memory than the quota accounts for.
    pub fn defragment(&mut self, ino: Ino) -> FsResult<()> {
        let node = self.node(ino)?;
        let Body::File(old) = &node.body else { return Ok(()) };
        if old.extent_count() as u64 <= 1024 + old.size() / 1024 {
            return Ok(());
        }
        let (old, meta, tie) = (old.clone(), node.meta, node.tie);
        let new = heavy(|| self.in_one_piece(&old))?;
        self.record([Record::Put { ino, meta, body: Body::File(new), tie }])
    }

    fn in_one_piece(&mut self, old: &Content) -> FsResult<Content> {
        let (mut new, mut bytes, mut end) = (Content::default(), Vec::new(), 0);
        while let Some(start) = old.next_data(end) {
            end = start;
            for (at, extent) in old.within(start, start + CHUNK_BYTES) {
                if at - end >= SMALL_HOLE_BYTES {
                    break;
                }
                end = at + u64::from(extent.len);
            }
            self.reader().read(old, start, end - start, &mut bytes)?;
            new.write(start, self.append(&bytes)?);
        }
        new.resize(old.size());
        Ok(new)
    }
}

pub(super) fn extents_mut(tree: &mut Tree) -> impl Iterator<Item = &mut Extent> {
    let files = tree.nodes.values_mut().filter_map(|node| match &mut node.body {
        Body::File(content) => Some(content),
        _ => None,
    });
    let contents = files.chain(tree.bases.values_mut().filter_map(|base| base.content.as_mut()));
    contents.flat_map(Content::extents_mut).chain(tree.seen.values_mut().filter_map(|seen| seen.outline.as_mut()))
}
