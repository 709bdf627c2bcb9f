//! The append-only file that makes a change survive the broker.
//!
//! After a header, each frame is a length and a CRC-32 (4 bytes each, little-endian) and one
//! operation's records in postcard. A frame counts whole or not at all.
//!
//! A frozen journal is a hard link to another, with a mark that says how much of it counts. It
//! gets a file of its own at its first change.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::record::Record;
use crate::disk;

const HEADER: &[u8] = b"leasefs journal 1\n";
const FROZEN: &str = "frozen";
const MARK: &str = "mark";
/// A mark has a checksum of this much of the end.
const MARKED_BYTES: u64 = 256;
const FRAME_HEADER_BYTES: usize = 8;

pub struct Journal {
    path: PathBuf,
    /// Made at the first change, so that an untouched mount costs no file.
    file: Option<Arc<File>>,
    len: u64,
    frame: Vec<u8>,
}

impl Journal {
    /// Passes each frame to `replay` until one is torn or `replay` refuses it, and cuts the rest.
    pub fn open(folder: &Path, mut replay: impl FnMut(Vec<Record>) -> bool) -> io::Result<Self> {
        let mut journal = Self { path: path_in(folder), file: None, len: 0, frame: Vec::new() };
        let own = disk::if_present(fs::read(&journal.path))?;
        let is_frozen = own.is_none();
        let bytes = own.map_or_else(|| read_frozen(folder), Ok)?;
        let Some(mut rest) = bytes.strip_prefix(HEADER) else {
            let never_written = HEADER.starts_with(&bytes) || bytes.iter().all(|&byte| byte == 0);
            return if never_written { Ok(journal) } else { Err(unknown_format()) };
        };
        while let Some((payload, after)) = split_frame(rest) {
            let records = postcard::from_bytes::<Vec<Record>>(payload)
                .ok()
                .filter(|records| records.iter().all(Record::is_sound));
            if !replay(records.ok_or_else(unknown_format)?) {
                break;
            }
            rest = after;
        }
        journal.len = (bytes.len() - rest.len()) as u64;
        if is_frozen {
            return Ok(journal);
        }
        let mut file = disk::private_file().open(&journal.path)?;
        if !rest.is_empty() {
            tracing::warn!(path = ?journal.path, bytes = rest.len(), "a torn tail was moved to journal.torn");
            // On a full disk the task must still open, and the tail was never durable.
            fs::write(journal.path.with_extension("torn"), rest).ok();
            // A snapshot's mark may lie in the tail.
            match (file.metadata()?.nlink() > 1).then(|| disk::replace(&journal.path, &bytes[..journal.len as usize])) {
                Some(Ok(copy)) => file = copy,
                _ => file.set_len(journal.len)?,
            }
        }
        journal.file = Some(Arc::new(file));
        Ok(journal)
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn file(&self) -> Option<Arc<File>> {
        self.file.clone()
    }

    pub fn append(&mut self, records: &[Record]) -> io::Result<()> {
        self.frame.clear();
        if self.len == 0 {
            self.path.parent().map_or(Ok(()), disk::create_private_folder)?;
            self.file = Some(Arc::new(disk::private_file().truncate(true).open(&self.path)?));
            self.frame.extend(HEADER);
        } else if self.file.is_none() {
            let bytes = read_frozen(self.folder())?;
            self.replace(bytes.get(..self.len as usize).ok_or_else(unknown_format)?)?;
        }
        encode_frame(records, &mut self.frame);
        let file = self.file.as_ref().expect("a journal with a length has a file");
        if let Err(error) = file.write_all_at(&self.frame, self.len) {
            // The part that was written must not follow a later, shorter frame.
            file.set_len(self.len)?;
            return Err(error);
        }
        self.len += self.frame.len() as u64;
        Ok(())
    }

    /// Replaces the journal, durably, with one that holds just these records.
    pub fn rewrite(&mut self, records: impl Iterator<Item = Record>) -> io::Result<()> {
        self.replace(&encode_whole(records))
    }

    fn replace(&mut self, bytes: &[u8]) -> io::Result<()> {
        disk::create_private_folder(self.folder())?;
        (self.file, self.len) = (Some(Arc::new(disk::replace(&self.path, bytes)?)), bytes.len() as u64);
        disk::sync_parent(&self.path)?;
        disk::if_present(fs::remove_file(self.folder().join(FROZEN))).map(drop)
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Gives `to` the journal in `from` as it is now. Returns its mark.
    pub fn freeze(from: &Path, to: &Path) -> io::Result<String> {
        let (source, mark) = match disk::if_present(File::open(path_in(from)))? {
            Some(file) => (path_in(from), mark_of(&file, file.metadata()?.len())?),
            None if from.join(FROZEN).exists() => (from.join(FROZEN), fs::read_to_string(from.join(MARK))?),
            None => return Ok(String::new()),
        };
        fs::write(to.join(MARK), &mark)?;
        fs::hard_link(source, to.join(FROZEN)).map(|()| mark)
    }
}

fn mark_of(file: &File, len: u64) -> io::Result<String> {
    let mut end = vec![0; len.min(MARKED_BYTES) as usize];
    file.read_exact_at(&mut end, len.saturating_sub(MARKED_BYTES))?;
    Ok(format!("{len} {:08x}", crc32fast::hash(&end)))
}

fn read_frozen(folder: &Path) -> io::Result<Vec<u8>> {
    let Some(file) = disk::if_present(File::open(folder.join(FROZEN)))? else { return Ok(Vec::new()) };
    let mark = fs::read_to_string(folder.join(MARK))?;
    let len = mark.split(' ').next().and_then(|len| len.parse().ok());
    let len = len.filter(|&len| mark_of(&file, len).is_ok_and(|found| found == mark));
    let lost = || io::Error::other("it was copied just before a power failure, and did not reach the disk");
    let mut bytes = vec![0; len.ok_or_else(lost)? as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}

fn path_in(folder: &Path) -> PathBuf {
    folder.join("journal")
}

fn encode_whole(records: impl Iterator<Item = Record>) -> Vec<u8> {
    let mut bytes = HEADER.to_vec();
    records.for_each(|record| encode_frame(&[record], &mut bytes));
    bytes
}

fn encode_frame(records: &[Record], bytes: &mut Vec<u8>) {
    let start = bytes.len();
    bytes.extend([0; FRAME_HEADER_BYTES]);
    postcard::to_extend(records, bytes).expect("records can be encoded");
    let (header, payload) = bytes[start..].split_at_mut(FRAME_HEADER_BYTES);
    header[..4].copy_from_slice(&(payload.len() as u32).to_le_bytes());
    header[4..].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
}

fn split_frame(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (payload, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    (!payload.is_empty() && crc32fast::hash(payload) == u32::from_le_bytes(*checksum)).then_some((payload, rest))
}

pub(super) fn unknown_format() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its journal is damaged, or was written by a newer leasefs")
}
