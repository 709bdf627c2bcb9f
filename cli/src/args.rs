//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use clap::{Parser, Subcommand};
use leasefs_fuse_client::MountArgs;
use leasefs_schema::TaskName;
use leasefs_schema::units::Period;

const EXAMPLE: &str = "\
Example:
  leasefs run --name fix -- sh -c 'sed -i s/foo/bar/ src/*.rs'
  leasefs diff fix
  leasefs commit fix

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
    Run(RunArgs),
    /// List the tasks
    Ls {
        #[arg(long)]
        json: bool,
    },
    /// Show a task's state, usage, commits and changes
    Show {
        task: TaskName,
        #[arg(long)]
        json: bool,
    },
    /// Print a task's changes as a patch that `git apply` takes
    Diff(DiffArgs),
    /// Apply a task's changes to the host: all of them, or none
    Commit(CommitArgs),
    /// Delete a task and its uncommitted work
    Discard { task: TaskName },
    /// Make a task, or renew one, and print its token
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
    Sign(SignArgs),
    /// Make, trust and retire the keys that sign tokens offline
    #[command(subcommand)]
    Key(KeyCommand),
    /// Mount a task for a sandbox of your own, until SIGTERM
    Mount(MountArgs),
    /// Let a task read more paths, also while it runs
    Allow {
        task: TaskName,
        #[arg(required = true)]
        paths: Vec<OsString>,
        /// Let it change and commit them too
        #[arg(long)]
        write: bool,
    },
    /// Take paths back from a task, even those that it has open
    Withdraw {
        task: TaskName,
        #[arg(required = true)]
        paths: Vec<OsString>,
    },
    /// Let a task open files that it is waiting for, or commit held changes; with no task, list what waits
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
    Revoke(Target),
    /// Pause tasks and their processes until `thaw`
    Freeze(Target),
    /// Resume frozen tasks
    Thaw(Target),
    /// Show what tasks read, changed and were refused, or verify that record
    Audit(AuditArgs),
    /// Run the broker in the foreground
    Serve {
        #[arg(long, hide = true)]
        on_demand: bool,
    },
    /// End every mount and the broker; tasks keep their work
    Stop,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Target {
    pub task: Option<TaskName>,
    /// Every task of this agent
    #[arg(long, value_name = "NAME")]
    pub agent: Option<String>,
    /// Every task of this workflow
    #[arg(long, value_name = "NAME")]
    pub workflow: Option<String>,
    /// Every task that this key signed; `revoke` also ends the trust in it
    #[arg(long, value_name = "NAME")]
    pub key: Option<String>,
    /// Every task
    #[arg(long)]
    pub all: bool,
}

#[derive(clap::Args)]
pub struct GrantSource {
    /// The task's rules [default: its earlier ones, or all of the enclosing project]
    #[arg(long, value_name = "FILE")]
    pub manifest: Option<PathBuf>,
    /// Start with that task's home, scratch and ignored files, such as installed dependencies
    #[arg(long, value_name = "TASK")]
    pub from: Option<TaskName>,
}

