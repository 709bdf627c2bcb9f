//! A store's file that is open for reading.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::{Entry, folder};

const CHUNK_BYTES: usize = 1 << 20;

/// One version of a remote store's file. It gives that version's bytes or an error.
pub trait Pinned: Send + Sync {
    /// `bytes` lies within the file.
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()>;
}

#[derive(Clone)]
pub enum Opened {
    File(Arc<File>),
    Pinned(Arc<dyn Pinned>, Entry),
}

impl Opened {
    /// As it is now.
    pub fn entry(&self) -> io::Result<Entry> {
        match self {
            Self::File(file) => Ok(folder::entry(&rustix::fs::fstat(file)?)),
            Self::Pinned(_, entry) => Ok(*entry),
        }
    }

    /// Replaces `bytes` with up to `len` bytes, fewer only at the file's end.
    pub fn read_at(&self, offset: u64, len: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
        let file = match self {
            Self::File(file) => file,
            Self::Pinned(pinned, entry) => {
                bytes.resize(entry.version.size.saturating_sub(offset).min(len as u64) as usize, 0);
                return pinned.read_exact_at(bytes, offset);
            }
        };
        bytes.resize(len, 0);
        let mut filled = 0;
        while filled < len {
            match file.read_at(&mut bytes[filled..], offset + filled as u64)? {
                0 => break,
                read => filled += read,
            }
        }
        bytes.truncate(filled);
        Ok(())
    }

    /// Passes all of it to `sink`. Returns how much that was.
    pub fn stream(&self, sink: &mut dyn Write) -> io::Result<u64> {
        // One byte more than it had shows whether it has grown.
        let chunk = (self.entry()?.version.size + 1).min(CHUNK_BYTES as u64) as usize;
        let (mut bytes, mut offset) = (Vec::new(), 0);
        loop {
            self.read_at(offset, chunk, &mut bytes)?;
            sink.write_all(&bytes)?;
            offset += bytes.len() as u64;
            if bytes.len() < chunk {
                return Ok(offset);
            }
        }
    }

    pub fn hash(&self) -> io::Result<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        self.stream(&mut hasher).map(|_| hasher.finalize())
    }
}
