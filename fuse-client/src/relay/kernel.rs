//! The kernel's end of a relay.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use leasefs_proto::relay::{CATCH_UP, MAX_MESSAGE_BYTES};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::Device;

/// `FORGET`, `INTERRUPT` and `BATCH_FORGET`.
const UNANSWERED: [u32; 3] = [2, 36, 42];
/// `READLINK`, `READ`, `WRITE`, `READDIR` and `READDIRPLUS`.
const CACHING: [u32; 5] = [5, 15, 16, 28, 44];
const INVALIDATE_INODE: u32 = 2;

pub struct Kernel {
    device: Arc<Device>,
    /// False once the mount is gone.
    pub is_there: bool,
    buffer: Box<[u8]>,
    /// The requests that wait for an answer.
    waiting: HashSet<u64>,
    /// The nodes whose content the kernel may hold.
    cached: HashSet<[u8; 8]>,
    /// A notification can wait for the answer to a request, so another thread passes those on.
    notifications: Option<Sender<Vec<u8>>>,
    notifier: JoinHandle<()>,
    /// Has a byte for each [`CATCH_UP`] that the notifier has reached.
    caught: UnixStream,
}

/// The opcode, error or code of a message, and the number of its request.
fn header(message: &[u8]) -> (u32, u64) {
    let [_, _, _, _, a, b, c, d, request @ ..] = message.first_chunk::<16>().copied().unwrap_or_default();
    (u32::from_ne_bytes([a, b, c, d]), u64::from_ne_bytes(request))
}

impl Kernel {
    pub fn new(device: Device) -> io::Result<Self> {
        rustix::fs::fcntl_setfl(&device, OFlags::NONBLOCK)?;
        let (device, (notifications, queue)) = (Arc::new(device), channel::<Vec<u8>>());
        let ((caught, mut catching), target) = (UnixStream::pair()?, device.clone());
        let notifier = std::thread::Builder::new().spawn(move || {
            for notification in queue {
                // The kernel refuses one about something that it has forgotten.
                _ = if notification == CATCH_UP {
                    catching.write(&[0])
                } else {
                    Ok(rustix::io::write(&target, &notification).unwrap_or(0))
                };
            }
        })?;
        let buffer = vec![0; MAX_MESSAGE_BYTES].into();
        Ok(Self {
            device,
            is_there: true,
            buffer,
            waiting: HashSet::new(),
            cached: HashSet::new(),
            notifications: Some(notifications),
            notifier,
            caught,
        })
    }

    pub fn request_readiness(&self) -> Option<PollFd<'_>> {
        self.is_there.then(|| PollFd::from_borrowed_fd(self.device.as_fd(), PollFlags::IN))
    }

    pub fn caught_readiness(&self) -> PollFd<'_> {
        PollFd::new(&self.caught, PollFlags::IN)
    }

    pub fn take_caught(&mut self) -> io::Result<()> {
        self.caught.read_exact(&mut [0])
    }

    pub fn next_request(&mut self) -> Option<&[u8]> {
        let read = rustix::io::read(&self.device, &mut self.buffer[..]);
        self.is_there &= matches!(read, Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::NOENT));
        let request = &self.buffer[..read.ok()?];
        let (opcode, number) = header(request);
        self.waiting.extend((!UNANSWERED.contains(&opcode)).then_some(number));
        self.cached.extend(request.get(16..).and_then(<[u8]>::first_chunk::<8>).filter(|_| CACHING.contains(&opcode)));
        Some(request)
    }

    pub fn pass_on(&mut self, message: &[u8]) {
        let (code, number) = header(message);
        // Dropping only attributes cannot wait, and must come before the answer that follows it.
        let is_attributes_only = code == INVALIDATE_INODE && message.get(24..32) == Some(&[0xff; 8]);
        if number == 0 && !is_attributes_only {
            self.notifications.iter().for_each(|queue| _ = queue.send(message.into()));
        } else {
            self.waiting.remove(&number);
            // It is refused if its caller has been killed.
            rustix::io::write(&self.device, message).ok();
        }
    }
}

/// Empties the kernel's caches, in case the broker could not. Requests are failed meanwhile, since a
/// notification that waited for one would keep this process from ever ending.
impl Drop for Kernel {
    fn drop(&mut self) {
        for node in std::mem::take(&mut self.cached) {
            self.pass_on(
                &[&40u32.to_ne_bytes()[..], &INVALIDATE_INODE.to_ne_bytes(), &[0; 8], &node, &[0; 16]].concat(),
            );
        }
        self.notifications = None;
        while !self.notifier.is_finished() {
            while self.next_request().is_some() {}
            for number in std::mem::take(&mut self.waiting) {
                let error = -Errno::NOTCONN.raw_os_error();
                self.pass_on(&[&16u32.to_ne_bytes()[..], &error.to_ne_bytes(), &number.to_ne_bytes()].concat());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
