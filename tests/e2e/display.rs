//! What a person reads cannot be forged or drowned by the task.

use leasefs_schema::text::is_deceptive;

use crate::terminal::Terminal;
use crate::world::World;

const HOSTILE: &str = r"$'\e]0;x\a\r\u202e\u009b'";

#[test]
fn control_characters_are_shown_as_escapes() {
    let world = World::with_repository("echo '*.log' >.gitignore");
    let script = format!(
        "echo a{HOSTILE} | tee name{HOSTILE} $'two\\n  D lines' {HOSTILE}.log >/dev/null; git add .; git commit -qm m{HOSTILE}"
    );
    let mut shown = world.inside(&script).exits(0).stderr;
    for command in [
        "show t",
        "show t --json",
        "diff t --stat",
        "diff t --name-status",
        "diff t --json",
        &format!("commit t no{HOSTILE}"),
    ] {
        let ran = world.sh(&format!("leasefs {command}"));
        shown += &(ran.stdout + &ran.stderr);
    }
    let mut terminal = Terminal::new(&world);
    shown += &terminal.types("PAGER= NO_COLOR=1 leasefs diff t\n").until("digest").replace("\r\n", "\n");
    shown += &world.sh("leasefs commit t; leasefs discard t 2>&1").ok();
    assert!(shown.chars().all(|c| !is_deceptive(c) || c == '\n' || c == '\t'), "{shown:?}");
    assert!(shown.contains(r"+a\u{1b}]0;x\u{7}\r\u{202e}\u{9b}") && !shown.contains("\n  D lines"), "{shown}");
}

#[test]
fn a_summary_never_drops_a_deletion() {
    let world = World::with_repository("touch {1..60} zz-{1..30}; echo '*.log' >.gitignore; touch zz.log");
    let summary =
        world.inside("echo x | tee {1..60} {1..9}.log; rm zz*").exits(0).says("and 40 more").says("zz.log").stderr;
    assert!((1..=30).all(|number| summary.contains(&format!("D zz-{number}\n"))), "{summary}");
}

#[test]
fn stat_counts_lines() {
    let world = World::with_repository("seq 5 >a; echo 1 >gone");
    world.inside("sed -i s/2/x/ a; rm gone; printf '\\0' >binary").ok();
    let expected = " a      | 2 +-\n binary | Bin\n gone   | 1 -\n 3 files changed, 1 insertion(+), 2 deletions(-)\n";
    assert_eq!(world.sh("leasefs diff t --stat").ok(), expected);
}
