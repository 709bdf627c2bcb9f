//! The record of what tasks did and were refused, and of what was done to them.
//!
//! It is JSON Lines in numbered segment files. Each line names the hash of the line before it, and
//! signed checkpoints vouch for all that precedes them. A line is appended before the access that it
//! describes is served, so access that cannot be recorded is refused.

mod entry;
mod log;
mod query;
mod trail;
mod verify;

pub use entry::{Entry, Kind};
pub use log::Audit;
pub use query::Query;
pub use trail::Trail;
