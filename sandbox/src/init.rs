//! The sandbox's pid 1. It has no privileges left, and the command cannot signal or inspect it.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use leasefs_fuse_client::{Attachment, Line, News, Stopped};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

use crate::error::{Result, Step};
use crate::leader::Confinement;
use crate::messages::{Limits, Report, receive, send};
use crate::sentry::Sentry;
use crate::{leader, memory, syscalls};

const MEASURING_INTERVAL: Duration = Duration::from_millis(100);

/// One `run`, and the process that leads its command.
struct Guest {
    socket: UnixStream,
    leader: Pid,
    leader_exit: OwnedFd,
}

pub struct Connections {
    pub listener: UnixListener,
    pub attachments: Vec<Attachment>,
    pub line: Line,
}

/// What has turned ready, the most urgent first.
#[derive(Clone, Copy)]
enum Wake {
    Mount(usize),
    Door,
    Guest(usize),
    Line,
    NewSentry,
    Sentry(usize),
}

pub fn supervise(connections: Connections, limits: &Limits) -> Result<!> {
    let (mut guests, mut sentries): (Vec<Guest>, Vec<Sentry>) = Default::default();
    let (recruits, recruiting) = UnixStream::pair().step("make a socket")?;
    let mut paused = vec![false; connections.attachments.len()];
    let mut measured = Instant::now();
    loop {
        let (Connections { listener, attachments, line }, was_paused) = (&connections, paused.contains(&true));
        let mut sources: Vec<_> = attachments
            .iter()
            .enumerate()
            .map(|(index, mount)| (Wake::Mount(index), mount.as_fd(), PollFlags::IN))
            .collect();
        // A command that joins during a pause waits at the door.
        sources.extend((!was_paused || guests.is_empty()).then(|| (Wake::Door, listener.as_fd(), PollFlags::IN)));
        sources.extend(guests.iter().enumerate().flat_map(|(index, guest)| {
            [
                (Wake::Guest(index), guest.socket.as_fd(), PollFlags::RDHUP),
                (Wake::Guest(index), guest.leader_exit.as_fd(), PollFlags::IN),
            ]
        }));
        let watched = sentries.iter().enumerate().map(|(index, sentry)| (Wake::Sentry(index), sentry.listener.as_fd()));
        let chores = [(Wake::Line, line.as_fd()), (Wake::NewSentry, recruits.as_fd())].into_iter().chain(watched);
        sources.extend(chores.map(|(chore, source)| (chore, source, PollFlags::IN)));
        let mut waits: Vec<_> = sources.iter().map(|(_, source, flags)| PollFd::new(source, *flags)).collect();
        let timeout = limits.memory.and_then(|_| MEASURING_INTERVAL.try_into().ok());
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut waits, timeout.as_ref())).step("wait in the sandbox")?;
        let ready = sources
            .iter()
            .zip(&waits)
            .map(|((wake, ..), wait)| (*wake, wait.revents()))
            .find(|(_, events)| !events.is_empty());

        let mut outcome = match ready {
            None => Ok(()),
            Some((Wake::Mount(index), _)) => attachments[index].next_news().map(|news| {
                let (report, signal) = match news {
                    News::Paused(reason) => (Report::Paused(reason), Some(Signal::STOP)),
                    News::Resumed => (Report::Resumed, Some(Signal::CONT)),
                    News::Asking(question) => (Report::Asking(question), None),
                };
                paused[index] = signal.map_or(paused[index], |signal| signal == Signal::STOP);
                if signal.is_none() || paused.contains(&true) != was_paused {
                    signal.into_iter().for_each(signal_everything);
                    guests.iter().for_each(|guest| drop(send(&guest.socket, &report, &[])));
                }
            }),
            Some((Wake::Door, _)) => {
                let (socket, _) = listener.accept().step("let a command in")?;
                let Some(leader) = syscalls::fork().step("start a command")? else {
                    drop((connections, guests, sentries, recruits));
                    leader::lead(socket, &Confinement { limits, recruiting });
                };
                let leader_exit = rustix::process::pidfd_open(leader, PidfdFlags::empty()).step("watch a command")?;
                guests.push(Guest { socket, leader, leader_exit });
                Ok(())
            }
            Some((Wake::Guest(index), _)) => {
                let guest = guests.remove(index);
                if guests.is_empty() {
                    leave(&[guest], &Report::Left { others_remain: false }, connections);
                }
                kill_all_but(&guests).step("end a command's processes")?;
                send(&guest.socket, &Report::Left { others_remain: true }, &[]).ok();
                Ok(())
            }
            Some((Wake::Line, _)) => line.serve().map(drop),
            Some((Wake::NewSentry, _)) => {
                let ((errno, programs), mut listeners) = receive(&recruits).step("take a command's filter")?;
                sentries.extend(listeners.pop().map(|listener| Sentry { listener, errno, programs }));
                Ok(())
            }
            Some((Wake::Sentry(index), events)) if events.contains(PollFlags::IN) => sentries[index].serve(line),
            Some((Wake::Sentry(index), _)) => {
                sentries.remove(index);
                Ok(())
            }
        };
        if let Some(limit) = limits.memory.filter(|_| measured.elapsed() >= MEASURING_INTERVAL) {
            let mut killed = memory::enforce(limit).into_iter();
            outcome =
                outcome.and_then(|()| killed.try_for_each(|(name, pid)| line.report(Stopped::OutOfMemory(name), pid)));
            measured = Instant::now();
        }
        if let Err(reason) = outcome {
            leave(&guests, &Report::Ended(reason.to_string()), connections);
        }
    }
}

fn signal_everything(signal: Signal) {
    // To `kill`, the group of pid 1 means every process but the caller. None may be left.
    rustix::process::kill_process_group(Pid::INIT, signal).ok();
}

/// Lets go of the mounts only when every process is dead, and so has written its mapped pages back.
fn leave(guests: &[Guest], report: &Report, connections: Connections) -> ! {
    signal_everything(Signal::KILL);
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
