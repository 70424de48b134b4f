//! One open data folder.

mod background;
mod query_memory;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use datafusion::catalog::TableProvider;

use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use object_store::local::LocalFileSystem;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::folder::{Folder, HISTORY, STAGING, create_folder};
use crate::log::{Database, Live, Log, RESERVE_MICROS, Timeline};
use crate::register::{Register, RegisterScan, decode_inline};
use crate::scan::WAREHOUSE_URL;
use crate::state::{Shared, StateScan};
use crate::{
    Appender, Clock, Commit, CommitEntry, CommitId, Definitions, Error, ErrorKind, Feed, Head, History, Limits,
    Published, Result, SkippedEvent, Table, TableId, TableKind, Timestamp, TokenHash, new_token,
};

pub struct StoreOptions {
    pub folder: PathBuf,
    pub limits: Limits,
    pub clock: Arc<dyn Clock>,
    /// For a new folder. Without it, a random token is made.
    pub admin_token: Option<String>,
}

/// The part of a row of `system.tables` that is not in the definition.
#[derive(Default)]
pub struct TableStatus {
    pub last_commit: Option<CommitId>,
    pub published_commit: Option<CommitId>,
    pub location: Option<String>,
}

pub struct Store {
    folder: Arc<Folder>,
    limits: Limits,
    clock: Arc<dyn Clock>,
    database: Arc<Database>,
    live: Arc<Live>,
    log: Log,
    state: Arc<Shared>,
    runtime: Arc<RuntimeEnv>,
    admin_token: TokenHash,
    last_table_id: AtomicI64,
    /// The latest time that `now` has given.
    latest_now: AtomicI64,
    tail_is_large: Notify,
    stop: CancellationToken,
    tasks: TaskTracker,
}

impl Store {
    /// Opens or creates the folder. State tables stay unreadable until `start`.
    pub async fn open(options: StoreOptions) -> Result<Arc<Self>> {
        let StoreOptions { folder, limits, clock, admin_token } = options;
        let folder = Arc::new(Folder::open(&folder)?);
        let database = Database::open(&folder, || {
            let token = admin_token.map_or_else(new_token, Ok)?;
            folder.write_admin_token(&token)?;
            Ok(TokenHash::of(&token))
        });
        let database = Arc::new(database.await?);
        let live = Arc::new(load(&folder, &database).await?);

        // The last run may have reserved a little time ahead. Waiting it out keeps commit times
        // true to the clock. If the clock has stepped further back, they run ahead of it instead.
        let reserved = database.head().await?.1;
        if let ahead @ 1..=RESERVE_MICROS = reserved.0.saturating_sub(clock.now().0) {
            tokio::time::sleep(Duration::from_micros(ahead.unsigned_abs())).await;
        }
        let log = Log::start(database.clone(), live.clone(), clock.clone()).await?;
        let stop = CancellationToken::new();
        let last_table_id = live.head().definitions.every_table().last().map_or(0, |table| table.id.0);
        Ok(Arc::new(Self {
            state: Arc::new(Shared::new(folder.clone(), limits.clone(), log.clone(), stop.clone())),
            runtime: query_runtime(&folder, &limits)?,
            admin_token: database.admin_token().await?,
            last_table_id: AtomicI64::new(last_table_id),
            latest_now: AtomicI64::new(reserved.0),
            tail_is_large: Notify::new(),
            tasks: TaskTracker::new(),
            folder,
            limits,
            clock,
            database,
            live,
            log,
            stop,
        }))
    }

    /// Opens the history of every state table, dropped ones too, and starts the background work.
    pub async fn start(self: &Arc<Self>, feeds: Vec<(Arc<Table>, Vec<Feed>)>) -> Result<()> {
        let mut files = HashSet::new();
        for (table, feeds) in feeds {
            let (id, checkpoint) = (table.id, self.database.checkpoint(table.id).await?);
            let history = self.open_history(table, feeds, checkpoint.as_deref())?;
            history.mark_committed();
            files.extend(history.file_paths());
            self.live.histories.write().insert(id, history);
        }
        self.folder.sweep(HISTORY, &files)?;
        background::start(self);
        Ok(())
    }

    /// Publishes every tail, stores every history, and frees the folder.
    pub async fn shut_down(&self) -> Result<()> {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        let mut outcome = Ok(());
        for register in self.live.all_registers() {
            outcome = outcome.and(self.publish_register(&register).await.map(drop));
        }
        for history in self.live.all_histories() {
            outcome = outcome.and(history.store().await);
        }
        // The writer closes last, and so folds SQLite's log into the catalog file.
        self.database.close().await;
        outcome.and(self.log.stop().await).and(self.folder.unlock())
    }

