//! Tasks and receipts, in SQLite. A write is on the disk before it returns.

use std::path::PathBuf;

use leasefs_schema::{TaskName, Token};
use parking_lot::Mutex;
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::error::{Doing, Error, Result};
use crate::lease::Terms;
use crate::state::StateFolder;

const FILE: &str = "state.db";
/// The format of the whole state folder.
const FORMAT: u32 = 1;

const TABLES: &str = "
    CREATE TABLE tasks (
        id TEXT PRIMARY KEY,
        name TEXT NOT NULL UNIQUE,
        token TEXT NOT NULL,
        revoked INTEGER NOT NULL,
        default_manifest INTEGER NOT NULL,
        created_ms INTEGER NOT NULL,
        terms TEXT NOT NULL,
        audit_seq INTEGER NOT NULL
    ) STRICT;
    CREATE TABLE receipts (
        id TEXT PRIMARY KEY,
        task_id TEXT NOT NULL,
        digest TEXT NOT NULL,
        message TEXT NOT NULL,
        committed_ms INTEGER NOT NULL,
        envelope TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        deletions INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX receipts_by_task ON receipts (task_id);";

#[derive(Debug, Clone)]
pub struct TaskRow {
    /// Names the task's folder, and is never used again.
    pub id: String,
    pub name: TaskName,
    /// The one token that is good for the task.
    pub token: Token,
    pub revoked: bool,
    pub default_manifest: bool,
    pub created_ms: u64,
    pub terms: Terms,
    /// The audit record up to here is older than the task, and may be about another of its name.
    pub audit_seq: u64,
}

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

impl Committed {
    fn from_row(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self { bytes: row.get::<_, i64>("bytes")? as u64, deletions: row.get::<_, i64>("deletions")? as u64 })
    }
}

pub struct Database {
    connection: Mutex<Connection>,
    reserve: Reserve,
}

/// A file that holds disk space back, for revoking and discarding when others have filled the disk.
struct Reserve(PathBuf);

impl Reserve {
    const BYTES: u64 = 1 << 20;

    /// On a disk that is full already there is nothing to hold back.
    fn hold(&self) {
        let allocate = |file| Ok(rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, Self::BYTES)?);
        let has_room = rustix::fs::statvfs(self.0.parent().unwrap_or(&self.0))
            .is_ok_and(|disk| disk.f_bavail * disk.f_frsize > 2 * Self::BYTES);
        has_room.then(|| crate::disk::private_file().open(&self.0).and_then(allocate));
    }

    fn spend_if_needed<T>(&self, write: impl Fn() -> Result<T>) -> Result<T> {
        let outcome = write().or_else(|error| if std::fs::remove_file(&self.0).is_ok() { write() } else { Err(error) });
        self.hold();
        outcome
    }
}

impl FromSql for Terms {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map_err(|error| FromSqlError::Other(error.into()))
    }
}

impl Database {
    pub fn open(state: &StateFolder) -> Result<Self> {
        let reserve = Reserve(state.path().join("reserve"));
        Ok(Self { connection: Mutex::new(reserve.spend_if_needed(|| Self::connect(state))?), reserve })
    }

    fn connect(state: &StateFolder) -> Result<Connection> {
        // Made here so that it is private; SQLite gives its other files the same mode.
        state.file(FILE).doing(|| format!("create {FILE}"))?;
        let connection = Connection::open(state.path().join(FILE))?;
        let format: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if format > FORMAT {
            let path = state.path().display();
            return Err(Error::Precondition(format!(
                "{path} was written by a newer leasefs (format {format})\nUpgrade leasefs to use it."
            )));
        }
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")?;
        if format == 0 {
            connection.execute_batch(&format!("BEGIN; {TABLES} PRAGMA user_version = {FORMAT}; COMMIT;"))?;
        }
        Ok(connection)
    }

    pub fn task(&self, name: &TaskName) -> Result<Option<TaskRow>> {
        Ok(self
            .connection
            .lock()
            .prepare_cached("SELECT * FROM tasks WHERE name = ?")?
            .query_row([name.as_str()], task_row)
            .optional()?)
    }

