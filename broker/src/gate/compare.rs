//! Compares three versions of one path: the base, the task's, and the store's.
//!
//! The base is the version first served to the task, else the one that it displaced. If the store
//! no longer has the base, that is a conflict, unless the task's version provably contains the edit.

use std::cell::OnceCell;
use std::io;

use leasefs_schema::RelPath;

use super::change_set::{Bytes, Change, Conflict, Side};
use crate::outline::{MAX_OUTLINED_BYTES, contains_edit, outline};
use crate::overlay::{Base, Body, Hash, Ino, Node, Overlay, Seen, Tie};
use crate::store::{Entry, Kind, Store, Version, git_mode};

/// A larger file is not read again to confirm that an unchanged version has unchanged content.
const MAX_CONFIRMED_BYTES: u64 = 16 << 20;

pub enum Comparison {
    /// The store needs no change. With a hash, it has the very content that the task has.
    Unchanged(Option<Hash>),
    Changed(Box<Change>),
}

/// The store's present copy, read only if need be.
struct HostCopy<'a> {
    store: &'a dyn Store,
    path: &'a RelPath,
    entry: Entry,
    hash: OnceCell<Option<Hash>>,
}

impl HostCopy<'_> {
    /// `None` for a folder, and for what cannot be read, which then equals nothing.
    fn hash(&self) -> Option<Hash> {
        let read = || match self.entry.kind {
            Kind::Symlink => Some(blake3::hash(&self.store.read_link(self.path).ok()??)),
            Kind::File => self.store.open_file(self.path).ok()??.0.hash().ok(),
            _ => None,
        };
        *self.hash.get_or_init(|| read().map(Into::into))
    }

    fn has_content(&self, size: u64, hash: Hash) -> bool {
        self.entry.kind == Kind::Folder || (self.entry.version.size == size && self.hash() == Some(hash))
    }

    /// A remote store's version settles the question of content, with no download.
    fn is_exactly(&self, version: Version) -> bool {
        self.store.remote().is_some()
            && (self.entry.version.ino, self.entry.version.size) == (version.ino, version.size)
    }

    fn is(&self, expected: &Expected) -> bool {
        let same_version = self.is_exactly(expected.version) || self.entry.version == expected.version;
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
        let lasting = if self.store.remote().is_some() {
            Version { ino: version.ino, size: version.size, ..Version::default() }
        } else {
            version
        };
        let by_version = || blake3::hash(&postcard::to_vec(&lasting).unwrap_or_default()).into();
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
            seen.is_none_or(|seen| {
                seen.hash.zip(base.hash).map_or(seen.entry.version == base.entry.version, |(a, b)| a == b)
            })
        };
        match (seen, base.filter(is_what_was_seen)) {
            (_, Some(base)) => {
                let hash = base.hash.or(seen.and_then(|seen| seen.hash));
                Some(Self { kind: base.entry.kind, version: base.entry.version, hash, seen, base: Some(base) })
            }
            (Some(&Seen { entry: Entry { kind, version, .. }, hash, .. }), None) => {
                Some(Self { kind, version, hash, seen, base: None })
            }
            (None, None) => None,
        }
    }

    fn outline(&self, overlay: &Overlay, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
        if let Some(extent) = self.seen.and_then(|seen| seen.outline) {
            let mut bytes = vec![0; extent.len as usize];
            return overlay.reader().read_extent(extent, &mut bytes).map(|()| Some(bytes));
        }
        let kept = self.base.and_then(|base| base.content.as_ref()).filter(|content| content.size() <= max_bytes);
        Ok(kept.map(|content| overlay.reader().read_all(content)).transpose()?.and_then(|bytes| outline(&bytes)))
    }

    fn is_provably_kept(&self, overlay: &Overlay, host: &HostCopy, new: &Side) -> io::Result<bool> {
        if host.entry.kind != Kind::Folder && !new.is_folder() && host.has_content(new.size, new.hash) {
            return Ok(true);
        }
        let Bytes::Overlay(content) = &new.bytes else { return Ok(false) };
        if self.kind != Kind::File || host.entry.version.size.max(new.size) > 4 * MAX_OUTLINED_BYTES {
            return Ok(false);
        }
        let hosts = host.store.read_file(host.path, u64::MAX)?.and_then(|bytes| outline(&bytes));
        let tasks = outline(&overlay.reader().read_all(content)?);
        Ok(match (self.outline(overlay, MAX_OUTLINED_BYTES)?, hosts, tasks) {
            (Some(origin), Some(hosts), Some(tasks)) => contains_edit(&origin, &hosts, &tasks),
            _ => false,
        })
    }
}

