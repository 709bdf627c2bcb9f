//! The answers to calls that came with an idempotency key.

use rusqlite::params;

use super::Database;
use crate::error::Result;
use crate::time::now_ms;

const LIFETIME_MS: u64 = 24 * 60 * 60 * 1000;

impl Database {
    /// The hash of the request, and its encoded answer.
    pub fn answer(&self, key: &str) -> Result<Option<([u8; 32], Vec<u8>)>> {
        let query = "SELECT request, answer FROM answers WHERE key = ?";
        Ok(self.rows(query, [key], |row| Ok((row.get(0)?, row.get(1)?)))?.pop())
    }

    pub fn save_answer(&self, key: &str, request: [u8; 32], answer: &[u8]) -> Result<()> {
        self.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", params![key, request, answer, now_ms() as i64])
    }

    pub fn prune_answers(&self) -> Result<()> {
        self.execute("DELETE FROM answers WHERE saved_ms < ?", [now_ms().saturating_sub(LIFETIME_MS) as i64])
    }
}
