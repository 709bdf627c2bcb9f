//! Reading and writing what is in a file or a link.

use leasefs_schema::{Operation, RelPath};
use rustix::io::Errno;

use super::Workspace;
use crate::error::{FsError, FsResult};
use crate::outline::{MAX_OUTLINED_BYTES, outline};
use crate::overlay::{Body, Content, Ino, Record, Seen, Tie};
use crate::priority::heavy;
use crate::quota::{MAX_FILE_BYTES, Usage};
use crate::store::remote::Wanted;
use crate::store::{Entry, Opened};
use crate::time::Time;

/// No kernel asks for more in one read.
const MAX_READ_BYTES: u32 = 16 << 20;

/// What `fallocate` asks for.
#[derive(Debug, Clone, Copy)]
pub struct Allocation {
    pub zero: bool,
    pub extend: bool,
}

impl Workspace {
    /// On a mount that decides at open. Returns the file's path if a person must answer first.
    pub fn open(&mut self, ino: Ino, for_writing: bool) -> FsResult<Option<RelPath>> {
        if for_writing {
            self.may_modify(ino)?;
        }
        self.asked_path(ino)
    }

    /// Replaces `bytes` with up to `len` bytes of the file, fewer only at its end.
    pub fn read(&mut self, ino: Ino, offset: u64, len: u32, bytes: &mut Vec<u8>) -> FsResult<()> {
        if len > MAX_READ_BYTES || offset > MAX_FILE_BYTES {
            return Err(Errno::INVAL.into());
        }
        if !self.overlay.node(ino)?.approved {
            self.refuse_if_asked(ino, "read")?;
        }
        if self.overlay.node(ino)?.is_own() {
            self.overlay.reader().read(self.content(ino)?, offset, len.into(), bytes)?;
        } else {
            let (file, entry) = self.open_followed(ino)?;
            let available = entry.version.size.saturating_sub(offset).min(len.into());
            self.charge_reading(available)?;
            file.read_at(offset, available as usize, bytes)?;
            self.check_pin_still_holds(ino, &file, &entry)?;
            if !self.overlay.node(ino)?.served {
                self.note_served_file(ino, &file, &entry, (bytes.len() as u64 == entry.version.size).then_some(bytes))?;
            } else if self.source.subject().monitor.has_labels()
                && let Ok(path) = self.store_path(ino)
            {
                // It may have got a label since it was first served.
                self.follow_labels(&path)?;
            }
        }
        Ok(())
    }

    pub fn read_link(&mut self, ino: Ino) -> FsResult<Vec<u8>> {
        let node = self.reach(ino)?;
        match (&node.body, node.tie) {
            (Body::Symlink(_), Tie::Follows(_)) => {
                let path = self.store_path(ino)?;
                let target = self.source.read_link(&path)?.ok_or(Errno::STALE)?;
                self.note_served(ino, self.known_entry(ino)?, || Ok(Some(target.clone().into())))?;
                Ok(target)
            }
            (Body::Symlink(target), _) => Ok(target.to_vec()),
            _ => Err(Errno::INVAL.into()),
        }
    }

    pub fn write(&mut self, ino: Ino, offset: u64, bytes: &[u8]) -> FsResult<()> {
        let end = checked_end(offset, bytes.len() as u64)?;
        self.content(ino)?;
        let allowed = self.may_modify(ino)?;
        if bytes.is_empty() {
            return Ok(());
        }
        self.copy_up(allowed, ino, u64::MAX)?;
        self.overlay.defragment(ino)?;
        let _room = self.overlay.meter().reserve_growth(self.content(ino)?.size(), end)?;
        let extent = self.overlay.append(bytes)?;
        self.change(
            allowed,
            [Record::Write { ino, at: offset, extent }, Record::Touch { ino, time: Time::now(), modified: true }],
        )
    }

    /// Reserving space only charges the quota for it: the overlay has no blocks to set aside.
    pub fn allocate(&mut self, ino: Ino, offset: u64, len: u64, how: Allocation) -> FsResult<()> {
        let end = checked_end(offset, len)?;
        self.content(ino)?;
        let allowed = self.may_modify(ino)?;
        self.copy_up(allowed, ino, u64::MAX)?;
        self.overlay.defragment(ino)?;
        let size = self.content(ino)?.size();
        let _room = self.overlay.meter().reserve_growth(size, if how.zero && !how.extend { 0 } else { end })?;
        let mut records = vec![Record::Touch { ino, time: Time::now(), modified: true }];
        records.extend(how.zero.then_some(Record::Punch { ino, start: offset, end }));
        records.extend((how.extend && end > size).then_some(Record::Resize { ino, size: end }));
        self.change(allowed, records)
    }

    /// The next offset with data, or with none. A store file counts as all data.
    pub fn seek(&self, ino: Ino, offset: u64, for_data: bool) -> FsResult<u64> {
        let (node, content) = (self.overlay.node(ino)?, self.content(ino)?);
        let found = match (node.is_own(), for_data) {
            _ if offset >= node.size() => None,
            (true, true) => content.next_data(offset),
            (true, false) => Some(content.next_hole(offset)),
            (false, true) => Some(offset),
            (false, false) => Some(node.size()),
        };
        Ok(found.ok_or(Errno::NXIO)?)
    }

