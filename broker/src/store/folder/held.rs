//! Keeps hold of the folders that a commit works in. If the host moves one meanwhile, the commit
//! is still finished or taken back there, and leaves no temporary file.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use leasefs_schema::RelPath;
use tokio::sync::SemaphorePermit;

use super::{Folder, Identity, TO_REACH, open_from, unless_gone};
use crate::descriptors;
use crate::store::StepError;

struct HeldFolder {
    path: RelPath,
    opened: OwnedFd,
    _permit: SemaphorePermit<'static>,
}

#[derive(Default)]
pub(super) struct Held(BTreeMap<Vec<u8>, HeldFolder>);

impl Held {
    /// The deepest held folder that is `path` or has it, and the way on from there.
    pub(super) fn nearest<'a>(&self, path: &'a [u8]) -> Option<(&OwnedFd, &'a [u8])> {
        if self.0.is_empty() {
            return None;
        }
        let mut ends = std::iter::once(path.len()).chain(memchr::memrchr_iter(b'/', path));
        ends.find_map(|end| Some((&self.0.get(&path[..end])?.opened, path.get(end + 1..).unwrap_or_default())))
    }
}

impl Folder {
    /// The same store, in which `folders` keep their present paths wherever they go. Those that
    /// the broker has no descriptor to spare for are found by path.
    pub fn holding(&self, folders: impl IntoIterator<Item = RelPath>) -> Result<Self, StepError> {
        let root = self.root.try_clone().map_err(|error| StepError::Failed(RelPath::root(), error))?;
        let mut held = Held::default();
        for path in folders.into_iter().filter(|path| !path.is_root()) {
            let Some(_permit) = descriptors::spare() else { break };
            held.0.insert(path.as_bytes().into(), HeldFolder { opened: self.now_at(&path)?, path, _permit });
        }
        Ok(Self { root, path: self.path.clone(), state_folder: self.state_folder, held })
    }

    /// Fails if the host has moved a held folder.
    pub(super) fn check_held(&self) -> Result<(), StepError> {
        for HeldFolder { path, opened, .. } in self.held.0.values() {
            let identity = |opened| Identity::of_open(opened).map_err(|error| StepError::Failed(path.clone(), error));
            if identity(opened)? != identity(&self.now_at(path)?)? {
                return Err(StepError::Changed(path.clone()));
            }
        }
        Ok(())
    }

    fn now_at(&self, path: &RelPath) -> Result<OwnedFd, StepError> {
        unless_gone(open_from(&self.root, path.as_bytes(), TO_REACH))
            .map_err(|error| StepError::Failed(path.clone(), error))?
            .ok_or_else(|| StepError::Changed(path.clone()))
    }
}
