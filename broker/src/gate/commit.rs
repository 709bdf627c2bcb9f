//! Commits: has a task's changes judged, and sees them into their stores.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use ed25519_dalek::SigningKey;
use leasefs_schema::Mount;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::change_set::{ChangeSet, Conflict};
use super::check::Submission;
use super::review::Reviewed;
use super::shown::Shown;
use super::verdict::{CommitOptions, Evidence, Outcome, judge};
use super::{Binary, Check, Selection, approval, branch, intent, receipt, task_git, undo_record, write_patch};
use crate::audit::{Entry, Kind};
use crate::database::{Database, Receipt};
use crate::error::{Doing, Result};
use crate::store::plan::StepError;
use crate::task::Work;
use crate::time::now_ms;
use crate::workspace::Workspace;

pub struct Gate {
    pub key: SigningKey,
    pub database: Database,
    pub shown: Shown,
    check: Check,
    /// The stores that a commit is writing to.
    busy_stores: Mutex<BTreeSet<String>>,
    store_freed: Condvar,
}

pub struct Gathered {
    read: Vec<String>,
    submission: Option<Submission>,
}

/// Keeps other commits out of some stores.
pub(super) struct Turn<'a>(&'a Gate, Vec<String>);

impl Gate {
    pub fn new(key: SigningKey, database: Database, check: Check) -> Self {
        Self {
            key,
            database,
            check,
            shown: Shown::default(),
            busy_stores: Mutex::default(),
            store_freed: Condvar::new(),
        }
    }

    pub fn has_interrupted_commit(task_folder: &Path) -> bool {
        intent::is_pending(task_folder)
    }

    /// Finishes or clears away a commit that a crash or an error interrupted.
    pub fn recover(&self, work: &mut Work) -> Result<()> {
        if !intent::is_pending(&work.task.folder) {
            return Ok(());
        }
        let _turn = self.take_turn(&work.authored_mounts());
        if let Some(receipt) = intent::recover(work, &self.database)? {
            record_landing(work, &receipt);
            let reviewed = Reviewed::of(work)?;
            let mut workspaces = reviewed.lock();
            let mut changes = reviewed.freeze(&mut workspaces, &Selection::default())?;
            changes.mounts.iter_mut().for_each(|mount| mount.changes.clear());
            settle(&mut workspaces, &changes, false)?;
            intent::close(work)?;
        }
        Ok(())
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
        let (outcome, changes) = self.try_commit(work, selection, options, evidence)?;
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
        let _turn = self.take_turn(&reviewed.mounts);
        if selection.branch {
            let (mut changes, proposal) = branch::propose(work, &reviewed.workspaces[0], selection)?;
            let outcome = match (judge(work, &self.key, &self.database, &changes, options, evidence)?, proposal) {
                (Err(outcome), _) => outcome,
                (Ok(_), None) => Outcome::NothingToCommit,
                (Ok(receipt), Some(proposal)) => match proposal.land(work)? {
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
        let outcome = match judge(work, &self.key, &self.database, &changes, options, evidence)? {
            Err(outcome) => outcome,
            Ok(receipt) => match undo_record::save(work, &self.database, &receipt, &changes)
                .and_then(|()| intent::carry_out(work, &self.database, &changes.mounts, &receipt))?
            {
                Ok(()) => Outcome::Committed(receipt),
                Err(StepError::Changed(path)) => {
                    let raced = changes
                        .mounts
                        .iter_mut()
                        .flat_map(|mount| &mut mount.changes)
                        .filter(|change| change.path.starts_with(&path));
                    raced.for_each(|change| (change.conflict, change.implied) = (Some(Conflict::Changed), false));
                    Outcome::Conflict(format!("{path} changed on the host during the commit"))
                }
                Err(error) => return Err(error).doing(|| "commit, so nothing was changed".into()),
            },
        };
        match outcome {
            Outcome::Committed(_) => {
                settle(&mut workspaces, &changes, selection.paths.is_empty()).and_then(|()| intent::close(work))?
            }
            Outcome::NothingToCommit => settle(&mut workspaces, &changes, false)?,
            _ => {}
        }
        drop(workspaces);
        // The commit stands even if a running mount is slow to catch up with it.
        work.flush().ok();
        changes.unlanded = task_git::unlanded(work)?;
        Ok((outcome, changes))
    }

    pub(super) fn take_turn(&self, mounts: &[Mount]) -> Turn<'_> {
        let wanted: Vec<String> = mounts.iter().map(|mount| mount.store.clone()).collect();
        let overlap = |a: &String, b: &String| Path::new(a).starts_with(b) || Path::new(b).starts_with(a);
        let mut busy = self.busy_stores.lock();
        self.store_freed
            .wait_while(&mut busy, |busy| busy.iter().any(|store| wanted.iter().any(|wanted| overlap(store, wanted))));
        busy.extend(wanted.iter().cloned());
        Turn(self, wanted)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.busy_stores.lock().retain(|store| !self.1.contains(store));
        self.0.store_freed.notify_all();
    }
}

pub(super) fn record_landing(work: &Work, receipt: &Receipt) {
    if let Err(error) = work.record(Entry::new(Kind::Commit, "landed").with_detail(&receipt.digest)) {
        tracing::warn!(task = %work.task.name, %error, "a commit has its receipt, but its landing is not on the record");
    }
}

/// Lets the paths that the stores now agree with follow their stores again.
fn settle(workspaces: &mut [MutexGuard<Workspace>], changes: &ChangeSet, everything: bool) -> Result<()> {
    for (workspace, mount) in workspaces.iter_mut().zip(&changes.mounts) {
        let landed = mount.changes.iter().map(|change| (&change.path, change.new.as_ref().map(|new| new.hash)));
        let unchanged = mount.unchanged.iter().map(|(path, hash)| (path, *hash));
        let mut paths: Vec<_> = landed.chain(unchanged).chain(mount.staying.iter().map(|path| (path, None))).collect();
        paths.sort_unstable_by_key(|(path, _)| *path);
        let settled = paths.into_iter().try_for_each(|(path, hash)| workspace.settle(path, hash));
        settled
            .and_then(|()| if everything { workspace.forget_served() } else { Ok(()) })
            .doing(|| "update the task after its commit".into())?;
        workspace.trail.start_afresh();
        workspace.overlay.tidy_at_rest();
        workspace.overlay.begin_sync().run().doing(|| "sync the task after its commit".into())?;
    }
    Ok(())
}
