//! Matches a path against many tagged patterns at once, one name at a time.
//!
//! The patterns share a trie of segments, so a step costs a hash lookup and one glob-set match
//! per live state, however many rules there are.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use globset::{Glob, GlobSet};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use unicode_normalization::UnicodeNormalization;

use crate::pattern::Segment;
use crate::text::is_deceptive;

/// One bit per rule list.
pub(crate) type Tags = u32;

#[derive(Default)]
struct State {
    literals: FxHashMap<Box<[u8]>, usize>,
    wildcards: Vec<(Glob, usize)>,
    wildcard_set: GlobSet,
    any_depth: Option<usize>,
    /// This state stands for a `**`, so it survives every step.
    repeats: bool,
    ends: Tags,
    /// The patterns that end here, each with how to cite it.
    rules: Vec<(Tags, String)>,
    ends_next: Tags,
    ends_below: Tags,
}

pub(crate) struct Matcher {
    states: Vec<State>,
}

/// Where a path stands in a [`Matcher`].
#[derive(Debug, Clone, Default)]
pub(crate) struct Cursor {
    live: SmallVec<u32, 4>,
    /// The states at which the patterns in `covered` ended.
    matched: SmallVec<u32, 4>,
    /// Patterns that end at the last name.
    pub here: Tags,
    /// Patterns that name the path or a folder above it.
    pub covered: Tags,
    /// Patterns that could name an entry of this folder.
    pub next: Tags,
    /// Patterns that could name something under this folder.
    pub below: Tags,
}

impl Matcher {
    pub fn new(patterns: impl IntoIterator<Item = (Vec<String>, Tags, String)>) -> Result<Self, globset::Error> {
        let mut matcher = Self { states: vec![State::default()] };
        for (segments, tag, citation) in patterns {
            let end = matcher.insert(&segments, tag)?;
            matcher.states[end].rules.push((tag, citation));
        }
        for state in &mut matcher.states {
            state.wildcard_set = GlobSet::new(state.wildcards.iter().map(|(glob, _)| glob))?;
        }
        Ok(matcher)
    }

    fn insert(&mut self, mut segments: &[String], tag: Tags) -> Result<usize, globset::Error> {
        // A folder's name covers what is under it already.
        while let [rest @ .., last] = segments
            && last == "**"
        {
            segments = rest;
        }
        let mut at = 0;
        for (index, text) in segments.iter().enumerate() {
            let fresh = self.states.len();
            let segment = Segment::parse(text)?;
            let repeats = matches!(segment, Segment::AnyDepth);
            let state = &mut self.states[at];
            state.ends_below |= tag;
            if index + 1 == segments.len() {
                state.ends_next |= tag;
            }
            at = match segment {
                Segment::AnyDepth => *state.any_depth.get_or_insert(fresh),
                Segment::Literal(name) => *state.literals.entry(name.into_bytes().into()).or_insert(fresh),
                Segment::Wildcard(glob) => match state.wildcards.iter().find(|(known, _)| *known == glob) {
                    Some(&(_, target)) => target,
                    None => {
                        state.wildcards.push((glob, fresh));
                        fresh
                    }
                },
            };
            if at == fresh {
                self.states.push(State { repeats, ..State::default() });
            }
        }
        self.states[at].ends |= tag;
        Ok(at)
    }

    /// The most specific pattern with one of `tags` that covers the path.
    pub fn cite(&self, cursor: &Cursor, tags: Tags) -> Option<&str> {
        let mut rules = cursor.matched.iter().rev().flat_map(|&index| &self.states[index as usize].rules);
        rules.find(|(tag, _)| tag & tags != 0).map(|(_, citation)| citation.as_str())
    }

    pub fn root(&self) -> Cursor {
        let mut cursor = Cursor::default();
        self.enter(&mut cursor, 0);
        cursor
    }

    pub fn step(&self, from: &Cursor, name: &[u8]) -> Cursor {
        let mut cursor = Cursor { covered: from.covered, matched: from.matched.clone(), ..Cursor::default() };
        for &index in &from.live {
            let state = &self.states[index as usize];
            if state.repeats {
                self.enter(&mut cursor, index as usize);
            }
            if let Some(&target) = state.literals.get(name) {
                self.enter(&mut cursor, target);
            }
            for matched in state.wildcard_set.matches(Path::new(OsStr::from_bytes(name))) {
                self.enter(&mut cursor, state.wildcards[matched].1);
            }
        }
        cursor
    }

    fn enter(&self, cursor: &mut Cursor, first: usize) {
        for index in std::iter::successors(Some(first), |&index| self.states[index].any_depth) {
            let state = &self.states[index];
            if state.ends != 0 && !cursor.matched.contains(&(index as u32)) {
                cursor.matched.push(index as u32);
            }
            cursor.here |= state.ends;
            cursor.covered |= state.ends;
            cursor.next |= state.ends_next;
            cursor.below |= state.ends_below;
            if state.ends_below != 0 && !cursor.live.contains(&(index as u32)) {
                cursor.live.push(index as u32);
            }
        }
    }
}

/// The form in which names that some filesystem treats as one name are equal.
pub(crate) fn fold(name: &[u8]) -> SmallVec<u8, 64> {
    if name.is_ascii() {
        return name.iter().map(u8::to_ascii_lowercase).collect();
    }
    let text = String::from_utf8_lossy(name);
    let visible = text.nfd().filter(|&c| c.is_ascii() || !is_deceptive(c));
    let caseless = visible.flat_map(char::to_lowercase).flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    SmallVec::from_vec(caseless.nfd().collect::<String>().into_bytes())
}