#[derive(clap::Args)]
pub struct RunArgs {
    /// The task to make, continue or join [default: a new one]
    #[arg(long, value_name = "TASK")]
    pub name: Option<TaskName>,
    #[command(flatten)]
    pub source: GrantSource,
    /// Run the task that this token was granted for
    #[arg(long, value_name = "FILE", conflicts_with_all = ["manifest", "from"])]
    pub token_file: Option<PathBuf>,
    /// Commit the changes if the command succeeds
    #[arg(long)]
    pub commit: bool,
    /// Discard the task afterwards; with --commit, only if it was committed
    #[arg(long)]
    pub rm: bool,
    /// Let the task read a hidden file, such as .env
    #[arg(long, value_name = "PATH", conflicts_with = "token_file")]
    pub read: Vec<OsString>,
    /// Pass a variable into the sandbox
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    pub env: Vec<OsString>,
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Selected {
    pub task: TaskName,
    /// Only these files or folders; naming an ignored one includes it
    pub paths: Vec<OsString>,
    /// Take the task's git commits, for the branch leasefs/TASK, in place of its files
    #[arg(long, conflicts_with = "paths")]
    pub branch: bool,
}

#[derive(clap::Args)]
pub struct DiffArgs {
    #[command(flatten)]
    pub selected: Selected,
    /// Count each file's added and removed lines
    #[arg(long, conflicts_with_all = ["name_status", "branch"])]
    pub stat: bool,
    /// List each path with A, M, D or T
    #[arg(long)]
    pub name_status: bool,
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct CommitArgs {
    #[command(flatten)]
    pub selected: Selected,
    /// A message for the commit's receipt
    #[arg(short, long, value_name = "MSG")]
    pub message: Option<String>,
    /// Commit only if the changes still have this digest
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub digest: Option<String>,
    /// Approve the held changes
    #[arg(long)]
    pub approve: bool,
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct AuditArgs {
    #[command(subcommand)]
    pub check: Option<AuditCheck>,
    /// What this task touched
    #[arg(long)]
    pub task: Option<TaskName>,
    /// Who touched this file or folder
    #[arg(long)]
    pub path: Option<PathBuf>,
    /// grant, read, change, refusal, approval, commit, revocation, discard or checkpoint
    #[arg(long, value_delimiter = ',')]
    pub kind: Vec<String>,
    /// How long ago, such as 2h, or a time in UTC, such as 2027-01-31 or 2027-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_since)]
    pub since: Option<u64>,
    /// Keep printing new records
    #[arg(short, long)]
    pub follow: bool,
    /// Print JSON Lines
    #[arg(long)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum AuditCheck {
    /// Check that no record was edited, removed or reordered
    Verify {
        /// Also check that nothing was cut since `audit checkpoint` wrote this file
        #[arg(long, value_name = "FILE")]
        checkpoint: Option<PathBuf>,
    },
    /// Print a signed checkpoint, to keep somewhere else
    Checkpoint,
}

/// In milliseconds since 1970.
fn parse_since(text: &str) -> Result<u64, &'static str> {
    let ago = humantime::parse_duration(text).ok().and_then(|ago| SystemTime::now().checked_sub(ago));
    let time = ago.or_else(|| {
        [text, &format!("{text} 00:00:00")].into_iter().find_map(|text| humantime::parse_rfc3339_weak(text).ok())
    });
    let time = time.ok_or("write a duration such as 2h, or a time in UTC such as 2027-01-31T09:00:00Z")?;
    Ok(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64)
}

#[derive(clap::Args)]
pub struct AnswerSubject {
    pub task: Option<TaskName>,
    /// Files that the task is waiting to open
    pub paths: Vec<OsString>,
    /// The change set with this digest, which `diff` prints
    #[arg(long, requires = "task", conflicts_with = "paths")]
    pub digest: Option<String>,
}

#[derive(clap::Args)]
pub struct DelegateArgs {
    /// The token to narrow
    #[arg(long, value_name = "FILE")]
    pub token_file: PathBuf,
    /// A sub-agent, with a task of its own named PARENT.NAME [default: one call on the same overlay]
    #[arg(long)]
    pub name: Option<TaskName>,
    /// Rules to add: a manifest without `store` and `at`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["read", "write"])]
    pub manifest: Option<PathBuf>,
    /// In place of a manifest: a pattern that it may read [default with --write: all]
    #[arg(long, value_name = "PATTERN")]
    pub read: Vec<String>,
    /// In place of a manifest: a pattern that it may change
    #[arg(long, value_name = "PATTERN")]
    pub write: Vec<String>,
    /// Such as 30s; it never outlasts the token
    #[arg(long, value_name = "TIME", value_parser = |text: &str| Period::try_from(text.to_owned()))]
    pub expires: Option<Period>,
}

#[derive(clap::Args)]
pub struct SignArgs {
    /// The secret key, from `leasefs key new`
    #[arg(long, value_name = "FILE")]
    pub key: PathBuf,
    /// The broker.pub of the one broker that is to honour it
    #[arg(long, value_name = "FILE")]
    pub broker: PathBuf,
    #[arg(long, value_name = "TASK")]
    pub name: TaskName,
    /// Relative folders in it start from the current one
    #[arg(long, value_name = "FILE")]
    pub manifest: PathBuf,
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Write a new secret key to FILE, and print its public key; needs no broker
    New { file: PathBuf },
    /// Honour the tokens that a key signs
    Trust {
        name: String,
        /// A file with the public key
        file: PathBuf,
    },
    /// Let the key's tasks go on, and accept no new ones
    Retire { name: String },
    /// List the keys
    Ls {
        #[arg(long)]
        json: bool,
    },
}
