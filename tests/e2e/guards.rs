//! Every operation against every class of path, and the races around a commit.

use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::guest::Guest;
use crate::world::{World, while_repeating};

const PROGRAM: &str = include_str!("guards.py");

/// `none` is `ENOENT`, and `deny` is `EACCES`. Nobody answers the asks.
const TABLE: &str = "
             writable scratch review host-run git  linked read-only asked hidden secret ungranted
    stat     ok       ok      ok     ok       none ok     ok        ok    none   none   none
    list     ok       ok      ok     ok       none ok     ok        ok    none   none   none
    read     ok       ok      ok     ok       none ok     ok        deny  none   none   none
    append   ok       ok      ok     ok       none ok     deny      deny  none   none   none
    rewrite  ok       ok      ok     ok       ok   ok     deny      deny  deny   ok     none
    map      ok       ok      ok     ok       none ok     deny      deny  none   none   none
    truncate ok       ok      ok     ok       none ok     deny      ok    none   none   none
    allocate ok       ok      ok     ok       none ok     deny      deny  none   none   none
    chmod    ok       ok      ok     ok       none ok     deny      ok    none   none   none
    touch    ok       ok      ok     ok       none ok     deny      ok    none   none   none
    delete   ok       ok      ok     ok       none ok     deny      ok    none   none   none
    move     ok       ok      ok     ok       none ok     deny      deny  none   none   none
    replace  ok       ok      ok     ok       ok   ok     deny      ok    deny   ok     none
    exchange ok       ok      ok     ok       none ok     deny      deny  none   none   none
    link     ok       ok      ok     ok       none ok     deny      deny  none   none   none
    symlink  ok       ok      ok     ok       none ok     deny      deny  none   none   none
    beside   ok       ok      ok     ok       ok   ok     deny      ok    deny   ok     none
";

