//! A task's overlays as they were at some moment. The stores under them are not frozen.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use leasefs_schema::{Mount, TaskName};
use serde::{Deserialize, Serialize};

use crate::audit::{Entry, Kind};
use crate::disk::{self, if_present};
use crate::error::{Doing, Error, Result};
use crate::overlay::Overlay;
use crate::task::Work;
use crate::time::now_ms;
use crate::workspace::Workspace;

const AUTOMATIC: &str = "before-";
/// The snapshots before these steps are only a convenience, since the steps drop no work.
const HARMLESS_STEPS: [&str; 2] = ["run", "commit"];
const MAX_EXPENDABLE: usize = 20;
const MAX_SNAPSHOTS: usize = 1000;
const OVERLAYS: &str = "overlays";

/// Stored as `about` in its folder.
#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub name: String,
    /// Counts up within a task.
    number: u64,
    pub taken_ms: u64,
    /// Equal for two snapshots of one state.
    state: String,
}

impl Snapshot {
    /// The others may be the only copy of some work.
    pub fn is_expendable(&self) -> bool {
        HARMLESS_STEPS.iter().any(|step| self.name.starts_with(&format!("{AUTOMATIC}{step}-")))
    }
}

fn home(work: &Work) -> PathBuf {
    work.task.folder.join("snapshots")
}

/// Oldest first.
pub fn list(work: &Work) -> Result<Vec<Snapshot>> {
    let read = || -> io::Result<_> {
        let mut all = Vec::new();
        for entry in if_present(fs::read_dir(home(work)))?.into_iter().flatten() {
            let entry = entry?;
            let about = if_present(fs::read(entry.path().join("about")))?;
            // One that a crash or a power failure cut short does not count.
            let about = about.and_then(|bytes| serde_json::from_slice::<Snapshot>(&bytes).ok());
            all.extend(about.filter(|about| entry.file_name() == about.name.as_str()));
        }
        all.sort_by_key(|snapshot| snapshot.number);
        Ok(all)
    };
    read().doing(|| "list the snapshots".into())
}

/// The folder of the snapshot of this name.
fn find(work: &Work, name: &str) -> Result<PathBuf> {
    let missing = || {
        let task = &work.task.name;
        Error::NotFound(format!("task {task} has no snapshot {name:?}\n`leasefs snapshot {task}` lists them."))
    };
    list(work)?.iter().find(|snapshot| snapshot.name == name).map(|_| home(work).join(name)).ok_or_else(missing)
}

pub fn take(work: &Work, name: &TaskName) -> Result<Snapshot> {
    let (task, earlier) = (&work.task.name, list(work)?);
    if name.as_str().starts_with(AUTOMATIC) {
        return Err(Error::Invalid(format!(
            "names that start with {AUTOMATIC} are for automatic snapshots\nChoose another."
        )));
    }
    if earlier.iter().any(|snapshot| snapshot.name == name.as_str()) {
        return Err(Error::Precondition(format!(
            "task {task} has a snapshot {name} already\nChoose another name, or --delete it."
        )));
    }
    if earlier.len() >= MAX_SNAPSHOTS || !make_room(work, MAX_EXPENDABLE)? {
        return Err(Error::Precondition(format!(
            "the snapshots of task {task} are at their limit: {MAX_SNAPSHOTS}, or as many bytes as its quota\nDelete some with `leasefs snapshot {task} NAME --delete`."
        )));
    }
    make_durable(work, freeze(work, |_| name.to_string(), &earlier)?)
}

/// For a step that drops work.
pub fn take_before(work: &Work, step: &str) -> Result<Snapshot> {
    make_durable(work, freeze(work, |number| format!("{AUTOMATIC}{step}-{number}"), &list(work)?)?)
}

fn make_durable(work: &Work, snapshot: Snapshot) -> Result<Snapshot> {
    sync(&home(work).join(&snapshot.name)).map(|()| snapshot).doing(|| "save the snapshot".into())
}

/// For one of the harmless steps. Only so many are kept, and none twice.
pub fn take_expendable(work: &Work, step: &str) -> Result<Snapshot> {
    make_room(work, MAX_EXPENDABLE - 1)?;
    let earlier = list(work)?;
    let snapshot = freeze(work, |number| format!("{AUTOMATIC}{step}-{number}"), &earlier)?;
    if let Some(twin) = earlier
        .last()
        .filter(|last| last.name.starts_with(&format!("{AUTOMATIC}{step}-")) && last.state == snapshot.state)
    {
        delete(work, &twin.name)?;
    }
    Ok(snapshot)
}

fn freeze(work: &Work, name: impl FnOnce(u64) -> String, earlier: &[Snapshot]) -> Result<Snapshot> {
    let number = earlier.last().map_or(1, |last| last.number + 1);
    let name = name(number);
    let folder = home(work).join(&name);
    let frozen = work.hold_still(|| -> io::Result<_> {
        if_present(fs::remove_dir_all(&folder))?;
        let snapshot = Snapshot { name, number, taken_ms: now_ms(), state: copy_overlays(&work.task.folder, &folder)? };
        fs::write(folder.join("about"), serde_json::to_vec(&snapshot)?).map(|()| snapshot)
    })?;
    frozen.doing(|| "take the snapshot".into())
}

