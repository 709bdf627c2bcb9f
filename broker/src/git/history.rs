//! Works out which of the host's git objects a task may borrow.
//!
//! History is a second route to content, so an object is lent only if it was reached from a
//! commit or an index, by a walk in which no path is one that the task may not read. What an undone
//! `git add` left behind is reached by no walk. A pack that holds anything else is never lent;
//! its lendable objects are packed again.
//!
//! The result is kept for each repository and set of rules, so later walks cover new commits only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use leasefs_schema::RelPath;
use serde::{Deserialize, Serialize};

use super::Repository;
use super::repository::{alternate, range};
use crate::disk::{self, if_present};
use crate::store::git::file_of;

/// An object's id, cut to SHA-1's length.
type Id = [u8; 20];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sensitivity {
    Free,
    /// Named like a secret, but not hidden now. That can change.
    Guarded,
    Forbidden,
}

pub type Judge<'a> = &'a mut (dyn FnMut(&RelPath) -> io::Result<Sensitivity> + Send);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Lendable {
    /// Commits and tags whose whole history is in `objects`.
    walked: BTreeSet<String>,
    /// Sorted.
    objects: Vec<Id>,
    guarded: BTreeSet<RelPath>,
    /// By name, without the extension.
    packs: BTreeMap<String, Pack>,
}

#[derive(Clone, Serialize, Deserialize)]
enum Pack {
    Whole,
    /// Only `count` of its objects are lendable; they are in the pack named `copy`.
    Partial {
        count: usize,
        copy: Option<String>,
    },
}

#[derive(Default)]
struct Walk {
    objects: Vec<Id>,
    guarded: BTreeSet<(RelPath, Option<Id>)>,
    forbidden: Option<RelPath>,
}

impl Walk {
    fn visit(&mut self, id: Option<Id>, path: &[u8], judge: Judge) -> io::Result<()> {
        self.objects.extend(id);
        if let Ok(path) = RelPath::new(path)
            && !path.is_root()
        {
            match judge(&path)? {
                Sensitivity::Free => {}
                Sensitivity::Guarded => drop(self.guarded.insert((path, id))),
                Sensitivity::Forbidden => drop(self.forbidden.get_or_insert(path)),
            }
        }
        Ok(())
    }

    fn of_index(index: &gix_index::File, judge: Judge) -> io::Result<Self> {
        let mut walk = Self::default();
        for entry in index.entries().iter().filter(|entry| !entry.mode.is_submodule()) {
            walk.visit(entry.id.as_bytes().first_chunk().copied(), entry.path(index), judge)?;
        }
        let mut trees: Vec<_> = index.tree().into_iter().collect();
        while let Some(tree) = trees.pop() {
            walk.objects.extend(tree.num_entries.and(tree.id.as_bytes().first_chunk().copied()));
            trees.extend(&tree.children);
        }
        Ok(walk)
    }
}

/// One repository's history, under one set of rules, for the tasks whose indexes hold the same secrets.
pub struct History<'a> {
    repository: &'a Repository,
    cache: PathBuf,
    index: Walk,
}

impl Lendable {
    /// Whether this path of an object folder may be shown. `None` for a pack that is new.
    pub fn lends(&self, path: &RelPath) -> Option<bool> {
        let Ok(path) = str::from_utf8(path.as_bytes()) else { return Some(false) };
        Some(match path.split_once('/') {
            None => path.is_empty() || path == "pack" || (path.len() == 2 && u8::from_str_radix(path, 16).is_ok()),
            Some(("pack", file)) => match file.rsplit_once('.') {
                Some((pack, "pack" | "idx" | "rev")) if !pack.starts_with(['.']) && !pack.starts_with("tmp_") => {
                    matches!(self.packs.get(pack)?, Pack::Whole)
                }
                _ => false,
            },
            Some((head, tail)) => parse_id([head, tail].concat().as_bytes()).is_some_and(|id| self.has(&id)),
        })
    }

    fn has(&self, id: &Id) -> bool {
        self.objects.binary_search(id).is_ok()
    }

