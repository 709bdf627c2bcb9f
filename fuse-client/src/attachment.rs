//! One mount's connection to the broker's attach socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use leasefs_proto::socket;
use leasefs_proto::v1::attach_event::Event;
use leasefs_proto::v1::{AttachEvent, AttachRequest};
use prost::Message;

use crate::{Device, MountError};

/// Who the mount's files appear to belong to.
#[derive(Debug, Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

pub enum News {
    /// With the reason, for a person.
    Paused(String),
    Resumed,
    /// An open is waiting for a person.
    Asking(String),
}

/// The broker serves the mount for as long as this is open. It turns readable when there is
/// news or the mount ends.
pub struct Attachment(pub(crate) UnixStream);

impl Attachment {
    /// Shows the token. The answer is read by [`Attachment::accepted`], so requests can overlap.
    pub fn request(attach_socket: &Path, token: &str, mount: &str, owner: Owner) -> Result<Self, MountError> {
        Self::send(attach_socket, request_for(token, mount, owner))
    }

    pub(crate) fn send(attach_socket: &Path, request: AttachRequest) -> Result<Self, MountError> {
        let socket = socket::connect(attach_socket)?;
        socket::send(&socket, &request.encode_to_vec(), &[])?;
        Ok(Self(socket))
    }

    /// Returns the host folder behind the mount.
    pub fn accepted(&self) -> Result<PathBuf, MountError> {
        match self.next_event()? {
            Event::Accepted(accepted) => Ok(accepted.store.into()),
            _ => Err(io::Error::from(io::ErrorKind::InvalidData).into()),
        }
    }

    /// Waits for news from the broker. The mount's end is an error that says why it ended.
    pub fn next_news(&self) -> Result<News, MountError> {
        match self.next_event()? {
            Event::Paused(reason) => Ok(News::Paused(reason)),
            Event::Asking(question) => Ok(News::Asking(question)),
            Event::Resumed(_) => Ok(News::Resumed),
            _ => Err(io::Error::from(io::ErrorKind::InvalidData).into()),
        }
    }

    pub(crate) fn next_event(&self) -> Result<Event, MountError> {
        let Some(frame) = socket::receive(&self.0)? else {
            return Err(MountError::Ended("the broker is gone; what the task wrote is kept".into()));
        };
        unless_last(AttachEvent::decode(frame.payload.as_slice()).map_err(io::Error::from)?)
    }

    /// Passes the mounted device on and closes this copy, so the mount cannot outlive the broker.
    pub fn hand_over(&self, device: Device) -> Result<(), MountError> {
        let processes = std::fs::File::open("/proc");
        Ok(socket::send(
            &self.0,
            &[],
            &Vec::from_iter([device.as_fd()].into_iter().chain(processes.iter().map(AsFd::as_fd))),
        )?)
    }
}

impl AsFd for Attachment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The event, or why the mount has ended.
pub(crate) fn unless_last(AttachEvent { event }: AttachEvent) -> Result<Event, MountError> {
    match event {
        Some(Event::Ended(reason)) => Err(MountError::Ended(reason)),
        Some(Event::Unmounted(_)) => Err(MountError::Unmounted),
        event => Ok(event.ok_or(io::Error::from(io::ErrorKind::InvalidData))?),
    }
}

pub(crate) fn request_for(token: &str, mount: &str, Owner { uid, gid }: Owner) -> AttachRequest {
    AttachRequest { token: token.into(), mount: mount.into(), uid, gid, ..Default::default() }
}
