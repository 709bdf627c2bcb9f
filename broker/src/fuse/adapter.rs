//! Translates FUSE requests into workspace operations, and their results into replies.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fuser::{
    Errno, FallocateFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Forget, Generation, INodeNo,
    InitFlags, IoctlFlags, KernelConfig, LockOwner, Mode, OpenAccMode, OpenFlags, Owner, RenameFlags, ReplyAttr,
    ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLseek,
    ReplyOpen, ReplyStatfs, ReplyWrite, Request, SecurityContext, SetAttr, TimeOrNow, Whence, WriteFlags,
};
use leasefs_proto::relay::MAX_TRANSFER_BYTES;
use leasefs_schema::Name;

use super::dispatch::{Dispatcher, Reply};
use crate::error::FsResult;
use crate::overlay::{Body, Content, Meta, Special};
use crate::time::Time;
use crate::workspace::{Allocation, Attributes, Changes, NewNode, NodeType, RenameMode};

/// In effect, until the broker says otherwise.
const CACHE_TIME: Duration = Duration::from_hours(365 * 24);
const MAX_WRITE_BYTES: u32 = 1 << 20;
const BLOCK_BYTES: u32 = 4096;
/// What programs are told to size their buffers by. Each write is a round trip, so more is faster.
const PREFERRED_IO_BYTES: u32 = 64 << 10;
const GENERATION: Generation = Generation(0);
const HANDLE: FileHandle = FileHandle(0);
const OPEN_FLAGS: FopenFlags = FopenFlags::FOPEN_KEEP_CACHE.union(FopenFlags::FOPEN_NOFLUSH);

