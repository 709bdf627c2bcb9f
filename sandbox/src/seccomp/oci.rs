//! A seccomp profile as Docker and Podman take it, for a process with no capabilities.

use std::io;

use seccompiler::{BackendError, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};
use serde::Deserialize;

use super::{Calls, Filter, number, unconditional};

/// Between its filters and its start, a command has to hand the listener over and add the rest.
const ALWAYS_ALLOWED: [&str; 3] = ["sendmsg", "seccomp", "close"];
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Profile {
    default_action: Action,
    default_errno_ret: Option<u16>,
    #[serde(default)]
    syscalls: Vec<Group>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Group {
    names: Vec<String>,
    action: Action,
    errno_ret: Option<u16>,
    args: Option<Vec<Argument>>,
    includes: Option<Only>,
    excludes: Option<Only>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Only {
    arches: Vec<String>,
    caps: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Argument {
    index: u8,
    value: u64,
    #[serde(default)]
    value_two: u64,
    op: String,
}

#[derive(Clone, Copy, Deserialize)]
enum Action {
    #[serde(rename = "SCMP_ACT_ALLOW", alias = "SCMP_ACT_LOG")]
    Allow,
    #[serde(rename = "SCMP_ACT_ERRNO")]
    Errno,
    #[serde(rename = "SCMP_ACT_TRAP")]
    Trap,
    #[serde(rename = "SCMP_ACT_KILL_PROCESS", alias = "SCMP_ACT_KILL", alias = "SCMP_ACT_KILL_THREAD")]
    Kill,
}

impl Action {
    fn with(self, errno: Option<u16>) -> SeccompAction {
        match self {
            Self::Allow => SeccompAction::Allow,
            Self::Errno => SeccompAction::Errno(errno.map_or(libc::EPERM as u32, Into::into)),
            Self::Trap => SeccompAction::Trap,
            Self::Kill => SeccompAction::KillProcess,
        }
    }
}

impl Argument {
    fn condition(&self) -> io::Result<SeccompCondition> {
        let (test, value) = match self.op.strip_prefix("SCMP_CMP_").unwrap_or_default() {
            "EQ" => (SeccompCmpOp::Eq, self.value),
            "NE" => (SeccompCmpOp::Ne, self.value),
            "LT" => (SeccompCmpOp::Lt, self.value),
            "LE" => (SeccompCmpOp::Le, self.value),
            "GT" => (SeccompCmpOp::Gt, self.value),
            "GE" => (SeccompCmpOp::Ge, self.value),
            "MASKED_EQ" => (SeccompCmpOp::MaskedEq(self.value), self.value_two),
            _ => return Err(io::Error::other(format!("{:?} is no comparison", self.op))),
        };
        SeccompCondition::new(self.index, SeccompCmpArgLen::Qword, test, value).map_err(io::Error::other)
    }
}

impl Group {
    fn applies(&self) -> bool {
        let is_ours = |only: &Only| only.arches.iter().any(|name| name == ARCHITECTURE);
        self.includes.as_ref().is_none_or(|only| only.caps.is_empty() && (only.arches.is_empty() || is_ours(only)))
            && !self.excludes.as_ref().is_some_and(is_ours)
    }

    fn add_to(&self, calls: &mut Calls) -> io::Result<()> {
        let arguments = self.args.as_deref().unwrap_or_default();
        let conditions: Vec<_> = arguments.iter().map(Argument::condition).collect::<Result<_, _>>()?;
        // As in runc, tests of one argument are alternatives.
        let repeats =
            (1..arguments.len()).any(|at| arguments[..at].iter().any(|other| other.index == arguments[at].index));
        let rules = conditions
            .chunks(if repeats { 1 } else { conditions.len().max(1) })
            .map(|all| SeccompRule::new(all.into()));
        let rules = rules.collect::<Result<Vec<_>, BackendError>>().map_err(io::Error::other)?;
        for call in
            self.names.iter().filter(|name| !ALWAYS_ALLOWED.contains(&name.as_str())).filter_map(|name| number(name))
        {
            let widen = |known: &mut Vec<_>| {
                if known.is_empty() || rules.is_empty() { known.clear() } else { known.extend(rules.clone()) }
            };
            calls.entry(call).and_modify(widen).or_insert(rules.clone());
        }
        Ok(())
    }
}

pub(super) fn filters(text: &str) -> io::Result<Vec<Filter>> {
    let profile: Profile = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    let (default, mut named) = (profile.default_action.with(profile.default_errno_ret), unconditional(ALWAYS_ALLOWED));
    let mut filters: Vec<Filter> = Vec::new();
    for group in profile.syscalls.iter().filter(|group| group.applies()) {
        group.add_to(&mut named)?;
        let action = group.action.with(group.errno_ret);
        if action != SeccompAction::Allow && filters.iter().all(|filter| filter.matched != action) {
            filters.push(Filter { calls: Calls::new(), matched: action.clone(), otherwise: SeccompAction::Allow });
        }
        filters
            .iter_mut()
            .filter(|filter| filter.matched == action)
            .try_for_each(|filter| group.add_to(&mut filter.calls))?;
    }
    if default != SeccompAction::Allow {
        filters.insert(0, Filter { calls: named, matched: SeccompAction::Allow, otherwise: default });
    }
    Ok(filters)
}
