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

struct Walk {
    objects: Vec<Id>,
    guarded: BTreeSet<RelPath>,
    forbidden: Option<RelPath>,
}

/// One repository's history under one set of rules.
pub struct History<'a> {
    pub repository: &'a Repository,
    pub cache: &'a Path,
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
        self.guarded.extend(walk.guarded);
        self.walked.extend(tips.iter().cloned());
    }
}

impl History<'_> {
    /// The object folder that holds the repacked objects.
    pub fn repacked_folder(&self) -> PathBuf {
        self.cache.join("objects")
    }

    /// What may be lent to a task that starts from `tips` and `index`, or the path that forbids it.
    pub fn vet(&self, tips: &[String], index: &Path, judge: Judge) -> io::Result<Result<Lendable, RelPath>> {
        disk::create_private_folder(&self.repacked_folder().join("pack"))?;
        let lock = disk::private_file().open(self.cache.join("lock"))?;
        lock.lock()?;
        lock.set_modified(std::time::SystemTime::now())?;
        let saved_path = self.cache.join("lendable");
        let saved = if_present(fs::read(&saved_path))?.unwrap_or_default();
        let mut lendable: Lendable = postcard::from_bytes(&saved).unwrap_or_default();
        for path in &lendable.guarded.clone() {
            if judge(path)? == Sensitivity::Forbidden {
                // Start again, since the history may have been rewritten to drop it.
                lendable = Lendable::default();
                fs::remove_file(&saved_path)?;
                break;
            }
        }
        let known = lendable.objects.len();

        let needed = self.walk(&lendable, tips, Some(index), judge)?;
        if let Some(path) = needed.forbidden {
            return Ok(Err(path));
        }
        lendable.absorb(needed, tips);
        if self.review_packs(&mut lendable, known, false)? {
            // Stashes and reflogs are lent if they are harmless, which saves copying their packs.
            let other_tips = self.repository.git().output(&["rev-list", "--no-walk", "--all", "--reflog"])?;
            let other_tips: Vec<String> = String::from_utf8_lossy(&other_tips).lines().map(str::to_owned).collect();
            let others = self.walk(&lendable, &other_tips, None, judge)?;
            if others.forbidden.is_none() && others.guarded.is_empty() {
                lendable.absorb(others, &other_tips);
            }
            self.review_packs(&mut lendable, known, true)?;
        }
        self.drop_unused_copies(&lendable)?;
        let bytes = postcard::to_stdvec(&lendable).map_err(io::Error::other)?;
        if bytes != saved {
            // Only a cache: a torn one fails to parse and is made again.
            fs::write(saved_path.with_extension("draft"), bytes)?;
            fs::rename(saved_path.with_extension("draft"), saved_path)?;
        }
        Ok(Ok(lendable))
    }

    fn walk(&self, known: &Lendable, tips: &[String], index: Option<&Path>, judge: Judge) -> io::Result<Walk> {
        let mut walk = Walk { objects: Vec::new(), guarded: BTreeSet::new(), forbidden: None };
        let mut visit = |id: Option<Id>, path: &[u8]| -> io::Result<()> {
            walk.objects.extend(id.filter(|id| !known.has(id)));
            if let Ok(path) = RelPath::new(path)
                && !path.is_root()
            {
                match judge(&path)? {
                    Sensitivity::Free => {}
                    Sensitivity::Guarded => drop(walk.guarded.insert(path)),
                    Sensitivity::Forbidden => drop(walk.forbidden.get_or_insert(path)),
                }
            }
            Ok(())
        };
        let mut roots: Vec<String> = tips.iter().filter(|tip| !known.walked.contains(*tip)).cloned().collect();
        if let Some(index) = index {
            let index = gix_index::File::at_or_default(index, self.repository.hash_kind(), true, Default::default());
            let index = index.map_err(|error| io::Error::other(error.to_string()))?;
            for entry in index.entries().iter().filter(|entry| !entry.mode.is_submodule()) {
                visit(entry.id.as_bytes().first_chunk().copied(), entry.path(&index))?;
            }
            let mut trees: Vec<_> = index.tree().into_iter().collect();
            while let Some(tree) = trees.pop() {
                visit(tree.num_entries.and(tree.id.as_bytes().first_chunk().copied()), b"")?;
                trees.extend(&tree.children);
            }
        }
        if !roots.is_empty() {
            roots.extend(known.walked.iter().map(|tip| format!("^{tip}")));
            let args = ["rev-list", "--objects", "--missing=allow-any", "--ignore-missing", "--stdin"];
            self.repository.git().for_each_line(&args, file_of(roots.join("\n").as_bytes())?, |line| {
                let (id, path) = line.split_at(memchr::memchr(b' ', line).unwrap_or(line.len()));
                visit(parse_id(id), path.get(1..).unwrap_or_default())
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
                    _ if count == total => Pack::Whole,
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
        let git = git.with_env(
            "GIT_ALTERNATE_OBJECT_DIRECTORIES",
            super::import::alternate(&self.repository.common_dir.join("objects")),
        );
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
