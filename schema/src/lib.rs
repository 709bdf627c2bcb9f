//! What a task may do, as data: manifests, checked paths, the decision function and signed tokens.
//!
//! Nothing here does I/O or reads a clock.

mod amend;
mod builtin;
mod decision;
mod delegation;
pub mod manifest;
mod matcher;
pub mod network;
mod parse;
pub mod path;
pub mod pattern;
mod policy;
pub mod receipt;
mod rules;
mod sandbox;
pub mod text;
pub mod token;
pub mod units;

pub use amend::Amendment;
pub use decision::{Allowed, Hold, Landing, Operation, Refusal, Secrecy};
pub use delegation::DelegationError;
pub use manifest::{Manifest, Mount, Quota};
pub use network::Network;
pub use parse::{MAX_MANIFEST_BYTES, ManifestError, ManifestFile};
pub use path::{Name, PathError, RelPath, TaskName};
pub use policy::{Place, Policy};
pub use sandbox::Sandbox;
pub use token::{Chain, Claims, Delegation, Token, TokenError, Unsignable};
