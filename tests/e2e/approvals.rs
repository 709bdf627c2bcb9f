//! What waits for a person, and who may answer.

use leasefs_proto::v1::broker_client::BrokerClient;
use leasefs_proto::v1::{self, CommitOutcome};
use tonic::Code;

use crate::world::{Shell, World, eventually};

fn asking() -> (World, Shell) {
    let world = World::with_repository("mkdir private; echo SECRET | tee private/{a,b}; echo 1 >open");
    world.grant("write = ['**']; ask = ['private']");
    let shell = world.shell();
    (world, shell)
}

/// Starts to read a file in the background, and waits until the broker is asking about it.
fn start_reading(world: &World, shell: &mut Shell, path: &str) {
    shell.ask(&format!("cat {path} >/tmp/read 2>&1 &"));
    eventually("the ask to be listed", || world.sh("leasefs approve").ok().contains(path));
}

#[test]
fn a_person_answers_once_for_the_task_or_no() {
    let (world, mut shell) = asking();
    let denied = "cat: private/a: Permission denied";
    for (answer, outcome) in
        [("deny t", denied), ("approve t", "SECRET"), ("deny t", denied), ("approve --always t", "SECRET")]
    {
        start_reading(&world, &mut shell, "private/a");
        assert_eq!(shell.ask("cat open"), "1");
        world.sh(&format!("fails 'not waiting' leasefs approve t private/b; leasefs {answer} private/a")).ok();
        assert_eq!(shell.ask("wait; cat /tmp/read"), outcome);
    }
    drop(shell);
    world
        .sh("cat $WORLD/shell.log; leasefs audit --kind approval,refusal")
        .says("waiting to open")
        .says("by uid 0")
        .says("(ask private)");
    world.inside("is SECRET <private/a").ok();
}

#[test]
fn there_is_no_way_round_an_ask() {
    let (_world, mut shell) = asking();
    let said = shell.ask("mv private/a a; ln private/a b; mv private p; chmod +x private/a; mv private/a c; cat a b c p/a; git show HEAD:private/a; git log -p
        echo own >private/new; cat private/new");
    assert!(!said.contains("SECRET") && said.ends_with("own"), "{said}");
}

#[test]
fn a_wait_ends_by_signal_by_time_or_by_revocation() {
    let (world, mut shell) = asking();
    start_reading(&world, &mut shell, "private/a");
    assert_eq!(shell.ask("kill $!; wait $! 2>/dev/null; echo $?"), "143");
    eventually("the ask to go", || world.sh("leasefs approve --json").ok() == "[]\n");
    drop(shell);

    world.configure("ask_timeout = '200ms'");
    world.inside("fails denied cat private/a").ok();

    world.configure("");
    let mut shell = world.shell();
    start_reading(&world, &mut shell, "private/a");
    world.sh("leasefs revoke t").ok();
    assert_eq!(shell.exit_code(), Some(125));
}

#[test]
fn the_check_command_passes_holds_or_refuses() {
    let world = World::with_repository("echo 1 >notes");
    let script = "cat >$WORLD/input; grep -q ^+slow $LEASEFS_PATCH && sleep 600; grep -q ^+never $LEASEFS_PATCH && exit 100; ! grep -a ^+SECRET $LEASEFS_PATCH";
    world.configure(&format!("check = ['sh', '-c', '{script}']\ncheck_timeout = '2s'"));
    world.manifest("intent = 'tidy up'", "write = ['**']");
    let commit = |content: &str| {
        world.run("--name t --manifest $WORLD/m.toml --commit", &format!("cat notes; echo {content} >f"))
    };
    commit("fine").ok();
    world.sh("cat $WORLD/input").says("tidy up").says("/project/f").says("/project/notes\"]");
    commit("slow").exits(4).says("took longer");
    commit("never").exits(125).says("refuses");
    world.sh("leasefs commit t --approve").exits(1).says("refuses");
    commit("-e 'SECRET\\0'").exits(4).says("holds it");
    commit("SECRET").exits(4).says("holds it").says("+SECRET");
    world.inside("git add f; git commit -qm x").ok();
    world.sh("leasefs commit t --branch").exits(4).says("+SECRET");
    world.sh("is fine <f; leasefs commit t --approve --json >$WORLD/receipt; leasefs audit; leasefs verify-receipt $WORLD/receipt").exits(0).never_says("SECRET").says("uid 0").says("/notes");

    world.configure("check = ['/no/such/scanner']");
    commit("anything").exits(4).says("the check command failed");
}

#[tokio::test]
async fn an_orchestrator_grants_and_commits_but_cannot_approve() {
    let world = World::new();
    world.sh("leasefs ls").ok();
    let mut broker = BrokerClient::new(world.orchestrator().await);
    let manifest = v1::ManifestFile { name: "inline".into(), text: "version = 1\n[[mount]]\nreview = ['**']".into() };
    let request = v1::GrantRequest {
        task: "t".into(),
        manifest: Some(manifest),
        directory: world.project.display().to_string(),
        ..Default::default()
    };
    std::fs::write(world.root().join("token"), broker.grant(request).await.unwrap().into_inner().token).unwrap();
    world.run("--token-file $WORLD/token", "echo 1 >f").ok();

    let selection = Some(v1::Selection { task: "t".into(), ..Default::default() });
    let commit = v1::CommitRequest { selection: selection.clone(), ..Default::default() };
    let digest = broker.commit(commit.clone()).await.unwrap().into_inner().changes.unwrap().digest;
    let refusals = [
        broker.commit(v1::CommitRequest { approve: true, ..commit.clone() }).await.map(drop),
        broker
            .answer(v1::AnswerRequest { selection, digest: digest.clone(), approve: true, for_task: false })
            .await
            .map(drop),
        broker.stop(v1::StopRequest {}).await.map(drop),
    ];
    assert!(refusals.into_iter().all(|refusal| refusal.unwrap_err().code() == Code::PermissionDenied));

    world
        .sh("leasefs stop; leasefs approve; leasefs approve --held --json")
        .says(&format!("t  --digest {digest}  (some changes are held"));
    let mut broker = BrokerClient::new(world.orchestrator().await);

    // An approval is for one digest, so an edit voids it.
    world.sh(&format!("leasefs approve t --digest {digest}")).ok();
    for (content, outcome) in [(2, CommitOutcome::ApprovalNeeded), (1, CommitOutcome::Committed)] {
        world.run("--token-file $WORLD/token", &format!("echo {content} >f")).ok();
        assert_eq!(broker.commit(commit.clone()).await.unwrap().into_inner().outcome(), outcome);
    }
    assert_eq!(world.read("f"), "1\n");
    world.sh("leasefs approve | is ''").ok();
}

#[test]
fn a_withdrawal_does_not_wait_for_the_check_command() {
    let world = World::new();
    world.configure("check = ['sh', '-c', 'touch $WORLD/checking; until test -e $WORLD/done; do sleep 0.01; done']");
    world.inside("touch f").ok();
    world.sh("spawn leasefs commit t; until test -e $WORLD/checking; do sleep 0.01; done; leasefs withdraw t other; touch $WORLD/done; join").ok();
}
