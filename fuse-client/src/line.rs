//! A sandbox's line to the broker for what is not a mount: its network, and what its walls stop.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use leasefs_proto::socket;
use leasefs_proto::v1::attach_event::Event;
use leasefs_proto::v1::sandbox_event::Stopped;
use leasefs_proto::v1::{AttachRequest, SandboxEvent};
use prost::Message;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::{Attachment, MountError};

/// It turns readable when the broker wants something.
pub struct Line(Attachment);

impl Line {
    /// The proxy listens once [`Line::wait_until_done`] has returned.
    pub fn request(attach_socket: &Path, token: &str) -> Result<Self, MountError> {
        Attachment::send(attach_socket, AttachRequest { token: token.into(), network: true, ..Default::default() })
            .map(Self)
    }

    /// Answers the broker's next message. Says whether that was its `done`.
    pub fn serve(&self) -> Result<bool, MountError> {
        match self.0.next_event()? {
            Event::Done(_) => Ok(true),
            Event::WantSocket(wanted) => {
                let family = if wanted.ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
                let made = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
                Ok(socket::send(&self.0.0, &[], &Vec::from_iter(made.iter().map(AsFd::as_fd))).map(|()| false)?)
            }
            _ => Err(io::Error::from(io::ErrorKind::InvalidData).into()),
        }
    }

    pub fn wait_until_done(&self) -> Result<(), MountError> {
        while !self.serve()? {}
        Ok(())
    }

    /// Returns once it is on the record, and the monitor has seen it.
    pub fn report(&self, stopped: Stopped, pid: u32) -> Result<(), MountError> {
        socket::send(&self.0.0, &SandboxEvent { stopped: Some(stopped), pid }.encode_to_vec(), &[])?;
        self.wait_until_done()
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
