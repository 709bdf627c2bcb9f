//! Compares three versions of one path: the base, the task's, and the store's.
//!
//! The base is the version first served to the task, else the one that it displaced. If the store
//! no longer has the base, that is a conflict, unless the task's version provably contains the edit.

use std::cell::OnceCell;
use std::io;

use leasefs_schema::RelPath;

use super::change_set::{Bytes, Change, Conflict, Side, git_mode};
use crate::outline::{MAX_OUTLINED_BYTES, contains_edit, outline};
use crate::overlay::{Base, Body, Hash, Node, Overlay, Seen, Tie};
use crate::store::{Entry, Folder, Kind, Version};

/// A larger file is not read again to confirm that an unchanged version has unchanged content.
const MAX_CONFIRMED_BYTES: u64 = 16 << 20;

pub enum Comparison {
    /// The store needs no change. This is the task's hash, if it has a file there.
    Unchanged(Option<Hash>),
    Changed(Box<Change>),
}

/// The store's present copy, read only if need be.
struct HostCopy<'a> {
    store: &'a Folder,
    path: &'a RelPath,
    entry: Entry,
    hash: OnceCell<Option<Hash>>,
}

impl HostCopy<'_> {
    /// `None` for a folder, and for what cannot be read, which then equals nothing.
    fn hash(&self) -> Option<Hash> {
        let read = || match self.entry.kind {
            Kind::Symlink => Some(blake3::hash(&self.store.read_link(self.path).ok()??)),
            Kind::File => {
                Some(blake3::Hasher::new().update_reader(self.store.open_file(self.path).ok()??.0).ok()?.finalize())
            }
            _ => None,
        };
        *self.hash.get_or_init(|| read().map(Into::into))
    }

    fn has_content(&self, size: u64, hash: Hash) -> bool {
        self.entry.kind == Kind::Folder || (self.entry.version.size == size && self.hash() == Some(hash))
    }

    fn is(&self, expected: &Expected) -> bool {
        let same_version = self.entry.version == expected.version;
        self.entry.kind == expected.kind
            && match expected.hash {
                _ if expected.kind == Kind::Folder || (same_version && expected.version.size > MAX_CONFIRMED_BYTES) => {
                    true
                }
                Some(hash) => self.has_content(expected.version.size, hash),
                None => same_version,
            }
    }

    /// A large file that nobody has read stands in the digest by its version.
    fn side(&self, known_hash: Option<Hash>) -> Side {
        let Entry { kind, mode, version, .. } = self.entry;
        let by_version = || blake3::hash(&postcard::to_stdvec(&version).unwrap_or_default()).into();
        match kind {
            Kind::Folder => folder_side(),
            _ => Side {
                mode: git_mode(kind, mode),
                hash: known_hash.unwrap_or_else(by_version),
                size: version.size,
                bytes: Bytes::Store,
            },
        }
    }
}

struct Expected<'a> {
    kind: Kind,
    version: Version,
    hash: Option<Hash>,
    seen: Option<&'a Seen>,
    base: Option<&'a Base>,
}

impl<'a> Expected<'a> {
    fn of(seen: Option<&'a Seen>, base: Option<&'a Base>) -> Option<Self> {
        let is_what_was_seen = |base: &&Base| {
            seen.is_none_or(|seen| seen.hash.zip(base.hash).map_or(seen.version == base.entry.version, |(a, b)| a == b))
        };
        match (seen, base.filter(is_what_was_seen)) {
            (_, Some(base)) => {
                let hash = base.hash.or(seen.and_then(|seen| seen.hash));
                Some(Self { kind: base.entry.kind, version: base.entry.version, hash, seen, base: Some(base) })
            }
            (Some(&Seen { kind, version, hash, .. }), None) => Some(Self { kind, version, hash, seen, base: None }),
            (None, None) => None,
        }
    }

    fn outline(&self, overlay: &Overlay) -> io::Result<Option<Vec<u8>>> {
        if let Some(extent) = self.seen.and_then(|seen| seen.outline) {
            let mut bytes = vec![0; extent.len as usize];
            return overlay.reader().read_extent(extent, &mut bytes).map(|()| Some(bytes));
        }
        let kept =
            self.base.and_then(|base| base.content.as_ref()).filter(|content| content.size() <= MAX_OUTLINED_BYTES);
        Ok(kept.map(|content| overlay.reader().read_all(content)).transpose()?.and_then(|bytes| outline(&bytes)))
    }

