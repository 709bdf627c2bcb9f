//! What every request goes through: the lease, the workspace's lock, and the answer.

use std::borrow::Borrow;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use fuser::{INodeNo, Notifier};
use leasefs_proto::v1::attach_event::Event;
use leasefs_schema::text::quote_path;
use leasefs_schema::{RelPath, TaskName};
use parking_lot::Mutex;

use super::Session;
use super::shadow::Crew;
use crate::asks::{Answer, Ask, Asks};
use crate::error::{FsError, FsResult};
use crate::metrics::METRICS;
use crate::priority::heavy;
use crate::quota::Meter;
use crate::store::remote;
use crate::workspace::{Stale, Workspace};

/// How many of one mount's requests may be on threads of their own. More are served in turn.
const MAX_DEFERRED: usize = 16;
/// How long the kernel gets to say that an unlinked file is closed.
const FREEING_TIME: Duration = Duration::from_millis(10);

const PACING_STEP: Duration = Duration::from_millis(5);

thread_local! {
    /// The process whose request this thread is serving, or 0.
    static CALLER: Cell<u32> = const { Cell::new(0) };
}

pub trait Reply: Send + 'static {
    fn fail(self, error: &FsError);
}

macro_rules! replies {
    ($($reply:ident)*) => {$(
        impl Reply for fuser::$reply {
            fn fail(self, error: &FsError) {
                self.error(fuser::Errno::from_i32(error.errno().raw_os_error()));
            }
        }
    )*};
}

replies!(ReplyAttr ReplyCreate ReplyData ReplyDirectory ReplyDirectoryPlus ReplyEmpty ReplyEntry ReplyLseek ReplyOpen ReplyStatfs ReplyWrite);

/// How a mount gets a person's answer.
pub struct Asking {
    pub task: TaskName,
    pub asks: Arc<Asks>,
    pub store: PathBuf,
    pub timeout: Duration,
}

pub struct Dispatcher {
    asking: Asking,
    session: Arc<Session>,
    workspace: Arc<Mutex<Workspace>>,
    meter: Arc<Meter>,
    notifier: OnceLock<Notifier>,
    crew: Arc<Crew>,
    deferred: AtomicUsize,
}

impl Dispatcher {
    pub fn new(session: Arc<Session>, workspace: Arc<Mutex<Workspace>>, asking: Asking, crew: Arc<Crew>) -> Self {
        let meter = workspace.lock().overlay.meter().clone();
        Self { asking, meter, session, workspace, notifier: OnceLock::new(), crew, deferred: 0.into() }
    }

    /// Notes which process the next operation is for.
    pub fn on(self: &Arc<Self>, request: &fuser::Request) -> &Arc<Self> {
        METRICS.file_operations.inc();
        CALLER.set(request.pid());
        self
    }

    pub fn set_notifier(&self, notifier: Notifier) {
        self.notifier.get_or_init(|| notifier);
    }

    /// For what needs no permission and gets no answer.
    pub fn quietly<T>(&self, action: impl FnOnce(&mut Workspace) -> T) -> Option<T> {
        let mut workspace = self.workspace.lock();
        let served = catch_unwind(AssertUnwindSafe(|| (!self.session.is_closed()).then(|| action(&mut workspace))));
        served.map_err(|_| self.abandon(&mut workspace)).ok()?
    }

    pub fn forget(&self, references: impl IntoIterator<Item = (u64, u64)>) {
        self.quietly(|workspace| {
            references.into_iter().for_each(|(ino, count)| workspace.forget(ino, count));
            workspace.overlay.tidy();
        });
        self.wait_for_next();
    }

    pub fn serve<R: Reply, T>(
        &self,
        reply: R,
        operation: impl FnOnce(&mut Workspace, &mut R) -> FsResult<T>,
        answer: impl FnOnce(R, T),
    ) {
        self.attempt(reply, Attempt::default(), operation, answer);
        self.wait_for_next();
    }

