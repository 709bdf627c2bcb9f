//! The broker's optional `config.toml`.

use std::path::Path;
use std::time::Duration;

use leasefs_schema::units::Period;
use serde::Deserialize;

use crate::disk::if_present;
use crate::error::{Doing, Result};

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
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let action = || format!("read {}", path.display());
        toml::from_str(&if_present(std::fs::read_to_string(path)).doing(action)?.unwrap_or_default()).doing(action)
    }
}
