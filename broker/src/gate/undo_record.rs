//! What is kept of a task's last commits, so that they can be undone: a list of each one's changes,
//! and the files that it displaced.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::PathBuf;

use leasefs_schema::RelPath;
use serde::{Deserialize, Serialize};

use super::ChangeSet;
use crate::database::{Database, Receipt};
use crate::disk::{self, if_present};
use crate::error::{Doing, Result};
use crate::overlay::Hash;
use crate::store::{Entry, FOLDER_MODE};
use crate::task::Work;

const MAX_KEPT_COMMITS: usize = 10;

/// This is a stored format.
#[derive(Serialize, Deserialize)]
pub struct Landed {
    pub path: RelPath,
    pub old: Option<Entry>,
    /// Its mode as git writes it, and its hash.
    pub new: Option<(u32, Hash)>,
    pub renamed_from: Option<RelPath>,
}

fn folder(work: &Work, receipt_id: &str) -> PathBuf {
    work.task.folder.join("undo").join(receipt_id)
}

/// Where the files are that a commit displaced in the folder store with this number.
pub fn kept_folder(work: &Work, receipt_id: &str, mount: usize) -> PathBuf {
    folder(work, receipt_id).join(mount.to_string())
}

/// Call it before the commit. It also drops the records of old commits, and of those that failed.
pub fn save(work: &Work, database: &Database, receipt: &Receipt, changes: &ChangeSet) -> Result<()> {
    if super::upload::is_needed(changes) {
        return Ok(());
    }
    let mut receipts = database.receipts(&work.task.id)?;
    receipts.retain(|receipt| folder(work, &receipt.id).exists());
    let save = || -> io::Result<()> {
        for entry in if_present(fs::read_dir(work.task.folder.join("undo")))?.into_iter().flatten() {
            let entry = entry?;
            if !receipts.iter().rev().take(MAX_KEPT_COMMITS - 1).any(|receipt| entry.file_name() == receipt.id.as_str())
            {
                fs::remove_dir_all(entry.path())?;
            }
        }
        let mut record = Vec::new();
        let folders = changes
            .mounts
            .iter()
            .zip(&work.grant.claims.manifest.mounts)
            .filter(|(mount, _)| mount.store.folder().is_some());
        for (number, (mount, rules)) in folders.enumerate() {
            let landed = mount.changes.iter().map(|change| Landed {
                path: change.path.clone(),
                old: change.on_host,
                new: change.new.as_ref().map(|new| (new.mode, new.hash)),
                renamed_from: change.renamed_from.clone(),
            });
            let mut landed: Vec<_> = landed.collect();
            // A commit of some paths also makes the folders that lead to them.
            let mut known = HashSet::new();
            for arrival in mount.changes.iter().filter(|change| change.on_host.is_none()) {
                for path in arrival.path.ancestors().take_while(|above| known.insert(above.clone())) {
                    if mount.change(&path).is_none() && mount.store.stat(&path)?.is_none() {
                        landed.push(Landed {
                            path,
                            old: None,
                            new: Some((FOLDER_MODE, Hash::default())),
                            renamed_from: None,
                        });
                    }
                }
            }
            landed.sort_by(|a, b| a.path.cmp(&b.path));
            disk::create_private_folder(&kept_folder(work, &receipt.id, number))?;
            record.push((rules.name.clone(), landed));
        }
        // Not synced: one that a power failure has torn fails to load, and the undo is refused.
        fs::write(folder(work, &receipt.id).join("list"), postcard::to_vec(&record).map_err(io::Error::other)?)
    };
    save().doing(|| "prepare the commit's undo".into())
}

/// Each mount's name and sorted changes.
pub fn load(work: &Work, receipt_id: &str) -> Option<Vec<(String, Vec<Landed>)>> {
    postcard::from_bytes(&fs::read(folder(work, receipt_id).join("list")).ok()?)
        .ok()
        .filter(|mounts: &Vec<_>| !mounts.is_empty())
}

pub fn forget(work: &Work, receipt_id: &str) {
    // What is left goes with a later commit, or with the task.
    fs::remove_dir_all(folder(work, receipt_id)).ok();
}
