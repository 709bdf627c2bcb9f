//! Git inside a task, and the way back for its commits.

use crate::world::World;

const EVERYDAY: &str = "
    git status --short | is ''; git log --format=%s | tail -1 | is first
    echo task >>a; git stash -q; git stash pop -q; git commit -qam one; git log -1 --format='%an %ae' | is 'Test User test@example.invalid'
    git checkout -qb side HEAD~; echo x >side; git add side; git commit -qm two; git rebase -q @{-1}
    git gc -q; git fsck --no-dangling; git status --short | is ''; git log -2 --format=%s | xargs | is 'two one'";

/// Everything that git can show from inside.
const DUMP: &str =
    "{ cat .git/config; git cat-file --batch-all-objects --batch; grep -ra '' .git; } 2>&1 | tr -d '\\0' || true";

#[test]
fn everyday_git_works_in_every_kind_of_checkout() {
    let checkouts = [
        "cd .",
        "git gc -q",
        "git update-index --split-index --index-version 4",
        "git worktree add -q $WORLD/linked; cd $WORLD/linked",
        "git clone -q --shared . $WORLD/shared; cd $WORLD/shared",
        "git clone -q --depth 1 file://$PWD $WORLD/shallow; cd $WORLD/shallow",
        "git checkout -q --detach",
        "git init -q --object-format=sha256 $WORLD/new; cd $WORLD/new; echo 1 >a; git add a; git commit -qm first",
        "git init -q $WORLD/super; cd $WORLD/super; git -c protocol.file.allow=always submodule -q add $WORLD/project sub; cd sub",
    ];
    for checkout in checkouts {
        let world = World::with_repository("echo 1 >a");
        let run = crate::world::run_line("--name t", EVERYDAY);
        world
            .sh(&format!(
                "{checkout}; state() {{ git for-each-ref; git ls-files -s; git status --short; }}; before=$(state); ({run}); state | is \"$before\"
                leasefs commit t --branch; git log -2 --format=%s leasefs/t | xargs | is 'two one'; git fsck --no-dangling; is 1 <a"
            ))
            .exits(0)
            .says("not landed: commit");
    }
}

#[test]
fn git_works_from_a_subfolder_and_across_submodules() {
    let world = World::with_repository(
        "git init -q $WORLD/lib; (cd $WORLD/lib; echo 1 >a; git add a; git commit -qm first)
        git -c protocol.file.allow=always submodule -q add $WORLD/lib lib; mkdir deep; touch deep/f",
    );
    let script = format!(
        "basename $PWD | is deep; git status --short | is ''; (cd ../lib; {EVERYDAY}); git status --short | is ' M ../lib'; git submodule status"
    );
    world.sh(&format!("cd deep; {}", crate::world::run_line("--name t", &script))).exits(0).says("two (in lib)");
    assert_eq!(world.changes(), "M lib/a, A lib/side");
}

#[test]
fn the_first_status_hashes_nothing() {
    let world = World::with_repository("mkdir d; echo 1 | tee d/{1..50}; touch -d '1 hour ago' d/*");
    // Unlike `status`, this trusts the index, and lists every file whose stat data differs.
    world.inside("git diff-files --name-only | is ''; echo 2 >d/7; git diff-files --name-only | is d/7; ls -A | xargs | is '.git d'").ok();
}

#[test]
fn host_git_neither_conflicts_with_a_task_nor_is_reverted_by_it() {
    let world = World::with_repository("echo 1 | tee hosts tasks");
    let mut shell = world.shell();
    shell.ask("git status; cat hosts tasks; echo 2 >tasks");
    world.sh("git status; echo 2 >hosts; git commit -qam host; git gc -q --prune=now").ok();
    shell.comes_to_see("git log --format=%s; cat hosts", "first\n2");
    assert_eq!(shell.ask("git add tasks; git commit -qm task; git show --format= --name-only"), "tasks");
    world.sh("leasefs commit t --branch; leasefs commit t; cat hosts tasks | xargs | is '2 2'; git commit -qam files; git merge -q leasefs/t; is 2 <hosts").ok();
}

