//! Where a task may connect to.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU16;
use std::sync::LazyLock;

use ipnet::IpNet;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use crate::units::Size;

const WEB_PORTS: [u16; 2] = [80, 443];
const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
const MAX_ENTRIES: usize = 1000;
/// Loopback, private, link-local, shared, reserved and multicast ranges, tunnels that embed them,
/// and the one cloud service address that lies outside them.
const NOT_PUBLIC: &str = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 \
    192.0.0.0/24 192.0.2.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
    ::/3 2001::/23 2001:db8::/32 2002::/16 4000::/2 8000::/1";

/// What the task may reach, through the broker's proxy. The default is nothing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Network {
    /// Hosts, such as "pypi.org", "*.example.com:8443" or "GET,HEAD example.org". Ports default to 80 and 443.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub allow: BTreeSet<HostRule>,
    /// The credentials that the broker may add to the task's requests, by name.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub credentials: BTreeSet<String>,
    /// Ports of the host's loopback that also show on the sandbox's.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub connect: BTreeSet<NonZeroU16>,
    /// Ports of the sandbox's loopback that also show on the host's.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub publish: BTreeSet<NonZeroU16>,
    /// How much it may send and receive, in all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<Size>,
    /// What a person took from a sub-agent. The broker sets it; one from 0.3.0 or earlier has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    pub withdrawn: Option<Box<Network>>,
}

/// A host and a port. The host is a name in lower case, or an address in its usual form.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Destination {
    host: String,
    pub port: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostRule {
    /// As in a destination, or "*", or "*." and a name.
    host: String,
    port: Option<u16>,
    /// Empty: anything, also what is not HTTP.
    methods: Vec<String>,
}

fn plain_host(text: &str) -> Option<String> {
    if let Ok(address) = text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
        return Some(address.to_canonical().to_string());
    }
    let name = text.trim_suffix('.').to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    (name.len() < 254 && name.split('.').all(is_label)).then_some(name)
}

fn bracketed(host: &str) -> Cow<'_, str> {
    if host.contains(':') { format!("[{host}]").into() } else { host.into() }
}

impl Destination {
    pub fn new(host: &str, port: u16) -> Option<Self> {
        plain_host(host).map(|host| Self { host, port })
    }

    pub fn host(&self) -> &str {
        &self.host
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", bracketed(&self.host), self.port)
    }
}

impl HostRule {
    fn covers_host(&self, host: &str) -> bool {
        self.host.strip_prefix('*').map_or(self.host == host, |ending| host.ends_with(ending))
    }

    fn has_port(&self, port: u16) -> bool {
        self.port.map_or(WEB_PORTS.contains(&port), |own| own == port)
    }

    pub fn names(&self, to: &Destination) -> bool {
        self.covers_host(&to.host) && self.has_port(to.port)
    }

    /// Withdrawing a host with no port takes all of its ports.
    fn is_taken_by(&self, gone: &Self) -> bool {
        gone.covers_host(&self.host) && gone.port.is_none_or(|port| self.has_port(port))
    }

    fn gives_back(&self, gone: &Self) -> bool {
        self.covers_host(&gone.host) && gone.port.is_none_or(|port| self.has_port(port))
    }

    pub fn is_wildcard(&self) -> bool {
        self.host.starts_with('*')
    }
}

impl TryFrom<String> for HostRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut words: Vec<_> = text.split([' ', ',']).filter(|word| !word.is_empty()).collect();
        let place = words.pop().unwrap_or_default().trim_end_matches('/');
        let methods: Vec<_> = words.iter().map(|word| word.to_ascii_uppercase()).collect();
        if !methods.iter().all(|method| METHODS.contains(&method.as_str())) {
            return Err(format!(
                "{text:?} is not one host; only HTTP methods may come before it, as in \"GET,HEAD pypi.org\""
            ));
        }
        let schemes = [("https://", 443), ("http://", 80)];
        let known = schemes.into_iter().find_map(|(scheme, port)| Some((place.strip_prefix(scheme)?, Some(port))));
        let (place, usual_port) = known.unwrap_or((place, None));
        if place.contains('/') {
            return Err(format!("{text:?} has a path or a range, which cannot be enforced; name one host"));
        }
        let unreadable =
            || format!("{text:?} is no host; write NAME, *.NAME or an address, in ASCII, with :PORT if need be");
        let (host, port) = match place.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse::<NonZeroU16>().map_err(|_| unreadable())?.get())),
            None => (place, usual_port),
        };
        let host = match host.strip_prefix("*.") {
            Some(name) => plain_host(name).filter(|name| !name.contains(':')).map(|name| format!("*.{name}")),
            None if host == "*" => Some(host.into()),
            // As 0.3.0 stored a wildcard before an IPv6 address. It names nothing.
            None if host.starts_with("[*.") => {
                plain_host(&host[3..]).filter(|name| name.contains(':')).map(|name| format!("*.{name}"))
            }
            None => plain_host(host),
        };
        Ok(Self { host: host.ok_or_else(unreadable)?, port, methods })
    }
}

