//! Three brokers and a three-member etcd, with one bucket.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Child, Stdio};
use std::sync::mpsc;

use rustix::process::{Signal, kill_process};

use crate::hosts::Hosts;
use crate::mishaps::{Mishap, Spoiler};
use crate::namespaces::certify;
use crate::world::{World, eventually, signal};

#[track_caller]
fn comes_to_list(world: &World, pattern: &str) {
    eventually(pattern, || world.sh(&format!("leasefs ls | grep -E '{pattern}'")).code == 0);
}

#[test]
fn tasks_are_listed_frozen_and_revoked_from_any_host() {
    let hosts = Hosts::start("echo 1 >file", "");
    let [a, b, c] = &hosts.worlds;
    hosts.grant(b, "t", "agent = 'bot'");
    hosts.grant(c, "u", "agent = 'bot'");
    hosts.grant(c, "v", "");
    let mounted = b.mount();
    let file = File::open(mounted.at.join("file")).unwrap();
    let can_read = || file.read_at(&mut [0], 0).is_ok();
    assert!(can_read());
    comes_to_list(a, "^t +mounted .* b:s3://bucket/top");
    a.sh("fails 'task t is on host b' leasefs grant --name t; fails 'is on host b' leasefs diff t; fails 'is on host b' leasefs audit --task t; fails 'no task named none' leasefs revoke none; leasefs freeze t").exits(0).says("t on b");
    assert!(!can_read());
    c.sh("leasefs thaw t").ok();
    assert!(can_read());
    a.sh("leasefs revoke --agent bot").exits(0).says("t on b").says("u on c").never_says("v on");
    assert!(!can_read());
    // One that is away applies it before it serves again.
    c.sh("leasefs stop").ok();
    comes_to_list(a, "^v +cut off");
    a.sh("leasefs revoke v; leasefs ls | grep -E '^v +revoked'; leasefs grant --name u; fails 'on host b' leasefs grant --name t").exits(0).says("v on c");
    c.sh("fails revoked leasefs run --name v -- true; leasefs discard v").ok();
    // The name has moved on from the task that c still keeps.
    c.sh("leasefs revoke u").exits(0).says("u on a");
    b.sh("mkdir ../copy; cp $LEASEFS_HOME/{broker.key,config.toml} ../copy; export LEASEFS_HOME=../copy; leasefs ls; sleep 1.5; leasefs stop").ok();
    b.sh("fails 'copy of this state folder' leasefs grant --name w").ok();
    eventually("the name to be free", || a.sh("leasefs grant --name v").code == 0);
}

