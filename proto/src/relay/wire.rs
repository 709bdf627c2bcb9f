//! One connection, with or without TLS, that never blocks.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::time::Instant;

use prost::Message;
use rustix::event::{PollFd, PollFlags};
use socket2::Socket;

/// A greeting holds a token, and so a manifest.
const MAX_GREETING_BYTES: usize = 5 << 20;

pub struct Wire {
    socket: BufReader<Socket>,
    tls: Option<rustls::Connection>,
}

/// 0 in place of an error that only says to wait.
fn for_now(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        result => result,
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.socket.get_ref().as_fd()
    }
}

impl Wire {
    pub fn new(socket: Socket, tls: Option<rustls::Connection>) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        if tls.is_some() {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(Self { socket: BufReader::with_capacity(64 << 10, socket), tls })
    }

    /// Returns 0 if nothing has come. Only then does [`Wire::readiness`] tell when more has.
    pub(super) fn receive(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return for_now(self.socket.read(bytes)) };
        loop {
            let len = for_now(tls.reader().read(bytes))?;
            if len > 0 || for_now(tls.read_tls(&mut self.socket))? == 0 {
                return Ok(len);
            }
            tls.process_new_packets().map_err(io::Error::other)?;
        }
    }

    /// Returns how many of the bytes it took. It also sends on what it took earlier.
    pub(super) fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else {
            return if bytes.is_empty() { Ok(0) } else { for_now(self.socket.get_mut().write(bytes)) };
        };
        let len = tls.writer().write(bytes)?;
        while tls.wants_write() && for_now(tls.write_tls(self.socket.get_mut()))? > 0 {}
        Ok(len)
    }

    fn holds_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    pub(super) fn readiness(&self, has_more_to_send: bool) -> PollFd<'_> {
        let output = if has_more_to_send || self.holds_unsent() { PollFlags::OUT } else { PollFlags::empty() };
        PollFd::new(self, PollFlags::IN | output)
    }

    fn wait(&self, has_more_to_send: bool, deadline: Instant) -> io::Result<()> {
        let left = deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
        let left = left.try_into().map_err(io::Error::other)?;
        Ok(rustix::io::retry_on_intr(|| rustix::event::poll(&mut [self.readiness(has_more_to_send)], Some(&left)))
            .map(drop)?)
    }

    /// Sends a message of the attach protocol.
    pub fn say(&mut self, message: &impl Message, deadline: Instant) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.is_handshaking()) {
            match tls.complete_io(&mut self.socket.get_ref()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.wait(false, deadline)?,
                result => drop(result?),
            }
        }
        let frame = crate::socket::framed(&message.encode_to_vec());
        let mut rest = &frame[..];
        loop {
            rest = &rest[self.send(rest)?..];
            if rest.is_empty() && !self.holds_unsent() {
                return Ok(());
            }
            self.wait(true, deadline)?;
        }
    }

    /// Receives a message of the attach protocol.
    pub fn hear<M: Message + Default>(&mut self, deadline: Instant) -> io::Result<M> {
        let mut length = [0; 4];
        self.fill(&mut length, deadline)?;
        let length = Some(u32::from_le_bytes(length) as usize).filter(|&length| length <= MAX_GREETING_BYTES);
        let mut payload = vec![0; length.ok_or_else(|| io::Error::other("that is no leasefs relay"))?];
        self.fill(&mut payload, deadline)?;
        Ok(M::decode(payload.as_slice())?)
    }

    fn fill(&mut self, mut bytes: &mut [u8], deadline: Instant) -> io::Result<()> {
        while !bytes.is_empty() {
            let len = self.receive(bytes)?;
            bytes = &mut bytes[len..];
            if len == 0 {
                self.send(&[])?;
                self.wait(false, deadline)?;
            }
        }
        Ok(())
    }
}
