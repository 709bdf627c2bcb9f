//! Takes a store entry into the overlay, or out of sight, and records what stood there.

use leasefs_schema::{Allowed, Operation, RelPath};
use rustix::io::Errno;

use super::Workspace;
use crate::error::FsResult;
use crate::overlay::{Base, Body, CHUNK_BYTES, Content, Hash, Ino, Record, Tie};
use crate::priority::heavy_if;
use crate::quota::Usage;
use crate::store::{Entry, Kind, Version};

/// A file that is deleted or overwritten is read, for its hash and old bytes, only up to this size.
pub const MAX_KEPT_BYTES: u64 = 1 << 20;
/// How often to copy a file that the host changes during the copy.
const COPY_TRIES: usize = 3;

struct Fetched {
    entry: Entry,
    content: Content,
    /// Present if all of it was read.
    hash: Option<Hash>,
}

impl Workspace {
    /// Makes a node the task's own, with at most its first `limit` bytes. The task sees no
    /// difference. A folder's entries must all be the task's already.
    pub(super) fn copy_up(&mut self, allowed: Allowed, ino: Ino, limit: u64) -> FsResult<()> {
        self.complete(ino)?;
        let node = self.overlay.node(ino)?;
        if node.is_own() {
            return Ok(());
        }
        let bytes = if node.is_folder() { 0 } else { node.size().min(limit) };
        let _room = self.overlay.meter().reserve(Usage::file(bytes))?;
        self.charge_reading(bytes)?;
        if bytes > 0 {
            // From here on the task can read it without the store.
            self.record_access("read", &self.store_path(ino)?, None, Operation::Read { folder: false })?;
        }
        self.overlay.need_room(0)?;
        let (body, base) = self.capture(ino, limit)?;
        let node = self.overlay.node(ino)?;
        let tie = Tie::Own { store_mode: Some(base.entry.mode) };
        let _grown = match &body {
            Body::File(content) => {
                Some(self.overlay.meter().reserve(Usage::bytes(content.size().saturating_sub(bytes)))?)
            }
            _ => None,
        };
        let mut records = vec![Record::Put { ino, meta: node.meta, body, tie }];
        match node.links.first().cloned() {
            Some((folder, name)) => {
                records.extend(self.lead_to(folder)?);
                records.push(Record::Link { folder, name, ino });
                records.push(Record::Displace {
                    path: self.overlay.path(ino)?,
                    base: Base { copy: Some(ino), ..base }.into(),
                });
            }
            None if self.former_paths.contains_key(&ino) => {}
            // The host replaced it just now.
            None => return Err(Errno::STALE.into()),
        }
        self.change(allowed, records)?;
        self.descriptors.close(ino);
        self.unwatch(ino);
        Ok(())
    }

    /// The record that hides the store's entry behind a node that is about to lose its name.
    pub(super) fn displace(&mut self, ino: Ino, path: &RelPath) -> FsResult<Option<Record>> {
        if self.overlay.node(ino)?.is_own() {
            if self.source.policy().has_asks() {
                self.former_paths.insert(ino, path.clone());
            }
            return Ok(None);
        }
        self.complete(ino)?;
        // A file can be deleted without being readable, and on a full disk.
        let base = match self.capture(ino, 0) {
            Ok((_, base)) => base,
            Err(_) => Base::of(self.known_entry(ino)?),
        };
        if self.overlay.node(ino)?.links.is_empty() {
            return Err(Errno::STALE.into());
        }
        self.former_paths.insert(ino, path.clone());
        Ok(Some(Record::Displace { path: path.clone(), base: base.into() }))
    }

    pub(super) fn known_entry(&self, ino: Ino) -> FsResult<Entry> {
        let node = self.overlay.node(ino)?;
        let version = if let Tie::Follows(version) = node.tie { version } else { Version::default() };
        Ok(Entry { kind: node.kind(), mode: node.meta.mode, links: 1, version })
    }

    /// The body that the node would have as the task's own, and the base for its path.
    fn capture(&mut self, ino: Ino, limit: u64) -> FsResult<(Body, Base)> {
        let (entry, path) = (self.known_entry(ino)?, self.store_path(ino)?);
        let matters = !self.source.policy().place(&path).is_never_committed();
        match entry.kind {
            Kind::Symlink => {
                let target = self.source.read_link(&path)?.ok_or(Errno::STALE)?;
                let content = self.store_bytes(&target)?;
                let base = Base { hash: Some(blake3::hash(&target).into()), content: Some(content), ..Base::of(entry) };
                Ok((Body::Symlink(target.into()), base))
            }
            Kind::File => {
                let size = entry.version.size;
                let keep = matters && self.overlay.may_keep(size);
                // Old bytes are not worth a download, since a remote store's diff fetches them anyway.
                let wanted = if keep && self.source.store().folder().is_some() && size <= MAX_KEPT_BYTES {
                    u64::MAX
                } else {
                    limit
                };
                let Fetched { entry, mut content, hash } = match wanted {
                    0 => Fetched { entry, content: Content::default(), hash: None },
                    _ => heavy_if(size.min(wanted) > CHUNK_BYTES, || self.copy_from_store(ino, wanted))?,
                };
                let base = Base { hash, content: (keep && hash.is_some()).then(|| content.clone()), ..Base::of(entry) };
                content.resize(content.size().min(limit));
                Ok((Body::File(content), base))
            }
            Kind::Folder | Kind::Untouchable => Ok((self.overlay.node(ino)?.body.clone(), Base::of(entry))),
        }
    }

    fn copy_from_store(&mut self, ino: Ino, limit: u64) -> FsResult<Fetched> {
        let mut bytes = Vec::new();
        for tries_left in (0..COPY_TRIES).rev() {
            let (file, entry) = self.open_followed(ino)?;
            let size = entry.version.size.min(limit);
            let (mut content, mut hasher) = (Content::default(), blake3::Hasher::new());
            for at in (0..size).step_by(CHUNK_BYTES as usize) {
                file.read_at(at, CHUNK_BYTES.min(size - at) as usize, &mut bytes)?;
                hasher.update(&bytes);
                if bytes.iter().any(|&byte| byte != 0) {
                    content.write(at, self.overlay.append(&bytes)?);
                }
            }
            content.resize(size);
            self.check_pin_still_holds(ino, &file, &entry)?;
            let now = file.entry()?.version;
            // A log that keeps growing is taken as it was; the gate will see that it has changed.
            if now.is_same_file(&entry.version) || (tries_left == 0 && now.size > entry.version.size) {
                return Ok(Fetched {
                    entry,
                    content,
                    hash: (size == entry.version.size).then(|| hasher.finalize().into()),
                });
            }
        }
        Err(Errno::BUSY.into())
    }
}
