//! The broker's copy of a repository's commits, without their history, and its talk with the original.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use leasefs_schema::text::escape_text;

use super::{Git, is_object_id};
use crate::disk;
use crate::store::settings::Settings;

/// The secrets go by environment, which other users cannot read.
const HELPER: &str =
    r#"!f() { test "$1" != get || printf 'username=%s\npassword=%s\n' "$LEASEFS_USERNAME" "$LEASEFS_PASSWORD"; }; f"#;

pub struct Mirror {
    pub folder: PathBuf,
    pub url: String,
    pub git: Git,
    /// The same, with leave to reach the original.
    online: Git,
}

impl Mirror {
    pub fn new(mirrors: &Path, url: String, settings: &Settings) -> Self {
        let folder = mirrors.join(&blake3::hash(url.as_bytes()).to_hex()[..32]);
        let seconds = settings.timeout().as_secs().max(1).to_string();
        let mut config = vec![
            ("http.lowSpeedLimit", "1"),
            ("http.lowSpeedTime", &seconds),
            ("gc.auto", "0"),
            ("maintenance.auto", "false"),
        ];
        // A reset comes first, so that none of the user's helpers stores the config's password.
        config
            .extend(settings.password.iter().flat_map(|_| [("credential.helper", ""), ("credential.helper", HELPER)]));
        config.extend(settings.username.iter().map(|name| ("credential.username", name.as_str())));
        config.extend(url.starts_with("http:").then_some(("http.proxy", "")));
        config.push(("http.followRedirects", "false"));
        let git = Git::new(&folder);
        let protocol = url.split(':').next().unwrap_or_default();
        let mut online = git.clone().with_env("GIT_ALLOW_PROTOCOL", protocol).with_env("GIT_TERMINAL_PROMPT", "0");
        online = online.with_env("GIT_CONFIG_COUNT", config.len().to_string());
        for (index, (key, value)) in config.into_iter().enumerate() {
            online = online
                .with_env(format!("GIT_CONFIG_KEY_{index}"), key)
                .with_env(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        if let Some(password) = &settings.password {
            online = online
                .with_env("LEASEFS_USERNAME", settings.username.as_deref().unwrap_or("git"))
                .with_env("LEASEFS_PASSWORD", password);
        }
        if protocol == "ssh"
            && ["GIT_SSH", "GIT_SSH_COMMAND"].iter().all(|name| std::env::var_os(name).is_none())
            && !matches!(git.answer(&["config", "--get", "core.sshCommand"]), Ok(Some(_)))
        {
            online = online.with_env(
                "GIT_SSH_COMMAND",
                format!("ssh -o BatchMode=yes -o ConnectTimeout={seconds} -o ServerAliveInterval={seconds}"),
            );
        }
        Self { folder, url, git, online }
    }

    /// Makes the mirror if need be, for ids like this one. The lock lasts until it is dropped.
    pub fn prepare(&self, id: Option<&str>) -> io::Result<fs::File> {
        disk::create_private_folder(&self.folder)?;
        let lock = disk::private_file().open(self.folder.join("leasefs.lock"))?;
        lock.lock()?;
        if !self.folder.join("objects/pack").exists() {
            let format =
                if id.is_some_and(|id| id.len() == 64) { "--object-format=sha256" } else { "--object-format=sha1" };
            self.git.output(&["init", "--quiet", "--bare", "--template=", format])?;
        }
        Ok(lock)
    }

    fn has(&self, commit: &str) -> bool {
        // A ref is made only after all of a commit's objects have come.
        matches!(self.git.answer(&["rev-parse", "--quiet", "--verify", &format!("refs/whole/{commit}")]), Ok(Some(_)))
    }

    pub fn mark_whole(&self, commit: &str) -> io::Result<()> {
        self.git.output(&["update-ref", &format!("refs/whole/{commit}"), commit]).map(drop)
    }

    /// Gets the commit with this id from `source`, a ref or that id. Returns what came.
    fn fetch(&self, id: &str, source: &str) -> io::Result<String> {
        if self.has(id) {
            return Ok(id.into());
        }
        let _lock = self.prepare(Some(id))?;
        // Only a git that was killed leaves this behind.
        disk::if_present(fs::remove_file(self.folder.join("shallow.lock")))?;
        self.online.output(&[
            "fetch",
            "--quiet",
            "--depth=1",
            "--no-tags",
            "--no-recurse-submodules",
            "--",
            &self.url,
            source,
        ])?;
        let commit = self.git.answer(&["rev-parse", "--quiet", "--verify", "FETCH_HEAD^{commit}"])?;
        let commit = commit.ok_or_else(|| io::Error::other(format!("{source} is no commit")))?;
        self.mark_whole(&commit).map(|()| commit)
    }

    /// The commit of the first of these full refs or ids that the original has.
    pub fn find(&self, names: &[String]) -> io::Result<Option<String>> {
        if let [id] = names
            && is_object_id(id)
        {
            return self.fetch(&id.to_lowercase(), id).map(Some);
        }
        let patterns: Vec<_> = names.iter().flat_map(|name| [format!("{name}^{{}}"), name.clone()]).collect();
        let arguments: Vec<_> =
            ["ls-remote", "--", &self.url].into_iter().chain(patterns.iter().map(String::as_str)).collect();
        let listed = String::from_utf8_lossy_owned(self.online.output(&arguments)?);
        let ids: HashMap<_, _> =
            listed.lines().filter_map(|line| line.split_once('\t')).map(|(id, name)| (name, id)).collect();
        let found =
            patterns.iter().find_map(|name| Some((*ids.get(name.as_str()).filter(|id| is_object_id(id))?, name)));
        found.map(|(id, name)| self.fetch(id, name.trim_end_matches("^{}"))).transpose()
    }

    pub fn has_branches(&self) -> io::Result<bool> {
        Ok(!self.online.output(&["ls-remote", "--heads", "--", &self.url])?.is_empty())
    }

    /// Moves the branch to `commit`, if it is still at `from`.
    pub fn push(&self, commit: &str, branch: &str, from: Option<&str>) -> io::Result<()> {
        let lease = format!("--force-with-lease={branch}:{}", from.unwrap_or_default());
        let arguments = [
            "push",
            "--quiet",
            "--no-verify",
            "--no-follow-tags",
            "--recurse-submodules=no",
            &lease,
            "--",
            &self.url,
            &format!("{commit}:{branch}"),
        ];
        self.online.output(&arguments).map(drop)
    }

    /// The user's name and address, as a commit has them.
    pub fn identity(&self) -> String {
        let known = self.git.answer(&["-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT"]).ok().flatten();
        escape_text(
            known
                .unwrap_or_else(|| format!("leasefs <leasefs@localhost> {} +0000", crate::time::now_ms() / 1000))
                .as_bytes(),
        )
    }
}
