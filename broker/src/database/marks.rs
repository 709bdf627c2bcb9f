//! What the monitor knows of tasks and paths.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use super::{Database, number};
use crate::error::Result;
use crate::time::now_ms;

/// The task that brought something to a path. It may be gone by now.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub id: String,
    pub name: String,
}

fn origin(row: &Row) -> rusqlite::Result<Origin> {
    Ok(Origin { id: row.get("task_id")?, name: row.get("task")? })
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

impl Database {
    pub fn marks(&self, task: &str) -> Result<Vec<String>> {
        self.rows("SELECT mark FROM marks WHERE task_id = ?", [task], |row| row.get(0))
    }

    pub fn add_mark(&self, task: &str, mark: &str) -> Result<()> {
        self.reserve.spend_if_needed(|| self.execute("INSERT OR IGNORE INTO marks VALUES (?, ?)", [task, mark]))
    }

    pub fn remove_mark(&self, task: &str, mark: &str) -> Result<()> {
        self.execute("DELETE FROM marks WHERE task_id = ? AND mark = ?", [task, mark])
    }

    pub fn traffic(&self, task: &str) -> Result<u64> {
        Ok(self
            .rows("SELECT bytes FROM traffic WHERE task_id = ?", [task], |row| number(row, "bytes"))?
            .pop()
            .unwrap_or(0))
    }

    pub fn save_traffic(&self, task: &str, bytes: u64) -> Result<()> {
        let upsert = "INSERT INTO traffic VALUES (?1, ?2) ON CONFLICT DO UPDATE SET bytes = max(bytes, ?2)";
        self.execute(upsert, params![task, bytes as i64])
    }

    pub fn labels(&self) -> Result<Vec<(PathBuf, String, Origin)>> {
        let read = |row: &Row| Ok((OsString::from_vec(row.get("path")?).into(), row.get("label")?, origin(row)?));
        self.rows("SELECT * FROM labels", [], read)
    }

    pub fn add_labels(&self, paths: &[PathBuf], label: &str, from: &Origin) -> Result<()> {
        let rows = paths.iter().map(|path| (bytes(path), label, &from.id, &from.name));
        self.execute_each("INSERT OR REPLACE INTO labels VALUES (?, ?, ?, ?)", rows)
    }

    /// Of `path` and what is under it. Also forgets which workflows touched those.
    pub fn clear_labels(&self, path: &Path) -> Result<()> {
        let folder = [bytes(path).trim_suffix(b"/"), b"/"].concat();
        ["labels", "touches"].into_iter().try_for_each(|table| {
            let delete = format!("DELETE FROM {table} WHERE path = ?1 OR substr(path, 1, length(?2)) = ?2");
            self.execute(&delete, params![bytes(path), folder])
        })
    }

    pub fn add_touches(&self, paths: &[PathBuf], workflow: &str, by: &Origin) -> Result<()> {
        let rows = paths.iter().map(|path| (bytes(path), workflow, &by.id, &by.name, now_ms() as i64));
        self.execute_each("INSERT OR REPLACE INTO touches VALUES (?, ?, ?, ?, ?)", rows)
    }

    /// The last task of each other workflow that has read or committed the path since then.
    pub fn touches(&self, path: &Path, other_than: &str, since_ms: u64) -> Result<Vec<Origin>> {
        let query = "SELECT * FROM touches WHERE path = ? AND workflow != ? AND touched_ms >= ?";
        self.rows(query, params![bytes(path), other_than, since_ms as i64], origin)
    }
}
