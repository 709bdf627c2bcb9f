//! A header that the proxy adds for some hosts. No sandbox holds its value.

use http::{HeaderName, HeaderValue};
use leasefs_schema::network::{Destination, HostRule};
use serde::Deserialize;

/// A shorter one would be masked where it only happens to occur.
const MIN_SECRET_BYTES: usize = 8;

/// It holds a secret, so it has no `Debug`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Described {
    pub hosts: Vec<String>,
    pub header: Option<String>,
    pub value: String,
    pub variable: Option<String>,
}

#[derive(Deserialize)]
#[serde(try_from = "Described")]
pub struct Credential {
    hosts: Vec<HostRule>,
    pub header: HeaderName,
    pub value: HeaderValue,
    /// It holds a placeholder in the sandbox.
    pub variable: Option<String>,
}

impl TryFrom<Described> for Credential {
    type Error = String;

    fn try_from(Described { hosts, header, value, variable }: Described) -> Result<Self, String> {
        if hosts.is_empty() || hosts.iter().any(|host| host.contains(['*', ' '])) {
            return Err("a credential's `hosts` must name each host, without wildcards or methods".into());
        }
        let header =
            header.as_deref().unwrap_or("authorization").parse().map_err(|_| "`header` is no header's name")?;
        let mut value: HeaderValue = value.trim().parse().map_err(|_| "a credential's `value` must be one line")?;
        value.set_sensitive(true);
        let credential = Self {
            hosts: hosts.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?,
            header,
            value,
            variable,
        };
        if credential.secret().len() < MIN_SECRET_BYTES {
            return Err(format!(
                "a credential's `value` must end in a secret of at least {MIN_SECRET_BYTES} characters"
            ));
        }
        Ok(credential)
    }
}

impl Credential {
    pub fn is_for(&self, to: &Destination) -> bool {
        self.hosts.iter().any(|host| host.names(to))
    }

    /// The value without a scheme such as `Bearer`.
    pub fn secret(&self) -> &[u8] {
        self.value.as_bytes().rsplit(|&byte| byte == b' ').next().unwrap_or_default()
    }
}
