//! Where a broker takes relays.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Address {
    Unix(PathBuf),
    /// From a guest to its host.
    Vsock {
        port: u32,
    },
    /// TCP with TLS.
    Tls {
        host: String,
        port: u16,
    },
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let tls = |rest: &str| {
            let (host, port) = rest.trim_matches('/').rsplit_once(':').filter(|(host, _)| !host.is_empty())?;
            Some(Self::Tls { host: host.trim_matches(['[', ']']).into(), port: port.parse().ok()? })
        };
        let address = match text.trim().split_once(':') {
            Some(("unix", path)) if !path.is_empty() => Some(Self::Unix(path.into())),
            Some(("vsock", port)) => port.parse().ok().map(|port| Self::Vsock { port }),
            Some(("tls", rest)) => tls(rest),
            _ => None,
        };
        address.ok_or("write the address as unix:PATH, vsock:PORT or tls:HOST:PORT")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Vsock { port } => write!(f, "vsock:{port}"),
            Self::Tls { host, port } => write!(f, "tls:{host}:{port}"),
        }
    }
}
