//! Builds the sandbox's root: the host's system folders read-only, and nothing else of the host.

use std::ffi::{CStr, CString};
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use leasefs_fuse_client::{Attachment, Device, Owner};
use rustix::fs::{Access, CWD};
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use crate::error::{Result, SandboxError, Step};
use crate::messages::Spec;
use crate::syscalls::make_read_only;
use crate::system::System;

pub const NOTICE_FOLDER: &str = "/run/leasefs";
/// Where the new root is put together, in the sandbox's own mount namespace.
const STAGE: &str = "/tmp";
const SYSTEM_FOLDERS: [&str; 13] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc",
    "/opt",
    "/snap",
    "/nix/store",
    "/gnu/store",
    "/run/current-system",
];
pub const TEMPORARY_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
pub const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

fn staged(path: impl AsRef<Path>) -> PathBuf {
    Path::new(STAGE).join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
}

fn mount_new(filesystem: &str, at: &Path, flags: MountFlags, options: &CStr) -> io::Result<()> {
    fs::create_dir_all(at)?;
    Ok(rustix::mount::mount(filesystem, at, filesystem, flags, options)?)
}

/// Call it as the host's user, who alone can reach the folder.
pub fn take_notice(folder: &Path) -> rustix::io::Result<OwnedFd> {
    rustix::mount::open_tree(CWD, folder, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)
}

fn show_notice(notice: OwnedFd) -> io::Result<()> {
    let at = staged(NOTICE_FOLDER);
    fs::create_dir_all(&at)?;
    rustix::mount::move_mount(notice, "", CWD, &at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    make_read_only(&at, false)
}

pub fn enter(spec: &Spec, owner: Owner, notice: OwnedFd) -> Result<()> {
    mount_new("tmpfs", Path::new(STAGE), INERT, c"mode=755").step("make the sandbox's root")?;
    let system = System::new(staged("/run/empty")).step("read the host's mounts")?;
    for folder in SYSTEM_FOLDERS {
        system
            .show(Path::new(folder), &staged(folder))
            .step(format!("show {folder} read-only (this needs Linux 5.12, with overlayfs)"))?;
    }
    mask(spec).step("hide the host's folders")?;
    write_accounts(spec, owner).step("write the sandbox's accounts")?;
    show_notice(notice).step("show the task its rights")?;
    make_devices().step("make /dev")?;
    let size = spec.limits.memory.map(|bytes| format!(",size={bytes}")).unwrap_or_default();
    let options = CString::new(format!("mode=1777{size}")).step("make /tmp")?;
    for folder in TEMPORARY_FOLDERS {
        mount_new("tmpfs", &staged(folder), INERT, &options).step(format!("make {folder}"))?;
    }
    mount_new("proc", &staged("/proc"), INERT | MountFlags::NOEXEC, c"").map_err(SandboxError::Namespaces)?;
    // Containers refuse it, and few programs miss it.
    mount_new("sysfs", &staged("/sys"), INERT | MountFlags::NOEXEC | MountFlags::RDONLY, c"").ok();

    let pivot = || -> io::Result<()> {
        std::env::set_current_dir(STAGE)?;
        rustix::process::pivot_root(".", ".")?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        std::env::set_current_dir("/")
    };
    pivot().step("leave the host's root")
}

/// Runs after the host's root is gone, since the way to a mount point can lead through a symlink
/// that the task left in its home.
pub fn mount_workspaces(spec: &Spec, owner: Owner, devices: Vec<Device>, attachments: &[Attachment]) -> Result<()> {
    let mut mounts: Vec<_> = spec.mounts.iter().zip(devices).zip(attachments).collect();
    mounts.sort_by_key(|((mount, _), _)| &mount.at);
    for ((mount, device), attachment) in mounts {
        fs::create_dir_all(&mount.at).step(format!(
            "make the mount point {} (in a system folder, `at` must exist on the host)",
            mount.at.display()
        ))?;
        device.mount(&mount.at, owner)?;
        attachment.hand_over(device)?;
    }
    make_read_only(Path::new("/"), false).step("make the root read-only")
}

/// Covers with an empty folder what must not show, and what would bar the way to a mount point.
fn mask(spec: &Spec) -> io::Result<()> {
    let in_system_folder = |path: &&Path| SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder));
    let barring = spec.mounts.iter().flat_map(|mount| mount.at.ancestors()).filter(in_system_folder);
    let barring =
        barring.filter(|path| rustix::fs::access(staged(path), Access::EXEC_OK) == Err(rustix::io::Errno::ACCESS));
    for path in spec.masked.iter().map(PathBuf::as_path).filter(in_system_folder).chain(barring) {
        if staged(path).is_dir() {
            mount_new("tmpfs", &staged(path), INERT, c"mode=755")?;
        }
    }
    Ok(())
}

fn write_accounts(spec: &Spec, Owner { uid, gid }: Owner) -> io::Result<()> {
    let (name, home) = (&spec.user_name, spec.home.display());
    let passwd =
        format!("{name}:x:{uid}:{gid}::{home}:/bin/sh\nroot:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n");
    let group = format!("{name}:x:{gid}:\nroot:x:0:\nnogroup:x:65534:\n");
    for (file, text) in [("/etc/passwd", passwd), ("/etc/group", group)] {
        if staged(file).symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
            let draft = staged("/accounts");
            fs::write(&draft, text)?;
            rustix::mount::mount_bind(&draft, staged(file))?;
            make_read_only(&staged(file), false)?;
            fs::remove_file(draft)?;
        }
    }
    Ok(())
}

fn make_devices() -> io::Result<()> {
    mount_new(
        "devpts",
        &staged("/dev/pts"),
        MountFlags::NOSUID | MountFlags::NOEXEC,
        c"newinstance,ptmxmode=666,mode=620",
    )?;
    for device in DEVICES.into_iter().filter(|device| Path::new(device).exists()) {
        fs::write(staged(device), "")?;
        rustix::mount::mount_bind(device, staged(device))?;
    }
    let links =
        [("ptmx", "pts/ptmx"), ("fd", "/proc/self/fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")];
    links.into_iter().try_for_each(|(name, target)| symlink(target, staged("/dev").join(name)))
}
