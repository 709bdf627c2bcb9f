//! A repository's HEAD and refs, at one moment.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use super::Repository;

/// This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refs {
    /// `ref: NAME`, or an object id.
    pub head: String,
    pub ids: BTreeMap<String, String>,
    pub symbolic: BTreeMap<String, String>,
}

impl Refs {
    pub fn of(repository: &Repository) -> io::Result<Self> {
        let git = repository.git();
        let mut refs = Self::default();
        let format = "--format=%(HEAD)%(refname) %(objectname) %(symref)";
        for line in String::from_utf8_lossy(&git.output(&[
            "for-each-ref",
            format,
            "refs/heads",
            "refs/tags",
            "refs/remotes",
        ])?)
        .lines()
        {
            let (marker, line) = line.split_at(1);
            match line.split(' ').collect::<Vec<_>>()[..] {
                [name, id, ""] => {
                    if marker == "*" {
                        refs.head = format!("ref: {name}");
                    }
                    refs.ids.insert(name.into(), id.into())
                }
                [name, _, target] => refs.symbolic.insert(name.into(), target.into()),
                _ => None,
            };
        }
        if refs.head.is_empty() {
            refs.head = match git.answer(&["symbolic-ref", "--quiet", "HEAD"])? {
                Some(unborn) => format!("ref: {unborn}"),
                None => git.answer(&["rev-parse", "HEAD"])?.unwrap_or_default(),
            };
        }
        Ok(refs)
    }

    /// The commit that HEAD names, unless its branch is unborn.
    pub fn head_id(&self) -> Option<&String> {
        self.head.strip_prefix("ref: ").map_or(Some(&self.head), |branch| self.ids.get(branch))
    }

    pub fn tips(&self) -> Vec<String> {
        self.ids.values().chain(self.head_id()).cloned().collect()
    }
}
