//! What a task's git folder starts as.
//!
//! At first use, HEAD, the refs and the index are copied together into a seed folder, with a config
//! that holds no credential.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use leasefs_schema::RelPath;
use serde::{Deserialize, Serialize};

use super::history::{History, Judge, Lendable, Sensitivity};
use super::repository::read_unlinked;
use super::{Refs, Repository, config};
use crate::disk::{self, if_present};
use crate::monitor::Monitor;
use crate::overlay::store_ino;
use crate::store::{Folder, Store};

pub const LENT: &str = "leasefs";
const BARRED: &str = "barred";
/// How often, 20 ms apart, to look for a moment in which the host's git is not mid-commit.
const QUIET_TRIES: usize = 50;

pub struct GitSettings {
    /// Where this mount's seeds are kept.
    pub seeds: PathBuf,
    /// Where the broker keeps what it has worked out about histories.
    pub histories: PathBuf,
    /// Equal for two mounts that may read the same paths.
    pub rules: String,
    /// No manifest gets history that holds a labelled path.
    pub monitor: Arc<Monitor>,
    /// The manifest's `git_history`.
    pub trust_history: bool,
    /// The owner that the mount shows.
    pub owner: (u32, u32),
}

/// What a seed was made from. It is stored beside the seed.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    pub work_tree: RelPath,
    pub refs: Refs,
    /// Why the task has no history.
    pub withheld: Option<String>,
    /// Why it has lost the history that it began with.
    #[serde(skip)]
    pub barred: Option<String>,
}

pub struct Private {
    pub origin: Origin,
    pub seed: Arc<Folder>,
    pub loan: Option<Loan>,
}

pub struct Loan {
    pub lendable: Lendable,
    /// The repacked objects, then the host's object folders.
    pub folders: Vec<Arc<Folder>>,
}

fn read_origin(folder: &Path) -> io::Result<Option<Origin>> {
    let Some(bytes) = if_present(fs::read(folder.join("origin")))? else { return Ok(None) };
    let barred = if_present(fs::read_to_string(folder.join(BARRED)))?;
    Ok(Some(Origin { barred, ..postcard::from_bytes(&bytes).map_err(io::Error::other)? }))
}

impl GitSettings {
    /// The origins of the git folders that the task has used.
    pub fn origins(&self) -> io::Result<Vec<Origin>> {
        let mut origins = Vec::new();
        for entry in if_present(fs::read_dir(&self.seeds))?.into_iter().flatten() {
            origins.extend(read_origin(&entry?.path())?);
        }
        origins.sort_by(|a, b| a.work_tree.cmp(&b.work_tree));
        Ok(origins)
    }

    pub(super) fn open(
        &self,
        store: &Folder,
        repository: &Repository,
        work_tree: &RelPath,
        judge: Judge,
    ) -> io::Result<Private> {
        let folder = self.seeds.join(&blake3::hash(work_tree.as_bytes()).to_hex()[..32]);
        let seed = folder.join("seed");
        let (origin, loan) = match read_origin(&folder)? {
            Some(origin) if origin.withheld.is_some() => (origin, None),
            Some(origin) => {
                let loan = self.borrow(store, repository, &origin.refs, &seed, judge)?;
                match &loan {
                    Ok(_) => drop(if_present(fs::remove_file(folder.join(BARRED)))?),
                    Err(path) => {
                        fs::write(folder.join(BARRED), format!("it holds {path}, which the task may no longer read"))?
                    }
                }
                (origin, loan.ok())
            }
            None => {
                let mut origin =
                    Origin { work_tree: work_tree.clone(), refs: Refs::default(), withheld: None, barred: None };
                let attempt = self.seed_with_history(store, repository, &seed, &mut origin, judge);
                let loan = attempt.unwrap_or_else(|error| Err(error.to_string()));
                let loan = loan.map_err(|reason| origin.withheld = Some(reason)).ok();
                if loan.is_none() {
                    let branch = Some(origin.refs.head).filter(|head| head.starts_with("ref: "));
                    origin.refs = Refs { head: branch.unwrap_or("ref: refs/heads/main".into()), ..Refs::default() };
                    let config = config::private_config(repository);
                    start_seed(
                        &seed,
                        &origin.refs,
                        &config.unwrap_or(config::format_section(repository.hash_kind()).into()),
                    )?;
                }
                fs::write(seed.join("info/exclude"), repository.shareable_excludes())?;
                // The task's journal will build on the seed, so the seed must be on the disk first.
                disk::sync_tree(&seed)?;
                disk::replace_durably(&folder.join("origin"), &postcard::to_vec(&origin).map_err(io::Error::other)?)?;
                (origin, loan)
            }
        };
        Ok(Private { origin, seed: Arc::new(store.open_other(&seed)?), loan })
    }

