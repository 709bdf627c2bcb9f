//! The record of what happened, and its defences.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::Value;

use crate::world::{World, quoted};

fn records(world: &World, filters: &str) -> Vec<Value> {
    world
        .sh(&format!("leasefs audit --json {filters}"))
        .ok()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Each record as "kind action path rule", with paths from the project's root.
fn told(world: &World, filters: &str) -> Vec<String> {
    let tell = |record: &Value| {
        let parts = ["kind", "action", "path", "to", "rule"].map(|key| record[key].as_str());
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ").replace(world.project.to_str().unwrap(), ".")
    };
    records(world, filters).iter().map(tell).collect()
}

#[test]
fn a_tasks_whole_life_is_on_the_record() {
    let world = World::new();
    world.sh("mkdir src; echo SECRET | tee src/{a,b,gone} notes x.db .env").ok();
    world.manifest("agent = 'bot'", "read = ['**']; write = ['src']; review = ['notes']; hide = ['*.db']");
    world.sh("leasefs grant --name t --manifest $WORLD/m.toml >$WORLD/token").ok();
    let script = "ls -A; cat src/a src/a; echo 2 >notes; echo 3 >>notes; mv src/b src/c; rm src/gone; touch src/new; cat x.db .env absent || true";
    world.run("--token-file $WORLD/token", script).ok();
    world.sh("leasefs commit t || leasefs commit t --approve; leasefs withdraw t src; leasefs revoke t; leasefs discard t").ok();
    let expected = [
        "grant grant .",
        "read read ./src/a write src",
        "change modify ./notes review notes",
        "change move ./src/b ./src/c write src",
        "read read ./src/b write src",
        "change delete ./src/gone write src",
        "change create ./src/new write src",
        "refusal find ./x.db hide *.db",
        "refusal find ./.env built-in .env",
        "refusal commit some changes are held",
        "approval approve",
        "commit write ./notes approved: under review",
        "commit delete ./src/b",
        "commit write ./src/c",
        "commit delete ./src/gone",
        "commit write ./src/new",
        "commit landed",
        "revocation withdraw ./src",
        "revocation revoke",
        "discard discard",
    ];
    assert_eq!(told(&world, "--task t"), expected);
    assert!(
        records(&world, "--kind read,change").iter().all(|record| record["agent"] == "bot" && record["pid"].is_u64())
    );
    assert_eq!(told(&world, "--path src/gone"), ["change delete ./src/gone write src", "commit delete ./src/gone"]);
    assert_eq!(told(&world, "--since 2099-01-01"), [""; 0]);
    world.sh("leasefs audit --since 1h").exits(0).says("refusal    [t, bot, pid ").says("by uid 0");
    world.sh("fails 'no task' leasefs mount --token-file $WORLD/token $WORLD/dev; leasefs audit verify; leasefs audit --kind refusal | grep attach").ok();
    world.sh("fails '' grep -r -e SECRET -e lfs1 -e $(cut -d. -f3 $WORLD/token) $LEASEFS_HOME/{audit,broker.log}").ok();
}

#[test]
fn it_says_who_touched_a_path_also_by_moving_its_folder() {
    let world = World::new();
    world.sh("mkdir d; touch d/f other").ok();
    for (task, script) in [("editor", "echo 1 >d/f"), ("mover", "mv d e"), ("bystander", "rm other")] {
        world.run(&format!("--name {task}"), script).ok();
    }
    assert_eq!(
        records(&world, "--path d/f").iter().map(|record| record["task"].as_str().unwrap()).collect::<Vec<_>>(),
        ["editor", "mover"]
    );
}

#[test]
fn following_shows_records_as_they_come() {
    let world = World::new();
    world.inside("touch before").ok();
    let mut follower =
        world.command("exec leasefs audit --follow --kind change").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().contains("before"));
    world.inside("touch $'after\\n\\e[2J'").ok();
    assert!(lines.next().unwrap().contains(r"after\n\033[2J"));
    world.sh("leasefs stop").ok();
    assert!(follower.wait().unwrap().success());
}

