//! A project, a home and a broker of its own for each test, with shell scripts as the language.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use hyper_util::rt::TokioIo;
use rustix::process::{Pid, Signal};
use tonic::transport::{Channel, Endpoint};

pub const LEASEFS: &str = env!("CARGO_BIN_EXE_leasefs");

/// Gives the user a FUSE device of their own, in a mount namespace that ends with the command.
const AS_USER: &str = r#"
    mount -t tmpfs -o mode=755 none "$WORLD/dev" && mknod -m "${FUSE_MODE:-666}" "$WORLD/dev/fuse" c 10 229 &&
    mount --bind "$WORLD/dev/fuse" /dev/fuse && exec setpriv --reuid "$0" --regid "$0" --clear-groups "$@""#;

/// `fails TEXT COMMAND...` succeeds if the command fails and says TEXT. `is TEXT` checks its input.
/// `spawn COMMAND...` starts one, and `join` succeeds if all of them do.
const PRELUDE: &str = r#"
    fails() { local said; if said=$("${@:2}" 2>&1 </dev/null); then echo "did not fail: ${*:2}" >&2; return 1; fi
        [[ $said == *"$1"* ]] || { echo "${*:2}: said '$said', not '$1'" >&2; return 1; }; }
    is() { local got; got=$(cat); [[ $got == "$1" ]] || { echo "got '$got', not '$1'" >&2; return 1; }; }
    spawn() { "$@" & spawned+=($!); }; join() { for pid in "${spawned[@]}"; do wait $pid; done; }
    trap 'echo "failed in line $LINENO of the script: ${BASH_COMMAND%%[ =]*}" >&2' ERR; umask 022
"#;

pub struct World {
    root: tempfile::TempDir,
    pub project: PathBuf,
    pub state: PathBuf,
    pub home: PathBuf,
    /// Who the scripts run as, if not root.
    user: Option<u32>,
    pub env: Vec<(String, String)>,
    /// A process in whose network and mount namespaces the scripts run.
    pub beside: Option<u32>,
    /// The command that mounts through a relay. With it, `inside` uses such a mount in place of a sandbox.
    pub relay: Option<String>,
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Its stdout, which is all that a test should trust of a script that must succeed.
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0).stdout
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert!(
            self.code == code,
            "exit code {}, not {code}\n--- stdout\n{}--- stderr\n{}",
            self.code,
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text) || self.stdout.contains(text),
            "no {text:?} in\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(
            !self.stderr.contains(text) && !self.stdout.contains(text),
            "{text:?} in\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }
}

impl World {
    pub fn new() -> Self {
        Self::of(None)
    }

