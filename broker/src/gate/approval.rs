//! A person's approval of one change set, kept until a commit uses it. A later edit changes the
//! digest, and so voids it.

use std::fs;
use std::path::PathBuf;

use crate::audit::{Entry, Kind};
use crate::disk::{self, if_present};
use crate::error::{Doing, Error, Result};
use crate::task::Work;

fn file(work: &Work) -> PathBuf {
    work.task.folder.join("approval")
}

pub fn record(work: &Work, action: &str, digest: &str, approver: &str) -> Result<()> {
    work.record(Entry::new(Kind::Approval, action).with_detail(format!("{digest} by {approver}")))
}

/// Approves the change set with this digest, or takes any approval back.
pub fn answer(work: &Work, digest: &str, approve: bool, approver: &str) -> Result<()> {
    let digest = blake3::Hash::from_hex(digest.trim())
        .map_err(|_| Error::Invalid("a digest is 64 hexadecimal digits; `leasefs diff` prints it".into()))?;
    record(work, if approve { "approve" } else { "deny" }, &digest.to_hex(), approver)?;
    if !approve {
        return forget(work);
    }
    let save = || {
        disk::create_private_folder(&work.task.folder)
            .and_then(|()| disk::replace_durably(&file(work), format!("{digest} {approver}").as_bytes()))
    };
    save().doing(|| "save the approval".into())
}

/// Who has approved the change set with this digest.
pub fn approver(work: &Work, digest: &str) -> Result<Option<String>> {
    let text = if_present(fs::read_to_string(file(work))).doing(|| "read the approval".into())?.unwrap_or_default();
    Ok(text.split_once(' ').filter(|(approved, _)| *approved == digest).map(|(_, approver)| approver.to_owned()))
}

pub fn forget(work: &Work) -> Result<()> {
    if_present(fs::remove_file(file(work))).map(drop).doing(|| "remove the approval".into())
}
