//! The user goes on working while a task runs.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use crate::world::{World, quoted, while_repeating};

const VIEW: &str = "find . -name .git -prune -o -type l -printf '%p>%l\\n' -o -type f -perm /100 -printf '%p*\\n' -o -type f -exec grep -H '' {} + | sort | xargs";

fn follows_the_host(world: &World) {
    world
        .sh("git init -q; mkdir d; echo 1 | tee a b d/c; git add .; git commit -qm one; git checkout -qb other
        git mv d e; echo other | tee a .npmrc; git add .; git commit -qm two; git checkout -q main")
        .ok();
    let mut shell = world.shell();
    shell.ask("cat new d/new; ls -lR");
    let edits = [
        "echo 2 >a",
        "echo a longer line >a",
        "echo 3 >>b",
        "echo saved >tmp; mv tmp a",
        "echo new | tee new d/new",
        "rm new; chmod +x b",
        "ln -s a new",
        "ln -sf b new",
        "rm -r d; mkdir d; echo again >d/c",
        "echo watched >d/c",
        "mv d moved; mkdir -p d/deep; echo x >d/deep/y",
        "rm -r d; echo file >d",
        "git reset -q --hard; git clean -qfd",
        "git checkout -q other",
        "git checkout -q main",
    ];
    for edit in edits {
        let expected = world.sh(&format!("({edit}) >/dev/null; {VIEW}")).ok();
        shell.comes_to_see(VIEW, expected.trim_end());
    }
    world.sh("echo SECRET >.env; echo done >a").ok();
    shell.comes_to_see("cat a; test -e .env || echo hidden", "done\nhidden");
    assert_eq!(world.changes(), "");
}

#[test]
fn untouched_files_follow_the_host() {
    follows_the_host(&World::new());
}

#[test]
fn they_follow_it_when_the_users_watches_are_used_up() {
    let world = World::of(Some(40_007));
    let hog = "
import ctypes, os, sys
libc = ctypes.CDLL(None, use_errno=True)
names = [b'%d' % number for number in range(20000)]
for name in names: open(name, 'w').close()
while (queue := libc.inotify_init()) >= 0 and all(libc.inotify_add_watch(queue, name, 2) >= 0 for name in names): pass
print(os.strerror(ctypes.get_errno()), flush=True); sys.stdin.read()";
    let mut hog = world.command(&format!("mkdir $WORLD/hog; cd $WORLD/hog; python3 -c {}", quoted(hog)));
    let mut hog = hog.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let said = BufReader::new(hog.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(["No space left on device", "Too many open files"].contains(&said.as_str()), "{said}");
    follows_the_host(&world);
    assert!(hog.wait().unwrap().success());
}

#[test]
fn a_reader_gets_the_old_file_or_the_new_one() {
    let world = World::new();
    let versions = [vec![b'a'; 100], vec![b'b'; 50_000], vec![b'c'; 3000]];
    std::fs::write(world.project.join("f"), &versions[0]).unwrap();
    let mounted = world.mount();
    std::thread::scope(|scope| {
        let saver = scope.spawn(|| {
            for version in versions.iter().cycle().take(3000) {
                std::fs::write(world.root().join("tmp"), version).unwrap();
                std::fs::rename(world.root().join("tmp"), world.project.join("f")).unwrap();
            }
        });
        while !saver.is_finished() {
            // As git and node do, it asks for the size and then reads just that much.
            let file = std::fs::File::open(mounted.at.join("f")).unwrap();
            let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
            std::io::Read::read_exact(&mut &file, &mut bytes).unwrap();
            assert!(versions.contains(&bytes), "{} bytes of {:?}", bytes.len(), bytes[0] as char);
        }
    });
}

#[test]
fn a_task_goes_on_while_the_host_is_busy_in_the_root() {
    let world = World::new();
    world.sh("mkdir d").ok();
    let scratch = world.project.join("scratch");
    let churn = || std::fs::write(&scratch, "").and_then(|()| std::fs::remove_file(&scratch)).unwrap();
    let runs = "for i in {1..80}; do leasefs run --name t -- sh -c 'echo $0 >>d/f' $i; done";
    while_repeating(Duration::from_micros(50), churn, || world.sh(runs).ok());
    assert_eq!(world.inside("wc -l <d/f").ok(), "80\n");
}

#[test]
fn what_the_task_touched_no_longer_follows() {
    let world = World::with_repository("mkdir d; echo 1 | tee edited gone d/moved log");
    let mut shell = world.shell();
    shell.ask("echo task >>edited; rm gone; mv d e; echo task >both; exec 3<log; read -u3");
    world.sh("echo host | tee edited gone d/moved both; echo 2 >>log").ok();
    shell.comes_to_see("tail -1 log", "2");
    assert_eq!(shell.ask("ls | xargs; cat edited e/moved both - <&3 | xargs"), "both e edited log\n1 task 1 task 2");
    shell.ask("rm both");
    shell.comes_to_see("cat both", "host");
}

#[test]
fn a_folder_swapped_for_a_symlink_leads_nowhere() {
    let world = World::new();
    world.sh("mkdir d $WORLD/outside; echo 1 >d/f; echo SECRET | tee $WORLD/outside/{f,g}").ok();
    let mut shell = world.shell();
    shell.ask("cd d; ls");
    world.sh("mv d old; ln -s $WORLD/outside d").ok();
    assert!(!shell.ask("cat f g ../d/f").contains("SECRET"));
}
