//! The user's pager, for long output on a terminal.

use std::io::{self, IsTerminal, Write};
use std::process::{Child, Command, Stdio};

/// Writes to the pager, or else to stdout. Dropping it waits until the user has left the pager.
pub struct Pager(Option<Child>);

impl Pager {
    pub fn start() -> Self {
        let chosen = ["LEASEFS_PAGER", "PAGER"].into_iter().find_map(std::env::var_os);
        if !io::stdout().is_terminal() || chosen.as_ref().is_some_and(|line| line.is_empty()) {
            return Self(None);
        }
        let mut command = Command::new(if chosen.is_some() { "sh" } else { "less" });
        command.args(chosen.iter().flat_map(|line| ["-c".as_ref(), line.as_os_str()]));
        // As git has it: show colours, and leave at once if all fits on the screen.
        command.env("LESS", std::env::var_os("LESS").map_or("FRX".into(), |own| [own, "-R".into()].join(" ".as_ref())));
        Self(command.stdin(Stdio::piped()).spawn().ok())
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self.0.as_mut().and_then(|pager| pager.stdin.as_mut()) {
            Some(pager) => pager.write_all(bytes),
            None => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        }
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        // Waiting closes its input first.
        self.0.as_mut().map(Child::wait);
    }
}
