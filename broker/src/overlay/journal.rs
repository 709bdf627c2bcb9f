//! The append-only file that makes a change survive the broker.
//!
//! After a header, each frame is a length and a CRC-32 (4 bytes each, little-endian) and one
//! operation's records in postcard. A frame counts whole or not at all.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::record::Record;
use crate::disk;

const HEADER: &[u8] = b"leasefs journal 1\n";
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
        let bytes = disk::if_present(fs::read(&journal.path))?.unwrap_or_default();
        let Some(mut rest) = bytes.strip_prefix(HEADER) else {
            let never_written = HEADER.starts_with(&bytes) || bytes.iter().all(|&byte| byte == 0);
            return if never_written { Ok(journal) } else { Err(unknown_format()) };
        };
        while let Some((payload, after)) = split_frame(rest) {
            if !replay(postcard::from_bytes(payload).map_err(|_| unknown_format())?) {
                break;
            }
            rest = after;
        }
        let file = disk::private_file().open(&journal.path)?;
        journal.len = (bytes.len() - rest.len()) as u64;
        if !rest.is_empty() {
            tracing::warn!(path = ?journal.path, bytes = rest.len(), "a torn tail was moved to journal.torn");
            // On a full disk the task must still open, and the tail was never durable.
            fs::write(journal.path.with_extension("torn"), rest).ok();
            file.set_len(journal.len)?;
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
        let bytes = encode_whole(records);
        (self.file, self.len) = (Some(Arc::new(disk::replace(&self.path, &bytes)?)), bytes.len() as u64);
        disk::sync_parent(&self.path)
    }

    pub fn create(folder: &Path, records: impl Iterator<Item = Record>) -> io::Result<()> {
        disk::replace_durably(&path_in(folder), &encode_whole(records))
    }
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
    *bytes = postcard::to_extend(records, std::mem::take(bytes)).expect("records can be encoded");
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

fn unknown_format() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its journal is damaged, or was written by a newer leasefs")
}
