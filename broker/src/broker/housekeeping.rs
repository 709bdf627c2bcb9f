//! What the broker does between requests, and whether it may go.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use leasefs_schema::TaskName;

use super::Broker;
use crate::lease::Ended;
use crate::task::Task;

/// A task that nobody has used for this long gives its memory back.
const UNLOAD_AFTER: Duration = Duration::from_secs(30);
/// What is known of a history that no task has used for this long is deleted.
const HISTORY_LIFETIME: Duration = Duration::from_hours(30 * 24);

/// The broker, kept from counting as idle.
pub struct Busy(Arc<Broker>);

impl std::ops::Deref for Busy {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut activity = self.0.activity.lock();
        *activity = (activity.0 - 1, Instant::now());
    }
}

impl Broker {
    pub fn busy(self: &Arc<Self>) -> Busy {
        self.activity.lock().0 += 1;
        Busy(self.clone())
    }

    /// What a broker that stops gives time to finish.
    pub fn has_work_under_way(&self) -> bool {
        let under_way = self.activity.lock().0;
        under_way > 0 || self.fleet.iter().any(|fleet| fleet.has_unsent())
    }

    pub fn idle_time(&self) -> Duration {
        let is_needed = self.has_work_under_way() || self.loaded_tasks().iter().any(|task| task.relies_on_memory());
        if is_needed { Duration::ZERO } else { self.activity.lock().1.elapsed() }
    }

    /// Signs and prunes the record, and frees what idle tasks hold.
    pub fn keep_house(&self) {
        self.audit.seal();
        if let Err(error) = self.audit.prune(self.config.keep_audit.0) {
            tracing::warn!(%error, "old audit records could not be deleted");
        }
        if let Err(error) = self.gate.database.prune_answers() {
            tracing::warn!(%error, "old answers could not be deleted");
        }
        self.gate.shown.drop_unused();
        self.unload_tasks_idle_for(UNLOAD_AFTER);
    }

    fn unload_tasks_idle_for(&self, time: Duration) {
        let mut loaded = self.loaded.lock();
        let is_busy = |(task, used): &&(Arc<Task>, Instant)| task.is_mounted() || used.elapsed() <= time;
        // Unloading a task takes it off the meter that its relatives draw on.
        let busy: HashSet<String> = loaded.values().filter(is_busy).map(|(task, _)| task.root().id.clone()).collect();
        let is_idle = |_: &TaskName, (task, _): &mut (Arc<Task>, Instant)| {
            // A revocation or a freeze that could not be saved exists only here.
            let is_unsaved = || {
                let (revoked, frozen) =
                    (task.lease.check() == Err(Ended::Revoked), task.lease.terms().freeze.is_some());
                (revoked || frozen)
                    && !matches!(self.gate.database.task(&task.name), Ok(Some(row)) if row.revoked || (!revoked && row.terms.freeze.is_some()))
            };
            Arc::strong_count(task) == 1 && !busy.contains(&task.root().id) && !task.relies_on_memory() && !is_unsaved()
        };
        // Collected, so that they are freed after the lock is released.
        let _idle: Vec<_> = loaded.extract_if(is_idle).collect();
        drop(loaded);
    }

    /// They are caches, so failing to delete one loses nothing.
    pub(super) fn prune_histories(&self) {
        for entry in std::fs::read_dir(self.state.histories()).into_iter().flatten().flatten() {
            let last_used = entry.path().join("lock").metadata().and_then(|lock| lock.modified());
            if last_used.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > HISTORY_LIFETIME)) {
                std::fs::remove_dir_all(entry.path()).ok();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use leasefs_proto::v1::GrantRequest;

    use super::*;
    use crate::credential::Described;
    use crate::state::StateFolder;
    use crate::task::Loan;

    #[test]
    fn a_loan_outlasts_idleness_until_its_task_ends() {
        let (state, project) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let broker = Broker::open(StateFolder::open(state.path()).unwrap(), Default::default()).unwrap();
        let request = GrantRequest { directory: project.path().display().to_string(), ..Default::default() };
        for for_one_run in [false, true] {
            let value = "Bearer 0123456789".into();
            let described = Described { hosts: vec!["site.test".into()], header: None, value, variable: None };
            let loan = Loan { credential: Arc::new(described.try_into().unwrap()), for_one_run };
            broker.grant(&request).unwrap().task.loans.lock().insert("site".into(), loan);
        }

        broker.unload_tasks_idle_for(Duration::ZERO);
        assert_eq!(Vec::from_iter(broker.loaded_tasks().iter().map(|task| task.credential("site").is_some())), [true]);
        assert!(broker.idle_time().is_zero());
        assert!(!broker.has_work_under_way(), "a loan does not delay a stop");
        broker.revoke(&broker.loaded_tasks());
        broker.unload_tasks_idle_for(Duration::ZERO);
        assert!(broker.loaded_tasks().is_empty() && !broker.idle_time().is_zero());
    }
}
