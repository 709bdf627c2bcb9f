//! Goes over everything that a task touched in one mount, and decides what a commit would do with
//! it. The work grows with the changes, not with the store.

use std::collections::BTreeMap;
use std::rc::Rc;

use leasefs_schema::{Hold, Landing, Operation, Place, RelPath};
use rustc_hash::{FxHashMap, FxHashSet};

use super::change_set::{Change, Conflict, LeftOutBecause, MountChanges, Side};
use super::compare::{Comparison, compare, moved_from};
use super::holds::judge;
use super::ignore::Ignores;
use crate::error::FsResult;
use crate::overlay::{Ino, Node, ROOT, Tie};
use crate::source::Found;
use crate::store::remote::Wanted;
use crate::store::{Entry, Kind, Store};
use crate::workspace::Workspace;

type LeftOut = (RelPath, LeftOutBecause);

/// What is known of a path from its name and from the folders above it.
struct Facts {
    place: Place,
    on_host: Found,
    /// Something above it on the host is not a folder, and the task did not mean to replace that.
    blocked: bool,
    /// The topmost scratch path, and the topmost ignored one, that cover it.
    scratch_from: Option<RelPath>,
    ignored_from: Option<RelPath>,
    /// It is ignored, and git tracks nothing at or under it.
    untracked: bool,
    /// For a folder: the rules inside it.
    ignores: Ignores,
}

/// Each path that the task made, changed or removed, with its node if it has one.
fn touched_paths(workspace: &Workspace) -> FsResult<BTreeMap<RelPath, Option<Ino>>> {
    let overlay = &workspace.overlay;
    let mut touched: BTreeMap<_, _> = overlay.bases().map(|path| (path.clone(), None)).collect();
    for (path, ino) in overlay.journaled_under(ROOT, &RelPath::root())? {
        if overlay.node(ino)?.is_own() {
            touched.insert(path, Some(ino));
        }
    }
    Ok(touched)
}

/// The sorted paths of the task's changes that are neither scratch nor ignored by git.
pub fn all_but_by_products(workspace: &mut Workspace) -> FsResult<Vec<RelPath>> {
    let touched = touched_paths(workspace)?;
    let (mut survey, mut paths) = (Survey::new(workspace), Vec::new());
    for (path, ino) in touched {
        if !survey.is_by_product(&path, ino)? {
            paths.push(path);
        }
    }
    Ok(paths)
}

pub struct Survey<'a> {
    workspace: &'a mut Workspace,
    folders: FxHashMap<RelPath, Rc<Facts>>,
    /// Nodes with a name that is left out, and nodes that were moved or linked from an ignored or hidden path.
    stranded: FxHashSet<Ino>,
    surfaced: FxHashSet<Ino>,
}

impl<'a> Survey<'a> {
    pub fn new(workspace: &'a mut Workspace) -> Self {
        Self { workspace, folders: Default::default(), stranded: Default::default(), surfaced: Default::default() }
    }

    /// Also returns the selected paths at which the task has touched nothing.
    pub fn run(mut self, label: String, selected: &[RelPath]) -> FsResult<(MountChanges, Vec<RelPath>)> {
        let mut found =
            MountChanges::new(label, self.workspace.overlay.reader().clone(), self.workspace.source.store().clone());
        let chosen: FxHashSet<&RelPath> = selected.iter().collect();
        let leading: FxHashSet<RelPath> = selected.iter().flat_map(RelPath::ancestors).collect();
        let mut unused: FxHashSet<&RelPath> = selected.iter().filter(|path| !path.is_root()).collect();
        let everything = unused.is_empty() && !selected.is_empty();
        if let Some(remote) = found.store.remote() {
            remote.read_ahead(self.workspace.overlay.bases().cloned().collect(), Wanted::Details);
        }
        let mut others = Vec::new();
        for (path, ino) in touched_paths(self.workspace)? {
            let mut nearest = everything.then(RelPath::root);
            for above in [path.clone()].into_iter().chain(path.ancestors()).take_while(|_| !everything) {
                if chosen.contains(&above) {
                    unused.remove(&above);
                    nearest.get_or_insert(above);
                }
            }
            match nearest {
                Some(nearest) => self.visit(&path, ino, &nearest, &mut found)?,
                None if leading.contains(&path) && self.must_come_along(&path, ino)? => {
                    self.visit(&path, ino, &path, &mut found)?
                }
                None => others.push((path, ino)),
            }
        }
        self.find_other_ends(&found, others)?;
        self.hold_half_moves(&mut found);
        self.resolve_folders(&mut found)?;
        self.pair_renames(&mut found);
        Ok((found, unused.into_iter().cloned().collect()))
    }

