//! Runs one mount from its handshake to its end, and keeps the kernel's caches true meanwhile.
//!
//! An invalidation can block until the kernel's requests are answered, so each is sent from here
//! with no lock held.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier, SessionACL};
use leasefs_proto::relay::{CATCH_UP, PATIENCE};
use leasefs_proto::v1::attach_event::Event;
use leasefs_proto::v1::{Resumed, Unmounted};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::Session;
use super::adapter::{Adapter, os_name};
use super::dispatch::{Asking, Dispatcher};
use super::shadow::Crew;
use crate::lease::Outlook;
use crate::overlay::Ino;
use crate::workspace::{Stale, Workspace};

const HANDSHAKE_SECONDS: i64 = 10;
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Active,
    /// Access is about to end, and the client has been told to stop its processes.
    Warned,
    Cut,
}

struct Keeper<'a> {
    standing: Standing,
    session: &'a Session,
    workspace: &'a Mutex<Workspace>,
    notifier: Notifier,
    relay: Option<(OwnedFd, Receiver<()>)>,
    next_poll: Option<Instant>,
}

/// The other end of a mount.
pub struct Peer {
    pub device: OwnedFd,
    /// The user and group that files are shown to belong to.
    pub owner: (u32, u32),
    pub transport: Transport,
}

pub enum Transport {
    /// With the `/proc` in which the callers have the numbers that requests carry.
    Direct { processes: Option<OwnedFd> },
    /// The device is a socket. A confirmation comes for each [`CATCH_UP`] that is written to it.
    Relay { confirmations: Receiver<()> },
}

