//! What the sandbox's processes tell each other.

use std::ffi::OsString;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use leasefs_fuse_client::socket;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What a sandbox is made of.
#[derive(Serialize, Deserialize)]
pub struct Spec {
    pub attach_socket: PathBuf,
    pub token: String,
    pub mounts: Vec<MountPoint>,
    /// Host folders that must not show, even if they lie in a system folder.
    pub masked: Vec<PathBuf>,
    /// A host folder to show read-only at [`crate::NOTICE_FOLDER`].
    pub notice: PathBuf,
    pub user_name: String,
    pub home: PathBuf,
    pub limits: Limits,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Limits {
    /// The files and folders from which programs may start. What is missing allows nothing.
    pub programs: Option<Vec<PathBuf>>,
    pub processes: Option<u64>,
    pub memory: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct MountPoint {
    pub name: String,
    pub at: PathBuf,
}

/// A command to run in a sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub command: Vec<OsString>,
    /// The whole environment.
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
    /// Files to make first, each with its text, unless they exist.
    pub seeds: Vec<(PathBuf, String)>,
    /// An OCI seccomp profile, in place of the built-in one.
    pub seccomp: Option<String>,
}

/// What a command would inherit from its `run`, were it a child of that and not of the first one's.
#[derive(Serialize, Deserialize)]
pub struct Heritage {
    pub umask: u32,
    /// Signals, each with whether it is ignored.
    pub signals: Vec<(i32, bool)>,
}

/// From the launcher, then init, to the `run` that started them.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    /// The namespaces exist and wait for their id maps.
    Unshared,
    Ready,
    Failed(String),
}

/// From a `run` to its leader.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Comes with stdin, stdout and stderr. The marked ones give way to the sandbox's terminal.
    Run {
        job: Job,
        on_terminal: [bool; 3],
        heritage: Heritage,
    },
    /// The terminal is set up.
    Start,
    Signal {
        number: i32,
        whole_group: bool,
    },
}

/// From init or a leader to a `run`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Welcome,
    /// Comes with the terminal's master side.
    Terminal,
    Stopped,
    /// Every process is stopped until the lease is renewed.
    Paused(String),
    Resumed,
    Asking(String),
    Exited(u8),
    Killed {
        signal: i32,
    },
    NotStarted {
        code: u8,
        reason: String,
    },
    /// Last: the command's tree is dead.
    Left {
        others_remain: bool,
    },
    /// Last: a mount ended, and the sandbox with it.
    Ended(String),
}

pub fn send(socket: &UnixStream, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
    socket::send(socket, &postcard::to_vec(message).map_err(io::Error::other)?, descriptors)
}

/// Fails with `UnexpectedEof` once the peer has hung up.
pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let frame = socket::receive(socket)?.ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok((postcard::from_bytes(&frame.payload).map_err(io::Error::other)?, frame.descriptors))
}
