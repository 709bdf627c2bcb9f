//! The broker's optional `config.toml`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use leasefs_schema::units::Period;
use serde::Deserialize;

use crate::disk::if_present;
use crate::error::{Doing, Error, Result};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    /// How long a broker that was started on demand waits, with no mount and no request, to exit.
    pub idle_exit: Period,
    /// How long audit records are kept.
    pub keep_audit: Period,
    /// How long an open waits for a person before it is refused.
    pub ask_timeout: Period,
    /// A program and its arguments, which gets each change set before it is committed.
    pub check: Vec<String>,
    pub check_timeout: Period,
    /// Where Prometheus can scrape.
    pub metrics: Option<SocketAddr>,
    pub tcp: Option<Tcp>,
}

/// The API on the network, for orchestrators. Files are PEM, relative to the state folder.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tcp {
    pub listen: SocketAddr,
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Only a client with a certificate from this authority is served.
    pub client_ca: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        let minutes = |minutes: u64| Period(Duration::from_secs(minutes * 60));
        Self {
            idle_exit: minutes(10),
            keep_audit: minutes(90 * 24 * 60),
            ask_timeout: minutes(5),
            check: Vec::new(),
            check_timeout: minutes(1),
            metrics: None,
            tcp: None,
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let action = || format!("read {}", path.display());
        let text = if_present(std::fs::read_to_string(path)).doing(action)?.unwrap_or_default();
        let config: Self = toml::from_str(&text).doing(action)?;
        if config.metrics.is_some_and(|address| !address.ip().is_loopback()) {
            let path = path.display();
            return Err(Error::Invalid(format!(
                "{path}: `metrics` is plain HTTP, so it must be on loopback\nUse 127.0.0.1."
            )));
        }
        Ok(config)
    }
}
