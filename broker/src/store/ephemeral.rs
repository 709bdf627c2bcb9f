//! An empty workspace with nowhere to commit.

use std::io;
use std::path::Path;
use std::sync::Arc;

use leasefs_schema::{Name, RelPath};

use super::remote::{Fence, Remote, Stopped, Upload};
use super::{Entry, Opened, SharedStore, StepError, Store};
use crate::progress::Progress;
use crate::time::Time;

pub const NAME: &str = "ephemeral";
const REFUSAL: &str =
    "it is ephemeral\n`leasefs diff` prints the work as a patch. Beside other mounts, make it all `scratch`.";

pub struct Ephemeral;

impl Ephemeral {
    pub const URL: &str = "ephemeral://";
}

impl Store for Ephemeral {
    fn path(&self) -> &Path {
        Path::new(Self::URL)
    }

    fn remote(&self) -> Option<&dyn Remote> {
        Some(self)
    }

    fn stat(&self, path: &RelPath) -> io::Result<Option<Entry>> {
        Ok(path.is_root().then(|| Entry::plain_folder(Time::default())))
    }

    fn list(&self, _: &RelPath) -> io::Result<Vec<(Name, Entry)>> {
        Ok(Vec::new())
    }

    fn open_file(&self, _: &RelPath) -> io::Result<Option<(Opened, Entry)>> {
        Ok(None)
    }

    fn read_link(&self, _: &RelPath) -> io::Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

impl Remote for Ephemeral {
    fn latest(&self) -> io::Result<SharedStore> {
        Ok(Arc::new(Self))
    }

    fn refusal(&self) -> Option<String> {
        Some(REFUSAL.into())
    }

    fn publish(&self, _: &[Upload], _: &str, _: &Progress, _: Fence) -> Result<SharedStore, Stopped> {
        Err(StepError::Failed(RelPath::root(), io::Error::other(REFUSAL)).into())
    }
}
