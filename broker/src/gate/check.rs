//! Shows a change set to the user's own check command, such as a secret scanner.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use leasefs_schema::text::escape_text;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Signal};
use serde_json::json;

use super::ChangeSet;
use crate::disk;
use crate::task::Work;

/// Scanners use 1 and 2 for findings and for their own failures, and both of those only hold.
const REFUSE: i32 = 100;
const MAX_REASON_BYTES: u64 = 2000;

pub struct Check {
    /// Empty if there is none.
    pub command: Vec<String>,
    pub timeout: Duration,
}

/// Each comes with the reason, for a person.
pub enum Objection {
    Hold(String),
    Refuse(String),
}

/// A change set written out for the check command. Its files are deleted when it is dropped.
pub struct Submission {
    pub digest: String,
    folder: PathBuf,
}

impl Drop for Submission {
    fn drop(&mut self) {
        // What is left goes with the task.
        fs::remove_dir_all(&self.folder).ok();
    }
}

impl Submission {
    pub fn write(
        work: &Work,
        changes: &ChangeSet,
        read: &[String],
        patch: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Self> {
        let submission =
            Self { digest: changes.digest(), folder: work.task.folder.join("scratch").join(disk::random_hex()) };
        disk::create_private_folder(&submission.folder)?;
        let mut file = BufWriter::new(disk::private_file().open(submission.folder.join("patch"))?);
        patch(&mut file).and_then(|()| file.flush())?;
        let paths = changes.mounts.iter().flat_map(|mount| {
            mount.changes.iter().map(|change| json!({ "path": mount.store.host_path(&change.path).to_string_lossy(), "deleted": change.new.is_none() }))
        });
        let manifest = &work.grant.claims.manifest;
        let input = json!({
            "task": work.task.name, "agent": manifest.agent, "intent": manifest.intent, "manifest": manifest,
            "digest": submission.digest, "changes": paths.collect::<Vec<_>>(), "read": read,
        });
        fs::write(submission.folder.join("input"), input.to_string()).map(|()| submission)
    }
}

impl Check {
    /// The digest that was checked, and what the command said of it.
    pub fn run(&self, submission: Submission) -> (String, Option<Objection>) {
        let objection = match self.execute(&submission.folder) {
            Ok((status, _)) if status.success() => None,
            Ok((status, said)) if status.code() == Some(REFUSE) => {
                Some(Objection::Refuse(format!("the check command refuses it: {said}")))
            }
            Ok((status, said)) => Some(Objection::Hold(format!("the check command holds it ({status}): {said}"))),
            Err(error) => Some(Objection::Hold(format!("the check command failed: {error}"))),
        };
        (submission.digest.clone(), objection)
    }

    fn execute(&self, folder: &Path) -> io::Result<(ExitStatus, String)> {
        let mut output = disk::private_file().truncate(true).open(folder.join("output"))?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env("LEASEFS_PATCH", folder.join("patch")).current_dir("/").process_group(0);
        let mut child = command
            .stdin(File::open(folder.join("input"))?)
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?)
            .spawn()?;
        let pid = Pid::from_child(&child);
        let finished = rustix::process::pidfd_open(pid, PidfdFlags::empty()).and_then(|exit| {
            rustix::event::poll(&mut [PollFd::new(&exit, PollFlags::IN)], self.timeout.try_into().ok().as_ref())
        });
        // Until it is waited for, its number cannot be another process's.
        rustix::process::kill_process_group(pid, Signal::KILL).ok();
        let status = child.wait()?;
        if finished? == 0 {
            return Err(io::Error::other(format!("it took longer than {}", humantime::format_duration(self.timeout))));
        }
        let mut said = Vec::new();
        output.rewind()?;
        output.take(MAX_REASON_BYTES).read_to_end(&mut said)?;
        Ok((status, escape_text(said.trim_ascii()).replace('\n', "; ")))
    }
}
