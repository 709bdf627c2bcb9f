//! The only way from an overlay to a store.
//!
//! A survey freezes a task's changes and judges each one. A commit applies a frozen change set
//! to folders whole or not at all; to a bucket, so that trying again finishes it.

pub mod approval;
mod between;
mod branch;
mod change_set;
mod check;
mod commit;
mod compare;
pub mod doubts;
mod explain;
mod holds;
mod host_git;
mod ignore;
mod intent;
mod patch;
mod pending;
mod receipt;
mod recovery;
pub mod resolve;
mod review;
mod selection;
mod shown;
mod survey;
mod task_git;
mod turn;
mod undo;
mod undo_record;
mod undoing;
mod upload;
mod verdict;

pub use between::changes_between;
pub use change_set::{Change, ChangeSet, MountChanges};
pub use check::Check;
pub use commit::Gate;
pub use explain::explain;
pub use patch::{Binary, count_lines, inspect, write_patch};
pub use review::review;
pub use selection::Selection;
pub use survey::all_but_by_products;
pub use task_git::unlanded;
pub use verdict::{CommitOptions, Outcome};
