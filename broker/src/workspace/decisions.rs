//! Puts operations to the rules, and the outcomes on the record.

use leasefs_schema::text::quote_path;
use leasefs_schema::{Allowed, Name, Operation, Refusal, RelPath, Secrecy};
use rustix::io::Errno;

use super::Workspace;
use crate::audit::{Entry, Kind};
use crate::error::{FsError, FsResult};
use crate::monitor::rules::Trigger;
use crate::overlay::{Ino, Node, ROOT, Tie};
use crate::source::Found;
use crate::store;

impl Workspace {
    pub(super) fn decide(&self, path: &RelPath, operation: Operation) -> FsResult<Allowed> {
        let place = self.source.policy().place(path);
        Ok(place.decide(operation).inspect_err(|refusal| {
            let action = match operation {
                Operation::Read { .. } | Operation::UseOwn => "use",
                Operation::Create { .. } | Operation::CreateInOwnFolder => "create",
                Operation::Modify => "modify",
                Operation::Delete => "delete",
            };
            if self.record_refusal(action, path, self.source.policy().cite(&place, operation))
                && *refusal == Refusal::ReadOnly
            {
                self.tell_task(action, path, refusal);
            }
        })?)
    }

    /// What the task made is the task's to use.
    pub(super) fn on_node(&self, path: &RelPath, node: &Node, operation: Operation) -> Operation {
        let is_made = node.is_own() && self.overlay.base(path).is_none();
        if is_made && !self.source.policy().is_for_call() { Operation::UseOwn } else { operation }
    }

    pub(super) fn may_touch(&self, path: &RelPath, node: &Node, operation: Operation) -> FsResult<Allowed> {
        self.decide(path, self.on_node(path, node, operation))
    }

    /// Decides a change to a node's content or attributes, which shows at each of its names.
    pub(super) fn may_modify(&mut self, ino: Ino) -> FsResult<Allowed> {
        let node = self.reach(ino)?;
        if let Some(allowed) = node.writable {
            return Ok(allowed);
        }
        let paths = node.links.iter().map(|(folder, name)| Ok(self.overlay.path(*folder)?.join(name)?));
        let mut paths = paths.collect::<FsResult<Vec<_>>>()?;
        if ino == ROOT {
            paths.push(RelPath::root());
        } else if paths.is_empty() && !node.is_own() {
            // If it was the host that took the name away, a write here would be lost unnoticed.
            paths.push(self.former_paths.get(&ino).ok_or(Errno::STALE)?.clone());
        }
        let mut allowed = self.decide(&RelPath::root(), Operation::UseOwn)?;
        for path in &paths {
            allowed = self.may_touch(path, node, Operation::Modify)?;
        }
        paths.iter().try_for_each(|path| self.record_access("modify", path, None, Operation::Modify))?;
        Ok(*self.overlay.cached_mut(ino)?.writable.insert(allowed))
    }

    /// Decides a new name at `path` in `folder`.
    pub(super) fn may_arrive(&self, folder: Ino, path: &RelPath, is_folder: bool) -> FsResult<Allowed> {
        let above = path.parent().unwrap_or_default();
        let made_by_task = self.on_node(&above, self.folder(folder)?, Operation::Modify) == Operation::UseOwn;
        self.decide(path, self.arrival(path, is_folder, made_by_task))
    }

    /// Putting something where the store had something is a modification, whatever came between.
    pub(super) fn arrival(&self, path: &RelPath, is_folder: bool, in_own_folder: bool) -> Operation {
        match self.overlay.base(path) {
            Some(base) if !(is_folder && base.entry.kind == store::Kind::Folder) => Operation::Modify,
            _ if in_own_folder => Operation::CreateInOwnFolder,
            _ => Operation::Create { folder: is_folder },
        }
    }

    /// The path of a file whose content came from under an `ask` rule.
    pub(super) fn asked_path(&self, ino: Ino) -> FsResult<Option<RelPath>> {
        let (node, policy) = (self.reach(ino)?, self.source.policy());
        let is_made = node.tie == (Tie::Own { store_mode: None }) && (node.links.is_empty() || !policy.is_for_call());
        if !policy.has_asks() || node.kind() != store::Kind::File || is_made {
            return Ok(None);
        }
        let named = node.links.iter().map(|(folder, name)| Ok(self.overlay.path(*folder)?.join(name)?));
        let mut paths = named.collect::<FsResult<Vec<_>>>()?;
        paths.retain(|path| self.on_node(path, node, Operation::Modify) != Operation::UseOwn);
        if node.links.is_empty() {
            // Without a path it cannot be judged, so only a file that was approved stays readable.
            paths.push(self.former_paths.get(&ino).ok_or(Errno::STALE)?.clone());
        }
        Ok(paths.into_iter().find(|path| policy.cite_ask(&policy.place(path)).is_some()))
    }