    /// Serves an operation that takes quota. If some is about to come free, it is tried again.
    pub fn serve_growth<R: Reply, T, I: ToOwned<Owned: Send + 'static> + ?Sized>(
        self: &Arc<Self>,
        reply: R,
        (input, is_write_back): (&I, bool),
        operation: impl Fn(&mut Workspace, &I) -> FsResult<T> + Send + 'static,
        answer: impl Fn(R, T) + Send + 'static,
    ) {
        let first = Attempt { is_write_back, may_repeat: true };
        if let Some(reply) = self.attempt(reply, first, |workspace, _| operation(workspace, input), &answer) {
            let (input, last) = (input.to_owned(), Attempt { may_repeat: false, ..first });
            self.defer(move |this| {
                std::thread::sleep(FREEING_TIME);
                this.attempt(reply, last, |workspace, _| operation(workspace, input.borrow()), answer);
            });
        }
        self.wait_for_next();
    }

    /// Holds an open until a person has answered. Only an open may wait: a held read would block
    /// the invalidations that a cut depends on.
    pub fn ask(
        self: &Arc<Self>,
        request: &fuser::Request,
        ino: u64,
        path: RelPath,
        reply: fuser::ReplyOpen,
        open: fn(fuser::ReplyOpen),
    ) {
        let Asking { task, asks, store, timeout } = &self.asking;
        let (waiter, deadline) = ((store.clone(), request.request_id().0), Instant::now() + *timeout);
        let host_path = path.under(store);
        let shown = quote_path(host_path.as_os_str().as_encoded_bytes());
        if !asks.add(waiter.clone(), Ask { path: host_path, pid: request.pid(), asked_ms: crate::time::now_ms() }) {
            return reply.fail(&leasefs_schema::Refusal::Unapproved.into());
        }
        self.session.tell_client(Event::Asking(format!(
            "waiting to open {shown}\nAnswer with `leasefs approve {task} PATH` or `leasefs deny {task} PATH`."
        )));
        let (this, waiting) = (self.clone(), waiter.clone());
        let spawned = spawn(move || {
            let answer = this.asking.asks.wait(&waiting, deadline, || this.session.admit(false).is_ok());
            let conclude = |workspace: &mut Workspace, _: &mut _| match answer {
                Answer::Interrupted => Err(rustix::io::Errno::INTR.into()),
                _ => workspace.conclude_ask(ino, &path, answer == Answer::Yes),
            };
            this.attempt(reply, Attempt::default(), conclude, |reply, ()| open(reply));
        });
        if spawned.is_err() {
            asks.wait(&waiter, Instant::now(), || false);
        }
    }

    pub fn interrupt(&self, request: fuser::RequestId) {
        self.asking.asks.interrupt(&(self.asking.store.clone(), request.0));
    }

    /// Syncs the overlay while other requests go on.
    pub fn serve_sync(self: &Arc<Self>, reply: fuser::ReplyEmpty) {
        self.defer(move |this| {
            this.wait_for_turn();
            let synced = this.session.admit(false).and_then(|()| {
                let sync = this.workspace.lock().overlay.begin_sync();
                sync.run()?;
                this.workspace.lock().overlay.end_sync(&sync);
                Ok(())
            });
            match synced {
                Ok(()) => reply.ok(),
                Err(error) => reply.fail(&error),
            }
        });
        self.wait_for_next();
    }

    /// Answers, or gives the reply back if the operation deserves another try.
    fn attempt<R: Reply, T>(
        &self,
        mut reply: R,
        attempt: Attempt,
        operation: impl FnOnce(&mut Workspace, &mut R) -> FsResult<T>,
        answer: impl FnOnce(R, T),
    ) -> Option<R> {
        // A request that waits for a server would hold up the emptying of the caches.
        remote::give_up_when(&self.session, Session::is_ending);
        self.wait_for_turn();
        // Asked under the lock, so that nothing is served after the keeper has listed what to drop.
        let mut workspace = self.workspace.lock();
        workspace.trail.pid = Some(CALLER.get()).filter(|&pid| pid != 0);
        let mut stale = Vec::new();
        let served = catch_unwind(AssertUnwindSafe(|| {
            let stale_before = workspace.stale().len();
            let outcome =
                self.session.admit(attempt.is_write_back).and_then(|()| operation(&mut workspace, &mut reply));
            stale.extend_from_slice(&workspace.stale()[stale_before..]);
            match &outcome {
                Err(FsError::Quota) if attempt.may_repeat && workspace.may_be_freeing() => return None,
                Err(error) => workspace.record_failure(error),
                Ok(_) => workspace.overlay.tidy(),
            }
            Some(outcome)
        }));
        let outcome = served.unwrap_or_else(|_| Some(Err(self.abandon(&mut workspace))));
        // What is sent may wait for a slow peer, or hand this core to the caller.
        drop(workspace);
        self.report(&stale);
        let Some(outcome) = outcome else { return Some(reply) };
        match outcome {
            Ok(value) => answer(reply, value),
            Err(error) => reply.fail(&error),
        }
        None
    }

    /// After a panic. What is in memory may be half changed, so the task goes on from its journal.
    fn abandon(&self, workspace: &mut Workspace) -> FsError {
        workspace.retire();
        self.session.end("the broker hit a fault in this mount; its log has the details\nWhat the task wrote is kept.");
        FsError::Cut
    }

    /// Keeps the task to its rate, in short sleeps so that a cut never waits for them.
    fn wait_for_turn(&self) {
        // A refused request must not run up a debt for after the next renewal.
        let is_paced = self.meter.quota.operations_per_second.is_some() && self.session.admit(false).is_ok();
        let Some(turn) = is_paced.then(|| self.meter.schedule_operation()).flatten() else { return };
        while let Some(left) = turn.checked_duration_since(Instant::now())
            && self.session.admit(false).is_ok()
        {
            std::thread::sleep(left.min(PACING_STEP));
        }
    }

    /// The operation found that the host had changed something. Attributes are dropped before the
    /// answer, which cannot block, so that the caller reads on to a file's new end.
    fn report(&self, stale: &[Stale]) {
        for stale in stale {
            if let (Stale::Node(ino), Some(notifier)) = (stale, self.notifier.get()) {
                notifier.inval_inode(INodeNo(*ino), -1, 0).ok();
            }
        }
        if !stale.is_empty() {
            self.session.inbox.ring();
        }
    }

    fn defer(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) {
        if self.deferred.load(Ordering::Relaxed) >= MAX_DEFERRED {
            return heavy(|| work(self));
        }
        self.deferred.fetch_add(1, Ordering::Relaxed);
        let this = self.clone();
        let spawned = spawn(move || {
            work(&this);
            this.deferred.fetch_sub(1, Ordering::Relaxed);
        });
        if let Err(error) = spawned {
            // Dropping the work has answered its request with an I/O error.
            self.deferred.fetch_sub(1, Ordering::Relaxed);
            tracing::warn!(%error, "a request found no thread");
        }
    }

    pub fn wait_for_next(&self) {
        if (self.session.is_closed() && self.session.is_finished()) || !self.crew.after_answer(CALLER.get()) {
            // A peer that keeps a dead mount must not keep a thread. Unwinding is the one way out
            // of fuser's loop; it closes the device, which ends the connection.
            std::panic::resume_unwind(Box::new(()));
        }
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    heavy(|| std::thread::Builder::new().spawn(work).map(drop))
}

#[derive(Clone, Copy, Default)]
struct Attempt {
    is_write_back: bool,
    may_repeat: bool,
}
