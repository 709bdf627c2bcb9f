//! The line to the sandbox's init, which makes sockets and says what its walls stopped.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use leasefs_proto::socket;
use leasefs_proto::v1::attach_event::Event;
use leasefs_proto::v1::{AttachEvent, Done, SandboxEvent, WantSocket};
use prost::Message;
use tokio::net::TcpSocket;
use tokio::sync::{Mutex, mpsc};

use super::permit::Permit;

const ANSWER_TIME: Duration = Duration::from_secs(10);

pub struct Inside {
    line: UnixStream,
    made: mpsc::Sender<Option<OwnedFd>>,
    awaited: Mutex<mpsc::Receiver<Option<OwnedFd>>>,
}

impl Inside {
    pub fn new(client: &UnixStream) -> io::Result<Self> {
        let (made, awaited) = mpsc::channel(1);
        client.set_read_timeout(None)?;
        Ok(Self { line: client.try_clone()?, made, awaited: awaited.into() })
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
                _ => self.made.try_send(frame.descriptors.pop()).map_err(|_| io::ErrorKind::InvalidData)?,
            }
        }
    }

    /// A socket whose loopback is the sandbox's.
    pub async fn socket(&self, ipv6: bool) -> io::Result<TcpSocket> {
        let mut awaited = self.awaited.lock().await;
        // It was for a caller that has been cut off since.
        awaited.try_recv().ok();
        self.say(Event::WantSocket(WantSocket { ipv6 }))?;
        let made = tokio::time::timeout(ANSWER_TIME, awaited.recv()).await?.flatten();
        let stream = std::net::TcpStream::from(made.ok_or(io::ErrorKind::AddrNotAvailable)?);
        stream.set_nonblocking(true).map(|()| TcpSocket::from_std_stream(stream))
    }
}
