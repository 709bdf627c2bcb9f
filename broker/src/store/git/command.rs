//! Runs the host's git so that it runs no hook, and reaches no network unless it is told to.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use leasefs_schema::text::escape_text;
use rustix::fs::MemfdFlags;

#[derive(Clone)]
pub struct Git {
    git_dir: PathBuf,
    env: Vec<(String, OsString)>,
}

impl Git {
    pub fn new(git_dir: &Path) -> Self {
        Self { git_dir: git_dir.into(), env: Vec::new() }
    }

    pub fn with_env(mut self, name: impl Into<String>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    pub fn output(&self, args: &[&str]) -> io::Result<Vec<u8>> {
        self.output_from(args, b"")
    }

    pub fn output_from(&self, args: &[&str], input: &[u8]) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        self.run(args, file_of(input)?, |stdout| stdout.read_to_end(&mut output).map(drop))?;
        Ok(output)
    }

    /// One line of output, or `None` if git answers "no" with exit code 1.
    pub fn answer(&self, args: &[&str]) -> io::Result<Option<String>> {
        let output = self.command(args).output().map_err(not_started)?;
        match output.status.code() {
            Some(0) => Ok(Some(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())),
            Some(1) => Ok(None),
            _ => Err(failed(args, output.status, &output.stderr)),
        }
    }

    pub fn for_each_line(
        &self,
        args: &[&str],
        input: File,
        mut visit: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.run(args, input, |stdout| BufReader::new(stdout).split(b'\n').try_for_each(|line| visit(&line?)))
    }

    pub fn run(
        &self,
        args: &[&str],
        input: File,
        read: impl FnOnce(&mut dyn Read) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut errors = file_of(b"")?;
        let mut command = self.command(args);
        let mut child =
            command.stdin(input).stdout(Stdio::piped()).stderr(errors.try_clone()?).spawn().map_err(not_started)?;
        // The pipe closes with this statement, which ends a git that still has more to say.
        let outcome = read(&mut child.stdout.take().expect("it was piped"));
        let status = child.wait()?;
        outcome?;
        if status.success() {
            return Ok(());
        }
        let mut message = Vec::new();
        errors.rewind()?;
        errors.take(2000).read_to_end(&mut message)?;
        Err(failed(args, status, &message))
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new("git");
        let is_users_setup = |name: &str| {
            ["GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH", "GIT_ASKPASS"]
                .contains(&name)
                || name.starts_with("GIT_SSH")
                || name.starts_with("GIT_SSL")
        };
        for (name, _) in std::env::vars_os() {
            if name.to_str().is_some_and(|name| name.starts_with("GIT_") && !is_users_setup(name)) {
                command.env_remove(name);
            }
        }
        command.current_dir("/").stdin(Stdio::null());
        command
            .env("GIT_DIR", &self.git_dir)
            .env("GIT_NO_LAZY_FETCH", "1")
            .env("GIT_ALLOW_PROTOCOL", "")
            .env("LC_ALL", "C")
            .envs(self.env.iter().cloned());
        command.args(["--no-replace-objects", "--no-optional-locks"]);
        for setting in ["core.hooksPath=/dev/null", "core.fsmonitor=", "log.showSignature=false"] {
            command.args(["-c", setting]);
        }
        command.args(args);
        command
    }
}

/// Input as a file, so that neither side can block on a full pipe.
pub fn file_of(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("git", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

fn not_started(error: io::Error) -> io::Error {
    io::Error::other(format!("git did not start on the host: {error}"))
}

fn failed(args: &[&str], status: ExitStatus, stderr: &[u8]) -> io::Error {
    let message = escape_text(stderr.trim_ascii()).replace('\n', "; ");
    io::Error::other(format!("`git {}` failed ({status}): {message}", args[0]))
}
