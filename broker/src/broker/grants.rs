//! Issuing tokens, and checking those that are shown.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use leasefs_proto::v1::GrantRequest;
use leasefs_schema::token::key_id;
use leasefs_schema::{Claims, Manifest, Mount, Token};

use super::resolve::Resolver;
use super::{Broker, task_name};
use crate::audit::{Entry, Kind};
use crate::database::TaskRow;
use crate::disk::random_hex;
use crate::error::{Doing, Error, Result};
use crate::gate;
use crate::lease::{Ended, Terms};
use crate::task::{Grant, Task};
use crate::time::{format_ms, now_ms};

/// After so many bad tokens, only their number is recorded.
const MAX_RECORDED_TOKEN_REFUSALS: u64 = 1000;

pub struct Granted {
    pub task: Arc<Task>,
    pub token: Token,
    pub created: bool,
}

impl Broker {
    /// The task that `token` gives access to right now.
    pub fn authorize(&self, token: &Token) -> Result<Arc<Task>> {
        self.check_token(token).inspect_err(|error| {
            let count = self.refused_tokens.fetch_add(1, Ordering::Relaxed) + 1;
            if count <= MAX_RECORDED_TOKEN_REFUSALS || count.is_power_of_two() {
                let reason = error.to_string();
                let entry = Entry::new(Kind::Refusal, "attach").because(reason.lines().next().unwrap_or_default());
                // It is refused either way.
                self.audit.record(Entry { count: Some(count), ..entry }).ok();
            }
        })
    }

    fn check_token(&self, token: &Token) -> Result<Arc<Task>> {
        let claims = token.verify(&self.gate.key.verifying_key())?;
        let task = self.task(&claims.task)?;
        let name = &task.name;
        if task.grant().claims.grant != claims.grant {
            return Err(Error::Denied(format!(
                "the token was replaced by a later grant of task {name}\nUse the newest token."
            )));
        }
        task.lease.check().map_err(|ended| Error::Denied(ended.explain(name)))?;
        Ok(task)
    }

    pub fn grant(&self, request: &GrantRequest) -> Result<Granted> {
        let resolver = Resolver { request, state: &self.state };
        let name = task_name(&if request.task.is_empty() {
            format!("task-{}", &random_hex()[..8])
        } else {
            request.task.clone()
        })?;
        let creating = self.creating.lock();
        let created = self.gate.database.task(&name)?.is_none();
        if created {
            let (manifest, default_manifest) = resolver.authored(None)?;
            let row = TaskRow {
                id: random_hex(),
                name: name.clone(),
                token: Token::new(""),
                revoked: false,
                default_manifest,
                created_ms: now_ms(),
                audit_seq: self.audit.last_seq(),
                terms: Terms::starting_now(&manifest),
            };
            let grant = self.sign(row, manifest, &resolver)?;
            let made = self.inherit(&grant, &request.from_task).and_then(|()| self.save_grant(&grant));
            if made.is_err() {
                std::fs::remove_dir_all(self.state.task(&grant.row.id)).ok();
            }
            made?;
            return Ok(Granted { task: self.task(&name)?, token: grant.row.token, created });
        }
        drop(creating);
        if !request.from_task.is_empty() {
            return Err(Error::Precondition(format!(
                "task {name} exists, so it cannot start from another\nUse a new task name."
            )));
        }
        let token = self.with_work(&name, |work| {
            if work.task.lease.check() == Err(Ended::Revoked) {
                return Err(Error::Denied(Ended::Revoked.explain(&name)));
            }
            let (manifest, default_manifest) = resolver.authored(Some(&work.grant))?;
            work.wait_until_unmounted()?;
            let grant = self.sign(
                TaskRow { default_manifest, terms: Terms::starting_now(&manifest), ..work.grant.row.clone() },
                manifest,
                &resolver,
            )?;
            self.save_grant(&grant)?;
            work.replace_grant(grant);
            Ok(work.grant.row.token.clone())
        })?;
        Ok(Granted { task: self.task(&name)?, token, created })
    }

    fn save_grant(&self, grant: &Grant) -> Result<()> {
        let expiry = format!("until {}", format_ms(grant.claims.expires_ms));
        for mount in grant.claims.manifest.mounts.iter().filter(|mount| !mount.is_implicit()) {
            grant.record(
                &self.audit,
                Entry::new(Kind::Grant, "grant").at(mount.store.as_ref(), None).with_detail(&expiry),
            )?;
        }
        self.gate.database.save_task(&grant.row)
    }

    fn sign(&self, row: TaskRow, mut manifest: Manifest, resolver: &Resolver) -> Result<Grant> {
        resolver.add_implicit(&mut manifest, &self.state.task(&row.id))?;
        let claims = Claims {
            broker: key_id(&self.gate.key.verifying_key()),
            task: row.name.clone(),
            grant: random_hex(),
            issued_ms: row.terms.expiry.start_ms(),
            expires_ms: row.terms.expiry.wall_ms(),
            manifest,
        };
        Ok(Grant {
            committed: self.gate.database.committed(&row.id)?,
            row: TaskRow { token: Token::sign(&claims, &self.gate.key), ..row },
            claims,
        })
    }

    /// Gives a task that is not saved yet the scratch and ignored files of the task named `from`.
    fn inherit(&self, grant: &Grant, from: &str) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        let heir = Task::new(&self.state, &self.audit, grant.clone());
        let mut heir = heir.work()?;
        self.with_work(&task_name(from)?, |giver| {
            let (givers, heirs) = (giver.mounts(), heir.mounts());
            if givers[0].store != heirs[0].store {
                return Err(Error::Precondition(format!(
                    "task {from} belongs to {}\nName a task of this project.",
                    givers[0].store
                )));
            }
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
                source.overlay.fork_to(&heir.overlay_folder(mount)).doing(copying)?;
                if !mount.is_implicit() {
                    let dropped = gate::all_but_by_products(&mut source).doing(copying)?;
                    let inherited = heir.workspace(mount)?;
                    let mut inherited = inherited.lock();
                    inherited.revert(&dropped).doing(copying)?;
                    // What only the giver's own rules left out would be a change of the heir's.
                    gate::all_but_by_products(&mut inherited)
                        .and_then(|rest| inherited.revert(&rest))
                        .doing(copying)?;
                }
            }
            Ok(())
        })
    }
}
