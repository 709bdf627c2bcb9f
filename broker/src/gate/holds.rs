//! Which changes need approval: by their paths, and by what they point at or stand beside.

use std::io;

use leasefs_schema::{Hold, Landing, Name, Place, RelPath, Secrecy};

use super::change_set::{Bytes, Change};
use crate::git::Touched;
use crate::git::import::Trees;
use crate::overlay::Body;
use crate::source::Found;
use crate::store::SYMLINK_MODE;
use crate::workspace::Workspace;

const REPOSITORY_NAMES: [&[u8]; 5] = [b"HEAD", b"objects", b"refs", b"commondir", b"config"];
/// The kernel's own limit on the links in one path.
const MAX_HOPS: usize = 40;

/// Whether the verdict on it depends on other paths.
pub fn looks_around(touched: &Touched) -> bool {
    touched.new_mode == SYMLINK_MODE || touched.path.components().any(|name| REPOSITORY_NAMES.contains(&name))
}

/// For a change in a git commit, `trees` has what the commits hold, which the task's files may not.
pub fn judge(
    workspace: &mut Workspace,
    trees: Option<&Trees>,
    place: &Place,
    change: &Change,
) -> io::Result<Option<Hold>> {
    let new = match (place.landing(change.operation()), &change.new) {
        (Landing::Held(hold), _) => return Ok(Some(hold)),
        (Landing::Scratch | Landing::Git, _) => return Ok(Some(Hold::OutOfScope)),
        (Landing::Lands, None) => return Ok(None),
        (Landing::Lands, Some(new)) => new,
    };
    if let Bytes::Inline(target) = &new.bytes
        && let Some(hold) = judge_symlink(workspace, trees, &change.path, target)?
    {
        return Ok(Some(hold));
    }
    // In a git commit a new folder is no change of its own.
    let folders = change.path.ancestors().take_while(|_| trees.is_some() && change.old.is_none());
    for path in folders.chain([change.path.clone()]) {
        if is_part_of_repository(workspace, trees, &path)? {
            return Ok(Some(Hold::BareRepository));
        }
    }
    Ok(None)
}

/// Why the symlink at `path` needs approval, if it does.
///
/// A commit may take some paths and leave others, so each link on the way is followed both as the
/// host has it and as the task has it.
fn judge_symlink(
    workspace: &mut Workspace,
    trees: Option<&Trees>,
    path: &RelPath,
    target: &[u8],
) -> io::Result<Option<Hold>> {
    if workspace.source.policy().place(path).holds_host_run_files() {
        return Ok(Some(Hold::HostRuns));
    }
    let root = [workspace.source.store().path().as_os_str().as_encoded_bytes(), b"/"].concat();
    let mut pending = vec![(path.parent().unwrap_or_default(), target.to_vec())];
    for _ in 0..MAX_HOPS {
        let Some((mut at, target)) = pending.pop() else { return Ok(None) };
        let mut rest = target.as_slice();
        if rest.starts_with(b"/") {
            let Some(inside) = rest.strip_prefix(root.as_slice()) else { return Ok(Some(Hold::LinkLeavesTree)) };
            (at, rest) = (RelPath::root(), inside);
        }
        let names: Vec<&[u8]> = rest.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")).collect();
        let climbs = names.iter().take_while(|name| **name == b"..").count();
        for (index, name) in names.iter().enumerate() {
            // A `..` after a name could be made to lead anywhere, by turning that name into a link.
            let next = if index < climbs { at.parent() } else { Name::new(name).and_then(|name| at.join(&name)).ok() };
            let Some(next) = next else { return Ok(Some(Hold::LinkLeavesTree)) };
            let place = workspace.source.policy().place(&next);
            if place.is_git() || place.is_hidden() {
                return Ok(Some(Hold::LinkToHidden));
            }
            match workspace.source.find(&next, &place)? {
                Found::Hidden => return Ok(Some(Hold::LinkToHidden)),
                Found::Absent if place.secrecy(false) == Secrecy::Secret => return Ok(Some(Hold::LinkToHidden)),
                _ => {}
            }
            let tasks = workspace.overlay.find(&next).and_then(|(_, node)| match &node.body {
                Body::Symlink(target) if node.is_own() => Some(target.to_vec()),
                _ => None,
            });
            let mut onwards: Vec<_> = workspace.source.store().read_link(&next)?.into_iter().chain(tasks).collect();
            onwards.extend(trees.map(|trees| trees.link_targets(&next)).transpose()?.into_iter().flatten());
            onwards.sort_unstable();
            onwards.dedup();
            pending.extend(
                onwards.iter().map(|link| (at.clone(), [&[link.as_slice()], &names[index + 1..]].concat().join(&b'/'))),
            );
            at = next;
        }
    }
    Ok(Some(Hold::LinkLeavesTree))
}

/// Git takes any folder with these entries for a repository, and obeys the config that is in it.
fn is_part_of_repository(workspace: &Workspace, trees: Option<&Trees>, path: &RelPath) -> io::Result<bool> {
    if !REPOSITORY_NAMES.contains(&path.file_name()) {
        return Ok(false);
    }
    let has = |name: &str| -> io::Result<bool> {
        let Ok(beside) = Name::new(name.as_bytes()).and_then(|name| path.parent().unwrap_or_default().join(&name))
        else {
            return Ok(false);
        };
        Ok(workspace.overlay.find(&beside).is_some_and(|(_, node)| node.is_own())
            || trees.is_some_and(|trees| trees.have(&beside))
            || workspace.source.store().stat(&beside)?.is_some())
    };
    Ok(has("HEAD")? && (has("commondir")? || (has("objects")? && has("refs")?)))
}
