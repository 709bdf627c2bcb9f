//! Mounts whose requests travel over a connection.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::guest::Guest;
use crate::namespaces::certify;
use crate::tap::Tap;
use crate::world::{World, eventually, free_port, is_mounted};

fn behind_tap(options: &str) -> (World, Tap) {
    let (mut world, port) = (World::new(), free_port());
    let tap = Tap::to(port);
    world.sh(&format!("cd $WORLD; {}", certify("IP:127.0.0.1"))).ok();
    world.configure(&format!(
        "[relay]\nlisten = ['tls:127.0.0.1:{port}']\ncertificate = '../server.pem'\nkey = '../server.key'"
    ));
    world.relay = Some(format!("leasefs mount --broker tls:127.0.0.1:{} --ca $WORLD/ca.pem {options}", tap.port));
    (world, tap)
}

#[test]
fn cuts_are_ridden_out_and_nothing_is_applied_twice() {
    let (world, tap) = behind_tap("");
    let (mounted, is_done) = (world.mount(), AtomicBool::new(false));
    let cuts = std::thread::scope(|scope| {
        let cutting = (0..).take_while(|_| !is_done.load(Ordering::Relaxed));
        let cutter = scope
            .spawn(|| cutting.inspect(|_| (tap.cut(false), std::thread::sleep(Duration::from_millis(15))).0).count());
        // Each of these fails or shows if it is done twice.
        let worked = world.sh("cd $WORLD/mnt; head -c 20M /dev/urandom | tee $WORLD/large >large; set -C
            python3 -c 'import os\nfor i in range(3000): os.mkdir(\"d\"); os.rename(\"d\", \"e\"); os.rmdir(\"e\"); print(i, file=open(\"log\", \"a\"))'
            dd if=large iflag=direct bs=1M status=none | cmp - $WORLD/large");
        is_done.store(true, Ordering::Relaxed);
        worked.ok();
        cutter.join().unwrap()
    });
    assert!(cuts > 20, "only {cuts} cuts");
    drop(mounted);
    world.sh("leasefs commit t; seq 0 2999 | cmp - log; cmp large $WORLD/large; ls | xargs | is 'large log'").ok();
}

#[test]
fn a_link_that_goes_silent_is_waited_for() {
    let mut guest = Guest::of(World::new());
    guest.world.relay.iter_mut().for_each(|command| command.push_str(" --patience 12"));
    let _mounted = guest.mount();
    // The link comes back once the client has given its connection up, which takes half its patience.
    let connections = format!("{} ss --no-header --tcp state established", guest.namespaces.far());
    guest
        .sh(&format!(
            "[[ $({connections}) ]]; ip link set out down; spawn sh -c 'echo 1 >$WORLD/mnt/a'
            while [[ $({connections}) ]]; do sleep .05; done; ip link set out up; join; is 1 <$WORLD/mnt/a"
        ))
        .ok();
}

#[test]
fn a_token_has_one_relay_and_a_long_cut_frees_it() {
    let (world, tap) = behind_tap("--patience 2");
    let mut mounted = world.mount();
    let again = format!(
        "mkdir -p $WORLD/other; {} --token-file /dev/fd/3 $WORLD/other 3<$WORLD/token",
        world.relay.as_ref().unwrap()
    );
    world.sh(&format!("echo 1 >$WORLD/mnt/a; {again}")).exits(1).says("mounted already");
    let file = File::open(mounted.at.join("a")).unwrap();
    file.read_at(&mut [0], 0).unwrap();
    tap.cut(true);
    world.sh("fails '' touch $WORLD/mnt/b").ok();
    assert_eq!(mounted.process.wait().unwrap().code(), Some(1));
    assert!(!is_mounted(&mounted.at));
    assert!(file.read_at(&mut [0], 0).is_err(), "the client empties its kernel's cache by itself");
    world.sh("grep 'out of reach' $WORLD/mount.log").ok();
    tap.cut(false);
    eventually("the broker to let go", || world.sh("leasefs ls | grep active").code == 0);
    world.inside("ls | is a").ok();
    let _mounted = world.mount();
    // A mount shows before its kernel has asked for anything, and then has no cache to drop.
    world.sh("is 1 <$WORLD/mnt/a").ok();
    tap.cut(true);
    world.sh("leasefs revoke t").exits(1).says("did not drop its cache");
}

#[test]
fn a_restarted_broker_ends_the_mount_and_keeps_the_work() {
    let guest = Guest::of(World::new());
    for (is_killed, reason) in [(true, "has restarted"), (false, "was stopped")] {
        let mut mounted = guest.mount();
        guest.sh("echo 1 >>$WORLD/mnt/a").ok();
        if is_killed {
            guest.kill_broker()
        } else {
            drop(guest.sh("leasefs stop").ok())
        }
        guest.sh("leasefs ls").ok();
        assert_eq!(mounted.process.wait().unwrap().code(), Some(1));
        assert!(!is_mounted(&mounted.at));
        guest.sh("cat $WORLD/mount.log").says(reason);
    }
    guest.inside("xargs <a | is '1 1'").ok();
}

#[test]
fn the_guests_cache_follows_the_host_a_withdrawal_and_a_revocation() {
    let guest = Guest::of(World::with_repository("echo 1 | tee a b c"));
    let mut mounted = guest.mount();
    let [b, c] = ["b", "c"].map(|name| File::open(mounted.at.join(name)).unwrap());
    guest.sh("cat $WORLD/mnt/?; echo 22 >a").ok();
    eventually("the host's edit to show", || guest.sh("is 22 <$WORLD/mnt/a").code == 0);
    guest.sh("cd $WORLD/mnt; python3 -c 'import mmap, os; f = open(\"a\", \"r+b\"); m = mmap.mmap(f.fileno(), 0); m[0] = 55; os.system(\"leasefs diff t\")'").exits(0).says("+72");
    guest.sh("leasefs withdraw t b").ok();
    assert!(b.read_at(&mut [0], 0).is_err() && c.read_at(&mut [0], 0).is_ok());
    guest.sh("leasefs revoke t").ok();
    assert!(c.read_at(&mut [0], 0).is_err());
    assert_eq!(mounted.process.wait().unwrap().code(), Some(1));
    guest.sh("cat $WORLD/mount.log").says("was revoked");
}

#[test]
fn a_relay_runs_over_unix_sockets_and_ends_with_its_mount() {
    let mut world = World::with_repository("echo 1 >a");
    // The name at which Firecracker delivers a guest's connections to port 5000.
    world.configure("[relay]\nlisten = ['unix:../v.sock_5000']");
    for command in ["leasefs mount --relay", "leasefs mount --broker unix:$WORLD/v.sock_5000"] {
        world.relay = Some(command.into());
        let mut mounted = world.mount();
        world.sh("echo 2 >>$WORLD/mnt/a; umount $WORLD/mnt").ok();
        assert!(mounted.process.wait().unwrap().success());
    }
    world.inside("xargs <a | is '1 2 2'").ok();
    world.sh("fails overlaps leasefs mount --relay --token-file $WORLD/token .; leasefs run --name t -- true").ok();
}

#[test]
fn a_relay_that_cannot_start_says_why() {
    let (world, tap) = behind_tap("");
    world.sh(&format!(
        "leasefs grant --name t >$WORLD/token; cd $WORLD; mkdir mnt other; (cd other; {}); echo no >bad
        try() {{ leasefs mount --token-file token mnt \"$@\"; }}; at=tls:127.0.0.1:{}
        fails 'with --ca' try --broker $at; fails 'no PEM certificate' try --broker $at --ca bad
        fails 'invalid peer certificate' try --broker $at --ca other/ca.pem; fails 'tls:HOST:PORT' try --broker tcp:host:1
        fails 'cannot reach the broker at unix:none' try --broker unix:none
        fails token leasefs mount --token-file bad mnt --broker $at --ca ca.pem",
        certify("IP:127.0.0.1"),
        tap.port
    )).ok();
    for (table, reason) in [
        ("listen = ['tls:127.0.0.1:0']", "needs `certificate`"),
        ("listen = ['7443']", "tls:HOST:PORT"),
        ("listen = ['unix:config.toml']", "exists"),
    ] {
        world.configure(&format!("[relay]\n{table}"));
        world.sh("leasefs ls").exits(1).says(reason);
    }
}