#[test]
fn keys_and_checkpoints_are_shared() {
    let hosts = Hosts::start("echo 1 >file", "");
    let [a, b, c] = &hosts.worlds;
    c.sh("leasefs stop").ok();
    let key = a.root().join("issuer").display().to_string();
    a.sh(&format!("leasefs key new {key} >{key}.pub; leasefs key trust ci {key}.pub")).ok();
    for (world, task) in [(b, "on-b"), (c, "on-c")] {
        world.manifest("", "read = ['**']");
        world.sh(&format!("leasefs sign --key {key} --broker $LEASEFS_HOME/broker.pub --name {task} --manifest $WORLD/m.toml >$WORLD/token
            leasefs run --token-file $WORLD/token -- true")).ok();
    }
    b.sh("leasefs revoke --key ci").exits(0).says("on-b on b").says("on-c on c");
    c.sh("fails 'was revoked' leasefs run --token-file $WORLD/token -- true; leasefs audit verify").ok();
    a.sh("leasefs key ls | grep revoked; leasefs stop; cp -a $LEASEFS_HOME/audit $WORLD; leasefs run -- true; leasefs stop
        cp $WORLD/audit/* $LEASEFS_HOME/audit; leasefs run -- true; leasefs stop; fails 'cut short' leasefs audit verify").ok();
}

#[test]
fn a_broker_that_is_cut_off_gives_no_access_and_commits_nothing() {
    let hosts = Hosts::start("echo 1 >file", "");
    let [a, _, c] = &hosts.worlds;
    ["t", "doomed"].into_iter().for_each(|task| hosts.grant(c, task, ""));
    c.run("--name doomed", "echo 2 >file").ok();
    let mut shell = c.shell();
    shell.ask("x=kept; echo 3 >new");
    comes_to_list(a, "^doomed +active");
    hosts.taps.iter().for_each(|tap| tap.cut(true));
    a.sh("leasefs revoke doomed").exits(0).says("doomed on c");
    // That returned only when the lease had ended.
    c.sh("spawn fails 'cannot reach the fleet' leasefs commit t; spawn fails 'cannot reach the fleet' leasefs grant --name new
        leasefs ls 2>&1 | grep -cE \"only this host's|^t +cut off|^doomed +cut off\" | is 3; leasefs diff t | grep +3; join").ok();
    assert_eq!(hosts.server.look("ls"), "file");
    hosts.taps.iter().for_each(|tap| tap.cut(false));
    assert_eq!(shell.ask("echo $x; cat file"), "kept\n1");
    c.sh("leasefs ls | grep -E '^doomed +revoked'; leasefs commit t").ok();
}

#[test]
fn a_broker_that_is_back_undoes_no_freeze_and_assumes_the_worst_of_lost_orders() {
    let hosts = Hosts::start("echo 1 >file", "");
    let [a, _, c] = &hosts.worlds;
    c.sh("leasefs grant --name t; leasefs grant --name u").ok();
    hosts.taps.iter().for_each(|tap| tap.cut(true));
    a.sh("leasefs thaw --all");
    c.sh("leasefs freeze t").ok();
    hosts.taps.iter().for_each(|tap| tap.cut(false));
    comes_to_list(c, "^u +active");
    c.sh("leasefs ls | grep -E '^t +frozen'; leasefs stop").ok();
    hosts.delete(&format!("/leasefs/default/members/{}", c.sh("cat $LEASEFS_HOME/broker.pub").ok().trim()));
    c.sh("leasefs ls | grep -E '^u +frozen'; leasefs thaw u; leasefs stop; leasefs run --name u -- true").ok();
}

#[test]
fn a_broker_that_is_paused_mid_commit_overwrites_no_later_commit() {
    let hosts = Hosts::start("echo 0 | tee PUT DELETE POST", "");
    let [a, b, c] = &hosts.worlds;
    let paused = |world: &World, method: &'static str, change: &str| {
        let (spoiler, late, early) =
            (Spoiler::to(hosts.server.port), format!("late-{method}"), format!("early-{method}"));
        world.sh(&format!("sed -i s/:{}/:{}/ $LEASEFS_HOME/config.toml", hosts.server.port, spoiler.port)).ok();
        hosts.grant(world, &early, "");
        world.run(&format!("--name {early}"), change).ok();
        // The request is held on its way, as if the whole host had been paused.
        let (broker, (held, is_held), (release, released)) =
            (world.broker_pid().unwrap(), mpsc::channel(), mpsc::channel::<()>());
        spoiler.plan(move |_, line| {
            if line.starts_with(&format!("{method} /bucket/top/{method}"))
                && !line.contains("uploads")
                && held.send(()).is_ok()
            {
                kill_process(broker, Signal::STOP).unwrap();
                released.recv().ok();
            }
            Mishap::None
        });
        let mut commit: Child =
            world.command(&format!("leasefs commit {early}")).stderr(Stdio::null()).spawn().unwrap();
        is_held.recv().unwrap();
        drop(is_held);
        hosts.grant(b, &late, "");
        b.run(&format!("--name {late} --commit"), &format!("echo later >{method}")).ok();
        drop(release);
        spoiler.heal();
        kill_process(broker, Signal::CONT).unwrap();
        assert!(!commit.wait().unwrap().success());
        assert_eq!(hosts.server.look(&format!("cat {method}")), "later");
        eventually("a conflict", || world.sh(&format!("leasefs commit {early}")).code == 3);
        let fence = |world: &World, task| {
            world
                .sh(&format!("leasefs audit --json --task {task} | grep -F '\"fence\"' | grep -oP 'count\":\\K\\d+'"))
                .ok()
        };
        assert!(fence(world, &early).trim().parse::<u64>().unwrap() < fence(b, &late).trim().parse().unwrap());
        world.sh(&format!("sed -i s/:{}/:{}/ $LEASEFS_HOME/config.toml", spoiler.port, hosts.server.port)).ok();
    };
    paused(a, "PUT", "echo earlier >PUT");
    paused(c, "DELETE", "rm DELETE");
    paused(a, "POST", "truncate -s 17M POST");
}

#[test]
fn losing_any_one_etcd_member_interrupts_nobody() {
    let hosts = Hosts::with_lease("10s", "echo 1 >file", "");
    let [a, b, _] = &hosts.worlds;
    hosts.grant(b, "t", "");
    let mut shell = b.shell();
    shell.ask("(until [ -e /tmp/stop ]; do date >own || echo failed; sleep .02; done) & loop=$!");
    let leader = &hosts.members[hosts.leader()];
    // One that hangs is worse than one that is gone.
    signal(leader, Signal::STOP);
    hosts.grant(a, "u", "");
    a.run("--name u --commit", "echo 2 >file; sleep 10").ok();
    signal(leader, Signal::CONT);
    signal(&hosts.members[hosts.leader()], Signal::KILL);
    b.sh("leasefs revoke u; leasefs commit t").exits(0).says("u on a");
    assert_eq!(shell.ask("touch /tmp/stop; wait $loop"), "");
    b.sh("is '' <$WORLD/shell.log").ok();
}

#[test]
fn a_revoke_outwaits_a_broker_whose_lease_etcd_ended_early() {
    let hosts = Hosts::start("echo 1 >file", "");
    let [a, b, c] = &hosts.worlds;
    hosts.grant(b, "u", "");
    hosts.grant(c, "t", "");
    let mounted = c.mount();
    hosts.end_leases_early();
    a.sh("leasefs revoke u").exits(0).says("u on b");
    comes_to_list(a, "^t +mounted");
    hosts.taps.iter().for_each(|tap| tap.cut(true));
    hosts.end_leases_early();
    a.sh("leasefs revoke t").exits(0).says("t on c");
    assert!(std::fs::read(mounted.at.join("file")).is_err());
    hosts.taps.iter().for_each(|tap| tap.cut(false));
}

#[test]
fn a_commit_keeps_its_turn_when_etcd_ends_its_lease_early() {
    let hosts = Hosts::start("echo 1 >file", "");
    let [a, b, _] = &hosts.worlds;
    let spoiler = Spoiler::to(hosts.server.port);
    a.sh(&format!("sed -i s/:{}/:{}/ $LEASEFS_HOME/config.toml", hosts.server.port, spoiler.port)).ok();
    for (world, task) in [(a, "first"), (b, "second")] {
        hosts.grant(world, task, "");
        world.run(&format!("--name {task}"), &format!("echo 1 >{task}")).ok();
    }
    let ((held, is_held), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    spoiler.plan(move |_, line| {
        if line.starts_with("PUT /bucket/top/first") && held.send(()).is_ok() {
            released.recv().ok();
        }
        Mishap::None
    });
    let commit = |world: &World, task| world.command(&format!("leasefs commit {task}")).stdout(Stdio::null()).spawn();
    let mut first = commit(a, "first").unwrap();
    is_held.recv().unwrap();
    hosts.end_leases_early();
    let mut second = commit(b, "second").unwrap();
    let while_held = hosts.server.look("sleep 1.5; ls");
    drop(release);
    assert!([first.wait(), second.wait()].into_iter().all(|status| status.unwrap().success()));
    assert_eq!((&*while_held, &*hosts.server.look("ls")), ("file", "file\nfirst\nsecond"));
}

#[test]
fn a_label_follows_a_copy_to_another_host() {
    let rules = "[labels]\ndata = ['s3://bucket/top/customers/']\nplans = ['s3://bucket/top/plan']
        [[rule]]\nname = 'leak'\nwhen = 'read-with-network'\nlabel = 'data'\nthen = 'freeze'
        [[rule]]\nname = 'apart'\nwhen = 'read-by-two-workflows'\nlabel = 'plans'\nthen = 'refuse'";
    let hosts = Hosts::start("mkdir customers; echo ALICE >customers/list; echo 1 >plan", rules);
    let [a, b, c] = &hosts.worlds;
    c.sh("leasefs stop").ok();
    hosts.grant(a, "reader", "");
    a.run("--name reader --commit", "base64 customers/list >notes").ok();
    hosts.grant(b, "sender", "");
    let mut sender = b.shell_with("--name sender --allow-host site.test");
    sender.ask("(sleep .2; cat notes >/tmp/got 2>&1) &");
    comes_to_list(c, "^reader +frozen");
    comes_to_list(c, "^sender +frozen");
    c.sh("leasefs labels | grep -E 'notes +data +reader'; leasefs thaw --all; leasefs labels --clear s3://bucket/top/notes").ok();
    assert!(sender.ask("wait; cat /tmp/got").contains("denied"));
    assert_eq!(sender.ask("cat notes"), "QUxJQ0UK");
    for (world, task, workflow, script) in
        [(a, "one", "x", "cat plan"), (b, "two", "x", "cat plan"), (c, "three", "y", "fails denied cat plan")]
    {
        hosts.grant(world, task, &format!("workflow = '{workflow}'"));
        world.run(&format!("--name {task}"), script).ok();
    }
}

#[test]
fn etcd_off_loopback_needs_tls_which_works_with_a_client_certificate() {
    let world = World::new();
    for (table, reason) in [
        ("etcd = []", "at least one"),
        ("etcd = ['http://etcd.invalid']", "use HTTPS"),
        ("etcd = ['https://etcd.invalid']", "needs `ca`"),
    ] {
        world.configure(&format!("[fleet]\n{table}"));
        world.sh("leasefs ls").exits(1).says(reason);
    }
    let (port, peer) = (crate::world::free_port(), crate::world::free_port());
    world.sh(&format!("cd $WORLD; {}", certify("IP:127.0.0.1"))).ok();
    let options = format!(
        "--listen-client-urls https://127.0.0.1:{port} --advertise-client-urls https://127.0.0.1:{port} --listen-peer-urls http://127.0.0.1:{peer} \
        --cert-file server.pem --key-file server.key --client-cert-auth --trusted-ca-file ca.pem"
    );
    let mut etcd = world.command(&format!("cd $WORLD; exec timeout 60 etcd {options} &>etcd.log")).spawn().unwrap();
    world.configure(&format!("[fleet]\netcd = ['https://127.0.0.1:{port}']\nca = '../ca.pem'\ncertificate = '../server.pem'\nkey = '../server.key'"));
    eventually("a task to run", || world.sh("leasefs run -- true && leasefs stop").code == 0);
    signal(&etcd, Signal::TERM);
    etcd.wait().unwrap();
}

#[test]
fn a_host_that_was_away_ends_up_as_if_it_had_been_there() {
    let hosts = Hosts::start("echo 1 >file", "");
    let [a, _, c] = &hosts.worlds;
    c.sh("leasefs grant --name t; leasefs stop").ok();
    a.sh("leasefs freeze t; leasefs thaw t").ok();
    c.sh("leasefs ls | grep -E '^t +active'").ok();
}

#[test]
fn the_monitors_order_to_other_hosts_outlasts_its_broker() {
    let rules = "[labels]\ndata = ['s3://bucket/top/list']
        [[rule]]\nname = 'leak'\nwhen = 'read-with-network'\nlabel = 'data'\nthen = 'freeze'";
    let hosts = Hosts::with_lease("10s", "echo ALICE >list", rules);
    let [a, _, c] = &hosts.worlds;
    hosts.grant(a, "reader", "");
    a.run("--name reader --commit", "cp list notes").ok();
    hosts.grant(c, "t", "");
    c.sh("leasefs allow t --host site.test").ok();
    let mounted = c.mount();
    hosts.taps.iter().for_each(|tap| tap.cut(true));
    assert!(std::fs::read(mounted.at.join("notes")).is_err());
    eventually("the freeze", || c.sh("leasefs show t | grep frozen").code == 0);
    c.kill_broker();
    hosts.taps.iter().for_each(|tap| tap.cut(false));
    c.sh("leasefs ls").ok();
    comes_to_list(a, "^reader +frozen");
}
