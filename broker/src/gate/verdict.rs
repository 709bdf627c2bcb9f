//! The checks of a commit, in their order: signature, digest, the check command, lease, holds, quota, conflicts.

use ed25519_dalek::SigningKey;

use super::check::Objection;
use super::{ChangeSet, approval, receipt};
use crate::audit::{Entry, Kind};
use crate::database::{Database, Receipt};
use crate::error::{Error, Result};
use crate::task::Work;

pub struct CommitOptions {
    pub message: String,
    /// If set, only the change set with this digest is committed.
    pub digest: Option<String>,
    /// The person who approves whatever is held.
    pub approver: Option<String>,
}

pub enum Outcome {
    Committed(Receipt),
    NothingToCommit,
    /// With the reason, for a person.
    ApprovalNeeded(String),
    Conflict(String),
}

/// What was found out before the change set was frozen for good.
pub struct Evidence {
    /// The host paths that the task has read.
    pub read: Vec<String>,
    /// The digest that the check command saw, and what it said.
    pub checked: Option<(String, Option<Objection>)>,
}

/// The receipt for a change set that may be applied, which is then on the record; else why not.
pub fn judge(
    work: &Work,
    key: &SigningKey,
    database: &Database,
    changes: &ChangeSet,
    options: &CommitOptions,
    evidence: Evidence,
) -> Result<Result<Receipt, Outcome>> {
    work.grant.row.token.verify(&key.verifying_key())?;
    work.task.check_is_not_evidence()?;
    let (name, digest) = (&work.task.name, changes.digest());
    changes.check_selection(name)?;
    if options.digest.as_ref().is_some_and(|wanted| !wanted.trim().eq_ignore_ascii_case(&digest)) {
        return Err(Error::Precondition(format!(
            "the changes of task {name} do not have that digest, so nothing was committed\nReview them again with `leasefs diff {name}`."
        )));
    }
    if changes.is_empty() {
        return Ok(Err(Outcome::NothingToCommit));
    }
    let objection = match evidence.checked {
        Some((checked, _)) if checked != digest => {
            return Err(Error::Precondition(format!(
                "task {name} changed while the check command ran, so nothing was committed\nCommit again."
            )));
        }
        Some((_, Some(Objection::Refuse(reason)))) => {
            work.record(Entry::new(Kind::Refusal, "commit").because("the check command").with_detail(&digest))?;
            return Err(Error::Denied(format!(
                "nothing was committed: {reason}\nApproval does not lift that; the changes themselves must change."
            )));
        }
        Some((_, Some(Objection::Hold(reason)))) => Some(reason),
        _ => None,
    };

    let (size, mut is_over_quota) = (changes.size(), false);
    for task in work.task.lineage() {
        let (before, quota) = (database.committed(&task.id)?, task.grant().claims.manifest.quota);
        is_over_quota |= size.bytes > quota.bytes.0
            || quota.committed_bytes.is_some_and(|most| before.bytes.saturating_add(size.bytes) > most.0)
            || quota.deletions.is_some_and(|most| size.deletions > 0 && before.deletions + size.deletions > most);
    }
    let reasons = [
        work.task.lease.check().err().map(|_| work.task.lease.explain().lines().next().unwrap_or_default().to_owned()),
        changes.changes().any(|change| change.hold.is_some()).then(|| "some changes are held".into()),
        is_over_quota
            .then(|| format!("{} bytes and {} deletions are more than the quota has left", size.bytes, size.deletions)),
        objection,
    ];
    let reasons: Vec<String> = reasons.into_iter().flatten().collect();
    let approver = options.approver.clone().or(approval::approver(work, &digest)?);
    if !reasons.is_empty() && approver.is_none() {
        return Ok(Err(Outcome::ApprovalNeeded(reasons.join(", and "))));
    }
    if changes.changes().any(|change| change.conflict.is_some()) {
        return Ok(Err(Outcome::Conflict("the host has changed the same paths".into())));
    }

    work.task.subject.commit(changes.mounts.iter().flat_map(|mount| {
        let files = mount.changes.iter().filter(|change| change.new.as_ref().is_some_and(|new| !new.is_folder()));
        files.map(|change| mount.store.host_path(&change.path))
    }))?;
    options.approver.iter().try_for_each(|approver| approval::record(work, "approve", &digest, approver))?;
    for mount in &changes.mounts {
        for change in mount.changes.iter().filter(|change| !change.implied) {
            let (path, hold) = (
                mount.store.host_path(&change.path),
                change.hold.map(|hold| format!("approved: {hold}")).unwrap_or_default(),
            );
            let action = match (&changes.tip, &change.new) {
                (Some(_), _) => "branch",
                (None, Some(_)) => "write",
                (None, None) => "delete",
            };
            work.record(Entry::new(Kind::Commit, action).at(&path, None).because(&hold).with_detail(&digest[..12]))?;
        }
    }
    Ok(Ok(receipt::sign(key, &work.grant.claims, changes, &options.message, approver.as_deref(), &evidence.read)))
}
