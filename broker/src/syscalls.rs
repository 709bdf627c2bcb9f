//! The calls of the broker's that have no safe wrapper.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

fn checked(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Gives the calling thread the lowest claim on a core, for good. Its claim on the disk stays.
pub fn become_idle_class() -> io::Result<()> {
    const THREAD: libc::c_long = 1;
    const BEST_EFFORT: libc::c_long = 2 << 13 | 4;
    // SAFETY: it takes only numbers.
    checked(unsafe { libc::syscall(libc::SYS_ioprio_set, THREAD, 0, BEST_EFFORT) })?;
    let priority: libc::c_int = 0;
    // SAFETY: the kernel's `sched_param` is one `int`, which it only reads.
    checked(unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_IDLE, &raw const priority) })
}

/// Has the kernel begin to write these bytes to the disk, and waits for none of them.
pub fn start_write_back(file: &File, bytes: Range<u32>) -> io::Result<()> {
    let (start, len) = (bytes.start.into(), (bytes.end - bytes.start).into());
    // SAFETY: it takes only numbers, and the descriptor is borrowed.
    checked(unsafe { libc::sync_file_range(file.as_raw_fd(), start, len, libc::SYNC_FILE_RANGE_WRITE) }.into())
}

pub fn tune_allocator() {
    // SAFETY: it takes only numbers, and locks what it changes.
    #[cfg(target_env = "gnu")]
    unsafe {
        // Larger blocks come from the kernel and go back to it. Left to adapt, the allocator would
        // soon clear and keep each mount's 16 MiB request buffer, of which little is ever used.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        // Each arena keeps up to this much at its end, which `malloc_trim` leaves alone.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 8);
    }
}

pub fn return_free_memory() {
    // SAFETY: it takes only a number, and locks what it changes.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
