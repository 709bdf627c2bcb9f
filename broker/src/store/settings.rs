//! One `[stores.NAME]` table of the broker's config.

use std::time::Duration;

use leasefs_schema::units::Period;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// It holds secrets, so it has no `Debug`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub url: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub profile: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
    pub session_token: Option<String>,
    pub instance_identity: Option<bool>,
    pub anonymous: Option<bool>,
    pub username: Option<String>,
    pub password: Option<String>,
    /// How long a server may be silent.
    pub timeout: Option<Period>,
}

pub enum Address {
    /// The prefix is empty or ends with a slash.
    Bucket { bucket: String, prefix: String },
    /// As git takes it.
    Repository(String),
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain(name)) => name == "localhost",
        None => false,
    }
}

/// Errors never quote the URL, which may hold a password.
pub fn server_url(key: &str, text: &str, schemes: &[&str]) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| schemes.contains(&url.scheme()));
    let url = url.ok_or_else(|| format!("`{key}` is no URL of these kinds: {}", schemes.join(", ")))?;
    if url.password().is_some() || url.query().is_some() || (!url.username().is_empty() && url.scheme() != "ssh") {
        return Err(format!(
            "`{key}` is shown to tasks, so it cannot hold a user, a password or a query; use the store's other keys"
        ));
    }
    if url.scheme() == "http" && !is_loopback(&url) {
        return Err(format!("`{key}` is plain HTTP, which is for loopback only; use HTTPS"));
    }
    Ok(url)
}

/// `text` as a prefix of keys.
pub fn key_prefix(text: &str) -> Result<String, String> {
    let names = text.split('/').filter(|name| !matches!(*name, "" | "."));
    let prefix: String = names.map(|name| format!("{name}/")).collect();
    object_store::path::Path::parse(&prefix)
        .map(|_| prefix)
        .map_err(|_| "a prefix cannot hold `..` or control characters".into())
}

impl Settings {
    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0)
    }

    /// Also checks that the keys fit together.
    pub fn address(&self) -> Result<Address, String> {
        let for_buckets = [
            &self.endpoint,
            &self.region,
            &self.profile,
            &self.access_key_id,
            &self.secret_access_key,
            &self.session_token,
        ];
        let switches = [self.instance_identity, self.anonymous].map(|switch| switch == Some(true));
        if let Some(rest) = self.url.strip_prefix("s3://") {
            let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            let sources = [self.access_key_id.is_some(), self.profile.is_some(), switches[0], switches[1]];
            self.endpoint.as_ref().map(|endpoint| server_url("endpoint", endpoint, &["https", "http"])).transpose()?;
            return if bucket.is_empty() || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) {
                Err("`url` names no bucket; write s3://BUCKET or s3://BUCKET/PREFIX".into())
            } else if self.username.is_some() || self.password.is_some() {
                Err("a bucket takes `access_key_id` and `secret_access_key`, not `username` and `password`".into())
            } else if self.access_key_id.is_some() != self.secret_access_key.is_some() {
                Err("`access_key_id` and `secret_access_key` go together".into())
            } else if sources.into_iter().filter(|is_set| *is_set).count() > 1 {
                Err("choose one of `access_key_id`, `profile`, `instance_identity` and `anonymous`".into())
            } else {
                Ok(Address::Bucket { bucket: bucket.into(), prefix: key_prefix(prefix)? })
            };
        }
        let url = self
            .url
            .strip_prefix("git+")
            .ok_or("`url` must start with s3://, git+https://, git+ssh:// or git+file://")?;
        server_url("url", url, &["https", "http", "ssh", "file"])?;
        if for_buckets.iter().any(|key| key.is_some()) || switches.contains(&true) {
            return Err("a repository takes only `url`, `username`, `password` and `timeout`".into());
        }
        Ok(Address::Repository(url.into()))
    }
}
