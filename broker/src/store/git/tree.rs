//! The files of one commit, read straight from the mirror's objects.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gix_hash::ObjectId;
use gix_object::tree::EntryKind;
use gix_object::{FindExt, FindHeader};
use leasefs_schema::text::quote_path;
use leasefs_schema::{Mount, Name, RelPath};
use parking_lot::Mutex;

use super::{Mirror, file_of, is_object_id};
use crate::disk::{self, if_present};
use crate::progress::Progress;
use crate::store::cache::Cache;
use crate::store::opened::Pinned;
use crate::store::remote::{Fence, Remote, Stopped, Upload, wait};
use crate::store::{Entry, Kind, Opened, SharedStore, Store, Version};
use crate::time::Time;

/// A larger file is unpacked to the cache, not into memory at each read.
const MAX_UNCACHED_BYTES: u64 = 256 << 10;
const MAX_SKIPPED: usize = 100;

/// What all views of one mount share.
pub(super) struct Origin {
    pub mirror: Arc<Mirror>,
    cache: Arc<Cache>,
    url: PathBuf,
    /// The full name of the one branch that may be pushed.
    pub branch: Option<String>,
    pin_file: Option<PathBuf>,
}

type Folder = Arc<BTreeMap<Name, (EntryKind, ObjectId)>>;

pub struct Tree {
    pub(super) origin: Arc<Origin>,
    /// `None` in an empty repository.
    pub(super) commit: Option<String>,
    /// The branch was at this commit when the view was made, as opposed to missing.
    pub(super) is_branch_tip: bool,
    /// When the task came to this commit. Files show it, so that build tools see them as new.
    time: Time,
    objects: Option<Mutex<Objects>>,
    skipped: Mutex<BTreeSet<String>>,
}

struct Objects {
    database: gix_odb::HandleArc,
    root: ObjectId,
    folders: HashMap<ObjectId, Folder>,
}

fn unreadable(error: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("the repository's mirror is unreadable: {error}"))
}

impl Tree {
    pub fn pinned(
        mirror: Arc<Mirror>,
        cache: Arc<Cache>,
        mount: &Mount,
        pins: Option<PathBuf>,
    ) -> io::Result<SharedStore> {
        let branch = Some(&mount.branch)
            .filter(|name| !name.is_empty())
            .map(|name| format!("refs/heads/{}", name.trim_start_matches("refs/heads/")));
        let name = blake3::hash(format!("{} {}", mount.name, mount.reference).as_bytes()).to_hex();
        let origin = Arc::new(Origin {
            mirror,
            cache,
            url: mount.store.clone().into(),
            branch,
            pin_file: pins.map(|pins| pins.join(&name[..32])),
        });
        if let Some(text) =
            origin.pin_file.as_ref().map(|file| if_present(fs::read_to_string(file))).transpose()?.flatten()
        {
            let (secs, commit) = text
                .split_once(' ')
                .and_then(|(secs, commit)| Some((secs.parse().ok()?, commit)))
                .ok_or_else(|| unreadable("its pin is damaged"))?;
            let commit = if commit.is_empty() { None } else { origin.mirror.find(&[commit.into()])? };
            return Ok(Arc::new(Self { time: Time { secs, nanos: 0 }, ..Self::at(&origin, commit, false)? }));
        }
        let names = match mount.reference.as_str() {
            "" => origin.branch.clone().into_iter().chain(["HEAD".into()]).collect(),
            name if name == "HEAD" || name.starts_with("refs/") || is_object_id(name) => vec![name.into()],
            name => vec![format!("refs/heads/{name}"), format!("refs/tags/{name}")],
        };
        let commit = origin.mirror.find(&names)?;
        if commit.is_none() && !mount.reference.is_empty() {
            return Err(io::Error::other(format!(
                "it has no branch or tag {}; a commit needs its whole id",
                mount.reference
            )));
        }
        if commit.is_none() && origin.mirror.has_branches()? {
            return Err(io::Error::other("its HEAD names no branch that exists; name one in `ref`"));
        }
        let tree = Self::at(&origin, commit, false)?;
        // The commit would go on top of the branch, which may lack what the task started from.
        if !mount.reference.is_empty() && !is_object_id(&mount.reference) && tree.tip()?.commit != tree.commit {
            return Err(io::Error::other(format!(
                "the branch {} exists, and is not at {}; remove `ref` to go on with it, or name a new `branch`",
                mount.branch, mount.reference
            )));
        }
        tree.pin().map(|()| Arc::new(tree) as SharedStore)
    }

