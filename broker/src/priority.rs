//! Keeps long work off a thread of the idle class, where a busy machine would starve it.
//!
//! Such a thread also passes its class on. So whatever a file operation does that can take more
//! than a few milliseconds, or that starts a thread or a process, goes through [`heavy`].

use std::cell::OnceCell;

use rayon_core::{ThreadPool, ThreadPoolBuilder};
use rustix::process::getpid;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

thread_local! {
    static STAND_IN: OnceCell<ThreadPool> = const { OnceCell::new() };
}

/// Puts the calling thread in the idle class for good. If that fails, it is only slower.
pub fn lower() {
    STAND_IN.with(|cell| {
        // The stand-in may run wherever the broker may, even if this thread is tied to a core.
        let release = |_| _ = sched_getaffinity(Some(getpid())).and_then(|all| sched_setaffinity(None, &all));
        let builder =
            || ThreadPoolBuilder::new().num_threads(1).thread_name(|_| "stand-in".into()).start_handler(release);
        if cell.get().is_none()
            && let Ok(stand_in) = builder().build()
        {
            cell.get_or_init(|| stand_in);
            crate::syscalls::become_idle_class().ok();
        }
    });
}

/// Runs `work` at the normal priority, on any core.
pub fn heavy<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    STAND_IN.with(|stand_in| match stand_in.get() {
        Some(stand_in) => stand_in.install(work),
        None => work(),
    })
}

pub fn heavy_if<T: Send>(is_heavy: bool, work: impl FnOnce() -> T + Send) -> T {
    if is_heavy { heavy(work) } else { work() }
}
