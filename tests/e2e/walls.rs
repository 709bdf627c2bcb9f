//! System calls, programs, processes and memory in a sandbox, and `doctor`.

use serde_json::Value;

use crate::internet::Internet;
use crate::world::{World, eventually, quoted, run_line};

const CALLS: &str = r#"
import ctypes, errno, fcntl, os, socket, termios, threading
libc = ctypes.CDLL(None, use_errno=True)
def refused(name, *args, code=errno.EPERM):
    assert getattr(libc, name)(*args) == -1 and ctypes.get_errno() == code, (name, args, ctypes.get_errno())
refused("ptrace", 0, 0, 0, 0); refused("mount", b"x", b"/tmp", b"tmpfs", 0, 0); refused("unshare", 0x10000000)
refused("pivot_root", b"/", b"/"); refused("init_module", 0, 0, 0); refused("setns", 0, 0)
for number in (321, 298, 246): refused("syscall", number, 0, 0, 0, 0, 0)
refused("syscall", 56, 0x10000011, 0, 0, 0, 0)
for number in (435, 425, 0x40000065): refused("syscall", number, 0, 0, code=errno.ENOSYS)
for family, kind in ((2, 3), (10, 3 | 0o2000000), (17, 2), (40, 1)): refused("socket", family, kind, 0)
for request in (termios.TIOCSTI, 1 << 32 | termios.TIOCSTI): refused("ioctl", 0, ctypes.c_ulong(request), b"x")
thread = threading.Thread(target=socket.if_nameindex); thread.start(); thread.join()
"#;

#[test]
fn dangerous_calls_are_refused_and_recorded() {
    for world in [World::new(), World::of(Some(40_004))] {
        std::fs::write(world.project.join("calls.py"), CALLS).unwrap();
        world.inside("python3 calls.py").exits(0).says("call ptrace (the system-call filter)");
        let audit = world.sh("leasefs audit --kind refusal").ok();
        for call in "mount unshare pivot_root init_module bpf perf_event_open kexec_load clone socket ioctl".split(' ')
        {
            assert!(audit.contains(&format!("call {call} ")), "{call}: {audit}");
        }
    }
}

#[test]
fn a_users_own_profile_replaces_the_filter() {
    let world = World::new();
    world.sh(r#"echo '{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat", "unheard_of"], "action": "SCMP_ACT_ERRNO", "errnoRet": 31},
            {"names": ["uname"], "action": "SCMP_ACT_ERRNO", "includes": {"caps": ["CAP_SYS_ADMIN"]}},
            {"names": ["kill"], "action": "SCMP_ACT_KILL", "args": [{"index": 1, "value": 10, "op": "SCMP_CMP_EQ"}]}]}' >$WORLD/own.json
        echo '{"defaultAction": "SCMP_ACT_NOTIFY"}' >$WORLD/odd.json; fails 'odd.json as a seccomp profile' leasefs run --seccomp $WORLD/odd.json -- true
        echo '{"defaultAction": "SCMP_ACT_ERRNO"}' >$WORLD/none.json; fails '' timeout -s KILL 20 leasefs run --seccomp $WORLD/none.json -- true
        leasefs audit | grep -c 'call .*filter'"#).ok();
    world.run("--seccomp $WORLD/own.json", "fails 'Too many links' mkdir d; uname; unshare -U true; kill -0 $$; sh -c 'kill -USR1 $$' || test $? = 159")
        .exits(0).says("call mkdir");
}

#[test]
fn only_listed_programs_start_and_listed_variables_pass() {
    let world = World::new();
    world.sh("mkdir tools; cp /bin/true tools/yes; cp /bin/true beside").ok();
    world.grant("write = ['**']; [sandbox]; programs = ['bash', 'cat', './tools']; env = ['WANTED']");
    let script = "echo $WANTED$OTHER | is 1; tools/yes; fails denied ./beside; fails denied ls; cat /bin/ls >/tmp/ls; fails '' /tmp/ls";
    let line = crate::world::run_line("--name t", script);
    world
        .sh(&format!("export WANTED=1 OTHER=2; {line}"))
        .exits(0)
        .says("start /usr/bin/ls (it is not in `programs`)")
        .never_says("bin/cat");
    world.sh("leasefs run --name t -- ls").exits(126);
}

