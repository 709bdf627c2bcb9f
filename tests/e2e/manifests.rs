//! The commands that explain, draft and check rules, and what the agent is told of them.

use crate::world::World;

const RULES: &str = "read = ['**', '!plans']; write = ['src', '!src/gen', 'vault', '!**/vault', '!{x.db,y}']; scratch = ['target']; review = ['Cargo.toml']; ask = ['data']; hide = ['*.db', 'vault']";

fn project() -> World {
    let world = World::with_repository(
        "mkdir -p src/gen plans vault; touch src/{a,gen/b} plans/p vault/v data top Cargo.toml; echo '*.log' >.gitignore",
    );
    world.sh("touch .env x.db").ok();
    world.grant(RULES);
    world
}

#[test]
fn why_names_the_rule_its_line_and_the_edit() {
    let world = project();
    let cases = [
        ("src/a", "modify  allowed   write src (", "m.toml:6)"),
        ("src/gen/b", "modify  refused   write !src/gen (", "m.toml:6); remove \"!src/gen\" from `write`"),
        ("top", "delete  refused   no rule grants it", "add \"top\" to `write`"),
        ("x.db", "read    hidden    hide *.db (", "m.toml:10); add \"x.db\" to `unhide`"),
        (".env", "read    hidden    built-in .env", "add \".env\" to `read`"),
        ("plans/p", "read    hidden    read !plans (", "m.toml:5)"),
        ("data", "read    asks      ask data (", "m.toml:9)"),
        ("target/x", "commit  left out  scratch target (", "m.toml:7)"),
        ("Cargo.toml", "commit  held      review Cargo.toml (", "m.toml:8)"),
        ("src/a.log", "commit  left out  ignored by git", "name it"),
        ("src/.envrc", "commit  held      built-in .envrc", "add \"src/.envrc\" to `write`"),
    ];
    for (path, decision, more) in cases {
        let said = world.sh(&format!("leasefs why {path}")).ok();
        assert!(said.lines().any(|line| line.contains(decision) && line.contains(more)), "{path}:\n{said}");
    }
    world.sh("leasefs why t top --json; leasefs why t ../x").exits(1).says("\"verdict\": \"refused\"").says("outside");
}

