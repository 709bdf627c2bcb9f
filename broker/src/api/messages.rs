//! Between the broker's own types and the API's messages.

use std::collections::BTreeSet;
use std::io;
use std::num::NonZeroU16;
use std::ops::Range;

use leasefs_proto::v1;
use leasefs_schema::pattern::Pattern;
use leasefs_schema::{Mount, TaskName};

use crate::asks::Ask;
use crate::broker::{Acted, task_name};
use crate::database::{Receipt, TaskRow};
use crate::error::{Error, Result};
use crate::gate::{Change, ChangeSet, MountChanges, Outcome, Selection, count_lines};
use crate::lease::Ended;
use crate::task::Task;

pub fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn selection(selection: Option<v1::Selection>) -> Result<(TaskName, Selection)> {
    let v1::Selection { task, paths, branch, within_digest, from_snapshot, to_snapshot } =
        selection.unwrap_or_default();
    if !from_snapshot.is_empty() || !to_snapshot.is_empty() {
        return Err(Error::Invalid("snapshots can only be compared, and that starts with `from_snapshot`".into()));
    }
    if branch && !within_digest.is_empty() {
        return Err(Error::Invalid("a branch is taken whole; give its `digest` in place of `within_digest`".into()));
    }
    Ok((task_name(&task)?, Selection { paths, branch, within: given(&within_digest).map(str::to_owned) }))
}

pub fn page_token(number: u64, text: &str) -> String {
    format!("{number}:{text}")
}

pub fn read_page_token(token: &str) -> Result<(u64, &str)> {
    let read = token.split_once(':').and_then(|(number, text)| Some((number.parse().ok()?, text)));
    let unknown = || Error::Invalid("that is no page token\nUse the last page's `next_page_token`, or none.".into());
    if token.is_empty() { Ok((0, "")) } else { read.ok_or_else(unknown) }
}

pub fn usage(task: &Task) -> v1::Usage {
    let meter = task.meter();
    let (used, limit) = (meter.used(), meter.limit);
    v1::Usage { bytes: used.bytes, max_bytes: limit.bytes, files: used.files, max_files: limit.files }
}

pub fn damaged_task(row: TaskRow) -> v1::Task {
    v1::Task {
        name: row.name.to_string(),
        state: v1::TaskState::Damaged.into(),
        created_ms: row.created_ms,
        expires_ms: row.terms.expiry.wall_ms(),
        ..Default::default()
    }
}

pub fn task(task: &Task) -> v1::Task {
    let grant = task.grant();
    let manifest = &grant.claims.manifest;
    let state = match task.lease.check() {
        _ if task.subject.is_quarantined() => v1::TaskState::Quarantined,
        Ok(()) => v1::TaskState::Active,
        Err(Ended::Expired { .. }) => v1::TaskState::Expired,
        Err(Ended::CutOff) => v1::TaskState::CutOff,
        Err(Ended::Lapsed) => v1::TaskState::Lapsed,
        Err(Ended::Frozen) => v1::TaskState::Frozen,
        Err(Ended::Revoked) => v1::TaskState::Revoked,
    };
    let mounts = manifest.mounts.iter().map(|mount| v1::Mount {
        name: mount.name.clone(),
        store: mount.store.clone(),
        at: mount.at.clone(),
        implicit: mount.is_implicit(),
        remote: mount.remote.clone(),
        prefix: mount.prefix.clone(),
        r#ref: mount.reference.clone(),
        branch: mount.branch.clone(),
        ..Default::default()
    });
    let ([[files, bytes], [total_files, total_bytes]], mounted) = (task.progress.read(), task.is_mounted());
    let (network, sandbox) = (&manifest.network, &manifest.sandbox);
    let ports = |ports: &BTreeSet<NonZeroU16>| ports.iter().map(|port| port.get().into()).collect();
    v1::Task {
        network: Some(v1::Network {
            allow: network.allow.iter().cloned().map(Into::into).collect(),
            credentials: network.credentials.iter().cloned().collect(),
            connect: ports(&network.connect),
            publish: ports(&network.publish),
        }),
        sandbox: Some(v1::SandboxLimits {
            limits_programs: sandbox.programs.is_some(),
            programs: sandbox.programs.iter().flatten().cloned().collect(),
            env: sandbox.env.iter().cloned().collect(),
            processes: sandbox.processes.map_or(0, Into::into),
            memory: sandbox.memory.map_or(0, |memory| memory.0.max(1)),
        }),
        placeholders: network.credentials.iter().filter_map(|name| task.credential(name)?.variable.clone()).collect(),
        labels: task.subject.labels(),
        restrictions: task.subject.restrictions(),
        usage: mounted.then(|| usage(task)),
        progress: Some(v1::Progress { files, total_files, bytes, total_bytes }),
        notice: task.notice.folder.display().to_string(),
        name: task.name.to_string(),
        host: task.host.clone(),
        agent: manifest.agent.clone(),
        intent: manifest.intent.clone(),
        state: state.into(),
        mounted,
        created_ms: grant.row.created_ms,
        expires_ms: task.lease.terms().expiry.wall_ms(),
        granted_ms: grant.claims.issued_ms,
        parent: task.parent.as_ref().map(|parent| parent.name.to_string()).unwrap_or_default(),
        issuer: grant.row.issuer.clone().unwrap_or_default(),
        mounts: mounts.collect(),
        default_manifest: grant.row.default_manifest,
        workflow: manifest.workflow.clone(),
        lease_ms: manifest.lease.map_or(0, |lease| lease.0.as_millis() as u64),
        lapses_ms: task.lease.terms().lapse.map_or(0, |lapse| lapse.wall_ms()),
    }
}