/// Returns when the mount has ended and the kernel holds nothing of it.
pub fn serve(
    asking: Asking,
    session: &Arc<Session>,
    workspace: &Arc<Mutex<Workspace>>,
    Peer { device, owner, transport }: Peer,
) -> io::Result<()> {
    let mut waits = [PollFd::new(&device, PollFlags::IN)];
    if rustix::event::poll(&mut waits, Some(&Timespec { tv_sec: HANDSHAKE_SECONDS, tv_nsec: 0 }))? == 0 {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let (processes, relay) = match transport {
        Transport::Direct { processes } => (processes, None),
        Transport::Relay { confirmations } => (None, Some((device.try_clone()?, confirmations))),
    };
    // Any request to a remote store may start threads and take long.
    let processes = processes.filter(|_| workspace.lock().source.store().folder().is_some());
    let crew = Crew::new(device.try_clone()?, processes)?;
    let mut config = fuser::Config::default();
    config.n_threads = Some(crew.threads());
    let dispatcher = Arc::new(Dispatcher::new(session.clone(), workspace.clone(), asking, crew));
    let connection = fuser::Session::from_fd(
        Adapter::new(dispatcher.clone(), owner, relay.is_some()),
        device,
        SessionACL::All,
        config,
    )?;
    let notifier = connection.notifier();
    dispatcher.set_notifier(connection.notifier());
    // Only the request threads may keep the device open once the session has closed.
    drop(dispatcher);
    let ended = session.clone();
    std::thread::Builder::new().name("mount".into()).spawn(move || match connection.run() {
        Ok(()) => {
            ended.tell_client(Event::Unmounted(Unmounted {}));
            ended.begin_ending();
        }
        Err(error) => ended.end(&format!("the mount failed: {error}\nWhat the task wrote is kept.")),
    })?;

    let mut keeper = Keeper { standing: Standing::Active, session, workspace, notifier, relay, next_poll: None };
    let outcome = keeper.run();
    session.begin_ending();
    keeper.empty_caches();
    outcome
}

impl Keeper<'_> {
    fn run(&mut self) -> io::Result<()> {
        let alarm = rustix::time::timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC)?;
        while !self.session.is_ending() {
            let it_value = self.follow_lease().max(Duration::from_millis(1)).try_into().map_err(io::Error::other)?;
            rustix::time::timerfd_settime(
                &alarm,
                TimerfdTimerFlags::empty(),
                &Itimerspec { it_interval: Timespec::default(), it_value },
            )?;
            let timeout =
                self.next_poll.and_then(|when| when.saturating_duration_since(Instant::now()).try_into().ok());
            let mut waits = [
                PollFd::new(&self.session.socket, PollFlags::IN),
                PollFd::new(&alarm, PollFlags::IN),
                PollFd::new(&self.session.inbox.bell, PollFlags::IN),
            ];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut waits, timeout.as_ref()))?;
            if !waits[0].revents().is_empty() || self.session.is_ending() {
                break;
            }
            self.follow_host();
            let session = self.session;
            session.answer_flushes(|| {
                self.follow_lease();
                self.update(|_| ());
            });
        }
        if self.session.lease.check().is_err() {
            self.session.tell_client(Event::Ended(self.session.lease.explain()));
        }
        Ok(())
    }

    /// Warns the client, cuts access or resumes it, as the lease demands. Returns when to look again.
    fn follow_lease(&mut self) -> Duration {
        let Outlook { ending, left, notice, .. } = self.session.lease.outlook();
        let standing = match left {
            Duration::ZERO => Standing::Cut,
            _ if left <= notice => Standing::Warned,
            _ => Standing::Active,
        };
        let before = std::mem::replace(&mut self.standing, standing);
        match (before, standing) {
            (Standing::Active, Standing::Active) => {}
            (_, Standing::Active) => self.session.tell_client(Event::Resumed(Resumed {})),
            (Standing::Active, _) if ending.is_pause() => {
                self.session.tell_client(Event::Paused(self.session.lease.explain()))
            }
            _ if ending.is_pause() => {}
            _ => self.session.tell_client(Event::Ended(self.session.lease.explain())),
        }
        match standing {
            Standing::Cut if before != Standing::Cut => self.empty_caches(),
            Standing::Cut => {}
            Standing::Active | Standing::Warned => self.session.reset_drain(),
        }
        match standing {
            // A wall clock that is set forward rings no alarm.
            Standing::Active => (left - notice).min(CLOCK_CHECK_INTERVAL),
            Standing::Warned => left,
            Standing::Cut => self.session.lease.time_to_expiry(),
        }
    }

    fn follow_host(&mut self) {
        let now = Instant::now();
        let events = self.session.inbox.take();
        self.update(|workspace| workspace.absorb(events));
        if self.next_poll.take_if(|when| *when <= now).is_some() {
            for folder in self.update(|workspace| workspace.unwatched()) {
                if !self.session.is_ending() {
                    self.update(|workspace| workspace.poll(folder));
                }
            }
        }
        if self.next_poll.is_none() && self.workspace.lock().has_unwatched() {
            self.next_poll = Some(Instant::now() + POLL_INTERVAL);
        }
    }

    /// Changes the workspace, then tells the kernel what that made stale.
    fn update<T>(&self, change: impl FnOnce(&mut Workspace) -> T) -> T {
        let mut workspace = self.workspace.lock();
        let (outcome, stale) = (change(&mut workspace), workspace.take_stale());
        drop(workspace);
        self.tell_kernel(stale);
        outcome
    }

    /// Returns when the kernel has dropped it all.
    fn tell_kernel(&self, stale: Vec<Stale>) {
        // These fail only once the mount is gone, and the request thread reports that.
        let sent = stale.iter().try_for_each(|stale| self.invalidate(stale));
        if let Some((device, confirmations)) = self.relay.as_ref().filter(|_| !stale.is_empty())
            && (sent.is_err()
                || rustix::io::write(device, &CATCH_UP).is_err()
                || confirmations.recv_timeout(*PATIENCE.end()).is_err())
        {
            self.session.is_unconfirmed.store(true, std::sync::atomic::Ordering::SeqCst);
            self.session.end("the mount's kernel does not answer\nWhat the task wrote is kept.");
        }
    }

    fn invalidate(&self, stale: &Stale) -> io::Result<()> {
        match stale {
            Stale::Node(ino) => self.notifier.inval_inode(INodeNo(*ino), 0, 0),
            // Expiring an entry, where the kernel can, spares working folders and nested mounts.
            Stale::Entry { folder, name } => {
                let (folder, name) = (INodeNo(*folder), os_name(name.as_bytes()));
                self.notifier.expire_entry(folder, name).or_else(|_| self.notifier.inval_entry(folder, name))
            }
        }
    }

    fn drop_cached(&self, select: impl FnOnce(&Workspace) -> Vec<Ino>) {
        let nodes = select(&self.workspace.lock());
        self.tell_kernel(nodes.into_iter().map(Stale::Node).collect());
    }

    /// Ending a connection would leave its cached pages readable, so access is refused first and
    /// then the caches are emptied. Dirty mapped pages are accepted during the first pass.
    fn empty_caches(&self) {
        self.drop_cached(Workspace::known_to_kernel);
        self.session.end_drain();
        self.drop_cached(Workspace::maybe_mapped);
    }
}
