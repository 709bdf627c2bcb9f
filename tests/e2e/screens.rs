//! `review`, `watch` and the other things that need a screen, driven through tmux.

use crate::world::{World, eventually, quoted};

struct Screen<'a>(&'a World);

impl<'a> Screen<'a> {
    fn open(world: &'a World, (columns, rows): (u16, u16), command: &str) -> Self {
        let (screen, line) = (Self(world), quoted(&format!("{command}; echo exit=$?; sleep 600")));
        screen.tmux(&format!("-f /dev/null -u new-session -d -x {columns} -y {rows} bash -c {line}"));
        screen
    }

    fn tmux(&self, arguments: &str) -> String {
        self.0.sh(&format!("tmux -S $WORLD/tmux {arguments}")).ok()
    }

    fn press(&self, keys: &str) -> &Self {
        self.tmux(&format!("send-keys {keys}"));
        self
    }

    fn text(&self) -> String {
        self.tmux("capture-pane -p")
    }

    #[track_caller]
    fn shows(&self, text: &str) -> &Self {
        eventually(&format!("the screen to show {text:?}"), || self.text().contains(text));
        self
    }
}

impl Drop for Screen<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- on the screen\n{}", self.text());
        }
        self.tmux("kill-server");
        eventually("tmux to end", || std::os::unix::net::UnixStream::connect(self.0.root().join("tmux")).is_err());
    }
}

fn reviewed() -> World {
    let world = World::with_repository("mkdir src; seq 200 >src/long; seq 5 >old; echo 1 >z");
    world.grant("write = ['**']; scratch = ['target']; review = ['z']");
    world.inside("sed -i 's/0$/zero/' src/long; mv old src/new; echo 6 >>src/new; echo 2 >z; mkdir target; touch target/{1..50} junk").ok();
    world
}

#[test]
fn review_shows_a_tree_and_commits_approves_and_discards_what_is_picked() {
    for size in [(80, 24), (200, 60)] {
        let world = reviewed();
        let screen = Screen::open(&world, size, "leasefs review");
        let text = screen.shows("+2").shows("q quit").text();
        let rows: Vec<String> = text
            .lines()
            .skip(2)
            .take(7)
            .map(|line| line.split('│').nth(1).unwrap().split_whitespace().collect::<Vec<_>>().join(" "))
            .collect();
        assert_eq!(
            rows[..6],
            ["M z +1 -1", "held: under review", "A junk +0 -0", "▾ src/ 2", "M long +20 -20", "R new ← old +1 -0"],
            "{text}"
        );
        assert!(
            rows[6].starts_with("left out, scratch: target") && screen.tmux("capture-pane -pe").contains("m+2"),
            "{text}"
        );
        screen
            .press("c")
            .shows("1 held")
            .press("j j j")
            .shows("+1zero")
            .press("NPage NPage NPage NPage NPage NPage NPage NPage NPage")
            .shows("+20zero");
        screen.press("j").shows("renamed from old").press("k k Enter").shows("▸ src/");
        screen.press("Space c").shows("Commit the 2 changes picked?").press("y").shows("Committed 3 changes");
        world.sh("git status -s | xargs | is 'D old M src/long ?? src/new'").ok();
        screen.press("g j Space d").shows("Discard the 1 change picked?").press("y").shows("takes it back");
        screen.press("a").shows("1 of them held").press("y").shows("Committed 1 change").shows("exit=0");
        world.sh("is 2 <z; test ! -e junk").ok();
    }
}

#[test]
fn review_commits_only_the_digest_that_it_shows() {
    for keys in ["a", "j Space c", "d"] {
        let world = reviewed();
        let screen = Screen::open(&world, (80, 24), "leasefs review t");
        screen.shows("+2");
        world.inside("echo unseen | tee -a junk src/new").ok();
        assert!(!screen.press("j j j j").shows("renamed from").text().contains("unseen"));
        screen.press("g").press(keys).shows("[y/N]").press("y").shows("no longer those that were shown");
        world.sh("git status -s | is ''").ok();
        screen.press("G k").shows("+unseen").press("q").shows("exit=0");
    }
    reviewed().sh("leasefs review").exits(1).says("needs a terminal");
}

#[test]
fn review_puts_a_conflict_first_and_merges_it_from_the_end_of_a_run() {
    let world = World::with_repository("seq 9 >z");
    world.inside("touch a; sed -i s/9/task/ z").ok();
    world.sh("sed -i s/1/host/ z").ok();
    let screen = Screen::open(&world, (80, 24), "leasefs run --name t -- true");
    screen.shows("discard? [k]").press("r Enter").shows("q quit").shows("conflict: changed on the host too");
    screen.press("c y").shows("m merges").press("m y").shows("takes it back").press("c y").shows("exit=0");
    world.sh("xargs <z | is 'host 2 3 4 5 6 7 8 task'").ok();
}

