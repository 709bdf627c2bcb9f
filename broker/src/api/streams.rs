//! Lets blocking code write a streamed answer, at the pace of its reader.

use std::io::{self, BufWriter, Write};

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status};

use super::call::Call;
use crate::error::Result;

const CHUNK_BYTES: usize = 256 << 10;

pub type Stream<T> = ReceiverStream<Result<T, Status>>;

pub struct Sink<T>(mpsc::Sender<Result<T, Status>>);

pub fn serve<I: Send + 'static, T: Send + 'static>(
    call: Call,
    request: I,
    handle: fn(&Call, I, &Sink<T>) -> Result<()>,
) -> Response<Stream<T>> {
    let (sender, receiver) = mpsc::channel(4);
    tokio::task::spawn_blocking(move || {
        let sink = Sink(sender);
        let outcome = handle(&call, request, &sink);
        if let Err(status) = call.conclude(if sink.is_closed() { Ok(()) } else { outcome }) {
            sink.0.blocking_send(Err(status)).ok();
        }
    });
    Response::new(ReceiverStream::new(receiver))
}

impl<T> Sink<T> {
    pub fn send(&self, message: T) -> io::Result<()> {
        self.0.blocking_send(Ok(message)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Sends what is written to it in chunks.
    pub fn writer(&self, wrap: fn(Vec<u8>) -> T) -> impl Write {
        BufWriter::with_capacity(CHUNK_BYTES, Chunks(self, wrap))
    }
}

struct Chunks<'a, T>(&'a Sink<T>, fn(Vec<u8>) -> T);

impl<T> Write for Chunks<'_, T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.0.send(self.1(chunk.into())).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
