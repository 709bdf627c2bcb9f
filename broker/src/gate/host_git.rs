//! What the host's git has done since a task's git began.
//!
//! The task's HEAD stays where it was while its untouched files follow the host. To git inside, the
//! user's later commits therefore look like uncommitted changes, which `git stash`, `git clean` or
//! `git reset --hard` will take back without anyone having meant that.

use std::io;

use leasefs_schema::Hold;

use super::change_set::MountChanges;
use crate::git::Repository;
use crate::workspace::Workspace;

/// Holds each change that puts a path back as it was before the host's commits. Returns what a
/// person should know about the task's git folders.
pub fn hold_reversals(workspace: &Workspace, found: &mut MountChanges) -> io::Result<Vec<String>> {
    let mut notes = Vec::new();
    for origin in workspace.source.git.settings.origins()? {
        let place = if origin.work_tree.is_root() { String::new() } else { format!(" in {}", origin.work_tree) };
        notes.extend(
            origin
                .withheld
                .iter()
                .chain(&origin.barred)
                .map(|reason| format!("git{place} has no history inside the task: {reason}")),
        );
        let host = Repository::at(&found.store.host_path(&origin.work_tree));
        let Some((host, start)) = host.zip(origin.refs.head_id()) else { continue };
        let touched = match host.touched_since(start) {
            Ok(touched) => touched,
            Err(_) if matches!(host.has(start), Ok(false)) => {
                notes.push(format!(
                    "the host's repository{place} has lost commit {start:.12}, where the task's git began; the task's files can still be committed"
                ));
                continue;
            }
            Err(error) => {
                notes.push(format!("the host's commits{place} could not be read: {error}"));
                let inside = found.changes.iter_mut().filter(|change| change.path.starts_with(&origin.work_tree));
                inside
                    .filter(|change| !change.implied)
                    .for_each(|change| _ = change.hold.get_or_insert(Hold::MayUndoHostCommit));
                continue;
            }
        };
        for touched in touched {
            let Ok(path) = origin.work_tree.join_path(&touched.path) else { continue };
            let Ok(index) = found.changes.binary_search_by(|change| change.path.cmp(&path)) else { continue };
            let change = &found.changes[index];
            let is_as_before = change.new.as_ref().map_or(0, |new| new.mode) == touched.old_mode
                && found.blob_id(&path, change.new.as_ref(), host.hash_kind())? == touched.old_id.as_str();
            if is_as_before && !change.implied {
                found.changes[index].hold.get_or_insert(Hold::UndoesHostCommit);
            }
        }
    }
    Ok(notes)
}
