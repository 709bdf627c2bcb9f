//! Delivers frames exactly once and in order, over one connection after another.
//!
//! A frame is its payload's length (4 bytes), its kind (1) and how many frames its sender has taken
//! (8), little-endian, and then the payload. Each side keeps what it has sent until the other has
//! taken it, and sends that again on the next connection. So no request is applied twice. The peer
//! is not trusted: a window bounds what is held in both directions.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use rustix::event::PollFd;

use super::{MAX_MESSAGE_BYTES, Wire};

const HEADER_BYTES: usize = 13;
/// A side stops taking on more while this much has not been taken from it.
const WINDOW: usize = 2 << 20;
/// What a frame counts against the window besides its bytes.
const FRAME_COST: usize = 64;
const LONGEST_SILENCE: Duration = Duration::from_secs(8);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Only its header counts. It is the one kind that is not numbered.
    Pulse,
    /// A request, a reply or a notification, as the kernel lays them out.
    Fuse,
    /// From the broker: an `AttachEvent`.
    Event,
    /// From the client: the answer to [`super::CATCH_UP`].
    Caught,
    /// From the client: end the mount. From the broker: it has ended.
    Goodbye,
}

const KINDS: [Kind; 5] = [Kind::Pulse, Kind::Fuse, Kind::Event, Kind::Caught, Kind::Goodbye];

/// Frames, with what they count against a window.
#[derive(Default)]
struct Queue {
    frames: VecDeque<(Kind, Vec<u8>)>,
    cost: usize,
}

impl Queue {
    fn push(&mut self, kind: Kind, payload: &[u8]) {
        self.cost += payload.len() + FRAME_COST;
        self.frames.push_back((kind, payload.into()));
    }

    /// Returns the frame's cost.
    fn pop(&mut self) -> usize {
        let cost = self.frames.pop_front().map_or(0, |(_, payload)| payload.len() + FRAME_COST);
        self.cost -= cost;
        cost
    }
}

pub struct Link {
    wire: Option<Wire>,
    patience: Duration,
    /// What the peer has not taken yet, and how many frames it has taken.
    sent: Queue,
    given: u64,
    /// What has come and was not taken yet, and how many frames were.
    arrived: Queue,
    taken: u64,
    /// The cost of what was taken since the peer was last told.
    untold: usize,
    output: VecDeque<u8>,
    /// The start of a frame.
    input: Vec<u8>,
    buffer: Box<[u8]>,
    /// The connection may hold more than its socket shows.
    is_drained: bool,
    last_heard: Instant,
    last_said: Instant,
    last_had_room: Instant,
}

fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer broke the relay's protocol: {what}"))
}

impl Link {
    pub fn new(wire: Wire, patience: Duration) -> Self {
        let (sent, given, arrived, taken, untold, output, input) = Default::default();
        let now = Instant::now();
        Self {
            wire: Some(wire),
            patience,
            sent,
            given,
            arrived,
            taken,
            untold,
            output,
            input,
            buffer: vec![0; 64 << 10].into(),
            is_drained: false,
            last_heard: now,
            last_said: now,
            last_had_room: now,
        }
    }

    pub fn taken(&self) -> u64 {
        self.taken
    }

    /// How many frames the peer has taken.
    pub fn given(&self) -> u64 {
        self.given
    }

    pub fn is_connected(&self) -> bool {
        self.wire.is_some()
    }

    pub fn has_room(&self) -> bool {
        self.sent.cost.max(self.output.len()) < WINDOW
    }

    /// Whether the peer has taken everything.
    pub fn is_delivered(&self) -> bool {
        self.sent.frames.is_empty()
    }

    /// What had come and was not taken will come again.
    pub fn disconnect(&mut self) {
        (self.wire, self.arrived, self.input, self.output) = Default::default();
    }

    /// Goes on over `wire`. The peer says that it has taken `given` frames.
    pub fn reconnect(&mut self, wire: Wire, given: u64) -> io::Result<()> {
        self.disconnect();
        if given < self.given {
            return Err(violation("it has forgotten frames"));
        }
        self.note_given(given)?;
        (self.wire, self.last_heard, self.is_drained) = (Some(wire), Instant::now(), false);
        self.sent.frames.iter().for_each(|(kind, payload)| encode(*kind, self.taken, payload, &mut self.output));
        Ok(())
    }

    /// Ask [`Link::has_room`] first, unless it is the last frame or there can be only few like it.
    pub fn push(&mut self, kind: Kind, payload: &[u8]) {
        if kind != Kind::Pulse {
            self.sent.push(kind, payload);
        }
        if self.is_connected() {
            encode(kind, self.taken, payload, &mut self.output);
            (self.untold, self.last_said) = (0, Instant::now());
        }
    }

