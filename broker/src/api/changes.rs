//! The calls that show and commit a task's changes.

use std::io::Write;

use leasefs_proto::v1;
use leasefs_proto::v1::diff_response::Part;
use leasefs_schema::text::quote_path;
use leasefs_schema::{RelPath, TaskName};

use super::call::Call;
use super::messages::{self, given, selection};
use super::streams::Sink;
use crate::broker::task_name;
use crate::error::{Doing, Error, Result};
use crate::gate::resolve::{Resolved, Way};
use crate::gate::{self, Binary, ChangeSet, CommitOptions};

const MAX_HUNK_BYTES: usize = 3 << 20;

fn describing() -> String {
    "describe the changes".into()
}

fn review(call: &Call, selected: Option<v1::Selection>) -> Result<(TaskName, ChangeSet)> {
    let mut selected = selected.unwrap_or_default();
    let from = std::mem::take(&mut selected.from_snapshot);
    let to = if from.is_empty() { String::new() } else { std::mem::take(&mut selected.to_snapshot) };
    let (name, selection) = selection(Some(selected))?;
    let changes = call.with_work(&name, |work| match given(&from) {
        Some(_) if selection.branch => Err(Error::Invalid("a branch cannot be compared with a snapshot".into())),
        Some(from) => gate::changes_between(work, from, given(&to), &selection),
        None => gate::review(work, &selection),
    })?;
    Ok((name, changes))
}

pub fn get(call: &Call, request: v1::GetChangesRequest) -> Result<v1::ChangeSet> {
    let (start, digest) = messages::read_page_token(&request.page_token)?;
    let (name, changes) = review(call, request.selection)?;
    let end = if request.page_size == 0 { u64::MAX } else { start.saturating_add(request.page_size.into()) };
    let set = messages::page_of_changes(&changes, start..end, request.count_lines).doing(describing)?;
    if start > 0 && digest != set.digest {
        return Err(Error::Aborted(format!("task {name} has changed since the first page\nStart again from that.")));
    }
    if request.keep {
        call.gate.shown.keep(&call.task(&name)?.id, &set.digest, changes);
    }
    Ok(set)
}

pub fn inspect(call: &Call, request: v1::InspectRequest) -> Result<v1::InspectResponse> {
    let kept = call.gate.shown.get(&call.task(&task_name(&request.task)?)?.id, &request.digest);
    let set = kept.ok_or_else(|| Error::Aborted("that change set is no longer kept\nGet the changes again.".into()))?;
    let inspect = |wanted: &v1::Change| {
        let mount = set.mounts.iter().find(|mount| mount.label == wanted.mount);
        let found = mount.and_then(|mount| Some((mount, mount.change(&RelPath::new(&wanted.path).ok()?)?)));
        let (mount, change) =
            found.ok_or_else(|| Error::NotFound(format!("that change set has no {}", quote_path(&wanted.path))))?;
        let mut hunks = Vec::new();
        let lines = gate::inspect(mount, change, request.with_hunks.then_some(&mut hunks)).doing(describing)?;
        let cut = hunks.len() > MAX_HUNK_BYTES;
        hunks.truncate(MAX_HUNK_BYTES);
        Ok(v1::Inspection { lines: lines.map(|(added, removed)| v1::LineCounts { added, removed }), hunks, cut })
    };
    Ok(v1::InspectResponse { inspections: request.changes.iter().map(inspect).collect::<Result<_>>()? })
}

pub fn diff(call: &Call, request: v1::DiffRequest, sink: &Sink<v1::DiffResponse>) -> Result<()> {
    if request.selection.as_ref().is_some_and(|selection| selection.branch) {
        return Err(Error::Invalid(
            "a branch has no patch here; list its paths, or read it with git once it has landed".into(),
        ));
    }
    let (_, changes) = review(call, request.selection)?;
    let mut patch = sink.writer(|chunk| v1::DiffResponse { part: Some(Part::Patch(chunk)) });
    let binary = if request.omit_binary { Binary::Omitted } else { Binary::Encoded };
    gate::write_patch(&changes, binary, &mut patch).and_then(|()| patch.flush()).doing(|| "write the patch".into())?;
    messages::change_set(&changes)
        .and_then(|changes| sink.send(v1::DiffResponse { part: Some(Part::Changes(changes)) }))
        .doing(describing)
}

pub fn commit(call: &Call, request: v1::CommitRequest) -> Result<v1::CommitResponse> {
    let approver = request.approve.then(|| call.person("approve").map(str::to_owned)).transpose()?;
    let (name, selection) = selection(request.selection)?;
    let digest = given(&request.digest).map(str::to_owned);
    let options = CommitOptions { message: request.message, digest, approver };
    call.task(&name)?.progress.start(0, 0);
    let evidence = call.gate.submit(call.with_work(&name, |work| call.gate.gather(work, &selection))?);
    let (outcome, changes) = call.with_work(&name, |work| call.gate.commit(work, &selection, &options, evidence))?;
    Ok(messages::commit(outcome, messages::change_set(&changes).doing(describing)?))
}

pub fn undo(call: &Call, request: v1::UndoRequest) -> Result<v1::CommitResponse> {
    let person = call.person("undo a commit")?;
    let (outcome, changes) = call.with_work(&task_name(&request.task)?, |work| call.gate.undo(work, person))?;
    Ok(messages::commit(outcome, messages::change_set(&changes).doing(describing)?))
}

pub fn resolve(call: &Call, request: v1::ResolveRequest) -> Result<v1::ResolveResponse> {
    let way = match request.resolution() {
        v1::Resolution::Merge => Way::Merge,
        v1::Resolution::MergeWithMarkers => Way::MergeWithMarkers,
        v1::Resolution::TakeTask => Way::TakeTask,
        v1::Resolution::TakeHost => Way::TakeHost,
        v1::Resolution::Discard => Way::Discard,
        v1::Resolution::Unspecified => return Err(Error::Invalid("say how to resolve the changes".into())),
    };
    let (name, selection) = selection(request.selection)?;
    let (resolved, snapshot) = call.with_work(&name, |work| gate::resolve::resolve(work, &selection, way))?;
    let message = |Resolved { mount, path, outcome }| v1::Resolved {
        mount,
        path: path.as_bytes().into(),
        settled: outcome.is_ok(),
        outcome: outcome.unwrap_or_else(|reason| reason),
    };
    Ok(v1::ResolveResponse {
        paths: resolved.into_iter().map(message).collect(),
        snapshot: snapshot.unwrap_or_default(),
    })
}
