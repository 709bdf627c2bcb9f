//! A repository on the host. An unpacked archive may have brought it, so it leads to no other file.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use leasefs_schema::RelPath;
use leasefs_schema::text::quote_path_ascii;

use super::Touched;
use crate::disk::if_present;
use crate::store::git::Git;

/// Git's own limit on a chain of borrowed object folders.
const MAX_OBJECT_FOLDERS: usize = 6;

#[derive(Debug, Clone)]
pub struct Repository {
    pub work_tree: PathBuf,
    /// Holds HEAD and the index.
    pub git_dir: PathBuf,
    /// Holds the objects and refs; another folder only in a linked worktree.
    pub common_dir: PathBuf,
}

/// The top of the work tree that holds `path`.
pub fn work_tree_of(path: &Path) -> Option<PathBuf> {
    Repository::enclosing(path).map(|repository| repository.work_tree)
}

impl Repository {
    pub fn at(work_tree: &Path) -> Option<Self> {
        let dot_git = work_tree.join(".git");
        let git_dir = match fs::metadata(&dot_git).ok()? {
            metadata if metadata.is_dir() => dot_git.canonicalize().ok()?,
            _ => follow_pointer(work_tree, &dot_git, "gitdir:")?,
        };
        let common_dir = follow_pointer(&git_dir, &git_dir.join("commondir"), "").unwrap_or_else(|| git_dir.clone());
        let is_repository = git_dir.join("HEAD").is_file() && common_dir.join("objects").is_dir();
        is_repository.then(|| Self { work_tree: work_tree.into(), git_dir, common_dir })
    }

    pub fn enclosing(path: &Path) -> Option<Self> {
        path.ancestors().find_map(Self::at)
    }

    /// All the work trees that share its history.
    pub fn checkouts(&self) -> Vec<PathBuf> {
        let linked = fs::read_dir(self.common_dir.join("worktrees")).into_iter().flatten().flatten();
        let linked = linked.filter_map(|entry| follow_pointer(&entry.path(), &entry.path().join("gitdir"), ""));
        let dot_gits = linked.chain([self.common_dir.clone(), self.work_tree.join(".git")]);
        let mut all: Vec<_> = dot_gits.filter_map(|dot_git| dot_git.parent().map(Into::into)).collect();
        all.sort();
        all.dedup();
        all
    }

    pub fn git(&self) -> Git {
        Git::new(&self.git_dir).with_env("GIT_WORK_TREE", &self.work_tree)
    }

    /// Whether the git folder is this work tree's own, or says that it serves it. An unpacked
    /// archive could otherwise point its `.git` at any other repository of the user's.
    pub fn belongs_to_work_tree(&self) -> io::Result<bool> {
        let dot_git = self.work_tree.join(".git");
        let borrows = |folder: &PathBuf| {
            folder.join("objects").is_symlink()
                || ["HEAD", "index", "packed-refs", "refs", "reftable", "logs"]
                    .iter()
                    .any(|name| holds_symlink(&folder.join(name)))
        };
        if BTreeSet::from([&self.git_dir, &self.common_dir]).into_iter().any(borrows) {
            return Ok(false);
        }
        if self.git_dir != self.common_dir {
            let back = follow_pointer(&self.git_dir, &self.git_dir.join("gitdir"), "");
            return Ok(self.git_dir.starts_with(&self.common_dir) && back == Some(dot_git));
        }
        if self.git_dir == dot_git {
            return Ok(true);
        }
        let served = Git::new(&self.git_dir).answer(&["config", "--local", "--get", "core.worktree"])?;
        Ok(served.and_then(|path| self.git_dir.join(path).canonicalize().ok()).as_ref() == Some(&self.work_tree))
    }

    pub fn hash_kind(&self) -> gix_hash::Kind {
        let config = fs::read(self.common_dir.join("config")).unwrap_or_default().to_ascii_lowercase();
        let is_sha256 =
            |line: &[u8]| line.trim_ascii().starts_with(b"objectformat") && line.trim_ascii().ends_with(b"sha256");
        if config.split(|&byte| byte == b'\n').any(is_sha256) { gix_hash::Kind::Sha256 } else { gix_hash::Kind::Sha1 }
    }

    pub fn index_path(&self) -> PathBuf {
        self.git_dir.join("index")
    }

    pub fn read_index(&self, path: &Path) -> io::Result<gix_index::File> {
        gix_index::File::at_or_default(path, self.hash_kind(), true, Default::default())
            .map_err(|error| io::Error::other(format!("git's index {} is unreadable: {error}", path.display())))
    }

