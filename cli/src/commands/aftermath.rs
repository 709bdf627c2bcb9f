//! What `run` does once its command has ended: sum up, then commit, keep or discard.

use std::collections::HashSet;
use std::io::{self, IsTerminal};

use leasefs_broker::StateFolder;
use leasefs_proto::v1::get_task_request::By;
use leasefs_proto::v1::{ChangeSet, CommitRequest, DiscardRequest, ReadAuditRequest, Task};

use super::review::{self, Report};
use super::tasks;
use crate::args::RunArgs;
use crate::client::Client;
use crate::failure::{RUN_FAILED, Result};
use crate::output::style::{self, Stream, note};
use crate::output::{audit, changes};
use crate::selection;

const MAX_REFUSALS: usize = 10;

pub struct Finished<'a> {
    pub task: &'a str,
    pub is_new: bool,
    pub code: u8,
    /// Other commands are still running in the task.
    pub others_remain: bool,
    pub was_interrupted: bool,
}

pub fn list_refusals(client: &mut Client, task: &Task, since_ms: u64) -> Result<()> {
    let request = ReadAuditRequest {
        task: task.name.clone(),
        kinds: vec!["refusal".into()],
        since_ms,
        limit: 2000,
        ..Default::default()
    };
    let (root, mut seen) = (task.mounts.first().map_or("", |workspace| &workspace.store), HashSet::new());
    let records = client.records(request)?;
    let mut lines: Vec<_> = records.iter().map(|record| audit::refusal(record, root)).collect();
    lines.retain(|line| !line.is_empty() && seen.insert(line.clone()));
    if !lines.is_empty() {
        let more = lines.len().checked_sub(MAX_REFUSALS + 1).map(|more| format!("and {} more", more + 1));
        let listed: String =
            lines.into_iter().take(MAX_REFUSALS).chain(more).map(|line| format!("  {line}\n")).collect();
        let has =
            |key: &str, test: &dyn Fn(&str) -> bool| records.iter().filter_map(|record| record[key].as_str()).any(test);
        let is_stores = |path: &str| task.mounts.iter().any(|mount| path.starts_with(&mount.store));
        let advice = [
            has("path", &is_stores).then(|| format!("; `leasefs why {} PATH` explains", task.name)),
            has("rule", &|rule| rule == leasefs_proto::UNLISTED_HOST)
                .then(|| "; `run --allow-host HOST` allows a host".into()),
        ];
        let advice = advice.into_iter().flatten().collect::<String>() + ":";
        note(&format!(
            "{}{}\n{listed}",
            Stream::Stderr.paint(style::WARNING, "Refused"),
            Stream::Stderr.paint(style::FAINT, &advice)
        ));
    }
    Ok(())
}

/// Returns the exit code.
pub fn conclude(state: &StateFolder, mut client: Client, args: &RunArgs, finished: Finished) -> Result<u8> {
    let Finished { task, code, others_remain, .. } = finished;
    let may_remove = args.rm && !others_remain;
    if args.rm && others_remain {
        note(&format!("Task {task} is kept, since other commands are still running in it.\n"));
    }
    let is_blank = |set: &ChangeSet| set.changes.is_empty() && set.left_out.is_empty() && set.unlanded.is_empty();
    let is_litter = |client: &mut Client, set: &ChangeSet| -> Result<bool> {
        let is_nobodys = finished.is_new && args.name.is_none() && !others_remain && is_blank(set);
        Ok(is_nobodys && client.task(By::Task(task.into()), true)?.usage.unwrap_or_default().files == 0)
    };
    if args.commit && code == 0 {
        let request = CommitRequest { selection: Some(selection::whole(task)), ..Default::default() };
        let set = review::submit(&mut client, request, Report::Aside)?;
        if may_remove && !set.unlanded.is_empty() {
            note(&format!("Task {task} is kept for its git commits: `leasefs commit {task} --branch` lands them.\n"));
        } else if may_remove && set.left_out.iter().any(|entry| entry.is_work) {
            note(&format!("Task {task} is kept for what was left out: `leasefs discard {task}` deletes it.\n"));
        } else if may_remove {
            tasks::discard(&mut client, task)?;
        } else if is_litter(&mut client, &set)? {
            tasks::discard_quietly(&mut client, task)?;
        }
        return Ok(code);
    }

    let set = selection::changes(&mut client, selection::whole(task), false)?;
    let (has_work, is_going) = (!is_blank(&set), (may_remove && !args.commit) || is_litter(&mut client, &set)?);
    if has_work || !set.notes.is_empty() || !is_going {
        let headline = Stream::Stderr.paint(style::STRONG, &format!("Task {task}: {}", changes::tally(&set)));
        note(&format!("{headline}\n{}", changes::summary(&set, Stream::Stderr)));
    }
    if is_going {
        if has_work { tasks::discard(&mut client, task)? } else { tasks::discard_quietly(&mut client, task)? }
    } else if !set.changes.is_empty() && !others_remain && !finished.was_interrupted && can_ask() {
        return ask(state, task, set).map(|failure| failure.filter(|_| code == 0).unwrap_or(code));
    } else {
        note(&next_steps(task, &set));
    }
    Ok(code)
}

fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal() && leasefs_sandbox::is_foreground(io::stdin())
}

fn next_steps(task: &str, set: &ChangeSet) -> String {
    let mut text = String::new();
    if !set.changes.is_empty() {
        text +=
            &format!("Your files are unchanged. Next: `leasefs review {task}`, or `diff`, `commit` or `discard`.\n");
    }
    if !set.unlanded.is_empty() {
        text += &format!(
            "`leasefs commit {task} --branch` brings the commits of its HEAD back as the branch leasefs/{task}.\n"
        );
    }
    Stream::Stderr.paint(style::FAINT, &text)
}

/// Returns the exit code of a commit that failed.
fn ask(state: &StateFolder, task: &str, mut shown: ChangeSet) -> Result<Option<u8>> {
    loop {
        // What was typed, or what the command made the terminal send, is no answer to this.
        rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush).map_err(io::Error::from)?;
        let is_held = shown.changes.iter().any(|change| !change.held.is_empty());
        let commit = if is_held { "approve (commits the held changes too)" } else { "[c]ommit" };
        note(&Stream::Stderr.paint(style::STRONG, &format!("[r]eview, {commit}, [k]eep, or discard? [k] ")));
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        // The broker may have gone idle and left while the question stood.
        let mut client = Client::connect(state)?;
        match (answer.trim().to_lowercase().as_str(), is_held) {
            ("r" | "review", _) => {
                if crate::screens::review(state, task)? {
                    return Ok(None);
                }
                shown = selection::changes(&mut Client::connect(state)?, selection::whole(task), false)?;
                note(&changes::summary(&shown, Stream::Stderr));
            }
            ("c" | "commit", false) | ("approve", true) => {
                let request = CommitRequest {
                    selection: Some(selection::whole(task)),
                    digest: shown.digest,
                    approve: is_held,
                    ..Default::default()
                };
                return Ok(review::submit(&mut client, request, Report::Aside)
                    .err()
                    .map(|failure| failure.report(RUN_FAILED)));
            }
            ("discard", _) => {
                let request = DiscardRequest { task: task.into(), digest: shown.digest, ..Default::default() };
                return tasks::discard_as(&mut client, request).map(|()| None);
            }
            ("" | "k" | "keep" | "q", _) => {
                note(&next_steps(task, &shown));
                return Ok(None);
            }
            _ => note("Type a letter in brackets, or a whole word.\n"),
        }
    }
}
