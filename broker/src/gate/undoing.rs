//! An undo changes the task's bases before it changes the store. This puts them back if it gets no further.

use std::fs;
use std::path::{Path, PathBuf};

use leasefs_schema::RelPath;
use parking_lot::MutexGuard;

use super::change_set::Change;
use crate::disk;
use crate::error::{Doing, FsResult, Result};
use crate::overlay::Base;
use crate::store::Kind;
use crate::task::Work;
use crate::workspace::Workspace;

/// By mount: what the store has at each path, a folder after its entries. This is a stored format.
type Bases = Vec<Vec<(RelPath, Option<Base>)>>;

fn file(task_folder: &Path) -> PathBuf {
    task_folder.join("undo.begun")
}

pub fn is_pending(task_folder: &Path) -> bool {
    file(task_folder).exists()
}

pub fn begin(work: &Work, returning: &[Vec<&Change>]) -> Result<()> {
    let base = |change: &&Change| {
        let hash = |kind| change.old.as_ref().filter(|_| kind != Kind::Folder).map(|present| present.hash);
        (change.path.clone(), change.on_host.map(|entry| Base { hash: hash(entry.kind), ..Base::of(entry) }))
    };
    let (bases, saving): (Bases, _) =
        (returning.iter().map(|changes| changes.iter().map(base).collect()).collect(), || "begin the undo".to_owned());
    disk::replace_durably(&file(&work.task.folder), &postcard::to_stdvec(&bases).doing(saving)?).doing(saving)
}

pub fn call_off(work: &Work, workspaces: &mut [MutexGuard<Workspace>]) -> Result<()> {
    let action = || "put the task back after an undo that did not happen".to_owned();
    let bases: Bases = postcard::from_bytes(&fs::read(file(&work.task.folder)).doing(action)?).doing(action)?;
    let restore = |(workspace, bases): (&mut MutexGuard<Workspace>, Vec<(RelPath, Option<Base>)>)| -> FsResult<()> {
        for (path, base) in bases {
            if base.is_some() { workspace.rebase(&path, base) } else { workspace.forget_base(&path) }?;
        }
        Ok(workspace.overlay.begin_sync().run()?)
    };
    workspaces.iter_mut().zip(bases).try_for_each(restore).doing(action).and_then(|()| end(work))
}

pub fn end(work: &Work) -> Result<()> {
    disk::remove_durably(&file(&work.task.folder)).doing(|| "close the undo".into())
}
