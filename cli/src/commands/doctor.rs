//! `doctor`: checks the host, then has itself probe a real sandbox.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::client::{Client, state_folder};
use crate::failure::{Failure, Result};
use crate::output::json;
use crate::output::style::{self, Stream, count, print};
use crate::output::tasks::one_line;

const MANIFEST: &str =
    "version = 1\nagent = 'leasefs doctor'\ntoolchains = false\n[[mount]]\nstore = 'ephemeral'\nwrite = ['**']\n";

fn check(name: &str, outcome: Result<String, String>) -> Value {
    json!({ "check": name, "ok": outcome.is_ok(), "detail": outcome.unwrap_or_else(|fault| fault) })
}

fn probe_here() -> Vec<Value> {
    let judged = leasefs_sandbox::probes::all().map(|(attempt, tried)| {
        let outcome = match tried {
            Ok(Err(refusal)) => Ok(refusal.to_string()),
            Ok(Ok(())) => Err("nothing stopped it".into()),
            Err(error) => Err(format!("it could not be tried: {error}")),
        };
        check(&format!("cannot {attempt}"), outcome)
    });
    judged.into()
}

fn probe_a_sandbox(seccomp: Option<&Path>) -> Result<Vec<Value>> {
    let mut run = Command::new(std::env::current_exe()?);
    run.args(["run", "--rm", "--manifest", "/dev/stdin"])
        .args(seccomp.iter().flat_map(|file| [Path::new("--seccomp"), file]));
    run.args(["--", "/proc/self/exe", "doctor", "--here", "--json"]);
    let mut run = run.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    run.stdin.take().map_or(Ok(()), |mut input| input.write_all(MANIFEST.as_bytes()))?;
    let output = run.wait_with_output()?;
    serde_json::from_slice(&output.stdout)
        .map_err(|_| Failure::new(String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("leasefs: ")))
}

fn examine_host(seccomp: Option<&Path>) -> Vec<Value> {
    let broker = state_folder().and_then(|state| Client::connect(&state).map(|_| state.path().display().to_string()));
    let git = Command::new("git")
        .arg("--version")
        .output()
        .map(|output| String::from_utf8_lossy(&output.stdout).trim().into());
    let landlock = leasefs_sandbox::has_landlock().then(String::new);
    let probes = probe_a_sandbox(seccomp);
    let mut checks = vec![
        check("the broker answers", broker.map_err(|failure| failure.to_string())),
        check("git is there", git.map_err(|error| format!("{error}; install it"))),
        check(
            "Landlock is on",
            landlock.ok_or("it needs Linux 5.19, with `landlock` in the kernel's lsm= list".into()),
        ),
        check(
            "a task is granted and its sandbox starts",
            probes.as_ref().map(|_| String::new()).map_err(ToString::to_string),
        ),
    ];
    checks.extend(probes.into_iter().flatten());
    checks
}

pub fn doctor(here: bool, seccomp: Option<PathBuf>, as_json: bool) -> Result<()> {
    let checks = if here { probe_here() } else { examine_host(seccomp.as_deref()) };
    let line = |check: &Value| {
        let (colour, word) = if check["ok"] == true { (style::ADDED, "ok    ") } else { (style::BAD, "FAILED") };
        let detail =
            check["detail"].as_str().unwrap_or_default().lines().map(one_line).collect::<Vec<_>>().join("\n       ");
        let (word, detail) = (Stream::Stdout.paint(colour, word), Stream::Stdout.paint(style::FAINT, &detail));
        format!("{word} {}  {detail}", one_line(check["check"].as_str().unwrap_or_default())).trim_end().to_owned()
            + "\n"
    };
    if as_json {
        json::print(&checks.clone().into())?
    } else {
        print(&checks.iter().map(line).collect::<String>())?
    }
    match checks.iter().filter(|check| check["ok"] != true).count() {
        0 => Ok(()),
        failed => Err(Failure::new(format!("{} failed", count(failed, "check")))),
    }
}
