//! The calls that show and commit a task's changes.

use std::io::Write;

use leasefs_proto::v1;
use leasefs_proto::v1::diff_response::Part;

use super::call::Call;
use super::messages::{self, selection};
use super::streams::Sink;
use crate::error::{Doing, Error, Result};
use crate::gate::{self, Binary, CommitOptions};

fn describing() -> String {
    "describe the changes".into()
}

pub fn get(call: &Call, request: v1::GetChangesRequest) -> Result<v1::ChangeSet> {
    let (name, selection) = selection(request.selection)?;
    let (start, digest) = messages::read_page_token(&request.page_token)?;
    let changes = call.with_work(&name, |work| gate::review(work, &selection))?;
    let end = if request.page_size == 0 { u64::MAX } else { start.saturating_add(request.page_size.into()) };
    let set = messages::page_of_changes(&changes, start..end, request.count_lines).doing(describing)?;
    if start > 0 && digest != set.digest {
        return Err(Error::Aborted(format!("task {name} has changed since the first page\nStart again from that.")));
    }
    Ok(set)
}

pub fn diff(call: &Call, request: v1::DiffRequest, sink: &Sink<v1::DiffResponse>) -> Result<()> {
    let (name, selection) = selection(request.selection)?;
    if selection.branch {
        return Err(Error::Invalid(
            "a branch has no patch here; list its paths, or read it with git once it has landed".into(),
        ));
    }
    let changes = call.with_work(&name, |work| gate::review(work, &selection))?;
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
    let digest = Some(request.digest).filter(|digest| !digest.is_empty());
    let options = CommitOptions { message: request.message, digest, approver };
    let evidence = call.gate.submit(call.with_work(&name, |work| call.gate.gather(work, &selection))?);
    let (outcome, changes) = call.with_work(&name, |work| call.gate.commit(work, &selection, &options, evidence))?;
    Ok(messages::commit(outcome, messages::change_set(&changes).doing(describing)?))
}
