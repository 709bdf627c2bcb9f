//! The envelope of a receipt: DSSE, around an in-toto statement. Checking one needs no broker.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde_json::{Value, json};

use crate::token::key_id;

const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";

fn signed_bytes(payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), payload.len()).as_bytes(), payload].concat()
}

pub fn seal(statement: &Value, key: &SigningKey) -> Value {
    let payload = statement.to_string().into_bytes();
    let signature = BASE64.encode(key.sign(&signed_bytes(&payload)).to_bytes());
    json!({
        "payloadType": PAYLOAD_TYPE,
        "payload": BASE64.encode(&payload),
        "signatures": [{ "keyid": key_id(&key.verifying_key()), "sig": signature }],
    })
}

/// The statement, if `key` signed it.
pub fn open(envelope: &Value, key: &VerifyingKey) -> Option<Value> {
    let decode = |value: &Value| BASE64.decode(value.as_str()?).ok();
    let payload = decode(&envelope["payload"]).filter(|_| envelope["payloadType"] == PAYLOAD_TYPE)?;
    let mut signatures = envelope["signatures"]
        .as_array()?
        .iter()
        .filter_map(|entry| Signature::from_slice(&decode(&entry["sig"])?).ok());
    signatures
        .any(|signature| key.verify_strict(&signed_bytes(&payload), &signature).is_ok())
        .then(|| serde_json::from_slice(&payload).ok())?
}