    /// For what would get round an ask: a read that no approved open came before, a move or a link.
    pub(super) fn refuse_if_asked(&self, ino: Ino, action: &str) -> FsResult<()> {
        self.asked_path(ino)?.map_or(Ok(()), |path| Err(self.refuse_asked(action, &path)))
    }

    pub fn conclude_ask(&mut self, ino: Ino, path: &RelPath, is_approved: bool) -> FsResult<()> {
        if !is_approved {
            return Err(self.refuse_asked("open", path));
        }
        self.overlay.cached_mut(ino)?.approved = true;
        Ok(())
    }

    fn refuse_asked(&self, action: &str, path: &RelPath) -> FsError {
        let policy = self.source.policy();
        if self.record_refusal(action, path, policy.cite_ask(&policy.place(path)).unwrap_or("ask")) {
            self.tell_task(action, path, &Refusal::Unapproved);
        }
        Refusal::Unapproved.into()
    }

    /// Toolchains, the home and git's own files would drown the record, and are left off it.
    pub(super) fn record_access(
        &self,
        action: &str,
        path: &RelPath,
        to: Option<&RelPath>,
        operation: Operation,
    ) -> FsResult<()> {
        if matches!(operation, Operation::Read { .. }) {
            self.follow_labels(path)?;
        } else if self.is_metered && self.source.subject().is_read_only() {
            return Err(self.refuse_by_monitor(action, path, "read-only"));
        }
        let (policy, store) = (self.source.policy(), self.source.store());
        let Some(place) = self.is_metered.then(|| policy.place(path)) else { return Ok(()) };
        if place.is_git() && to.is_none_or(|to| policy.place(to).is_git()) {
            return Ok(());
        }
        let kind = if matches!(operation, Operation::Read { .. }) { Kind::Read } else { Kind::Change };
        let rule = policy.cite(&place, if place.decide(operation).is_ok() { operation } else { Operation::UseOwn });
        let (path, to) = (store.host_path(path), to.map(|to| store.host_path(to)));
        self.trail.access(Entry::new(kind, action).at(&path, to.as_deref()).because(rule))
    }

    pub(super) fn follow_labels(&self, path: &RelPath) -> FsResult<()> {
        let subject = self.source.subject();
        if !subject.monitor.has_labels() {
            return Ok(());
        }
        let refusal = subject.read(&self.source.store().host_path(path)).map_err(std::io::Error::other)?;
        refusal.map_or(Ok(()), |rule| Err(self.refuse_by_monitor("read", path, rule)))
    }

    /// For a path at which a file of the store's is about to be missing.
    pub(super) fn watch_deletion(&self, path: &RelPath) -> FsResult<()> {
        let refusal = self.source.subject().observe(Trigger::Deletion, &self.source.store().host_path(path));
        refusal.map_or(Ok(()), |rule| Err(self.refuse_by_monitor("delete", path, rule)))
    }

    fn refuse_by_monitor(&self, action: &str, path: &RelPath, rule: &str) -> FsError {
        if self.record_refusal(action, path, &format!("monitor {rule}")) {
            self.tell_task(action, path, &Refusal::Monitored);
        }
        Refusal::Monitored.into()
    }

    /// Says whether it is news.
    fn record_refusal(&self, action: &str, path: &RelPath, rule: &str) -> bool {
        self.source.subject().observe(Trigger::Refusal, &self.source.store().host_path(path));
        self.trail
            .refusal(Entry::new(Kind::Refusal, action).at(&self.source.store().host_path(path), None).because(rule))
    }

    /// Only for what the task knows already, so that it learns of no hidden name.
    fn tell_task(&self, action: &str, path: &RelPath, reason: &dyn std::fmt::Display) {
        if let Some((notice, at)) = &self.notice {
            notice.add_refusal(format!(
                "{action} {}: {reason}",
                quote_path(path.under(at).as_os_str().as_encoded_bytes())
            ));
        }
    }

    /// After a lookup that found nothing: that was a refusal if the store has something there.
    pub(super) fn record_if_hidden(&mut self, folder: Ino, name: &Name) -> FsResult<()> {
        let Some(path) = self.mirrored_path(folder)?.and_then(|above| above.join(name).ok()) else { return Ok(()) };
        let place = self.source.policy().place(&path);
        let may_be_hidden =
            place.decide(Operation::Read { folder: false }).is_err() || place.secrecy(false) != Secrecy::Public;
        if may_be_hidden && !place.is_git() && self.source.find(&path, &place)? == Found::Hidden {
            self.record_refusal("find", &path, self.source.policy().cite_hiding(&place));
        }
        Ok(())
    }

    /// For the refusals that no rule on a path makes.
    pub fn record_failure(&self, error: &FsError) {
        if matches!(error, FsError::Cut | FsError::Quota | FsError::Unpinned)
            && self.trail.refusal(Entry::new(Kind::Refusal, "use").because(&error.to_string()))
        {
            self.tell_task("use", &RelPath::root(), error);
        }
    }
}
