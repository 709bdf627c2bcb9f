//! `run`: gets into a task's sandbox, and runs one command there.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use leasefs_broker::StateFolder;
use leasefs_proto::v1::get_task_request::By;
use leasefs_proto::v1::{Amendment, Task};
use leasefs_sandbox::{Ending, Interrupt, Job, MountPoint, Sandbox, Spec};
use leasefs_schema::manifest::HOME;

use super::aftermath::{self, Finished};
use super::{access, snapshots, tasks};
use crate::args::RunArgs;
use crate::client::Client;
use crate::environment;
use crate::failure::{Failure, Result};
use crate::output::style::note;

pub fn run(state: &StateFolder, args: RunArgs) -> Result<u8> {
    state.check_is_ours()?;
    let started_ms = leasefs_broker::now_ms();
    let Entered { sandbox, task, is_new, is_call } = enter(state, &args)?;
    let rights = Path::new(leasefs_sandbox::NOTICE_FOLDER).join(leasefs_proto::RIGHTS_FILE);
    let directory = working_directory(&task);
    let (user, home) = (environment::user_name(), home_of(&task));
    let fixed: [(_, &OsStr); 6] = [
        ("HOME", home.as_ref()),
        ("USER", user.as_ref()),
        ("LOGNAME", user.as_ref()),
        ("PWD", directory.as_ref()),
        ("LEASEFS_RIGHTS", rights.as_ref()),
        ("LEASEFS_TASK", task.name.as_ref()),
    ];
    let job = Job {
        command: args.command.clone(),
        environment: environment::for_command(&fixed, &args.env),
        directory: directory.into(),
    };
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
fn enter(state: &StateFolder, args: &RunArgs) -> Result<Entered> {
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
        allow_reading(&mut client, name, args)?;
        let task = client.task(By::Task(name.clone()), false)?.task.unwrap_or_default();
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
    let launched = allow_reading(&mut client, &task.name, args)
        .and_then(|()| Ok(Sandbox::launch(&spec(state, &task, token), &door)?));
    if is_call {
        std::fs::remove_file(door).ok();
    }
    drop(turn);
    if launched.is_err() && is_new {
        tasks::discard_quietly(&mut client, &task.name).ok();
    }
    Ok(Entered { sandbox: launched?, task, is_new, is_call })
}

fn allow_reading(client: &mut Client, task: &str, args: &RunArgs) -> Result<()> {
    if args.read.is_empty() { Ok(()) } else { access::amend(client, task, Amendment::Read, &args.read) }
}

fn spec(state: &StateFolder, task: &Task, token: String) -> Spec {
    let stores = task.mounts.iter().filter(|mount| !mount.implicit).map(|mount| PathBuf::from(&mount.store));
    let real_home = environment::home().and_then(|home| home.canonicalize().ok());
    Spec {
        attach_socket: state.attach_socket(),
        token,
        mounts: task
            .mounts
            .iter()
            .map(|mount| MountPoint { name: mount.name.clone(), at: mount.at.clone().into() })
            .collect(),
        masked: stores.chain(real_home).chain([state.path().into()]).collect(),
        notice: task.notice.clone().into(),
        user_name: environment::user_name(),
        home: home_of(task),
    }
}

/// A manifest that mounts something at the home folder's path leaves no room for a private one.
fn home_of(task: &Task) -> PathBuf {
    task.mounts
        .iter()
        .find(|mount| mount.name == HOME)
        .map(|mount| mount.at.clone().into())
        .or_else(environment::home)
        .unwrap_or("/".into())
}

/// The current folder if the task has it, else the workspace's root.
fn working_directory(task: &Task) -> PathBuf {
    let here = std::env::current_dir().unwrap_or_default();
    let mounts = || task.mounts.iter().filter(|mount| !mount.implicit);
    let inside = mounts().find_map(|mount| Some(Path::new(&mount.at).join(here.strip_prefix(&mount.store).ok()?)));
    inside.or_else(|| mounts().next().map(|mount| mount.at.clone().into())).unwrap_or("/".into()).components().collect()
}
