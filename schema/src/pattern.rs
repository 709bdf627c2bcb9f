//! One entry of a rule list.

use globset::{Glob, GlobBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::path::MAX_PATH_BYTES;

/// A glob anchored at the mount's root. A folder's name covers what is under it, and a leading
/// `!` makes an exception within the list.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Pattern(String);

pub(crate) enum Segment {
    /// `**`: any number of names, or none.
    AnyDepth,
    Literal(String),
    Wildcard(Glob),
}

impl Segment {
    pub(crate) fn parse(text: &str) -> Result<Self, globset::Error> {
        if text == "**" {
            Ok(Self::AnyDepth)
        } else if text.contains(['*', '?', '[', '{', '\\']) {
            GlobBuilder::new(text).backslash_escape(true).build().map(Self::Wildcard)
        } else {
            Ok(Self::Literal(text.to_owned()))
        }
    }
}

impl Pattern {
    pub fn everything() -> Self {
        Self("**".into())
    }

    /// The pattern that names exactly this path.
    pub fn literal(path: &str) -> Result<Self, String> {
        format!("./{}", globset::escape(path)).try_into()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn is_exception(&self) -> bool {
        self.0.starts_with('!')
    }

    fn body(&self) -> &str {
        self.0.strip_prefix('!').unwrap_or(&self.0)
    }

    /// Whether it is a bare name, which `hide` matches at any depth. As in a `.gitignore`, a
    /// trailing slash does not count.
    pub(crate) fn is_bare(&self) -> bool {
        !self.body().trim_end_matches('/').contains('/')
    }

    pub(crate) fn is_literal(&self) -> bool {
        self.segments().all(|text| matches!(Segment::parse(text), Ok(Segment::Literal(_))))
    }

    pub(crate) fn segments(&self) -> impl Iterator<Item = &str> {
        self.body().split('/').filter(|segment| !matches!(*segment, "" | "."))
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.len() > MAX_PATH_BYTES {
            return Err(format!("a pattern is limited to {MAX_PATH_BYTES} bytes"));
        }
        let pattern = Self(text);
        let body = pattern.body();
        let escapes_a_letter = |pair: &[u8]| pair[0] == b'\\' && (pair[1].is_ascii_alphanumeric() || pair[1] == b'.');
        let problem = if body.is_empty() {
            "is empty; write \"**\" for everything".into()
        } else if body.trim() != body {
            "starts or ends with a space; remove it, or write it as `[ ]`".into()
        } else if body.starts_with('/') || body.starts_with("~/") {
            "is not relative to the mount's root; start it with a name or with `./`".into()
        } else if pattern.segments().any(|segment| segment == "..") {
            "leaves the mount with `..`; add a [[mount]] for that folder".into()
        } else if body.as_bytes().windows(2).any(escapes_a_letter) {
            "has a backslash; separate folders with `/`".into()
        } else if pattern.segments().any(|segment| segment != "**" && segment.contains("**")) {
            "has `**` inside a name; write `**/*.rs` for any depth, or `*.rs` for one".into()
        } else if let Some(error) = pattern.segments().find_map(|text| Segment::parse(text).err()) {
            format!("is not a valid glob within one name: {}", error.kind())
        } else {
            return Ok(pattern);
        };
        Err(format!("the pattern {:?} {problem}", pattern.0))
    }
}
