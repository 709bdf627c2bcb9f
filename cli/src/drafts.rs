//! Manifests for a person to start from: one that fits a project, and one that fits a finished task.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use leasefs_proto::v1::{ChangeSet, Task};
use leasefs_schema::RelPath;
use leasefs_schema::pattern::Pattern;
use leasefs_schema::text::{is_deceptive, quote_path};
use serde_json::Value;

/// A folder stands for its files once this many of them are named.
const FILES_PER_FOLDER: usize = 8;

/// A file that marks a kind of project, what its tools make, and the files that decide what they run.
const KINDS: [(&str, &str, &str); 9] = [
    ("Cargo.toml", "target", "Cargo.toml build.rs"),
    ("package.json", "node_modules .next coverage", "package.json"),
    ("pyproject.toml", ".venv **/__pycache__ .*_cache **/*.egg-info", "pyproject.toml setup.py"),
    ("setup.py", ".venv **/__pycache__ .*_cache **/*.egg-info", "setup.py"),
    ("requirements.txt", ".venv **/__pycache__ .*_cache", "requirements.txt"),
    ("go.mod", "", "go.mod"),
    ("pom.xml", "target", "pom.xml"),
    ("CMakeLists.txt", "build", "CMakeLists.txt"),
    ("Makefile", "", "Makefile"),
];

/// A TOML string that a terminal shows as it is.
fn string(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        c if is_deceptive(c) => format!("\\U{:08X}", c as u32),
        c => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// Nothing for an empty list.
fn list(key: &str, patterns: impl IntoIterator<Item = impl AsRef<str>>, comment: &str) -> String {
    let items: Vec<_> = patterns.into_iter().map(|pattern| string(pattern.as_ref())).collect();
    let comment = if comment.is_empty() { String::new() } else { format!("# {comment}\n") };
    match items.join(", ") {
        line if line.is_empty() => line,
        line if line.len() <= 85 => format!("{comment}{key} = [{line}]\n"),
        _ => format!("{comment}{key} = [\n  {},\n]\n", items.join(",\n  ")),
    }
}

/// A name that no pattern can hold is covered by its folder.
fn naming(path: &RelPath) -> String {
    let pattern = [path.clone()]
        .into_iter()
        .chain(path.ancestors())
        .find_map(|path| Pattern::naming(&path).ok().filter(|_| !path.is_root()));
    pattern.map_or("**".into(), |pattern| pattern.as_str().into())
}

/// `file` is where the manifest will be, which a task must not rewrite unseen.
pub fn for_project(folder: &Path, file: &Path) -> io::Result<String> {
    let inside = file.strip_prefix(folder).ok();
    let itself = inside.and_then(|path| RelPath::new(path.as_os_str().as_bytes()).ok()).map(|path| naming(&path));
    let kinds = || KINDS.iter().filter(|(marker, ..)| folder.join(marker).exists());
    let scratch: BTreeSet<_> = kinds().flat_map(|(_, made, _)| made.split_whitespace()).collect();
    let review: BTreeSet<_> =
        kinds().flat_map(|(.., files)| files.split(' ')).filter(|file| folder.join(file).exists()).collect();
    let mut write = BTreeSet::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().into_string().unwrap_or(".".into());
        let is_ordinary = !name.starts_with('.') && !scratch.contains(&*name) && name != "__pycache__";
        if is_ordinary && entry.file_type()?.is_dir() {
            write.extend(RelPath::new(name.as_bytes()).map(|path| naming(&path)));
        } else if let Some((_, ending)) = name.rsplit_once('.').filter(|_| is_ordinary && !review.contains(&*name)) {
            // Never by its name alone, which would lift the built-in protections from it.
            write.extend(
                (ending.chars().all(char::is_alphanumeric) && entry.path() != file).then(|| format!("*.{ending}")),
            );
        }
    }
    write.extend(folder.join("Cargo.toml").exists().then(|| "*.lock".into()));
    write.extend(write.is_empty().then(|| "**".into()));
    Ok(format!(
        "# Use it with: leasefs run --manifest {} -- COMMAND\nversion = 1\nexpires = \"8h\"\n\n[[mount]]\nstore = \".\"\n{}{}{}{}\
         # Not there at all, at any depth.\n# hide = [\"*.sqlite\"]\n",
        quote_path(inside.unwrap_or(file).as_os_str().as_bytes()),
        list("read", ["**"], "Untracked secrets, such as .env, stay hidden anyway."),
        list("write", write, "May be changed and committed."),
        list("scratch", scratch, "May be changed, and is never committed."),
        list("review", review.into_iter().chain(itself.as_deref()), "Committing these needs your approval."),
    ))
}

/// The paths without those that others cover, and with a folder in place of many of its files if
/// that takes in nothing else in the store.
fn fewest(mut paths: BTreeSet<RelPath>, store: &str) -> BTreeSet<RelPath> {
    loop {
        paths = paths.iter().filter(|path| !path.ancestors().any(|above| paths.contains(&above))).cloned().collect();
        let mut counts: BTreeMap<RelPath, usize> = BTreeMap::new();
        paths.iter().filter_map(RelPath::parent).for_each(|folder| *counts.entry(folder).or_default() += 1);
        let may_widen = |folder: &RelPath| match std::fs::read_dir(folder.under(store)) {
            Ok(entries) => entries.flatten().all(|entry| {
                RelPath::new(entry.file_name().as_bytes())
                    .and_then(|name| folder.join_path(&name))
                    .is_ok_and(|path| paths.contains(&path))
            }),
            Err(_) => Path::new(store).is_dir() && !folder.under(store).exists(),
        };
        counts.retain(|folder, count| *count >= FILES_PER_FOLDER && !folder.is_root() && may_widen(folder));
        if counts.is_empty() {
            return paths;
        }
        paths.extend(counts.into_keys());
    }
}