#[test]
fn a_running_task_keeps_its_history_however_the_host_repacks() {
    // Git puts a pack's index in place last. The mark shows that the broker has seen what came before.
    let slowly = "git rev-list --objects --all | git pack-objects -q $WORLD/pack >/dev/null; mv $WORLD/pack-*.pack .git/objects/pack";
    let other_task = "leasefs run --name other -- git log >/dev/null";
    let cases = [
        (":", slowly.to_owned(), "mv $WORLD/pack-*.idx .git/objects/pack; git prune-packed"),
        // For the other task, all of the pack is history.
        (
            "echo 2 >b; git add b; git repack -adq; git reset -q",
            format!("git add b; git commit -qm second; {other_task}"),
            ":",
        ),
        // The other task is lent a secret, so this one needs a copy in a folder of its own.
        (
            "echo 1 >.env; git add -f .env; git commit -q --amend -m first",
            format!("for n in 2 1; do echo $n >.env; git commit -qam $n; done; {other_task}"),
            "git gc -q --prune=now",
        ),
    ];
    for (before, first, then) in cases {
        let world = World::with_repository("echo 1 | tee a mark");
        world.sh(before).ok();
        let mut shell = world.shell();
        shell.ask("git status; git cat-file --batch-all-objects --batch-check");
        for (mark, step) in [("2", &*first), ("3", then)] {
            world.sh(&format!("{step}; echo {mark} >mark")).ok();
            shell.comes_to_see("cat mark", mark);
        }
        shell.comes_to_see("git log --format=%s; git show HEAD:a", "first\n1");
    }
}

