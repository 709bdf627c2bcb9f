//! `grant`, `ls`, `show`, `clean` and `discard`.

use leasefs_proto::v1::get_task_request::By;
use leasefs_proto::v1::{DiscardRequest, GrantRequest, GrantResponse, ListTasksRequest, ListTasksResponse};
use leasefs_schema::TaskName;
use leasefs_schema::text::escape_text;

use crate::args::GrantSource;
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::input::read_manifest;
use crate::output::style::{Stream, note, print};
use crate::output::{changes, json, tasks};
use crate::selection;
use crate::{environment, toolchains};

/// A name that is in use for another project must not hand that project to this command.
pub fn check_is_this_projects(client: &mut Client, name: &TaskName) -> Result<()> {
    let task = client.task(By::Task(name.to_string()), false).ok().and_then(|response| response.task);
    let workspace = task.filter(|task| task.default_manifest).and_then(|task| task.mounts.into_iter().next());
    match workspace.filter(|workspace| !std::env::current_dir().is_ok_and(|here| here.starts_with(&workspace.store))) {
        Some(other) => Err(Failure::new(format!(
            "task {name} belongs to {}\nRun it from there, or use another task name.",
            other.store
        ))),
        None => Ok(()),
    }
}

pub fn grant(client: &mut Client, name: Option<&TaskName>, source: &GrantSource) -> Result<GrantResponse> {
    let request = GrantRequest {
        task: name.map(TaskName::to_string).unwrap_or_default(),
        manifest: source.manifest.as_deref().map(read_manifest).transpose()?,
        from_task: source.from.as_ref().map(TaskName::to_string).unwrap_or_default(),
        ..from_here()?
    };
    client.call(async |broker| broker.grant(request).await)
}

pub fn redeem(client: &mut Client, token: String) -> Result<GrantResponse> {
    // An empty token must not read as a request for a new task.
    let request = GrantRequest { token: token + "\n", ..from_here()? };
    client.call(async |broker| broker.grant(request).await)
}

/// What a grant needs to know of the user's folder, home and toolchains.
pub fn from_here() -> Result<GrantRequest> {
    let directory =
        std::env::current_dir().map_err(|error| Failure::new(format!("cannot find the current folder: {error}")))?;
    let not_text = |path: std::ffi::OsString| {
        Failure::new(format!("the path {} is not valid UTF-8\nRun this from its parent.", path.display()))
    };
    let home = environment::home();
    Ok(GrantRequest {
        directory: directory.into_os_string().into_string().map_err(not_text)?,
        git_config: environment::git_identity(),
        toolchains: home.as_deref().map(toolchains::find).unwrap_or_default(),
        home: home.and_then(|home| home.into_os_string().into_string().ok()).unwrap_or_default(),
        ..GrantRequest::default()
    })
}

pub fn print_token(client: &mut Client, name: &TaskName, source: &GrantSource) -> Result<()> {
    if source.manifest.is_none() {
        check_is_this_projects(client, name)?;
    }
    Ok(print(&format!("{}\n", grant(client, Some(name), source)?.token))?)
}

pub fn list(client: &mut Client, as_json: bool) -> Result<()> {
    let request = ListTasksRequest { fleet: true, ..Default::default() };
    let ListTasksResponse { tasks: all, incomplete, .. } =
        client.call(async |broker| broker.list_tasks(request).await)?;
    if !incomplete.is_empty() {
        note(&format!("leasefs: only this host's tasks are shown; {}\n", escape_text(incomplete.as_bytes())));
    }
    match (as_json, all.is_empty()) {
        (true, _) => json::print(&all.iter().map(json::task).collect())?,
        (false, true) => note("No tasks. Start one with `leasefs run --name NAME -- COMMAND`.\n"),
        (false, false) => print(&tasks::table(&all))?,
    }
    Ok(())
}

pub fn clean(client: &mut Client, dry_run: bool) -> Result<()> {
    // Delegates are younger than their parents, and have to go first.
    for task in client.tasks()?.into_iter().rev() {
        let request = DiscardRequest { task: task.name.clone(), only_if_finished: true, dry_run, ..Default::default() };
        match client.call(async |broker| broker.discard(request).await) {
            Ok(_) => print(&format!("{} {}\n", if dry_run { "would delete" } else { "deleted" }, task.name))?,
            Err(failure) if failure.is_broker_gone => return Err(failure),
            Err(reason) => note(&format!("kept {}: {}\n", task.name, reason.first_line())),
        }
    }
    Ok(())
}

pub fn show(client: &mut Client, task: Option<TaskName>, as_json: bool) -> Result<()> {
    let task = &*selection::named_or_latest(client, task)?;
    let response = client.task(By::Task(task.into()), true)?;
    let set = selection::changes(client, selection::whole(task), false)?;
    if as_json {
        return Ok(json::print(&json::details(&response, &set))?);
    }
    let digest = if set.changes.is_empty() { String::new() } else { set.digest.clone() };
    let details = tasks::details(&response, [("digest", digest), ("pending", changes::tally(&set))]);
    Ok(print(&(details + &changes::summary(&set, Stream::Stdout)))?)
}

pub fn discard(client: &mut Client, task: &str) -> Result<()> {
    discard_as(client, DiscardRequest { task: task.into(), ..Default::default() })
}

pub fn discard_as(client: &mut Client, request: DiscardRequest) -> Result<()> {
    client.discard(request).map(|report| note(&(report + "\n")))
}

pub fn discard_quietly(client: &mut Client, task: &str) -> Result<()> {
    client.discard(DiscardRequest { task: task.into(), ..Default::default() }).map(drop)
}
