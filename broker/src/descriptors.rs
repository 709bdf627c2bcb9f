//! Bounds the files that the whole broker keeps open, so that no task can use up its descriptors.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use hashlink::LruCache;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

/// A large descriptor table costs a stall each time that it doubles, and buys little.
const MAX_CACHED: u64 = 512;
const MAX_SPARED: u64 = 16_384;

type Cache = LruCache<(u64, u64), Arc<File>>;

static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(|| Mutex::new(LruCache::new(share(MAX_CACHED))));
static SPARE: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(share(MAX_SPARED)));

fn share(most: u64) -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4).clamp(4, most) as usize
}

/// Leave to keep one descriptor open outside the cache.
pub fn spare() -> Option<SemaphorePermit<'static>> {
    SPARE.try_acquire().ok()
}

/// One owner's share of the cache, closed when it is dropped.
pub struct Descriptors {
    owner: u64,
}

impl Descriptors {
    pub fn new() -> Self {
        static NEXT_OWNER: AtomicU64 = AtomicU64::new(0);
        Self { owner: NEXT_OWNER.fetch_add(1, Ordering::Relaxed) }
    }

    pub fn get(&self, key: u64) -> Option<Arc<File>> {
        CACHE.lock().get(&(self.owner, key)).cloned()
    }

    pub fn insert(&self, key: u64, file: Arc<File>) -> Arc<File> {
        CACHE.lock().insert((self.owner, key), file.clone());
        file
    }

    pub fn get_or_open(&self, key: u64, open: impl FnOnce() -> io::Result<File>) -> io::Result<Arc<File>> {
        self.get(key).map_or_else(|| Ok(self.insert(key, open()?.into())), Ok)
    }

    pub fn close(&self, key: u64) {
        // Bound to a name so that the file closes after the lock is released.
        let _file = CACHE.lock().remove(&(self.owner, key));
    }

    pub fn close_all(&self) {
        let keys: Vec<_> = CACHE.lock().iter().filter(|(key, _)| key.0 == self.owner).map(|(key, _)| key.1).collect();
        keys.into_iter().for_each(|key| self.close(key));
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        self.close_all();
    }
}
