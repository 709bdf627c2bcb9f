//! Turns a request into the manifest that its author meant, with folders made absolute and checked.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use leasefs_proto::v1::GrantRequest;
use leasefs_schema::manifest::WORKSPACE;
use leasefs_schema::{Manifest, ManifestFile, Mount, TaskName};

use super::slips;
use crate::error::{Doing, Error, Result};
use crate::git::work_tree_of;
use crate::state::StateFolder;
use crate::store::named::{EPHEMERAL, Stores};
use crate::task::Grant;

/// The private home's path when the user has none that will do.
const SPARE_HOME: &str = "/home/agent";
/// A sandbox makes these itself.
const RESERVED: [&str; 3] = ["/proc", "/sys", "/dev/pts"];

pub struct Resolver<'a> {
    pub request: &'a GrantRequest,
    pub state: &'a StateFolder,
    pub stores: &'a Stores,
}

/// A manifest as its author meant it.
pub struct Authored {
    pub manifest: Manifest,
    pub is_default: bool,
    /// The name and text of its file.
    pub file: Option<(String, String)>,
    /// The grant of the task that this one is a fork of.
    pub sibling: Option<Arc<Grant>>,
}

impl Resolver<'_> {
    pub fn authored(&self, earlier: Option<&Grant>) -> Result<Authored> {
        let file = match (&self.request.manifest, earlier) {
            (Some(file), _) => file,
            (None, None) => {
                return Ok(Authored {
                    manifest: self.default_manifest()?,
                    is_default: true,
                    file: None,
                    sibling: None,
                });
            }
            (None, Some(earlier)) => return Ok(continued(earlier)),
        };
        let manifest = self.parse(ManifestFile { name: &file.name, text: &file.text })?;
        let earlier_mounts = earlier.iter().flat_map(|earlier| &earlier.claims.manifest.mounts);
        for old in earlier_mounts.filter(|mount| !mount.is_implicit()) {
            if !manifest.mounts.iter().any(|new| (&new.name, &new.store) == (&old.name, &old.store)) {
                return Err(Error::Precondition(format!(
                    "task {} has work in the mount {} on {}, which this manifest lacks\nKeep that mount, or use another task name.",
                    self.request.task, old.name, old.store
                )));
            }
        }
        Ok(Authored { manifest, is_default: false, file: Some((file.name.clone(), file.text.clone())), sibling: None })
    }

    fn directory(&self) -> Result<&Path> {
        let directory = Some(Path::new(&self.request.directory)).filter(|directory| directory.is_absolute());
        directory.ok_or_else(|| Error::Invalid("the request's `directory` must be an absolute path".into()))
    }

    pub(super) fn home(&self) -> &Path {
        let home = Path::new(&self.request.home);
        if check_mount_point(home).is_ok() { home } else { Path::new(SPARE_HOME) }
    }

    fn default_manifest(&self) -> Result<Manifest> {
        let directory = self.directory()?.canonicalize().doing(|| format!("open {}", self.request.directory))?;
        let home = self.home().canonicalize().unwrap_or_else(|_| self.home().into());
        let is_too_wide = |folder: &Path| {
            home.starts_with(folder)
                || folder == Path::new("/root")
                || folder == Path::new("/home")
                || folder.parent() == Some(Path::new("/home")) && is_a_home(folder)
        };
        let Some(folder) =
            work_tree_of(&directory).into_iter().chain([directory.clone()]).find(|folder| !is_too_wide(folder))
        else {
            return Err(Error::Invalid(format!(
                "{} is too much to hand to a task unasked\nRun this in a project's folder, or name a manifest with --manifest.",
                directory.display()
            )));
        };
        let store = self.check_store(&folder).map_err(Error::Invalid)?;
        let mut manifest = Manifest::for_folder(store.clone());
        (manifest.mounts[0].name, manifest.mounts[0].at) = (WORKSPACE.into(), store);
        Ok(manifest)
    }

    pub fn parse(&self, file: ManifestFile) -> Result<Manifest> {
        let mut manifest = file.parse()?;
        let mut taken = Vec::new();
        for (index, mount) in manifest.mounts.iter_mut().enumerate() {
            self.find_store(mount)?.map_err(|(key, problem)| file.mount_error(index, key, problem))?;
            let at = match (mount.at.is_empty(), mount.remote.is_empty()) {
                (false, _) => self.expand(&mount.at).components().collect(),
                (true, true) => PathBuf::from(&mount.store),
                (true, false) if index == 0 => "/workspace".into(),
                (true, false) => Path::new("/mnt").join(&mount.name),
            };
            let clash = || format!("another mount is at {}; give this one another `at`", at.display());
            let checked = check_mount_point(&at).and_then(|()| if taken.contains(&at) { Err(clash()) } else { Ok(()) });
            checked.map_err(|problem| file.mount_error(index, "at", problem))?;
            mount.at = at.to_string_lossy().into_owned();
            taken.push(at);
        }
        // A mount point that had to be made inside another mount would be a change of the task's.
        for (index, at) in taken.iter().enumerate() {
            let around = manifest
                .mounts
                .iter()
                .filter(|outer| Path::new(&outer.at) != at)
                .filter_map(|outer| Some(Path::new(&outer.store).join(at.strip_prefix(&outer.at).ok()?)));
            if let Some(missing) = around.into_iter().find(|folder| !folder.is_dir()) {
                let problem = format!(
                    "`at` lies inside another mount; make the folder {}, or choose another `at`",
                    missing.display()
                );
                return Err(file.mount_error(index, "at", problem).into());
            }
        }
        slips::check_accents(file, &manifest)?;
        Ok(manifest)
    }

    /// Puts the store's real path or URL in `store`. The inner error is a key, and its problem.
    fn find_store(&self, mount: &mut Mount) -> Result<Result<(), (&'static str, String)>> {
        let (name, folder) = (mount.store.clone(), self.expand(&mount.store));
        let is_name = name.parse::<TaskName>().is_ok();
        let settings = is_name
            .then(|| self.stores.settings(&name))
            .transpose()
            .doing(|| "read the broker's config".into())?
            .flatten();
        let url = match Stores::locate(settings.as_ref(), mount) {
            Err((key, _))
                if is_name
                    && settings.is_none()
                    && name != EPHEMERAL
                    && self.directory().is_ok_and(|here| !here.join(&name).exists()) =>
            {
                return Ok(Err((
                    "store",
                    format!(
                        "`{key}` needs a store, and the broker's config has no {name}; `leasefs store ls` lists them"
                    ),
                )));
            }
            Err(problem) => return Ok(Err(problem)),
            Ok(url) => url,
        };
        if settings.is_none() && name != EPHEMERAL {
            let folder = if folder.is_absolute() { folder } else { self.directory()?.join(folder) };
            let hint = |problem| {
                if is_name { format!("{problem}; nor has the broker's config a store {name}") } else { problem }
            };
            let found = if name.contains("://") {
                Err("a manifest names a store, not its URL; see `leasefs store add`".into())
            } else {
                self.check_store(&folder)
            };
            return Ok(found.map(|path| mount.store = path).map_err(|problem| ("store", hint(problem))));
        }
        if self.directory().is_ok_and(|here| here.join(&name).is_dir()) {
            return Ok(Err((
                "store",
                format!(
                    "{name} is both a store and a folder here; write \"./{name}\" for the folder, or run from elsewhere"
                ),
            )));
        }
        (mount.store, mount.remote) = (url, name);
        Ok(Ok(()))
    }

    fn expand(&self, path: &str) -> PathBuf {
        Path::new(path).strip_prefix("~").map_or_else(|_| path.into(), |rest| self.home().join(rest))
    }

    pub(super) fn check_store(&self, folder: &Path) -> Result<String, String> {
        let shown = folder.display();
        let real = folder.canonicalize().map_err(|error| format!("the folder {shown} cannot be opened: {error}"))?;
        if !real.is_dir() {
            return Err(format!("{shown} is not a folder; name its folder in `store`, and the file in `read`"));
        }
        if real.starts_with(self.state.path()) {
            return Err(format!("{shown} is inside the broker's state folder, which no task may see"));
        }
        if real.components().any(|name| name.as_os_str() == ".git") {
            return Err(format!("{shown} is inside a git folder, which no task may change; use its work tree"));
        }
        real.into_os_string().into_string().map_err(|_| format!("the path {shown} is not valid UTF-8; rename it"))
    }
}

pub fn continued(earlier: &Grant) -> Authored {
    let mut manifest = earlier.claims.manifest.clone();
    manifest.mounts.retain(|mount| !mount.is_implicit());
    Authored {
        manifest,
        is_default: earlier.row.default_manifest,
        file: earlier.row.manifest_file.clone(),
        sibling: None,
    }
}

/// Catches another user's home, as under `sudo`. Containers keep projects right under `/home` too.
fn is_a_home(folder: &Path) -> bool {
    let accounts = fs::read_to_string("/etc/passwd").unwrap_or_default();
    accounts.lines().any(|account| account.split(':').nth(5).is_some_and(|home| Path::new(home) == folder))
}

pub(super) fn check_mount_point(at: &Path) -> Result<(), String> {
    if !at.is_absolute() || at.components().any(|name| name == Component::ParentDir) {
        Err(format!("`at` must be an absolute path without `..`, not {}", at.display()))
    } else if RESERVED.iter().any(|reserved| at.starts_with(reserved) || Path::new(reserved).starts_with(at)) {
        Err(format!("a sandbox needs {} for itself; give the mount another `at`", at.display()))
    } else {
        Ok(())
    }
}
