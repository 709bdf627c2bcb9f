//! The commands that take a step back: `snapshot`, `rollback`, `fork`, `undo` and `merge`.

use std::ffi::OsString;

use leasefs_proto::v1::{
    CommitOutcome, ForkRequest, ListSnapshotsRequest, Resolution, ResolveRequest, Snapshot, SnapshotRequest,
    UndoRequest,
};
use leasefs_schema::TaskName;
use serde_json::json;

use crate::args::{MergeArgs, Side, SnapshotArgs};
use crate::client::Client;
use crate::failure::{CONFLICT, Failure, Result};
use crate::output::style::{self, Stream, count, note, print};
use crate::output::tasks::{relative, timestamp};
use crate::output::{changes, json};
use crate::selection;

/// With an empty name, the automatic one before a run.
pub fn take(client: &mut Client, task: &str, name: &str) -> Result<Snapshot> {
    client.call(async |broker| broker.take_snapshot(SnapshotRequest { task: task.into(), name: name.into() }).await)
}

pub fn snapshot(client: &mut Client, args: SnapshotArgs) -> Result<()> {
    let task = selection::named_or_latest(client, args.task)?;
    match args.name.map(|name| name.to_string()) {
        Some(name) if args.delete => {
            client.call(async |broker| broker.delete_snapshot(SnapshotRequest { task, name }).await).map(drop)
        }
        Some(name) => {
            take(client, &task, &name).map(|_| note(&format!("`leasefs rollback {task} {name}` comes back here.\n")))
        }
        None => list(client, task, args.json),
    }
}

fn list(client: &mut Client, task: String, as_json: bool) -> Result<()> {
    let all =
        client.call(async |broker| broker.list_snapshots(ListSnapshotsRequest { task: task.clone() }).await)?.snapshots;
    match (as_json, all.is_empty()) {
        (true, _) => {
            json::print(&all.iter().map(|one| json!({ "name": one.name, "taken": timestamp(one.taken_ms) })).collect())?
        }
        (false, true) => note(&format!("No snapshots. Take one with `leasefs snapshot {task} NAME`.\n")),
        (false, false) => {
            print(&style::table(["SNAPSHOT", "TAKEN"], all.into_iter().map(|one| [one.name, relative(one.taken_ms)])))?
        }
    }
    Ok(())
}

fn way_back(task: &str, snapshot: &str) {
    note(&Stream::Stderr.paint(style::FAINT, &format!("`leasefs rollback {task} {snapshot}` takes this back.\n")));
}

pub fn roll_back(client: &mut Client, task: &str, name: &str) -> Result<()> {
    let before =
        client.call(async |broker| broker.rollback(SnapshotRequest { task: task.into(), name: name.into() }).await)?;
    note(&format!("Task {task} is back at {name}.\n"));
    way_back(task, &before.name);
    Ok(())
}

pub fn fork(client: &mut Client, task: &TaskName, new: &TaskName, from: Option<TaskName>) -> Result<()> {
    let snapshot = from.map(|name| name.to_string()).unwrap_or_default();
    client.call(async |broker| {
        broker.fork(ForkRequest { task: task.to_string(), name: new.to_string(), snapshot }).await
    })?;
    note(&format!("Task {new} has the work of {task}. Go on with `leasefs run --name {new} -- COMMAND`.\n"));
    Ok(())
}

pub fn undo(client: &mut Client, task: &str) -> Result<()> {
    let response = client.call(async |broker| broker.undo(UndoRequest { task: task.into() }).await)?;
    let mut set = response.changes.clone().unwrap_or_default();
    if response.outcome() == CommitOutcome::Committed {
        let headline = format!("Undid the last commit of task {task}, with {}.\n", changes::tally(&set));
        print(&(headline + &changes::summary(&set, Stream::Stdout)))?;
        note(
            &Stream::Stderr
                .paint(style::FAINT, &format!("The work is back in the task; `leasefs commit {task}` redoes it.\n")),
        );
        return Ok(());
    }
    set.changes.retain(|change| !change.conflict.is_empty());
    note(&changes::summary(&set, Stream::Stderr));
    Err(Failure::with_code(
        format!("nothing was undone: {}\nPut them back as the commit left them first.", response.reason),
        CONFLICT,
    ))
}

pub fn merge(client: &mut Client, args: &MergeArgs) -> Result<()> {
    let resolution = match (args.take, args.markers) {
        (Some(Side::Host), _) => Resolution::TakeHost,
        (Some(Side::Task), _) => Resolution::TakeTask,
        (None, true) => Resolution::MergeWithMarkers,
        (None, false) => Resolution::Merge,
    };
    resolve(client, args.task.as_str(), &args.paths, resolution)
}

pub fn resolve(client: &mut Client, task: &str, paths: &[OsString], resolution: Resolution) -> Result<()> {
    let request =
        ResolveRequest { selection: Some(selection::paths_of(client, task, paths)?), resolution: resolution.into() };
    let response = client.call(async |broker| broker.resolve(request).await)?;
    for resolved in &response.paths {
        let outcome = Stream::Stdout.paint(if resolved.settled { style::ADDED } else { style::BAD }, &resolved.outcome);
        print(&format!("  {}: {outcome}\n", changes::quoted_path(&resolved.mount, &resolved.path)))?;
    }
    if response.paths.is_empty() {
        note(&format!(
            "Task {task} has no {} there.\n",
            if resolution == Resolution::Discard { "change" } else { "conflict" }
        ));
    } else if !response.snapshot.is_empty() {
        way_back(task, &response.snapshot);
    }
    match response.paths.iter().filter(|resolved| !resolved.settled).count() {
        0 => Ok(()),
        left => Err(Failure::with_code(
            format!(
                "{} left\nFor each, `leasefs merge {task} PATH` takes --take host, --take task or --markers.",
                count(left, "conflict")
            ),
            CONFLICT,
        )),
    }
}