    /// The inner error is the reason, for a person, why the task gets no history.
    fn seed_with_history(
        &self,
        store: &Folder,
        repository: &Repository,
        seed: &Path,
        origin: &mut Origin,
        judge: Judge,
    ) -> io::Result<Result<Loan, String>> {
        const OVERRIDE: &str = "`git_history = true` on the mount serves it anyway";
        if !self.trust_history && !repository.belongs_to_work_tree()? {
            return Ok(Err(format!("its .git leads to a repository that does not point back; {OVERRIDE}")));
        }
        let (mut index, indexed_at) = read_together(repository, &mut origin.refs)?;
        start_seed(seed, &origin.refs, &config::private_config(repository)?)?;

        // With the inode numbers and owner that the mount shows, git need not hash the files again.
        for (entry, path) in index.entries_mut_with_paths() {
            let path = if origin.work_tree.is_root() {
                path.to_vec()
            } else {
                [origin.work_tree.as_bytes(), path].join(&b'/')
            };
            entry.stat.ino = store_ino(&path) as u32;
            (entry.stat.uid, entry.stat.gid) = self.owner;
        }
        let extensions = gix_index::write::Extensions::Given {
            tree_cache: true,
            resolve_undo: false,
            untracked_cache: false,
            end_of_index_entry: false,
        };
        let mut bytes = Vec::new();
        let written = index.write_to(&mut bytes, gix_index::write::Options { extensions, skip_hash: false });
        written.map_err(|error| io::Error::other(error.to_string()))?;
        fs::write(seed.join("index"), bytes)?;
        // Git distrusts entries that are as new as their index, and must go on doing so.
        indexed_at.map_or(Ok(()), |time| fs::File::open(seed.join("index"))?.set_modified(time))?;
        for (from, name) in [
            (&repository.common_dir, "shallow"),
            (&repository.git_dir, "info/sparse-checkout"),
            (&repository.common_dir, "info/attributes"),
        ] {
            read_unlinked(&from.join(name))?.map_or(Ok(()), |bytes| fs::write(seed.join(name), bytes))?;
        }

        let loan = match self.borrow(store, repository, &origin.refs, seed, judge)? {
            Ok(loan) => loan,
            Err(path) if self.is_labelled(&repository.checkouts(), &path) => {
                return Ok(Err(format!(
                    "it holds {path}, which is labelled; after `leasefs labels --clear`, a new task gets it"
                )));
            }
            Err(path) => return Ok(Err(format!("it holds {path}, which the task may not read; {OVERRIDE}"))),
        };
        let mut alternates = String::new();
        for number in 0..loan.folders.len() {
            fs::create_dir_all(seed.join(LENT).join(number.to_string()))?;
            alternates += &format!("../{LENT}/{number}\n");
        }
        fs::write(seed.join("objects/info/alternates"), alternates)?;
        Ok(Ok(loan))
    }

    fn is_labelled(&self, checkouts: &[PathBuf], path: &RelPath) -> bool {
        checkouts.iter().any(|checkout| self.monitor.is_labelled(&path.under(checkout)))
    }

    pub(super) fn borrow(
        &self,
        store: &Folder,
        repository: &Repository,
        refs: &Refs,
        seed: &Path,
        judge: Judge,
    ) -> io::Result<Result<Loan, RelPath>> {
        let shallow = if_present(fs::read(repository.common_dir.join("shallow")))?.unwrap_or_default();
        let mut key = format!("{:?} {:?} {} {shallow:?}", store.path(), repository.work_tree, self.rules);
        let checkouts = if self.monitor.has_labels() { repository.checkouts() } else { Vec::new() };
        key.extend(checkouts.iter().map(|checkout| format!("{checkout:?}{}", self.monitor.fingerprint())));
        let judge = &mut |path: &RelPath| {
            if self.is_labelled(&checkouts, path) { Ok(Sensitivity::Forbidden) } else { judge(path) }
        };
        let mut history = History::of(repository, &seed.join("index"), &self.histories, &key, judge)?;
        let lendable = match history.vet(&refs.tips(), judge)? {
            Ok(lendable) => lendable,
            Err(path) => return Ok(Err(path)),
        };
        let folders = [history.repacked_folder()].into_iter().chain(repository.object_folders());
        let folders = folders.map(|folder| store.open_other(&folder).map(Arc::new)).collect::<io::Result<_>>()?;
        Ok(Ok(Loan { lendable, folders }))
    }
}

/// Reads the refs and the index of one moment. A ref that is newer than its index would make the
/// task's next commit revert the user's last.
fn read_together(
    repository: &Repository,
    refs: &mut Refs,
) -> io::Result<(gix_index::File, Option<std::time::SystemTime>)> {
    let indexed_at = || if_present(fs::metadata(repository.index_path()).and_then(|index| index.modified()));
    for tries_left in (0..QUIET_TRIES).rev() {
        let before = indexed_at()?;
        let index = repository.read_index(&repository.index_path())?;
        *refs = Refs::of(repository)?;
        // A lock that outlasts every try belongs to an open editor, or to a git that died.
        let is_locked = repository.git_dir.join("index.lock").exists() && tries_left > 0;
        if !is_locked && indexed_at()? == before {
            return Ok((index, before));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Err(io::Error::other("the host's index kept changing"))
}

/// Makes `seed` an empty git folder with these refs.
fn start_seed(seed: &Path, refs: &Refs, config: &str) -> io::Result<()> {
    if_present(fs::remove_dir_all(seed))?;
    seed.parent().map_or(Ok(()), disk::create_private_folder)?;
    for folder in ["objects/info", "objects/pack", "refs/heads", "refs/tags", "info", "hooks"] {
        fs::create_dir_all(seed.join(folder))?;
    }
    fs::write(seed.join("config"), config)?;
    fs::write(seed.join("HEAD"), format!("{}\n", refs.head))?;
    fs::write(
        seed.join("packed-refs"),
        refs.ids.iter().map(|(name, id)| format!("{id} {name}\n")).collect::<String>(),
    )?;
    refs.symbolic.iter().try_for_each(|(name, target)| {
        let path = seed.join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(path, format!("ref: {target}\n"))
    })
}
