//! What has been committed, and what waits for approval.

use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use super::{Database, FAMILY, number};
use crate::error::Result;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Receipt {
    pub id: String,
    pub digest: String,
    pub message: String,
    pub committed_ms: u64,
    pub envelope: String,
    pub size: Committed,
}

/// What commits have put into a store, and taken out of it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Committed {
    pub bytes: u64,
    pub deletions: u64,
}

/// A commit that was turned away for want of approval.
pub struct Held {
    pub task: String,
    pub digest: String,
    pub reason: String,
    pub asked_ms: u64,
}

impl Committed {
    fn from_row(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self { bytes: number(row, "bytes")?, deletions: number(row, "deletions")? })
    }
}

impl Database {
    /// Saving one again, as after a crash, changes nothing.
    pub fn save_receipt(&self, task_id: &str, receipt: &Receipt) -> Result<()> {
        let Receipt { id, digest, message, committed_ms, envelope, size } = receipt;
        self.execute(
            "INSERT OR IGNORE INTO receipts VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                id,
                task_id,
                digest,
                message,
                *committed_ms as i64,
                envelope,
                size.bytes as i64,
                size.deletions as i64
            ],
        )
    }

    /// By the task and by all that were ever delegated from it.
    pub fn committed(&self, task_id: &str) -> Result<Committed> {
        let sums = "SELECT ifnull(sum(bytes), 0) AS bytes, ifnull(sum(deletions), 0) AS deletions";
        let query = format!("{FAMILY} {sums} FROM receipts WHERE task_id IN family");
        Ok(self.rows(&query, [task_id], Committed::from_row)?[0])
    }

    pub fn receipts(&self, task_id: &str) -> Result<Vec<Receipt>> {
        self.rows("SELECT * FROM receipts WHERE task_id = ? ORDER BY rowid", [task_id], |row| {
            Ok(Receipt {
                id: row.get("id")?,
                digest: row.get("digest")?,
                message: row.get("message")?,
                committed_ms: number(row, "committed_ms")?,
                envelope: row.get("envelope")?,
                size: Committed::from_row(row)?,
            })
        })
    }

    pub fn hold(&self, task_id: &str, digest: &str, reason: &str, asked_ms: u64) -> Result<()> {
        self.execute("REPLACE INTO held VALUES (?, ?, ?, ?)", params![task_id, digest, reason, asked_ms as i64])
    }

    pub fn release(&self, task_id: &str) -> Result<()> {
        self.execute("DELETE FROM held WHERE task_id = ?", [task_id])
    }

    pub fn held(&self) -> Result<Vec<Held>> {
        self.rows("SELECT name, held.* FROM held JOIN tasks ON id = task_id ORDER BY asked_ms", [], |row| {
            let (task, digest, reason) = (row.get("name")?, row.get("digest")?, row.get("reason")?);
            Ok(Held { task, digest, reason, asked_ms: number(row, "asked_ms")? })
        })
    }
}
