//! A three-way merge of texts, of whose common origin only a hash of each line is known.

use std::ops::Range;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp};

use crate::outline::{lines, outline};

const DIFF_TIME: Duration = Duration::from_secs(2);

pub struct Merged {
    pub text: Vec<u8>,
    /// How many places both sides changed differently. Each stands between markers, as in git.
    pub clashes: usize,
}

/// A side's lines, and how far they have moved against the origin's so far.
struct Version<'a> {
    lines: Vec<&'a [u8]>,
    shift: isize,
}

/// `None` if a side is binary.
pub fn merge(origin: &[u8], hosts: &[u8], tasks: &[u8]) -> Option<Merged> {
    let origin: &[[u8; 4]] = origin.as_chunks().0;
    // The origin's lines that one side replaced, that side, and how many lines it gained there.
    let mut edits: Vec<(Range<usize>, usize, isize)> = Vec::new();
    for (side, text) in [hosts, tasks].into_iter().enumerate() {
        let (hashes, deadline, mut at) = (outline(text)?, Some(Instant::now() + DIFF_TIME), 0);
        for edit in similar::capture_diff_slices_deadline(Algorithm::Myers, origin, hashes.as_chunks().0, deadline) {
            let (old, new) = (edit.old_range().len(), edit.new_range().len());
            edits.extend((!matches!(edit, DiffOp::Equal { .. })).then_some((
                at..at + old,
                side,
                new as isize - old as isize,
            )));
            at += old;
        }
    }
    edits.sort_by_key(|(replaced, ..)| replaced.start);

    let mut sides = [hosts, tasks].map(|text| Version { lines: lines(text).collect(), shift: 0 });
    let place = |sides: &[Version; 2], line: usize| sides.each_ref().map(|side| line.saturating_add_signed(side.shift));
    let (mut merged, mut done, mut edits) = (Merged { text: Vec::new(), clashes: 0 }, 0, edits.into_iter().peekable());
    while let Some((Range { start, mut end }, ..)) = edits.peek().cloned() {
        let (starts, mut has_changed) = (place(&sides, start), [false; 2]);
        // Edits that touch are one place, since their order cannot be known.
        while let Some((replaced, side, gained)) = edits.next_if(|(replaced, ..)| replaced.start <= end) {
            (end, has_changed[side]) = (end.max(replaced.end), true);
            sides[side].shift += gained;
        }
        let ends = place(&sides, end);
        let [hosts, tasks] = [0, 1].map(|side| sides[side].lines[starts[side]..ends[side]].concat());
        merged.text.extend(sides[0].lines[done..starts[0]].concat());
        done = ends[0];
        match has_changed {
            [true, true] if hosts != tasks => merged.mark_clash(&tasks, &hosts),
            [true, _] => merged.text.extend(hosts),
            [false, _] => merged.text.extend(tasks),
        }
    }
    merged.text.extend(sides[0].lines[done..].concat());
    Some(merged)
}

impl Merged {
    fn mark_clash(&mut self, tasks: &[u8], hosts: &[u8]) {
        self.clashes += 1;
        for part in [b"<<<<<<< task\n", tasks, b"=======\n", hosts, b">>>>>>> host\n"] {
            self.text.extend(part);
            self.text.extend(part.last().filter(|&&last| last != b'\n').map(|_| b'\n'));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edits_apart_are_joined_and_edits_that_meet_are_marked() {
        let text = |letters: &str| letters.chars().flat_map(|letter| [letter as u8, b'\n']).collect::<Vec<u8>>();
        let cases = [
            ("abcde", "Hbcde", "abcdT", "HbcdT"),
            ("abcde", "bcde", "abcTUde", "bcTUde"),
            ("abcde", "aXcde", "aXcd", "aXcd"),
            ("abcde", "abcdeH", "Tabcde", "TabcdeH"),
            ("abcde", "aHcde", "aTcdU", "a<T=H>cdU"),
            ("abcde", "aHcde", "abTde", "a<bT=Hc>de"),
            ("abc", "ac", "aTc", "a<T=>c"),
            ("ab", "abH", "abT", "ab<T=H>"),
            ("", "H", "T", "<T=H>"),
        ];
        for (origin, hosts, tasks, expected) in cases {
            let merged = merge(&outline(&text(origin)).unwrap(), &text(hosts), &text(tasks)).unwrap();
            let letters: String = lines(&merged.text).map(|line| line[0] as char).collect();
            assert_eq!((letters.as_str(), merged.clashes), (expected, expected.matches('=').count()));
        }
    }
}