    fn absorb(&mut self, walk: Walk, tips: &[String]) {
        self.objects.extend(walk.objects);
        self.objects.sort();
        self.objects.dedup();
        self.guarded.extend(walk.guarded.into_iter().map(|(path, _)| path));
        self.walked.extend(tips.iter().cloned());
    }
}

impl<'a> History<'a> {
    /// `key` stands for the repository and the rules.
    pub fn of(repository: &'a Repository, index: &Path, caches: &Path, key: &str, judge: Judge) -> io::Result<Self> {
        let index = Walk::of_index(&repository.read_index(index)?, judge)?;
        let name = blake3::hash(format!("{key} {:?}", index.guarded).as_bytes()).to_hex();
        Ok(Self { repository, cache: caches.join(&name[..32]), index })
    }

    /// The object folder that holds the repacked objects.
    pub fn repacked_folder(&self) -> PathBuf {
        self.cache.join("objects")
    }

    /// What may be lent to a task that starts from `tips`, or the path that forbids it.
    pub fn vet(&mut self, tips: &[String], judge: Judge) -> io::Result<Result<Lendable, RelPath>> {
        let index = std::mem::take(&mut self.index);
        if let Some(path) = index.forbidden {
            return Ok(Err(path));
        }
        let (_lock, saved, mut lendable) = self.choose_cache(tips, judge)?;
        let saved_path = self.cache.join("lendable");
        let known = lendable.objects.len();

        let needed = self.walk(tips, &lendable.walked, judge)?;
        if let Some(path) = needed.forbidden {
            return Ok(Err(path));
        }
        lendable.absorb(index, &[]);
        lendable.absorb(needed, tips);
        if self.review_packs(&mut lendable, known, false)? {
            // Stashes and reflogs are lent if they are harmless, which saves copying their packs.
            let other_tips = self.repository.git().output(&["rev-list", "--no-walk", "--all", "--reflog"])?;
            let other_tips: Vec<String> = String::from_utf8_lossy(&other_tips).lines().map(str::to_owned).collect();
            let others = self.walk(&other_tips, &lendable.walked, judge)?;
            if others.forbidden.is_none() && others.guarded.is_empty() {
                lendable.absorb(others, &other_tips);
            }
            self.review_packs(&mut lendable, known, true)?;
        }
        self.drop_unused_copies(&lendable)?;
        let bytes = postcard::to_vec(&lendable).map_err(io::Error::other)?;
        if bytes != saved {
            // Only a cache: a torn one fails to parse and is made again.
            fs::write(saved_path.with_extension("draft"), bytes)?;
            fs::rename(saved_path.with_extension("draft"), saved_path)?;
        }
        Ok(Ok(lendable))
    }

    /// Locks the first that holds nothing too much. None is emptied, since running tasks may use it.
    fn choose_cache(&mut self, tips: &[String], judge: Judge) -> io::Result<(File, Vec<u8>, Lendable)> {
        let mut generation = 0;
        loop {
            self.cache.set_extension(generation.to_string());
            disk::create_private_folder(&self.repacked_folder().join("pack"))?;
            let lock = disk::private_file().open(self.cache.join("lock"))?;
            lock.lock()?;
            let saved = if_present(fs::read(self.cache.join("lendable")))?.unwrap_or_default();
            let lendable = postcard::from_bytes(&saved).unwrap_or_default();
            if !self.holds_too_much(&lendable, tips, judge)? {
                return lock.set_modified(std::time::SystemTime::now()).map(|()| (lock, saved, lendable));
            }
            generation += 1;
        }
    }

    /// Whether earlier tasks were lent what is hidden by now, or a secret that `tips` do not lead to.
    fn holds_too_much(&self, lendable: &Lendable, tips: &[String], judge: Judge) -> io::Result<bool> {
        for path in &lendable.guarded {
            if judge(path)? == Sensitivity::Forbidden {
                return Ok(true);
            }
        }
        let earlier: Vec<_> = lendable.walked.iter().filter(|_| !lendable.guarded.is_empty()).cloned().collect();
        Ok(!self.walk(&earlier, &tips.iter().cloned().collect(), judge)?.guarded.is_empty())
    }

