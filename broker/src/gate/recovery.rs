//! Finishes or clears away a commit or an undo that a crash or an error interrupted.

use std::path::Path;

use super::commit::{record_landing, settle};
use super::review::Reviewed;
use super::{Gate, Outcome, Selection, intent, undoing, upload};
use crate::audit::{Entry, Kind};
use crate::error::{Error, Result};
use crate::task::Work;

impl Gate {
    pub fn has_interrupted_commit(task_folder: &Path) -> bool {
        intent::is_pending(task_folder)
    }

    pub fn has_interrupted_upload(task_folder: &Path) -> bool {
        upload::PLAN.is_in(task_folder)
    }

    pub fn recover(&self, work: &mut Work) -> Result<()> {
        if intent::is_pending(&work.task.folder) || undoing::BEGUN.is_in(&work.task.folder) {
            self.recover_folders(work)?;
        }
        let Some(plan) = upload::PLAN.load(work)? else { return Ok(()) };
        // A server that is down must not keep the task from being used.
        if let Err(error) = self.finish_upload(work, &plan) {
            tracing::warn!(task = %work.task.name, %error, "an interrupted commit was not finished; the rest stays in the task");
            let refusal = Entry::new(Kind::Refusal, "commit").because("it was interrupted");
            work.record(refusal.with_detail(&plan.receipt.digest)).ok();
        }
        upload::PLAN.remove(work)
    }

    fn recover_folders(&self, work: &mut Work) -> Result<()> {
        let mounts = work.authored_mounts();
        let _turn = self.turns.take_here(&mounts);
        let landed = intent::recover(work, &self.database)?;
        if landed.is_some() {
            upload::PLAN.remove(work)?;
        }
        // The rest waits for a folder that is away. Meanwhile the task does not open, but can be discarded.
        let is_away = |store: &Path| store.is_absolute() && !store.exists();
        if mounts.iter().any(|mount| is_away(mount.store.as_ref()))
            || (landed.is_none() && !undoing::BEGUN.is_in(&work.task.folder))
        {
            return Ok(());
        }
        let reviewed = Reviewed::of(work)?;
        let mut workspaces = reviewed.lock();
        let Some(receipt) = landed else { return undoing::call_off(work, &mut workspaces) };
        record_landing(work, &receipt);
        let mut changes = reviewed.freeze(&mut workspaces, &Selection::default())?;
        changes.mounts.iter_mut().for_each(|mount| mount.changes.clear());
        settle(&mut workspaces, &changes, false)?;
        undoing::BEGUN.remove(work).and_then(|()| intent::close(work))
    }

    fn finish_upload(&self, work: &mut Work, plan: &upload::Intent) -> Result<()> {
        let reviewed = Reviewed::of(work)?;
        let turn = self.turns.take(&reviewed.mounts)?;
        let mut workspaces = reviewed.lock();
        let mut changes = reviewed.freeze(&mut workspaces, &plan.selection(work))?;
        if !plan.keep_own(&mut changes) {
            return Err(Error::Precondition("others have changed its paths since".into()));
        }
        match self.land(work, &turn, &mut workspaces, &mut changes, plan.receipt.clone(), false)? {
            Outcome::Conflict(reason) => Err(Error::Precondition(reason)),
            _ => {
                record_landing(work, &plan.receipt);
                Ok(())
            }
        }
    }
}
