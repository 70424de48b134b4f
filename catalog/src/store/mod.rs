//! One open data folder.

mod background;
mod backup;
mod commit;
mod freshness;
mod iceberg_tables;
mod query_memory;
mod removal;
mod upkeep;
mod verify;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use arrow::datatypes::Schema;
use datafusion::catalog::TableProvider;
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use futures::stream::BoxStream;
use object_store::local::LocalFileSystem;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use commit::Submitted;
pub use freshness::TableStatus;
use query_memory::QueryMemory;
pub use upkeep::Tidied;
pub use verify::Verdict;

use crate::folder::{Folder, IMPORT_FOLDER, create_folder};
use crate::log::{Database, Live, Log, RESERVE_MICROS, Record, Timeline};
use crate::register::{Footers, Register, RegisterScan, Workshop};
use crate::scan::WAREHOUSE_URL;
use crate::state::{Batches, PaimonTable, Shared, SortKey, StateScan, sort};
use crate::{
    ADMIN, ADMIN_TOKEN_FILE, Appender, Clock, CommitEntry, CommitId, Delivery, Error, ErrorKind, Feed, Head, History,
    HistoryId, Limits, Principal, Result, SkippedEvent, Source, StateTable, Table, TableId, TableKind, TableName,
    Timestamp, TokenHash, new_token,
};

pub struct StoreOptions {
    pub folder: PathBuf,
    pub limits: Limits,
    pub clock: Arc<dyn Clock>,
    /// For a new folder. Without it, a random token is made.
    pub admin_token: Option<String>,
    pub usage: Usage,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Serve,
    /// Commits may be backdated.
    Import,
    /// Nothing is published, compacted or removed, so that what is looked at stays as it was found.
    Inspect,
}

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
    /// Opens or creates the folder. State tables stay unreadable until `start`.
    pub async fn open(options: StoreOptions) -> Result<Arc<Self>> {
        let StoreOptions { folder, limits, clock, admin_token, usage } = options;
        let is_import = usage == Usage::Import;
        let folder = Arc::new(Folder::open(&folder)?);
        crate::backup::check_is_whole(folder.root())?;
        if !is_import && folder.root().join(IMPORT_FOLDER).exists() {
            let message = format!(
                "An import into {} did not finish. Run it again, or remove the folder.",
                folder.root().display()
            );
            return Err(Error::new(ErrorKind::Precondition, message));
        }
        let database = Database::open(&folder, || {
            let token = admin_token.map_or_else(new_token, Ok)?;
            folder.write_admin_token(&token)?;
            Ok(TokenHash::of(&token))
        });
        let database = Arc::new(database.await?);
        folder.inventory.restore(database.inventory().await?);
        let live = Arc::new(load(&folder, &database).await?);

        // The last run may have reserved a little time ahead. Waiting it out keeps commit times
        // true to the clock. If the clock has stepped further back, they run ahead of it instead.
        let reserved = database.head().await?.1;
        if let ahead @ 1..=RESERVE_MICROS = reserved.0.saturating_sub(clock.now().0) {
            tokio::time::sleep(Duration::from_micros(ahead.unsigned_abs())).await;
        }
        let log =
            Log::start(database.clone(), (live.clone(), folder.inventory.clone()), clock.clone(), is_import).await?;
        let (stop, runtime) = (CancellationToken::new(), query_runtime(&folder, &limits)?);
        let definitions = live.head().definitions;
        let versions = definitions.every_table().flat_map(|table| definitions.versions(table.id));
        let last_table_id = versions.map(|(_, table)| table.history().map_or(table.id.0, |id| id.0)).max().unwrap_or(0);
        Ok(Arc::new(Self {
            state: Arc::new(Shared::new(
                folder.clone(),
                limits.clone(),
                log.clone(),
                live.timeline.clone(),
                stop.clone(),
            )),
            shop: Workshop { folder: folder.clone(), limits: limits.clone(), log: log.clone() },
            past: Arc::default(),
            footers: Arc::new(Footers::new(limits.footer_cache_bytes)),
            erased_through: AtomicI64::new(database.erased_through().await?.0),
            paimon_tables: Mutex::default(),
            watches: freshness::Watches::default(),
            agent_memory: Arc::new(QueryMemory::new(limits.agents.query_memory, Some(runtime.memory_pool.clone()))),
            runtime,
            last_table_id: AtomicI64::new(last_table_id.max(0)),
            read_ids_end: AtomicI64::new(database.read_ids_end().await?),
            latest_now: AtomicI64::new(reserved.0),
            tail_is_large: Notify::new(),
            tasks: TaskTracker::new(),
            folder,
            limits,
            clock,
            usage,
            database,
            live,
            log,
            stop,
        }))
    }

    /// Opens the history of every definition that a state table has had, and starts the background
    /// work. Each comes with its commit, in their order.
    pub async fn start(self: &Arc<Self>, states: Vec<(CommitId, Arc<Table>, Vec<Feed>)>) -> Result<()> {
        let definitions = self.head().definitions;
        for (since, table, feeds) in states {
            let Some(id) = table.history() else { continue };
            let (state, checkpoint) = (self.state_table(table.id)?, self.database.checkpoint(id).await?);
            let stored = (checkpoint.as_deref(), definitions.removals(&table));
            state.add(since, Arc::new(History::open(table, feeds, self.state.clone(), stored)?));
        }
        if self.usage != Usage::Inspect {
            self.folder.sweep(false)?;
            if self.erased_through() < definitions.last_erasure() {
                // A backup keeps a file for as long as the catalog lists it, and the crash may have come in between.
                self.folder.forget_missing()?;
            }
            self.settle_in().await;
            background::start(self);
        }
        Ok(())
    }

    /// Queries do not read the metadata for other engines, so a failure here does not keep the server from starting.
    async fn settle_in(&self) {
        let registers: Vec<_> = self.live.registers.read().values().cloned().collect();
        for register in registers {
            let settle = async {
                let has_moved = register.settle_in(|| self.head_and_time(), &self.shop).await?;
                if has_moved && !self.head().definitions.tags_of(register.id).is_empty() {
                    self.publish(&*register.definition(0)?).await?;
                }
                Ok::<_, Error>(())
            };
            settle.await.unwrap_or_else(|error| tracing::error!("{error}"));
        }
    }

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
        self.log.stop().await.and(self.folder.unlock())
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
        self.head().definitions.access().authenticate(token, self.now())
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

    /// Fails while the log cannot take a commit.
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

