//! `serve` and `stop`.

use leasefs_broker::{Lifetime, StateFolder};
use leasefs_proto::socket;
use leasefs_proto::v1::StopRequest;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::output::style::note;

pub fn serve(state: StateFolder, on_demand: bool) -> Result<()> {
    let level = std::env::var("LEASEFS_LOG").map_or(Ok(LevelFilter::INFO), |level| level.parse());
    let level = level.map_err(|_| Failure::new("LEASEFS_LOG must be off, error, warn, info, debug or trace"))?;
    // Libraries' own detail can hold request headers, and so credentials.
    let ours = Targets::new().with_target("leasefs", level).with_default(level.min(LevelFilter::WARN));
    tracing_subscriber::registry().with(fmt::layer().with_writer(std::io::stderr).with_target(false)).with(ours).init();
    if on_demand {
        // It outlives the command that started it, and that command's terminal.
        rustix::process::setsid().map_err(std::io::Error::from)?;
    }
    Ok(leasefs_broker::serve(state, if on_demand { Lifetime::OnDemand } else { Lifetime::UntilStopped })?)
}

pub fn stop(state: &StateFolder) -> Result<()> {
    let Ok(socket) = socket::connect(&state.control_socket()) else {
        note(&format!("No broker is running for {}.\n", state.path().display()));
        return Ok(());
    };
    let pid = rustix::net::sockopt::socket_peercred(&socket).map(|peer| peer.pid);
    let exit = pid
        .and_then(|pid| rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()))
        .map_err(std::io::Error::from)?;
    Client::over(socket)?.call(async |broker| broker.stop(StopRequest {}).await)?;
    let mut waits = [rustix::event::PollFd::new(&exit, rustix::event::PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut waits, None)).map_err(std::io::Error::from)?;
    note("Stopped the broker.\n");
    Ok(())
}
