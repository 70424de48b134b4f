//! Work that no statement waits for: feeds, publishing, and joining history files.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::Store;
use crate::definitions::Head;
use crate::model::error::{Error, ErrorKind, Result};
use crate::register::Register;
use crate::state::history::History;

const TICK: Duration = Duration::from_millis(100);
/// While nothing is committed and no table is behind, the pause between two looks at the tables doubles up to this.
const REST_MAX: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// Feeds gather commits for this long, unless a read needs them sooner.
const FEED_PAUSE: Duration = Duration::from_millis(20);

pub(super) fn start(store: &Arc<Store>) {
    store.tasks.spawn(watch_tables(store.clone()));
    store.tasks.spawn(watch_clock(store.clone()));
    store.tasks.spawn(shorten_tails(store.clone()));
    store.tasks.spawn(super::upkeep::keep_up(store.clone()));
    if store.usage != super::open::Usage::Import {
        store.tasks.spawn(super::retention::retire_when_due(store.clone()));
    }
    if store.database.lease.is_some() {
        store.tasks.spawn(super::sharing::serve_replicas(store.clone()));
    }
    if store.folder.is_remote() {
        store.tasks.spawn(fetch_event_ids(store.clone()));
    }
}

impl Store {
    /// Waits, and says whether to go on.
    pub(super) async fn pause(&self, duration: Duration) -> bool {
        self.stop.run_until_cancelled(sleep(duration)).await.is_some()
    }

    pub(super) async fn back_off(&self, error: Error) {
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
                Box::pin(self.publishing().publish(&*register.definition(0)?)).await?;
            }
        }
        Ok(())
    }
}

/// With copies of these, commits go on while the warehouse is out of reach.
async fn fetch_event_ids(store: Arc<Store>) {
    loop {
        let registers: Vec<_> = store.live.registers.read().values().cloned().collect();
        let runs: Vec<_> = registers.iter().flat_map(|register| register.ids.read().runs.clone()).collect();
        let fetch = spawn_blocking(move || runs.iter().try_for_each(|(_, run)| run.file.check().map(drop)));
        let Some(Ok(Err(error))) = store.stop.run_until_cancelled(fetch).await else { return };
        store.back_off(error).await;
    }
}

async fn watch_clock(store: Arc<Store>) {
    let mut told = None;
    while store.usage != super::open::Usage::Import && store.pause(TICK).await {
        match (std::mem::replace(&mut told, store.clock_trouble()), told) {
            (before, Some(trouble)) if before != told => {
                tracing::error!("{trouble} The server's time is {}.", store.now())
            }
            (Some(_), None) => tracing::info!("the server's time agrees with the clock again"),
            _ => {}
        }
    }
}

async fn shorten_tails(store: Arc<Store>) {
    while store.stop.run_until_cancelled(store.tail_is_large.notified()).await.is_some() {
        if let Some(register) = store.largest_tail_above(store.limits.tail_bytes_max / 2)
            && let Err(error) = async { store.publishing().publish(&*register.definition(0)?).await }.await
        {
            store.back_off(error).await;
        }
    }
}

/// Gives each piece of work its own task, so that a slow table holds up no other.
async fn watch_tables(store: Arc<Store>) {
    let (mut adopted, mut heads, mut rest) = (HashSet::new(), store.live.head.subscribe(), Duration::ZERO);
    loop {
        heads.mark_unchanged();
        for history in store.live.all_histories() {
            if adopted.insert(history.id()) {
                store.tasks.spawn(follow(store.clone(), history.clone()));
                store.tasks.spawn(compact(store.clone(), Arc::downgrade(&history), history.changed.clone()));
            }
        }
        let head = store.head();
        // Every commit of an import is long past its freshness.
        for table in head
            .definitions
            .every_table()
            .filter(|_| store.usage != super::open::Usage::Import)
            .cloned()
            .collect::<Vec<_>>()
        {
            match store.publishing().due(&table, &head).await {
                Ok(Some(goal)) => drop(store.tasks.spawn(super::freshness::work(store.clone(), table, goal))),
                Ok(None) => {}
                Err(error) => store.back_off(error).await,
            }
        }
        rest = if store.watches.are_at_rest() { REST_MAX.min(rest * 2 + TICK) } else { Duration::ZERO };
        if !store.pause(TICK).await {
            return;
        }
        if let Some(Ok(_)) = store.stop.run_until_cancelled(timeout(rest, heads.changed())).await {
            rest = Duration::ZERO;
        }
    }
}

/// Merges new events, until the definition is replaced or dropped.
async fn follow(store: Arc<Store>, history: Arc<History>) {
    let mut heads = store.live.head.subscribe();
    // A backfill is stored at once: it is too much work to do again.
    let mut is_first = true;
    loop {
        let head = heads.borrow_and_update().clone();
        let end = head.definitions.end_of(history.table());
        let step = async {
            let (mut later, through) = (heads.clone(), head.definitions.worth_reaching(history.table(), head.commit));
            let is_needless = |new: &Head| new.definitions.worth_reaching(history.table(), new.commit) < through;
            tokio::select! {
                reached = history.reach(through) => reached?,
                () = later.wait_for(is_needless).map(drop) => {}
                () = store.stop.cancelled(), if history.table().materialized().is_some() => return Ok(()),
            }
            if is_first || end.is_some() { history.store_until(end).await } else { Ok(()) }
        };
        match step.await {
            Ok(()) if end.is_some() => return,
            Ok(()) => {
                is_first = false;
                store.stop.run_until_cancelled(heads.changed()).await;
            }
            // Only a read is worth another try, and `system.tables` tells of it.
            Err(error) if error.kind() == ErrorKind::Stalled && (end.is_some() || history.stall().is_some()) => return,
            Err(error) if error.kind() == ErrorKind::Stalled => {
                store.stop.run_until_cancelled(heads.changed()).await;
            }
            Err(error) => store.back_off(error.context(format!("Cannot feed {}", history.table().name))).await,
        }
        if !store.pause(FEED_PAUSE).await {
            return;
        }
    }
}

/// It holds the history only while it works, so that the files of a dropped one can go.
async fn compact(store: Arc<Store>, history: Weak<History>, changed: Arc<Notify>) {
    while store.pause(TICK).await
        && let Some(history) = history.upgrade().filter(|own| store.head().definitions.end_of(own.table()).is_none())
    {
        let outcome = history.compact_if_due().await;
        let outcome = outcome.map_err(move |error| error.context(format!("Cannot compact {}", history.table().name)));
        match outcome {
            Ok(()) => drop(store.stop.run_until_cancelled(changed.notified()).await),
            Err(error) => store.back_off(error).await,
        }
    }
}
