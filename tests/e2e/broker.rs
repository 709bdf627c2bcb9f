//! The broker's life: starting, staying single and private, and leaving.

use crate::world::{World, eventually};

#[test]
fn twenty_commands_at_once_start_one_broker() {
    let world = World::new();
    world
        .sh("for i in {1..20}; do spawn leasefs run --name t$i -- touch f$i; done; join
            grep -c serving $LEASEFS_HOME/broker.log | is 1; leasefs ls --json | grep -c '\"state\"' | is 20")
        .ok();
    world.sh("leasefs serve").exits(1).says("already");
}

#[test]
fn its_state_is_private_whatever_the_umask() {
    let world = World::new();
    world.sh("umask 0; mkdir $LEASEFS_HOME; leasefs run --name t -- touch f; cd $LEASEFS_HOME").ok();
    world
        .sh("cd $LEASEFS_HOME; stat -c %a . broker.key state.db control.sock tasks | xargs | is '700 600 600 600 700'")
        .ok();
    world.sh("fails 'not yours' setpriv --reuid 40003 leasefs ls; fails '' grep -r lfs1 $LEASEFS_HOME/broker.log").ok();
}

#[test]
fn a_long_state_path_works() {
    let mut world = World::new();
    world.state = world.root().join("long name ".repeat(20)).join("x".repeat(200));
    world.run(&format!("--name {} --commit", "n".repeat(64)), "touch f").ok();
    assert!(world.project.join("f").exists());
}

#[test]
fn it_exits_when_idle_but_not_under_a_mount() {
    let world = World::new();
    world.sh("mkdir $LEASEFS_HOME; echo 'idle_exit = \"1s\"' >$LEASEFS_HOME/config.toml").ok();
    let mut shell = world.shell();
    assert_eq!(shell.ask("sleep 2; echo alive >f; cat f"), "alive");
    drop(shell);
    eventually("the broker to exit", || world.broker_pid().is_none());
    assert_eq!(world.changes(), "A f");
}

#[test]
fn a_bad_config_or_a_newer_state_is_refused_with_the_cause() {
    let world = World::new();
    world
        .sh("leasefs ls; leasefs stop; echo 'idle = 1' >$LEASEFS_HOME/config.toml; leasefs ls")
        .exits(1)
        .says("config.toml")
        .says("idle_exit");
    world
        .sh("rm $LEASEFS_HOME/config.toml; leasefs run --name t -- touch a; leasefs stop; cd $LEASEFS_HOME; sqlite3 state.db 'pragma user_version = 99'
            all() { find . -type f ! -name broker.log -exec cksum {} + | sort; }; all >../before; fails 'newer leasefs' leasefs ls; all | diff - ../before")
        .ok();
}

#[test]
fn it_runs_in_the_foreground_until_told_to_stop() {
    let world = World::new();
    let mut broker = world.command("exec leasefs serve 2>/dev/null").spawn().unwrap();
    eventually("the broker to listen", || world.broker_pid().is_some());
    let mut shell = world.shell();
    crate::world::signal(&broker, rustix::process::Signal::TERM);
    assert!(broker.wait().unwrap().success());
    assert_eq!(shell.exit_code(), Some(125));
    world.sh("leasefs stop").exits(0).says("No broker is running");
}

#[test]
fn two_hundred_thousand_files_need_few_descriptors() {
    let world = World::new();
    for folder in 0..400 {
        let folder = world.project.join(folder.to_string());
        std::fs::create_dir(&folder).unwrap();
        (0..500).for_each(|file| std::fs::write(folder.join(file.to_string()), "x").unwrap());
    }
    world.sh("ulimit -n 1024; leasefs ls").ok();
    world.inside("find . -type f -exec cat {} + | wc -c | is 200000").ok();
}

#[test]
fn a_task_name_belongs_to_its_project() {
    let world = World::new();
    world.inside("touch f").ok();
    world.sh("mkdir $WORLD/other; cd $WORLD/other; leasefs run --name t -- true").exits(125).says("belongs to");
    world.sh("leasefs run --name ../x -- true").exits(2).says("cannot be a name");
    world.sh("cd /; mv $WORLD/project $WORLD/moved; leasefs stop; fails 'cannot open' leasefs diff t; leasefs discard t; mkdir $WORLD/project").ok();
}
