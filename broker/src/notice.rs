//! A file in which the agent can read its rights and what it was refused. It names nothing hidden.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use leasefs_schema::text::quote_path;
use leasefs_schema::{Mount, Network, Policy};
use parking_lot::Mutex;

use crate::disk;

const MAX_REFUSALS: usize = 50;
const INTRODUCTION: &str = "\
# What this task may do. leasefs keeps this file up to date.
# Changes stay in the task until they are committed from outside. For more rights, ask your user.
# write = create + modify + delete. scratch: never committed. review: a person approves the commit.
# ask: opening it waits for a person. A leading ! makes an exception.
";

pub struct Notice {
    /// It holds nothing else, so that a sandbox can be shown it.
    pub folder: PathBuf,
    /// The rights by mount, and the refusals.
    text: Mutex<(BTreeMap<String, String>, VecDeque<String>)>,
}

impl Notice {
    pub fn new(task_folder: &Path) -> Self {
        Self { folder: task_folder.join("notice"), text: Mutex::default() }
    }

    /// Forgets the refusals, whose paths the new rules may hide.
    pub fn set_rights(&self, mount: &Mount, call: &[Mount], policy: &Policy) -> io::Result<()> {
        let mut rights = format!("\nIn {}\n", quote_path(mount.at.as_bytes()));
        for (index, layer) in call.iter().rev().chain(mount.layers()).enumerate() {
            rights += if index == 0 { "" } else { "and only as far as this allows it too\n" };
            for (key, patterns) in
                layer.lists().into_iter().filter(|(key, _)| !["hide", "withdrawn", "unhide"].contains(key))
            {
                let shown = patterns.iter().filter(|pattern| policy.may_show(pattern) || pattern.as_str() == "**");
                let shown: Vec<_> = shown.map(|pattern| pattern.as_str()).collect();
                rights.extend((!shown.is_empty()).then(|| format!("  {key} = {shown:?}\n")));
            }
        }
        self.make_folder()?;
        let mut text = self.text.lock();
        text.0.insert(mount.name.clone(), rights);
        text.1.clear();
        self.write(&text)
            .or_else(|_| disk::if_present(fs::remove_file(self.folder.join(leasefs_proto::RIGHTS_FILE))).map(drop))
    }

    pub fn add_refusal(&self, line: String) {
        let mut text = self.text.lock();
        if text.1.len() == MAX_REFUSALS {
            text.1.pop_front();
        }
        text.1.push_back(line);
        // It is on the audit record either way.
        self.write(&text).ok();
    }

    fn write(&self, (rights, refusals): &(BTreeMap<String, String>, VecDeque<String>)) -> io::Result<()> {
        let mut text: String = [INTRODUCTION].into_iter().chain(rights.values().map(String::as_str)).collect();
        text += if refusals.is_empty() { "" } else { "\nRefused, the newest last\n" };
        text.extend(refusals.iter().map(|line| format!("  {line}\n")));
        self.publish(leasefs_proto::RIGHTS_FILE, &text)
    }

    pub fn set_authorities(&self, bundle: &str) -> io::Result<()> {
        let _text = self.text.lock();
        self.make_folder().and_then(|()| self.publish(leasefs_proto::AUTHORITIES_FILE, bundle))
    }

    pub fn set_network(&self, network: &Network) {
        let mut text = self.text.lock();
        let rules = toml::to_string(&Network { withdrawn: None, ..network.clone() })
            .unwrap_or_default()
            .lines()
            .map(|line| format!("  {line}\n"))
            .collect::<String>();
        let rules = if network.is_open() {
            format!("\nNetwork, through $HTTPS_PROXY\n{rules}")
        } else {
            "\nNo network\n".into()
        };
        if text.0.insert("~network".into(), rules.clone()) != Some(rules) {
            // The proxy also gives its reason with each refusal.
            self.write(&text).ok();
        }
    }

    fn make_folder(&self) -> io::Result<()> {
        disk::create_private_folder(&self.folder)?;
        fs::set_permissions(&self.folder, Permissions::from_mode(0o755))
    }

    fn publish(&self, name: &str, text: &str) -> io::Result<()> {
        let (draft, path) = (self.folder.with_extension("draft"), self.folder.join(name));
        fs::write(&draft, text)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o644))?;
        // A rename over a file makes ext4 write it out, which would slow every refusal down.
        match rustix::fs::renameat_with(
            rustix::fs::CWD,
            &draft,
            rustix::fs::CWD,
            &path,
            rustix::fs::RenameFlags::EXCHANGE,
        ) {
            Ok(()) => fs::remove_file(draft),
            Err(_) => fs::rename(draft, path),
        }
    }
}
