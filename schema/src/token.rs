//! Signed tokens: `lfs1.CLAIMS.SIGNATURE[.DELEGATION.SIGNATURE]….SECRET`, in unpadded URL-safe base64.
//!
//! Each block is compact JSON, signed as those exact bytes, so nothing is parsed and written again
//! before it is checked. A block names a holder's key, which signs the next block; the last part is
//! the last holder's secret. So whoever has a token can add a block, and nobody can remove one.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::manifest::Manifest;
use crate::path::TaskName;

const PREFIX: &str = "lfs1.";
const DOMAIN: &[u8] = b"leasefs token v1\0";
const DELEGATION_DOMAIN: &[u8] = b"leasefs delegation v1\0";
pub const MAX_TOKEN_BYTES: usize = 4 << 20;
pub const MAX_DELEGATIONS: usize = 8;

/// What a token's first block says.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claims {
    /// The key id of the one broker that may honour it.
    pub broker: String,
    /// The key id of its signer, unless that is the broker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issuer: Option<String>,
    pub task: TaskName,
    /// Random, and new with each grant.
    pub grant: String,
    /// Milliseconds since 1970.
    pub issued_ms: u64,
    pub expires_ms: u64,
    /// With every folder absolute.
    pub manifest: Manifest,
}

/// What a later block says.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Delegation {
    /// A sub-agent, which gets a task and an overlay of its own. Without one, it is a call on the
    /// overlay of the task that the token was for.
    pub name: Option<TaskName>,
    /// Milliseconds since 1970.
    pub issued_ms: u64,
    pub expires_ms: u64,
    /// A manifest's text. Without one, only the time is narrowed.
    pub manifest: Option<String>,
}

#[derive(Serialize)]
struct Block<T> {
    holder: String,
    #[serde(flatten)]
    content: T,
}

/// What a token says.
#[derive(Debug, Clone, PartialEq)]
pub struct Chain {
    pub claims: Claims,
    /// Sub-agents first, then calls. Each comes with an id that no other can be given.
    pub delegations: Vec<(String, Delegation)>,
}

/// A bearer secret, and so absent from `Debug` output.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(String);

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the token is malformed: it is cut short, changed, or not a leasefs token")]
    Malformed,
    #[error("the token is foreign: it is for another broker")]
    Foreign,
    #[error("the token's signature does not verify: it was changed after it was signed")]
    BadSignature,
    #[error("the token cannot be delegated: an older leasefs made it")]
    NotDelegable,
    #[error("a token is limited to {MAX_DELEGATIONS} delegations and 4 MiB")]
    TooDeep,
    #[error("the token is for one call, which can start no sub-agent")]
    CallCannotStartTask,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Unsignable {
    #[error("these rules need a token of more than 4 MiB, which is the limit\nName folders in place of their files.")]
    TooLarge,
    #[error(
        "one of these rules cannot be stored\nWrite it more simply, or name a folder in place of a very long path."
    )]
    Unreadable,
}

pub fn key_id(key: &VerifyingKey) -> String {
    BASE64.encode(key.as_bytes())
}

pub fn parse_key_id(text: &str) -> Option<VerifyingKey> {
    VerifyingKey::from_bytes(&decode_key(text)?).ok().filter(|key| !key.is_weak())
}

const SECRET_PREFIX: &str = "leasefs-secret-key:";

/// The text of an issuer's key file. Its prefix keeps it from being taken for a public key.
pub fn format_secret_key(key: &SigningKey) -> String {
    format!("{SECRET_PREFIX}{}", BASE64.encode(key.as_bytes()))
}

pub fn parse_secret_key(text: &str) -> Option<SigningKey> {
    decode_key(text.split_once(SECRET_PREFIX)?.1).map(|bytes| SigningKey::from_bytes(&bytes))
}

fn decode_key(text: &str) -> Option<[u8; 32]> {
    BASE64.decode(text.trim_start_matches('\u{feff}').trim()).ok()?.try_into().ok()
}

/// A token taken apart. Nothing in it is checked yet.
struct Parts {
    blocks: Vec<(Vec<u8>, Signature)>,
    secret: Option<SigningKey>,
}