impl From<HostRule> for String {
    fn from(HostRule { host, port, methods }: HostRule) -> Self {
        let port = port.map(|port| format!(":{port}")).unwrap_or_default();
        format!("{} {}{port}", methods.join(","), bracketed(&host)).trim_start().into()
    }
}

impl JsonSchema for HostRule {
    fn schema_name() -> Cow<'static, str> {
        "Host".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

pub fn is_public(address: IpAddr) -> bool {
    let address = match address.to_canonical() {
        // NAT64 leads to the address in its last four bytes.
        IpAddr::V6(six) if six.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(six.to_bits() as u32).into()
        }
        address => address,
    };
    static RANGES: LazyLock<Vec<IpNet>> =
        LazyLock::new(|| NOT_PUBLIC.split(' ').map(|range| range.parse().expect("it is a range")).collect());
    !RANGES.iter().any(|range| range.contains(&address))
}

impl Network {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Whether anything can leave the sandbox.
    pub fn is_open(&self) -> bool {
        !(self.allow.is_empty() && self.connect.is_empty() && self.publish.is_empty())
    }

    pub fn names(&self, to: &Destination) -> bool {
        self.allow.iter().any(|rule| rule.names(to))
    }

    /// With no `method`, whether anything at all may be sent.
    pub fn allows(&self, to: &Destination, method: Option<&str>) -> bool {
        let has_method =
            |rule: &HostRule| rule.methods.is_empty() || rule.methods.iter().any(|own| Some(own.as_str()) == method);
        self.allow.iter().any(|rule| rule.names(to) && has_method(rule))
    }

    /// Whether the address that `to` resolved to is named literally, as one that is not public must be.
    pub fn names_address(&self, to: &Destination, address: IpAddr) -> bool {
        let is_named = |to: &Destination| self.allow.iter().any(|rule| !rule.is_wildcard() && rule.names(to));
        is_named(&Destination { host: address.to_canonical().to_string(), port: to.port })
            || to.host == "localhost" && address.is_loopback() && is_named(to)
    }

    pub fn check(&self) -> Result<(), String> {
        if self.allow.len() + self.credentials.len() + self.connect.len() + self.publish.len() > MAX_ENTRIES {
            return Err(format!("a network is limited to {MAX_ENTRIES} entries; use wildcards"));
        }
        let both = self.connect.intersection(&self.publish).next();
        both.map_or(Ok(()), |port| Err(format!("port {port} cannot be both connected and published; drop one")))
    }

    pub fn add(&mut self, more: Self) -> Result<(), String> {
        if let Some(withdrawn) = &mut self.withdrawn {
            // Allowing a part of what was withdrawn leaves the rest so.
            let rest = &withdrawn.allow - &more.allow;
            withdrawn.leave_out(&more);
            withdrawn.allow = rest;
        }
        self.extend(more);
        self.check()
    }

    fn extend(&mut self, more: Self) {
        self.allow.extend(more.allow);
        self.credentials.extend(more.credentials);
        self.connect.extend(more.connect);
        self.publish.extend(more.publish);
    }

    fn meets(&self, rule: &HostRule) -> bool {
        self.allow.iter().any(|gone| rule.is_taken_by(gone) || rule.gives_back(gone))
    }

    /// Drops every entry that has anything in common with one of `other`.
    fn leave_out(&mut self, other: &Self) {
        self.allow.retain(|rule| !other.meets(rule));
        self.credentials.retain(|name| !other.credentials.contains(name));
        self.connect.retain(|port| !other.connect.contains(port));
        self.publish.retain(|port| !other.publish.contains(port));
    }

    /// For a sub-agent that had the network `earlier`.
    pub fn keep_withdrawn(&mut self, earlier: &Self) {
        let withdrawn = earlier.withdrawn.clone().unwrap_or_default();
        self.leave_out(&withdrawn);
        self.withdrawn = Some(withdrawn);
    }

    /// For a sub-agent with no rules of its own.
    pub fn follow(&mut self, parent: &Self) {
        let earlier = std::mem::replace(self, Self { publish: self.publish.clone(), ..parent.clone() });
        self.keep_withdrawn(&earlier);
        // These can only have been allowed since.
        let is_own = |rule: &HostRule| earlier.withdrawn.iter().any(|withdrawn| withdrawn.meets(rule));
        self.allow.extend(earlier.allow.iter().filter(|rule| is_own(rule)).cloned());
    }

