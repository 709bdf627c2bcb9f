//! `leasefs mount` without the rest of leasefs, for images that only need to attach.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use leasefs_fuse_client::MountArgs;

/// Mounts a leasefs task, and stays in the foreground until it is unmounted.
#[derive(Parser)]
#[command(name = "leasefs-mount", version)]
struct Args {
    /// The broker's attach socket
    #[arg(long, value_name = "PATH", required_unless_present = "broker", conflicts_with = "broker")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    mount: MountArgs,
}

fn main() -> ExitCode {
    let args = Args::parse();
    match args.mount.run(&args.socket.unwrap_or_default()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("leasefs-mount: {error}");
            ExitCode::FAILURE
        }
    }
}
