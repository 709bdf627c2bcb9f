//! Reads a manifest from TOML, with errors that name the line, the cause and the fix.

use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::manifest::{Manifest, Mount, WORKSPACE};
use crate::path::{RelPath, check_label};
use crate::policy::Policy;
use crate::text::escape_text;

pub const MAX_MANIFEST_BYTES: usize = 1 << 20;
const MAX_MOUNTS: usize = 32;
const MAX_RULES: usize = 10_000;

/// A manifest's text, and the file name that errors show.
#[derive(Clone, Copy)]
pub struct ManifestFile<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

#[derive(Debug, thiserror::Error)]
pub struct ManifestError {
    file: String,
    /// The line's number and text, and the column.
    at: Option<(usize, String, usize)>,
    message: String,
}

impl ManifestError {
    pub fn line(&self) -> Option<usize> {
        self.at.as_ref().map(|(line, ..)| *line)
    }
}

impl fmt::Display for ManifestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, message, .. } = self;
        match &self.at {
            Some((line, text, column)) => write!(f, "{file}:{line}:{column}: {message}\n  line {line} | {text}"),
            None => write!(f, "{file}: {message}"),
        }
    }
}

impl ManifestFile<'_> {
    pub fn parse(&self) -> Result<Manifest, ManifestError> {
        if self.text.len() > MAX_MANIFEST_BYTES {
            return Err(self.error(None, "a manifest is limited to 1 MiB; use globs to shorten it".into()));
        }
        // Another version's keys would only be misjudged, so the version is checked first.
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let unreadable = |error: toml::de::Error| self.error(error.span(), explain(error.message()));
        if toml::from_str::<Header>(self.text).map_err(unreadable)?.version != 1 {
            return Err(self.error(self.locate(None, "version"), "this leasefs reads `version = 1` only".into()));
        }
        let mut manifest: Manifest = toml::from_str(self.text).map_err(unreadable)?;
        if !(1..=MAX_MOUNTS).contains(&manifest.mounts.len()) {
            let span = self.locate(None, "mount");
            return Err(self.error(span, format!("a manifest needs from 1 to {MAX_MOUNTS} [[mount]] tables")));
        }
        if manifest.mounts[0].name.is_empty() {
            manifest.mounts[0].name = WORKSPACE.into();
        }
        for (index, mount) in manifest.mounts.iter().enumerate() {
            check_mount(mount, &manifest.mounts[..index])
                .map_err(|(key, message)| self.mount_error(index, key, message))?;
        }
        if manifest.network.withdrawn.is_some() {
            return Err(self.top_error("network", "`withdrawn` is for the broker to set; list only what is allowed"));
        }
        manifest.network.check().map_err(|problem| self.top_error("network", &problem))?;
        Ok(manifest)
    }

    /// An error at `key` of the mount with this index, or at its header if the key is absent.
    pub fn mount_error(&self, index: usize, key: &str, message: String) -> ManifestError {
        self.error(self.locate(Some(index), key), message)
    }

    /// An error at one pattern of a mount's list.
    pub fn pattern_error(&self, index: usize, key: &str, pattern: &str, message: String) -> ManifestError {
        self.error(self.locate_pattern(index, key, pattern), message)
    }

    /// The line of a rule that [`Policy::cite`] gave for the mount of this name.
    pub fn line_of(&self, mount: &str, rule: &str) -> Option<usize> {
        let index = self.parse().ok()?.mounts.iter().position(|own| own.name == mount).unwrap_or_default();
        let (key, pattern) = rule.split_once(' ')?;
        self.pattern_error(index, key, pattern, String::new()).line()
    }

    fn locate_pattern(&self, mount: usize, key: &str, pattern: &str) -> Option<Range<usize>> {
        let document = DeTable::parse(self.text).ok()?;
        let list = document.get_ref().get("mount")?.get_ref().get(mount)?.get_ref().get(key)?.get_ref().as_array()?;
        list.iter().find(|entry| entry.get_ref().as_str() == Some(pattern)).map(Spanned::span)
    }

    /// An error at `key` at the top of the file.
    pub(crate) fn top_error(&self, key: &str, message: &str) -> ManifestError {
        self.error(self.locate(None, key), message.into())
    }

    fn locate(&self, mount: Option<usize>, key: &str) -> Option<Range<usize>> {
        let document = DeTable::parse(self.text).ok()?;
        let Some(index) = mount else {
            return document.get_ref().get(key).map(Spanned::span);
        };
        let table: &Spanned<DeValue<'_>> = document.get_ref().get("mount")?.get_ref().get(index)?;
        Some(table.get_ref().get(key).unwrap_or(table).span())
    }

    fn error(&self, span: Option<Range<usize>>, message: String) -> ManifestError {
        let at = span.and_then(|span| self.text.get(..span.start)).map(|before| {
            let start = before.rfind('\n').map_or(0, |newline| newline + 1);
            let line: String = self.text[start..].lines().next().unwrap_or_default().chars().take(120).collect();
            (before.matches('\n').count() + 1, escape_text(line.as_bytes()), before[start..].chars().count() + 1)
        });
        ManifestError { file: self.name.to_owned(), at, message }
    }
}

