//! Opens `/dev/fuse`, mounts and unmounts: directly with the privilege, else through fusermount3.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use rustix::mount::{MountFlags, UnmountFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use crate::{MountError, Owner};

const HELPER: &str = "fusermount3";

/// One connection to the kernel's FUSE driver.
pub struct Device(OwnedFd);

impl Device {
    /// It can be mounted only in the user namespace in which it was opened.
    pub fn open() -> Result<Self, MountError> {
        let file = File::options().read(true).write(true).open("/dev/fuse").map_err(MountError::Device)?;
        Ok(Self(file.into()))
    }

    /// Needs `CAP_SYS_ADMIN` in the current user namespace. The kernel checks file modes.
    pub fn mount(&self, at: &Path, owner: Owner) -> Result<(), MountError> {
        let (fd, Owner { uid, gid }) = (self.0.as_raw_fd(), owner);
        let options = format!("fd={fd},rootmode=40000,user_id={uid},group_id={gid},default_permissions,allow_other");
        let options = CString::new(options).expect("numbers hold no NUL");
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
        rustix::mount::mount("leasefs", at, "fuse.leasefs", flags, options.as_c_str())
            .map_err(|errno| MountError::Mount { at: at.into(), cause: errno.into() })
    }

    /// Mounts as the current user, whoever that is.
    pub(crate) fn mount_as_user(at: &Path, owner: Owner) -> Result<Self, MountError> {
        let device = Self::open()?;
        match device.mount(at, owner) {
            Err(MountError::Mount { cause, .. }) if cause.kind() == io::ErrorKind::PermissionDenied => {
                Self::mount_by_helper(at)
            }
            result => result.map(|()| device),
        }
    }

    fn mount_by_helper(at: &Path) -> Result<Self, MountError> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut helper = Command::new(HELPER);
        // The helper sends the device over the descriptor that this variable names.
        helper.env("_FUSE_COMMFD", "0").stdin(OwnedFd::from(theirs));
        helper.args(["-o", "default_permissions,noatime,fsname=leasefs,subtype=leasefs", "--"]).arg(at);
        run_helper(helper)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(&ours, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, RecvFlags::CMSG_CLOEXEC)
            .map_err(io::Error::from)?;
        let device = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        device.map(Self).ok_or_else(|| MountError::Helper("it sent no descriptor".into()))
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Detaches the mount even while it is in use.
pub(crate) fn unmount(at: &Path) -> Result<(), MountError> {
    match rustix::mount::unmount(at, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Err(rustix::io::Errno::PERM) => {
            let mut helper = Command::new(HELPER);
            helper.args(["-u", "-z", "--"]).arg(at);
            run_helper(helper)
        }
        result => result.map_err(|errno| MountError::Mount { at: at.into(), cause: errno.into() }),
    }
}

fn run_helper(mut helper: Command) -> Result<(), MountError> {
    let output = helper.output().map_err(MountError::NoHelper)?;
    if output.status.success() {
        return Ok(());
    }
    Err(MountError::Helper(String::from_utf8_lossy(&output.stderr).trim().to_owned()))
}
