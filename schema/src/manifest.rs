//! The manifest's types. Their doc comments become the JSON Schema's descriptions.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::network::Network;
use crate::pattern::Pattern;
use crate::sandbox::Sandbox;
use crate::units::{Period, Pin, Size, lower};

/// The name of a first mount that has no other.
pub const WORKSPACE: &str = "workspace";
/// The name of a task's private home folder. The other mounts that the broker adds start with it
/// too, which no name in a manifest can.
pub const HOME: &str = "~";

/// What one task may see and change, how much, and for how long.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "leasefs manifest")]
pub struct Manifest {
    /// The manifest format.
    #[schemars(range(min = 1, max = 1))]
    pub version: u32,
    /// Who does the work. Shown in listings and receipts.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub agent: String,
    /// A group of tasks that can be renewed and revoked together.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub workflow: String,
    /// What the work is for. Shown in listings and receipts.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub intent: String,
    /// How long the token lasts.
    #[serde(default = "default_expiry")]
    pub expires: Period,
    /// Access lapses unless it is renewed this often. The default is to last until `expires`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease: Option<Period>,
    /// Whether `leasefs run` lends the user's toolchains and package caches.
    #[serde(default = "default_toolchains")]
    pub toolchains: bool,
    /// The first mount is the workspace; more may follow.
    #[serde(rename = "mount")]
    #[schemars(length(min = 1))]
    pub mounts: Vec<Mount>,
    /// Limits on what the task holds, over all its mounts.
    #[serde(default)]
    pub quota: Quota,
    #[serde(default, skip_serializing_if = "Network::is_default")]
    pub network: Network,
    #[serde(default, skip_serializing_if = "Sandbox::is_default")]
    pub sandbox: Sandbox,
}

/// A store, and the rules for the paths in it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    /// Needed on every mount but the first, whose default is "workspace".
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// A folder, relative to where the command runs; a store in the broker's config; or "ephemeral".
    #[serde(default = "default_store")]
    pub store: String,
    /// The name of a store that is no folder, once the broker has put its URL in `store`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(skip)]
    pub remote: String,
    /// Only this folder of a bucket.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub prefix: String,
    /// The branch, tag or commit of a repository to start from. The default is `branch`, else HEAD.
    #[serde(default, rename = "ref", skip_serializing_if = "String::is_empty")]
    pub reference: String,
    /// The one branch of a repository that commits may go to.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub branch: String,
    /// Where the sandbox shows it. The default is a folder's own path, else /workspace or /mnt/NAME.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub at: String,
    /// Visible.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub read: Vec<Pattern>,
    /// The same as `create`, `modify` and `delete` together.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub write: Vec<Pattern>,
    /// New files may be made and committed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub create: Vec<Pattern>,
    /// Existing files may be changed and committed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub modify: Vec<Pattern>,
    /// Existing files may be deleted, and the deletion committed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub delete: Vec<Pattern>,
    /// Writable, never committed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scratch: Vec<Pattern>,
    /// Writable; committing it needs a person's approval.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub review: Vec<Pattern>,
    /// Opening a file here waits for a person. A bare name matches at any depth.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ask: Vec<Pattern>,
    /// Not there for the task, whatever else names it. A bare name matches at any depth.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hide: Vec<Pattern>,
    /// Lifts the `hide` rules that name this path, but none that names something under it.
    /// `leasefs allow` adds to it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unhide: Vec<Pattern>,
    /// As `hide`, but no exception lifts it. `leasefs withdraw` adds to it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withdrawn: Vec<Pattern>,
    /// Files that are served only while they have this content.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pin: BTreeMap<String, Pin>,
    /// Serve git's history even if it holds something that the task may not read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub git_history: bool,
    /// The same mount in each task that this one was delegated from. The broker sets it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(skip)]
    pub within: Vec<Mount>,
}

/// Limits on what a task holds and does, scratch included.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Quota {
    /// The total length of the files that the task has made or changed.
    pub bytes: Size,
    /// How many files, folders and links it has made or changed.
    pub files: u64,
    /// The length that no file may grow past.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file_bytes: Option<Size>,
    /// How much it may read from its stores, in all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_bytes: Option<Size>,
    /// How many of its stores' files it may delete or move away, in all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletions: Option<u64>,
    /// How much it may commit without approval, in all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub committed_bytes: Option<Size>,
    /// Operations beyond this rate wait their turn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operations_per_second: Option<NonZeroU32>,
}

impl Quota {
    /// The lower of each limit.
    pub fn within(self, outer: Self) -> Self {
        Self {
            bytes: self.bytes.min(outer.bytes),
            files: self.files.min(outer.files),
            file_bytes: lower(self.file_bytes, outer.file_bytes),
            read_bytes: lower(self.read_bytes, outer.read_bytes),
            deletions: lower(self.deletions, outer.deletions),
            committed_bytes: lower(self.committed_bytes, outer.committed_bytes),
            operations_per_second: lower(self.operations_per_second, outer.operations_per_second),
        }
    }
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            bytes: Size(64 << 30),
            files: 2_000_000,
            file_bytes: None,
            read_bytes: None,
            deletions: None,
            committed_bytes: None,
            operations_per_second: None,
        }
    }
}

fn default_expiry() -> Period {
    Period(Duration::from_hours(24))
}

pub(crate) fn default_store() -> String {
    ".".into()
}

fn default_toolchains() -> bool {
    true
}

impl Manifest {
    /// What a task gets when nobody names a manifest: all of one folder.
    pub fn for_folder(folder: String) -> Self {
        let everything = vec![Pattern::everything()];
        let workspace = Mount { store: folder, read: everything.clone(), write: everything, ..Mount::default() };
        Self {
            version: 1,
            agent: String::new(),
            workflow: String::new(),
            intent: String::new(),
            lease: None,
            expires: default_expiry(),
            toolchains: default_toolchains(),
            mounts: vec![workspace],
            quota: Quota::default(),
            network: Network::default(),
            sandbox: Sandbox::default(),
        }
    }

    /// The mounts that its author named. The workspace is the first.
    pub fn authored_mounts(&self) -> impl Iterator<Item = &Mount> {
        self.mounts.iter().filter(|mount| !mount.is_implicit())
    }

    pub fn to_toml(&self) -> Result<String, String> {
        toml::to_string(self).map_err(|error| error.to_string())
    }

    pub fn json_schema() -> String {
        let schema = schemars::schema_for!(Manifest);
        serde_json::to_string_pretty(&schema).expect("a schema is JSON") + "\n"
    }
}

impl Mount {
    /// Whether the broker added it. Nothing in such a mount is ever committed.
    pub fn is_implicit(&self) -> bool {
        self.name.starts_with(HOME)
    }

    /// Its own rules, then those of the tasks that it was delegated from.
    pub fn layers(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.within)
    }

    pub fn lists(&self) -> [(&'static str, &[Pattern]); 11] {
        [
            ("read", &self.read),
            ("write", &self.write),
            ("create", &self.create),
            ("modify", &self.modify),
            ("delete", &self.delete),
            ("scratch", &self.scratch),
            ("review", &self.review),
            ("hide", &self.hide),
            ("withdrawn", &self.withdrawn),
            ("ask", &self.ask),
            ("unhide", &self.unhide),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_matches_the_types() {
        let published = include_str!("../manifest.schema.json");
        let fix = "cargo run -p leasefs-schema --example json-schema > schema/manifest.schema.json";
        assert!(published == Manifest::json_schema(), "the schema is out of date; run: {fix}");
    }
}
