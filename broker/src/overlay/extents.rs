//! Where a file's bytes lie in the overlay's data segments. What no extent covers reads as zeros.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A run of bytes in one segment. They never change once written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub segment: u32,
    pub offset: u32,
    pub len: u32,
}

impl Extent {
    fn slice(self, from: u64, to: u64) -> Self {
        Self { segment: self.segment, offset: self.offset + from as u32, len: (to - from) as u32 }
    }
}

/// A file's content: its length, and extents that do not overlap, by their place in the file.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    size: u64,
    extents: BTreeMap<u64, Extent>,
}

impl Content {
    pub fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn is_sound(&self) -> bool {
        let end = self
            .extents
            .iter()
            .try_fold(0, |end, (&at, extent)| at.checked_add(extent.len.into()).filter(|_| at >= end));
        end.is_some_and(|end| end <= self.size) && self.size <= crate::quota::MAX_FILE_BYTES
    }

    pub fn extent_count(&self) -> usize {
        self.extents.len()
    }

    pub fn extents(&self) -> impl Iterator<Item = &Extent> {
        self.extents.values()
    }

    pub fn extents_mut(&mut self) -> impl Iterator<Item = &mut Extent> {
        self.extents.values_mut()
    }

    /// The parts of extents that lie within `start..end`, each with its place in the file.
    pub fn within(&self, start: u64, end: u64) -> impl Iterator<Item = (u64, Extent)> {
        let first = self.extents.range(..=start).next_back().map_or(start, |(&at, _)| at);
        self.extents.range(first..end.max(first)).filter_map(move |(&at, extent)| {
            let (from, to) = (at.max(start), (at + u64::from(extent.len)).min(end));
            (from < to).then(|| (from, extent.slice(from - at, to - at)))
        })
    }

    pub fn write(&mut self, at: u64, extent: Extent) {
        let end = at + u64::from(extent.len);
        self.punch(at, end);
        self.size = self.size.max(end);
        if let Some((&before_at, before)) = self.extents.range_mut(..at).next_back()
            && before_at + u64::from(before.len) == at
            && (before.segment, before.offset + before.len) == (extent.segment, extent.offset)
        {
            before.len += extent.len;
        } else if extent.len > 0 {
            self.extents.insert(at, extent);
        }
    }

    pub fn resize(&mut self, size: u64) {
        self.punch(size, self.size);
        self.size = size;
    }

    pub fn punch(&mut self, start: u64, end: u64) {
        while start < end
            && let Some((&at, &extent)) = self.extents.range(..end).next_back()
            && let extent_end = at + u64::from(extent.len)
            && extent_end > start
        {
            self.extents.remove(&at);
            if extent_end > end {
                self.extents.insert(end, extent.slice(end - at, extent_end - at));
            }
            if at < start {
                self.extents.insert(at, extent.slice(0, start - at));
            }
        }
    }

    /// The first offset from `from` on that holds data.
    pub fn next_data(&self, from: u64) -> Option<u64> {
        self.within(from, self.size).next().map(|(at, _)| at)
    }

    /// The first offset from `from` on that holds none; the file's end counts.
    pub fn next_hole(&self, from: u64) -> u64 {
        let mut hole = from;
        for (at, extent) in self.within(from, self.size) {
            if at > hole {
                break;
            }
            hole = at + u64::from(extent.len);
        }
        hole
    }
}
