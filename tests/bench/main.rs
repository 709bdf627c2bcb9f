//! Runs the same work on leasefs, the plain disk, kernel overlayfs and fuse-overlayfs, interleaved,
//! and checks that all four give the same results. Then it times leasefs's own commands.
//!
//! Arguments: the source tree to work on, or `bucket` or `proxy`, and the number of rounds.

mod bucket;
mod control;
mod figures;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e/internet.rs"]
mod internet;
mod proxy;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e/servers.rs"]
mod servers;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e/world.rs"]
mod world;

use std::time::Instant;

use figures::{Times, geometric_mean};
use rustix::process::Signal;
use world::{World, eventually, is_mounted, quoted};

const DEFAULT_TREE: &str = "/usr/share/go-1.19";

struct Row {
    /// Empty for work that only prepares the next row.
    name: &'static str,
    work: &'static str,
    /// Untimed. Its output, and that of the work, must be the same everywhere.
    check: &'static str,
}

const fn row(name: &'static str, work: &'static str, check: &'static str) -> Row {
    Row { name, work, check }
}

const GREP: &str = "grep -rc --exclude-dir=.git -e return . | sort | cksum";

const ROWS: [Row; 10] = [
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

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    Disk,
    Overlayfs,
    FuseOverlayfs,
    Leasefs,
}

const CONTENDERS: [(Contender, &str); 4] = [
    (Contender::Disk, "plain disk"),
    (Contender::Overlayfs, "kernel overlayfs"),
    (Contender::FuseOverlayfs, "fuse-overlayfs"),
    (Contender::Leasefs, "leasefs"),
];

fn prepare(tree: &str) -> World {
    let world =
        World::with_repository(&format!("git config gc.auto 0; cp -r {}/. .; rm -rf .gitattributes", quoted(tree)));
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

/// Each row's milliseconds and output, on a fresh mount.
fn round(world: &World, contender: Contender) -> Vec<(f64, String)> {
    let layers = "lowerdir=$WORLD/project,upperdir=$WORLD/upper,workdir=$WORLD/work";
    world.sh("rm -rf $WORLD/{upper,work,mnt,state}; mkdir $WORLD/{upper,work,mnt}").ok();
    let (mut leasefs, mut fuse_overlayfs) = (None, None);
    match contender {
        Contender::Disk => drop(world.sh("cp -a . $WORLD/mnt; cd $WORLD/mnt; git status >/dev/null").ok()),
        Contender::Overlayfs => drop(world.sh(&format!("mount -t overlay overlay -o {layers} $WORLD/mnt")).ok()),
        Contender::FuseOverlayfs => {
            fuse_overlayfs = Some(
                world.command(&format!("exec fuse-overlayfs -f -o {layers} $WORLD/mnt 2>/dev/null")).spawn().unwrap(),
            );
            eventually("fuse-overlayfs to mount", || is_mounted(&world.root().join("mnt")));
        }
        Contender::Leasefs => leasefs = Some(world.mount()),
    }
    world.sh("sync -f .").ok();
    let measure = |row: &Row| {
        let start = Instant::now();
        let output = world.sh(&format!("cd $WORLD/mnt; {}", row.work)).ok();
        (start.elapsed().as_secs_f64() * 1000.0, output + &world.sh(&format!("cd $WORLD/mnt; {}", row.check)).ok())
    };
    let results = ROWS.iter().map(measure).collect();
    if contender == Contender::Overlayfs {
        world.sh("umount $WORLD/mnt").ok();
    }
    if let Some(mut process) = fuse_overlayfs {
        world::signal(&process, Signal::TERM);
        process.wait().unwrap();
    }
    drop(leasefs);
    world.sh("leasefs stop").ok();
    results
}

fn main() {
    let mut args = std::env::args().skip(1).filter(|arg| arg != "--bench");
    let tree = args.next().unwrap_or(DEFAULT_TREE.into());
    let rounds: usize = args.next().map_or(5, |rounds| rounds.parse().expect("a number of rounds"));
    match tree.as_str() {
        "bucket" => return bucket::report(rounds),
        "proxy" => return proxy::report(rounds),
        _ => {}
    }
    let world = prepare(&tree);
    println!(
        "{tree}: {} files, {rounds} rounds; median ms (least-most)\n",
        world.sh("git ls-files | wc -l").ok().trim()
    );

    let mut times = vec![vec![Times::default(); CONTENDERS.len()]; ROWS.len()];
    let mut expected = None;
    for number in 0..rounds {
        for column in (0..CONTENDERS.len()).map(|column| (column + number) % CONTENDERS.len()) {
            let (milliseconds, outputs): (Vec<_>, Vec<_>) = round(&world, CONTENDERS[column].0).into_iter().unzip();
            assert_eq!(
                &outputs,
                expected.get_or_insert_with(|| outputs.clone()),
                "{} gave other results",
                CONTENDERS[column].1
            );
            times.iter_mut().zip(milliseconds).for_each(|(row, time)| row[column].add(time));
        }
    }

    println!(
        "| Work | {} | leasefs against fuse-overlayfs |\n|---|--:|--:|--:|--:|--:|",
        CONTENDERS.map(|(_, name)| name).join(" | ")
    );
    let mut speedups = vec![Vec::new(); CONTENDERS.len()];
    for (row, times) in ROWS.iter().zip(&times).filter(|(row, _)| !row.name.is_empty()) {
        let speedup = |column: usize| times[Contender::FuseOverlayfs as usize].median() / times[column].median();
        let cells: Vec<_> = times.iter().map(Times::to_string).collect();
        println!("| {} | {} | {:.1}× |", row.name, cells.join(" | "), speedup(Contender::Leasefs as usize));
        speedups.iter_mut().enumerate().for_each(|(column, ratios)| ratios.push(speedup(column)));
    }
    let means: Vec<_> = speedups.iter().map(|ratios| format!("{:.2}×", geometric_mean(ratios))).collect();
    println!("| against fuse-overlayfs, geometric mean | {} | |", means.join(" | "));
    control::report(&world, rounds);
}
