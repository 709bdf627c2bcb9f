//! The broker is killed, or the power cut, at seeded moments. `LEASEFS_KILLS` sets how often.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::{Signal, kill_process};

use crate::world::{World, campaign, eventually, is_mounted};

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Write,
    /// Large files over each other, until the overlay has to reclaim space.
    Churn,
    Snapshot,
    Rollback,
    Commit,
    Undo,
}

/// What the task and the host must hold. While a step runs, each has a second state that is allowed.
#[derive(Default)]
struct Model {
    task: [Files; 2],
    host: [Files; 2],
    /// The host before the last commit, while that can be undone.
    undoable: Option<Files>,
    /// The last snapshot since the host changed.
    snapshot: Option<(String, Files)>,
    /// Whether a change counts only once it has been synced.
    syncs: bool,
}

fn files_in(root: &Path) -> Files {
    let folders = ["", "d"].into_iter().flat_map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let paths = folders.map(|entry| entry.unwrap().path()).filter(|path| *path != root.join("d"));
    paths.map(|path| (path.strip_prefix(root).unwrap().display().to_string(), fs::read(path).unwrap())).collect()
}

#[track_caller]
fn settle(allowed: &mut [Files; 2], found: Files, what: &str) {
    let sizes =
        |files: &Files| Vec::from_iter(files.iter().map(|(name, bytes)| format!("{name}:{}", bytes.len()))).join(" ");
    assert!(
        allowed.contains(&found),
        "{what} has\n{}\nand not\n{}\nor\n{}",
        sizes(&found),
        sizes(&allowed[0]),
        sizes(&allowed[1])
    );
    *allowed = [found.clone(), found];
}

impl Model {
    /// One call that changes one name. `None` if it failed.
    fn write(&mut self, at: &Path, random: &mut Rng, most: usize) -> Option<()> {
        let name = format!("{}{}", ["", "d/"][random.usize(..2)], random.usize(..if most > 9000 { 3 } else { 25 }));
        let (bytes, [_, next]) = (vec![random.u8(..); random.usize(1..most)], &mut self.task);
        match next.get_mut(&name).filter(|_| most <= 9000).map(|content| (random.bool(), content)) {
            Some((true, content)) => {
                // Within one page, so that it is one request.
                let bytes = &bytes[..bytes.len().min(4096 - content.len() % 4096)];
                content.extend(bytes);
                File::options().append(true).open(at.join(name)).and_then(|mut file| file.write_all(bytes))
            }
            Some((false, _)) => next.remove(&name).map_or(Ok(()), |_| fs::remove_file(at.join(name))),
            None => {
                next.insert(name.clone(), bytes.clone());
                fs::write(at.join("draft"), bytes).and_then(|()| fs::rename(at.join("draft"), at.join(name)))
            }
        }
        .ok()?;
        self.syncs.then(|| File::open(at)?.sync_all()).transpose().ok().map(|_| self.task[0] = self.task[1].clone())
    }

    fn take(&mut self, world: &World, step: Step, random: &mut Rng) -> Option<()> {
        let (at, name) = (world.root().join("mnt"), format!("s{}", random.u32(..)));
        let command = |command: &str| {
            let ran = world.sh(&format!("leasefs {command}"));
            let is_cut_short =
                ["went away", "cannot talk to the broker"].iter().any(|reason| ran.stderr.contains(reason));
            assert!(ran.code == 0 || is_cut_short, "{command}: {ran:?}");
            (ran.code == 0).then_some(())
        };
        match step {
            Step::Write => (0..30).try_for_each(|_| self.write(&at, random, 9000))?,
            Step::Churn => (0..30).try_for_each(|_| self.write(&at, random, 600_000))?,
            Step::Snapshot => {
                command(&format!("snapshot t {name}"))?;
                self.snapshot = Some((name, self.task[0].clone()));
            }
            Step::Rollback => {
                let (name, files) = self.snapshot.clone().expect("a snapshot comes first");
                self.task[1] = files;
                command(&format!("rollback t {name}"))?;
            }
            Step::Commit => {
                (self.host[1], self.snapshot, self.undoable) = (self.task[0].clone(), None, None);
                command("commit t")?;
                self.undoable = Some(self.host[0].clone()).filter(|before| *before != self.host[1]);
            }
            Step::Undo => {
                (self.host[1], self.snapshot) = (self.undoable.take().expect("a commit comes first"), None);
                command("undo t")?;
            }
        }
        (self.task[0], self.host[0]) = (self.task[1].clone(), self.host[1].clone());
        Some(())
    }
}

