//! Connects to a broker, and asks it to begin or to resume a relay.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use leasefs_proto::cryptography;
use leasefs_proto::relay::{Address, Wire};
use leasefs_proto::v1::attach_event::Event;
use leasefs_proto::v1::{Accepted, AttachEvent, AttachRequest};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::version::TLS13;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::MountError;
use crate::attachment::unless_last;

/// A guest's name for its host.
const HOST_CID: u32 = 2;

pub struct Dialer {
    pub address: Address,
    tls: Option<Arc<ClientConfig>>,
}

fn trusting(authority: &Path) -> Result<ClientConfig, Box<dyn std::error::Error>> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_file_iter(authority)? {
        roots.add(certificate?)?;
    }
    if roots.is_empty() {
        return Err("it holds no PEM certificate".into());
    }
    Ok(ClientConfig::builder_with_provider(cryptography().into())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

impl Dialer {
    pub fn new(address: Address, authority: Option<&Path>) -> Result<Self, MountError> {
        let tls = match (&address, authority) {
            (Address::Tls { .. }, None) => return Err(MountError::NoAuthority),
            (Address::Tls { .. }, Some(file)) => Some(Arc::new(
                trusting(file)
                    .map_err(|cause| MountError::Authority { file: file.into(), cause: cause.to_string() })?,
            )),
            _ => None,
        };
        Ok(Self { address, tls })
    }

    fn connect(&self, limit: Duration) -> io::Result<Wire> {
        match &self.address {
            Address::Unix(path) => Wire::new(leasefs_proto::socket::connect(path)?.into(), None),
            Address::Vsock { port } => {
                let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
                socket.connect_timeout(&SockAddr::vsock(HOST_CID, *port), limit)?;
                Wire::new(socket, None)
            }
            Address::Tls { host, port } => {
                let mut stream = Err(io::ErrorKind::NotFound.into());
                for address in (host.as_str(), *port).to_socket_addrs()? {
                    stream = stream.or_else(|_| TcpStream::connect_timeout(&address, limit));
                }
                let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
                let config = self.tls.clone().expect("an address with TLS comes with an authority");
                Wire::new(stream?.into(), Some(ClientConnection::new(config, name).map_err(io::Error::other)?.into()))
            }
        }
    }

    pub fn ask(&self, request: &AttachRequest, limit: Duration) -> Result<(Wire, Accepted), MountError> {
        let greet = || -> io::Result<_> {
            let (mut wire, deadline) = (self.connect(limit)?, Instant::now() + limit);
            wire.say(request, deadline)?;
            wire.hear::<AttachEvent>(deadline).map(|answer| (wire, answer))
        };
        let unreachable = |cause| MountError::Unreachable { address: self.address.to_string(), cause };
        let (wire, answer) = greet().map_err(unreachable)?;
        match unless_last(answer)? {
            Event::Accepted(accepted) => Ok((wire, accepted)),
            _ => Err(unreachable(io::ErrorKind::InvalidData.into())),
        }
    }
}
