//! One attached mount, as the rest of the broker handles it.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use leasefs_proto::socket;
use leasefs_proto::v1::AttachEvent;
use leasefs_proto::v1::attach_event::Event;
use parking_lot::{Condvar, Mutex};
use prost::Message;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::error::{FsError, FsResult};
use crate::lease::Lease;
use crate::store::folder::watch::Inbox;

const DRAIN_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Progress {
    flushes_asked: u64,
    flushes_done: u64,
    /// The kernel holds nothing of the mount any more.
    finished: bool,
}

pub struct Session {
    pub(super) socket: UnixStream,
    pub(super) lease: Arc<Lease>,
    pub inbox: Arc<Inbox>,
    ending: AtomicBool,
    /// Once access has ended, mapped pages may still be written back until this time.
    drain_ends: Mutex<Option<Instant>>,
    /// Nothing is accepted.
    closed: AtomicBool,
    client_told: AtomicBool,
    /// A relay was lost before its kernel had dropped what it was told to.
    pub is_unconfirmed: AtomicBool,
    progress: Mutex<Progress>,
    progressed: Condvar,
}

impl Session {
    pub fn new(socket: UnixStream, lease: Arc<Lease>) -> io::Result<Arc<Self>> {
        let (ending, drain_ends, closed, client_told, is_unconfirmed, progress, progressed) = Default::default();
        Ok(Arc::new(Self {
            socket,
            lease,
            inbox: Inbox::new()?,
            ending,
            drain_ends,
            closed,
            client_told,
            is_unconfirmed,
            progress,
            progressed,
        }))
    }

    pub(super) fn admit(&self, is_write_back: bool) -> FsResult<()> {
        let has_access = !self.ending.load(Ordering::SeqCst) && self.lease.check().is_ok();
        let is_draining =
            || Instant::now() < *self.drain_ends.lock().get_or_insert_with(|| Instant::now() + DRAIN_TIME);
        if !self.is_closed() && (has_access || (is_write_back && is_draining())) { Ok(()) } else { Err(FsError::Cut) }
    }

    pub(super) fn end_drain(&self) {
        *self.drain_ends.lock() = Some(Instant::now());
    }

    /// Access is back, so its next end gets a drain of its own.
    pub(super) fn reset_drain(&self) {
        *self.drain_ends.lock() = None;
    }

    /// Whether the mount is over for good. A lapse is not that.
    pub(super) fn is_ending(&self) -> bool {
        self.ending.load(Ordering::SeqCst) || self.lease.is_over()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    pub(super) fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
    }

    /// After a reason for the mount's end, the client is told nothing more.
    pub(super) fn tell_client(&self, event: Event) {
        let is_last = matches!(event, Event::Ended(_) | Event::Unmounted(_));
        if !self.client_told.fetch_or(is_last, Ordering::SeqCst) {
            // A client that has gone needs no reason.
            socket::send(&self.socket, &AttachEvent { event: Some(event) }.encode_to_vec(), &[]).ok();
        }
    }

    pub(super) fn begin_ending(&self) {
        self.ending.store(true, Ordering::SeqCst);
        self.inbox.ring();
    }

    /// Refuses all access from now on, and has the keeper empty the kernel's caches.
    pub fn end(&self, reason: &str) {
        // The client hears first, so that it can kill its processes before they see errors.
        self.tell_client(Event::Ended(reason.into()));
        self.begin_ending();
    }

    /// Whether the session is over or will be in a moment.
    pub fn is_leaving(&self) -> bool {
        let mut waits = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        self.is_ending() || rustix::event::poll(&mut waits, Some(&Timespec::default())) == Ok(1)
    }

    /// False if the kernel may still hold cached content at the deadline.
    pub fn wait_until_finished(&self, deadline: Instant) -> bool {
        let finished = self.wait_for(deadline, |progress| progress.finished);
        self.close();
        finished
    }

    /// Waits until the kernel has dropped what is marked stale. False if that took too long.
    pub fn flush(&self, deadline: Instant) -> bool {
        let ticket = {
            let mut progress = self.progress.lock();
            progress.flushes_asked += 1;
            progress.flushes_asked
        };
        self.inbox.ring();
        self.wait_for(deadline, |progress| progress.finished || progress.flushes_done >= ticket)
    }

    pub(super) fn answer_flushes(&self, flush: impl FnOnce()) {
        let (asked, done) = {
            let progress = self.progress.lock();
            (progress.flushes_asked, progress.flushes_done)
        };
        if asked > done {
            flush();
            self.progress.lock().flushes_done = asked;
            self.progressed.notify_all();
        }
    }

    pub fn finish(&self) {
        self.progress.lock().finished = true;
        self.close();
        self.progressed.notify_all();
        // Other holders of the session must not keep the client waiting.
        self.socket.shutdown(std::net::Shutdown::Both).ok();
    }

    pub fn is_finished(&self) -> bool {
        self.progress.lock().finished
    }

    fn wait_for(&self, deadline: Instant, is_met: impl Fn(&Progress) -> bool) -> bool {
        let mut progress = self.progress.lock();
        self.progressed.wait_while_until(&mut progress, |progress| !is_met(progress), deadline);
        is_met(&progress)
    }
}
