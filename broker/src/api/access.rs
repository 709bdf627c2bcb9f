//! The calls that change what running tasks may do.

use leasefs_proto::v1;
use leasefs_proto::v1::target::By;
use leasefs_schema::Amendment;

use super::call::Call;
use super::messages::{self, selection};
use crate::asks::Answer;
use crate::audit::{Entry, Kind};
use crate::broker::task_name;
use crate::credential::{Credential, Described};
use crate::database::{Held, Key, Trust};
use crate::error::{Error, Result};
use crate::fleet::{Action, Report, Target};
use crate::gate;
use crate::lease::Ended;
use crate::task::Loan;
use crate::time::now_ms;

fn target(call: &Call, target: Option<v1::Target>) -> Result<Target> {
    match target.and_then(|target| target.by) {
        Some(By::Task(name)) => Ok(Target::Task(task_name(&name)?)),
        Some(By::Agent(agent)) if !agent.is_empty() => Ok(Target::Agent(agent)),
        Some(By::Workflow(workflow)) if !workflow.is_empty() => Ok(Target::Workflow(workflow)),
        Some(By::Key(name)) => Ok(Target::Issuer(call.key(&name)?.id)),
        Some(By::All(true)) => Ok(Target::All),
        _ => Err(Error::Invalid("name a task, an agent, a workflow or a key, or ask for all".into())),
    }
}

pub fn amend(call: &Call, request: v1::AmendRequest) -> Result<v1::AmendResponse> {
    let amendment = match request.amendment() {
        v1::Amendment::Read => Amendment::Read,
        v1::Amendment::Write => Amendment::Write,
        v1::Amendment::Withdraw => Amendment::Withdraw,
        v1::Amendment::Unspecified => return Err(Error::Invalid("say whether to grant or to withdraw".into())),
    };
    let (name, paths) = selection(request.selection)?;
    if !paths.paths.is_empty() || request.network.is_none() {
        call.amend(&name, amendment, &paths)?;
    }
    if let Some(v1::Network { allow, credentials, connect, publish }) = request.network {
        let change =
            serde_json::json!({ "allow": allow, "credentials": credentials, "connect": connect, "publish": publish });
        let change = serde_json::from_value(change).map_err(|error| Error::Invalid(error.to_string()))?;
        call.amend_network(&name, change, amendment == Amendment::Withdraw)?;
    }
    Ok(v1::AmendResponse {})
}

pub fn lend_credential(call: &Call, request: v1::LendCredentialRequest) -> Result<v1::LendCredentialResponse> {
    let v1::LendCredentialRequest { task, name, hosts, header, value, unless_configured, for_one_run } = request;
    if unless_configured && call.credentials.contains_key(&name) {
        return Ok(v1::LendCredentialResponse {});
    }
    let described = Described { hosts, header: messages::given(&header).map(Into::into), value, variable: None };
    let (task, credential) = (call.task(&task_name(&task)?)?, Credential::try_from(described).map_err(Error::Invalid)?);
    if !task.grant().claims.manifest.network.credentials.contains(&name) {
        return Err(Error::Precondition(format!(
            "the manifest of task {} names no credential {name:?}\nAdd it with `Amend`.",
            task.name
        )));
    }
    task.grant().record(&call.audit, Entry::new(Kind::Grant, "lend").with_detail(&name))?;
    task.loans.lock().insert(name, Loan { credential: credential.into(), for_one_run });
    Ok(v1::LendCredentialResponse {})
}

pub fn list_asks(call: &Call, _: v1::ListAsksRequest) -> Result<v1::ListAsksResponse> {
    let mut asks: Vec<_> = call.loaded_tasks().iter().flat_map(|task| messages::asks(task)).collect();
    asks.sort_by_key(|ask| ask.asked_ms);
    let held = |Held { task, digest, reason, asked_ms }| v1::HeldCommit { task, digest, reason, asked_ms };
    Ok(v1::ListAsksResponse { asks, held: call.gate.database.held()?.into_iter().map(held).collect() })
}

pub fn answer(call: &Call, request: v1::AnswerRequest) -> Result<v1::AnswerResponse> {
    let person = call.person("approve or deny")?;
    let (name, paths) = selection(request.selection)?;
    let answer = if request.approve { Answer::Yes } else { Answer::No };
    match (paths.paths.is_empty(), request.digest.is_empty()) {
        (false, true) => call.answer_asks(&name, &paths, answer, request.for_task, person),
        (true, false) => call.with_work(&name, |work| {
            gate::approval::answer(work, &request.digest, request.approve, person)?;
            call.gate.database.release(&work.task.id)
        }),
        _ => Err(Error::Invalid(
            "name either the paths that the task is waiting for, or the digest of its changes".into(),
        )),
    }
    .map(|()| v1::AnswerResponse {})
}

