//! How `review` looks.

use leasefs_proto::v1::Change;
use leasefs_schema::text::quote_path;
use ratatui::prelude::*;
use ratatui::widgets::{Block, BorderType, Paragraph};

use super::hunks::{self, wrap};
use super::review::Review;
use super::tree::Row;
use crate::output::changes::{is_only_a_folder, letter, quoted_path, shown_path};
use crate::output::style::count;
use crate::output::tasks::one_line;

const KEYS: [(&str, &str); 7] = [
    ("space", "pick"),
    ("c", "commit"),
    ("a", "approve"),
    ("d", "discard"),
    ("pgdn", "scroll"),
    ("?", "more"),
    ("q", "quit"),
];

fn reasons(change: &Change) -> impl Iterator<Item = (String, Style)> {
    let reasons = [("conflict", &change.conflict, Style::new().red()), ("held", &change.held, Style::new().yellow())];
    reasons
        .into_iter()
        .filter(|(_, reason, _)| !reason.is_empty())
        .map(|(label, reason, style)| (format!("{label}: {reason}"), style))
}

fn kind_of(mode: u32) -> &'static str {
    match mode {
        0 => "nothing",
        0o040000 => "a folder",
        0o120000 => "a symlink",
        0o100755 => "an executable file",
        _ => "a file",
    }
}

