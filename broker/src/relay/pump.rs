//! Moves one mount's frames between its client and its adapter. It only checks their lengths: what
//! is in them is the adapter's to distrust.

use std::collections::BTreeMap;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use leasefs_proto::relay::{Kind, Link, MAX_MESSAGE_BYTES, PATIENCE, Wire};
use leasefs_proto::socket;
use leasefs_proto::v1::attach_event::Event;
use leasefs_proto::v1::{self, Accepted, AttachEvent};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::disk::random_bytes;
use crate::fuse::{Peer, Session, Transport, is_well_formed};

const ANSWER_TIME: Duration = Duration::from_secs(2);
/// How long a client gets to take the news that its mount is over.
const GOODBYE_TIME: Duration = Duration::from_secs(2);

/// By the hash of the secret that resumes them, so that a lookup's time tells nothing.
static DOORS: Mutex<BTreeMap<[u8; 32], Arc<Door>>> = Mutex::new(BTreeMap::new());

/// Where a client that is back waits, with how many frames it has taken.
struct Door {
    waiting: Mutex<Option<(Wire, u64)>>,
    bell: OwnedFd,
}

/// Hands the connection to the mount that it was cut from.
pub fn resume(mut wire: Wire, terms: &v1::Relay) -> io::Result<()> {
    let door = DOORS.lock().get(blake3::hash(&terms.resume).as_bytes()).cloned();
    let Some(door) = door else {
        let reason = "the broker has restarted, or has ended this mount\nWhat it has acknowledged is kept. Mount again to go on.";
        return say(&mut wire, Event::Ended(reason.into()));
    };
    *door.waiting.lock() = Some((wire, terms.taken));
    Ok(rustix::io::write(&door.bell, &1u64.to_ne_bytes()).map(drop)?)
}

fn say(wire: &mut Wire, event: Event) -> io::Result<()> {
    wire.say(&AttachEvent { event: Some(event) }, Instant::now() + ANSWER_TIME)
}

pub struct Pump {
    link: Link,
    adapter: OwnedFd,
    events: UnixStream,
    caught: SyncSender<()>,
    session: Arc<Session>,
    door: Arc<Door>,
    key: [u8; 32],
    /// The client has asked to end the mount.
    has_left: bool,
}

impl Drop for Pump {
    fn drop(&mut self) {
        DOORS.lock().remove(&self.key);
    }
}

impl Pump {
    pub fn refuse(mut wire: Wire, reason: String) -> io::Result<()> {
        say(&mut wire, Event::Ended(reason))
    }

    /// Accepts the client, and pumps on a thread of its own. `events` is the far end of the session's socket.
    pub fn start(
        mut wire: Wire,
        terms: &v1::Relay,
        (session, events): (Arc<Session>, UnixStream),
        store: String,
        owner: (u32, u32),
    ) -> io::Result<Peer> {
        let (adapter, device) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        for end in [&adapter, &device] {
            rustix::net::sockopt::set_socket_send_buffer_size(end, 4 * MAX_MESSAGE_BYTES)?;
        }
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?;
        let (secret, door) = (random_bytes::<32>(), Arc::new(Door { waiting: Mutex::default(), bell }));
        say(&mut wire, Event::Accepted(Accepted { store, resume: secret.into(), taken: 0 }))?;
        let patience = Duration::from_millis(terms.patience_ms.into()).clamp(*PATIENCE.start(), *PATIENCE.end());
        let ((caught, confirmations), key) = (sync_channel(1), blake3::hash(&secret).into());
        DOORS.lock().insert(key, door.clone());
        let mut pump =
            Self { link: Link::new(wire, patience), adapter, events, caught, session, door, key, has_left: false };
        std::thread::Builder::new().name("relay".into()).spawn(move || {
            pump.run().unwrap_or_else(|error| tracing::debug!(%error, "a relay ended badly"));
        })?;
        Ok(Peer { device, owner, transport: Transport::Relay { confirmations } })
    }

    fn run(&mut self) -> io::Result<()> {
        let mut buffer = vec![0; MAX_MESSAGE_BYTES];
        let (mut is_served, mut over_since) = (true, None::<Instant>);
        loop {
            self.link.receive()?;
            self.deliver()?;
            while is_served && self.link.has_room() {
                match rustix::net::recv(&self.adapter, &mut buffer, RecvFlags::DONTWAIT | RecvFlags::TRUNC) {
                    Err(Errno::AGAIN | Errno::INTR) => break,
                    // Only a client that asks for more than it agreed to gets a longer answer.
                    Ok((_, len @ 1..)) => {
                        self.link.push(Kind::Fuse, buffer.get(..len).ok_or(io::ErrorKind::InvalidData)?)
                    }
                    _ => is_served = false,
                }
            }
            self.link.send()?;
            let is_done = over_since.is_some_and(|since| self.link.is_delivered() || since.elapsed() > GOODBYE_TIME);
            if is_done
                || (self.has_left && !self.link.is_connected())
                || (self.session.is_closed() && !self.session.is_finished())
            {
                return Ok(());
            }
            let flag = |is_wanted: bool, flag| if is_wanted { flag } else { PollFlags::empty() };
            let wanted = flag(self.link.has_room(), PollFlags::IN) | flag(self.link.has_arrivals(), PollFlags::OUT);
            let [_, has_event, is_back] = self.link.wait([
                (is_served && !wanted.is_empty()).then(|| PollFd::new(&self.adapter, wanted)),
                (over_since.is_none() && self.link.has_room()).then(|| PollFd::new(&self.events, PollFlags::IN)),
                Some(PollFd::new(&self.door.bell, PollFlags::IN)),
            ])?;
            match has_event.then(|| socket::receive(&self.events)).transpose()? {
                Some(Some(event)) => self.link.push(Kind::Event, &event.payload),
                Some(None) => {
                    over_since = Some(Instant::now());
                    self.link.push(Kind::Goodbye, &[]);
                }
                None => {}
            }
            if is_back {
                self.take_back()?;
            }
        }
    }

    fn deliver(&mut self) -> io::Result<()> {
        self.link.deliver(|kind, payload| match kind {
            Kind::Fuse if is_well_formed(payload) => {
                // An adapter that has ended takes nothing more, and the session is about to say why.
                Ok(rustix::net::send(&self.adapter, payload, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
                    != Err(Errno::AGAIN))
            }
            Kind::Caught => {
                self.caught.try_send(()).ok();
                Ok(true)
            }
            Kind::Goodbye => {
                self.has_left = true;
                self.events.shutdown(Shutdown::Write).map(|()| true)
            }
            _ => Err(io::ErrorKind::InvalidData.into()),
        })
    }

    fn take_back(&mut self) -> io::Result<()> {
        rustix::io::read(&self.door.bell, &mut [0; 8])?;
        // A try that the client has given up on can arrive after a later one.
        let Some((mut wire, given)) = self.door.waiting.lock().take().filter(|(_, given)| *given >= self.link.given())
        else {
            return Ok(());
        };
        // Nothing more may be taken from the old connection once the count has been told.
        self.link.disconnect();
        match say(&mut wire, Event::Accepted(Accepted { taken: self.link.taken(), ..Default::default() })) {
            Ok(()) => self.link.reconnect(wire, given),
            Err(_) => Ok(()),
        }
    }
}
