//! Tokens that their holders narrow: for a sub-agent, or for one call.

use crate::world::{World, eventually};

const AS_SUB: &str = "--token-file $WORLD/sub";
const AS_CALL: &str = "--token-file $WORLD/call";
const AS_PARENT: &str = "--token-file $WORLD/token";

fn project(rules: &str) -> World {
    let world = World::with_repository("mkdir src docs private; echo 1 | tee src/a docs/a top; echo SECRET >private/a");
    world.grant(rules);
    world
}

/// Delegates with no broker and no state folder in reach.
fn delegate(world: &World, from: &str, options: &str, to: &str) {
    world
        .sh(&format!("LEASEFS_HOME=/proc/none leasefs delegate --token-file $WORLD/{from} {options} >$WORLD/{to}"))
        .ok();
}

#[test]
fn a_sub_agent_gets_what_both_it_and_its_parents_allow() {
    let world = project("read = ['**']; write = ['src', 'docs']; review = ['src/a']; hide = ['private']");
    delegate(&world, "token", "--name sub --write src --write top --read '**' --read private/a", "sub");
    world
        .run(AS_SUB, "echo 2 >src/a; touch src/new; fails denied tee docs/a; fails denied tee top; test ! -e private")
        .ok();
    delegate(&world, "sub", "--name deep --write '**'", "deep");
    world.run("--token-file $WORLD/deep", "is 1 <src/a; touch src/b; fails denied tee docs/a; test ! -e private").ok();
    world
        .sh("leasefs stop; leasefs diff t | is ''; leasefs commit t.sub.deep; leasefs commit t.sub")
        .exits(4)
        .says("src/a  held");
    world.sh("fails 'lacks that right' leasefs allow t.sub private/a; leasefs show t.sub | grep 'parent *t$'").ok();
    world.sh("fails 'was delegated' leasefs grant --name t.sub; leasefs allow t.sub --write docs").ok();
    world.run("--token-file $WORLD/deep", "echo 3 >docs/a").ok();
}

#[test]
fn what_is_taken_from_a_parent_is_taken_from_its_delegates() {
    let world = project("write = ['**']");
    delegate(&world, "token", "--name mid", "mid");
    delegate(&world, "mid", "--name sub", "sub");
    let mut shell = world.shell_with(AS_SUB);
    assert_eq!(shell.ask("exec 3<private/a; cat private/a; touch kept"), "SECRET");
    world.sh("leasefs withdraw t private; fails 'which is running' leasefs grant --name t").ok();
    assert!(!shell.ask("cat <&3; cat private/a; git log -p").contains("SECRET"));
    world.sh("leasefs freeze t; leasefs ls | grep -c frozen | is 3; leasefs thaw t").ok();
    assert_eq!(shell.ask("cat top"), "1");
    world.sh("leasefs revoke t").exits(0).says("t, t.mid, t.mid.sub");
    assert_eq!(shell.exit_code(), Some(125));
    world.sh("leasefs stop; leasefs discard t; leasefs discard t.mid; leasefs ls | grep revoked").ok();
    world.run(AS_SUB, "true").exits(125);
    world.sh("leasefs commit t.mid.sub --approve; test -e kept").ok();
}

#[test]
fn a_delegate_lasts_no_longer_than_its_parents_token_and_is_not_replayed() {
    let world = project("write = ['**']");
    delegate(&world, "token", "--name sub --expires 100d", "sub");
    world.run(AS_SUB, "touch work").ok();
    world.sh("leasefs ls --json | grep '\"expires\"' | uniq | wc -l | is 1; leasefs grant --name t >$WORLD/token").ok();
    world.run(AS_SUB, "true").exits(125).says("replaced");
    world.sh("leasefs commit t.sub").exits(4).says("expired");
    delegate(&world, "token", "--name sub", "sub");
    world.run(AS_SUB, "test -e work").ok();
    world.sh("leasefs discard t.sub").ok();
    world.run(AS_SUB, "true").exits(125).says("discarded");
}

#[test]
fn a_family_draws_on_one_quota() {
    let world = project("write = ['**']; [quota]; bytes = '10 MiB'; committed_bytes = '5 MiB'; deletions = 1");
    for name in ["a", "b"] {
        delegate(&world, "token", &format!("--name {name}"), name);
    }
    let (as_a, as_b) = ("--token-file $WORLD/a", "--token-file $WORLD/b");
    world.run(as_a, "head -c 4M /dev/zero >a; rm top").ok();
    world.run(AS_PARENT, "head -c 4M /dev/zero >t").ok();
    for before in [":", "leasefs stop"] {
        world.sh(before).ok();
        world.run(as_b, "fails quota sh -c 'head -c 4M /dev/zero >b'; rm b; fails quota rm src/a").ok();
    }
    world.sh("leasefs commit t.a; leasefs discard t.a").ok();
    world.run(as_b, "head -c 4M /dev/zero >b; fails quota rm src/a").ok();
    world.sh("leasefs commit t.b").exits(4).says("quota");
}

