//! The line to the sandbox's init, which makes sockets and says what its walls stopped.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use leasefs_proto::socket;
use leasefs_proto::v1::attach_event::Event;
use leasefs_proto::v1::{AttachEvent, Done, SandboxEvent, WantSocket};
use parking_lot::Mutex;
use prost::Message;
use tokio::net::TcpSocket;
use tokio::sync::oneshot;

use super::permit::Permit;

const ANSWER_TIME: Duration = Duration::from_secs(10);

pub struct Inside {
    line: UnixStream,
    /// Who has asked for a socket, in the order of the answers.
    awaiting: Mutex<VecDeque<oneshot::Sender<Option<OwnedFd>>>>,
}

impl Inside {
    pub fn new(client: &UnixStream) -> io::Result<Self> {
        client.set_read_timeout(None)?;
        Ok(Self { line: client.try_clone()?, awaiting: Mutex::default() })
    }

    fn say(&self, event: Event) -> io::Result<()> {
        socket::send(&self.line, &AttachEvent { event: Some(event) }.encode_to_vec(), &[])
    }

    pub fn say_done(&self) -> io::Result<()> {
        self.say(Event::Done(Done {}))
    }

    /// Returns when the sandbox has hung up.
    pub fn listen(&self, permit: &Permit) -> io::Result<()> {
        loop {
            let Some(mut frame) = socket::receive(&self.line)? else { return Ok(()) };
            match SandboxEvent::decode(frame.payload.as_slice())? {
                SandboxEvent { stopped: Some(stopped), pid } => {
                    permit.note_stopped(&stopped, pid);
                    self.say_done()?;
                }
                _ => {
                    let asker = self.awaiting.lock().pop_front().ok_or(io::ErrorKind::InvalidData)?;
                    // It may have been cut off since.
                    asker.send(frame.descriptors.pop()).ok();
                }
            }
        }
    }

    /// A socket whose loopback is the sandbox's.
    pub async fn socket(&self, ipv6: bool) -> io::Result<TcpSocket> {
        let (asker, answer) = oneshot::channel();
        // All askers are on one thread, so none comes between these two.
        self.awaiting.lock().push_back(asker);
        self.say(Event::WantSocket(WantSocket { ipv6 }))?;
        let made = tokio::time::timeout(ANSWER_TIME, answer).await?.ok().flatten();
        let stream = std::net::TcpStream::from(made.ok_or(io::ErrorKind::AddrNotAvailable)?);
        stream.set_nonblocking(true).map(|()| TcpSocket::from_std_stream(stream))
    }
}
