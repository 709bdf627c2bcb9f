//! File contents, appended to a few large segment files.
//!
//! Bytes are never overwritten, so a frozen change set or another task can share them, and a crash
//! can only shorten a segment. A segment from before a restart is never appended to.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::extents::{Content, Extent};
use super::write_behind;
use crate::descriptors::Descriptors;
use crate::disk;

const SUFFIX: &str = ".data";
pub const CHUNK_BYTES: u64 = 1 << 20;

struct Segment {
    number: u32,
    path: PathBuf,
    descriptors: Arc<Descriptors>,
    /// The journal no longer points into it, so it goes with its last reader.
    retired: AtomicBool,
}

impl Segment {
    fn file(&self) -> io::Result<Arc<File>> {
        self.descriptors.get_or_open(self.number.into(), || File::options().read(true).write(true).open(&self.path))
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if *self.retired.get_mut() {
            self.descriptors.close(self.number.into());
            // One that is left behind is found dead, and retired again, by the next reclaim.
            fs::remove_file(&self.path).ok();
        }
    }
}

/// Reads contents as they were when it was made, whatever the overlay does afterwards.
#[derive(Clone, Default)]
pub struct Reader(BTreeMap<u32, Arc<Segment>>);

impl Reader {
    fn segment(&self, number: u32) -> io::Result<&Segment> {
        self.0.get(&number).map(Arc::as_ref).ok_or_else(|| io::Error::other("a data segment is missing"))
    }

    pub fn read_extent(&self, extent: Extent, bytes: &mut [u8]) -> io::Result<()> {
        self.segment(extent.segment)?.file()?.read_exact_at(bytes, extent.offset.into())
    }

    /// Replaces `bytes` with up to `len` bytes of `content`, fewer only at its end.
    pub fn read(&self, content: &Content, start: u64, len: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
        let end = start.saturating_add(len).min(content.size()).max(start);
        bytes.resize((end - start) as usize, 0);
        let mut filled = 0;
        for (at, extent) in content.within(start, end) {
            let from = (at - start) as usize;
            bytes[filled..from].fill(0);
            filled = from + extent.len as usize;
            self.read_extent(extent, &mut bytes[from..filled])?;
        }
        bytes[filled..].fill(0);
        Ok(())
    }

    pub fn read_all(&self, content: &Content) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(content, 0, content.size(), &mut bytes)?;
        Ok(bytes)
    }

    /// Passes all of `content` to `sink`, holes as zeros.
    pub fn stream(&self, content: &Content, sink: &mut dyn io::Write) -> io::Result<()> {
        let mut bytes = Vec::new();
        (0..content.size()).step_by(CHUNK_BYTES as usize).try_for_each(|start| {
            self.read(content, start, CHUNK_BYTES, &mut bytes)?;
            sink.write_all(&bytes)
        })
    }

    /// Writes `content` to an empty file, and keeps its holes.
    pub fn copy_to(&self, content: &Content, file: &File) -> io::Result<()> {
        let (mut bytes, mut end) = (Vec::new(), 0);
        while let Some(start) = content.next_data(end) {
            self.read(content, start, CHUNK_BYTES, &mut bytes)?;
            file.write_all_at(&bytes, start)?;
            end = start + bytes.len() as u64;
        }
        if end < content.size() { file.set_len(content.size()) } else { Ok(()) }
    }
}

pub struct Data {
    folder: PathBuf,
    reader: Reader,
    lengths: BTreeMap<u32, u32>,
    total: u64,
    /// The segment that takes appends.
    head: Option<u32>,
    next_number: u32,
    segment_bytes: u32,
    /// Segments that may hold bytes that are not on the disk yet.
    unsynced: BTreeSet<u32>,
    descriptors: Arc<Descriptors>,
}

impl Data {
    pub fn open(folder: &Path, segment_bytes: u32) -> io::Result<Self> {
        let mut data = Self {
            folder: folder.into(),
            reader: Reader::default(),
            lengths: BTreeMap::new(),
            total: 0,
            head: None,
            next_number: 0,
            segment_bytes,
            unsynced: BTreeSet::new(),
            descriptors: Arc::new(Descriptors::new()),
        };
        for entry in disk::if_present(fs::read_dir(folder))?.into_iter().flatten() {
            let entry = entry?;
            let number = entry.file_name().to_str().and_then(|name| name.strip_suffix(SUFFIX)?.parse().ok());
            if let Some(number) = number
                && let Some(metadata) = disk::if_present(entry.metadata())?
            {
                data.add(number, u32::try_from(metadata.len()).map_err(io::Error::other)?);
            }
        }
        Ok(data)
    }

