//! The signed record of a commit: an in-toto statement in a DSSE envelope.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ed25519_dalek::{Signer, SigningKey};
use leasefs_schema::Claims;
use serde_json::json;

use super::{ChangeSet, CommitOptions};
use crate::database::Receipt;
use crate::disk::random_hex;
use crate::time::{format_ms, now_ms};

const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";

pub fn sign(key: &SigningKey, claims: &Claims, changes: &ChangeSet, options: &CommitOptions) -> Receipt {
    let (digest, committed_ms) = (changes.digest(), now_ms());
    let payload = json!({
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{ "name": claims.task, "digest": { "blake3": digest } }],
        "predicateType": "urn:leasefs:receipt:v1",
        "predicate": {
            "manifest": claims.manifest,
            "message": options.message,
            "approved_by": options.approve.then_some(&options.caller),
            "changes": changes.changes().count(),
            "tip": changes.tip,
            "committed": format_ms(committed_ms),
        },
    })
    .to_string();
    let signed = format!("DSSEv1 {} {PAYLOAD_TYPE} {} {payload}", PAYLOAD_TYPE.len(), payload.len());
    let envelope = json!({
        "payloadType": PAYLOAD_TYPE,
        "payload": BASE64.encode(&payload),
        "signatures": [{ "keyid": claims.broker, "sig": BASE64.encode(key.sign(signed.as_bytes()).to_bytes()) }],
    });
    Receipt {
        id: random_hex(),
        digest,
        message: options.message.clone(),
        committed_ms,
        envelope: envelope.to_string(),
        size: changes.size(),
    }
}
