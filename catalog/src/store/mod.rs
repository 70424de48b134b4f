//! One open data folder.

mod background;
mod backup;
pub mod commit;
mod freshness;
mod iceberg_tables;
pub mod open;
mod removal;
pub mod replica;
mod sharing;
pub mod upkeep;
pub mod verify;

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrow::datatypes::Schema;
use datafusion::catalog::TableProvider;
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::commit::live::Live;
use crate::commit::requests::Log;
use crate::disk::{ADMIN_TOKEN_FILE, Folder};
use crate::log::open::Database;
use crate::log::{CommitEntry, Head, Record, SkippedEvent};
use crate::model::clock::{Clock, Timestamp};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, HistoryId, TableId};
use crate::model::limits::Limits;
use crate::model::rights::{ADMIN, Principal};
use crate::model::table::{Table, TableKind, TableName};
use crate::model::token::TokenHash;
use crate::register::append::Appender;
use crate::register::publish::Workshop;
use crate::scan::memory::QueryMemory;
use crate::scan::register::RegisterScan;
use crate::scan::register::file::Footers;
use crate::scan::state::StateScan;
use crate::scan::subscription::Delivery;
use crate::state::history::feed::Feed;
use crate::state::history::source::Source;
use crate::state::history::spill::sort;
use crate::state::history::table::StateTable;
use crate::state::history::{History, Shared};
use crate::state::paimon::PaimonTable;
use crate::state::runs::sorted::{Batches, SortKey};
use open::Usage;

