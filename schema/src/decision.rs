//! The questions that rules are asked, and their answers.

/// What a task asks to do at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    /// Find, list or read something that came from the store.
    Read { folder: bool },
    /// Add a name.
    Create { folder: bool },
    /// Add a name to a folder that the task made.
    CreateInOwnFolder,
    /// Change or replace something that came from the store.
    Modify,
    /// Remove or move away something that came from the store.
    Delete,
    /// Read, change or remove something that the task made.
    UseOwn,
}

/// Proof that [`crate::Place::decide`] allowed an operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allowed(pub(crate) ());

/// The strongest comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Refusal {
    #[error("a `hide` rule names it")]
    Hidden,
    #[error("no rule grants it")]
    NotGranted,
    #[error("no rule lets the task change it")]
    ReadOnly,
    #[error("it needs a person's approval")]
    Unapproved,
    #[error("the broker's monitor forbids it")]
    Monitored,
}

/// What the store must check before it shows its own copy of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Secrecy {
    Public,
    /// As `Secret`, if it holds a private key.
    SecretIfKey,
    /// Hidden unless git tracks it.
    Secret,
}

/// What the gate does with a change at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Landing {
    Lands,
    Held(Hold),
    Scratch,
    /// Part of a git folder, which is never committed.
    Git,
}

/// Why a change needs a person's approval.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Hold {
    #[error("under review")]
    Review,
    #[error("outside the write scope")]
    OutOfScope,
    #[error("the host runs it unasked")]
    HostRuns,
    #[error("a symlink that leaves the tree")]
    LinkLeavesTree,
    #[error("a symlink to something hidden")]
    LinkToHidden,
    #[error("makes a bare git repository")]
    BareRepository,
    #[error("moved to a path that is left out")]
    MovedToLeftOut,
    #[error("comes from a path that is ignored or hidden")]
    MovedFromIgnored,
    #[error("undoes what the host has committed since the task began")]
    UndoesHostCommit,
    #[error("may undo what the host has committed since the task began")]
    MayUndoHostCommit,
    #[error("committed without the host's git filter")]
    Unfiltered,
    #[error("a submodule's commit, which the host may lack")]
    Submodule,
}
