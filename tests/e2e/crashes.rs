//! The broker dies at bad moments.

use std::fs;
use std::process::Stdio;

use crate::world::{World, eventually};

#[test]
fn every_acknowledged_write_survives_a_killed_broker() {
    let world = World::with_repository("echo 1 | tee edited gone; mkdir d; echo 1 >d/f");
    let mut shell = world.shell();
    shell.ask("echo 2 >>edited; rm gone; mv d e; ln -s e/f link; chmod +x e/f; echo home >~/note; mkdir n");
    // Each number is reported only after its write has returned.
    shell.ask("(i=0; while echo $((++i)) >n/$i && echo $i >>log; do echo $i >&9; done) 9>&1 2>/dev/null &");
    let mut acknowledged = 0;
    while acknowledged < 500 {
        acknowledged = shell.ask("").lines().filter_map(|line| line.parse().ok()).max().unwrap_or(acknowledged);
    }
    world.kill_broker();
    acknowledged = shell.rest().lines().filter_map(|line| line.parse().ok()).max().unwrap_or(acknowledged);
    assert_eq!(shell.exit_code(), Some(125));
    world
        .inside(&format!(
            "cat edited link ~/note | xargs | is '1 2 1 home'; test -x e/f -a ! -e gone -a ! -e d
            seq {acknowledged} | cmp - <(head -{acknowledged} log); (cd n; seq {acknowledged} | xargs cat) | cmp - <(seq {acknowledged})"
        ))
        .ok();
}

#[test]
fn a_commit_that_is_killed_is_whole_or_absent() {
    // The first is true while files are being staged, the second once they have begun to land.
    let moments = ["ls -A | grep -q leasefs-commit", "test ! -e gone"];
    for (moment, is_whole) in moments.into_iter().zip([false, true]) {
        let world = World::new();
        world.sh("echo old | tee gone $(seq 15000) >/dev/null").ok();
        world.inside("rm gone; echo new | tee * >/dev/null").ok();
        let pid = world.broker_pid().unwrap().as_raw_nonzero();
        let mut commit = world.command("leasefs commit t").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        world.sh(&format!("timeout 60 bash -c 'until {moment}; do :; done; kill -9 {pid}'")).ok();
        assert!(!commit.wait().unwrap().success(), "the commit was over before the kill");

        world.sh("leasefs ls; find . -name '.leasefs*' | is ''").ok();
        let landed = world.sh("cat [0-9]* | uniq").ok();
        assert!(landed == "new\n" || (landed == "old\n" && !is_whole), "{landed}");
        assert_eq!(world.project.join("gone").exists(), landed == "old\n");
        world.sh("leasefs commit t; cat * | uniq | is new; leasefs show t | grep -c '^commit' | is 1").ok();
    }
}

#[test]
fn a_torn_journal_or_missing_data_costs_only_the_last_changes() {
    for damage in ["truncate -s -3 journal", "head -c 99 /dev/zero >>journal; truncate -s -3 *.data"] {
        let world = World::new();
        world.inside("echo first >a; sync a; echo second >b").ok();
        world.sh(&format!("leasefs stop; cd $LEASEFS_HOME/tasks/*/overlays/workspace; {damage}")).ok();
        world.inside("is first <a; is '' <b; echo third >c").ok();
        world.sh("leasefs stop; leasefs commit t; cat a b c | xargs | is 'first third'").ok();
    }
}

