//! The calls that manage issuers' keys.

use leasefs_proto::v1::{self, KeyState};
use leasefs_schema::token::key_id;

use super::call::Call;
use crate::database::{Key, Trust};
use crate::error::Result;

pub fn trust(call: &Call, request: v1::TrustKeyRequest) -> Result<v1::TrustKeyResponse> {
    call.trust_key(&request.name, &request.public_key, call.person("trust a key")?).map(|()| v1::TrustKeyResponse {})
}

pub fn retire(call: &Call, request: v1::RetireKeyRequest) -> Result<v1::RetireKeyResponse> {
    let key = Key { trust: Trust::Retired, ..call.key(&request.name)? };
    call.set_trust(&key).and_then(|()| call.share_key(&key)).map(|()| v1::RetireKeyResponse {})
}

pub fn list(call: &Call, _: v1::ListKeysRequest) -> Result<v1::ListKeysResponse> {
    let message = |Key { name, id, trust, added_ms }| {
        let state = match trust {
            Trust::Trusted => KeyState::Trusted,
            Trust::Retired => KeyState::Retired,
            Trust::Revoked => KeyState::Revoked,
        };
        v1::Key { name, public_key: id, state: state.into(), added_ms }
    };
    let keys = call.gate.database.keys()?.into_iter().map(message).collect();
    Ok(v1::ListKeysResponse { keys, broker: key_id(&call.gate.key.verifying_key()) })
}
