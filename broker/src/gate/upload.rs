//! Carries a change set into its remote stores.
//!
//! They have no staging, so what is to land is saved as `commit.upload` before the first write. A
//! broker that finds that file sends what is still missing. The work stays in the task until all of
//! it has landed, and what has landed is no change any more, so any retry is safe.

use std::collections::HashSet;
use std::path::PathBuf;

use leasefs_schema::RelPath;
use parking_lot::MutexGuard;
use serde::{Deserialize, Serialize};

use super::Selection;
use super::change_set::{Bytes, Change, ChangeSet, MountChanges, Side};
use super::pending::Pending;
use crate::audit::{Entry, Kind};
use crate::database::Receipt;
use crate::error::{Error, FsResult, Result};
use crate::overlay::{Base, Hash};
use crate::store::remote::{Fence, Item, Stopped, Upload};
use crate::store::{self, EXECUTABLE_MODE};
use crate::task::Work;
use crate::workspace::Workspace;

pub const PLAN: Pending<Intent> = Pending::new("commit.upload", "the commit's plan");

/// Its mount's label, its path, and the mode and hash that it is to get.
type Intended = (String, RelPath, Option<(u32, Hash)>);

#[derive(Serialize, Deserialize)]
pub struct Intent {
    pub receipt: Receipt,
    changes: HashSet<Intended>,
}

fn intended(mount: &MountChanges, change: &Change) -> Intended {
    (mount.label.clone(), change.path.clone(), change.new.as_ref().map(|new| (new.mode, new.hash)))
}

pub fn is_needed(changes: &ChangeSet) -> bool {
    changes.mounts.iter().any(|mount| !mount.changes.is_empty() && mount.store.remote().is_some())
}

pub fn check_destinations(changes: &ChangeSet) -> Result<()> {
    let refusal = |mount: &MountChanges| {
        Some(format!(
            "nothing can be committed to {}: {}",
            mount.store.path().display(),
            mount.store.remote()?.refusal()?
        ))
    };
    changes
        .mounts
        .iter()
        .filter(|mount| !mount.changes.is_empty())
        .find_map(refusal)
        .map_or(Ok(()), |reason| Err(Error::Precondition(reason)))
}

/// The overlays must be on the disk, since a recovery reads the contents from them.
pub fn open(work: &Work, changes: &ChangeSet, receipt: &Receipt) -> Result<()> {
    let all = changes.mounts.iter().flat_map(|mount| mount.changes.iter().map(move |change| intended(mount, change)));
    PLAN.save(work, &Intent { receipt: receipt.clone(), changes: all.collect() })
}

impl Intent {
    pub fn selection(&self, work: &Work) -> Selection {
        let workspace = &work.grant.claims.manifest.mounts[0].name;
        let path = |(label, path, _): &Intended| {
            [if label.is_empty() { workspace } else { label }.as_bytes(), path.as_bytes()].join(&b':')
        };
        Selection { paths: self.changes.iter().map(path).collect(), ..Selection::default() }
    }

    /// Keeps what the gate had passed. False if others have changed any of that since.
    pub fn keep_own(&self, set: &mut ChangeSet) -> bool {
        for mount in &mut set.mounts {
            let mut changes = std::mem::take(&mut mount.changes);
            changes.retain(|change| self.changes.contains(&intended(mount, change)));
            mount.changes = changes;
        }
        set.changes().all(|change| change.conflict.is_none())
    }
}

/// Each store that has taken its changes is left at the view that shows them.
pub fn publish(work: &Work, changes: &mut ChangeSet, receipt: &Receipt, fence: Fence) -> Result<(), Stopped> {
    let message = message(work, receipt);
    for mount in changes.mounts.iter_mut().filter(|mount| !mount.changes.is_empty()) {
        let Some(remote) = mount.store.remote() else { continue };
        let uploads: Vec<_> = mount.changes.iter().map(|change| upload(mount, change)).collect();
        let published = remote.publish(&uploads, &message, &work.task.progress, fence);
        drop(uploads);
        let landed: Option<HashSet<_>> = published.as_ref().err().map(|stopped| stopped.landed.iter().collect());
        for change in &mut mount.changes {
            change.has_landed = landed.as_ref().is_none_or(|landed| landed.contains(&change.path));
        }
        mount.store = published?;
    }
    Ok(())
}

/// The paths that reached their stores in a commit that stopped, which go on the record.
pub fn record_part(work: &Work, changes: &ChangeSet) -> Vec<PathBuf> {
    let landed = changes.mounts.iter().flat_map(|mount| {
        mount
            .changes
            .iter()
            .filter(|change| change.has_landed && !change.implied)
            .map(|change| mount.store.host_path(&change.path))
    });
    // The caller is told either way.
    landed.inspect(|path| drop(work.record(Entry::new(Kind::Commit, "landed alone").at(path, None)))).collect()
}

/// Makes the files that landed the base of what the task does to them next. It asks no server.
pub fn rebase_on_part(workspaces: &mut [MutexGuard<Workspace>], changes: &ChangeSet) -> FsResult<()> {
    for (workspace, mount) in workspaces.iter_mut().zip(&changes.mounts) {
        for change in mount.changes.iter().filter(|change| change.has_landed) {
            let Some(new) = change.new.as_ref().filter(|new| !new.is_folder()) else { continue };
            workspace.rebase(&change.path, Some(landed_base(new)))?;
        }
    }
    Ok(())
}

pub fn landed_base(file: &Side) -> Base {
    let version = store::Version { size: file.size, ..Default::default() };
    Base { hash: Some(file.hash), ..Base::of(store::Entry::plain(file.kind(), file.mode == EXECUTABLE_MODE, version)) }
}

fn message(work: &Work, receipt: &Receipt) -> String {
    let (manifest, task) = (&work.grant.claims.manifest, work.task.name.as_str());
    let one_line = |text: &str| {
        text.split(|c: char| c.is_whitespace() || c.is_control())
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join(" ")
    };
    let subjects = [
        receipt.message.replace('\0', "").trim().to_owned(),
        one_line(&manifest.intent),
        format!("Commit the work of task {task}"),
    ];
    let trailers =
        [("Agent", manifest.agent.as_str()), ("Task", task), ("Intent", &manifest.intent), ("Digest", &receipt.digest)];
    let trailers = trailers
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| format!("Leasefs-{key}: {}\n", one_line(value)));
    format!(
        "{}\n\n{}",
        subjects.into_iter().find(|subject| !subject.is_empty()).unwrap_or_default(),
        trailers.collect::<String>()
    )
}

fn upload<'a>(mount: &'a MountChanges, change: &'a Change) -> Upload<'a> {
    let new = change.new.as_ref().map(|new| {
        let read = move |offset: u64, len: u64| match &new.bytes {
            Bytes::Overlay(content) => {
                let mut bytes = Vec::new();
                mount.reader.read(content, offset, len, &mut bytes).map(|()| bytes)
            }
            // A symlink's target, which is read in one piece.
            _ => mount.read(&change.path, new),
        };
        Item {
            kind: new.kind(),
            is_executable: new.mode == EXECUTABLE_MODE,
            size: new.size,
            hash: new.hash,
            read: Box::new(read),
        }
    });
    Upload { path: &change.path, old: change.on_host, new, implied: change.implied }
}
