//! Calls etcd, and moves on to another member when one fails. A call may so run twice.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use leasefs_proto::etcd::kv_client::KvClient;
use leasefs_proto::etcd::lease_client::LeaseClient;
use leasefs_proto::etcd::step::Does;
use leasefs_proto::etcd::watch_client::WatchClient;
use leasefs_proto::etcd::{
    Condition, LeaseHeld, LeaseNamed, LeaseWanted, Pair, Put, Span, Step, Transaction, WatchWanted,
};
use tokio::runtime::Runtime;
use tokio_stream::StreamExt;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};

use crate::error::{Error, Result};

/// It doubles each time that every member has been tried.
const FIRST_TRY_TIME: Duration = Duration::from_millis(700);
/// Longer than an election takes.
const CALL_TIME: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(30);
/// etcd takes 128 steps in a transaction, and 1.5 MiB.
pub const MAX_STEPS: usize = 100;

pub const PAGE: usize = 2000;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_name("etcd").enable_all().build();
    runtime.expect("a thread can be started")
});

pub struct Etcd {
    urls: Vec<String>,
    members: Vec<Channel>,
    preferred: AtomicUsize,
    /// Keys are given and returned without it.
    prefix: String,
}

/// A member without a leader then says so, in place of going quiet.
fn request<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("hasleader", "true".parse().expect("it is ASCII"));
    request
}

impl Etcd {
    pub fn new(endpoints: Vec<Endpoint>, prefix: String) -> Self {
        let _inside = RUNTIME.enter();
        let connect = |endpoint: Endpoint| {
            // etcd hangs up on a client that pings more often than every five seconds.
            endpoint
                .connect_timeout(CALL_TIME)
                .http2_keep_alive_interval(2 * CALL_TIME)
                .keep_alive_timeout(CALL_TIME)
                .connect_lazy()
        };
        let urls = endpoints.iter().map(|endpoint| endpoint.uri().to_string()).collect();
        Self { urls, members: endpoints.into_iter().map(connect).collect(), preferred: 0.into(), prefix }
    }

    fn call<T, F: Future<Output = Result<T, Status>>>(&self, call: impl Fn(Channel) -> F) -> Result<T> {
        let (start, mut tries) = (Instant::now(), 0);
        loop {
            let index = self.preferred.load(Ordering::Relaxed);
            let limit = (FIRST_TRY_TIME * (1 << (tries / self.members.len()).min(3))).min(CALL_TIME);
            let answer =
                RUNTIME.block_on(async { tokio::time::timeout(limit, call(self.members[index].clone())).await });
            let status = match answer {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(status)) => status,
                Err(_) => Status::unavailable("it did not answer in time"),
            };
            let is_lasting = matches!(
                status.code(),
                Code::InvalidArgument | Code::NotFound | Code::PermissionDenied | Code::ResourceExhausted
            );
            if is_lasting || start.elapsed() > CALL_TIME {
                let cause = std::iter::successors(std::error::Error::source(&status), |error| error.source()).last();
                let cause = cause.map_or_else(|| status.message().into(), ToString::to_string);
                return Err(Error::Fleet(format!("{}: {cause}", self.urls[index])));
            }
            self.preferred.store((index + 1) % self.members.len(), Ordering::Relaxed);
            tries += 1;
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    fn key(&self, key: &[u8]) -> Vec<u8> {
        [self.prefix.as_bytes(), key].concat()
    }

    /// A key that ends in `/` or NUL stands for all that start with it.
    fn span(&self, key: &[u8]) -> Span {
        let end = match key.split_last() {
            Some((last @ (b'/' | 0), rest)) => self.key(&[rest, &[last + 1]].concat()),
            _ => Vec::new(),
        };
        Span { key: self.key(key), end, ..Default::default() }
    }

    pub fn get(&self, key: impl AsRef<[u8]>) -> Step {
        Step { does: Some(Does::Get(self.span(key.as_ref()))) }
    }

    pub fn delete(&self, key: impl AsRef<[u8]>) -> Step {
        Step { does: Some(Does::Delete(self.span(key.as_ref()))) }
    }

    /// With a `lease` other than 0, the key goes when that ends.
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl Into<Vec<u8>>, lease: i64) -> Step {
        Step { does: Some(Does::Put(Put { key: self.key(key.as_ref()), value: value.into(), lease })) }
    }

    /// Runs the steps as one. Returns what each `get` found.
    pub fn run(&self, steps: Vec<Step>) -> Result<Vec<Vec<Pair>>> {
        self.transact(&Transaction { then: steps, ..Default::default() })
    }