pub struct Store {
    folder: Arc<Folder>,
    limits: Limits,
    clock: Arc<dyn Clock>,
    usage: Usage,
    database: Arc<Database>,
    live: Arc<Live>,
    log: Log,
    shop: Workshop,
    /// Held alone by an erasure or a retirement until it commits, and shared by those who need the past to stand still.
    past: Arc<tokio::sync::RwLock<()>>,
    erased_through: AtomicI64,
    state: Arc<Shared>,
    paimon_tables: Mutex<HashMap<TableName, Arc<PaimonTable>>>,
    watches: freshness::Watches,
    footers: Arc<Footers>,
    runtime: Arc<RuntimeEnv>,
    agent_memory: Arc<dyn MemoryPool>,
    last_table_id: AtomicI64,
    read_ids_end: AtomicI64,
    /// The latest time that `now` has given.
    latest_now: AtomicI64,
    tail_is_large: Notify,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Store {
    /// Publishes every table, stores every history, and frees the folder.
    pub async fn shut_down(&self) -> Result<()> {
        self.stop_tasks().await;
        let mut outcome = Ok(());
        for table in self.head().definitions.every_table().cloned().collect::<Vec<_>>() {
            outcome = outcome.and(self.publish(&table).await.map(drop));
        }
        for history in self.live.all_histories() {
            outcome = outcome.and(history.store().await);
        }
        if self.folder.inventory.has_unstored() {
            outcome = outcome.and(self.log.record(Record::Tidy).await);
        }
        outcome.and(self.close().await)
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

    /// `None` if the token is nobody's.
    pub fn authenticate(&self, token: TokenHash) -> Option<Result<Arc<Principal>>> {
        let found = self.head().definitions.access().authenticate(token, self.now());
        match (self.log.following(), &found) {
            (Some(following), Some(Ok(principal))) if principal.is_agent() => {
                Some(Err(following.refusal(ErrorKind::Denied, ", which cannot record an agent's reads")))
            }
            _ => found,
        }
    }

    pub fn admin(&self) -> Result<Arc<Principal>> {
        self.head().definitions.access().named(ADMIN).cloned()
    }

    /// Fails if a principal has lost a right or a token since it was looked up.
    pub fn check_unrestricted(&self, principal: &Principal) -> Result<()> {
        self.head().definitions.access().check_unrestricted(principal, self.now())
    }

    pub fn write_admin_token_file(&self, token: &str) -> Result<()> {
        self.folder.write_admin_token(token)
    }

    /// The same, unless the folder's owner has removed the file. The token must reach its client even if this fails.
    pub fn update_admin_token_file(&self, token: &str) {
        if self.folder().join(ADMIN_TOKEN_FILE).exists() {
            self.write_admin_token_file(token).unwrap_or_else(|error| tracing::error!("{error}"));
        }
    }

    /// Fails while the log cannot take a commit, or a replica cannot follow it.
    pub async fn check_health(&self) -> Result<()> {
        self.log.settle().await
    }

    fn head_and_time(&self) -> (Head, Timestamp) {
        (self.head(), self.now())
    }

    pub fn head(&self) -> Head {
        self.live.head()
    }

    /// The clock's time, held back from running backwards or falling behind the newest commit.
    pub fn now(&self) -> Timestamp {
        let now = self.clock.now().max(self.live.head.borrow().time).0;
        Timestamp(self.latest_now.fetch_max(now, Ordering::Relaxed).max(now))
    }

    /// The last commit at or before `time`, or commit 0. The answer never changes, so `time`
    /// must not be after `now`: commits would have to be stamped later still.
    pub async fn commit_at(&self, time: Timestamp) -> Result<CommitId> {
        if time > self.live.head.borrow().time {
            self.log.close_time(time).await?;
        }
        let commit = self.commits_at(&[time.0]).await?.pop().unwrap_or_default();
        // Taking the head waits for the writer to finish showing that commit.
        Ok(commit.min(self.head().commit))
    }

    /// For each time, the last commit so far at or before it, or commit 0.
    pub async fn commits_at(&self, times: &[i64]) -> Result<Vec<CommitId>> {
        self.live.timeline.commits_at(times).await
    }

    pub async fn time_of(&self, commit: CommitId) -> Result<Timestamp> {
        self.live.timeline.time_of(commit).await
    }

    pub async fn commits(&self, first: CommitId, last: CommitId) -> Result<Vec<CommitEntry>> {
        self.database.commits(first, last).await
    }

    /// Up to `count` skipped events that follow `after`, of the histories as far as they have got.
    pub async fn skipped(&self, after: Option<&SkippedEvent>, count: i64) -> Result<Vec<SkippedEvent>> {
        self.database.skipped(after, count).await
    }

    pub async fn skipped_counts(&self) -> Result<HashMap<HistoryId, i64>> {
        self.database.skipped_counts().await
    }

    /// Ids that no read has had, even before a crash.
    pub async fn reserve_read_ids(&self, count: i64) -> Result<Range<i64>> {
        let start = self.read_ids_end.fetch_add(count, Ordering::Relaxed);
        self.log.record(Record::ReadIds(start + count)).await.map(|()| start..start + count)
    }

    pub fn new_table_id(&self) -> TableId {
        TableId(self.last_table_id.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// Starts collecting rows for a register. `first_seq` is how many the commit has already.
    pub fn appender(&self, table: Arc<Table>, first_seq: i64) -> Appender {
        let known = (self.live.register(table.id).ok(), self.head().commit);
        Appender::new((self.folder.clone(), &self.limits), table, known, first_seq)
    }

    /// Builds a new state table's history from all events up to `through`, for a commit to adopt.
    pub async fn backfill(&self, table: Arc<Table>, feeds: Vec<Feed>, through: CommitId) -> Result<Arc<History>> {
        let removals = self.head().definitions.removals(&table);
        let history = Arc::new(History::open(table, feeds, self.state.clone(), (None, removals))?);
        history.reach(through).await.map(|()| history)
    }

    /// The same for a definition that is only proposed.
    pub async fn try_out(&self, table: Arc<Table>, feeds: Vec<Feed>, through: CommitId) -> Result<Arc<History>> {
        let history = Arc::new(History::trial(table, feeds, self.state.clone())?);
        history.reach(through).await.map(|()| history)
    }

    /// The history of each definition of a state table, oldest first.
    pub fn histories(&self, table: TableId) -> Result<Vec<Arc<History>>> {
        Ok(self.state_table(table)?.generations().iter().map(|(_, history)| history.clone()).collect())
    }

    /// A stable sort by one column, on disk if need be. It blocks.
    pub fn sort(&self, batches: Batches, schema: &Schema, column: usize) -> Result<Batches> {
        sort(batches, SortKey::new(schema, vec![column])?, &self.state, &self.stop)
    }

    pub fn state_table(&self, table: TableId) -> Result<Arc<StateTable>> {
        let state = self.live.states.read().get(&table).cloned();
        state.ok_or_else(|| Error::internal(format!("There is no state table with id {}.", table.0)))
    }

    /// A register or a state table as it was at a visible commit.
    pub fn provider(&self, table: &Arc<Table>, at: CommitId) -> Result<Arc<dyn TableProvider>> {
        Ok(match table.kind {
            TableKind::Register { .. } => {
                Arc::new(RegisterScan::new(self.live.register(table.id)?, table.clone(), at, self.footers.clone()))
            }
            _ => Arc::new(StateScan::new(self.state_table(table.id)?.history_at(at)?, at)),
        })
    }

    pub fn events(&self, register: &Arc<Table>) -> Result<Source> {
        Ok(Source::events(self.live.register(register.id)?, register.clone()))
    }

    /// The changes of a register or a state table, in the columns of the given definition.
    pub fn changes(&self, table: &Arc<Table>) -> Result<Source> {
        Ok(match table.kind {
            TableKind::Register { .. } => Source::inserts(self.live.register(table.id)?, table.clone()),
            _ => Source::changes(table.clone(), self.state_table(table.id)?, self.state.clone()),
        })
    }

    /// The feed's rows in the commits after `after`, as they happen, until `last`.
    pub fn subscribe(&self, feed: Feed, after: CommitId, last: CommitId) -> BoxStream<'static, Result<Delivery>> {
        feed.subscribe(self.live.head.subscribe(), self.limits.clone(), (after, last))
    }
}
