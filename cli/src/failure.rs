//! The one place where a failure becomes a message and an exit code.

use std::io;

use leasefs_schema::text::escape_text;

use crate::output::style::{self, Stream};

pub const FAILED: u8 = 1;
pub const CONFLICT: u8 = 3;
pub const APPROVAL_NEEDED: u8 = 4;
/// From `run`, whose other codes are its command's.
pub const RUN_FAILED: u8 = 125;
/// As for a program that `SIGPIPE` ended.
const READER_GONE: u8 = 128 + 13;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Failure {
    /// What happened, then on further lines what to do.
    message: String,
    code: Option<u8>,
    pub is_broker_gone: bool,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), code: None, is_broker_gone: false }
    }

    pub fn with_code(message: impl Into<String>, code: u8) -> Self {
        Self { code: Some(code), ..Self::new(message) }
    }

    pub fn first_line(&self) -> String {
        escape_text(self.message.lines().next().unwrap_or_default().as_bytes())
    }

    /// Prints it, and returns its exit code.
    pub fn report(self, default_code: u8) -> u8 {
        if !self.message.is_empty() {
            style::note(&format!(
                "{} {}\n",
                Stream::Stderr.paint(style::BAD, "leasefs:"),
                escape_text(self.message.as_bytes())
            ));
        }
        self.code.unwrap_or(default_code)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe {
            Self::with_code("", READER_GONE)
        } else {
            Self::new(error.to_string())
        }
    }
}

impl From<tonic::Status> for Failure {
    fn from(status: tonic::Status) -> Self {
        match status.code() {
            tonic::Code::Unimplemented => {
                Self::new("the running broker is an older leasefs\nRun `leasefs stop`, then this command again.")
            }
            _ if std::error::Error::source(&status).is_some() => Self {
                is_broker_gone: true,
                ..Self::new(
                    "the broker went away during the request\nRun `leasefs ls`: that restarts it, and finishes any commit that had begun.",
                )
            },
            _ => Self::new(status.message()),
        }
    }
}

macro_rules! by_message {
    ($($error:ty),*) => {$(
        impl From<$error> for Failure {
            fn from(error: $error) -> Self {
                Self::new(error.to_string())
            }
        }
    )*};
}

by_message!(
    leasefs_broker::Error,
    leasefs_fuse_client::MountError,
    leasefs_sandbox::SandboxError,
    leasefs_schema::DelegationError,
    leasefs_schema::ManifestError,
    leasefs_schema::Unsignable
);
