//! The host's side: starts or joins a sandbox, and stands in for one command until it has ended.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use leasefs_fuse_client::socket;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::Mode;
use rustix::process::geteuid;
use signal_hook::consts::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use crate::error::{Result, SandboxError, Step};
use crate::identity::{NOBODY, write_id_maps};
use crate::launcher::LAUNCHER_ARGUMENT;
use crate::messages::{Heritage, Job, Order, Progress, Report, Spec, receive, send};
use crate::stdio::Relays;
use crate::syscalls::is_ignored;
use crate::terminal::{self, Terminal};

/// A terminal sends these to a whole process group; the others are meant for one process.
const GROUP_SIGNALS: [i32; 6] = [SIGINT, SIGQUIT, SIGTSTP, SIGCONT, SIGWINCH, SIGHUP];
const PROCESS_SIGNALS: [i32; 3] = [SIGTERM, SIGUSR1, SIGUSR2];

#[derive(Debug)]
pub enum Ending {
    /// `others_remain` if the sandbox lives on for other commands.
    Exited {
        code: u8,
        others_remain: bool,
        interrupt: Option<Interrupt>,
    },
    NotStarted {
        code: u8,
        reason: String,
    },
    /// The command was killed, since its mounts ended.
    Cut {
        reason: String,
    },
}

/// The command died of `SIGINT`. A shell leaves its loop only if its child does so too.
#[derive(Debug, Clone, Copy)]
pub struct Interrupt {
    /// The Ctrl-C went to the sandbox's terminal, so the caller's process group has not had it.
    was_typed: bool,
}

impl Interrupt {
    /// Ends this process as the command ended.
    pub fn pass_on(self) {
        let signal = rustix::process::Signal::INT;
        let sent = if self.was_typed {
            rustix::process::kill_current_process_group(signal)
        } else {
            rustix::process::kill_process(rustix::process::getpid(), signal)
        };
        // The exit code says the same.
        sent.ok();
    }
}

/// A place in a running sandbox.
pub struct Sandbox {
    socket: UnixStream,
    launcher: Option<Child>,
}

impl Sandbox {
    /// `None` unless a sandbox is live behind `door`.
    pub fn join(door: &Path) -> Option<Self> {
        let socket = socket::connect(door).ok()?;
        matches!(receive(&socket), Ok((Report::Welcome, _))).then_some(Self { socket, launcher: None })
    }

    /// Starts a sandbox that others can join through the socket `door`, which it replaces.
    pub fn launch(spec: &Spec, door: &Path) -> Result<Self> {
        let listener = socket::bind(door).step("make the sandbox's socket")?;
        let socket = socket::connect(door).step("connect to the sandbox")?;
        let (control, theirs) = UnixStream::pair().step("make a socket")?;
        let mut launcher = Command::new("/proc/self/exe");
        std::os::unix::process::CommandExt::arg0(&mut launcher, "leasefs")
            .arg(LAUNCHER_ARGUMENT)
            .env_clear()
            .current_dir("/");
        let child = launcher
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .step("start the launcher")?;
        drop(launcher);
        send(&control, spec, &[listener.as_fd()]).step("describe the sandbox")?;
        drop(listener);
        loop {
            match receive(&control).step("start the sandbox")?.0 {
                Progress::Unshared => {
                    write_id_maps(child.id()).map_err(SandboxError::Namespaces)?;
                    send(&control, &(), &[]).step("start the sandbox")?;
                }
                Progress::Failed(message) => return Err(SandboxError::Reported(message)),
                Progress::Ready => break,
            }
        }
        match receive(&socket).step("enter the sandbox")?.0 {
            Report::Ended(reason) => Err(SandboxError::Reported(reason)),
            _ => Ok(Self { socket, launcher: Some(child) }),
        }
    }

    /// `tell` passes on to the user why the command is waiting.
    pub fn run(mut self, job: Job, tell: impl Fn(&str)) -> Result<Ending> {
        let mut relays = Relays::new().step("make a pipe")?;
        let mut terminal = None;
        let ending = self.attend(job, &mut relays, &mut terminal, tell).step("run the command")?;
        let relayed = relays.finish();
        drop(terminal);
        for signal in GROUP_SIGNALS.into_iter().chain(PROCESS_SIGNALS) {
            signal_hook::flag::register_conditional_default(signal, Arc::new(true.into()))
                .step("restore the signals")?;
        }
        if let Some(launcher) = self
            .launcher
            .as_mut()
            .filter(|_| !matches!(ending, Ending::Exited { others_remain: true, .. } | Ending::NotStarted { .. }))
        {
            launcher.wait().step("wait for the sandbox to end")?;
        }
        relayed.step("pass on the command's input and output").map(|()| ending)
    }

