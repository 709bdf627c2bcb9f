//! Two public filesystem suites, on a `leasefs mount`. `tests/run` builds them.

use std::path::Path;

use crate::guest::Guest;
use crate::world::{World, campaign};

const PJDFSTEST_SETTINGS: &str = r#"
features = { posix_fallocate = {}, utime_now = {}, utimensat = {}, rename_ctime = {} }
settings = { naptime = 0.02, allow_remount = false }
dummy_auth = { entries = [["nobody", "nogroup"], ["daemon", "daemon"]] }
"#;

fn suite(name: &str) -> String {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("suites/bin").join(name);
    assert!(path.exists(), "{name} is not built; run the tests with tests/run");
    path.display().to_string()
}

#[test]
fn pjdfstest_passes() {
    pjdfstest(&World::new());
}

#[test]
fn pjdfstest_passes_over_the_relay() {
    pjdfstest(&Guest::of(World::new()));
}

#[test]
fn fsx_finds_no_fault_in_100_000_operations() {
    fsx(&World::new(), 100_000);
}

#[test]
fn fsx_finds_no_fault_over_the_relay() {
    fsx(&Guest::of(World::new()), campaign("LEASEFS_FSX_OPERATIONS", 15_000));
}

fn pjdfstest(world: &World) {
    std::fs::write(world.root().join("settings.toml"), PJDFSTEST_SETTINGS).unwrap();
    let _mounted = world.mount();
    let report =
        world.sh(&format!("cd $WORLD/mnt; NO_COLOR=1 {} -c $WORLD/settings.toml -p $PWD", suite("pjdfstest"))).ok();
    let summary = report.lines().last().unwrap();
    println!("pjdfstest: {summary}");
    let number = |word: &str| {
        summary.split(", ").find_map(|part| part.strip_suffix(word)?.split_whitespace().last()?.parse::<u32>().ok())
    };
    assert!(number(" failed") == Some(0) && number(" passed") >= Some(382), "{summary}");
}

fn fsx(world: &World, operations: u64) {
    // Not `posix_fallocate`, which fsx sometimes calls with a length of 0 and then fails on any disk.
    let weights =
        "close_open read write mapread mapwrite invalidate truncate punch_hole sendfile posix_fadvise copy_file_range";
    let weights: String = weights.split(' ').map(|name| format!("{name} = 1\n")).collect();
    std::fs::write(world.root().join("fsx.toml"), format!("[weights]\n{weights}fsync = 0.02\n")).unwrap();
    world.sh("seq 50000 >from-the-store").ok();
    // A small quota makes the overlay reclaim space all through the run.
    world.grant("write = ['**']; [quota]; bytes = '64 MiB'");
    let mounted = world.mount();
    world
        .sh(&format!("{} -N {operations} -S 1 -f $WORLD/fsx.toml -P $WORLD $WORLD/mnt/from-the-store", suite("fsx")))
        .exits(0)
        .says("All operations completed A-OK");
    let seen = std::fs::read(mounted.at.join("from-the-store")).unwrap();
    world.kill_broker();
    world.sh("leasefs commit t").ok();
    assert!(std::fs::read(world.project.join("from-the-store")).unwrap() == seen);
}