    pub fn tasks(&self) -> Result<Vec<TaskRow>> {
        let connection = self.connection.lock();
        let mut statement = connection.prepare_cached("SELECT * FROM tasks ORDER BY created_ms, name")?;
        Ok(statement.query_map([], task_row)?.collect::<Result<_, _>>()?)
    }

    /// Adds a task or replaces its token. A revocation is never taken back.
    pub fn save_task(&self, task: &TaskRow) -> Result<()> {
        let upsert = "INSERT INTO tasks VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) \
                      ON CONFLICT (id) DO UPDATE SET token = ?3, default_manifest = ?5, terms = ?7";
        let values = params![
            task.id,
            task.name.as_str(),
            task.token.expose(),
            task.revoked,
            task.default_manifest,
            task.created_ms as i64,
            json!(task.terms).to_string(),
            task.audit_seq as i64
        ];
        Ok(self.connection.lock().prepare_cached(upsert)?.execute(values).map(drop)?)
    }

    pub fn save_terms(&self, id: &str, terms: Terms) -> Result<()> {
        Ok(self
            .connection
            .lock()
            .prepare_cached("UPDATE tasks SET terms = ? WHERE id = ?")?
            .execute(params![json!(terms).to_string(), id])
            .map(drop)?)
    }

    pub fn revoke_tasks(&self, ids: &[&str]) -> Result<()> {
        let update = "UPDATE tasks SET revoked = 1 WHERE id IN (SELECT value FROM json_each(?))";
        self.reserve
            .spend_if_needed(|| Ok(self.connection.lock().execute(update, [json!(ids).to_string()]).map(drop)?))
    }

    /// Its receipts stay.
    pub fn delete_task(&self, id: &str) -> Result<()> {
        self.reserve
            .spend_if_needed(|| Ok(self.connection.lock().execute("DELETE FROM tasks WHERE id = ?", [id]).map(drop)?))
    }

    /// Saving one again, as after a crash, changes nothing.
    pub fn save_receipt(&self, task_id: &str, receipt: &Receipt) -> Result<()> {
        let values = params![
            receipt.id,
            task_id,
            receipt.digest,
            receipt.message,
            receipt.committed_ms as i64,
            receipt.envelope,
            receipt.size.bytes as i64,
            receipt.size.deletions as i64
        ];
        Ok(self
            .connection
            .lock()
            .execute("INSERT OR IGNORE INTO receipts VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)
            .map(drop)?)
    }

    pub fn committed(&self, task_id: &str) -> Result<Committed> {
        let sums = "SELECT ifnull(sum(bytes), 0) AS bytes, ifnull(sum(deletions), 0) AS deletions FROM receipts WHERE task_id = ?";
        Ok(self.connection.lock().prepare_cached(sums)?.query_row([task_id], Committed::from_row)?)
    }

    pub fn receipts(&self, task_id: &str) -> Result<Vec<Receipt>> {
        let connection = self.connection.lock();
        let mut statement = connection.prepare_cached("SELECT * FROM receipts WHERE task_id = ? ORDER BY rowid")?;
        let receipt = |row: &Row| {
            Ok(Receipt {
                id: row.get("id")?,
                digest: row.get("digest")?,
                message: row.get("message")?,
                committed_ms: row.get::<_, i64>("committed_ms")? as u64,
                envelope: row.get("envelope")?,
                size: Committed::from_row(row)?,
            })
        };
        Ok(statement.query_map([task_id], receipt)?.collect::<Result<_, _>>()?)
    }
}

fn task_row(row: &Row) -> rusqlite::Result<TaskRow> {
    let name = TaskName::try_from(row.get::<_, String>("name")?);
    Ok(TaskRow {
        id: row.get("id")?,
        name: name.map_err(|error| FromSqlError::Other(error.into()))?,
        token: Token::new(&row.get::<_, String>("token")?),
        revoked: row.get("revoked")?,
        default_manifest: row.get("default_manifest")?,
        created_ms: row.get::<_, i64>("created_ms")? as u64,
        terms: row.get("terms")?,
        audit_seq: row.get::<_, i64>("audit_seq")? as u64,
    })
}
