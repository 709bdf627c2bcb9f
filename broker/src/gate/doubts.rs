//! Files that a commit sent and got no answer for. Once the store is back, those that did land
//! become the base of what the task does to them next.

use std::fs;
use std::path::PathBuf;

use leasefs_schema::{Mount, RelPath};

use super::ChangeSet;
use super::compare::side_on_host;
use super::upload::landed_base;
use crate::disk::{self, if_present};
use crate::error::{Doing, FsResult, Result};
use crate::overlay::Hash;
use crate::task::{SharedWorkspace, Work};

/// Its store, its path and what was sent. This is a stored format.
type Doubt = (PathBuf, RelPath, Hash);

fn file(work: &Work) -> PathBuf {
    work.task.folder.join("commit.unsure")
}

fn load(work: &Work) -> Result<Vec<Doubt>> {
    let reading = || "read what an earlier commit left open".to_owned();
    if_present(fs::read(file(work)))
        .doing(reading)?
        .map_or(Ok(Vec::new()), |bytes| postcard::from_bytes(&bytes).doing(reading))
}

pub fn note(work: &Work, changes: &ChangeSet, unsure: &[RelPath]) -> Result<()> {
    let (mut doubts, noting) = (load(work)?, || "note what may have landed".to_owned());
    for mount in changes.mounts.iter().filter(|mount| mount.store.remote().is_some()) {
        let sent = |path: &RelPath| {
            Some((
                mount.store.path().into(),
                path.clone(),
                mount.change(path)?.new.as_ref().filter(|new| !new.is_folder())?.hash,
            ))
        };
        doubts.extend(unsure.iter().filter_map(sent));
    }
    if doubts.is_empty() {
        Ok(())
    } else {
        disk::replace_durably(&file(work), &postcard::to_stdvec(&doubts).doing(noting)?).doing(noting)
    }
}

/// They stay in doubt while their store does not answer.
pub fn clear_up(work: &Work, mounts: &[Mount], workspaces: &[SharedWorkspace]) -> Result<()> {
    let doubts = load(work)?;
    let look = |(mount, workspace): (&Mount, &SharedWorkspace)| -> FsResult<()> {
        let store = workspace.lock().source.store().clone();
        let mut own = doubts.iter().filter(|(store, ..)| store.as_os_str() == &*mount.store).peekable();
        let Some(latest) = own.peek().and(store.remote()).map(|remote| remote.latest()).transpose()? else {
            return Ok(());
        };
        for (_, path, sent) in own {
            if let Some(found) = latest
                .describe(path)?
                .map(|entry| side_on_host(&*latest, path, entry))
                .filter(|found| found.hash == *sent)
            {
                workspace.lock().rebase(path, Some(landed_base(&found)))?;
            }
        }
        Ok(workspace.lock().overlay.begin_sync().run()?)
    };
    if !doubts.is_empty() && mounts.iter().zip(workspaces).try_for_each(look).is_ok() {
        disk::remove_durably(&file(work)).doing(|| "note what has landed".into())?;
    }
    Ok(())
}