#[test]
fn a_flood_of_refusals_is_counted() {
    let world = World::new();
    world.grant("read = ['**']");
    world.inside("for i in {1..20000}; do true 2>/dev/null >f$i || true; done").ok();
    world.sh("leasefs stop").ok();
    let refusals = records(&world, "--kind refusal");
    assert!(refusals.len() < 1010 && refusals.last().unwrap()["count"] == 19_000, "{:?}", refusals.last());
}

#[test]
fn tampering_is_found() {
    let world = World::new();
    world.inside("seq 3000 | xargs touch").ok();
    world.kill_broker();
    world.sh("leasefs audit checkpoint >$WORLD/checkpoint; leasefs audit verify --checkpoint $WORLD/checkpoint; leasefs stop; cp $LEASEFS_HOME/audit/* $WORLD/intact").ok();
    let intact = std::fs::read_to_string(world.root().join("intact")).unwrap();
    // Someone without the key can mend the chain after an edit, but not the signatures.
    let rechained = |keep: &dyn Fn(&Value) -> bool| {
        let (mut text, mut previous) = (String::new(), None);
        let records = intact.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        for (index, mut record) in records.filter(keep).enumerate() {
            record["seq"] = (index + 1).into();
            previous.into_iter().for_each(|hash: blake3::Hash| record["prev"] = hash.to_hex().as_str().into());
            previous = Some(blake3::hash(record.to_string().as_bytes()));
            text += &format!("{record}\n");
        }
        text
    };
    std::fs::write(world.root().join("rechained"), rechained(&|record| record["seq"] != 50)).unwrap();
    std::fs::write(
        world.root().join("unsigned"),
        rechained(&|record| record["kind"] != "checkpoint" || record["seq"] == 1),
    )
    .unwrap();
    let cases = [
        ("sed 50s/create/delete/ intact", "record 50 was edited"),
        ("sed 50d intact", "record 50 was removed or moved"),
        ("sed '50{h;d};51G' intact", "record 50 was removed or moved"),
        ("sed 50s/{/x/ intact", "record 50 is damaged"),
        ("sed 1,1001d intact", "records 1 to 1001 were removed"),
        ("cat rechained", "were rewritten"),
        ("cat unsigned", "checkpoints after record 1 were removed"),
        ("head -2500 intact", "cut short"),
        ("true", "cut short"),
    ];
    for (tamper, fault) in cases {
        let verify = format!(
            "leasefs stop; cd $WORLD; {tamper} >$LEASEFS_HOME/audit/000000000001.jsonl; leasefs audit verify --checkpoint checkpoint"
        );
        world.sh(&verify).exits(1).says(fault);
    }
}

#[test]
fn old_records_are_dropped_and_the_rest_still_verifies() {
    let world = World::new();
    world.inside("seq 40000 | xargs touch").ok();
    world
        .sh("leasefs stop; cd $LEASEFS_HOME/audit; test $(ls | wc -l) -gt 2; touch -d '91 days ago' $(ls | head -1)")
        .ok();
    world.sh("leasefs audit verify").exits(0).says("intact").never_says("from record 1 ");
    world
        .sh("leasefs stop; cd $LEASEFS_HOME/audit; rm $(ls | head -1); leasefs audit verify")
        .exits(1)
        .says("were removed");
}

#[test]
fn access_that_cannot_be_recorded_is_refused() {
    let script = "
        echo SECRET >f; mkdir -p $LEASEFS_HOME/audit; mount -t tmpfs -o size=64k none $LEASEFS_HOME/audit; trap 'leasefs stop' EXIT
        leasefs run --name t -- sh -c 'seq 1000 | xargs touch; cat f; rm f' || true; leasefs diff t f; leasefs audit verify; leasefs revoke t";
    let ran =
        World::new().sh(&format!("unshare --mount --propagation slave bash -e -o pipefail -c {}", quoted(script)));
    ran.exits(0).says("cannot remove 'f': No space left").never_says("SECRET");
}
