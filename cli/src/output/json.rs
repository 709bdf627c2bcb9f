//! The `--json` forms. Programs rely on these names.

use std::io;

use leasefs_proto::v1::{
    Ask, Change, ChangeSet, CommitOutcome, CommitResponse, GetTaskResponse, HeldCommit, LeftOut, Network, Receipt, Task,
};
use leasefs_schema::text::is_deceptive;
use serde_json::{Value, json};

use super::{changes, style, tasks};

pub fn print(value: &Value) -> io::Result<()> {
    print_text(&format!("{value:#}\n"))
}

/// JSON allows some characters that a terminal acts on, so those are written as escapes too.
pub fn print_text(json: &str) -> io::Result<()> {
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && is_deceptive(c) {
            text.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            text.push(c);
        }
    }
    style::print(&text)
}

pub fn text_or_null(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

/// A path that is not UTF-8 also gets its exact bytes.
fn with_path(mut object: Value, mount: &str, path: &[u8]) -> Value {
    object["mount"] = text_or_null(mount).into();
    object["path"] = String::from_utf8_lossy(path).into();
    if str::from_utf8(path).is_err() {
        object["path_bytes"] = path.into();
    }
    object
}

pub fn task(task: &Task) -> Value {
    let mounts = task.mounts.iter().filter(|mount| !mount.implicit);
    let Network { allow, credentials, connect, publish } = task.network.clone().unwrap_or_default();
    json!({
        "network": { "allow": allow, "credentials": credentials, "connect": connect, "publish": publish },
        "labels": task.labels,
        "restrictions": task.restrictions,
        "name": task.name,
        "host": text_or_null(&task.host),
        "state": tasks::state(task),
        "mounted": task.mounted,
        "agent": text_or_null(&task.agent),
        "notice": task.notice,
        "parent": text_or_null(&task.parent),
        "issuer": text_or_null(&task.issuer),
        "workflow": text_or_null(&task.workflow),
        "lapses": (task.lapses_ms > 0).then(|| tasks::timestamp(task.lapses_ms)),
        "intent": text_or_null(&task.intent),
        "created": tasks::timestamp(task.created_ms),
        "expires": tasks::timestamp(task.expires_ms),
        "mounts": mounts.map(|mount| json!({ "name": mount.name, "store": mount.store, "at": mount.at })).collect::<Value>(),
    })
}

pub fn ask(ask: &Ask) -> Value {
    with_path(json!({ "task": ask.task, "pid": ask.pid, "asked": tasks::timestamp(ask.asked_ms) }), "", &ask.path)
}

pub fn held(held: &HeldCommit) -> Value {
    json!({ "task": held.task, "digest": held.digest, "reason": held.reason, "asked": tasks::timestamp(held.asked_ms) })
}

pub fn details(response: &GetTaskResponse, changes: &ChangeSet) -> Value {
    let usage = response.usage.unwrap_or_default();
    let mut object = change_set(changes);
    object
        .as_object_mut()
        .into_iter()
        .zip(response.task.as_ref().map(task))
        .for_each(|(object, task)| object.extend(task.as_object().cloned().unwrap_or_default()));
    object["usage"] = json!({ "bytes": usage.bytes, "max_bytes": usage.max_bytes, "files": usage.files, "max_files": usage.max_files });
    object["receipts"] = response.receipts.iter().map(receipt).collect();
    object
}

pub fn change_set(set: &ChangeSet) -> Value {
    let change = |change: &Change| {
        let mode = |mode: u32| (mode != 0).then(|| format!("{mode:06o}"));
        let object = json!({
            "status": changes::letter(change),
            "old_mode": mode(change.old_mode),
            "new_mode": mode(change.new_mode),
            "renamed_from": text_or_null(&String::from_utf8_lossy(&change.renamed_from)),
            "landed": change.landed,
            "held": text_or_null(&change.held),
            "conflict": text_or_null(&change.conflict),
            "lines": change.lines.map(|lines| json!({ "added": lines.added, "removed": lines.removed })),
        });
        with_path(object, &change.mount, &change.path)
    };
    let left_out = |entry: &LeftOut| {
        with_path(
            json!({ "reason": entry.reason, "written": entry.written, "deleted": entry.deleted }),
            &entry.mount,
            &entry.path,
        )
    };
    json!({
        "digest": set.digest,
        "changes": set.changes.iter().map(change).collect::<Value>(),
        "left_out": set.left_out.iter().map(left_out).collect::<Value>(),
        "unlanded": set.unlanded,
        "notes": set.notes,
        "tip": text_or_null(&set.tip),
    })
}

fn receipt(receipt: &Receipt) -> Value {
    json!({
        "digest": receipt.digest,
        "message": text_or_null(&receipt.message),
        "committed": tasks::timestamp(receipt.committed_ms),
        "envelope": serde_json::from_str::<Value>(&receipt.envelope).ok(),
    })
}

pub fn commit(response: &CommitResponse) -> Value {
    let mut object = change_set(&response.changes.clone().unwrap_or_default());
    object["outcome"] = match response.outcome() {
        CommitOutcome::Committed => "committed",
        CommitOutcome::NothingToCommit => "nothing to commit",
        CommitOutcome::ApprovalNeeded => "approval needed",
        CommitOutcome::Conflict | CommitOutcome::Unspecified => "conflict",
    }
    .into();
    object["receipt"] = response.receipt.as_ref().map(receipt).into();
    object
}
