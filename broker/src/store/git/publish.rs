//! Makes a change set one commit on the branch, by compare-and-swap.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};

use leasefs_schema::RelPath;
use leasefs_schema::text::quote_path_ascii;

use super::Tree;
use crate::disk;
use crate::progress::Progress;
use crate::store::remote::{Fence, Item, Stopped, Upload};
use crate::store::{Entry, Kind, StepError, Store, git_mode};

/// How often to go on top of a branch that others keep moving.
const MAX_TRIES: usize = 10;
const CHUNK_BYTES: u64 = 1 << 20;

fn failed(error: io::Error) -> StepError {
    StepError::Failed(RelPath::root(), error)
}

fn written<'a>(upload: &'a Upload) -> Option<&'a Item<'a>> {
    upload.new.as_ref().filter(|new| new.kind != Kind::Folder)
}

impl Tree {
    /// Returns the branch as it is afterwards.
    pub(super) fn push(
        &self,
        uploads: &[Upload],
        message: &str,
        progress: &Progress,
        fence: Fence,
    ) -> Result<Self, Stopped> {
        let mirror = &self.origin.mirror;
        let branch = self.origin.branch.as_ref().ok_or_else(|| failed(io::ErrorKind::PermissionDenied.into()))?;
        let mut moved = None;
        for tries_left in (0..MAX_TRIES).rev() {
            let base: &Self = moved.as_ref().unwrap_or(self);
            let commit = base.commit_onto(uploads, message, tries_left == MAX_TRIES - 1, progress).map_err(failed)?;
            let made = Self::at(&self.origin, Some(commit.clone()), true).map_err(failed)?;
            fence().map_err(failed)?;
            let Err(refusal) = mirror.push(&commit, branch, base.commit.as_deref().filter(|_| base.is_branch_tip))
            else {
                return Ok(made);
            };
            let Ok(tip) = base.tip() else {
                let unsure = uploads.iter().filter(|upload| !upload.implied).map(|upload| upload.path.clone());
                return Err(Stopped { cause: failed(refusal), landed: Vec::new(), unsure: unsure.collect() });
            };
            // The push may have arrived, and only its answer been lost.
            if tip.is_branch_tip && tip.first_difference(&made, uploads).map_err(failed)?.is_none() {
                return Ok(tip);
            }
            if let Some(path) = tip.first_difference(self, uploads).map_err(failed)? {
                return Err(StepError::Changed(path).into());
            }
            if (&tip.commit, tip.is_branch_tip) == (&base.commit, base.is_branch_tip) {
                return Err(failed(refusal).into());
            }
            moved = Some(tip);
        }
        Err(failed(io::Error::other("the branch kept moving")).into())
    }

    /// A path that the uploads would meet otherwise in this commit than in `other`.
    fn first_difference(&self, other: &Self, uploads: &[Upload]) -> io::Result<Option<RelPath>> {
        let is_file = |entry: Option<Entry>| entry.is_some_and(|entry| entry.kind != Kind::Folder);
        for upload in uploads.iter().filter(|upload| written(upload).is_some() || is_file(upload.old)) {
            let is_blocked = |tree: &Self| {
                upload
                    .path
                    .ancestors()
                    .try_fold(false, |blocked, above| Ok::<_, io::Error>(blocked || is_file(tree.stat(&above)?)))
            };
            if self.find(upload.path)? != other.find(upload.path)? || is_blocked(self)? != is_blocked(other)? {
                return Ok(Some(upload.path.clone()));
            }
        }
        Ok(None)
    }

    fn commit_onto(
        &self,
        uploads: &[Upload],
        message: &str,
        is_counted: bool,
        progress: &Progress,
    ) -> io::Result<String> {
        let mirror = &self.origin.mirror;
        let _lock = mirror.prepare(self.commit.as_deref())?;
        let path = mirror.folder.join("import");
        let mut script = BufWriter::new(disk::private_file().truncate(true).open(&path)?);
        fs::remove_file(path)?;
        write!(
            script,
            "reset refs/draft\ncommit refs/draft\nmark :1\ncommitter {}\ndata {}\n{message}\n",
            mirror.identity(),
            message.len()
        )?;
        self.commit.iter().try_for_each(|parent| writeln!(script, "from {parent}"))?;
        for upload in uploads
            .iter()
            .filter(|upload| written(upload).is_none() && upload.old.is_some_and(|old| old.kind != Kind::Folder))
        {
            writeln!(script, "D {}", quote_path_ascii(upload.path.as_bytes()))?;
        }
        for (path, new) in uploads.iter().filter_map(|upload| Some((upload.path, written(upload)?))) {
            let mode = git_mode(new.kind, if new.is_executable { 0o755 } else { 0o644 });
            writeln!(script, "M {mode:o} inline {}\ndata {}", quote_path_ascii(path.as_bytes()), new.size)?;
            (0..new.size)
                .step_by(CHUNK_BYTES as usize)
                .try_for_each(|offset| script.write_all(&(new.read)(offset, CHUNK_BYTES)?))?;
            writeln!(script)?;
            if is_counted && new.kind == Kind::File {
                progress.advance(1, new.size);
            }
        }
        script.write_all(b"\nget-mark :1\nreset refs/draft\n\ndone\n")?;
        let mut script: File = script.into_inner()?;
        script.rewind()?;
        let mut commit = String::new();
        mirror.git.run(&["fast-import", "--quiet", "--force", "--done"], script, |output| {
            output.read_to_string(&mut commit).map(drop)
        })?;
        mirror.mark_whole(commit.trim()).map(|()| commit.trim().into())
    }
}
