//! Taking access back, for a while or for good.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use rustix::process::Signal;

use crate::world::{Mounted, World, eventually, quoted, signal};

/// Holds a descriptor and a dirty mapping of the file `held`, and writes to it in a loop. For each
/// line of input it prints which kinds of access work.
const HOLDER: &str = "
import mmap, os, sys, threading
def works(action):
    if os.fork() == 0:
        try: action(); os._exit(0)
        except OSError: os._exit(1)
    return os.wait()[1] == 0
held = os.open('held', os.O_RDWR)
mapping = mmap.mmap(held, 4096); mapping[0] = ord('M')
def write_on():
    while True:
        try: os.pwrite(held, b'x', 8000)
        except OSError: pass
threading.Thread(target=write_on, daemon=True).start()
tries = dict(read=lambda: os.pread(held, 1, 0), write=lambda: os.pwrite(held, b'x', 9), mapping=lambda: mapping[0],
    open=lambda: os.open('held', os.O_RDONLY), other=lambda: open('other').read())
for _ in sys.stdin: print(*[name for name, action in tries.items() if works(action)], flush=True)";

pub const EVERYTHING: &str = "read write mapping open other";

pub struct Holder(Child, BufReader<ChildStdout>);

impl Holder {
    pub fn files(world: &World) {
        world.sh("head -c 4096 /dev/zero | tee held >other").ok();
    }

    pub fn new(world: &World, _: &Mounted) -> Self {
        let mut command = world.command(&format!("ulimit -c 0; cd $WORLD/mnt; exec python3 -c {}", quoted(HOLDER)));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let mut holder = Self(process, output);
        assert_eq!(holder.what_works(), EVERYTHING);
        holder
    }

