//! Many files, many rules and many tasks.

use std::time::Duration;

use crate::figures::{print_rounds, timed};
use crate::process::{cpu_milliseconds, mebibytes};
use crate::work::go_tree;
use crate::world::World;

const TASKS: usize = 200;
const BUSY_TASKS: usize = 8;

/// A repository of this many thousands of empty files, a thousand to a folder.
fn repository(thousands: usize) -> World {
    World::with_repository(&format!(
        "git config gc.auto 0; mkdir $(seq {thousands}); for d in *; do (cd $d; touch {{1..1000}}); done
        blob=$(git hash-object -w --stdin </dev/null); sleep 1
        find [0-9]* -type f -printf \"100644 $blob\\t%p\\n\" | LC_ALL=C sort | git update-index --index-info"
    ))
}

/// Makes this many hundreds of small files.
pub fn make_files(hundreds: usize) -> String {
    format!(
        "for d in {{1..{hundreds}}}; do mkdir -p made/$d; for f in {{1..100}}; do echo $d $f >made/$d/$f; done; done"
    )
}

fn many_files(rounds: usize) {
    let (small, large) = (repository(1), repository(1000));
    for world in [&small, &large] {
        world.sh("sync -f .; leasefs run -- true").ok();
    }
    print_rounds(rounds, |number| {
        let started = [&small, &large].map(|world| timed(world, "leasefs run -- true").0);
        large
            .inside(&format!(
                "for i in {{1..5}}; do echo {number} >>${{i}}00/$i; echo new >${{i}}00/new-{number}; done"
            ))
            .ok();
        let (diff, patch) = timed(&large, "leasefs diff t");
        assert_eq!(patch.matches("diff --git").count(), 10);
        vec![
            ("`run -- true` on 1,000 files, ms", started[0]),
            ("`run -- true` on 1,000,000 files, ms", started[1]),
            ("`diff` of 10 files in 1,000,000, ms", diff),
            ("`commit` of them, ms", timed(&large, "leasefs commit t").0),
        ]
    });
    large.sh("leasefs stop").ok();
    let _mounted = large.mount();
    let memory = || mebibytes(large.broker_pid().unwrap(), "VmRSS");
    let before = memory();
    large.sh("cd $WORLD/mnt; find [0-9]* -type f -empty | wc -l | grep -q ^9999").ok();
    println!("| Broker's memory for each of 1,000,000 known files, bytes | {:.0} |", (memory() - before) * 1.048_576);
}

fn large_commit(rounds: usize) {
    let world = World::with_repository(&format!("(cd $WORLD; {})", make_files(1000)));
    print_rounds(rounds, |number| {
        world.inside(&format!("mkdir {number}; cd {number}; {}", make_files(1000))).ok();
        world.sh("sync -f .").ok();
        let copy = timed(&world, &format!("cp -r $WORLD/made $WORLD/copy-{number}; sync -f .")).0;
        let commit = timed(&world, "leasefs commit t").0;
        world.sh(&format!("diff -r $WORLD/made {number}/made")).ok();
        vec![("`cp -r` and `sync` of 100,000 small files, ms", copy), ("`commit` of them, ms", commit)]
    });
}

fn many_rules(rounds: usize) {
    let world = go_tree();
    let work = "grep -rc --exclude-dir=.git -e return . >/dev/null; mkdir copy; tar -xf $WORLD/tree.tar --no-same-owner -C copy; rm -r copy";
    let with = |count: usize| {
        let shapes = |n: usize| {
            [format!("src/gen{n}/**"), format!("*.ext{n}"), format!("src/*/secret{n}"), format!("test/a{n}*.go")]
        };
        let patterns: Vec<_> = (0..count).flat_map(shapes).take(count - 1).collect();
        world.grant(&format!("write = ['**']; hide = {patterns:?}"));
        let mounted = world.mount();
        let time = timed(&world, &format!("cd $WORLD/mnt; {work}")).0;
        drop(mounted);
        world.sh("leasefs discard t; sync -f .").ok();
        time
    };
    print_rounds(rounds, |_| {
        vec![("`grep -r`, untar and `rm -r` under 5 rules, ms", with(5)), ("under 1,000 rules, ms", with(1000))]
    });
}

fn many_tasks() {
    let world = World::with_repository("echo 1 >file");
    world.sh("leasefs ls").ok();
    let broker = world.broker_pid().unwrap();
    let idle = mebibytes(broker, "VmRSS");
    println!("| Broker's memory, idle, MiB | {idle:.0} |");
    world
        .sh(&format!(
            "for t in {{1..{TASKS}}}; do mkdir -p $WORLD/m/$t; leasefs grant --name t$t >$WORLD/m/$t.token
                leasefs mount --token-file $WORLD/m/$t.token $WORLD/m/$t &>/dev/null &
                until [ -e $WORLD/m/$t/file ]; do sleep 0.002; done; cat $WORLD/m/$t/file; ls $WORLD/m/$t; done"
        ))
        .ok();
    println!(
        "| and for each of {TASKS} idle mounts, MiB | {:.2} |",
        (mebibytes(broker, "VmRSS") - idle) / TASKS as f64
    );
    let before = cpu_milliseconds(broker);
    std::thread::sleep(Duration::from_secs(5));
    println!("| Broker's CPU time in 5 s with them, ms | {:.0} |", cpu_milliseconds(broker) - before);
    // Each task is a session of its own, as in a sandbox.
    let slowest_writes = |flooders: usize| -> f64 {
        let write = "timeout 3 dd if=/dev/zero bs=1 status=none";
        let script = format!(
            "cd $WORLD/m; setsid bash -c 'for f in $(seq {flooders}); do {write} of=1/out$f & done; wait' &
            for t in {{2..{BUSY_TASKS}}}; do setsid {write} of=$t/out & done; wait
            stat -c %s {{2..{BUSY_TASKS}}}/out | sort -n | sed -n 1p"
        );
        world.sh(&script).ok().trim().parse().unwrap()
    };
    let (fair, flooded) = (slowest_writes(1), slowest_writes(64));
    println!("| Writes a second of the slowest of {BUSY_TASKS} busy tasks | {:.0} |", fair / 3.0);
    println!("| while one of them floods from 64 processes | {:.0} |", flooded / 3.0);
}

pub fn report(rounds: usize) {
    println!("\n| Measure | Figure |\n|---|--:|");
    many_files(rounds);
    large_commit(rounds);
    many_rules(rounds);
    many_tasks();
}
