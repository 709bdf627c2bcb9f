//! Bounds the clients of one address that have shown no token yet. Each costs a thread, and may make
//! the broker hold a token of the largest size.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;

const MAX_STRANGERS: usize = 128;
/// After this, the oldest gives way to a new one. So idle connections cannot keep a relay from resuming.
const GRACE: Duration = Duration::from_millis(250);

/// A client's place, until it is dropped.
pub struct Stranger(#[expect(dead_code, reason = "it is only held")] Arc<OwnedFd>);

#[derive(Default)]
pub struct Strangers(VecDeque<(Weak<OwnedFd>, Instant)>);

impl Strangers {
    pub async fn let_in(&mut self, client: impl AsFd) -> io::Result<Stranger> {
        self.0.retain(|(socket, _)| socket.strong_count() > 0);
        if self.0.len() >= MAX_STRANGERS
            && let Some((oldest, since)) = self.0.pop_front()
        {
            tokio::time::sleep_until(since + GRACE).await;
            oldest.upgrade().map(|socket| rustix::net::shutdown(socket, rustix::net::Shutdown::Both));
        }
        let socket = Arc::new(client.as_fd().try_clone_to_owned()?);
        self.0.push_back((Arc::downgrade(&socket), Instant::now()));
        Ok(Stranger(socket))
    }
}
