//! Checking the tokens that are shown. One that was signed offline makes its task when first seen.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use leasefs_proto::v1::{GrantRequest, ManifestFile};
use leasefs_schema::{Claims, Delegation, Manifest, Token};

use super::Broker;
use super::grants::{Offer, replaced};
use super::resolve::{Authored, Resolver};
use crate::audit::{Entry, Kind};
use crate::database::Trust;
use crate::error::{Error, Result};
use crate::lease::Lease;
use crate::task::{Grant, Task};

/// After so many bad tokens, only their number is recorded.
const MAX_RECORDED_TOKEN_REFUSALS: u64 = 1000;
/// Any holder of a token can delegate, and each sub-agent costs the broker a task.
const MAX_DELEGATIONS_PER_TASK: u64 = 1000;
const DELEGATED_RULES: &str = "the delegation's manifest";

/// What a token gives.
pub struct Access {
    pub task: Arc<Task>,
    /// The id of the task's grant.
    grant: String,
    /// The task's, or a call's shorter one.
    pub lease: Arc<Lease>,
    /// The rules of the calls that it was narrowed to.
    pub calls: Vec<Manifest>,
}

impl Access {
    fn to(task: Arc<Task>, grant: &str) -> Result<Self> {
        let access = Self { lease: task.lease.clone(), task, grant: grant.into(), calls: Vec::new() };
        access.check().map(|()| access)
    }

    pub fn is_call(&self) -> bool {
        !Arc::ptr_eq(&self.lease, &self.task.lease)
    }

    /// Whether it still holds.
    pub fn check(&self) -> Result<()> {
        if self.task.grant().claims.grant != self.grant {
            return Err(replaced(&self.task.name));
        }
        self.lease.check().map_err(|_| Error::Denied(self.lease.explain()))
    }
}

impl Broker {
    /// `host` gives the home and the toolchains of a task that the token makes.
    pub fn authorize(&self, token: &Token, host: &GrantRequest) -> Result<Access> {
        self.check_token(token, host).inspect_err(|error| {
            let count = self.refused_tokens.fetch_add(1, Ordering::Relaxed) + 1;
            if count <= MAX_RECORDED_TOKEN_REFUSALS || count.is_power_of_two() {
                let reason = error.to_string();
                let entry = Entry::new(Kind::Refusal, "attach").because(reason.lines().next().unwrap_or_default());
                // It is refused either way.
                self.audit.record(Entry { count: Some(count), ..entry }).ok();
            }
        })
    }

    fn check_token(&self, token: &Token, host: &GrantRequest) -> Result<Access> {
        let chain = token.verify(&self.gate.key.verifying_key())?;
        let task = match &chain.claims.issuer {
            Some(issuer) => self.redeem_signed(issuer, &chain.claims, host)?,
            None => self.task(&chain.claims.task)?,
        };
        let mut access = Access::to(task, &chain.claims.grant)?;
        for (id, delegation) in &chain.delegations {
            if delegation.name.is_some() {
                access = Access::to(self.redeem_delegation(&access, id, delegation)?, id)?;
            } else {
                access.calls.extend(delegation.rules(DELEGATED_RULES, &access.task.grant().claims.manifest)?);
                access.lease = access.lease.for_call(delegation.expires_ms);
            }
        }
        access.check().map(|()| access)
    }

    fn redeem_signed(&self, issuer: &str, claims: &Claims, host: &GrantRequest) -> Result<Arc<Task>> {
        let trust =
            || Ok::<_, Error>(self.gate.database.keys()?.iter().find(|key| key.id == issuer).map(|key| key.trust));
        let refusal =
            |why: &str| Error::Denied(format!("the key that signed the token {why}\n`leasefs key ls` lists the keys."));
        let holder = self.existing(vec![claims.task.clone()])?.pop().filter(|task| {
            let grant = task.grant();
            grant.claims.grant == claims.grant && grant.row.issuer.as_deref() == Some(issuer)
        });
        match (trust()?, holder) {
            (Some(Trust::Trusted | Trust::Retired), Some(task)) => return Ok(task),
            (Some(Trust::Trusted), None) => {}
            (Some(Trust::Retired), None) => return Err(refusal("was retired")),
            (Some(Trust::Revoked), _) => return Err(refusal("was revoked")),
            (None, _) => return Err(refusal("is not trusted")),
        }
        let text = claims.manifest.to_toml().map_err(Error::Invalid)?;
        let request = GrantRequest {
            task: claims.task.to_string(),
            manifest: Some(ManifestFile { name: "the signed manifest".into(), text }),
            directory: String::new(),
            from_task: String::new(),
            ..host.clone()
        };
        let resolver = Resolver { request: &request, state: &self.state, stores: &self.stores };
        let (issued_ms, expires_ms) = (claims.issued_ms, claims.expires_ms);
        let offer =
            Offer { grant: claims.grant.clone(), issued_ms, expires_ms, issuer: Some(issuer.into()), parent: None };
        let task = self.issue(&claims.task, Some(&offer), &resolver, &|earlier| resolver.authored(earlier))?.task;
        // A revocation of the key that ran meanwhile did not find this task.
        if trust()? == Some(Trust::Revoked) {
            self.revoke(std::slice::from_ref(&task));
        }
        Ok(task)
    }

    fn redeem_delegation(&self, from: &Access, id: &str, delegation: &Delegation) -> Result<Arc<Task>> {
        let parent = &from.task;
        let name = delegation.task_under(&parent.name)?;
        let is_holder =
            |task: &Arc<Task>| task.grant().claims.grant == id && task.grant().row.parent.as_ref() == Some(&parent.id);
        if let Some(task) = self.existing(vec![name.clone()])?.pop().filter(is_holder) {
            return Ok(task);
        }
        let _family = parent.family.lock();
        from.check()?;
        if self.gate.database.task_by_id(&parent.id)?.is_none() {
            return Err(Error::NoTask(parent.name.clone()));
        }
        if self.gate.database.count_delegations(&parent.root().id)? >= MAX_DELEGATIONS_PER_TASK {
            return Err(Error::Denied(format!(
                "task {} has had its {MAX_DELEGATIONS_PER_TASK} delegations to sub-agents\nStart a new task.",
                parent.root().name
            )));
        }
        let parents = parent.grant();
        let manifest =
            parents.claims.manifest.for_delegate(delegation.rules(DELEGATED_RULES, &parents.claims.manifest)?.as_ref());
        let file = delegation.manifest.clone().map(|text| (DELEGATED_RULES.to_owned(), text));
        let (issued_ms, expires_ms) = (delegation.issued_ms, delegation.expires_ms);
        let offer = Offer { grant: id.into(), issued_ms, expires_ms, issuer: None, parent: Some(parent.clone()) };
        let resolver = Resolver { request: &GrantRequest::default(), state: &self.state, stores: &self.stores };
        let author = |earlier: Option<&Grant>| {
            let mut manifest = manifest.clone();
            earlier.iter().for_each(|earlier| manifest.keep_withdrawn(&earlier.claims.manifest));
            Ok(Authored { manifest, is_default: false, file: file.clone(), sibling: None })
        };
        Ok(self.issue(&name, Some(&offer), &resolver, &author)?.task)
    }
}