pub fn add_hiding(message: &mut v1::Mount, mount: &Mount) {
    let text = |pattern: &Pattern| pattern.as_str().to_owned();
    // One layer's exceptions would lift another's rules.
    let outer = mount.within.iter().flat_map(|layer| &layer.hide).filter(|pattern| !pattern.is_exception());
    message.hide = mount.hide.iter().chain(outer).map(text).collect();
    message.unhide = mount.unhide.iter().map(text).collect();
    message.withdrawn = mount.layers().flat_map(|layer| &layer.withdrawn).map(text).collect();
}

pub fn report(Acted { tasks, faults, exports, .. }: Acted) -> v1::RevokeResponse {
    v1::RevokeResponse {
        tasks: tasks.iter().map(|acted_on| task(acted_on)).collect(),
        unstopped: faults,
        exports: exports.iter().map(|folder| folder.display().to_string()).collect(),
        broker: String::new(),
    }
}

pub fn asks(task: &Task) -> Vec<v1::Ask> {
    let message = |Ask { path, pid, asked_ms }| v1::Ask {
        task: task.name.to_string(),
        path: path.into_os_string().into_encoded_bytes(),
        pid,
        asked_ms,
    };
    task.asks.list().into_iter().map(message).collect()
}

pub fn receipt(Receipt { digest, message, committed_ms, envelope, .. }: Receipt) -> v1::Receipt {
    v1::Receipt { digest, message, committed_ms, envelope }
}

pub fn change_set(set: &ChangeSet) -> io::Result<v1::ChangeSet> {
    page_of_changes(set, 0..u64::MAX, false)
}

pub fn page_of_changes(set: &ChangeSet, page: Range<u64>, with_lines: bool) -> io::Result<v1::ChangeSet> {
    let mut number = 0;
    let mut message = v1::ChangeSet {
        digest: set.digest(),
        unlanded: set.unlanded.clone(),
        notes: set.notes.clone(),
        tip: set.tip.clone().unwrap_or_default(),
        ..Default::default()
    };
    for mount in &set.mounts {
        for listed in mount.changes.iter().filter(|change| !change.implied) {
            if page.contains(&number) {
                message.changes.push(change(mount, listed, with_lines && set.tip.is_none())?);
            }
            number += 1;
        }
        message.left_out.extend(mount.left_out.iter().map(|((path, reason), counts)| v1::LeftOut {
            mount: mount.label.clone(),
            path: path.as_bytes().into(),
            reason: reason.to_string(),
            written: counts.written,
            deleted: counts.deleted,
            is_by_product: reason.is_by_product(),
            is_work: reason.is_work(),
        }));
    }
    if number > page.end {
        message.next_page_token = page_token(page.end, &message.digest);
    }
    Ok(message)
}

fn change(mount: &MountChanges, change: &Change, with_lines: bool) -> io::Result<v1::Change> {
    // As in git, a file that gives way to a folder is deleted, and one that takes a folder's place is added.
    let kind = match (&change.old, &change.new) {
        (None, _) => v1::ChangeKind::Added,
        (_, None) => v1::ChangeKind::Deleted,
        (Some(old), Some(new)) if old.is_same_type(new) => v1::ChangeKind::Modified,
        (Some(old), _) if old.is_folder() => v1::ChangeKind::Added,
        (_, Some(new)) if new.is_folder() => v1::ChangeKind::Deleted,
        _ => v1::ChangeKind::TypeChanged,
    };
    let lines = if with_lines { count_lines(mount, change)? } else { None };
    Ok(v1::Change {
        mount: mount.label.clone(),
        path: change.path.as_bytes().into(),
        kind: kind.into(),
        landed: change.has_landed,
        renamed_from: change.renamed_from.as_ref().map_or(Vec::new(), |from| from.as_bytes().into()),
        old_mode: change.old.as_ref().map_or(0, |old| old.mode),
        new_mode: change.new.as_ref().map_or(0, |new| new.mode),
        held: change.hold.map(|hold| hold.to_string()).unwrap_or_default(),
        conflict: change.conflict.map(|conflict| conflict.to_string()).unwrap_or_default(),
        lines: lines.map(|(added, removed)| v1::LineCounts { added, removed }),
    })
}

pub fn commit(outcome: Outcome, changes: v1::ChangeSet) -> v1::CommitResponse {
    let (outcome, reason, signed) = match outcome {
        Outcome::Committed(signed) => (v1::CommitOutcome::Committed, String::new(), Some(receipt(signed))),
        Outcome::NothingToCommit => (v1::CommitOutcome::NothingToCommit, String::new(), None),
        Outcome::ApprovalNeeded(reason) => (v1::CommitOutcome::ApprovalNeeded, reason, None),
        Outcome::Conflict(reason) => (v1::CommitOutcome::Conflict, reason, None),
    };
    v1::CommitResponse { outcome: outcome.into(), changes: Some(changes), reason, receipt: signed }
}
