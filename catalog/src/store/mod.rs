//! One open database. Each job has a handle of its own, such as `store.tables()` or `store.commits()`.

mod background;
mod backup;
pub mod commit;
pub mod conflicts;
mod exposure;
mod freshness;
mod iceberg_tables;
mod logins;
pub mod mending;
pub mod open;
mod removal;
mod repair;
pub mod replica;
mod retention;
mod sharing;
mod sources;
pub mod tables;
mod upgrade;
pub mod upkeep;
pub mod verify;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::backup::Backups;
use self::commit::Commits;
use self::freshness::Publishing;
use self::logins::Logins;
use self::removal::Removal;
use self::sharing::Sharing;
use self::sources::Sources;
use self::tables::Tables;
use self::upkeep::Upkeep;
use self::verify::Verifier;
use crate::commit::live::Live;
use crate::commit::requests::Log;
use crate::definitions::Head;
use crate::disk::Folder;
use crate::log::open::Database;
use crate::model::clock::{CLOCK_SLACK_MICROS, Clock, Timestamp};
use crate::model::error::{Error, Result, unless_stalled};
use crate::model::ids::CommitId;
use crate::model::ids::TableId;
use crate::model::limits::Limits;
use crate::model::rights::Principal;
use crate::model::table::TableName;
use crate::register::publish::RegisterContext;
use crate::scan::memory::QueryMemory;
use crate::scan::register::file::Footers;
use crate::state::exposed::ExposedTable;
use crate::state::history::StateContext;
use crate::state::paimon::PaimonTable;
use open::Usage;

/// One open database, as its writer or as a replica.
pub struct Store {
    folder: Arc<Folder>,
    limits: Limits,
    clock: Arc<dyn Clock>,
    usage: Usage,
    database: Arc<Database>,
    live: Arc<Live>,
    log: Log,
    register_context: RegisterContext,
    /// Held alone by an erasure or a retirement until it commits, and shared by those who need the past to stand still.
    past: Arc<tokio::sync::RwLock<()>>,
    erased_through: AtomicI64,
    backed_up_at: CommitId,
    state: Arc<StateContext>,
    paimon_tables: Mutex<HashMap<TableName, Arc<PaimonTable>>>,
    exposed_tables: Mutex<HashMap<TableId, Arc<ExposedTable>>>,
    watches: freshness::Watches,
    footers: Arc<Footers>,
    runtime: Arc<RuntimeEnv>,
    agent_memory: Arc<dyn MemoryPool>,
    stalled_memory: Arc<dyn MemoryPool>,
    last_table_id: AtomicI64,
    read_ids_end: AtomicI64,
    /// The latest time that `now` has given.
    latest_now: AtomicI64,
    tail_is_large: Notify,
    /// A register may have new files to join.
    published: Notify,
    stop: CancellationToken,
    tasks: TaskTracker,
    /// Holds the copy of an older catalog that is only inspected.
    scratch: Mutex<Option<TempDir>>,
}

impl Store {
    pub fn logins(&self) -> Logins<'_> {
        Logins { store: self }
    }

    pub fn commits(&self) -> Commits<'_> {
        Commits { store: self }
    }

    pub fn tables(&self) -> Tables<'_> {
        Tables { store: self }
    }

    pub fn publishing(&self) -> Publishing<'_> {
        Publishing { store: self }
    }

    pub fn upkeep(&self) -> Upkeep<'_> {
        Upkeep { store: self }
    }

    pub fn removal(&self) -> Removal<'_> {
        Removal { store: self }
    }

    pub fn sharing(&self) -> Sharing<'_> {
        Sharing { store: self }
    }

    pub fn sources(&self) -> Sources<'_> {
        Sources { store: self }
    }

    pub fn verifier(&self) -> Verifier<'_> {
        Verifier { store: self }
    }

    pub fn backups(&self) -> Backups<'_> {
        Backups { store: self }
    }

    /// Publishes every table, stores every history, and frees the folder.
    pub async fn shut_down(&self) -> Result<()> {
        self.stop_tasks().await;
        let mut outcome = Ok(());
        for table in self.head().definitions.every_table().cloned().collect::<Vec<_>>() {
            outcome = outcome.and(unless_stalled(self.publishing().publish(&table).await));
        }
        for history in self.live.all_histories() {
            outcome = outcome.and(history.store().await);
        }
        outcome.and(self.upkeep().settle_catalog().await).and(self.close().await)
    }

    /// Frees the folder, and publishes nothing.
    pub async fn close(&self) -> Result<()> {
        self.stop_tasks().await;
        // The writer closes last, and so folds SQLite's log into the catalog file.
        self.database.close().await;
        let stopped = self.log.stop().await;
        if let Some(lease) = &self.database.lease {
            lease.give_up().await;
        }
        self.scratch.lock().take();
        stopped.and(self.folder.unlock())
    }

    async fn stop_tasks(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub fn folder(&self) -> &Path {
        self.folder.root()
    }

    /// It is emptied at each start.
    pub fn spill_folder(&self) -> PathBuf {
        self.folder.spill()
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn runtime(&self) -> &Arc<RuntimeEnv> {
        &self.runtime
    }

    /// A pool for one query, within those that it shares with others.
    pub fn query_memory(&self, principal: &Principal) -> Arc<dyn MemoryPool> {
        let shared = if principal.is_agent() { &self.agent_memory } else { &self.runtime.memory_pool };
        Arc::new(QueryMemory::new(self.limits.of(principal).query_memory, Some(shared.clone())))
    }

    /// Counts what a subscription holds while its client does not read, until the reservation is dropped.
    pub fn hold_for_subscriber(&self, bytes: usize) -> Result<MemoryReservation> {
        let held = MemoryConsumer::new("A subscription").register(&self.stalled_memory);
        let message = "The client has stopped reading, and too many others have as well. Subscribe again after the last commit that came whole.";
        held.try_grow(bytes).map(|()| held).map_err(|_| Error::exhausted(message))
    }

    fn head_and_time(&self) -> (Head, Timestamp) {
        (self.head(), self.now())
    }

    pub fn head(&self) -> Head {
        self.live.head()
    }

    /// What is wrong with the time, as sentences.
    pub fn clock_trouble(&self) -> Option<&'static str> {
        if self.now().0 - self.clock.now().0 > CLOCK_SLACK_MICROS {
            Some("Commit times are ahead of the clock. If the clock is right, see \"A wrong clock\" in the manual.")
        } else if self.clock.ignored_micros() > 0 {
            Some(
                "The machine's clock has jumped ahead, and the server does not follow it. If the new time is right, restart the server.",
            )
        } else {
            None
        }
    }

    /// The clock's time, held back from running backwards or falling behind the newest commit.
    pub fn now(&self) -> Timestamp {
        let now = self.clock.now().max(self.live.head.borrow().time).0;
        Timestamp(self.latest_now.fetch_max(now, Ordering::Relaxed).max(now))
    }
}
