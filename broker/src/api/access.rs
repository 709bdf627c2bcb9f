//! The calls that change what running tasks may do.

use std::path::PathBuf;
use std::sync::Arc;

use leasefs_proto::v1;
use leasefs_proto::v1::target::By;
use leasefs_schema::Amendment;

use super::call::Call;
use super::messages::{self, selection};
use crate::asks::Answer;
use crate::audit::{Entry, Kind};
use crate::broker::{Target, task_name};
use crate::credential::{Credential, Described};
use crate::database::{Held, Trust};
use crate::error::{Error, Result};
use crate::gate;
use crate::lease::Ended;
use crate::task::Task;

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

fn described(tasks: &[Arc<Task>]) -> Vec<v1::Task> {
    tasks.iter().map(|task| messages::task(task)).collect()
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
    let v1::LendCredentialRequest { task, name, hosts, header, value } = request;
    let described = Described { hosts, header: messages::given(&header).map(Into::into), value, variable: None };
    let (task, credential) = (call.task(&task_name(&task)?)?, Credential::try_from(described).map_err(Error::Invalid)?);
    if !task.grant().claims.manifest.network.credentials.contains(&name) {
        return Err(Error::Precondition(format!(
            "the manifest of task {} names no credential {name:?}\nAdd it with `Amend`.",
            task.name
        )));
    }
    task.grant().record(&call.audit, Entry::new(Kind::Grant, "lend").with_detail(&name))?;
    task.credentials.lock().insert(name, credential.into());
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
    for task in call.select(&target)? {
        match call.renew(&task) {
            Err(Error::Precondition(_)) if !matches!(target, Target::Task(_)) => {}
            renewed => tasks.push(renewed.map(|()| messages::task(&task))?),
        }
    }
    Ok(v1::RenewResponse { tasks })
}

pub fn revoke(call: &Call, request: v1::RevokeRequest) -> Result<v1::RevokeResponse> {
    end_access(call, request, |tasks| (Vec::new(), call.revoke(tasks)))
}

pub fn quarantine(call: &Call, request: v1::RevokeRequest) -> Result<v1::RevokeResponse> {
    end_access(call, request, |tasks| call.quarantine(tasks))
}

fn end_access(
    call: &Call,
    request: v1::RevokeRequest,
    end: impl Fn(&[Arc<Task>]) -> (Vec<PathBuf>, Vec<String>),
) -> Result<v1::RevokeResponse> {
    let mut unstopped = Vec::new();
    // The key goes first, so that no task of its can start after the others are chosen.
    if let Some(By::Key(name)) = request.target.as_ref().and_then(|target| target.by.as_ref()) {
        let saved = call.distrust_key(call.key(name)?, Trust::Revoked);
        unstopped.extend(saved.err().map(|error| format!("the key is still trusted for new tasks: {error}")));
    }
    let tasks = call.with_delegates(call.select(&target(call, request.target)?)?)?;
    let (exports, faults) = end(&tasks);
    unstopped.extend(faults);
    let exports = exports.iter().map(|folder| folder.display().to_string()).collect();
    Ok(v1::RevokeResponse {
        tasks: described(&tasks),
        unstopped,
        exports,
        broker: call.state.path().display().to_string(),
    })
}

pub fn freeze(call: &Call, request: v1::FreezeRequest) -> Result<v1::FreezeResponse> {
    let tasks = call.select(&target(call, request.target)?)?;
    call.freeze(&tasks)?;
    Ok(v1::FreezeResponse { tasks: described(&call.with_delegates(tasks)?) })
}

pub fn thaw(call: &Call, request: v1::ThawRequest) -> Result<v1::ThawResponse> {
    let person = call.person("thaw a task")?;
    let (tasks, others): (Vec<_>, Vec<_>) = call
        .select(&target(call, request.target)?)?
        .into_iter()
        .partition(|task| task.lease.terms().freeze.is_some() || !task.subject.restrictions().is_empty());
    if let Some(delegate) = others.iter().find(|task| tasks.is_empty() && task.lease.check() == Err(Ended::Frozen)) {
        return Err(Error::Precondition(delegate.lease.explain()));
    }
    tasks.iter().try_for_each(|task| call.thaw(task, person))?;
    Ok(v1::ThawResponse { tasks: described(&tasks) })
}
