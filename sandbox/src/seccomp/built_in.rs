//! The filters that a command gets unless its user names a profile.

use std::io;

use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{BackendError, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use super::{Calls, Filter, unconditional};

/// Every other call is `ENOSYS`, which programs take for an older kernel. That includes `clone3` and
/// io_uring, whose arguments no filter can see.
const ALLOWED: &str = include_str!("allowed.txt");
/// No ordinary tool makes these, so each is reported.
const REFUSED: &str = "acct add_key bpf chroot clock_settime delete_module finit_module fsconfig fsmount fsopen fspick \
    init_module ioperm iopl kexec_file_load kexec_load keyctl mount mount_setattr move_mount open_by_handle_at open_tree \
    perf_event_open pidfd_getfd pivot_root process_vm_readv process_vm_writev ptrace quotactl reboot request_key setns \
    settimeofday swapoff swapon umount2 userfaultfd";
const SOCKET_TYPE_BITS: u64 = 0xf;

fn rule(conditions: &[(u8, SeccompCmpOp, i32)]) -> Result<SeccompRule, BackendError> {
    // The kernel ignores the upper half of each of these arguments, so the filter must too.
    let condition = |(index, test, value): &(u8, SeccompCmpOp, i32)| {
        SeccompCondition::new(*index, SeccompCmpArgLen::Dword, test.clone(), *value as u64)
    };
    SeccompRule::new(conditions.iter().map(condition).collect::<Result<_, _>>()?)
}

fn refused_by_argument() -> Result<Calls, BackendError> {
    let new_user = || rule(&[(0, MaskedEq(libc::CLONE_NEWUSER as u64), libc::CLONE_NEWUSER)]);
    let sockets = || {
        let of_type = |kind| (1, MaskedEq(SOCKET_TYPE_BITS), kind);
        Ok::<_, BackendError>(vec![
            rule(&[libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK].map(|family| (0, Ne, family)))?,
            rule(&[(0, Ne, libc::AF_UNIX), (0, Ne, libc::AF_NETLINK), of_type(libc::SOCK_RAW)])?,
        ])
    };
    let typing = [libc::TIOCSTI, libc::TIOCLINUX].map(|request| rule(&[(1, Eq, request as i32)]));
    Ok(Calls::from([
        (libc::SYS_clone, vec![new_user()?]),
        (libc::SYS_unshare, vec![new_user()?]),
        (libc::SYS_socket, sockets()?),
        (libc::SYS_socketpair, sockets()?),
        (libc::SYS_ioctl, typing.into_iter().collect::<Result<_, _>>()?),
    ]))
}

pub(super) fn filters(watches_programs: bool) -> io::Result<Vec<Filter>> {
    let mut reported = unconditional(REFUSED.split_whitespace().chain(watches_programs.then_some("execve")));
    reported.extend(refused_by_argument().map_err(io::Error::other)?);
    let known = unconditional(ALLOWED.split_whitespace().chain(REFUSED.split_whitespace()));
    Ok(vec![
        Filter { calls: reported, matched: SeccompAction::Errno(libc::EPERM as u32), otherwise: SeccompAction::Allow },
        Filter { calls: known, matched: SeccompAction::Allow, otherwise: SeccompAction::Errno(libc::ENOSYS as u32) },
    ])
}
