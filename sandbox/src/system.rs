//! Shows the host's system folders read-only, with no way to a socket or a FIFO in them.
//!
//! A read-only mount does not keep a process from connecting to a socket or writing to a FIFO. A
//! recent Landlock does. Without it the folders are shown through overlayfs, whose sockets and FIFOs
//! are its own and lead nowhere.

use std::ffi::{CString, OsString};
use std::fs;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::mount::MountFlags;

use crate::syscalls::{landlock_version, make_read_only};

/// From this version on, Landlock keeps a process from the sockets that it can see.
const GUARDS_SOCKETS: i64 = 9;

pub enum System {
    Bound,
    Overlaid {
        /// The host's mount points. An overlay cannot be made of a folder that has one in it.
        mounts: Vec<PathBuf>,
        /// An overlay takes at least two layers.
        empty: PathBuf,
    },
}

/// As /proc writes it, with a backslash and three octal digits for some bytes.
fn unescaped(path: &[u8]) -> PathBuf {
    let mut parts = path.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(<[u8]>::split_first_chunk::<3>) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

impl System {
    /// `empty` is made if it is needed.
    pub fn new(empty: PathBuf) -> io::Result<Self> {
        if landlock_version() >= GUARDS_SOCKETS {
            return Ok(Self::Bound);
        }
        fs::create_dir_all(&empty)?;
        let table = fs::read("/proc/self/mounts")?;
        let points = table.split(|&byte| byte == b'\n').filter_map(|line| line.split(|&byte| byte == b' ').nth(1));
        Ok(Self::Overlaid { mounts: points.map(unescaped).collect(), empty })
    }

    pub fn show(&self, source: &Path, target: &Path) -> io::Result<()> {
        let Ok(kind) = fs::symlink_metadata(source).map(|metadata| metadata.file_type()) else { return Ok(()) };
        fs::create_dir_all(if kind.is_dir() { target } else { target.parent().unwrap_or(target) })?;
        match self {
            _ if kind.is_symlink() => symlink(fs::read_link(source)?, target),
            Self::Overlaid { mounts, .. }
                if kind.is_dir() && mounts.iter().any(|at| at != source && at.starts_with(source)) =>
            {
                // What the user may not read, or overlayfs cannot take, stays empty.
                fs::read_dir(source)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .for_each(|entry| _ = self.show(&entry.path(), &target.join(entry.file_name())));
                Ok(())
            }
            Self::Overlaid { empty, .. } if kind.is_dir() => {
                // By descriptor, since a name could hold the characters that part the options.
                let layer = fs::File::open(source)?;
                let options =
                    CString::new(format!("lowerdir=/proc/self/fd/{}:{}", layer.as_raw_fd(), empty.display()))?;
                Ok(rustix::mount::mount(
                    "overlay",
                    target,
                    "overlay",
                    MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV,
                    options.as_c_str(),
                )?)
            }
            _ if kind.is_dir() || kind.is_file() => {
                kind.is_file().then(|| fs::write(target, "")).transpose()?;
                rustix::mount::mount_bind_recursive(source, target)?;
                // A caller that goes on must not find it writable.
                make_read_only(target, true)
                    .inspect_err(|_| _ = rustix::mount::unmount(target, rustix::mount::UnmountFlags::DETACH))
            }
            _ => Ok(()),
        }
    }
}