#[test]
fn no_credential_in_the_config_is_served() {
    let world = World::with_repository("touch a");
    world
        .sh("git remote add origin https://user:SECRET@example.invalid/a.git; git config http.https://example.invalid/.extraheader 'Authorization: SECRET'
            git config url.https://SECRET@example.invalid/.insteadOf x:; git config credential.helper '!echo SECRET'; git config --global github.token SECRET
            echo 'https://SECRET@example.invalid' | tee .git/FETCH_HEAD .git/hooks/pre-push >>.git/logs/HEAD")
        .ok();
    world
        .inside(&format!("git remote get-url origin; cat ~/.gitconfig; {DUMP}"))
        .exits(0)
        .says("https://example.invalid/a.git")
        .never_says("SECRET");
}

#[test]
fn history_is_no_way_round_a_rule() {
    // What the host did, and whether the task still gets its history.
    let cases = [
        ("git add .env; git reset -q", true),
        ("git add .env; git gc -q; git reset -q", true),
        ("git add .env; git reset -q; echo newer >.env; git gc -q", true),
        ("git stash -qu", true),
        ("git stash -qu; git gc -q", true),
        ("git add .env; git commit -qm oops; git gc -q; git reset -q HEAD~", true),
        ("git add .env; git commit -qm oops; git rm -q --cached .env; git commit -qm undo", false),
        ("git checkout -qb other; git add .env; git commit -qm oops; git checkout -q main; echo newer >.env", false),
        ("mkdir private; mv .env private/plan; git add .; git commit -qm add", false),
        (
            "mkdir private; mv .env private/plan; git add .; git commit -qm add; git rm -qr private; git commit -qm remove",
            false,
        ),
    ];
    for (hosts, has_history) in cases {
        let world = World::with_repository("echo 1 >a");
        world.manifest("", "write = ['**']; hide = ['private']");
        // An earlier task has left the broker with a verdict on this history.
        world.run("--manifest $WORLD/m.toml", "git log").ok();
        world.sh(&format!("echo SECRET >.env; {hosts}")).ok();
        let ran = world
            .run("--manifest $WORLD/m.toml", &format!("git status; git log -p || true; {DUMP}"))
            .exits(0)
            .never_says("SECRET");
        assert_eq!(
            (ran.stdout.contains("first"), ran.stderr.contains("has no history")),
            (has_history, !has_history),
            "{hosts}: {}",
            ran.stderr
        );
    }
}

#[test]
fn a_secret_that_an_earlier_task_was_lent_goes_when_nothing_leads_to_it() {
    for (added, undone) in [
        ("git add .env", "git reset -q"),
        ("git add .env; git commit -qm oops; git rm -q .env; git commit -qm undo", "git reset -q --hard HEAD~2"),
    ] {
        let world = World::with_repository("echo 1 >a");
        world.sh(&format!("echo SECRET >.env; {added}")).ok();
        world.run("--rm", DUMP).says("SECRET");
        world.sh(&format!("{undone}; rm -f .env")).ok();
        world.run("--rm", &format!("git log; {DUMP}")).says("first").never_says("SECRET");
    }
}

#[test]
fn a_git_folder_leads_to_no_other_file_of_the_users() {
    for script in [
        "git config core.excludesFile $WORLD/other/secret",
        "ln -sf $WORLD/other/secret .git/info/exclude",
        "ln -s $WORLD/other/secret .git/info/attributes",
        "rm -r .git/{objects,refs}; ln -s $WORLD/other/.git/{objects,refs} .git",
        "echo $WORLD/other/.git/objects >.git/objects/info/alternates; ln -s $WORLD/other/.git/refs/heads/main .git/refs/heads/x",
    ] {
        let world = World::with_repository("echo 1 >a");
        world
            .sh(&format!(
                "(git init -q ../other; cd ../other; echo SECRET >secret; git add .; git commit -qm x); {script}"
            ))
            .ok();
        world.inside(DUMP).exits(0).never_says("SECRET");
    }
}

#[test]
fn a_running_task_follows_what_git_tracks() {
    let world = World::with_repository("echo 1 >a");
    world.sh("echo 1 >.env").ok();
    let mut shell = world.shell();
    assert_eq!(shell.ask("ls -A | xargs; test -e .env"), ".git a");
    world.sh("git add .env; git commit -qm tracked").ok();
    shell.comes_to_see("cat .env; git status -s", "1");
    world.sh("git rm -q --cached .env").ok();
    shell.comes_to_see("ls -A | xargs; cat .env 2>/dev/null", ".git a");
    drop(shell);
    world.inside("git log || :").exits(0).says("it holds .env, which the task may no longer read");
}

#[test]
fn objects_that_the_host_adds_later_stay_out_of_reach() {
    let world = World::with_repository("echo 1 >a");
    let mut shell = world.shell();
    shell.ask("git log");
    world.sh("echo SECRET >.env; git add .env; git gc -q --prune=now; git reset -q; touch done").ok();
    shell.comes_to_see("ls done; git show HEAD:a", "done\n1");
    assert!(!shell.ask(DUMP).contains("SECRET"));
}

#[test]
fn a_manifest_can_ask_for_history_anyway() {
    let world = World::with_repository("echo SECRET >hidden");
    world.grant("write = ['**']; hide = ['hidden']; git_history = true");
    world.inside("test ! -e hidden; git show HEAD:hidden | is SECRET").ok();
}

#[test]
fn a_git_file_cannot_borrow_another_repository() {
    let world = World::new();
    world.sh("git init -q $WORLD/other; cd $WORLD/other; echo SECRET >f; git add f; git commit -qm x; echo \"gitdir: $PWD/.git\" >$WORLD/project/.git").ok();
    world.inside(DUMP).exits(0).never_says("SECRET").says("does not point back");
}

#[test]
fn a_branch_goes_through_the_gate() {
    let world = World::with_repository("echo 1 >a");
    world.sh("echo SECRET >.env; printf '#!/bin/sh\\ntouch $WORLD/ran\\n' >.git/hooks/reference-transaction; chmod +x .git/hooks/*").ok();
    world.inside("git config core.fsmonitor 'touch /tmp/leasefs-ran'; git config core.fsmonitor false; mkdir .husky; touch .husky/x; git add .; git commit -qm add; git rm -qr .husky; git commit -qm remove").ok();
    let held = world.sh("leasefs commit t --branch").exits(4).says(".husky/x  held").stderr;
    let digest = held.split_once("--digest ").unwrap().1.lines().next().unwrap();
    world.inside("git commit -q --amend -m reworded").ok();
    world.sh(&format!("leasefs commit t --branch --approve --digest {digest}")).exits(1);
    world
        .sh("git branch | is '* main'; leasefs commit t --branch --approve; test ! -e $WORLD/ran; leasefs show t")
        .exits(0)
        .never_says("not landed");

    world.inside("echo 2 >a; git commit -qam more").ok();
    world.sh("leasefs commit t --branch; git show leasefs/t:a | is 2; git branch -f leasefs/t $(git commit-tree -m user -p leasefs/t HEAD^{tree})").ok();
    world.inside("echo 3 >a; git commit -qam again").ok();
    world.sh("leasefs commit t --branch --approve").exits(3).says("did not put there");
    world.inside("echo task >.env; git add .env; git commit -qm secret").ok();
    world.sh("leasefs commit t --branch --approve").exits(1).says("hidden from it");
}

#[test]
fn forged_objects_do_not_reach_the_host() {
    let forgeries = [
        "echo x >x; git add x; git commit -qm x; path() { echo .git/objects/${1:0:2}/${1:2}; }
         cp -f $(path $(echo other | git hash-object -w --stdin)) $(path $(git rev-parse :x))",
        "tree=$(printf '100644 blob %s\\t.git\\n' $(git rev-parse :a) | git mktree); git update-ref HEAD $(git commit-tree -m x -p HEAD $tree)",
    ];
    for forgery in forgeries {
        let world = World::with_repository("echo 1 >a");
        world.inside(forgery).ok();
        world.sh("leasefs commit t --branch --approve").exits(1);
        world.sh("git branch | is '* main'; git count-objects -v | grep -q 'packs: 0'").ok();
    }
}

#[test]
fn discard_names_the_commits_and_stashes_that_go() {
    let world = World::with_repository("echo 1 >a");
    world
        .inside("echo 2 >a; git commit -qam 'the fix'; echo 3 >a; git stash push -qm 'an idea'; git gc -q")
        .exits(0)
        .says("the fix")
        .says("an idea");
    world.sh("leasefs discard t").exits(0).says("the fix").says("an idea");
}

#[test]
fn git_inside_cannot_quietly_undo_a_commit_of_the_hosts() {
    for script in ["git clean -qfd", "git checkout -q .", "git stash -qu"] {
        let world = World::with_repository("echo 1 >a");
        world.inside("git status").ok();
        world.sh("echo 2 | tee a new; git add .; git commit -qm host").ok();
        world.run("--name t --commit", script).exits(4).says("undoes what the host has committed");
    }
}

#[test]
fn a_branch_holds_what_the_hosts_git_would_have_treated_otherwise() {
    let world = World::with_repository("git config filter.crypt.clean rev; echo '*.enc filter=crypt' >.gitattributes");
    world
        .inside(
            "echo plain >a.enc; git init -q sub; git -C sub commit -qm x --allow-empty; git add .; git commit -qm x",
        )
        .ok();
    world
        .sh("leasefs commit t --branch")
        .exits(4)
        .says("a.enc  held: committed without the host's git filter")
        .says("sub  held: a submodule");
}

#[test]
fn a_task_whose_commits_have_not_landed_is_not_removed_with_its_commit() {
    let world = World::with_repository("echo 1 >a");
    world.run("--name t --commit --rm", "echo 2 >a; git stash -q; touch b").exits(0).says("is kept");
    world.sh("git commit -q --amend -m other; git reflog expire --expire=now --all; git gc -q --prune=now; leasefs show t").exits(0).says("has lost commit");
}

#[test]
fn a_branch_is_judged_by_what_its_commits_have_and_not_by_the_files_that_are_left() {
    let (head, rest) = ("mkdir -p x; touch x/{HEAD,config}", "mkdir -p x/{objects,refs}; touch x/{objects,refs}/k");
    let cases = [
        (":", format!("{head}; {rest}"), "bare git repository"),
        (head, rest.into(), "bare git repository"),
        ("mkdir x; ln -s ../app x/up", "mkdir -p x; ln -s up/secret x/link".into(), "to something hidden"),
    ];
    for (first, second, hold) in cases {
        let world = World::with_repository("touch a");
        world.grant("write = ['**']; hide = ['./app/secret']");
        let commit =
            |script: &str| format!("{script}; git add --ignore-removal .; git commit -qm x --allow-empty; rm -rf x");
        world.inside(&commit(first)).ok();
        world.sh("leasefs commit t --branch --approve").ok();
        world.inside(&commit(&second)).ok();
        world.sh("leasefs commit t --branch").exits(4).says(hold);
    }
}

#[test]
fn changes_are_held_while_the_hosts_commits_cannot_be_read() {
    let world = World::with_repository("echo 1 >a");
    world.inside("git status").ok();
    world.sh("echo 2 >a; git commit -qam host; rm .git/objects/$(git rev-parse HEAD^{tree} | sed 's|..|&/|')").ok();
    world.run("--name t --commit", "cat a; git checkout -q .").exits(4).says("may undo").never_says("has lost commit");
    world.sh("git symbolic-ref HEAD refs/heads/new; leasefs commit t").exits(3).never_says("may undo");
}
