//! Grants that an orchestrator signs with its own key.

use crate::world::World;

fn with_key() -> World {
    let world = World::new();
    world.manifest("", "write = ['**']");
    world.sh("leasefs key new $WORLD/one >$WORLD/one.pub; leasefs key trust one $WORLD/one.pub").ok();
    world
}

/// Signs with no broker and no state folder in reach. The token's file is named after the task.
fn sign(world: &World, key: &str, task: &str) {
    world.sh(&format!(
        "pub=$LEASEFS_HOME/broker.pub; LEASEFS_HOME=/proc/none leasefs sign --key $WORLD/{key} --broker $pub --name {task} --manifest $WORLD/m.toml >$WORLD/{task}"
    )).ok();
}

fn runs(world: &World, token: &str) -> crate::world::Ran {
    world.run(&format!("--token-file $WORLD/{token}"), "echo RAN >>ran")
}

#[test]
fn a_signed_token_makes_its_task_once_for_one_broker() {
    let world = with_key();
    sign(&world, "one", "a");
    world.sh("leasefs delegate --token-file $WORLD/a --name sub >$WORLD/sub; cp $WORLD/a $WORLD/old").ok();
    runs(&world, "sub").ok();
    runs(&world, "a").ok();
    sign(&world, "one", "a");
    world.run("--token-file $WORLD/a --commit", "is RAN <ran").ok();
    runs(&world, "old").exits(125).says("replaced");
    world.sh("leasefs discard a; leasefs stop").ok();
    runs(&world, "a").exits(125).says("discarded");

    world.inside("true").ok();
    sign(&world, "one", "t");
    runs(&world, "t").exits(125).says("belongs to another task");
    let other = World::new();
    other
        .sh(&format!(
            "cd {}; leasefs key trust one one.pub; leasefs run --token-file t -- true",
            world.root().display()
        ))
        .exits(125)
        .says("another broker");
    world.manifest("expires = '1ms'", "read = ['**']");
    sign(&world, "one", "late");
    runs(&world, "late").exits(125).says("expired");
    world.sh("leasefs ls").never_says("late");
}

#[test]
fn keys_are_rotated_and_revoked_with_all_that_they_signed() {
    let world = with_key();
    world.sh("leasefs key new $WORLD/two >$WORLD/two.pub; stat -c %a $WORLD/two | is 600; fails exists leasefs key new $WORLD/two").ok();
    world.sh("fails 'not a public key' leasefs key trust two $WORLD/two").ok();
    for (key, task) in [("one", "a"), ("one", "unused"), ("two", "b")] {
        sign(&world, key, task);
    }
    runs(&world, "b").exits(125).says("not trusted");
    world.sh("leasefs delegate --token-file $WORLD/a --name sub >$WORLD/sub").ok();
    let mut shell = world.shell_with("--token-file $WORLD/sub");
    world.sh("leasefs key trust two $WORLD/two.pub").ok();
    sign(&world, "one", "shared");
    runs(&world, "shared").ok();
    sign(&world, "two", "shared");
    runs(&world, "shared").exits(125).says("belongs to another task");
    world.sh("leasefs key retire one").ok();
    runs(&world, "shared").ok();
    runs(&world, "a").ok();
    runs(&world, "b").ok();
    runs(&world, "unused").exits(125).says("retired");

    world.sh("leasefs revoke --key one").exits(0).says("a, a.sub");
    assert_eq!(shell.exit_code(), Some(125));
    world.sh("leasefs stop; leasefs key retire one; leasefs key ls | grep 'one *revoked'; fails 'known already' leasefs key trust again $WORLD/one.pub").ok();
    runs(&world, "a").exits(125).says("revoked");
    runs(&world, "b").ok();
}
