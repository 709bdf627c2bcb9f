//! `run`: gets into a task's sandbox, and runs one command there.

use std::path::Path;

use leasefs_broker::StateFolder;
use leasefs_proto::v1::get_task_request::By;
use leasefs_proto::v1::{Amendment, LendCredentialRequest, Task, TaskState};
use leasefs_sandbox::{Ending, Interrupt, Job, Sandbox};

use super::aftermath::{self, Finished};
use super::{access, launch, snapshots, tasks};
use crate::args::RunArgs;
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::output::style::note;
use crate::profiles::{self, Outfit};

pub fn run(state: &StateFolder, args: RunArgs) -> Result<u8> {
    state.check_is_ours()?;
    let started_ms = leasefs_broker::now_ms();
    let seccomp = args.seccomp.as_deref().map(read_profile).transpose()?;
    let mut outfit = Outfit::default();
    args.profile.iter().try_for_each(|profile| profile.needs().add_to(&mut outfit))?;
    let Entered { sandbox, task, is_new, is_call } = enter(state, &args, &mut outfit)?;
    let job = Job { seccomp, ..launch::job(&task, &args, outfit) };
    // With a token, the lease is its orchestrator's to renew.
    if args.token_file.is_none() {
        access::keep_renewing(state, &task)?;
    }
    let not_started = match sandbox.run(job, |news| note(&format!("leasefs: {news}\n"))) {
        Ok(Ending::Exited { code, others_remain, interrupt }) => {
            let finished =
                Finished { task: &task.name, is_new, code, others_remain, was_interrupted: interrupt.is_some() };
            let mut client = Client::connect(state)?;
            aftermath::list_refusals(&mut client, &task, started_ms)?;
            let code = if is_call { code } else { aftermath::conclude(state, client, &args, finished)? };
            interrupt.into_iter().for_each(Interrupt::pass_on);
            return Ok(code);
        }
        Ok(Ending::Cut { reason }) => {
            return Err(Failure::new(format!("the command in task {} was ended: {reason}", task.name)));
        }
        Ok(Ending::NotStarted { code, reason }) => Failure::with_code(reason, code),
        Err(error) => return Err(error.into()),
    };
    if is_new && (args.name.is_none() || args.rm) {
        tasks::discard_quietly(&mut Client::connect(state)?, &task.name)?;
    }
    Err(not_started)
}

struct Entered {
    sandbox: Sandbox,
    task: Task,
    is_new: bool,
    is_call: bool,
}

