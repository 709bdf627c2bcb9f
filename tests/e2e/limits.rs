//! Each stated limit, at its value and past it, with the broker and the commands short of memory and time.

use std::io::Read;

use leasefs_proto::v1::GrantRequest;
use leasefs_proto::v1::broker_client::BrokerClient;

use crate::world::{World, eventually};

/// `leasefs` is capped too, since the broker inherits that from the command that starts it.
fn capped(world: &World, script: &str) {
    world.sh(&format!("leasefs() {{ prlimit --data=500000000 timeout 20 leasefs \"$@\"; }}; {script}")).ok();
}

#[test]
fn a_manifest_past_a_limit_is_refused() {
    capped(
        &World::new(),
        r#"grant() { leasefs grant --name t$RANDOM --manifest "$1"; }; start() { printf 'version = 1\n[[mount]]\nread = ["**"]\n'; }
        rules() { start; echo 'hide = ['; seq -f '"d%g/*.x",' $1; echo ']'; }
        mounts() { start; for i in $(seq 2 $1); do mkdir -p ../m$i; printf '[[mount]]\nname = "m%s"\nstore = "../m%s"\nread = ["**"]\n' $i $i; done; }
        hosts() { start; echo '[network]'; echo 'allow = ['; seq -f '"h%g.test",' $1; echo ']'; }
        grant <(rules 9999); fails 10000 grant <(rules 10001); grant <(mounts 32); fails 32 grant <(mounts 33)
        grant <(hosts 1000); fails 1000 grant <(hosts 1001)
        grant <(start; yes '# padding' | head -c 1000000); fails '1 MiB' grant <(start; yes '# padding'); fails '1 MiB' grant /dev/zero
        fails /dev/fd grant <(start; printf 'hide = '; yes [ | head -c 900000)
        fails /dev/fd grant <(start; printf 'hide = ["'; yes '{a,' | head -c 90000 | tr -d '\n'; echo '"]')"#,
    );
}

#[test]
fn a_token_past_a_limit_is_refused() {
    capped(
        &World::new(),
        "leasefs grant --name t >../0; for i in {1..8}; do leasefs delegate --token-file ../$((i - 1)) >../$i; done
        leasefs run --token-file ../8 -- true; fails 8 leasefs delegate --token-file ../8
        fails token leasefs run --token-file /dev/zero -- true; mkdir ../mnt; fails token leasefs mount --token-file <(yes lfs1.) ../mnt",
    );
}

#[test]
fn rules_that_would_not_read_back_are_never_stored() {
    capped(
        &World::new(),
        r#"leasefs run --name t -- touch work; fails 'is no host' leasefs allow t --allow-host '*.::1'
        long=$(printf "$(printf x%.0s {1..250})/%.0s" {1..15}); withdraw() { leasefs withdraw t $(seq -f "$long$1-%g" 300) >/dev/null; }
        withdraw a; withdraw b; fails '4 MiB' withdraw c
        leasefs stop; leasefs diff t --name-status | grep work"#,
    );
}

#[test]
fn the_deepest_path_is_committed_and_a_deeper_one_refused() {
    capped(
        &World::new(),
        r#"leasefs run --name t -- python3 -c '
import errno, os
for depth in range(3000):
    try: os.mkdir("d")
    except OSError as error: print(depth, errno.errorcode[error.errno]); break
    os.chdir("d")
try: open("n" * 256, "w")
except OSError as error: print(errno.errorcode[error.errno])
os.chdir("/".join([".."] * 48)); open("f", "w")' | xargs | is '2048 ENAMETOOLONG ENAMETOOLONG'
        fails 4,050 leasefs commit t; leasefs discard t $(printf d/%.0s {1..2020}) &>/dev/null
        leasefs commit t >/dev/null; find . -name f | wc -c | is 4004; leasefs undo t; ls -A | is ''"#,
    );
}

#[test]
fn opens_past_the_limit_of_waiting_ones_are_refused_at_once() {
    let world = World::new();
    capped(&world, "touch {1..70}.ask; leasefs ls");
    world.grant("read = ['**']; ask = ['*.ask']");
    let mut shell = world.shell();
    shell.ask("for file in *.ask; do cat $file 2>>/tmp/refused & done");
    shell.comes_to_see("grep -c denied /tmp/refused", "6");
    world.sh("leasefs approve | grep -c '[0-9].ask' | is 64; leasefs revoke t").ok();
}

#[test]
fn idle_connections_past_the_limit_give_way() {
    let world = World::new();
    capped(&world, "leasefs grant --name t");
    let connect = |_| leasefs_proto::socket::connect(&world.state.join(leasefs_proto::ATTACH_SOCKET)).unwrap();
    let threads = || std::fs::read_dir(format!("/proc/{}/task", world.broker_pid().unwrap())).unwrap().count();
    let mut strangers: Vec<_> = (0..200).map(connect).collect();
    assert_eq!(strangers[0].read(&mut [0]).unwrap(), 0);
    capped(&world, "leasefs run -- true");
    eventually("the oldest to have gone", || (100..145).contains(&threads()));
    std::io::Write::write_all(&mut strangers[199], &(6u32 << 20).to_le_bytes()).unwrap();
    assert_eq!(strangers[199].read(&mut [0]).unwrap(), 0, "a greeting past its limit is hung up on");
}

#[tokio::test]
async fn a_call_past_the_size_limit_is_refused() {
    let world = World::new();
    capped(&world, "leasefs ls");
    let request = GrantRequest { git_config: "x".repeat(9 << 20), ..Default::default() };
    let refusal = BrokerClient::new(world.orchestrator().await).grant(request).await.unwrap_err();
    assert!(refusal.message().contains("limit is: 8388608"), "{refusal}");
}
