//! Says what a task may do at a path, by which rule, and what would allow the rest.

use leasefs_proto::v1::{Decision, ExplainResponse};
use leasefs_schema::pattern::Pattern;
use leasefs_schema::text::quote_path;
use leasefs_schema::{Hold, Landing, ManifestFile, Operation, Refusal};

use super::selection::locate;
use super::survey::Survey;
use crate::error::{Doing, Error, Result};
use crate::source::Found;
use crate::store::Kind;
use crate::task::Work;

pub fn explain(work: &mut Work, path: &[u8]) -> Result<ExplainResponse> {
    let mounts = work.authored_mounts();
    let outside = || {
        Error::Invalid(format!(
            "{} is outside the task's mounts\nA [[mount]] in its manifest would add it.",
            quote_path(path)
        ))
    };
    let (index, path) = locate(path, &mounts).ok_or_else(outside)?;
    let (mount, looking) = (&mounts[index], || format!("look at {path}"));
    let workspace = work.workspace(mount)?;
    let workspace = &mut *workspace.lock();
    let policy = workspace.source.policy().clone();
    let place = policy.place(&path);
    let on_host = workspace.source.store().stat(&path).doing(looking)?;
    let folder = on_host.is_some_and(|entry| entry.kind == Kind::Folder);
    let read = Operation::Read { folder };
    let is_secret = place.decide(read).is_ok() && workspace.source.find(&path, &place).doing(looking)? == Found::Hidden;
    let is_ignored = Survey::new(workspace).is_ignored(&path, folder).doing(looking)?;

    let pattern = Pattern::naming(&path).map_or("**".into(), |pattern| pattern.as_str().to_owned());
    let add = |list: &str| format!("add {pattern:?} to `{list}`");
    let decision = |operation: &str, verdict: &str, (layer, rule): (usize, &str), fix: String| {
        let owner = work.task.lineage().nth(layer).unwrap_or(work.task);
        let file = owner.grant().row.manifest_file.clone();
        let line = file.as_ref().and_then(|(name, text)| ManifestFile { name, text }.line_of(&mount.name, rule));
        let fix = if layer > 0 && !fix.is_empty() { format!("for task {}: {fix}", owner.name) } else { fix };
        let file = file.filter(|_| line.is_some()).map(|(name, _)| name).unwrap_or_default();
        Decision {
            operation: operation.into(),
            verdict: verdict.into(),
            rule: rule.into(),
            file,
            line: line.unwrap_or(0) as u32,
            fix,
        }
    };
    let remove = |rule: &str| rule.split_once(' ').map(|(list, pattern)| format!("remove {pattern:?} from `{list}`"));
    let lift = |rule: &str, list: &str| remove(rule).filter(|_| rule.contains(" !")).unwrap_or_else(|| add(list));

    let mut decisions = Vec::new();
    let operations = [
        ("read", read),
        ("create", Operation::Create { folder }),
        ("modify", Operation::Modify),
        ("delete", Operation::Delete),
    ];
    for (name, operation) in operations {
        let cited @ (_, rule) = (place.deciding_layer(operation), policy.cite(&place, operation));
        let list = if name == "read" { "read" } else { "write" };
        decisions.push(
            match (place.decide(operation), policy.cite_ask(&place).filter(|_| name == "read" && !folder)) {
                (Err(Refusal::Hidden), _) if rule.starts_with("hide ") => {
                    decision(name, "hidden", cited, add("unhide"))
                }
                (Err(Refusal::Hidden), _) if rule.starts_with("withdrawn ") => {
                    decision(name, "hidden", cited, "`leasefs allow` what was withdrawn".into())
                }
                (Err(Refusal::Hidden), _) => decision(name, "hidden", cited, String::new()),
                _ if is_secret && name != "create" => {
                    decision(name, "hidden", (0, policy.cite_hiding(&place)), add(list))
                }
                (Err(_), _) => {
                    decision(name, if name == "read" { "hidden" } else { "refused" }, cited, lift(rule, list))
                }
                (Ok(_), Some(ask)) => decision(name, "asks", (0, ask), format!("add \"!{pattern}\" to `ask`")),
                (Ok(_), None) if rule == "the task's own file" => {
                    decision(name, "allowed", (0, "as a temporary file, or in git's folder"), String::new())
                }
                (Ok(_), None) => decision(name, "allowed", cited, String::new()),
            },
        );
    }
    let change = if on_host.is_some() { Operation::Modify } else { Operation::Create { folder } };
    let cited @ (_, rule) = policy.cite_landing(&place, change);
    decisions.push(match place.landing(change) {
        Landing::Git => decision("commit", "left out", cited, "commit with --branch".into()),
        Landing::Scratch => decision("commit", "left out", cited, remove(rule).unwrap_or_default()),
        _ if is_secret || place.is_hidden() => {
            decision("commit", "left out", (0, policy.cite_hiding(&place)), String::new())
        }
        _ if is_ignored => decision("commit", "left out", (0, "ignored by git"), "name it to `leasefs commit`".into()),
        Landing::Held(Hold::Review) => decision("commit", "held", cited, remove(rule).unwrap_or_default()),
        Landing::Held(_) => decision("commit", "held", cited, lift(rule, "write")),
        Landing::Lands => decision("commit", "allowed", cited, String::new()),
    });
    Ok(ExplainResponse { path: path.under(&mount.store).into_os_string().into_encoded_bytes(), decisions })
}
