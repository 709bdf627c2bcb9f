//! Settles conflicts inside the task. Nothing here writes to a store.

use std::collections::{BTreeSet, HashSet};

use leasefs_schema::RelPath;

use super::change_set::{Change, Conflict, MountChanges};
use super::compare::{moved_from, origin_outline, side_on_host};
use super::review::Reviewed;
use super::{Selection, doubts};
use crate::audit::{Entry, Kind};
use crate::error::{Doing, FsResult, Result};
use crate::merge::merge;
use crate::overlay::Base;
use crate::snapshots;
use crate::store;
use crate::task::Work;
use crate::workspace::Workspace;

const MAX_MERGED_BYTES: u64 = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Merge,
    /// Where both changed the same lines, the file gets both versions.
    MergeWithMarkers,
    TakeTask,
    TakeHost,
    /// As `TakeHost`, for changes that do not conflict too.
    Discard,
}

pub struct Resolved {
    pub mount: String,
    pub path: RelPath,
    /// What was done, or why nothing was.
    pub outcome: Result<String, String>,
}

/// Also returns the name of the snapshot that takes it back, if there was anything to do.
pub fn resolve(work: &mut Work, selection: &Selection, way: Way) -> Result<(Vec<Resolved>, Option<String>)> {
    work.task.check_is_not_evidence()?;
    let reviewed = Reviewed::of(work)?;
    let snapshot = snapshots::take_before(work, if way == Way::Discard { "discard" } else { "merge" })?.name;
    let mut all = Vec::new();
    let outcome = apply(work, &reviewed, selection, way, &mut all);
    let has_changed = all.iter().any(|resolved| resolved.outcome.is_ok());
    if !has_changed {
        snapshots::delete(work, &snapshot)?;
    }
    work.flush().and(outcome).map(|()| (all, has_changed.then_some(snapshot)))
}

fn apply(work: &Work, reviewed: &Reviewed, selection: &Selection, way: Way, all: &mut Vec<Resolved>) -> Result<()> {
    let mut workspaces = reviewed.lock();
    let set = reviewed.freeze(&mut workspaces, selection)?;
    set.check_selection(&work.task.name)?;
    for (workspace, mount) in workspaces.iter_mut().zip(&set.mounts) {
        let chosen: Vec<_> =
            mount.changes.iter().filter(|change| way == Way::Discard || change.conflict.is_some()).collect();
        let settling = || format!("settle the changes to {}", mount.store.path().display());
        if chosen.iter().any(|change| change.conflict.is_some()) {
            workspace.move_to(&mount.store).doing(settling)?;
        }
        for change in chosen.iter().rev().filter(|change| !change.implied) {
            let path = mount.store.host_path(&change.path);
            work.record(Entry::new(Kind::Change, "resolve").at(&path, None).with_detail(format!("{way:?}")))?;
            let outcome = match way {
                Way::Merge | Way::MergeWithMarkers | Way::TakeTask
                    if let Some(Conflict::Unstorable(reason)) = change.conflict =>
                {
                    Err(reason.into())
                }
                Way::Merge | Way::MergeWithMarkers => merge_one(workspace, mount, change, way).doing(settling)?,
                Way::TakeTask => take_task(workspace, mount, change).doing(settling)?,
                Way::TakeHost | Way::Discard => Ok("the task's change is dropped".into()),
            };
            all.push(Resolved { mount: mount.label.clone(), path: change.path.clone(), outcome });
        }
        if matches!(way, Way::TakeHost | Way::Discard) {
            doubts::forget(work, |path| chosen.iter().any(|change| mount.store.host_path(&change.path) == path))?;
            drop_changes(workspace, &chosen).doing(settling)?;
        }
    }
    all.sort_by(|a, b| (&a.mount, &a.path).cmp(&(&b.mount, &b.path)));
    Ok(())
}

