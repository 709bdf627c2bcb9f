//! The sandbox's system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::net::{AddressFamily, SocketType};
use rustix::process::Pid;
use rustix::thread::UnshareFlags;

fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub fn unshare_namespaces() -> io::Result<()> {
    let flags = UnshareFlags::NEWUSER
        | UnshareFlags::NEWNS
        | UnshareFlags::NEWPID
        | UnshareFlags::NEWIPC
        | UnshareFlags::NEWNET;
    // SAFETY: the danger is in unsharing the descriptor table, which these flags leave alone.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// `None` in the child. For the launcher and the processes that it forks, before they start a thread.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: each caller has one thread so far (with more, the launcher could not have entered a user
    // namespace), so the child inherits no lock that another thread holds.
    let pid = unsafe { libc::fork() };
    check(pid).map(|()| Pid::from_raw(pid))
}

/// Keeps the descriptors that this process inherited, stdio aside, from the programs it starts.
pub fn close_inherited_on_exec() -> io::Result<()> {
    // SAFETY: with this flag no descriptor is closed, so none that Rust owns becomes invalid.
    check(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) })
}

/// Makes the mount at `path` read-only, with all mounts under it if `recursive`.
pub fn make_read_only(path: &Path, recursive: bool) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let attr_set = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let flags = if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: both pointers are to live values, and the size is that of the second.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            &raw const attributes,
            size_of_val(&attributes),
        )
    })
}

pub fn is_ignored(signal: i32) -> bool {
    let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action it only writes the old one, and zeros are a valid one too.
    unsafe {
        libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr()) == 0
            && action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

pub fn set_ignored(signal: i32, is_ignored: bool) {
    // SAFETY: neither disposition runs any code.
    unsafe { libc::signal(signal, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

pub fn bring_loopback_up() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let ifr_name = std::array::from_fn(|index| b"lo".get(index).map_or(0, |&byte| byte as libc::c_char));
    let request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as i16 } };
    // SAFETY: this request reads one `ifreq`, which is what it is given.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request) })
}

/// The session keyring, which may hold the user's keys, is inherited across all namespaces.
pub fn leave_session_keyring() -> io::Result<()> {
    // SAFETY: a null name asks for a new, anonymous keyring.
    match check(unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<u8>()) }) {
        // Where this process may not use keyrings, the command may not either.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => Ok(()),
        result => result,
    }
}

/// Returns the descriptor on which the calls arrive that the filter passes to a supervisor.
pub fn install_filter(program: &[seccompiler::sock_filter], with_listener: bool) -> io::Result<Option<OwnedFd>> {
    let len = program.len().try_into().map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
    // Older kernels would slow every filtered process down against a flaw that concerns only its own secrets.
    let flags =
        libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW | if with_listener { libc::SECCOMP_FILTER_FLAG_NEW_LISTENER } else { 0 };
    // SAFETY: the kernel only reads `len` instructions, and both crates lay them out as it does.
    let result = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) };
    // SAFETY: with that flag, the result is a new descriptor.
    check(result).map(|()| with_listener.then(|| unsafe { OwnedFd::from_raw_fd(result as i32) }))
}

pub fn receive_call(listener: &OwnedFd) -> io::Result<libc::seccomp_notif> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: this request writes one `seccomp_notif`, which is what it is given.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) }).map(|()| call)
}

/// With no `errno`, the call goes ahead.
pub fn answer_call(listener: &OwnedFd, id: u64, errno: Option<i32>) -> io::Result<()> {
    let flags = if errno.is_none() { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
    let mut answer = libc::seccomp_notif_resp { id, val: 0, error: -errno.unwrap_or(0), flags };
    // SAFETY: this request reads one `seccomp_notif_resp`, which is what it is given.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer) })
}

pub fn trace(pid: u32) -> io::Result<()> {
    // SAFETY: this request uses neither pointer, and does not stop the process.
    check(unsafe { libc::syscall(libc::SYS_ptrace, libc::PTRACE_SEIZE, pid, 0, 0) })
}

/// 0 without Landlock.
pub fn landlock_version() -> i64 {
    // SAFETY: with this flag and no ruleset, it only returns a number.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0usize, 1u32) }.max(0)
}

/// False also if that cannot be told.
pub fn share_memory(a: i32, b: i32) -> bool {
    const KCMP_VM: i32 = 1;
    // SAFETY: this comparison takes no pointer.
    unsafe { libc::syscall(libc::SYS_kcmp, a, b, KCMP_VM, 0usize, 0usize) == 0 }
}
