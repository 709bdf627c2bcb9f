//! Brings a task's commits to the host without trusting anything that the task wrote.
//!
//! Only object files leave the task's git folder. They go to a repository that has the
//! broker's config, and from there through `git index-pack --strict` into a second one, which
//! computes every id anew and checks every object. The gate looks at the second only.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use leasefs_schema::RelPath;
use leasefs_schema::text::escape_text;

use super::repository::{alternate, range};
use super::{Repository, Touched, config};
use crate::disk::{self, if_present};
use crate::store::SYMLINK_MODE;
use crate::store::git::{Git, file_of, is_object_id};

const MAX_LISTED_COMMITS: usize = 1000;

/// A bare repository that borrows the host's objects. It is deleted when it is dropped.
struct Sieve {
    folder: PathBuf,
    git: Git,
}

impl Sieve {
    fn new(host: &Repository, parent: &Path) -> io::Result<Self> {
        let folder = parent.join(disk::random_hex());
        let git = Git::new(&folder).with_env("GIT_CONFIG_GLOBAL", "/dev/null").with_env("GIT_CONFIG_NOSYSTEM", "1");
        let sieve = Self { folder, git };
        for name in ["objects/info", "objects/pack", "refs"] {
            disk::create_private_folder(&sieve.folder.join(name))?;
        }
        let write = |name, bytes: &[u8]| fs::write(sieve.folder.join(name), bytes);
        write("HEAD", b"ref: refs/heads/none\n")?;
        write("config", (config::format_section(host.hash_kind()).to_owned() + "[core]\n\tbare = true\n").as_bytes())?;
        write("objects/info/alternates", alternate(&host.common_dir.join("objects")).as_bytes())?;
        if_present(fs::read(host.common_dir.join("shallow")))?.map_or(Ok(()), |bytes| write("shallow", &bytes))?;
        Ok(sieve)
    }

    fn temporary_file(&self) -> io::Result<File> {
        disk::private_file().open(self.folder.join(disk::random_hex()))
    }

    fn take_pack(&self, mut pack: File, strictness: &[&str]) -> io::Result<()> {
        pack.rewind()?;
        self.git.run(&[&["index-pack", "--stdin"], strictness].concat(), pack, discard)
    }
}

impl Drop for Sieve {
    fn drop(&mut self) {
        // What is left is removed with the task.
        fs::remove_dir_all(&self.folder).ok();
    }
}

fn discard(output: &mut dyn io::Read) -> io::Result<()> {
    io::copy(output, &mut io::sink()).map(drop)
}

/// A task's objects, as it wrote them.
pub struct Unverified {
    host: Repository,
    sieve: Sieve,
}

impl Unverified {
    pub fn new(host: &Repository, parent: &Path) -> io::Result<Self> {
        Ok(Self { host: host.clone(), sieve: Sieve::new(host, parent)? })
    }

    /// Takes the file at this path of the task's `objects` folder, if it is an object or a pack.
    pub fn add(&self, path: &RelPath, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        match str::from_utf8(path.as_bytes()).ok().and_then(|path| path.split_once('/')) {
            Some(("pack", name)) if name.ends_with(".pack") && !name.starts_with('.') => {
                let pack = self.sieve.temporary_file()?;
                write(&pack)?;
                self.sieve.take_pack(pack, &[])
            }
            Some((head, tail)) if head.len() == 2 && is_object_id(&[head, tail].concat()) => {
                let folder = self.sieve.folder.join("objects").join(head);
                disk::create_private_folder(&folder)?;
                write(&disk::private_file().open(folder.join(tail))?)
            }
            _ => Ok(()),
        }
    }

    /// The short id and subject of each commit that `tips` reach and `known` do not.
    pub fn describe(&self, tips: &[String], known: &[String], walk: bool) -> io::Result<Vec<String>> {
        let limit = format!("--max-count={MAX_LISTED_COMMITS}");
        let mut args =
            vec!["rev-list", "--ignore-missing", "--no-commit-header", "--format=%h %<(72,trunc)%s", &limit, "--stdin"];
        args.extend((!walk).then_some("--no-walk"));
        let output = self.sieve.git.output_from(&args, &range(tips, known))?;
        Ok(escape_text(&output).lines().map(|line| line.trim_end().to_owned()).collect())
    }

