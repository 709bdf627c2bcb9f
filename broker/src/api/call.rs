//! What every call goes through. It runs on a thread that may block, and finishes even if its
//! caller goes away.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use leasefs_proto::{VERSION, VERSION_HEADER, v1};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use tonic::metadata::MetadataValue;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Code, Request, Response, Status};

use crate::broker::{Broker, Busy};
use crate::error::{Doing, Error, Result};
use crate::metrics::METRICS;

const IDEMPOTENCY_KEY: &str = "idempotency-key";
const MAX_KEY_BYTES: usize = 200;

/// The idempotency keys of the calls that are under way.
static UNDER_WAY: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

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

/// The broker, as one call has it.
pub struct Call {
    broker: Busy,
    method: &'static str,
    start: Instant,
    person: Option<String>,
    stop: Arc<Notify>,
}

impl std::ops::Deref for Call {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

impl Api {
    pub(super) fn begin<I>(&self, method: &'static str, request: &Request<I>) -> Call {
        let peer = request.extensions().get::<UdsConnectInfo>().and_then(|peer| peer.peer_cred);
        let person = peer.filter(|_| self.role == Role::Person).map(|peer| format!("uid {}", peer.uid()));
        Call { broker: self.broker.busy(), method, start: Instant::now(), person, stop: self.stop.clone() }
    }

    pub(super) async fn answer_call<I: Message + 'static, O: Message + Default + 'static>(
        &self,
        method: &'static str,
        request: Request<I>,
        handle: fn(&Call, I) -> Result<O>,
    ) -> Result<Response<O>, Status> {
        let call = self.begin(method, &request);
        let key = request.metadata().get(IDEMPOTENCY_KEY).map(|key| key.as_bytes().to_vec());
        let handled = tokio::task::spawn_blocking(move || {
            call.conclude(match key {
                Some(key) => call.once(&key, request.into_inner(), handle),
                None => handle(&call, request.into_inner()),
            })
        });
        handled.await.map_err(|_| Status::internal("the broker hit a fault; its log has the details"))?.map(respond)
    }
}

pub(super) fn respond<T>(answer: T) -> Response<T> {
    let mut response = Response::new(answer);
    response.metadata_mut().insert(VERSION_HEADER, MetadataValue::from_static(VERSION));
    response
}

impl Call {
    /// Names the caller, if it is a person.
    pub fn person(&self, action: &'static str) -> Result<&str> {
        self.person.as_deref().ok_or(Error::NeedsPerson(action))
    }

    pub(super) fn conclude<T>(&self, outcome: Result<T>) -> Result<T, Status> {
        let outcome = outcome.map_err(|error| match (&error, &self.fleet) {
            (Error::NoTask(task), Some(fleet)) => {
                fleet.host_of(task).map_or(error, |(task, host)| Error::Elsewhere { task, host }).into()
            }
            _ => Status::from(error),
        });
        METRICS.count_call(self.method, outcome.as_ref().map_or_else(Status::code, |_| Code::Ok), self.start.elapsed());
        outcome
    }

    /// Gives a repeat of a call that succeeded the same answer.
    fn once<I: Message, O: Message + Default>(
        &self,
        key: &[u8],
        request: I,
        handle: fn(&Self, I) -> Result<O>,
    ) -> Result<O> {
        struct UnderWay(String);

        impl Drop for UnderWay {
            fn drop(&mut self) {
                UNDER_WAY.lock().remove(&self.0);
            }
        }

        if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
            return Err(Error::Invalid(format!("an {IDEMPOTENCY_KEY} has from 1 to {MAX_KEY_BYTES} bytes")));
        }
        // A person's answer is not an orchestrator's to fetch.
        let key = format!("{} {}", self.person.is_some(), key.escape_ascii());
        if !UNDER_WAY.lock().insert(key.clone()) {
            return Err(Error::Aborted(format!(
                "a call with this {IDEMPOTENCY_KEY} is still under way\nSend it again later."
            )));
        }
        let (UnderWay(key), database) = (&UnderWay(key), &self.gate.database);
        let hash = blake3::Hasher::new_derive_key(self.method).update(&request.encode_to_vec()).finalize().into();
        match database.answer(key)? {
            Some((known, answer)) if known == hash => {
                O::decode(answer.as_slice()).doing(|| "read a saved answer".into())
            }
            Some(_) => Err(Error::Invalid(format!("this {IDEMPOTENCY_KEY} came with another request\nUse a new one."))),
            None => handle(self, request).inspect(|answer| {
                if let Err(error) = database.save_answer(key, hash, &answer.encode_to_vec()) {
                    tracing::warn!(%error, "an answer was not saved, so a repeat of its call will run again");
                }
            }),
        }
    }
}

pub fn stop(call: &Call, _: v1::StopRequest) -> Result<v1::StopResponse> {
    call.person("stop the broker")?;
    call.stop.notify_one();
    Ok(v1::StopResponse {})
}
