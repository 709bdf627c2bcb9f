//! The change sets that people are reviewing, kept so that every part shown is of the one digest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;

use super::ChangeSet;

const MAX_KEPT: usize = 4;
const LIFETIME: Duration = Duration::from_mins(10);

/// By task id and digest, with when it was last used.
type Kept = LruCache<(String, String), (Arc<ChangeSet>, Instant)>;

pub struct Shown(Mutex<Kept>);

impl Default for Shown {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_KEPT)))
    }
}

impl Shown {
    pub fn keep(&self, task_id: &str, digest: &str, set: ChangeSet) {
        self.0.lock().insert((task_id.into(), digest.into()), (set.into(), Instant::now()));
    }

    pub fn get(&self, task_id: &str, digest: &str) -> Option<Arc<ChangeSet>> {
        self.0.lock().get_mut(&(task_id.into(), digest.into())).map(|(set, used)| {
            *used = Instant::now();
            set.clone()
        })
    }

    pub fn drop_unused(&self) {
        let mut kept = self.0.lock();
        while kept.iter().next().is_some_and(|(_, (_, used))| used.elapsed() > LIFETIME) {
            kept.remove_lru();
        }
    }
}
