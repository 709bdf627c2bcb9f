//! Reading and setting a node's attributes. Owners and set-id bits exist in the overlay only.

use rustix::io::Errno;

use super::Workspace;
use crate::error::FsResult;
use crate::git::GitFolders;
use crate::overlay::{Body, Ino, Meta, ROOT, Record, Special};
use crate::quota::MAX_FILE_BYTES;
use crate::time::Time;

/// Past this many extents, a file is reckoned to have no holes.
const MAX_SUMMED_EXTENTS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeType {
    File,
    Folder,
    Symlink,
    Special(Special),
}

#[derive(Debug, Clone, Copy)]
pub struct Attributes {
    pub ino: Ino,
    pub node_type: NodeType,
    pub size: u64,
    /// The size without its holes.
    pub stored_bytes: u64,
    pub links: u32,
    pub meta: Meta,
    /// False if the host could change them without the broker hearing of it at once.
    pub cacheable: bool,
}

impl Attributes {
    /// Stands for a name that is not there.
    pub const ABSENT: Self = {
        let time = Time { secs: 0, nanos: 0 };
        let meta = Meta { mode: 0, uid: None, gid: None, atime: time, mtime: time, ctime: time };
        Self { ino: 0, node_type: NodeType::File, size: 0, stored_bytes: 0, links: 0, meta, cacheable: false }
    };
}

/// An owner of `Some(None)` is the one that the mount shows.
#[derive(Debug, Clone, Copy, Default)]
pub struct Changes {
    pub mode: Option<u16>,
    pub uid: Option<Option<u32>>,
    pub gid: Option<Option<u32>>,
    pub size: Option<u64>,
    pub atime: Option<Time>,
    pub mtime: Option<Time>,
}

impl Workspace {
    pub fn attributes(&mut self, ino: Ino) -> FsResult<Attributes> {
        if let Some((folder, name)) = self.overlay.node(ino)?.links.first().cloned()
            && !self.is_watched(folder)
        {
            self.refresh(folder, &name)?;
            if self.overlay.node(ino)?.links.is_empty() && self.descriptors.get(ino).is_none() {
                // The kernel answers this by looking the path up again.
                return Err(Errno::STALE.into());
            }
        }
        self.hold_if_changing(ino);
        self.complete(ino)?;
        self.describe(ino)
    }

    pub(super) fn describe(&self, ino: Ino) -> FsResult<Attributes> {
        let node = self.reach(ino)?;
        let (size, names) = (node.size(), node.links.len() as u32);
        let (node_type, links, stored_bytes) = match &node.body {
            Body::File(content) if node.is_own() && content.extent_count() <= MAX_SUMMED_EXTENTS => {
                (NodeType::File, names, content.extents().map(|extent| u64::from(extent.len)).sum())
            }
            Body::File(_) => (NodeType::File, names, size),
            Body::Folder { subfolders } => {
                (NodeType::Folder, if names > 0 || ino == ROOT { 2 + subfolders } else { 0 }, size)
            }
            Body::Symlink(_) => (NodeType::Symlink, names, 0),
            Body::Special(special) => (NodeType::Special(*special), names, 0),
        };
        let cacheable = node.is_journaled()
            || node.is_folder()
            || (node.links.iter().all(|(folder, _)| self.is_watched(*folder)) && !node.is_partial());
        let cacheable = cacheable && (self.is_entered || ino != ROOT);
        Ok(Attributes { ino, node_type, size, stored_bytes, links, meta: node.meta, cacheable })
    }

    pub fn set_attributes(&mut self, ino: Ino, changes: Changes) -> FsResult<Attributes> {
        let allowed = self.may_modify(ino)?;
        self.complete(ino)?;
        let node = self.overlay.node(ino)?;
        let now = Time::now();
        let changed = |old: Meta| Meta {
            mode: changes.mode.unwrap_or(old.mode),
            uid: changes.uid.unwrap_or(old.uid),
            gid: changes.gid.unwrap_or(old.gid),
            atime: changes.atime.unwrap_or(old.atime),
            mtime: changes.mtime.or(changes.size.and(Some(now))).unwrap_or(old.mtime),
            ctime: now,
        };
        match (changes.size, &node.body) {
            (Some(size), Body::File(_)) if size > MAX_FILE_BYTES => return Err(Errno::FBIG.into()),
            (Some(_), Body::Folder { .. }) => return Err(Errno::ISDIR.into()),
            (Some(_), Body::Symlink(_) | Body::Special(_)) => return Err(Errno::INVAL.into()),
            _ => {}
        }
        if !node.is_journaled() {
            // Git renews the time of a pack that it reuses, which must not cost a copy of the pack.
            let only_times =
                changes.mode.is_none() && changes.uid.is_none() && changes.gid.is_none() && changes.size.is_none();
            let renews_lent = only_times && self.overlay.path(ino).is_ok_and(|path| GitFolders::is_lent(&path));
            if renews_lent || changed(node.meta) == (Meta { ctime: now, ..node.meta }) {
                return self.describe(ino);
            }
        }
        if !node.is_folder() {
            self.copy_up(allowed, ino, changes.size.unwrap_or(u64::MAX))?;
        }
        let node = self.overlay.node(ino)?;
        let mut records = self.lead_to(ino)?;
        records.push(Record::SetMeta { ino, meta: changed(node.meta) });
        records.extend(changes.size.map(|size| Record::Resize { ino, size }));
        let _room = self.overlay.meter().reserve_growth(node.size(), changes.size.unwrap_or(0))?;
        if changes.size.is_none() {
            self.overlay.need_room(0)?;
        }
        self.change(allowed, records)?;
        self.describe(ino)
    }
}
