//! What a task may do, as data: manifests, checked paths, the decision function and signed tokens.
//!
//! Nothing here does I/O or reads a clock.

mod amend;
mod builtin;
pub mod manifest;
mod matcher;
mod parse;
pub mod path;
pub mod pattern;
pub mod policy;
pub mod receipt;
pub mod text;
pub mod token;
pub mod units;

pub use amend::Amendment;
pub use manifest::{Manifest, Mount, Quota};
pub use parse::{MAX_MANIFEST_BYTES, ManifestError, ManifestFile};
pub use path::{Name, PathError, RelPath, TaskName};
pub use policy::{Allowed, Hold, Landing, Operation, Place, Policy, Refusal, Secrecy};
pub use token::{Claims, Token, TokenError};
