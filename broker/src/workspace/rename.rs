//! Renames. Everything that moves is decided at its old and its new path and copied up, so rights
//! never grow by a move, and what is hidden in a moved folder stays behind.

use leasefs_schema::{Allowed, Name, Operation, Refusal, RelPath};
use rustc_hash::FxHashSet;
use rustix::io::Errno;

use super::Workspace;
use crate::error::FsResult;
use crate::overlay::{Ino, Record};
use crate::priority::heavy_if;
use crate::quota::Usage;
use crate::store::Kind;
use crate::time::Time;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
}

struct Spot<'a> {
    folder: Ino,
    name: &'a Name,
    path: RelPath,
    node: Option<Ino>,
}

/// What a rename involves.
#[derive(Default)]
struct Move {
    /// What is still the store's, folders before their entries.
    to_copy: Vec<Ino>,
    /// Where deletions are counted: the paths that lose a file of the store's, and those that get one.
    vacated: Vec<RelPath>,
    filled: FxHashSet<RelPath>,
}

impl Workspace {
    pub fn rename(&mut self, from: (Ino, &Name), to: (Ino, &Name), mode: RenameMode) -> FsResult<()> {
        let (from, to) = (self.spot(from)?, self.spot(to)?);
        let involves_folder = [from.node, to.node].into_iter().flatten().any(|ino| self.folder(ino).is_ok());
        heavy_if(involves_folder, || self.move_between(&from, &to, mode))
    }

    fn move_between(&mut self, from: &Spot, to: &Spot, mode: RenameMode) -> FsResult<()> {
        let moved = from.node.ok_or(Errno::NOENT)?;
        match (mode, to.node) {
            (RenameMode::NoReplace, Some(_)) => return Err(Errno::EXIST.into()),
            (RenameMode::Exchange, None) => return Err(Errno::NOENT.into()),
            (_, Some(target)) if target == moved => return Ok(()),
            _ if to.path.starts_with(&from.path) => return Err(Errno::INVAL.into()),
            (RenameMode::Exchange, _) if from.path.starts_with(&to.path) => return Err(Errno::INVAL.into()),
            _ => {}
        }
        let moves_folder = self.overlay.node(moved)?.is_folder();
        let (exchanged, replaced) = if mode == RenameMode::Exchange { (to.node, None) } else { (None, to.node) };
        if let Some(replaced) = replaced {
            self.check_removable(replaced, moves_folder)?;
        }
        let mut involved = Move::default();
        let allowed = self.decide_move(moved, from, to, &mut involved)?;
        if let Some(exchanged) = exchanged {
            self.decide_move(exchanged, to, from, &mut involved)?;
        }
        let Move { to_copy, mut vacated, filled } = involved;
        vacated.extend(replaced.filter(|&ino| self.is_deletion(&to.path, ino)).map(|_| to.path.clone()));
        let restored = filled.iter().filter(|path| self.deleted.contains(*path)).count();
        let _room = self.reserve_deletions(
            vacated.iter().filter(|path| !filled.contains(*path)).count().saturating_sub(restored),
        )?;
        vacated.iter().filter(|path| !filled.contains(*path)).try_for_each(|path| self.watch_deletion(path))?;
        self.record_access(
            if exchanged.is_some() { "exchange" } else { "move" },
            &from.path,
            Some(&to.path),
            Operation::Delete,
        )?;
        self.copy_all_up(allowed, &to_copy)?;
        let displaced = replaced.map(|replaced| self.displace(replaced, &to.path)).transpose()?.flatten();

        let folders_in = |node: Option<Ino>| i32::from(node.is_some_and(|ino| self.folder(ino).is_ok()));
        let from_gains = folders_in(exchanged) - folders_in(from.node);
        let to_gains = folders_in(from.node) - folders_in(to.node);
        let time = Time::now();
        let mut records = Vec::from_iter(displaced);
        if from.folder == to.folder {
            records.extend(self.entries_changed(to.folder, from_gains + to_gains, time)?);
        } else {
            records.extend(self.entries_changed(from.folder, from_gains, time)?);
            records.extend(self.entries_changed(to.folder, to_gains, time)?);
        }
        records.push(match exchanged {
            Some(ino) => Record::Link { folder: from.folder, name: from.name.clone(), ino },
            None => Record::Unlink { folder: from.folder, name: from.name.clone() },
        });
        records.push(Record::Link { folder: to.folder, name: to.name.clone(), ino: moved });
        records.extend([from.node, to.node].into_iter().flatten().map(|ino| Record::Touch {
            ino,
            time,
            modified: false,
        }));
        self.change(allowed, records)?;
        vacated.iter().chain(&filled).for_each(|path| self.recount_deletion(path));
        replaced.into_iter().for_each(|ino| self.release(ino));
        self.uncover(from.folder, from.name)
    }

    fn spot<'a>(&mut self, (folder, name): (Ino, &'a Name)) -> FsResult<Spot<'a>> {
        if self.is_concealed(folder, name) {
            return Err(Refusal::Hidden.into());
        }
        Ok(Spot { folder, name, node: self.child(folder, name)?, path: self.overlay.path(folder)?.join(name)? })
    }

    /// Decides the move of `top` and all under it.
    fn decide_move(&mut self, top: Ino, from: &Spot, to: &Spot, involved: &mut Move) -> FsResult<Allowed> {
        let policy = self.source.policy().clone();
        let allowed = match to.node {
            Some(target) => self.may_touch(&to.path, self.overlay.node(target)?, Operation::Modify)?,
            None => self.may_arrive(to.folder, &to.path, self.overlay.node(top)?.is_folder())?,
        };
        let mut pending = vec![(top, from.path.clone(), to.path.clone(), policy.place(&to.path))];
        while let Some((ino, old_path, new_path, new_place)) = pending.pop() {
            let node = self.overlay.node(ino)?;
            self.may_touch(&old_path, node, Operation::Delete)?;
            self.refuse_if_asked(ino, "move")?;
            involved.to_copy.extend((!node.is_own()).then_some(ino));
            involved.vacated.extend(self.is_deletion(&old_path, ino).then(|| old_path.clone()));
            let fills = self.counts_deletions() && matches!(node.kind(), Kind::File | Kind::Symlink);
            involved.filled.extend(fills.then(|| new_path.clone()));
            self.overlay.cached_mut(ino)?.writable = None;
            if self.folder(ino).is_err() {
                continue;
            }
            self.fill(ino)?;
            for (name, child) in self.folder(ino)?.entries.iter() {
                if self.is_concealed(ino, name) {
                    return Err(Refusal::Hidden.into());
                }
                let (path, place) = (new_path.join(name)?, policy.step(&new_place, name.as_bytes()));
                let arrival = self.arrival(&path, self.folder(child).is_ok(), true);
                // Asked again only to put a refusal on the record.
                place.decide(arrival).or_else(|_| self.decide(&path, arrival))?;
                pending.push((child, old_path.join(name)?, path, place));
            }
        }
        Ok(allowed)
    }

    fn copy_all_up(&mut self, allowed: Allowed, nodes: &[Ino]) -> FsResult<()> {
        let mut needed = Usage::default();
        for &ino in nodes {
            let node = self.overlay.node(ino)?;
            needed = needed + Usage::file(if node.is_folder() { 0 } else { node.size() });
        }
        // Refuse before copying half of it.
        drop(self.overlay.meter().reserve(needed)?);
        nodes.iter().rev().try_for_each(|&ino| self.copy_up(allowed, ino, u64::MAX))
    }
}
