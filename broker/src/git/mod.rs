//! Git, on the host's side: what it tracks, the private folder that a task gets in place of
//! `.git`, and the way back for the task's commits.
//!
//! Host git runs with the user's own configuration or with one that the broker wrote, never with
//! a task's, and never with hooks.

mod config;
mod history;
pub mod import;
mod private;
mod refs;
mod repository;
mod seed;
mod touched;
mod tracked;

pub use history::Sensitivity;
pub use private::{GitFolders, Route};
pub use refs::Refs;
pub use repository::{Repository, work_tree_of};
pub use seed::{GitSettings, Origin};
pub use touched::Touched;
pub use tracked::{GIT_FOLDER, Repositories};