    fn add(&mut self, number: u32, len: u32) {
        let (path, descriptors) = (segment_path(&self.folder, number), self.descriptors.clone());
        self.reader.0.insert(number, Arc::new(Segment { number, path, descriptors, retired: false.into() }));
        self.lengths.insert(number, len);
        self.unsynced.insert(number);
        self.total += u64::from(len);
        self.next_number = self.next_number.max(number + 1);
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    pub fn total_bytes(&self) -> u64 {
        self.total
    }

    pub fn segments_made(&self) -> u32 {
        self.next_number
    }

    pub fn lengths(&self) -> &BTreeMap<u32, u32> {
        &self.lengths
    }

    pub fn holds(&self, extent: &Extent) -> bool {
        self.lengths
            .get(&extent.segment)
            .is_some_and(|&len| u64::from(extent.offset) + u64::from(extent.len) <= len.into())
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<Extent> {
        let len = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        let segment = match self.head.filter(|head| self.lengths[head] < self.segment_bytes) {
            Some(head) => head,
            None => {
                let number = self.next_number;
                disk::create_private_folder(&self.folder)?;
                let file = disk::private_file().create_new(true).open(segment_path(&self.folder, number))?;
                self.descriptors.insert(number.into(), file.into());
                self.add(number, 0);
                *self.head.insert(number)
            }
        };
        let (offset, file) = (self.lengths[&segment], self.reader.segment(segment)?.file()?);
        file.write_all_at(bytes, offset.into())?;
        write_behind::note_append(file, offset..offset + len);
        self.lengths.insert(segment, offset + len);
        self.unsynced.insert(segment);
        self.total += u64::from(len);
        Ok(Extent { segment, offset, len })
    }

    /// The next append starts a new segment.
    pub fn close_head(&mut self) {
        self.head = None;
    }

    /// The segments that a sync must cover. They count as unsynced until [`Data::mark_synced`].
    pub fn unsynced(&self) -> Unsynced {
        Unsynced(self.unsynced.iter().map(|number| (self.reader.0[number].clone(), self.lengths[number])).collect())
    }

    pub fn mark_synced(&mut self, synced: &Unsynced) {
        for (segment, len) in &synced.0 {
            if self.lengths.get(&segment.number) == Some(len) {
                self.unsynced.remove(&segment.number);
            }
        }
    }

    /// Syncs all but the segments that are about to be retired.
    pub fn sync_except(&mut self, doomed: &BTreeSet<u32>) -> io::Result<()> {
        let mut unsynced = self.unsynced();
        unsynced.0.retain(|(segment, _)| !doomed.contains(&segment.number));
        unsynced.sync()?;
        self.mark_synced(&unsynced);
        Ok(())
    }

    pub fn retire(&mut self, number: u32) {
        if let Some(segment) = self.reader.0.remove(&number) {
            segment.retired.store(true, Ordering::Relaxed);
        }
        self.total -= u64::from(self.lengths.remove(&number).unwrap_or(0));
        self.unsynced.remove(&number);
        self.head.take_if(|head| *head == number);
    }

    /// Takes a hard link to one of another overlay's segments. Returns its number here.
    pub fn adopt(&mut self, from: &Self, number: u32) -> io::Result<u32> {
        let own = self.next_number;
        disk::create_private_folder(&self.folder)?;
        fs::hard_link(&from.reader.segment(number)?.path, segment_path(&self.folder, own))?;
        self.add(own, from.lengths[&number]);
        Ok(own)
    }

    /// Gives `to` a hard link to each segment in `from`.
    pub fn share(from: &Path, to: &Path) -> io::Result<()> {
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            if name.as_encoded_bytes().ends_with(SUFFIX.as_bytes()) {
                disk::if_present(fs::hard_link(from.join(&name), to.join(&name)))?;
            }
        }
        Ok(())
    }
}

/// Segments with the length that each had.
pub struct Unsynced(Vec<(Arc<Segment>, u32)>);

impl Unsynced {
    pub fn sync(&self) -> io::Result<()> {
        // A dead segment that an earlier instance still had a reader for may be gone by now.
        self.0
            .iter()
            .try_for_each(|(segment, _)| disk::if_present(segment.file())?.map_or(Ok(()), |file| file.sync_data()))
    }
}

fn segment_path(folder: &Path, number: u32) -> PathBuf {
    folder.join(format!("{number}{SUFFIX}"))
}
