//! Reads the state of a task's private git folders straight from its overlay. No git is run on
//! them, since their config is the task's.

use std::fs;
use std::io;
use std::path::PathBuf;

use leasefs_schema::RelPath;
use leasefs_schema::text::escape_text;

use crate::disk::if_present;
use crate::error::{Doing, FsResult, Result};
use crate::git::import::Unverified;
use crate::git::{Origin, Refs, Repository};
use crate::overlay::{Body, Content, Reader};
use crate::store::git::is_object_id;
use crate::task::Work;
use crate::workspace::Workspace;

const MAX_REF_FILE_BYTES: u64 = 16 << 20;

/// What a task has written in one git folder.
pub struct TaskGit {
    pub origin: Origin,
    pub refs: Refs,
    /// Newest first.
    stashes: Vec<String>,
    objects: Vec<(RelPath, Content)>,
    reader: Reader,
    pub host: Option<Repository>,
}

impl TaskGit {
    pub fn all(workspace: &Workspace) -> FsResult<Vec<Self>> {
        workspace.source.git.settings.origins()?.into_iter().map(|origin| Self::read(workspace, origin)).collect()
    }

    fn read(workspace: &Workspace, origin: Origin) -> FsResult<Self> {
        let overlay = &workspace.overlay;
        let git_folder = origin.work_tree.join_path(&RelPath::new(b".git")?)?;
        let mut files = Vec::new();
        if let Some((folder, _)) = overlay.find(&git_folder) {
            for (path, ino) in overlay.journaled_under(folder, &RelPath::root())? {
                if let Body::File(content) = &overlay.node(ino)?.body {
                    files.push((path, content));
                }
            }
        }
        // Packed refs first, since a loose ref overrides them.
        files.sort_by_key(|(path, _)| path.as_bytes() != b"packed-refs");
        let (mut refs, mut stashes, mut objects) = (origin.refs.clone(), Vec::new(), Vec::new());
        for (path, content) in files {
            let text = || -> io::Result<String> {
                let bytes =
                    if content.size() <= MAX_REF_FILE_BYTES { overlay.reader().read_all(content)? } else { Vec::new() };
                Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
            };
            match String::from_utf8_lossy(path.as_bytes()).as_ref() {
                "HEAD" => refs.head = text()?,
                "packed-refs" => {
                    refs.ids = text()?
                        .lines()
                        .filter_map(|line| line.split_once(' '))
                        .map(|(id, name)| (name.into(), id.into()))
                        .collect();
                }
                "logs/refs/stash" => {
                    stashes =
                        text()?.lines().rev().filter_map(|line| Some(line.split(' ').nth(1)?.to_owned())).collect()
                }
                name if name.starts_with("refs/") => drop(refs.ids.insert(name.into(), text()?)),
                _ => objects.extend(path.strip_prefix(&RelPath::new(b"objects")?).map(|path| (path, content.clone()))),
            }
        }
        // Only ids go on to git, so nothing that the task wrote can act as an option or a revision.
        refs.ids.retain(|name, id| is_object_id(id) && name != "refs/stash");
        stashes.retain(|id| is_object_id(id));
        if !refs.head.starts_with("ref: ") && !is_object_id(&refs.head) {
            refs.head = "ref: none".into();
        }
        let host = Repository::at(&workspace.source.store().host_path(&origin.work_tree));
        Ok(Self { origin, refs, stashes, objects, reader: overlay.reader().clone(), host })
    }

    pub fn export(&self, work: &Work) -> io::Result<Unverified> {
        let host = self.host.as_ref().ok_or_else(|| io::Error::other("the host's repository is gone"))?;
        let exported = Unverified::new(host, &work.task.folder.join("scratch"))?;
        self.objects
            .iter()
            .try_for_each(|(path, content)| exported.add(path, |file| self.reader.copy_to(content, file)))?;
        Ok(exported)
    }

    /// The commits that the host had when the task began, and those that the task has landed.
    pub fn known_to_host(&self, work: &Work) -> io::Result<Vec<String>> {
        Ok([self.origin.refs.tips(), landed_tips(work)?].concat())
    }

    fn unlanded(&self, work: &Work) -> io::Result<Vec<String>> {
        let known = self.known_to_host(work)?;
        let tips: Vec<String> = self.refs.tips().into_iter().filter(|tip| !known.contains(tip)).collect();
        if tips.is_empty() && self.stashes.is_empty() {
            return Ok(Vec::new());
        }
        let exported = self.export(work)?;
        let commits = exported.describe(&tips, &known, true)?.into_iter().map(|line| format!("commit {line}"));
        let stashes = exported.describe(&self.stashes, &[], false)?.into_iter().map(|line| format!("stash {line}"));
        Ok(commits.chain(stashes).collect())
    }

    fn qualify(&self, line: String) -> String {
        if self.origin.work_tree.is_root() { line } else { format!("{line} (in {})", self.origin.work_tree) }
    }
}

fn landed_file(work: &Work) -> PathBuf {
    work.task.folder.join("landed")
}

/// Every tip that `commit --branch` has brought to the host, or was about to.
pub fn landed_tips(work: &Work) -> io::Result<Vec<String>> {
    Ok(if_present(fs::read_to_string(landed_file(work)))?.unwrap_or_default().lines().map(str::to_owned).collect())
}

pub fn save_landed_tips(work: &Work, tips: &[String]) -> io::Result<()> {
    crate::disk::replace_durably(&landed_file(work), tips.join("\n").as_bytes())
}

/// A line for each commit and stash that exists in the task only.
pub fn unlanded(work: &mut Work) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for mount in &work.authored_mounts() {
        let folders = TaskGit::all(&work.workspace(mount)?.lock()).doing(|| "read the task's git folder".into())?;
        for folder in folders {
            // A task that has broken its git folder must still be open to review.
            let unreadable = |error: io::Error| {
                vec![format!("commits that cannot be read: {}", escape_text(error.to_string().as_bytes()))]
            };
            lines.extend(folder.unlanded(work).unwrap_or_else(unreadable).into_iter().map(|line| folder.qualify(line)));
        }
    }
    Ok(lines)
}
