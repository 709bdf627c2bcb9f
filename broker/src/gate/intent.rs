//! Carries a change set into its folders so that a crash leaves it whole or absent.
//!
//! The plan is saved as `commit.staging` before anything is written to a store. Once every new
//! file is staged and durable, that is renamed to `commit.ready`, and the commit will happen: a
//! broker that finds `staging` cleans up, and one that finds `ready` finishes.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::change_set::{Bytes, Change, MountChanges};
use super::pending::Pending;
use super::undo_record;
use crate::database::{Database, Receipt};
use crate::disk::if_present;
use crate::error::{Doing, Result};
use crate::progress::Progress;
use crate::store::folder::plan::Plan;
use crate::store::folder::staging::{Edit, NewEntry, Staging};
use crate::store::{EXECUTABLE_MODE, Folder, StepError, Store};
use crate::task::Work;

const STAGING: Pending<Intent> = Pending::new("commit.staging", "the commit's plan");
const READY: Pending<Intent> = Pending::new("commit.ready", "the commit's plan");

#[derive(Serialize, Deserialize)]
struct Intent {
    /// By store.
    plans: Vec<(PathBuf, Plan)>,
    receipt: Receipt,
}

pub fn is_pending(task_folder: &Path) -> bool {
    STAGING.is_in(task_folder) || READY.is_in(task_folder)
}

/// The inner error is why nothing was applied.
pub fn carry_out(
    work: &Work,
    database: &Database,
    mounts: &[MountChanges],
    receipt: &Receipt,
) -> Result<Result<(), StepError>> {
    let folders = || mounts.iter().filter_map(|mount| Some((mount, mount.store.folder()?)));
    let stagings = folders().enumerate().map(|(index, (mount, folder))| {
        let edits = mount.changes.iter().map(|change| edit(mount, change, &work.task.progress)).collect();
        Staging::new(folder, &format!("{}{index}", &receipt.id[..12]), edits)
    });
    let stagings = stagings.collect::<io::Result<Vec<_>>>().doing(|| "plan the commit".into())?;
    let stores = folders().zip(&stagings).map(|((_, folder), staging)| staging.plan().hold(folder));
    let stores: Vec<Folder> = match stores.collect() {
        Ok(stores) => stores,
        Err(error) => return Ok(Err(error)),
    };
    let plans = || stores.iter().zip(stagings.iter().map(Staging::plan));
    let intent = Intent {
        plans: plans().map(|(store, plan)| (store.path().into(), plan.clone())).collect(),
        receipt: receipt.clone(),
    };
    STAGING.save(work, &intent)?;

    let mut outcome = stagings.iter().zip(&stores).try_for_each(|(staging, store)| staging.write(store));
    if outcome.is_ok() {
        STAGING.turn_into(work, &READY)?;
        outcome = plans().try_for_each(|(store, plan)| plan.apply(store));
        if outcome.is_ok() {
            return finish(work, database, plans(), receipt).map(Ok);
        }
        let undoing = || "undo a commit that failed, so the next command will finish it instead".to_owned();
        plans().try_for_each(|(store, plan)| plan.undo(store)).doing(undoing)?;
        plans().try_for_each(|(store, plan)| plan.sync(store, false)).doing(undoing)?;
        READY.turn_into(work, &STAGING)?;
    }
    clean_up(plans())?;
    STAGING.remove(work)?;
    Ok(outcome)
}

/// Deals with a commit that was interrupted. Returns its receipt if it landed.
pub fn recover(work: &Work, database: &Database) -> Result<Option<Receipt>> {
    let action = || format!("recover the interrupted commit of task {}", work.task.name);
    for (file, is_ready) in [(READY, true), (STAGING, false)] {
        let Some(intent) = file.load(work)? else { continue };
        // A store that is gone has nothing left to finish.
        let stores = intent.plans.iter().map(|(store, _)| if_present(work.task.stores.open_folder(store)));
        let stores = stores.collect::<io::Result<Vec<_>>>().doing(action)?;
        let plans = || stores.iter().zip(&intent.plans).filter_map(|(store, (_, plan))| Some((store.as_ref()?, plan)));
        if !is_ready {
            return clean_up(plans()).and_then(|()| file.remove(work)).map(|()| None);
        }
        for error in plans().flat_map(|(store, plan)| plan.resume(store)) {
            tracing::warn!(task = %work.task.name, %error, "this path of an interrupted commit stays in the task");
        }
        return finish(work, database, plans(), &intent.receipt).map(|()| Some(intent.receipt));
    }
    Ok(None)
}

fn finish<'a>(
    work: &Work,
    database: &Database,
    plans: impl Iterator<Item = (&'a Folder, &'a Plan)> + Clone,
    receipt: &Receipt,
) -> Result<()> {
    plans.clone().try_for_each(|(store, plan)| plan.sync(store, false)).doing(|| "sync the committed files".into())?;
    database.save_receipt(&work.task.id, receipt)?;
    for (number, (store, plan)) in plans.clone().enumerate() {
        let folder = undo_record::kept_folder(work, &receipt.id, number);
        if folder.exists() {
            plan.keep_displaced(store, &folder);
        }
    }
    clean_up(plans)
}

/// Ends a commit that landed, once its overlays have durably caught up with it.
pub fn close(work: &Work) -> Result<()> {
    READY.remove(work)
}

/// Durably, since nothing would remove them once the plan is gone.
fn clean_up<'a>(mut plans: impl Iterator<Item = (&'a Folder, &'a Plan)>) -> Result<()> {
    plans
        .try_for_each(|(store, plan)| plan.clean_up(store).and_then(|()| plan.sync(store, false)))
        .doing(|| "remove the commit's temporary files".into())
}

fn edit<'a>(mount: &'a MountChanges, change: &'a Change, progress: &'a Progress) -> Edit<'a> {
    let moved_mode = change.moved_mode;
    let new = change.new.as_ref().map(|new| match &new.bytes {
        Bytes::Inline(target) => NewEntry::Symlink { target },
        _ if new.is_folder() => NewEntry::Folder { moved_mode },
        bytes => {
            let write = Box::new(move |mut file: &fs::File| {
                match bytes {
                    Bytes::Overlay(content) => mount.reader.copy_to(content, file),
                    _ => mount.stream(&change.path, new, &mut file),
                }
                .map(|()| progress.advance(1, new.size))
            });
            NewEntry::File { executable: new.mode == EXECUTABLE_MODE, moved_mode, write }
        }
    });
    Edit { path: &change.path, old: change.on_host, new }
}