    pub fn is_ignored(&mut self, path: &RelPath, is_folder: bool) -> FsResult<bool> {
        Ok(!path.is_root() && self.facts(path, is_folder)?.untracked)
    }

    /// A new file comes from a deleted one that it was moved from, or that had the same content.
    fn pair_renames(&self, found: &mut MountChanges) {
        let overlay = &self.workspace.overlay;
        let (mut by_node, mut by_hash) = (FxHashMap::default(), FxHashMap::default());
        for change in found.changes.iter().filter(|change| change.new.is_none()) {
            if let Some(old) = change.old.as_ref().filter(|old| !old.is_folder()) {
                by_node.extend(moved_from(overlay, &change.path).map(|(ino, _)| (ino, change.path.clone())));
                by_hash.extend((old.size > 0).then(|| (old.hash, change.path.clone())));
            }
        }
        let mut taken = FxHashSet::default();
        for change in found.changes.iter_mut().take_while(|_| by_node.len() + by_hash.len() > 0) {
            if let Some(new) = change.new.as_ref().filter(|new| change.old.is_none() && !new.is_folder()) {
                let moved = overlay.find(&change.path).and_then(|(ino, _)| by_node.get(&ino));
                change.renamed_from = moved.or(by_hash.get(&new.hash)).filter(|&from| taken.insert(from)).cloned();
            }
        }
    }

    /// Whether the task's change at `path` is scratch, or ignored by git.
    fn is_by_product(&mut self, path: &RelPath, ino: Option<Ino>) -> FsResult<bool> {
        let is_folder = self.is_folder(path, ino)?;
        let facts = self.facts(path, is_folder)?;
        let is_in_by_product = |above: Rc<Facts>| above.scratch_from.is_some() || above.untracked;
        if facts.place.is_git() {
            // Package managers clone into their folders, but the project's own git is the task's.
            let work_tree = path.ancestors().find(|above| !self.workspace.source.policy().place(above).is_git());
            return Ok(is_in_by_product(self.folder_facts(&work_tree.unwrap_or_default())?));
        }
        Ok(facts.scratch_from.is_some() || facts.untracked)
    }

    fn is_folder(&self, path: &RelPath, ino: Option<Ino>) -> FsResult<bool> {
        let overlay = &self.workspace.overlay;
        let was_folder = overlay.base(path).is_some_and(|base| base.entry.kind == Kind::Folder);
        ino.map_or(Ok(was_folder), |ino| Ok(overlay.node(ino)?.is_folder()))
    }

    /// For a folder above a selected path: whether a file has to make way for it, or it has permissions to keep.
    fn must_come_along(&self, path: &RelPath, ino: Option<Ino>) -> FsResult<bool> {
        let overlay = &self.workspace.overlay;
        let Some(node) = ino.map(|ino| overlay.node(ino)).transpose()? else { return Ok(false) };
        let replaces_file = overlay.base(path).is_some_and(|base| base.entry.kind != Kind::Folder);
        Ok(node.is_folder() && (replaces_file || matches!(node.tie, Tie::Own { store_mode: Some(_) })))
    }

    /// The path's facts, and the topmost path that it is left out with, if it is. Naming an ignored path takes it in.
    fn sort_out(&mut self, path: &RelPath, ino: Option<Ino>, named: &RelPath) -> FsResult<(Facts, Option<LeftOut>)> {
        let above = self.folder_facts(&path.parent().unwrap_or_default())?;
        let mut facts = self.facts(path, self.is_folder(path, ino)?)?;
        let left_out = if facts.place.is_git() {
            Some((path.clone(), LeftOutBecause::Git))
        } else if let Some(from) = facts.scratch_from.take() {
            Some((from, LeftOutBecause::Scratch))
        } else if let Some(from) = facts.ignored_from.take().filter(|from| facts.untracked && !named.starts_with(from))
        {
            Some((from, LeftOutBecause::Ignored))
        } else {
            facts.on_host = self.look_on_host(&above, path, &facts.place)?;
            let is_hidden = facts.on_host == Found::Hidden || facts.place.is_hidden();
            is_hidden.then(|| (path.clone(), LeftOutBecause::Hidden))
        };
        if let Some((_, reason)) = left_out {
            self.stranded.extend(ino);
            if matches!(reason, LeftOutBecause::Ignored | LeftOutBecause::Hidden) {
                self.surfaced.extend(self.workspace.overlay.base(path).and_then(|base| base.copy));
            }
        }
        Ok((facts, left_out))
    }

