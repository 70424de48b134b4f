//! An allocator that charges each thread's allocations to the account that it runs under.
//!
//! A large block notes its account after its last byte, so it is given back to the right one wherever it is freed. Small blocks
//! are added up for each thread, and count for whichever account is current.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::time::{Duration, Instant};

use crate::account::Account;

const LARGE_BYTES_MIN: usize = 16 << 10;
/// A thread reports its small blocks, and asks whether it may go on, each time that it has moved this much.
const REPORT_BYTES: usize = 256 << 10;
/// Small blocks are refused only this far beyond a limit. Library code expects a growing buffer to fail, as its size can
/// overflow, and is less prepared for a small allocation to.
const SMALL_MARGIN_BYTES: usize = 16 << 20;
/// How long work may go on in one piece after its account has ended. Most work yields long before.
const LINGER_TIME_MAX: Duration = Duration::from_millis(500);
/// What the process needs apart from its budget.
const BASE_BYTES: usize = 64 << 20;

type Owner = *const Account;

static HELD: AtomicIsize = AtomicIsize::new(0);
static BUDGET: AtomicUsize = AtomicUsize::new(usize::MAX / 2);

/// How short of memory the process is.
#[derive(Clone, Copy)]
pub(crate) enum Pressure {
    None,
    /// It is beyond its budget.
    High,
    /// It is beyond its budget by half.
    Critical,
}

struct Thread {
    /// Null, or kept alive by a call of `Account::run` further up the stack.
    account: Cell<Owner>,
    /// The small blocks that were made since the last report, less those that were freed.
    unreported: Cell<isize>,
    /// The same, with both added up.
    moved: Cell<usize>,
    ended_at: Cell<Option<Instant>>,
}

/// Reports what is left when a thread ends.
struct LastReport;

impl Drop for LastReport {
    fn drop(&mut self) {
        THREAD.with(Thread::report);
    }
}

thread_local! {
    static THREAD: Thread = const {
        // A thread's first small block makes it report, which sets up its last report.
        Thread { account: Cell::new(ptr::null()), unreported: Cell::new(0), moved: Cell::new(REPORT_BYTES), ended_at: Cell::new(None) }
    };
    static LAST_REPORT: LastReport = const { LastReport };
}

/// Sets the budget of the process, and makes a refused allocation unwind.
pub fn limit_process(bytes: usize) {
    BUDGET.store(bytes.min(usize::MAX / 2), Relaxed);
    alloc_hook::set(|layout| match THREAD.with(|thread| thread.account.get().is_null()) {
        true => eprintln!("error: the system has no {} bytes of memory left", layout.size()),
        false => std::panic::resume_unwind(Box::new(())),
    });
}

fn pressure(more: usize, margin: usize) -> Pressure {
    let (held, budget) = (HELD.load(Relaxed).max(0).unsigned_abs(), BUDGET.load(Relaxed));
    match held.saturating_add(more).saturating_sub(BASE_BYTES + margin) {
        used if used <= budget => Pressure::None,
        used if used <= budget + budget / 2 => Pressure::High,
        _ => Pressure::Critical,
    }
}

/// Makes `account` the thread's, and gives the one that was.
pub(crate) fn switch_to(account: Owner) -> Owner {
    THREAD.with(|thread| {
        thread.report();
        thread.ended_at.set(None);
        thread.account.replace(account)
    })
}

pub(crate) fn current() -> Option<Arc<Account>> {
    THREAD.with(Thread::share_account)
}

impl Thread {
    fn account(&self) -> Option<&Account> {
        // SAFETY: see the field.
        unsafe { self.account.get().as_ref() }
    }

    fn share_account(&self) -> Option<Arc<Account>> {
        let account = Some(self.account.get()).filter(|account| !account.is_null())?;
        // SAFETY: the pointer is that of a live `Arc`.
        unsafe {
            Arc::increment_strong_count(account);
            Some(Arc::from_raw(account))
        }
    }

    fn report(&self) {
        charge(self.account(), self.unreported.take());
    }

