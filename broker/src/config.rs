//! The broker's optional `config.toml`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use leasefs_schema::TaskName;
use leasefs_schema::units::{Period, Size};
use serde::Deserialize;

use crate::credential::Credential;
use crate::disk::if_present;
use crate::error::{Doing, Error, Result};
use crate::monitor::rules::{Paths, Rule};
use crate::store::named::EPHEMERAL;
use crate::store::settings::Settings;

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
    pub fleet: Option<crate::fleet::Settings>,
    pub relay: crate::relay::Settings,
    pub stores: BTreeMap<String, Settings>,
    /// How much of remote files is kept on the disk.
    pub cache_bytes: Size,
    pub credentials: BTreeMap<String, Arc<Credential>>,
    pub labels: BTreeMap<TaskName, Paths>,
    #[serde(rename = "rule")]
    pub rules: Vec<Rule>,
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
            fleet: None,
            relay: Default::default(),
            stores: BTreeMap::new(),
            cache_bytes: Size(4 << 30),
            credentials: BTreeMap::new(),
            labels: BTreeMap::new(),
            rules: Vec::new(),
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(path, &read(path)?)
    }

    /// Errors quote no line and no value, since one may be a secret.
    fn parse(path: &Path, text: &str) -> Result<Self> {
        let invalid = |place: String, problem: &str| Error::Invalid(format!("{}{place}: {problem}", path.display()));
        let config: Self = toml::from_str(text).map_err(|error| {
            let line =
                error.span().and_then(|span| text.get(..span.start)).map(|before| before.matches('\n').count() + 1);
            let expected = error
                .message()
                .strip_prefix("invalid type")
                .and_then(|rest| rest.rsplit_once(", "))
                .map(|(_, expected)| expected);
            invalid(line.map(|line| format!(":{line}")).unwrap_or_default(), expected.unwrap_or(error.message()))
        })?;
        if config.metrics.is_some_and(|address| !address.ip().is_loopback()) {
            return Err(invalid(String::new(), "`metrics` is plain HTTP, so it must be on loopback\nUse 127.0.0.1."));
        }
        if config.cache_bytes.0 < 64 << 20 {
            return Err(invalid(String::new(), "`cache_bytes` must be at least 64 MiB"));
        }
        for (name, settings) in &config.stores {
            let is_usable = name.parse::<TaskName>().is_ok() && name != EPHEMERAL;
            let checked = if is_usable {
                settings.address().map(drop)
            } else {
                Err("choose a name of letters, digits, `-` and `_`, but not `ephemeral`".into())
            };
            checked.map_err(|problem| invalid(format!(", store {name:?}"), &problem))?;
        }
        config
            .fleet
            .iter()
            .try_for_each(|fleet| fleet.check())
            .map_err(|problem| invalid(", [fleet]".into(), &problem))?;
        for rule in &config.rules {
            rule.check(&config.labels).map_err(|problem| invalid(format!(", rule {:?}", rule.name), problem))?;
        }
        Ok(config)
    }

    /// Appends to the file, so that its comments stay.
    pub fn add_store(path: &Path, name: &str, settings: &Settings) -> Result<()> {
        static EDITING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let (_editing, text) = (EDITING.lock(), read(path)?);
        if Self::parse(path, &text)?.stores.contains_key(name) {
            return Err(Error::Precondition(format!(
                "there is a store {name} already\nChange or remove it in {}.",
                path.display()
            )));
        }
        let writing = || format!("write {}", path.display());
        let table =
            toml::to_string(&BTreeMap::from([("stores", BTreeMap::from([(name, settings)]))])).doing(writing)?;
        let text = format!("{text}{}{table}", if text.is_empty() { "" } else { "\n" });
        Self::parse(path, &text)?;
        crate::disk::replace_durably(&path.canonicalize().unwrap_or(path.into()), text.as_bytes()).doing(writing)
    }
}

fn read(path: &Path) -> Result<String> {
    Ok(if_present(std::fs::read_to_string(path)).doing(|| format!("read {}", path.display()))?.unwrap_or_default())
}