#[test]
fn reclaiming_space_keeps_the_disk_near_the_quota_and_the_data_whole() {
    let world = World::new();
    world.sh("seq 1000 >kept").ok();
    world.grant("write = ['**']; [quota]; bytes = '8 MiB'");
    let mounted = world.mount();
    let mut random = fastrand::Rng::with_seed(2);
    let mut contents = vec![Vec::new(); 20];
    fs::write(mounted.at.join("kept"), "task\n").unwrap();
    for _ in 0..1000 {
        // Low numbers are rewritten often, so that every segment mixes live and dead bytes.
        let number = random.usize(..20).min(random.usize(..20));
        contents[number] = vec![random.u8(..); random.usize(..300_000)];
        fs::write(mounted.at.join(number.to_string()), &contents[number]).unwrap();
    }
    let used: u64 = world.sh("du -sb $LEASEFS_HOME/tasks | cut -f1").ok().trim().parse().unwrap();
    assert!(used < 16 << 20, "{used} bytes on the disk, after 150 MB of writes");
    world.kill_broker();
    eventually("the mount to go", || !crate::world::is_mounted(&mounted.at));
    world.sh("echo host >kept; leasefs diff t kept").exits(0).says("-1000\n+task");
    world.sh("leasefs commit t $(seq 0 19)").ok();
    assert!(
        contents
            .iter()
            .enumerate()
            .all(|(number, content)| fs::read(world.project.join(number.to_string())).unwrap() == *content)
    );
}

#[test]
fn a_full_target_disk_changes_nothing_and_the_commit_can_be_repeated() {
    let world = World::new();
    let script = "mount -t tmpfs -o size=2M none .; cd $PWD; trap 'leasefs stop' EXIT; echo old | tee a gone z; head -c 1500K /dev/zero >ballast
        leasefs run --name t -- sh -c 'echo new | tee a z; rm gone; head -c 1M /dev/urandom >large'
        leasefs commit t 2>&1 | grep 'nothing was changed.*No space left'; ls -A | xargs | grep -x 'a ballast gone z'; cat a z | uniq | grep -x old
        rm ballast; leasefs commit t; cat a z | uniq | grep -x new";
    world.sh(&format!("unshare --mount bash -e -c {}", crate::world::quoted(script))).ok();
}

#[test]
fn a_commit_whose_project_went_away_is_finished_on_its_return_or_discarded() {
    for (meanwhile, afterwards) in [("ls", "leasefs diff t | is ''; cat * | uniq | is new"), ("discard t", ":")] {
        let world = World::new();
        world.sh("echo old | tee gone $(seq 5000) >/dev/null").ok();
        world.inside("rm gone; echo new | tee * >/dev/null").ok();
        let pid = world.broker_pid().unwrap().as_raw_nonzero();
        world.sh(&format!("spawn fails '' leasefs commit t; timeout 60 bash -c 'until test ! -e gone; do :; done; kill -9 {pid}'; join
            ls $LEASEFS_HOME/tasks/*/commit.ready; cd ..; mv project moved; trap 'mv moved project' EXIT; leasefs {meanwhile}")).ok();
        world.sh(afterwards).ok();
    }
}

#[test]
fn space_that_a_full_disk_cannot_give_back_is_not_tried_for_at_each_request() {
    let world = World::new();
    world.manifest("", "write = ['**']; [quota]; bytes = '64 MiB'");
    let script = r#"mkdir $WORLD/small; mount -t tmpfs -o size=96M,mode=700 none $WORLD/small; export LEASEFS_HOME=$WORLD/small; trap 'leasefs stop' EXIT
        leasefs run --name t --manifest $WORLD/m.toml -- bash -c 'for i in {10..69}; do head -c 1M /dev/urandom >$i; done'
        fallocate -l $(($(df --output=avail $LEASEFS_HOME | tail -1) - 4000))K $LEASEFS_HOME/ballast
        leasefs run --name t -- bash -c 'rm ?[013568]; for i in {1..500}; do test ! -e absent$i; done'
        before=$(stat -c %i $LEASEFS_HOME/ballast); touch $LEASEFS_HOME/later; test $(($(stat -c %i $LEASEFS_HOME/later) - before)) -lt 200"#;
    // Each rewrite of the journal takes a new inode number.
    world.sh(&format!("unshare --mount bash -e -c {}", crate::world::quoted(script))).ok();
}
