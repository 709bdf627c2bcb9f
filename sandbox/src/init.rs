//! The sandbox's pid 1. It has no privileges left, and the command cannot signal or inspect it.

use std::convert::Infallible;
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};

use leasefs_fuse_client::{Attachment, News};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

use crate::error::{Result, Step};
use crate::messages::{Report, send};
use crate::{leader, syscalls};

/// One `run`, and the process that leads its command.
struct Guest {
    socket: UnixStream,
    leader: Pid,
    leader_exit: OwnedFd,
}

pub fn supervise(listener: UnixListener, attachments: Vec<Attachment>) -> Result<Infallible> {
    let mut guests: Vec<Guest> = Vec::new();
    let mut paused = vec![false; attachments.len()];
    loop {
        let was_paused = paused.contains(&true);
        // A command that joins during a pause waits at the door.
        let mut waits = vec![PollFd::new(
            &listener,
            if was_paused && !guests.is_empty() { PollFlags::empty() } else { PollFlags::IN },
        )];
        waits.extend(attachments.iter().map(|attachment| PollFd::new(attachment, PollFlags::IN)));
        waits.extend(guests.iter().flat_map(|guest| {
            [PollFd::new(&guest.socket, PollFlags::RDHUP), PollFd::new(&guest.leader_exit, PollFlags::IN)]
        }));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut waits, None)).step("wait in the sandbox")?;
        let ready: Vec<bool> = waits.iter().map(|wait| !wait.revents().is_empty()).collect();
        let (mounts_changed, guests_done) = ready[1..].split_at(attachments.len());

        if let Some(index) = mounts_changed.iter().position(|&changed| changed) {
            let change = match attachments[index].next_news() {
                Ok(change) => change,
                Err(reason) => {
                    signal_everything(Signal::KILL);
                    leave(&guests, &Report::Ended(reason.to_string()), (listener, attachments));
                }
            };
            let (report, signal) = match change {
                News::Paused(reason) => (Report::Paused(reason), Some(Signal::STOP)),
                News::Resumed => (Report::Resumed, Some(Signal::CONT)),
                News::Asking(question) => (Report::Asking(question), None),
            };
            paused[index] = signal.map_or(paused[index], |signal| signal == Signal::STOP);
            if signal.is_none() || paused.contains(&true) != was_paused {
                signal.into_iter().for_each(signal_everything);
                guests.iter().for_each(|guest| drop(send(&guest.socket, &report, &[])));
            }
        } else if ready[0] {
            let (socket, _) = listener.accept().step("let a command in")?;
            let Some(leader) = syscalls::fork().step("start a command")? else {
                drop((listener, attachments, guests));
                leader::lead(socket);
            };
            let leader_exit = rustix::process::pidfd_open(leader, PidfdFlags::empty()).step("watch a command")?;
            guests.push(Guest { socket, leader, leader_exit });
        } else if let Some(index) = guests_done.iter().position(|&done| done) {
            let guest = guests.remove(index / 2);
            if guests.is_empty() {
                signal_everything(Signal::KILL);
                leave(&[guest], &Report::Left { others_remain: false }, (listener, attachments));
            }
            kill_all_but(&guests).step("end a command's processes")?;
            send(&guest.socket, &Report::Left { others_remain: true }, &[]).ok();
        }
    }
}

fn signal_everything(signal: Signal) {
    // To `kill`, the group of pid 1 means every process but the caller. None may be left.
    rustix::process::kill_process_group(Pid::INIT, signal).ok();
}

/// Lets go of the mounts only when every process is dead, and so has written its mapped pages back.
fn leave(guests: &[Guest], report: &Report, connections: (UnixListener, Vec<Attachment>)) -> ! {
    while rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty())).is_ok() {}
    drop(connections);
    for guest in guests {
        send(&guest.socket, report, &[]).ok();
    }
    std::process::exit(0)
}

/// A leader adopts all of its command's orphans, so once it is dead its tree falls to init, a
/// generation at a time.
fn kill_all_but(guests: &[Guest]) -> io::Result<()> {
    loop {
        let mut strays = children()?;
        strays.retain(|pid| guests.iter().all(|guest| guest.leader != *pid));
        if strays.is_empty() {
            return Ok(());
        }
        strays.iter().try_for_each(|&pid| rustix::process::kill_process(pid, Signal::KILL))?;
        strays.iter().try_for_each(|&pid| rustix::process::waitpid(Some(pid), WaitOptions::empty()).map(drop))?;
    }
}

fn children() -> io::Result<Vec<Pid>> {
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        // The name in parentheses is the process's own choice, so count the fields from its end.
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let parent = stat.rsplit(|&byte| byte == b')').next()?.split(|&byte| byte == b' ').nth(2)?;
        (parent == b"1").then_some(pid)
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(child).collect())
}
