//! Finds the patterns of a manifest that miss what their author most likely meant.

use std::fs;
use std::path::{Path, PathBuf};

use leasefs_schema::pattern::Pattern;
use leasefs_schema::{Manifest, ManifestError, ManifestFile};
use unicode_normalization::UnicodeNormalization;

const MAX_WARNINGS: usize = 50;

/// A pattern's first name that its store lacks, and the folder that lacks it.
struct Miss<'a> {
    mount: usize,
    list: &'static str,
    pattern: &'a Pattern,
    folder: PathBuf,
    name: &'a str,
}

impl Miss<'_> {
    fn neighbour(&self, is_meant: impl Fn(&str) -> bool) -> Option<String> {
        fs::read_dir(&self.folder)
            .ok()?
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
            .find(|name| is_meant(name))
    }

    fn error(&self, file: ManifestFile, message: String) -> ManifestError {
        file.pattern_error(self.mount, self.list, self.pattern.as_str(), message)
    }
}

fn misses(manifest: &Manifest, select: fn(&Pattern) -> bool) -> impl Iterator<Item = Miss<'_>> {
    let patterns =
        manifest.mounts.iter().enumerate().filter(|(_, mount)| mount.remote.is_empty()).flat_map(|(index, mount)| {
            mount
                .lists()
                .into_iter()
                .flat_map(move |(list, patterns)| patterns.iter().map(move |pattern| (index, mount, list, pattern)))
        });
    patterns.filter(move |(.., pattern)| select(pattern)).filter_map(|(index, mount, list, pattern)| {
        let mut folder = Path::new(&mount.store).to_owned();
        for name in pattern.fixed_names() {
            if folder.join(name).symlink_metadata().is_err() {
                return Some(Miss { mount: index, list, pattern, folder, name });
            }
            folder.push(name);
        }
        None
    })
}

/// An accent can be stored in two ways that look the same, and what grants matches only one.
pub fn check_accents(file: ManifestFile, manifest: &Manifest) -> Result<(), ManifestError> {
    for miss in misses(manifest, |pattern| !pattern.as_str().is_ascii()) {
        // These match both ways by themselves.
        if ["hide", "ask", "withdrawn"].contains(&miss.list) != miss.pattern.is_exception() {
            continue;
        }
        if let Some(twin) = miss.neighbour(|name| name.nfc().eq(miss.name.nfc())) {
            let escaped: String =
                twin.chars().map(|c| if c.is_ascii() { c.into() } else { format!("\\U{:08X}", c as u32) }).collect();
            let message = format!(
                "the disk stores the accents of {:?} in another Unicode form; in double quotes, write {escaped}",
                miss.name
            );
            return Err(miss.error(file, message));
        }
    }
    Ok(())
}

pub fn warnings(file: ManifestFile, manifest: &Manifest) -> Vec<String> {
    let warning = |miss: Miss| {
        let advice = match miss.neighbour(|name| name.to_lowercase() == miss.name.to_lowercase()) {
            Some(twin) => format!("; did you mean {twin:?}?"),
            // These are often for what does not exist yet, or lies deeper.
            None if ["scratch", "create"].contains(&miss.list) => return None,
            None if ["hide", "ask"].contains(&miss.list) && miss.pattern.is_bare() => return None,
            None => String::new(),
        };
        Some(
            miss.error(
                file,
                format!("{:?} in `{}` names nothing that exists{advice}", miss.pattern.as_str(), miss.list),
            )
            .to_string(),
        )
    };
    misses(manifest, |_| true).filter_map(warning).take(MAX_WARNINGS).collect()
}