    pub fn what_works(&mut self) -> String {
        writeln!(self.0.stdin.as_mut().unwrap()).unwrap();
        (&mut self.1).lines().next().unwrap().unwrap()
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

fn grant_with_lease(world: &World, lease: &str) {
    world.manifest(&format!("lease = '{lease}'"), "write = ['**']");
    world.sh("leasefs grant --name t --manifest $WORLD/m.toml >$WORLD/token").ok();
}

#[test]
fn once_revoke_returns_nothing_works_and_mapped_writes_are_kept() {
    let world = World::new();
    Holder::files(&world);
    let mounted = world.mount();
    let mut holder = Holder::new(&world, &mounted);
    world.sh("leasefs revoke t").ok();
    assert_eq!(holder.what_works(), "");
    world.sh("leasefs renew t").exits(1).says("was revoked");
    world.sh("leasefs commit t --approve; head -c 1 held | is M").ok();
}

#[test]
fn a_lapse_cuts_access_and_a_renewal_brings_it_back() {
    let world = World::new();
    Holder::files(&world);
    grant_with_lease(&world, "4s");
    let mounted = world.mount();
    let mut holder = Holder::new(&world, &mounted);
    eventually("the lease to lapse", || holder.what_works().is_empty());
    world.sh("leasefs ls; leasefs commit t").exits(4).says("lapsed");
    world.sh("leasefs renew t; head -c 1 $WORLD/mnt/held | is M").ok();
    assert_eq!(holder.what_works(), EVERYTHING);
}

#[test]
fn a_lapse_outlasts_the_broker() {
    let world = World::new();
    grant_with_lease(&world, "4s");
    eventually("the lease to lapse", || world.sh("leasefs stop; leasefs ls").ok().contains("lapsed"));
    world.run("--token-file $WORLD/token", "true").exits(125).says("has lapsed");
    world.sh("leasefs renew t; leasefs stop; leasefs run --token-file $WORLD/token -- true").ok();
}

#[test]
fn a_build_that_is_paused_by_lapses_finishes_unharmed() {
    let world = World::new();
    world.sh(r#"for i in {1..30}; do echo "int f$i(void) { return $i; }" >f$i.c; done; echo 'int main(void) { return 0; }' >main.c
        printf 'app: $(patsubst %%.c,%%.o,$(wildcard *.c))\n\tcc -o $@ $^\n' >Makefile"#).ok();
    grant_with_lease(&world, "3s");
    let build = "until test -e stop; do rm -f app *.o; make -sj4; ./app; done";
    let mut command = world.command(&crate::world::run_line("--token-file $WORLD/token", build));
    let mut run = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
    for is_last in [false, true] {
        assert!(said.next().unwrap().contains("paused"));
        eventually("the lease to lapse", || world.sh("leasefs ls").ok().contains("lapsed"));
        world.sh(if is_last { "touch stop; leasefs renew t" } else { "leasefs renew t" }).ok();
        assert_eq!(said.nth(1).unwrap(), "leasefs: resumed");
    }
    while run.try_wait().unwrap().is_none() {
        world.sh("leasefs renew t").ok();
    }
    assert!(run.wait().unwrap().success(), "{:?}", said.collect::<Vec<_>>());
}

#[test]
fn run_renews_its_own_lease_and_a_paused_run_can_be_ended() {
    let world = World::new();
    grant_with_lease(&world, "4s");
    world.inside("sleep 6; touch done").exits(0).never_says("paused");
    grant_with_lease(&world, "3s");
    let mut run = world.command("exec leasefs run --token-file $WORLD/token -- sleep 600 2>/dev/null").spawn().unwrap();
    eventually("the lease to lapse", || world.sh("leasefs ls").ok().contains("lapsed"));
    signal(&run, Signal::TERM);
    assert_eq!(run.wait().unwrap().code(), Some(143));
}

#[test]
fn an_agent_a_workflow_or_everything_can_be_revoked() {
    let world = World::new();
    let broker = world.state.display().to_string();
    world.sh("leasefs revoke --all").exits(1).says("nothing was revoked").says(&broker);
    for (task, agent, workflow) in
        [("a", "coder", "one"), ("b", "coder", "two"), ("c", "tester", "two"), ("d", "tester", "three")]
    {
        world.manifest(&format!("agent = '{agent}'\nworkflow = '{workflow}'"), "read = ['**']");
        world.sh(&format!("leasefs grant --name {task} --manifest $WORLD/m.toml")).ok();
    }
    for (target, active) in [("--agent coder", "c d"), ("--workflow two", "d"), ("--all", "")] {
        world.sh(&format!("leasefs revoke {target}; leasefs stop; leasefs ls | awk '$2 == \"active\" {{ print $1 }}' | xargs | is '{active}'")).exits(0).says(&broker);
    }
    world.sh("leasefs revoke --agent nobody").exits(1);
    world.sh("leasefs revoke a --all").exits(2);
}

#[test]
fn revoking_works_and_lasts_on_a_disk_that_others_have_filled() {
    for before in [":", "leasefs stop"] {
        let script = format!(
            "mkdir $LEASEFS_HOME; mount -t tmpfs -o size=16m,mode=700 none $LEASEFS_HOME; trap 'leasefs stop' EXIT
            leasefs run --name t -- touch f; {before}; cat /dev/zero >$LEASEFS_HOME/filler || true
            leasefs revoke t; leasefs stop; leasefs ls | grep revoked; leasefs discard t"
        );
        World::new()
            .sh(&format!("unshare --mount --propagation slave bash -e -o pipefail -c {}", quoted(&script)))
            .ok();
    }
}

#[test]
fn one_path_is_withdrawn_while_the_others_keep_working() {
    let world = World::new();
    Holder::files(&world);
    let mounted = world.mount();
    let mut holder = Holder::new(&world, &mounted);
    world.sh("leasefs withdraw t held").ok();
    assert_eq!(holder.what_works(), "other");
    world.sh("ls $WORLD/mnt | is other; leasefs allow t held; head -c 1 $WORLD/mnt/held | is M").ok();
    assert_eq!(holder.what_works(), EVERYTHING);
}

#[test]
fn a_withdrawn_folder_is_gone_from_open_files_and_from_history() {
    let world = World::with_repository(
        "mkdir -p d/sub; echo SECRET | tee d/{open,unlinked,sub/edited,sub/plain}; echo 1 >other",
    );
    let mut shell = world.shell();
    shell.ask("git log -p; cat d/* d/*/*; exec 3<d/open 4<d/unlinked 5<d/sub/edited 6<d/sub; rm d/unlinked; echo 2 >>d/sub/edited");
    world.sh("leasefs withdraw t d").ok();
    let said = shell.ask("cat <&3; cat <&4; cat <&5; cat /proc/self/fd/6/{plain,edited}; grep -r . d; git show HEAD:d/open; git log -p; ls; cat other");
    assert!(!said.contains("SECRET") && said.ends_with("other\n1"), "{said}");
    drop(shell);
    world.sh("leasefs stop; leasefs run --name t -- ls | is other; fails 'lies in d' leasefs allow t d/open; leasefs allow t d").ok();
    world.inside("xargs <d/sub/edited | is 'SECRET 2'; git log").ok();
}

#[test]
fn single_paths_are_granted_without_a_remount() {
    let world = World::new();
    world.sh("mkdir src docs; echo 1 | tee src/a docs/a src/x.db .env").ok();
    world.grant("write = ['src']; hide = ['*.db']");
    let mut shell = world.shell();
    shell.ask("ls -AR; cat .env docs/a src/x.db");
    world.sh("leasefs allow t .env src/x.db; cd docs; leasefs allow t --write a").ok();
    assert_eq!(
        shell.ask("echo 2 >docs/a; cat .env src/x.db docs/a | xargs; rm src/x.db 2>&1 | grep -o denied"),
        "1 1 2\ndenied"
    );
    world.sh("leasefs commit t; is 2 <docs/a; fails 'outside' leasefs allow t ../x; fails 'inside the mount' leasefs withdraw t .").ok();
}

#[test]
fn run_can_be_let_to_read_one_hidden_file() {
    let world = World::with_repository("touch a");
    world.sh("echo 1 | tee .env .env.local").ok();
    world
        .run(
            "--read .env",
            "is 1 <.env; test ! -e .env.local; fails denied tee .env; fails denied rm .env; touch new; git log",
        )
        .ok();
}

#[test]
fn a_withdrawal_follows_a_file_that_was_moved_linked_or_unlinked() {
    let world = World::new();
    world.sh("mkdir d; echo SECRET | tee d/x linked unlinked").ok();
    let mut shell = world.shell();
    shell.ask("mv d e; ln linked twin; chmod 600 unlinked; exec 3<unlinked; rm unlinked");
    world.sh("leasefs withdraw t d/x linked unlinked").ok();
    assert!(!shell.ask("cat e/x twin; cat <&3; grep -r . .").contains("SECRET"));
    world.sh("leasefs commit t").exits(4).says("e/x  held").says("twin  held");
}

#[test]
fn allowing_a_folder_leaves_other_rules_in_force() {
    let world = World::new();
    world.sh("mkdir private; touch private/{notes,x.db,.env}").ok();
    world.grant("read = ['**']; hide = ['private', '*.db']");
    world.sh("leasefs allow t private; leasefs run --name t -- ls -A private | is notes").ok();
}

#[test]
fn refused_requests_do_not_count_against_the_rate() {
    let world = World::new();
    world.manifest("lease = '4s'", "read = ['**']; [quota]; operations_per_second = 20");
    world.sh("echo 1 >f; leasefs grant --name t --manifest $WORLD/m.toml").ok();
    let _mounted = world.mount();
    eventually("the lease to lapse", || world.sh("leasefs ls").ok().contains("lapsed"));
    world.sh("for i in {1..2000}; do test ! -e $WORLD/mnt/$i; done; leasefs renew t; is 1 <$WORLD/mnt/f").ok();
}

#[test]
fn a_freeze_cuts_access_until_a_thaw_and_harms_no_command() {
    let world = World::new();
    Holder::files(&world);
    let mounted = world.mount();
    let mut holder = Holder::new(&world, &mounted);
    world.sh("leasefs freeze t; leasefs renew t").ok();
    assert_eq!(holder.what_works(), "");
    world.sh("leasefs thaw t; fails 'nothing was thawed' leasefs thaw t").ok();
    assert_eq!(holder.what_works(), EVERYTHING);
    drop((holder, mounted));

    let mut shell = world.shell();
    shell.ask("(set -e; until test -e /tmp/stop; do cat other >copy; done) &");
    world.sh("for i in 1 2 3; do leasefs freeze t; leasefs thaw t; done").ok();
    assert_eq!(shell.ask("touch /tmp/stop; wait $!; echo $?"), "0");
    drop(shell);
    world.sh("leasefs freeze t; leasefs stop; leasefs run --name t -- true").exits(125).says("is frozen");
}

#[test]
fn a_damaged_task_keeps_no_other_from_being_revoked() {
    let world = World::new();
    world.sh("leasefs grant --name a; leasefs grant --name b >../b; leasefs delegate --token-file ../b --name sub >../sub
        leasefs run --token-file ../sub -- true; leasefs stop
        sqlite3 $LEASEFS_HOME/state.db \"update tasks set token = 'x' where name != 'b'\"
        fails 'task a' leasefs revoke --all; leasefs show b | grep revoked")
        .ok();
}

#[test]
fn a_damaged_task_is_listed_and_can_be_discarded() {
    let world = World::new();
    world
        .sh("for name in a b held; do leasefs grant --name $name >../$name; done; leasefs quarantine held
        leasefs delegate --token-file ../a --name sub >../sub; leasefs run --token-file ../sub -- touch work
        leasefs run --token-file ../b -- touch work; leasefs stop
        sqlite3 $LEASEFS_HOME/state.db \"update tasks set token = 'x' where name in ('a', 'held')\"
        leasefs ls | awk 'NR > 1 { print $1, $2 }' | xargs | is 'a damaged b active held damaged a.sub damaged'
        leasefs clean; fails 'leasefs discard a' leasefs diff a; fails 'leasefs discard a' leasefs discard a.sub
        fails quarantined leasefs discard held; leasefs discard held --quarantined; leasefs discard a
        leasefs ls | awk 'NR > 1 { print $1, $2 }' | xargs | is 'b active a.sub revoked'
        ls $LEASEFS_HOME/tasks | grep -vc lock | is 2; leasefs diff a.sub --name-status | grep work
        fails 'no task named a' leasefs run --token-file ../sub -- true; leasefs audit verify")
        .ok();
}
