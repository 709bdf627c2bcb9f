//! Adding and removing names.

use leasefs_schema::{Allowed, Name, Operation, Refusal};
use rustix::io::Errno;

use super::{Attributes, Workspace};
use crate::error::FsResult;
use crate::overlay::{Body, Ino, Meta, Record, Tie};
use crate::quota::Usage;
use crate::time::Time;

const SET_GID: u16 = 0o2000;
const MAX_LINKS: usize = 65_000;
const MAX_TARGET_BYTES: usize = 4095;

#[derive(Debug, Clone)]
pub struct NewNode {
    pub body: Body,
    pub mode: u16,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

impl Workspace {
    /// Makes a node under `name`, or with no name at all, as `O_TMPFILE` does.
    pub fn create(&mut self, folder: Ino, name: Option<&Name>, new: NewNode) -> FsResult<Attributes> {
        let is_folder = matches!(new.body, Body::Folder { .. });
        let allowed = match name {
            Some(name) => self.may_add(folder, name, is_folder)?,
            None => self.may_arrive(folder, &self.overlay.path(folder)?.join(&Name::new(b"#")?)?, false)?,
        };
        let bytes = match &new.body {
            Body::Symlink(target) if target.is_empty() || target.contains(&0) => return Err(Errno::NOENT.into()),
            Body::Symlink(target) if target.len() > MAX_TARGET_BYTES => return Err(Errno::NAMETOOLONG.into()),
            Body::Symlink(target) => target.len() as u64,
            _ => 0,
        };
        let _room = self.overlay.meter().reserve(Usage::file(bytes))?;
        self.overlay.need_room(bytes)?;

        let (time, around) = (Time::now(), self.folder(folder)?.meta);
        let mut meta = Meta { mode: new.mode, uid: new.uid, gid: new.gid, atime: time, mtime: time, ctime: time };
        if around.mode & SET_GID != 0 {
            meta.gid = around.gid;
            meta.mode |= if is_folder { SET_GID } else { 0 };
        }
        let ino = self.overlay.new_ino();
        #[cfg(test)]
        if name.is_some_and(|name| name.as_bytes() == b"fault") {
            self.overlay.unfollow(folder, &Name::new(b"kept")?);
            panic!("a test asked for a fault that leaves the tree half changed");
        }
        let mut records = vec![Record::Put { ino, meta, body: new.body, tie: Tie::Own { store_mode: None } }];
        if let Some(name) = name {
            records.extend(self.entries_changed(folder, is_folder.into(), time)?);
            records.push(Record::Link { folder, name: name.clone(), ino });
        }
        self.change(allowed, records)?;
        name.map_or(Ok(()), |name| self.arrived(folder, name))?;
        self.overlay.cached_mut(ino)?.writable = Some(allowed);
        self.hand_out(ino)
    }

    /// A second name lets its holder write, so the file must be writable under its first.
    pub fn link(&mut self, ino: Ino, folder: Ino, name: &Name) -> FsResult<Attributes> {
        match self.overlay.node(ino)? {
            node if node.is_folder() => return Err(Errno::PERM.into()),
            node if node.links.len() >= MAX_LINKS => return Err(Errno::MLINK.into()),
            _ => {}
        }
        let allowed = self.may_add(folder, name, false)?;
        self.refuse_if_asked(ino, "link")?;
        let may_modify = self.may_modify(ino)?;
        self.copy_up(may_modify, ino, u64::MAX)?;
        let files = u64::from(!self.overlay.node(ino)?.links.is_empty());
        let _room = self.overlay.meter().reserve(Usage { files, ..Usage::default() })?;
        self.overlay.need_room(0)?;
        let time = Time::now();
        let mut records = self.entries_changed(folder, 0, time)?;
        records
            .extend([Record::Link { folder, name: name.clone(), ino }, Record::Touch { ino, time, modified: false }]);
        self.change(allowed, records)?;
        self.arrived(folder, name)?;
        self.hand_out(ino)
    }

    /// `unlink`, or with `as_folder`, `rmdir`. Hidden files do not keep a folder from going.
    pub fn remove(&mut self, folder: Ino, name: &Name, as_folder: bool) -> FsResult<()> {
        let ino = self.child(folder, name)?.ok_or(Errno::NOENT)?;
        let path = self.overlay.path(folder)?.join(name)?;
        let allowed = self.may_touch(&path, self.overlay.node(ino)?, Operation::Delete)?;
        self.check_removable(ino, as_folder)?;
        let _room = self.reserve_deletions(self.is_deletion(&path, ino).into())?;
        self.is_deletion(&path, ino).then(|| self.watch_deletion(&path)).transpose()?;
        self.record_access("delete", &path, None, Operation::Delete)?;
        let displaced = self.displace(ino, &path)?;
        let time = Time::now();
        let mut records = self.entries_changed(folder, -i32::from(as_folder), time)?;
        records.extend(displaced);
        records.extend([Record::Unlink { folder, name: name.clone() }, Record::Touch { ino, time, modified: false }]);
        self.change(allowed, records)?;
        self.recount_deletion(&path);
        self.release(ino);
        self.uncover(folder, name)
    }

    pub(super) fn check_removable(&mut self, ino: Ino, as_folder: bool) -> FsResult<()> {
        match (self.overlay.node(ino)?.is_folder(), as_folder) {
            (false, false) => Ok(()),
            (false, true) => Err(Errno::NOTDIR.into()),
            (true, false) => Err(Errno::ISDIR.into()),
            (true, true) => {
                self.fill(ino)?;
                if self.folder(ino)?.entries.is_empty() { Ok(()) } else { Err(Errno::NOTEMPTY.into()) }
            }
        }
    }

    /// After the task's own name has gone: shows what the host has made under it meanwhile.
    pub(super) fn uncover(&mut self, folder: Ino, name: &Name) -> FsResult<()> {
        if !self.shadowing.is_empty() && self.shadowing.remove(&(folder, name.clone())) {
            self.refresh(folder, name)?;
        }
        Ok(())
    }

    fn arrived(&mut self, folder: Ino, name: &Name) -> FsResult<()> {
        if !self.deleted.is_empty() {
            self.recount_deletion(&self.overlay.path(folder)?.join(name)?);
        }
        Ok(())
    }

    fn may_add(&mut self, folder: Ino, name: &Name, is_folder: bool) -> FsResult<Allowed> {
        if self.child(folder, name)?.is_some() {
            return Err(Errno::EXIST.into());
        }
        if self.is_concealed(folder, name) {
            return Err(Refusal::Hidden.into());
        }
        let path = self.overlay.path(folder)?.join(name)?;
        let allowed = self.may_arrive(folder, &path, is_folder)?;
        self.record_access("create", &path, None, Operation::Create { folder: is_folder }).map(|()| allowed)
    }
}
