//! The leasefs broker: it holds the stores, decides each file operation, keeps the writes in
//! overlays, and commits what passes the gate. It prints nothing.
//!
//! From the outside in, each layer using only those after it:
//! `serve` → `member` → `api`, `attach` → `egress`, `relay` → `broker` → `gate` → `snapshots` → `task` → `fuse` → `workspace` →
//! `source` → `git` → `monitor` → `fleet`, `audit`, `overlay` → `store`.
//!
//! Locks are taken in this order: a family of tasks, a new task's name, a task's work before its delegates', the stores being
//! committed to, the saving of terms, its workspaces by mount. The registry, the database, meters and the descriptor cache
//! are held only briefly, and last. No lock is held while the kernel is told to drop what it has cached.

mod api;
mod asks;
mod attach;
mod audit;
mod broker;
mod config;
mod credential;
mod database;
mod descriptors;
mod disk;
mod egress;
mod error;
mod fleet;
mod fuse;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gate;
mod git;
mod lease;
mod listeners;
mod member;
mod merge;
mod metrics;
mod monitor;
mod notice;
mod outline;
mod overlay;
mod priority;
mod progress;
mod quota;
mod relay;
mod reservations;
mod serve;
mod snapshots;
mod source;
mod state;
mod store;
mod strangers;
mod syscalls;
mod task;
mod time;
mod workspace;

pub use disk::{random_bytes, random_hex};
pub use error::Error;
pub use serve::{Lifetime, serve};
pub use state::StateFolder;
pub use time::{format_ms, now_ms};
