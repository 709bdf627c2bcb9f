//! The mounts that a task gets without asking: a private home, and the user's toolchains.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use leasefs_proto::v1::Toolchain;
use leasefs_schema::manifest::HOME;
use leasefs_schema::pattern::Pattern;
use leasefs_schema::{Manifest, Mount};

use super::resolve::{Resolver, check_mount_point};
use crate::disk::create_private_folder;
use crate::error::{Doing, Error, Result};
use crate::reservations::overlap;

impl Resolver<'_> {
    /// Adds the mounts that every task gets, and prepares what its home starts with. Those of a delegate
    /// or a fork are like its parent's.
    pub fn add_implicit(&self, manifest: &mut Manifest, task_folder: &Path, parent: Option<&Manifest>) -> Result<()> {
        let inherited = parent.iter().flat_map(|parent| &parent.mounts).filter(|mount| mount.is_implicit());
        let (parents_home, parents_toolchains): (Vec<_>, Vec<_>) =
            inherited.cloned().partition(|mount| mount.name == HOME);
        if manifest.toolchains {
            manifest.mounts.extend(parents_toolchains);
            for toolchain in &self.request.toolchains {
                let mount = self.toolchain_mount(toolchain, &manifest.mounts)?;
                manifest.mounts.extend(mount);
            }
        }
        let home = parents_home.first().map_or(self.home(), |home| Path::new(&home.at));
        if manifest.mounts.iter().any(|mount| home.starts_with(&mount.at))
            || parent.is_some() && parents_home.is_empty()
        {
            return Ok(());
        }
        let parents_config = |home: &Mount| fs::read_to_string(Path::new(&home.store).join(".gitconfig")).ok();
        let git_config =
            parents_home.first().and_then(parents_config).unwrap_or_else(|| self.request.git_config.clone());
        let seed = task_folder.join("home");
        let prepare = || -> io::Result<()> {
            create_private_folder(&seed)?;
            // Mount points made here cost the task no quota.
            for inside in manifest.mounts.iter().filter_map(|mount| Path::new(&mount.at).strip_prefix(home).ok()) {
                create_private_folder(&seed.join(inside))?;
            }
            if git_config.is_empty() { Ok(()) } else { fs::write(seed.join(".gitconfig"), &git_config) }
        };
        prepare().doing(|| "make the task's home".into())?;
        let (store, at) = (seed.to_string_lossy().into_owned(), home.to_string_lossy().into_owned());
        manifest.mounts.push(Mount {
            name: HOME.into(),
            store,
            at,
            scratch: vec![Pattern::everything()],
            ..Mount::default()
        });
        Ok(())
    }

    /// `None` for a folder that is missing, or that would give a second way to a mount's files.
    fn toolchain_mount(&self, toolchain: &Toolchain, mounts: &[Mount]) -> Result<Option<Mount>> {
        let at: PathBuf = Path::new(&toolchain.folder).components().collect();
        let Ok(store) = check_mount_point(&at).and_then(|()| self.check_store(&at)) else { return Ok(None) };
        let holds_home = self.home().canonicalize().is_ok_and(|home| home.starts_with(&store));
        if holds_home || mounts.iter().any(|mount| overlap(&at, &mount.at) || overlap(&store, &mount.store)) {
            return Ok(None);
        }
        let patterns = |texts: &[String]| {
            texts.iter().cloned().map(Pattern::try_from).collect::<Result<_, _>>().map_err(Error::Invalid)
        };
        let pin = |(path, pin): (&String, &String)| Ok((path.clone(), pin.clone().try_into()?));
        Ok(Some(Mount {
            name: format!("{HOME}{}", &blake3::hash(store.as_bytes()).to_hex()[..12]),
            store,
            at: at.to_string_lossy().into_owned(),
            read: patterns(&toolchain.programs)?,
            scratch: patterns(&toolchain.caches)?,
            pin: toolchain
                .pins
                .iter()
                .map(pin)
                .collect::<Result<_, &str>>()
                .map_err(|problem| Error::Invalid(problem.into()))?,
            ..Mount::default()
        }))
    }
}
