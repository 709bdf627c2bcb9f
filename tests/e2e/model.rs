//! Random operations, snapshots, rollbacks, forks and undos on a mount and on a plain folder, which must agree in errnos, in what they
//! show, and in what is committed. `LEASEFS_MODEL_SEEDS=100..900` picks other cases.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::fs::{CWD, FallocateFlags, RenameFlags};

use crate::world::{World, eventually};

const STEPS: usize = 600;
const NAMES: [&str; 6] = ["a", "b", "c", "d", "a.b", "e"];

#[derive(Debug)]
enum Step {
    Replace(PathBuf, u8, usize),
    Append(PathBuf, u8, usize),
    WriteAt(PathBuf, u64, u8, usize),
    Truncate(PathBuf, u64),
    Punch(PathBuf, u64, u64),
    Chmod(PathBuf, u32),
    Read(PathBuf),
    MakeFolder(PathBuf),
    RemoveFolder(PathBuf),
    RemoveTree(PathBuf),
    Unlink(PathBuf),
    Rename(PathBuf, PathBuf, RenameFlags),
    Link(PathBuf, PathBuf),
    Symlink(&'static str, PathBuf),
    /// Opens, unlinks, writes and reads back.
    UseUnlinked(PathBuf),
}

impl Step {
    /// Most steps can succeed; the rest meet every kind of wrong path.
    fn random(random: &mut Rng, root: &Path) -> Self {
        let (folders, others): (Vec<_>, Vec<_>) =
            walk(root).unwrap().into_iter().partition(|(_, metadata)| metadata.is_dir());
        let mut pick = |usual: &[(PathBuf, fs::Metadata)]| {
            let among = [&folders, &others, usual, usual, usual, usual][random.usize(..6)];
            random.choice(among).map(|(path, _)| path.clone())
        };
        let (file, folder, any, parent) =
            (pick(&others), pick(&folders), pick(&[&folders[..], &others].concat()), pick(&folders));
        let parent = parent.filter(|parent| parent.iter().count() < 4 && random.u8(..5) > 0).unwrap_or_default();
        let new = parent.join(NAMES[random.usize(..NAMES.len())]);
        let [old, folder, any] = [file, folder, any].map(|path| path.unwrap_or(new.clone()));
        let (byte, len, offset) = (random.u8(..), [0, 5, 5000, 200_000][random.usize(..4)], random.u64(..9000));
        match random.u8(..22) {
            0..3 => Self::Replace(new, byte, len),
            3 => Self::Append(old, byte, len),
            4 => Self::WriteAt(old, offset, byte, len),
            5 => Self::Truncate(old, offset),
            6 => Self::Punch(old, offset, len as u64 + 1),
            7 => Self::Chmod(old, [0o644, 0o755][random.usize(..2)]),
            8 => Self::Read(old),
            9..12 => Self::MakeFolder(new),
            12 => Self::RemoveFolder(folder),
            13 if random.u8(..4) == 0 => Self::RemoveTree(folder),
            13 | 14 => Self::Unlink(old),
            15 | 16 => Self::Rename(any, new, RenameFlags::empty()),
            17 => Self::Rename(any, new, RenameFlags::NOREPLACE),
            18 => Self::Rename(any, old, RenameFlags::EXCHANGE),
            19 => Self::Link(old, new),
            20 => Self::Symlink(NAMES[random.usize(..NAMES.len())], new),
            _ => Self::UseUnlinked(old),
        }
    }

