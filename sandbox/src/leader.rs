//! Starts one command, in a session of its own, and reports on it to the `run` that asked.
//!
//! The command never has the host's terminal as its controlling one, so it cannot type into it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::Mode;
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};

use crate::messages::{Job, Limits, Order, Report, receive, send};
use crate::terminal::open_pair;
use crate::{seccomp, syscalls};

/// Init, and a leader with its thread.
const OWN_THREADS: u64 = 3;

pub struct Confinement<'a> {
    pub limits: &'a Limits,
    /// Takes a filter's listener to init.
    pub recruiting: UnixStream,
}

impl Confinement<'_> {
    /// For the command's own process, so that no filter can hold up the one who answers for it.
    fn apply(&self, job: &Job) -> io::Result<()> {
        if let Some(processes) = self.limits.processes {
            let most =
                rustix::process::getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX).min(processes + OWN_THREADS);
            rustix::process::setrlimit(Resource::Nproc, Rlimit { current: Some(most), maximum: Some(most) })?;
        }
        let programs = self.limits.programs.as_ref().filter(|_| job.seccomp.is_none());
        seccomp::confine(job.seccomp.as_deref(), programs.is_some(), |listener, errno| {
            send(&self.recruiting, &(errno, programs), &[listener.as_fd()])
        })
    }
}

pub fn lead(socket: UnixStream, confinement: &Confinement) -> ! {
    let report = serve(&socket, confinement)
        .unwrap_or_else(|error| Report::NotStarted { code: 125, reason: format!("cannot start the command: {error}") });
    // If the `run` has gone, init is about to end this process anyway.
    send(&socket, &report, &[]).ok();
    std::process::exit(0)
}

fn serve(socket: &UnixStream, confinement: &Confinement) -> io::Result<Report> {
    send(socket, &Report::Welcome, &[])?;
    let (Order::Run { job, on_terminal, heritage }, mut stdio) = receive(socket)? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    rustix::process::setsid()?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let terminal = on_terminal.contains(&true).then(|| open_terminal(socket)).transpose()?;
    for (stream, _) in stdio.iter_mut().zip(on_terminal).filter(|(_, on_terminal)| *on_terminal) {
        *stream = terminal.as_ref().ok_or(io::ErrorKind::InvalidData)?.try_clone()?;
    }
    let stdio: [OwnedFd; 3] = stdio.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
    if let Err(error) = std::env::set_current_dir(&job.directory) {
        return Ok(Report::NotStarted {
            code: 125,
            reason: format!("cannot enter {} in the sandbox: {error}", job.directory.display()),
        });
    }

    for (path, text) in job.seeds.iter().filter(|(path, _)| path.symlink_metadata().is_err()) {
        // The program then asks for what the file would have told it.
        path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, text)).ok();
    }

    // The command waits at this pipe until its group is the terminal's foreground.
    let (mut held, release) = io::pipe()?;
    let Some(command) = syscalls::fork()? else {
        drop(release);
        io::copy(&mut held, &mut io::sink())?;
        rustix::process::umask(Mode::from_raw_mode(heritage.umask));
        heritage.signals.iter().for_each(|&(signal, is_ignored)| syscalls::set_ignored(signal, is_ignored));
        confinement.apply(&job)?;
        let report = execute(&job, stdio);
        send(socket, &report, &[])?;
        std::process::exit(1);
    };
    drop(stdio);
    rustix::process::setpgid(Some(command), Some(command))?;
    terminal.as_ref().map_or(Ok(()), |terminal| rustix::termios::tcsetpgrp(terminal, command))?;
    drop(release);

    let orders = socket.try_clone()?;
    std::thread::Builder::new().spawn(move || pass_signals_on(&orders, command))?;
    loop {
        match rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::UNTRACED))? {
            Some((pid, status)) if pid == command && status.stopped() => send(socket, &Report::Stopped, &[])?,
            Some((pid, status)) if pid == command => {
                let exited = Report::Exited(status.exit_status().unwrap_or(1) as u8);
                return Ok(status.terminating_signal().map_or(exited, |signal| Report::Killed { signal }));
            }
            _ => {}
        }
    }
}

/// Makes a terminal in the sandbox, gives its master side to the `run`, and returns the other.
fn open_terminal(socket: &UnixStream) -> io::Result<OwnedFd> {
    let (master, terminal) = open_pair()?;
    rustix::process::ioctl_tiocsctty(&terminal)?;
    send(socket, &Report::Terminal, &[master.as_fd()])?;
    receive::<Order>(socket)?;
    Ok(terminal)
}

/// Returns only if the program could not be run, with the code that a shell would give.
fn execute(job: &Job, [stdin, stdout, stderr]: [OwnedFd; 3]) -> Report {
    let program = job.command.first().cloned().unwrap_or_default();
    let mut command = Command::new(&program);
    command.args(job.command.iter().skip(1)).env_clear().envs(job.environment.iter().cloned());
    let error = command.stdin(stdin).stdout(stdout).stderr(stderr).exec();
    let program = program.display();
    match error.kind() {
        io::ErrorKind::NotFound if program.to_string().contains(' ') => Report::NotStarted {
            code: 127,
            reason: format!("{program}: command not found\nFor a shell line, use `leasefs run -- sh -c LINE`."),
        },
        io::ErrorKind::NotFound => Report::NotStarted {
            code: 127,
            reason: format!(
                "{program}: command not found\nA sandbox shows the system folders, your toolchains and the task's mounts."
            ),
        },
        _ => Report::NotStarted { code: 126, reason: format!("cannot run {program}: {error}") },
    }
}

fn pass_signals_on(orders: &UnixStream, command: Pid) {
    while let Ok((Order::Signal { number, whole_group }, _)) = receive(orders) {
        let kill = if whole_group { rustix::process::kill_process_group } else { rustix::process::kill_process };
        // It fails only if the command has just exited.
        Signal::from_named_raw(number).map(|signal| kill(command, signal));
    }
}
