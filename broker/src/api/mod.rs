//! The gRPC service. Each call runs on a thread that may block, and finishes even if its caller
//! goes away.

mod audit;
mod messages;
mod streams;

use std::io::Write;
use std::sync::Arc;

use leasefs_proto::v1::diff_response::Part;
use leasefs_proto::v1::get_task_request::By;
use leasefs_proto::v1::{self, broker_server};
use leasefs_schema::{Amendment, TaskName, Token};
use tokio::sync::Notify;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};

use self::streams::{Sink, Stream};
use crate::asks;
use crate::broker::{Broker, Target, task_name};
use crate::error::{Doing, Error, Result};
use crate::gate::{self, Binary, CommitOptions, Selection};

type Answer<T> = Result<Response<T>, Status>;

/// It comes with the socket that a caller uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Person,
    Orchestrator,
}

pub struct Api {
    pub role: Role,
    pub broker: Arc<Broker>,
    pub stop: Arc<Notify>,
}

impl Api {
    /// Names the caller, if it is a person.
    fn person<T>(&self, request: &Request<T>, action: &str) -> Result<String> {
        let peer = request
            .extensions()
            .get::<UdsConnectInfo>()
            .and_then(|peer| peer.peer_cred)
            .filter(|_| self.role == Role::Person);
        let denied =
            || Error::Denied(format!("an orchestrator cannot {action}\nA person can, through the control socket."));
        peer.map(|peer| format!("uid {}", peer.uid())).ok_or_else(denied)
    }

    async fn call<I: Send + 'static, O: Send + 'static>(
        &self,
        request: Request<I>,
        handle: fn(&Broker, I) -> Result<O>,
    ) -> Answer<O> {
        let busy = self.broker.busy();
        let handled = tokio::task::spawn_blocking(move || handle(&busy, request.into_inner())).await;
        Ok(Response::new(handled.map_err(|_| Status::internal("the broker hit a fault; its log has the details"))??))
    }
}

fn selection(selection: Option<v1::Selection>) -> Result<(TaskName, Selection)> {
    let v1::Selection { task, paths, branch } = selection.unwrap_or_default();
    Ok((task_name(&task)?, Selection { paths, branch }))
}

fn target(target: Option<v1::Target>) -> Result<Target> {
    use v1::target::By;
    match target.and_then(|target| target.by) {
        Some(By::Task(name)) => Ok(Target::Task(task_name(&name)?)),
        Some(By::Agent(agent)) if !agent.is_empty() => Ok(Target::Agent(agent)),
        Some(By::Workflow(workflow)) if !workflow.is_empty() => Ok(Target::Workflow(workflow)),
        Some(By::All(true)) => Ok(Target::All),
        _ => Err(Error::Invalid("name a task, an agent or a workflow, or ask for all".into())),
    }
}

fn describing() -> String {
    "describe the changes".into()
}

#[tonic::async_trait]
impl broker_server::Broker for Api {
    type DiffStream = Stream<v1::DiffResponse>;
    type ReadAuditStream = Stream<v1::ReadAuditResponse>;

    async fn grant(&self, request: Request<v1::GrantRequest>) -> Answer<v1::GrantResponse> {
        self.call(request, |broker, request| {
            let granted = broker.grant(&request)?;
            Ok(v1::GrantResponse {
                task: Some(messages::task(&granted.task)),
                token: granted.token.expose().into(),
                created: granted.created,
            })
        })
        .await
    }

    async fn list_tasks(&self, request: Request<v1::ListTasksRequest>) -> Answer<v1::ListTasksResponse> {
        self.call(request, |broker, _| {
            Ok(v1::ListTasksResponse { tasks: broker.tasks()?.iter().map(|task| messages::task(task)).collect() })
        })
        .await
    }

    async fn get_task(&self, request: Request<v1::GetTaskRequest>) -> Answer<v1::GetTaskResponse> {
        self.call(request, |broker, request| {
            let task = match &request.by {
                Some(By::Task(name)) => broker.task(&task_name(name)?)?,
                Some(By::Token(token)) => broker.authorize(&Token::new(token))?,
                None => return Err(Error::Invalid("name a task, or give a token".into())),
            };
            let mut response = v1::GetTaskResponse { task: Some(messages::task(&task)), ..Default::default() };
            if request.details {
                let meter = broker.with_work(&task.name, |work| work.meter())?;
                let (used, limit) = (meter.used(), meter.limit);
                response.usage = Some(v1::Usage {
                    bytes: used.bytes,
                    max_bytes: limit.bytes,
                    files: used.files,
                    max_files: limit.files,
                });
                response.receipts =
                    broker.gate.database.receipts(&task.id)?.into_iter().map(messages::receipt).collect();
            }
            Ok(response)
        })
        .await
    }

    async fn get_changes(&self, request: Request<v1::GetChangesRequest>) -> Answer<v1::ChangeSet> {
        self.call(request, |broker, request| {
            let (name, selection) = selection(request.selection)?;
            let changes = broker.with_work(&name, |work| gate::review(work, &selection))?;
            messages::change_set(&changes, request.count_lines).doing(describing)
        })
        .await
    }

    async fn diff(&self, request: Request<v1::DiffRequest>) -> Answer<Self::DiffStream> {
        Ok(streams::serve(self.broker.busy(), request.into_inner(), send_diff))
    }

    async fn read_audit(&self, request: Request<v1::ReadAuditRequest>) -> Answer<Self::ReadAuditStream> {
        Ok(streams::serve(self.broker.busy(), request.into_inner(), audit::read))
    }

