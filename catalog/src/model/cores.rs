//! Spreads blocking work over the cores. It is charged to the caller's account, and a panic reaches the caller.

use std::panic::resume_unwind;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, Builder, JoinHandle};

use datafusion::common::utils::get_available_parallelism;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::error::{Error, Result};

/// Shared by all callers, so that work within work starts no more threads.
static SPARE_CORES: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(get_available_parallelism() - 1));
const ITEMS_AHEAD: usize = 2;

fn for_another_thread<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    let (runtime, work) = (Handle::try_current().ok(), asofdb_meter::carry(work));
    move || {
        let _runtime = runtime.as_ref().map(Handle::enter);
        work()
    }
}

/// What `work` gives for each item, in their order.
pub(crate) fn on_all_cores<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> Result<T> + Sync) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let share = || {
        let places = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let done = places.map_while(|place| Some(work(items.get(place)?).map(|result| (place, result))));
        done.collect::<Result<Vec<_>>>().inspect_err(|_| next.store(items.len(), Ordering::Relaxed))
    };
    thread::scope(|scope| {
        let cores = (1..items.len()).map_while(|_| SPARE_CORES.try_acquire().ok());
        let start = |core| Builder::new().spawn_scoped(scope, for_another_thread(move || (share(), core).0)).ok();
        let helpers: Vec<_> = cores.filter_map(start).collect();
        let mut shares = vec![share()];
        shares.extend(helpers.into_iter().map(|helper| helper.join().unwrap_or_else(|panic| resume_unwind(panic))));
        let mut all = Vec::from_iter(shares.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten());
        all.sort_unstable_by_key(|(place, _)| *place);
        Ok(all.into_iter().map(|(_, result)| result).collect())
    })
}

/// Items that another thread works out a little before they are asked for.
pub(crate) struct Ahead<T>(Option<(Receiver<T>, JoinHandle<()>)>);

impl<T: Send + 'static> Ahead<T> {
    pub(crate) fn of(mut items: impl Iterator<Item = T> + Send + 'static) -> Result<Self> {
        let (sender, receiver) = sync_channel(ITEMS_AHEAD);
        let thread = Builder::new().spawn(for_another_thread(move || _ = items.try_for_each(|item| sender.send(item))));
        Ok(Self(Some((receiver, thread.map_err(|cause| Error::exhausted(format!("No thread starts: {cause}.")))?))))
    }
}

impl<T> Iterator for Ahead<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        let item = self.0.as_ref()?.0.recv().ok();
        if let Some((_, thread)) = self.0.take_if(|_| item.is_none()) {
            thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        }
        item
    }
}

impl<T> Drop for Ahead<T> {
    /// Waits, since the thread may hold files that are to go.
    fn drop(&mut self) {
        if let Some((receiver, thread)) = self.0.take() {
            drop(receiver);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn results_keep_their_order_and_no_failure_is_lost() {
        let numbers = Vec::from_iter(0..5000);
        assert_eq!(on_all_cores(&numbers, |number| Ok(*number)).unwrap(), numbers);
        assert!(
            on_all_cores(&numbers, |number| if *number == 4000 { Err(Error::stopping()) } else { Ok(()) }).is_err()
        );
        assert!(Ahead::of(0..5000).unwrap().eq(numbers));
        assert_eq!(Ahead::of(0..).unwrap().nth(3), Some(3));
        assert!(catch_unwind(|| Ahead::of((0..9).inspect(|number| assert!(*number < 5))).unwrap().count()).is_err());
    }
}
