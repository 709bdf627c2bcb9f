//! Names and paths that were checked where they entered.

use std::borrow::Borrow;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::text::quote_path;

pub const MAX_NAME_BYTES: usize = 255;
/// The longest path below a mount's root, so that one system call can reach it on the host.
pub const MAX_PATH_BYTES: usize = 4095;
const MAX_TASK_NAME_BYTES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum PathError {
    #[error("a name cannot be empty, `.` or `..`, or hold `/` or a NUL byte")]
    Invalid,
    #[error("a name is limited to {MAX_NAME_BYTES} bytes, and a path to {MAX_PATH_BYTES}")]
    TooLong,
}

/// One path component: any bytes that Linux accepts in a file name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>")]
pub struct Name(Arc<[u8]>);

impl Name {
    pub fn new(bytes: &[u8]) -> Result<Self, PathError> {
        check_name(bytes)?;
        Ok(Self(bytes.into()))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

fn check_name(bytes: &[u8]) -> Result<(), PathError> {
    if matches!(bytes, b"" | b"." | b"..") || bytes.contains(&b'/') || bytes.contains(&0) {
        Err(PathError::Invalid)
    } else if bytes.len() > MAX_NAME_BYTES {
        Err(PathError::TooLong)
    } else {
        Ok(())
    }
}

impl TryFrom<Vec<u8>> for Name {
    type Error = PathError;

    fn try_from(bytes: Vec<u8>) -> Result<Self, PathError> {
        Self::new(&bytes)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&quote_path(&self.0))
    }
}

/// Names joined by `/`, below a mount's root. The root is the empty path.
///
/// Paths sort by their bytes, as in git, so a folder comes before everything in it.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>")]
pub struct RelPath(Box<[u8]>);

impl RelPath {
    pub fn root() -> Self {
        Self::default()
    }

    pub fn new(bytes: &[u8]) -> Result<Self, PathError> {
        if bytes.len() > MAX_PATH_BYTES {
            return Err(PathError::TooLong);
        }
        if !bytes.is_empty() {
            bytes.split(|&byte| byte == b'/').try_for_each(check_name)?;
        }
        Ok(Self(bytes.into()))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    pub fn join(&self, name: &Name) -> Result<Self, PathError> {
        self.join_checked(name.as_bytes())
    }

    pub fn join_path(&self, below: &RelPath) -> Result<Self, PathError> {
        self.join_checked(below.as_bytes())
    }

    fn join_checked(&self, below: &[u8]) -> Result<Self, PathError> {
        let separator: &[u8] = if self.is_root() || below.is_empty() { b"" } else { b"/" };
        if self.0.len() + separator.len() + below.len() > MAX_PATH_BYTES {
            return Err(PathError::TooLong);
        }
        Ok(Self([&self.0, separator, below].concat().into()))
    }

    /// This path as the host names it, in the store at `root`.
    pub fn under(&self, root: impl AsRef<Path>) -> PathBuf {
        root.as_ref().join(OsStr::from_bytes(&self.0))
    }

    pub fn components(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
    }

    /// The last component; empty for the root.
    pub fn file_name(&self) -> &[u8] {
        self.components().next_back().unwrap_or_default()
    }

    pub fn parent(&self) -> Option<Self> {
        let end = self.0.iter().rposition(|&byte| byte == b'/').unwrap_or(0);
        (!self.is_root()).then(|| Self(self.0[..end].into()))
    }

    /// The folders above this path, nearest first, ending with the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(self.parent(), Self::parent)
    }

    /// Whether this path is `folder` or lies under it.
    pub fn starts_with(&self, folder: &RelPath) -> bool {
        self.rest_below(folder).is_some()
    }

    pub fn strip_prefix(&self, folder: &RelPath) -> Option<Self> {
        self.rest_below(folder).map(|rest| Self(rest.into()))
    }

    fn rest_below(&self, folder: &RelPath) -> Option<&[u8]> {
        let rest = self.0.strip_prefix(&*folder.0)?;
        if folder.is_root() || rest.is_empty() { Some(rest) } else { rest.strip_prefix(b"/") }
    }
}

impl From<&Name> for RelPath {
    fn from(name: &Name) -> Self {
        Self(name.as_bytes().into())
    }
}

impl Borrow<[u8]> for RelPath {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl TryFrom<Vec<u8>> for RelPath {
    type Error = PathError;

    fn try_from(bytes: Vec<u8>) -> Result<Self, PathError> {
        Self::new(&bytes)
    }
}

impl fmt::Display for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_root() { f.write_str(".") } else { f.write_str(&quote_path(&self.0)) }
    }
}

impl fmt::Debug for RelPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A task's name: safe in a file name, a git ref, a shell command and a terminal.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TaskName(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} cannot be a name: use up to {MAX_TASK_NAME_BYTES} letters, digits, `-`, `_` and single \
     dots, starting with a letter or digit and not ending in `.lock`"
)]
pub struct BadName(String);

/// The rule for the names of tasks and mounts.
pub(crate) fn check_label(name: &str) -> Result<(), BadName> {
    let valid = name.len() <= MAX_TASK_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && !name.contains("..")
        && !name.ends_with('.')
        && !name.ends_with(".lock");
    if valid { Ok(()) } else { Err(BadName(name.chars().take(80).collect())) }
}

impl TaskName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for TaskName {
    type Error = BadName;

    fn try_from(name: String) -> Result<Self, BadName> {
        check_label(&name)?;
        Ok(Self(name))
    }
}

impl FromStr for TaskName {
    type Err = BadName;

    fn from_str(name: &str) -> Result<Self, BadName> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for TaskName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> RelPath {
        RelPath::new(text.as_bytes()).unwrap()
    }

    #[test]
    fn paths_that_could_leave_the_root_are_refused() {
        for bad in ["..", "a/../b", "/a", "a/", "a//b", "./a", "a\0"] {
            assert_eq!(RelPath::new(bad.as_bytes()), Err(PathError::Invalid), "{bad}");
        }
        assert_eq!(Name::new(&[b'a'; 256]), Err(PathError::TooLong));
    }

    #[test]
    fn a_prefix_ends_at_a_separator() {
        assert_eq!(path("src/a/b").strip_prefix(&path("src")), Some(path("a/b")));
        assert_eq!(path("src").strip_prefix(&path("src")), Some(RelPath::root()));
        assert!(!path("src2/a").starts_with(&path("src")));
        assert!(path("src").starts_with(&RelPath::root()));
        assert_eq!(path("a/b").ancestors().collect::<Vec<_>>(), [path("a"), RelPath::root()]);
    }

    #[test]
    fn task_names_are_inert() {
        assert!("fix-1.2_b".parse::<TaskName>().is_ok());
        for bad in ["", "-x", "a/b", "a..b", "a b", "a\x1b", ".x"] {
            assert!(bad.parse::<TaskName>().is_err(), "{bad:?}");
        }
    }
}
