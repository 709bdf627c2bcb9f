//! Real toolchains and programs under `run` and over the relay, with no manifest.

use std::path::Path;

use crate::guest::Guest;
use crate::world::World;

/// Runs `test` on a relayed mount, and in a sandbox. Returns the sandbox's world.
fn on_both_transports(world: impl Fn() -> World, test: impl Fn(&World)) -> World {
    test(&Guest::of(world()));
    let direct = world();
    test(&direct);
    direct
}

fn crate_with_a_failing_test() -> World {
    let mut world = World::with_repository(
        r#"mkdir src; echo /target >.gitignore; echo '#[test] fn t() { assert_eq!(itoa::Buffer::new().format(1), "2"); }' >src/lib.rs
        printf '[package]\nname = "p"\nedition = "2021"\n[dependencies]\nitoa = "1"\n' >Cargo.toml"#,
    );
    // The toolchain that built these tests, whose cache holds itoa for that reason.
    let (cargo_home, rustup_home) = (env!("CARGO_HOME"), option_env!("RUSTUP_HOME").unwrap_or_default());
    let path = format!(
        "{}/bin:{cargo_home}/bin:{}:/usr/bin:/bin",
        world.root().display(),
        Path::new(env!("CARGO")).parent().unwrap().display()
    );
    let settings = [("CARGO_HOME", cargo_home), ("RUSTUP_HOME", rustup_home), ("PATH", &path)];
    world.env.extend(settings.map(|(name, value)| (name.into(), value.into())));
    world.sh("cargo generate-lockfile --offline; git add -A; git commit -qm lock").ok();
    world
}

#[test]
fn cargo_test_works_with_the_users_own_toolchain() {
    let world = on_both_transports(crate_with_a_failing_test, |world| {
        let mend = "fails FAILED cargo test --offline; sed -i 's/\"2\"/\"1\"/' src/lib.rs; cargo test --offline";
        world.inside(mend).exits(0).says("1 passed");
        world.sh("leasefs show t").exits(0).says("target");
        assert_eq!(world.changes(), "M src/lib.rs");
    });
    world
        .run("--from t", "sed -i 's/\"2\"/\"1\"/' src/lib.rs; cargo test --offline")
        .exits(0)
        .says("Compiling p")
        .never_says("Compiling itoa");
}

#[test]
fn npm_installs_from_the_users_cache() {
    let world = on_both_transports(
        || {
            World::with_repository(
                r#"mkdir $WORLD/dep; (cd $WORLD/dep; echo '{"name":"dep","version":"1.0.0","bin":"cli.js"}' >package.json
            printf '#!/usr/bin/env node\nconsole.log("hello")' >cli.js; npm pack --offline --silent)
        cp $WORLD/dep/*.tgz .; echo node_modules >.gitignore; echo '{}' >package.json; npm install --offline --no-audit ./dep-1.0.0.tgz
        rm -r node_modules *.tgz; echo '//registry.invalid/:_authToken=SECRET' >~/.npmrc; cp -a ~/.npm $WORLD/cache-before"#,
            )
        },
        |world| {
            world.inside("npm ci --offline --no-audit; node_modules/.bin/dep | is hello; echo 1 >index.js").ok();
            assert_eq!(world.changes(), "A index.js");
        },
    );
    world.inside("test ! -e ~/.npmrc").ok();
    world.sh("diff -r ~/.npm $WORLD/cache-before").ok();
}

#[test]
fn python_makes_a_venv_and_pip_installs_into_it() {
    on_both_transports(
        || {
            World::with_repository(
                r#"printf '.venv\n__pycache__\n' >.gitignore; mkdir -p $WORLD/w/dep-1.dist-info; cd $WORLD/w; echo 'ANSWER = 42' >dep.py
        printf 'Metadata-Version: 2.1\nName: dep\nVersion: 1\n' >dep-1.dist-info/METADATA; touch dep-1.dist-info/RECORD
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >dep-1.dist-info/WHEEL
        python3 -m zipfile -c $WORLD/project/dep-1-py3-none-any.whl *; cd $WORLD/project"#,
            )
        },
        |world| {
            world.inside("python3 -m venv .venv; .venv/bin/pip install -q --no-index *.whl; echo 'import dep; print(dep.ANSWER)' >app.py; .venv/bin/python -c 'import app' | is 42").ok();
            assert_eq!(world.changes(), "A app.py");
        },
    );
}

#[test]
fn make_builds_in_parallel_and_rebuilds_only_what_changed() {
    on_both_transports(
        || {
            World::with_repository(
                r#"printf '*.o\n/app\n' >.gitignore; for i in {1..12}; do echo "int f$i(void) { return $i; }" >f$i.c; done
        echo 'int f7(void); int main(void) { return f7(); }' >main.c; printf 'app: $(patsubst %%.c,%%.o,$(wildcard *.c))\n\tcc -o $@ $^\n' >Makefile"#,
            )
        },
        |world| {
            world.inside("make -j8; make -q; sed -i 's/return 7/return 0/' f7.c; make -j8 | wc -l | is 2; ./app").ok();
            world.inside("make -q").ok();
            assert_eq!(world.changes(), "M f7.c");
        },
    );
}

#[test]
fn sqlite_in_wal_mode_takes_two_writers() {
    on_both_transports(World::new, |world| {
        world.sh("sqlite3 db 'pragma journal_mode = wal; create table t(x)'").ok();
        world
        .inside("writer() { (echo .timeout 60000; seq 500 | sed 's/.*/insert into t values(&);/') | sqlite3 -bail db; }; writer & writer; wait $!")
        .ok();
        assert_eq!(world.changes(), "M db");
        world
            .sh("leasefs commit t; sqlite3 db 'pragma integrity_check; select count(*) from t' | xargs | is 'ok 1000'")
            .ok();
    });
}

