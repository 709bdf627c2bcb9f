//! Which of a task's changes a request is about.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use leasefs_schema::text::quote_path;
use leasefs_schema::{Mount, RelPath};

use crate::error::{Error, Result};

#[derive(Default)]
pub struct Selection {
    /// As the user gave them: absolute, from the workspace's root, or `MOUNT:PATH`. None means all.
    pub paths: Vec<Vec<u8>>,
    /// The task's git commits, in place of its files.
    pub branch: bool,
    /// The digest that all of the changes must still have.
    pub within: Option<String>,
}

impl Selection {
    /// The selected paths of each of `mounts`.
    pub fn resolve(&self, mounts: &[Mount]) -> Result<Vec<Vec<RelPath>>> {
        if self.paths.is_empty() {
            return Ok(vec![vec![RelPath::root()]; mounts.len()]);
        }
        let mut selected = vec![Vec::new(); mounts.len()];
        for text in &self.paths {
            let outside = || Error::Invalid(format!("{} is outside the task's mounts", quote_path(text)));
            let (index, path) = locate(text, mounts).ok_or_else(outside)?;
            selected[index].push(path);
        }
        Ok(selected)
    }
}

pub fn locate(text: &[u8], mounts: &[Mount]) -> Option<(usize, RelPath)> {
    let named =
        mounts.iter().find_map(|mount| Some((mount, text.strip_prefix(mount.name.as_bytes())?.strip_prefix(b":")?)));
    let (start, text) = named.unwrap_or((mounts.first()?, text));
    let (mut absolute, text) = (PathBuf::new(), Path::new(OsStr::from_bytes(text)));
    let is_url =
        named.is_none() && mounts.iter().any(|mount| !mount.remote.is_empty() && text.starts_with(&mount.store));
    for component in Path::new(if is_url { "" } else { &start.store }).join(text).components() {
        match component {
            Component::ParentDir => drop(absolute.pop()),
            other => absolute.push(other),
        }
    }
    let holders = mounts.iter().enumerate().filter(|(_, mount)| named.is_none() || mount.name == start.name);
    let inside =
        holders.filter_map(|(index, mount)| Some((index, absolute.strip_prefix(&mount.store).ok()?.as_os_str())));
    let (index, path) = inside.min_by_key(|(_, path)| path.len())?;
    Some((index, RelPath::new(path.as_bytes()).ok()?))
}