    pub fn of(user: Option<u32>) -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests mount and change users; run them with tests/run");
        let root = tempfile::Builder::new()
            .prefix("leasefs-test-")
            .permissions(fs::Permissions::from_mode(0o755))
            .tempdir()
            .unwrap();
        let [project, state, home, bin, dev] =
            ["project", "state", "home", "bin", "dev"].map(|name| root.path().join(name));
        for folder in [&project, &home, &bin, &dev] {
            fs::create_dir(folder).unwrap();
        }
        fs::write(
            home.join(".gitconfig"),
            "[user]\nname = Test User\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n",
        )
        .unwrap();
        let world = Self { root, project, state, home, user, env: Vec::new(), beside: None, relay: None };
        // Another user may have no way to the build folder. A process of its own makes the copy,
        // since a descriptor open here could leak into a fork and keep the program from starting.
        let owner = user.unwrap_or(0);
        let install = format!("chown -R {owner}:{owner} . && (ln \"$0\" bin/leasefs 2>/dev/null || cp \"$0\" bin/)");
        assert!(
            Command::new("sh").args(["-c", &install, LEASEFS]).current_dir(world.root()).status().unwrap().success()
        );
        world
    }

    /// A git repository with one commit of whatever `setup` makes.
    pub fn with_repository(setup: &str) -> Self {
        let world = Self::new();
        world.sh(&format!("git init -q; {setup}\ngit add -A; git commit -qm first --allow-empty")).ok();
        world
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// A script that stops at its first error. `$WORLD` is a folder outside the project.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("env");
        if let Some(pid) = self.beside {
            command.args(["nsenter", "-n", "-m", "-t", &pid.to_string(), "env", "-C"]).arg(&self.project);
        }
        if let Some(user) = self.user {
            command.args(["unshare", "--mount", "--propagation", "slave", "sh", "-c", AS_USER, &user.to_string()]);
        }
        command.arg("bash");
        command
            .args(["-e", "-o", "pipefail", "-c", &format!("{PRELUDE}{script}")])
            .current_dir(&self.project)
            .stdin(Stdio::null())
            .env_clear();
        command.env("PATH", format!("{}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", self.root().display()));
        command
            .env("HOME", &self.home)
            .env("LEASEFS_HOME", &self.state)
            .env("WORLD", self.root())
            .env("LANG", "C.UTF-8");
        command.envs(self.env.iter().cloned());
        command
    }

    pub fn sh(&self, script: &str) -> Ran {
        let output = self.command(script).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let code = output.status.code().unwrap_or_else(|| 128 + output.status.signal().unwrap());
        Ran { code, stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    /// Runs a script in the sandbox of the task `t`.
    pub fn inside(&self, script: &str) -> Ran {
        let Some(_mounted) = self.relay.as_ref().map(|_| self.mount()) else { return self.run("--name t", script) };
        self.sh(&format!("cd $WORLD/mnt; {script}"))
    }

    pub fn run(&self, options: &str, script: &str) -> Ran {
        self.sh(&run_line(options, script))
    }

    /// Grants the task `t` a manifest of one mount on the project. `; ` separates its lines.
    pub fn grant(&self, rules: &str) {
        self.manifest("", rules);
        self.sh("leasefs grant --name t --manifest $WORLD/m.toml >$WORLD/token").ok();
    }

    pub fn manifest(&self, top: &str, rules: &str) {
        let text = format!("version = 1\n{top}\n[[mount]]\nstore = '.'\n{}\n", rules.replace("; ", "\n"));
        fs::write(self.root().join("m.toml"), text).unwrap();
    }

    /// Gives the next broker this config.
    pub fn configure(&self, config: &str) {
        self.sh("mkdir -p $LEASEFS_HOME; leasefs stop").ok();
        fs::write(self.state.join("config.toml"), config).unwrap();
    }

    pub fn changes(&self) -> String {
        self.sh("leasefs diff t --name-status").ok().replace('\t', " ").trim_end().replace('\n', ", ")
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.project.join(path)).unwrap()
    }

    /// Mounts the task `t`, which is granted the whole project unless it exists.
    pub fn mount(&self) -> Mounted {
        let at = self.root().join("mnt");
        self.sh("mkdir -p $WORLD/mnt; leasefs grant --name t >$WORLD/token").ok();
        let process = self
            .command(&format!(
                "exec {} --token-file $WORLD/token $WORLD/mnt 2>$WORLD/mount.log",
                self.relay.as_deref().unwrap_or("leasefs mount")
            ))
            .spawn()
            .unwrap();
        eventually("the mount to appear", || is_mounted(&at));
        Mounted { at, process }
    }

    /// A shell that stays running in the sandbox of the task `t`.
    pub fn shell(&self) -> Shell {
        self.shell_with("--name t")
    }

    pub fn shell_with(&self, options: &str) -> Shell {
        let mut process = self
            .command(&format!("exec leasefs run {options} -- bash 2>$WORLD/shell.log"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut shell = Shell { output: BufReader::new(process.stdout.take().unwrap()), process };
        assert_eq!(shell.ask("exec 2>&1; echo ready"), "ready");
        shell
    }

    /// A connection to the running broker, in the orchestrator's role.
    pub async fn orchestrator(&self) -> Channel {
        self.channel("orchestrator.sock").await
    }

    pub async fn channel(&self, socket: &str) -> Channel {
        let socket = self.state.join(socket);
        let connector = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { tokio::net::UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        Endpoint::from_static("http://leasefs").connect_with_connector(connector).await.unwrap()
    }

    pub fn broker_pid(&self) -> Option<Pid> {
        let socket = leasefs_proto::socket::connect(&self.state.join(leasefs_proto::CONTROL_SOCKET)).ok()?;
        Some(rustix::net::sockopt::socket_peercred(&socket).unwrap().pid)
    }

    pub fn kill_broker(&self) {
        rustix::process::kill_process(self.broker_pid().expect("a running broker"), Signal::KILL).unwrap();
        eventually("the broker to die", || self.broker_pid().is_none());
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.sh("leasefs stop");
        let log = fs::read_to_string(self.state.join("broker.log")).unwrap_or_default();
        if std::thread::panicking() {
            eprintln!("--- broker.log\n{log}");
        } else {
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// A program that `tests/run` has installed under the build folder.
pub fn tool(path: &str) -> String {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(path);
    assert!(path.exists(), "{} is missing; tests/run installs it", path.display());
    quoted(&path.to_string_lossy())
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// How much to do: a little in every run, and what the variable says in a long campaign.
pub fn campaign(variable: &str, usual: u64) -> u64 {
    std::env::var(variable).map_or(usual, |number| number.parse().expect("a number"))
}

pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub fn run_line(options: &str, script: &str) -> String {
    format!("exec leasefs run {options} -- bash -e -o pipefail -c {}", quoted(&format!("{PRELUDE}{script}")))
}

pub fn is_mounted(at: &Path) -> bool {
    fs::read_to_string("/proc/self/mounts").unwrap().contains(&format!(" {} fuse", at.display()))
}

pub fn signal(process: &Child, signal: Signal) {
    rustix::process::kill_process(Pid::from_child(process), signal).unwrap();
}

/// Waits for a condition. The limit only ends a failed test; speed is for the benchmark to judge.
#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_so() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Does `work` while `disturb` is called again and again.
pub fn while_repeating<T: Send>(pause: Duration, disturb: impl Fn(), work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let worker = scope.spawn(work);
        while !worker.is_finished() {
            disturb();
            std::thread::sleep(pause);
        }
        worker.join().unwrap()
    })
}

pub struct Mounted {
    pub at: PathBuf,
    pub process: Child,
}

impl Drop for Mounted {
    fn drop(&mut self) {
        if self.process.try_wait().unwrap().is_none() {
            signal(&self.process, Signal::TERM);
            self.process.wait().unwrap();
        }
    }
}

pub struct Shell {
    pub process: Child,
    output: BufReader<ChildStdout>,
}

impl Shell {
    /// What the line prints, errors included.
    pub fn ask(&mut self, line: &str) -> String {
        writeln!(self.process.stdin.as_mut().unwrap(), "{line}\necho; echo END-OF-ANSWER").unwrap();
        let lines = (&mut self.output)
            .split(b'\n')
            .map(|line| String::from_utf8_lossy_owned(line.unwrap()))
            .take_while(|line| line != "END-OF-ANSWER");
        lines.collect::<Vec<_>>().join("\n").trim_end().to_owned()
    }

    #[track_caller]
    pub fn comes_to_see(&mut self, line: &str, expected: &str) {
        eventually(&format!("`{line}` to print {expected:?}"), || self.ask(line) == expected);
    }

    /// Everything that it prints until it ends.
    pub fn rest(&mut self) -> String {
        std::io::read_to_string(&mut self.output).unwrap()
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        self.process.wait().unwrap().code()
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.exit_code();
    }
}
