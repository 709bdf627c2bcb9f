//! The launcher behind `leasefs run`. It needs no root and no other program.
//!
//! ```text
//! leasefs run ── launcher ── init (pid 1) ── leader ── the command
//!      └───────────── a socket ──────────────┘
//! ```
//!
//! The launcher makes the namespaces and attaches the mounts. Init builds the root, gives up every
//! privilege, and starts a leader for each `run` that connects. When a `run` hangs up, its
//! command's whole tree is killed; when the last one does, or a mount ends, init exits, and the
//! kernel takes the processes and the mounts with it.

mod client;
mod error;
mod identity;
mod init;
mod launcher;
mod leader;
mod memory;
mod messages;
pub mod probes;
mod root;
mod seccomp;
mod sentry;
mod stdio;
mod syscalls;
mod system;
mod terminal;
mod walls;

pub use client::{Ending, Interrupt, Sandbox};
pub use error::SandboxError;
pub use identity::inner_user;
pub use launcher::{LAUNCHER_ARGUMENT, launcher_main};
pub use messages::{Job, Limits, MountPoint, Spec};
pub use root::NOTICE_FOLDER;
pub use seccomp::check_profile;
pub use syscalls::close_inherited_on_exec;
pub use terminal::is_foreground;
pub use walls::has_landlock;
