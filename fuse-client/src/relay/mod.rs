//! Keeps the device, and carries its requests to a broker on another kernel.

mod dial;
mod kernel;

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use leasefs_proto::relay::{Kind, Link};
use leasefs_proto::v1::{self, AttachEvent, AttachRequest};
use prost::Message;
use rustix::event::{PollFd, PollFlags};

pub use dial::Dialer;

use self::kernel::Kernel;
use crate::attachment::unless_last;
use crate::{Device, MountError};

/// The broker may have to wait for an earlier mount to go, and to load the task.
const ATTACH_TIME: Duration = Duration::from_secs(30);
const RESUME_TIME: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct Relay {
    dialer: Dialer,
    link: Link,
    terms: v1::Relay,
    /// Where the broker's host has the task's files.
    pub store: String,
}

impl Relay {
    pub fn open(dialer: Dialer, request: AttachRequest, patience: Duration) -> Result<Self, MountError> {
        let terms = v1::Relay { patience_ms: patience.as_millis() as u32, ..Default::default() };
        let (wire, accepted) = dialer.ask(&AttachRequest { relay: Some(terms.clone()), ..request }, ATTACH_TIME)?;
        if accepted.resume.is_empty() {
            return Err(MountError::Ended(
                "the broker is an older leasefs, which takes no relays\nRun `leasefs stop` on its host.".into(),
            ));
        }
        let terms = v1::Relay { resume: accepted.resume, ..terms };
        Ok(Self { dialer, link: Link::new(wire, patience), terms, store: accepted.store })
    }

    /// Returns when the broker has ended the mount, which it is asked to once `stop` turns readable.
    pub fn carry(&mut self, device: Device, stop: &UnixStream) -> Result<(), MountError> {
        let mut kernel = Kernel::new(device)?;
        let outcome = self.pump(&mut kernel, stop);
        if kernel.is_there { outcome } else { Err(MountError::Unmounted) }
    }

    fn pump(&mut self, kernel: &mut Kernel, stop: &UnixStream) -> Result<(), MountError> {
        let (mut outcome, mut is_leaving, mut is_over) = (Ok(()), false, false);
        let lost = |cause| {
            MountError::Ended(format!(
                "the broker is out of reach: {cause}\nWhat it has acknowledged is kept. Mount again to go on."
            ))
        };
        loop {
            self.link.receive()?;
            self.link.deliver(|kind, payload| {
                match kind {
                    Kind::Fuse => kernel.pass_on(payload),
                    Kind::Event => {
                        _ = unless_last(AttachEvent::decode(payload)?).map_err(|reason| outcome = Err(reason))
                    }
                    Kind::Goodbye => is_over = true,
                    _ => return Err(io::ErrorKind::InvalidData.into()),
                }
                Ok(true)
            })?;
            if is_over {
                self.link.push(Kind::Pulse, &[]);
                self.link.send().ok();
                return outcome;
            }
            while self.link.has_room()
                && let Some(request) = kernel.next_request()
            {
                self.link.push(Kind::Fuse, request);
            }
            if !kernel.is_there && !std::mem::replace(&mut is_leaving, true) {
                self.link.push(Kind::Goodbye, &[]);
            }
            if let Err(cause) = self.link.send() {
                return outcome.and(Err(lost(cause)));
            }
            if !self.link.is_connected() {
                if is_leaving || outcome.is_err() || has_input(stop) {
                    return outcome;
                }
                self.resume()?;
                continue;
            }
            let [_, has_caught_up, is_stopped] = self.link.wait([
                kernel.request_readiness().filter(|_| self.link.has_room()),
                Some(kernel.caught_readiness()),
                (!is_leaving).then(|| PollFd::new(stop, PollFlags::IN)),
            ])?;
            if has_caught_up {
                kernel.take_caught()?;
                self.link.push(Kind::Caught, &[]);
            }
            if is_stopped {
                is_leaving = true;
                self.link.push(Kind::Goodbye, &[]);
            }
        }
    }

    /// One try. Only a broker that no longer knows the mount is an error.
    fn resume(&mut self) -> Result<(), MountError> {
        let terms = v1::Relay { taken: self.link.taken(), ..self.terms.clone() };
        match self.dialer.ask(&AttachRequest { relay: Some(terms), ..Default::default() }, RESUME_TIME) {
            Ok((wire, accepted)) => Ok(self.link.reconnect(wire, accepted.taken)?),
            Err(MountError::Unreachable { .. }) => {
                std::thread::sleep(RETRY_PAUSE);
                Ok(())
            }
            Err(refusal) => Err(refusal),
        }
    }

    /// For a mount that never came about, so that the broker does not wait for it.
    pub fn abandon(&mut self) {
        self.link.push(Kind::Goodbye, &[]);
        self.link.send().ok();
    }
}

fn has_input(socket: &UnixStream) -> bool {
    rustix::event::poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Default::default())) == Ok(1)
}