/// `after_kill` is the rest of the disaster.
fn survive(world: &World, rounds: u64, syncs: bool, after_kill: impl Fn()) {
    world.sh("mkdir d; echo 1 | tee 1 d/1 d/kept; sync -f .").ok();
    world.grant("write = ['**']; scratch = ['draft']; [quota]; bytes = '8 MiB'");
    let start = files_in(&world.project);
    let mut model =
        Model { task: [start.clone(), start.clone()], host: [start.clone(), start], syncs, ..Default::default() };
    let (mut random, mut lengths, mut cut_short) = (Rng::with_seed(10), BTreeMap::new(), BTreeMap::new());
    for round in 0..=rounds {
        let mounted = world.mount();
        world.sh("rm -f $WORLD/mnt/draft; leasefs audit verify").ok();
        settle(&mut model.host, files_in(&world.project), &format!("before round {round} the host"));
        settle(&mut model.task, files_in(&mounted.at), &format!("before round {round} the task"));
        let steps: &[Step] = match round % 6 {
            0 => &[Step::Write],
            1 => &[Step::Churn],
            2 => &[Step::Write, Step::Snapshot],
            // The snapshot may be from before a kill.
            3 if model.snapshot.is_some() => &[Step::Write, Step::Rollback],
            3 => &[Step::Snapshot, Step::Write, Step::Rollback],
            4 => &[Step::Write, Step::Commit],
            _ => &[Step::Write, Step::Commit, Step::Undo],
        };
        if steps.contains(&Step::Snapshot) {
            world.sh("for name in $(leasefs snapshot t | awk 'NR > 1 { print $1 }'); do leasefs snapshot t $name --delete; done").ok();
            model.snapshot = None;
        }
        let (&last, before) = steps.split_last().unwrap();
        before.iter().for_each(|&step| {
            model.take(world, step, &mut random).unwrap_or_else(|| panic!("{step:?} failed in round {round}"))
        });
        // The kill falls somewhere within the time that this step last took.
        let length: &mut Duration = lengths.entry(last).or_insert(Duration::from_millis(20));
        let (delay, broker, start) = (length.mul_f64(random.f64() * 1.1), world.broker_pid().unwrap(), Instant::now());
        std::thread::scope(|scope| {
            scope.spawn(|| (std::thread::sleep(delay), kill_process(broker, Signal::KILL).unwrap()));
            match model.take(world, last, &mut random) {
                Some(()) if start.elapsed() < delay => *length = start.elapsed(),
                Some(()) => {}
                None => {
                    *cut_short.entry(last).or_insert(0) += 1;
                    *length = length.mul_f64(1.05);
                }
            }
        });
        eventually("the mount to go", || !is_mounted(&mounted.at));
        // A command that came after the kill has started another.
        world.broker_pid().inspect(|_| world.kill_broker());
        after_kill();
        // Like a write, a snapshot is safe from a power cut only some time later.
        model.snapshot.take_if(|_| syncs);
    }
    println!("of {rounds} kills, these cut a step short: {cut_short:?}");
    assert!(cut_short.len() >= 4, "{cut_short:?}");
}

#[test]
fn after_any_kill_writes_are_there_and_commits_are_whole_or_absent() {
    survive(&World::new(), campaign("LEASEFS_KILLS", 60), false, || ());
}

/// The state folder and the project, each on an ext4 of its own.
struct Disks<'a>(&'a World);

impl Disks<'_> {
    const MOUNT: &'static str = "for disk in state project; do mount -o loop $disk.img $disk; done";
}

impl Drop for Disks<'_> {
    fn drop(&mut self) {
        self.0.sh("cd $WORLD; leasefs stop; umount -l state project");
    }
}

#[test]
fn after_a_power_cut_what_was_synced_is_there_and_commits_are_whole_or_absent() {
    let world = World::new();
    world.sh(&format!("cd $WORLD; mkdir state; for disk in state project; do mkfs.ext4 -q $disk.img 1G; done; {}; rmdir */lost+found", Disks::MOUNT)).ok();
    let _disks = Disks(&world);
    // This ioctl stops a filesystem at once, and drops all that it has not written, its journal too.
    let cut = "import fcntl, os; [fcntl.ioctl(os.open(disk, os.O_RDONLY), 0x8004587D, bytes([2, 0, 0, 0])) for disk in ('state', 'project')]";
    survive(&world, campaign("LEASEFS_KILLS", 30), true, || {
        world.sh(&format!("cd $WORLD; python3 -c \"{cut}\"; for disk in state project; do until umount $disk; do sleep .01; done; done; {}", Disks::MOUNT)).ok();
    });
}
