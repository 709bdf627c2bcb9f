//! Passes TCP connections on to a port of this host, and cuts them when a test says so.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub struct Tap {
    pub port: u16,
    /// `None` while it lets nothing through.
    open: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Tap {
    pub fn to(server: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let tap = Self { port: listener.local_addr().unwrap().port(), open: Arc::new(Mutex::new(Some(Vec::new()))) };
        let open = Arc::downgrade(&tap.open);
        std::thread::spawn(move || {
            for (client, open) in listener.incoming().flatten().map_while(|client| Some((client, open.upgrade()?))) {
                let mut open = open.lock().unwrap();
                let (Some(open), Ok(server)) = (open.as_mut(), TcpStream::connect(("127.0.0.1", server))) else {
                    continue;
                };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    std::thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
                }
                open.extend([client, server]);
            }
        });
        tap
    }

    /// Ends every connection. With `for_good`, it refuses new ones until the next call.
    pub fn cut(&self, for_good: bool) {
        let earlier = std::mem::replace(&mut *self.open.lock().unwrap(), (!for_good).then(Vec::new));
        earlier.into_iter().flatten().for_each(|end| _ = end.shutdown(Shutdown::Both));
    }
}
