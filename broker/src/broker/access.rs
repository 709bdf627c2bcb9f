//! Changing the access of a task that has been granted, also while it runs.

use std::collections::HashSet;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use leasefs_schema::text::quote_path;
use leasefs_schema::{Amendment, Network, TaskName, Token};

use super::Broker;
use crate::asks::Answer;
use crate::audit::{Entry, Kind};
use crate::error::{Error, Result};
use crate::fleet::Target;
use crate::gate::Selection;
use crate::lease::{FREEZING_TIME, Terms};
use crate::task::{Grant, Task, Work};

pub struct Selected {
    pub tasks: Vec<Arc<Task>>,
    /// Why others could not be looked at. They have no access while that is so.
    pub faults: Vec<String>,
}

impl Broker {
    pub fn select(&self, target: &Target) -> Result<Selected> {
        let is_meant = |task: &Arc<Task>| {
            let (grant, name) = (task.grant(), task.name.as_str());
            let (manifest, issuer) = (&grant.claims.manifest, grant.row.issuer.as_deref().unwrap_or_default());
            target.covers(&task.id, name, &manifest.agent, &manifest.workflow, issuer)
        };
        let database = &self.gate.database;
        let names = match target {
            Target::Task(name) => return Ok(Selected { tasks: vec![self.task(name)?], faults: Vec::new() }),
            Target::Ids(ids) => {
                let rows = ids.iter().collect::<HashSet<_>>().into_iter().map(|id| database.task_by_id(id));
                rows.filter_map(Result::transpose).map(|row| Ok(row?.name)).collect::<Result<_>>()?
            }
            _ => database.task_names((0, ""), u32::MAX)?,
        };
        let mut selected = Selected { tasks: Vec::new(), faults: Vec::new() };
        for name in names {
            match self.task(&name) {
                Err(Error::NoTask(_)) => {}
                Err(damage @ (Error::Damaged { .. } | Error::Failed { .. })) => {
                    selected.faults.push(damage.to_string())
                }
                task => selected.tasks.extend(Some(task?).filter(is_meant)),
            }
        }
        Ok(selected)
    }

    /// These tasks, and all that were delegated from them.
    pub fn with_delegates(&self, mut tasks: Vec<Arc<Task>>) -> Result<Vec<Arc<Task>>> {
        let mut known: HashSet<String> = tasks.iter().map(|task| task.id.clone()).collect();
        for task in tasks.clone() {
            tasks.extend(self.delegates(&task)?.into_iter().filter(|delegate| known.insert(delegate.id.clone())));
        }
        Ok(tasks)
    }

    /// Starts the task's lease afresh. Its token's end does not move.
    pub fn renew(&self, task: &Task) -> Result<()> {
        if task.lease.is_over() {
            return Err(Error::Precondition(task.lease.explain()));
        }
        self.change_terms(task, Terms::renew)
    }

    fn change_terms(&self, task: &Task, change: impl FnOnce(&mut Terms)) -> Result<()> {
        let saving = self.saving_terms.lock();
        let terms = task.lease.change(change);
        task.wake_sessions();
        let saved = self.gate.database.save_terms(&task.id, terms);
        drop(saving);
        self.delegates(task)?.iter().for_each(|delegate| delegate.wake_sessions());
        saved
    }

    /// Pauses the tasks, in a moment, until they are thawed.
    pub(super) fn begin_freeze(&self, tasks: &[Arc<Task>], asked_ms: u64) -> Result<()> {
        let freeze = |task: &Arc<Task>| {
            // The processes of one that is paused have been stopped already.
            let notice = if task.lease.check().is_ok() { FREEZING_TIME } else { Duration::ZERO };
            self.change_terms(task, |terms| terms.freeze(asked_ms, notice))
        };
        let saved: Vec<_> = tasks.iter().map(freeze).collect();
        tasks.iter().for_each(|task| self.record_ending(task, Entry::new(Kind::Revocation, "freeze")));
        saved.into_iter().collect()
    }

    pub fn thaw(&self, task: &Task, person: &str) -> Result<()> {
        task.grant().record(&self.audit, Entry::new(Kind::Grant, "thaw").with_detail(format!("by {person}")))?;
        task.subject.pardon()?;
        self.change_terms(task, |terms| terms.freeze = None)
    }

    /// Grants or withdraws hosts, ports and credentials.
    pub fn amend_network(&self, name: &TaskName, change: Network, is_withdrawal: bool) -> Result<()> {
        let task = self.task(name)?;
        let _family = task.family.lock();
        let amended = self.with_work(name, |work| {
            let (mut grant, detail) = (work.rebound(), serde_json::json!(change).to_string());
            let manifest = &mut grant.claims.manifest;
            if is_withdrawal {
                manifest.network.withdraw(&change).map_err(Error::Precondition)?;
                self.record_ending(&task, Entry::new(Kind::Revocation, "withdraw network").with_detail(detail));
            } else {
                for port in change.publish.difference(&manifest.network.publish).filter(|_| task.is_mounted()) {
                    TcpListener::bind((Ipv4Addr::LOCALHOST, port.get())).map_err(|error| {
                        Error::Precondition(format!(
                            "cannot listen on localhost:{port} of the host: {error}\nPublish another port."
                        ))
                    })?;
                }
                manifest.network.add(change).map_err(Error::Invalid)?;
                if *manifest == work.grant.claims.manifest {
                    return Ok(());
                }
                task.subject.check_grant(manifest)?;
                work.record(Entry::new(Kind::Grant, "allow network").with_detail(detail))?;
            }
            self.change_rules(grant, work, is_withdrawal)
        });
        amended.and(self.have_delegates_follow(&task))
    }

