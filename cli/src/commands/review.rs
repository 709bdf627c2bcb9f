//! `diff` and `commit`.

use std::io::{self, IsTerminal};

use leasefs_broker::StateFolder;
use leasefs_proto::v1::diff_response::Part;
use leasefs_proto::v1::{ChangeSet, CommitOutcome, CommitRequest, DiffRequest, Selection};
use leasefs_schema::TaskName;

use crate::args::{CommitArgs, DiffArgs, Selected};
use crate::client::Client;
use crate::failure::{APPROVAL_NEEDED, CONFLICT, Failure, Result};
use crate::output::pager::Pager;
use crate::output::patch::Painter;
use crate::output::style::{self, Stream, note, print};
use crate::output::{changes, json};
use crate::selection::{changes, named_or_latest, paths_of};

fn selection(client: &mut Client, task: &str, selected: &Selected) -> Result<Selection> {
    Ok(Selection { branch: selected.branch, ..paths_of(client, task, &selected.paths)? })
}

pub fn on_screen(state: &StateFolder, task: Option<TaskName>) -> Result<()> {
    crate::screens::review(state, &named_or_latest(&mut Client::connect(state)?, task)?).map(drop)
}

pub fn diff(client: &mut Client, args: &DiffArgs) -> Result<()> {
    let task = named_or_latest(client, args.task.clone())?;
    let [from_snapshot, to_snapshot] =
        [&args.from, &args.to].map(|name| name.as_ref().map(TaskName::to_string).unwrap_or_default());
    let selection = Selection { from_snapshot, to_snapshot, ..selection(client, &task, &args.selected)? };
    let set = if args.json {
        return Ok(json::print(&json::change_set(&changes(client, selection, args.stat)?))?);
    } else if args.stat || args.name_status || selection.branch {
        let set = changes(client, selection, args.stat)?;
        Pager::start().write(if args.stat { changes::stat(&set) } else { changes::name_status(&set) }.as_bytes())?;
        set
    } else {
        print_patch(client, selection)?
    };
    note(&changes::beside_patch(&set, Stream::Stderr));
    if !set.changes.is_empty() && args.from.is_none() {
        note(&Stream::Stderr.paint(style::FAINT, &format!("digest {}\n", set.digest)));
    }
    Ok(())
}

/// Returns the change set that the patch showed.
fn print_patch(client: &mut Client, selection: Selection) -> Result<ChangeSet> {
    let mut painter = io::stdout().is_terminal().then(Painter::default);
    let request = DiffRequest { selection: Some(selection), omit_binary: painter.is_some() };
    let mut parts = client.call(async |broker| broker.diff(request).await)?;
    let mut pager = Pager::start();
    loop {
        match (client.next(&mut parts)?.and_then(|response| response.part), &mut painter) {
            (Some(Part::Patch(chunk)), Some(painter)) => pager.write(painter.paint(&chunk).as_bytes())?,
            (Some(Part::Patch(chunk)), None) => pager.write(&chunk)?,
            (Some(Part::Changes(set)), _) => return Ok(set),
            (None, _) => return Err(Failure::new("the patch was cut short\nRun the command again.")),
        }
    }
}

pub fn commit(client: &mut Client, args: CommitArgs) -> Result<()> {
    let request = CommitRequest {
        selection: Some(selection(client, args.task.as_str(), &args.selected)?),
        message: args.message.unwrap_or_default(),
        digest: args.digest.unwrap_or_default(),
        approve: args.approve,
    };
    submit(client, request, if args.json { Report::Json } else { Report::Result }).map(drop)
}

#[derive(PartialEq, Eq)]
pub enum Report {
    Result,
    Json,
    /// On stderr, since stdout belongs to a command that has run.
    Aside,
}

pub fn submit(client: &mut Client, request: CommitRequest, report: Report) -> Result<ChangeSet> {
    let Selection { task, paths, branch, .. } = request.selection.clone().unwrap_or_default();
    let response = client.call_with_progress(&task, async |broker| broker.commit(request).await)?;
    let mut set = response.changes.clone().unwrap_or_default();
    if response.outcome() == CommitOutcome::Committed {
        set.changes.iter_mut().for_each(|change| change.held.clear());
    }
    let headline = match response.outcome() {
        CommitOutcome::Committed if branch => {
            Some(format!("The branch leasefs/{task} is at {:.12}, with {}.\n", set.tip, changes::tally(&set)))
        }
        CommitOutcome::NothingToCommit if branch => Some(format!("The HEAD of task {task} has no new commits.\n")),
        CommitOutcome::Committed => Some(format!("Committed {} from task {task}.\n", changes::tally(&set))),
        CommitOutcome::NothingToCommit => Some(format!("Nothing to commit in task {task}.\n")),
        _ => None,
    };
    match (report, &headline) {
        (Report::Json, _) => json::print(&json::commit(&response))?,
        (Report::Result, Some(headline)) => print(&(headline.clone() + &changes::summary(&set, Stream::Stdout)))?,
        (_, headline) => note(&(headline.clone().unwrap_or_default() + &changes::summary(&set, Stream::Stderr))),
    }
    let (reason, digest) = (&response.reason, &set.digest);
    let same = if branch {
        " --branch"
    } else if paths.is_empty() {
        ""
    } else {
        " PATH..."
    };
    match response.outcome() {
        _ if headline.is_some() => Ok(set.clone()),
        CommitOutcome::ApprovalNeeded => Err(Failure::with_code(
            format!(
                "nothing was committed: {reason}\nReview with `leasefs diff {task}{same}`, then approve exactly that:\n  \
                 leasefs commit {task}{same} --approve --digest {digest}"
            ),
            APPROVAL_NEEDED,
        )),
        _ if set.changes.iter().any(|change| change.landed) => Err(Failure::with_code(
            format!(
                "only the paths marked `landed` were committed: {reason}\nThe rest is kept. `leasefs merge {task}`, then commit again."
            ),
            CONFLICT,
        )),
        _ if branch => Err(Failure::with_code(format!("nothing was committed: {reason}"), CONFLICT)),
        _ => Err(Failure::with_code(
            format!(
                "nothing was committed: {reason}\n`leasefs merge {task}` merges them in the task, and `leasefs commit {task} PATH...` commits the others."
            ),
            CONFLICT,
        )),
    }
}
