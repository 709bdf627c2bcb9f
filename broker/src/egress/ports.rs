//! Listens for one sandbox, inside it or on the host's loopback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinHandle;

use super::inside::Inside;
use super::pass::{Metered, Pass, splice};
use super::permit::{Permit, Port, Purpose};
use super::proxy;
use crate::error::{Doing, Result};

const PAUSE: Duration = Duration::from_millis(20);
/// The task's last sandbox may still be letting go of a port.
const BIND_TRIES: usize = 10;

async fn socket(inside: Option<&Inside>, address: IpAddr) -> io::Result<TcpSocket> {
    match (inside, address) {
        (Some(inside), _) => inside.socket(address.is_ipv6()).await,
        (None, IpAddr::V4(_)) => TcpSocket::new_v4(),
        (None, IpAddr::V6(_)) => TcpSocket::new_v6(),
    }
}

async fn listen(inside: Option<&Inside>, port: u16) -> io::Result<TcpListener> {
    let mut tries = 0;
    loop {
        tries += 1;
        let socket = socket(inside, Ipv4Addr::LOCALHOST.into()).await?;
        socket.set_reuseaddr(true)?;
        match socket.bind((Ipv4Addr::LOCALHOST, port).into()).and_then(|()| socket.listen(1024)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries < BIND_TRIES => {
                tokio::time::sleep(PAUSE).await
            }
            listener => return listener,
        }
    }
}

/// A server on `localhost` may have either address.
async fn connect(inside: Option<&Inside>, port: u16) -> io::Result<TcpStream> {
    let at = async |address: IpAddr| socket(inside, address).await?.connect((address, port).into()).await;
    match at(Ipv4Addr::LOCALHOST.into()).await {
        Ok(stream) => Ok(stream),
        Err(_) => at(Ipv6Addr::LOCALHOST.into()).await,
    }
}

pub async fn open(port: Port, permit: &Arc<Permit>, inside: &Arc<Inside>) -> Result<JoinHandle<()>> {
    let is_published = matches!(port, Port::Publish(_));
    let listener = listen((!is_published).then_some(inside), port.number()).await;
    let listener = listener
        .doing(|| format!("listen on {port} {}", if is_published { "of the host" } else { "in the sandbox" }))?;
    let (permit, inside) = (permit.clone(), inside.clone());
    Ok(tokio::spawn(async move {
        loop {
            let Ok((client, _)) = listener.accept().await else {
                tokio::time::sleep(PAUSE).await;
                continue;
            };
            let Ok(slot) = permit.connections.clone().acquire_owned().await else { return };
            let (pass, inside) = (Pass::new(permit.clone(), slot), inside.clone());
            // Without it, the connection is only slower.
            client.set_nodelay(true).ok();
            let mut client = Metered(client, pass.clone());
            if port == Port::Proxy {
                pass.spawn(proxy::serve(client));
                continue;
            }
            let (action, place) = (if is_published { "publish" } else { "connect" }, port.to_string());
            match pass.begin(Purpose::Port(port), &place).and_then(|()| permit.record(action, &place, "")) {
                Err(reason) => permit.refuse(action, &place, &reason),
                Ok(()) => pass.spawn(async move {
                    let mut server = connect(is_published.then_some(&inside), port.number()).await?;
                    server.set_nodelay(true)?;
                    splice(&mut client, &mut server).await
                }),
            }
        }
    }))
}
