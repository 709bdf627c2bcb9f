//! Settling conflicts inside the task.

use crate::world::World;

#[test]
fn two_forks_that_edit_one_file_both_land() {
    let world = World::with_repository("seq 9 >f");
    world.inside("cat f").ok();
    world.sh("leasefs fork t u; leasefs run --name u -- sed -i s/9/u/ f; leasefs run --name t --commit -- sed -i s/1/t/ f").ok();
    world.sh("leasefs commit u").exits(3).says("leasefs merge u");
    world
        .sh("leasefs merge u; xargs <f | is 't 2 3 4 5 6 7 8 9'; leasefs diff u | grep '^[-+].$' | xargs | is '-9 +u'")
        .ok();
    world.sh("leasefs commit u; xargs <f | is 't 2 3 4 5 6 7 8 u'").ok();
}

#[test]
fn each_way_of_settling_has_its_outcome() {
    // The task's first step, the host's, the task's second, the options, and f afterwards if that settles it.
    let cases = [
        ("cp f /tmp/read", "sed -i s/1/h/ f", "sed s/5/t/ /tmp/read >f", "", Some("h 2 3 4 t")),
        ("sed -i s/5/t/ f", "sed -i s/1/h/ f; chmod +x f", ":", "", Some("h 2 3 4 t x")),
        ("sed -i s/3/t/ f", "sed -i s/3/h/ f", ":", "", None),
        ("sed -i s/3/t/ f", "sed -i s/3/h/ f", ":", "--markers", Some("1 2 <<<<<<< task t ======= h >>>>>>> host 4 5")),
        ("sed -i s/3/t/ f", "sed -i s/3/h/ f", ":", "--take task", Some("1 2 t 4 5")),
        ("sed -i s/3/t/ f", "sed -i s/3/h/ f", ":", "--take host", Some("1 2 h 4 5")),
        ("printf '\\0' >>f", "sed -i s/1/h/ f", ":", "--markers", None),
        ("rm f", "echo h >f", ":", "", None),
        ("rm f", "echo h >f", ":", "--take host", Some("h")),
        ("rm f", "echo h >f", ":", "--take task", Some("")),
        ("echo t >f", "rm f", ":", "--take task", Some("t")),
        ("echo t >f", "rm f", ":", "--take host", Some("")),
        ("echo t >f", "rm f; mkdir f; touch f/h", ":", "--take task", None),
        ("rm -r d; echo t >d", "touch d/h", ":", "--take host", Some("1 2 3 4 5")),
        ("echo t >d/new", "rm -r d; echo h >d", ":", "--take host", Some("1 2 3 4 5")),
        ("echo t >d/e/new", "rm -r d; echo h >d", ":", "--take host", Some("1 2 3 4 5")),
    ];
    for (first, host, second, options, outcome) in cases {
        println!("{first}; {host}; {second}; {options}");
        let world = World::with_repository("seq 5 >f; mkdir -p d/e; touch d/a d/e/a");
        let mut shell = world.shell();
        shell.ask(first);
        world.sh(host).ok();
        shell.ask(second);
        let before = world.sh("leasefs diff t; fails conflict leasefs commit t").ok();
        let merged = world.sh(&format!("leasefs merge t {options}"));
        let Some(outcome) = outcome else {
            merged.exits(3);
            assert_eq!(world.sh("leasefs diff t").ok(), before);
            continue;
        };
        merged.exits(0).says("takes this back");
        let show = "(cat f; test -x f && echo x) 2>/dev/null | xargs || true";
        assert_eq!(world.sh(&format!("leasefs commit t >/dev/null; {show}")).ok().trim(), outcome);
        shell.comes_to_see(show, outcome);
        shell.comes_to_see("ls -R | xargs", world.sh("ls -R | xargs").ok().trim());
    }
}

#[test]
fn single_changes_are_discarded_and_can_be_had_back() {
    let world = World::with_repository("mkdir d; seq 3 | tee a d/b d/c");
    let mut shell = world.shell();
    shell.ask("echo t >a; rm -r d; mkdir -p e/f; touch e/f/g new");
    world.sh("leasefs discard t d/b e; fails 'no change at' leasefs discard t none").ok();
    assert_eq!(
        (world.changes().as_str(), shell.ask("ls . d | xargs").as_str()),
        ("M a, D d/c, A new", ".: a d new d: b")
    );
    world.sh("leasefs rollback t before-discard-1").ok();
    assert_eq!(world.changes(), "M a, D d/b, D d/c, A e/f/g, A new");
    shell.ask("mv a moved");
    world.sh("leasefs discard t moved").ok();
    assert_eq!(shell.ask("xargs <a"), "1 2 3");
}

#[test]
fn a_merge_serves_nothing_that_waits_for_a_person() {
    let world = World::with_repository("seq 5 >f");
    world.grant("write = ['**']; ask = ['f']");
    world.inside("rm f; seq 6 >f").ok();
    world.sh("sed -i s/1/SECRET/ f; leasefs merge t --markers").exits(3).says("may not freely read");
}
