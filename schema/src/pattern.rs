//! One entry of a rule list.

use globset::{Glob, GlobBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::path::{MAX_PATH_BYTES, RelPath};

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
            return Ok(Self::AnyDepth);
        }
        let (mut name, mut chars) = (String::new(), text.chars());
        while let Some(c) = chars.next() {
            let plain = if c == '\\' { chars.next() } else { Some(c).filter(|c| !"*?[{".contains(*c)) };
            let Some(plain) = plain else {
                return GlobBuilder::new(text)
                    .backslash_escape(true)
                    .empty_alternates(true)
                    .build()
                    .map(Self::Wildcard);
            };
            name.push(plain);
        }
        Ok(Self::Literal(name))
    }
}

impl Pattern {
    pub fn everything() -> Self {
        Self("**".into())
    }

    /// The pattern that names exactly this path, in any list.
    pub(crate) fn literal(path: &RelPath) -> Result<Self, String> {
        // The closing slash keeps a space at the name's end from looking like a slip.
        format!("./{}/", Self::escaped(path)?).try_into()
    }

    /// As a person would name the path in a granting list.
    pub fn naming(path: &RelPath) -> Result<Self, String> {
        let plain = Self::try_from(Self::escaped(path)?).ok().filter(|plain| !plain.is_exception());
        plain.map_or_else(|| Self::literal(path), Ok)
    }

    fn escaped(path: &RelPath) -> Result<String, String> {
        let path = str::from_utf8(path.as_bytes())
            .map_err(|_| format!("{path} is not valid UTF-8, so no rule can name it; name its folder"))?;
        Ok(path.chars().flat_map(|c| if "*?[]{}\\".contains(c) { vec!['\\', c] } else { vec![c] }).collect())
    }

    /// Its names up to the first wildcard or backslash.
    pub fn fixed_names(&self) -> impl Iterator<Item = &str> {
        self.segments().take_while(|text| matches!(Segment::parse(text), Ok(Segment::Literal(name)) if name == *text))
    }

    pub(crate) fn as_exception(&self) -> Self {
        Self(format!("!{}", self.body()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_exception(&self) -> bool {
        self.0.starts_with('!')
    }

    fn body(&self) -> &str {
        self.0.trim_prefix('!')
    }

    /// Whether it is a bare name, which `hide` matches at any depth. As in a `.gitignore`, a
    /// trailing slash does not count.
    pub fn is_bare(&self) -> bool {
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
        let mut chars = body.chars();
        let mut has_stray_backslash = false;
        while chars.any(|c| c == '\\') {
            has_stray_backslash |= chars.next().is_none_or(|escaped| escaped.is_alphanumeric() || escaped == '.');
        }
        let problem = if body.is_empty() {
            "is empty; write \"**\" for everything".into()
        } else if body.trim() != body {
            "starts or ends with a space; remove it, or write it as `[ ]`".into()
        } else if body.starts_with('/') || body.starts_with("~/") {
            "is not relative to the mount's root; start it with a name or with `./`".into()
        } else if pattern.segments().any(|segment| segment == "..") {
            "leaves the mount with `..`; add a [[mount]] for that folder".into()
        } else if has_stray_backslash {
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
