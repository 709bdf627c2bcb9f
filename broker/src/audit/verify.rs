//! Checks that the record is as the broker wrote it.

use std::fs;
use std::io;

use super::log::{CHECKPOINT_INTERVAL, Head, lines};
use super::{Audit, Entry, Kind};

impl Audit {
    /// Whether the record still has this line, or is younger than it by retention.
    pub fn leads_to(&self, checkpoint: &str) -> io::Result<bool> {
        let seq = serde_json::from_str::<Entry>(checkpoint)?.seq;
        let Some((_, path)) = self.segments()?.into_iter().rfind(|(first, _)| *first <= seq) else {
            return Ok(seq <= self.last_seq());
        };
        Ok(lines(&fs::read(path)?).any(|line| line == checkpoint.trim_end().as_bytes()))
    }

    /// The numbers of the first and last record, or the first fault. `exported` is a checkpoint's
    /// line from earlier, without which a cut tail looks like a shorter record.
    pub fn verify(&self, exported: Option<&str>) -> io::Result<Result<(u64, u64), String>> {
        let key = self.key.verifying_key();
        let exported = match exported.map(|line| serde_json::from_str::<Entry>(line.trim_start_matches('\u{feff}'))) {
            Some(Ok(entry)) if entry.is_signed_by(&key) => Some(entry),
            Some(_) => return Ok(Err("the checkpoint given is not one that this broker signed".into())),
            None => None,
        };
        let end = self.head();
        let (mut head, mut start, mut last_checkpoint, mut kept_from) = (None::<Head>, 1, 0, 1);
        for (_, path) in self.segments()? {
            for line in lines(&fs::read(path)?) {
                if head.is_some_and(|head| head.0 == end.0) && self.head() != end {
                    // Written since this check began.
                    break;
                }
                let expected = head.map_or(1, |head| head.0 + 1);
                let Ok(entry) = serde_json::from_slice::<Entry>(line) else {
                    return Ok(Err(format!("record {expected} is damaged")));
                };
                let fault = match head {
                    Some(_) if entry.seq != expected => {
                        Some(format!("record {expected} was removed or moved; {} stands in its place", entry.seq))
                    }
                    Some(head) if entry.prev != *head.hex() => {
                        Some(format!("record {} was edited, or the link to it was", head.0))
                    }
                    _ if entry.kind == Kind::Checkpoint && !entry.is_signed_by(&key) => {
                        Some(format!("records up to {} were rewritten: its signature fails", entry.seq))
                    }
                    None if entry.kind != Kind::Checkpoint => {
                        Some(format!("the checkpoint before record {} was removed", entry.seq))
                    }
                    Some(_) if entry.seq > last_checkpoint + CHECKPOINT_INTERVAL + 1 => {
                        Some(format!("the checkpoints after record {last_checkpoint} were removed"))
                    }
                    _ => exported
                        .as_ref()
                        .filter(|exported| exported.seq == entry.seq && exported.prev != entry.prev)
                        .map(cut_before),
                };
                if let Some(fault) = fault {
                    return Ok(Err(fault));
                }
                if entry.kind == Kind::Checkpoint {
                    (last_checkpoint, kept_from) = (entry.seq, entry.first.unwrap_or(1));
                }
                start = if head.is_none() { entry.seq } else { start };
                head = Some(Head::of(entry.seq, line));
            }
        }
        Ok(match exported {
            _ if head.unwrap_or_default() != end => {
                Err(format!("the end of the record, at {}, was changed while the broker ran", end.0))
            }
            _ if start > kept_from => Err(format!("records {kept_from} to {} were removed", start - 1)),
            Some(exported) if exported.seq > end.0 => Err(cut_before(&exported)),
            Some(exported) if exported.seq < start => {
                Err(format!("the checkpoint given is older than record {start}, the oldest kept"))
            }
            _ => Ok((start, end.0)),
        })
    }
}

fn cut_before(checkpoint: &Entry) -> String {
    format!("the record was cut short: it no longer leads to the checkpoint at {}", checkpoint.seq)
}
