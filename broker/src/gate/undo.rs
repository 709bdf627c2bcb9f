//! Takes a task's last commit back out of its stores. The work returns to the task, uncommitted.
//!
//! It is a commit of its own, whole or absent. The task takes the work back first, so a crash
//! between the two loses nothing.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use leasefs_schema::RelPath;
use parking_lot::MutexGuard;

use super::change_set::{Bytes, Change, ChangeSet, Conflict, MountChanges, Side};
use super::commit::record_landing;
use super::compare::side_on_host;
use super::review::Reviewed;
use super::undo_record::{self, Landed};
use super::{Gate, Outcome, intent, receipt, undoing};
use crate::audit::{self, Kind::Commit};
use crate::database::{Committed, Receipt};
use crate::error::{Doing, Error, FsResult, Result};
use crate::overlay::Base;
use crate::source::Found;
use crate::store::folder::plan::kept_path;
use crate::store::{Entry, Kind, StepError, git_mode};
use crate::task::Work;
use crate::time::Time;
use crate::workspace::{MAX_KEPT_BYTES, Workspace};

/// An undo's receipt is known by this id, so a commit is undone exactly when that exists.
fn undo_id(id: &str) -> String {
    blake3::hash(id.as_bytes()).to_hex()[..32].into()
}

impl Gate {
    pub fn undo(&self, work: &mut Work, person: &str) -> Result<(Outcome, ChangeSet)> {
        let (task, receipts) = (&work.task.name, self.database.receipts(&work.task.id)?);
        let ids: HashSet<_> = receipts.iter().map(|receipt| receipt.id.clone()).collect();
        let undos: HashSet<_> = ids.iter().map(|id| undo_id(id)).collect();
        let last =
            receipts.iter().rfind(|receipt| !undos.contains(&receipt.id) && !ids.contains(&undo_id(&receipt.id)));
        let last = last.ok_or_else(|| Error::Precondition(format!("task {task} has no commit to undo")))?;
        let record = undo_record::load(work, &last.id).ok_or_else(|| {
            Error::Precondition(format!(
                "the last commit of task {task} cannot be undone\nOnly its last 10 commits to folders can. For a branch or a repository, use git."
            ))
        })?;

        let reviewed = Reviewed::of(work)?;
        let turn = self.turns.take(&reviewed.mounts)?;
        let (mut workspaces, mut set) = (reviewed.lock(), ChangeSet::default());
        for (index, (mount, workspace)) in reviewed.mounts.iter().zip(&mut workspaces).enumerate() {
            let mut found =
                MountChanges::new(reviewed.label(index), Default::default(), workspace.source.store().clone());
            if let Some(number) = record.iter().position(|(name, _)| *name == mount.name) {
                found.changes =
                    reverse(workspace, &record[number].1, &undo_record::kept_folder(work, &last.id, number))?;
            }
            set.mounts.push(found);
        }
        if set.changes().any(|change| change.conflict.is_some()) {
            return Ok((Outcome::Conflict("the host has changed these paths since the commit".into()), set));
        }

        let pending = reviewed.freeze(&mut workspaces, &Default::default())?;
        let message = format!("undo of {}", last.digest);
        let moves: Vec<Vec<_>> = set
            .mounts
            .iter_mut()
            .map(|mount| {
                mount
                    .changes
                    .iter_mut()
                    .filter_map(|change| Some((change.renamed_from.take()?, change.path.clone())))
                    .collect()
            })
            .collect();
        let signed = receipt::sign(&self.key, &work.grant.claims, &set, &message, Some(person), &[]);
        let signed = Receipt { id: undo_id(&last.id), size: Committed { bytes: 0, deletions: 0 }, ..signed };
        for (mount, change) in
            set.mounts.iter().flat_map(|mount| mount.changes.iter().rev().map(move |change| (mount, change)))
        {
            let path = mount.store.host_path(&change.path);
            work.record(audit::Entry::new(Commit, "undo").at(&path, None).with_detail(&last.digest[..12]))?;
        }
        let landed = take_back(work, &mut workspaces, &set, &pending, &moves)
            .and_then(|()| turn.check())
            .and_then(|()| intent::carry_out(work, &self.database, &set.mounts, &signed));
        if !matches!(landed, Ok(Ok(())))
            && undoing::BEGUN.is_in(&work.task.folder)
            && !intent::is_pending(&work.task.folder)
        {
            undoing::call_off(work, &mut workspaces)?;
        }
        let outcome = match landed? {
            Ok(()) => {
                // Until now, these hid what the task had deleted again since its commit.
                for (workspace, mount) in workspaces.iter_mut().zip(&set.mounts) {
                    let mut removed = mount.changes.iter().filter(|change| change.new.is_none());
                    removed
                        .try_for_each(|change| workspace.forget_base(&change.path))
                        .doing(|| "update the task".into())?;
                }
                undoing::BEGUN.remove(work).and_then(|()| intent::close(work))?;
                record_landing(work, &signed);
                undo_record::forget(work, &last.id);
                Outcome::Committed(signed)
            }
            Err(StepError::Changed(path)) => Outcome::Conflict(format!("{path} changed on the host during the undo")),
            Err(error) => return Err(error).doing(|| "undo, so the host is unchanged".into()),
        };
        drop(workspaces);
        // The undo stands even if a running mount is slow to catch up with it.
        work.flush().ok();
        Ok((outcome, set))
    }
}