/// Joins the task's sandbox if it is live, else starts one.
fn enter(state: &StateFolder, args: &RunArgs, outfit: &mut Outfit) -> Result<Entered> {
    let mut client = Client::connect(state)?;
    let token = args.token_file.as_deref().map(leasefs_fuse_client::read_token).transpose()?;
    let redeemed = token.clone().map(|token| tasks::redeem(&mut client, token)).transpose()?;
    let is_call = redeemed.as_ref().is_some_and(|response| response.call);
    if is_call && (args.commit || args.rm) {
        return Err(Failure::new(
            "the token is for one call, which cannot commit or discard its task\nLeave --commit and --rm out.",
        ));
    }
    let granted = redeemed.and_then(|response| response.task);
    let name = granted.as_ref().map(|task| task.name.clone()).or(args.name.as_ref().map(ToString::to_string));
    if let Some((asked, name)) = args.name.as_ref().zip(name.as_ref()).filter(|(asked, name)| asked.as_str() != *name) {
        return Err(Failure::new(format!("the token is for task {name}, not {asked}\nLeave --name out.")));
    }

    if let Some(name) = args.name.as_ref().filter(|_| token.is_none() && args.source.manifest.is_none()) {
        tasks::check_is_this_projects(&mut client, name)?;
    }

    let known = name.clone().and_then(|name| client.task(By::Task(name), false).ok()?.task);
    if let Some(paused) = known.filter(|task| task.mounted && task.state() != TaskState::Active) {
        note(&format!("leasefs: task {0} is paused; `leasefs show {0}` says why\n", paused.name));
    }
    // Of two runs that start together, one launches and the other joins.
    let turn = name.as_ref().map(|name| state.sandbox_turn(name)).transpose()?;
    // A call must not join a sandbox that has more rights than it, and nothing joins a call's.
    if let Some(name) = name.as_ref().filter(|_| !is_call)
        && let Some(sandbox) = Sandbox::join(&state.sandbox_door(name)?)
    {
        if args.source.manifest.is_some() || args.source.from.is_some() {
            return Err(Failure::new(format!(
                "task {name} is running under the rules that it started with\nLeave --manifest and --from out to join it."
            )));
        }
        let task = client.task(By::Task(name.clone()), false)?.task.unwrap_or_default();
        let task = equip(&mut client, &task, args, outfit)?;
        return Ok(Entered { sandbox, task, is_new: false, is_call });
    }
    let (task, token, is_new) = match granted.zip(token) {
        Some((task, token)) => (task, token, false),
        None => tasks::grant(&mut client, args.name.as_ref(), &args.source)
            .map(|grant| (grant.task.unwrap_or_default(), grant.token, grant.created))?,
    };
    if !is_new && let Err(failure) = snapshots::take(&mut client, &task.name, "") {
        note(&format!("leasefs: this run cannot be rolled back: {}\n", failure.first_line()));
    }
    let door =
        state.sandbox_door(&if is_call { format!("-{}", leasefs_broker::random_hex()) } else { task.name.clone() })?;
    let launched = equip(&mut client, &task, args, outfit)
        .and_then(|task| Ok((Sandbox::launch(&launch::spec(state, &task, token), &door)?, task)));
    if is_call {
        std::fs::remove_file(door).ok();
    }
    drop(turn);
    if launched.is_err() && is_new {
        tasks::discard_quietly(&mut client, &task.name).ok();
    }
    launched.map(|(sandbox, task)| Entered { sandbox, task, is_new, is_call })
}

/// Gives the task what the options and profiles ask for, and lends it their credentials.
fn equip(client: &mut Client, task: &Task, args: &RunArgs, outfit: &mut Outfit) -> Result<Task> {
    let mut network = args.network.clone();
    for needs in args.profile.iter().map(|profile| profile.needs()) {
        network.host.extend(needs.hosts.iter().map(ToString::to_string));
        network.credential.extend(needs.has_login().then(|| needs.name.into()));
    }
    let task = match access::amend(client, &task.name, Amendment::Read, &args.read, network)? {
        true => client.task(By::Task(task.name.clone()), false)?.task.unwrap_or_default(),
        false => task.clone(),
    };
    let named = task.network.as_ref().map_or(&[][..], |network| &network.credentials);
    // An orchestrator lends its own, and its token gets none of the user's.
    for needs in profiles::named_by(named).filter(|_| args.token_file.is_none()) {
        if outfit.credentials.iter().all(|lent| lent.name != needs.name)
            && let Err(failure) = needs.add_to(outfit)
        {
            note(&format!("leasefs: {}\n", failure.first_line()));
        }
    }
    for credential in outfit.credentials.drain(..) {
        let unless_configured = args.profile.iter().all(|profile| profile.needs().name != credential.name);
        let request =
            LendCredentialRequest { task: task.name.clone(), unless_configured, for_one_run: true, ..credential };
        client.call(async |broker| broker.lend_credential(request).await)?;
    }
    Ok(task)
}

fn read_profile(file: &Path) -> Result<String> {
    let text = std::fs::read_to_string(file).and_then(|text| leasefs_sandbox::check_profile(&text).map(|()| text));
    text.map_err(|error| Failure::new(format!("cannot use {} as a seccomp profile: {error}", file.display())))
}
