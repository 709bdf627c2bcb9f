//! Tells mounts which of the host's names changed. The whole broker shares one inotify instance,
//! since a user gets few of them.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use leasefs_schema::{Name, RelPath};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::EventfdFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::{Folder, path_of};

/// Past this many waiting names, looking at everything again is cheaper than remembering more.
const MAX_PENDING: usize = 50_000;

/// What changed since a mount last looked. Folders are known by the number given to [`Watch::new`].
#[derive(Default)]
pub struct HostEvents {
    pub names: FxHashSet<(u64, Name)>,
    /// Some events were dropped.
    pub overflowed: bool,
}

/// Where one mount's events gather.
pub struct Inbox {
    events: Mutex<HostEvents>,
    /// An eventfd, readable after [`Inbox::ring`].
    pub bell: OwnedFd,
}

impl Inbox {
    pub fn new() -> io::Result<Arc<Self>> {
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { events: Mutex::default(), bell }))
    }

    pub fn ring(&self) {
        // It fails only when the counter is full, and then the bell is ringing already.
        rustix::io::write(&self.bell, &1u64.to_ne_bytes()).ok();
    }

    pub fn take(&self) -> HostEvents {
        rustix::io::read(&self.bell, &mut [0; 8]).ok();
        std::mem::take(&mut self.events.lock())
    }

    fn post(&self, changed: Option<(u64, Name)>) {
        let mut events = self.events.lock();
        match changed {
            Some(changed) if events.names.len() < MAX_PENDING => drop(events.names.insert(changed)),
            _ => events.overflowed = true,
        }
        self.ring();
    }
}

type Subscribers = Vec<(Arc<Inbox>, u64)>;

struct Watcher {
    inotify: OwnedFd,
    subscribers: Mutex<FxHashMap<i32, Subscribers>>,
}

static WATCHER: LazyLock<Option<Arc<Watcher>>> = LazyLock::new(|| {
    let start = || -> io::Result<_> {
        let watcher =
            Arc::new(Watcher { inotify: inotify::init(CreateFlags::CLOEXEC)?, subscribers: Mutex::default() });
        let reader = watcher.clone();
        crate::priority::heavy(|| std::thread::Builder::new().name("watcher".into()).spawn(move || reader.deliver()))?;
        Ok(watcher)
    };
    start().inspect_err(|error| tracing::warn!(%error, "no inotify; host folders will be polled")).ok()
});

impl Watcher {
    fn deliver(&self) {
        let mut buffer = vec![MaybeUninit::uninit(); 64 << 10];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        loop {
            let event = match reader.next() {
                Ok(event) => event,
                Err(rustix::io::Errno::INTR) => continue,
                Err(error) => return tracing::error!(%error, "host edits can no longer be followed"),
            };
            let subscribers = self.subscribers.lock();
            if event.events().intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::UNMOUNT) {
                subscribers.values().flatten().for_each(|(inbox, _)| inbox.post(None));
            } else if let Some(Ok(name)) = event.file_name().map(|name| Name::new(name.to_bytes())) {
                for (inbox, key) in subscribers.get(&event.wd()).into_iter().flatten() {
                    inbox.post(Some((*key, name.clone())));
                }
            }
        }
    }
}

/// One mount's watch on one folder, removed when it is dropped.
pub struct Watch {
    descriptor: i32,
    inbox: Arc<Inbox>,
    key: u64,
}

impl Watch {
    /// `None` if the folder cannot be watched, as when the user's watches are used up.
    pub fn new(store: &Folder, path: &RelPath, inbox: &Arc<Inbox>, key: u64) -> Option<Self> {
        let folder = store.open_folder(path).ok()?;
        Self::at(path_of(&folder).as_ref(), inbox, key)
    }

    pub fn at(folder: &Path, inbox: &Arc<Inbox>, key: u64) -> Option<Self> {
        let watcher = WATCHER.as_ref()?;
        let names = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVED_FROM | WatchFlags::MOVED_TO;
        // Writes through a mapping show only at close.
        let contents = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::CLOSE_WRITE;
        let mut subscribers = watcher.subscribers.lock();
        let descriptor = inotify::add_watch(&watcher.inotify, folder, names | contents).ok()?;
        subscribers.entry(descriptor).or_default().push((inbox.clone(), key));
        Some(Self { descriptor, inbox: inbox.clone(), key })
    }

    /// Whether both watch the same host folder. Inode numbers cannot tell, since hosts reuse them.
    pub fn is_same_folder(&self, other: &Self) -> bool {
        self.descriptor == other.descriptor
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let Some(watcher) = WATCHER.as_ref() else { return };
        let mut subscribers = watcher.subscribers.lock();
        let Some(list) = subscribers.get_mut(&self.descriptor) else { return };
        if let Some(index) = list.iter().position(|(inbox, key)| Arc::ptr_eq(inbox, &self.inbox) && *key == self.key) {
            list.swap_remove(index);
        }
        if list.is_empty() {
            subscribers.remove(&self.descriptor);
            // The kernel has removed it already if the folder is gone.
            inotify::remove_watch(&watcher.inotify, self.descriptor).ok();
        }
    }
}
