//! An undo changes the task's bases before it changes the store. This puts them back if it gets no further.

use leasefs_schema::RelPath;
use parking_lot::MutexGuard;

use super::change_set::Change;
use super::pending::Pending;
use crate::error::{Doing, FsResult, Result};
use crate::overlay::Base;
use crate::store::Kind;
use crate::task::Work;
use crate::workspace::Workspace;

/// By mount: what the store has at each path, a folder after its entries.
type Bases = Vec<Vec<(RelPath, Option<Base>)>>;

pub const BEGUN: Pending<Bases> = Pending::new("undo.begun", "the undo's plan");

pub fn begin(work: &Work, returning: &[Vec<&Change>]) -> Result<()> {
    let base = |change: &&Change| {
        let hash = |kind| change.old.as_ref().filter(|_| kind != Kind::Folder).map(|present| present.hash);
        (change.path.clone(), change.on_host.map(|entry| Base { hash: hash(entry.kind), ..Base::of(entry) }))
    };
    BEGUN.save(work, &returning.iter().map(|changes| changes.iter().map(base).collect()).collect())
}

pub fn call_off(work: &Work, workspaces: &mut [MutexGuard<Workspace>]) -> Result<()> {
    let action = || "put the task back after an undo that did not happen".to_owned();
    let bases = BEGUN.load(work)?.unwrap_or_default();
    let restore = |(workspace, bases): (&mut MutexGuard<Workspace>, Vec<(RelPath, Option<Base>)>)| -> FsResult<()> {
        for (path, base) in bases {
            if base.is_some() { workspace.rebase(&path, base) } else { workspace.forget_base(&path) }?;
        }
        Ok(workspace.overlay.sync()?)
    };
    workspaces.iter_mut().zip(bases).try_for_each(restore).doing(action).and_then(|()| BEGUN.remove(work))
}