    /// Git names each object once, so one that has had several paths is judged by one of them.
    fn walk(&self, tips: &[String], known: &BTreeSet<String>, judge: Judge) -> io::Result<Walk> {
        let mut walk = Walk::default();
        if tips.iter().any(|tip| !known.contains(tip)) {
            let args = ["rev-list", "--objects", "--missing=allow-any", "--ignore-missing", "--stdin"];
            let roots = range(tips.iter().filter(|tip| !known.contains(*tip)), known);
            self.repository.git().for_each_line(&args, file_of(&roots)?, |line| {
                let (id, path) = line.split_at(memchr::memchr(b' ', line).unwrap_or(line.len()));
                walk.visit(parse_id(id), path.get(1..).unwrap_or_default(), judge)
            })?;
        }
        Ok(walk)
    }

    /// Sorts the host's packs into whole and partial ones. Without `repack`, it stops short of
    /// making copies, and says whether any are needed.
    fn review_packs(&self, lendable: &mut Lendable, known_objects: usize, repack: bool) -> io::Result<bool> {
        let (mut present, mut needs_copies) = (BTreeSet::new(), false);
        for folder in self.repository.object_folders() {
            for entry in if_present(fs::read_dir(folder.join("pack")))?.into_iter().flatten() {
                let path = entry?.path();
                let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".idx"));
                let Some(name) = name.filter(|name| !name.starts_with('.')) else { continue };
                present.insert(name.to_owned());
                let copied = match lendable.packs.get(name) {
                    Some(Pack::Whole) => continue,
                    Some(Pack::Partial { .. }) if lendable.objects.len() == known_objects => continue,
                    Some(Pack::Partial { count, .. }) => Some(*count),
                    None => None,
                };
                let Some(index) = if_present(File::open(&path))? else { continue };
                let (mut wanted, mut count, mut total) = (Vec::new(), 0, 0);
                self.repository.git().for_each_line(&["show-index"], index, |line| {
                    let id = line.split(|&byte| byte == b' ').nth(1).unwrap_or_default();
                    total += 1;
                    if parse_id(id).is_some_and(|id| lendable.has(&id)) {
                        count += 1;
                        wanted.extend(id.iter().chain(b"\n"));
                    }
                    Ok(())
                })?;
                let pack = match count {
                    // A running task that was told of a copy goes on reading from one.
                    _ if count == total && copied.is_none() => Pack::Whole,
                    _ if Some(count) == copied => continue,
                    0 => Pack::Partial { count, copy: None },
                    _ if repack => Pack::Partial { count, copy: Some(self.repack(&wanted)?) },
                    _ => {
                        needs_copies = true;
                        continue;
                    }
                };
                lendable.packs.insert(name.to_owned(), pack);
            }
        }
        lendable.packs.retain(|name, _| present.contains(name));
        Ok(needs_copies)
    }

    fn repack(&self, ids: &[u8]) -> io::Result<String> {
        // Git writes its temporary files to its first object folder, which must not be the host's.
        let git = self.repository.git().with_env("GIT_OBJECT_DIRECTORY", self.repacked_folder());
        let git =
            git.with_env("GIT_ALTERNATE_OBJECT_DIRECTORIES", alternate(&self.repository.common_dir.join("objects")));
        let prefix = self.repacked_folder().join("pack/pack");
        let args =
            ["-c", "pack.packSizeLimit=0", "pack-objects", "--quiet", "--delta-base-offset", &prefix.to_string_lossy()];
        Ok(format!("pack-{}", String::from_utf8_lossy(&git.output_from(&args, ids)?).trim()))
    }

    fn drop_unused_copies(&self, lendable: &Lendable) -> io::Result<()> {
        let is_used = |stem: &std::ffi::OsStr| {
            lendable
                .packs
                .values()
                .any(|pack| matches!(pack, Pack::Partial { copy: Some(copy), .. } if stem == copy.as_str()))
        };
        for entry in fs::read_dir(self.repacked_folder().join("pack"))? {
            let path = entry?.path();
            if !path.file_stem().is_some_and(is_used) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

fn parse_id(hex: &[u8]) -> Option<Id> {
    gix_hash::ObjectId::from_hex(hex).ok()?.as_bytes().first_chunk().copied()
}
