//! Times each command and call on a usual input and on ten times that, to show what grows faster than its job.

use crate::calls;
use crate::figures::timed;
use crate::scale::make_files;
use crate::world::World;

/// In this order, since each leaves what the next needs.
const COMMANDS: &[&str] = &[
    "ls",
    "ls --json",
    "show t",
    "why t made/1/1",
    "diff t",
    "diff t --stat",
    "diff t --name-status",
    "diff t made/1",
    "propose t",
    "init",
    "check leasefs.toml",
    "audit",
    "audit --task t --path made/1/1",
    "audit --since 1s",
    "audit checkpoint",
    "audit verify",
    "doctor",
    "grant --name new",
    "snapshot t one",
    "snapshot t",
    "fork t twin",
    "rollback t one",
    "merge t",
    "run --name t -- true",
    "run --name t -- git status",
    "allow t made",
    "withdraw t made/2/1",
    "renew --all",
    "freeze --all",
    "thaw --all",
    "approve",
    "labels",
    "key ls",
    "store ls",
    "discard twin made/1",
    "commit twin made/2",
    "commit twin",
    "undo twin",
    "commit twin",
    "run --name gone -- rm -r made",
    "commit gone",
    "quarantine t",
    "discard twin",
    "revoke --all",
    "clean",
    "stop",
    "ls",
];

/// A task that has made `scale` thousand files, among `scale` times ten other tasks.
fn world(scale: usize) -> World {
    let world = World::with_repository("echo 1 >file");
    world.inside(&make_files(10 * scale)).ok();
    world.sh(&format!("for t in $(seq {}); do leasefs grant --name other$t; done; sync -f .", 10 * scale)).ok();
    world
}

fn commands(world: &World) -> Vec<(String, f64)> {
    COMMANDS.iter().map(|&command| (command.into(), timed(world, &format!("leasefs {command} >/dev/null")).0)).collect()
}

fn print(title: &str, times: impl Fn(&World) -> Vec<(String, f64)>) {
    println!("\n| {title}, ms | 5,000 files, 50 tasks | 50,000 files, 500 tasks | Growth |\n|---|--:|--:|--:|");
    let [usual, large] = [5, 50].map(|scale| times(&world(scale)));
    for ((name, usual), (_, large)) in usual.into_iter().zip(large) {
        println!("| `{name}` | {usual:.1} | {large:.1} | {:.1}× |", large / usual);
    }
}

pub fn report() {
    print("Command", commands);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    print("Call", |world| runtime.block_on(calls::times(world)));
}
