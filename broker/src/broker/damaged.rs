//! Deleting a task whose stored grant cannot be trusted, and which therefore never loads.

use leasefs_schema::TaskName;

use super::Broker;
use crate::audit::{Entry, Kind};
use crate::error::{Error, Result};
use crate::monitor::QUARANTINED;
use crate::task::kept_as_evidence;

impl Broker {
    pub fn is_damaged(&self, name: &TaskName) -> bool {
        matches!(self.task(name), Err(Error::Damaged { task, .. }) if task == *name)
    }

    /// Its delegates keep their work, and get no access.
    pub fn discard_damaged(&self, name: &TaskName, even_quarantined: bool) -> Result<()> {
        let database = &self.gate.database;
        let id = database.task(name)?.ok_or_else(|| Error::NoTask(name.clone()))?.id;
        if !even_quarantined && database.marks(&id)?.iter().any(|mark| mark == QUARANTINED) {
            return Err(kept_as_evidence(name));
        }
        self.audit.attest(Entry::new(Kind::Discard, "discard").of(name.as_str(), ""))?;
        database.revoke_family(&id)?;
        database.delete_task(&id)?;
        self.delete_files(name, &self.state.task(&id))
    }
}