#[test]
fn an_inotify_watcher_sees_the_tasks_changes() {
    on_both_transports(
        || World::with_repository("mkdir src; echo 1 >src/a"),
        |world| {
            world
        .inside(
            "exec 3< <(exec inotifywait -mr -e create,modify,moved_to,delete --format '%e %f' src 2>&1); trap \"kill $!\" EXIT; read -u3; read -u3
            echo 2 >>src/a; mv src/a src/b; mkdir src/c; rm src/b; timeout 30 head -4 <&3 | xargs | is 'MODIFY a MOVED_TO b CREATE,ISDIR c DELETE b'",
        )
        .ok();
        },
    );
}

#[test]
fn toolchains_are_lent_without_the_rest_of_the_home_folder() {
    let world = World::new();
    let programs = ".cargo/bin .rustup/toolchains/x/bin .nvm/versions/node/v1/bin .pyenv/shims .local/share/uv/python/x/bin .local/bin go/bin";
    let caches = ".cargo/registry .npm/_cacache .cache/uv .cache/pip go/pkg/mod";
    world
        .sh(&format!(
            "cd ~; for folder in {programs} {caches}; do mkdir -p $folder; printf '#!/bin/sh\\necho ran' >$folder/tool; chmod +x $folder/tool; done
            mkdir .ssh .local/share/uv/credentials .npm/_logs
            echo token = SECRET | tee .ssh/id .cargo/{{credentials,config}}.toml .nvm/.npmrc .local/share/uv/credentials/x .npm/_logs/x .local/bin/.env notes"
        ))
        .ok();
    world
        .inside(&format!(
            "cd ~; for folder in {programs}; do $folder/tool | is ran; fails denied tee $folder/tool; fails denied touch $folder/new; done
            for folder in {caches}; do echo poison | tee $folder/{{tool,new}}; done; fails '' grep -r SECRET ."
        ))
        .exits(0)
        .never_says("SECRET");
    assert_eq!(world.changes(), "");
    world.sh("leasefs commit t --approve; fails '' grep -r poison ~").ok();
    world.manifest("toolchains = false", "read = ['**']");
    world.run("--manifest $WORLD/m.toml", "ls -A ~ | is .gitconfig").ok();
}

#[test]
fn a_task_can_start_with_anothers_scratch_and_ignored_files() {
    let world = World::with_repository("printf 'deps\\n*.o\\n' >.gitignore; mkdir src; echo 1 | tee src/a gone");
    world.inside("mkdir deps new; echo 2 | tee deps/d src/a{,.o} new/b{,.o} ~/note; git init -q deps/cloned; rm gone; git commit -qam x").ok();
    world.run("--name heir --from t", "cat deps/d src/a.o new/b.o ~/note src/a gone | xargs | is '2 2 2 2 1 1'; test ! -e new/b -a -e deps/cloned/.git/HEAD
        git log --format=%s | is first; git status --short | is ''; echo 3 >deps/d").ok();
    world.inside("is 2 <deps/d").ok();
    world
        .sh("leasefs diff heir | is ''; leasefs discard t; leasefs stop; leasefs run --name heir -- cat src/a.o | is 2")
        .ok();
    world.run("--name odd", "echo own >>.gitignore; rm gone; mkdir own gone; touch own/x gone/x.o").ok();
    world.run("--name even --from odd", "is 1 <gone").exits(0).says("no changes");
    world.run("--name heir --from heir", "true").exits(125).says("exists");
}

#[test]
fn a_secret_that_is_added_to_cargos_config_later_is_not_served() {
    let world = World::new();
    world
        .sh("mkdir -p ~/.cargo/bin; echo '[build]' >~/.cargo/config.toml; leasefs grant --name t >$WORLD/token
        show() { leasefs run --token-file $WORLD/token -- cat ~/.cargo/config.toml; }
        show | is '[build]'; echo 'token = 1' >>~/.cargo/config.toml; fails 'No such file' show")
        .ok();
}
