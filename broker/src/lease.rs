//! Whether a task has access right now. Every file operation asks.
//!
//! A deadline is kept on two clocks, and has passed when it has on either: the wall clock, which
//! lasts through a reboot, and the time since boot, which counts suspend and cannot be set back.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use leasefs_schema::{Manifest, TaskName};
use parking_lot::{Condvar, Mutex};
use rustix::time::ClockId;
use serde::{Deserialize, Serialize};

use crate::time::{format_ms, now_ms};

/// How far the wall clock may step back, as when it is first synchronised, without voiding what was
/// granted before a reboot.
const CLOCK_SLACK_MS: u64 = 60_000;

/// How long a sandbox gets to stop its processes before a freeze refuses them.
pub const FREEZING_TIME: Duration = Duration::from_millis(100);

static BOOT_ID: LazyLock<u64> = LazyLock::new(|| {
    let id =
        std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| crate::disk::random_bytes::<16>().into());
    xxhash_rust::xxh3::xxh3_64(&id)
});

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    pub wall_ms: u64,
    boot_id: u64,
    since_boot_ms: u64,
}

impl Moment {
    pub fn now() -> Self {
        let since_boot = rustix::time::clock_gettime(ClockId::Boottime);
        Self {
            wall_ms: now_ms(),
            boot_id: *BOOT_ID,
            since_boot_ms: since_boot.tv_sec as u64 * 1000 + since_boot.tv_nsec as u64 / 1_000_000,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadline {
    from: Moment,
    length_ms: u64,
}

impl Deadline {
    pub fn new(from: Moment, length: Duration) -> Self {
        Self { from, length_ms: length.as_millis() as u64 }
    }

    /// Ends at this time of the wall clock, if that is sooner. It keeps its start, so a clock that
    /// was set back since then gains nothing.
    pub fn at_most(self, wall_ms: u64) -> Self {
        Self { length_ms: self.length_ms.min(wall_ms.saturating_sub(self.from.wall_ms)), ..self }
    }

    pub fn has_passed(&self) -> bool {
        self.left_at(Moment::now()).is_zero()
    }

    pub fn start_ms(&self) -> u64 {
        self.from.wall_ms
    }

    pub fn wall_ms(&self) -> u64 {
        self.from.wall_ms + self.length_ms
    }

    fn left_at(&self, now: Moment) -> Duration {
        let by_wall = now.wall_ms.saturating_sub(self.from.wall_ms);
        let elapsed = match now.boot_id == self.from.boot_id {
            true => by_wall.max(now.since_boot_ms.saturating_sub(self.from.since_boot_ms)),
            false if now.wall_ms + CLOCK_SLACK_MS < self.from.wall_ms => u64::MAX,
            false => by_wall.max(now.since_boot_ms),
        };
        Duration::from_millis(self.length_ms.saturating_sub(elapsed))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ended {
    /// The broker is not in touch with its fleet.
    CutOff,
    Lapsed,
    Frozen,
    Expired {
        at_ms: u64,
    },
    Revoked,
}

impl Ended {
    /// Whether mounts and processes wait for access to come back.
    pub fn is_pause(self) -> bool {
        matches!(self, Self::CutOff | Self::Lapsed | Self::Frozen)
    }
}

/// When a grant ends, and when it lapses unless it is renewed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub expiry: Deadline,
    pub lapse: Option<Deadline>,
    #[serde(default)]
    pub freeze: Option<Deadline>,
}

impl Terms {
    pub fn renew(&mut self) {
        self.lapse.iter_mut().for_each(|lapse| lapse.from = Moment::now());
    }

    pub fn expire(&mut self) {
        self.expiry = self.expiry.at_most(now_ms());
    }

    /// Takes effect after `notice`. It starts when it was last asked for, which is what a thaw is compared with.
    pub fn freeze(&mut self, asked_ms: u64, notice: Duration) {
        let now = Moment::now();
        let left = self.freeze.map_or(notice, |earlier| earlier.left_at(now).min(notice));
        let start_ms = self.freeze.map_or(0, |earlier| earlier.start_ms()).max(asked_ms.min(now.wall_ms));
        let ago_ms = now.wall_ms.saturating_sub(start_ms);
        let from = Moment { wall_ms: start_ms, since_boot_ms: now.since_boot_ms.saturating_sub(ago_ms), ..now };
        self.freeze =
            Some(Deadline::new(from, if left.is_zero() { left } else { left + Duration::from_millis(ago_ms) }));
    }

    pub fn starting_now(manifest: &Manifest) -> Self {
        let from = Moment::now();
        Self {
            expiry: Deadline::new(from, manifest.expires.0),
            lapse: manifest.lease.map(|lease| Deadline::new(from, lease.0)),
            freeze: None,
        }
    }
}

/// How access will end if nothing is done.
#[derive(Debug, Clone, Copy)]
pub struct Outlook {
    pub ending: Ended,
    /// How many links up the chain of delegation its cause is.
    depth: usize,
    pub left: Duration,
    /// How long before that a sandbox should stop its processes, so that none of them sees an error.
    pub notice: Duration,
}

/// Until when a broker is in touch with its fleet, and so may give access at all.
#[derive(Default)]
pub struct Contact {
    /// With why it was last not extended.
    state: Mutex<(Option<Deadline>, String)>,
    extended: Condvar,
    has_ended: AtomicBool,
}

impl Contact {
    fn deadline(&self) -> Deadline {
        let until = self.state.lock().0.filter(|_| !self.has_ended());
        until.unwrap_or_else(|| Deadline::new(Moment::now(), Duration::ZERO))
    }

    pub fn left(&self) -> Duration {
        self.deadline().left_at(Moment::now())
    }

    pub fn extend(&self, until: Deadline) {
        *self.state.lock() = (Some(until), String::new());
        self.extended.notify_all();
    }

    pub fn end(&self) {
        self.has_ended.store(true, Ordering::SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::SeqCst)
    }

    /// Says whether that is news.
    pub fn note_obstacle(&self, obstacle: String) -> bool {
        std::mem::replace(&mut self.state.lock().1, obstacle).is_empty()
    }

    pub fn obstacle(&self) -> String {
        Some(self.state.lock().1.clone())
            .filter(|obstacle| !obstacle.is_empty())
            .unwrap_or("etcd has not answered".into())
    }

    /// Whether it is in touch, now or within `limit`.
    pub fn wait(&self, limit: Duration) -> bool {
        self.extended.wait_while_for(
            &mut self.state.lock(),
            |(until, _)| until.is_none_or(|until| until.has_passed()),
            limit,
        );
        !self.left().is_zero()
    }
}

pub struct Lease {
    task: TaskName,
    /// With whether it was revoked.
    own: Mutex<(Terms, bool)>,
    /// What it was delegated from. It has access only while that has.
    outer: Option<Arc<Self>>,
    contact: Option<Arc<Contact>>,
}

impl Lease {
    pub fn new(
        task: TaskName,
        terms: Terms,
        revoked: bool,
        outer: Option<Arc<Self>>,
        contact: Option<Arc<Contact>>,
    ) -> Arc<Self> {
        Arc::new(Self { task, own: Mutex::new((terms, revoked)), outer, contact })
    }

    /// The lease of a call that ends at this time of the wall clock.
    pub fn for_call(self: &Arc<Self>, expires_ms: u64) -> Arc<Self> {
        let expiry = self.terms().expiry.at_most(expires_ms);
        Self::new(
            self.task.clone(),
            Terms { expiry, lapse: None, freeze: None },
            false,
            Some(self.clone()),
            self.contact.clone(),
        )
    }

    fn links(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |lease| lease.outer.as_deref())
    }

    fn chain(&self) -> impl Iterator<Item = (Terms, bool)> {
        self.links().map(|lease| *lease.own.lock())
    }

    /// How access has ended or is about to, and what to do, for a person.
    pub fn explain(&self) -> String {
        let Outlook { ending, depth, .. } = self.outlook();
        let (own, Self { task, outer, .. }) = (&self.task, self.links().nth(depth).unwrap_or(self));
        match ending {
            Ended::CutOff => format!(
                "the broker of task {own} is not in touch with its fleet\nThe task goes on when it is. `leasefs ls` says what is in the way."
            ),
            Ended::Lapsed => format!("the lease of task {task} has lapsed\n`leasefs renew {task}` resumes it."),
            Ended::Frozen => format!("task {task} is frozen\n`leasefs thaw {task}` resumes it."),
            Ended::Expired { at_ms } if outer.is_some() => {
                format!(
                    "a delegation in task {task} expired at {}\nIts work is kept. Delegate again to go on.",
                    format_ms(at_ms)
                )
            }
            Ended::Expired { at_ms } => format!(
                "the token for task {task} expired at {}\n\
                 Its work is kept. `leasefs run --name {task}` or `leasefs grant --name {task}` goes on with it.",
                format_ms(at_ms)
            ),
            Ended::Revoked => format!(
                "task {own} was revoked\nIts work is kept: `leasefs diff {own}` shows it, and `leasefs discard {own}` deletes it."
            ),
        }
    }

    pub fn check(&self) -> Result<(), Ended> {
        let outlook = self.outlook();
        if outlook.left.is_zero() { Err(outlook.ending) } else { Ok(()) }
    }

    /// Whether access has ended for good, as opposed to being paused.
    pub fn is_over(&self) -> bool {
        self.check().is_err_and(|ended| !ended.is_pause())
    }

    pub fn outlook(&self) -> Outlook {
        let now = Moment::now();
        let outlook = |ending, deadline: Deadline| Outlook {
            ending,
            depth: 0,
            left: deadline.left_at(now),
            notice: match ending {
                Ended::Frozen => FREEZING_TIME,
                _ => Duration::from_millis((deadline.length_ms / 4).min(500)),
            },
        };
        let revocation = Outlook { ending: Ended::Revoked, depth: 0, left: Duration::ZERO, notice: Duration::ZERO };
        let endings = self.chain().enumerate().flat_map(|(depth, (terms, revoked))| {
            [
                revoked.then_some(revocation),
                Some(outlook(Ended::Expired { at_ms: terms.expiry.wall_ms() }, terms.expiry)),
                terms.freeze.map(|freeze| outlook(Ended::Frozen, freeze)),
                terms.lapse.map(|lapse| outlook(Ended::Lapsed, lapse)),
            ]
            .map(|outlook| outlook.map(|outlook| Outlook { depth, ..outlook }))
        });
        // Of endings that have all come, the one with the least way back counts.
        let urgency = |outlook: &Outlook| (outlook.left, std::cmp::Reverse((outlook.ending, outlook.depth)));
        let cut_off = self.contact.as_ref().map(|contact| outlook(Ended::CutOff, contact.deadline()));
        endings.flatten().chain(cut_off).min_by_key(urgency).unwrap_or(revocation)
    }

    pub fn time_to_expiry(&self) -> Duration {
        self.chain().map(|(terms, _)| terms.expiry.left_at(Moment::now())).min().unwrap_or_default()
    }

    pub fn terms(&self) -> Terms {
        self.own.lock().0
    }

    /// Returns the new terms.
    pub fn change(&self, change: impl FnOnce(&mut Terms)) -> Terms {
        let (terms, _) = &mut *self.own.lock();
        change(terms);
        *terms
    }

    pub fn revoke(&self) {
        self.own.lock().1 = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_turn_of_the_clocks_gains_time() {
        let at = |wall: u64, boot_id, since_boot: u64| Moment {
            wall_ms: wall * 1000,
            boot_id,
            since_boot_ms: since_boot * 1000,
        };
        let deadline = Deadline::new(at(5000, 1, 50), Duration::from_secs(100));
        let cases = [
            ("both clocks run", at(5040, 1, 90), 60),
            ("the wall clock is set back", at(10, 1, 90), 60),
            ("and the time then runs out", at(70, 1, 150), 0),
            ("the wall clock is set forward", at(9000, 1, 90), 0),
            ("after a reboot", at(5070, 2, 5), 30),
            ("after a reboot, with the clock held back", at(5000, 2, 100), 0),
            ("after a reboot, with the clock set far back", at(10, 2, 5), 0),
        ];
        for (what, now, seconds_left) in cases {
            assert_eq!(deadline.left_at(now).as_secs(), seconds_left, "{what}");
        }
    }
}
