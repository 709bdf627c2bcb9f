//! One task's opens that are waiting for a person.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// More than this are refused at once, since nobody could answer them all.
const MAX_WAITING: usize = 64;
/// How soon a wait notices that the task's access has ended.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

/// A mount's store, and its kernel's number for a request.
pub type Waiter = (PathBuf, u64);

#[derive(Clone)]
pub struct Ask {
    /// On the host.
    pub path: PathBuf,
    pub pid: u32,
    pub asked_ms: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Yes,
    No,
    Interrupted,
}

#[derive(Default)]
pub struct Asks {
    waiting: Mutex<BTreeMap<Waiter, (Ask, Option<Answer>)>>,
    answered: Condvar,
}

impl Asks {
    /// Says whether there was room for it. If so, call [`Asks::wait`].
    pub fn add(&self, waiter: Waiter, ask: Ask) -> bool {
        let mut waiting = self.waiting.lock();
        waiting.len() < MAX_WAITING && waiting.insert(waiter, (ask, None)).is_none()
    }

    /// No answer by the deadline, or by the time that `goes_on` turns false, is a no.
    pub fn wait(&self, waiter: &Waiter, deadline: Instant, goes_on: impl Fn() -> bool) -> Answer {
        let mut waiting = self.waiting.lock();
        while waiting.get(waiter).is_some_and(|(_, answer)| answer.is_none()) && Instant::now() < deadline && goes_on()
        {
            self.answered.wait_for(&mut waiting, LOOK_INTERVAL);
        }
        waiting.remove(waiter).and_then(|(_, answer)| answer).unwrap_or(Answer::No)
    }

    pub fn list(&self) -> Vec<Ask> {
        self.waiting.lock().values().filter(|(_, answer)| answer.is_none()).map(|(ask, _)| ask.clone()).collect()
    }

    /// Answers every open that is waiting for this file.
    pub fn answer(&self, path: &Path, answer: Answer) {
        for (_, slot) in self.waiting.lock().values_mut().filter(|(ask, _)| ask.path == path) {
            slot.get_or_insert(answer);
        }
        self.answered.notify_all();
    }

    pub fn interrupt(&self, waiter: &Waiter) {
        self.waiting.lock().get_mut(waiter).map(|(_, slot)| slot.get_or_insert(Answer::Interrupted));
        self.answered.notify_all();
    }
}
