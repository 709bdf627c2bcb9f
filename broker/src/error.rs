//! The broker's two kinds of failure, and the one place where each becomes a code.

use std::collections::HashMap;
use std::io;

use leasefs_proto::{VERSION, VERSION_HEADER};
use leasefs_schema::{DelegationError, ManifestError, PathError, Refusal, TaskName, TokenError, Unsignable};
use rustix::io::Errno;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

/// Why a file operation failed.
#[derive(Debug, thiserror::Error)]
pub enum FsError {
    #[error("refused: {0}")]
    Refused(#[from] Refusal),
    #[error("the task's access has ended")]
    Cut,
    #[error("the task's quota is used up")]
    Quota,
    #[error("the content is not the pinned one")]
    Unpinned,
    #[error(transparent)]
    Path(#[from] PathError),
    /// What a disk would answer too.
    #[error(transparent)]
    Posix(#[from] Errno),
    /// The host failed.
    #[error(transparent)]
    Host(#[from] io::Error),
}

pub type FsResult<T> = Result<T, FsError>;

impl FsError {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Refused(_) | Self::Cut | Self::Unpinned => Errno::ACCESS,
            Self::Quota => Errno::DQUOT,
            Self::Path(PathError::TooLong) => Errno::NAMETOOLONG,
            Self::Path(PathError::Invalid) => Errno::INVAL,
            Self::Posix(errno) => *errno,
            Self::Host(error) => match Errno::from_io_error(error) {
                Some(Errno::NOSPC | Errno::DQUOT) => Errno::NOSPC,
                Some(Errno::ACCESS | Errno::PERM) => Errno::ACCESS,
                _ => {
                    tracing::warn!(%error, "a file operation failed on the host");
                    Errno::IO
                }
            },
        }
    }
}

/// Why a request to the broker failed. A message's later lines say what to do next.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no task named {0}\n`leasefs ls` lists the tasks.")]
    NoTask(TaskName),
    #[error("{0}")]
    NotFound(String),
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    #[error("{0}\nGet a new token with `leasefs grant`.")]
    Token(#[from] TokenError),
    #[error(transparent)]
    Unsignable(#[from] Unsignable),
    #[error(
        "task {task} is damaged: its stored grant cannot be trusted, as {cause}\n\
        Restore the state folder from a backup, or delete the task with `leasefs discard {task}`."
    )]
    Damaged { task: TaskName, cause: TokenError },
    /// The request makes no sense in any state.
    #[error("{0}")]
    Invalid(String),
    /// The request does not fit the task's present state.
    #[error("{0}")]
    Precondition(String),
    #[error("{0}")]
    Denied(String),
    #[error("an orchestrator cannot {0}\nA person can, through the control socket.")]
    NeedsPerson(&'static str),
    /// It met another request, and may be tried again from its start.
    #[error("{0}")]
    Aborted(String),
    #[error("task {task} is on host {host}\nUse another name, or run this there.")]
    Elsewhere { task: String, host: String },
    #[error(
        "cannot reach the fleet: {0}\nCheck etcd, and the URLs and certificates under `[fleet]` in the broker's config."
    )]
    Fleet(String),
    #[error("cannot {action}: {cause}")]
    Failed { action: String, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error("the task database failed: {0}")]
    Database(#[from] rusqlite::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<DelegationError> for Error {
    fn from(error: DelegationError) -> Self {
        match error {
            DelegationError::Token(error) => error.into(),
            DelegationError::Manifest(error) => error.into(),
            DelegationError::Name(_) | DelegationError::Dotted => Self::Invalid(error.to_string()),
        }
    }
}

/// Says what was being done when a lower layer failed.
pub trait Doing<T> {
    fn doing(self, action: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: std::error::Error + Send + Sync + 'static> Doing<T> for Result<T, E> {
    fn doing(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|cause| Error::Failed { action: action(), cause: cause.into() })
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let (code, reason) = match &error {
            Error::NoTask(_) => (Code::NotFound, "NO_SUCH_TASK"),
            Error::NotFound(_) => (Code::NotFound, "NOT_FOUND"),
            Error::Manifest(_) => (Code::InvalidArgument, "BAD_MANIFEST"),
            Error::Invalid(_) | Error::Unsignable(_) => (Code::InvalidArgument, "BAD_REQUEST"),
            Error::Token(_) => (Code::Unauthenticated, "BAD_TOKEN"),
            Error::Fleet(_) => (Code::Unavailable, "NO_FLEET"),
            Error::Precondition(_) | Error::Elsewhere { .. } => (Code::FailedPrecondition, "WRONG_STATE"),
            Error::Denied(_) => (Code::PermissionDenied, "DENIED"),
            Error::NeedsPerson(_) => (Code::PermissionDenied, "NEEDS_PERSON"),
            Error::Aborted(_) => (Code::Aborted, "TRY_AGAIN"),
            Error::Damaged { .. } | Error::Failed { .. } | Error::Database(_) => {
                tracing::warn!(%error, "a request failed");
                (Code::Internal, "HOST_FAILED")
            }
        };
        let message = error.to_string();
        let (cause, advice) = message.split_once('\n').unwrap_or((&message, ""));
        let mut facts = vec![("cause", cause.to_owned()), ("advice", advice.to_owned())];
        match &error {
            Error::NoTask(task) => facts.push(("task", task.to_string())),
            Error::Manifest(error) => facts.extend(error.line().map(|line| ("line", line.to_string()))),
            _ => {}
        }
        let facts: HashMap<_, _> = facts.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        let mut status =
            Status::with_error_details(code, &message, ErrorDetails::with_error_info(reason, "leasefs", facts));
        status.metadata_mut().insert(VERSION_HEADER, MetadataValue::from_static(VERSION));
        status
    }
}
