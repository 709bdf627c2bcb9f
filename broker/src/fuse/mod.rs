//! Serves a workspace to a kernel. Nothing outside this module knows fuser's types.
//!
//! The kernel may cache names, attributes and contents without limit, because the broker tells it
//! whenever the host's files or the task's rights change. Each mount has threads that take turns to
//! answer requests, and a keeper thread that does the telling.

mod adapter;
mod dispatch;
mod frames;
mod keeper;
mod session;
mod shadow;
mod spin;

pub use dispatch::Asking;
pub use frames::is_well_formed;
pub use keeper::{Peer, Transport, serve};
pub use session::Session;