    fn is_provably_kept(&self, overlay: &Overlay, host: &HostCopy, new: &Side) -> io::Result<bool> {
        let Bytes::Overlay(content) = &new.bytes else { return Ok(false) };
        if self.kind != Kind::File || host.entry.version.size.max(new.size) > 4 * MAX_OUTLINED_BYTES {
            return Ok(false);
        }
        let hosts = host.store.read_file(host.path, u64::MAX)?.and_then(|bytes| outline(&bytes));
        let tasks = outline(&overlay.reader().read_all(content)?);
        Ok(match (self.outline(overlay)?, hosts, tasks) {
            (Some(origin), Some(hosts), Some(tasks)) => contains_edit(&origin, &hosts, &tasks),
            _ => false,
        })
    }
}

fn folder_side() -> Side {
    Side { mode: git_mode(Kind::Folder, 0), hash: Hash::default(), size: 0, bytes: Bytes::None }
}

fn tasks_side(overlay: &Overlay, node: &Node) -> io::Result<Option<Side>> {
    let (mode, size) = (git_mode(node.kind(), node.meta.mode), node.size());
    Ok(match &node.body {
        Body::Folder { .. } => Some(folder_side()),
        Body::Symlink(target) => {
            Some(Side { mode, hash: blake3::hash(target).into(), size, bytes: Bytes::Inline(target.clone()) })
        }
        Body::File(content) => {
            let mut hasher = blake3::Hasher::new();
            overlay.reader().stream(content, &mut hasher)?;
            Some(Side { mode, hash: hasher.finalize().into(), size, bytes: Bytes::Overlay(content.clone()) })
        }
        Body::Special(_) => None,
    })
}

/// `node` is the task's own at `path`, and `on_host` what the store has there now.
pub fn compare(
    overlay: &Overlay,
    store: &Folder,
    path: &RelPath,
    node: Option<&Node>,
    on_host: Option<Entry>,
) -> io::Result<Comparison> {
    let base = overlay.base(path);
    let host = on_host.map(|entry| HostCopy { store, path, entry, hash: OnceCell::new() });
    let mut new = node.map(|node| tasks_side(overlay, node)).transpose()?.flatten();
    let base_mode = base.map(|base| git_mode(base.entry.kind, base.entry.mode));
    let unchanged = Ok(Comparison::Unchanged(new.as_ref().map(|new| new.hash)));
    match &mut new {
        None if base.is_none() || host.is_none() => return unchanged,
        None => {}
        Some(new) => {
            if base_mode == Some(new.mode) {
                if new.is_folder() || base.and_then(|base| base.hash) == Some(new.hash) {
                    return unchanged;
                }
                // The task left the execute bit alone, so the host's say on it stands.
                let on_host = on_host
                    .filter(|entry| entry.kind == Kind::File && node.is_some_and(|node| node.kind() == Kind::File));
                new.mode = on_host.map_or(new.mode, |entry| git_mode(entry.kind, entry.mode));
            }
            if host.as_ref().is_some_and(|host| {
                git_mode(host.entry.kind, host.entry.mode) == new.mode && host.has_content(new.size, new.hash)
            }) {
                return unchanged;
            }
        }
    }

    let (conflict, old) = match (Expected::of(overlay.seen(path), base), &host) {
        (None, None) => (None, None),
        (None, Some(host)) => (Some(Conflict::Created), Some(host.side(host.hash()))),
        (Some(_), None) => (Some(Conflict::Deleted), None),
        (Some(expected), Some(host)) if host.is(&expected) => (None, Some(host.side(expected.hash))),
        (Some(expected), Some(host)) => {
            let is_kept = new.as_ref().map_or(Ok(false), |new| expected.is_provably_kept(overlay, host, new))?;
            ((!is_kept).then_some(Conflict::Changed), Some(host.side(host.hash())))
        }
    };
    // In a conflict, the diff should show what the task did, not undo what the host did.
    let kept = base.filter(|_| conflict.is_some()).and_then(|base| {
        let content = base.content.clone()?;
        Some(Side { mode: base_mode?, hash: base.hash?, size: content.size(), bytes: Bytes::Overlay(content) })
    });
    let moved_mode = node.and_then(|node| if let Tie::Own { store_mode } = node.tie { store_mode } else { None });
    Ok(Comparison::Changed(
        Change { conflict, on_host, moved_mode, ..Change::new(path.clone(), kept.or(old), new) }.into(),
    ))
}
