//! Stands between the broker and a store's server, and spoils the requests that a test picks.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mishap {
    None,
    Status(u16),
    /// Never answers.
    Silence,
    /// The server never gets the request.
    CutBefore,
    /// The server gets it, and the client only half of the answer.
    CutAfter,
    FlippedByte,
    DroppedConditions,
}

/// It gets each request's number and first line.
type Plan = Box<dyn FnMut(usize, &str) -> Mishap + Send>;

pub struct Spoiler {
    pub port: u16,
    state: Arc<Mutex<(Plan, Vec<String>)>>,
}

impl Spoiler {
    pub fn to(server: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let spoiler = Self {
            port: listener.local_addr().unwrap().port(),
            state: Arc::new(Mutex::new((Box::new(|_, _| Mishap::None), Vec::new()))),
        };
        let state = Arc::downgrade(&spoiler.state);
        std::thread::spawn(move || {
            for (client, state) in listener.incoming().flatten().map_while(|client| Some((client, state.upgrade()?))) {
                std::thread::spawn(move || pass_on(client, server, &state));
            }
        });
        spoiler
    }

    /// Starts the count afresh. Returns the requests since the last plan.
    pub fn plan(&self, plan: impl FnMut(usize, &str) -> Mishap + Send + 'static) -> Vec<String> {
        std::mem::replace(&mut *self.state.lock().unwrap(), (Box::new(plan), Vec::new())).1
    }

    pub fn heal(&self) -> Vec<String> {
        self.plan(|_, _| Mishap::None)
    }
}

fn pass_on(mut client: TcpStream, server: u16, state: &Mutex<(Plan, Vec<String>)>) -> io::Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    let mut head: Vec<String> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let mishap = {
        let (plan, seen) = &mut *state.lock().unwrap();
        seen.push(head.first().ok_or(io::ErrorKind::UnexpectedEof)?.clone());
        plan(seen.len() - 1, &head[0])
    };
    let is_condition = |line: &String| line.to_lowercase().starts_with("if-");
    match mishap {
        // As AWS does, it repeats the credentials in its error.
        Mishap::Status(status) => {
            let body = format!("<Error><Code>Planned</Code><Message>{}</Message></Error>", head.join(" "));
            return write!(
                client,
                "HTTP/1.1 {status} Planned\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
                body.len()
            );
        }
        Mishap::Silence => return reader.read_to_end(&mut body).map(drop),
        Mishap::CutBefore => return Ok(()),
        // They are signed, so it answers as a server that ignores them would.
        Mishap::DroppedConditions if head.iter().any(is_condition) => {
            return client
                .write_all(b"HTTP/1.1 200 OK\r\nETag: \"1\"\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        }
        _ => {}
    }
    head.push("Connection: close\r\n\r\n".into());
    let (mut upstream, mut answer) = (TcpStream::connect(("127.0.0.1", server))?, Vec::new());
    upstream.write_all(&[head.join("\r\n").as_bytes(), &body].concat())?;
    upstream.read_to_end(&mut answer)?;
    match mishap {
        Mishap::CutAfter => answer.truncate(answer.len() / 2),
        Mishap::FlippedByte => *answer.last_mut().unwrap() ^= 1,
        _ => {}
    }
    client.write_all(&answer)
}