fn drop_changes(workspace: &mut Workspace, changes: &[&Change]) -> FsResult<()> {
    let overlay = &workspace.overlay;
    let mut paths: BTreeSet<RelPath> = changes.iter().map(|change| change.path.clone()).collect();
    // Dropping only the new name of a move would lose the file.
    let nodes: HashSet<_> = paths
        .iter()
        .filter_map(|path| overlay.find(path))
        .filter(|(_, node)| !node.is_folder())
        .map(|(ino, _)| ino)
        .collect();
    let is_source = |path: &&RelPath| {
        overlay.find(path).is_none() && moved_from(overlay, path).is_some_and(|(ino, _)| nodes.contains(&ino))
    };
    let sources: Vec<_> = overlay.bases().filter(is_source).collect();
    // What comes back needs its folders.
    let was_folder = |above: &RelPath| overlay.base(above).is_some_and(|base| base.entry.kind == store::Kind::Folder);
    for path in changes.iter().filter(|change| change.on_host.is_some()).map(|change| &change.path).chain(sources) {
        paths.extend(path.ancestors().filter(was_folder).chain([path.clone()]));
    }
    for change in changes {
        // The host's side takes the place of a folder with all that is in it.
        if let Some((folder, _)) = overlay.find(&change.path).filter(|_| change.conflict.is_some()) {
            paths.extend(overlay.journaled_under(folder, &change.path)?.into_iter().map(|(path, _)| path));
        }
        paths.extend(
            overlay
                .bases()
                .filter(|path| change.conflict == Some(Conflict::Occupied) && path.starts_with(&change.path))
                .cloned(),
        );
    }
    workspace.revert(&Vec::from_iter(paths))?;
    // A folder that only these changes kept gives way to what the host has there.
    let blocked = changes.iter().filter(|change| change.conflict == Some(Conflict::Blocked));
    blocked.flat_map(|change| change.path.ancestors()).try_for_each(|folder| workspace.resolve(&folder).map(drop))
}

fn base_on_host(mount: &MountChanges, change: &Change) -> Option<Base> {
    change.on_host.map(|entry| {
        let hash = (entry.kind != store::Kind::Folder).then(|| side_on_host(&*mount.store, &change.path, entry).hash);
        Base { hash, ..Base::of(entry) }
    })
}

fn take_task(workspace: &mut Workspace, mount: &MountChanges, change: &Change) -> FsResult<Result<String, String>> {
    let is_full_folder = |entry: store::Entry| {
        entry.kind == store::Kind::Folder && mount.store.list(&change.path).is_ok_and(|all| !all.is_empty())
    };
    if change.conflict == Some(Conflict::Blocked) || change.on_host.is_some_and(is_full_folder) {
        return Ok(Err("a folder and a file are in each other's way; move one of them".into()));
    }
    workspace.rebase(&change.path, base_on_host(mount, change))?;
    Ok(Ok("the task's version will replace the host's".into()))
}

fn merge_one(
    workspace: &mut Workspace,
    mount: &MountChanges,
    change: &Change,
    way: Way,
) -> FsResult<Result<String, String>> {
    let (path, policy) = (&change.path, workspace.source.policy());
    let refuse = |reason: &str| Ok(Err(reason.to_owned()));
    let on_host = change.on_host.filter(|entry| entry.kind == store::Kind::File);
    let Some((entry, new)) = on_host.zip(change.new.as_ref().filter(|new| new.is_file())) else {
        return refuse("one side has no file here");
    };
    if policy.cite_ask(&policy.place(path)).is_some() || workspace.source.pin(path).is_some() {
        return refuse("the task may not freely read the host's version");
    }
    if entry.version.size.max(new.size) > MAX_MERGED_BYTES {
        return refuse("it is larger than 32 MiB");
    }
    let Some(origin) = origin_outline(&workspace.overlay, path, MAX_MERGED_BYTES)? else {
        return refuse("what both started from is binary, or was too large to keep");
    };
    let Some(hosts) = mount.store.read_file(path, MAX_MERGED_BYTES)? else {
        return refuse("one side has no file here");
    };
    let Some(merged) = merge(&origin, &hosts, &mount.read(path, new)?) else { return refuse("it is binary") };
    if merged.clashes > 0 && way == Way::Merge {
        return refuse("both changed the same lines");
    }
    let content = workspace.overlay.may_keep(hosts.len() as u64).then(|| workspace.store_bytes(&hosts)).transpose()?;
    // A change of the execute bit on the host alone must not read as the task's reverse change.
    let mode = workspace.overlay.base(path).map_or(entry.mode, |base| base.entry.mode);
    let entry = store::Entry { mode, version: store::Version { size: hosts.len() as u64, ..entry.version }, ..entry };
    workspace.put_merged(
        path,
        &merged.text,
        Base { hash: Some(blake3::hash(&hosts).into()), content, ..Base::of(entry) },
    )?;
    Ok(Ok(if merged.clashes == 0 {
        "merged".into()
    } else {
        format!("merged, with {} marked for you to edit", merged.clashes)
    }))
}