    /// Checks the commits from `tip` back to those in `known`, which the host has.
    pub fn verify(self, tip: &str, known: &[String]) -> io::Result<Verified> {
        let revisions = range(&[tip.to_owned()], known);
        let sieve = Sieve::new(&self.host, self.sieve.folder.parent().unwrap_or(Path::new("/")))?;
        let mut pack = sieve.temporary_file()?;
        let args = ["pack-objects", "--revs", "--stdout", "--quiet"];
        self.sieve.git.run(&args, file_of(&revisions)?, |output| io::copy(output, &mut pack).map(drop))?;
        sieve.take_pack(pack.try_clone()?, &["--strict"])?;
        sieve.git.output_from(&["rev-list", "--objects", "--quiet", "--stdin"], &revisions)?;
        if sieve.git.answer(&["cat-file", "-t", tip])?.as_deref() != Some("commit") {
            return Err(io::Error::other("the task's HEAD is not a commit"));
        }
        Ok(Verified { host: self.host, sieve, pack, tip: tip.to_owned(), revisions })
    }
}

/// Commits whose objects are all present, well formed and rightly named.
pub struct Verified {
    host: Repository,
    sieve: Sieve,
    pack: File,
    tip: String,
    revisions: Vec<u8>,
}

impl Verified {
    pub fn tip(&self) -> &str {
        &self.tip
    }

    pub fn pack_bytes(&self) -> io::Result<u64> {
        Ok(self.pack.metadata()?.len())
    }

    /// What any of the commits changes, against each of its parents; oldest first.
    pub fn touched(&self) -> io::Result<Vec<Touched>> {
        let commits =
            self.sieve.git.output_from(&["rev-list", "--reverse", "--topo-order", "--stdin"], &self.revisions)?;
        let args = [Touched::DIFF_TREE, &["--stdin", "-m", "--root", "--no-commit-id"]].concat();
        Touched::parse(&self.sieve.git.output_from(&args, &commits)?)
    }

    /// Each path of each commit is in the last one, or among those that they have `touched`.
    pub fn trees(&self, touched: &[Touched]) -> io::Result<Trees<'_>> {
        let empty = gix_hash::ObjectId::empty_tree(self.host.hash_kind()).to_string();
        let last = Touched::parse(&self.sieve.git.output(&[Touched::DIFF_TREE, &[&empty, &self.tip, "--"]].concat())?)?;
        let mut links: HashMap<_, BTreeSet<_>> = HashMap::new();
        for Touched { path, old_mode, new_mode, old_id, new_id } in last.iter().chain(touched) {
            let ids = [(old_mode, old_id), (new_mode, new_id)].into_iter().filter(|(mode, _)| **mode == SYMLINK_MODE);
            links.entry(path.clone()).or_default().extend(ids.map(|(_, id)| id.clone()));
            path.ancestors().for_each(|folder| _ = links.entry(folder).or_default());
        }
        Ok(Trees { commits: self, links })
    }

    /// Each commit's message and patch.
    pub fn write_patch(&self, out: &mut dyn io::Write) -> io::Result<()> {
        let args = ["log", "--stdin", "--patch", "-m", "--text", "--no-renames"];
        self.sieve.git.run(&args, file_of(&self.revisions)?, |patch| io::copy(patch, out).map(drop))
    }

    pub fn blob(&self, id: &str) -> io::Result<Vec<u8>> {
        self.sieve.git.output(&["cat-file", "blob", id])
    }

    pub fn descends_from(&self, commit: &str) -> io::Result<bool> {
        Ok(self.sieve.git.answer(&["merge-base", "--is-ancestor", commit, &self.tip])?.is_some())
    }

    /// Gives the host the objects, and moves `branch` to the tip if it is still at `from`.
    pub fn land(mut self, branch: &str, from: Option<&str>) -> io::Result<()> {
        let git = self.host.git();
        self.pack.rewind()?;
        git.run(&["index-pack", "--stdin"], self.pack.try_clone()?, discard)?;
        git.output(&["update-ref", "--no-deref", "-m", "leasefs commit", branch, &self.tip, from.unwrap_or("")])
            .map(drop)
    }
}

/// The trees of some commits, laid over each other.
pub struct Trees<'a> {
    commits: &'a Verified,
    /// Every path, with the ids of the symlinks that it has been.
    links: HashMap<RelPath, BTreeSet<String>>,
}

impl Trees<'_> {
    pub fn have(&self, path: &RelPath) -> bool {
        self.links.contains_key(path)
    }

    pub fn link_targets(&self, path: &RelPath) -> io::Result<Vec<Vec<u8>>> {
        self.links.get(path).into_iter().flatten().map(|id| self.commits.blob(id)).collect()
    }
}
