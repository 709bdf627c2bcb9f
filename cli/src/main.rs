//! The `leasefs` command. `serve` aside, it reaches the broker by gRPC only.
//!
//! Results go to stdout and everything else to stderr.

mod args;
mod client;
mod commands;
mod drafts;
mod environment;
mod failure;
mod input;
mod output;
mod profiles;
mod screens;
mod selection;
mod toolchains;

use std::process::ExitCode;

use clap::Parser;

use crate::args::{Args, Command};
use crate::failure::Failure;

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|first| first == leasefs_sandbox::LAUNCHER_ARGUMENT) {
        return leasefs_sandbox::launcher_main();
    }
    let command = Args::parse().command;
    let own_failure = if matches!(command, Command::Run(_)) { failure::RUN_FAILED } else { failure::FAILED };
    // Neither a broker nor a sandbox may inherit whatever the caller left open.
    let outcome = leasefs_sandbox::close_inherited_on_exec().map_err(|error| {
        Failure::new(format!("cannot close inherited descriptors: {error}\nleasefs needs Linux 5.12 or later."))
    });
    ExitCode::from(
        outcome.and_then(|()| commands::dispatch(command)).unwrap_or_else(|failure| failure.report(own_failure)),
    )
}
