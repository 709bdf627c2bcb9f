//! Writes a change set as a patch in git's format, binary files included.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use leasefs_schema::RelPath;
use leasefs_schema::text::quote_path_ascii;
use similar::{Algorithm, DiffOp};

use super::change_set::{Change, ChangeSet, MountChanges, Side};
use crate::git::Repository;
use crate::outline::{is_text, lines};

/// A larger file is written as binary, so that it never has to fit in memory.
const MAX_TEXT_BYTES: u64 = 32 << 20;
/// After this the search settles for a longer patch, which is still right.
const DIFF_TIME: Duration = Duration::from_secs(2);
const CONTEXT_LINES: usize = 3;

/// What a patch has for a binary file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Binary {
    Encoded,
    Omitted,
    /// Its new bytes as added lines, for a scanner that one NUL byte must not blind.
    AsText,
}

/// One file's old and new side, either of which may be absent. Neither is a folder.
struct FilePatch<'a> {
    mount: &'a MountChanges,
    path: &'a RelPath,
    /// Where the old side is.
    old_path: &'a RelPath,
    sides: [Option<&'a Side>; 2],
}

impl<'a> FilePatch<'a> {
    /// As in git, a change of type is a deletion and a creation, and folders have no patch.
    fn of(mount: &'a MountChanges, change: &'a Change) -> Vec<Self> {
        let [old, new] = [&change.old, &change.new].map(|side| side.as_ref().filter(|side| !side.is_folder()));
        let all = match (old, new) {
            (None, None) => vec![],
            (Some(before), Some(after)) if !before.is_same_type(after) => vec![[old, None], [None, new]],
            _ => vec![[old, new]],
        };
        all.into_iter().map(|sides| Self { mount, path: &change.path, old_path: &change.path, sides }).collect()
    }

    /// Both sides' bytes, unless one is binary.
    fn texts(&self) -> io::Result<Option<[Vec<u8>; 2]>> {
        if self.sides.iter().flatten().any(|side| side.size > MAX_TEXT_BYTES) {
            return Ok(None);
        }
        let read = |path, side: Option<&Side>| side.map_or(Ok(Vec::new()), |side| self.mount.read(path, side));
        let (old, new) = (read(self.old_path, self.sides[0]), read(self.path, self.sides[1]));
        Ok(Some([old?, new?]).filter(|texts| texts.iter().all(|text| is_text(text))))
    }

    fn write(&self, hash: gix_hash::Kind, binary: Binary, out: &mut dyn Write) -> io::Result<()> {
        let mount = if self.mount.label.is_empty() { String::new() } else { format!("{}:", self.mount.label) };
        let [a, b] = ["a/", "b/"]
            .map(|prefix| quote_path_ascii(&[prefix.as_bytes(), mount.as_bytes(), self.path.as_bytes()].concat()));
        writeln!(out, "diff --git {a} {b}")?;
        let mut same_mode = String::new();
        match self.sides {
            [None, Some(new)] => writeln!(out, "new file mode {:o}", new.mode)?,
            [Some(old), None] => writeln!(out, "deleted file mode {:o}", old.mode)?,
            [Some(old), Some(new)] if old.mode != new.mode => {
                writeln!(out, "old mode {:o}\nnew mode {:o}", old.mode, new.mode)?
            }
            [side, _] => same_mode = format!(" {:o}", side.map_or(0, |side| side.mode)),
        }
        if self.sides[0].map(|side| side.hash) == self.sides[1].map(|side| side.hash) {
            return Ok(());
        }
        let [old_name, new_name] =
            [(self.sides[0], a), (self.sides[1], b)].map(|(side, name)| side.map_or("/dev/null".into(), |_| name));
        let texts = self.texts()?;
        if texts.is_none() && binary == Binary::Omitted {
            return writeln!(out, "Binary files {old_name} and {new_name} differ");
        }
        // Git checks a binary patch against the whole ids; for text they are a hint.
        let digits = if texts.is_some() { 7 } else { hash.len_in_hex() };
        let [old_id, new_id] = self.sides.map(|side| self.mount.blob_id(self.path, side, hash));
        writeln!(out, "index {}..{}{same_mode}", old_id?.to_hex_with_len(digits), new_id?.to_hex_with_len(digits))?;
        match texts {
            Some([old, new]) if old == new => Ok(()),
            Some([old, new]) => {
                let tab = if self.path.as_bytes().contains(&b' ') { "\t" } else { "" };
                let end = |name: &str| if name == "/dev/null" { "" } else { tab };
                writeln!(out, "--- {old_name}{}\n+++ {new_name}{}", end(&old_name), end(&new_name))?;
                write_hunks(&old, &new, out)
            }
            None if binary == Binary::AsText => {
                write!(out, "--- {old_name}\n+++ {new_name}\n@@ binary @@\n+")?;
                self.sides[1].map_or(Ok(()), |new| self.mount.stream(self.path, new, &mut AddedLines(out)))?;
                writeln!(out)
            }
            None => {
                writeln!(out, "GIT binary patch")?;
                self.sides.iter().rev().try_for_each(|side| self.write_literal(*side, out))
            }
        }
    }

    fn write_literal(&self, side: Option<&Side>, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "literal {}", side.map_or(0, |side| side.size))?;
        let mut encoder = ZlibEncoder::new(Base85Lines { out, pending: Vec::new() }, Compression::fast());
        side.map_or(Ok(()), |side| self.mount.stream(self.path, side, &mut encoder))?;
        encoder.finish()?.finish()
    }
}