    /// What it read, or its errno.
    fn apply(&self, root: &Path) -> Result<blake3::Hash, Option<i32>> {
        let at = |path| root.join(path);
        let open = |path| File::options().read(true).write(true).open(at(path));
        let mut read = Vec::new();
        let outcome = match self {
            Self::Replace(path, byte, len) => fs::write(at(path), vec![*byte; *len]),
            Self::Append(path, byte, len) => {
                File::options().append(true).open(at(path)).and_then(|mut file| file.write_all(&vec![*byte; *len]))
            }
            Self::WriteAt(path, offset, byte, len) => {
                open(path).and_then(|file| file.write_all_at(&vec![*byte; *len], *offset))
            }
            Self::Truncate(path, len) => open(path).and_then(|file| file.set_len(*len)),
            Self::Punch(path, offset, len) => open(path).and_then(|file| {
                Ok(rustix::fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, *offset, *len)?)
            }),
            Self::Chmod(path, mode) => open(path).and_then(|file| file.set_permissions(Permissions::from_mode(*mode))),
            Self::Read(path) => fs::read(at(path)).map(|bytes| read = bytes),
            Self::MakeFolder(path) => fs::create_dir(at(path)),
            Self::RemoveFolder(path) => fs::remove_dir(at(path)),
            Self::RemoveTree(path) => fs::remove_dir_all(at(path)),
            Self::Unlink(path) => fs::remove_file(at(path)),
            Self::Rename(from, to, flags) => {
                rustix::fs::renameat_with(CWD, at(from), CWD, at(to), *flags).map_err(io::Error::from)
            }
            Self::Link(from, to) => fs::hard_link(at(from), at(to)),
            Self::Symlink(target, path) => symlink(target, at(path)),
            Self::UseUnlinked(path) => open(path).and_then(|mut file| {
                fs::remove_file(at(path))?;
                file.write_all_at(b"late", 2)?;
                io::Read::read_to_end(&mut file, &mut read).map(drop)
            }),
        };
        outcome.map(|()| blake3::hash(&read)).map_err(|error| error.raw_os_error())
    }
}

fn walk(root: &Path) -> io::Result<Vec<(PathBuf, fs::Metadata)>> {
    let (mut all, mut folders) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder))? {
            let path = folder.join(entry?.file_name());
            let metadata = fs::symlink_metadata(root.join(&path))?;
            folders.extend(metadata.is_dir().then(|| path.clone()));
            all.push((path, metadata));
        }
    }
    all.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(all)
}

/// Every path's type, execute bit and content; with `links`, its link count too.
fn view(root: &Path, links: bool) -> io::Result<BTreeMap<PathBuf, String>> {
    let describe = |(path, metadata): (PathBuf, fs::Metadata)| {
        let description = if metadata.is_dir() {
            "folder".into()
        } else if metadata.is_symlink() {
            format!("link to {}", fs::read_link(root.join(&path))?.display())
        } else {
            format!(
                "{:o} {} {:.8}",
                metadata.mode() & 0o100,
                metadata.len(),
                blake3::hash(&fs::read(root.join(&path))?).to_hex()
            )
        };
        Ok((path, if links { format!("{description} x{}", metadata.nlink()) } else { description }))
    };
    walk(root)?.into_iter().map(describe).collect()
}