fn copy_overlays(from: &Path, to: &Path) -> io::Result<String> {
    disk::create_private_folder(to)?;
    let mut marks = BTreeMap::new();
    for entry in if_present(fs::read_dir(from.join(OVERLAYS)))?.into_iter().flatten() {
        let entry = entry?;
        marks.insert(entry.file_name(), Overlay::freeze(&entry.path(), &to.join(OVERLAYS).join(entry.file_name()))?);
    }
    Ok(format!("{marks:?}"))
}

/// With the folders that lead to it.
fn sync(folder: &Path) -> io::Result<()> {
    disk::sync_tree(folder).and_then(|()| folder.ancestors().take(3).try_for_each(disk::sync_folder))
}

pub fn delete(work: &Work, name: &str) -> Result<()> {
    let folder = find(work, name)?;
    fs::remove_file(folder.join("about"))
        .and_then(|()| fs::remove_dir_all(folder))
        .doing(|| "delete the snapshot".into())
}

/// Deletes the oldest expendable snapshots, until at most `count` of them are left and all
/// snapshots keep no more alive than the task's quota. Says whether that was reached.
fn make_room(work: &Work, count: usize) -> Result<bool> {
    let whole = list(work)?;
    remove_remains(work, &whole).doing(|| "remove the remains of a snapshot".into())?;
    let expendable: Vec<_> = whole.into_iter().filter(Snapshot::is_expendable).collect();
    let fits =
        || Ok(held_bytes(work).doing(|| "measure the snapshots".into())? <= work.grant.claims.manifest.quota.bytes.0);
    for (index, oldest) in expendable.iter().enumerate() {
        if expendable.len() - index <= count && fits()? {
            return Ok(true);
        }
        delete(work, &oldest.name)?;
    }
    fits()
}

/// A snapshot whose taking or deleting was cut short is in no list, and would keep its space for good.
fn remove_remains(work: &Work, whole: &[Snapshot]) -> io::Result<()> {
    for entry in if_present(fs::read_dir(home(work)))?.into_iter().flatten() {
        let entry = entry?;
        if whole.iter().all(|snapshot| entry.file_name() != snapshot.name.as_str()) {
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}

/// The length of the files that the snapshots have and the task no longer has.
fn held_bytes(work: &Work) -> io::Result<u64> {
    fn gather(folder: &Path, lengths: &mut BTreeMap<u64, u64>) -> io::Result<()> {
        for entry in if_present(fs::read_dir(folder))?.into_iter().flatten() {
            let entry = entry?;
            match if_present(entry.metadata())? {
                Some(metadata) if metadata.is_dir() => gather(&entry.path(), lengths)?,
                metadata => lengths.extend(metadata.map(|metadata| (metadata.ino(), metadata.len()))),
            }
        }
        Ok(())
    }
    let (mut held, mut live) = (BTreeMap::new(), BTreeMap::new());
    gather(&home(work), &mut held)?;
    gather(&work.task.folder.join(OVERLAYS), &mut live)?;
    Ok(held.iter().filter(|(ino, _)| !live.contains_key(ino)).map(|(_, len)| len).sum())
}

/// One mount of a snapshot, under the task's present rules.
pub fn open(work: &Work, name: &str, mount: &Mount) -> Result<Workspace> {
    work.load_copy(mount, &find(work, name)?.join(OVERLAYS).join(&mount.name))
}

/// Returns the snapshot that takes the rollback back.
pub fn roll_back(work: &mut Work, name: &str) -> Result<Snapshot> {
    work.task.check_is_not_evidence()?;
    let mut steps = Vec::new();
    for mount in work.mounts() {
        let earlier = open(work, name, &mount)?;
        if work.overlay_folder(&mount).exists() || !earlier.overlay.is_blank() {
            steps.push((work.workspace(&mount)?, earlier));
        }
    }
    work.record(Entry::new(Kind::Change, "rollback").with_detail(name))?;
    let before = take_before(work, "rollback")?;
    let rolled = steps.iter().try_for_each(|(workspace, earlier)| workspace.lock().roll_back(&earlier.overlay));
    work.task.flush(|_| true)?;
    rolled.map(|()| before).doing(|| format!("finish the rollback to {name}"))
}

/// Gives the task in the folder `to` the work of this one, as it is or as a snapshot has it.
pub fn fork(work: &Work, snapshot: Option<&str>, to: PathBuf) -> Result<()> {
    let from = snapshot.map_or(Ok(work.task.folder.clone()), |name| find(work, name))?;
    let copy =
        || copy_overlays(&from, &to).and_then(|_| disk::link_tree(&work.task.folder.join("git"), &to.join("git")));
    work.hold_still(copy)?.and_then(|()| sync(&to)).doing(|| format!("copy the work of task {}", work.task.name))
}
