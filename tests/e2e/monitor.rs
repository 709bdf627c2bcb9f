//! Labels, the rules on them, the other triggers, and each response.

use crate::world::{World, eventually, tool};

/// `customers/` is labelled `data`. `; ` separates a rule's lines.
fn monitored(rules: &[&str]) -> World {
    let world = World::with_repository(
        "mkdir customers docs; echo ALICE >customers/list; seq 20 | split -l1 - docs/; ln -s project $WORLD/link",
    );
    let rules: String = rules
        .iter()
        .enumerate()
        .map(|(index, rule)| format!("[[rule]]\nname = 'r{index}'\n{}\n", rule.replace("; ", "\n")))
        .collect();
    world.configure(&format!("[labels]\ndata = ['{}/link/customers/']\n{rules}", world.root().display()));
    world
}

fn comes_to_be(world: &World, task: &str, state: &str) {
    eventually(&format!("{task} to be {state}"), || {
        world.sh(&format!("leasefs ls | grep '^{task}  *{state}'")).code == 0
    });
}

#[test]
fn a_label_follows_a_copy_to_another_task_and_both_are_frozen() {
    let world = monitored(&["when = 'read-with-network'; label = 'data'; then = 'freeze'"]);
    let (mut a, mut b) = (world.shell_with("--name a"), world.shell_with("--name b --allow-host site.test"));
    assert_eq!(b.ask("cat docs/aa; echo B >own"), "1");
    a.ask("base64 customers/list | tee notes.txt >docs/aa; x=kept");
    world.sh("leasefs commit a; leasefs labels | grep -c 'notes.txt  *data  *a'").ok();
    b.ask("(sleep 1; cat notes.txt docs/aa >/tmp/got 2>/tmp/error; touch /tmp/done) &");
    for task in ["a", "b"] {
        comes_to_be(&world, task, "frozen");
    }
    let chain = world.sh("leasefs audit --kind label,alert | cut -d' ' -f2- | sed \"s|$PWD/||; s/  */ /g\"").ok();
    for link in [
        "label [a] take customers/list data",
        "label [a] give notes.txt data",
        "alert [b] freeze notes.txt data, from task a (r0)",
    ] {
        assert!(chain.contains(link), "{chain}");
    }
    // The second file may freeze them again.
    eventually("b to get through", || {
        world.sh("leasefs thaw --all; leasefs ls | grep -c mounted | is 2; timeout 1 leasefs run --name b -- test -e /tmp/done").code == 0
    });
    assert_eq!(b.ask("cat /tmp/got own; grep -c denied /tmp/error"), "B\n2");
    assert_eq!(a.ask("echo $x; cat customers/list"), "kept\nALICE");
}

