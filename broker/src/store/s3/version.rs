//! What is known of one version of an object.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use object_store::path::Path as Key;
use object_store::{Attribute, Attributes};
use tokio::sync::OnceCell;

use crate::store::{Entry, Kind, Version};
use crate::time::Time;

pub const HASH: &str = "leasefs-blake3";
pub const EXECUTABLE: &str = "leasefs-executable";

#[derive(Clone, PartialEq, Eq)]
pub struct Stamp {
    /// With its quotes.
    pub etag: String,
    pub size: u64,
    pub modified_secs: i64,
}

impl Stamp {
    pub fn new(etag: &str, size: u64, modified_secs: i64) -> Self {
        Self { etag: format!("\"{}\"", etag.trim_matches('"')), size, modified_secs }
    }
}

/// What only the object's metadata says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Details {
    pub is_executable: bool,
    pub hash: Option<blake3::Hash>,
}

impl Details {
    pub fn of(attributes: &Attributes) -> Self {
        let value = |name: &'static str| attributes.get(&Attribute::Metadata(name.into())).map(|value| &**value);
        // No content has the hash that stands for an unreadable one.
        let hash = value(HASH).map(|hex| blake3::Hash::from_hex(hex).unwrap_or([0; 32].into()));
        Self { is_executable: value(EXECUTABLE) == Some("true"), hash }
    }
}

pub struct Object {
    pub key: Key,
    pub stamp: Stamp,
    pub details: OnceLock<Details>,
    pub described: OnceCell<()>,
    /// The server has served this version, and its hash is right if it has one.
    pub opened: OnceCell<()>,
    /// The server no longer has this version.
    pub is_gone: AtomicBool,
}

impl Object {
    pub fn entry(&self) -> Entry {
        let (Stamp { etag, size, modified_secs }, details) = (&self.stamp, self.details.get());
        let mtime = Time { secs: *modified_secs, nanos: 0 };
        let ctime = if details.is_some() { mtime } else { Version::UNKNOWN_CHANGE };
        let version = Version { ino: xxhash_rust::xxh3::xxh3_64(etag.as_bytes()), size: *size, mtime, ctime };
        Entry::plain(Kind::File, details.is_some_and(|details| details.is_executable), version)
    }
}
