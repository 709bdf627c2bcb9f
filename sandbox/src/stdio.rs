//! The command's standard streams.
//!
//! A process can reopen any descriptor that it holds through `/proc`, with all of its user's
//! rights to the file. So a redirected host file reaches the command through a pipe. And job
//! control would not keep it from reading the host's terminal, so it never gets that.

use std::fs::File;
use std::io::{self, IsTerminal, PipeReader, PipeWriter, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags};
use rustix::termios::{LocalModes, OptionalActions};

use crate::terminal::{self, Terminal};

const CTRL_C: u8 = 3;
const CTRL_D: u8 = 4;
const KEYBOARD_PAUSE: Duration = Duration::from_millis(50);
const PIPE_FILESYSTEM: u64 = 0x5049_5045;

/// The threads that copy between the user's streams and the command's.
pub struct Relays {
    threads: Vec<JoinHandle<io::Result<()>>>,
    /// Dropping the writer stops the relays of input.
    stop: (PipeReader, PipeWriter),
    ctrl_c: Arc<AtomicBool>,
}

impl Relays {
    pub fn new() -> io::Result<Self> {
        Ok(Self { threads: Vec::new(), stop: io::pipe()?, ctrl_c: Arc::default() })
    }

    /// What to give the command as stdin, stdout and stderr. `host_uid` is set if the command runs
    /// as another user, who needs to own a pipe to open `/dev/stdout`.
    pub fn streams(&mut self, is_interactive: bool, host_uid: Option<u32>) -> io::Result<[OwnedFd; 3]> {
        let ours = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()]
            .map(|stream| stream.try_clone_to_owned().map(File::from));
        let mut given: Vec<OwnedFd> = Vec::new();
        let mut stdout_file = None;
        for (number, stream) in ours.into_iter().enumerate() {
            let stream = stream?;
            let metadata = stream.metadata()?;
            let identity = Some((metadata.dev(), metadata.ino()));
            let theirs = match number {
                _ if metadata.is_dir() => {
                    return Err(io::Error::other("a standard stream is a folder, which would lead out of the sandbox"));
                }
                _ if Self::on_terminal(is_interactive)[number] => File::open("/dev/null")?.into(),
                0 if stream.is_terminal() => self.feed_lines()?,
                _ if !metadata.is_file() && !metadata.file_type().is_block_device() => stream.into(),
                0 => self.feed_from_file(stream)?,
                // One pipe for both keeps their order.
                2 if identity == stdout_file => given[1].try_clone()?,
                _ => {
                    stdout_file = identity;
                    let (reader, writer) = io::pipe()?;
                    self.spawn(move || drain(reader, stream))?;
                    writer.into()
                }
            };
            if host_uid.is_some() && rustix::fs::fstatfs(&theirs)?.f_type as u64 == PIPE_FILESYSTEM {
                std::os::unix::fs::fchown(&theirs, host_uid, None)?;
            }
            given.push(theirs);
        }
        Ok(given.try_into().expect("there are three streams"))
    }

    pub fn on_terminal(is_interactive: bool) -> [bool; 3] {
        [is_interactive && io::stdin().is_terminal(), io::stdout().is_terminal(), io::stderr().is_terminal()]
    }

    pub fn add_terminal(&mut self, terminal: &Terminal) -> io::Result<()> {
        let (master, screen) = (terminal.master.try_clone()?, terminal.screen.try_clone()?);
        // A terminal's master side reports its end as an error, and so does a screen that hung up.
        self.spawn(move || drain(master, screen).or(Ok(())))?;
        let Some(keyboard) = &terminal.keyboard else { return Ok(()) };
        let (keyboard, master, stop) = (keyboard.try_clone()?, terminal.master.try_clone()?, self.stop.0.try_clone()?);
        let ctrl_c = self.ctrl_c.clone();
        let watch = move |keys: &[u8]| ctrl_c.store(keys.contains(&CTRL_C), Ordering::Relaxed);
        self.spawn(move || feed(&keyboard, &master, &stop, watch).map(drop).or(Ok(())))
    }

    /// Whether it was among the last keys typed.
    pub fn saw_ctrl_c(&self) -> bool {
        self.ctrl_c.load(Ordering::Relaxed)
    }

    /// For a pipeline or the background: a terminal that gets the lines which are typed for nobody else.
    fn feed_lines(&mut self) -> io::Result<OwnedFd> {
        // A read that waited, because another program took its line, could get a password next.
        let open = |path| {
            rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())
        };
        let Ok(keyboard) = open("/proc/self/fd/0").or_else(|_| open("/dev/tty")).map(File::from) else {
            return File::open("/dev/null").map(Into::into);
        };
        let (master, side) = terminal::open_pair()?;
        let mut modes = rustix::termios::tcgetattr(&side)?;
        modes.local_modes -= LocalModes::ECHO;
        rustix::termios::tcsetattr(&side, OptionalActions::Now, &modes)?;
        let stop = self.stop.0.try_clone()?;
        // Not awaited, since it may be waiting for a command that reads nothing.
        std::thread::Builder::new().spawn(move || -> io::Result<()> {
            let mut line = [0; 4096];
            while is_ready(&keyboard, PollFlags::IN, &stop)? {
                if !terminal::takes_plain_lines(&keyboard) {
                    std::thread::sleep(KEYBOARD_PAUSE);
                    continue;
                }
                let Ok(len) = (&keyboard).read(&mut line) else { continue };
                (&master).write_all(&line[..len])?;
                if !line[..len].ends_with(b"\n") {
                    (&master).write_all(&[CTRL_D])?;
                }
            }
            Ok(())
        })?;
        Ok(side)
    }

    fn feed_from_file(&mut self, mut file: File) -> io::Result<OwnedFd> {
        let (reader, writer) = io::pipe()?;
        rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        let (unread, mut stop) = (reader.try_clone()?, self.stop.0.try_clone()?);
        let start = file.stream_position()?;
        self.spawn(move || {
            let unsent = feed(&file, &File::from(OwnedFd::from(writer)), &stop, |_| {})?;
            io::copy(&mut stop, &mut io::sink())?;
            // What the command did not read is left for whoever reads the file next.
            let unused = unsent as u64 + rustix::io::ioctl_fionread(&unread)?;
            let position = file.stream_position()?.saturating_sub(unused).max(start);
            file.seek(SeekFrom::Start(position)).map(drop)
        })?;
        Ok(reader.into())
    }

    fn spawn(&mut self, relay: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
        self.threads.push(std::thread::Builder::new().spawn(relay)?);
        Ok(())
    }

    /// Call once the command's processes are dead. Returns when all its output has been passed on.
    pub fn finish(self) -> io::Result<()> {
        drop(self.stop);
        let outcomes: Vec<_> = self
            .threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|_| Err(io::Error::other("a relay panicked"))))
            .collect();
        outcomes.into_iter().collect()
    }
}

