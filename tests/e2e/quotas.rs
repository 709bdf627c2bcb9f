//! Limits on bytes and files, and a state disk that fills up.

use crate::world::World;

#[test]
fn the_call_that_passes_a_quota_is_the_one_that_fails() {
    let world = World::new();
    world.sh("head -c 2000000 /dev/urandom >big; mkdir d; touch d/{1..30}").ok();
    world.grant("write = ['**']; scratch = ['tmp']; [quota]; bytes = '1 MiB'; files = 10");
    world
        .inside(
            "quota() { fails 'quota exceeded' \"$@\"; }
            stat -f -c '%b %S %c' . | is '256 4096 10'
            head -c 1048576 /dev/zero >full; quota sh -c 'printf x | dd of=full oflag=append conv=notrunc'; quota cp big ~/copy
            stat -f -c %f . | is 0; rm full ~/copy
            quota truncate -s 2M sparse; quota fallocate -l 2M sparse; quota mv big moved; quota mv d e; quota chmod +x big
            exec 3>unlinked; head -c 1000000 /dev/zero >&3; rm unlinked; quota cp big tmp; exec 3>&-; rm tmp sparse
            touch {1..9}; ln 1 10; quota touch 11; quota mkdir 11; quota ln -s 1 11; quota ln 1 11; rm 9; touch 11
            rm -r big d",
        )
        .ok();
    world.inside("fails 'quota exceeded' touch 12").ok();
    world.sh("leasefs commit t").ok();
    world.inside("touch {21..28}").ok();
}

#[test]
fn deleting_frees_quota_for_the_very_next_write() {
    let world = World::new();
    world.grant("write = ['**']; [quota]; bytes = '1 MiB'");
    let script = "
import os
block, keep = bytes(1 << 20), os.open('keep', os.O_CREAT | os.O_WRONLY)
for _ in range(300):
    os.ftruncate(keep, 0)
    with open('gone', 'wb') as gone: gone.write(block)
    os.unlink('gone')
    assert os.pwrite(keep, b'x', 0) == 1";
    world.inside(&format!("python3 -c \"{script}\"")).ok();
}

#[test]
fn racing_writers_fill_a_quota_exactly() {
    let world = World::new();
    world.grant("write = ['**']; [quota]; bytes = '10 MiB'");
    world
        .inside(
            "for i in 1 2 3 4; do for at in . ~; do spawn fails 'quota exceeded' dd if=/dev/zero of=$at/f$i bs=4096; done; done
            join; cat f? ~/f? | wc -c | is 10485760",
        )
        .ok();
}

#[test]
fn hard_links_cannot_multiply_a_commit_past_the_quota() {
    let world = World::new();
    world.grant("write = ['**']; [quota]; bytes = '1 MiB'");
    world.run("--name t --commit", "head -c 900000 /dev/zero >a; ln a b").exits(4).says("more than the quota");
}

#[test]
fn scattered_tiny_writes_keep_their_content() {
    let script = "
import os, random
random.seed(1); want = bytearray(300000); f = os.open('f', os.O_CREAT | os.O_RDWR); os.ftruncate(f, len(want))
for i in range(20000):
    at = random.randrange(100000) + 200000 * (i % 2); want[at] = i % 255 + 1; os.pwrite(f, want[at:at + 1], at)
open('want', 'wb').write(want)";
    let world = World::new();
    world.inside(&format!("python3 -c \"{script}\"")).ok();
    world.inside("cmp f want").ok();
}

#[test]
fn on_a_full_disk_the_task_fails_first_and_the_owner_can_still_act() {
    let world = World::new();
    let script = "
        mkdir $LEASEFS_HOME; mount -t tmpfs -o size=32m,mode=700 none $LEASEFS_HOME; trap 'leasefs stop' EXIT; echo 1 >old
        leasefs run --name t -- sh -c 'echo work >kept; cat /dev/zero >fill; rm old' 2>$WORLD/said; grep -q 'No space left' $WORLD/said
        leasefs diff t --name-status | xargs | is 'A fill A kept D old'; leasefs revoke t; leasefs commit t --approve kept; leasefs discard t
        test $(du -sm $LEASEFS_HOME | cut -f1) -lt 3";
    world
        .sh(&format!(
            "export -f is; unshare --mount --propagation slave bash -e -o pipefail -c {}",
            crate::world::quoted(script)
        ))
        .ok();
}

#[test]
fn no_file_grows_past_the_largest_allowed() {
    let world = World::new();
    world.sh("head -c 5000 /dev/zero >larger").ok();
    world.grant("write = ['**']; [quota]; file_bytes = 1000");
    world
        .inside("head -c 1000 /dev/zero >f; for grow in 'truncate -s 1001 f' 'fallocate -l 1001 f' 'dd if=f of=g seek=2' 'cp larger g'; do fails 'too large' $grow; done
            printf x | dd of=larger conv=notrunc; truncate -s 2000 larger")
        .ok();
}

#[test]
fn what_is_read_from_the_store_is_counted_for_good() {
    let world = World::new();
    world.sh("for i in {1..4}; do head -c 1000 /dev/urandom >$i; done").ok();
    world.grant("write = ['**']; [quota]; read_bytes = 2500");
    world.inside("cat 1 1 >copy; cat copy; mv 2 moved; cat moved ~/.gitconfig").ok();
    world.kill_broker();
    world
        .inside("for way in 'mv 3 x' 'chmod +x 3' 'ln 3 x'; do fails 'quota exceeded' $way; done; fails '' cat 3; rm 4")
        .ok();
}

#[test]
fn deletions_are_counted_by_any_route_and_across_commits() {
    let world = World::new();
    world.sh("mkdir d tmp; echo 1 | tee {a,b,c,e} d/{1,2,3} tmp/{1,2,3}").ok();
    world.grant("write = ['**']; scratch = ['tmp']; [quota]; deletions = 2");
    let all_refused = "for way in 'rm c' 'mv c x' 'mv c e' 'mv d x' 'rm e'; do fails 'quota exceeded' $way; done";
    world.inside(&format!("rm -r tmp; sed -i s/1/2/ e; rm a; touch a; rm a; mv b x; mv x b; mv b x; rm x; touch own; rm own; {all_refused}")).ok();
    world.inside(all_refused).ok();
    world.sh("leasefs commit t; leasefs stop").ok();
    world.inside(all_refused).ok();
}

#[test]
fn commits_add_up_to_their_quota() {
    let world = World::new();
    world.grant("write = ['**']; [quota]; committed_bytes = 1500");
    world.run("--name t --commit", "head -c 1000 /dev/zero >a").ok();
    world.run("--name t --commit", "head -c 1000 /dev/zero >b").exits(4).says("more than the quota has left");
}

#[test]
fn operations_beyond_the_rate_wait_and_do_not_fail() {
    let world = World::new();
    world.grant("write = ['**']; [quota]; operations_per_second = 200");
    let start = std::time::Instant::now();
    world.inside("dd if=/dev/zero of=f bs=1 count=300; stat -c %s f | is 300").ok();
    assert!(start.elapsed().as_millis() >= 1400, "300 writes at 200 a second took {:?}", start.elapsed());
}
