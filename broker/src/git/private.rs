//! The git folder that a task sees in place of each `.git`.
//!
//! It shows a seed, and the task's own changes go to its overlay like any others. The host's objects
//! are not copied: they show, filtered, under `.git/leasefs/`, which the seed names as its alternates.

use std::io;
use std::sync::Arc;

use leasefs_schema::RelPath;
use rustc_hash::FxHashMap;

use super::Repository;
use super::history::{Judge, Sensitivity};
use super::seed::{GitSettings, LENT, Private};
use crate::priority::heavy;
use crate::store::{Folder, Store};

pub enum Route {
    /// Not in a git folder.
    Store,
    /// The `.git` of a repository.
    GitFolder,
    Inside {
        folder: Arc<Folder>,
        path: RelPath,
    },
    Hidden,
}

pub struct GitFolders {
    pub settings: GitSettings,
    opened: FxHashMap<RelPath, Private>,
    repacked: Vec<RelPath>,
}

/// Splits a path at its first `.git`, into the work tree and the path inside the git folder.
fn split(path: &RelPath) -> Option<(RelPath, RelPath)> {
    let names = || path.components();
    let depth = names().position(|name| name == b".git")?;
    let join = |names: Vec<&[u8]>| RelPath::new(&names.join(&b'/')).ok();
    join(names().take(depth).collect()).zip(join(names().skip(depth + 1).collect()))
}

/// Splits a path inside a git folder into the number of a lent folder and the path in that.
fn split_lent(inside: &RelPath) -> Option<(usize, RelPath)> {
    let mut names = inside.components();
    let number = (names.next()? == LENT.as_bytes()).then(|| str::from_utf8(names.next()?).ok()?.parse().ok())??;
    Some((number, RelPath::new(&names.collect::<Vec<_>>().join(&b'/')).ok()?))
}

impl GitFolders {
    pub fn new(settings: GitSettings) -> Self {
        Self { settings, opened: FxHashMap::default(), repacked: Vec::new() }
    }

    pub fn set_rules(&mut self, rules: String) {
        self.settings.rules = rules;
        self.opened.clear();
    }

    /// The lent folders of packs that may show other files than before, though the host told of none.
    pub fn take_repacked(&mut self) -> Vec<RelPath> {
        std::mem::take(&mut self.repacked)
    }

    pub fn is_lent(path: &RelPath) -> bool {
        split(path).is_some_and(|(_, inside)| split_lent(&inside).is_some())
    }

    /// Where `path` really is. With `enter`, a `.git` itself is resolved too, which makes its seed.
    pub fn route(&mut self, store: &Folder, path: &RelPath, enter: bool, judge: Judge) -> io::Result<Route> {
        let Some((work_tree, inside)) = split(path) else { return Ok(Route::Store) };
        let repository = || Repository::at(&store.host_path(&work_tree));
        if inside.is_root() && !enter {
            return Ok(if repository().is_some() { Route::GitFolder } else { Route::Hidden });
        }
        let trusted = self.settings.trust_history;
        let mut judge = |tracked: &RelPath| match work_tree.join_path(tracked) {
            _ if trusted => Ok(Sensitivity::Free),
            Ok(path) => judge(&path),
            Err(_) => Ok(Sensitivity::Forbidden),
        };
        if !self.opened.contains_key(&work_tree) {
            let Some(repository) = repository() else { return Ok(Route::Hidden) };
            let private = heavy(|| self.settings.open(store, &repository, &work_tree, &mut judge))?;
            self.opened.insert(work_tree.clone(), private);
        }
        let private = self.opened.get_mut(&work_tree).expect("it was just opened");
        let Some((number, path)) = split_lent(&inside) else {
            return Ok(Route::Inside { folder: private.seed.clone(), path: inside });
        };
        let Some(loan) = &mut private.loan else { return Ok(Route::Hidden) };
        let Some(folder) = loan.folders.get(number).cloned() else { return Ok(Route::Hidden) };
        // The host has repacked, and may have deleted what the task was reading from.
        if number > 0
            && loan.lendable.lends(&path).is_none()
            && folder.host_path(&path).with_extension("idx").exists()
            && let Some(repository) = repository()
            && let Ok(renewed) = heavy(|| {
                self.settings.borrow(store, &repository, &private.origin.refs, private.seed.path(), &mut judge)
            })?
        {
            *loan = renewed;
            let packs = |number| work_tree.join_path(&RelPath::new(format!(".git/{LENT}/{number}/pack").as_bytes())?);
            self.repacked.extend((0..loan.folders.len()).flat_map(packs));
        }
        let is_lent = number == 0 || loan.lendable.lends(&path) == Some(true);
        Ok(if is_lent { Route::Inside { folder, path } } else { Route::Hidden })
    }
}
