//! Holds that depend on what a change points at or stands beside, not on its path alone.

use std::io;

use leasefs_schema::{Hold, Name, RelPath, Secrecy};

use crate::overlay::Body;
use crate::source::Found;
use crate::workspace::Workspace;

/// The kernel's own limit on the links in one path.
const MAX_HOPS: usize = 40;

/// Why the symlink at `path` needs approval, if it does.
///
/// A commit may take some paths and leave others, so each link on the way is followed both as the
/// host has it and as the task has it.
pub fn judge_symlink(workspace: &mut Workspace, path: &RelPath, target: &[u8]) -> io::Result<Option<Hold>> {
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
pub fn judge_repository(workspace: &Workspace, path: &RelPath) -> io::Result<Option<Hold>> {
    if ![&b"HEAD"[..], b"objects", b"refs", b"commondir", b"config"].contains(&path.file_name()) {
        return Ok(None);
    }
    let has = |name: &str| -> io::Result<bool> {
        let Ok(beside) = Name::new(name.as_bytes()).and_then(|name| path.parent().unwrap_or_default().join(&name))
        else {
            return Ok(false);
        };
        Ok(workspace.overlay.find(&beside).is_some_and(|(_, node)| node.is_own())
            || workspace.source.store().stat(&beside)?.is_some())
    };
    Ok((has("HEAD")? && (has("commondir")? || (has("objects")? && has("refs")?))).then_some(Hold::BareRepository))
}