#[test]
fn a_call_works_on_the_same_overlay_with_fewer_rights() {
    let world = project("write = ['**']");
    world.run(AS_PARENT, "echo own | tee made src/made private/made; git add -A; git commit -qm own").ok();
    delegate(&world, "token", "--read src --read made --write src", "call");
    world
        .run(
            AS_CALL,
            "ls -A | xargs | is 'made src'; is own <made; fails denied tee made; fails denied rm made
        fails denied touch stray; fails denied mv src/a stray; sed -i s/own/call/ src/made; mkdir -p src/d/e",
        )
        .ok();
    world.run(AS_PARENT, "is call <src/made; is SECRET <private/a; git log").ok();
    assert_eq!(world.changes(), "A made, A private/made, A src/made");
    world.sh("leasefs delegate --token-file $WORLD/call --name sub").exits(1).says("one call");

    // It never joins a sandbox that has more rights, and nothing joins its own.
    let shell = world.shell_with(AS_PARENT);
    world.run(AS_CALL, "cat private/a").exits(125).says("mounted already").never_says("SECRET");
    drop(shell);
    let _shell = world.shell_with(AS_CALL);
    world.sh("fails 'call is running' leasefs commit t; fails 'mounted already' leasefs run --name t -- true").ok();
}

#[test]
fn what_a_read_only_call_has_read_is_still_a_base() {
    let world = project("write = ['**']");
    delegate(&world, "token", "--read '**'", "call");
    world.run(AS_CALL, "cat top; git log; fails denied tee top").ok();
    world.sh("echo host >top").ok();
    world.run(AS_PARENT, "echo task >top").ok();
    world.sh("leasefs commit t").exits(3);
}

#[test]
fn a_call_ends_at_its_time_and_its_task_goes_on() {
    let world = project("write = ['**']");
    delegate(&world, "token", "--expires 2s", "call");
    world.run(AS_CALL, "touch kept; sleep 600").exits(125).says("expired");
    eventually("the call to be refused", || world.run(AS_CALL, "echo RAN").stdout.is_empty());
    world.run(AS_PARENT, "test -e kept").ok();
}

#[test]
fn a_delegation_that_cannot_be_honoured_is_refused_with_its_line() {
    let world = project("write = ['**']");
    let cases = [
        ("", "[[mount]]\nstore = '/'\nread = ['**']", "d.toml:3:9: a delegation keeps its token's folders"),
        ("", "[[mount]]\nname = 'other'", "the token has no mount other; it has workspace"),
        ("", "[[mount]]\nscratch = ['target']", "a call has no say in what is committed"),
        ("", "[[mount]]\n[quota]\nfiles = 1", "a call shares its task's `quota`"),
        ("--name s", "workflow = 'other'\n[[mount]]", "stays in its token's workflow"),
        (&format!("--name {}", "n".repeat(64)), "[[mount]]", "named after its parent"),
        ("--name a.b", "[[mount]]", "cannot hold a dot"),
    ];
    for (options, rules, reason) in cases {
        std::fs::write(world.project.join("d.toml"), format!("version = 1\n{rules}")).unwrap();
        world
            .sh(&format!("leasefs delegate --token-file $WORLD/token --manifest d.toml {options}"))
            .exits(1)
            .says(reason);
    }
}

#[test]
fn a_call_leaves_nothing_in_the_home_and_decides_nothing_for_its_task() {
    let world = project("write = ['**']");
    world.run(AS_PARENT, "echo 1 >~/note; touch work").ok();
    delegate(&world, "token", "--read '**'", "call");
    world.run(AS_CALL, "is 1 <~/note; echo 2 | tee ~/note ~/.bashrc").exits(0).never_says("work");
    for option in ["--rm", "--commit"] {
        world.run(&format!("{AS_CALL} {option}"), "echo RAN").exits(125).never_says("RAN");
    }
    world.run(AS_PARENT, "is 1 <~/note; test ! -e ~/.bashrc; test -e work").ok();
}

#[test]
fn a_discarded_delegate_gives_no_reading_back() {
    let world = project("read = ['**']; [quota]; read_bytes = '1 MiB'");
    world.sh("head -c 700K /dev/zero >blob").ok();
    for (name, before, script) in
        [("a", ":", "cat blob"), ("b", ":", "fails quota cat blob"), ("c", "leasefs stop", "fails quota cat blob")]
    {
        delegate(&world, "token", &format!("--name {name}"), "sub");
        world.sh(before).ok();
        world.run(&format!("{AS_SUB} --rm"), script).ok();
    }
}

#[test]
fn a_withdrawal_outlasts_a_new_delegation_and_the_parent() {
    let world = project("write = ['**']");
    world.sh("leasefs withdraw t private; echo 1 >.env").ok();
    delegate(&world, "token", "--name sub", "sub");
    world.run(AS_SUB, "test ! -e private; touch src/new").ok();
    world.sh("leasefs allow t private .env; leasefs withdraw t.sub docs").ok();
    world.run(AS_SUB, "cat private/a .env").ok();
    delegate(&world, "token", "--name sub", "sub");
    world.run(AS_SUB, "test ! -e docs").ok();
    world.sh("leasefs withdraw t src; leasefs discard t; leasefs stop; leasefs diff t.sub | is ''").ok();
}
