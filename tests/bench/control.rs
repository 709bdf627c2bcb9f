//! How long leasefs's own commands and calls take on the same tree.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use leasefs_proto::v1::GrantRequest;
use leasefs_proto::v1::broker_client::BrokerClient;

use crate::figures::{self, milliseconds, print_rounds};
use crate::scale::make_files;
use crate::world::World;

const GRANTS: usize = 2000;
const CACHE_EVERYTHING: &str =
    "cd $WORLD/mnt; find . -name .git -prune -o ! -name asked -type f -exec cat {} + >/dev/null";

const ASK: &str = "cat asked >/dev/null 2>&1 & until leasefs approve | grep asked; do :; done";

fn timed(world: &World, name: &'static str, script: &str) -> (&'static str, f64) {
    (name, figures::timed(world, script).0)
}

/// The commands of one task's life, each with its time. That includes starting a shell.
fn round(world: &World, number: usize) -> Vec<(&'static str, f64)> {
    let time = |name, script: &str| timed(world, name, script);
    let mut times = vec![time("`run -- true`", "leasefs run -- true")];
    world.inside(&format!("for i in {{1..10}}; do echo {number} >new-$i; done")).ok();
    times.push(time("`diff` of 10 files", "leasefs diff t"));
    times.push(time("`commit` of 10 files", "leasefs commit t"));
    times.push(time("`undo` of that", "leasefs undo t"));
    world.sh("echo 1 >kept; touch asked; leasefs discard t").ok();
    world.grant("write = ['**']; ask = ['./asked']");
    let _mounted = world.mount();
    for (name, before, command) in [
        ("`withdraw` of one file, the tree cached", ":", "withdraw t kept"),
        ("`freeze`, the tree cached", ":", "freeze t"),
        ("`revoke`, the tree cached and an ask waiting", ASK, "revoke t"),
    ] {
        world.sh(&format!("leasefs thaw t || :; {CACHE_EVERYTHING}; {before}")).ok();
        times.push(time(name, &format!("leasefs {command}")));
    }
    world.sh("leasefs discard t").ok();
    times
}

/// How long after the end of its lease a task can still read a cached file.
fn lapse(world: &World) -> f64 {
    world.manifest("lease = '3s'", "write = ['**']");
    world.sh("leasefs grant --name t --manifest $WORLD/m.toml").ok();
    let mounted = world.mount();
    world.sh(CACHE_EVERYTHING).ok();
    let files =
        world.sh("cd $WORLD/mnt; find . -name .git -prune -o -type f -size +0 -print | awk 'NR % 50 == 0'").ok();
    let mut open: Vec<_> = files.lines().map(|path| File::open(mounted.at.join(path)).unwrap()).collect();
    world.sh("leasefs renew t").ok();
    let renewed = Instant::now();
    std::thread::sleep(Duration::from_millis(2900));
    while !open.is_empty() {
        open.retain(|file| file.read_at(&mut [0], 0).is_ok());
    }
    let late = milliseconds(renewed) - 3000.0;
    world.sh("leasefs discard t").ok();
    late
}

/// From the start of the command until no process of the task holds its output open.
fn quarantine(world: &World) -> f64 {
    let mut shell = world.shell();
    shell.ask("for i in {1..8}; do while :; do (setsid sleep 9 &); echo $i >>$i; sleep .01; done & done; sleep .5");
    let start = Instant::now();
    let mut command = world.command("leasefs quarantine t &>/dev/null").spawn().unwrap();
    shell.rest();
    let time = milliseconds(start);
    assert!(command.wait().unwrap().success());
    world.sh("leasefs discard t --quarantined").ok();
    time
}

/// The commands that review and take back the work of a task with many changes.
fn large_round(world: &World) -> Vec<(&'static str, f64)> {
    let commands = [
        ("`snapshot`, 100,000 changed files", "snapshot big one"),
        ("`fork` of them", "fork big twin"),
        ("`diff --name-status` of them", "diff big --name-status"),
        ("`rollback` of them", "rollback big one"),
    ];
    let mut times: Vec<_> =
        commands.iter().map(|(name, command)| timed(world, name, &format!("leasefs {command} >/dev/null"))).collect();
    let review = "tmux -S $WORLD/tmux -f /dev/null new-session -d leasefs review big
        until tmux -S $WORLD/tmux capture-pane -p | grep -q 'q quit'; do sleep 0.02; done; tmux -S $WORLD/tmux kill-server";
    times.push(timed(world, "`review` of them, until its screen is drawn", review));
    world.sh("leasefs discard twin; leasefs snapshot big one --delete").ok();
    times
}

pub fn report(world: &World, rounds: usize) {
    world.sh("rm -rf $LEASEFS_HOME; leasefs ls").ok();
    println!("\n| Command | Time |\n|---|--:|");
    print_rounds(rounds, |number| round(world, number));
    print_rounds(rounds, |_| vec![("A lapse, until the last cached read", lapse(world))]);
    print_rounds(rounds, |_| vec![("`quarantine`, until a forking tree of processes is dead", quarantine(world))]);
    world.run("--name big", &make_files(1000)).ok();
    print_rounds(rounds, |_| large_round(world));
    let mut times = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let (mut broker, mut times) = (BrokerClient::new(world.orchestrator().await), Vec::new());
        for _ in 0..GRANTS {
            let start = Instant::now();
            broker
                .grant(GrantRequest { directory: world.project.display().to_string(), ..Default::default() })
                .await
                .unwrap();
            times.push(milliseconds(start));
        }
        times
    });
    times.sort_by(f64::total_cmp);
    let rate = GRANTS as f64 * 1000.0 / times.iter().sum::<f64>();
    println!(
        "| `Grant` over gRPC, {GRANTS} in turn | {:.1}; 99th percentile {:.1}; {rate:.0} a second |",
        times[GRANTS / 2],
        times[GRANTS * 99 / 100]
    );
}