#[test]
fn no_name_or_content_alters_what_a_reviewer_sees() {
    let world = World::with_repository("touch a");
    world.grant("read = ['**']; write = ['**', '!ro*']; ask = ['ask*']");
    let trick = r"$'\e[2J\e]2;owned\a\r\e[8m\u202e'";
    world.sh(&format!("touch ask{trick}")).ok();
    let mut shell = world.shell();
    shell.ask(&format!("printf '%s\\n%300s\\n' shown{trick}end far >name{trick}; touch ro{trick}; cat ask* &"));
    for (command, shown) in
        [("review", &[r"+shown\u{1b}[2J", r"name\033[2J", "end", "far"][..]), ("watch", &[r"ask\033[2J", r"ro\033[2J"])]
    {
        let screen = Screen::open(&world, (80, 24), &format!("leasefs {command}"));
        let text = screen.shows("q quit").text();
        let joined: String =
            text.lines().map(|line| line.rsplit('│').nth(1).unwrap_or(line).trim_start_matches('↪')).collect();
        assert!(shown.iter().all(|part| joined.contains(part) || text.contains(part)), "{text}");
        assert!(
            !screen.tmux("capture-pane -pe").contains(['\u{202e}'])
                && !screen.tmux("display -p '#{pane_title}'").contains("owned")
        );
        assert!(text.lines().filter(|line| line.starts_with('│')).all(|line| line.ends_with('│')), "{text}");
    }
    world.sh("leasefs revoke t").ok();
}

#[test]
fn watch_follows_tasks_and_answers_with_one_key() {
    for size in [(80, 24), (160, 50)] {
        let world = World::with_repository("echo SECRET >private; touch top");
        world
            .manifest("lease = '10m'", "read = ['**']; review = ['held']; ask = ['private']; [quota]; bytes = '6 MiB'");
        let mut shell = world.shell_with("--name t --manifest $WORLD/m.toml");
        let screen = Screen::open(&world, size, "leasefs watch");
        shell.ask("head -c 3000K /dev/zero >held; rm top");
        screen.shows("mounted").shows("0:09:").shows("███░░░ 2.9 MiB").shows("t delete top (no rule grants it)");
        for (key, outcome) in [("n", "denied"), ("y", "SECRET")] {
            shell.ask("cat private >/tmp/read 2>&1 &");
            screen.press("?").shows("t wants to open").shows("y yes").press(key);
            assert!(shell.ask("wait; cat /tmp/read").contains(outcome));
            screen.press("?").shows("t thaw");
        }
        world.sh("leasefs commit t").exits(4);
        screen.shows("t wants to commit").shows("y approve").press("Enter").shows("held: under review").press("q");
        screen.shows("y approve").press("y").shows("Approved");
        world.sh("leasefs commit t").ok();
        screen
            .press("?")
            .shows("t thaw")
            .press("f")
            .shows("frozen")
            .press("t")
            .shows("Thawed")
            .press("x")
            .shows("for good?")
            .press("y")
            .shows("Revoked");
        assert_eq!(shell.exit_code(), Some(125));
        screen.press("q").shows("exit=0");
    }
}

#[test]
fn a_long_diff_is_paged_and_a_long_commit_has_a_bar() {
    let world = World::new();
    world.configure("check = ['sh', '-c', 'until test -e $LEASEFS_HOME/go; do sleep 0.01; done']");
    world.inside("seq 1000000 >long").ok();
    let screen = Screen::open(&world, (80, 24), "PAGER='head -3; echo paged' leasefs diff; leasefs commit t");
    screen.shows("paged").shows("checking the changes");
    world.sh("touch $LEASEFS_HOME/go").ok();
    assert!(!screen.shows("exit=0").text().contains("checking"));
}

#[test]
fn the_small_comforts_work() {
    let world = World::new();
    let said = world.run("", "seq 100000 >f").exits(0).stderr;
    assert!(said.split([' ', ':']).nth(1).unwrap().chars().all(|c| c.is_ascii_lowercase() || c == '-'), "{said}");
    assert_eq!(world.sh("leasefs diff 2>&1 >/dev/null | wc -l | is 2; { leasefs diff || :; } 2>$WORLD/said | head -1; wc -l <$WORLD/said").ok(), "diff --git a/f b/f\n1\n");
    world.sh("cd /; leasefs show").exits(1).says("this folder has no task");
    world.sh("export LEASEFS_HOME=/proc/none; leasefs man man; grep -q rollback man/leasefs-rollback.1; leasefs help run | grep Examples
        . <(leasefs completions bash); COMP_WORDS=(leasefs roll); COMP_CWORD=1; _leasefs leasefs roll leasefs; echo $COMPREPLY | is rollback").ok();
}

#[test]
fn review_picks_a_folder_with_the_file_that_it_replaces() {
    let world = World::with_repository("touch a");
    world.inside("rm a; mkdir a; touch a/x a/y z").ok();
    Screen::open(&world, (80, 24), "leasefs review").shows("q quit").press("Space c").shows("the 3 changes picked");
}
