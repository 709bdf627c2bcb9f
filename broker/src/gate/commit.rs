//! Commits: has a task's changes judged, and sees them into their stores.

use std::io::Write;
use std::sync::Arc;

use ed25519_dalek::SigningKey;
use leasefs_schema::text::quote_path;
use parking_lot::MutexGuard;

use super::change_set::{ChangeSet, Conflict};
use super::check::Submission;
use super::review::Reviewed;
use super::shown::Shown;
use super::turn::{Turn, Turns};
use super::verdict::{CommitOptions, Evidence, Outcome, judge};
use super::{
    Binary, Check, Selection, approval, branch, doubts, intent, receipt, task_git, undo_record, upload, write_patch,
};
use crate::audit::{Entry, Kind};
use crate::database::{Database, Receipt};
use crate::error::{Doing, Result};
use crate::fleet::Fleet;
use crate::snapshots;
use crate::store::StepError;
use crate::store::remote::Stopped;
use crate::task::Work;
use crate::time::now_ms;
use crate::workspace::Workspace;

const MAX_LISTED: usize = 20;

pub struct Gate {
    pub key: SigningKey,
    pub database: Arc<Database>,
    pub shown: Shown,
    check: Check,
    pub(super) turns: Turns,
}

pub struct Gathered {
    read: Vec<String>,
    submission: Option<Submission>,
}

impl Gate {
    pub fn new(key: SigningKey, database: Arc<Database>, check: Check, fleet: Option<Arc<Fleet>>) -> Self {
        Self { key, database, check, shown: Shown::default(), turns: Turns::new(fleet) }
    }

    /// Remote stores come first, since a commit to folders can still be called off whole.
    pub(super) fn land(
        &self,
        work: &Work,
        turn: &Turn,
        workspaces: &mut [MutexGuard<Workspace>],
        changes: &mut ChangeSet,
        receipt: Receipt,
        is_everything: bool,
    ) -> Result<Outcome> {
        turn.check()?;
        if let Some(number) = turn.fencing_number() {
            work.record(Entry {
                count: Some(number as u64),
                ..Entry::new(Kind::Commit, "fence").with_detail(&receipt.digest)
            })?;
        }
        changes.start_progress(&work.task.progress);
        undo_record::save(work, &self.database, &receipt, changes)?;
        if upload::is_needed(changes) {
            workspaces
                .iter_mut()
                .try_for_each(|workspace| workspace.overlay.sync())
                .doing(|| "sync the task".into())?;
            upload::open(work, changes, &receipt)?;
        }
        let has_files_here =
            changes.mounts.iter().any(|mount| mount.store.folder().is_some() && !mount.changes.is_empty());
        let published =
            upload::publish(work, changes, &receipt, &|| turn.time_left()).and_then(|()| match turn.time_left() {
                Err(error) if has_files_here => Err(StepError::Failed(Default::default(), error).into()),
                _ => Ok(()),
            });
        let outcome = match published {
            Ok(()) => intent::carry_out(work, &self.database, &changes.mounts, &receipt)
                .map(|landed| landed.map_err(Stopped::from)),
            stopped => Ok(stopped),
        };
        upload::PLAN.remove(work)?;
        let Err(Stopped { cause, unsure, .. }) = outcome? else {
            changes.mounts.iter_mut().flat_map(|mount| &mut mount.changes).for_each(|change| change.has_landed = false);
            settle(workspaces, changes, is_everything).and_then(|()| intent::close(work))?;
            return Ok(Outcome::Committed(receipt));
        };
        doubts::note(work, changes, &unsure)?;
        let landed = upload::record_part(work, changes);
        upload::rebase_on_part(workspaces, changes).doing(|| "note what has landed".into())?;
        if let StepError::Changed(path) = &cause {
            let raced = changes
                .mounts
                .iter_mut()
                .flat_map(|mount| &mut mount.changes)
                .filter(|change| change.path.starts_with(path));
            raced.for_each(|change| (change.conflict, change.implied) = (Some(Conflict::Changed), false));
            return Ok(Outcome::Conflict(cause.to_string()));
        }
        if landed.is_empty() && unsure.is_empty() {
            return Err(cause).doing(|| "commit, so nothing was changed".into());
        }
        let landed =
            landed.iter().map(|path| format!("\n  landed: {}", quote_path(path.as_os_str().as_encoded_bytes())));
        let mut lines: Vec<_> =
            unsure.iter().map(|path| format!("\n  may have landed: {path}")).chain(landed).collect();
        if lines.len() > MAX_LISTED {
            lines.splice(MAX_LISTED.., ["\n  and more; `leasefs diff` shows what is left".to_owned()]);
        }
        let report = format!("{cause}{}\nThe work is kept. Committing again sends what is missing.", lines.concat());
        Err(std::io::Error::other(report)).doing(|| "finish the commit".into())
    }

    /// The first step of a commit. `submit` is its second, and [`Gate::commit`] its last.
    pub fn gather(&self, work: &mut Work, selection: &Selection) -> Result<Gathered> {
        let read = receipt::paths_read(work)?;
        if self.check.command.is_empty() {
            return Ok(Gathered { read, submission: None });
        }
        let reviewed = Reviewed::of(work)?;
        let (changes, proposal) = match selection.branch {
            true => branch::propose(work, &reviewed.workspaces[0], selection)?,
            false => (reviewed.freeze(&mut reviewed.lock(), selection)?, None),
        };
        let patch = |out: &mut dyn Write| match &proposal {
            Some(proposal) => proposal.write_patch(out),
            None => write_patch(&changes, Binary::AsText, out),
        };
        let submission = (!changes.is_empty()).then(|| Submission::write(work, &changes, &read, patch)).transpose();
        Ok(Gathered { submission: submission.doing(|| "write the changes out for the check command".into())?, read })
    }

