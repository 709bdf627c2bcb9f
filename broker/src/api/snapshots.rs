//! The calls that take, list, delete and return to snapshots.

use leasefs_proto::v1::{self, SnapshotRequest};

use super::call::Call;
use crate::broker::task_name;
use crate::error::Result;
use crate::gate::doubts;
use crate::snapshots::{self, Snapshot};

fn message(snapshot: Snapshot) -> v1::Snapshot {
    v1::Snapshot { name: snapshot.name, taken_ms: snapshot.taken_ms }
}

pub fn take(call: &Call, request: SnapshotRequest) -> Result<v1::Snapshot> {
    call.with_work(&task_name(&request.task)?, |work| match request.name.as_str() {
        "" => snapshots::take_expendable(work, "run"),
        name => snapshots::take(work, &task_name(name)?),
    })
    .map(message)
}

pub fn list(call: &Call, request: v1::ListSnapshotsRequest) -> Result<v1::ListSnapshotsResponse> {
    let all = call.with_work(&task_name(&request.task)?, |work| snapshots::list(work))?;
    Ok(v1::ListSnapshotsResponse { snapshots: all.into_iter().map(message).collect() })
}

pub fn delete(call: &Call, request: SnapshotRequest) -> Result<v1::DeleteSnapshotResponse> {
    call.with_work(&task_name(&request.task)?, |work| {
        work.task.check_is_not_evidence().and_then(|()| snapshots::delete(work, &request.name))
    })?;
    Ok(v1::DeleteSnapshotResponse {})
}

pub fn roll_back(call: &Call, request: SnapshotRequest) -> Result<v1::Snapshot> {
    call.with_work(&task_name(&request.task)?, |work| {
        let before = snapshots::roll_back(work, &request.name)?;
        doubts::forget(work, |_| true).map(|()| message(before))
    })
}
