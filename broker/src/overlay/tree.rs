//! The inode tree in memory, and what each record does to it, live and in replay alike.

use std::collections::BTreeMap;

use leasefs_schema::{Allowed, Name, RelPath};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::extents::Content;
use super::record::{Base, Body, Ino, Meta, Record, Seen, Tie};
use crate::error::FsResult;
use crate::quota::Usage;
use crate::store::{Entry, Kind};

pub const ROOT: Ino = 1;
/// Numbers from here up are derived from store paths. All stay exact in a JavaScript number.
const STORE_INOS: Ino = 1 << 47;

/// The number that a store path has in every task, unless it is taken. Git's index can therefore
/// be told it in advance.
pub fn store_ino(path: &[u8]) -> Ino {
    STORE_INOS | xxh3_64(path) & (STORE_INOS - 1)
}

/// A folder's entries in the order of their names' hashes, so that a listing can go on from any
/// position however the folder has changed.
#[derive(Default)]
pub struct Entries(BTreeMap<(u64, Name), Ino>);

impl Entries {
    /// Positions below this are for `.` and `..`.
    pub const FIRST_POSITION: u64 = 3;

    fn key(name: &Name) -> (u64, Name) {
        ((xxh3_64(name.as_bytes()) >> 2) + Self::FIRST_POSITION, name.clone())
    }

    pub fn get(&self, name: &Name) -> Option<Ino> {
        self.0.get(&Self::key(name)).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, Ino)> {
        self.0.iter().map(|((_, name), &ino)| (name, ino))
    }

    /// The entry with the lowest position above `position`.
    pub fn after(&self, position: u64) -> Option<(u64, Name, Ino)> {
        static LEAST: std::sync::LazyLock<Name> = std::sync::LazyLock::new(|| Name::new(&[1]).expect("a valid name"));
        let ((position, name), &ino) = self.0.range((position.checked_add(1)?, LEAST.clone())..).next()?;
        Some((*position, name.clone(), ino))
    }
}

pub struct Node {
    pub meta: Meta,
    pub body: Body,
    pub tie: Tie,
    /// Each of its names, with that name's folder. Without any it lives on until it is forgotten.
    pub links: SmallVec<(Ino, Name), 1>,
    pub entries: Entries,
    /// How many references the kernel holds.
    pub lookups: u64,
    /// The store's entries are all in `entries`.
    pub listed: bool,
    /// How many names were looked for in the store, one by one.
    pub misses: u8,
    /// The kernel may hold bytes of the store's copy.
    pub served: bool,
    /// A person has let the task open it.
    pub approved: bool,
    /// Set once the rules were found to allow writing at each of its names.
    pub writable: Option<Allowed>,
}

impl Node {
    fn new(meta: Meta, body: Body, tie: Tie) -> Box<Self> {
        let (links, entries) = Default::default();
        Box::new(Self {
            meta,
            body,
            tie,
            links,
            entries,
            lookups: 0,
            listed: false,
            misses: 0,
            served: false,
            approved: false,
            writable: None,
        })
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.body, Body::Folder { .. })
    }

    pub fn is_own(&self) -> bool {
        matches!(self.tie, Tie::Own { .. })
    }

    pub fn is_journaled(&self) -> bool {
        !matches!(self.tie, Tie::Follows(_))
    }

    pub fn is_partial(&self) -> bool {
        matches!(self.tie, Tie::Follows(version) if version.is_partial())
    }

    pub fn kind(&self) -> Kind {
        match self.body {
            Body::File(_) => Kind::File,
            Body::Folder { .. } => Kind::Folder,
            Body::Symlink(_) => Kind::Symlink,
            Body::Special(_) => Kind::Untouchable,
        }
    }

    pub fn size(&self) -> u64 {
        match (&self.body, self.tie) {
            (Body::Folder { .. }, _) => 4096,
            (_, Tie::Follows(version)) => version.size,
            (Body::File(content), _) => content.size(),
            (Body::Symlink(target), _) => target.len() as u64,
            (Body::Special(_), _) => 0,
        }
    }

    /// Holes count, since a commit may have to write them, and so does each hard link.
    fn charge(&self) -> Usage {
        if !self.is_own() {
            return Usage::default();
        }
        Usage {
            bytes: if self.is_folder() { 0 } else { self.size() },
            files: self.links.len().max(1) as u64,
            ..Usage::default()
        }
    }
}

pub struct Tree {
    pub(super) nodes: FxHashMap<Ino, Box<Node>>,
    pub(super) bases: BTreeMap<RelPath, Base>,
    pub(super) seen: FxHashMap<RelPath, Seen>,
    pub(super) next_ino: Ino,
    /// What the task is charged for.
    pub(super) usage: Usage,
    /// Old contents and outlines, which the broker keeps at its own cost.
    pub(super) kept_bytes: u64,
}

