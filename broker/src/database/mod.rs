//! What the broker knows besides files, in SQLite. A write is on the disk before it returns.

mod answers;
mod keys;
mod marks;
mod receipts;
mod tasks;

use std::path::PathBuf;

use parking_lot::Mutex;
use rusqlite::{Connection, Params, Row};

pub use keys::{Key, Trust};
pub use marks::Origin;
pub use receipts::{Committed, Held, Receipt};
pub use tasks::TaskRow;

use crate::error::{Doing, Error, Result};
use crate::state::StateFolder;

const FILE: &str = "state.db";
/// Each leads to the next format of the whole state folder. Change none that was released.
const MIGRATIONS: [&str; 2] = [
    "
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
    CREATE INDEX receipts_by_task ON receipts (task_id);",
    "
    ALTER TABLE tasks ADD parent_id TEXT;
    ALTER TABLE tasks ADD issuer TEXT;
    ALTER TABLE tasks ADD manifest_name TEXT;
    ALTER TABLE tasks ADD manifest_text TEXT;
    CREATE INDEX tasks_by_age ON tasks (created_ms, name);
    CREATE TABLE redeemed (grant_id TEXT PRIMARY KEY, task_id TEXT NOT NULL, parent_id TEXT, read_bytes INTEGER) STRICT;
    CREATE INDEX redeemed_by_parent ON redeemed (parent_id);
    CREATE TABLE keys (
        id TEXT PRIMARY KEY, name TEXT NOT NULL UNIQUE, trust INTEGER NOT NULL, added_ms INTEGER NOT NULL
    ) STRICT;
    CREATE TABLE held (
        task_id TEXT PRIMARY KEY, digest TEXT NOT NULL, reason TEXT NOT NULL, asked_ms INTEGER NOT NULL
    ) STRICT;
    CREATE TABLE answers (
        key TEXT PRIMARY KEY, request BLOB NOT NULL, answer BLOB NOT NULL, saved_ms INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX answers_by_age ON answers (saved_ms);
    CREATE TABLE marks (task_id TEXT NOT NULL, mark TEXT NOT NULL, PRIMARY KEY (task_id, mark)) STRICT;
    CREATE TABLE traffic (task_id TEXT PRIMARY KEY, bytes INTEGER NOT NULL) STRICT;
    CREATE TABLE labels (
        path BLOB NOT NULL, label TEXT NOT NULL, task_id TEXT NOT NULL, task TEXT NOT NULL, PRIMARY KEY (path, label)
    ) STRICT;
    CREATE TABLE touches (
        path BLOB NOT NULL, workflow TEXT NOT NULL, task_id TEXT NOT NULL, task TEXT NOT NULL,
        touched_ms INTEGER NOT NULL, PRIMARY KEY (path, workflow)
    ) STRICT;",
];
/// Starts a query in which `family` is the task `?1` and all that were ever delegated from it.
const FAMILY: &str =
    "WITH RECURSIVE family(id) AS (SELECT ?1 UNION SELECT task_id FROM redeemed JOIN family ON parent_id = id)";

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
        if format > MIGRATIONS.len() as u32 {
            let path = state.path().display();
            return Err(Error::Precondition(format!(
                "{path} was written by a newer leasefs (format {format})\nUpgrade leasefs to use it."
            )));
        }
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")?;
        for (format, migration) in (1..).zip(MIGRATIONS).skip(format as usize) {
            connection.execute_batch(&format!("BEGIN; {migration} PRAGMA user_version = {format}; COMMIT;"))?;
        }
        connection.set_prepared_statement_cache_capacity(64);
        Ok(connection)
    }

    fn execute(&self, statement: &str, values: impl Params) -> Result<()> {
        Ok(self.connection.lock().prepare_cached(statement)?.execute(values).map(drop)?)
    }

    /// All in one transaction.
    fn execute_each<P: Params>(&self, statement: &str, rows: impl IntoIterator<Item = P>) -> Result<()> {
        let mut connection = self.connection.lock();
        let transaction = connection.transaction()?;
        rows.into_iter().try_for_each(|values| transaction.prepare_cached(statement)?.execute(values).map(drop))?;
        Ok(transaction.commit()?)
    }

    fn rows<T>(&self, query: &str, values: impl Params, read: impl Fn(&Row) -> rusqlite::Result<T>) -> Result<Vec<T>> {
        Ok(self.connection.lock().prepare_cached(query)?.query_map(values, read)?.collect::<Result<_, _>>()?)
    }
}

fn number(row: &Row, column: &str) -> rusqlite::Result<u64> {
    row.get::<_, i64>(column).map(|number| number as u64)
}
