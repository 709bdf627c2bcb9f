//! The addresses at which clients on other kernels reach the broker.

use std::io;
use std::net::TcpListener;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use leasefs_proto::cryptography;
use leasefs_proto::relay::{Address, Wire};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::version::TLS13;
use rustls::{ServerConfig, ServerConnection};
use serde::Deserialize;
use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::error::{Doing, Error, Result};

const ANY_CID: u32 = u32::MAX;

/// The config's `[relay]`. Paths are relative to the state folder.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    listen: Vec<String>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

impl Settings {
    pub fn is_listening(&self) -> bool {
        !self.listen.is_empty()
    }
}

/// Those who connect to one address.
pub struct Guests {
    /// A listening socket of any family, in a type that the runtime can wait on.
    listener: UnixStream,
    tls: Option<Arc<ServerConfig>>,
}

impl Guests {
    pub async fn next(&self) -> io::Result<Wire> {
        let (socket, _) = self.listener.async_io(Interest::READABLE, || SockRef::from(&self.listener).accept()).await?;
        let tls = self.tls.clone().map(ServerConnection::new).transpose().map_err(io::Error::other)?;
        Wire::new(socket, tls.map(Into::into))
    }
}

pub fn listen(settings: &Settings, state: &Path) -> Result<Vec<Guests>> {
    let open = |text: &String| {
        let address =
            text.parse().map_err(|advice| Error::Invalid(format!("[relay] cannot listen on {text:?}: {advice}")))?;
        let tls = matches!(address, Address::Tls { .. }).then(|| identity(settings, state)).transpose()?;
        let listener = bind(&address, state)
            .and_then(|socket| socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket.into())));
        Ok(Guests { listener: listener.doing(|| format!("listen on {address} for relays"))?, tls })
    };
    settings.listen.iter().map(open).collect()
}

fn identity(settings: &Settings, state: &Path) -> Result<Arc<ServerConfig>> {
    let Some((certificate, key)) = settings.certificate.as_ref().zip(settings.key.as_ref()) else {
        return Err(Error::Invalid("a tls: address in [relay] needs `certificate` and `key`, two PEM files".into()));
    };
    let reading = |file: &PathBuf| format!("read {}, which [relay] names", state.join(file).display());
    let chain = CertificateDer::pem_file_iter(state.join(certificate))
        .and_then(Iterator::collect)
        .doing(|| reading(certificate))?;
    let key = PrivateKeyDer::from_pem_file(state.join(key)).doing(|| reading(key))?;
    let builder = ServerConfig::builder_with_provider(cryptography().into()).with_protocol_versions(&[&TLS13]);
    let config = builder.and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    config.map(Arc::new).doing(|| "use the certificate and the key in [relay]".into())
}

fn bind(address: &Address, state: &Path) -> io::Result<Socket> {
    match address {
        Address::Unix(path) => {
            let path = state.join(path);
            if path.symlink_metadata().is_ok_and(|found| !found.file_type().is_socket()) {
                return Err(io::Error::other("a file that is no socket exists there; choose another path"));
            }
            let listener = leasefs_proto::socket::bind(&path)?;
            // A token guards it.
            std::fs::set_permissions(path, PermissionsExt::from_mode(0o666)).map(|()| listener.into())
        }
        Address::Vsock { port } => {
            let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
            socket.bind(&SockAddr::vsock(ANY_CID, *port)).and_then(|()| socket.listen(128)).map(|()| socket)
        }
        Address::Tls { host, port } => {
            let listener = TcpListener::bind((host.as_str(), *port))?;
            tracing::info!("relays on {}", listener.local_addr()?);
            Ok(listener.into())
        }
    }
}
