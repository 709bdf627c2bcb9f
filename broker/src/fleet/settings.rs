//! The config's `[fleet]`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use leasefs_schema::TaskName;
use leasefs_schema::units::Period;
use serde::Deserialize;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::error::{Doing, Result};
use crate::store::settings::server_url;

const LEASES: std::ops::RangeInclusive<Duration> = Duration::from_secs(3)..=Duration::from_secs(300);

/// Files are PEM, relative to the state folder.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    etcd: Vec<String>,
    /// Keeps apart the fleets that share an etcd.
    name: Option<TaskName>,
    host: Option<TaskName>,
    /// How long the broker's tasks keep their access after it last reached etcd.
    lease: Option<Period>,
    ca: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

impl Settings {
    pub fn check(&self) -> Result<(), String> {
        for url in &self.etcd {
            if server_url("etcd", url, &["https", "http"])?.scheme() == "https" && self.ca.is_none() {
                return Err("an etcd over HTTPS needs `ca`, the authority that signed its certificate".into());
            }
        }
        let problems = [
            (self.etcd.is_empty(), "`etcd` needs the URL of at least one member"),
            (self.certificate.is_some() != self.key.is_some(), "`certificate` and `key` go together"),
            (!LEASES.contains(&self.lease()), "`lease` must be from 3s to 5m"),
        ];
        problems.iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, problem)| Err((*problem).into()))
    }

    /// etcd counts whole seconds.
    pub fn lease(&self) -> Duration {
        Duration::from_secs(self.lease.map_or(10, |lease| lease.0.as_secs()))
    }

    pub(super) fn prefix(&self) -> String {
        format!("/leasefs/{}/", self.name.as_ref().map_or("default", TaskName::as_str))
    }

    pub(super) fn host(&self) -> String {
        self.host
            .as_ref()
            .map_or_else(|| rustix::system::uname().nodename().to_string_lossy().into(), ToString::to_string)
    }

    pub(super) fn endpoints(&self, state: &Path) -> Result<Vec<Endpoint>> {
        let read = |file: &Option<PathBuf>| {
            let read =
                |path: PathBuf| std::fs::read(&path).doing(|| format!("read {}, which [fleet] names", path.display()));
            file.as_ref().map(|file| read(state.join(file))).transpose()
        };
        let mut tls = ClientTlsConfig::new().ca_certificates(read(&self.ca)?.map(Certificate::from_pem));
        if let Some((certificate, key)) = read(&self.certificate)?.zip(read(&self.key)?) {
            tls = tls.identity(Identity::from_pem(certificate, key));
        }
        let endpoint = |url: &String| {
            let endpoint = Endpoint::from_shared(url.clone())?;
            if endpoint.uri().scheme_str() == Some("https") { endpoint.tls_config(tls.clone()) } else { Ok(endpoint) }
        };
        self.etcd
            .iter()
            .map(endpoint)
            .collect::<Result<_, _>>()
            .doing(|| "use the URLs and certificates in [fleet]".into())
    }
}
