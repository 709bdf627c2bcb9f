//! Joins the user's terminal to the one in the sandbox.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};

use rustix::pty::OpenptFlags;
use rustix::termios::{LocalModes, OptionalActions, OutputModes, Termios};

/// Whether this process may read its terminal and change its modes without being stopped.
pub fn is_foreground(terminal: impl AsFd) -> bool {
    match rustix::termios::tcgetpgrp(&terminal) {
        Ok(group) => group == rustix::process::getpgrp(),
        // A terminal that is not the controlling one has no job control.
        Err(_) => terminal.as_fd().is_terminal(),
    }
}

/// A pager or a password prompt that shares the terminal changes these modes.
pub fn takes_plain_lines(terminal: &File) -> bool {
    let plain = LocalModes::ICANON | LocalModes::ECHO;
    is_foreground(terminal) && rustix::termios::tcgetattr(terminal).is_ok_and(|modes| modes.local_modes.contains(plain))
}

/// A new terminal: its master side, and the other.
pub fn open_pair() -> io::Result<(File, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let side = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    Ok((master.into(), side))
}

pub struct Terminal {
    pub master: File,
    /// Where the sandbox's output goes.
    pub screen: File,
    /// Where its keys come from. Absent in a pipeline's middle or the background, where taking
    /// them would rob another program.
    pub keyboard: Option<File>,
    /// The user's modes, while they are replaced by raw ones.
    saved: Option<Termios>,
}

/// The terminal to take keys from, if the command is to be interactive.
pub fn keyboard() -> Option<File> {
    let stdin = || io::stdin().as_fd().try_clone_to_owned().map(File::from);
    let keyboard = if io::stdin().is_terminal() { stdin() } else { File::open("/dev/tty") };
    keyboard.ok().filter(|keyboard| io::stdout().is_terminal() && is_foreground(keyboard))
}

impl Terminal {
    pub fn new(master: OwnedFd, keyboard: Option<File>) -> io::Result<Self> {
        let screen = if io::stdout().is_terminal() {
            io::stdout().as_fd().try_clone_to_owned()
        } else {
            io::stderr().as_fd().try_clone_to_owned()
        };
        let mut terminal = Self { master: master.into(), screen: screen?.into(), keyboard, saved: None };
        let mut modes = rustix::termios::tcgetattr(&terminal.screen)?;
        if terminal.keyboard.is_none() {
            // The user's terminal stays as it is, and does this itself.
            modes.output_modes -= OutputModes::OPOST;
        }
        rustix::termios::tcsetattr(&terminal.master, OptionalActions::Now, &modes)?;
        terminal.take_over()?;
        Ok(terminal)
    }

    /// From now on the sandbox's terminal does the editing, the echo and the Ctrl-C.
    pub fn take_over(&mut self) -> io::Result<()> {
        if let Some(keyboard) = self.keyboard.as_ref().filter(|keyboard| is_foreground(keyboard)) {
            let mut modes = rustix::termios::tcgetattr(keyboard)?;
            self.saved.get_or_insert(modes.clone());
            modes.make_raw();
            rustix::termios::tcsetattr(keyboard, OptionalActions::Now, &modes)?;
        }
        self.resize()
    }

    pub fn give_back(&mut self) {
        if let (Some(keyboard), Some(modes)) = (&self.keyboard, self.saved.take()) {
            // It fails only if the terminal has hung up.
            rustix::termios::tcsetattr(keyboard, OptionalActions::Drain, &modes).ok();
        }
    }

    pub fn resize(&self) -> io::Result<()> {
        Ok(rustix::termios::tcsetwinsize(&self.master, rustix::termios::tcgetwinsize(&self.screen)?)?)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.give_back();
    }
}