/// Makes what landed the task's work again. `moves` has each mount's files that count as moved.
fn take_back(
    work: &Work,
    workspaces: &mut [MutexGuard<Workspace>],
    set: &ChangeSet,
    pending: &ChangeSet,
    moves: &[Vec<(RelPath, RelPath)>],
) -> Result<()> {
    let mut returning = Vec::new();
    for (mount, pending) in set.mounts.iter().zip(&pending.mounts) {
        // A version that conflicts does not come from what landed, so it keeps its own base.
        let returns = |change: &&Change| pending.change(&change.path).is_none_or(|pending| pending.conflict.is_none());
        returning.push(mount.changes.iter().rev().filter(returns).collect());
    }
    undoing::begin(work, &returning)?;
    for (((workspace, mount), changes), moves) in workspaces.iter_mut().zip(&set.mounts).zip(returning).zip(moves) {
        for change in changes {
            let returned = base_of(workspace, mount, change).and_then(|base| workspace.rebase(&change.path, base));
            returned.doing(|| format!("take {} back into task {}", change.path, work.task.name))?;
        }
        moves.iter().try_for_each(|(from, to)| workspace.note_move(from, to)).doing(|| "update the task".into())?;
        workspace.overlay.sync().doing(|| "sync the task".into())?;
    }
    Ok(())
}

/// What the store will have, as the base of the work that returns.
fn base_of(workspace: &mut Workspace, mount: &MountChanges, change: &Change) -> FsResult<Option<Base>> {
    let Some(restored) = &change.new else { return Ok(None) };
    let is_kept = !restored.is_folder() && restored.size <= MAX_KEPT_BYTES && workspace.overlay.may_keep(restored.size);
    let content = if is_kept { Some(workspace.store_bytes(&mount.read(&change.path, restored)?)?) } else { None };
    let kind = restored.kind();
    let version = crate::store::Version { size: restored.size, ..Default::default() };
    let entry = Entry { kind, mode: change.moved_mode.unwrap_or_default(), links: 1, version };
    Ok(Some(Base { hash: (kind != Kind::Folder).then_some(restored.hash), content, ..Base::of(entry) }))
}

/// The changes that lead from what landed back to what was there.
fn reverse(workspace: &mut Workspace, landed: &[Landed], kept: &Path) -> Result<Vec<Change>> {
    let (store, mut changes) = (workspace.source.store().clone(), Vec::new());
    // How many entries go from each folder, and the folders that have changes in them.
    let (mut losses, mut busy) = (HashMap::<_, usize>::new(), HashSet::new());
    for Landed { path, old, new, renamed_from } in landed.iter().rev() {
        let looking = || format!("look at {}", store.host_path(path).display());
        let on_host = store.stat(path).doing(looking)?;
        let place = workspace.source.policy().place(path);
        let is_own = workspace.overlay.find(path).is_some_and(|(_, node)| node.is_own());
        if place.is_hidden() || (!is_own && workspace.source.find(path, &place).doing(looking)? == Found::Hidden) {
            return Err(Error::Precondition(format!(
                "{path} is hidden from the task now, so its work could not go back\n`leasefs allow` it first."
            )));
        }
        let lost =
            || Error::Precondition(format!("the earlier version of {path} was not kept whole, so nothing was undone"));
        let restored = old.map(|old| kept_side(&kept_path(kept, path), old).ok_or_else(lost)).transpose()?;
        let present = on_host.map(|entry| side_on_host(&*store, path, entry));
        let mut conflict = match (present.as_ref().map(|side| (side.mode, side.hash)), *new) {
            (now, then) if now == then => None,
            (None, _) if restored.is_none() => continue,
            (None, _) => Some(Conflict::Deleted),
            (_, None) => Some(Conflict::Created),
            _ => Some(Conflict::Changed),
        };
        if present.as_ref().is_some_and(Side::is_folder)
            && conflict.is_none()
            && store.list(path).doing(looking)?.len() > losses.remove(path).unwrap_or(0)
        {
            if restored.is_none() {
                // It stays, for what the host has put in it since.
                continue;
            }
            conflict = Some(Conflict::Occupied);
        }
        let parent = path.parent().unwrap_or_default();
        *losses.entry(parent.clone()).or_default() += usize::from(restored.is_none());
        let is_only_a_folder = [&present, &restored].into_iter().flatten().all(Side::is_folder);
        let implied = is_only_a_folder && conflict.is_none() && busy.contains(path);
        busy.insert(parent);
        changes.push(Change {
            conflict,
            on_host,
            implied,
            renamed_from: renamed_from.clone(),
            moved_mode: old.map(|old| old.mode),
            ..Change::new(path.clone(), present, restored)
        });
    }
    changes.reverse();
    Ok(changes)
}

/// `None` if the file is missing, or was written to after the commit through a descriptor or a link.
fn kept_side(file: &Path, old: Entry) -> Option<Side> {
    let (hash, bytes) = match old.kind {
        Kind::Folder => (Default::default(), Bytes::None),
        Kind::Symlink => {
            let target = fs::read_link(file).ok()?.into_os_string().into_vec();
            (blake3::hash(&target).into(), Bytes::Inline(target.into()))
        }
        _ => {
            let metadata = fs::symlink_metadata(file).ok().filter(|metadata| metadata.is_file())?;
            ((metadata.len(), Time::from(metadata.modified().ok()?)) == (old.version.size, old.version.mtime))
                .then_some(())?;
            (
                blake3::Hasher::new().update_reader(fs::File::open(file).ok()?).ok()?.finalize().into(),
                Bytes::Kept(file.into()),
            )
        }
    };
    Some(Side {
        mode: git_mode(old.kind, old.mode),
        hash,
        size: if old.kind == Kind::Folder { 0 } else { old.version.size },
        bytes,
    })
}
