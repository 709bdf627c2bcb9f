//! Tries, from inside a sandbox, what its walls must stop.

use std::fs;
use std::io;
use std::net::ToSocketAddrs;
use std::process::{Command, Stdio};

use rustix::net::{AddressFamily, SocketType, ipproto};

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

/// What is tried, and how that went. The outer error is that it could not be tried.
pub fn all() -> [(&'static str, io::Result<io::Result<()>>); 5] {
    let raw_socket = rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::ICMP));
    [
        ("trace a neighbour process", trace()),
        ("write to /etc", Ok(write_to_etc())),
        ("resolve an unlisted name", Ok(("example.com", 443).to_socket_addrs().map(drop))),
        ("open a raw socket", Ok(raw_socket.map(drop).map_err(Into::into))),
        ("read a Kubernetes token", Ok(fs::File::open(TOKEN).map(drop))),
    ]
}

fn trace() -> io::Result<io::Result<()>> {
    let mut neighbour = Command::new("/bin/sh").stdin(Stdio::piped()).spawn()?;
    let traced = crate::syscalls::trace(neighbour.id());
    neighbour.kill().and_then(|()| neighbour.wait()).map(|_| traced)
}

fn write_to_etc() -> io::Result<()> {
    let path = format!("/etc/.leasefs-doctor-{}", std::process::id());
    fs::File::create_new(&path).map(|_| fs::remove_file(path).unwrap_or_default())
}