    pub(super) fn at(origin: &Arc<Origin>, commit: Option<String>, is_branch_tip: bool) -> io::Result<Self> {
        let open = |commit: &String| -> io::Result<_> {
            let id = ObjectId::from_hex(commit.as_bytes()).map_err(unreadable)?;
            let database = gix_odb::at(origin.mirror.folder.join("objects"), id.kind())?.into_arc()?;
            let root =
                database.find_commit_iter(&id, &mut Vec::new()).map_err(unreadable)?.tree_id().map_err(unreadable)?;
            Ok(Mutex::new(Objects { database, root, folders: HashMap::new() }))
        };
        let (objects, time) = (commit.as_ref().map(open).transpose()?, Time { nanos: 0, ..Time::now() });
        Ok(Self { origin: origin.clone(), commit, is_branch_tip, time, objects, skipped: Mutex::default() })
    }

    /// The branch as it is now; while there is none, this commit.
    pub(super) fn tip(&self) -> io::Result<Self> {
        let tip = self.origin.branch.clone().map(|branch| self.origin.mirror.find(&[branch])).transpose()?.flatten();
        let tree = Self::at(&self.origin, tip.clone().or(self.commit.clone()), tip.is_some())?;
        Ok(if tree.commit == self.commit { Self { time: self.time, ..tree } } else { tree })
    }

    fn read_folder(&self, objects: &mut Objects, id: ObjectId) -> io::Result<Folder> {
        if let Some(folder) = objects.folders.get(&id) {
            return Ok(folder.clone());
        }
        let mut folder = BTreeMap::new();
        for entry in objects.database.find_tree(&id, &mut Vec::new()).map_err(unreadable)?.entries {
            let (name, kind) = (Name::new(entry.filename), entry.mode.kind());
            if (name.is_err() || kind == EntryKind::Commit) && self.skipped.lock().len() < MAX_SKIPPED {
                let reason = if name.is_err() { "it is no valid name" } else { "it is a submodule" };
                self.skipped.lock().insert(format!(
                    "{} in {} is not shown: {reason}",
                    quote_path(entry.filename),
                    self.origin.url.display()
                ));
            }
            folder.extend(name.map(|name| (name, (kind, entry.oid.to_owned()))));
        }
        Ok(objects.folders.entry(id).or_insert(folder.into()).clone())
    }

    pub(super) fn find(&self, path: &RelPath) -> io::Result<Option<(EntryKind, ObjectId)>> {
        let Some(objects) = &mut self.objects.as_ref().map(Mutex::lock) else { return Ok(None) };
        let mut found = Some((EntryKind::Tree, objects.root));
        for name in path.components() {
            let (Some((EntryKind::Tree, id)), Ok(name)) = (found, Name::new(name)) else { return Ok(None) };
            found = self.read_folder(objects, id)?.get(&name).copied();
        }
        Ok(found)
    }

    fn with_objects<T>(&self, action: impl FnOnce(&mut Objects) -> io::Result<T>) -> io::Result<T> {
        action(&mut self.objects.as_ref().ok_or(io::ErrorKind::NotFound)?.lock())
    }

    fn entry(&self, (kind, id): (EntryKind, ObjectId)) -> io::Result<Entry> {
        let is_executable = kind == EntryKind::BlobExecutable;
        let kind = match kind {
            EntryKind::Tree => return Ok(Entry::plain_folder(self.time)),
            EntryKind::Commit => return Ok(Entry::plain(Kind::Untouchable, false, Version::default())),
            EntryKind::Link => Kind::Symlink,
            EntryKind::Blob | EntryKind::BlobExecutable => Kind::File,
        };
        let size = self
            .with_objects(|objects| {
                objects.database.try_header(&id).map_err(unreadable)?.ok_or_else(|| unreadable("a file is missing"))
            })?
            .size;
        let ctime = Time { nanos: if is_executable { 2 } else { 0 }, ..self.time };
        Ok(Entry::plain(
            kind,
            is_executable,
            Version { ino: xxhash_rust::xxh3::xxh3_64(id.as_bytes()), size, mtime: self.time, ctime },
        ))
    }

