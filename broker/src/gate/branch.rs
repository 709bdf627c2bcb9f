//! Puts a task's git commits through the gate, and lands them as the branch `leasefs/TASK`.
//!
//! A commit cannot be taken in part. So each path of each commit is judged, also one that a later
//! commit takes back, and what a commit of files would leave out is held or refused here.

use std::collections::BTreeMap;
use std::io;

use leasefs_schema::{Hold, RelPath};

use super::Selection;
use super::change_set::{Bytes, Change, ChangeSet, MountChanges, Side};
use super::holds::{judge, looks_around};
use super::task_git::{TaskGit, landed_tips, save_landed_tips};
use crate::error::{Doing, Error, FsResult, Result};
use crate::git::import::Verified;
use crate::git::{Repository, Touched};
use crate::source::Found;
use crate::store::SYMLINK_MODE;
use crate::task::{SharedWorkspace, Work};
use crate::workspace::Workspace;

const SUBMODULE_MODE: u32 = 0o160000;

pub struct Proposal {
    host: Repository,
    commits: Verified,
}

fn branch_name(work: &Work) -> String {
    format!("leasefs/{}", work.task.name)
}

fn branch_tip(host: &Repository, work: &Work) -> io::Result<Option<String>> {
    host.git().answer(&["rev-parse", "--quiet", "--verify", &format!("refs/heads/{}", branch_name(work))])
}

/// What the commits up to the task's HEAD change. There is no proposal if the host has them all.
pub fn propose(
    work: &Work,
    workspace: &SharedWorkspace,
    selection: &Selection,
) -> Result<(ChangeSet, Option<Proposal>)> {
    let name = &work.task.name;
    if !selection.paths.is_empty() {
        return Err(Error::Invalid("a branch takes whole commits, so it cannot be limited to paths".into()));
    }
    let reading = || format!("read the commits of task {name}");
    let folders = TaskGit::all(&workspace.lock()).doing(reading)?;
    let Some(git) = folders.into_iter().find(|git| git.origin.work_tree.is_root()) else {
        return Ok((
            ChangeSet {
                notes: vec!["the task has not used the workspace's git folder".into()],
                ..ChangeSet::default()
            },
            None,
        ));
    };
    if let Some(reason) = &git.origin.withheld {
        return Err(Error::Precondition(format!(
            "task {name} had no history to build on: {reason}\n`leasefs commit {name}` commits its files."
        )));
    }
    let (Some(host), Some(tip)) = (&git.host, git.refs.head_id()) else { return Ok(Default::default()) };
    let on_branch = branch_tip(host, work).doing(reading)?;
    if Some(tip) == git.origin.refs.head_id().filter(|_| on_branch.is_none()) || Some(tip) == on_branch.as_ref() {
        return Ok(Default::default());
    }
    // Only commits that are on the branch now are taken as judged; an earlier one may be gone.
    let landed = on_branch.filter(|tip| landed_tips(work).is_ok_and(|landed| landed.contains(tip)));
    let known = [git.origin.refs.tips(), Vec::from_iter(landed)].concat();
    if let Some(start) = git.origin.refs.head_id()
        && !host.has(start).doing(reading)?
    {
        return Err(Error::Precondition(format!(
            "the host's repository has lost commit {start:.12}, on which task {name} built\n`leasefs commit {name}` still commits its files."
        )));
    }
    let commits = git.export(work).and_then(|objects| objects.verify(tip, &known)).doing(reading)?;
    let touched = commits.touched().doing(reading)?;
    let trees = touched.iter().any(looks_around).then(|| commits.trees(&touched)).transpose().doing(reading)?;

    let mut workspace = workspace.lock();
    let mut changes: BTreeMap<RelPath, Change> = BTreeMap::new();
    for touched in touched {
        if is_out_of_reach(&mut workspace, &touched.path).doing(reading)? {
            let path = &touched.path;
            return Err(Error::Denied(format!(
                "a commit of task {name} changes {path}, which is hidden from it\nTake that path out of its commits, or commit its files instead."
            )));
        }
        let is_submodule = touched.new_mode == SUBMODULE_MODE;
        let step = change_of(&commits, touched).doing(reading)?;
        let place = workspace.source.policy().place(&step.path);
        let hold = judge(&mut workspace, trees.as_ref(), &place, &step).doing(reading)?;
        let change = changes.entry(step.path.clone()).or_insert_with(|| step.clone());
        // What one commit adds and another removes still reaches the host, so it stays listed.
        change.new = step.new.or(change.new.take().filter(|_| change.old.is_none()));
        change.hold = change.hold.or(hold).or(is_submodule.then_some(Hold::Submodule));
    }
    for path in host.filtered(changes.keys()).doing(reading)? {
        changes
            .get_mut(&path)
            .filter(|change| change.new.is_some())
            .map(|change| change.hold.get_or_insert(Hold::Unfiltered));
    }
    let by_host = git.origin.refs.head_id().and_then(|start| host.touched_since(start).ok()).unwrap_or_default();
    let shared: Vec<_> = by_host
        .iter()
        .filter(|touched| changes.contains_key(&touched.path))
        .map(|touched| touched.path.to_string())
        .collect();
    let notes = Vec::from_iter((!shared.is_empty()).then(|| {
        format!(
            "the host's HEAD has moved since the task began, and its changes to these may be in the task's commits: {}",
            shared.join(", ")
        )
    }));
    let mut mount = MountChanges::new(String::new(), Default::default(), workspace.source.store().clone());
    mount.changes = changes.into_values().collect();
    let set = ChangeSet {
        mounts: vec![mount],
        tip: Some(tip.clone()),
        history_bytes: commits.pack_bytes().doing(reading)?,
        notes,
        ..ChangeSet::default()
    };
    Ok((set, Some(Proposal { host: host.clone(), commits })))
}