    /// Fails where it would seem to have taken away what stays allowed.
    pub fn withdraw(&mut self, less: &Self) -> Result<(), String> {
        for gone in &less.allow {
            let before = self.allow.len();
            self.allow.retain(|rule| !rule.is_taken_by(gone));
            let name = String::from(gone.clone());
            if let Some(wider) = self.allow.iter().find(|rule| rule.gives_back(gone)) {
                return Err(format!("{name} would stay allowed by {}; withdraw that", String::from(wider.clone())));
            }
            if self.allow.len() == before {
                return Err(format!("no rule allows {name}; `leasefs show` lists the task's network"));
            }
        }
        let is_known = less.credentials.iter().all(|name| self.credentials.remove(name))
            && less.connect.iter().all(|port| self.connect.remove(port))
            && less.publish.iter().all(|port| self.publish.remove(port));
        if is_known {
            self.withdrawn.iter_mut().for_each(|withdrawn| withdrawn.extend(less.clone()));
            Ok(())
        } else {
            Err("the task has no such port or credential; `leasefs show` lists its network".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network(rules: &[&str]) -> Network {
        Network { allow: rules.iter().map(|rule| rule.to_string().try_into().unwrap()).collect(), ..Network::default() }
    }

    #[test]
    fn a_rule_names_exactly_its_hosts_ports_and_methods() {
        let rules = network(&[
            "PyPI.org.",
            "*.files.org",
            "https://secure.org/",
            "git.org:22",
            "[::1]:8080",
            "get, head ro.org",
            "[*.::2]",
        ]);
        let cases = [
            ("pypi.org", 443, None, true),
            ("PYPI.ORG.", 80, None, true),
            ("pypi.org", 22, None, false),
            ("a.pypi.org", 443, None, false),
            ("pypi.org.evil.org", 443, None, false),
            ("a.b.files.org", 443, None, true),
            ("files.org", 443, None, false),
            ("evilfiles.org", 443, None, false),
            ("secure.org", 80, None, false),
            ("git.org", 22, None, true),
            ("git.org", 443, None, false),
            ("[0:0::1]", 8080, None, true),
            ("::2", 443, None, false),
            ("ro.org", 443, Some("HEAD"), true),
            ("ro.org", 443, Some("POST"), false),
            ("ro.org", 443, None, false),
        ];
        for (host, port, method, expected) in cases {
            assert_eq!(
                rules.allows(&Destination::new(host, port).unwrap(), method),
                expected,
                "{host}:{port} {method:?}"
            );
        }
        assert!(rules.allow.iter().all(|rule| HostRule::try_from(String::from(rule.clone())).as_ref() == Ok(rule)));
        for text in [
            "",
            "a.org/path",
            "10.0.0.0/8",
            "a.org, b.org",
            "a*.org",
            "a.org:0",
            "a.org:x",
            "u@a.org",
            "b\u{fc}.org",
            "*.::1",
            "*.[::1]:80",
        ] {
            assert!(HostRule::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    #[test]
    fn allowing_part_of_what_was_withdrawn_from_a_sub_agent_gives_back_that_part() {
        let parent = network(&["*.a.org"]);
        let mut own = Network { withdrawn: Some(Box::default()), ..parent.clone() };
        own.withdraw(&parent).and_then(|()| own.add(network(&["docs.a.org"]))).unwrap();
        own.follow(&parent);
        assert_eq!(own.allow, network(&["docs.a.org"]).allow);
    }

    #[test]
    fn an_address_that_is_not_public_needs_its_literal_name() {
        let closed = "0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 172.31.0.1 192.168.0.1 \
            224.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe 2002:7f00:1:: fd00:ec2::254 fe80::1 ff02::1";
        let wild = network(&["*"]);
        for address in closed.split(' ').map(|text| text.parse::<IpAddr>().unwrap()) {
            let to = Destination::new(&address.to_string(), 80).unwrap();
            assert!(!is_public(address) && !wild.names_address(&to, address), "{address}");
            assert!(network(&[&to.to_string()]).names_address(&to, address), "{address}");
        }
        for text in ["1.1.1.1", "172.32.0.1", "::ffff:8.8.8.8", "64:ff9b::808:808", "2606:4700::1"] {
            assert!(is_public(text.parse().unwrap()), "{text}");
        }
        let (name, loopback) = (Destination::new("a.org", 80).unwrap(), Ipv4Addr::LOCALHOST.into());
        assert!(!network(&["a.org", "localhost", "127.0.0.1:81"]).names_address(&name, loopback));
    }
}
