//! Git, on the host's side: what it tracks, the private folder that a task gets in place of
//! `.git`, and the way back for the task's commits.
//!
//! Host git runs with the user's own configuration or with one that the broker wrote, never with
//! a task's, and never with hooks.

mod config;
mod history;
pub mod import;
mod private;
mod repository;
mod touched;

pub use history::Sensitivity;
pub use private::{GitFolders, GitSettings, Origin, Refs, Route};
pub use repository::{Repositories, Repository, work_tree_of};
pub use touched::Touched;