impl Tree {
    pub(super) fn new(root: &Entry) -> Self {
        let mut tree = Self {
            nodes: FxHashMap::default(),
            bases: BTreeMap::new(),
            seen: FxHashMap::default(),
            next_ino: ROOT + 1,
            usage: Usage::default(),
            kept_bytes: 0,
        };
        tree.nodes.insert(ROOT, Node::new(root.into(), root.into(), Tie::Follows(root.version)));
        tree
    }

    pub fn node(&self, ino: Ino) -> FsResult<&Node> {
        Ok(self.nodes.get(&ino).ok_or(Errno::STALE)?)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (Ino, &Node)> {
        self.nodes.iter().map(|(&ino, node)| (ino, &**node))
    }

    pub fn bytes_read(&self) -> u64 {
        self.usage.read_bytes
    }

    pub fn base(&self, path: &RelPath) -> Option<&Base> {
        self.bases.get(path)
    }

    pub fn bases(&self) -> impl Iterator<Item = &RelPath> {
        self.bases.keys()
    }

    pub fn seen(&self, path: &RelPath) -> Option<&Seen> {
        self.seen.get(path)
    }

    /// The path of the node's first name; `ENOENT` if it has none.
    pub fn path(&self, ino: Ino) -> FsResult<RelPath> {
        let mut names = SmallVec::<&[u8], 16>::new();
        let mut at = ino;
        while at != ROOT {
            let (folder, name) = self.node(at)?.links.first().ok_or(Errno::NOENT)?;
            names.push(name.as_bytes());
            at = *folder;
        }
        names.reverse();
        Ok(RelPath::new(&names.join(&b'/'))?)
    }

    /// The node at `path`, if one is in memory.
    pub fn find(&self, path: &RelPath) -> Option<(Ino, &Node)> {
        let step = |folder, name| self.nodes.get(&folder)?.entries.get(&Name::new(name).ok()?);
        let ino = path.components().try_fold(ROOT, step)?;
        Some((ino, self.nodes.get(&ino)?))
    }

    /// Every journaled node under `folder`, once for each of its paths, folders before their entries.
    pub fn journaled_under(&self, folder: Ino, path: &RelPath) -> FsResult<Vec<(RelPath, Ino)>> {
        let mut found = vec![(path.clone(), folder)];
        let mut next = 0;
        while let Some((path, ino)) = found.get(next).cloned() {
            next += 1;
            for (name, child) in self.node(ino)?.entries.iter() {
                if self.node(child)?.is_journaled() {
                    found.push((path.join(name)?, child));
                }
            }
        }
        found.remove(0);
        Ok(found)
    }

    pub(super) fn apply(&mut self, record: Record) {
        match record {
            Record::Put { ino, meta, body, tie } => {
                if ino < STORE_INOS {
                    self.next_ino = self.next_ino.max(ino + 1);
                }
                let blank = || Node::new(meta, Body::File(Content::default()), Tie::Leads);
                self.nodes.entry(ino).or_insert_with(blank);
                self.change(ino, |node| {
                    node.listed &= !node.is_own();
                    (node.meta, node.body, node.tie) = (meta, body, tie);
                });
            }
            Record::Link { folder, name, ino } => {
                if self.nodes.contains_key(&ino)
                    && let Some(parent) = self.nodes.get_mut(&folder)
                {
                    let before = parent.entries.0.insert(Entries::key(&name), ino);
                    self.drop_link(before, folder, &name);
                    self.change(ino, |node| {
                        node.links.push((folder, name));
                        node.writable = None;
                    });
                }
            }
            Record::Unlink { folder, name } => {
                let before =
                    self.nodes.get_mut(&folder).and_then(|parent| parent.entries.0.remove(&Entries::key(&name)));
                self.drop_link(before, folder, &name);
            }
            Record::SetMeta { ino, meta } => self.change(ino, |node| node.meta = meta),
            Record::Touch { ino, time, modified } => self.change(ino, |node| {
                node.meta.ctime = time;
                if modified {
                    node.meta.mtime = time;
                }
            }),
            Record::CountSubfolders { ino, count } => {
                self.change(ino, |node| node.body = Body::Folder { subfolders: count })
            }
            Record::Write { ino, at, extent } => self.change_content(ino, |content| content.write(at, extent)),
            Record::Resize { ino, size } => self.change_content(ino, |content| content.resize(size)),
            Record::Punch { ino, start, end } => self.change_content(ino, |content| content.punch(start, end)),
            Record::Displace { path, base } => {
                self.kept_bytes += kept_by_base(&base);
                self.kept_bytes -= self.bases.insert(path, *base).as_ref().map_or(0, kept_by_base);
            }
            Record::Serve { path, seen } => {
                self.kept_bytes += kept_by_seen(&seen);
                self.kept_bytes -= self.seen.insert(path, *seen).as_ref().map_or(0, kept_by_seen);
            }
            Record::Settle { path } => {
                self.kept_bytes -= self.bases.remove(&path).as_ref().map_or(0, kept_by_base);
                self.kept_bytes -= self.seen.remove(&path).as_ref().map_or(0, kept_by_seen);
            }
            Record::ForgetServed => {
                // A displaced path's base is still in question, so what was seen there stays.
                self.seen.retain(|path, seen| {
                    let stays = self.bases.contains_key(path);
                    self.kept_bytes -= if stays { 0 } else { kept_by_seen(seen) };
                    stays
                });
            }
            Record::CountRead { bytes } => self.usage = self.usage + Usage::read(bytes),
            Record::ReserveInos { below } => self.next_ino = self.next_ino.max(below),
        }
    }

    /// As `apply`, but a node that goes back to following the store is forgotten: what happened to
    /// it afterwards was not journaled.
    pub(super) fn replay(&mut self, record: Record) {
        let Record::Put { ino, tie: Tie::Follows(_), .. } = record else { return self.apply(record) };
        for (folder, name) in self.nodes.get(&ino).map(|node| node.links.clone()).unwrap_or_default() {
            self.apply(Record::Unlink { folder, name });
        }
        self.remove(ino);
    }

    pub(super) fn remove(&mut self, ino: Ino) {
        if let Some(node) = self.nodes.remove(&ino) {
            self.usage = self.usage - node.charge();
        }
    }

    /// Drops what a replay leaves that only a running mount could use.
    pub(super) fn drop_unreachable(&mut self) {
        let mut reachable = rustc_hash::FxHashSet::from_iter([ROOT]);
        let mut folders = vec![ROOT];
        while let Some(folder) = folders.pop() {
            let Some(node) = self.nodes.get(&folder) else { continue };
            folders.extend(node.entries.0.values().filter(|&&ino| reachable.insert(ino)));
        }
        let unreachable: Vec<Ino> = self.nodes.keys().filter(|ino| !reachable.contains(ino)).copied().collect();
        unreachable.into_iter().for_each(|ino| self.remove(ino));
    }

    /// Whether no folder lies in two others, and so perhaps in itself.
    pub(super) fn is_a_tree(&self) -> bool {
        self.nodes().all(|(ino, node)| node.entries.is_empty() || node.links.len() == usize::from(ino != ROOT))
    }

    /// The fewest records that rebuild this tree.
    pub(super) fn records(&self) -> impl Iterator<Item = Record> {
        let journaled = || self.nodes().filter(|(_, node)| node.is_journaled());
        let nodes =
            journaled().map(|(ino, node)| Record::Put { ino, meta: node.meta, body: node.body.clone(), tie: node.tie });
        let links = journaled().flat_map(|(ino, node)| {
            node.links.iter().map(move |(folder, name)| Record::Link { folder: *folder, name: name.clone(), ino })
        });
        let bases =
            self.bases.iter().map(|(path, base)| Record::Displace { path: path.clone(), base: base.clone().into() });
        let seen = self.seen.iter().map(|(path, seen)| Record::Serve { path: path.clone(), seen: seen.clone().into() });
        [Record::ReserveInos { below: self.next_ino }, Record::CountRead { bytes: self.usage.read_bytes }]
            .into_iter()
            .chain(nodes)
            .chain(links)
            .chain(bases)
            .chain(seen)
    }

    fn drop_link(&mut self, ino: Option<Ino>, folder: Ino, name: &Name) {
        if let Some(ino) = ino {
            self.change(ino, |node| node.links.retain(|link| (link.0, &link.1) != (folder, name)));
        }
    }

    fn change(&mut self, ino: Ino, change: impl FnOnce(&mut Node)) {
        if let Some(node) = self.nodes.get_mut(&ino) {
            let before = node.charge();
            change(node);
            self.usage = self.usage + node.charge() - before;
        }
    }

    fn change_content(&mut self, ino: Ino, change: impl FnOnce(&mut Content)) {
        self.change(ino, |node| {
            if let Body::File(content) = &mut node.body {
                change(content);
            }
        });
    }
}

fn kept_by_base(base: &Base) -> u64 {
    base.content.as_ref().map_or(0, Content::size)
}

fn kept_by_seen(seen: &Seen) -> u64 {
    seen.outline.map_or(0, |outline| outline.len.into())
}
