//! A mount that lasts as long as the process that made it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::device::unmount;
use crate::{Attachment, Device, MountError, Owner};

/// More than any token, so that a wrong file is refused without being read to its end.
const MAX_TOKEN_FILE_BYTES: u64 = 5 << 20;

#[derive(clap::Args)]
pub struct MountArgs {
    /// The file that holds the task's token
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
    /// An existing folder to mount on
    dir: PathBuf,
}

pub fn read_token(file: &Path) -> Result<String, MountError> {
    File::open(file)
        .and_then(|opened| io::read_to_string(opened.take(MAX_TOKEN_FILE_BYTES)))
        .map_err(|cause| MountError::TokenFile { file: file.into(), cause })
}

impl MountArgs {
    /// Mounts, waits for a signal, an unmount or the end of the task's access, and unmounts.
    pub fn run(&self, attach_socket: &Path) -> Result<(), MountError> {
        let at = self.dir.canonicalize().map_err(|cause| MountError::Mount { at: self.dir.clone(), cause })?;
        let user = Owner { uid: rustix::process::getuid().as_raw(), gid: rustix::process::getgid().as_raw() };
        let owner = Owner { uid: self.uid.unwrap_or(user.uid), gid: self.gid.unwrap_or(user.gid) };
        let token = read_token(&self.token_file)?;
        let attachment = Attachment::request(attach_socket, &token, self.mount.as_deref().unwrap_or(""), owner)?;
        let store = attachment.accepted()?;
        // The broker would end up reading its own mount, and wait for itself.
        if at.starts_with(&store) || store.starts_with(&at) {
            return Err(MountError::OverStore { at, store });
        }

        let (signalled, signaller) = UnixStream::pair()?;
        for signal in [SIGTERM, SIGINT, SIGHUP] {
            signal_hook::low_level::pipe::register(signal, signaller.try_clone()?)?;
        }
        let device = Device::mount_as_user(&at, user)?;
        let outcome = attachment.hand_over(device).and_then(|()| {
            loop {
                let mut waits = [PollFd::new(&signalled, PollFlags::IN), PollFd::new(&attachment, PollFlags::IN)];
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut waits, None)).map_err(io::Error::from)?;
                if !waits[0].revents().is_empty() {
                    return Ok(());
                }
                // The mount stays through a lapse. Its processes are not this one's to stop.
                attachment.next_news()?;
            }
        });
        match outcome {
            Err(MountError::Unmounted) => Ok(()),
            outcome => unmount(&at).and(outcome),
        }
    }
}
