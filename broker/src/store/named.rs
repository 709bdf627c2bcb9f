//! Opens the store of a mount: a folder, or one that the broker's config names.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use leasefs_schema::Mount;
use parking_lot::Mutex;

use super::cache::Cache;
use super::ephemeral::{self, Ephemeral};
use super::git::{Mirror, Tree};
use super::s3::{Bucket, Client};
use super::settings::{Address, Settings, key_prefix};
use super::{Folder, Identity, SharedStore};
use crate::state::StateFolder;

pub const EPHEMERAL: &str = ephemeral::NAME;

#[derive(Clone)]
enum Connection {
    Bucket(Arc<Client>),
    Repository(Arc<Mirror>),
}

/// Reads the stores in the config at a path.
type ReadConfig = fn(&Path) -> crate::error::Result<BTreeMap<String, Settings>>;

pub struct Stores {
    read_config: ReadConfig,
    state: StateFolder,
    cache: Arc<Cache>,
    /// By name, each with the settings that it was made for.
    connections: Mutex<HashMap<String, (Settings, Connection)>>,
}

impl Stores {
    pub fn new(state: &StateFolder, cache_bytes: u64, read_config: ReadConfig) -> Self {
        Self {
            read_config,
            state: state.clone(),
            cache: Cache::new(state.path().join("cache"), cache_bytes).into(),
            connections: Mutex::default(),
        }
    }

    /// The config is read each time, so a new store or key needs no restart.
    pub fn settings(&self, name: &str) -> io::Result<Option<Settings>> {
        Ok((self.read_config)(&self.state.config()).map_err(io::Error::other)?.remove(name))
    }

    /// The URL of what a mount of the named store shows. The error is a key of the mount, and its problem.
    pub fn locate(settings: Option<&Settings>, mount: &Mount) -> Result<String, (&'static str, String)> {
        let address = settings.map(Settings::address).transpose().map_err(|problem| ("store", problem))?;
        let keys = [("prefix", &mount.prefix), ("ref", &mount.reference), ("branch", &mount.branch)];
        let usable: &[_] = match address {
            Some(Address::Bucket { .. }) => &["prefix"],
            Some(Address::Repository(_)) => &["ref", "branch"],
            None => &[],
        };
        if let Some((key, _)) = keys.iter().find(|(key, value)| !value.is_empty() && !usable.contains(key)) {
            return Err((
                key,
                format!(
                    "`{key}` is only for {} in the broker's config; remove it",
                    if *key == "prefix" { "a bucket" } else { "a repository" }
                ),
            ));
        }
        Ok(match address {
            Some(Address::Bucket { bucket, prefix }) => {
                let narrowed = key_prefix(&mount.prefix).map_err(|problem| ("prefix", problem))?;
                format!("s3://{bucket}/{prefix}{narrowed}").trim_end_matches('/').into()
            }
            Some(Address::Repository(url)) => {
                if let Some((key, name)) =
                    keys.iter().find(|(_, name)| !name.is_empty() && !super::git::is_ref_name(name))
                {
                    return Err((key, format!("{name:?} is no name that git allows")));
                }
                format!("git+{url}")
            }
            None => Ephemeral::URL.into(),
        })
    }

    pub fn open_folder(&self, path: &Path) -> io::Result<Folder> {
        Folder::open(path, Identity::of(self.state.path())?)
    }

    /// `pins` is the folder in which the task keeps the commits that it is pinned to.
    pub fn open(&self, mount: &Mount, pins: Option<PathBuf>) -> io::Result<SharedStore> {
        let name = match mount.remote.as_str() {
            "" => return Ok(Arc::new(self.open_folder(Path::new(&mount.store))?)),
            EPHEMERAL => return Ok(Arc::new(Ephemeral)),
            name => name,
        };
        let settings =
            self.settings(name)?.filter(|settings| Self::locate(Some(settings), mount).as_ref() == Ok(&mount.store));
        let gone = || io::Error::other(format!("the broker's config no longer has the store {name} at that URL"));
        Ok(match self.connect(name, settings.ok_or_else(gone)?)? {
            Connection::Bucket(client) => Bucket::view(client, self.cache.clone(), &mount.store),
            Connection::Repository(mirror) => Tree::pinned(mirror, self.cache.clone(), mount, pins)?,
        })
    }

    fn connect(&self, name: &str, settings: Settings) -> io::Result<Connection> {
        let mut connections = self.connections.lock();
        if let Some((_, connection)) = connections.get(name).filter(|(known, _)| *known == settings) {
            return Ok(connection.clone());
        }
        let connection = match settings.address().map_err(io::Error::other)? {
            Address::Bucket { bucket, .. } => Connection::Bucket(Client::new(name, &bucket, &settings)?.into()),
            Address::Repository(url) => {
                Connection::Repository(Mirror::new(&self.state.path().join("mirrors"), url, &settings).into())
            }
        };
        connections.insert(name.into(), (settings, connection.clone()));
        Ok(connection)
    }
}
