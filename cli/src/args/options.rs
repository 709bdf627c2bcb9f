//! The options of the commands that have many.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use clap::Subcommand;
use leasefs_schema::TaskName;
use leasefs_schema::units::Period;

use crate::profiles::Profile;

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

#[derive(Clone, Default, clap::Args)]
#[group(id = "network", multiple = true)]
pub struct NetworkArgs {
    /// A host, such as pypi.org, '*.example.com:8443' or 'GET example.org'
    #[arg(long, visible_alias = "allow-host", value_name = "HOST")]
    pub host: Vec<String>,
    /// A port of the host's loopback, to be reached from inside
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u32).range(1..65536))]
    pub connect: Vec<u32>,
    /// A port of the sandbox's loopback, to be reached from the host's
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u32).range(1..65536))]
    pub publish: Vec<u32>,
    /// A credential in the broker's config, to be added to requests
    #[arg(long, value_name = "NAME")]
    pub credential: Vec<String>,
}

#[derive(clap::Args)]
pub struct Rights {
    pub task: TaskName,
    #[arg(required_unless_present = "network")]
    pub paths: Vec<OsString>,
    #[command(flatten)]
    pub network: NetworkArgs,
}

#[derive(clap::Args)]
pub struct RunArgs {
    /// The task to make, continue or join [default: a new one]
    #[arg(long, value_name = "TASK")]
    pub name: Option<TaskName>,
    #[command(flatten)]
    pub source: GrantSource,
    /// Run the task that this token was granted for
    #[arg(long, value_name = "FILE", conflicts_with_all = ["manifest", "from", "network"])]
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
    /// What an agent or a registry needs; your key or login stays outside
    #[arg(long, value_name = "NAME", value_delimiter = ',', conflicts_with = "token_file")]
    pub profile: Vec<Profile>,
    #[command(flatten)]
    pub network: NetworkArgs,
    /// An OCI seccomp profile, in place of the built-in filter
    #[arg(long, value_name = "FILE")]
    pub seccomp: Option<PathBuf>,
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Selected {
    /// Only these files or folders; naming an ignored one includes it
    pub paths: Vec<OsString>,
    /// Take the task's git commits, for the branch leasefs/TASK, in place of its files
    #[arg(long, conflicts_with = "paths")]
    pub branch: bool,
}

#[derive(clap::Args)]
pub struct DiffArgs {
    pub task: Option<TaskName>,
    #[command(flatten)]
    pub selected: Selected,
    /// Show what the task has changed since this snapshot
    #[arg(long, value_name = "SNAPSHOT", conflicts_with = "branch")]
    pub from: Option<TaskName>,
    /// And up to this one
    #[arg(long, value_name = "SNAPSHOT", requires = "from")]
    pub to: Option<TaskName>,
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
    pub task: TaskName,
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
    /// grant, read, change, refusal, approval, commit, revocation, discard, network, label, report, alert or checkpoint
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

#[derive(clap::Args)]
pub struct MergeArgs {
    pub task: TaskName,
    /// Only the conflicts at these files or folders
    pub paths: Vec<OsString>,
    /// Where both changed the same lines, write both versions between markers, as git does
    #[arg(long)]
    pub markers: bool,
    /// In place of merging, keep one side
    #[arg(long, value_name = "SIDE", conflicts_with = "markers")]
    pub take: Option<Side>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Side {
    Host,
    Task,
}

#[derive(clap::Args)]
pub struct SnapshotArgs {
    pub task: Option<TaskName>,
    pub name: Option<TaskName>,
    /// Delete the snapshot of that name
    #[arg(long, requires = "name")]
    pub delete: bool,
    #[arg(long, conflicts_with = "name")]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Add a store to the broker's config
    #[command(after_help = "Examples:
  leasefs store add data s3://bucket/prefix --profile work
  leasefs store add app git+https://example.com/app.git --user bot   # asks for the password")]
    Add(AddStoreArgs),
    /// List the stores
    Ls {
        #[arg(long)]
        json: bool,
    },
    /// Check that a store can be read, and that commits to a bucket would be safe
    Test { name: String },
}

#[derive(clap::Args)]
pub struct AddStoreArgs {
    pub name: String,
    /// s3://BUCKET[/PREFIX], or git+https://, git+ssh:// or git+file:// and a repository
    pub url: String,
    /// The server of a bucket that is not at AWS
    #[arg(long, value_name = "URL")]
    pub endpoint: Option<String>,
    #[arg(long)]
    pub region: Option<String>,
    /// An access key's id, or a user name. The secret is asked for, or read from stdin
    #[arg(long, value_name = "ID", group = "credentials")]
    pub user: Option<String>,
    /// Take the keys from this profile in ~/.aws
    #[arg(long, group = "credentials")]
    pub profile: Option<String>,
    /// Use the identity that the cloud gives this machine
    #[arg(long, group = "credentials")]
    pub instance_identity: bool,
    /// Use no credentials, as for a public bucket
    #[arg(long, group = "credentials")]
    pub anonymous: bool,
}
