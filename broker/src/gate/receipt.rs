//! The signed record of a commit: an in-toto statement in a DSSE envelope.

use ed25519_dalek::SigningKey;
use leasefs_schema::Claims;
use serde_json::{Value, json};

use super::ChangeSet;
use crate::audit::{Entry, Kind, Query};
use crate::database::Receipt;
use crate::disk::random_hex;
use crate::error::{Doing, Result};
use crate::task::Work;
use crate::time::{format_ms, now_ms};

/// A statement lists this many of the paths that were read. Its digest covers them all.
const MAX_LISTED_READS: usize = 1000;

/// The sorted host paths that the task has read, from the audit record.
pub fn paths_read(work: &Work) -> Result<Vec<String>> {
    let row = &work.grant.row;
    let mut query =
        Query { task: row.name.to_string(), kinds: vec![Kind::Read], after_seq: row.audit_seq, ..Query::default() };
    let mut paths = Vec::new();
    let read = work.task.audit.read(&mut query, |line| {
        paths.push(serde_json::from_slice::<Entry>(line)?.path.into_owned());
        Ok(true)
    });
    paths.sort();
    paths.dedup();
    read.map(|()| paths).doing(|| "read the audit record".into())
}

pub fn sign(
    key: &SigningKey,
    claims: &Claims,
    changes: &ChangeSet,
    message: &str,
    approver: Option<&str>,
    read: &[String],
) -> Receipt {
    let (digest, committed_ms) = (changes.digest(), now_ms());
    let statement: Value = json!({
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{ "name": claims.task, "digest": { "blake3": digest } }],
        "predicateType": "urn:leasefs:receipt:v1",
        "predicate": {
            "agent": claims.manifest.agent,
            "intent": claims.manifest.intent,
            "manifest": claims.manifest,
            "message": message,
            "approved_by": approver,
            "changes": changes.changes().count(),
            "tip": changes.tip,
            "read": {
                "count": read.len(),
                "paths": &read[..read.len().min(MAX_LISTED_READS)],
                "blake3": blake3::hash(read.join("\0").as_bytes()).to_hex().as_str(),
            },
            "committed": format_ms(committed_ms),
        },
    });
    let envelope = leasefs_schema::receipt::seal(&statement, key).to_string();
    Receipt { id: random_hex(), digest, message: message.into(), committed_ms, envelope, size: changes.size() }
}
