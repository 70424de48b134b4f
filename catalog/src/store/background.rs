//! Work that no statement waits for: feeds, publishing by freshness, and joining history files.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::Store;
use crate::register::Register;
use crate::{Error, History, Result};

const TICK: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// Feeds gather commits for this long, unless a read needs them sooner.
const FEED_PAUSE: Duration = Duration::from_millis(20);

pub(super) fn start(store: &Arc<Store>) {
    store.spawn(publish_when_due(store.clone()));
    store.spawn(adopt_histories(store.clone()));
}

impl Store {
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(work);
    }

    /// Waits, and says whether to go on.
    async fn pause(&self, duration: Duration) -> bool {
        self.stop.run_until_cancelled(sleep(duration)).await.is_some()
    }

    async fn back_off(&self, error: Error) {
        if !self.stop.is_cancelled() {
            tracing::error!("{error}");
            self.pause(RETRY_AFTER).await;
        }
    }

    /// The register with the largest tail, if all tails together are above `bytes`.
    fn largest_tail_above(&self, bytes: usize) -> Option<Arc<Register>> {
        let registers = self.live.registers.read();
        let total: usize = registers.values().map(|register| register.tail_bytes()).sum();
        registers.values().filter(|_| total > bytes).max_by_key(|register| register.tail_bytes()).cloned()
    }

    /// Writers that outrun publishing wait here, so that the tail stays within its limit.
    pub(super) async fn make_room_in_tail(&self) -> Result<()> {
        if self.largest_tail_above(self.limits.tail_bytes_max / 2).is_some() {
            self.tail_is_large.notify_one();
            if let Some(register) = self.largest_tail_above(self.limits.tail_bytes_max) {
                self.publish_register(&register).await?;
            }
        }
        Ok(())
    }
}

async fn publish_when_due(store: Arc<Store>) {
    loop {
        tokio::select! {
            () = store.stop.cancelled() => return,
            () = store.tail_is_large.notified() => {}
            () = sleep(TICK) => {}
        }
        let due = store.live.all_registers().into_iter().filter(|register| register.is_due());
        let mut failure = None;
        for register in due.chain(store.largest_tail_above(store.limits.tail_bytes_max / 2)).collect::<Vec<_>>() {
            failure = store.publish_register(&register).await.err().or(failure);
        }
        if let Some(error) = failure {
            store.back_off(error).await;
        }
    }
}

/// Gives each state table its own tasks, so that a slow one holds up no other.
async fn adopt_histories(store: Arc<Store>) {
    let mut adopted = HashSet::new();
    loop {
        for history in store.live.all_histories() {
            if adopted.insert(history.table().id) {
                store.spawn(follow(store.clone(), history.clone()));
                store.spawn(compact(store.clone(), history));
            }
        }
        if !store.pause(TICK).await {
            return;
        }
    }
}

/// Merges new events, and stores the history by the table's freshness.
async fn follow(store: Arc<Store>, history: Arc<History>) {
    let mut heads = store.live.head.subscribe();
    let store_after = history.table().freshness().map(|freshness| freshness.start_after()).unwrap_or_default();
    // A backfill is stored at once: it is too much work to do again.
    let mut store_at = Some(Instant::now());
    loop {
        let head = heads.borrow_and_update().clone();
        let dropped = head.definitions.dropped(history.table().id);
        let step = async {
            history.reach(dropped.unwrap_or(head.commit)).await?;
            if dropped.is_some() || store_at.is_some_and(|at| at <= Instant::now()) {
                history.store().await?;
                store_at = None;
            } else if history.has_unstored() {
                store_at = store_at.or(Instant::now().checked_add(store_after));
            }
            Ok(())
        };
        match step.await {
            Ok(()) if dropped.is_some() => return,
            Ok(()) => {
                tokio::select! {
                    () = store.stop.cancelled() => {}
                    _ = heads.changed() => {}
                    () = sleep_until(store_at.unwrap_or_else(Instant::now)), if store_at.is_some() => {}
                }
            }
            Err(error) => store.back_off(Error::context(error, format!("Cannot feed {}", history.table().name))).await,
        }
        if !store.pause(FEED_PAUSE).await {
            return;
        }
    }
}

async fn compact(store: Arc<Store>, history: Arc<History>) {
    while store.pause(TICK).await && store.head().definitions.dropped(history.table().id).is_none() {
        if let Err(error) = history.compact_if_due().await {
            store.back_off(error.context(format!("Cannot compact {}", history.table().name))).await;
        }
    }
}