    fn have_delegates_follow(&self, task: &Task) -> Result<()> {
        let follow = |delegate: &Arc<Task>| {
            delegate.work().and_then(|mut work| self.change_rules(work.rebound(), &mut work, true))
        };
        // One that fails must not keep the others from following.
        self.delegates(task)?.iter().map(follow).fold(Ok(()), Result::and)
    }

    /// Grants or withdraws single paths. The task's token stays good.
    pub fn amend(&self, name: &TaskName, amendment: Amendment, paths: &Selection) -> Result<()> {
        let task = self.task(name)?;
        let _family = task.family.lock();
        self.amend_one(name, amendment, paths).and(self.have_delegates_follow(&task))
    }

    fn amend_one(&self, name: &TaskName, amendment: Amendment, paths: &Selection) -> Result<()> {
        self.with_work(name, |work| {
            let mut grant = work.rebound();
            let mounts = &mut grant.claims.manifest.mounts;
            let authored = mounts.iter().take_while(|mount| !mount.is_implicit()).count();
            let (selected, mut amended) = (paths.resolve(&mounts[..authored])?, Vec::new());
            for (mount, paths) in mounts.iter_mut().zip(selected) {
                for path in paths {
                    mount.amend(amendment, &path).map_err(Error::Invalid)?;
                    amended.push(path.under(&mount.store));
                }
            }
            let (kind, action) = match amendment {
                Amendment::Read => (Kind::Grant, "allow"),
                Amendment::Write => (Kind::Grant, "allow writing"),
                Amendment::StopAsking => (Kind::Grant, "stop asking"),
                Amendment::Withdraw => (Kind::Revocation, "withdraw"),
            };
            for entry in amended.iter().map(|path| Entry::new(kind, action).at(path, None)) {
                if amendment == Amendment::Withdraw {
                    self.record_ending(work.task, entry)
                } else {
                    work.record(entry)?
                }
            }
            self.change_rules(grant, work, amendment == Amendment::Withdraw)
        })
    }

    /// With `even_unsaved`, rules that cannot be saved still hold for the running mount.
    fn change_rules(&self, mut grant: Grant, work: &mut Work, even_unsaved: bool) -> Result<()> {
        let saved = Token::sign(&grant.claims, &self.gate.key).map_err(Error::from).and_then(|token| {
            grant.row.token = token;
            let _saving = self.saving_terms.lock();
            grant.row.terms = work.task.lease.terms();
            self.gate.database.save_task(&grant.row, None)
        });
        let applied = if saved.is_ok() || even_unsaved { work.amend_grant(grant) } else { Ok(()) };
        saved.and(applied)
    }

    /// Answers the opens that wait for these paths. `for_task` spares later ones the wait.
    pub fn answer_asks(
        &self,
        name: &TaskName,
        paths: &Selection,
        answer: Answer,
        for_task: bool,
        person: &str,
    ) -> Result<()> {
        let task = self.task(name)?;
        let (grant, waiting) = (task.grant(), task.asks.list());
        let mounts: Vec<_> = grant.claims.manifest.authored_mounts().cloned().collect();
        let selected = mounts.iter().zip(paths.resolve(&mounts)?);
        let files: Vec<_> =
            selected.flat_map(|(mount, paths)| paths.into_iter().map(|path| path.under(&mount.store))).collect();
        if let Some(file) = files.iter().find(|file| waiting.iter().all(|ask| ask.path != **file)) {
            let file = quote_path(file.as_os_str().as_bytes());
            return Err(Error::Precondition(format!(
                "task {name} is not waiting to open {file}\n`leasefs approve` lists what is waiting."
            )));
        }
        for file in &files {
            let action = if answer == Answer::Yes { "approve" } else { "deny" };
            grant.record(
                &self.audit,
                Entry::new(Kind::Approval, action).at(file, None).with_detail(format!("by {person}")),
            )?;
        }
        if for_task && answer == Answer::Yes {
            self.amend(name, Amendment::StopAsking, paths)?;
        }
        files.iter().for_each(|file| task.asks.answer(file, answer));
        Ok(())
    }

    /// Refuses the tasks everything from now on. Their kernels may still hold what they have read.
    pub(super) fn begin_revocation(&self, tasks: &[Arc<Task>]) -> Result<()> {
        for task in tasks {
            task.announce_ending();
            task.lease.revoke();
            task.wake_sessions();
        }
        self.gate.database.revoke_tasks(&tasks.iter().map(|task| task.id.as_str()).collect::<Vec<_>>())
    }

    /// Returns what could not be stopped.
    pub fn revoke(&self, tasks: &[Arc<Task>]) -> Vec<String> {
        let saved = self.begin_revocation(tasks);
        let mut unstopped =
            Task::end_sessions(&Vec::from_iter(tasks.iter().map(Arc::as_ref)), |task| task.lease.explain());
        unstopped.extend(
            saved.err().map(|error| {
                format!("the revocation was not saved, so it lasts only until the broker restarts: {error}")
            }),
        );
        tasks.iter().for_each(|task| self.record_ending(task, Entry::new(Kind::Revocation, "revoke")));
        self.audit.seal();
        unstopped
    }

    /// Ending access must work even where recording it does not.
    pub(super) fn record_ending(&self, task: &Task, entry: Entry) {
        if let Err(error) = task.grant().record(&self.audit, entry) {
            tracing::warn!(task = %task.name, %error, "the end of some access is not on the record");
        }
    }
}
