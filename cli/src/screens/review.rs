//! What `review` does. All that it shows, commits and discards is of one frozen change set.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use leasefs_broker::StateFolder;
use leasefs_proto::v1::get_task_request::By;
use leasefs_proto::v1::{
    Change, CommitOutcome, CommitRequest, DiscardRequest, GetChangesRequest, InspectRequest, Inspection, LineCounts,
    Resolution, ResolveRequest, Selection, Task,
};
use ratatui::crossterm::event::KeyCode;
use ratatui::text::Line;

use super::Screen;
use super::tree::Tree;
use crate::client::Client;
use crate::failure::Result;
use crate::output::changes::{full_path, needs_attention, tally};
use crate::output::style::count;
use crate::output::tasks::one_line;

#[derive(Clone, Copy)]
enum Action {
    Commit { approve: bool },
    Discard,
    Merge,
}

pub struct Review<'a> {
    state: &'a StateFolder,
    client: Client,
    pub task: Task,
    pub digest: String,
    pub tally: String,
    pub tree: Tree,
    /// By item; `None` for binary content.
    pub counts: HashMap<usize, Option<LineCounts>>,
    /// The pane beside the tree, with the row and the width that it was made for.
    pub detail: Option<((usize, u16), Vec<Line<'static>>)>,
    pub tree_top: usize,
    pub detail_top: usize,
    pub page: usize,
    pub message: String,
    /// It waits for a yes.
    proposed: Option<Action>,
    /// A commit has been turned away, and its reason shown.
    was_held: bool,
}

