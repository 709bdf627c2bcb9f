//! `run` under an interactive shell on a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::fs::OFlags;
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;

use crate::world::{World, eventually};

pub struct Terminal {
    master: File,
    shell: Child,
    unread: String,
}

impl Terminal {
    pub fn new(world: &World) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(rustix::pty::openpt(flags).unwrap());
        rustix::pty::unlockpt(&master).unwrap();
        rustix::fs::fcntl_setfl(&master, OFlags::NONBLOCK).unwrap();
        let side = || rustix::pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut shell = world.command("PS1='host> ' TERM=xterm exec setsid --ctty bash --norc --noediting -i");
        let shell = shell.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        let mut terminal = Self { master, shell, unread: String::new() };
        terminal.resize(30, 100).sees("host> ");
        terminal
    }

    pub fn types(&mut self, keys: &str) -> &mut Self {
        self.master.write_all(keys.as_bytes()).unwrap();
        self
    }

    pub fn sees(&mut self, text: &str) -> &mut Self {
        self.until(text);
        self
    }

    /// What is shown up to `text`.
    pub fn until(&mut self, text: &str) -> String {
        eventually(&format!("the terminal to show {text:?}"), || {
            let mut bytes = Vec::new();
            self.master.read_to_end(&mut bytes).ok();
            self.unread += &String::from_utf8_lossy(&bytes);
            self.unread.contains(text)
        });
        self.unread.drain(..self.unread.find(text).unwrap() + text.len()).collect()
    }

    fn resize(&mut self, ws_row: u16, ws_col: u16) -> &mut Self {
        rustix::termios::tcsetwinsize(&self.master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        self
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- on the terminal\n{}", self.unread);
        }
        crate::world::signal(&self.shell, rustix::process::Signal::HUP);
        self.shell.wait().unwrap();
    }
}

#[test]
fn size_keys_and_job_control_work_as_without_it() {
    let world = World::new();
    let mut terminal = Terminal::new(&world);
    // Without a trap, bash ignores an interrupt that comes as a child exits.
    terminal.types("modes=$(stty -g); leasefs run -- bash -c 'trap \"exit 130\" INT; trap \"stty size\" WINCH; tty; stty size; while :; do sleep 0.05; done'\n");
    terminal.sees("/dev/pts/0").sees("30 100").resize(40, 120).sees("40 120");
    terminal.types("\x03").sees("host> ").types("echo code=$?\n").sees("code=130");

    let in_a_loop = r#"bash -c 'for i in 1 2; do leasefs run -- sh -c "echo round$i; sleep 600"; done'"#;
    terminal.types(&format!("{in_a_loop}\n")).sees("round1").types("\x03").sees("host> ");

    terminal.types("leasefs run -- sh -c 'echo go$((1+1)); read line; echo got-$line'\n").sees("go2");
    terminal
        .types("\x1a")
        .sees("Stopped")
        .sees("host> ")
        .types("fg\n")
        .sees("got-$line")
        .types("word\n")
        .sees("got-word")
        .sees("host> ");

    terminal
        .types("leasefs run -- sh -c 'echo go$((1+2)); sleep 600' | cat\n")
        .sees("go3")
        .types("\x03")
        .sees("host> ");
    terminal
        .types("echo piped | leasefs run -- sh -c 'tr a-z A-Z; read line </dev/tty; echo got-$line'\n")
        .sees("PIPED")
        .types("key\n")
        .sees("got-key");
    terminal.sees("host> ").types("[ $modes = $(stty -g) ] && echo same$((2+2))\n").sees("same4");
}

#[test]
fn a_command_cannot_type_into_the_hosts_terminal() {
    let world = World::new();
    let script = "
import fcntl, termios
for fd in 0, 1, 2:
    try:
        for key in b'touch $WORLD/typed\\n': fcntl.ioctl(fd, termios.TIOCSTI, bytes([key]))
    except OSError: pass";
    std::fs::write(world.project.join("type.py"), script).unwrap();
    let mut terminal = Terminal::new(&world);
    for pipe in ["", "| cat"] {
        terminal
            .types(&format!("leasefs run -- python3 type.py {pipe}\n"))
            .sees("host> ")
            .types("echo over$((2+2))\n")
            .sees("over4")
            .sees("host> ");
    }
    assert!(!world.root().join("typed").exists());
}

#[test]
fn at_the_end_a_person_reviews_and_chooses() {
    let world = World::new();
    let mut terminal = Terminal::new(&world);
    let mut answer = |script: &str, answers: &[(&str, &str)]| {
        terminal.types(&format!("leasefs run -- sh -c '{script}'\n"));
        for (keys, shown) in answers {
            terminal.sees("discard? [k]").types(keys).sees(shown);
        }
        terminal.sees("host> ");
    };
    answer("echo one >committed", &[("c\n", "Committed")]);
    answer("touch kept", &[("\n", "unchanged")]);
    answer("touch interrupted", &[("\x03", "^C")]);
    answer("touch discarded", &[("d\n", "whole word"), ("discard\n", "Discarded")]);
    answer("touch .gitmodules", &[("c\n", "whole word"), ("approve\n", "Committed")]);
    world.sh("ls -A | xargs | is '.gitmodules committed'").ok();
}

#[test]
fn a_command_gets_only_the_lines_that_are_typed_for_it() {
    let world = World::new();
    let mut terminal = Terminal::new(&world);
    terminal.types("leasefs run --name t -- sh -c 'stty raw; echo go$((1+1)); cat >keys' &\n").sees("go2");
    terminal.types("sleep .3; read word; echo host-$word\nsecret\n").sees("host-secret").types("kill %1; wait\n");
    terminal
        .types("leasefs run --name t -- sh -c 'test -t 0 && wc -c <keys; echo go$((1+2)); tr a-z A-Z' | cat\n")
        .sees("0\r\ngo3");
    terminal.types("line\n\x04").sees("LINE").sees("host> ");
}
