//! The monitor's part of the broker's config.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use globset::{Glob, GlobBuilder, GlobMatcher, GlobSet};
use leasefs_schema::TaskName;
use leasefs_schema::units::Period;
use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Trigger {
    Read,
    ReadWithNetwork,
    ReadByTwoWorkflows,
    Refusal,
    Deletion,
    SystemCall,
    Program,
    Report,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Response {
    Record,
    Refuse,
    DropNetwork,
    ReadOnly,
    Freeze,
    Quarantine,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub name: String,
    pub when: Trigger,
    pub label: Option<String>,
    pub matches: Option<Wildcard>,
    pub count: Option<NonZeroUsize>,
    pub within: Option<Period>,
    pub then: Response,
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Wildcard(pub GlobMatcher);

impl TryFrom<String> for Wildcard {
    type Error = globset::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Glob::new(&text).map(|glob| Self(glob.compile_matcher()))
    }
}

/// The host paths that carry a label.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Paths {
    pub patterns: Vec<String>,
    pub matcher: GlobSet,
}

impl TryFrom<Vec<String>> for Paths {
    type Error = String;

    fn try_from(patterns: Vec<String>) -> Result<Self, String> {
        let mut matcher = GlobSet::builder();
        let patterns: Vec<_> = patterns.iter().map(|pattern| real(pattern)).collect::<Result<_, _>>()?;
        for text in patterns.iter().flat_map(|pattern| [pattern.clone(), format!("{pattern}/**")]) {
            let glob = GlobBuilder::new(&text).literal_separator(true).case_insensitive(true).build();
            matcher.add(glob.map_err(|error| error.to_string())?);
        }
        Ok(Self { patterns, matcher: matcher.build().map_err(|error| error.to_string())? })
    }
}

/// Stores are known by their real paths, so a pattern that led through a symlink would match nothing.
fn real(pattern: &str) -> Result<String, String> {
    let pattern = pattern.trim_end_matches('/');
    if pattern.starts_with("**/") || pattern.contains("://") {
        return Ok(pattern.into());
    }
    let in_home = pattern.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    let path: PathBuf = in_home.as_deref().unwrap_or(Path::new(pattern)).components().collect();
    if !path.is_absolute() {
        return Err(format!("{pattern:?} must start with /, ~/, **/ or a store's URL"));
    }
    let found = path.ancestors().find_map(|above| Some((above.canonicalize().ok()?, path.strip_prefix(above).ok()?)));
    let escaped = found.map(|(above, rest)| Path::new(&globset::escape(&above.to_string_lossy())).join(rest));
    Ok(escaped.unwrap_or_else(|| path.clone()).to_string_lossy().trim_end_matches('/').into())
}

impl Rule {
    pub fn check(&self, labels: &BTreeMap<TaskName, Paths>) -> Result<(), &'static str> {
        let is_read = matches!(self.when, Trigger::Read | Trigger::ReadWithNetwork | Trigger::ReadByTwoWorkflows);
        let has_window = !is_read || self.when == Trigger::ReadByTwoWorkflows;
        Err(match &self.label {
            None if is_read => "it needs a `label`",
            Some(_) if !is_read => "`label` is only for the triggers that start with `read`",
            Some(label) if labels.keys().all(|known| known.as_str() != label) => "its `label` is not in [labels]",
            _ if is_read && (self.matches.is_some() || self.count.is_some()) => "a read takes no `matches` or `count`",
            _ if self.within.is_some() && !has_window => "this trigger takes no `within`",
            _ => return Ok(()),
        })
    }
}

impl Response {
    pub fn name(self) -> &'static str {
        ["record", "refuse", "drop-network", "read-only", "freeze", "quarantine"][self as usize]
    }

    pub fn lets_it_happen(self) -> bool {
        matches!(self, Self::Record | Self::DropNetwork)
    }
}
