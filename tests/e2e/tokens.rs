//! Granting, mounting with a token, expiry and revocation.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use crate::world::{World, eventually, is_mounted, signal};

#[test]
fn a_bad_token_is_refused_with_its_reason() {
    let (world, other) = (World::new(), World::new());
    let grant = |world: &World| world.sh("leasefs grant --name t").ok();
    let (replaced, good) = (grant(&world), grant(&world));
    let flip =
        |at: usize| format!("{}{}{}", &good[..at], if &good[at..=at] == "A" { "B" } else { "A" }, &good[at + 1..]);
    world.manifest("expires = '1ms'", "read = ['**']");
    let expired = world.sh("leasefs grant --name brief --manifest $WORLD/m.toml").ok();
    let revoked = world.sh("leasefs grant --name gone; leasefs revoke gone").ok();
    let cases = [
        (flip(good.len() / 2), "does not verify"),
        (flip(good.len() - 9), "does not verify"),
        (good[..99].into(), "malformed"),
        (String::new(), "malformed"),
        (grant(&other), "another broker"),
        (replaced, "replaced by a later grant"),
        (expired, "expired at"),
        (revoked, "was revoked"),
    ];
    for (token, reason) in cases {
        fs::write(world.root().join("token"), token).unwrap();
        world.sh("mkdir -p $WORLD/mnt; leasefs mount --token-file $WORLD/token $WORLD/mnt").exits(1).says(reason);
        world.run("--token-file $WORLD/token", "echo RAN").exits(125).says(reason).never_says("RAN");
        assert!(!is_mounted(&world.root().join("mnt")));
    }
    fs::write(world.root().join("token"), good.replace('\n', "\r\n")).unwrap();
    world.run("--token-file $WORLD/token", "touch ran").ok();
    assert_eq!(world.changes(), "A ran");
}

#[test]
fn a_mount_ends_cleanly_however_it_ends() {
    let world = World::new();
    type Ending<'a> = &'a dyn Fn(&crate::world::Mounted);
    let endings: [(Ending, i32); 4] = [
        (&|mounted| signal(&mounted.process, Signal::TERM), 0),
        (&|_| drop(world.sh("umount $WORLD/mnt").ok()), 0),
        (&|_| drop(world.sh("leasefs stop").ok()), 1),
        (&|_| world.kill_broker(), 1),
    ];
    for (number, (end, code)) in endings.into_iter().enumerate() {
        let mut mounted = world.mount();
        fs::write(mounted.at.join(number.to_string()), "x").unwrap();
        world
            .sh("mkdir -p $WORLD/second; leasefs mount --token-file $WORLD/token $WORLD/second")
            .exits(1)
            .says("mounted already");
        end(&mounted);
        assert_eq!(mounted.process.wait().unwrap().code(), Some(code), "ending {number}");
        assert!(!is_mounted(&mounted.at));
    }
    assert_eq!(world.changes(), "A 0, A 1, A 2, A 3");
    world.sh("leasefs mount --token-file $WORLD/token .").exits(1).says("overlaps");
}

#[test]
fn an_ordinary_user_can_mount() {
    // fusermount3 wants an account, and Debian and its relatives all have `daemon`.
    let world = World::of(Some(1));
    world
        .sh("echo 1 >a; mkdir $WORLD/mnt; leasefs grant --name t >$WORLD/token; leasefs mount --token-file $WORLD/token $WORLD/mnt &
            timeout 30 sh -c 'until test -e $WORLD/mnt/a; do sleep 0.01; done'; echo 2 >>$WORLD/mnt/a
            kill $!; wait $!; ls $WORLD/mnt | is ''; leasefs commit t; xargs <a | is '1 2'")
        .ok();
}

#[test]
fn a_mount_whose_client_was_killed_serves_nothing() {
    let world = World::new();
    world.sh("echo 1 >a").ok();
    let mut mounted = world.mount();
    fs::read(mounted.at.join("a")).unwrap();
    mounted.process.kill().unwrap();
    eventually("the cached file to be refused", || fs::read(mounted.at.join("a")).is_err());
    world.sh("umount -l $WORLD/mnt; leasefs run --name t -- cat a").ok();
}

#[test]
fn revoking_takes_back_files_that_are_open_and_cached() {
    let world = World::new();
    world.sh("echo cached >a").ok();
    let mounted = world.mount();
    let (reader, mut writer) = (File::open(mounted.at.join("a")).unwrap(), File::create(mounted.at.join("b")).unwrap());
    writer.write_all(b"kept").unwrap();
    reader.read_exact_at(&mut [0; 6], 0).unwrap();
    world.sh("leasefs revoke t").ok();
    assert!(reader.read_at(&mut [0; 6], 0).is_err() && reader.metadata().is_err() && writer.write(b"late").is_err());
    world.sh("leasefs stop; leasefs run --name t -- true").exits(125).says("was revoked");
    world.sh("leasefs commit t").exits(4).says("was revoked");
    world.sh("leasefs commit t --approve; is kept <b").ok();
}

#[test]
fn revoking_kills_a_running_command() {
    let world = World::new();
    let mut shell = world.shell();
    world.sh("leasefs revoke t").ok();
    assert_eq!(shell.exit_code(), Some(125));
    world.sh("cat $WORLD/shell.log").says("task t was revoked");
}

#[test]
fn expiry_ends_access_and_a_fresh_grant_resumes_the_work() {
    let world = World::new();
    world.manifest("expires = '3s'", "write = ['**']");
    world.run("--name t --manifest $WORLD/m.toml", "echo kept >a; sleep 600").exits(125).says("expired at");
    eventually("the task to show as expired", || world.sh("leasefs ls").ok().contains("expired"));
    world.sh("leasefs commit t").exits(4).says("expired");
    let mounted = world.mount();
    let file = File::open(mounted.at.join("a")).unwrap();
    file.read_exact_at(&mut [0; 4], 0).unwrap();
    eventually("the open file to be refused", || {
        file.read_at(&mut [0; 4], 0).is_err_and(|error| error.kind() != ErrorKind::Interrupted)
    });
    world.manifest("", "write = ['**']");
    world.run("--name t --manifest $WORLD/m.toml --commit", "is kept <a").ok();
}
