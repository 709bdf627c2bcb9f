//! A change set as lines of text.

use std::collections::BTreeMap;

use leasefs_proto::v1::{Change, ChangeKind, ChangeSet, LeftOut};
use leasefs_schema::text::{escape_text, quote_path, quote_path_ascii};

use super::style::{self, Stream, count};

pub const FOLDER_MODE: u32 = 0o040000;
/// A summary lists this many ordinary changes. Deletions, holds and conflicts are always listed.
const MAX_LISTED: usize = 20;
const MAX_LEFT_OUT_NAMES: usize = 5;
const BAR_WIDTH: u64 = 40;

pub fn letter(change: &Change) -> &'static str {
    match change.kind() {
        ChangeKind::Added => "A",
        ChangeKind::Deleted => "D",
        ChangeKind::TypeChanged => "T",
        ChangeKind::Modified | ChangeKind::Unspecified => "M",
    }
}

/// Git knows no empty folders.
pub fn is_only_a_folder(change: &Change) -> bool {
    [change.old_mode, change.new_mode].iter().all(|mode| [0, FOLDER_MODE].contains(mode))
}

pub fn full_path(mount: &str, path: &[u8]) -> Vec<u8> {
    if mount.is_empty() { path.into() } else { [mount.as_bytes(), path].join(&b':') }
}

pub fn quoted_path(mount: &str, path: &[u8]) -> String {
    quote_path(&full_path(mount, path))
}

pub fn shown_path(change: &Change) -> String {
    quoted_path(&change.mount, &change.path) + if is_only_a_folder(change) { "/" } else { "" }
}

pub fn needs_attention(change: &Change) -> bool {
    !change.held.is_empty() || !change.conflict.is_empty() || change.landed
}

fn line(change: &Change, stream: Stream) -> String {
    let colour = match change.kind() {
        ChangeKind::Added => style::ADDED,
        ChangeKind::Deleted => style::REMOVED,
        _ => style::CHANGED,
    };
    let mut line = format!("  {} {}", stream.paint(colour, letter(change)), shown_path(change));
    for (label, reason, colour) in [("held", &change.held, style::WARNING), ("conflict", &change.conflict, style::BAD)]
    {
        if !reason.is_empty() {
            line += &format!("  {}", stream.paint(colour, &format!("{label}: {reason}")));
        }
    }
    line + if change.landed { "  landed\n" } else { "\n" }
}

/// "3 changes (1 added, 2 modified)".
pub fn tally(set: &ChangeSet) -> String {
    let number = |letters: &str| set.changes.iter().filter(|change| letters.contains(letter(change))).count();
    let parts = [(number("A"), "added"), (number("MT"), "modified"), (number("D"), "deleted")];
    let parts: Vec<_> =
        parts.iter().filter(|(number, _)| *number > 0).map(|(number, word)| format!("{number} {word}")).collect();
    if parts.is_empty() {
        "no changes".into()
    } else {
        format!("{} ({})", count(set.changes.len(), "change"), parts.join(", "))
    }
}

/// The changes, those that need attention last so that they stay on the screen, then the remarks.
pub fn summary(set: &ChangeSet, stream: Stream) -> String {
    let (urgent, ordinary): (Vec<_>, Vec<_>) = set.changes.iter().partition(|change| needs_attention(change));
    let (mut text, mut others) = (String::new(), 0);
    for change in ordinary {
        others += usize::from(change.kind() != ChangeKind::Deleted);
        if others <= MAX_LISTED || change.kind() == ChangeKind::Deleted {
            text += &line(change, stream);
        }
    }
    if others > MAX_LISTED {
        text += &stream.paint(style::FAINT, &format!("  and {} more added or modified\n", others - MAX_LISTED));
    }
    text.extend(urgent.into_iter().map(|change| line(change, stream)));
    text + &remarks(set, stream)
}

/// What a patch or a list in git's format cannot say.
pub fn beside_patch(set: &ChangeSet, stream: Stream) -> String {
    let unsaid = set.changes.iter().filter(|change| needs_attention(change) || is_only_a_folder(change));
    unsaid.map(|change| line(change, stream)).collect::<String>() + &remarks(set, stream)
}

pub fn remarks(set: &ChangeSet, stream: Stream) -> String {
    let mut by_reason: BTreeMap<&str, Vec<&LeftOut>> = BTreeMap::new();
    set.left_out.iter().for_each(|entry| by_reason.entry(&entry.reason).or_default().push(entry));
    let mut lines: Vec<String> =
        by_reason.into_iter().map(|(reason, entries)| stream.paint(style::FAINT, &left_out(reason, entries))).collect();
    lines.extend(
        set.unlanded
            .iter()
            .map(|line| stream.paint(style::WARNING, &format!("not landed: {}", escape_text(line.as_bytes())))),
    );
    lines.extend(set.notes.iter().map(|note| format!("note: {}", escape_text(note.as_bytes()))));
    lines.iter().map(|line| format!("  {line}\n")).collect()
}

fn left_out(reason: &str, mut entries: Vec<&LeftOut>) -> String {
    let (written, deleted) = entries.iter().fold((0, 0), |sum, entry| (sum.0 + entry.written, sum.1 + entry.deleted));
    entries.sort_by_key(|entry| (entry.deleted == 0, std::cmp::Reverse(entry.written)));
    let listed = MAX_LEFT_OUT_NAMES.max(entries.iter().filter(|entry| entry.deleted > 0).count());
    let mut names: Vec<_> = entries.iter().take(listed).map(|entry| quoted_path(&entry.mount, &entry.path)).collect();
    names.extend((entries.len() > listed).then(|| format!("and {} more", entries.len() - listed)));
    let deleted = if deleted > 0 { format!(", {deleted} deleted") } else { String::new() };
    format!("left out, {reason}: {} ({} written{deleted})", names.join(", "), count(written, "file"))
}

pub fn name_status(set: &ChangeSet) -> String {
    let files = set.changes.iter().filter(|change| !is_only_a_folder(change));
    files
        .map(|change| format!("{}\t{}\n", letter(change), quote_path_ascii(&full_path(&change.mount, &change.path))))
        .collect()
}

pub fn stat(set: &ChangeSet) -> String {
    let rows: Vec<_> = set
        .changes
        .iter()
        .filter(|change| !is_only_a_folder(change))
        .map(|change| (shown_path(change), change.lines))
        .collect();
    let counts = || rows.iter().filter_map(|(_, lines)| *lines);
    let most = counts().map(|lines| lines.added + lines.removed).max().unwrap_or(0);
    let path_width = rows.iter().map(|(path, _)| path.chars().count()).max().unwrap_or(0).min(70);
    let number_width = most.to_string().len();
    let bar = |lines: u64, mark: &str, colour| {
        Stream::Stdout.paint(colour, &mark.repeat((lines * BAR_WIDTH).div_ceil(most.max(BAR_WIDTH)) as usize))
    };
    let mut text = String::new();
    for (path, lines) in &rows {
        let figure = lines.map_or("Bin".into(), |lines| {
            let bars = bar(lines.added, "+", style::ADDED) + &bar(lines.removed, "-", style::REMOVED);
            format!("{:number_width$} {bars}", lines.added + lines.removed)
        });
        text += &format!(" {path:path_width$} | {}\n", figure.trim_end());
    }
    if !rows.is_empty() {
        let (added, removed) = counts().fold((0, 0), |sum, lines| (sum.0 + lines.added, sum.1 + lines.removed));
        text += &format!(
            " {} changed, {}(+), {}(-)\n",
            count(rows.len(), "file"),
            count(added, "insertion"),
            count(removed, "deletion")
        );
    }
    text
}