    /// Notes a change in small blocks, and says whether a report is due.
    #[inline]
    fn note(&self, bytes: isize) -> bool {
        self.unreported.set(self.unreported.get() + bytes);
        self.moved.set(self.moved.get() + bytes.unsigned_abs());
        self.moved.get() > REPORT_BYTES
    }

    #[cold]
    fn report_now(&self) {
        self.moved.set(0);
        self.report();
        let _ = LAST_REPORT.try_with(|_| ());
    }

    #[inline]
    fn may_take_small(&self, bytes: usize) -> bool {
        if self.note(bytes as isize) {
            self.report_now();
            if !self.may_take(0, SMALL_MARGIN_BYTES) {
                self.note(-(bytes as isize));
                return false;
            }
        }
        true
    }

    #[inline]
    fn give_small_back(&self, bytes: usize) {
        // The count of moved bytes is left for the next allocation to meet, since only that can be refused.
        if self.note(-(bytes as isize)) && self.unreported.get().unsigned_abs() > REPORT_BYTES {
            self.report();
            let _ = LAST_REPORT.try_with(|_| ());
        }
    }

    fn may_take(&self, bytes: usize, margin: usize) -> bool {
        // A second panic would abort the process.
        let Some(account) = self.account().filter(|_| !std::thread::panicking()) else { return true };
        if account.has_ended() {
            let since = self.ended_at.get().unwrap_or_else(Instant::now);
            self.ended_at.set(Some(since));
            if since.elapsed() > LINGER_TIME_MAX {
                return false;
            }
        }
        let has_room = account.has_room_for(bytes, pressure(bytes, margin));
        account.was_refused.fetch_or(!has_room, Relaxed);
        has_room
    }
}

fn charge(account: Option<&Account>, bytes: isize) {
    if bytes != 0 {
        HELD.fetch_add(bytes, Relaxed);
        account.inspect(|account| _ = account.held.fetch_add(bytes, Relaxed));
    }
}

/// A large block's layout, with room for its owner.
fn with_owner(layout: Layout) -> Option<Layout> {
    Layout::from_size_align(layout.size().checked_add(size_of::<Owner>())?, layout.align()).ok()
}

/// Charges a new large block to the thread's account.
///
/// SAFETY: `block` is null, or has room for an owner after `size` bytes.
unsafe fn adopt(block: *mut u8, size: usize) -> *mut u8 {
    if !block.is_null() {
        let account = current();
        charge(account.as_deref(), size as isize);
        unsafe { block.add(size).cast::<Owner>().write_unaligned(account.map_or(ptr::null(), Arc::into_raw)) };
    }
    block
}

/// SAFETY: `adopt` was given the block, with this size.
unsafe fn owner_of(block: *mut u8, size: usize) -> Owner {
    unsafe { block.add(size).cast::<Owner>().read_unaligned() }
}

/// SAFETY: `owner` is that of a block which is gone, and is released only once.
unsafe fn release(owner: Owner, size: usize) {
    let account = (!owner.is_null()).then(|| unsafe { Arc::from_raw(owner) });
    charge(account.as_deref(), -(size as isize));
}

/// Another allocator, with accounts.
pub struct Metered<A>(pub A);

impl<A> Metered<A> {
    #[inline]
    fn take(layout: Layout, allocate: impl FnOnce(Layout) -> *mut u8) -> *mut u8 {
        let size = layout.size();
        if size < LARGE_BYTES_MIN {
            return if THREAD.with(|thread| thread.may_take_small(size)) { allocate(layout) } else { ptr::null_mut() };
        }
        match with_owner(layout).filter(|_| THREAD.with(|thread| thread.may_take(size, 0))) {
            // SAFETY: the layout has the room.
            Some(layout) => unsafe { adopt(allocate(layout), size) },
            None => ptr::null_mut(),
        }
    }
}