/// Checking such a path out would overwrite something that the task may not touch.
fn is_out_of_reach(workspace: &mut Workspace, path: &RelPath) -> FsResult<bool> {
    let place = workspace.source.policy().place(path);
    Ok(place.is_git() || place.is_hidden() || workspace.source.find(path, &place)? == Found::Hidden)
}

fn change_of(commits: &Verified, touched: Touched) -> io::Result<Change> {
    // The tip, which the digest covers, fixes the contents.
    let side = |mode, bytes| (mode != 0).then_some(Side { mode, hash: Default::default(), size: 0, bytes });
    let bytes = if touched.new_mode == SYMLINK_MODE {
        Bytes::Inline(commits.blob(&touched.new_id)?.into())
    } else {
        Bytes::None
    };
    Ok(Change::new(touched.path, side(touched.old_mode, Bytes::None), side(touched.new_mode, bytes)))
}

impl Proposal {
    pub fn write_patch(&self, out: &mut dyn io::Write) -> io::Result<()> {
        self.commits.write_patch(out)
    }

    /// The inner error is the conflict that kept the branch from moving.
    pub fn land(self, work: &Work) -> Result<Result<(), String>> {
        let branch = branch_name(work);
        let land = || -> io::Result<Result<(), String>> {
            let (full_name, current, mut landed) =
                (format!("refs/heads/{branch}"), branch_tip(&self.host, work)?, landed_tips(work)?);
            if let Some(current) = &current
                && !landed.contains(current)
                && !self.commits.descends_from(current)?
            {
                return Ok(Err(format!(
                    "the branch {branch} has commits that this task did not put there; rename or delete it"
                )));
            }
            let checkouts = self.host.git().output(&["worktree", "list", "--porcelain"])?;
            if String::from_utf8_lossy(&checkouts).lines().any(|line| line.strip_prefix("branch ") == Some(&full_name))
            {
                return Ok(Err(format!("the branch {branch} is checked out on the host; switch to another first")));
            }
            let before = landed.clone();
            landed.push(self.commits.tip().to_owned());
            save_landed_tips(work, &landed)?;
            self.commits
                .land(&full_name, current.as_deref())
                .or_else(|error| save_landed_tips(work, &before).and(Err(error)))
                .map(Ok)
        };
        land().doing(|| format!("write the branch {branch}"))
    }
}
