//! The work that filesystems are compared on.

use std::path::Path;

use crate::chart;
use crate::contest::{ON_ONE_HOST, Row, hold, row};
use crate::world::{World, quoted, tool};

const GREP: &str = "grep -rc --exclude-dir=.git -e return . | sort | cksum";

pub const ROWS: [Row; 10] = [
    row("first `git status`", "git status --porcelain", "git rev-parse HEAD"),
    row("second `git status`", "git status --porcelain", ":"),
    row("first `grep -r`", GREP, ":"),
    row("", GREP, ":"),
    row("third `grep -r`", GREP, ":"),
    row(
        "untar the tree",
        "mkdir copy; tar -xf $WORLD/tree.tar --no-same-owner -C copy",
        "tar -cf - --sort=name --mtime=@0 -C copy . | cksum",
    ),
    row("`rm -rf` it", "rm -rf copy", "ls -A | cksum"),
    row(
        "`sed -i` on 2,000 files",
        "xargs -0 sed -i s/return/RETURN/ <$WORLD/edited",
        "xargs -0 cat <$WORLD/edited | cksum",
    ),
    row("50,000 writes of 256 B", "dd if=$WORLD/tree.tar of=small bs=256 count=50000 status=none", "cksum small"),
    row("5,000 SQLite WAL commits", "sqlite3 wal.db <$WORLD/commits.sql", "sqlite3 wal.db 'select count(*) from t'"),
];

const LARGE: [Row; 3] = [
    // In a virtual machine, memory that has lain free is far slower at first.
    row("", "python3 -c 'bytes([1]) * (4 << 30)'", ":"),
    row("write 1 GiB", "dd if=$WORLD/large of=large bs=1M status=none", ":"),
    row("read it back", "cksum large", ":"),
];

const BUILDS: [Row; 4] = [
    row("clean `cargo build`", "cd rust; PATH=$RUST:$PATH cargo build -q --offline", "rust/target/debug/sample"),
    row("`make -j2` of Lua", "make -s -j2 -C lua", "cksum lua/liblua.a"),
    row(
        "595 tests of NetworkX",
        "cd python; PYTHONHASHSEED=0 python3 -m pytest -q networkx/{readwrite,algorithms/{tree,components,traversal,shortest_paths}} | grep -o '[0-9]* passed'",
        ":",
    ),
    row(
        "`npm ci` of 11,600 files",
        "cd node; npm ci --silent --offline --cache $WORLD/npm",
        "tar -cf - --sort=name --mtime=@0 -C node node_modules | cksum",
    ),
];

/// `tree` is quoted for the shell.
fn prepare(tree: &str) -> World {
    let world = World::with_repository(&format!("git config gc.auto 0; cp -r {}/. .; rm -rf .gitattributes", tree));
    world
        .sh(r#"
        git gc -q; tar -cf $WORLD/tree.tar --sort=name --exclude=.git .
        git ls-files -z | shuf -z -n 2000 --random-source=$WORLD/tree.tar | sort -z >$WORLD/edited
        { echo 'pragma journal_mode=wal; pragma synchronous=normal; create table t(x);'
          seq 5000 | sed 's/.*/insert into t values(&);/'; } >$WORLD/commits.sql
        sleep 2; git update-index -q --refresh; touch .git/index"#)
        .ok();
    world
}

pub fn go_tree() -> World {
    prepare("/usr/share/go-1.19")
}

fn title(world: &World, name: &str) -> String {
    let count = |kind| world.sh(&format!("find . -name .git -prune -o -type {kind} -print | wc -l")).ok();
    format!("{name}: {} files, {} folders", count("f").trim(), count("d").trim())
}

pub fn own_tree(tree: &str, rounds: usize) {
    let world = prepare(&quoted(tree));
    hold(&world, &ROWS, &ON_ONE_HOST, rounds).print(&title(&world, tree));
}

pub fn trees(rounds: usize) {
    let outcomes = [("Go", go_tree()), ("Django", prepare(&tool("bench/django")))].map(|(name, world)| {
        let outcome = hold(&world, &ROWS, &ON_ONE_HOST, rounds);
        outcome.print(&title(&world, name));
        (name, outcome)
    });
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("performance.svg");
    std::fs::write(&file, chart::draw(&outcomes)).unwrap();
    println!("\nThe chart is in {}.", file.display());
}

pub fn large(rounds: usize) {
    let world = World::with_repository("head -c 1G /dev/urandom >$WORLD/large");
    hold(&world, &LARGE, &ON_ONE_HOST, rounds).print("Work");
}

pub fn builds(rounds: usize) {
    let inputs = tool("bench");
    let mut world = World::with_repository(&format!("cp -r {inputs}/builds/. .; cp -r {inputs}/npm $WORLD"));
    world.env.push(("RUST".into(), Path::new(env!("CARGO")).with_file_name("").display().to_string()));
    hold(&world, &BUILDS, &ON_ONE_HOST, rounds).print("Work");
}
