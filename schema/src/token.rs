//! Signed tokens: `lfs1.<claims>.<signature>`, both parts in unpadded URL-safe base64.
//!
//! The claims are compact JSON. The signature is ed25519 over a domain prefix and those exact
//! bytes, so nothing is parsed and written again before it is checked.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};

use crate::manifest::Manifest;
use crate::path::TaskName;

const PREFIX: &str = "lfs1.";
const DOMAIN: &[u8] = b"leasefs token v1\0";
pub const MAX_TOKEN_BYTES: usize = 4 << 20;

/// What a token says.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claims {
    /// The key id of the one broker that may honour it.
    pub broker: String,
    pub task: TaskName,
    /// Random, and new with each grant.
    pub grant: String,
    /// Milliseconds since 1970.
    pub issued_ms: u64,
    pub expires_ms: u64,
    /// With every folder absolute.
    pub manifest: Manifest,
}

/// A bearer secret, and so absent from `Debug` output.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(String);

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the token is malformed: it is cut short, changed, or not a leasefs token")]
    Malformed,
    #[error("the token is foreign: another broker signed it")]
    Foreign,
    #[error("the token's signature does not verify: it was changed after it was signed")]
    BadSignature,
}

pub fn key_id(key: &VerifyingKey) -> String {
    BASE64.encode(key.as_bytes())
}

pub fn parse_key_id(text: &str) -> Option<VerifyingKey> {
    VerifyingKey::try_from(BASE64.decode(text.trim()).ok()?.as_slice()).ok()
}

impl Token {
    /// Takes a token as it was saved or pasted. Nothing is checked until [`Token::verify`].
    pub fn new(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').split_whitespace().collect())
    }

    pub fn sign(claims: &Claims, key: &SigningKey) -> Self {
        let payload = serde_json::to_vec(claims).expect("claims are JSON");
        let signature = key.sign(&[DOMAIN, &payload].concat());
        Self(format!("{PREFIX}{}.{}", BASE64.encode(payload), BASE64.encode(signature.to_bytes())))
    }

    /// Checks the signature. The caller checks the time, and that the task still holds this grant.
    pub fn verify(&self, key: &VerifyingKey) -> Result<Claims, TokenError> {
        #[derive(Deserialize)]
        struct Audience {
            broker: String,
        }

        let (payload, signature) = self.decode().ok_or(TokenError::Malformed)?;
        if key.verify_strict(&[DOMAIN, &payload].concat(), &signature).is_err() {
            // The unverified claim only chooses between two refusals.
            let audience = serde_json::from_slice::<Audience>(&payload);
            let foreign = audience.is_ok_and(|audience| audience.broker != key_id(key));
            return Err(if foreign { TokenError::Foreign } else { TokenError::BadSignature });
        }
        let claims: Claims = serde_json::from_slice(&payload).map_err(|_| TokenError::Malformed)?;
        if claims.broker == key_id(key) { Ok(claims) } else { Err(TokenError::Foreign) }
    }

    fn decode(&self) -> Option<(Vec<u8>, Signature)> {
        if self.0.len() > MAX_TOKEN_BYTES {
            return None;
        }
        let (payload, signature) = self.0.strip_prefix(PREFIX)?.split_once('.')?;
        let signature = Signature::from_slice(&BASE64.decode(signature).ok()?).ok()?;
        Some((BASE64.decode(payload).ok()?, signature))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signed() -> (Claims, SigningKey, Token) {
        let key = SigningKey::from_bytes(&[7; 32]);
        let claims = Claims {
            broker: key_id(&key.verifying_key()),
            task: "fix".parse().unwrap(),
            grant: "g".into(),
            issued_ms: 1,
            expires_ms: 2,
            manifest: Manifest::for_folder("/project".into()),
        };
        let token = Token::sign(&claims, &key);
        (claims, key, token)
    }

    #[test]
    fn a_saved_token_verifies_for_its_broker_only() {
        let (claims, key, token) = signed();
        let saved = Token::new(&format!("\u{feff}{}\r\n", token.expose()));
        assert_eq!(saved.verify(&key.verifying_key()), Ok(claims));
        let other = SigningKey::from_bytes(&[8; 32]).verifying_key();
        assert_eq!(token.verify(&other), Err(TokenError::Foreign));
    }

    #[test]
    fn no_change_of_one_character_verifies() {
        let (_, key, token) = signed();
        for index in 0..token.expose().len() {
            let mut text = token.expose().as_bytes().to_vec();
            text[index] = if text[index] == b'A' { b'B' } else { b'A' };
            let changed = Token::new(&String::from_utf8(text).unwrap());
            assert!(changed.verify(&key.verifying_key()).is_err(), "at {index}");
        }
    }
}