pub fn write_patch(changes: &ChangeSet, binary: Binary, out: &mut dyn Write) -> io::Result<()> {
    for mount in &changes.mounts {
        let hash = mount
            .store
            .folder()
            .and_then(|_| Repository::enclosing(mount.store.path()))
            .map_or(gix_hash::Kind::Sha1, |repository| repository.hash_kind());
        mount
            .changes
            .iter()
            .flat_map(|change| FilePatch::of(mount, change))
            .try_for_each(|patch| patch.write(hash, binary, out))?;
    }
    Ok(())
}

/// Added and removed lines; `None` for binary content.
pub fn count_lines(mount: &MountChanges, change: &Change) -> io::Result<Option<(u64, u64)>> {
    compare_texts(FilePatch::of(mount, change), None)
}

/// As [`count_lines`], but a renamed file is compared with what it came from. Writes the hunks too.
pub fn inspect(mount: &MountChanges, change: &Change, hunks: Option<&mut Vec<u8>>) -> io::Result<Option<(u64, u64)>> {
    let mut patches = FilePatch::of(mount, change);
    if let Some((patch, from)) =
        patches.first_mut().zip(change.renamed_from.as_ref().and_then(|from| mount.change(from)))
    {
        (patch.old_path, patch.sides[0]) = (&from.path, from.old.as_ref());
    }
    compare_texts(patches, hunks)
}

fn compare_texts(patches: Vec<FilePatch>, mut hunks: Option<&mut Vec<u8>>) -> io::Result<Option<(u64, u64)>> {
    let (mut added, mut removed) = (0, 0);
    for patch in patches {
        let Some([old, new]) = patch.texts()? else { return Ok(None) };
        hunks.iter_mut().try_for_each(|out| write_hunks(&old, &new, out))?;
        let (old, new) = (Vec::from_iter(lines(&old)), Vec::from_iter(lines(&new)));
        for edit in edits(&old, &new).iter().filter(|edit| !matches!(edit, DiffOp::Equal { .. })) {
            added += edit.new_range().len() as u64;
            removed += edit.old_range().len() as u64;
        }
    }
    Ok(Some((added, removed)))
}

fn edits(old: &[&[u8]], new: &[&[u8]]) -> Vec<DiffOp> {
    similar::capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(Instant::now() + DIFF_TIME))
}

fn write_hunks(old: &[u8], new: &[u8], out: &mut dyn Write) -> io::Result<()> {
    let (old, new) = (Vec::from_iter(lines(old)), Vec::from_iter(lines(new)));
    // How far the new side has moved against the old one in the hunks so far.
    let mut shift = 0isize;
    for hunk in similar::group_diff_ops(edits(&old, &new), CONTEXT_LINES) {
        let old_start = hunk.iter().find(|edit| !edit.old_range().is_empty()).map_or(0, |edit| edit.old_range().start);
        let old_len: usize = hunk.iter().map(|edit| edit.old_range().len()).sum();
        let new_len: usize = hunk.iter().map(|edit| edit.new_range().len()).sum();
        let range = |start: usize, len| match len {
            0 => format!("{start},0"),
            1 => format!("{}", start + 1),
            _ => format!("{},{len}", start + 1),
        };
        writeln!(
            out,
            "@@ -{} +{} @@",
            range(old_start, old_len),
            range(old_start.saturating_add_signed(shift), new_len)
        )?;
        shift += new_len as isize - old_len as isize;
        for edit in hunk {
            let (before, after) = (&old[edit.old_range()], &new[edit.new_range()]);
            let parts: &[_] =
                if matches!(edit, DiffOp::Equal { .. }) { &[(b" ", before)] } else { &[(b"-", before), (b"+", after)] };
            for (marker, line) in parts.iter().flat_map(|(marker, lines)| lines.iter().map(move |line| (marker, line)))
            {
                out.write_all(*marker)?;
                out.write_all(line)?;
                if !line.ends_with(b"\n") {
                    out.write_all(b"\n\\ No newline at end of file\n")?;
                }
            }
        }
    }
    Ok(())
}

struct AddedLines<'a>(&'a mut dyn Write);

impl Write for AddedLines<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .write_all(&bytes.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\n+"[..]))
            .map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Git's encoding of binary data: up to 52 bytes a line, after a letter that gives their number.
struct Base85Lines<'a> {
    out: &'a mut dyn Write,
    pending: Vec<u8>,
}

impl Base85Lines<'_> {
    const LINE_BYTES: usize = 52;
    const DIGITS: &'static [u8; 85] =
        b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

    fn write_lines(&mut self, len: usize) -> io::Result<()> {
        let mut text = Vec::new();
        for line in self.pending[..len].chunks(Self::LINE_BYTES) {
            text.push(Self::DIGITS[9 + line.len()]);
            for group in line.chunks(4) {
                let value = u32::from_be_bytes(std::array::from_fn(|index| group.get(index).copied().unwrap_or(0)));
                text.extend((0..5).rev().map(|power| Self::DIGITS[(value / 85u32.pow(power) % 85) as usize]));
            }
            text.push(b'\n');
        }
        self.pending.drain(..len);
        self.out.write_all(&text)
    }

    fn finish(mut self) -> io::Result<()> {
        self.write_lines(self.pending.len())?;
        self.out.write_all(b"\n")
    }
}

impl Write for Base85Lines<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.extend(bytes);
        self.write_lines(self.pending.len() / Self::LINE_BYTES * Self::LINE_BYTES).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
