//! Fifty tasks at a time come and go. `LEASEFS_SOAK_SECONDS` sets for how long.

use std::fs;
use std::time::Duration;

use crate::world::{World, campaign, eventually, quoted};

/// One task's life, which ends in one of six ways.
const LIFE: &str = r#"
    t=t$1; life=$((RANDOM % $2 + 2)); work="git status -s; cat src/*; mkdir -p own/$1; seq 9999 >own/$1/$RANDOM; rm -f src/$((RANDOM % 50)); sleep $life"
    case $((RANDOM % 6)) in
        0) leasefs run --name $t -- sh -c "$work"; leasefs commit $t own/$1; leasefs undo $t || : ;;
        1) leasefs run --name $t --allow-host site.test -- sh -c "$work"; leasefs snapshot $t s; leasefs fork $t $t-twin; leasefs discard $t-twin ;;
        2) leasefs grant --name $t >../$t.token; leasefs run --token-file ../$t.token -- sh -c "$work; sleep 99" & sleep $life; leasefs revoke $t; wait ;;
        3) leasefs grant --name $t >../$t.token; leasefs run --token-file ../$t.token -- sh -c "$work; sleep 99" & sleep $life; kill -9 $!; wait ;;
        *) leasefs grant --name $t >../$t.token; mkdir -p ../$t; leasefs mount $( ((RANDOM % 2)) && echo --relay) --token-file ../$t.token ../$t &
           until mountpoint -q ../$t; do sleep 0.1; done; (cd ../$t; sh -c "$work"); kill $!; wait $! ;;
    esac
    leasefs discard $t"#;

/// Descriptors, threads, mounts, files in the state folder, and KiB of memory.
fn level(world: &World) -> [usize; 5] {
    let process = format!("/proc/{}", world.broker_pid().unwrap());
    let count = |folder| fs::read_dir(format!("{process}/{folder}")).unwrap().count();
    let number = |script: &str| world.sh(script).ok().trim().parse().unwrap();
    [
        count("fd"),
        count("task"),
        number("grep -c $WORLD /proc/self/mounts || :"),
        number("cd $LEASEFS_HOME; find tasks sandboxes -mindepth 1 ! -name '*.lock' | wc -l"),
        number(&format!("awk '/RssAnon/ {{ print $2 }}' {process}/status")),
    ]
}

#[test]
fn what_tasks_take_comes_back() {
    let world = World::with_repository("mkdir src own; for i in {0..49}; do seq 999 >src/$i; done; touch own/kept");
    world.sh("leasefs run --rm -- git status").ok();
    let (before, seconds) = (level(&world), campaign("LEASEFS_SOAK_SECONDS", 4));
    let live = format!(
        "for lane in {{1..50}}; do (until ((SECONDS > {seconds})); do bash -e -c {} life $lane {} &>../$lane.log || {{ tail -3 ../$lane.log >&2; exit 1; }}
        echo; done) & spawned+=($!); done; join",
        quoted(LIFE),
        3 + seconds / 40
    );
    let lives = world.sh(&live).ok().len();
    let mut after = before;
    // Threads that served calls stay for ten seconds, and memory goes back every thirty.
    let memory_slack = if seconds > 60 { 16 << 10 } else { 128 << 10 };
    std::thread::sleep(Duration::from_secs(if seconds > 60 { 65 } else { 0 }));
    eventually("the broker to be back at its level", || {
        after = level(&world);
        println!("{before:?}, now {after:?}");
        std::thread::sleep(Duration::from_secs(1));
        after[..4].iter().zip(before).all(|(after, before)| *after <= before) && after[4] <= before[4] + memory_slack
    });
    println!(
        "after {lives} tasks in {seconds} s: descriptors, threads, mounts, files and KiB went from {before:?} to {after:?}"
    );
    world.sh("leasefs audit verify; leasefs ls | is ''").ok();
}