    /// Its own object folder, then those that it borrows from.
    pub fn object_folders(&self) -> Vec<PathBuf> {
        let mut folders = vec![self.common_dir.join("objects")];
        let mut next = 0;
        while let Some(folder) = folders.get(next).cloned()
            && folders.len() < MAX_OBJECT_FOLDERS
        {
            next += 1;
            let alternates = fs::read(folder.join("info/alternates")).unwrap_or_default();
            let paths = alternates.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
            folders.extend(paths.filter_map(|path| folder.join(OsStr::from_bytes(path)).canonicalize().ok()));
        }
        folders
    }

    /// How HEAD now differs from `commit`.
    pub fn touched_since(&self, commit: &str) -> io::Result<Vec<Touched>> {
        match self.git().output(&[Touched::DIFF_TREE, &[commit, "HEAD", "--"]].concat()) {
            // A branch without commits has changed nothing.
            Err(_) if self.git().answer(&["rev-parse", "--quiet", "--verify", "HEAD"])?.is_none() => Ok(Vec::new()),
            output => Touched::parse(&output?),
        }
    }

    pub fn has(&self, id: &str) -> io::Result<bool> {
        Ok(self.git().answer(&["cat-file", "-e", id])?.is_some())
    }

    /// Those of `paths` that git passes through a filter here, as git-lfs and git-crypt have it do.
    pub fn filtered<'a>(&self, paths: impl Iterator<Item = &'a RelPath>) -> io::Result<Vec<RelPath>> {
        let input: Vec<u8> = paths.flat_map(|path| path.as_bytes().iter().chain(b"\0")).copied().collect();
        let output = self.git().output_from(&["check-attr", "--cached", "--stdin", "-z", "filter"], &input)?;
        let fields: Vec<&[u8]> = output.split(|&byte| byte == 0).collect();
        let set = fields.as_chunks().0.iter().filter(|[_, _, value]| !matches!(*value, b"unspecified" | b"unset"));
        Ok(set.filter_map(|[path, _, _]| RelPath::new(path).ok()).collect())
    }

    /// The ignore rules that are in no `.gitignore`, the weaker first.
    pub fn excludes(&self) -> Vec<u8> {
        self.excludes_of(|_| true, |file| fs::read(file).ok())
    }

    /// Those that a task may see: the repository itself could name any file of the user's.
    pub fn shareable_excludes(&self) -> Vec<u8> {
        self.excludes_of(|scope| matches!(scope, "system" | "global"), |file| read_unlinked(file).ok()?)
    }

    fn excludes_of(&self, counts: fn(&str) -> bool, read_own: fn(&Path) -> Option<Vec<u8>>) -> Vec<u8> {
        let settings = self.git().answer(&["config", "--show-scope", "--type=path", "--get-all", "core.excludesFile"]);
        let settings = settings.ok().flatten().unwrap_or_default();
        let configured = settings.lines().filter_map(|line| line.split_once('\t')).rfind(|(scope, _)| counts(scope));
        let users =
            configured.map(|(_, path)| self.work_tree.join(path)).or_else(ignore::gitignore::gitconfig_excludes_path);
        let files = [users.and_then(|file| fs::read(file).ok()), read_own(&self.common_dir.join("info/exclude"))];
        files.into_iter().flatten().collect::<Vec<_>>().join(&b'\n')
    }
}

/// A file of a git folder, unless a symlink leads to it.
pub fn read_unlinked(file: &Path) -> io::Result<Option<Vec<u8>>> {
    if_present(file.canonicalize())?.filter(|real| real == file).map(fs::read).transpose()
}

fn holds_symlink(path: &Path) -> bool {
    let holds =
        |entry: fs::DirEntry| entry.file_type().is_ok_and(|kind| !kind.is_file()) && holds_symlink(&entry.path());
    path.is_symlink() || fs::read_dir(path).into_iter().flatten().flatten().any(holds)
}

/// An object folder's path, in the form that git's lists of alternates take.
pub fn alternate(folder: &Path) -> OsString {
    let quoted = quote_path_ascii(folder.as_os_str().as_bytes());
    if quoted.starts_with('"') { quoted } else { format!("\"{quoted}\"") }.into()
}

/// Revision arguments for standard input: everything from `tips` that is not in `known`.
pub fn range<'a>(tips: impl IntoIterator<Item = &'a String>, known: impl IntoIterator<Item = &'a String>) -> Vec<u8> {
    let excluded = known.into_iter().map(|id| format!("^{id}\n"));
    tips.into_iter().map(|id| format!("{id}\n")).chain(excluded).collect::<String>().into_bytes()
}

/// The folder or file that a one-line file names, relative to `base`.
fn follow_pointer(base: &Path, file: &Path, prefix: &str) -> Option<PathBuf> {
    let metadata = fs::metadata(file).ok()?;
    let line = (metadata.is_file() && metadata.len() < 8192).then(|| fs::read(file))?.ok()?;
    base.join(OsStr::from_bytes(line.strip_prefix(prefix.as_bytes())?.trim_ascii())).canonicalize().ok()
}