thread_local! {
    static READ_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub fn os_name(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}

fn checked(name: &OsStr) -> FsResult<Name> {
    Ok(Name::new(name.as_bytes())?)
}

/// The owner that files have unless the task gives them another.
#[derive(Clone, Copy)]
struct Shown {
    uid: u32,
    gid: u32,
}

impl Shown {
    fn attr(self, attributes: &Attributes) -> FileAttr {
        let (kind, rdev) = match attributes.node_type {
            NodeType::File => (FileType::RegularFile, 0),
            NodeType::Folder => (FileType::Directory, 0),
            NodeType::Symlink => (FileType::Symlink, 0),
            NodeType::Special(Special::Fifo) => (FileType::NamedPipe, 0),
            NodeType::Special(Special::Socket) => (FileType::Socket, 0),
            NodeType::Special(Special::CharDevice(rdev)) => (FileType::CharDevice, rdev),
            NodeType::Special(Special::BlockDevice(rdev)) => (FileType::BlockDevice, rdev),
        };
        let Meta { mode, uid, gid, atime, mtime, ctime } = attributes.meta;
        FileAttr {
            ino: INodeNo(attributes.ino),
            size: attributes.size,
            blocks: attributes.stored_bytes.next_multiple_of(BLOCK_BYTES.into()) / 512,
            atime: atime.into(),
            mtime: mtime.into(),
            ctime: ctime.into(),
            crtime: ctime.into(),
            kind,
            perm: mode,
            nlink: attributes.links,
            uid: uid.unwrap_or(self.uid),
            gid: gid.unwrap_or(self.gid),
            rdev,
            blksize: PREFERRED_IO_BYTES,
            flags: 0,
        }
    }

    fn new_node(self, body: Body, mode: Mode, owner: Owner) -> NewNode {
        NewNode { body, mode: mode.bits(), uid: other_than(self.uid, owner.uid), gid: other_than(self.gid, owner.gid) }
    }

    fn entry(self, reply: ReplyEntry, attributes: Attributes) {
        reply.entry_with_ttls(&cache_time(attributes.cacheable), &CACHE_TIME, &self.attr(&attributes), GENERATION);
    }

    fn attributes(self, reply: ReplyAttr, attributes: Attributes) {
        reply.attr(&cache_time(attributes.cacheable), &self.attr(&attributes));
    }

    fn created(self, reply: ReplyCreate, attributes: Attributes) {
        reply.created(&CACHE_TIME, &self.attr(&attributes), GENERATION, HANDLE, OPEN_FLAGS);
    }
}

fn other_than(shown: u32, id: u32) -> Option<u32> {
    (id != shown).then_some(id)
}

fn cache_time(cacheable: bool) -> Duration {
    if cacheable { CACHE_TIME } else { Duration::ZERO }
}

pub struct Adapter {
    dispatcher: Arc<Dispatcher>,
    shown: Shown,
    /// Without `OPEN` requests a cached read costs none. That needs no decision to hang on an open.
    skips_open: bool,
    skips_opendir: bool,
    max_transfer: u32,
}

impl Adapter {
    pub fn new(dispatcher: Arc<Dispatcher>, (uid, gid): (u32, u32), is_relayed: bool) -> Self {
        Self {
            dispatcher,
            shown: Shown { uid, gid },
            max_transfer: if is_relayed { MAX_TRANSFER_BYTES } else { MAX_WRITE_BYTES },
            skips_open: false,
            skips_opendir: false,
        }
    }

    fn make<R: Reply>(
        &self,
        request: &Request,
        reply: R,
        folder: INodeNo,
        name: Option<&OsStr>,
        new: NewNode,
        answer: fn(Shown, R, Attributes),
    ) {
        let name = match name.map(checked).transpose() {
            Ok(name) => name,
            Err(error) => return reply.fail(&error),
        };
        let shown = self.shown;
        self.dispatcher.on(request).serve_growth(
            reply,
            (&new, false),
            move |workspace, new| workspace.create(folder.0, name.as_ref(), new.clone()),
            move |reply, attributes| answer(shown, reply, attributes),
        );
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Not `ATOMIC_O_TRUNC`, which loses the truncation when opens are skipped; not the
        // write-back cache, which reports refusals late; not passthrough, which cannot be revoked.
        let wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_NO_OPEN_SUPPORT
            | InitFlags::FUSE_NO_OPENDIR_SUPPORT;
        let offered = config.capabilities() & wanted;
        config.add_capabilities(offered).map_err(|_| io::ErrorKind::Unsupported)?;
        config.set_max_write(self.max_transfer).map_err(|_| io::ErrorKind::Unsupported)?;
        // It is refused where the kernel asks for less already.
        config.set_max_readahead(self.max_transfer).ok();
        let is_uniform = self.dispatcher.quietly(|workspace| workspace.source.policy().is_uniformly_writable());
        self.skips_open = offered.contains(InitFlags::FUSE_NO_OPEN_SUPPORT) && is_uniform == Some(true);
        self.skips_opendir = offered.contains(InitFlags::FUSE_NO_OPENDIR_SUPPORT);
        Ok(())
    }

    fn lookup(&self, request: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.dispatcher.on(request).serve(
            reply,
            |workspace, _| Ok((workspace.lookup(folder.0, &checked(name)?)?, workspace.is_watched(folder.0))),
            |reply, (found, is_watched)| match found {
                Some(attributes) => self.shown.entry(reply, attributes),
                // An entry with inode 0 lets the kernel remember that the name is absent.
                None => reply.entry(&cache_time(is_watched), &self.shown.attr(&Attributes::ABSENT), GENERATION),
            },
        );
    }

    fn interrupt(&self, _: &Request, interrupted: fuser::RequestId) -> Result<(), Errno> {
        self.dispatcher.interrupt(interrupted);
        Ok(())
    }

    fn forget(&self, _: &Request, ino: INodeNo, references: u64) {
        self.dispatcher.forget([(ino.0, references)]);
    }

    fn batch_forget(&self, _: &Request, nodes: &[Forget]) {
        self.dispatcher.forget(nodes.iter().map(|node| (node.ino().0, node.nlookup())));
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.dispatcher.on(request).serve(
            reply,
            |workspace, _| workspace.attributes(ino.0),
            |reply, found| self.shown.attributes(reply, found),
        );
    }

    fn setattr(&self, request: &Request, ino: INodeNo, set: SetAttr, _: Option<FileHandle>, _: bool, reply: ReplyAttr) {
        let (shown, now) = (self.shown, Time::now());
        let time = |time| if let TimeOrNow::SpecificTime(time) = time { time.into() } else { now };
        let changes = Changes {
            mode: set.mode.map(|mode| mode.bits()),
            uid: set.uid.map(|uid| other_than(shown.uid, uid)),
            gid: set.gid.map(|gid| other_than(shown.gid, gid)),
            size: set.size,
            atime: set.atime.map(time),
            mtime: set.mtime.map(time),
        };
        self.dispatcher.on(request).serve_growth(
            reply,
            (&changes, false),
            move |workspace, changes| workspace.set_attributes(ino.0, *changes),
            move |reply, attributes| shown.attributes(reply, attributes),
        );
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        self.dispatcher.on(request).serve(
            reply,
            |workspace, _| workspace.read_link(ino.0),
            |reply, target| reply.data(&target),
        );
    }

    fn mknod(
        &self,
        request: &Request,
        folder: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _: Mode,
        rdev: u32,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let body = match kind {
            FileType::RegularFile => Body::File(Content::default()),
            FileType::NamedPipe => Body::Special(Special::Fifo),
            FileType::Socket => Body::Special(Special::Socket),
            FileType::CharDevice => Body::Special(Special::CharDevice(rdev)),
            FileType::BlockDevice => Body::Special(Special::BlockDevice(rdev)),
            FileType::Directory | FileType::Symlink => return reply.error(Errno::EINVAL),
        };
        self.make(request, reply, folder, Some(name), self.shown.new_node(body, mode, owner), Shown::entry);
    }

    fn mkdir(
        &self,
        request: &Request,
        folder: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.make(
            request,
            reply,
            folder,
            Some(name),
            self.shown.new_node(Body::Folder { subfolders: 0 }, mode, owner),
            Shown::entry,
        );
    }

    fn symlink(
        &self,
        request: &Request,
        folder: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let body = Body::Symlink(target.as_os_str().as_bytes().into());
        self.make(
            request,
            reply,
            folder,
            Some(name),
            self.shown.new_node(body, Mode::from_bits_truncate(0o777), owner),
            Shown::entry,
        );
    }

    fn create(
        &self,
        request: &Request,
        folder: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        _: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        if self.skips_open {
            // The kernel then uses `MKNOD`, after which no `RELEASE` follows.
            return reply.error(Errno::ENOSYS);
        }
        self.make(
            request,
            reply,
            folder,
            Some(name),
            self.shown.new_node(Body::File(Content::default()), mode, owner),
            Shown::created,
        );
    }

    fn tmpfile(
        &self,
        request: &Request,
        folder: INodeNo,
        mode: Mode,
        _: Mode,
        _: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        self.make(
            request,
            reply,
            folder,
            None,
            self.shown.new_node(Body::File(Content::default()), mode, owner),
            Shown::created,
        );
    }

    fn link(&self, request: &Request, ino: INodeNo, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let shown = self.shown;
        self.dispatcher.on(request).serve_growth(
            reply,
            (name, false),
            move |workspace, name| workspace.link(ino.0, folder.0, &checked(name)?),
            move |reply, attributes| shown.entry(reply, attributes),
        );
    }

    fn unlink(&self, request: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.dispatcher.on(request).serve(
            reply,
            |workspace, _| workspace.remove(folder.0, &checked(name)?, false),
            |reply, ()| reply.ok(),
        );
    }

    fn rmdir(&self, request: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.dispatcher.on(request).serve(
            reply,
            |workspace, _| workspace.remove(folder.0, &checked(name)?, true),
            |reply, ()| reply.ok(),
        );
    }

    fn rename(
        &self,
        request: &Request,
        from: INodeNo,
        name: &OsStr,
        to: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let mode = match flags {
            RenameFlags::RENAME_NOREPLACE => RenameMode::NoReplace,
            RenameFlags::RENAME_EXCHANGE => RenameMode::Exchange,
            _ if flags.is_empty() => RenameMode::Replace,
            _ => return reply.error(Errno::EINVAL),
        };
        self.dispatcher.on(request).serve(
            reply,
            |workspace, _| workspace.rename((from.0, &checked(name)?), (to.0, &checked(new_name)?), mode),
            |reply, ()| reply.ok(),
        );
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        if self.skips_open {
            return reply.error(Errno::ENOSYS);
        }
        let for_writing = flags.acc_mode() != OpenAccMode::O_RDONLY;
        self.dispatcher.on(request).serve(
            reply,
            |workspace, _| workspace.open(ino.0, for_writing),
            |reply, asked| {
                let open = |reply: ReplyOpen| reply.opened(HANDLE, OPEN_FLAGS);
                match asked {
                    Some(path) => self.dispatcher.ask(request, ino.0, path, reply, open),
                    None => open(reply),
                }
            },
        );
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.dispatcher.on(request).serve(
            reply,
            |workspace, _| {
                let mut bytes = READ_BUFFER.take();
                workspace.read(ino.0, offset, len, &mut bytes).map(|()| bytes)
            },
            |reply, bytes| {
                reply.data(&bytes);
                READ_BUFFER.set(bytes);
            },
        );
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        flags: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let len = bytes.len() as u32;
        self.dispatcher.on(request).serve_growth(
            reply,
            (bytes, flags.contains(WriteFlags::FUSE_WRITE_CACHE)),
            move |workspace, bytes| workspace.write(ino.0, offset, bytes),
            move |reply, ()| reply.written(len),
        );
    }

    fn fallocate(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        if !FallocateFlags::all().contains(mode) {
            return reply.error(Errno::EOPNOTSUPP);
        }
        let zero = mode.intersects(FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE);
        let how = Allocation { zero, extend: !mode.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE) };
        self.dispatcher.on(request).serve_growth(
            reply,
            (&how, false),
            move |workspace, how| workspace.allocate(ino.0, offset, len, *how),
            |reply, ()| reply.ok(),
        );
    }

    fn lseek(&self, request: &Request, ino: INodeNo, _: FileHandle, offset: u64, whence: Whence, reply: ReplyLseek) {
        self.dispatcher.on(request).serve(
            reply,
            |workspace, _| workspace.seek(ino.0, offset, whence == Whence::Data),
            ReplyLseek::offset,
        );
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        reply.ok();
        self.dispatcher.wait_for_next();
    }

    /// Programs probe with these all the time, as `isatty` does.
    fn ioctl(
        &self,
        request: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        reply.error(Errno::ENOTTY);
        self.dispatcher.on(request).wait_for_next();
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.dispatcher.serve_sync(reply);
    }

    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.dispatcher.serve_sync(reply);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        if self.skips_opendir { reply.error(Errno::ENOSYS) } else { reply.opened(HANDLE, FopenFlags::empty()) }
    }

    fn readdir(&self, request: &Request, ino: INodeNo, _: FileHandle, position: u64, reply: ReplyDirectory) {
        self.dispatcher.on(request).serve(
            reply,
            |workspace, reply| {
                workspace.list(ino.0, position, false, |entry| {
                    let attr = self.shown.attr(&entry.attributes);
                    !reply.add(attr.ino, entry.position, attr.kind, os_name(entry.name))
                })
            },
            |reply, ()| reply.ok(),
        );
    }

    fn readdirplus(&self, request: &Request, ino: INodeNo, _: FileHandle, position: u64, reply: ReplyDirectoryPlus) {
        self.dispatcher.on(request).serve(
            reply,
            |workspace, reply| {
                workspace.list(ino.0, position, true, |entry| {
                    let (attr, lifetime) = (self.shown.attr(&entry.attributes), cache_time(entry.attributes.cacheable));
                    !reply.add_with_ttls(entry.position, os_name(entry.name), &lifetime, &CACHE_TIME, &attr, GENERATION)
                })
            },
            |reply, ()| reply.ok(),
        );
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.dispatcher.on(request).serve(
            reply,
            |workspace, _| Ok((workspace.overlay.meter().clone(), workspace.overlay.room_on_disk()?)),
            |reply, (meter, room_on_disk)| {
                let (limit, free) = (meter.limit, meter.free());
                let blocks = |bytes| bytes / u64::from(BLOCK_BYTES);
                let (total, unused, usable) =
                    (blocks(limit.bytes), blocks(free.bytes), blocks(free.bytes.min(room_on_disk)));
                reply.statfs(total, unused, usable, limit.files, free.files, BLOCK_BYTES, 255, BLOCK_BYTES);
            },
        );
    }
}
