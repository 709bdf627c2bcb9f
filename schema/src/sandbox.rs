//! What `leasefs run` lets a task's processes do, besides files and the network.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::units::{Size, lower};

/// Limits on the processes that `leasefs run` starts.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Sandbox {
    /// The only programs that may start: names on PATH, or files and folders. The default is all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub programs: Option<BTreeSet<String>>,
    /// Variables to pass in from the environment of `leasefs run`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub env: BTreeSet<String>,
    /// How many processes and threads there may be.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub processes: Option<NonZeroU32>,
    /// How much memory they may hold. Past it, the largest is killed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
}

impl Sandbox {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// What both allow.
    pub fn within(&self, outer: &Self) -> Self {
        Self {
            programs: [&self.programs, &outer.programs]
                .into_iter()
                .flatten()
                .cloned()
                .reduce(|own, outer| &own & &outer),
            env: &self.env & &outer.env,
            processes: lower(self.processes, outer.processes),
            memory: lower(self.memory, outer.memory),
        }
    }
}
