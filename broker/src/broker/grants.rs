//! Making tasks, and giving them fresh grants.

use std::sync::Arc;

use leasefs_proto::v1::GrantRequest;
use leasefs_schema::token::key_id;
use leasefs_schema::{Claims, Mount, TaskName, Token};

use super::resolve::{Authored, Resolver};
use super::{Broker, task_name};
use crate::audit::{Entry, Kind};
use crate::database::TaskRow;
use crate::disk::random_hex;
use crate::error::{Doing, Error, Result};
use crate::gate;
use crate::lease::{Ended, Terms};
use crate::task::{Grant, Task};
use crate::time::{format_ms, now_ms};

pub struct Granted {
    pub task: Arc<Task>,
    pub token: Token,
    pub created: bool,
}

/// A grant that somebody else has signed. It is good once, for the task that it then belongs to.
pub(super) struct Offer {
    pub grant: String,
    pub issued_ms: u64,
    pub expires_ms: u64,
    pub issuer: Option<String>,
    pub parent: Option<Arc<Task>>,
}

type Author<'a> = &'a dyn Fn(Option<&Grant>) -> Result<Authored>;

impl Broker {
    pub fn grant(&self, request: &GrantRequest) -> Result<Granted> {
        let resolver = Resolver { request, state: &self.state };
        let name = if request.task.is_empty() { self.unused_name()? } else { task_name(&request.task)? };
        self.issue(&name, None, &resolver, &|earlier| resolver.authored(earlier))
    }

    fn unused_name(&self) -> Result<TaskName> {
        task_name(&format!("task-{}", &random_hex()[..8]))
    }

    /// With an offer from a parent, the caller holds the family's lock.
    pub(super) fn issue(
        &self,
        name: &TaskName,
        offer: Option<&Offer>,
        resolver: &Resolver,
        author: Author,
    ) -> Result<Granted> {
        let creating = self.creating.lock();
        if self.gate.database.task(name)?.is_some() {
            drop(creating);
            let task = self.task(name)?;
            return self.grant_again(&task, offer, resolver, author).map(|token| Granted {
                task,
                token,
                created: false,
            });
        }
        let authored = author(None)?;
        let parent = offer.and_then(|offer| offer.parent.clone());
        let row = TaskRow {
            id: random_hex(),
            name: name.clone(),
            token: Token::new(""),
            revoked: false,
            default_manifest: false,
            created_ms: now_ms(),
            audit_seq: self.audit.last_seq(),
            terms: Terms::starting_now(&authored.manifest),
            parent: parent.as_ref().map(|parent| parent.id.clone()),
            issuer: None,
            manifest_file: None,
        };
        let grant = self.sign(row, authored, offer, resolver)?;
        let made = self.inherit(&grant, &resolver.request.from_task).and_then(|()| self.save_grant(&grant, offer));
        if made.is_err() {
            std::fs::remove_dir_all(self.state.task(&grant.row.id)).ok();
        }
        made.and_then(|()| self.task(name)).map(|task| Granted { task, token: grant.row.token, created: true })
    }

