//! Colour, for terminals that want it, and the two streams.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use anstyle::{AnsiColor, Style};

pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const ADDED: Style = AnsiColor::Green.on_default();
pub const REMOVED: Style = AnsiColor::Red.on_default();
pub const CHANGED: Style = AnsiColor::Cyan.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
    /// Text that something else will colour.
    Plain,
}

impl Stream {
    pub fn paint(self, style: Style, text: &str) -> String {
        static COLOURED: LazyLock<[bool; 3]> = LazyLock::new(|| {
            let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
            let is_wanted = !is_set("NO_COLOR") && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
            [is_wanted && io::stdout().is_terminal(), is_wanted && io::stderr().is_terminal(), false]
        });
        if COLOURED[self as usize] { format!("{style}{text}{style:#}") } else { text.to_owned() }
    }
}

/// A result.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
}

/// Anything else. If stderr is gone, there is nobody to tell.
pub fn note(text: &str) {
    io::stderr().write_all(text.as_bytes()).ok();
}

pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |(index, row): (usize, &[String; N])| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        (if index == 0 { Stream::Stdout.paint(STRONG, cells.trim_end()) } else { cells.trim_end().into() }) + "\n"
    };
    rows.iter().enumerate().map(line).collect()
}
