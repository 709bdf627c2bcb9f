//! How `watch` looks.

use leasefs_broker::now_ms;
use leasefs_proto::v1::{Task, TaskState};
use leasefs_schema::text::quote_path;
use ratatui::prelude::*;
use ratatui::widgets::{Block, BorderType, List, ListItem, ListState, Paragraph, Row, Table, TableState};

use super::hunks::wrap;
use super::watch::{Item, Watch};
use crate::output::audit;
use crate::output::tasks::{activity, one_line, timestamp};

const BAR_WIDTH: u64 = 6;

fn pane(title: &str) -> Block<'_> {
    Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(Style::new().dark_gray())
        .title(title.reset().bold())
}

fn bar(used: u64, limit: u64, figure: String) -> Line<'static> {
    let filled =
        (u128::from(used) * u128::from(BAR_WIDTH)).div_ceil(limit.max(1).into()).min(BAR_WIDTH.into()) as usize;
    let colour = if used > limit / 10 * 9 { Color::Red } else { Color::Green };
    vec![
        "█".repeat(filled).fg(colour),
        "░".repeat(BAR_WIDTH as usize - filled).dark_gray(),
        format!(" {figure}").into(),
    ]
    .into()
}

fn task_row(task: &Task) -> Row<'static> {
    let end_ms = if task.lapses_ms > 0 { task.lapses_ms.min(task.expires_ms) } else { task.expires_ms };
    let left = end_ms.saturating_sub(now_ms()) / 1000;
    let state = match task.state() {
        TaskState::Active if task.mounted => activity(task).green(),
        TaskState::Active => activity(task).dim(),
        _ => activity(task).yellow(),
    };
    let bars = task.usage.map(|usage| {
        [
            bar(usage.bytes, usage.max_bytes, bytesize::ByteSize(usage.bytes).to_string()),
            bar(usage.files, usage.max_files, usage.files.to_string()),
        ]
    });
    let countdown = format!("{}:{:02}:{:02}", left / 3600, left / 60 % 60, left % 60);
    Row::new([task.name.clone().into(), state.into(), countdown.into()].into_iter().chain(bars.unwrap_or_default()))
}

impl Watch<'_> {
    pub fn draw(&self, frame: &mut Frame) {
        let (waiting, width) = (self.waiting(), usize::from(frame.area().width.saturating_sub(2)));
        let question = |item: &Item| match item {
            Item::Ask(ask) => Some(format!("{} wants to open {}", ask.task, quote_path(&ask.path))),
            Item::Held(held) => {
                Some(format!("{} wants to commit {:.12}: {}", held.task, held.digest, one_line(&held.reason)))
            }
            Item::Task(_) => None,
        };
        // The list shows nothing of an item that is taller than its pane.
        let most = usize::from(frame.area().height / 2).max(1);
        let lines = |text: String| wrap(&text, Style::new().yellow(), width).into_iter().take(most).collect::<Vec<_>>();
        let questions: Vec<_> = self.items.iter().filter_map(question).map(|text| ListItem::new(lines(text))).collect();
        let height =
            if waiting == 0 { 0 } else { questions.iter().map(ListItem::height).sum::<usize>().min(most) as u16 + 2 };
        let heights = [Constraint::Length(height), Constraint::Fill(1), Constraint::Fill(1), Constraint::Length(1)];
        let [top, middle, bottom, footer] = Layout::vertical(heights).areas(frame.area());

        let list = List::new(questions).block(pane(" Waiting for you ")).highlight_style(Style::new().reversed());
        frame.render_stateful_widget(
            list,
            top,
            &mut ListState::default().with_selected(Some(self.cursor).filter(|&cursor| cursor < waiting)),
        );

        let tasks: Vec<&Task> = self
            .items
            .iter()
            .filter_map(|item| if let Item::Task(task) = item { Some(&**task) } else { None })
            .collect();
        let widths = [
            Constraint::Fill(1),
            Constraint::Length(8),
            Constraint::Length(9),
            Constraint::Length(17),
            Constraint::Length(15),
        ];
        let table = Table::new(tasks.iter().map(|task| task_row(task)), widths)
            .header(Row::new(["TASK", "STATE", "ENDS IN", "BYTES", "FILES"]).dim());
        let table = table.block(pane(" Live tasks ")).row_highlight_style(Style::new().reversed());
        frame.render_stateful_widget(
            table,
            middle,
            &mut TableState::new().with_selected(self.cursor.checked_sub(waiting)),
        );

        let refusal = |record: &serde_json::Value| {
            let (name, time) =
                (record["task"].as_str().unwrap_or_default(), timestamp(record["time_ms"].as_u64().unwrap_or(0)));
            let root = tasks
                .iter()
                .find(|task| task.name == name)
                .and_then(|task| task.mounts.first())
                .map_or("", |mount| &mount.store);
            Line::from(vec![
                time[11..].to_owned().dim(),
                format!(" {} ", one_line(name)).bold(),
                audit::refusal(record, root).into(),
            ])
        };
        let newest =
            self.refusals.iter().skip(self.refusals.len().saturating_sub(bottom.height.saturating_sub(2).into()));
        frame.render_widget(Paragraph::new(newest.map(refusal).collect::<Vec<_>>()).block(pane(" Refusals ")), bottom);

        let answers: &[_] = match self.items.get(self.cursor).filter(|_| !self.is_settling()) {
            Some(Item::Ask(_)) => &[("y", "yes"), ("a", "always"), ("n", "no")],
            Some(Item::Held(_)) => &[("y", "approve"), ("n", "deny")],
            Some(Item::Task(_)) => &[("t", "thaw")],
            None => return frame.render_widget(super::footer(&self.message, &[("q", "quit")]), footer),
        };
        let keys = [answers, &[("enter", "review"), ("f", "freeze"), ("x", "revoke"), ("q", "quit")]].concat();
        frame.render_widget(super::footer(&self.message, &keys), footer);
    }
}