    /// For bytes that leave the store where the task can read them.
    pub(super) fn charge_reading(&mut self, bytes: u64) -> FsResult<()> {
        if !self.is_metered || self.overlay.meter().quota.read_bytes.is_none() {
            return Ok(());
        }
        let _room = self.overlay.meter().reserve(Usage::read(bytes))?;
        self.overlay.record([Record::CountRead { bytes }])
    }

    fn content(&self, ino: Ino) -> FsResult<&Content> {
        match &self.reach(ino)?.body {
            Body::File(content) => Ok(content),
            Body::Folder { .. } => Err(Errno::ISDIR.into()),
            _ => Err(Errno::INVAL.into()),
        }
    }

    /// Where the store has a node that follows it.
    pub(super) fn store_path(&self, ino: Ino) -> FsResult<RelPath> {
        self.overlay.path(ino).or_else(|_| Ok(self.former_paths.get(&ino).ok_or(Errno::STALE)?.clone()))
    }

    /// Opens the store file behind a node. If the host has changed it, the node is brought up to
    /// date first, so the result is always something that the task may read.
    pub(super) fn open_followed(&mut self, ino: Ino) -> FsResult<(Opened, Entry)> {
        self.content(ino)?;
        if !self.overlay.node(ino)?.served {
            self.read_ahead_of(ino, Wanted::Content);
        }
        for is_last_try in [false, true] {
            let node = self.overlay.node(ino)?;
            let (Tie::Follows(version), link) = (node.tie, node.links.first().cloned()) else { break };
            let held = self.descriptors.get(ino).map(Opened::File);
            let opened = match &held {
                Some(file) => Some((file.clone(), file.entry()?)),
                None => self.source.open_file(&self.store_path(ino)?)?,
            };
            let is_current = |entry: &Entry| match link {
                // A file that the host keeps writing to never holds still.
                Some(_) => entry.version == version || (is_last_try && entry.version.ino == version.ino),
                None => entry.version.is_same_file(&version),
            };
            if let Some((file, entry)) = opened.filter(|(_, entry)| is_current(entry)) {
                match &file {
                    Opened::File(opened) if held.is_none() || is_last_try => {
                        self.check_pin(ino, &file)?;
                        self.descriptors.insert(ino, opened.clone());
                    }
                    // Its content cannot change, and it has been checked if it was served.
                    Opened::Pinned(..) if !self.overlay.node(ino)?.served || is_last_try => {
                        self.check_pin(ino, &file)?
                    }
                    _ => {}
                }
                return Ok((file, entry));
            }
            let Some((folder, name)) = link else { break };
            self.refresh(folder, &name)?;
        }
        Err(Errno::STALE.into())
    }

    pub(super) fn pin(&self, ino: Ino) -> Option<blake3::Hash> {
        self.source.has_pins().then(|| self.source.pin(&self.store_path(ino).ok()?))?
    }

    fn check_pin(&self, ino: Ino, file: &Opened) -> FsResult<()> {
        let Some(pin) = self.pin(ino) else { return Ok(()) };
        if heavy(|| file.hash())? == pin { Ok(()) } else { Err(FsError::Unpinned) }
    }

    /// After a read: the bytes are the pinned ones only if the file has not changed since its check.
    pub(super) fn check_pin_still_holds(&self, ino: Ino, file: &Opened, checked: &Entry) -> FsResult<()> {
        if self.pin(ino).is_some() && file.entry()?.version != checked.version {
            return Err(FsError::Unpinned);
        }
        Ok(())
    }

    fn note_served_file(&mut self, ino: Ino, file: &Opened, entry: &Entry, whole: Option<&Vec<u8>>) -> FsResult<()> {
        self.note_served(ino, *entry, || {
            if whole.is_some() || entry.version.size > MAX_OUTLINED_BYTES {
                return Ok(whole.map(Into::into));
            }
            let mut bytes = Vec::new();
            file.read_at(0, entry.version.size as usize, &mut bytes)?;
            Ok(Some(bytes.into()))
        })
    }

    /// Remembers the first version that the task was served of a path that it could commit.
    fn note_served<'a>(
        &mut self,
        ino: Ino,
        entry: Entry,
        whole: impl FnOnce() -> FsResult<Option<std::borrow::Cow<'a, [u8]>>>,
    ) -> FsResult<()> {
        if let Ok(path) = self.store_path(ino) {
            self.record_access("read", &path, None, Operation::Read { folder: false })?;
        }
        if let Ok(path) = self.overlay.path(ino)
            && self.overlay.seen(&path).is_none()
            && self.source.policy().place(&path).could_be_committed()
        {
            let whole = whole()?;
            let lines = whole.as_deref().filter(|bytes| bytes.len() as u64 <= MAX_OUTLINED_BYTES).and_then(outline);
            let lines = lines.filter(|lines| self.overlay.may_keep(lines.len() as u64));
            // Without room for the outline the read still goes ahead; a conflict is then stricter.
            let outline = lines.and_then(|lines| self.overlay.append(&lines).ok());
            let seen = Seen { entry, hash: whole.map(|bytes| blake3::hash(&bytes).into()), outline };
            self.overlay.record([Record::Serve { path, seen: seen.into() }])?;
        }
        self.overlay.cached_mut(ino)?.served = true;
        Ok(())
    }
}

fn checked_end(offset: u64, len: u64) -> FsResult<u64> {
    Ok(offset.checked_add(len).filter(|&end| end <= MAX_FILE_BYTES).ok_or(Errno::FBIG)?)
}
