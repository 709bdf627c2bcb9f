//! The walls of `run`, and how its command starts and ends.

use std::fs;

use rustix::process::Signal;

use crate::world::{World, eventually, quoted, signal};

/// The host's processes whose command line holds `marker`, each with its status file.
fn processes(marker: &str) -> Vec<String> {
    let matching = |entry: fs::DirEntry| {
        let is_match = fs::read(entry.path().join("cmdline")).ok()? == format!("sleep\0{marker}\0").as_bytes();
        is_match.then(|| fs::read_to_string(entry.path().join("status")).ok())?
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(matching).collect()
}

/// A time to sleep that no other test uses.
fn marker() -> String {
    format!("600.{}", fastrand::u64(..))
}

fn walls(world: &World) {
    world.sh("echo SECRET | tee ~/secret $WORLD/beside; ipcmk -Q >$WORLD/queue; leasefs ls").ok();
    let script = r#"
        test $(id -u) != 0 -a $(id -g) != 0; whoami; grep -c 'Cap.*0000000000000000' /proc/self/status | is 5; grep -q 'NoNewPrivs:.1' /proc/self/status
        for folder in / /usr /etc /usr/local/bin /dev; do fails '' touch $folder/x; done; fails '' mount -o remount,rw /usr
        ls -A ~ | is .gitconfig; ls -A .. | xargs | is 'home project'; ls /var /dev/shm | xargs | is '/dev/shm: /var: tmp'; test ! -e /dev/fuse
        ls /sys/class/net | is lo; ipcs -q | wc -l | is 4; test $(ls -d /proc/[0-9]* | wc -l) -lt 9
        fails denied ls /proc/1/root/; fails denied ls /proc/1/fd/; fails denied cat /proc/1/environ; ls /proc/self/fd | xargs | is '0 1 2 3'
        python3 -c 'import socket as s; a = s.create_server(("127.0.0.1", 0)); s.create_connection(a.getsockname())'
        echo "$API_TOKEN$LEASEFS_HOME$WORLD" | is ''; echo "$LANG $PASSED $GIVEN $LEASEFS_TASK" | is 'C.UTF-8 1 2 t'
        echo ok >/dev/stderr; touch /tmp/private ~/kept"#;
    let line = crate::world::run_line("--name t -e PASSED -e GIVEN=2", script);
    let ran = world.sh(&format!("export API_TOKEN=SECRET PASSED=1; exec 7<~/secret; ({line}) 2>&1 | cat"));
    world.sh("ipcrm -q $(grep -o '[0-9]*$' $WORLD/queue)").ok();
    ran.ok();
    world.inside("test -e ~/kept -a ! -e /tmp/private").ok();
    world.run("--name other", "test ! -e ~/kept").ok();
    assert_eq!(world.changes(), "");
}

#[test]
fn roots_sandbox_has_its_walls() {
    walls(&World::new());
}

#[test]
fn an_ordinary_users_sandbox_has_its_walls() {
    walls(&World::of(Some(40_004)));
}

#[test]
fn roots_command_is_not_root_on_the_host() {
    let (world, marker) = (World::new(), marker());
    let mut shell = world.shell();
    shell.ask(&format!("sleep {marker} &"));
    eventually("the command to start", || processes(&marker).len() == 1);
    let status = &processes(&marker)[0];
    assert!(
        status.contains("Uid:\t65534\t65534\t65534\t65534\nGid:\t65534\t") && status.contains("Groups:\t \n"),
        "{status}"
    );
}

#[test]
fn a_project_or_state_in_a_system_folder_has_no_second_way_in() {
    let world = World::new();
    world.manifest("", "at = '/work'; read = ['**']");
    let script = "
        mount -t tmpfs -o mode=755 none /opt; mkdir -p /opt/app /opt/closed/app; chmod 700 /opt/closed; echo SECRET >/opt/app/.env
        export LEASEFS_HOME=/opt/state; trap 'leasefs stop' EXIT; cd /opt/app
        leasefs run -- test ! -e /opt/app/.env; leasefs run --manifest $WORLD/m.toml -- sh -c 'pwd; find /opt/app /opt/state -mindepth 1' | is /work
        cd /opt/closed/app; leasefs run -- pwd | is /opt/closed/app";
    world
        .sh(&format!("export -f is; unshare --mount --propagation slave bash -e -o pipefail -c {}", quoted(script)))
        .ok();
}

#[test]
fn streams_and_exit_codes_pass_through() {
    let world = World::of(Some(40_005));
    world
        .sh(r#"
            run() { leasefs run -- "$@"; }; code() { "$@" >/dev/null 2>&1 && echo 0 || echo $?; }
            head -c 3000000 /dev/urandom >$WORLD/data; cat $WORLD/data | run cat | cmp - $WORLD/data; run cat <$WORLD/data >$WORLD/copy; cmp $WORLD/{data,copy}
            run sh -c 'echo 1; echo 2 >/dev/stderr; echo 3' >$WORLD/both 2>&1; xargs <$WORLD/both | is '1 2 3'
            seq 3 >$WORLD/lines; { run sh -c 'read line'; cat; } <$WORLD/lines | xargs | is '2 3'
            run sh -c 'echo evil >/proc/self/fd/0' <$WORLD/lines || true; xargs <$WORLD/lines | is '1 2 3'
            code run sh -c 'exit 42' | is 42; code run sh -c 'kill -SEGV $$' | is 139; code run no-such-program | is 127; code run /etc/passwd | is 126
            code run true <$WORLD | is 125; (run yes || echo $? >$WORLD/code) | head -1 | is y; is 141 <$WORLD/code
            run printf '%s|' 'a b' '' $'\xff' --name | cmp - <(printf 'a b||\xff|--name|'); leasefs ls --json | is '[]'"#)
        .ok();
}

#[test]
fn signals_reach_the_command() {
    let world = World::new();
    for (sent, code) in [(Signal::INT, 11), (Signal::TERM, 12)] {
        let mut shell = world.shell();
        shell.ask("trap 'exit 11' INT; trap 'exit 12' TERM");
        signal(&shell.process, sent);
        eventually("the trap to run", || {
            std::io::Write::write_all(shell.process.stdin.as_mut().unwrap(), b"\n").ok();
            shell.process.try_wait().unwrap().is_some()
        });
        assert_eq!(shell.exit_code(), Some(code));
    }
}

#[test]
fn the_whole_tree_ends_with_the_command_its_run_or_its_broker() {
    let world = World::new();
    let endings: [&dyn Fn(&mut crate::world::Shell); 3] =
        [&|shell| assert_eq!(shell.exit_code(), Some(0)), &|shell| shell.process.kill().unwrap(), &|_| {
            world.kill_broker()
        }];
    for end in endings {
        let (mut shell, marker) = (world.shell(), marker());
        shell.ask(&format!("(trap '' TERM HUP; setsid sleep {marker} &); sleep {marker} &"));
        eventually("the children to start", || processes(&marker).len() == 2);
        end(&mut shell);
        eventually("the children to end", || processes(&marker).is_empty());
        eventually("the task to be unmounted", || !world.sh("leasefs ls").ok().contains("mounted"));
        world.sh("fails '' grep $WORLD /proc/mounts").ok();
    }
}

#[test]
fn a_second_run_joins_the_live_sandbox() {
    let (world, marker) = (World::new(), marker());
    let mut first = world.shell();
    first.ask("echo shared >/tmp/note");
    world
        .run("--name t --rm", &format!("is shared </tmp/note; echo 2 >f; setsid sleep {marker} & exit 9"))
        .exits(9)
        .says("is kept");
    assert!(processes(&marker).is_empty());
    assert_eq!(first.ask("cat f"), "2");
    world.sh("mkdir $WORLD/other; cd $WORLD/other; leasefs run --name t -- true").exits(125).says("belongs to");
    world.manifest("", "read = ['**']");
    world.run("--name t --manifest $WORLD/m.toml", "true").exits(125).says("is running");
    let mut second = world.shell();
    assert_eq!(first.exit_code(), Some(0));
    assert_eq!(second.ask("cat /tmp/note"), "shared");
    drop(second);
    world.sh("for i in {1..8}; do spawn leasefs run --name t -- sh -c 'echo x >>count'; done; join").ok();
    world.inside("wc -l <count | is 8; test ! -e /tmp/note").ok();
}

#[test]
fn without_fuse_or_user_namespaces_nothing_runs_and_the_fix_is_named() {
    let mut closed = World::of(Some(40_006));
    closed.env.push(("FUSE_MODE".into(), "600".into()));
    closed.run("", "echo RAN").exits(125).never_says("RAN").says("/dev/fuse: Permission denied").says("chmod 666");

    let world = World::new();
    let within = |setup: &str| {
        world
            .sh(&format!("leasefs ls; unshare --mount --propagation slave sh -ec '{setup} leasefs run -- echo RAN'"))
            .exits(125)
            .never_says("RAN")
    };
    within("mount -t tmpfs none /dev; mknod /dev/null c 1 3;").says("modprobe fuse");
    // The kernel refuses user namespaces to a process in a chroot.
    within("mount --rbind / $WORLD/dev; chroot $WORLD/dev env -C $PWD")
        .says("User namespaces are refused")
        .says("container");
    world.sh("leasefs ls --json | is '[]'").ok();
}

#[test]
fn a_run_that_joins_has_its_own_umask_and_signals() {
    let world = World::new();
    world.sh("(trap '' INT; umask 077; exec leasefs run --name t -- sleep 60) & first=$!; trap 'kill $first' EXIT
        until leasefs ls | grep mounted; do :; done; trap '' HUP
        env --default-signal=INT,QUIT leasefs run --name t -- grep -E 'Umask|SigIgn' /proc/self/status | grep -o '....$' | xargs | is '0022 0001'").ok();
}
