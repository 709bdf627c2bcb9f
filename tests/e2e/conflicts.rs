//! The host and the task change the same things.

use crate::world::World;

#[test]
fn rereading_a_file_does_not_hide_the_hosts_edit() {
    let world = World::with_repository("seq 5 >f; echo 1 >other");
    let mut shell = world.shell();
    shell.ask("first=$(cat f); echo 2 >other");
    world.sh("sed -i s/1/host/ f").ok();
    shell.comes_to_see("head -1 f", "host");
    shell.ask("echo \"${first/5/task}\" >f");
    world.sh("leasefs commit t").exits(3).says("M f  conflict");
    world.sh("cat f other | xargs | is 'host 2 3 4 5 1'; ls -A | xargs | is '.git f other'").ok();
    assert_eq!(shell.ask("xargs <f"), "1 2 3 4 task");
    drop(shell);
    world.kill_broker();
    world.sh("leasefs commit t").exits(3);
    world.sh("leasefs commit t other; is 2 <other").ok();
}

#[test]
fn each_meeting_of_two_changes_has_its_outcome() {
    // The task's first step, the host's, the task's second, and the file afterwards if it commits.
    let cases = [
        ("cat f", "sed -i s/1/host/ f", "sed -i s/5/task/ f", Some("host 2 3 4 task")),
        ("cat f", "echo host >>f", "echo task >>f", Some("1 2 3 4 5 host task")),
        ("cat f", "sed -i /5/d f", "seq 6 >f", None),
        ("cat f", "echo host >>f", "rm f", None),
        ("cat f", "echo host >>f", "mv f g", Some("1 2 3 4 5 host")),
        ("cat f", "echo host >>f", "mv f g; echo task >g", None),
        ("cat f", "sed -i /3/d f", "seq 5 | sed s/3/three/ >f", None),
        ("cat big", "printf x | dd of=big conv=notrunc", "chmod +x big", Some("1 2 3 4 5")),
        ("cat f", "echo host >f", "echo x >other", Some("host")),
        ("cat f", "rm f", "echo task >f", None),
        ("cat f", "cp f g; mv g f; touch f", "echo task >f", Some("task")),
        ("ls -l", "echo host >f", "echo task >f", Some("task")),
        ("echo task >f", "echo host >f", ":", None),
        ("echo task >f", "echo task >f", ":", Some("task")),
        ("echo task >f", "rm f", ":", None),
        ("echo task >f", "touch f; chmod +x f", ":", Some("task")),
        ("rm f", "echo host >>f", ":", None),
        ("touch f", "echo host >f", ":", Some("host")),
        ("echo task >new", "echo host >new", ":", None),
        ("echo task >new", "mkdir new", ":", None),
        ("echo task >d/new", "rm -r d; ln -s /tmp d", ":", None),
        ("echo task >d/new", "rm -r d; echo host >f", ":", Some("host")),
        ("rm -r d; echo task >d", "touch d/hosts", ":", None),
        ("rm -r d", "echo host >d/hosts; ln -sf d/hosts f", ":", Some("host")),
        ("cat big", "printf x | dd of=big conv=notrunc", "echo task >big", None),
    ];
    for (first, hosts, second, expected) in cases {
        let world = World::new();
        world.sh("seq 5 >f; mkdir d; touch d/x; head -c 2000000 /dev/zero >big").ok();
        world.inside(first).ok();
        world.sh(&format!("{hosts}; cp -a . $WORLD/before")).ok();
        world.inside(second).ok();
        let commit = world.sh("leasefs commit t");
        assert_eq!(commit.code, if expected.is_some() { 0 } else { 3 }, "{first} / {hosts} / {second}: {commit:?}");
        world
            .sh(&expected.map_or("diff -r --no-dereference . $WORLD/before".into(), |text| {
                format!("cat [fg] | xargs | is '{text}'")
            }))
            .ok();
    }
}

#[test]
fn a_conflicting_diff_shows_the_tasks_edit_and_git_can_merge_it() {
    let world = World::with_repository("seq 20 >f");
    world.inside("sed -i s/^20/task/ f").ok();
    world
        .sh("sed -i s/^1$/host/ f; git commit -qam host; leasefs diff t")
        .exits(0)
        .says("-20\n+task")
        .says("conflict")
        .never_says("-host");
    world.sh("leasefs diff t f | git apply --3way; sed -n '1p;$p' f | xargs | is 'host task'").ok();
}

#[test]
fn of_two_tasks_that_commit_at_once_one_wins_whole() {
    let world = World::new();
    world.sh("for i in $(seq 200); do echo base >$i; done").ok();
    for name in ["a", "b"] {
        world.run(&format!("--name {name}"), &format!("echo {name} | tee *")).ok();
    }
    world.sh("for t in a b; do (leasefs commit $t >/dev/null 2>&1 && echo 0 || echo $?) & done | sort | xargs | is '0 3'; cat * | uniq | wc -l | is 1").ok();
}

#[test]
fn the_hosts_chmod_survives_a_rewrite_and_a_hard_link() {
    let world = World::new();
    world.sh("echo 1 | tee rewritten linked").ok();
    world.run("--name t --commit", "ln linked twin").ok();
    world.inside("cat rewritten").ok();
    world.sh("chmod +x rewritten linked; echo host >>twin").ok();
    world.run("--name t --commit", "echo 2 >new; mv new rewritten").ok();
    world.run("--name t --commit", "touch other").ok();
    world.sh("test -x rewritten -a -x linked").ok();
    world.run("--name t --commit", "echo task >>twin").exits(3);
}

#[test]
fn a_commit_goes_to_the_folder_that_has_the_projects_path_now() {
    let world = World::new();
    world.inside("echo 1 >a").ok();
    world.sh("cd ..; mv project old; mkdir project; leasefs commit t; test -e project/a -a ! -e old/a").ok();
}
