//! A change set as the rows of a tree. What is held or conflicts comes first, by its whole path.

use std::collections::HashSet;
use std::ops::Range;

use leasefs_proto::v1::{Change, ChangeSet};
use leasefs_schema::text::quote_path;

use crate::output::changes::{FOLDER_MODE, full_path, needs_attention, remarks};
use crate::output::style::Stream;

pub enum Row {
    /// `items` are all that is under it.
    Folder {
        name: String,
        depth: usize,
        items: Range<usize>,
        is_open: bool,
    },
    /// With no depth, it stands outside the tree.
    Item {
        item: usize,
        depth: Option<usize>,
    },
    /// Why the item above it needs attention.
    Reason(usize),
    Remark(String),
}

pub struct Tree {
    /// A rename is one item, unless its deletion needs attention.
    pub items: Vec<Change>,
    pub picked: Vec<bool>,
    rows: Vec<Row>,
    /// The rows that no closed folder hides.
    shown: Vec<usize>,
    pub cursor: usize,
}

impl Tree {
    pub fn new(mut set: ChangeSet) -> Self {
        let mut items = std::mem::take(&mut set.changes);
        let key = |change: &Change, path: &[u8]| (change.mount.clone(), path.to_vec());
        let renamed = items.iter().filter(|change| !change.renamed_from.is_empty());
        let sources: HashSet<_> = renamed.map(|change| key(change, &change.renamed_from)).collect();
        items.retain(|change| {
            sources.is_empty() || needs_attention(change) || !sources.contains(&key(change, &change.path))
        });
        items.sort_by_key(|change| !needs_attention(change));

        let (mut rows, mut open) = (Vec::new(), Vec::<(Vec<u8>, usize)>::new());
        for (item, change) in items.iter().enumerate() {
            if needs_attention(change) {
                rows.extend([Row::Item { item, depth: None }, Row::Reason(item)]);
                continue;
            }
            let path = full_path(&change.mount, &change.path);
            let folders: Vec<_> = path.rsplit(|&byte| byte == b'/').skip(1).collect();
            open.truncate(open.iter().zip(folders.iter().rev()).take_while(|((open, _), name)| open == *name).count());
            for name in folders.iter().rev().skip(open.len()) {
                rows.push(Row::Folder { name: quote_path(name), depth: open.len(), items: item..item, is_open: true });
                open.push((name.to_vec(), rows.len() - 1));
            }
            for (_, row) in &open {
                if let Row::Folder { items, .. } = &mut rows[*row] {
                    items.end = item + 1;
                }
            }
            rows.push(Row::Item { item, depth: Some(open.len()) });
        }
        rows.extend(remarks(&set, Stream::Plain).lines().map(|line| Row::Remark(line.trim_start().into())));
        let cursor = rows.iter().position(|row| matches!(row, Row::Item { .. })).unwrap_or(0);
        Self { picked: vec![false; items.len()], items, shown: (0..rows.len()).collect(), rows, cursor }
    }

    pub fn len(&self) -> usize {
        self.shown.len()
    }

    pub fn row(&self, position: usize) -> Option<&Row> {
        self.shown.get(position).map(|&row| &self.rows[row])
    }

    pub fn move_by(&mut self, steps: isize) {
        self.cursor = self.cursor.saturating_add_signed(steps).min(self.len().saturating_sub(1));
        if let Some(Row::Reason(_)) = self.row(self.cursor) {
            self.cursor = if steps == 1 && self.cursor + 1 < self.len() { self.cursor + 1 } else { self.cursor - 1 };
        }
    }

    /// The items of the row under the cursor.
    pub fn current(&self) -> Range<usize> {
        match self.row(self.cursor) {
            Some(Row::Folder { items, .. }) => items.clone(),
            Some(&Row::Item { item, .. }) => item..item + 1,
            _ => 0..0,
        }
    }

    pub fn toggle_pick(&mut self, items: Range<usize>) {
        let pick = self.picked[items.clone()].contains(&false);
        self.picked[items].fill(pick);
    }

    /// Where a file and a folder change places, that and all in the folder go together.
    pub fn pick_what_belongs(&mut self) {
        let is_swap = |change: &&Change| {
            (change.old_mode == FOLDER_MODE) != (change.new_mode == FOLDER_MODE)
                && change.old_mode.min(change.new_mode) > 0
        };
        for swap in self.items.iter().filter(is_swap) {
            let is_part = |change: &Change| {
                change.mount == swap.mount
                    && change
                        .path
                        .strip_prefix(&swap.path[..])
                        .is_some_and(|rest| rest.first().is_none_or(|&next| next == b'/'))
            };
            let parts: Vec<_> = (0..self.items.len()).filter(|&item| is_part(&self.items[item])).collect();
            if parts.iter().any(|&item| self.picked[item]) {
                parts.into_iter().for_each(|item| self.picked[item] = true);
            }
        }
    }

    pub fn toggle_folder(&mut self) {
        if let Some(Row::Folder { is_open, .. }) = self.shown.get(self.cursor).map(|&row| &mut self.rows[row]) {
            *is_open = !*is_open;
        }
        let mut hidden_below = 0;
        let is_shown = |&row: &usize| match &self.rows[row] {
            Row::Folder { items, is_open, .. } if items.start >= hidden_below => {
                hidden_below = if *is_open { hidden_below } else { items.end };
                true
            }
            Row::Folder { .. } => false,
            Row::Item { item, .. } => *item >= hidden_below,
            Row::Reason(_) | Row::Remark(_) => true,
        };
        self.shown = (0..self.rows.len()).filter(is_shown).collect();
    }
}
