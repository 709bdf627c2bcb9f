//! Writes a commit's new files beside their places, under names that no task can see.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use leasefs_schema::{Name, RelPath};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Stat, Uid, XattrFlags};
use rustix::io::Errno;

use super::Folder;
use super::plan::{FEW, Plan, Step};
use crate::store::{Entry, Kind, StepError, Store, is_executable};

/// One path of a change set, in the store's terms.
pub struct Edit<'a> {
    pub path: &'a RelPath,
    /// What the gate saw there.
    pub old: Option<Entry>,
    pub new: Option<NewEntry<'a>>,
}

pub type WriteContent<'a> = Box<dyn Fn(&File) -> io::Result<()> + 'a>;

/// `moved_mode` is the permissions that it had in this store before the task moved it.
pub enum NewEntry<'a> {
    Folder { moved_mode: Option<u16> },
    File { executable: bool, moved_mode: Option<u16>, write: WriteContent<'a> },
    Symlink { target: &'a [u8] },
}

pub struct Staging<'a> {
    plan: Plan,
    /// What to write at each staged path; `None` for a folder that only leads to something.
    writes: BTreeMap<RelPath, (RelPath, Option<Edit<'a>>)>,
}

fn too_deep(path: &RelPath) -> io::Error {
    io::Error::other(format!(
        "a path of over 4,050 bytes leaves no room for a temporary name: {path}\nMove or discard it in the task."
    ))
}

impl<'a> Staging<'a> {
    /// Works out the steps for `edits`, which are sorted by path. Writes nothing.
    pub fn new(store: &Folder, commit_id: &str, edits: Vec<Edit<'a>>) -> io::Result<Self> {
        let mut serial = 0;
        let mut temporary_in = |folder: &RelPath| {
            serial += 1;
            let name = Name::new(format!(".leasefs-commit-{commit_id}-{serial}").as_bytes());
            name.and_then(|name| folder.join(&name)).map_err(|_| too_deep(folder))
        };
        let was_folder = |edit: &Edit| edit.old.is_some_and(|old| old.kind == Kind::Folder);
        let going: FxHashSet<&RelPath> = edits.iter().filter(|edit| was_folder(edit)).map(|edit| edit.path).collect();
        let (mut removals, mut folder_removals, mut arrivals) = (Vec::new(), Vec::new(), Vec::new());
        let mut writes = BTreeMap::new();
        // Where each folder's entries are written: itself if it exists, else a staged folder.
        let mut staged_folders: FxHashMap<RelPath, Option<RelPath>> = FxHashMap::from_iter([(RelPath::root(), None)]);

        for edit in edits {
            match edit.old {
                Some(old) if was_folder(&edit) => {
                    folder_removals.push(Step::RemoveFolder { path: edit.path.clone(), mode: old.mode })
                }
                Some(old) if edit.new.is_none() => {
                    let staying = edit.path.ancestors().find(|folder| !going.contains(folder)).unwrap_or_default();
                    removals.push(Step::Remove {
                        path: edit.path.clone(),
                        aside: temporary_in(&staying)?,
                        old: old.version,
                    });
                }
                _ => {}
            }
            if edit.new.is_none() {
                continue;
            }
            let unknown: Vec<_> =
                edit.path.ancestors().take_while(|folder| !staged_folders.contains_key(folder)).collect();
            let own = (edit.path.clone(), Some(edit));
            for (path, edit) in unknown.into_iter().rev().map(|folder| (folder, None)).chain([own]) {
                let parent = path.parent().unwrap_or_default();
                let staged = match &staged_folders[&parent] {
                    Some(folder) => {
                        RelPath::new(&[folder.as_bytes(), path.file_name()].join(&b'/')).map_err(|_| too_deep(&path))?
                    }
                    None if edit.is_none() && store.stat(&path)?.is_some() => {
                        staged_folders.insert(path, None);
                        continue;
                    }
                    None => {
                        let (path, staged) = (path.clone(), temporary_in(&parent)?);
                        arrivals.push(match edit.as_ref().filter(|edit| !was_folder(edit)).and_then(|edit| edit.old) {
                            Some(old) => Step::Swap { path, staged: staged.clone(), old: old.version },
                            None => Step::Place { path, staged: staged.clone() },
                        });
                        staged
                    }
                };
                if edit.as_ref().is_none_or(|edit| matches!(edit.new, Some(NewEntry::Folder { .. }))) {
                    staged_folders.insert(path.clone(), Some(staged.clone()));
                }
                writes.insert(staged, (path, edit));
            }
        }
        let steps = removals.into_iter().chain(folder_removals.into_iter().rev()).chain(arrivals).collect();
        Ok(Self { plan: Plan { steps, ..Plan::default() }, writes })
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Writes everything, durably. The paths that people use are still untouched afterwards.
    pub fn write(&self, store: &Folder) -> Result<(), StepError> {
        let few = self.writes.len() <= FEW;
        let mut parent: Option<(RelPath, OwnedFd, Stat)> = None;
        for (staged, (path, edit)) in &self.writes {
            let mut write = || -> io::Result<()> {
                let folder = staged.parent().unwrap_or_default();
                let (_, opened, stat) = match parent.take() {
                    Some(known) if known.0 == folder => parent.insert(known),
                    _ => {
                        let opened = store.open_folder(&folder)?;
                        let stat = rustix::fs::fstat(&opened)?;
                        parent.insert((folder, opened, stat))
                    }
                };
                Self::write_one(store, opened, stat, staged.file_name(), edit.as_ref(), few)?;
                if few {
                    rustix::fs::fsync(opened)?;
                }
                Ok(())
            };
            write().map_err(|error| StepError::Failed(path.clone(), error))?;
        }
        if few {
            Ok(())
        } else {
            self.plan.sync(store, true).map_err(|error| StepError::Failed(RelPath::root(), error))
        }
    }

    fn write_one(
        store: &Folder,
        parent: &OwnedFd,
        around: &Stat,
        name: &[u8],
        edit: Option<&Edit>,
        sync: bool,
    ) -> io::Result<()> {
        let mode = |bits: u16| Mode::from_raw_mode(bits.into());
        // Root's commit must not leave files that the project's owner cannot change.
        let adopt = || {
            if around.st_uid == 0 || !rustix::process::geteuid().is_root() {
                return Ok(());
            }
            let (uid, gid) = (Uid::from_raw(around.st_uid), Gid::from_raw(around.st_gid));
            rustix::fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
        };
        match edit.and_then(|edit| Some((edit, edit.new.as_ref()?))) {
            None => rustix::fs::mkdirat(parent, name, mode(0o777)).and_then(|()| adopt())?,
            Some((_, NewEntry::Folder { moved_mode })) => {
                let kept_mode = moved_mode.map(|bits| mode(bits & 0o777 | 0o700));
                rustix::fs::mkdirat(parent, name, kept_mode.unwrap_or(mode(0o777))).and_then(|()| adopt())?;
                if let Some(kept_mode) = kept_mode {
                    // The umask has had its say, and the folder above may have passed on its group.
                    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                    let folder = rustix::fs::openat(parent, name, flags, Mode::empty())?;
                    rustix::fs::fchmod(folder, kept_mode | (Mode::from_raw_mode(around.st_mode) & Mode::SGID))?;
                }
            }
            Some((_, NewEntry::Symlink { target })) => {
                rustix::fs::symlinkat(*target, parent, name).and_then(|()| adopt())?
            }
            Some((edit, NewEntry::File { executable, moved_mode, write })) => {
                let replaced = edit.old.filter(|old| old.kind == Kind::File);
                let kept_mode =
                    replaced.map(|old| old.mode).or(*moved_mode).map(|bits| with_execute(bits, *executable));
                let first_mode = if kept_mode.is_some() { 0o600 } else { with_execute(0o666, *executable) };
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(rustix::fs::openat(parent, name, flags, mode(first_mode))?);
                write(&file)?;
                match replaced {
                    Some(_) => Self::inherit(store, &file, edit.path)?,
                    None => adopt()?,
                }
                if let Some(bits) = kept_mode {
                    rustix::fs::fchmod(&file, mode(bits))?;
                }
                if sync {
                    file.sync_all()?;
                }
            }
        }
        Ok(())
    }

    /// Gives `file` the owner and the access control list of the file that it replaces.
    fn inherit(store: &Folder, file: &File, replaced: &RelPath) -> io::Result<()> {
        const ACL: &str = "system.posix_acl_access";
        let Some((old, _)) = store.open_regular(replaced)? else { return Ok(()) };
        let owner = |file: &File| rustix::fs::fstat(file.as_fd()).map(|stat| (stat.st_uid, stat.st_gid));
        let (uid, gid) = owner(&old)?;
        if owner(file)? != (uid, gid) {
            std::os::unix::fs::fchown(file, Some(uid), Some(gid)).map_err(|error| {
                io::Error::other(format!(
                    "its owner {uid}:{gid} cannot be kept ({error}); `chown` it to yourself first"
                ))
            })?;
        }
        let mut acl = [0; 4096];
        let copied = match rustix::fs::fgetxattr(&old, ACL, &mut acl) {
            Ok(len) => return Ok(rustix::fs::fsetxattr(file, ACL, &acl[..len], XattrFlags::empty())?),
            // Its folder may have given it one.
            Err(Errno::NODATA) => rustix::fs::fremovexattr(file, ACL),
            Err(errno) => Err(errno),
        };
        Ok(copied.or_else(|errno| if matches!(errno, Errno::NODATA | Errno::NOTSUP) { Ok(()) } else { Err(errno) })?)
    }
}

/// Set-id bits never survive a task's edit. Whoever may read may execute, as with `chmod +x`.
fn with_execute(mode: u16, executable: bool) -> u16 {
    let mode = mode & 0o777;
    match (is_executable(mode), executable) {
        (false, true) => mode | 0o100 | (mode & 0o444) >> 2,
        (true, false) => mode & 0o666,
        _ => mode,
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;
    use std::path::Path;

    use super::*;
    use crate::store::Identity;

    /// The folder of the store in which the commit is made.
    const IN: &str = "a/b";
    const BEFORE: [&str; 4] = ["edited=old", "gone/deep/a=old", "to-file/b=old", "to-folder=old"];
    const AFTER: [&str; 4] = ["edited=new", "made/on/the-way=new", "to-file=new", "to-folder/c=new"];

    fn contents(root: &Path) -> Vec<String> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let (name, path) = entry.map(|entry| (entry.file_name().into_string().unwrap(), entry.path())).unwrap();
            match path.is_dir() {
                true => contents(&path).iter().map(|file| format!("{name}/{file}")).collect(),
                false => vec![format!("{name}={}", fs::read_to_string(&path).unwrap())],
            }
        };
        let mut all: Vec<_> = fs::read_dir(root).unwrap().flat_map(describe).collect();
        all.sort();
        all
    }

    fn staged() -> (tempfile::TempDir, Folder, Plan) {
        let root = tempfile::tempdir().unwrap();
        for file in BEFORE {
            let path = root.path().join(IN).join(file.trim_end_matches("=old"));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "old").unwrap();
        }
        let store = Folder::open(root.path(), Identity::of(Path::new("/proc")).unwrap()).unwrap();
        let paths = "edited gone gone/deep gone/deep/a made/on/the-way to-file to-file/b to-folder to-folder/c";
        let paths: Vec<_> =
            paths.split(' ').map(|path| RelPath::new(format!("{IN}/{path}").as_bytes()).unwrap()).collect();
        let edit = |path| {
            let write = Box::new(|mut file: &File| file.write_all(b"new"));
            let new = match &format!("{path}=new")[IN.len() + 1..] {
                "to-folder=new" => Some(NewEntry::Folder { moved_mode: None }),
                file => AFTER.contains(&file).then_some(NewEntry::File { executable: false, moved_mode: None, write }),
            };
            Edit { path, old: store.stat(path).unwrap(), new }
        };
        let staging = Staging::new(&store, "t", paths.iter().map(edit).collect()).unwrap();
        let held = staging.plan().hold(&store).unwrap();
        staging.write(&held).unwrap();
        (root, held, staging.plan().clone())
    }

    #[test]
    fn after_any_step_a_commit_can_be_finished_or_undone_wherever_its_folder_has_gone() {
        for done in 0..=staged().2.steps.len() {
            for (finish, moved_to) in [(true, "a"), (false, "a"), (true, "moved"), (false, "moved")] {
                let (root, store, plan) = staged();
                let begun = Plan { steps: plan.steps[..done].to_vec(), ..Plan::default() };
                begun.apply(&store).unwrap();
                fs::rename(root.path().join("a"), root.path().join(moved_to)).unwrap();
                if finish {
                    assert!(plan.resume(&store).is_empty());
                } else {
                    begun.undo(&store).unwrap();
                }
                plan.clean_up(&store).unwrap();
                let found = contents(&root.path().join(moved_to).join("b"));
                assert_eq!(found, if finish { AFTER } else { BEFORE }, "after {done} steps, in {moved_to}");
            }
        }
    }

    #[test]
    fn a_folder_that_moves_after_staging_stops_the_commit_and_keeps_nothing_of_it() {
        for is_replaced in [false, true] {
            let (root, store, plan) = staged();
            fs::rename(root.path().join(IN), root.path().join("moved")).unwrap();
            if is_replaced {
                fs::create_dir(root.path().join(IN)).unwrap();
            }
            std::assert_matches!(plan.apply(&store), Err(StepError::Changed(path)) if path.to_string() == IN);
            plan.clean_up(&store).unwrap();
            assert_eq!(contents(root.path()), BEFORE.map(|file| format!("moved/{file}")));
        }
    }

    #[test]
    fn a_host_edit_after_staging_stops_the_commit_and_survives() {
        for (path, content) in
            [("to-folder", "the user's"), ("gone/deep/a", "the user's"), ("gone/new", "x"), ("made", "x")]
        {
            let (root, store, plan) = staged();
            fs::write(root.path().join(IN).join(path), content).unwrap();
            let mut expected: Vec<_> = contents(root.path());
            expected.retain(|file| !file.contains(".leasefs-commit-"));
            std::assert_matches!(plan.apply(&store), Err(StepError::Changed(_)), "{path}");
            plan.undo(&store).unwrap();
            plan.clean_up(&store).unwrap();
            assert_eq!(contents(root.path()), expected);
        }
    }
}
