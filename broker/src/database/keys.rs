//! The keys that may sign grants offline.

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::{Database, number};
use crate::error::Result;

/// A key only ever moves down this list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
pub enum Trust {
    Trusted,
    /// Its tasks go on, and it starts no more.
    Retired,
    Revoked,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    pub name: String,
    pub id: String,
    pub trust: Trust,
    pub added_ms: u64,
}

impl Database {
    pub fn keys(&self) -> Result<Vec<Key>> {
        self.rows("SELECT * FROM keys ORDER BY added_ms, name", [], |row| {
            let trust = match row.get("trust")? {
                0 => Trust::Trusted,
                1 => Trust::Retired,
                _ => Trust::Revoked,
            };
            Ok(Key { name: row.get("name")?, id: row.get("id")?, trust, added_ms: number(row, "added_ms")? })
        })
    }

    pub fn save_key(&self, key: &Key) -> Result<()> {
        let upsert = "INSERT INTO keys VALUES (?1, ?2, ?3, ?4) ON CONFLICT (id) DO UPDATE SET trust = max(trust, ?3)";
        self.reserve
            .spend_if_needed(|| self.execute(upsert, params![key.id, key.name, key.trust as u8, key.added_ms as i64]))
    }
}
