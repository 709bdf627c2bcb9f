//! Changes what the task's version of a path is a change of: for an undo, or to settle a conflict.

use leasefs_schema::{Name, Operation, RelPath};
use rustix::io::Errno;

use super::{Stale, Workspace};
use crate::error::FsResult;
use crate::overlay::{Base, Body, CHUNK_BYTES, Content, Ino, Meta, Node, ROOT, Record};
use crate::time::Time;

impl Workspace {
    /// The task goes on seeing what it sees at `path`, now as a change of `base`. Rebase a folder
    /// after its entries.
    pub fn rebase(&mut self, path: &RelPath, base: Option<Base>) -> FsResult<()> {
        let allowed = self.decide(&RelPath::root(), Operation::UseOwn)?;
        match self.resolve(path)? {
            None if base.is_none() => return Ok(()),
            None => {}
            Some(ino) => {
                if self.folder(ino).is_ok() {
                    self.rescan(ino)?;
                    let is_stores = |(_, child)| self.overlay.node(child).is_ok_and(|child| !child.is_own());
                    if self.folder(ino)?.entries.iter().any(is_stores) {
                        return Ok(());
                    }
                }
                self.copy_up(allowed, ino, u64::MAX)?;
            }
        }
        self.overlay.record(self.new_base(path, base))?;
        self.recount_deletion(path);
        Ok(())
    }

    /// The task's file at `to` counts as moved from `from` again.
    pub fn note_move(&mut self, from: &RelPath, to: &RelPath) -> FsResult<()> {
        let Some((base, (ino, _))) = self.overlay.base(from).zip(self.overlay.find(to)) else { return Ok(()) };
        let base = Base { copy: Some(ino), ..base.clone() };
        self.overlay.record([Record::Displace { path: from.clone(), base: base.into() }])
    }

    /// Gives the task's file at `path` content that includes `base`'s.
    pub fn put_merged(&mut self, path: &RelPath, bytes: &[u8], base: Base) -> FsResult<()> {
        let (ino, node) = self.overlay.find(path).ok_or(Errno::NOENT)?;
        let (size, tie, now) = (node.size(), node.tie, Time::now());
        let meta = Meta { mtime: now, ctime: now, ..node.meta };
        self.record_access("read", path, None, Operation::Read { folder: false })?;
        self.charge_reading(base.entry.version.size)?;
        let _room = self.overlay.meter().reserve_growth(size, bytes.len() as u64)?;
        let mut records = vec![Record::Put { ino, meta, body: Body::File(self.store_bytes(bytes)?), tie }];
        records.extend(self.new_base(path, Some(base)));
        self.overlay.record(records)?;
        self.mark_stale(Stale::Node(ino));
        Ok(())
    }

    /// Nothing keeps them until a record points to them.
    pub fn store_bytes(&mut self, bytes: &[u8]) -> FsResult<Content> {
        let mut content = Content::default();
        for chunk in bytes.chunks(CHUNK_BYTES as usize) {
            content.write(content.size(), self.overlay.append(chunk)?);
        }
        Ok(content)
    }

    fn new_base(&self, path: &RelPath, base: Option<Base>) -> Vec<Record> {
        let copy = self.overlay.base(path).and_then(|old| old.copy);
        let displace = base.map(|base| Record::Displace { path: path.clone(), base: Base { copy, ..base }.into() });
        [Record::Settle { path: path.clone() }].into_iter().chain(displace).collect()
    }

    /// The node that the task sees at `path` now.
    pub fn resolve(&mut self, path: &RelPath) -> FsResult<Option<Ino>> {
        let mut at = ROOT;
        let mut names = path.components().peekable();
        while let Some(name) = names.next() {
            if !self.overlay.node(at)?.is_folder() {
                return Ok(None);
            }
            let name = Name::new(name)?;
            // A folder that leads to a change is there whatever the store has. Asking it at each
            // level would make an undo of deep folders cubic, and need a server.
            let known = self
                .overlay
                .node(at)?
                .entries
                .get(&name)
                .filter(|_| names.peek().is_some() && !self.is_concealed(at, &name));
            if let Some(folder) = known.filter(|&ino| self.overlay.node(ino).is_ok_and(Node::is_journaled)) {
                at = folder;
                continue;
            }
            self.refresh(at, &name)?;
            let Some(child) = self.child(at, &name)? else { return Ok(None) };
            at = child;
        }
        Ok(Some(at))
    }
}