    fn grant_again(&self, task: &Task, offer: Option<&Offer>, resolver: &Resolver, author: Author) -> Result<Token> {
        let name = &task.name;
        if !resolver.request.from_task.is_empty() {
            return Err(Error::Precondition(format!(
                "task {name} exists, so it cannot start from another\nUse a new task name."
            )));
        }
        let parent = offer.and_then(|offer| offer.parent.as_ref());
        let earlier = task.grant();
        if earlier.row.parent.as_ref() != parent.map(|parent| &parent.id) && offer.is_none() {
            return Err(Error::Precondition(format!(
                "task {name} was delegated, and gets its tokens from its parent's\nUse `leasefs delegate`, then `--token-file`."
            )));
        }
        if earlier.row.parent.as_ref() != parent.map(|parent| &parent.id)
            || offer.is_some_and(|offer| offer.issuer.is_some() != earlier.row.issuer.is_some())
        {
            return Err(Error::Denied(format!(
                "the token's task name, {name}, belongs to another task\nUse another name."
            )));
        }
        let _family = parent.is_none().then(|| task.family.lock());
        let delegates = self.delegates(task)?;
        self.with_work(name, |work| {
            match offer {
                Some(offer) if (&offer.grant, &offer.issuer) == (&work.grant.claims.grant, &work.grant.row.issuer) => return Ok(work.grant.row.token.clone()),
                Some(offer) if offer.issued_ms < work.grant.claims.issued_ms => return Err(replaced(name)),
                _ => {}
            }
            if let Err(ended @ (Ended::Revoked | Ended::Frozen)) = task.lease.check() {
                return Err(Error::Denied(ended.explain(name)));
            }
            let authored = author(Some(&work.grant))?;
            work.wait_until_unmounted()?;
            if let Some(running) = delegates.iter().find(|delegate| delegate.is_mounted()) {
                return Err(Error::Precondition(format!(
                    "a new token for task {name} would end its delegate {}, which is running\nUse its present token, with --token-file.",
                    running.name
                )));
            }
            let terms = Terms { freeze: task.lease.terms().freeze, ..Terms::starting_now(&authored.manifest) };
            let grant = self.sign(TaskRow { terms, ..work.grant.row.clone() }, authored, offer, resolver)?;
            // What was delegated from the old token ends with it.
            for delegate in &delegates {
                self.gate.database.save_terms(&delegate.id, delegate.lease.change(Terms::expire))?;
                delegate.wake_sessions();
            }
            self.save_grant(&grant, offer)?;
            work.replace_grant(grant);
            // Each moves to its parent's new meter.
            for delegate in &delegates {
                let mut work = delegate.work()?;
                work.wait_until_unmounted()?;
                let committed = self.gate.database.committed(&delegate.id)?;
                work.replace_grant(Grant { committed, ..work.rebound() });
            }
            Ok(work.grant.row.token.clone())
        })
    }

    fn save_grant(&self, grant: &Grant, offer: Option<&Offer>) -> Result<()> {
        let mut detail = format!("until {}", format_ms(grant.claims.expires_ms));
        detail.extend(offer.and_then(|offer| offer.issuer.as_ref()).map(|issuer| format!(", signed by {issuer}")));
        let action = if grant.row.parent.is_some() { "delegate" } else { "grant" };
        for mount in grant.claims.manifest.authored_mounts() {
            let entry = Entry::new(Kind::Grant, action).at(mount.store.as_ref(), None).with_detail(&detail);
            grant.record(&self.audit, entry)?;
        }
        self.gate.database.save_task(&grant.row, offer.map(|offer| offer.grant.as_str()))
    }

    fn sign(&self, mut row: TaskRow, authored: Authored, offer: Option<&Offer>, resolver: &Resolver) -> Result<Grant> {
        let Authored { mut manifest, is_default, file } = authored;
        let parent = offer.and_then(|offer| offer.parent.as_ref());
        if let Some(offer) = offer {
            if self.gate.database.is_redeemed(&offer.grant)? {
                return Err(replaced(&row.name));
            }
            row.terms.expiry =
                parent.map_or(row.terms.expiry, |parent| parent.lease.terms().expiry).at_most(offer.expires_ms);
            if row.terms.expiry.has_passed() {
                return Err(Error::Denied(format!(
                    "the token expired at {}\nGet a new one.",
                    format_ms(offer.expires_ms)
                )));
            }
            row.issuer.clone_from(&offer.issuer);
        }
        let parents = parent.map(|parent| parent.grant());
        resolver.add_implicit(
            &mut manifest,
            &self.state.task(&row.id),
            parents.as_ref().map(|grant| &grant.claims.manifest),
        )?;
        parents.iter().for_each(|grant| manifest.bound_by(&grant.claims.manifest));
        let claims = Claims {
            broker: key_id(&self.gate.key.verifying_key()),
            issuer: None,
            task: row.name.clone(),
            grant: offer.map_or_else(random_hex, |offer| offer.grant.clone()),
            issued_ms: offer.map_or_else(now_ms, |offer| offer.issued_ms),
            expires_ms: row.terms.expiry.wall_ms(),
            manifest,
        };
        let token = Token::sign(&claims, &self.gate.key);
        Ok(Grant {
            committed: self.gate.database.committed(&row.id)?,
            row: TaskRow { token, default_manifest: is_default, manifest_file: file, ..row },
            claims,
        })
    }

    /// Gives a task that is not saved yet the scratch and ignored files of the task named `from`.
    fn inherit(&self, grant: &Grant, from: &str) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        let heir = Task::new(&self.state, &self.audit, grant.clone(), None);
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

pub(super) fn replaced(task: &TaskName) -> Error {
    Error::Denied(format!(
        "the token was replaced by a later grant of task {task}, or that task was discarded\nUse the newest token."
    ))
}
