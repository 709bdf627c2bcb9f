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
}

impl Default for Config {
    fn default() -> Self {
        Self {
            idle_exit: Period(Duration::from_secs(10 * 60)),
            keep_audit: Period(Duration::from_secs(90 * 24 * 60 * 60)),
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let action = || format!("read {}", path.display());
        toml::from_str(&if_present(std::fs::read_to_string(path)).doing(action)?.unwrap_or_default()).doing(action)
    }
}