    /// Runs the check command. Hold no lock meanwhile: it may be slow, and a withdrawal must not wait.
    pub fn submit(&self, Gathered { read, submission }: Gathered) -> Evidence {
        // If there was nothing to check, any change that has come since counts as unchecked.
        let unchecked = (!self.check.command.is_empty()).then(|| (String::new(), None));
        Evidence { read, checked: submission.map(|submission| self.check.run(submission)).or(unchecked) }
    }

    pub fn commit(
        &self,
        work: &mut Work,
        selection: &Selection,
        options: &CommitOptions,
        evidence: Evidence,
    ) -> Result<(Outcome, ChangeSet)> {
        // After an undo it may be the only copy of what was committed. A commit does not depend on it.
        let snapshot = (!selection.branch).then(|| snapshots::take_expendable(work, "commit").ok()).flatten();
        let tried = self.try_commit(work, selection, options, evidence);
        if let Some(snapshot) = snapshot.filter(|_| !matches!(tried, Ok((Outcome::Committed(_), _)))) {
            snapshots::delete(work, &snapshot.name).ok();
        }
        let (outcome, changes) = tried?;
        match &outcome {
            Outcome::Committed(receipt) => {
                record_landing(work, receipt);
                work.task.audit.seal();
                approval::forget(work)?;
            }
            Outcome::NothingToCommit => {}
            Outcome::ApprovalNeeded(reason) | Outcome::Conflict(reason) => {
                // It is refused either way. What a check command said may quote a secret.
                let reason = reason.split(':').next().unwrap_or_default();
                work.record(Entry::new(Kind::Refusal, "commit").because(reason).with_detail(changes.digest())).ok();
            }
        }
        // The list is only a reminder, so it has no say in the outcome.
        match &outcome {
            Outcome::ApprovalNeeded(reason) => {
                self.database.hold(&work.task.id, &changes.digest(), reason, now_ms()).ok()
            }
            _ => self.database.release(&work.task.id).ok(),
        };
        Ok((outcome, changes))
    }

    fn try_commit(
        &self,
        work: &mut Work,
        selection: &Selection,
        options: &CommitOptions,
        evidence: Evidence,
    ) -> Result<(Outcome, ChangeSet)> {
        let reviewed = Reviewed::of(work)?;
        let turn = self.turns.take(&reviewed.mounts)?;
        if selection.branch {
            let (mut changes, proposal) = branch::propose(work, &reviewed.workspaces[0], selection)?;
            let outcome = match (judge(work, &self.key, &self.database, &changes, options, evidence)?, proposal) {
                (Err(outcome), _) => outcome,
                (Ok(_), None) => Outcome::NothingToCommit,
                (Ok(receipt), Some(proposal)) => match turn.check().and_then(|()| proposal.land(work))? {
                    Err(reason) => Outcome::Conflict(reason),
                    Ok(()) => {
                        self.database.save_receipt(&work.task.id, &receipt).map(|()| Outcome::Committed(receipt))?
                    }
                },
            };
            changes.unlanded = task_git::unlanded(work)?;
            return Ok((outcome, changes));
        }

        let mut workspaces = reviewed.lock();
        let mut changes = reviewed.freeze(&mut workspaces, selection)?;
        upload::check_destinations(&changes)?;
        let outcome = match judge(work, &self.key, &self.database, &changes, options, evidence)? {
            Err(Outcome::NothingToCommit) => {
                settle(&mut workspaces, &changes, false).map(|()| Outcome::NothingToCommit)?
            }
            Err(outcome) => outcome,
            Ok(receipt) => {
                self.land(work, &turn, &mut workspaces, &mut changes, receipt, selection.paths.is_empty())?
            }
        };
        drop(workspaces);
        // The commit stands even if a running mount is slow to catch up with it.
        work.flush().ok();
        changes.unlanded = task_git::unlanded(work)?;
        Ok((outcome, changes))
    }
}

pub(super) fn record_landing(work: &Work, receipt: &Receipt) {
    if let Err(error) = work.record(Entry::new(Kind::Commit, "landed").with_detail(&receipt.digest)) {
        tracing::warn!(task = %work.task.name, %error, "a commit has its receipt, but its landing is not on the record");
    }
}

/// Lets the paths that the stores now agree with follow their stores again.
pub(super) fn settle(workspaces: &mut [MutexGuard<Workspace>], changes: &ChangeSet, everything: bool) -> Result<()> {
    for (workspace, mount) in workspaces.iter_mut().zip(&changes.mounts) {
        let landed = mount.changes.iter().map(|change| (&change.path, change.new.as_ref().map(|new| new.hash)));
        let unchanged = mount.unchanged.iter().map(|(path, hash)| (path, *hash));
        let mut paths: Vec<_> = landed.chain(unchanged).chain(mount.staying.iter().map(|path| (path, None))).collect();
        paths.sort_unstable_by_key(|(path, _)| *path);
        workspace
            .move_to(&mount.store)
            .and_then(|()| paths.into_iter().try_for_each(|(path, hash)| workspace.settle(path, hash)))
            .and_then(|()| if everything { workspace.forget_served() } else { Ok(()) })
            .doing(|| "update the task after its commit".into())?;
        workspace.trail.start_afresh();
        workspace.overlay.tidy_at_rest();
        workspace.overlay.sync().doing(|| "sync the task after its commit".into())?;
    }
    Ok(())
}