#[test]
fn processes_and_memory_are_limited() {
    let world = World::of(Some(40_004));
    world.grant("write = ['**']; [sandbox]; processes = 20; memory = '100 MiB'");
    let forks = "import os, signal\nfor n in range(99):\n try: os.fork() or signal.pause()\n except OSError: break\nassert 15 < n < 21, n";
    world.sh(&format!("leasefs run --name t -- python3 -c '{forks}'")).ok();
    let shares = "import os, subprocess, time\na = b\"x\" * (60 << 20)\nfor n in range(3): os.fork() or os._exit(time.sleep(.5) or 0)\n\
        for n in range(500): subprocess.run([\"true\"], check=True)";
    world.sh(&format!("leasefs run --name t -- python3 -c '{shares}'")).exits(0).never_says("killed");
    world.inside("fails space dd if=/dev/zero of=/tmp/big bs=1M count=101; python3 -c 'import time; a = b\"x\" * (200 << 20); time.sleep(60)' || test $? = 137")
        .exits(0).says("python3 (killed, since `memory` is used up)");
}

/// Runs its arguments under a filter that answers for Landlock as a kernel without it would.
const WITHOUT_LANDLOCK: &str = "import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50026), (6, 0, 0, 0x7fff0000)]
program = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack('HP', len(steps), ctypes.addressof(program))) == 0
os.execvp(sys.argv[1], sys.argv[1:])";

#[test]
fn a_host_socket_in_a_system_folder_is_out_of_reach() {
    let internet = Internet::new();
    let world = &internet.world;
    world.sh("mount -t tmpfs none /opt; mkdir /opt/{plain,'a b'}; mount -t tmpfs none '/opt/a b'; cd /opt; for d in . *; do mkfifo -m 666 \"$d/p\"; echo 1 >\"$d/f\"; done").ok();
    let listen = "import socket, os, signal; os.umask(0); os.chdir('/opt'); held = []
for d in '.', 'plain', 'a b': s = socket.socket(1); s.bind(d + '/s'); s.listen(); held += [s, os.open(d + '/p', os.O_RDWR)]
open('ready', 'w'); signal.pause()";
    let mut server = world.command(&format!("exec python3 -c {}", quoted(listen))).spawn().unwrap();
    eventually("the sockets", || world.sh("test -e /opt/ready").code == 0);
    let tries = r#"for d in /opt /opt/plain '/opt/a b'; do is 1 <"$d/f"; fails '' tee "$d/f"; fails '' dd if=/dev/zero count=1 oflag=nonblock conv=nocreat of="$d/p"
            fails Error python3 -c 'import socket, sys; socket.socket(1).connect(sys.argv[1])' "$d/s"; done; fails '' touch /etc/x /opt/x; git --version; whoami
        python3 -c 'import socket as s; a = s.socket(1); a.bind("own"); a.listen(); s.socket(1).connect("own")'"#;
    let without = run_line("", tries).replacen("exec", &format!("python3 -c {}", quoted(WITHOUT_LANDLOCK)), 1);
    let ran = [world.run("", tries), world.sh(&without)];
    server.kill().and_then(|()| server.wait()).unwrap();
    ran.into_iter().for_each(|ran| drop(ran.ok()));
}

#[test]
fn each_probe_of_the_doctors_notices_a_missing_wall() {
    let world = World::new();
    world.sh("leasefs doctor | grep -c '^ok.*cannot' | is 5; leasefs ls --json | is []").ok();
    assert_eq!(failures(&World::of(Some(40_004)), "leasefs doctor"), [""; 0]);
    world.sh(r#"echo '{"defaultAction": "SCMP_ACT_ALLOW"}' >$WORLD/open.json"#).ok();
    assert_eq!(failures(&world, "leasefs doctor --seccomp $WORLD/open.json"), ["cannot trace a neighbour process"]);
    let mut closed = World::of(Some(40_004));
    closed.env.push(("FUSE_MODE".into(), "600".into()));
    closed.sh("leasefs doctor").exits(1).says("FAILED a task is granted and its sandbox starts").says("/dev/fuse");

    // With no wall at all, in namespaces that keep the probes from the real host.
    let internet = Internet::new();
    internet.world.sh("mkdir $WORLD/etc; cp /etc/{hosts,nsswitch.conf} $WORLD/etc; mount --bind $WORLD/etc /etc; mount -t tmpfs none /run
        mkdir -p /run/secrets/kubernetes.io/serviceaccount; echo planted >/run/secrets/kubernetes.io/serviceaccount/token").ok();
    assert_eq!(failures(&internet.world, "leasefs doctor --here").len(), 5);
}

fn failures(world: &World, command: &str) -> Vec<String> {
    let ran = world.sh(&format!("{command} --json"));
    let checks: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap();
    let failed: Vec<_> = checks
        .iter()
        .filter(|check| check["ok"] != true)
        .map(|check| check["check"].as_str().unwrap().into())
        .collect();
    ran.exits(i32::from(!failed.is_empty()));
    failed
}
