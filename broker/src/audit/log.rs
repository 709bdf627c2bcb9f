//! Appends to the record, signs it, and drops what has been kept long enough.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ed25519_dalek::SigningKey;
use parking_lot::Mutex;

use super::{Entry, Kind};
use crate::disk;
use crate::error::Doing;
use crate::metrics::METRICS;
use crate::time::now_ms;

pub(super) const CHECKPOINT_INTERVAL: u64 = 1000;
const SEGMENT_BYTES: u64 = 4 << 20;
/// A segment is closed after this long too, so that retention can drop it.
const SEGMENT_MS: u64 = 24 * 60 * 60 * 1000;

pub struct Audit {
    folder: PathBuf,
    pub(super) key: SigningKey,
    tail: Mutex<Tail>,
}

#[derive(Default)]
struct Tail {
    /// The open segment, with its length and the time of its first line.
    segment: Option<(File, u64, u64)>,
    head: Head,
    last_checkpoint: u64,
    first: u64,
    line: Vec<u8>,
}

/// The newest line's number and hash.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Head(pub u64, pub [u8; 32]);

impl Head {
    pub fn of(seq: u64, line: &[u8]) -> Self {
        Self(seq, blake3::hash(line).into())
    }

    pub fn hex(&self) -> impl std::ops::Deref<Target = str> + use<> {
        blake3::Hash::from(self.1).to_hex()
    }
}

/// Whole lines only, without their line feeds.
pub(super) fn lines(bytes: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| byte == b'\n').filter_map(|line| line.strip_suffix(b"\n"))
}

impl Audit {
    pub fn open(folder: &Path, key: SigningKey) -> io::Result<Self> {
        disk::create_private_folder(folder)?;
        let audit = Self { folder: folder.into(), key, tail: Mutex::new(Tail { first: 1, ..Tail::default() }) };
        for (number, path) in audit.segments()?.into_iter().rev() {
            let bytes = fs::read(&path)?;
            let Some(last_line) = lines(&bytes).next_back() else {
                fs::remove_file(path)?;
                continue;
            };
            // A crash can leave part of a line, whose access was then never served.
            let (file, len) =
                (disk::private_file().open(&path)?, memchr::memrchr(b'\n', &bytes).map_or(0, |end| end as u64 + 1));
            if len < bytes.len() as u64 {
                file.set_len(len)?;
            }
            // Damage must not keep the broker from serving; `verify` reports it.
            let entries = || lines(&bytes).filter_map(|line| serde_json::from_slice::<Entry>(line).ok());
            let checkpoint =
                entries().rfind(|entry| entry.is_signed_by(&audit.key.verifying_key())).unwrap_or_default();
            let head = Head::of(entries().next_back().map_or(number, |entry| entry.seq), last_line);
            let segment = Some((file, len, entries().next().unwrap_or_default().time_ms));
            *audit.tail.lock() = Tail {
                segment,
                head,
                last_checkpoint: checkpoint.seq,
                first: checkpoint.first.unwrap_or(1),
                line: Vec::new(),
            };
            break;
        }
        Ok(audit)
    }

    /// Oldest first, each with the number of its first line.
    pub(super) fn segments(&self) -> io::Result<Vec<(u64, PathBuf)>> {
        let mut segments = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            let number = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jsonl")?.parse().ok());
            segments.extend(number.map(|number| (number, path)));
        }
        segments.sort();
        Ok(segments)
    }

    pub(super) fn head(&self) -> Head {
        self.tail.lock().head
    }

    pub fn last_seq(&self) -> u64 {
        self.head().0
    }

    /// For what must not happen unless it is on the record.
    pub fn attest(&self, entry: Entry) -> crate::error::Result<()> {
        self.record(entry).doing(|| "write the audit record".into())
    }

    pub fn record(&self, entry: Entry) -> io::Result<()> {
        let mut tail = self.tail.lock();
        let is_full =
            |(_, len, since): &(File, u64, u64)| *len >= SEGMENT_BYTES || now_ms().saturating_sub(*since) >= SEGMENT_MS;
        if tail.segment.as_ref().is_none_or(is_full) {
            self.start_segment(&mut tail)?;
        }
        if tail.head.0.saturating_sub(tail.last_checkpoint) >= CHECKPOINT_INTERVAL {
            self.append(&mut tail, Entry::default())?;
        }
        self.append(&mut tail, entry)
    }

    /// Signs everything so far, puts it on the disk, and returns the checkpoint's line.
    pub fn checkpoint(&self) -> io::Result<String> {
        let mut tail = self.tail.lock();
        if tail.segment.is_none() { self.start_segment(&mut tail) } else { self.append(&mut tail, Entry::default()) }?;
        let (line, file) = (
            String::from_utf8_lossy(&tail.line).into_owned(),
            tail.segment.as_ref().map(|(file, ..)| file.try_clone()),
        );
        drop(tail);
        file.map_or(Ok(()), |file| file?.sync_data()).map(|()| line)
    }

    /// As [`Audit::checkpoint`], if there is anything new. A failure is only logged.
    pub fn seal(&self) {
        let has_news = {
            let tail = self.tail.lock();
            tail.head.0 > tail.last_checkpoint
        };
        if has_news && let Err(error) = self.checkpoint() {
            tracing::warn!(%error, "the audit record could not be signed");
        }
    }

    /// Deletes the closed segments that were last written longer ago than `keep`.
    pub fn prune(&self, keep: Duration) -> io::Result<()> {
        let segments = self.segments()?;
        let is_old = |(_, path): &&(u64, PathBuf)| {
            path.metadata()
                .and_then(|file| file.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > keep))
        };
        let old = segments.iter().take_while(is_old).count().min(segments.len().saturating_sub(1));
        if old > 0 {
            // Signed first, so that `verify` can tell this from a theft.
            self.tail.lock().first = segments[old].0;
            self.checkpoint()?;
        }
        segments[..old].iter().try_for_each(|(_, path)| fs::remove_file(path))
    }

    /// Each segment starts with a checkpoint, so that the record can be verified from any of them.
    fn start_segment(&self, tail: &mut Tail) -> io::Result<()> {
        if let Some((file, ..)) = &tail.segment {
            file.sync_data()?;
        }
        let file =
            disk::private_file().truncate(true).open(self.folder.join(format!("{:012}.jsonl", tail.head.0 + 1)))?;
        tail.segment = Some((file, 0, now_ms()));
        self.append(tail, Entry::default()).inspect_err(|_| tail.segment = None)
    }

    fn append(&self, tail: &mut Tail, entry: Entry) -> io::Result<()> {
        let (seq, prev) = (tail.head.0 + 1, tail.head.hex());
        let mut entry = Entry { seq, time_ms: now_ms(), prev: (*prev).into(), ..entry };
        if entry.kind == Kind::Checkpoint {
            entry.first = Some(tail.first);
            entry.sign(&self.key);
        }
        tail.line.clear();
        serde_json::to_writer(&mut tail.line, &entry)?;
        let head = Head::of(seq, &tail.line);
        tail.line.push(b'\n');
        let (file, len, _) = tail.segment.as_mut().ok_or(io::ErrorKind::NotFound)?;
        if let Err(error) = file.write_all_at(&tail.line, *len) {
            return file.set_len(*len).and(Err(error));
        }
        *len += tail.line.len() as u64;
        tail.head = head;
        METRICS.count_record(entry.kind.name());
        if entry.kind == Kind::Checkpoint {
            tail.last_checkpoint = seq;
        }
        Ok(())
    }
}
