//! A file in a task's folder that says what is left to do, and lasts through a power failure.

use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::disk::{self, if_present};
use crate::error::{Doing, Result};
use crate::task::Work;

/// `T` is a stored format.
pub struct Pending<T> {
    name: &'static str,
    /// What it holds, for errors.
    what: &'static str,
    content: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> Pending<T> {
    pub const fn new(name: &'static str, what: &'static str) -> Self {
        Self { name, what, content: PhantomData }
    }

    fn path(&self, work: &Work) -> PathBuf {
        work.task.folder.join(self.name)
    }

    pub fn is_in(&self, task_folder: &Path) -> bool {
        task_folder.join(self.name).exists()
    }

    pub fn save(&self, work: &Work, content: &T) -> Result<()> {
        let saving = || format!("save {}", self.what);
        disk::replace_durably(&self.path(work), &postcard::to_vec(content).doing(saving)?).doing(saving)
    }

    pub fn load(&self, work: &Work) -> Result<Option<T>> {
        let reading = || format!("read {} of task {}", self.what, work.task.name);
        let bytes = if_present(std::fs::read(self.path(work))).doing(reading)?;
        bytes.map(|bytes| postcard::from_bytes(&bytes).doing(reading)).transpose()
    }

    pub fn turn_into(&self, work: &Work, other: &Self) -> Result<()> {
        disk::rename_durably(&self.path(work), &other.path(work)).doing(|| format!("save {}", other.what))
    }

    pub fn remove(&self, work: &Work) -> Result<()> {
        disk::remove_durably(&self.path(work)).doing(|| format!("remove {}", self.what))
    }
}
