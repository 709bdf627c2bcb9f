//! Runs the broker: one per state folder, until it is stopped or has long been idle.

use std::fs::{self, File, TryLockError};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use leasefs_proto::socket;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::attach;
use crate::broker::Broker;
use crate::config::Config;
use crate::error::{Doing, Error, Result};
use crate::gate::Gate;
use crate::listeners::{Listeners, bind};
use crate::state::StateFolder;
use crate::strangers::{Stranger, Strangers};
use crate::{member, relay};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(30);
/// How long calls that are under way get to finish with their callers still listening.
const FINISHING_TIME: Duration = Duration::from_secs(10);
/// How long answers that are under way get to reach their callers.
const GOODBYE_TIME: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    UntilStopped,
    /// It waits for a broker that is on its way out, and exits when it has long been idle.
    OnDemand,
}

pub fn serve(state: StateFolder, lifetime: Lifetime) -> Result<()> {
    crate::syscalls::tune_allocator();
    state.check_is_ours()?;
    let config = Config::load(&state.config())?;
    let _lock = lock(&state, lifetime)?;
    let limit = getrlimit(Resource::Nofile);
    // The broker also works within the lower limit.
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
    // A caller on the network could not start it again.
    let idle_exit = (lifetime == Lifetime::OnDemand && config.tcp.is_none() && !config.relay.is_listening())
        .then_some(config.idle_exit.0);
    let broker = Broker::open(state, config)?;
    member::join(&broker)?;
    // Dropping the runtime waits for calls that are under way, so a commit is never cut short.
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().doing(|| "start the broker".into())?;
    let served = runtime.block_on(listen(&broker, idle_exit));
    drop(runtime);
    member::leave(&broker);
    served
}

fn lock(state: &StateFolder, lifetime: Lifetime) -> Result<File> {
    let action = || "lock the state folder".to_owned();
    let lock = state.broker_lock().doing(action)?;
    loop {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock)
                if lifetime == Lifetime::OnDemand && socket::connect(&state.control_socket()).is_err() =>
            {
                std::thread::sleep(Duration::from_millis(10));
            }
            Err(TryLockError::WouldBlock) => {
                let path = state.path().display();
                return Err(Error::Precondition(format!(
                    "a broker is serving {path} already\n`leasefs stop` ends it."
                )));
            }
            locked => return locked.doing(action).map(|()| lock),
        }
    }
}

async fn listen(broker: &Arc<Broker>, idle_exit: Option<Duration>) -> Result<()> {
    let on = |kind| signal(kind).doing(|| "listen for signals".into());
    let (mut terminate, mut interrupt) = (on(SignalKind::terminate())?, on(SignalKind::interrupt())?);
    // A token guards this one, so that it can be lent to a container that runs as another user.
    let attaches = bind(&broker.state.attach_socket(), 0o666)?;
    let guests = relay::listen(&broker.config.relay, broker.state.path())?;
    let relays = guests.iter().map(|guests| accept(broker, || guests.next(), attach::serve_guest));
    let next_client = async || attaches.accept().await.and_then(|(client, _)| client.into_std());
    let clients =
        accept(broker, &next_client, |broker, client, stranger| attach::serve_client(broker, &client, stranger));
    let listeners = Listeners::start(broker).await?;
    // A server may be slow, and other tasks should not wait for it.
    let busy = broker.busy();
    tokio::task::spawn_blocking(move || busy.finish_commits(Gate::has_interrupted_upload));
    tracing::info!(state = ?broker.state.path(), pid = std::process::id(), "serving");

    tokio::select! {
        _ = async { tokio::join!(clients, futures_util::future::join_all(relays)) } => {}
        () = keep_house(broker, idle_exit) => {}
        () = listeners.stop.notified() => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    // From here on a command starts a new broker, which waits for this one's lock.
    for socket in [broker.state.control_socket(), broker.state.orchestrator_socket(), broker.state.attach_socket()] {
        crate::disk::if_present(fs::remove_file(socket)).doing(|| "remove a socket".into())?;
    }
    broker.is_stopping.store(true, std::sync::atomic::Ordering::Relaxed);
    let ending = broker.clone();
    tokio::task::spawn_blocking(move || ending.end_all_sessions("the broker was stopped; what the task wrote is kept"))
        .await
        .doing(|| "end the mounts".into())?;
    let deadline = tokio::time::Instant::now() + FINISHING_TIME;
    while broker.has_work_under_way() && tokio::time::Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    broker.audit.seal();
    tokio::time::timeout(GOODBYE_TIME, listeners.close()).await.ok();
    tracing::info!("stopped");
    Ok(())
}

/// Serves each client on a thread of its own.
async fn accept<C: std::os::fd::AsFd + Send + 'static, F: Future<Output = io::Result<C>>>(
    broker: &Arc<Broker>,
    next: impl Fn() -> F,
    serve: fn(&Broker, C, Stranger) -> io::Result<()>,
) {
    let mut strangers = Strangers::default();
    loop {
        let accepted = async {
            let client = next().await?;
            let (place, busy) = (strangers.let_in(&client).await?, broker.busy());
            std::thread::Builder::new().name("keeper".into()).spawn(move || {
                if let Err(error) = serve(&busy, client, place) {
                    tracing::debug!(%error, "a mount ended badly");
                }
            })
        }
        .await;
        if let Err(error) = accepted {
            tracing::warn!(%error, "a mount could not be accepted");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

/// Returns once the broker has been idle for `idle_exit`.
async fn keep_house(broker: &Broker, idle_exit: Option<Duration>) {
    loop {
        let left = idle_exit.map_or(Duration::MAX, |limit| limit.saturating_sub(broker.idle_time()));
        if left.is_zero() {
            return;
        }
        tokio::time::sleep(left.min(HOUSEKEEPING_INTERVAL)).await;
        broker.keep_house();
        crate::syscalls::return_free_memory();
    }
}
