//! Sends data to the disk as it piles up, so that a sync waits only for the last of it.
//!
//! All files of an overlay share its segments. Without this, one `fsync` would pay for all that the
//! task has written. Nothing depends on it but time.

use std::fs::File;
use std::ops::Range;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, LazyLock};

use crate::priority::heavy;
use crate::syscalls::start_write_back;

const BATCH_BYTES: u32 = 2 << 20;
/// With more waiting, the disk is busy anyway.
const MAX_WAITING: usize = 16;

static QUEUE: LazyLock<SyncSender<(Arc<File>, Range<u32>)>> = LazyLock::new(|| {
    let (queue, batches) = sync_channel::<(Arc<File>, _)>(MAX_WAITING);
    let write = || batches.into_iter().for_each(|(file, bytes)| _ = start_write_back(&file, bytes));
    heavy(|| std::thread::Builder::new().name("write-behind".into()).spawn(write)).ok();
    queue
});

pub fn note_append(segment: Arc<File>, bytes: Range<u32>) {
    let [start, end] = [bytes.start, bytes.end].map(|offset| offset - offset % BATCH_BYTES);
    if start < end {
        QUEUE.try_send((segment, start..end)).ok();
    }
}
