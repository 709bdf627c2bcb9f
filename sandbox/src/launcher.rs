//! The privileged part of starting a sandbox, in the order that the kernel requires.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;

use leasefs_fuse_client::{Attachment, Device, Line, Owner};
use rustix::mount::MountPropagationFlags;
use rustix::process::{DumpableBehavior, Gid, Signal, Uid, WaitOptions};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::error::{Result, SandboxError, Step};
use crate::init::Connections;
use crate::messages::{Progress, Spec, receive, send};
use crate::{identity, init, root, syscalls, walls};

/// The program that calls [`crate::Sandbox::launch`] must hand over to [`launcher_main`], before it
/// starts any thread, when this is its first argument.
pub const LAUNCHER_ARGUMENT: &str = "--be-the-sandbox-launcher";

pub fn launcher_main() -> ExitCode {
    let Ok(control) = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from) else { return ExitCode::FAILURE };
    let Err(error) = launch(&control);
    // If nobody is listening, there is nobody to tell.
    send(&control, &Progress::Failed(error.to_string()), &[]).ok();
    ExitCode::FAILURE
}

fn launch(control: &UnixStream) -> Result<!> {
    let (spec, mut descriptors): (Spec, _) = receive(control).step("read the sandbox's description")?;
    let listener =
        UnixListener::from(descriptors.pop().ok_or(io::ErrorKind::InvalidInput).step("take the sandbox's socket")?);
    let (owner, was_root) = (identity::inner_user(), rustix::process::geteuid().is_root());
    rustix::process::setsid().step("leave the terminal")?;

    // The broker checks the token while the namespaces are being made.
    let attach = |mount: &crate::MountPoint| Attachment::request(&spec.attach_socket, &spec.token, &mount.name, owner);
    let attachments = spec.mounts.iter().map(attach).collect::<Result<Vec<_>, _>>()?;
    syscalls::unshare_namespaces().map_err(SandboxError::Namespaces)?;
    send(control, &Progress::Unshared, &[]).and_then(|()| receive::<()>(control)).step("wait for the id maps")?;
    // AppArmor lets the namespaces be made, and refuses only their first use.
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).map_err(|errno| SandboxError::Namespaces(errno.into()))?;

    // A device must be opened inside the user namespace, and while this is still the host's user.
    let devices = spec.mounts.iter().map(|_| Device::open()).collect::<Result<Vec<_>, _>>()?;
    attachments.iter().try_for_each(|attachment| attachment.accepted().map(drop))?;
    // Only now, since it replaces the authority that a running sandbox of the task would trust.
    let line = Line::request(&spec.attach_socket, &spec.token)?;
    let notice = root::take_notice(&spec.notice).step("open the task's notice")?;
    syscalls::leave_session_keyring().step("leave the session keyring")?;
    become_user(owner, was_root).step("change to the sandbox's user")?;

    if let Some(init) = syscalls::fork().step("start the sandbox's init")? {
        drop((listener, attachments, devices, line));
        rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(init), WaitOptions::empty())).ok();
        std::process::exit(0);
    }
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("tie init to the launcher")?;
    syscalls::bring_loopback_up().step("bring the loopback interface up")?;
    root::enter(&spec, owner, notice)?;
    root::mount_workspaces(&spec, owner, devices, &attachments)?;
    give_up_privileges().step("give up the privileges")?;
    walls::raise(&spec).step("confine the sandbox with Landlock")?;
    line.wait_until_done()?;
    send(control, &Progress::Ready, &[]).step("report that the sandbox is ready")?;
    let limits = spec.limits.clone();
    drop(spec);
    init::supervise(Connections { listener, attachments, line }, &limits)
}

fn become_user(owner: Owner, was_root: bool) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(owner.uid), Gid::from_raw(owner.gid));
    if was_root {
        rustix::thread::set_thread_groups(&[])?;
    }
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    // The command runs as this user too, and must not read init's memory or descriptors.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

fn give_up_privileges() -> io::Result<()> {
    for bit in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // Past the last capability that this kernel knows.
            Err(rustix::io::Errno::INVAL) => break,
            result => result?,
        }
    }
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}