#[test]
fn refusals_are_summed_up_and_the_agent_learns_no_hidden_name() {
    let world = project();
    let ran = world.inside("for i in 1 2; do rm top; cat .env x.db plans/p; touch src/y.db; done 2>/dev/null || :; fails '' tee $LEASEFS_RIGHTS; cat $LEASEFS_RIGHTS");
    let ran =
        ran.exits(0).says("  delete top (no rule grants it)\n  find .env (built-in .env)\n  find x.db (hide *.db)\n");
    assert_eq!(ran.stderr.matches("delete top").count(), 1);
    let rights = ran.stdout;
    assert!(
        rights.contains(r#"write = ["src", "!src/gen"]"#) && rights.contains("/top: no rule lets the task change it"),
        "{rights}"
    );
    assert!(["plans", "vault", ".db", ".env"].iter().all(|name| !rights.contains(name)), "{rights}");

    let mut shell = world.shell();
    shell.ask("rm src/gen/b");
    world.sh("leasefs withdraw t src/gen; leasefs allow t --write top").ok();
    let rights = shell.ask("cat $LEASEFS_RIGHTS");
    assert!(rights.contains("top/") && !rights.contains("gen"), "{rights}");
}

#[test]
fn init_fits_the_project() {
    let world = World::with_repository(
        "mkdir src 'my [docs]' target; touch Cargo.toml src/lib.rs README.md Jenkinsfile tls.key; echo tls.key >.gitignore",
    );
    world.sh("leasefs init; fails exists leasefs init; leasefs check 2>&1 | is 'leasefs.toml can be granted.'; test $(wc -l <leasefs.toml) -lt 20").ok();
    world.run("--name t --manifest leasefs.toml", "test ! -e tls.key; echo 1 >src/lib.rs; touch 'my [docs]/a' target/x; echo 1 | tee README.md Cargo.{toml,lock} leasefs.toml")
        .exits(0).says("left out, scratch: target").says("Cargo.toml  held").says("leasefs.toml  held").says("A Cargo.lock\n");
}

#[test]
fn a_proposed_manifest_lets_the_same_work_run_and_no_more() {
    let world = World::with_repository(
        "mkdir src lib other .husky; echo 1 | tee src/{1..9} lib/{'a*',b} other/c .husky/hook; echo out >.gitignore",
    );
    let work = "cat src/* 'lib/a*'; sed -i s/1/2/ src/1; mkdir -p out tmp/x; touch out/o tmp/x/y; rm -r tmp; echo 2 >.husky/hook";
    world.inside(work).ok();
    let proposed = world.sh("leasefs propose | tee $WORLD/least.toml").ok();
    let rules = "read = [\"lib/a\\\\*\", \"src\"]\nwrite = [\"src/1\"]\nreview = [\".husky/hook\"]\nscratch = [\"out\", \"tmp\"]\n";
    assert!(proposed.ends_with(rules), "{proposed}");
    world
        .run(
            "--name again --manifest $WORLD/least.toml",
            &format!("{work}; test ! -e other -a ! -e lib/b; fails denied tee src/2"),
        )
        .ok();
}

#[test]
fn manifests_as_people_type_them_read_like_the_clean_one() {
    let world = World::new();
    world.sh("mkdir -p ~/p/src ~/p/'my café'; touch ~/p/top").ok();
    let clean = format!(
        "version = 1\nexpires = '90m'\n[[mount]]\nstore = '{}/p'\nread = ['**']\nwrite = ['src', 'my café']\n[quota]\nbytes = 2000000000\n",
        world.home.display()
    );
    let typed = [
        clean.clone(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace("'src'", "'./src/'").replace("90m", "1h30m").replace("2000000000", "'2GB'"),
        clean
            .replace(&world.home.display().to_string(), "~")
            .replace("90m", "1h 30min")
            .replace("2000000000", "'2 gb'"),
    ];
    let try_it = |text: &str| {
        std::fs::write(world.root().join("m.toml"), text).unwrap();
        world.sh("leasefs run --name t --manifest $WORLD/m.toml -- sh -c 'touch src/a \"my café/b\"; ! rm top' 2>/dev/null || leasefs check $WORLD/m.toml
            leasefs show t | grep -o -e '(in 89m)' -e 'of [0-9.]* GiB'; leasefs diff t --name-status; leasefs discard t")
    };
    for text in typed {
        assert_eq!(try_it(&text).ok(), "(in 89m)\nof 1.9 GiB\nA\t\"my caf\\303\\251/b\"\nA\tsrc/a\n", "{text}");
    }
    try_it(&clean.replace('é', "e\u{301}"))
        .exits(1)
        .says("m.toml:6:17")
        .says("another Unicode form")
        .says(r"my caf\U000000E9");
    std::fs::write(world.root().join("m.toml"), clean.replace("'src'", "'Src', 'tests'")).unwrap();
    world
        .sh("leasefs check $WORLD/m.toml")
        .exits(0)
        .says("did you mean \"src\"?")
        .says("\"tests\" in `write` names nothing");
}

#[test]
fn a_proposal_names_no_folder_that_holds_more() {
    let world = World::with_repository("mkdir src; echo 1 | tee src/{{1..9},hidden,taken}");
    world.grant("write = ['**']; hide = ['hidden']");
    world.inside("cat src/*; echo 2 >src/taken").ok();
    world.sh("leasefs withdraw t src/taken; leasefs propose >$WORLD/least.toml").ok();
    world.run("--manifest $WORLD/least.toml", "ls src | xargs | is '1 2 3 4 5 6 7 8 9'").ok();
}

#[test]
fn a_draft_gives_back_nothing_that_was_kept_from_a_task() {
    let world = World::with_repository(
        "echo data >.gitignore; touch rustfmt.toml; mkdir data; echo SECRET | tee data/{a.db,b}",
    );
    world.grant("write = ['**']; hide = ['*.db']");
    world
        .sh("leasefs withdraw t data/b; leasefs run --name t -- touch data/out; leasefs propose t >../least.toml")
        .ok();
    world.run("--manifest ../least.toml", "touch data/out; ls data | is out").ok();
    world.sh("leasefs init agent.toml; grep -e '--manifest agent.toml' agent.toml").ok();
    world.run("--manifest agent.toml --commit", "echo >>agent.toml").exits(4);
}