fn check_mount(mount: &Mount, earlier: &[Mount]) -> Result<(), (&'static str, String)> {
    if mount.name.is_empty() {
        return Err(("name", "every mount after the first needs a `name`".into()));
    }
    check_label(&mount.name).map_err(|error| ("name", error.to_string()))?;
    if earlier.iter().any(|other| other.name == mount.name) {
        return Err(("name", format!("the mount name {:?} is taken; choose another", mount.name)));
    }
    if mount.store.is_empty() {
        return Err(("store", "`store` is empty; write \".\" for the current folder".into()));
    }
    if !mount.within.is_empty() || !mount.remote.is_empty() {
        let key = if mount.remote.is_empty() { "within" } else { "remote" };
        return Err((key, format!("`{key}` is the broker's to set; remove it")));
    }
    let lists = mount.lists();
    if lists.iter().map(|(_, patterns)| patterns.len()).sum::<usize>() + mount.pin.len() > MAX_RULES {
        return Err(("store", format!("a mount is limited to {MAX_RULES} rules; use globs or folder names")));
    }
    for (key, patterns) in lists {
        if !patterns.is_empty() && patterns.iter().all(|pattern| pattern.is_exception()) {
            return Err((key, format!("`{key}` has only exceptions, so it names nothing; add \"**\" to it")));
        }
    }
    if let Some(path) = mount.pin.keys().find(|path| path.is_empty() || RelPath::new(path.as_bytes()).is_err()) {
        return Err(("pin", format!("{path:?} cannot be pinned; name one file, as in \"src/main.rs\"")));
    }
    Policy::new(mount).map(drop).map_err(|error| ("store", format!("this mount's rules are too complex: {error}")))
}

/// Rewords serde's messages for people who edit TOML.
fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field") {
        let key = quoted.next().unwrap_or_default();
        if ["agent", "workflow", "intent", "expires", "lease", "toolchains"].contains(&key) {
            return format!("`{key}` belongs at the top of the file, above the first [[mount]]");
        }
        let known: Vec<&str> = quoted.filter(|key| !["within", "remote"].contains(key)).collect();
        let likeness = |other: &str| strsim::normalized_damerau_levenshtein(&key.to_lowercase(), other);
        return match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
            Some(nearest) if likeness(nearest) >= 0.5 => format!("unknown key `{key}`; did you mean `{nearest}`?"),
            _ => format!("unknown key `{key}`; the keys in this table are {}", known.join(", ")),
        };
    }
    match (message.starts_with("missing field"), quoted.next()) {
        (true, Some("version")) => "`version` is missing; put `version = 1` on the first line".into(),
        (true, Some("mount")) => "there is no mount; add [[mount]] with `store = \".\"` and its rules".into(),
        _ if message.contains("map, expected a sequence") => "expected a list; a mount's header is [[mount]]".into(),
        _ => message.replace("expected a sequence", "expected a list in brackets, such as [\"src\"]"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "version = 1\nexpires = '90m'\n[[mount]]\nstore = '.'\nread = ['**']\n[quota]\nbytes = '2 GiB'\n";

    fn parse(text: &str) -> Result<Manifest, ManifestError> {
        ManifestFile { name: "m.toml", text }.parse()
    }

    #[test]
    fn files_as_people_save_them_read_like_the_clean_one() {
        let variants = [
            CLEAN.replace('\n', "\r\n"),
            format!("\u{feff}{CLEAN}"),
            CLEAN.replace("90m", "1h30m"),
            CLEAN.replace("'2 GiB'", "2_147_483_648"),
            CLEAN.replace("2 GiB", "2gib"),
        ];
        for text in variants {
            assert_eq!(parse(&text).unwrap(), parse(CLEAN).unwrap(), "{text:?}");
        }
    }

    #[test]
    fn errors_name_the_line_and_the_fix() {
        let cases = [
            ("read =", "raed =", "m.toml:5:1: unknown key `raed`; did you mean `read`?"),
            ("['**']", "'src'", "m.toml:5:8: invalid type: string \"src\", expected a list"),
            ("'**'", "'../x'", "leaves the mount"),
            ("'**'", "'/etc'", "not relative to the mount's root"),
            ("'**'", "'src\\gen'", "separate folders with `/`"),
            ("'**'", "'a['", "not a valid glob"),
            ("'**'", "'!a'", "m.toml:5:8: `read` has only exceptions"),
            ("[quota]", "[network]\nallow = ['a.org/x']", "m.toml:7:9: \"a.org/x\" has a path"),
            ("90m", "soon", "m.toml:2:11: \"soon\" is not a duration"),
            ("90m", "90M", "ambiguous"),
            ("2 GiB", "lots", "m.toml:7:9: invalid value"),
            ("version = 1", "version = 2", "m.toml:1:11: this leasefs reads `version = 1` only"),
            ("version = 1", "", "`version` is missing"),
            ("[quota]", "intent = 'x'\n[quota]", "m.toml:6:1: `intent` belongs at the top"),
            ("[[mount]]", "[mount]", "a mount's header is [[mount]]"),
            ("[quota]", "[[mount]]\nstore = 'b'\n[quota]", "m.toml:6:1: every mount after the first needs a `name`"),
        ];
        for (from, to, expected) in cases {
            let message = parse(&CLEAN.replace(from, to)).unwrap_err().to_string();
            assert!(message.contains(expected), "{to}: {message}");
        }
    }
}