/// Reads back the definitions and the tails. The work does not grow with the number of commits.
async fn load(folder: &Folder, database: &Arc<Database>) -> Result<Live> {
    let definitions = Arc::new(database.definitions().await?);
    let timeline = Arc::new(Timeline::load(database.clone()).await?);
    let (commit, time) = timeline.last();

    let all_files = database.register_files(folder).await?;

    let mut files = HashMap::<_, Vec<_>>::new();
    all_files.into_iter().for_each(|(table, file)| files.entry(table).or_default().push(file));

    let id_runs = database.id_runs(folder).await?;

    let mut registers = BTreeMap::new();
    for table in definitions.every_table().filter(|table| table.is_register()) {
        let (last, mut versions) =
            (database.last_commit(table.id, commit).await?.unwrap_or_default(), definitions.versions(table.id));
        let register = Register::new(versions.next().map_or(table, |(_, first)| first).clone(), last);
        versions.for_each(|(since, later)| register.alter(later.clone(), since));
        register.set_horizon(definitions.horizon(table));
        let own_runs = id_runs.iter().filter(|(owner, ..)| *owner == table.id);
        register.ids.write().runs = own_runs.map(|(_, last, run)| (*last, run.clone())).collect();
        register.restore(
            database.publication(table.id).await?,
            files.remove(&table.id).unwrap_or_default(),
            database.tail(table.id).await?,
        )?;
        registers.insert(table.id, Arc::new(register));
    }
    let states = definitions.every_table().filter(|table| table.history().is_some());
    let states: BTreeMap<_, _> = states.map(|table| (table.id, Arc::default())).collect();
    let head = watch::Sender::new(Head { commit, time, definitions });
    Ok(Live { head, timeline, registers: registers.into(), states: states.into() })
}

/// Memory, spill files and file access for queries, which can reach the warehouse and nothing else.
fn query_runtime(folder: &Folder, limits: &Limits) -> Result<Arc<RuntimeEnv>> {
    let pool = QueryMemory::new(limits.query_memory_bytes, None);
    let runtime = RuntimeEnvBuilder::new()
        .with_memory_pool(Arc::new(pool))
        .with_temp_file_path(folder.clean_spill()?)
        .with_metadata_cache_limit(limits.footer_cache_bytes)
        .build_arc()?;
    create_folder(folder.warehouse())?;
    let warehouse = LocalFileSystem::new_with_prefix(folder.warehouse());
    let warehouse = warehouse.map_err(|cause| Error::file(folder.warehouse(), cause))?;
    runtime.deregister_object_store(ObjectStoreUrl::local_filesystem().as_ref())?;
    runtime.register_object_store(ObjectStoreUrl::parse(WAREHOUSE_URL)?.as_ref(), Arc::new(warehouse));
    Ok(runtime)
}
