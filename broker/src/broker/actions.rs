//! Revoking, quarantining, freezing and thawing the tasks of a target, on this host.
//!
//! Each takes effect in a first step that waits for nobody, so that a fleet's orders apply in turn.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::Broker;
use super::access::Selected;
use crate::error::{Error, Result};
use crate::fleet::{Action, Target};
use crate::lease::FREEZING_TIME;
use crate::task::Task;

#[derive(Default)]
pub struct Acted {
    pub tasks: Vec<Arc<Task>>,
    /// What could not be done, a line each.
    pub faults: Vec<String>,
    pub exports: Vec<PathBuf>,
    /// False if a restart would undo it.
    pub is_saved: bool,
}

impl Broker {
    pub fn begin(&self, action: &Action, target: &Target, given_ms: u64) -> Result<Acted> {
        let Selected { tasks: selected, mut faults } = self.select(target)?;
        let (tasks, saved) = match action {
            Action::Revoke | Action::Quarantine => {
                let tasks = self.with_delegates(selected)?;
                let marked =
                    tasks.iter().filter(|_| *action == Action::Quarantine).map(|task| task.subject.quarantine());
                let marked = marked.fold(Ok(()), Result::and);
                let saved = self.begin_revocation(&tasks).and(marked);
                (tasks, saved)
            }
            Action::Freeze => {
                let saved = self.begin_freeze(&selected, given_ms);
                (self.with_delegates(selected)?, saved)
            }
            Action::Thaw { person, asked_ms } => {
                let is_later =
                    |task: &Arc<Task>| task.lease.terms().freeze.is_some_and(|freeze| freeze.start_ms() > *asked_ms);
                let is_held = |task: &Task| task.lease.terms().freeze.is_some() || task.subject.has_own_restrictions();
                let (tasks, others): (Vec<_>, Vec<_>) =
                    selected.into_iter().filter(|task| !is_later(task)).partition(|task| is_held(task));
                let held_above = |task: &Arc<Task>| {
                    Some((task.name.clone(), task.lineage().find(|task| is_held(task))?.name.clone()))
                };
                if let Some((delegate, above)) = others.iter().filter(|_| tasks.is_empty()).find_map(held_above) {
                    return Err(Error::Precondition(format!(
                        "task {delegate} is held back because task {above} is frozen or restricted\n`leasefs thaw {above}` resumes it."
                    )));
                }
                tasks.iter().try_for_each(|task| self.thaw(task, person))?;
                (tasks, Ok(()))
            }
        };
        let is_saved = saved.is_ok();
        // A revocation is saved again when it is finished.
        faults.extend(
            saved.err().filter(|_| *action != Action::Revoke).map(|error| format!("it was not saved: {error}")),
        );
        Ok(Acted { tasks, faults, exports: Vec::new(), is_saved })
    }

    /// When it returns, the kernels have dropped what the tasks may no longer read.
    pub fn finish(&self, action: &Action, mut acted: Acted) -> Acted {
        match action {
            _ if acted.tasks.is_empty() => {}
            Action::Revoke => acted.faults.extend(self.revoke(&acted.tasks)),
            Action::Quarantine => {
                acted.faults.extend(self.revoke(&acted.tasks));
                for task in &acted.tasks {
                    match self.export_evidence(task) {
                        Ok(folder) => acted.exports.push(folder),
                        Err(error) => {
                            acted.faults.push(format!("task {} is kept, but was not exported: {error}", task.name))
                        }
                    }
                }
            }
            Action::Freeze => {
                std::thread::sleep(FREEZING_TIME + Duration::from_millis(1));
                acted
                    .faults
                    .extend(acted.tasks.iter().filter_map(|task| Some(task.flush(|_| true).err()?.to_string())));
            }
            Action::Thaw { .. } => {}
        }
        acted
    }
}