impl Parts {
    /// The chain, and the key id of each block's holder. A block with none must end the token.
    fn read(&self) -> Result<(Chain, Vec<Option<String>>), TokenError> {
        fn parse<T: DeserializeOwned>(payload: &[u8]) -> Result<(Option<String>, T), TokenError> {
            let mut fields: serde_json::Map<_, _> =
                serde_json::from_slice(payload).map_err(|_| TokenError::Malformed)?;
            let holder = fields.remove("holder").and_then(|holder| holder.as_str().map(str::to_owned));
            Ok((holder, serde_json::from_value(fields.into()).map_err(|_| TokenError::Malformed)?))
        }
        let (holder, claims) = parse(&self.blocks[0].0)?;
        let (mut chain, mut holders) = (Chain { claims, delegations: Vec::new() }, vec![holder]);
        for (payload, signature) in &self.blocks[1..] {
            let (holder, delegation): (_, Delegation) = parse(payload)?;
            if delegation.name.is_some() && chain.delegations.last().is_some_and(|(_, last)| last.name.is_none()) {
                return Err(TokenError::CallCannotStartTask);
            }
            chain.delegations.push((blake3::hash(&signature.to_bytes()).to_hex()[..32].into(), delegation));
            holders.push(holder);
        }
        Ok((chain, holders))
    }
}

/// The signature before it ties a delegation to its place in one token.
fn signed_bytes(previous: Option<&Signature>, payload: &[u8]) -> Vec<u8> {
    match previous {
        None => [DOMAIN, payload].concat(),
        Some(previous) => [DELEGATION_DOMAIN, &previous.to_bytes(), payload].concat(),
    }
}

/// `BLOCK.SIGNATURE.SECRET`. The holder's secret comes from the signer's by a one-way function.
fn seal(content: &impl Serialize, previous: Option<&Signature>, key: &SigningKey) -> String {
    fn json(value: &impl Serialize) -> Vec<u8> {
        serde_json::to_vec(value).expect("a block is JSON")
    }
    let holder = SigningKey::from_bytes(&blake3::derive_key(
        "leasefs holder v1",
        &[key.as_bytes(), &json(content)[..]].concat(),
    ));
    let payload = json(&Block { holder: key_id(&holder.verifying_key()), content });
    let signature = key.sign(&signed_bytes(previous, &payload));
    [&payload[..], &signature.to_bytes(), holder.as_bytes()].map(|part| BASE64.encode(part)).join(".")
}

impl Token {
    /// Takes a token as it was saved or pasted. Nothing is checked until [`Token::verify`].
    pub fn new(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').split_whitespace().collect())
    }

    /// Fails unless the token reads back, since a task that is stored with it could not be loaded.
    pub fn sign(claims: &Claims, key: &SigningKey) -> Result<Self, Unsignable> {
        let token = Self(format!("{PREFIX}{}", seal(claims, None, key)));
        if token.0.len() > MAX_TOKEN_BYTES {
            return Err(Unsignable::TooLarge);
        }
        token.unverified().map(|_| token).map_err(|_| Unsignable::Unreadable)
    }

    /// A narrower token. It needs no broker and no key.
    pub fn delegate(&self, delegation: &Delegation) -> Result<Self, TokenError> {
        let Parts { blocks, secret } = self.parts()?;
        let block =
            seal(delegation, blocks.last().map(|(_, signature)| signature), &secret.ok_or(TokenError::NotDelegable)?);
        let token = Self(format!("{}.{block}", self.0.rsplit_once('.').ok_or(TokenError::Malformed)?.0));
        if token.0.len() > MAX_TOKEN_BYTES { Err(TokenError::TooDeep) } else { token.unverified().map(|_| token) }
    }

    /// What it claims to say, for its holder's own information.
    pub fn unverified(&self) -> Result<Chain, TokenError> {
        Ok(self.parts()?.read()?.0)
    }

    /// Checks that it is for this broker, and every signature. The caller checks that it trusts the
    /// issuer, the time, and that each task still holds its grant.
    pub fn verify(&self, broker: &VerifyingKey) -> Result<Chain, TokenError> {
        let parts = self.parts()?;
        let (first, signature) = &parts.blocks[0];
        // It is parsed first only to learn whose signature to expect, and which refusal to give.
        let read = parts.read();
        let claims = read.as_ref().ok().map(|(chain, _)| &chain.claims);
        if claims.is_some_and(|claims| claims.broker != key_id(broker)) {
            return Err(TokenError::Foreign);
        }
        let signer = claims.and_then(|claims| claims.issuer.as_deref()).map_or(Some(*broker), parse_key_id);
        let check = |key: Option<VerifyingKey>, previous, payload, signature| {
            let verified = key.and_then(|key| key.verify_strict(&signed_bytes(previous, payload), signature).ok());
            verified.ok_or(TokenError::BadSignature)
        };
        if claims.is_some() || parts.blocks.len() == 1 {
            check(signer, None, first, signature)?;
        }
        let (chain, holders) = read?;
        for (pair, holder) in parts.blocks.windows(2).zip(&holders) {
            check(holder.as_deref().and_then(parse_key_id), Some(&pair[0].1), &pair[1].0, &pair[1].1)?;
        }
        let is_held = holders.last() == Some(&parts.secret.map(|secret| key_id(&secret.verifying_key())));
        if is_held { Ok(chain) } else { Err(TokenError::BadSignature) }
    }

