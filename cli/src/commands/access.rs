//! Changing a task's access while it runs.

use std::ffi::OsString;
use std::time::Duration;

use leasefs_broker::StateFolder;
use leasefs_proto::v1::target::By;
use leasefs_proto::v1::{self, AmendRequest, Amendment, FreezeRequest, RenewRequest, RevokeRequest, Task, ThawRequest};

use crate::args::{NetworkArgs, Rights, Target};
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::output::style::{count, note, print};
use crate::output::tasks::one_line;
use crate::selection;

fn by(target: Target) -> Option<v1::Target> {
    let by = target
        .task
        .map(|task| By::Task(task.to_string()))
        .or(target.agent.map(By::Agent))
        .or(target.workflow.map(By::Workflow))
        .or(target.key.map(By::Key));
    Some(v1::Target { by: Some(by.unwrap_or(By::All(target.all))) })
}

/// Under `sudo` a command talks to root's broker, where finding nothing must not look like success.
fn summed_up(done: &str, tasks: &[Task], broker: &str) -> Result<String> {
    if tasks.is_empty() {
        return Err(Failure::new(format!(
            "nothing was {done}: no task of the broker at {broker} matches\nEach user has a broker. For another's, set LEASEFS_HOME to its state folder."
        )));
    }
    let named = |task: &Task| {
        if task.host.is_empty() { task.name.clone() } else { format!("{} on {}", task.name, one_line(&task.host)) }
    };
    let names: Vec<_> = tasks.iter().map(named).collect();
    Ok(format!("{} {done} by the broker at {broker}: {}", count(tasks.len(), "task"), names.join(", ")))
}

pub fn change(client: &mut Client, Rights { task, paths, network }: Rights, amendment: Amendment) -> Result<()> {
    amend(client, task.as_str(), amendment, &paths, network).map(drop)
}

/// Says whether there was anything to ask for.
pub fn amend(
    client: &mut Client,
    task: &str,
    amendment: Amendment,
    paths: &[OsString],
    network: NetworkArgs,
) -> Result<bool> {
    let NetworkArgs { host: allow, connect, publish, credential: credentials } = network;
    let network =
        Some(v1::Network { allow, credentials, connect, publish }).filter(|network| *network != Default::default());
    if paths.is_empty() && network.is_none() {
        return Ok(false);
    }
    let request = AmendRequest {
        selection: Some(selection::paths_of(client, task, paths)?),
        amendment: amendment.into(),
        network,
    };
    client.call(async |broker| broker.amend(request).await).map(|_| true)
}

pub fn renew(client: &mut Client, state: &StateFolder, target: Target) -> Result<()> {
    let tasks = client.call(async |broker| broker.renew(RenewRequest { target: by(target) }).await)?.tasks;
    report("renewed", &tasks, state)?;
    for task in tasks.iter().filter(|task| task.state() != v1::TaskState::Active) {
        note(&format!("Task {0} is still paused; `leasefs show {0}` says why.\n", task.name));
    }
    Ok(())
}

pub fn freeze(client: &mut Client, state: &StateFolder, target: Target) -> Result<()> {
    report(
        "frozen",
        &client.call(async |broker| broker.freeze(FreezeRequest { target: by(target) }).await)?.tasks,
        state,
    )
}

pub fn thaw(client: &mut Client, state: &StateFolder, target: Target) -> Result<()> {
    report("thawed", &client.call(async |broker| broker.thaw(ThawRequest { target: by(target) }).await)?.tasks, state)
}

fn report(done: &str, tasks: &[Task], state: &StateFolder) -> Result<()> {
    summed_up(done, tasks, &state.path().display().to_string()).map(|summary| note(&(summary + "\n")))
}

pub fn revoke(client: &mut Client, target: Target, quarantine: bool) -> Result<()> {
    let (key, request) = (target.key.clone(), RevokeRequest { target: by(target) });
    let response =
        client.call(
            async |broker| if quarantine { broker.quarantine(request).await } else { broker.revoke(request).await },
        )?;
    response.exports.iter().try_for_each(|folder| print(&format!("{folder}\n")))?;
    key.iter().for_each(|key| note(&format!("The broker at {} no longer trusts the key {key}.\n", response.broker)));
    if key.is_none() || !response.tasks.is_empty() {
        note(
            &(summed_up(if quarantine { "quarantined" } else { "revoked" }, &response.tasks, &response.broker)?
                + "\nThe work is kept; `leasefs diff TASK` shows it.\n"),
        );
    }
    if response.unstopped.is_empty() {
        Ok(())
    } else {
        Err(Failure::new(format!("not everything was stopped:\n{}", response.unstopped.join("\n"))))
    }
}

/// Renews the task's lease for as long as this process runs.
pub fn keep_renewing(state: &StateFolder, task: &Task) -> Result<()> {
    if task.lease_ms == 0 {
        return Ok(());
    }
    let (mut client, interval) = (Client::connect(state)?, Duration::from_millis(task.lease_ms / 3));
    let request = RenewRequest { target: Some(v1::Target { by: Some(By::Task(task.name.clone())) }) };
    std::thread::Builder::new().spawn(move || {
        loop {
            std::thread::sleep(interval);
            // If access has ended for good, the sandbox says so.
            client.call(async |broker| broker.renew(request.clone()).await).ok();
        }
    })?;
    Ok(())
}
