//! The small text files that commands are given.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use leasefs_proto::v1::ManifestFile;
use leasefs_schema::MAX_MANIFEST_BYTES;

use crate::failure::{Failure, Result};

/// `what` names it in errors. A file past `limit` is cut one byte after it.
pub fn read_text(what: &str, path: &Path, limit: usize) -> Result<String> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read = File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| Failure::new(format!("cannot read the {what} {name}: {error}")))?;
    String::from_utf8(bytes)
        .map_err(|_| Failure::new(format!("the {what} {name} is not UTF-8 text\nSave it as UTF-8.")))
}

pub fn read_manifest(path: &Path) -> Result<ManifestFile> {
    Ok(ManifestFile { name: path.display().to_string(), text: read_text("manifest", path, MAX_MANIFEST_BYTES)? })
}

pub fn read_key(path: &Path) -> Result<String> {
    read_text("key", path, 1024)
}

pub fn read_public_key(path: &Path) -> Result<ed25519_dalek::VerifyingKey> {
    let not_a_key = || {
        Failure::new(format!(
            "{} is not a public key\nName a broker.pub, or what `leasefs key new` printed.",
            path.display()
        ))
    };
    leasefs_schema::token::parse_key_id(&read_key(path)?).ok_or_else(not_a_key)
}