// SAFETY: each block comes from `A`, and goes back with the layout that it was made with. A size alone decides whether that
// layout has room for an owner. Nothing here unwinds: a refusal is a null pointer.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Metered<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::take(layout, |layout| unsafe { self.0.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        Self::take(layout, |layout| unsafe { self.0.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let size = layout.size();
        if size < LARGE_BYTES_MIN {
            THREAD.with(|thread| thread.give_small_back(size));
            return unsafe { self.0.dealloc(block, layout) };
        }
        unsafe {
            release(owner_of(block, size), size);
            self.0.dealloc(block, with_owner(layout).unwrap_or(layout));
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller promises that this is a valid layout.
        let (size, new_layout) =
            (layout.size(), unsafe { Layout::from_size_align_unchecked(new_size, layout.align()) });
        // While a block is moved it is there twice, so the new one is charged first.
        match (size < LARGE_BYTES_MIN, new_size < LARGE_BYTES_MIN) {
            (true, true) => Self::take(new_layout, |_| {
                THREAD.with(|thread| thread.give_small_back(size));
                unsafe { self.0.realloc(block, layout, new_size) }
            }),
            (false, false) => Self::take(new_layout, |new| unsafe {
                let owner = owner_of(block, size);
                let moved = self.0.realloc(block, with_owner(layout).unwrap_or(layout), new.size());
                if !moved.is_null() {
                    release(owner, size);
                }
                moved
            }),
            _ => unsafe {
                let moved = self.alloc(new_layout);
                if !moved.is_null() {
                    ptr::copy_nonoverlapping(block, moved, size.min(new_size));
                    self.dealloc(block, layout);
                }
                moved
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use std::alloc::System;
    use std::hint::black_box;
    use std::thread;

    use super::*;
    use crate::{carry, unmetered};

    #[global_allocator]
    static ALLOCATOR: Metered<System> = Metered(System);

    const MIB: usize = 1 << 20;

    fn block(bytes: usize) -> Vec<u8> {
        limit_process(1024 * MIB);
        black_box(Vec::with_capacity(bytes))
    }

    #[test]
    fn a_large_block_goes_back_to_its_account_from_any_thread() {
        let account = Account::new(MIB, None);
        let mut kept = account.run(|| block(MIB));
        assert_eq!(account.bytes(), MIB);
        account.run(|| kept.reserve_exact(3 * MIB));
        assert_eq!(account.bytes(), 3 * MIB);
        thread::spawn(move || drop(kept)).join().unwrap();
        assert_eq!(account.bytes(), 0);
    }

    #[test]
    fn values_survive_growing_past_the_large_size_and_back() {
        let mut numbers = Vec::new();
        (0..100_000_u32).for_each(|number| numbers.push(black_box(number)));
        numbers.truncate(10);
        numbers.shrink_to_fit();
        assert!(numbers.into_iter().eq(0..10));
    }

    #[test]
    fn work_is_stopped_at_its_limit_by_one_block_or_by_many() {
        assert_eq!(Account::within(2 * MIB, || block(MIB).capacity()), Some(MIB));
        assert!(Account::within(2 * MIB, || block(3 * MIB)).is_none());
        assert!(Account::within(2 * MIB, || [(); 4000].map(|()| block(1000)).len()).is_none());
        assert!(Account::within(2 * MIB, || unmetered(|| block(3 * MIB))).is_some());
        assert!(Account::within(2 * MIB, || thread::spawn(carry(|| block(3 * MIB))).join().is_ok()).is_none());
    }

    #[test]
    fn a_statement_borrows_only_while_the_process_has_room() {
        assert!(Account::new(MIB, None).attempt(|| block(100 * MIB)).is_some());
        assert!(Account::new(MIB, None).attempt(|| block(1200 * MIB)).is_none());
        assert!(Account::new(usize::MAX, None).attempt(|| block(2000 * MIB)).is_none());
    }

    #[test]
    fn work_that_never_yields_is_unwound_once_it_has_ended() {
        let account = Account::new(MIB, Some(Instant::now()));
        let forever = || account.run(|| std::iter::repeat_with(|| block(100)).for_each(drop));
        assert!(thread::scope(|scope| scope.spawn(forever).join()).is_err());
        assert!(!account.was_refused());
    }
}