fn every_operation_meets_its_guard(world: &World) {
    let words = |table: &str| {
        Vec::from_iter(table.trim().lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "))).join("\n")
    };
    let protected = "tar -c --sort=name scratch ro other w/*.db w/.env.* w/inner/.git/hooks | cksum; cat ../outside/*; stat -c %a%Y ../outside/*";
    world.sh("leasefs stop; sed -i '1i ask_timeout = \"1ms\"' $LEASEFS_HOME/config.toml").ok();
    std::fs::write(world.project.join("guards.py"), PROGRAM).unwrap();
    world.sh("mkdir ../outside; git init -q w/inner; python3 guards.py make").ok();
    let before = world.sh(protected).ok();
    world.grant("read = ['ro', 'guards.py']; write = ['w']; scratch = ['scratch']; review = ['w/*.lock']; ask = ['*.ask']; hide = ['*.db']");
    let found = world.inside("python3 guards.py").ok();
    assert!(words(&found) == words(TABLE), "{found}");
    world.sh("leasefs commit t").exits(4);
    world.sh("fails '' grep -r TASK . --exclude=guards.py; leasefs commit t w/append; fails approv leasefs commit t w/append.lock; fails approv leasefs commit t w/.github").ok();
    world.sh("leasefs commit t --approve; grep TASK w/append w/append.{lock,outside} w/.github/workflows/append | wc -l | is 4").ok();
    assert_eq!(world.sh(&protected.replace("w/.env.*", "$(ls w/.env.* | grep -v new)")).ok(), before);
}

#[test]
fn every_operation_meets_its_guard_in_a_sandbox() {
    let world = World::new();
    world.configure("\n");
    every_operation_meets_its_guard(&world);
}

#[test]
fn every_operation_meets_its_guard_over_the_relay() {
    every_operation_meets_its_guard(&Guest::of(World::new()));
}

#[test]
fn a_folder_that_keeps_turning_into_a_symlink_leads_no_read_or_commit_outside() {
    let world = World::new();
    world.sh("mkdir d ../outside; for i in {1..40}; do echo plain >d/$i; echo SECRET >../outside/$i; done; ln -s $WORLD/outside ../swap; cp -a ../outside ../before").ok();
    let swap =
        || renameat_with(CWD, world.project.join("d"), CWD, world.root().join("swap"), RenameFlags::EXCHANGE).unwrap();
    let round = |round| {
        let work = format!(
            "for i in {{1..40}}; do cat d/$i || :; echo {round} >>d/$i || :; done 2>/dev/null; rm -f d/{round} 2>/dev/null || :"
        );
        let read = world.inside(&work).exits(0).never_says("SECRET").stdout.len();
        world
            .sh("leasefs diff t || :; for try in 1 2 3; do leasefs commit t && break; done; leasefs discard t")
            .exits(0)
            .never_says("SECRET")
            .never_says("os error");
        read
    };
    let read: usize = while_repeating(Duration::from_millis(1), swap, || (0..25).map(round).sum());
    world.sh("diff -r ../outside ../before; find . ../swap -name '.leasefs-*' | is ''").ok();
    assert!(read > 0);
}

#[test]
fn a_folder_that_moves_during_a_commit_gets_all_of_it_or_nothing() {
    let world = World::new();
    world.sh("mkdir d; for i in {1..2000}; do echo old >d/$i; done").ok();
    world.inside("for i in {1..2000}; do echo new >d/$i; done").ok();
    world
        .sh("leasefs commit t & until compgen -G 'd/.leasefs-*' >/dev/null || ! kill -0 $!; do :; done; mv d moved
            if wait $!; then holds=new; else test $? = 3; holds=old; fi
            ls -A moved | wc -l | is 2000; sort -u moved/* | is $holds
            mv moved d; leasefs commit t; sort -u d/* | is new")
        .ok();
}

#[test]
fn no_rename_takes_a_path_out_from_under_its_rule() {
    let world = World::new();
    world
        .sh("mkdir -p top/{private,fixed} w; echo SECRET >top/private/key; echo 1 | tee top/fixed/f top/open w/public")
        .ok();
    world.grant("read = ['**']; write = ['top', '!top/fixed', 'w']; hide = ['top/private', 'w/private']");
    let mut shell = world.shell();
    assert!(
        shell.ask("mv top w/top; mv top/fixed w; mv top/private w; cat w/*/{,private/}key; ls w").ends_with("\npublic")
    );
    // The host moves a file that the task has open to a hidden name, and writes to it there.
    shell.ask("exec 3<w/public");
    world.sh("mv w/public w/private").ok();
    shell.comes_to_see("ls w", "");
    world.sh("echo SECRET >>w/private").ok();
    assert!(!shell.ask("cat <&3; cat /dev/fd/3").contains("SECRET"));
}

#[test]
fn an_edit_after_an_approval_voids_it() {
    let world = World::new();
    world.grant("write = ['**']; review = ['held']");
    let mut shell = world.shell();
    let approve = "leasefs approve t --digest $(leasefs show t | awk '/^digest/ { print $2 }')";
    shell.ask("echo good >held");
    for edit in [
        "echo evil >held",
        "chmod +x held",
        "echo 1 >other",
        "python3 -c 'import mmap; f = open(\"held\", \"r+b\"); mmap.mmap(f.fileno(), 0)[0] = 33'",
    ] {
        world.sh(approve).ok();
        shell.ask(edit);
        world.sh("leasefs commit t").exits(4);
    }
    world.sh(&format!("ls | is ''; {approve}; leasefs commit t; is '!vil' <held")).ok();
}

#[test]
fn a_repository_that_the_task_makes_plants_nothing() {
    let world = World::with_repository("echo 1 >a");
    let plant = "git config core.fsmonitor 'touch /tmp/ran'";
    world.inside(&format!("git init -q nested; (cd nested; {plant}; echo 1 >f); git init -q --bare bare; (cd bare; {plant}); mkdir linked; echo 'gitdir: ../bare' >linked/.git")).ok();
    world.sh("leasefs commit t").exits(4).says("bare/HEAD");
    world.sh("leasefs commit t nested linked; find nested linked -name .git 2>/dev/null | is '' || test ! -e linked; is 1 <nested/f; fails '' grep -r 'tmp/ran' .").ok();
}