    /// What is under each key, all at one moment.
    pub fn get_each<const N: usize>(&self, keys: [&str; N]) -> Result<[Vec<Pair>; N]> {
        let found = self.run(keys.map(|key| self.get(key)).into())?;
        found.try_into().map_err(|_| Error::Fleet("its answer made no sense".into()))
    }

    pub fn list(&self, key: impl AsRef<[u8]>) -> Result<Vec<Pair>> {
        self.list_from(key.as_ref(), 0)
    }

    /// Those that were made at this revision or later. It takes pages, which are not of one moment.
    pub fn list_from(&self, key: &[u8], created_from: i64) -> Result<Vec<Pair>> {
        let (mut span, mut all) = (Span { limit: PAGE as i64, created_from, ..self.span(key) }, Vec::new());
        loop {
            let page = self.run(vec![Step { does: Some(Does::Get(span.clone())) }])?.concat();
            let next = page.get(PAGE - 1).map(|last| self.key(&[&last.key[..], b"\0"].concat()));
            all.extend(page);
            let Some(next) = next else { return Ok(all) };
            span.key = next;
        }
    }

    /// Runs `steps` only if `key` was last written at `modified`, or is absent for 0. Returns the key as it then is.
    pub fn run_if(&self, key: &str, modified: i64, mut steps: Vec<Step>) -> Result<Option<Pair>> {
        let conditions = vec![Condition { target: 2, key: self.key(key.as_bytes()), modified: Some(modified) }];
        steps.push(self.get(key));
        Ok(self.transact(&Transaction { conditions, then: steps, otherwise: vec![self.get(key)] })?.concat().pop())
    }

    fn transact(&self, transaction: &Transaction) -> Result<Vec<Vec<Pair>>> {
        let done = self.call(async |channel| {
            KvClient::new(channel).max_decoding_message_size(usize::MAX).txn(request(transaction.clone())).await
        })?;
        let mut found: Vec<_> = done.into_inner().steps.into_iter().filter_map(|step| Some(step.got?.pairs)).collect();
        found.iter_mut().flatten().for_each(|pair| drop(pair.key.drain(..self.prefix.len().min(pair.key.len()))));
        Ok(found)
    }

    pub fn grant_lease(&self, length: Duration) -> Result<i64> {
        let wanted = LeaseWanted { seconds: length.as_secs() as i64 };
        Ok(self.call(async |channel| LeaseClient::new(channel).lease_grant(request(wanted)).await)?.into_inner().id)
    }

    /// False if it had ended.
    pub fn renew_lease(&self, id: i64) -> Result<bool> {
        let renewed = self.call(async |channel| {
            let once = tokio_stream::once(LeaseNamed { id }).chain(tokio_stream::pending());
            let mut answers = LeaseClient::new(channel).lease_keep_alive(request(once)).await?.into_inner();
            answers.message().await?.ok_or_else(|| Status::unavailable("it hung up"))
        });
        renewed.map(|LeaseHeld { seconds, .. }| seconds > 0)
    }

    /// One try, since it ends by itself anyway. Says whether etcd answered.
    pub fn end_lease(&self, id: i64) -> bool {
        let mut client = LeaseClient::new(self.members[self.preferred.load(Ordering::Relaxed)].clone());
        RUNTIME
            .block_on(async {
                tokio::time::timeout(FIRST_TRY_TIME, client.lease_revoke(request(LeaseNamed { id }))).await
            })
            .is_ok_and(|answer| answer.err().is_none_or(|status| status.code() == Code::NotFound))
    }

    /// Calls `ring` when something under `key` may have changed. It listens to every member, so
    /// that one that has hung delays nothing.
    pub fn watch(&self, key: &str, ring: impl Fn() + Clone + Send + Sync + 'static) {
        for channel in self.members.clone() {
            let (wanted, ring) = (WatchWanted { span: Some(self.span(key.as_bytes())) }, ring.clone());
            RUNTIME.spawn(async move {
                loop {
                    let once = tokio_stream::once(wanted.clone()).chain(tokio_stream::pending());
                    if let Ok(mut events) = WatchClient::new(channel.clone()).watch(request(once)).await {
                        while let Ok(Some(_)) = events.get_mut().message().await {
                            ring();
                        }
                    }
                    tokio::time::sleep(FIRST_TRY_TIME).await;
                }
            });
        }
    }
}