/// Not `io::copy`, whose splicing would move a shared file's position without locking it.
fn drain(mut from: impl Read, mut to: File) -> io::Result<()> {
    let mut bytes = vec![0; 64 << 10];
    loop {
        match from.read(&mut bytes)? {
            0 => return Ok(()),
            len => to.write_all(&bytes[..len])?,
        }
    }
}

/// False once `stop` has ended.
fn is_ready(file: &File, event: PollFlags, stop: &PipeReader) -> io::Result<bool> {
    let mut waits = [PollFd::new(stop, PollFlags::IN), PollFd::new(file, event)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut waits, None))?;
    Ok(waits[0].revents().is_empty())
}

/// Copies until `from` ends or `stop` does. Returns how many bytes were read and not passed on.
fn feed(mut from: &File, mut to: &File, stop: &PipeReader, watch: impl Fn(&[u8])) -> io::Result<usize> {
    let mut bytes = vec![0; 64 << 10];
    while is_ready(from, PollFlags::IN, stop)? {
        let len = from.read(&mut bytes)?;
        let mut unsent = &bytes[..len];
        watch(unsent);
        while !unsent.is_empty() && is_ready(to, PollFlags::OUT, stop)? {
            unsent = &unsent[to.write(unsent)?..];
        }
        if len == 0 || !unsent.is_empty() {
            return Ok(unsent.len());
        }
    }
    Ok(0)
}