    fn parts(&self) -> Result<Parts, TokenError> {
        let text = self.0.strip_prefix(PREFIX).filter(|_| self.0.len() <= MAX_TOKEN_BYTES);
        let fields: Vec<&str> = text.ok_or(TokenError::Malformed)?.splitn(2 * MAX_DELEGATIONS + 4, '.').collect();
        let (pairs, rest) = fields.as_chunks();
        if pairs.len() > MAX_DELEGATIONS + 1 {
            return Err(TokenError::TooDeep);
        }
        let block = |[payload, signature]: &[&str; 2]| {
            Some((BASE64.decode(payload).ok()?, Signature::from_slice(&BASE64.decode(signature).ok()?).ok()?))
        };
        let blocks = pairs.iter().map(block).collect::<Option<Vec<_>>>().filter(|blocks| !blocks.is_empty());
        let secret = rest.first().map(|text| decode_key(text).ok_or(TokenError::Malformed)).transpose()?;
        Ok(Parts { blocks: blocks.ok_or(TokenError::Malformed)?, secret: secret.as_ref().map(SigningKey::from_bytes) })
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
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    fn broker() -> SigningKey {
        SigningKey::from_bytes(&[7; 32])
    }

    /// A token, then each token that is delegated from the last.
    fn chain(issuer: Option<&SigningKey>, depth: usize) -> Vec<Token> {
        let claims = Claims {
            broker: key_id(&broker().verifying_key()),
            issuer: issuer.map(|key| key_id(&key.verifying_key())),
            task: "fix".parse().unwrap(),
            grant: "g".into(),
            issued_ms: 1,
            expires_ms: 2,
            manifest: Manifest::for_folder("/project".into()),
        };
        let mut tokens = vec![Token::sign(&claims, issuer.unwrap_or(&broker())).unwrap()];
        for number in 0..depth {
            let delegation =
                Delegation { name: "sub".parse().ok(), issued_ms: number as u64, expires_ms: 2, manifest: None };
            tokens.push(tokens[number].delegate(&delegation).unwrap());
        }
        tokens
    }

    #[test]
    fn a_saved_token_verifies_for_its_broker_only() {
        let token = &chain(None, 2)[2];
        let saved = Token::new(&format!("\u{feff}{}\r\n", token.expose()));
        assert_eq!(saved.verify(&broker().verifying_key()).unwrap().delegations.len(), 2);
        let other = SigningKey::from_bytes(&[8; 32]).verifying_key();
        assert_eq!(token.verify(&other), Err(TokenError::Foreign));
    }

    #[test]
    fn no_change_of_one_character_verifies() {
        let token = &chain(None, 1)[1];
        for index in 0..token.expose().len() {
            let mut text = token.expose().as_bytes().to_vec();
            text[index] = if text[index] == b'A' { b'B' } else { b'A' };
            let changed = Token::new(&String::from_utf8(text).unwrap());
            assert!(changed.verify(&broker().verifying_key()).is_err(), "at {index}");
        }
    }

    #[test]
    fn a_chain_has_a_limit() {
        let last = chain(None, MAX_DELEGATIONS).pop().unwrap();
        let (_, delegation) = last.verify(&broker().verifying_key()).unwrap().delegations.pop().unwrap();
        assert_eq!(last.delegate(&delegation), Err(TokenError::TooDeep));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, failure_persistence: None, ..Default::default() })]

        /// Its holder drops, moves, repeats and edits parts of a token.
        #[test]
        fn no_altered_token_verifies(
            is_offline: bool,
            depth in 0..4usize,
            edits in prop::collection::vec((0..6u8, any::<Index>(), any::<Index>(), any::<u8>()), 1..4),
        ) {
            let issuer = SigningKey::from_bytes(&[9; 32]);
            let token = chain(is_offline.then_some(&issuer), depth).pop().unwrap();
            let mut parts: Vec<Vec<u8>> = token.0[PREFIX.len()..].split('.').map(|part| BASE64.decode(part).unwrap()).collect();
            for (edit, at, other, byte) in edits {
                let (len, first) = (parts.len(), at.index(parts.len()));
                match edit {
                    0 if len > 1 => drop(parts.remove(first)),
                    1 if len > 2 => drop(parts.drain(first.min(len - 2)..first.min(len - 2) + 2)),
                    2 => parts.swap(first, other.index(len)),
                    3 => parts.insert(other.index(len), parts[first].clone()),
                    4 => parts.truncate(first + 1),
                    _ => *other.get_mut(&mut parts[first]) = byte,
                }
            }
            let altered = Token(PREFIX.to_owned() + &parts.iter().map(|part| BASE64.encode(part)).collect::<Vec<_>>().join("."));
            prop_assert_eq!(altered.verify(&broker().verifying_key()).is_ok(), altered == token);
        }
    }
}