    async fn verify_audit(&self, request: Request<v1::VerifyAuditRequest>) -> Answer<v1::VerifyAuditResponse> {
        self.call(request, audit::verify).await
    }

    async fn checkpoint_audit(
        &self,
        request: Request<v1::CheckpointAuditRequest>,
    ) -> Answer<v1::CheckpointAuditResponse> {
        self.call(request, |broker, _| {
            Ok(v1::CheckpointAuditResponse {
                checkpoint: broker.audit.checkpoint().doing(|| "sign the audit record".into())?,
            })
        })
        .await
    }

    async fn commit(&self, request: Request<v1::CommitRequest>) -> Answer<v1::CommitResponse> {
        let approver = request.get_ref().approve.then(|| self.person(&request, "approve")).transpose()?;
        self.call(request.map(|request| (request, approver)), |broker, (request, approver)| {
            let (name, selection) = selection(request.selection)?;
            let digest = Some(request.digest).filter(|digest| !digest.is_empty());
            let options = CommitOptions { message: request.message, digest, approver };
            let evidence = broker.gate.submit(broker.with_work(&name, |work| broker.gate.gather(work, &selection))?);
            let (outcome, changes) =
                broker.with_work(&name, |work| broker.gate.commit(work, &selection, &options, evidence))?;
            Ok(messages::commit(outcome, messages::change_set(&changes, false).doing(describing)?))
        })
        .await
    }

    async fn discard(&self, request: Request<v1::DiscardRequest>) -> Answer<v1::DiscardResponse> {
        self.call(request, |broker, request| {
            Ok(v1::DiscardResponse { unlanded: broker.discard(&task_name(&request.task)?)? })
        })
        .await
    }

    async fn amend(&self, request: Request<v1::AmendRequest>) -> Answer<v1::AmendResponse> {
        self.call(request, |broker, request| {
            let amendment = match request.amendment() {
                v1::Amendment::Read => Amendment::Read,
                v1::Amendment::Write => Amendment::Write,
                v1::Amendment::Withdraw => Amendment::Withdraw,
                v1::Amendment::Unspecified => return Err(Error::Invalid("say whether to grant or to withdraw".into())),
            };
            let (name, paths) = selection(request.selection)?;
            broker.amend(&name, amendment, &paths).map(|()| v1::AmendResponse {})
        })
        .await
    }

    async fn list_asks(&self, request: Request<v1::ListAsksRequest>) -> Answer<v1::ListAsksResponse> {
        self.call(request, |broker, _| {
            Ok(v1::ListAsksResponse { asks: broker.tasks()?.iter().flat_map(|task| messages::asks(task)).collect() })
        })
        .await
    }

    async fn answer(&self, request: Request<v1::AnswerRequest>) -> Answer<v1::AnswerResponse> {
        let person = self.person(&request, "approve or deny")?;
        self.call(request.map(|request| (request, person)), |broker, (request, person)| {
            let (name, paths) = selection(request.selection)?;
            let answer = if request.approve { asks::Answer::Yes } else { asks::Answer::No };
            match (paths.paths.is_empty(), request.digest.is_empty()) {
                (false, true) => broker.answer_asks(&name, &paths, answer, request.for_task, &person),
                (true, false) => broker
                    .with_work(&name, |work| gate::approval::answer(work, &request.digest, request.approve, &person)),
                _ => Err(Error::Invalid(
                    "name either the paths that the task is waiting for, or the digest of its changes".into(),
                )),
            }
            .map(|()| v1::AnswerResponse {})
        })
        .await
    }

    async fn renew(&self, request: Request<v1::RenewRequest>) -> Answer<v1::RenewResponse> {
        self.call(request, |broker, request| {
            let (target, mut tasks) = (target(request.target)?, Vec::new());
            for task in broker.select(&target)? {
                match broker.renew(&task) {
                    Err(Error::Precondition(_)) if !matches!(target, Target::Task(_)) => {}
                    renewed => tasks.push(renewed.map(|()| messages::task(&task))?),
                }
            }
            Ok(v1::RenewResponse { tasks })
        })
        .await
    }

    async fn revoke(&self, request: Request<v1::RevokeRequest>) -> Answer<v1::RevokeResponse> {
        self.call(request, |broker, request| {
            let tasks = broker.select(&target(request.target)?)?;
            let unstopped = broker.revoke(&tasks);
            let tasks = tasks.iter().map(|task| messages::task(task)).collect();
            Ok(v1::RevokeResponse { tasks, unstopped, broker: broker.state.path().display().to_string() })
        })
        .await
    }

    async fn stop(&self, request: Request<v1::StopRequest>) -> Answer<v1::StopResponse> {
        self.person(&request, "stop the broker")?;
        self.stop.notify_one();
        Ok(Response::new(v1::StopResponse {}))
    }
}

fn send_diff(broker: &Broker, request: v1::DiffRequest, sink: &Sink<v1::DiffResponse>) -> Result<()> {
    let (name, selection) = selection(request.selection)?;
    if selection.branch {
        return Err(Error::Invalid(
            "a branch has no patch here; list its paths, or read it with git once it has landed".into(),
        ));
    }
    let changes = broker.with_work(&name, |work| gate::review(work, &selection))?;
    let mut patch = sink.writer(|chunk| v1::DiffResponse { part: Some(Part::Patch(chunk)) });
    let binary = if request.omit_binary { Binary::Omitted } else { Binary::Encoded };
    gate::write_patch(&changes, binary, &mut patch).and_then(|()| patch.flush()).doing(|| "write the patch".into())?;
    messages::change_set(&changes, false)
        .and_then(|changes| sink.send(v1::DiffResponse { part: Some(Part::Changes(changes)) }))
        .doing(describing)
}
