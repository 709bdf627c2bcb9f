//! Git's ignore rules, the host's and the task's. A path is ignored if either says so.

use std::io;
use std::path::Path;
use std::rc::Rc;

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use leasefs_schema::RelPath;

use crate::git::Repository;
use crate::overlay::Body;
use crate::workspace::Workspace;

const MAX_RULE_FILE_BYTES: u64 = 1 << 20;

/// Rule files, the weakest first.
type Chain = Vec<Rc<Gitignore>>;

/// The rules in force inside one folder.
#[derive(Clone, Default)]
pub struct Ignores {
    hosts: Chain,
    tasks: Chain,
}

impl Ignores {
    /// The rules that reach a store from the repository around it.
    pub fn around(store: &Path) -> Self {
        let mut ignores = Self::default();
        if let Some(repository) =
            store.parent().and_then(Repository::enclosing).filter(|_| Repository::at(store).is_none())
        {
            ignores.hosts.extend(compile(&repository.work_tree, &repository.excludes()));
            let above: Vec<_> =
                store.ancestors().skip(1).take_while(|folder| folder.starts_with(&repository.work_tree)).collect();
            for folder in above.into_iter().rev() {
                ignores
                    .hosts
                    .extend(std::fs::read(folder.join(".gitignore")).ok().and_then(|rules| compile(folder, &rules)));
            }
            ignores.tasks = ignores.hosts.clone();
        }
        ignores
    }

    /// The rules inside `folder`, which is in the folder that these rules are for.
    pub fn enter(&self, workspace: &Workspace, folder: &RelPath, is_on_host: bool) -> io::Result<Self> {
        let (store, overlay) = (workspace.source.store(), &workspace.overlay);
        let host_path = store.host_path(folder);
        let file = |name: &str| RelPath::new(name.as_bytes()).and_then(|name| folder.join_path(&name)).ok();
        let own_rules = |path: &RelPath| match overlay.find(path).map(|(_, node)| (node.is_own(), &node.body)) {
            Some((true, Body::File(content))) if content.size() <= MAX_RULE_FILE_BYTES => {
                overlay.reader().read_all(content).map(|rules| compile(&host_path, &rules))
            }
            _ => Ok(None),
        };
        let mut ignores = self.clone();
        // A repository inside another does not inherit its rules.
        if let Some(repository) = (is_on_host && store.folder().is_some()).then(|| Repository::at(&host_path)).flatten()
        {
            let excludes = Vec::from_iter(compile(&host_path, &repository.excludes()));
            ignores = Self { hosts: excludes.clone(), tasks: excludes };
            ignores.tasks.extend(file(".git/info/exclude").map_or(Ok(None), |path| own_rules(&path))?);
        }
        if let Some(path) = file(".gitignore") {
            let rules = if is_on_host { store.read_file(&path, MAX_RULE_FILE_BYTES)? } else { None };
            let hosts = rules.and_then(|rules| compile(&host_path, &rules));
            ignores.tasks.extend(own_rules(&path)?.or(hosts.clone().filter(|_| overlay.base(&path).is_none())));
            ignores.hosts.extend(hosts);
        }
        Ok(ignores)
    }

    pub fn ignore(&self, host_path: &Path, is_folder: bool) -> bool {
        [&self.hosts, &self.tasks].into_iter().any(|chain| {
            let verdict =
                chain.iter().rev().map(|rules| rules.matched(host_path, is_folder)).find(|verdict| !verdict.is_none());
            matches!(verdict, Some(Match::Ignore(_)))
        })
    }
}

/// As in git, a line that is no valid pattern matches nothing.
fn compile(folder: &Path, rules: &[u8]) -> Option<Rc<Gitignore>> {
    let mut builder = GitignoreBuilder::new(folder);
    for line in String::from_utf8_lossy(rules).trim_start_matches('\u{feff}').lines() {
        builder.add_line(None, line).ok();
    }
    builder.build().ok().map(Rc::new)
}