    fn attend(
        &self,
        job: Job,
        relays: &mut Relays,
        terminal: &mut Option<Terminal>,
        tell: impl Fn(&str),
    ) -> io::Result<Ending> {
        let heritage = heritage();
        let (woken, waker) = UnixStream::pair()?;
        let mut signals =
            SignalDelivery::with_pipe(woken, waker, SignalOnly, GROUP_SIGNALS.iter().chain(&PROCESS_SIGNALS))?;
        let mut keyboard = terminal::keyboard();
        let (mut may_suspend, mut is_paused) = (keyboard.is_some(), false);
        let streams = match relays.streams(keyboard.is_some(), geteuid().is_root().then_some(NOBODY)) {
            Ok(streams) => streams,
            Err(error) => {
                return Ok(Ending::NotStarted { code: 125, reason: format!("cannot start the command: {error}") });
            }
        };
        // A sandbox that has just ended explains itself in its last report.
        let order = |order: Order, descriptors: &[_]| send(&self.socket, &order, descriptors).ok();
        order(
            Order::Run { job, on_terminal: Relays::on_terminal(keyboard.is_some()), heritage },
            &streams.each_ref().map(AsFd::as_fd),
        );
        drop(streams);

        // Init kills a leader that does not report, and the command with it.
        let mut ending = Ending::Exited { code: 128 + 9, others_remain: false, interrupt: None };
        loop {
            let mut waits = [PollFd::new(&self.socket, PollFlags::IN), PollFd::new(signals.get_read(), PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut waits, None))?;
            if waits[0].revents().is_empty() {
                for number in signals.pending() {
                    may_suspend |= number == SIGTSTP;
                    if is_paused && [SIGINT, SIGTERM, SIGHUP, SIGQUIT].contains(&number) {
                        // A stopped command cannot act on it, so hang up, which ends it.
                        self.socket.shutdown(std::net::Shutdown::Write)?;
                        ending = Ending::Exited { code: 128 + number as u8, others_remain: false, interrupt: None };
                    }
                    match (number, terminal.as_mut()) {
                        (SIGWINCH, Some(terminal)) => terminal.resize().ok(),
                        (SIGCONT, Some(terminal)) => terminal.take_over().ok(),
                        _ => None,
                    };
                    if number != SIGWINCH {
                        send(
                            &self.socket,
                            &Order::Signal { number, whole_group: GROUP_SIGNALS.contains(&number) },
                            &[],
                        )
                        .ok();
                    }
                }
                continue;
            }
            let Ok((report, mut descriptors)) = receive(&self.socket) else {
                return Ok(Ending::Cut { reason: "the sandbox was killed; what the task wrote is kept".into() });
            };
            match (report, &mut ending) {
                (Report::Terminal, _) => {
                    let master = descriptors.pop().ok_or(io::ErrorKind::InvalidData)?;
                    relays.add_terminal(terminal.insert(Terminal::new(master, keyboard.take())?))?;
                    send(&self.socket, &Order::Start, &[]).ok();
                }
                (Report::Paused(reason), _) => {
                    is_paused = true;
                    terminal.iter_mut().for_each(Terminal::give_back);
                    tell(&format!("paused: {reason}"));
                }
                (Report::Asking(question), _) => {
                    terminal.iter_mut().for_each(Terminal::give_back);
                    tell(&question);
                    terminal.as_mut().map(Terminal::take_over);
                }
                (Report::Resumed, _) => {
                    is_paused = false;
                    tell("resumed");
                    terminal.as_mut().map(Terminal::take_over);
                }
                (Report::Stopped, _) if may_suspend && !is_paused => {
                    terminal.iter_mut().for_each(Terminal::give_back);
                    signal_hook::low_level::emulate_default_handler(SIGTSTP)?;
                }
                (Report::Exited(exit_code), Ending::Exited { code, .. }) => *code = exit_code,
                (Report::Killed { signal }, Ending::Exited { code, interrupt, .. }) => {
                    *code = 128 + signal as u8;
                    *interrupt = (signal == SIGINT).then(|| Interrupt { was_typed: relays.saw_ctrl_c() });
                }
                (Report::NotStarted { code, reason }, _) => ending = Ending::NotStarted { code, reason },
                (Report::Left { others_remain }, &mut Ending::Exited { code, interrupt, .. }) => {
                    return Ok(Ending::Exited { code, others_remain, interrupt });
                }
                (Report::Left { .. }, _) => return Ok(ending),
                (Report::Ended(reason), _) => return Ok(Ending::Cut { reason }),
                _ => {}
            }
        }
    }
}

/// Call it before any signal gets a handler.
fn heritage() -> Heritage {
    // It can only be read by setting it.
    let umask = rustix::process::umask(Mode::RWXG | Mode::RWXO);
    rustix::process::umask(umask);
    let signals = GROUP_SIGNALS.into_iter().chain(PROCESS_SIGNALS).map(|signal| (signal, is_ignored(signal)));
    Heritage { umask: umask.bits(), signals: signals.collect() }
}