    /// Offers what has come, until `take` declines a frame.
    pub fn deliver(&mut self, mut take: impl FnMut(Kind, &[u8]) -> io::Result<bool>) -> io::Result<()> {
        while let Some((kind, payload)) = self.arrived.frames.front()
            && take(*kind, payload)?
        {
            self.untold += self.arrived.pop();
            self.taken += 1;
        }
        Ok(())
    }

    /// Whether a frame was declined.
    pub fn has_arrivals(&self) -> bool {
        !self.arrived.frames.is_empty()
    }

    fn silence(&self) -> Duration {
        LONGEST_SILENCE.min(self.patience / 2)
    }

    /// Reads what the connection has. A cut is no error, until it has lasted too long.
    pub fn receive(&mut self) -> io::Result<()> {
        self.is_drained = false;
        // A flood of pulses must not keep the caller from its other work.
        for _ in 0..2 * WINDOW / self.buffer.len() {
            match self.wire.as_mut().map(|wire| wire.receive(&mut self.buffer)) {
                None | Some(Ok(0)) => {
                    self.is_drained = true;
                    break;
                }
                Some(Ok(len)) => self.input.extend(&self.buffer[..len]),
                // What has arrived whole can still be taken.
                Some(Err(_)) => self.wire = None,
            }
            self.split_input()?;
        }
        Ok(())
    }

    fn split_input(&mut self) -> io::Result<()> {
        let (input, mut used) = (std::mem::take(&mut self.input), 0);
        while let Some((header, rest)) = input[used..].split_first_chunk::<HEADER_BYTES>() {
            let [a, b, c, d, kind, given @ ..] = *header;
            let len = u32::from_le_bytes([a, b, c, d]) as usize;
            let kind = KINDS.get(usize::from(kind)).filter(|_| len <= MAX_MESSAGE_BYTES);
            let &kind = kind.ok_or_else(|| violation("a frame is too long, or of no known kind"))?;
            let Some(payload) = rest.get(..len) else { break };
            self.note_given(u64::from_le_bytes(given))?;
            if self.arrived.cost > WINDOW + 2 * MAX_MESSAGE_BYTES {
                return Err(violation("it sent past its window"));
            }
            if kind != Kind::Pulse {
                self.arrived.push(kind, payload);
            }
            used += HEADER_BYTES + len;
        }
        (self.input, self.last_heard) = (input, Instant::now());
        self.input.drain(..used);
        Ok(())
    }

    fn note_given(&mut self, given: u64) -> io::Result<()> {
        if given.saturating_sub(self.given) > self.sent.frames.len() as u64 {
            return Err(violation("it claims frames that were never sent"));
        }
        while self.given < given {
            self.sent.pop();
            self.given += 1;
        }
        Ok(())
    }

    /// Writes what the connection takes. Fails once the peer has been gone or stuck for too long.
    pub fn send(&mut self) -> io::Result<()> {
        let now = Instant::now();
        if (self.untold > WINDOW / 4 || now - self.last_said > self.silence() / 4) && self.output.len() < 2 * WINDOW {
            self.push(Kind::Pulse, &[]);
        }
        while let Some(wire) = &mut self.wire {
            match wire.send(self.output.as_slices().0) {
                Ok(len) => {
                    self.output.drain(..len);
                    if len == 0 || self.output.is_empty() {
                        break;
                    }
                }
                Err(_) => self.wire = None,
            }
        }
        if self.has_room() {
            self.last_had_room = now;
        }
        if now - self.last_heard > self.silence() {
            self.wire = None;
        }
        if now - self.last_heard.min(self.last_had_room) > self.patience {
            return Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer for {:?}", self.patience)));
        }
        Ok(())
    }

    /// Waits for the connection or one of `others`, and no longer than a pulse allows. Says which
    /// of `others` are ready.
    pub fn wait<const N: usize>(&self, others: [Option<PollFd>; N]) -> io::Result<[bool; N]> {
        let wire = self.wire.as_ref().map(|wire| wire.readiness(!self.output.is_empty()));
        let mut waits: Vec<_> = others.iter().flatten().cloned().chain(wire).collect();
        let timeout =
            if self.is_drained { self.silence() / 4 } else { Duration::ZERO }.try_into().map_err(io::Error::other)?;
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut waits, Some(&timeout)))?;
        let mut ready = waits.iter().map(|wait| !wait.revents().is_empty());
        Ok(others.map(|other| other.is_some() && ready.next() == Some(true)))
    }
}

fn encode(kind: Kind, taken: u64, payload: &[u8], output: &mut VecDeque<u8>) {
    for part in [&(payload.len() as u32).to_le_bytes()[..], &[kind as u8], &taken.to_le_bytes(), payload] {
        output.extend(part);
    }
}
