//! The command line.

mod options;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Parser, Subcommand};
use leasefs_fuse_client::MountArgs;
use leasefs_schema::TaskName;

pub use options::*;

const EXAMPLE: &str = "\
Example:
  leasefs run --name fix -- sh -c 'sed -i s/foo/bar/ src/*.rs'
  leasefs review fix
  leasefs undo fix

`leasefs help COMMAND` has examples. Where TASK may be left out, it is this folder's latest.

Exit codes: 0 done, 1 error, 2 usage, 3 conflict, 4 approval needed.
State is kept in $LEASEFS_HOME, by default ~/.local/state/leasefs.";

/// Runs a command on a private view of your project, so that you can review its changes before
/// they reach your files.
#[derive(Parser)]
#[command(name = "leasefs", version, after_help = EXAMPLE)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command in a sandbox whose changes stay in a task
    #[command(after_help = "Examples:
  leasefs run -- cargo test
  leasefs run --name fix --manifest leasefs.toml -- sh
  leasefs run --profile claude,npm -- claude
  leasefs run --commit --rm -- cargo fmt")]
    Run(RunArgs),
    /// List the tasks
    Ls {
        #[arg(long)]
        json: bool,
    },
    /// Show a task's state, usage, commits and changes
    Show {
        task: Option<TaskName>,
        #[arg(long)]
        json: bool,
    },
    /// Print a task's changes as a patch that `git apply` takes
    #[command(after_help = "Examples:
  leasefs diff fix --stat
  leasefs diff fix src/main.rs
  leasefs diff fix --from before-run-2")]
    Diff(DiffArgs),
    /// Apply a task's changes to the host: all of them, or none
    #[command(after_help = "Examples:
  leasefs commit fix
  leasefs commit fix src
  leasefs commit fix --branch")]
    Commit(CommitArgs),
    /// Read a task's changes on a full screen, and commit, approve or discard them
    Review { task: Option<TaskName> },
    /// Follow live tasks, their refusals and what waits for you, on a full screen
    Watch,
    /// Take a task's last commit back out of your files, and into the task
    Undo { task: TaskName },
    /// Settle a task's conflicts inside the task, to be reviewed again
    #[command(after_help = "Examples:
  leasefs merge fix
  leasefs merge fix Cargo.lock --take host")]
    Merge(MergeArgs),
    /// Delete a task and its uncommitted work, or only its changes to some paths
    Discard {
        task: TaskName,
        paths: Vec<OsString>,
        /// Even though it is quarantined; its export stays
        #[arg(long, conflicts_with = "paths")]
        quarantined: bool,
    },
    /// Delete the tasks that have ended and hold only scratch and ignored files
    Clean {
        /// Only say which would go
        #[arg(short = 'n', long)]
        dry_run: bool,
    },
    /// Save a task's work as it is now; with no name, list its snapshots
    #[command(after_help = "Examples:
  leasefs snapshot fix tests-pass
  leasefs snapshot fix")]
    Snapshot(SnapshotArgs),
    /// Put a task's work back as a snapshot has it
    #[command(after_help = "Example:
  leasefs rollback fix tests-pass")]
    Rollback { task: TaskName, snapshot: TaskName },
    /// Start a new task with another's rules and work
    #[command(after_help = "Example:
  leasefs fork fix other-way; leasefs run --name other-way -- sh")]
    Fork {
        task: TaskName,
        new: TaskName,
        /// Take the work from this snapshot
        #[arg(long, value_name = "SNAPSHOT")]
        from: Option<TaskName>,
    },
    /// Say what a task may do at a path, by which rule, and what would allow the rest
    #[command(allow_missing_positional = true)]
    #[command(after_help = "Example:
  leasefs why fix .env")]
    Why {
        task: Option<TaskName>,
        path: OsString,
        #[arg(long)]
        json: bool,
    },
    /// Write a manifest that fits the project in this folder
    Init {
        /// Where to write it; - is stdout
        #[arg(default_value = "leasefs.toml")]
        file: PathBuf,
    },
    /// Check a manifest, and point out patterns that name nothing
    Check {
        #[arg(default_value = "leasefs.toml")]
        file: PathBuf,
    },
    /// Print the least manifest that covers what a task has done
    #[command(after_help = "Example:
  leasefs propose fix >leasefs.toml")]
    Propose { task: Option<TaskName> },
    /// Make a task, or renew one, and print its token
    #[command(after_help = "Example:
  leasefs grant --name job --manifest leasefs.toml >token")]
    Grant {
        #[arg(long, value_name = "TASK")]
        name: TaskName,
        #[command(flatten)]
        source: GrantSource,
    },
    /// Print a narrower token, for a sub-agent or for one call; needs no broker
    #[command(after_help = "Examples:
  leasefs delegate --token-file lead --name tester --write tests >tester
  leasefs delegate --token-file lead --read '**' --expires 30s >call")]
    Delegate(DelegateArgs),
    /// Print a token that is signed with an issuer's key; needs no broker
    #[command(after_help = "Example:
  leasefs sign --key ci.key --broker broker.pub --name job --manifest leasefs.toml >token")]
    Sign(SignArgs),
    /// Make, trust and retire the keys that sign tokens offline
    #[command(subcommand)]
    Key(KeyCommand),
    /// Add, list and test the buckets and repositories that manifests can name
    #[command(subcommand)]
    Store(StoreCommand),
    /// Mount a task for a sandbox of your own, until SIGTERM
    #[command(after_help = "Example:
  leasefs mount --token-file token /mnt/job &")]
    Mount(MountArgs),
    /// Let a task reach more paths, hosts or ports, also while it runs
    #[command(after_help = "Examples:
  leasefs allow fix .env
  leasefs allow fix --write docs
  leasefs allow fix --host docs.rs")]
    Allow {
        #[command(flatten)]
        rights: Rights,
        /// Let it change and commit them too
        #[arg(long)]
        write: bool,
    },
    /// Take paths, hosts or ports back from a task, even those that it has open
    Withdraw(Rights),
    /// Let a task open files that it is waiting for, or commit held changes; with no task, list what waits
    #[command(after_help = "Examples:
  leasefs approve
  leasefs approve fix fixtures/private/a.csv")]
    Approve {
        #[command(flatten)]
        subject: AnswerSubject,
        /// Do not ask again for these paths in this task
        #[arg(long, requires = "paths")]
        always: bool,
        /// List only the commits that wait
        #[arg(long, conflicts_with = "task")]
        held: bool,
        /// List the opens that wait, or with --held the commits
        #[arg(long, conflicts_with = "task")]
        json: bool,
    },
    /// Refuse waiting opens, or take the approval of changes back
    #[command(arg_required_else_help = true)]
    Deny(AnswerSubject),
    /// Check a commit's receipt, with no broker, and print what it states
    VerifyReceipt {
        /// A DSSE envelope, or the output of `commit --json`
        file: PathBuf,
        /// The signing broker's broker.pub [default: your own broker's]
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
    },
    /// Start leases afresh, and resume the tasks whose lease has lapsed
    Renew(Target),
    /// End access for good, and keep the work
    #[command(after_help = "Examples:
  leasefs revoke fix
  leasefs revoke --agent refactor-bot")]
    Revoke(Target),
    /// Pause tasks and their processes until `thaw`
    Freeze(Target),
    /// Resume frozen tasks, and lift what the monitor has restricted
    Thaw(Target),
    /// End access for good, and keep and export the work as evidence
    Quarantine(Target),
    /// List the labels that commits have put on files
    Labels {
        /// Only this file or folder
        path: Option<PathBuf>,
        /// Take them off
        #[arg(long, requires = "path")]
        clear: bool,
        #[arg(long)]
        json: bool,
    },
    /// Check this host, and prove a sandbox's walls from inside
    Doctor {
        /// Probe where this command runs, such as in a sandbox of your own
        #[arg(long)]
        here: bool,
        /// Probe a sandbox with this OCI seccomp profile
        #[arg(long, value_name = "FILE", conflicts_with = "here")]
        seccomp: Option<PathBuf>,
        #[arg(long)]
        json: bool,
    },
    /// Show what tasks read, changed and were refused, or verify that record
    #[command(after_help = "Examples:
  leasefs audit --task fix
  leasefs audit --path src/main.rs --since 2h
  leasefs audit verify")]
    Audit(AuditArgs),
    /// Run the broker in the foreground
    Serve {
        #[arg(long, hide = true)]
        on_demand: bool,
    },
    /// End every mount and the broker; tasks keep their work
    Stop,
    /// Print the completions for a shell
    #[command(after_help = "Example:
  leasefs completions bash >~/.local/share/bash-completion/completions/leasefs")]
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(after_help = "Example:
  leasefs man ~/.local/share/man/man1")]
    Man { folder: PathBuf },
}
