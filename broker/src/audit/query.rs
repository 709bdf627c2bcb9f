//! Reads the record back.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use super::log::lines;
use super::{Audit, Entry, Kind};
use crate::disk::if_present;

/// Empty fields match everything.
#[derive(Default)]
pub struct Query {
    pub task: String,
    /// A host path. It matches what is under it, and the move of a folder above it.
    pub path: PathBuf,
    pub kinds: Vec<Kind>,
    pub since_ms: u64,
    pub after_seq: u64,
    /// The segment and the offset in it up to which this query has read.
    pub position: (u64, u64),
}

impl Query {
    fn matches(&self, entry: &Entry) -> bool {
        let concerns = |path: &str| {
            !path.is_empty()
                && (Path::new(path).starts_with(&self.path) || (!entry.to.is_empty() && self.path.starts_with(path)))
        };
        entry.seq > self.after_seq
            && entry.time_ms >= self.since_ms
            && (self.task.is_empty() || entry.task == self.task)
            && (self.kinds.is_empty() || self.kinds.contains(&entry.kind))
            && (self.path.is_empty() || concerns(&entry.path) || concerns(&entry.to))
    }
}

impl Audit {
    /// Passes on the matching lines that `query` has not seen yet, until `take` returns false.
    pub fn read(&self, query: &mut Query, mut take: impl FnMut(&[u8]) -> io::Result<bool>) -> io::Result<()> {
        let segments = self.segments()?;
        let passed =
            segments.partition_point(|(number, _)| *number <= query.position.0.max(query.after_seq)).saturating_sub(1);
        // Most lines can be ruled out without being parsed.
        let task =
            if query.task.is_empty() { String::new() } else { format!("\"task\":{}", serde_json::json!(query.task)) };
        let task = memchr::memmem::Finder::new(&task);
        for (number, path) in &segments[passed..] {
            let Some(mut file) = if_present(File::open(path))? else { continue };
            // File times can lag the clock by a tick.
            if file.metadata()?.modified()? + Duration::from_secs(2)
                < UNIX_EPOCH + Duration::from_millis(query.since_ms)
            {
                continue;
            }
            query.position = (*number, if *number == query.position.0 { query.position.1 } else { 0 });
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(query.position.1)).and_then(|_| file.read_to_end(&mut bytes))?;
            for line in lines(&bytes) {
                query.position.1 += line.len() as u64 + 1;
                let is_match =
                    task.find(line).is_some() && serde_json::from_slice(line).is_ok_and(|entry| query.matches(&entry));
                if is_match && !take(line)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
