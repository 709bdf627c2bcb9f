//! The calls that make, find and delete tasks.

use std::time::Duration;

use leasefs_proto::v1::get_task_request::By;
use leasefs_proto::v1::{self, GrantRequest};
use leasefs_schema::{ManifestFile, Token};

use super::call::Call;
use super::messages;
use crate::broker::{Granted, task_name};
use crate::error::{Error, Result};
use crate::fleet::Target;
use crate::gate::{self, Selection};
use crate::task::Work;
use crate::time::now_ms;

pub fn grant(call: &Call, request: GrantRequest) -> Result<v1::GrantResponse> {
    if !request.token.is_empty() {
        if !request.task.is_empty() || request.manifest.is_some() || !request.from_task.is_empty() {
            return Err(Error::Invalid("a token names its own task and rules\nLeave those fields empty.".into()));
        }
        return redeem(call, &Token::new(&request.token), &request);
    }
    call.grant(&request).map(granted)
}

fn granted(granted: Granted) -> v1::GrantResponse {
    let (task, token) = (Some(messages::task(&granted.task)), granted.token.expose().into());
    v1::GrantResponse { task, token, created: granted.created, call: false }
}

pub fn check_manifest(call: &Call, request: GrantRequest) -> Result<v1::CheckManifestResponse> {
    Ok(v1::CheckManifestResponse { warnings: call.check_manifest(&request)? })
}

pub fn fork(call: &Call, request: v1::ForkRequest) -> Result<v1::GrantResponse> {
    call.fork(&task_name(&request.task)?, &task_name(&request.name)?, messages::given(&request.snapshot)).map(granted)
}

pub fn explain(call: &Call, request: v1::ExplainRequest) -> Result<v1::ExplainResponse> {
    call.with_work(&task_name(&request.task)?, |work| gate::explain(work, &request.path))
}

fn redeem(call: &Call, token: &Token, host: &GrantRequest) -> Result<v1::GrantResponse> {
    let before = now_ms();
    let access = call.authorize(token, host)?;
    let task = messages::task(&access.task);
    Ok(v1::GrantResponse {
        created: task.created_ms >= before,
        task: Some(task),
        token: token.expose().into(),
        call: access.is_call(),
    })
}

pub fn delegate(call: &Call, request: v1::DelegateRequest) -> Result<v1::GrantResponse> {
    let name = messages::given(&request.name).map(task_name).transpose()?;
    let rules = request.manifest.as_ref().map(|file| ManifestFile { name: &file.name, text: &file.text });
    let lifetime = Some(Duration::from_millis(request.expires_in_ms)).filter(|lifetime| !lifetime.is_zero());
    redeem(call, &Token::new(&request.token).narrow(name, rules, lifetime, now_ms())?, &GrantRequest::default())
}

pub fn list(call: &Call, request: v1::ListTasksRequest) -> Result<v1::ListTasksResponse> {
    let limit = if request.page_size == 0 { u32::MAX } else { request.page_size };
    let after = messages::read_page_token(&request.page_token)?;
    let names = call.gate.database.task_names(after, limit)?;
    let mut is_full = names.len() == limit as usize;
    let mut tasks = Vec::new();
    for name in &names {
        match call.task(name) {
            Ok(task) => tasks.push(messages::task(&task)),
            Err(Error::Damaged { .. }) => tasks.extend(call.gate.database.task(name)?.map(messages::damaged_task)),
            Err(Error::NoTask(_)) => {}
            Err(error) => return Err(error),
        }
    }
    let mut incomplete = String::new();
    if let Some(fleet) = call.fleet.as_ref().filter(|_| request.fleet) {
        match fleet.check_is_in_touch().and_then(|()| fleet.others_tasks(&Target::All, |_| true)) {
            Ok(others) => tasks.extend(others.into_iter().filter(|task| (task.created_ms, task.name.as_str()) > after)),
            Err(error) => incomplete = error.to_string(),
        }
        tasks.sort_by(|a, b| (a.created_ms, &a.name).cmp(&(b.created_ms, &b.name)));
        is_full |= tasks.len() >= limit as usize;
        tasks.truncate(limit as usize);
    }
    let next = tasks.last().filter(|_| is_full).map(|last| messages::page_token(last.created_ms, &last.name));
    Ok(v1::ListTasksResponse { tasks, next_page_token: next.unwrap_or_default(), incomplete })
}

pub fn get(call: &Call, request: v1::GetTaskRequest) -> Result<v1::GetTaskResponse> {
    let task = match &request.by {
        Some(By::Task(name)) => call.task(&task_name(name)?)?,
        Some(By::Token(token)) => call.authorize(&Token::new(token), &GrantRequest::default())?.task,
        None => return Err(Error::Invalid("name a task, or give a token".into())),
    };
    let mut response = v1::GetTaskResponse { task: Some(messages::task(&task)), ..Default::default() };
    if request.details {
        call.load_relatives(&task)?;
        call.with_work(&task.name, |work| work.load_all())?;
        let shown = response.task.iter_mut().flat_map(|task| &mut task.mounts);
        shown.zip(&task.grant().claims.manifest.mounts).for_each(|(shown, mount)| messages::add_hiding(shown, mount));
        response.usage = Some(messages::usage(&task));
        response.receipts = call.gate.database.receipts(&task.id)?.into_iter().map(messages::receipt).collect();
    }
    Ok(response)
}

pub fn discard(call: &Call, request: v1::DiscardRequest) -> Result<v1::DiscardResponse> {
    let name = task_name(&request.task)?;
    request.quarantined.then(|| call.person("delete a quarantined task")).transpose()?;
    let has_condition = request.dry_run || request.only_if_finished || !request.digest.is_empty();
    if !has_condition && call.is_damaged(&name) {
        return call.discard_damaged(&name, request.quarantined).map(|()| Default::default());
    }
    let may_go = |work: &mut Work| {
        if !request.quarantined {
            work.task.check_is_not_evidence()?;
        }
        if let Some(digest) = messages::given(&request.digest) {
            gate::review(work, &Selection { within: Some(digest.into()), ..Selection::default() })?;
        }
        if request.only_if_finished { call.check_is_finished(work) } else { Ok(()) }
    };
    let unlanded =
        if request.dry_run { call.with_work(&name, may_go).map(|()| Vec::new()) } else { call.discard(&name, may_go) };
    Ok(v1::DiscardResponse { unlanded: unlanded? })
}