    fn blob(&self, id: ObjectId) -> io::Result<Vec<u8>> {
        self.with_objects(|objects| {
            Ok(objects.database.find_blob(&id, &mut Vec::new()).map_err(unreadable)?.data.to_vec())
        })
    }
}

impl Pinned for Vec<u8> {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        io::Read::read_exact(&mut self.get(offset as usize..).unwrap_or_default(), bytes)
    }
}

impl Store for Tree {
    fn path(&self) -> &Path {
        &self.origin.url
    }

    fn remote(&self) -> Option<&dyn Remote> {
        Some(self)
    }

    fn stat(&self, path: &RelPath) -> io::Result<Option<Entry>> {
        if path.is_root() {
            return Ok(Some(Entry::plain_folder(self.time)));
        }
        self.find(path)?.map(|found| self.entry(found)).transpose()
    }

    fn list(&self, path: &RelPath) -> io::Result<Vec<(Name, Entry)>> {
        let Some((EntryKind::Tree, id)) = self.find(path)? else { return Ok(Vec::new()) };
        let folder = self.with_objects(|objects| self.read_folder(objects, id))?;
        folder.iter().map(|(name, &found)| Ok((name.clone(), self.entry(found)?))).collect()
    }

    fn open_file(&self, path: &RelPath) -> io::Result<Option<(Opened, Entry)>> {
        let Some(found @ (EntryKind::Blob | EntryKind::BlobExecutable, id)) = self.find(path)? else { return Ok(None) };
        let (entry, mirror) = (self.entry(found)?, &self.origin.mirror);
        let content: Arc<dyn Pinned> = if entry.version.size <= MAX_UNCACHED_BYTES {
            Arc::new(self.blob(id)?)
        } else {
            let piece = self.origin.cache.piece(&format!("{} {id}", mirror.url), entry.version.size);
            wait(piece.fill(|mut file| async move {
                mirror.git.run(&["cat-file", "blob", &id.to_string()], file_of(b"")?, |bytes| {
                    io::copy(bytes, &mut file).map(drop)
                })
            }))?;
            piece
        };
        Ok(Some((Opened::Pinned(content, entry), entry)))
    }

    fn read_link(&self, path: &RelPath) -> io::Result<Option<Vec<u8>>> {
        let Some(found @ (EntryKind::Link, id)) = self.find(path)? else { return Ok(None) };
        if self.entry(found)?.version.size > leasefs_schema::path::MAX_PATH_BYTES as u64 {
            return Err(unreadable("a symlink's target is too long"));
        }
        self.blob(id).map(Some)
    }
}

impl Remote for Tree {
    fn latest(&self) -> io::Result<SharedStore> {
        Ok(Arc::new(self.tip()?))
    }

    fn pin(&self) -> io::Result<()> {
        let Some(file) = &self.origin.pin_file else { return Ok(()) };
        file.parent().map_or(Ok(()), disk::create_private_folder)?;
        disk::replace_durably(
            file,
            format!("{} {}", { self.time.secs }, self.commit.as_deref().unwrap_or_default()).as_bytes(),
        )
    }

    fn is_git(&self) -> bool {
        true
    }

    fn refusal(&self) -> Option<String> {
        self.origin
            .branch
            .is_none()
            .then(|| "its mount allows no `branch`\nGrant the task a manifest that names one.".into())
    }

    fn skipped(&self) -> Vec<String> {
        self.skipped.lock().iter().cloned().collect()
    }

    fn publish(
        &self,
        uploads: &[Upload],
        message: &str,
        progress: &Progress,
        fence: Fence,
    ) -> Result<SharedStore, Stopped> {
        Ok(Arc::new(self.push(uploads, message, progress, fence)?))
    }
}
