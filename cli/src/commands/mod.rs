//! One module for each group of commands.

mod access;
mod aftermath;
mod approvals;
mod audit;
mod broker;
mod doctor;
mod labels;
mod launch;
mod manifests;
mod manual;
mod review;
mod run;
mod signing;
mod snapshots;
mod stores;
mod tasks;

use leasefs_proto::v1::{Amendment, DiscardRequest, Resolution};

use crate::args::{AnswerSubject, Command, KeyCommand, StoreCommand};
use crate::client::{Client, connect_or_start, state_folder};
use crate::failure::Result;

/// Returns the exit code.
pub fn dispatch(command: Command) -> Result<u8> {
    // Some commands run where there is no broker and no state folder.
    let state = state_folder;
    let client = || Client::connect(&state()?);
    match command {
        Command::Run(args) => return run::run(&state()?, args),
        Command::Ls { json } => tasks::list(&mut client()?, json),
        Command::Show { task, json } => tasks::show(&mut client()?, task, json),
        Command::Diff(args) => review::diff(&mut client()?, &args),
        Command::Commit(args) => review::commit(&mut client()?, args),
        Command::Review { task } => review::on_screen(&state()?, task),
        Command::Watch => crate::screens::watch(&state()?),
        Command::Undo { task } => snapshots::undo(&mut client()?, task.as_str()),
        Command::Merge(args) => snapshots::merge(&mut client()?, &args),
        Command::Discard { task, quarantined: true, .. } => tasks::discard_as(
            &mut client()?,
            DiscardRequest { task: task.to_string(), quarantined: true, ..Default::default() },
        ),
        Command::Discard { task, paths, .. } if paths.is_empty() => tasks::discard(&mut client()?, task.as_str()),
        Command::Discard { task, paths, .. } => {
            snapshots::resolve(&mut client()?, task.as_str(), &paths, Resolution::Discard)
        }
        Command::Clean { dry_run } => tasks::clean(&mut client()?, dry_run),
        Command::Snapshot(args) => snapshots::snapshot(&mut client()?, args),
        Command::Rollback { task, snapshot } => snapshots::roll_back(&mut client()?, task.as_str(), snapshot.as_str()),
        Command::Fork { task, new, from } => snapshots::fork(&mut client()?, &task, &new, from),
        Command::Why { task, path, json } => manifests::why(&mut client()?, task, path, json),
        Command::Init { file } => manifests::init(&file),
        Command::Check { file } => manifests::check(&mut client()?, &file),
        Command::Propose { task } => manifests::propose(&mut client()?, task),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { folder } => manual::pages(&folder),
        Command::Grant { name, source } => tasks::print_token(&mut client()?, &name, &source),
        Command::Delegate(args) => signing::delegate(args),
        Command::Sign(args) => signing::sign(args),
        Command::Key(KeyCommand::New { file }) => signing::new_key(&file),
        Command::Key(KeyCommand::Trust { name, file }) => signing::trust(&mut client()?, name, &file),
        Command::Key(KeyCommand::Retire { name }) => signing::retire(&mut client()?, name),
        Command::Key(KeyCommand::Ls { json }) => signing::list(&mut client()?, json),
        Command::Store(StoreCommand::Add(args)) => stores::add(&state()?, args),
        Command::Store(StoreCommand::Ls { json }) => stores::list(&mut client()?, json),
        Command::Store(StoreCommand::Test { name }) => stores::test(&mut client()?, name),
        Command::Mount(args) if args.broker.is_some() => Ok(args.run("".as_ref())?),
        Command::Mount(args) => connect_or_start(&state()?).and_then(|_| Ok(args.run(&state()?.attach_socket())?)),
        Command::Allow { rights, write } => {
            access::change(&mut client()?, rights, if write { Amendment::Write } else { Amendment::Read })
        }
        Command::Withdraw(rights) => access::change(&mut client()?, rights, Amendment::Withdraw),
        Command::Approve { subject: AnswerSubject { task: None, .. }, held, json, .. } => {
            approvals::list(&mut client()?, held, json)
        }
        Command::Approve { subject, always, .. } => approvals::answer(&mut client()?, subject, true, always),
        Command::Deny(subject) => approvals::answer(&mut client()?, subject, false, false),
        Command::VerifyReceipt { file, key: Some(key) } => approvals::verify_receipt(&file, &key),
        Command::VerifyReceipt { file, key: None } => approvals::verify_receipt(&file, &state()?.public_key()),
        Command::Renew(target) => access::renew(&mut client()?, &state()?, target),
        Command::Revoke(target) => access::revoke(&mut client()?, target, false),
        Command::Quarantine(target) => access::revoke(&mut client()?, target, true),
        Command::Labels { path, clear, json } => labels::labels(&mut client()?, path, clear, json),
        Command::Doctor { here, seccomp, json } => doctor::doctor(here, seccomp, json),
        Command::Freeze(target) => access::freeze(&mut client()?, &state()?, target),
        Command::Thaw(target) => access::thaw(&mut client()?, &state()?, target),
        Command::Audit(args) => audit::audit(&mut client()?, args),
        Command::Serve { on_demand } => broker::serve(state()?, on_demand),
        Command::Stop => broker::stop(&state()?),
    }
    .map(|()| 0)
}
