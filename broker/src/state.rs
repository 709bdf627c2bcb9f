//! The layout of the state folder, which is private to its user.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ed25519_dalek::SigningKey;

use crate::disk::{self, if_present};
use crate::error::{Doing, Error, Result};

const SANDBOXES: &str = "sandboxes";

#[derive(Debug, Clone)]
pub struct StateFolder(PathBuf);

impl StateFolder {
    /// Where a broker that was started on demand logs.
    pub const LOG: &str = "broker.log";

    /// Makes the folder if it is missing. Root may use another user's, to reach that user's broker.
    pub fn open(path: &Path) -> Result<Self> {
        let action = || format!("use {} as the state folder", path.display());
        disk::create_private_folder(path).doing(action)?;
        let state = Self(path.canonicalize().doing(action)?);
        if !rustix::process::geteuid().is_root() {
            state.check_is_ours()?;
        }
        Ok(state)
    }

    /// Refuses a folder that others own or share, and closes it to them.
    pub fn check_is_ours(&self) -> Result<()> {
        let action = || format!("make {} private", self.0.display());
        let metadata = fs::metadata(&self.0).doing(action)?;
        let is_shared = metadata.mode() & 0o1000 != 0;
        if metadata.uid() != rustix::process::geteuid().as_raw() || is_shared {
            let path = self.0.display();
            return Err(Error::Denied(format!(
                "the state folder {path} is not yours alone\nSet LEASEFS_HOME to a folder of your own."
            )));
        }
        if metadata.mode() & 0o077 != 0 {
            fs::set_permissions(&self.0, Permissions::from_mode(0o700)).doing(action)?;
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn control_socket(&self) -> PathBuf {
        self.0.join(leasefs_proto::CONTROL_SOCKET)
    }

    pub(crate) fn orchestrator_socket(&self) -> PathBuf {
        self.0.join("orchestrator.sock")
    }

    /// What receipts are checked against.
    pub fn public_key(&self) -> PathBuf {
        self.0.join("broker.pub")
    }

    pub fn attach_socket(&self) -> PathBuf {
        self.0.join(leasefs_proto::ATTACH_SOCKET)
    }

    /// The socket through which a second `run` joins the task's sandbox.
    pub fn sandbox_door(&self, task: &str) -> io::Result<PathBuf> {
        let folder = self.0.join(SANDBOXES);
        disk::create_private_folder(&folder).map(|()| folder.join(format!("{task}.sock")))
    }

    /// Waits for the sole right to start the task's sandbox, which lasts until it is dropped.
    pub fn sandbox_turn(&self, task: &str) -> io::Result<File> {
        // Tasks share a few lock files, since one for each could never be deleted safely.
        let turn = self.file(&format!("{SANDBOXES}/{}.lock", xxhash_rust::xxh3::xxh3_64(task.as_bytes()) % 64))?;
        turn.lock().map(|()| turn)
    }

    /// Opens, and makes if need be, a private file of this name.
    pub fn file(&self, name: &str) -> io::Result<File> {
        let path = self.0.join(name);
        path.parent().map_or(Ok(()), disk::create_private_folder)?;
        disk::private_file().append(true).open(path)
    }

    /// The broker holds this locked for as long as it runs.
    pub(crate) fn broker_lock(&self) -> io::Result<File> {
        self.file("broker.lock")
    }

    pub(crate) fn config(&self) -> PathBuf {
        self.0.join("config.toml")
    }

    pub(crate) fn task(&self, id: &str) -> PathBuf {
        self.0.join("tasks").join(id)
    }

    pub(crate) fn audit(&self) -> PathBuf {
        self.0.join("audit")
    }

    pub(crate) fn histories(&self) -> PathBuf {
        self.0.join("histories")
    }

    /// The key that signs tokens and receipts, made at first use.
    pub(crate) fn signing_key(&self) -> Result<SigningKey> {
        let path = self.0.join("broker.key");
        let load = || -> io::Result<[u8; 32]> {
            match if_present(fs::read(&path))? {
                Some(bytes) => {
                    bytes.try_into().map_err(|_| io::Error::other("it is damaged; restore it from a backup"))
                }
                None => {
                    let secret = disk::random_bytes();
                    disk::replace_durably(&path, &secret).map(|()| secret)
                }
            }
        };
        let key = SigningKey::from_bytes(&load().doing(|| format!("load the key {}", path.display()))?);
        if !self.public_key().exists() {
            let text = leasefs_schema::token::key_id(&key.verifying_key()) + "\n";
            disk::replace_durably(&self.public_key(), text.as_bytes()).doing(|| "publish the broker's key".into())?;
        }
        Ok(key)
    }
}
