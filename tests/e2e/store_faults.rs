//! Servers that fail, other writers, and a killed broker, at each step of a commit and of a read.

use std::sync::{Arc, mpsc};

use crate::mishaps::{Mishap, Spoiler};
use crate::servers::{Kind, SECRET, Server, USER};
use crate::stores::TREE;
use crate::world::eventually;

fn behind_spoiler(kind: Kind, files: &str) -> (Server, Spoiler) {
    let server = Server::start(kind);
    let spoiler = Spoiler::to(server.port);
    server.edit(files);
    server.configure(spoiler.port, "timeout = '1s'");
    server.grant("t", "", "write = ['**']");
    (server, spoiler)
}

#[derive(Debug, Clone, Copy)]
enum Fault {
    Once(Mishap),
    FromThenOn(Mishap),
    KilledBroker,
}

fn survives(kind: Kind, fault: Fault) {
    let (server, spoiler) = behind_spoiler(kind, "echo 0 | tee edited 0");
    let world = &server.world;
    // Each round edits, deletes and adds; on S3, in parts too.
    let large = if kind == Kind::S3 { "truncate -s 17M large; " } else { "" };
    for step in 0.. {
        let work = format!("{large}echo {step} | tee -a edited large >{}; rm {step}; {TREE}", step + 1);
        let expected = world.inside(&work).ok();
        let broker = world.broker_pid().unwrap();
        spoiler.plan(move |number, _| match fault {
            Fault::Once(mishap) if number == step => mishap,
            Fault::FromThenOn(mishap) if number >= step => mishap,
            Fault::KilledBroker if number == step => {
                rustix::process::kill_process(broker, rustix::process::Signal::KILL).unwrap();
                Mishap::None
            }
            _ => Mishap::None,
        });
        let tried = world.sh("leasefs commit t");
        let requests = spoiler.heal();
        println!("{fault:?} at {:?}: {}", requests.get(step), tried.stderr);
        let is_clear =
            ["nothing was changed", "Committing again", "cannot review", "cannot update the task", "broker went away"]
                .iter()
                .any(|text| tried.stderr.contains(text));
        assert!(tried.code == 0 || (tried.code == 1 && is_clear));
        assert!(
            tried.code == 0 || kind == Kind::Git || !matches!(fault, Fault::Once(_)),
            "one passing fault is ridden out"
        );
        if tried.code != 0 {
            assert_eq!(world.inside(TREE).ok(), expected);
            // The git of a killed broker may still land its push, which then shows as another writer's.
            eventually("a retry to succeed", || world.sh("leasefs commit t").code == 0);
        }
        assert_eq!(server.look(&format!("rm -f .leasefs-commit-probe-*; {TREE}")), expected.trim_end());
        if step >= requests.len() {
            assert!(step > 4);
            return assert!(kind == Kind::S3 || server.look("git rev-list --count HEAD") == (step + 2).to_string());
        }
    }
}

fn survives_every_fault(kind: Kind) {
    let mishaps = [Mishap::Status(503), Mishap::Silence, Mishap::CutAfter].map(Fault::Once);
    let outages = [Mishap::CutBefore, Mishap::Status(403)].map(Fault::FromThenOn);
    // Most of the time is spent waiting, so they run side by side.
    std::thread::scope(|scope| {
        for fault in mishaps.into_iter().chain(outages).chain([Fault::KilledBroker]) {
            scope.spawn(move || survives(kind, fault));
        }
    });
}

#[test]
fn a_commit_to_a_bucket_survives_each_fault_at_each_step() {
    survives_every_fault(Kind::S3);
}

#[test]
fn a_commit_to_a_repository_survives_each_fault_at_each_step() {
    survives_every_fault(Kind::Git);
}

#[test]
fn the_next_broker_finishes_a_commit_to_a_bucket() {
    let (server, spoiler) = behind_spoiler(Kind::S3, "touch gone");
    let world = &server.world;
    world.inside("rm gone; touch {1..200}").ok();
    let (broker, mut puts) = (world.broker_pid().unwrap(), 0);
    spoiler.plan(move |_, line| {
        puts += usize::from(line.starts_with("PUT"));
        (puts == 50).then(|| rustix::process::kill_process(broker, rustix::process::Signal::KILL));
        Mishap::None
    });
    world.sh("leasefs commit t").exits(1);
    spoiler.heal();
    world.sh("leasefs show t | grep -c ^commit | is 1; leasefs diff t | is ''").ok();
    assert_eq!(server.look("ls | wc -l"), "200");
}

