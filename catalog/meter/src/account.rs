//! What one piece of work holds, and whether it may have more.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};
use std::time::Instant;

use crate::allocator::{Pressure, current, switch_to};

/// Work that holds less is never refused, so that a server that is short of memory still answers small statements.
const SMALL_WORK_BYTES: usize = 2 << 20;

/// The memory of one statement, or of one step of a merge.
#[derive(Debug, Default)]
pub struct Account {
    pub(crate) held: AtomicIsize,
    bytes_max: usize,
    /// Whether it may go past `bytes_max` while the process has room.
    may_borrow: bool,
    deadline: Option<Instant>,
    is_stopped: AtomicBool,
    pub(crate) was_refused: AtomicBool,
}

/// Puts the thread's earlier account back, also when the work unwinds.
struct Restore(*const Account);

impl Drop for Restore {
    fn drop(&mut self) {
        switch_to(self.0);
    }
}

impl Account {
    /// For a statement. Beyond `bytes_max` it is the first to be refused once the process is short of memory.
    pub fn new(bytes_max: usize, deadline: Option<Instant>) -> Arc<Self> {
        Arc::new(Self { bytes_max, may_borrow: true, deadline, ..Self::default() })
    }

    /// Runs `work`, unless it needs more than `bytes_max`. That depends on the work alone, and not on the rest of the process.
    pub fn within<T>(bytes_max: usize, work: impl FnOnce() -> T) -> Option<T> {
        Arc::new(Self { bytes_max, ..Self::default() }).attempt(work)
    }

    /// Runs `work`, and gives `None` if it was refused memory.
    pub fn attempt<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> Option<T> {
        match catch_unwind(AssertUnwindSafe(|| self.run(work))) {
            _ if self.was_refused() => None,
            outcome => Some(outcome.unwrap_or_else(|panic| resume_unwind(panic))),
        }
    }

    /// Runs `work` under this account. A refusal unwinds through this call.
    pub fn run<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        let _restore = Restore(switch_to(Arc::as_ptr(self)));
        work()
    }

    /// From now on, work that goes on allocating without ever yielding is unwound.
    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    /// Whether an allocation failed for want of memory.
    pub fn was_refused(&self) -> bool {
        self.was_refused.load(Relaxed)
    }

    pub fn bytes(&self) -> usize {
        self.held.load(Relaxed).max(0).unsigned_abs()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.is_stopped.load(Relaxed) || self.deadline.is_some_and(|deadline| Instant::now() > deadline)
    }

    pub(crate) fn has_room_for(&self, bytes: usize, pressure: Pressure) -> bool {
        let after = self.bytes().saturating_add(bytes);
        match pressure {
            _ if !self.may_borrow => after <= self.bytes_max,
            Pressure::None => true,
            Pressure::High => after <= self.bytes_max,
            Pressure::Critical => after <= SMALL_WORK_BYTES,
        }
    }
}

/// Runs `work` under no account, so that it is neither counted for one nor refused.
pub fn unmetered<T>(work: impl FnOnce() -> T) -> T {
    let _restore = Restore(switch_to(ptr::null()));
    work()
}

fn under<T>(account: Option<&Arc<Account>>, work: impl FnOnce() -> T) -> T {
    match account {
        Some(account) => account.run(work),
        None => work(),
    }
}

/// Lets `work` take the caller's account along to another thread.
pub fn carry<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let account = current();
    move || under(account.as_ref(), work)
}

/// The same for another task.
pub fn carry_future<F: Future>(work: F) -> impl Future<Output = F::Output> {
    let account = current();
    async move {
        let mut work = pin!(work);
        poll_fn(|context| under(account.as_ref(), || work.as_mut().poll(context))).await
    }
}
