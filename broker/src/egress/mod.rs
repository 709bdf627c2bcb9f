//! A sandbox's only way out: a proxy, and single ports, that the broker serves on its loopback.
//!
//! The sandbox hands over blank sockets from its own network namespace, which has no route. Each
//! sandbox has a runtime of its own, and everything that it has open ends with that. Every chunk of
//! every connection is put to the task's present lease and rules, so none passes after a cut.

mod inside;
pub mod mask;
mod pass;
mod permit;
mod ports;
pub mod proxy;
mod tls;
mod upstream;

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use tokio::task::JoinHandle;

use self::inside::Inside;
use self::permit::{Permit, Port};
use crate::broker::{Access, Broker};
use crate::error::{Doing, Result};

/// Returns when the sandbox has hung up.
pub fn serve(broker: &Broker, access: Access, client: &UnixStream) -> Result<()> {
    let starting = || "start the sandbox's proxy".to_owned();
    let permit = Arc::new(Permit::new(access, broker.gate.database.clone())?);
    permit.task().notice.set_authorities(&permit.authority.bundle()).doing(starting)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().doing(starting)?;
    let inside = Arc::new(Inside::new(client).doing(starting)?);
    let listening = (inside.clone(), permit.clone());
    let hung_up = runtime.spawn_blocking(move || listening.0.listen(&listening.1));
    let served = runtime.block_on(async {
        tokio::select! { _ = hung_up => Ok(()), failed = follow_rules(&permit, &inside) => failed }
    });
    // A lookup of a name cannot be cancelled.
    runtime.shutdown_background();
    permit.close();
    served
}

/// Keeps the listening ports in step with the task's rules.
async fn follow_rules(permit: &Arc<Permit>, inside: &Arc<Inside>) -> Result<()> {
    let mut open: HashMap<Port, JoinHandle<()>> = HashMap::new();
    for round in 0u64.. {
        let (changed, wanted) = (permit.task().changed.notified(), permit.ports());
        permit.task().notice.set_network(&permit.task().grant().claims.manifest.network);
        for (_, server) in open.extract_if(|port, _| !wanted.contains(port)).collect::<Vec<_>>() {
            server.abort();
            server.await.ok();
        }
        for port in wanted.into_iter().filter(|port| !open.contains_key(port)).collect::<Vec<_>>() {
            match ports::open(port, permit, inside).await {
                Ok(server) => drop(open.insert(port, server)),
                Err(error) if round == 0 => return Err(error),
                Err(error) => permit.refuse("listen", &port.to_string(), &error.to_string()),
            }
        }
        if round == 0 {
            inside.say_done().doing(|| "answer the sandbox".into())?;
        }
        changed.await;
    }
    Ok(())
}
