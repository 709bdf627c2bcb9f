//! Files that a commit sent and got no answer for. Once the store is back, those that did land
//! become the base of what the task does to them next.

use std::path::{Path, PathBuf};

use leasefs_schema::{Mount, RelPath};

use super::ChangeSet;
use super::compare::side_on_host;
use super::pending::Pending;
use super::upload::landed_base;
use crate::error::{FsResult, Result};
use crate::overlay::Hash;
use crate::task::{SharedWorkspace, Work};

/// Its store, its path and what was sent.
type Doubt = (PathBuf, RelPath, Hash);

const DOUBTS: Pending<Vec<Doubt>> = Pending::new("commit.unsure", "the list of what may have landed");

fn load(work: &Work) -> Result<Vec<Doubt>> {
    DOUBTS.load(work).map(Option::unwrap_or_default)
}

fn save(work: &Work, doubts: &Vec<Doubt>) -> Result<()> {
    if doubts.is_empty() { DOUBTS.remove(work) } else { DOUBTS.save(work, doubts) }
}

/// For when the changes at the host paths that `select` picks are dropped. On the base of what
/// has landed, their absence would read as a deletion.
pub fn forget(work: &Work, select: impl Fn(&Path) -> bool) -> Result<()> {
    let mut doubts = load(work)?;
    doubts.retain(|(store, path, _)| !select(&path.under(store)));
    save(work, &doubts)
}

pub fn note(work: &Work, changes: &ChangeSet, unsure: &[RelPath]) -> Result<()> {
    let mut doubts = load(work)?;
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
    save(work, &doubts)
}

/// They stay in doubt while their store does not answer.
pub fn clear_up(work: &mut Work) -> Result<()> {
    let doubts = load(work)?;
    if doubts.is_empty() {
        return Ok(());
    }
    let mounts = work.authored_mounts();
    let workspaces = mounts.iter().map(|mount| work.workspace(mount)).collect::<Result<Vec<_>>>()?;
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
        Ok(workspace.lock().overlay.sync()?)
    };
    if mounts.iter().zip(&workspaces).try_for_each(look).is_ok() {
        DOUBTS.remove(work)?;
    }
    Ok(())
}