    fn visit(&mut self, path: &RelPath, ino: Option<Ino>, named: &RelPath, found: &mut MountChanges) -> FsResult<()> {
        let is_folder = self.is_folder(path, ino)?;
        let mut count = |from: RelPath, reason| {
            let counts = found.left_out.entry((from, reason)).or_default();
            *(if ino.is_some() { &mut counts.written } else { &mut counts.deleted }) +=
                u64::from(!is_folder || reason == LeftOutBecause::Git);
        };
        let (facts, left_out) = self.sort_out(path, ino, named)?;
        if let Some((from, reason)) = left_out {
            let above = self.folder_facts(&path.parent().unwrap_or_default())?;
            // Of a git folder, only its coming or going is worth a line.
            if reason != LeftOutBecause::Git
                || !(above.place.is_git() || above.scratch_from.is_some() || above.untracked)
            {
                count(from, reason);
            }
            return Ok(());
        }
        let (overlay, store) = (&self.workspace.overlay, self.workspace.source.store().clone());
        let on_host = match facts.on_host.visible() {
            Some(entry) if entry.version.is_partial() => store.describe(path)?,
            known => known,
        };
        let own = ino.map(|ino| overlay.node(ino).map(|node| (ino, node))).transpose()?;
        if own.is_some_and(|(_, node)| node.kind() == Kind::Untouchable) {
            count(path.clone(), LeftOutBecause::Special);
        }
        match compare(overlay, &*store, path, own, on_host)? {
            Comparison::Unchanged(hash) => found.unchanged.push((path.clone(), hash)),
            Comparison::Changed(mut change) => {
                let objection = store
                    .remote()
                    .zip(change.new.as_ref())
                    .and_then(|(remote, new)| remote.objection(path, new.kind()));
                change.conflict = objection
                    .map(Conflict::Unstorable)
                    .or(change.conflict)
                    .or(facts.blocked.then_some(Conflict::Blocked));
                change.hold = judge(self.workspace, None, &facts.place, &change)?;
                found.changes.push(*change);
            }
        }
        Ok(())
    }

    /// A move is held also when only one of its ends is selected.
    fn find_other_ends(&mut self, found: &MountChanges, unselected: Vec<(RelPath, Option<Ino>)>) -> FsResult<()> {
        let overlay = &self.workspace.overlay;
        let node = |change: &Change| overlay.find(&change.path).or_else(|| moved_from(overlay, &change.path));
        let changes = found.changes.iter().take_while(|_| !unselected.is_empty());
        let nodes: FxHashSet<Ino> = changes.filter_map(|change| Some(node(change)?.0)).collect();
        for (path, ino) in unselected {
            let was_here = self.workspace.overlay.base(&path).and_then(|base| base.copy);
            if ino.iter().chain(&was_here).any(|ino| nodes.contains(ino)) {
                self.sort_out(&path, ino, &RelPath::root())?;
            }
        }
        Ok(())
    }

    /// Committing one end of a move would lose the file, or publish one that git was to ignore.
    fn hold_half_moves(&self, found: &mut MountChanges) {
        let overlay = &self.workspace.overlay;
        for change in found.changes.iter_mut().filter(|change| change.hold.is_none()) {
            let is_file = |(_, node): &(Ino, &Node)| !node.is_folder();
            change.hold = match change.new {
                None => moved_from(overlay, &change.path)
                    .filter(is_file)
                    .filter(|(ino, _)| self.stranded.contains(ino))
                    .map(|_| Hold::MovedToLeftOut),
                Some(_) if self.surfaced.is_empty() => None,
                Some(_) => overlay
                    .find(&change.path)
                    .filter(is_file)
                    .filter(|(ino, _)| self.surfaced.contains(ino))
                    .map(|_| Hold::MovedFromIgnored),
            };
        }
    }

    /// A folder comes only if it is empty or something in it does, and goes only if all in it goes.
    fn resolve_folders(&mut self, found: &mut MountChanges) -> FsResult<()> {
        // For each folder: whether something arrives in it, and how many of its entries go.
        let mut traffic: FxHashMap<RelPath, (bool, usize)> = FxHashMap::default();
        for mut change in std::mem::take(&mut found.changes).into_iter().rev() {
            let (gains, losses) = traffic.remove(&change.path).unwrap_or_default();
            if change.old.is_none() && change.new.as_ref().is_some_and(Side::is_folder) {
                let is_empty =
                    self.workspace.overlay.find(&change.path).is_none_or(|(_, node)| node.entries.is_empty());
                if !is_empty && !gains {
                    continue;
                }
                if !gains && found.store.remote().is_some_and(|remote| remote.is_git()) {
                    found.left_out.entry((change.path, LeftOutBecause::EmptyFolder)).or_default();
                    continue;
                }
                change.implied = gains;
            } else if change.on_host.is_some_and(|entry| entry.kind == Kind::Folder) && change.conflict.is_none() {
                let is_emptied = found.store.list(&change.path)?.len() <= losses;
                match (&change.new, is_emptied) {
                    (None, true) => change.implied = losses > 0,
                    (None, false) => {
                        found.staying.push(change.path);
                        continue;
                    }
                    (Some(_), true) => {}
                    (Some(_), false) => change.conflict = Some(Conflict::Occupied),
                }
            }
            change.implied &= change.conflict.is_none() && change.hold != Some(Hold::BareRepository);
            change.hold.take_if(|_| change.implied);
            let above = traffic.entry(change.path.parent().unwrap_or_default()).or_default();
            *above = (above.0 || change.new.is_some(), above.1 + usize::from(change.new.is_none()));
            found.changes.push(change);
        }
        found.changes.reverse();
        found.staying.reverse();
        // A folder that holds only other left-out things needs no line of its own.
        found
            .left_out
            .retain(|(_, reason), counts| counts.written + counts.deleted > 0 || *reason != LeftOutBecause::Hidden);
        Ok(())
    }

