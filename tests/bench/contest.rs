//! Runs the same work on several filesystems, interleaved, and checks that all give the same results.

use std::process::Child;

use rustix::process::Pid;

use crate::figures::{Times, geometric_mean, timed};
use crate::process::{cpu_milliseconds, mebibytes};
use crate::world::{World, eventually, is_mounted, tool};

pub struct Row {
    /// Empty for work that only prepares the next row.
    pub name: &'static str,
    work: &'static str,
    /// Untimed. Its output, and that of the work, must be the same everywhere.
    check: &'static str,
}

pub const fn row(name: &'static str, work: &'static str, check: &'static str) -> Row {
    Row { name, work, check }
}

/// Puts the project at `$WORLD/mnt`. Returns the server, if one has to be ended.
type Mount = fn(&World) -> Option<Child>;

pub struct Contender {
    pub name: &'static str,
    /// The ratios are against the best of these, row by row.
    pub is_peer: bool,
    pub mount: Mount,
}

const LAYERS: &str = "lowerdir=$WORLD/project,upperdir=$WORLD/upper,workdir=$WORLD/work $WORLD/mnt";

pub fn serve(world: &World, command: &str) -> Option<Child> {
    let server = world.command(&format!("exec {command} 2>/dev/null")).spawn().unwrap();
    eventually("the mount to appear", || is_mounted(&world.root().join("mnt")));
    Some(server)
}

fn set_up(world: &World, script: &str) -> Option<Child> {
    world.sh(script).ok();
    None
}

pub const ON_ONE_HOST: [Contender; 5] = [
    Contender {
        name: "plain disk",
        is_peer: false,
        mount: |world| set_up(world, "cp -a . $WORLD/mnt; cd $WORLD/mnt; git status >/dev/null"),
    },
    Contender {
        name: "kernel overlayfs",
        is_peer: false,
        mount: |world| set_up(world, &format!("mount -t overlay overlay -o {LAYERS}")),
    },
    Contender {
        name: "fuse-overlayfs 1.10",
        is_peer: true,
        mount: |world| serve(world, &format!("fuse-overlayfs -f -o {LAYERS}")),
    },
    Contender {
        name: "fuse-overlayfs 2.0",
        is_peer: true,
        mount: |world| serve(world, &format!("{} -f -o {LAYERS}", tool("peers/bin/fuse-overlayfs"))),
    },
    Contender {
        name: "leasefs",
        is_peer: false,
        mount: |world| {
            world.sh("leasefs grant --name t >$WORLD/token").ok();
            serve(world, "leasefs mount --token-file $WORLD/token $WORLD/mnt")
        },
    },
];

/// By row and contender. The first contender is the plain disk, and the last is leasefs.
pub struct Outcome<'a> {
    contenders: &'a [Contender],
    pub rows: Vec<(&'static str, Vec<Times>)>,
    /// By contender: its server's CPU time and peak memory.
    costs: Vec<Option<[Times; 2]>>,
}

/// Each row's milliseconds and output on a fresh mount, and the server's costs.
fn round(world: &World, rows: &[Row], contender: &Contender) -> (Vec<(f64, String)>, Option<[f64; 2]>) {
    world.sh("rm -rf $WORLD/{upper,work,mnt,state/[!c]*}; mkdir $WORLD/{upper,work,mnt}").ok();
    let server = (contender.mount)(world);
    world.sh("sync -f .").ok();
    let measure = |row: &Row| {
        let (time, output) = timed(world, &format!("cd $WORLD/mnt; {}", row.work));
        (time, output + &world.sh(&format!("cd $WORLD/mnt; {}", row.check)).ok())
    };
    let results = rows.iter().map(measure).collect();
    let pid = world.broker_pid().or(server.as_ref().map(Pid::from_child));
    let costs = pid.map(|pid| [cpu_milliseconds(pid), mebibytes(pid, "VmHWM")]);
    world.sh("! mountpoint -q $WORLD/mnt || umount $WORLD/mnt").ok();
    if let Some(mut server) = server {
        server.kill().unwrap();
        server.wait().unwrap();
    }
    world.sh("leasefs stop").ok();
    (results, costs)
}

pub fn hold<'a>(world: &World, rows: &[Row], contenders: &'a [Contender], rounds: usize) -> Outcome<'a> {
    let mut outcome = Outcome {
        contenders,
        rows: rows.iter().map(|row| (row.name, vec![Times::default(); contenders.len()])).collect(),
        costs: vec![None; contenders.len()],
    };
    let mut expected = None;
    for number in 0..rounds {
        for column in (0..contenders.len()).map(|column| (column + number) % contenders.len()) {
            let (results, costs) = round(world, rows, &contenders[column]);
            let (milliseconds, outputs): (Vec<_>, Vec<_>) = results.into_iter().unzip();
            let name = contenders[column].name;
            assert_eq!(&outputs, expected.get_or_insert_with(|| outputs.clone()), "{name} gave other results");
            outcome.rows.iter_mut().zip(milliseconds).for_each(|((_, row), time)| row[column].add(time));
            for (index, cost) in costs.into_iter().flatten().enumerate() {
                outcome.costs[column].get_or_insert_default()[index].add(cost);
            }
        }
    }
    outcome.rows.retain(|(name, _)| !name.is_empty());
    outcome
}

impl Outcome<'_> {
    /// How many times faster than the best peer the disk and leasefs are.
    pub fn speedups(&self, row: &[Times]) -> [f64; 2] {
        let peers = row.iter().zip(self.contenders).filter(|(_, contender)| contender.is_peer);
        let best = peers.map(|(times, _)| times.median()).fold(f64::INFINITY, f64::min);
        [&row[0], &row[row.len() - 1]].map(|times| best / times.median())
    }

    pub fn print(&self, title: &str) {
        let names: Vec<_> = self.contenders.iter().map(|contender| contender.name).collect();
        println!("\n| {title} | {} | faster than the peer | of the disk's time |", names.join(" | "));
        println!("|---|{}", "--:|".repeat(names.len() + 2));
        let mut ratios = [Vec::new(), Vec::new()];
        for (name, row) in &self.rows {
            let ([disk, leasefs], cells) = (self.speedups(row), row.iter().map(Times::to_string).collect::<Vec<_>>());
            println!("| {name} | {} | {leasefs:.1}× | {:.2}× |", cells.join(" | "), disk / leasefs);
            ratios[0].push(leasefs);
            ratios[1].push(disk / leasefs);
        }
        let [faster, slower] = ratios.map(|ratios| geometric_mean(&ratios));
        println!("| geometric mean |{} {faster:.2}× | {slower:.2}× |", " |".repeat(names.len()));
        for (index, name) in ["server's CPU time, ms", "server's peak memory, MiB"].iter().enumerate() {
            let cell = |costs: &Option<[Times; 2]>| {
                costs.as_ref().map_or(String::new(), |costs| format!("{:.0}", costs[index].median()))
            };
            println!("| {name} | {} | | |", self.costs.iter().map(cell).collect::<Vec<_>>().join(" | "));
        }
    }
}