impl Review<'_> {
    pub fn draw(&mut self, frame: &mut Frame) {
        // A long message, such as a check command's reason, must be read whole.
        let message = wrap(&self.message, Style::new().bold().yellow(), frame.area().width.into());
        let heights = [Constraint::Length(1), Constraint::Fill(1), Constraint::Length(message.len().min(8) as u16)];
        let [header, body, footer] = Layout::vertical(heights).areas(frame.area());
        let [left, right] =
            Layout::horizontal([Constraint::Length((body.width * 2 / 5).min(60)), Constraint::Fill(1)]).areas(body);
        let title = [
            format!(" {} ", self.task.name).bold(),
            format!("{} ", self.tally).into(),
            one_line(&self.task.intent).dim(),
        ];
        frame.render_widget(Line::from_iter(title), header);
        let pane = || Block::bordered().border_type(BorderType::Rounded).border_style(Style::new().dark_gray());

        let inner = pane().inner(left);
        self.page = usize::from(inner.height).max(1);
        self.tree_top = self.tree_top.clamp(
            (self.tree.cursor + 2).min(self.tree.len()).saturating_sub(self.page).min(self.tree.cursor),
            self.tree.cursor,
        );
        let visible = self.tree_top..(self.tree_top + self.page).min(self.tree.len());
        let uncounted = |position| match self.tree.row(position) {
            Some(Row::Item { item, .. }) if !self.counts.contains_key(item) => Some(*item),
            _ => None,
        };
        let uncounted: Vec<_> = visible.clone().filter_map(uncounted).collect();
        // The pane beside it says what went wrong.
        (!uncounted.is_empty()).then(|| self.inspect(&uncounted, false));
        frame.render_widget(pane().title_bottom(format!(" digest {:.12} ", self.digest)), left);
        for (position, area) in visible.zip(inner.rows()) {
            self.draw_row(position, area, frame);
        }

        let key = (self.tree.cursor, pane().inner(right).width);
        if self.detail.as_ref().is_none_or(|(made_for, _)| *made_for != key) {
            (self.detail, self.detail_top) = (Some((key, self.describe(key.1.into()))), 0);
        }
        let lines = self.detail.as_ref().map_or(&[][..], |(_, lines)| lines);
        self.detail_top = self.detail_top.min(lines.len().saturating_sub(self.page));
        let end = (self.detail_top + self.page).min(lines.len());
        let more =
            if end < lines.len() { format!(" {} below ", count(lines.len() - end, "line")) } else { String::new() };
        frame.render_widget(
            Paragraph::new(lines[self.detail_top..end].to_vec()).block(pane().title_bottom(more.yellow())),
            right,
        );
        frame.render_widget(
            Paragraph::new(if self.message.is_empty() { vec![super::footer("", &KEYS)] } else { message }),
            footer,
        );
    }

    fn draw_row(&self, position: usize, area: Rect, frame: &mut Frame) {
        let mark = |picks: &[bool]| match (picks.contains(&true), picks.contains(&false)) {
            (true, false) => "●".green(),
            (true, true) => "◐".green(),
            _ => " ".into(),
        };
        let indent = |depth: usize| Span::from(" ".repeat(depth.min(usize::from(area.width) / 3)));
        let (line, figures): (Line, Line) = match self.tree.row(position) {
            Some(Row::Folder { name, depth, items, is_open }) => {
                let name = format!("{} {name}/", if *is_open { '▾' } else { '▸' }).blue().bold();
                (
                    vec![mark(&self.tree.picked[items.clone()]), indent(*depth), name].into(),
                    format!(" {}", items.len()).dim().into(),
                )
            }
            Some(&Row::Item { item, depth }) => {
                let change = &self.tree.items[item];
                let last_name = |path: &[u8]| quote_path(path.rsplit(|&byte| byte == b'/').next().unwrap_or_default());
                let mut name = if depth.unwrap_or(0) == 0 { shown_path(change) } else { last_name(&change.path) };
                name.extend(
                    (!change.renamed_from.is_empty()).then(|| format!(" ← {}", quote_path(&change.renamed_from))),
                );
                let status = match letter(change) {
                    _ if !change.renamed_from.is_empty() => "R ".magenta(),
                    "A" => "A ".green(),
                    "D" => "D ".red(),
                    other => format!("{other} ").cyan(),
                };
                let figures = match self.counts.get(&item).filter(|_| !is_only_a_folder(change)) {
                    Some(Some(lines)) => {
                        vec![format!(" +{}", lines.added).green(), format!(" -{}", lines.removed).red()].into()
                    }
                    Some(None) => " bin".dim().into(),
                    None => Line::default(),
                };
                (
                    vec![mark(&self.tree.picked[item..=item]), indent(depth.unwrap_or(0)), status, name.into()].into(),
                    figures,
                )
            }
            Some(&Row::Reason(item)) => {
                let reasons =
                    reasons(&self.tree.items[item]).map(|(reason, style)| Span::styled(format!("   {reason}"), style));
                (reasons.collect(), Line::default())
            }
            Some(Row::Remark(remark)) => (format!(" {remark}").dim().into(), Line::default()),
            None => return,
        };
        let [name, numbers] =
            Layout::horizontal([Constraint::Fill(1), Constraint::Length(figures.width() as u16)]).areas(area);
        let is_cut = line.width() > name.width.into();
        frame.render_widget(line, name);
        frame.render_widget(figures, numbers);
        if is_cut && name.width > 0 {
            frame.buffer_mut()[(name.right() - 1, name.y)].set_symbol("…");
        }
        if position == self.tree.cursor {
            frame.buffer_mut().set_style(area, Style::new().reversed());
        }
    }

    fn describe(&mut self, width: usize) -> Vec<Line<'static>> {
        let item = match self.tree.row(self.tree.cursor) {
            Some(&Row::Item { item, .. }) => item,
            Some(Row::Folder { items, .. }) => {
                return wrap(&format!("{} in this folder", count(items.len(), "change")), Style::new().dim(), width);
            }
            Some(Row::Remark(remark)) => return wrap(remark, Style::new(), width),
            _ => return Vec::new(),
        };
        let (change, note) = (&self.tree.items[item], Style::new().magenta());
        let mut heading = vec![(shown_path(change), Style::new().bold())];
        heading.extend(
            (!change.renamed_from.is_empty())
                .then(|| (format!("renamed from {}", quoted_path(&change.mount, &change.renamed_from)), note)),
        );
        heading.extend(reasons(change));
        let kinds = [change.old_mode, change.new_mode].map(kind_of);
        if kinds[0] != kinds[1] && kinds.iter().any(|kind| !["a file", "nothing"].contains(kind)) {
            heading.push((format!("was {}, is {}", kinds[0], kinds[1]), note));
        }
        let mut hunks = Vec::new();
        match self.inspect(&[item], true).map(|mut inspections| inspections.pop().unwrap_or_default()) {
            Ok(inspection) => {
                heading
                    .extend(inspection.lines.is_none().then(|| ("binary content, or more than 32 MiB".into(), note)));
                heading.extend(
                    inspection.cut.then(|| ("only the first 3 MiB are shown; `leasefs diff` has all".into(), note)),
                );
                hunks = hunks::lines(&inspection.hunks, width);
            }
            Err(failure) => heading.push((format!("{}; r reloads", failure.first_line()), Style::new().red())),
        }
        heading.iter().flat_map(|(text, style)| wrap(text, *style, width)).chain(hunks).collect()
    }
}