    fn look_on_host(&mut self, above: &Facts, path: &RelPath, place: &Place) -> FsResult<Found> {
        let found = match above.on_host {
            Found::Visible(entry) if entry.kind == Kind::Folder && !place.is_git() => {
                self.workspace.source.find(path, place)?
            }
            Found::Hidden => Found::Hidden,
            _ => Found::Absent,
        };
        // What the task itself committed under a secret's name is no secret from it, until it changes.
        let Some(base) = self.workspace.overlay.base(path).filter(|base| base.is_committed && found == Found::Hidden)
        else {
            return Ok(found);
        };
        let is_as_committed = |entry: &Entry| {
            entry.kind == base.entry.kind && (entry.kind == Kind::Folder || entry.version == base.entry.version)
        };
        Ok(self.workspace.source.store().stat(path)?.filter(is_as_committed).map_or(found, Found::Visible))
    }

    /// All but `on_host` and `ignores`, which cost I/O.
    fn facts(&mut self, path: &RelPath, is_folder: bool) -> FsResult<Facts> {
        let parent = path.parent().unwrap_or_default();
        let above = self.folder_facts(&parent)?;
        let source = &mut self.workspace.source;
        let place = source.policy().step(&above.place, path.file_name());
        let is_scratch = place.landing(Operation::Modify) == Landing::Scratch;
        let is_ignored =
            || !is_scratch && !place.is_git() && above.ignores.ignore(&source.store().host_path(path), is_folder);
        let ignored_from = above.ignored_from.clone().or_else(|| is_ignored().then(|| path.clone()));
        let untracked = above.untracked || (ignored_from.is_some() && !source.is_tracked(path)?);
        let stands_in_the_way = above.on_host.visible().is_some_and(|entry| entry.kind != Kind::Folder)
            && self.workspace.overlay.base(&parent).is_none_or(|base| base.entry.kind == Kind::Folder);
        Ok(Facts {
            place,
            on_host: Found::Absent,
            blocked: above.blocked || stands_in_the_way,
            scratch_from: is_scratch.then(|| above.scratch_from.clone().unwrap_or_else(|| path.clone())),
            ignored_from,
            untracked,
            ignores: Ignores::default(),
        })
    }

    fn folder_facts(&mut self, path: &RelPath) -> FsResult<Rc<Facts>> {
        if let Some(facts) = self.folders.get(path) {
            return Ok(facts.clone());
        }
        let unknown: Vec<_> = [path.clone()]
            .into_iter()
            .chain(path.ancestors())
            .take_while(|path| !self.folders.contains_key(path))
            .collect();
        for folder in unknown.into_iter().rev() {
            let (mut facts, outer_rules) = match folder.parent() {
                Some(parent) => {
                    let (mut facts, above) = (self.facts(&folder, true)?, self.folders[&parent].clone());
                    facts.on_host = self.look_on_host(&above, &folder, &facts.place)?;
                    (facts, above.ignores.clone())
                }
                None => (
                    self.root_facts()?,
                    self.workspace
                        .source
                        .store()
                        .folder()
                        .map(|store| Ignores::around(store.path()))
                        .unwrap_or_default(),
                ),
            };
            if facts.ignored_from.is_none() && !facts.place.is_git() {
                let is_on_host = facts.on_host.visible().is_some_and(|entry| entry.kind == Kind::Folder);
                facts.ignores = outer_rules.enter(self.workspace, &folder, is_on_host)?;
            }
            self.folders.insert(folder, facts.into());
        }
        Ok(self.folders[path].clone())
    }

    fn root_facts(&self) -> FsResult<Facts> {
        let (source, root) = (&self.workspace.source, RelPath::root());
        Ok(Facts {
            place: source.policy().place(&root),
            on_host: source.store().stat(&root)?.map_or(Found::Absent, Found::Visible),
            blocked: false,
            scratch_from: None,
            ignored_from: None,
            untracked: false,
            ignores: Ignores::default(),
        })
    }
}