fn is_covered(path: &RelPath, by: &BTreeSet<RelPath>) -> bool {
    by.contains(path) || path.ancestors().any(|above| by.contains(&above))
}

/// `records` is the task's audit record, and `here` the folder that the manifest will be used from.
pub fn for_task(task: &Task, records: &[Value], pending: &ChangeSet, here: &Path) -> String {
    let mut text = format!(
        "# What task {} read and changed. Files that it only listed are not on the record.\n\
         # For git to work inside, it needs read = [\"**\"].\nversion = 1\n",
        task.name
    );
    for (key, value) in
        [("agent", &task.agent), ("intent", &task.intent)].into_iter().filter(|(_, value)| !value.is_empty())
    {
        text += &format!("{key} = {}\n", string(value));
    }
    for (index, mount) in task.mounts.iter().filter(|mount| !mount.implicit).enumerate() {
        let recorded = |select: &dyn Fn(&Value) -> bool| -> BTreeSet<RelPath> {
            let paths =
                records.iter().filter(|record| select(record)).flat_map(|record| [&record["path"], &record["to"]]);
            let inside = paths.filter_map(|path| Path::new(path.as_str()?).strip_prefix(&mount.store).ok());
            inside
                .filter_map(|path| RelPath::new(path.as_os_str().as_bytes()).ok())
                .filter(|path| !path.is_root())
                .collect()
        };
        let label = if index == 0 { "" } else { &mount.name };
        let changed = |held: bool| {
            let mut paths = recorded(&|record| {
                record["kind"] == "commit" && record["action"] != "undo" && record["rule"].is_string() == held
            });
            let pending =
                pending.changes.iter().filter(|change| change.mount == label && change.held.is_empty() != held);
            paths.extend(pending.filter_map(|change| RelPath::new(&change.path).ok()));
            paths
        };
        let (write, review) = (fewest(changed(false), &mount.store), changed(true));
        let left_out = pending.left_out.iter().filter(|entry| entry.mount == label && entry.is_by_product);
        let mut scratch: BTreeSet<_> = left_out.filter_map(|entry| RelPath::new(&entry.path).ok()).collect();
        // Temporary files are allowed beside whatever is writable. Others need a place.
        let beside: BTreeSet<_> = write.iter().chain(&review).chain(&scratch).flat_map(RelPath::ancestors).collect();
        let is_homeless = |path: &&RelPath| {
            !is_covered(path, &write)
                && !review.contains(*path)
                && !beside.contains(*path)
                && path.parent().is_some_and(|above| !beside.contains(&above))
        };
        scratch.extend(recorded(&|record| record["kind"] == "change").iter().filter(is_homeless).map(|path| {
            let folder = path.ancestors().take_while(|above| !above.is_root() && !beside.contains(above)).last();
            folder.filter(|folder| !folder.under(&mount.store).exists()).unwrap_or(path.clone())
        }));
        let (withdrawn, all_scratch) = (recorded(&|record| record["action"] == "withdraw"), scratch.clone());
        let scratch = scratch
            .into_iter()
            .filter(|path| !is_covered(path, &withdrawn) && !path.ancestors().any(|above| all_scratch.contains(&above)))
            .collect::<BTreeSet<_>>();
        let mut read = recorded(&|record| record["kind"] == "read");
        read.extend(write.iter().chain(&review).cloned());
        read.retain(|path| !is_covered(path, &withdrawn));
        let mut read = fewest(read, &mount.store);
        read.retain(|path| [&write, &review, &scratch].iter().all(|list| !is_covered(path, list)));

        let folder = if here == Path::new(&mount.store) { "." } else { &mount.store };
        let store = if mount.remote.is_empty() { folder } else { &mount.remote };
        text += "\n[[mount]]\n";
        text.extend(
            (mount.name != leasefs_schema::manifest::WORKSPACE).then(|| format!("name = {}\n", string(&mount.name))),
        );
        text += &format!("store = {}\n", string(store));
        for (key, value) in [("prefix", &mount.prefix), ("ref", &mount.r#ref), ("branch", &mount.branch)] {
            text.extend((!value.is_empty()).then(|| format!("{key} = {}\n", string(value))));
        }
        text.extend((mount.at != mount.store).then(|| format!("at = {}\n", string(&mount.at))));
        for (key, paths) in [
            ("read", read),
            ("write", write),
            ("review", review),
            ("scratch", scratch),
            ("ask", recorded(&|record| record["kind"] == "approval")),
        ] {
            text += &list(key, paths.iter().map(naming), "");
        }
        // A folder above may hold what was kept from the task.
        for (key, patterns) in [("hide", &mount.hide), ("unhide", &mount.unhide), ("withdrawn", &mount.withdrawn)] {
            text += &list(key, patterns, "");
        }
    }
    let is_request = |record: &&Value| {
        record["kind"] == "network" && !matches!(record["action"].as_str(), Some("connect" | "publish"))
    };
    let hosts: BTreeSet<_> =
        records.iter().filter(is_request).filter_map(|record| record["path"].as_str()?.split('/').next()).collect();
    text.extend((!hosts.is_empty()).then(|| format!("\n[network]\n{}", list("allow", hosts, ""))));
    text
}
