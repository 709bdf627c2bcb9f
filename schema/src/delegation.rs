//! What the holder of a token hands on. It can only take away.

use std::time::Duration;

use crate::manifest::{Manifest, Mount, Quota, default_store};
use crate::network::Network;
use crate::parse::{ManifestError, ManifestFile};
use crate::path::{BadName, TaskName};
use crate::token::{Chain, Delegation, Token, TokenError};

impl Delegation {
    /// A sub-agent's name starts with its parent's, so it can take no name that others would use.
    pub fn task_under(&self, parent: &TaskName) -> Result<TaskName, DelegationError> {
        match &self.name {
            None => Ok(parent.clone()),
            Some(name) if name.as_str().contains('.') => Err(DelegationError::Dotted),
            Some(name) => Ok(format!("{parent}.{name}").try_into()?),
        }
    }

    /// Its rules, for a task with the manifest `parent`. Errors call their file `file_name`.
    pub fn rules(&self, file_name: &str, parent: &Manifest) -> Result<Option<Manifest>, ManifestError> {
        let Some(text) = &self.manifest else { return Ok(None) };
        let file = ManifestFile { name: file_name, text };
        let mut manifest = file.parse()?;
        let names: Vec<_> = parent.authored_mounts().map(|mount| mount.name.as_str()).collect();
        if manifest.mounts[0].name == crate::manifest::WORKSPACE && !names.contains(&crate::manifest::WORKSPACE) {
            manifest.mounts[0].name = names.first().copied().unwrap_or_default().into();
        }
        let is_call = self.name.is_none();
        for (index, mount) in manifest.mounts.iter().enumerate() {
            let problem = if !names.contains(&mount.name.as_str()) {
                ("name", format!("the token has no mount {}; it has {}", mount.name, names.join(", ")))
            } else if manifest.mounts[..index].iter().any(|other| other.name == mount.name) {
                ("name", format!("the mount {} is named twice", mount.name))
            } else if mount.store != default_store()
                || [&mount.at, &mount.prefix, &mount.reference, &mount.branch].iter().any(|key| !key.is_empty())
            {
                (
                    "store",
                    "a delegation keeps its token's folders; remove `store`, `at`, `prefix`, `ref` and `branch`".into(),
                )
            } else if is_call && !(mount.review.is_empty() && mount.scratch.is_empty()) {
                let advice = "a call has no say in what is committed; use `write` for `review` and `scratch`";
                (if mount.review.is_empty() { "scratch" } else { "review" }, advice.into())
            } else {
                continue;
            };
            return Err(file.mount_error(index, problem.0, problem.1));
        }
        let unshared = [
            ("quota", manifest.quota != Quota::default()),
            ("lease", manifest.lease.is_some()),
            ("toolchains", !manifest.toolchains),
            ("sandbox", !manifest.sandbox.is_default()),
        ];
        if let Some((key, _)) = unshared.into_iter().find(|(_, is_set)| *is_set && is_call) {
            return Err(
                file.top_error(key, &format!("a call shares its task's `{key}`; remove it, or name a sub-agent"))
            );
        }
        if is_call && manifest.network.bytes.is_some() {
            return Err(file.top_error("network", "a call shares its task's `bytes`; remove it, or name a sub-agent"));
        }
        if !manifest.workflow.is_empty() && manifest.workflow != parent.workflow {
            return Err(file.top_error("workflow", "a delegation stays in its token's workflow; remove `workflow`"));
        }
        Ok(Some(manifest))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum DelegationError {
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    #[error("a sub-agent's task is named after its parent, and {0}")]
    Name(#[from] BadName),
    #[error("a sub-agent's name cannot hold a dot, which stands between it and its parent's")]
    Dotted,
}

impl Token {
    /// Delegates, after checking all that can be checked without a broker. With no `lifetime`, the
    /// manifest's `expires` counts.
    pub fn narrow(
        &self,
        name: Option<TaskName>,
        rules: Option<ManifestFile>,
        lifetime: Option<Duration>,
        now_ms: u64,
    ) -> Result<Self, DelegationError> {
        let Chain { claims, delegations } = self.unverified()?;
        let manifest = rules.map(|rules| rules.text.to_owned());
        let mut delegation = Delegation { name, issued_ms: now_ms, expires_ms: claims.expires_ms, manifest };
        delegation
            .task_under(&delegations.iter().try_fold(claims.task, |parent, (_, step)| step.task_under(&parent))?)?;
        let rules = delegation.rules(rules.map_or("", |rules| rules.name), &claims.manifest)?;
        if let Some(lifetime) = lifetime.or(rules.map(|rules| rules.expires.0)) {
            let lifetime = u64::try_from(lifetime.as_millis()).unwrap_or(u64::MAX);
            delegation.expires_ms = delegation.expires_ms.min(now_ms.saturating_add(lifetime));
        }
        Ok(self.delegate(&delegation)?)
    }
}

impl Manifest {
    /// Its rules for the mount of this name. A mount that it does not name gets no rights.
    pub fn rules_for(&self, mount: &Mount) -> Mount {
        let own = self.mounts.iter().find(|own| own.name == mount.name).cloned().unwrap_or_default();
        let Mount { name, store, remote, prefix, reference, branch, at, .. } = mount.clone();
        Mount { name, store, remote, prefix, reference, branch, at, within: Vec::new(), ..own }
    }

    /// The manifest of a sub-agent with these rules. Call [`Manifest::bound_by`] before using it.
    pub fn for_delegate(&self, rules: Option<&Self>) -> Self {
        let (own, blank) = (rules.unwrap_or(self), Self { mounts: Vec::new(), ..self.clone() });
        let or_parents = |own: &String, parents: &String| if own.is_empty() { parents } else { own }.clone();
        Self {
            agent: or_parents(&own.agent, &self.agent),
            intent: or_parents(&own.intent, &self.intent),
            workflow: self.workflow.clone(),
            lease: rules.and_then(|rules| rules.lease),
            toolchains: self.toolchains && own.toolchains,
            mounts: self.authored_mounts().map(|mount| rules.unwrap_or(&blank).rules_for(mount)).collect(),
            quota: own.quota.within(self.quota),
            sandbox: own.sandbox.within(&self.sandbox),
            network: Network {
                // A port of the host leads to one sandbox.
                publish: rules.map(|rules| rules.network.publish.clone()).unwrap_or_default(),
                withdrawn: Some(Box::default()),
                ..own.network.clone()
            },
            ..own.clone()
        }
    }

    /// What was withdrawn from a sub-agent is not its parent's to give back.
    pub fn keep_withdrawn(&mut self, earlier: &Self) {
        self.mounts.iter_mut().for_each(|mount| mount.withdrawn.extend(earlier.rules_for(mount).withdrawn));
        self.network.keep_withdrawn(&earlier.network);
    }

    /// Puts each mount under the rules that `parent` has for it now. A delegate with no rules of its
    /// own has those too, less what was withdrawn from it.
    pub fn bound_by(&mut self, parent: &Self, has_own_rules: bool) {
        if !has_own_rules && self.network.withdrawn.is_some() {
            self.network.follow(&parent.network);
        }
        for mount in self.mounts.iter_mut().filter(|mount| !mount.is_implicit()) {
            if !has_own_rules {
                *mount = Mount { withdrawn: std::mem::take(&mut mount.withdrawn), ..parent.rules_for(mount) };
            }
            let further = parent.mounts.iter().filter(|outer| outer.name == mount.name).flat_map(|outer| &outer.within);
            mount.within = [parent.rules_for(mount)].into_iter().chain(further.cloned()).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::Operation::*;
    use crate::{Landing, Policy, RelPath};

    const NAMES: [&str; 8] = ["a", "b", "A", "a.c", ".env", ".git", ".husky", "k.pem"];
    const LISTS: [&str; 12] =
        ["read", "read", "write", "write", "create", "modify", "delete", "scratch", "review", "hide", "ask", "unhide"];

    fn path(names: Vec<&'static str>) -> impl Strategy<Value = String> {
        prop::collection::vec(select(names), 1..4).prop_map(|names| names.join("/"))
    }

    fn manifest() -> impl Strategy<Value = Manifest> {
        let pattern = prop_oneof![Just("**".to_owned()), path([&NAMES[..], &["*", "**", "*.c"]].concat())];
        let rule = (select(LISTS.to_vec()), select(vec!["", "", "", "!"]), pattern);
        prop::collection::vec(rule, 0..8).prop_map(|rules| {
            let mut lists = std::collections::BTreeMap::<_, Vec<_>>::new();
            rules
                .into_iter()
                .for_each(|(list, sign, pattern)| lists.entry(list).or_default().push([sign, &pattern].concat()));
            Manifest {
                mounts: vec![serde_json::from_value(serde_json::json!(lists)).unwrap()],
                ..Manifest::for_folder(".".into())
            }
        })
    }

    fn assert_no_wider(child: &Policy, parent: &Policy, path: &RelPath) {
        let (inner, outer) = (child.place(path), parent.place(path));
        for folder in [false, true] {
            assert!(inner.secrecy(folder) >= outer.secrecy(folder));
            for operation in [Read { folder }, Create { folder }, CreateInOwnFolder, Modify, Delete, UseOwn] {
                assert!(inner.decide(operation).is_err() || outer.decide(operation).is_ok(), "{operation:?}");
                assert!(inner.landing(operation) != Landing::Lands || outer.landing(operation) == Landing::Lands);
                assert!(inner.is_never_committed() || !outer.is_never_committed());
            }
        }
        assert!(child.cite_ask(&inner).is_some() || parent.cite_ask(&outer).is_none());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_chain_allows_what_its_parent_refuses(
            root in manifest(),
            delegates in prop::collection::vec(prop::option::of(manifest()), 0..4),
            calls in prop::collection::vec(manifest(), 0..3),
            paths in prop::collection::vec(path(NAMES.to_vec()), 20),
        ) {
            let (mut parent, mut policies) = (root.clone(), vec![Policy::new(&root.mounts[0]).unwrap()]);
            for rules in &delegates {
                let mut child = parent.for_delegate(rules.as_ref());
                child.bound_by(&parent, rules.is_some());
                policies.push(Policy::new(&child.mounts[0]).unwrap());
                parent = child;
            }
            let calls: Vec<_> = calls.iter().map(|call| call.rules_for(&parent.mounts[0])).collect();
            policies.extend((1..=calls.len()).map(|depth| Policy::for_call(&parent.mounts[0], &calls[..depth]).unwrap()));
            for path in paths {
                let path = RelPath::new(path.as_bytes()).unwrap();
                policies.windows(2).for_each(|pair| assert_no_wider(&pair[1], &pair[0], &path));
            }
        }
    }
}