fn run_case(seed: u64) {
    let (world, mut random) = (World::new(), Rng::with_seed(seed));
    let plain = world.root().join("plain");
    fs::create_dir(&plain).unwrap();
    let mut log = Vec::new();
    // A store's own hard links show as separate files, so it starts without any.
    for step in (0..200).map(|_| Step::random(&mut random, &plain)).filter(|step| !matches!(step, Step::Link(..))) {
        assert_eq!(step.apply(&plain), step.apply(&world.project));
    }
    let mut mounted = world.mount();
    let same = |root: &Path, links, log: &[String]| {
        let (found, expected) = (view(root, links).unwrap(), view(&plain, links).unwrap());
        let differing: Vec<_> = found
            .keys()
            .chain(expected.keys())
            .filter(|path| found.get(*path) != expected.get(*path))
            .take(4)
            .collect();
        let differences: Vec<_> =
            differing.into_iter().map(|path| (path, found.get(path), expected.get(path))).collect();
        assert!(differences.is_empty(), "{}\nseed {seed}, in {}: {differences:#?}", log.join("\n"), root.display());
    };
    // The snapshots since the host last changed, and the host's files before each commit since it was last edited.
    let (mut snapshots, mut before_commits) = (Vec::new(), Vec::new());
    let commit = |paths: &str, before_commits: &mut Vec<_>| {
        let before = view(&world.project, false).unwrap();
        let has_landed = world.sh(&format!("leasefs commit t --approve {paths}")).ok().starts_with("Committed");
        before_commits.extend(has_landed.then_some(before));
        before_commits.drain(..before_commits.len().saturating_sub(10));
        has_landed
    };
    for number in 0..STEPS {
        let choice = random.u8(..100);
        match choice {
            0 | 1 => {
                log.push(["remount", "kill the broker"][usize::from(choice)].into());
                if choice == 1 {
                    world.kill_broker();
                }
                drop(mounted);
                mounted = world.mount();
            }
            2 => {
                log.push("commit".into());
                let has_landed = commit("", &mut before_commits);
                snapshots.clear();
                same(&world.project, false, &log);
                // Only a commit of something forgets what the task has read.
                let files = view(&plain, true)
                    .unwrap()
                    .into_iter()
                    .filter(|(_, about)| about.starts_with('0') && about.ends_with("x1"));
                if let Some((path, _)) =
                    random.choice(files.collect::<Vec<_>>()).filter(|_| has_landed && random.bool())
                {
                    let step = if random.bool() {
                        Step::Replace(path, 7, 77)
                    } else {
                        Step::Rename(path, "by-host".into(), RenameFlags::NOREPLACE)
                    };
                    before_commits.clear();
                    log.push(format!("host: {step:?}"));
                    assert_eq!(step.apply(&plain), step.apply(&world.project));
                    eventually(&format!("the host's edit to show, with seed {seed} after\n{}", log.join("\n")), || {
                        view(&mounted.at, false).ok() == view(&plain, false).ok()
                    });
                }
            }
            3 => {
                let changes = world.sh("leasefs diff t --name-status").ok();
                if let Some(line) = random.choice(changes.lines().collect::<Vec<_>>()) {
                    log.push(format!("commit {line}"));
                    commit(&line[2..], &mut before_commits);
                    snapshots.clear();
                }
            }
            4 | 5 => same(&mounted.at, true, &log),
            6 | 7 => {
                log.push(format!("snapshot {number}"));
                world.sh(&format!("leasefs snapshot t {number}; cp -a $WORLD/plain $WORLD/{number}")).ok();
                snapshots.push(number);
            }
            8 | 9 if !snapshots.is_empty() => {
                let name = random.choice(&snapshots).unwrap();
                log.push(format!("rollback {name}"));
                world.sh(&format!("leasefs rollback t {name}; cd $WORLD; rm -r plain; cp -a {name} plain")).ok();
                same(&mounted.at, true, &log);
            }
            10 if !before_commits.is_empty() => {
                log.push("undo".into());
                world.sh("leasefs undo t").ok();
                assert!(view(&world.project, false).ok() == before_commits.pop(), "{}\nseed {seed}", log.join("\n"));
                same(&mounted.at, true, &log);
                snapshots.clear();
            }
            11 if random.u8(..3) == 0 => {
                log.push("go on in a fork".into());
                world.sh("leasefs fork t f; leasefs discard t; leasefs fork f t; leasefs discard f").ok();
                drop(mounted);
                (mounted, snapshots, before_commits) = (world.mount(), Vec::new(), Vec::new());
            }
            _ => {
                let step = Step::random(&mut random, &plain);
                let (found, expected) = (step.apply(&mounted.at), step.apply(&plain));
                log.push(format!("{step:?} {:?}", expected.map(drop)));
                assert_eq!(found, expected, "{}\nseed {seed}", log.join("\n"));
            }
        }
    }
    same(&mounted.at, true, &log);
    world.sh("leasefs commit t --approve; leasefs diff t | is ''").ok();
    same(&world.project, false, &log);
}

#[test]
fn a_mount_agrees_with_a_plain_folder() {
    let seeds = std::env::var("LEASEFS_MODEL_SEEDS").unwrap_or("0..40".into());
    let (first, end) = seeds.split_once("..").expect("a range such as 0..40");
    (first.parse().unwrap()..end.parse().unwrap()).for_each(run_case);
}
