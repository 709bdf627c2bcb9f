//! A mount that lasts as long as the process that made it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use leasefs_proto::relay::{Address, PATIENCE};
use rustix::event::{PollFd, PollFlags};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::attachment::request_for;
use crate::device::unmount;
use crate::relay::{Dialer, Relay};
use crate::{Attachment, Device, MountError, Owner};

/// A little more than any token, so that a wrong file is refused without being read to its end.
const MAX_TOKEN_FILE_BYTES: u64 = (4 << 20) + 4096;

#[derive(clap::Args)]
pub struct MountArgs {
    /// The file that holds the task's token; /dev/fd/N reads a descriptor
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
    /// Which of the manifest's mounts [default: the workspace]
    #[arg(long, value_name = "NAME")]
    mount: Option<String>,
    /// The owner that files appear to have [default: the current user]
    #[arg(long)]
    uid: Option<u32>,
    /// The group that files appear to have [default: the current group]
    #[arg(long)]
    gid: Option<u32>,
    /// Keep the FUSE device, and pass its requests on
    #[arg(long)]
    relay: bool,
    /// Relay to the broker at unix:PATH, vsock:PORT or tls:HOST:PORT
    #[arg(long, value_name = "ADDRESS")]
    pub broker: Option<Address>,
    /// The authority that signed the broker's certificate, as PEM
    #[arg(long, value_name = "FILE", requires = "broker")]
    ca: Option<PathBuf>,
    /// How long calls wait for a relay's connection to be back
    #[arg(long, value_name = "SECONDS", default_value_t = 30,
        value_parser = clap::value_parser!(u64).range(PATIENCE.start().as_secs()..=PATIENCE.end().as_secs()))]
    patience: u64,
    /// An existing folder to mount on
    dir: PathBuf,
}

pub fn read_token(file: &Path) -> Result<String, MountError> {
    File::open(file)
        .and_then(|opened| io::read_to_string(opened.take(MAX_TOKEN_FILE_BYTES)))
        .and_then(|text| match text.len() as u64 {
            MAX_TOKEN_FILE_BYTES => Err(io::Error::other("a token has at most 4 MiB")),
            _ => Ok(text),
        })
        .map_err(|cause| MountError::TokenFile { file: file.into(), cause })
}

impl MountArgs {
    /// Mounts, waits for a signal, an unmount or the end of the task's access, and unmounts.
    /// `attach_socket` is used unless the arguments name a broker.
    pub fn run(&self, attach_socket: &Path) -> Result<(), MountError> {
        let at = self.dir.canonicalize().map_err(|cause| MountError::Mount { at: self.dir.clone(), cause })?;
        let user = Owner { uid: rustix::process::getuid().as_raw(), gid: rustix::process::getgid().as_raw() };
        let owner = Owner { uid: self.uid.unwrap_or(user.uid), gid: self.gid.unwrap_or(user.gid) };
        let request = request_for(&read_token(&self.token_file)?, self.mount.as_deref().unwrap_or(""), owner);
        let outcome = match self.broker.clone().or(self.relay.then(|| Address::Unix(attach_socket.into()))) {
            Some(address) => {
                let may_be_near = matches!(address, Address::Unix(_));
                let dialer = Dialer::new(address, self.ca.as_deref())?;
                let mut relay = Relay::open(dialer, request, Duration::from_secs(self.patience))?;
                let store = may_be_near.then(|| PathBuf::from(&relay.store));
                let (device, signalled) = mount(&at, store, user).inspect_err(|_| relay.abandon())?;
                relay.carry(device, &signalled)
            }
            None => {
                let attachment = Attachment::send(attach_socket, request)?;
                let (device, signalled) = mount(&at, Some(attachment.accepted()?), user)?;
                attachment.hand_over(device).and_then(|()| wait(&attachment, &signalled))
            }
        };
        match outcome {
            Err(MountError::Unmounted) => Ok(()),
            outcome => unmount(&at).and(outcome),
        }
    }
}

/// Also returns a socket that turns readable at a signal to stop.
fn mount(at: &Path, store: Option<PathBuf>, user: Owner) -> Result<(Device, UnixStream), MountError> {
    // The broker would end up reading its own mount, and wait for itself.
    if let Some(store) = store.filter(|store| at.starts_with(store) || store.starts_with(at)) {
        return Err(MountError::OverStore { at: at.into(), store });
    }
    let (signalled, signaller) = UnixStream::pair()?;
    for signal in [SIGTERM, SIGINT, SIGHUP] {
        signal_hook::low_level::pipe::register(signal, signaller.try_clone()?)?;
    }
    Ok((Device::mount_as_user(at, user)?, signalled))
}

fn wait(attachment: &Attachment, signalled: &UnixStream) -> Result<(), MountError> {
    loop {
        let mut waits = [PollFd::new(signalled, PollFlags::IN), PollFd::new(attachment, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut waits, None)).map_err(io::Error::from)?;
        if !waits[0].revents().is_empty() {
            return Ok(());
        }
        // The mount stays through a lapse. Its processes are not this one's to stop.
        attachment.next_news()?;
    }
}
