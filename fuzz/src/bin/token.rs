//! A token's text, and its claims behind a good signature.
#![no_main]

use std::sync::LazyLock;

use ed25519_dalek::SigningKey;
use leasefs_schema::token::key_id;
use leasefs_schema::{Claims, Token};

static KEY: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::from_bytes(&[7; 32]));

libfuzzer_sys::fuzz_target!(|text: &str| {
    let token = Token::new(text);
    assert!(token.verify(&KEY.verifying_key()).is_err(), "this key has signed nothing");
    if let Ok(chain) = token.unverified() {
        let claims = Claims { broker: key_id(&KEY.verifying_key()), issuer: None, ..chain.claims };
        let signed = Token::sign(&claims, &KEY).expect("what was read can be signed");
        let signed = signed.verify(&KEY.verifying_key()).expect("what was just signed verifies");
        assert!(signed.claims.manifest == claims.manifest);
        token.narrow(None, None, None, 0).ok();
    }
});
