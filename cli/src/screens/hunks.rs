//! Text as lines that fit a pane. Long lines wrap, so that nothing can hide past the edge.

use leasefs_schema::text::escape_text;
use ratatui::prelude::*;
use unicode_width::UnicodeWidthChar;

const CONTINUED: &str = "↪";

pub fn wrap(text: &str, style: Style, width: usize) -> Vec<Line<'static>> {
    let (mut lines, mut line, mut used) = (Vec::new(), String::new(), 0);
    for c in text.replace('\t', "    ").chars() {
        // Marks with no width of their own can pile up over other text, or change its width.
        let shown = if c.width().unwrap_or(0) == 0 { c.escape_unicode().collect() } else { vec![c] };
        for c in shown {
            let needed = c.width().unwrap_or(1);
            if used + needed > width.max(4) {
                lines.push(Line::styled(std::mem::replace(&mut line, CONTINUED.into()), style));
                used = 1;
            }
            line.push(c);
            used += needed;
        }
    }
    lines.push(Line::styled(line, style));
    lines
}

pub fn lines(hunks: &[u8], width: usize) -> Vec<Line<'static>> {
    let style = |line: &str| match line.as_bytes().first() {
        Some(b'+') => Style::new().green(),
        Some(b'-') => Style::new().red(),
        Some(b'@') => Style::new().cyan(),
        _ => Style::new(),
    };
    escape_text(hunks).lines().flat_map(|line| wrap(line, style(line), width)).collect()
}