impl<'a> Review<'a> {
    pub fn open(state: &'a StateFolder, task: &str) -> Result<Self> {
        let mut client = Client::connect(state)?;
        let selection = Some(Selection { task: task.into(), ..Default::default() });
        let set = client.call(async |broker| {
            broker.get_changes(GetChangesRequest { selection, keep: true, ..Default::default() }).await
        })?;
        Ok(Self {
            task: client.task(By::Task(task.into()), false)?.task.unwrap_or_default(),
            state,
            client,
            digest: set.digest.clone(),
            tally: tally(&set),
            tree: Tree::new(set),
            counts: HashMap::new(),
            detail: None,
            tree_top: 0,
            detail_top: 0,
            page: 1,
            message: String::new(),
            proposed: None,
            was_held: false,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.tree.len() == 0
    }

    fn reload(&mut self, message: String) -> Result<()> {
        let cursor = self.tree.cursor;
        *self = Self { message, ..Self::open(self.state, &self.task.name)? };
        self.tree.move_by(cursor as isize - self.tree.cursor as isize);
        Ok(())
    }

    pub fn inspect(&mut self, items: &[usize], with_hunks: bool) -> Result<Vec<Inspection>> {
        let wanted = |&item: &usize| Change {
            mount: self.tree.items[item].mount.clone(),
            path: self.tree.items[item].path.clone(),
            ..Default::default()
        };
        let request = InspectRequest {
            task: self.task.name.clone(),
            digest: self.digest.clone(),
            changes: items.iter().map(wanted).collect(),
            with_hunks,
        };
        let inspections = self.client.call(async |broker| broker.inspect(request).await)?.inspections;
        self.counts.extend(items.iter().copied().zip(inspections.iter().map(|inspection| inspection.lines)));
        Ok(inspections)
    }

    /// Returns a last line to print if nothing is left to review.
    pub fn run(mut self, screen: &mut Screen) -> Result<Option<String>> {
        loop {
            screen.0.draw(|frame| self.draw(frame))?;
            let Some(key) = screen.key(Duration::from_secs(3600))? else { continue };
            self.message.clear();
            if let Some(action) = self.proposed.take() {
                if key == KeyCode::Char('y') {
                    self.message = "Working…".into();
                    screen.0.draw(|frame| self.draw(frame))?;
                    match self.carry_out(action) {
                        Ok(None) => {}
                        Ok(last) => return Ok(last),
                        Err(failure) => self.reload(failure.first_line())?,
                    }
                }
                continue;
            }
            let page = self.page as isize;
            match key {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(None),
                KeyCode::Down => self.tree.move_by(1),
                KeyCode::Up => self.tree.move_by(-1),
                KeyCode::Char(']') => self.tree.move_by(page),
                KeyCode::Char('[') => self.tree.move_by(-page),
                KeyCode::Char('g') | KeyCode::Home => self.tree.move_by(isize::MIN),
                KeyCode::Char('G') | KeyCode::End => self.tree.move_by(isize::MAX),
                KeyCode::Char('J') => self.detail_top += 1,
                KeyCode::Char('K') => self.detail_top = self.detail_top.saturating_sub(1),
                KeyCode::PageDown => self.detail_top += self.page,
                KeyCode::PageUp => self.detail_top = self.detail_top.saturating_sub(self.page),
                KeyCode::Enter | KeyCode::Left | KeyCode::Right => self.tree.toggle_folder(),
                KeyCode::Char(key @ (' ' | '*')) => {
                    self.tree.toggle_pick(if key == '*' { 0..self.tree.items.len() } else { self.tree.current() });
                    self.was_held = false;
                }
                KeyCode::Char('c') => self.propose(Action::Commit { approve: false }),
                KeyCode::Char('a') => {
                    self.tree.pick_what_belongs();
                    self.propose(Action::Commit { approve: self.was_held || self.held().count() > 0 })
                }
                KeyCode::Char('d') => self.propose(Action::Discard),
                KeyCode::Char('m') => self.propose(Action::Merge),
                KeyCode::Char('r') => self.reload(String::new())?,
                KeyCode::Char('?') => {
                    self.message = "[ ] g G jump  J K scroll  enter fold  * pick all  m merge  r reload".into()
                }
                _ => {}
            }
        }
    }

    fn has_picks(&self) -> bool {
        self.tree.picked.contains(&true)
    }

    /// With none picked, all.
    fn chosen(&self) -> impl Iterator<Item = &Change> {
        let all = !self.has_picks();
        self.tree
            .items
            .iter()
            .zip(&self.tree.picked)
            .filter(move |(_, is_picked)| all || **is_picked)
            .map(|(change, _)| change)
    }

    fn held(&self) -> impl Iterator<Item = &Change> {
        self.chosen().filter(|change| !change.held.is_empty())
    }

    fn propose(&mut self, action: Action) {
        self.tree.pick_what_belongs();
        let (number, held) = (count(self.chosen().count(), "change"), self.held().count());
        let what = if self.has_picks() { format!("the {number} picked") } else { format!("all {number}") };
        let question = match action {
            Action::Discard if !self.has_picks() => {
                format!("Delete task {} and all its work, for good?", self.task.name)
            }
            _ if self.tree.items.is_empty() => return self.message = "There are no changes.".into(),
            Action::Commit { approve: false } if held > 0 => {
                return self.message = format!("{held} held: a approves them, or pick others with space.");
            }
            Action::Commit { approve: false } => format!("Commit {what}?"),
            Action::Commit { approve: true } => format!("Approve and commit {what}, {held} of them held?"),
            Action::Discard => format!("Discard {what}?"),
            Action::Merge => format!("Merge the host's edits into {what}?"),
        };
        (self.message, self.proposed) = (question + " [y/N]", Some(action));
    }

    fn selection(&self) -> Option<Selection> {
        let workspace = self.task.mounts.first().map_or("", |mount| &mount.name);
        let has_row: HashSet<_> = self
            .tree
            .items
            .iter()
            .take_while(|change| needs_attention(change))
            .map(|change| (&change.mount, &change.path))
            .collect();
        let (mut paths, is_partial) = (Vec::new(), self.has_picks() && self.tree.picked.contains(&false));
        for change in self.chosen().take_while(|_| is_partial) {
            let mount = if change.mount.is_empty() { workspace } else { &change.mount };
            let from =
                Some(&change.renamed_from).filter(|from| !from.is_empty() && !has_row.contains(&(&change.mount, from)));
            paths.extend([&change.path].into_iter().chain(from).map(|path| full_path(mount, path)));
        }
        Some(Selection {
            task: self.task.name.clone(),
            paths,
            within_digest: self.digest.clone(),
            ..Default::default()
        })
    }

    fn carry_out(&mut self, action: Action) -> Result<Option<String>> {
        // The broker may have gone idle and left while the screen stood.
        self.client = Client::connect(self.state)?;
        let (task, digest, selection) = (self.task.name.clone(), self.digest.clone(), self.selection());
        let done = match action {
            Action::Discard if !self.has_picks() => {
                return self.client.discard(DiscardRequest { task, digest, ..Default::default() }).map(Some);
            }
            Action::Commit { approve } => {
                let response = self.client.call(async |broker| {
                    broker.commit(CommitRequest { selection, approve, ..Default::default() }).await
                })?;
                let reason = one_line(&response.reason);
                match response.outcome() {
                    CommitOutcome::ApprovalNeeded => {
                        (self.was_held, self.message) = (true, format!("Held (a approves): {reason}"));
                        return Ok(None);
                    }
                    CommitOutcome::Conflict => format!("Not committed (m merges): {reason}"),
                    _ => format!("Committed {} from task {task}.", tally(&response.changes.unwrap_or_default())),
                }
            }
            Action::Discard | Action::Merge => {
                let resolution = if matches!(action, Action::Merge) { Resolution::Merge } else { Resolution::Discard };
                let response = self.client.call(async |broker| {
                    broker.resolve(ResolveRequest { selection, resolution: resolution.into() }).await
                })?;
                match response.paths.iter().find(|resolved| !resolved.settled) {
                    Some(left) => format!("Not all merged: {}. See `leasefs help merge`.", left.outcome),
                    None if response.paths.is_empty() => "Nothing conflicts there.".into(),
                    None => format!("Done. `leasefs rollback {task} {}` takes it back.", response.snapshot),
                }
            }
        };
        self.reload(done.clone())?;
        Ok(self.tree.items.is_empty().then_some(done))
    }
}
