//! The gRPC API, as orchestrators meet it.

use std::path::Path;

use leasefs_proto::v1;
use leasefs_proto::v1::broker_client::BrokerClient;
use tonic::{Code, Request};
use tonic_types::StatusExt;

use crate::world::{LEASEFS, World, quoted, repository, tool};

/// Calls and requests that only a person may make. `Stop` must come last.
const PERSON_ONLY: [(&str, &str); 9] = [
    ("ClearLabels", "{}"),
    ("Discard", r#"{"task": "t", "quarantined": true}"#),
    ("Commit", r#"{"approve": true}"#),
    ("Answer", "{}"),
    ("Thaw", "{}"),
    ("Undo", "{}"),
    ("AddStore", "{}"),
    ("TrustKey", "{}"),
    ("Stop", "{}"),
];
const OPEN_TO_ORCHESTRATORS: &str = "Amend CheckpointAudit Commit Delegate Diff Discard Freeze GetChanges GetTask Grant \
    ListAsks ListKeys ListTasks ReadAudit Renew RetireKey Revoke VerifyAudit \
    CheckManifest DeleteSnapshot Explain Fork Inspect ListSnapshots Resolve Rollback TakeSnapshot ListStores TestStore \
    LendCredential ListLabels Quarantine Report";

/// A broker that also listens on TCP, and `grpcurl`'s arguments for reaching that with a client's name.
fn with_tcp() -> (World, impl Fn(&str) -> String) {
    let world = World::new();
    world.configure("metrics = '127.0.0.1:0'\n[tcp]\nlisten = '127.0.0.1:0'\ncertificate = 'server.pem'\nkey = 'server.key'\nclient_ca = 'ca.pem'");
    world.sh("cd $LEASEFS_HOME; fails 'server.pem, which [tcp] names' leasefs ls
        make() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$1 -keyout $1.key -out $1.pem \"${@:2}\" 2>/dev/null; }
        leaf() { make $1 -CA $2.pem -CAkey $2.key -addext basicConstraints=CA:false -addext subjectAltName=IP:127.0.0.1; }
        make ca; make other; leaf server ca; leaf client ca; leaf stranger other; leasefs ls").ok();
    let (address, state) = (listening(&world, "gRPC"), world.state.display().to_string());
    (world, move |name| match name {
        "" => format!("-cacert {state}/ca.pem {address}"),
        _ => format!("-cacert {state}/ca.pem -cert {state}/{name}.pem -key {state}/{name}.key {address}"),
    })
}

fn listening(world: &World, what: &str) -> String {
    world.sh(&format!("sed -n 's/.*{what} on //p' $LEASEFS_HOME/broker.log | tail -1")).ok().trim().into()
}

#[test]
fn every_call_refuses_each_role_that_should_not_have_it() {
    let (world, tcp) = with_tcp();
    let grpcurl = tool("conda/bin/grpcurl");
    let unix = |name: &str| format!("-plaintext unix://$LEASEFS_HOME/{name}.sock");
    let listed = world.sh(&format!("{grpcurl} {} list leasefs.v1.Broker | cut -d. -f4", unix("control"))).ok();
    let open = OPEN_TO_ORCHESTRATORS.split_whitespace().map(|method| (method, "{}", false));
    let calls: Vec<_> = open.chain(PERSON_ONLY.map(|(method, request)| (method, request, true))).collect();
    assert!(listed.lines().all(|method| calls.iter().any(|call| call.0 == method)), "a call has no row:\n{listed}");

    // With the state folder left open, only the broker's own check of its peer keeps others out.
    let proto = repository().join("proto");
    world
        .sh(&format!(
            "chmod 755 $LEASEFS_HOME; chmod 666 $LEASEFS_HOME/*.sock; cp {grpcurl} $WORLD/bin; cp -r {} $WORLD",
            quoted(&proto.to_string_lossy())
        ))
        .ok();
    let other_user = "setpriv --reuid 40004";
    let strangers = [
        (other_user, unix("control")),
        (other_user, unix("orchestrator")),
        ("", unix("attach")),
        ("", tcp("")),
        ("", tcp("stranger")),
    ];
    let call = |prefix: &str, target: &str, method: &str, request: &str| {
        format!(
            "{prefix} grpcurl -connect-timeout 1 -import-path $WORLD/proto -proto leasefs/v1/broker.proto -d '{request}' {target} leasefs.v1.Broker/{method}"
        )
    };
    for (prefix, target) in &strangers {
        let tries: String = calls
            .iter()
            .map(|(method, request, _)| {
                format!("spawn fails 'Failed to dial' {}\n", call(prefix, target, method, request))
            })
            .collect();
        world.sh(&(tries + "join")).ok();
    }
    for (target, is_person) in [(unix("orchestrator"), false), (tcp("client"), false), (unix("control"), true)] {
        for (method, request, needs_person) in &calls {
            let said = world.sh(&call("", &target, method, request)).never_says("Failed to dial").stderr;
            assert_eq!(said.contains("PermissionDenied"), *needs_person && !is_person, "{method} on {target}: {said}");
        }
    }
}

#[test]
fn metrics_count_and_name_nothing() {
    let (world, _) = with_tcp();
    let mut shell = world.shell_with("--name private-name");
    shell.ask("touch f");
    let page = world
        .sh(&format!("leasefs show none || curl -sf --noproxy '*' http://{}/metrics", listening(&world, "metrics")));
    let page = page.says("leasefs_mounted_tasks 1").says(r#"leasefs_calls_total{method="get_task",code="NotFound"}"#);
    page.says(r#"leasefs_audit_records_total{kind="change"} 1"#)
        .never_says("private-name")
        .never_says("leasefs_file_operations_total 0");
    drop(shell);
    world.configure("metrics = '0.0.0.0:0'");
    world.sh("leasefs ls").exits(1).says("must be on loopback");
}

fn with_key<T>(key: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("idempotency-key", key.parse().unwrap());
    request
}

#[tokio::test]
async fn a_retry_gets_the_first_answer_also_after_a_restart() {
    let world = World::new();
    let grant =
        v1::GrantRequest { task: "t".into(), directory: world.project.display().to_string(), ..Default::default() };
    let commit = v1::CommitRequest {
        selection: Some(v1::Selection { task: "t".into(), ..Default::default() }),
        ..Default::default()
    };
    let mut answers = Vec::new();
    for round in 0..2 {
        world.sh("leasefs stop; leasefs ls").ok();
        let mut broker = BrokerClient::new(world.orchestrator().await);
        let granted = broker.grant(with_key("g", grant.clone())).await.unwrap().into_inner();
        std::fs::write(world.root().join("token"), &granted.token).unwrap();
        world.run("--token-file $WORLD/token", &format!("touch {round}")).ok();
        answers.push((granted, broker.commit(with_key("c", commit.clone())).await.unwrap().into_inner()));
        let other = broker.grant(with_key("g", v1::GrantRequest { task: "u".into(), ..grant.clone() })).await;
        assert_eq!(other.unwrap_err().code(), Code::InvalidArgument);
    }
    assert_eq!(answers[0], answers[1]);
    assert_eq!(world.changes(), "A 1");
}

#[tokio::test]
async fn lists_come_in_pages_and_errors_with_details() {
    let world = World::new();
    world.sh("for name in e d c b a; do leasefs grant --name $name; done; leasefs run --name a -- touch 1 2 3").ok();
    let mut broker = BrokerClient::new(world.orchestrator().await);
    let (mut names, mut page_token) = (String::new(), String::new());
    for size in [2, 2, 1] {
        let page = broker
            .list_tasks(v1::ListTasksRequest { page_size: 2, page_token, fleet: true })
            .await
            .unwrap()
            .into_inner();
        assert_eq!((page.tasks.len(), page.next_page_token.is_empty()), (size, size == 1));
        names.extend(page.tasks.into_iter().map(|task| task.name));
        page_token = page.next_page_token;
    }
    assert_eq!(names, "edcba");

    let selection = Some(v1::Selection { task: "a".into(), ..Default::default() });
    let first = v1::GetChangesRequest { selection, page_size: 2, ..Default::default() };
    let page_token = broker.get_changes(first.clone()).await.unwrap().into_inner().next_page_token;
    let second = v1::GetChangesRequest { page_token, ..first };
    let page = broker.get_changes(second.clone()).await.unwrap().into_inner();
    assert_eq!((page.changes.len(), &page.changes[0].path[..], page.next_page_token.as_str()), (1, &b"3"[..], ""));
    world.run("--name a", "touch 0").ok();
    assert_eq!(broker.get_changes(second).await.unwrap_err().code(), Code::Aborted);

    let manifest = Some(v1::ManifestFile { name: "m".into(), text: "version = 1\n[[mount]]\nraed = []".into() });
    let error = broker.grant(v1::GrantRequest { manifest, ..Default::default() }).await.unwrap_err();
    let details = error.get_details_error_info().unwrap();
    assert_eq!(
        (error.code(), details.reason.as_str(), details.metadata["line"].as_str()),
        (Code::InvalidArgument, "BAD_MANIFEST", "3")
    );
}

#[test]
fn it_reports_its_health() {
    let check = "-plaintext -d '{\"service\": \"leasefs.v1.Broker\"}' unix://$LEASEFS_HOME/orchestrator.sock grpc.health.v1.Health/Check";
    World::new().sh(&format!("leasefs ls; {} {check}", tool("conda/bin/grpcurl"))).exits(0).says("\"SERVING\"");
}

#[test]
fn the_example_orchestrators_do_what_they_say() {
    let root = quoted(&repository().to_string_lossy());
    let python = tool("python/bin/python");
    let examples = [
        tool(&Path::new(LEASEFS).with_file_name("examples/orchestrator").to_string_lossy()),
        format!("{python} -m grpc_tools.protoc -I {root}/proto --python_out=$WORLD --grpc_python_out=$WORLD leasefs/v1/broker.proto
            PYTHONPATH=$WORLD {python} {root}/examples/orchestrator.py"),
    ];
    for example in examples {
        let world = World::new();
        world
            .sh(&format!("mkdir src docs; leasefs ls; {example} <<<y"))
            .exits(0)
            .says("Approve")
            .says("revoked coder, ");
        world.sh("cat src/lib.py src/tests/test_lib.py docs/guide.md; leasefs audit --kind approval | grep coder").ok();
        // Without a person's yes, the held change stays out.
        let world = World::new();
        world
            .sh(&format!("mkdir src docs; leasefs ls; {example} <<<n\ntest -e docs/guide.md; test ! -e src/lib.py"))
            .ok();
    }
}
