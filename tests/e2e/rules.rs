//! What a manifest and the built-in protections let a task see, change and commit.

use crate::world::World;

const SCOPED: &str = "read = ['**']; write = ['src', 'notes.txt', '!src/generated']; scratch = ['build']; review = ['Cargo.toml']; hide = ['*.db', 'src/private']";

fn scoped() -> World {
    let world = World::new();
    world.sh("mkdir -p src/{generated,private,sub} docs; echo 1 | tee src/{a,generated/g,sub/s} docs/d notes.txt Cargo.toml; echo SECRET | tee src/sub/x.db src/private/p src/sub/.env").ok();
    world.grant(SCOPED);
    world
}

#[test]
fn hidden_files_are_not_there_by_any_route() {
    let world = scoped();
    world.sh("ln -s sub/x.db src/hosts-link; ln -s $PWD/src/private src/hosts-folder-link").ok();
    let script = "
        for path in src/sub/x.db src/private/p src/sub/.env src/hosts-link src/hosts-folder-link/p /proc/self/cwd/src/sub/x.db; do
            fails 'No such file' cat $path; fails 'No such file' stat -L $path
        done
        for verb in ln mv cp; do fails 'No such file' $verb src/sub/x.db src/taken; done
        fails 'No such file' rm src/sub/x.db; fails 'No such file' chmod 777 src/private; ls -A src/sub | is s
        ln -s sub/x.db src/link; fails 'No such file' cat src/link; rm src/link
        fails denied tee src/sub/x.db; fails denied tee src/absent.DB; fails denied mv src/a src/sub/x.db; fails denied mkdir src/private
        mv src/sub src/moved; ls -A src/moved | is s; mkdir src/sub; ls -A src/sub | is ''; rmdir src/sub
        fails '' grep -R SECRET .";
    world.inside(script).exits(0).never_says("SECRET").says("src/sub/ stays on the host");
    world.sh("leasefs commit t; cat src/sub/{x.db,.env} src/private/p | uniq | is SECRET; ls -A src/moved | is s; test ! -e src/sub/s").ok();
}

#[test]
fn read_only_files_stay_so_by_any_route() {
    let world = scoped();
    world
        .inside(
            "for path in docs/d src/generated/g; do
                fails denied sh -c \": >>$path\"; fails denied truncate -s0 $path; fails denied chmod +x $path; fails denied touch $path
                fails denied rm $path; fails denied mv $path src/taken; fails denied ln $path src/taken; fails denied mv src/a $path
                ln -s $PWD/$path src/link; fails denied tee src/link; rm src/link
            done
            fails denied mv docs src/; fails denied mv src/generated src/g; fails denied mv src elsewhere; fails denied rm -r src/generated
            fails denied touch docs/new; fails denied mkdir src/generated/new; fails denied ln src/a docs/a; fails denied mv src/sub docs/
            stat -c %a docs/d | is 644",
        )
        .ok();
    assert_eq!(world.changes(), "");
}

#[test]
fn only_what_is_granted_is_visible() {
    let world = scoped();
    world.grant("read = ['src/sub', 'docs/*.md']; modify = ['notes.txt']; create = ['out']");
    world
        .inside(
            "find . | sort | xargs | is '. ./docs ./notes.txt ./src ./src/sub ./src/sub/s ./src/sub/x.db'
            sed -i s/1/2/ notes.txt; fails denied rm notes.txt; mkdir out; echo 1 | tee out/{a,b}; rm out/b; echo task >Cargo.toml",
        )
        .exits(0)
        .says("left out, hidden on the host: Cargo.toml");
    world.sh("leasefs commit t --approve; cat Cargo.toml notes.txt out/a | xargs | is '1 2 1'").ok();
    world.inside("fails denied tee out/a").ok();
}

#[test]
fn tools_may_use_temporary_names_but_leftovers_are_held() {
    let world = scoped();
    world.inside("sed -i s/1/2/ notes.txt; mv notes.txt notes.txt~; echo 3 >notes.txt; rm notes.txt~; mkdir tmp1; touch tmp1/x; mv tmp1 build").ok();
    world.sh("leasefs commit t; is 3 <notes.txt; test ! -e build").ok();
    world.inside("echo 1 >stray; echo 2 | tee Cargo.toml src/a").ok();
    world
        .sh("leasefs commit t")
        .exits(4)
        .says("stray  held: outside the write scope")
        .says("Cargo.toml  held: under review");
    world.sh("is 1 <src/a; leasefs commit t src; is 2 <src/a; leasefs commit t --approve; cat stray Cargo.toml | xargs | is '1 2'").ok();
}

#[test]
fn a_narrower_grant_covers_earlier_work_too() {
    let world = scoped();
    world.inside("echo 2 >src/a; cp src/a src/made").ok();
    world.grant("read = ['**']; hide = ['made']");
    world
        .inside(
            "fails denied tee src/a; fails 'No such file' cat src/made; ls src | xargs | is 'a generated private sub'",
        )
        .ok();
    world.sh("leasefs commit t").exits(4);
}

