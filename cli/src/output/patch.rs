//! A patch on a terminal: coloured, and with nothing in it that the terminal would act on.

use leasefs_schema::text::escape_text;

use super::style::{self, Stream};

#[derive(Default)]
pub struct Painter {
    partial_line: Vec<u8>,
    in_hunk: bool,
}

impl Painter {
    /// The lines that `chunk` completes.
    pub fn paint(&mut self, chunk: &[u8]) -> String {
        let mut painted = String::new();
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            self.partial_line.extend(piece);
            if self.partial_line.pop_if(|last| *last == b'\n').is_some() {
                let line = escape_text(&std::mem::take(&mut self.partial_line));
                self.in_hunk = line.starts_with("@@") || (self.in_hunk && !line.starts_with("diff "));
                painted += &match line.chars().next() {
                    _ if !self.in_hunk => Stream::Stdout.paint(style::STRONG, &line),
                    Some('@') => Stream::Stdout.paint(style::CHANGED, &line),
                    Some('+') => Stream::Stdout.paint(style::ADDED, &line),
                    Some('-') => Stream::Stdout.paint(style::REMOVED, &line),
                    _ => line,
                };
                painted.push('\n');
            }
        }
        painted
    }
}