pub fn renew(call: &Call, request: v1::RenewRequest) -> Result<v1::RenewResponse> {
    let (target, mut tasks) = (target(call, request.target)?, Vec::new());
    for task in call.select(&target)?.tasks {
        match call.renew(&task) {
            Err(Error::Precondition(_)) if !matches!(target, Target::Task(_)) => {}
            renewed => tasks.push(renewed.map(|()| messages::task(&task))?),
        }
    }
    Ok(v1::RenewResponse { tasks })
}

pub fn revoke(call: &Call, request: v1::RevokeRequest) -> Result<v1::RevokeResponse> {
    end_access(call, request, &Action::Revoke)
}

pub fn quarantine(call: &Call, request: v1::RevokeRequest) -> Result<v1::RevokeResponse> {
    end_access(call, request, &Action::Quarantine)
}

fn end_access(call: &Call, request: v1::RevokeRequest, action: &Action) -> Result<v1::RevokeResponse> {
    let key = match request.target.as_ref().and_then(|target| target.by.as_ref()) {
        Some(By::Key(name)) => Some(Key { trust: Trust::Revoked, ..call.key(name)? }),
        _ => None,
    };
    // The key goes first, so that no task of its can start after the others are chosen.
    let mut saved = key.iter().try_for_each(|key| call.set_trust(key));
    let mut report = act(call, action, &target(call, request.target)?)?;
    saved = saved.and(key.iter().try_for_each(|key| call.share_key(key)));
    report.unstopped.extend(saved.err().map(|error| format!("the key may still be trusted for new tasks: {error}")));
    Ok(v1::RevokeResponse { broker: call.state.path().display().to_string(), ..report })
}

/// On every host that may have tasks of the target.
fn act(call: &Call, action: &Action, target: &Target) -> Result<Report> {
    let sent = &match action.clone() {
        Action::Thaw { person, .. } => Action::Thaw { person, asked_ms: now_ms() },
        action => action,
    };
    // The name of a revoked task may have passed to one on another host.
    let is_here = |name| call.task(name).is_ok_and(|task| task.lease.check() != Err(Ended::Revoked));
    let is_local = matches!(target, Target::Task(name) if is_here(name));
    let (begun, fleet) = match (call.begin(action, target, now_ms()), call.fleet.as_ref()) {
        (Err(Error::NoTask(name)), Some(fleet)) => {
            let report = fleet.command(sent, target)?;
            let is_unknown = report.tasks.is_empty() && fleet.others_tasks(target, |_| true)?.is_empty();
            return if is_unknown { Err(Error::NoTask(name)) } else { Ok(report) };
        }
        (begun, fleet) => (begun?, fleet.filter(|_| !is_local)),
    };
    let (mut report, elsewhere) = std::thread::scope(|scope| {
        let elsewhere = fleet.map(|fleet| scope.spawn(|| fleet.command(sent, target)));
        (messages::report(call.finish(action, begun)), elsewhere.and_then(|thread| thread.join().ok()))
    });
    match elsewhere {
        Some(Ok(other)) => report.absorb(other),
        Some(Err(error)) => report.unstopped.push(format!("other hosts may have gone on: {error}")),
        None => {}
    }
    Ok(report)
}

fn act_wholly(call: &Call, action: &Action, target: &Target) -> Result<Vec<v1::Task>> {
    let Report { tasks, unstopped, .. } = act(call, action, target)?;
    if unstopped.is_empty() {
        return Ok(tasks);
    }
    let names: Vec<_> = tasks.iter().map(|task| task.name.as_str()).collect();
    Err(Error::Precondition(format!("{}\nIt was done to these: {}", unstopped.join("\n"), names.join(", "))))
}

pub fn freeze(call: &Call, request: v1::FreezeRequest) -> Result<v1::FreezeResponse> {
    Ok(v1::FreezeResponse { tasks: act_wholly(call, &Action::Freeze, &target(call, request.target)?)? })
}

pub fn thaw(call: &Call, request: v1::ThawRequest) -> Result<v1::ThawResponse> {
    let thaw = Action::Thaw { person: call.person("thaw a task")?.into(), asked_ms: u64::MAX };
    Ok(v1::ThawResponse { tasks: act_wholly(call, &thaw, &target(call, request.target)?)? })
}
