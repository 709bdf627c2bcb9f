//! Works out which task and which paths a command is about.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use leasefs_proto::v1::get_task_request::By;
use leasefs_proto::v1::{ChangeSet, GetChangesRequest, Selection};
use leasefs_schema::TaskName;

use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::output::style::{self, Stream, note};

pub fn whole(task: &str) -> Selection {
    Selection { task: task.into(), ..Selection::default() }
}

/// As with git, paths are relative to the current folder if that is inside the task's files.
pub fn paths_of(client: &mut Client, task: &str, paths: &[OsString]) -> Result<Selection> {
    let mut selection = whole(task);
    if paths.is_empty() {
        return Ok(selection);
    }
    let mounts = client.task(By::Task(selection.task.clone()), false)?.task.unwrap_or_default().mounts;
    let here = std::env::current_dir()
        .ok()
        .filter(|here| mounts.iter().any(|mount| !mount.implicit && here.starts_with(&mount.store)));
    for path in paths {
        if path.is_empty() {
            return Err(Failure::new(
                "an empty path selects nothing\nName a file or folder, or `.` for all of this one.",
            ));
        }
        let names_mount = mounts.iter().any(|mount| path.as_bytes().starts_with(format!("{}:", mount.name).as_bytes()));
        selection.paths.push(
            here.as_ref().filter(|_| !names_mount).map_or(path.clone(), |here| here.join(path).into()).into_vec(),
        );
    }
    Ok(selection)
}

pub fn changes(client: &mut Client, selection: Selection, count_lines: bool) -> Result<ChangeSet> {
    client.call(async |broker| {
        broker.get_changes(GetChangesRequest { selection: Some(selection), count_lines, ..Default::default() }).await
    })
}

/// For commands that only read: the task that was last run on this folder's files.
pub fn named_or_latest(client: &mut Client, task: Option<TaskName>) -> Result<String> {
    if let Some(task) = task {
        return Ok(task.to_string());
    }
    let (here, mut tasks) = (std::env::current_dir()?, client.tasks()?);
    tasks.retain(|task| task.mounts.first().is_some_and(|workspace| here.starts_with(&workspace.store)));
    let latest = tasks.into_iter().max_by_key(|task| task.granted_ms);
    let latest =
        latest.ok_or_else(|| Failure::new("this folder has no task\nName one; `leasefs ls` lists them."))?.name;
    note(&Stream::Stderr.paint(style::FAINT, &format!("task {latest}\n")));
    Ok(latest)
}

/// The record and the labels name real paths. The file itself may be a symlink, or gone.
pub fn host_path(path: &Path) -> Result<PathBuf> {
    if path.to_string_lossy().contains("://") {
        return Ok(path.into());
    }
    let path = std::path::absolute(path)?;
    let mut folders = path.ancestors().skip(usize::from(!path.is_dir()));
    Ok(folders
        .find_map(|folder| Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?)))
        .unwrap_or(path))
}
