//! What the stores that are no folder have in common.
//!
//! Each instance is a view: what it has shown once stays as it was. The gate compares with a
//! newer view, and after a commit the task moves on to one.

use std::cell::OnceCell;
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use leasefs_schema::RelPath;
use tokio::runtime::Runtime;

use super::{Entry, Kind, SharedStore, StepError};
use crate::progress::Progress;

const LOOK_INTERVAL: Duration = Duration::from_millis(10);

/// Ask it before each write. It fails once the commit has lost its turn, and else tells for how long
/// that is certain to last, unless that is for good.
pub type Fence<'a> = &'a dyn Fn() -> io::Result<Option<Duration>>;

pub trait Remote {
    /// A view of what a commit would go on top of now.
    fn latest(&self) -> io::Result<SharedStore>;

    /// The task's later mounts start from this view.
    fn pin(&self) -> io::Result<()> {
        Ok(())
    }

    /// Whether it is a repository, in which everything counts as tracked.
    fn is_git(&self) -> bool {
        false
    }

    /// Why it takes no commit at all, and what to do.
    fn refusal(&self) -> Option<String> {
        None
    }

    /// Why it cannot hold this.
    fn objection(&self, _: &RelPath, _: Kind) -> Option<&'static str> {
        None
    }

    /// Makes sure that commits will be safe here, which may write and remove one object.
    fn check_writing(&self) -> io::Result<()> {
        Ok(())
    }

    /// What it has met and cannot show, a line each.
    fn skipped(&self) -> Vec<String> {
        Vec::new()
    }

    /// Starts to fetch what is about to be asked for.
    fn read_ahead(&self, _: Vec<RelPath>, _: Wanted) {}

    /// Applies sorted changes to this view's store. What is there already counts as applied.
    fn publish(
        &self,
        uploads: &[Upload],
        message: &str,
        progress: &Progress,
        fence: Fence,
    ) -> Result<SharedStore, Stopped>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Wanted {
    Listing,
    Details,
    /// Of a large file, only the details.
    Content,
}

pub struct Upload<'a> {
    pub path: &'a RelPath,
    /// What the view has there.
    pub old: Option<Entry>,
    pub new: Option<Item<'a>>,
    /// A folder that comes or goes with what is in it.
    pub implied: bool,
}

pub struct Item<'a> {
    pub kind: Kind,
    pub is_executable: bool,
    pub size: u64,
    pub hash: [u8; 32],
    /// By offset and length.
    pub read: Box<dyn Fn(u64, u64) -> io::Result<Vec<u8>> + 'a>,
}

pub struct Stopped {
    pub cause: StepError,
    pub landed: Vec<RelPath>,
    /// These were sent, and no answer came.
    pub unsure: Vec<RelPath>,
}

impl From<StepError> for Stopped {
    fn from(cause: StepError) -> Self {
        Self { cause, landed: Vec::new(), unsure: Vec::new() }
    }
}

pub(super) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(workers).thread_name("store").enable_all().build();
    runtime.expect("a few threads can be started")
});

thread_local! {
    static GIVE_UP: OnceCell<Box<dyn Fn() -> bool>> = const { OnceCell::new() };
}

/// From now on this thread stops waiting for a server once `condition` holds. The first call counts.
pub fn give_up_when<T: 'static>(subject: &Arc<T>, condition: fn(&T) -> bool) {
    GIVE_UP.with(|give_up| {
        give_up.get_or_init(|| {
            let subject = subject.clone();
            Box::new(move || condition(&subject))
        });
    });
}

pub(super) fn wait<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let given_up = async {
        while !GIVE_UP.with(|condition| condition.get().is_some_and(|condition| condition())) {
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
        Err(io::ErrorKind::Interrupted.into())
    };
    RUNTIME.block_on(async {
        tokio::select! { biased; done = work => done, error = given_up => error }
    })
}
