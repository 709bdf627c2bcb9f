//! Serves one busy caller on that caller's own core.
//!
//! Waking a thread on another core costs more than most requests do, and the kernel moves a caller
//! that it wakes to an idle core, unless all that runs on the caller's own is of the idle class. So
//! a mount has two request threads. The *lead* serves as a rule. When one caller makes a long run of
//! requests, the *shadow*, which is of that class, takes over on the caller's core. The lead then
//! only keeps it there, and takes the work back as soon as the answers thin out.

use std::cell::OnceCell;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::spin::Spinner;
use crate::priority;

const TICK: Duration = Duration::from_millis(1);
const LEAST_ANSWERS_PER_TICK: u32 = 3;
/// With more than this, several callers are at work, and all but one would wait for a busy core.
const MOST_SWITCHES_PER_TICK: u32 = 2;
/// How long a run must be. It doubles each time that the shadow's turn was too short to pay.
const RUNS: std::ops::RangeInclusive<u32> = 24..=3072;
const PAYING_TICKS: u32 = 4;

thread_local! {
    static ROLE: OnceCell<Role> = const { OnceCell::new() };
}

/// It is dropped when its thread ends, which must not leave the other thread waiting.
struct Role {
    is_lead: bool,
    crew: Arc<Crew>,
}

impl Drop for Role {
    fn drop(&mut self) {
        self.crew.change(|roster| roster.is_broken = true);
    }
}

#[derive(Default)]
struct Roster {
    has_lead: bool,
    shadow: Option<Pid>,
    is_broken: bool,
}

struct Lead {
    spinner: Spinner,
    run: u32,
    needed_run: u32,
}

pub struct Crew {
    device: Arc<OwnedFd>,
    /// The callers' `/proc`. Without it there is no shadow.
    processes: Option<OwnedFd>,
    lead: Mutex<Lead>,
    roster: Mutex<Roster>,
    changed: Condvar,
    /// Calls the shadow away from the device.
    bell: OwnedFd,
    is_shadows_turn: AtomicBool,
    caller: AtomicU32,
    switches: AtomicU32,
    answers: AtomicU32,
}

impl Crew {
    pub fn new(device: OwnedFd, processes: Option<OwnedFd>) -> std::io::Result<Arc<Self>> {
        let device = Arc::new(device);
        let (roster, changed, is_shadows_turn, caller, switches, answers) = Default::default();
        Ok(Arc::new(Self {
            lead: Mutex::new(Lead { spinner: Spinner::new(device.clone()), run: 0, needed_run: *RUNS.start() }),
            bell: rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            device,
            processes,
            roster,
            changed,
            is_shadows_turn,
            caller,
            switches,
            answers,
        }))
    }

    pub fn threads(&self) -> usize {
        1 + usize::from(self.processes.is_some())
    }

    /// Returns when this thread should read the next request. False if it must end instead.
    pub fn after_answer(self: &Arc<Self>, caller: u32) -> bool {
        let is_new_caller = caller != 0 && self.caller.swap(caller, Ordering::Relaxed) != caller;
        let take_role =
            || Role { is_lead: !std::mem::replace(&mut self.roster.lock().has_lead, true), crew: self.clone() };
        let is_whole = if ROLE.with(|role| role.get_or_init(take_role).is_lead) {
            self.lead(is_new_caller)
        } else {
            self.switches.fetch_add(is_new_caller.into(), Ordering::Relaxed);
            self.answers.fetch_add(1, Ordering::Relaxed);
            self.wait_as_shadow()
        };
        // After an unmount the next read ends the thread in good order.
        is_whole || self.poll_device(Some(&Default::default())).contains(PollFlags::ERR)
    }

    fn change(&self, change: impl FnOnce(&mut Roster)) {
        change(&mut self.roster.lock());
        self.changed.notify_all();
    }

    fn lead(&self, is_new_caller: bool) -> bool {
        let lead = &mut *self.lead.lock();
        let is_thick = lead.spinner.note_answer();
        lead.run = if is_thick && !is_new_caller { lead.run + 1 } else { 0 };
        let (shadow, is_broken) = {
            let roster = self.roster.lock();
            (roster.shadow, roster.is_broken)
        };
        if lead.run >= lead.needed_run
            && let Some(shadow) = shadow
        {
            let has_paid = self.escort(shadow) >= PAYING_TICKS;
            lead.needed_run = if has_paid { *RUNS.start() } else { (lead.needed_run * 2).min(*RUNS.end()) };
            lead.run = 0;
        } else if is_thick {
            lead.spinner.spin();
        }
        !is_broken
    }

    /// Gives the shadow its turn. Returns how many ticks that lasted.
    fn escort(&self, shadow: Pid) -> u32 {
        let Ok(all) = sched_getaffinity(None) else { return 0 };
        self.change(|_| self.is_shadows_turn.store(true, Ordering::Relaxed));
        let (mut ticks, mut place) = (0, None);
        // Reading `/proc` can wait for the caller, and so for an answer. The shadow gives those.
        while let Some(core) = self.callers_core().filter(|&core| core < CpuSet::MAX_CPU && all.is_set(core)) {
            if place.replace(core) != Some(core) {
                let (mut one, mut others) = (CpuSet::new(), all);
                one.set(core);
                others.unset(core);
                if sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(Some(shadow), &one)).is_err() {
                    break;
                }
            }
            std::thread::sleep(TICK);
            if self.answers.swap(0, Ordering::Relaxed) < LEAST_ANSWERS_PER_TICK
                || self.switches.swap(0, Ordering::Relaxed) > MOST_SWITCHES_PER_TICK
            {
                break;
            }
            ticks += 1;
        }
        self.is_shadows_turn.store(false, Ordering::Relaxed);
        self.switches.store(0, Ordering::Relaxed);
        rustix::io::write(&self.bell, &1u64.to_ne_bytes()).ok();
        for thread in [Some(shadow), None] {
            sched_setaffinity(thread, &all).ok();
        }
        ticks
    }

    fn callers_core(&self) -> Option<usize> {
        let path = format!("{}/stat", self.caller.load(Ordering::Relaxed));
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = rustix::fs::openat2(self.processes.as_ref()?, path, flags, Mode::empty(), resolve).ok()?;
        let mut stat = [0; 1024];
        let len = File::from(file).read(&mut stat).ok()?;
        // The name in parentheses is the process's own choice, so the fields count from its end.
        str::from_utf8(stat[..len].rsplit(|&byte| byte == b')').next()?).ok()?.split(' ').nth(37)?.parse().ok()
    }

    /// It waits here and not in a read, where it could be handed a request out of turn.
    fn wait_as_shadow(&self) -> bool {
        loop {
            if !self.is_shadows_turn.load(Ordering::Relaxed) {
                let mut roster = self.roster.lock();
                roster.shadow = Some(rustix::thread::gettid());
                self.changed.wait_while(&mut roster, |roster| {
                    !roster.is_broken && !self.is_shadows_turn.load(Ordering::Relaxed)
                });
                if roster.is_broken {
                    return false;
                }
                drop(roster);
                priority::lower();
            }
            if self.poll_device(None).is_empty() {
                rustix::io::read(&self.bell, &mut [0; 8]).ok();
            } else if self.is_shadows_turn.load(Ordering::Relaxed) {
                return true;
            }
        }
    }

    fn poll_device(&self, timeout: Option<&rustix::event::Timespec>) -> PollFlags {
        let mut waits = [PollFd::new(&self.device, PollFlags::IN), PollFd::new(&self.bell, PollFlags::IN)];
        rustix::event::poll(&mut waits, timeout).ok();
        waits[0].revents()
    }
}
