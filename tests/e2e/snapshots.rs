//! Snapshots, rollbacks, forks and undo.

use crate::world::World;

fn project() -> World {
    World::with_repository("mkdir d; seq 3 | tee a b d/c >/dev/null")
}

#[test]
fn a_running_task_is_rolled_back_under_its_open_files() {
    let world = project();
    let mut shell = world.shell();
    shell.ask("echo one >a; echo 1 >~/note; git commit -qam one; exec 3<a; cd d");
    world.sh("leasefs snapshot t good").ok();
    shell.ask("echo two >../a; rm c ../b; touch new; exec 4<new; echo 2 >~/note; git commit -qam two; ls; cat c");
    let way_back = world.sh("leasefs rollback t good").exits(0).stderr;
    assert_eq!(
        shell.ask("cat - c ../b ~/note <&3 | xargs; ls; git log --format=%s | xargs; git status -s"),
        "one 1 2 3 1 2 3 1\nc\none first"
    );
    assert_eq!(world.changes(), "M a");
    world.sh("echo host >d/c").ok();
    shell.comes_to_see("cat c", "host");

    world.sh(way_back.split('`').nth(1).unwrap()).ok();
    assert_eq!(shell.ask("cat ../a; ls; git log --format=%s -1"), "two\nnew\ntwo");
    world.sh("leasefs rollback t good").ok();
    shell.ask("exec 5<c; cat <&5");
    world.sh("leasefs withdraw t d/c").ok();
    assert!(!shell.ask("cat /proc/self/fd/5 c").contains("host"));
    drop(shell);
    world.kill_broker();
    assert_eq!(world.changes(), "M a");
}

