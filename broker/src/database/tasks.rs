//! Tasks, and which was delegated from which.

use leasefs_schema::{TaskName, Token};
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Row, params};
use serde_json::json;

use super::{Database, FAMILY, number};
use crate::error::Result;
use crate::lease::Terms;
use crate::quota::Usage;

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
    /// The id of the task that it was delegated from.
    pub parent: Option<String>,
    /// The key id that signed its grant offline.
    pub issuer: Option<String>,
    /// The name and text of its manifest, for citing lines.
    pub manifest_file: Option<(String, String)>,
}

impl FromSql for Terms {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map_err(|error| FromSqlError::Other(error.into()))
    }
}

impl Database {
    pub fn task(&self, name: &TaskName) -> Result<Option<TaskRow>> {
        Ok(self.rows("SELECT * FROM tasks WHERE name = ?", [name.as_str()], task_row)?.pop())
    }

    pub fn task_by_id(&self, id: &str) -> Result<Option<TaskRow>> {
        Ok(self.rows("SELECT * FROM tasks WHERE id = ?", [id], task_row)?.pop())
    }

    /// Up to `limit` tasks after the one made at this time with this name, oldest first.
    pub fn task_names(&self, after: (u64, &str), limit: u32) -> Result<Vec<TaskName>> {
        let query = "SELECT name FROM tasks WHERE (created_ms, name) > (?, ?) ORDER BY created_ms, name LIMIT ?";
        self.rows(query, params![after.0 as i64, after.1, limit], name)
    }

    /// The tasks that were delegated from this one, each after its parent.
    pub fn delegates(&self, id: &str) -> Result<Vec<TaskName>> {
        let query = format!("{FAMILY} SELECT name FROM tasks WHERE id IN family AND id != ?1 ORDER BY length(name)");
        self.rows(&query, [id], name)
    }

    /// How many delegations to sub-agents have been redeemed under this task.
    pub fn count_delegations(&self, id: &str) -> Result<u64> {
        let query = format!("{FAMILY} SELECT count(*) AS count FROM redeemed WHERE parent_id IN family");
        Ok(self.rows(&query, [id], |row| number(row, "count"))?[0])
    }

    /// Leaves what the holder of this grant has read on its parents' quotas, for after it is discarded.
    pub fn save_reading(&self, grant: &str, bytes: u64) -> Result<()> {
        let update = "UPDATE redeemed SET read_bytes = ? WHERE grant_id = ?";
        self.reserve.spend_if_needed(|| self.execute(update, params![bytes as i64, grant]))
    }

    /// What the task's family has used up for good.
    pub fn spent(&self, id: &str) -> Result<Usage> {
        let query =
            format!("{FAMILY} SELECT ifnull(sum(read_bytes), 0) AS sum FROM redeemed WHERE parent_id IN family");
        let read_bytes = self.rows(&query, [id], |row| number(row, "sum"))?[0];
        Ok(Usage { read_bytes, deletions: self.committed(id)?.deletions, ..Usage::default() })
    }

    pub fn is_redeemed(&self, grant: &str) -> Result<bool> {
        Ok(!self.rows("SELECT 1 FROM redeemed WHERE grant_id = ?", [grant], |_| Ok(()))?.is_empty())
    }

    /// Adds a task or replaces its token. A revocation is never taken back. `redeemed` is the id of
    /// a grant that others signed, which is then spent.
    pub fn save_task(&self, task: &TaskRow, redeemed: Option<&str>) -> Result<()> {
        let upsert = "INSERT INTO tasks VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12) ON CONFLICT (id) \
            DO UPDATE SET token = ?3, default_manifest = ?5, terms = ?7, issuer = ?10, manifest_name = ?11, manifest_text = ?12";
        let (file_name, text) = task.manifest_file.clone().unzip();
        let values = params![
            task.id,
            task.name.as_str(),
            task.token.expose(),
            task.revoked,
            task.default_manifest,
            task.created_ms as i64,
            json!(task.terms).to_string(),
            task.audit_seq as i64,
            task.parent,
            task.issuer,
            file_name,
            text
        ];
        let mut connection = self.connection.lock();
        let transaction = connection.transaction()?;
        transaction.prepare_cached(upsert)?.execute(values)?;
        if let Some(grant) = redeemed {
            transaction.execute("INSERT INTO redeemed VALUES (?, ?, ?, 0)", params![grant, task.id, task.parent])?;
        }
        Ok(transaction.commit()?)
    }

    pub fn save_terms(&self, id: &str, terms: Terms) -> Result<()> {
        let update = "UPDATE tasks SET terms = ? WHERE id = ?";
        self.reserve.spend_if_needed(|| self.execute(update, params![json!(terms).to_string(), id]))
    }

    pub fn revoke_tasks(&self, ids: &[&str]) -> Result<()> {
        let update = "UPDATE tasks SET revoked = 1 WHERE id IN (SELECT value FROM json_each(?))";
        self.reserve.spend_if_needed(|| self.execute(update, [json!(ids).to_string()]))
    }

    pub fn revoke_family(&self, id: &str) -> Result<()> {
        let update = format!("{FAMILY} UPDATE tasks SET revoked = 1 WHERE id IN family");
        self.reserve.spend_if_needed(|| self.execute(&update, [id]))
    }

    /// Its receipts stay, and so does the fact that its tokens are spent.
    pub fn delete_task(&self, id: &str) -> Result<()> {
        self.reserve.spend_if_needed(|| self.execute("DELETE FROM tasks WHERE id = ?", [id]))?;
        // Nothing reads these any more, so one that stays does no harm.
        for table in ["marks", "traffic", "held"] {
            self.execute(&format!("DELETE FROM {table} WHERE task_id = ?"), [id]).ok();
        }
        Ok(())
    }
}

fn name(row: &Row) -> rusqlite::Result<TaskName> {
    Ok(TaskName::try_from(row.get::<_, String>("name")?).map_err(|error| FromSqlError::Other(error.into()))?)
}

fn task_row(row: &Row) -> rusqlite::Result<TaskRow> {
    Ok(TaskRow {
        id: row.get("id")?,
        name: name(row)?,
        token: Token::new(&row.get::<_, String>("token")?),
        revoked: row.get("revoked")?,
        default_manifest: row.get("default_manifest")?,
        created_ms: number(row, "created_ms")?,
        terms: row.get("terms")?,
        audit_seq: number(row, "audit_seq")?,
        parent: row.get("parent_id")?,
        issuer: row.get("issuer")?,
        manifest_file: row.get::<_, Option<_>>("manifest_name")?.zip(row.get("manifest_text")?),
    })
}
