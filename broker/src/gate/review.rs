//! Freezes a task's changes over all its mounts.

use std::collections::BTreeSet;
use std::sync::Arc;

use leasefs_schema::{Mount, RelPath};
use parking_lot::{Mutex, MutexGuard};

use super::survey::Survey;
use super::{ChangeSet, Selection, branch, doubts, host_git, task_git};
use crate::error::{Doing, Error, Result};
use crate::snapshots;
use crate::task::{SharedWorkspace, Work};
use crate::workspace::Workspace;

/// The mounts that a person reviews, and their workspaces.
pub struct Reviewed {
    pub mounts: Vec<Mount>,
    pub workspaces: Vec<SharedWorkspace>,
}

impl Reviewed {
    pub fn of(work: &mut Work) -> Result<Self> {
        let mounts = work.authored_mounts();
        let workspaces = mounts.iter().map(|mount| work.workspace(mount)).collect::<Result<Vec<_>>>()?;
        doubts::clear_up(work)?;
        work.collect_mapped_writes()?;
        Ok(Self { mounts, workspaces })
    }

    pub fn of_snapshot(work: &Work, name: &str) -> Result<Self> {
        let mounts = work.authored_mounts();
        let open = |mount| snapshots::open(work, name, mount).map(|workspace| Arc::new(Mutex::new(workspace)));
        Ok(Self { workspaces: mounts.iter().map(open).collect::<Result<_>>()?, mounts })
    }

    /// What a mount goes by in a change set.
    pub fn label(&self, index: usize) -> String {
        if index == 0 { String::new() } else { self.mounts[index].name.clone() }
    }

    /// The task's file operations wait while these are held.
    pub fn lock(&self) -> Vec<MutexGuard<'_, Workspace>> {
        self.workspaces.iter().map(|workspace| workspace.lock()).collect()
    }

    pub fn freeze(&self, workspaces: &mut [MutexGuard<Workspace>], selection: &Selection) -> Result<ChangeSet> {
        let set = self.survey(workspaces, selection)?;
        let Some(digest) = &selection.within else { return Ok(set) };
        let whole =
            (!selection.paths.is_empty()).then(|| self.survey(workspaces, &Selection::default())).transpose()?;
        let whole = whole.as_ref().unwrap_or(&set);
        let mut mounts = set.mounts.iter().zip(&whole.mounts);
        if whole.digest() != *digest {
            return Err(Error::Aborted("the changes are no longer those that were shown\nReview them again.".into()));
        }
        match mounts.find_map(|(part, whole)| part.changes.iter().find(|change| whole.change(&change.path).is_none())) {
            Some(unseen) => Err(Error::Precondition(format!(
                "that would take in {}, which was not shown\nTake all of the changes.",
                unseen.path
            ))),
            None => Ok(set),
        }
    }

    fn survey(&self, workspaces: &mut [MutexGuard<Workspace>], selection: &Selection) -> Result<ChangeSet> {
        let mut set = ChangeSet::default();
        let selected = selection.resolve(&self.mounts)?;
        for (index, (mount, workspace)) in self.mounts.iter().zip(workspaces).enumerate() {
            let reviewing = || format!("review the changes to {}", mount.store);
            let own_view = workspace.source.store().clone();
            if let Some(remote) = own_view.remote() {
                match remote.latest() {
                    Ok(latest) => drop(workspace.source.swap_view(latest)),
                    // The work can still be read, and a commit checks again.
                    Err(error) => {
                        set.notes.push(format!("{} did not answer, so conflicts are not known: {error}", mount.store))
                    }
                }
            }
            let surveyed = Survey::new(workspace).run(self.label(index), &selected[index]);
            let views = [workspace.source.swap_view(own_view.clone()), own_view];
            set.notes.extend(
                views.iter().filter_map(|view| view.remote()).flat_map(|view| view.skipped()).collect::<BTreeSet<_>>(),
            );
            let (mut changes, untouched) = surveyed.doing(reviewing)?;
            set.notes.extend(untouched.iter().map(|path| format!("the task has no change at {path}")));
            set.untouched.extend(untouched);
            let is_innermost =
                |folder: &&RelPath| !changes.staying.iter().any(|other| other != *folder && other.starts_with(folder));
            let staying = changes.staying.iter().filter(is_innermost);
            set.notes.extend(
                staying.map(|folder| {
                    format!("{folder}/ stays on the host: it holds files that are hidden, left out or new")
                }),
            );
            set.notes.extend(host_git::hold_reversals(workspace, &mut changes).doing(reviewing)?);
            set.mounts.push(changes);
        }
        Ok(set)
    }
}

/// What a commit of `selection` would do now.
pub fn review(work: &mut Work, selection: &Selection) -> Result<ChangeSet> {
    let reviewed = Reviewed::of(work)?;
    if selection.branch {
        return branch::propose(work, &reviewed.workspaces[0], selection).map(|(changes, _)| changes);
    }
    let mut changes = reviewed.freeze(&mut reviewed.lock(), selection)?;
    changes.unlanded = task_git::unlanded(work)?;
    Ok(changes)
}
