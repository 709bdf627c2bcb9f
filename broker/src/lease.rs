//! Whether a task has access right now. Every file operation asks.
//!
//! A deadline is kept on two clocks, and has passed when it has on either: the wall clock, which
//! lasts through a reboot, and the time since boot, which counts suspend and cannot be set back.

use std::sync::LazyLock;
use std::time::Duration;

use leasefs_schema::{Manifest, TaskName};
use parking_lot::Mutex;
use rustix::time::ClockId;
use serde::{Deserialize, Serialize};

use crate::time::{format_ms, now_ms};

/// How far the wall clock may step back, as when it is first synchronised, without voiding what was
/// granted before a reboot.
const CLOCK_SLACK_MS: u64 = 60_000;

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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ended {
    Lapsed,
    Expired { at_ms: u64 },
    Revoked,
}

impl Ended {
    /// What happened and what to do, for a person.
    pub fn explain(self, task: &TaskName) -> String {
        match self {
            Self::Lapsed => format!("the lease of task {task} has lapsed\n`leasefs renew {task}` resumes it."),
            Self::Expired { at_ms } => format!(
                "the token for task {task} expired at {}\n\
                 Its work is kept. `leasefs run --name {task}` or `leasefs grant --name {task}` goes on with it.",
                format_ms(at_ms)
            ),
            Self::Revoked => format!(
                "task {task} was revoked\nIts work is kept: `leasefs diff {task}` shows it, and `leasefs discard {task}` deletes it."
            ),
        }
    }
}

/// When a grant ends, and when it lapses unless it is renewed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub expiry: Deadline,
    pub lapse: Option<Deadline>,
}

impl Terms {
    pub fn starting_now(manifest: &Manifest) -> Self {
        let from = Moment::now();
        Self {
            expiry: Deadline::new(from, manifest.expires.0),
            lapse: manifest.lease.map(|lease| Deadline::new(from, lease.0)),
        }
    }
}

/// How access will end if nothing is done.
#[derive(Debug, Clone, Copy)]
pub struct Outlook {
    pub ending: Ended,
    pub left: Duration,
    /// How long before that a sandbox should stop its processes, so that none of them sees an error.
    pub notice: Duration,
}

pub struct Lease(Mutex<(Terms, bool)>);

impl Lease {
    pub fn new(terms: Terms, revoked: bool) -> Self {
        Self(Mutex::new((terms, revoked)))
    }

    pub fn check(&self) -> Result<(), Ended> {
        let outlook = self.outlook();
        if outlook.left.is_zero() { Err(outlook.ending) } else { Ok(()) }
    }

    pub fn outlook(&self) -> Outlook {
        let (terms, revoked) = *self.0.lock();
        let now = Moment::now();
        let outlook = |ending, deadline: Deadline| Outlook {
            ending,
            left: deadline.left_at(now),
            notice: Duration::from_millis((deadline.length_ms / 4).min(500)),
        };
        let expiry = outlook(Ended::Expired { at_ms: terms.expiry.wall_ms() }, terms.expiry);
        match terms.lapse.map(|lapse| outlook(Ended::Lapsed, lapse)) {
            _ if revoked => Outlook { ending: Ended::Revoked, left: Duration::ZERO, ..expiry },
            Some(lapse) if lapse.left < expiry.left => lapse,
            _ => expiry,
        }
    }

    pub fn time_to_expiry(&self) -> Duration {
        self.terms().expiry.left_at(Moment::now())
    }

    pub fn terms(&self) -> Terms {
        self.0.lock().0
    }

    pub fn set_terms(&self, terms: Terms) {
        self.0.lock().0 = terms;
    }

    pub fn renew(&self) -> Terms {
        let (terms, _) = &mut *self.0.lock();
        terms.lapse.iter_mut().for_each(|lapse| lapse.from = Moment::now());
        *terms
    }

    pub fn revoke(&self) {
        self.0.lock().1 = true;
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
