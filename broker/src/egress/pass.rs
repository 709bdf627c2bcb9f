//! One connection's leave to go on, which is asked for again with each chunk.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use super::permit::{Permit, Purpose};

/// How soon a connection that is silent is closed after a cut.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Pass {
    pub permit: Arc<Permit>,
    /// With its place. `None` while only the broker itself is being talked to.
    purpose: Mutex<Option<(Purpose, String)>>,
    _slot: OwnedSemaphorePermit,
}

impl Pass {
    pub fn new(permit: Arc<Permit>, slot: OwnedSemaphorePermit) -> Arc<Self> {
        Arc::new(Self { permit, purpose: None.into(), _slot: slot })
    }

    /// From here on the connection lasts only while `purpose` is allowed.
    pub fn begin(&self, purpose: Purpose, place: &str) -> Result<(), String> {
        let mut current = self.purpose.lock();
        *current = None;
        self.permit.check(&purpose).map(|()| *current = Some((purpose, place.into())))
    }

    fn check(&self) -> io::Result<()> {
        let Some((purpose, place)) = &*self.purpose.lock() else { return Ok(()) };
        self.permit.check(purpose).map_err(|reason| {
            self.permit.refuse("go on with", place, &reason);
            io::ErrorKind::PermissionDenied.into()
        })
    }

    /// Runs `work` until it is done or the connection is cut. Either peer may break it off, which is no fault.
    pub fn spawn<T>(self: &Arc<Self>, work: impl Future<Output = T> + Send + 'static) {
        let pass = self.clone();
        tokio::spawn(async move {
            let cut = async {
                while pass.check().is_ok() {
                    tokio::time::sleep(LOOK_INTERVAL).await;
                }
            };
            tokio::select! { _ = work => {}, () = cut => {} }
        });
    }
}

/// The sandbox's end of a connection.
pub struct Metered(pub TcpStream, pub Arc<Pass>);

impl AsyncRead for Metered {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(context, buffer))?;
        if self.1.purpose.lock().is_some() {
            self.1.permit.charge(buffer.filled().len() - before);
        }
        Poll::Ready(self.1.check().inspect_err(|_| buffer.set_filled(before)))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.1.check()?;
        let written = ready!(Pin::new(&mut self.0).poll_write(context, bytes))?;
        if self.1.purpose.lock().is_some() {
            self.1.permit.charge(written);
        }
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

pub async fn splice(
    a: &mut (impl AsyncRead + AsyncWrite + Unpin),
    b: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<()> {
    tokio::io::copy_bidirectional_with_sizes(a, b, 64 << 10, 64 << 10).await.map(drop)
}