#[test]
fn untracked_secrets_are_hidden_and_never_replaced() {
    let world =
        World::with_repository("echo tracked | tee .env.example; mkdir fixtures; echo tracked >fixtures/test.key");
    world.sh("mkdir -p .aws app/.ssh; echo SECRET | tee .env app/.ENV.local .aws/credentials app/.ssh/id .npmrc prod.tfstate tls.key id_rsa
        echo 'PRIVATE KEY SECRET' >tls.pem; echo CERTIFICATE >ca.pem").ok();
    world
        .inside("fails '' grep -r SECRET .; cat .env.example fixtures/test.key ca.pem; echo task >.env; is task <.env; mkdir .aws; echo task | tee .aws/{credentials,new} .netrc")
        .exits(0)
        .never_says("SECRET");
    world
        .sh("leasefs commit t --approve .env .aws .netrc; cat .env .aws/* .netrc | xargs | is 'SECRET SECRET task'")
        .ok();
    world.manifest("", "read = ['**', '.env', '.aws/credentials']");
    world.run("--manifest $WORLD/m.toml", "cat .env .aws/credentials | uniq | is SECRET; test ! -e tls.key").ok();
}

#[test]
fn what_the_host_would_run_is_held() {
    let world = World::with_repository("mkdir d; echo SECRET >d/.env; echo .env >.gitignore; ln -s /etc outside");
    let held = [
        "mkdir -p .github/workflows; touch .github/workflows/ci.yml",
        "mkdir -p d/.VSCode; touch d/.VSCode/tasks.json",
        "touch .gitmodules",
        "mkdir x; touch x/config.toml; mv x .cargo",
        "ln -s d .cargo",
        "ln -s /etc/passwd link",
        "ln -s ../../up d/link",
        "ln -s d/.env link",
        "ln -s .git/hooks link",
        "ln -s outside/passwd link",
        "ln -s .. d/up; ln -s d/up/.. link",
        "git init -q --bare nested",
    ];
    for script in held {
        world.run("--name t --commit", script).exits(4).says("held");
        world.sh("git status --short | is ''; leasefs discard t").ok();
    }
    world
        .run("--commit", "ln -s ../.gitignore d/link; ln -s $PWD/d inside; mkdir .github; touch .github/CODEOWNERS")
        .ok();
}

#[test]
fn no_git_folder_is_ever_committed() {
    let world = World::with_repository("mkdir plain; touch plain/f");
    world.inside("echo evil >.git/hooks/pre-commit; git config core.fsmonitor evil; git init -q new; touch new/f; echo 'gitdir: x' >plain/.git; mkdir .GIT; touch .GIT/x").ok();
    world.sh("leasefs commit t --approve . .git/hooks new/.git; fails '' grep -r evil .git; find . -iname .git | is ./.git; test -e new/f").ok();
}

#[test]
fn a_pinned_file_is_served_with_its_content_or_not_at_all() {
    let world = World::new();
    world.sh("echo pinned >lock").ok();
    world.grant(&format!("write = ['**']; pin = {{ lock = 'blake3:{}' }}", blake3::hash(b"pinned\n")));
    let mut shell = world.shell();
    assert_eq!(shell.ask("cat lock"), "pinned");
    world.sh("echo altered >lock").ok();
    shell.comes_to_see("cat lock", "cat: lock: Permission denied");
    assert!(shell.ask("mv lock moved; cat moved").contains("No such file"));
}

#[test]
fn the_state_folder_is_out_of_reach_even_inside_the_project() {
    let mut world = World::new();
    world.state = world.project.join("state");
    world.inside("ls -A | is ''; mkdir state; echo x | tee state/{broker.key,config.toml} file").ok();
    world.sh("leasefs commit t --approve; test -e file; test ! -e state/config.toml; stat -c %s state/broker.key | is 32").ok();
    world.sh("cd state/tasks; leasefs run -- true").exits(125).says("state folder");
}

#[test]
fn the_home_folder_and_the_root_are_never_chosen() {
    let world = World::new();
    for folder in ["~", "/", "$WORLD"] {
        world.sh(&format!("cd {folder}; leasefs run -- true")).exits(125).says("too much to hand to a task");
    }
    world.sh("cd ~; git init -q; touch dotfile; mkdir app; cd app; leasefs run -- test ! -e ../dotfile").ok();
}

#[test]
fn a_manifest_in_the_project_counts_only_when_named() {
    let world = World::new();
    world
        .sh("echo SECRET >.env; printf 'version = 1\\n[[mount]]\\nstore = \".\"\\nread = [\".env\"]' >leasefs.toml")
        .ok();
    world.run("", "test ! -e .env").ok();
    world.run("--manifest leasefs.toml", "is SECRET <.env").ok();
    world
        .sh("sed -i 's/\"\\.\"/\"missing\"/' leasefs.toml; leasefs run --manifest leasefs.toml -- true")
        .exits(125)
        .says("leasefs.toml:3:9: the folder");
}