    pub fn folder(&self) -> &Path {
        self.folder.root()
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn runtime(&self) -> &Arc<RuntimeEnv> {
        &self.runtime
    }

    /// The name of the principal that a token belongs to.
    pub fn principal(&self, token: TokenHash) -> Option<&'static str> {
        (token == self.admin_token).then_some("admin")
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

    pub fn new_table_id(&self) -> TableId {
        TableId(self.last_table_id.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// Starts collecting rows for a register. `first_seq` is how many the commit has already.
    pub fn appender(&self, table: Arc<Table>, first_seq: i64) -> Appender {
        Appender::new(self.folder.clone(), &self.limits, table, first_seq)
    }

    /// Builds a new state table's history from all events up to `through`, for a commit to adopt.
    pub async fn backfill(&self, table: Arc<Table>, feeds: Vec<Feed>, through: CommitId) -> Result<Arc<History>> {
        let history = self.open_history(table, feeds, None)?;
        history.reach(through).await?;
        Ok(history)
    }

    fn open_history(&self, table: Arc<Table>, feeds: Vec<Feed>, checkpoint: Option<&str>) -> Result<Arc<History>> {
        let feeds = feeds.into_iter().map(|feed| self.live.register(feed.register).map(|register| (feed, register)));
        Ok(Arc::new(History::open(table, feeds.collect::<Result<_>>()?, self.state.clone(), checkpoint)?))
    }

    /// Returns once the commit is durable and visible. If the caller stops waiting, it may still
    /// happen.
    pub async fn commit(&self, commit: Commit) -> Result<CommitId> {
        self.make_room_in_tail().await?;
        self.log.commit(commit).await
    }

    pub fn history(&self, table: TableId) -> Result<Arc<History>> {
        let history = self.live.histories.read().get(&table).cloned();
        history.ok_or_else(|| Error::internal(format!("There is no state table with id {}.", table.0)))
    }

    /// A register or a state table as it was at a visible commit.
    pub fn provider(&self, table: &Table, at: CommitId) -> Result<Arc<dyn TableProvider>> {
        Ok(match table.kind {
            TableKind::Register { .. } => Arc::new(RegisterScan::new(self.live.register(table.id)?, at)),
            _ => Arc::new(StateScan::new(self.history(table.id)?, at)),
        })
    }

    /// Brings a table's files up to date with every commit so far.
    pub async fn publish(&self, table: &Table) -> Result<Published> {
        match table.kind {
            TableKind::Register { .. } => return self.publish_register(&*self.live.register(table.id)?).await,
            TableKind::State { .. } => {
                let history = self.history(table.id)?;
                history.reach(self.head().commit).await?;
                history.store().await?;
                history.compact_if_due().await?;
            }
            TableKind::View { .. } => {}
        }
        Ok(Published::default())
    }

    async fn publish_register(&self, register: &Register) -> Result<Published> {
        loop {
            match register.publish(|| (self.head().commit, self.now()), &self.folder, &self.limits, &self.log).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                outcome => {
                    return outcome.map_err(|error| error.context(format!("Cannot publish {}", register.table.name)));
                }
            }
        }
    }

    pub async fn status(&self, table: &Table, definitions: &Definitions, at: CommitId) -> Result<TableStatus> {
        let mut status = TableStatus::default();
        for source in definitions.lineage(table.id, at) {
            status.last_commit = status.last_commit.max(self.database.last_commit(source, at).await?);
        }
        if let Some((commit, path)) = self.live.register(table.id).ok().and_then(|register| register.publication()) {
            status.published_commit = Some(commit);
            status.location = Some(self.folder.warehouse().join(path).display().to_string());
        }
        Ok(status)
    }
}

/// Reads back the definitions and the tails. The work does not grow with the number of commits.
async fn load(folder: &Folder, database: &Arc<Database>) -> Result<Live> {
    let definitions = Arc::new(database.definitions().await?);
    let timeline = Timeline::load(database.clone()).await?;
    let (commit, time) = timeline.last();

    let all_files = database.register_files(folder).await?;
    folder.sweep(STAGING, &all_files.iter().map(|(_, data)| data.file.path.clone()).collect())?;
    let mut files = HashMap::<_, Vec<_>>::new();
    all_files.into_iter().for_each(|(table, file)| files.entry(table).or_default().push(file));

    let mut registers = std::collections::BTreeMap::new();
    for table in definitions.every_table().filter(|table| table.is_register()) {
        let register = Register::new(table.clone(), database.last_commit(table.id, commit).await?.unwrap_or_default());
        let inline = database.tail(table.id).await?.into_iter().map(|(commit, time, first_seq, ipc)| {
            Ok((decode_inline(table.id, first_seq, &ipc)?, CommitId(commit), Timestamp(time)))
        });
        register.restore(database.publication(table.id).await?, files.remove(&table.id).unwrap_or_default(), inline)?;
        registers.insert(table.id, Arc::new(register));
    }
    let head = watch::Sender::new(Head { commit, time, definitions });
    Ok(Live { head, timeline, registers: registers.into(), histories: Default::default() })
}

/// Memory, spill files and file access for queries, which can reach the warehouse and nothing else.
fn query_runtime(folder: &Folder, limits: &Limits) -> Result<Arc<RuntimeEnv>> {
    let pool = query_memory::QueryMemory::new(limits.query_memory_bytes);
    let runtime = RuntimeEnvBuilder::new()
        .with_memory_pool(Arc::new(pool))
        .with_temp_file_path(folder.spill()?)
        .with_metadata_cache_limit(limits.footer_cache_bytes)
        .build_arc()?;
    create_folder(folder.warehouse())?;
    let warehouse = LocalFileSystem::new_with_prefix(folder.warehouse());
    let warehouse = warehouse.map_err(|cause| Error::file(folder.warehouse(), cause))?;
    runtime.deregister_object_store(ObjectStoreUrl::local_filesystem().as_ref())?;
    runtime.register_object_store(ObjectStoreUrl::parse(WAREHOUSE_URL)?.as_ref(), Arc::new(warehouse));
    Ok(runtime)
}