#[test]
fn each_continued_run_can_be_compared_and_taken_back() {
    let world = project();
    for script in ["echo one >>a", "echo two >>a; rm b; mkdir -p e/f; touch e/f/g", "true", "true", "seq 3 >a"] {
        world.inside(script).ok();
    }
    world
        .sh("leasefs snapshot | awk '{ print $1 }' | xargs | is 'SNAPSHOT before-run-1 before-run-4'
        leasefs diff t --from before-run-1 --to before-run-4 --name-status | xargs | is 'M a D b A e/f/g'
        leasefs diff t --from before-run-4 | grep '^[-+][a-z]' | xargs | is '-one -two'
        fails 'no snapshot' leasefs rollback t none; fails automatic leasefs snapshot t before-x
        leasefs snapshot t x; fails already leasefs snapshot t x; leasefs snapshot t x --delete
        leasefs rollback t before-run-1")
        .ok();
    assert_eq!(world.changes(), "M a");
}

#[test]
fn a_snapshot_outlives_reclaiming_and_is_no_way_round_the_quota() {
    let world = project();
    world.grant("write = ['**']; [quota]; bytes = '8 MiB'");
    world.inside("head -c 3M /dev/urandom >big; cksum big >sum").ok();
    world.sh("leasefs snapshot t kept").ok();
    for _ in 0..10 {
        world.inside("rm big; head -c 6M /dev/urandom >big").ok();
    }
    world.sh("test $(du -sm $LEASEFS_HOME/tasks | cut -f1) -lt 36; leasefs stop; leasefs rollback t kept").ok();
    world.inside("cksum big | cmp - sum").ok();
    world.sh("leasefs snapshot t more --json").exits(2);
    world.inside("rm big; for i in 1 2 3 4 5; do head -c 6M /dev/urandom >big; done").ok();
    world.sh("leasefs snapshot t more").exits(1).says("at their limit");
}

#[test]
fn a_fork_has_the_work_and_the_rules_and_goes_its_own_way() {
    let world = project();
    world.grant("read = ['**']; write = ['a', 'b']");
    let mut shell = world.shell();
    shell.ask("echo one >a; git commit -qam one; echo 1 >~/note");
    world.sh("leasefs snapshot t early").ok();
    shell.ask("echo two >b");
    world.sh("leasefs fork t f; leasefs fork t old --from early; fails exists leasefs fork t f").ok();
    shell.ask("echo later >a");
    drop(shell);
    world.sh("leasefs revoke t; fails revoked leasefs fork t g; leasefs discard t; leasefs stop").ok();
    world.run("--name f", "cat a b ~/note | xargs | is 'one two 1'; fails denied tee d/c; git commit -qam two; git log --format=%s | xargs | is 'two one first'").ok();
    world.sh("leasefs diff old --name-status | xargs | is 'M a'; leasefs commit f --branch").ok();
}

#[test]
fn an_undo_restores_the_host_and_gives_the_work_back() {
    for other_disk in [":", "mount -t tmpfs -o mode=700 none $LEASEFS_HOME"] {
        let script = format!(
            r#"mkdir $LEASEFS_HOME; {other_disk}; trap 'leasefs stop' EXIT
            head -c 5M /dev/urandom >big; chmod 640 big; ln -s a link; cp -a . ../before
            leasefs run --name t --commit -- sh -c 'echo one >a; rm -r big link d; touch d; mkdir -p e/f; touch e/f/g; chmod +x b'
            cp -a . ../first; leasefs run --name t --commit -- sh -c 'echo two >a'; leasefs stop
            leasefs undo t; diff -r . ../first; leasefs undo t; diff -r --no-dereference . ../before
            test $(stat -c %a big) = 640; test ! -x b; ! leasefs undo t
            leasefs commit t; echo two >../first/a; diff -r . ../first"#
        );
        project()
            .sh(&format!("unshare --mount --propagation slave bash -e -c {}", crate::world::quoted(&script)))
            .exits(0)
            .says("no commit to undo");
    }
}

#[test]
fn an_undo_refuses_where_the_host_has_changed_since() {
    for (edit, outcome) in [
        ("echo host >>a", Some("a")),
        ("echo host >b", Some("b")),
        ("rm a", Some("a")),
        ("touch a; mv new/f new/hosts", None),
    ] {
        let world = project();
        world.run("--name t --commit", "echo one >a; rm b; mkdir new; touch new/f").ok();
        world.sh(&format!("{edit}; cp -a . ../before")).ok();
        let ran = world.sh("leasefs undo t");
        match outcome {
            Some(path) => drop((
                ran.exits(3).says(&format!(" {path}  conflict")),
                world.sh("diff -r . ../before; leasefs diff t | is ''").ok(),
            )),
            None => drop((ran.ok(), world.sh("git status -s | is '?? new/'; ls new | is hosts").ok())),
        }
    }
}

#[test]
fn clean_deletes_only_what_is_finished() {
    let world = World::with_repository("echo '*.o' >.gitignore");
    world.manifest("", "write = ['**']");
    world
        .sh("leasefs run --name done --commit -- touch a a.o; leasefs run --name pending -- touch b
        leasefs run --name git -- git commit -q --allow-empty -m x; leasefs grant --name unused --manifest $WORLD/m.toml
        leasefs run --name saved -- true; leasefs snapshot saved s; leasefs grant --name gone; leasefs revoke gone")
        .ok();
    let _shell = world.shell();
    world
        .sh("leasefs clean -n | xargs | is 'would delete gone would delete done'; leasefs clean")
        .exits(0)
        .says("kept t: it is running");
    world.sh("leasefs ls | awk 'NR > 1 { print $1 }' | xargs | is 'pending git unused saved t'").ok();
}

#[test]
fn no_step_back_hides_an_edit_of_the_hosts() {
    let world = project();
    let mut shell = world.shell();
    world.sh("leasefs snapshot t start").ok();
    shell.ask("read=$(cat a)");
    world.sh("echo host >>a; leasefs rollback t start").ok();
    shell.ask("echo \"${read/1/task}\" >a");
    world
        .sh("fails conflict leasefs commit t; leasefs merge t; leasefs commit t; leasefs rollback t before-merge-3
        leasefs undo t; fails conflict leasefs commit t")
        .ok();
}

#[test]
fn undone_work_is_kept_whole_and_can_be_merged_and_withdrawn() {
    let world = project();
    world.run("--name t --commit", "sed -i s/1/task/ a; mv b moved; echo 1 >new").ok();
    world.inside("rm new").ok();
    world.sh("leasefs undo t; sed -i s/3/host/ a; leasefs merge t; leasefs withdraw t b").ok();
    world.inside("xargs <a | is 'task 2 host'; test ! -e moved").ok();
    world.sh("leasefs rollback t before-commit-1; leasefs commit t new; is 1 <new").ok();
}

#[test]
fn a_snapshot_that_was_cut_short_gives_its_space_back() {
    let world = World::with_repository("echo 1 >file");
    world.grant("write = ['**']; [quota]; bytes = '1 MiB'");
    world
        .sh("leasefs snapshot t cut; leasefs snapshot t kept; cut=$(echo $LEASEFS_HOME/tasks/*/snapshots/cut)
            rm $cut/about; truncate -s 2M $cut/data
            leasefs snapshot t next; [ ! -e $cut ]; leasefs snapshot t | grep -cE '^(kept|next)' | is 2")
        .ok();
}
