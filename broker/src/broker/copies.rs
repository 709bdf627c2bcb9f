//! Tasks that start with another task's work.

use leasefs_proto::v1::GrantRequest;
use leasefs_schema::{Mount, TaskName};

use super::grants::Granted;
use super::resolve::{Authored, Resolver, continued};
use super::{Broker, task_name};
use crate::audit::{Entry, Kind};
use crate::error::{Doing, Error, FsResult, Result};
use crate::lease::Ended;
use crate::task::{Grant, Task};
use crate::{gate, snapshots};

impl Broker {
    /// A new task with the rules and the work of `from`, as it is or as a snapshot has it.
    pub fn fork(&self, from: &TaskName, name: &TaskName, snapshot: Option<&str>) -> Result<Granted> {
        let source = self.task(from)?;
        if source.grant().row.parent.is_some() {
            return Err(Error::Precondition(format!(
                "task {from} was delegated, and a fork would escape its parent\nTake a snapshot instead."
            )));
        }
        let author = |_: Option<&Grant>| Ok(Authored { sibling: Some(source.grant()), ..continued(&source.grant()) });
        let fill = |grant: &Grant| {
            self.with_work(from, |work| {
                // No fresh grant lifts these, so a fork must not either.
                if let Err(Ended::Revoked | Ended::Frozen) = source.lease.check() {
                    return Err(Error::Denied(source.lease.explain()));
                }
                grant.record(&self.audit, Entry::new(Kind::Grant, "fork").with_detail(format!("of {from}")))?;
                snapshots::fork(work, snapshot, self.state.task(&grant.row.id))?;
                // Afterwards, since a running task may take on labels until its files are copied.
                source.subject.bequeath(&Task::new(self, grant.clone(), None)?.subject, &grant.claims.manifest)
            })
        };
        let resolver = Resolver { request: &GrantRequest::default(), state: &self.state, stores: &self.stores };
        let taken = || Error::Precondition(format!("task {name} exists\nGive the fork a new name."));
        self.create(name, None, &resolver, &author, &fill)?.ok_or_else(taken)
    }

    /// Gives a task that is not saved yet the scratch and ignored files of the task named `from`.
    pub(super) fn inherit(&self, grant: &Grant, from: &str) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        let heir = Task::new(self, grant.clone(), None)?;
        let mut heir = heir.work()?;
        self.with_work(&task_name(from)?, |giver| {
            let (givers, heirs) = (giver.mounts(), heir.mounts());
            if givers[0].store != heirs[0].store {
                return Err(Error::Precondition(format!(
                    "task {from} belongs to {}\nName a task of this project.",
                    givers[0].store
                )));
            }
            giver.task.check_is_not_evidence()?;
            giver.collect_mapped_writes()?;
            for mount in &heirs {
                let is_twin =
                    |other: &&Mount| other.name == mount.name && (mount.is_implicit() || other.store == mount.store);
                let Some(twin) = givers.iter().find(is_twin).filter(|twin| giver.overlay_folder(twin).exists()) else {
                    continue;
                };
                let copying = || format!("copy the files of task {from}");
                let source = giver.workspace(twin)?;
                let mut source = source.lock();
                let inherited = heir.workspace(mount)?;
                let mut inherited = inherited.lock();
                inherited.roll_back(&source.overlay).doing(copying)?;
                if !mount.is_implicit() {
                    let mut drop_work = || -> FsResult<()> {
                        inherited.revert(&gate::all_but_by_products(&mut source)?)?;
                        // What only the giver's own rules left out would be a change of the heir's.
                        let rest = gate::all_but_by_products(&mut inherited)?;
                        inherited.revert(&rest).and_then(|()| inherited.forget_served())
                    };
                    drop_work().doing(copying)?;
                }
            }
            giver.task.subject.bequeath(&heir.task.subject, &grant.claims.manifest)
        })
    }
}
