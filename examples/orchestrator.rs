//! Grants to two agents, delegates, renews, has a person approve, commits and revokes.
//!
//! Run it in a project with `src` and `docs`, with a broker running and `LEASEFS_HOME` set.

use std::error::Error;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use leasefs_proto::v1::broker_client::BrokerClient;
use leasefs_proto::v1::{self, CommitOutcome};
use tonic::transport::Channel;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

async fn connect(socket: &str) -> Result<BrokerClient<Channel>> {
    let path = Path::new(&std::env::var("LEASEFS_HOME")?).join(socket);
    Ok(BrokerClient::connect(format!("unix://{}", path.display())).await?)
}

fn manifest(agent: &str, rules: &str) -> Option<v1::ManifestFile> {
    let text =
        format!("version = 1\nagent = '{agent}'\nworkflow = 'demo'\nlease = '60s'\n[[mount]]\nread = ['**']\n{rules}");
    Some(v1::ManifestFile { name: agent.into(), text })
}

/// Stands in for an agent. The token goes by pipe, so that no other process sees it.
fn run(token: &str, script: &str) -> Result<()> {
    let mut command = Command::new("leasefs");
    let mut child =
        command.args(["run", "--token-file", "/dev/stdin", "--", "sh", "-ec", script]).stdin(Stdio::piped()).spawn()?;
    child.stdin.take().ok_or("no pipe")?.write_all(token.as_bytes())?;
    if child.wait()?.success() { Ok(()) } else { Err(format!("`{script}` failed").into()) }
}

async fn commit(broker: &mut BrokerClient<Channel>, task: &str) -> Result<()> {
    let selection = Some(v1::Selection { task: task.into(), ..Default::default() });
    let request = v1::CommitRequest { selection: selection.clone(), ..Default::default() };
    let mut response = broker.commit(request.clone()).await?.into_inner();
    if response.outcome() == CommitOutcome::ApprovalNeeded {
        println!("{task}: {}. Approve? [y/N]", response.reason);
        let approve = std::io::stdin().lines().next().transpose()?.is_some_and(|answer| answer.trim() == "y");
        // Only the control socket takes a person's answer.
        let digest = response.changes.unwrap_or_default().digest;
        connect("control.sock")
            .await?
            .answer(v1::AnswerRequest { selection, digest, approve, for_task: false })
            .await?;
        response = broker.commit(request).await?.into_inner();
    }
    println!("{task}: {}", response.outcome().as_str_name());
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut broker = connect("orchestrator.sock").await?;
    let directory = std::env::current_dir()?.display().to_string();
    let grant = |task: &str, rules| v1::GrantRequest {
        task: task.into(),
        manifest: manifest(task, rules),
        directory: directory.clone(),
        ..Default::default()
    };
    let coder = broker.grant(grant("coder", "write = ['src']\nreview = ['src/lib.py']")).await?.into_inner().token;
    let writer = broker.grant(grant("writer", "write = ['docs']")).await?.into_inner().token;
    let delegation = v1::DelegateRequest {
        token: coder.clone(),
        name: "tests".into(),
        manifest: manifest("tester", "write = ['src/tests']"),
        expires_in_ms: 600_000,
    };
    let tester = broker.delegate(delegation).await?.into_inner().token;

    let workflow = Some(v1::Target { by: Some(v1::target::By::Workflow("demo".into())) });
    for (token, script) in [
        (&coder, "echo 'ANSWER = 42' >src/lib.py"),
        (&tester, "mkdir -p src/tests; echo 'import lib' >src/tests/test_lib.py"),
        (&writer, "echo '# Guide' >docs/guide.md"),
    ] {
        run(token, script)?;
        // For work that outlasts a lease, renew from a timer.
        broker.renew(v1::RenewRequest { target: workflow.clone() }).await?;
    }
    for task in ["writer", "coder.tests", "coder"] {
        commit(&mut broker, task).await?;
    }
    let revoked = broker.revoke(v1::RevokeRequest { target: workflow }).await?.into_inner().tasks;
    println!("revoked {}", revoked.into_iter().map(|task| task.name).collect::<Vec<_>>().join(", "));
    Ok(())
}
