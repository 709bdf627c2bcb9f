//! Making tasks, and giving them fresh grants.

use std::sync::Arc;

use leasefs_proto::v1::GrantRequest;
use leasefs_schema::token::key_id;
use leasefs_schema::{Claims, TaskName, Token};

use super::resolve::{Authored, Resolver};
use super::{Broker, names, task_name};
use crate::audit::{Entry, Kind};
use crate::database::{Key, TaskRow, Trust};
use crate::disk::random_hex;
use crate::error::{Error, Result};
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
        let resolver = Resolver { request, state: &self.state, stores: &self.stores };
        let author = |earlier: Option<&Grant>| resolver.authored(earlier);
        if !request.task.is_empty() {
            return self.issue(&task_name(&request.task)?, None, &resolver, &author);
        }
        let fill = |grant: &Grant| self.inherit(grant, &request.from_task);
        let create = |attempt| {
            task_name(&names::suggest(attempt)).and_then(|name| self.create(&name, None, &resolver, &author, &fill))
        };
        (0..)
            .filter_map(|attempt| create(attempt).transpose())
            .find(|made| !matches!(made, Err(Error::Elsewhere { .. })))
            .expect("the tries have no end")
    }

    /// With an offer from a parent, the caller holds the family's lock.
    pub(super) fn issue(
        &self,
        name: &TaskName,
        offer: Option<&Offer>,
        resolver: &Resolver,
        author: Author,
    ) -> Result<Granted> {
        let fill = |grant: &Grant| self.inherit(grant, &resolver.request.from_task);
        if let Some(granted) = self.create(name, offer, resolver, author, &fill)? {
            return Ok(granted);
        }
        // An order that has not come yet may be about this task.
        self.fleet.iter().try_for_each(|fleet| fleet.check_is_in_touch())?;
        let task = self.task(name)?;
        self.grant_again(&task, offer, resolver, author).map(|token| Granted { task, token, created: false })
    }

    /// `None` if the name is taken. `fill` gives the task its first files, before it is saved.
    pub(super) fn create(
        &self,
        name: &TaskName,
        offer: Option<&Offer>,
        resolver: &Resolver,
        author: Author,
        fill: &dyn Fn(&Grant) -> Result<()>,
    ) -> Result<Option<Granted>> {
        let _creating = self.creating.take(vec![name.to_string()]);
        if self.gate.database.task(name)?.is_some() {
            return Ok(None);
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
        let claimed = self.fleet.iter().try_for_each(|fleet| fleet.claim(name.as_str()));
        let made = claimed.and_then(|()| fill(&grant)).and_then(|()| self.save_grant(&grant, offer));
        self.fleet.iter().for_each(|fleet| fleet.note_moved(name.as_str()));
        if made.is_err() {
            std::fs::remove_dir_all(self.state.task(&grant.row.id)).ok();
        }
        made.and_then(|()| self.task(name)).map(|task| Some(Granted { task, token: grant.row.token, created: true }))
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
        // A key takes over the tasks of one that it has replaced, and no others.
        let is_retired = |key: &Key| key.trust == Trust::Retired && earlier.row.issuer.as_ref() == Some(&key.id);
        let is_orphan = offer.is_some() && self.gate.database.keys()?.iter().any(is_retired);
        if earlier.row.parent.as_ref() != parent.map(|parent| &parent.id)
            || offer.is_some_and(|offer| offer.issuer != earlier.row.issuer && !is_orphan)
        {
            return Err(Error::Denied(format!(
                "the token's task name, {name}, belongs to another task\nUse another name, or discard that task."
            )));
        }
        let _family = parent.is_none().then(|| task.family.lock());
        let delegates = self.delegates(task)?;
        self.with_work(name, |work| {
            let Grant { row, claims, .. } = &*work.grant;
            match offer {
                Some(offer) if (&offer.grant, &offer.issuer) == (&claims.grant, &row.issuer) => {
                    return Ok(row.token.clone());
                }
                Some(offer) if offer.issued_ms < claims.issued_ms => return Err(replaced(name)),
                _ => {}
            }
            if let Err(Ended::Revoked | Ended::Frozen) = task.lease.check() {
                return Err(Error::Denied(task.lease.explain()));
            }
            let authored = author(Some(&work.grant))?;
            work.wait_until_unmounted()?;
            task.subject.check_grant(&authored.manifest)?;
            if let Some(running) = delegates.iter().find(|delegate| delegate.is_mounted()) {
                return Err(would_end(name, &running.name));
            }
            let row = TaskRow { terms: Terms::starting_now(&authored.manifest), ..row.clone() };
            let mut grant = self.sign(row, authored, offer, resolver)?;
            let saving = self.saving_terms.lock();
            grant.row.terms.freeze = task.lease.terms().freeze;
            // What was delegated from the old token ends with it.
            for delegate in &delegates {
                self.gate.database.save_terms(&delegate.id, delegate.lease.change(Terms::expire))?;
                delegate.wake_sessions();
            }
            self.save_grant(&grant, offer)?;
            work.replace_grant(grant);
            drop(saving);
            // Each moves to its parent's new meter.
            for delegate in &delegates {
                let mut work = delegate.work()?;
                Task::end_sessions(&[delegate], |_| delegate.lease.explain());
                work.replace_grant(Grant { spent: self.gate.database.spent(&delegate.id)?, ..work.rebound() });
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
        let Authored { mut manifest, is_default, file, sibling } = authored;
        sibling.iter().for_each(|sibling| row.issuer.clone_from(&sibling.row.issuer));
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
            parents.as_ref().or(sibling.as_ref()).map(|grant| &grant.claims.manifest),
        )?;
        parents.iter().for_each(|grant| manifest.bound_by(&grant.claims.manifest, file.is_some()));
        let claims = Claims {
            broker: key_id(&self.gate.key.verifying_key()),
            issuer: None,
            task: row.name.clone(),
            grant: offer.map_or_else(random_hex, |offer| offer.grant.clone()),
            issued_ms: offer.map_or(u64::MAX, |offer| offer.issued_ms).min(now_ms()),
            expires_ms: row.terms.expiry.wall_ms(),
            manifest,
        };
        let token = Token::sign(&claims, &self.gate.key)?;
        Ok(Grant {
            spent: self.gate.database.spent(&row.id)?,
            row: TaskRow { token, default_manifest: is_default, manifest_file: file, ..row },
            claims,
        })
    }
}

fn would_end(task: &TaskName, delegate: &TaskName) -> Error {
    Error::Precondition(format!(
        "a new token for task {task} would end its delegate {delegate}, which is running\nUse its present token, with --token-file."
    ))
}

pub(super) fn replaced(task: &TaskName) -> Error {
    Error::Denied(format!(
        "the token was replaced by a later grant of task {task}, or that task was discarded\nUse the newest token."
    ))
}