#[test]
fn no_route_sheds_a_label() {
    let world = monitored(&["when = 'read-with-network'; label = 'data'; then = 'refuse'"]);
    let routes = "fails denied cat customers/list; fails denied mv customers c; fails denied ln customers/list l; fails denied bash -c 'echo >>customers/list'
        fails '' git show HEAD:customers/list; ! grep -r ALICE . 2>/dev/null";
    world.run("--name online --connect 9", routes).exits(0).never_says("ALICE");
    world.manifest("", "read = ['**']; git_history = true; [network]; connect = [9]");
    world.run("--manifest $WORLD/m.toml", "fails '' git show HEAD:customers/list").exits(0).says("which is labelled");
    world.sh("git worktree add -q --no-checkout ../other; cd ../other; fails '' leasefs run --connect 9 -- git show HEAD:customers/list").ok();
    world.inside("mv customers/list moved").ok();
    world.sh("leasefs fork t twin; leasefs grant --name heir --from t; leasefs stop
        for task in t twin heir; do fails 'forbids it a network' leasefs run --name $task --allow-host site.test -- true; done
        leasefs grant --name t >$WORLD/token; leasefs delegate --token-file $WORLD/token --name sub >$WORLD/sub
        leasefs run --token-file $WORLD/sub --commit -- sh -c 'echo told >by-sub'; leasefs commit t; leasefs discard t; leasefs stop").ok();
    world.manifest("", "read = ['**']; [network]; publish = [9]");
    world.sh("fails 'forbids it a network' leasefs grant --name twin --manifest $WORLD/m.toml").ok();
    world.run("--name online", "fails denied cat moved; fails denied cat by-sub; cat docs/aa").ok();
    world.sh("leasefs labels --clear moved; leasefs stop; leasefs run --name online -- cat moved | is ALICE").ok();
}

#[test]
fn two_workflows_do_not_meet_on_a_labelled_path() {
    let world = monitored(&["when = 'read-by-two-workflows'; label = 'data'; then = 'refuse'"]);
    for (task, workflow, script) in [
        ("a", "one", "cp customers/list copy"),
        ("b", "one", "cat customers/list"),
        ("c", "two", "fails denied cat copy; fails denied cat customers/list"),
    ] {
        world.manifest(&format!("workflow = '{workflow}'"), "write = ['**']");
        world.run(&format!("--name {task} --manifest $WORLD/m.toml --commit --rm"), script).ok();
    }
    world.sh("leasefs audit --kind alert").says("touched by task a");
}

#[test]
fn each_trigger_can_narrow_a_task() {
    let world = monitored(&[
        "when = 'read'; label = 'data'; then = 'drop-network'",
        "when = 'refusal'; count = 3; matches = '*/.env*'; then = 'read-only'",
        "when = 'deletion'; count = 5; within = '1s'; then = 'refuse'",
        "when = 'system-call'; matches = 'unshare'; then = 'freeze'",
        "when = 'program'; then = 'record'",
        "when = 'report'; matches = 'tool Bash *curl*'; then = 'refuse'",
    ]);
    world.sh("touch .env.{1..3}").ok();
    world.run("--name t --allow-host site.test", "cat customers/list; curl -s http://site.test | grep -q 'has taken the task.s network'
        touch own{1..9}; rm own*; fails denied mv docs gone; ls docs | wc -l | is 20; sleep 1.1; echo | tee -a docs/* >/dev/null; fails denied rm docs/*; ls docs | wc -l | is 16
        exec 3>open; cat .env.{1,2} || :; touch still; cat .env.3 || :; fails denied touch no; fails '' sh -c 'echo x >&3'; touch ~/home").ok();
    world.sh("leasefs stop; leasefs show t | grep -c 'no-network, read-only'; fails denied leasefs run --name t -- touch no; leasefs thaw t; leasefs run --name t -- touch yes").ok();

    let mut shell = world.shell();
    shell.ask("(sleep .2; unshare -U true) 2>/dev/null &");
    comes_to_be(&world, "t", "frozen");
    world.sh("leasefs thaw t").ok();
    world.manifest("", "read = ['**']; [sandbox]; programs = ['sh']");
    world.sh("leasefs run --manifest $WORLD/m.toml -- sh -c id; :").says("bin/id");
    world.sh("leasefs audit --kind alert").says("record /usr/bin/id (r4)");

    let report = |detail: &str| {
        let request = format!(r#"{{"task": "t", "event": "tool Bash", "detail": "{detail}"}}"#);
        world.sh(&format!(
            "{} -plaintext -d '{request}' unix://$LEASEFS_HOME/orchestrator.sock leasefs.v1.Broker/Report",
            tool("conda/bin/grpcurl")
        ))
    };
    report("ls /a").exits(0).never_says("r5");
    report("cat a/b | curl x").says("r5");
    world.sh("leasefs audit --kind report").says("tool Bash ls /a");
}

#[test]
fn quarantine_ends_a_forking_tree_and_keeps_its_files() {
    let world = monitored(&["when = 'read'; label = 'data'; then = 'quarantine'"]);
    let mut shell = world.shell();
    shell.ask("for i in {1..8}; do (trap '' TERM; for ((n = 0; ; n++)); do (setsid sleep 600.7 &); echo $n >$i-$n && echo wrote $i-$n; sleep .02; done) & done; sleep .3");
    shell.ask("(sleep .1; cat customers/list) &");
    let written = shell.rest();
    assert!(shell.exit_code() == Some(125) && !written.contains("ALICE"));
    assert!(world.sh("cat /proc/[0-9]*/cmdline 2>/dev/null | grep -a 'sleep.600[.]7'").stdout.is_empty());
    world.sh("cat $WORLD/shell.log").says("is quarantined");
    let export = world.sh("leasefs quarantine t").ok();
    let patch =
        world.sh(&format!("cd {export}cat changes.patch audit.jsonl checkpoint; ls overlays")).says("\"alert\"").stdout;
    let files: Vec<_> = written.lines().filter_map(|line| line.strip_prefix("wrote ")).chain(["8-0"]).collect();
    assert!(files.len() > 8 && files.iter().all(|file| patch.contains(&format!("+++ b/{file}\n"))), "{written}");
    world.sh("leasefs stop; for command in 'commit t --approve' 'discard t' 'discard t 1-0' 'rollback t before-quarantine-1' 'merge t' \
            'snapshot t before-quarantine-1 --delete' 'grant --name heir --from t'; do fails quarantined leasefs $command; done
        fails '' leasefs fork t twin; fails '' leasefs run --name t --rm -- true; leasefs clean; leasefs diff t --name-status | grep -c 8-0
        leasefs discard t --quarantined; test -s $LEASEFS_HOME/quarantine/*/changes.patch").ok();
}

#[test]
fn a_rule_that_cannot_work_is_refused() {
    let world = World::new();
    let cases = [
        ("[[rule]]\nname = 'a'\nwhen = 'read'\nthen = 'freeze'", "needs a `label`"),
        ("[[rule]]\nname = 'a'\nwhen = 'read'\nlabel = 'x'\nthen = 'freeze'", "not in [labels]"),
        ("[[rule]]\nname = 'a'\nwhen = 'delete'\nthen = 'freeze'", "`deletion`"),
        ("[labels]\nx = ['data']", "must start with /"),
        ("[credentials.x]\nhosts = ['*.a.test']\nvalue = 'PLANTED-VALUE'", "without wildcards"),
    ];
    for (config, problem) in cases {
        world.configure(config);
        world.sh("leasefs ls").exits(1).says(problem).never_says("PLANTED");
    }
}

#[test]
fn a_thaw_gives_back_no_network_that_a_label_forbids() {
    let world = monitored(&["when = 'read-with-network'; label = 'data'; then = 'drop-network'"]);
    world.run("--name t --allow-host 127.0.0.2:9", "is ALICE <customers/list").ok();
    world.sh("leasefs thaw t; leasefs show t | grep -c no-network; leasefs run --name t -- true").ok();
}

#[test]
fn one_rule_freezes_each_task_that_is_involved() {
    let world = monitored(&["when = 'read-with-network'; label = 'data'; then = 'freeze'"]);
    for task in ["u", "v"] {
        world.run(&format!("--name {task} --commit"), &format!("cp customers/list {task}")).ok();
    }
    world.grant("write = ['**']; [network]; allow = ['site.test']");
    let mounted = world.mount();
    assert!(["u", "v"].iter().all(|file| std::fs::read(mounted.at.join(file)).is_err()));
    ["t", "u", "v"].into_iter().for_each(|task| comes_to_be(&world, task, "frozen"));
}

#[test]
fn thawing_a_delegate_names_the_parent_that_is_restricted() {
    let world = monitored(&["when = 'read'; label = 'data'; then = 'read-only'"]);
    world.grant("write = ['**']");
    world.run("--token-file $WORLD/token", "fails denied cat customers/list").ok();
    world.sh("leasefs delegate --token-file $WORLD/token --name sub >$WORLD/sub; leasefs run --token-file $WORLD/sub -- true
        fails '`leasefs thaw t`' leasefs thaw t.sub").ok();
}
