//! Waits for the next request without sleeping, when that is likely to pay.
//!
//! Waking a sleeping thread on another core costs several times what a request does. So after an
//! answer the request thread polls briefly, but only while requests come thick and a core is free.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

const SPIN_TIME: Duration = Duration::from_micros(60);
/// Requests further apart than this are not coming thick.
const THICK_GAP: Duration = Duration::from_micros(400);
const LOAD_LIFETIME: Duration = Duration::from_millis(2);

static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
static LOAD: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/loadavg").ok());

pub struct Spinner {
    device: Arc<OwnedFd>,
    last_answer: Instant,
    load_read_at: Instant,
    has_free_core: bool,
}

impl Spinner {
    pub fn new(device: Arc<OwnedFd>) -> Self {
        let now = Instant::now();
        Self { device, last_answer: now, load_read_at: now, has_free_core: false }
    }

    /// Says whether requests come thick and a core is free.
    pub fn note_answer(&mut self) -> bool {
        let now = Instant::now();
        if now - std::mem::replace(&mut self.last_answer, now) > THICK_GAP {
            return false;
        }
        if now - self.load_read_at > LOAD_LIFETIME {
            self.load_read_at = now;
            // This thread and the caller that it has just woken are among the runnable.
            self.has_free_core = *CORES > 1 && runnable_threads().is_some_and(|runnable| runnable <= *CORES);
        }
        self.has_free_core
    }

    pub fn spin(&self) {
        let mut waits = [PollFd::new(&self.device, PollFlags::IN)];
        while rustix::event::poll(&mut waits, Some(&Timespec::default())) == Ok(0)
            && self.last_answer.elapsed() < SPIN_TIME
        {}
    }
}

fn runnable_threads() -> Option<usize> {
    let mut text = [0; 64];
    let len = LOAD.as_ref()?.read_at(&mut text, 0).ok()?;
    str::from_utf8(&text[..len]).ok()?.split(' ').nth(3)?.split('/').next()?.parse().ok()
}
