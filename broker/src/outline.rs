//! Proves that one text contains another's edit, knowing only a hash of each line of their origin.
//!
//! Let the task have read A, the host have changed it to B, and the task have written C. C
//! contains the host's edit when B lies on a shortest way from A to C: that is, when the lines
//! added and removed from A to B and from B to C add up to those from A to C. If C lacks a line
//! that the host added, or brings back one that it removed, the direct way is shorter.

use similar::{Algorithm, DiffOp};
use xxhash_rust::xxh3::xxh3_64;

/// Larger files get no outline, and any edit to them on both sides is a conflict.
pub const MAX_OUTLINED_BYTES: u64 = 256 << 10;
/// Past this many changed lines the search gives up, which also means a conflict.
const MAX_DISTANCE: usize = 10_000;

type LineHash = [u8; 4];

pub fn is_text(bytes: &[u8]) -> bool {
    memchr::memchr(0, bytes).is_none()
}

/// Lines with their line feeds. As in git, a carriage return ends none.
pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', text).map(|newline| newline + 1).chain([text.len()]).filter_map(move |end| {
        let line = &text[std::mem::replace(&mut start, end)..end];
        (!line.is_empty()).then_some(line)
    })
}

/// `None` for binary content.
pub fn outline(text: &[u8]) -> Option<Vec<u8>> {
    let hashes = || lines(text).map(|line| (xxh3_64(line) as u32).to_le_bytes()).collect::<Vec<LineHash>>();
    is_text(text).then(|| hashes().into_flattened())
}

/// All three are outlines.
pub fn contains_edit(origin: &[u8], hosts: &[u8], tasks: &[u8]) -> bool {
    let (origin, hosts, tasks) = (origin.as_chunks().0, hosts.as_chunks().0, tasks.as_chunks().0);
    let proven = || {
        let hosts_edit = distance(origin, hosts).filter(|&lines| lines > 0)?;
        Some(hosts_edit + distance(hosts, tasks)? == distance(origin, tasks)?)
    };
    proven().unwrap_or(false) && !refills_a_gap(origin, hosts, tasks)
}

/// New lines just where the host removed some may be the removed ones, edited.
fn refills_a_gap(origin: &[LineHash], hosts: &[LineHash], tasks: &[LineHash]) -> bool {
    let edits = |from, to| similar::capture_diff_slices(Algorithm::Myers, from, to).into_iter();
    let removal = |edit| if let DiffOp::Delete { new_index, .. } = edit { Some(new_index) } else { None };
    let gaps: Vec<usize> = edits(origin, hosts).filter_map(removal).collect();
    let additions = edits(hosts, tasks).filter(|edit| matches!(edit, DiffOp::Insert { .. } | DiffOp::Replace { .. }));
    additions.map(|edit| edit.old_range()).any(|at| gaps.iter().any(|gap| (at.start..=at.end).contains(gap)))
}

/// The fewest lines to add and remove, by Myers' greedy search. Diff libraries trade this exact
/// minimum for speed or readability, and the proof needs it.
fn distance(from: &[LineHash], to: &[LineHash]) -> Option<usize> {
    let limit = (from.len() + to.len()).min(MAX_DISTANCE);
    // For each diagonal, shifted by `centre`, how far into `from` the edits so far can reach.
    let centre = limit + 1;
    let mut reach = vec![0; 2 * centre + 1];
    for edits in 0..=limit {
        for diagonal in (centre - edits..=centre + edits).step_by(2) {
            let by_adding =
                diagonal == centre - edits || (diagonal != centre + edits && reach[diagonal - 1] < reach[diagonal + 1]);
            let mut x = if by_adding { reach[diagonal + 1] } else { reach[diagonal - 1] + 1 };
            let y = |x: usize| x + centre - diagonal;
            while from.get(x).is_some_and(|line| to.get(y(x)) == Some(line)) {
                x += 1;
            }
            if x >= from.len() && y(x) >= to.len() {
                return Some(edits);
            }
            reach[diagonal] = x;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_version_that_kept_the_hosts_edit_is_proven_to() {
        let of = |letters: &str| outline(letters.replace("", "\n").as_bytes()).unwrap();
        let cases = [
            ("abc", "aXc", "aXcT", true),
            ("abc", "abcH", "TbcH", true),
            ("abc", "ac", "acT", true),
            ("abc", "aXc", "abcT", false),
            ("abc", "ac", "aBc", false),
            ("abc", "ac", "ABC", false),
            ("abc", "ab", "abcT", false),
            ("abc", "abcH", "abcT", false),
            ("abc", "aXc", "aYc", false),
            ("abc", "aXcH", "aXcT", false),
            ("abc", "abcH", "T", false),
            ("", "H", "T", false),
        ];
        for (origin, hosts, tasks, expected) in cases {
            assert_eq!(contains_edit(&of(origin), &of(hosts), &of(tasks)), expected, "{origin} {hosts} {tasks}");
        }
    }
}