/// Runs `script` on the store while the first request that `is_it` picks is held up.
fn commit_while(server: &Server, spoiler: &Spoiler, is_it: fn(&str) -> bool, script: &str) -> crate::world::Ran {
    let ((arrive, arrived), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    spoiler.plan(move |_, line| {
        (is_it(line) && arrive.send(()).is_ok()).then(|| released.recv());
        Mishap::None
    });
    std::thread::scope(|scope| {
        let commit = scope.spawn(|| server.world.sh("leasefs commit t"));
        arrived.recv().unwrap();
        server.edit(script);
        drop((arrived, release));
        commit.join().unwrap()
    })
}

#[test]
fn a_writer_who_comes_between_is_never_overwritten() {
    type Picks = fn(&str) -> bool;
    let cases: [(Kind, &str, Picks); 5] = [
        (Kind::S3, "echo task >f", |line| line.starts_with("PUT /bucket/top/f")),
        (Kind::S3, "truncate -s 17M f", |line| line.contains("partNumber")),
        (Kind::S3, "truncate -s 17M f", |line| line.starts_with("POST") && line.contains("uploadId")),
        (Kind::S3, "rm f", |line| line.starts_with("PUT /bucket/top/new")),
        (Kind::Git, "echo task >f", |line| line.starts_with("POST") && line.contains("receive-pack")),
    ];
    for (kind, work, is_it) in cases {
        let (server, spoiler) = behind_spoiler(kind, "echo 1 >f");
        server.configure(spoiler.port, "");
        server.world.inside(&format!("{work}; touch new")).ok();
        let tried = commit_while(&server, &spoiler, is_it, "echo outside >f").exits(3).says("f  conflict");
        let has_landed = server.look("is outside <f; ls | xargs") == "f new";
        assert_eq!(
            (tried.stderr.contains("A new  landed"), has_landed),
            (kind == Kind::S3, kind == Kind::S3),
            "{work}: {}",
            tried.stderr
        );
        server.world.sh("leasefs merge t --take task; leasefs commit t").ok();
    }

    let (server, spoiler) = behind_spoiler(Kind::Git, "echo 1 >f");
    server.configure(spoiler.port, "");
    server.world.inside("echo task >f").ok();
    commit_while(&server, &spoiler, cases[4].2, "echo outside >other").ok();
    assert_eq!(server.look("cat f other | xargs; git rev-list --count HEAD"), "task outside\n3");
}

#[test]
fn a_server_that_ignores_conditions_gets_no_commit() {
    let (server, spoiler) = behind_spoiler(Kind::S3, "echo 1 >f");
    server.world.inside("touch new").ok();
    spoiler.plan(|_, line| if line.starts_with("PUT") { Mishap::DroppedConditions } else { Mishap::None });
    server
        .world
        .sh("fails 'ignores conditions' leasefs store test remote; fails 'ignores conditions' leasefs commit t")
        .ok();
    assert_eq!(server.look("ls -A"), "f");
}

#[test]
fn a_read_gives_the_right_bytes_or_an_error() {
    let (server, spoiler) = behind_spoiler(Kind::S3, "head -c 50M /dev/zero >plain");
    let world = &server.world;
    world.run("--name t --commit", "for i in {1..5}; do seq 2000000 >$i; done").ok();
    let mut shell = world.shell();
    let mishaps = [Mishap::Status(503), Mishap::Status(403), Mishap::Silence, Mishap::CutAfter, Mishap::FlippedByte];
    for (file, mishap) in (1..).zip(mishaps) {
        shell.ask(&format!("stat {file}"));
        spoiler.plan(move |_, _| mishap);
        assert_eq!(
            shell.ask(&format!("cat {file} | wc -c")),
            format!("cat: {file}: Input/output error\n0"),
            "{mishap:?}"
        );
        spoiler.heal();
        shell.comes_to_see(&format!("seq 2000000 | cmp - {file}"), "");
    }

    // A file that is replaced half-way is never a mix of two versions.
    shell.ask("exec 3<plain; head -c 1 <&3");
    server.edit("head -c 50M /dev/zero | tr '\\0' x >plain");
    assert_eq!(shell.ask("cat <&3 2>/dev/null | tr -d '\\0' | wc -c; echo ${PIPESTATUS[0]}"), "0\n1");
    shell.comes_to_see("tail -c 1 plain", "x");

    // Content that is not what its hash says is not served.
    let forged = format!(
        "-H 'x-amz-meta-leasefs-blake3: {}' -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD'",
        blake3::hash(b"right")
    );
    world.sh(&format!("curl -sf --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 -u {USER}:{SECRET} {forged} -X PUT -d wrong http://127.0.0.1:{}/bucket/top/forged", server.port)).ok();
    drop(shell);
    world.inside("fails Input/output cat forged").ok();
}

#[test]
fn a_silent_server_does_not_hold_up_a_revocation() {
    let (server, spoiler) = behind_spoiler(Kind::S3, "echo 1 >f");
    server.configure(spoiler.port, "timeout = '10m'");
    let mut shell = server.world.shell();
    let asked = Arc::new(std::sync::atomic::AtomicBool::new(false));
    let told = asked.clone();
    spoiler.plan(move |_, _| {
        told.store(true, std::sync::atomic::Ordering::SeqCst);
        Mishap::Silence
    });
    shell.ask("cat f &");
    eventually("the read to reach the server", || asked.load(std::sync::atomic::Ordering::SeqCst));
    server.world.sh("leasefs revoke t").ok();
}

#[test]
fn a_task_goes_on_from_what_has_landed() {
    let (server, spoiler) = behind_spoiler(Kind::S3, "echo 1 | tee edited was-file");
    let world = &server.world;
    world.inside("echo 2 | tee edited regretted; rm was-file; mkdir was-file; touch was-file/late").ok();
    spoiler.plan(|_, line| {
        let is_late = line.starts_with("PUT") && line.contains("late");
        if is_late { Mishap::Status(403) } else { Mishap::None }
    });
    world.sh("leasefs commit t").exits(1).says("landed: s3://bucket/top/regretted");
    spoiler.heal();
    world.run("--name t --commit", "rm regretted; echo 3 >edited").ok();
    assert_eq!(server.look("find . -type f | sort | xargs; cat edited"), "./edited ./was-file/late\n3");
}

/// The task's file `new` has reached the store, which has answered nothing since.
fn unanswered(kind: Kind) -> (Server, Spoiler) {
    let write = if kind == Kind::S3 { "PUT /bucket/top/new" } else { "POST /app.git/git-receive-pack" };
    let (server, spoiler) = behind_spoiler(kind, "echo 0 >kept");
    server.world.sh("leasefs snapshot t start").ok();
    server.world.inside("echo 1 >new").ok();
    let mut is_sent = false;
    spoiler.plan(move |_, line| match (is_sent, line.starts_with(write)) {
        (true, _) => Mishap::CutBefore,
        (false, false) => Mishap::None,
        (false, true) => {
            is_sent = true;
            Mishap::CutAfter
        }
    });
    server.world.sh("leasefs commit t").exits(1).says("may have landed: new");
    (server, spoiler)
}

#[test]
fn a_file_that_landed_unanswered_can_be_deleted_again() {
    let (server, spoiler) = unanswered(Kind::S3);
    spoiler.heal();
    assert_eq!(server.look("ls | xargs"), "kept new");
    server.world.run("--name t --commit", "rm new").ok();
    assert_eq!(server.look("ls"), "kept");
}

#[test]
fn dropping_a_change_that_landed_unanswered_deletes_nothing() {
    for (kind, command) in [(Kind::Git, "discard t new"), (Kind::S3, "rollback t start")] {
        let (server, spoiler) = unanswered(kind);
        server.world.sh(&format!("leasefs {command}")).ok();
        spoiler.heal();
        assert_eq!(server.world.changes(), "");
    }
}

#[test]
fn a_keys_name_does_not_decide_whether_a_request_is_tried_again() {
    let (server, spoiler) = behind_spoiler(Kind::S3, "echo 1 >_redirects");
    let mut tries = 0;
    spoiler.plan(move |_, line| {
        tries += u32::from(line.contains("_redirects"));
        if line.contains("_redirects") && tries <= 2 { Mishap::CutBefore } else { Mishap::None }
    });
    server.world.inside("is 1 <_redirects").ok();
}