/// The store's present copy, with the hash of its content.
pub fn side_on_host(store: &dyn Store, path: &RelPath, entry: Entry) -> Side {
    let host = HostCopy { store, path, entry, hash: OnceCell::new() };
    host.side(host.hash())
}

/// The outline of what the task's change at `path` started from, if that is known.
pub fn origin_outline(overlay: &Overlay, path: &RelPath, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
    Expected::of(overlay.seen(path), overlay.base(path))
        .map_or(Ok(Some(Vec::new())), |origin| origin.outline(overlay, max_bytes))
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

/// The node that was at `path` in the store and that the task has moved elsewhere.
pub fn moved_from<'a>(overlay: &'a Overlay, path: &RelPath) -> Option<(Ino, &'a Node)> {
    let ino = overlay.base(path)?.copy?;
    let is_elsewhere = |node: &&Node| !node.links.is_empty() && overlay.find(path).is_none_or(|(here, _)| here != ino);
    overlay.node(ino).ok().filter(is_elsewhere).map(|node| (ino, node))
}

/// `own` is the task's node at `path`, and `on_host` what the store has there now.
pub fn compare(
    overlay: &Overlay,
    store: &dyn Store,
    path: &RelPath,
    own: Option<(Ino, &Node)>,
    on_host: Option<Entry>,
) -> io::Result<Comparison> {
    let (base, node) = (overlay.base(path), own.map(|(_, node)| node));
    let host = on_host.map(|entry| HostCopy { store, path, entry, hash: OnceCell::new() });
    let expected = Expected::of(overlay.seen(path), base);
    if let Some((host, expected)) = host.as_ref().zip(expected.as_ref())
        && expected.hash.is_some()
        && host.is_exactly(expected.version)
    {
        host.hash.get_or_init(|| expected.hash);
    }
    let mut new = node.map(|node| tasks_side(overlay, node)).transpose()?.flatten();
    let mode_of = |entry: Entry| git_mode(entry.kind, entry.mode);
    let base_mode = base.map(|base| mode_of(base.entry));
    match &mut new {
        None if base.is_none() || host.is_none() => return Ok(Comparison::Unchanged(None)),
        None => {}
        Some(new)
            if base_mode == Some(new.mode)
                && (new.is_folder() || base.and_then(|base| base.hash) == Some(new.hash)) =>
        {
            return Ok(Comparison::Unchanged(None));
        }
        Some(new) => {
            // Where the task left the execute bit as it found it, the host's say on it stands.
            let is_rewritten = base.and_then(|base| base.copy) != own.map(|(ino, _)| ino);
            let seen_mode = overlay.seen(path).filter(|_| is_rewritten).map(|seen| mode_of(seen.entry));
            if let Some(entry) =
                on_host.filter(|entry| entry.kind == Kind::File && node.map(Node::kind) == Some(Kind::File))
                && [base_mode, seen_mode].contains(&Some(new.mode))
            {
                new.mode = mode_of(entry);
            }
            if host.as_ref().is_some_and(|host| mode_of(host.entry) == new.mode && host.has_content(new.size, new.hash))
            {
                return Ok(Comparison::Unchanged(Some(new.hash)));
            }
        }
    }

    let (conflict, old) = match (expected, &host) {
        (None, None) => (None, None),
        (None, Some(host)) => (Some(Conflict::Created), Some(host.side(host.hash()))),
        // The task has removed it too, and a commit to a bucket may have come just that far.
        (Some(expected), None)
            if store.remote().is_some()
                && node.is_some_and(|node| (node.kind() == Kind::Folder) != (expected.kind == Kind::Folder)) =>
        {
            (None, None)
        }
        (Some(_), None) => (Some(Conflict::Deleted), None),
        (Some(expected), Some(host)) if host.is(&expected) => (None, Some(host.side(expected.hash))),
        (Some(expected), Some(host)) => {
            // The host's edit also lives on in a file that the task moved away.
            let moved = moved_from(overlay, path)
                .filter(|_| new.is_none())
                .map(|(_, node)| tasks_side(overlay, node))
                .transpose()?
                .flatten();
            let is_kept = new
                .as_ref()
                .or(moved.as_ref())
                .map_or(Ok(false), |new| expected.is_provably_kept(overlay, host, new))?;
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
