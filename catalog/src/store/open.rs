//! Opening a database: its folder, catalog and lease, and what is kept of it in memory.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{Store, background, freshness};
use crate::commit::following::Following;
use crate::commit::live::Live;
use crate::commit::requests::Log;
use crate::commit::writer::RESERVE_MICROS;
use crate::definitions::Head;
use crate::disk::{CATALOG_FILE, Folder, IMPORT_FOLDER};
use crate::log::open::Database;
use crate::log::placement::Placement;
use crate::log::timeline::Timeline;
use crate::model::clock::{Clock, Timestamp};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, HistoryId};
use crate::model::limits::Limits;
use crate::model::table::Table;
use crate::model::token::{TokenHash, new_token};
use crate::register::Register;
use crate::register::publish::RegisterContext;
use crate::scan::memory::{QueryMemory, query_runtime};
use crate::scan::register::file::Footers;
use crate::state::history::feed::Derivation;
use crate::state::history::{History, StateContext};

/// Where a database lies, and how to open it.
pub struct StoreOptions {
    pub folder: PathBuf,
    pub placement: Placement,
    pub limits: Limits,
    pub clock: Arc<dyn Clock>,
    /// For a new database. Without it, a random token is made.
    pub admin_token: Option<String>,
    pub usage: Usage,
}

/// What a database is opened for.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Serve,
    /// The same, once no other server holds the catalog's lease.
    Standby,
    /// It follows the catalog that another server writes.
    Replica,
    /// Commits may be backdated.
    Import,
    /// Nothing is published, compacted or removed, so that what is looked at stays as it was found.
    Inspect,
}

fn open_folder(StoreOptions { folder, placement, limits, usage, .. }: &StoreOptions) -> Result<Folder> {
    if matches!(usage, Usage::Standby | Usage::Replica)
        && (placement.catalog.is_none() || placement.warehouse.is_none())
    {
        return Err(Error::invalid("A standby or a replica needs the writer's --catalog and --warehouse."));
    }
    let folder = placement.open_folder(folder, limits, *usage == Usage::Replica)?;
    crate::backup::receive::check_is_whole(folder.root())?;
    if *usage != Usage::Import && folder.root().join(IMPORT_FOLDER).exists() {
        let message =
            format!("An import into {} did not finish. Run it again, or remove the folder.", folder.root().display());
        return Err(Error::new(ErrorKind::Precondition, message));
    }
    folder.check_catalog().map(|()| folder)
}

async fn open_catalog(folder: &Folder, options: &StoreOptions) -> Result<Database> {
    let (url, is_writer) = (options.placement.catalog.as_ref(), options.usage != Usage::Replica);
    let mut database = Database::at(folder, url);
    let first_admin = || {
        if !is_writer {
            return Err(Error::new(ErrorKind::Precondition, "The catalog is empty. Start the writer first."));
        }
        folder.check_is_new()?;
        let token = options.admin_token.clone().map_or_else(new_token, Ok)?;
        folder.write_admin_token(&token).map(|()| TokenHash::of(&token))
    };
    if let Err(error) = database.open(first_admin).await {
        let is_storage = error.kind() == ErrorKind::Unavailable;
        database = database.alone().filter(|_| is_storage).ok_or_else(|| error.clone())?;
        database.open(|| Err(error.clone())).await.map_err(|_| error.clone())?;
        tracing::error!(
            "{error}. If the disk is full, free some space. Until a restart, no other program can read the catalog."
        );
    }
    if !is_writer {
        database.check_is_up_to_date().await?;
    } else {
        // Before the lease too, so that a standby with the wrong warehouse fails now, and not when it is needed.
        if options.usage == Usage::Standby && database.is_placed().await? {
            database.check_placement(folder, false).await?;
        }
        // No erasure reaches the copies of one who waits. It has no inventory yet, so they all go.
        let drop_copies = || {
            let dropped = folder.load_cache().and(folder.clean_spill().map(drop));
            dropped.unwrap_or_else(|error| tracing::error!("{error}"));
        };
        let standby = (options.usage == Usage::Standby).then_some(drop_copies);
        database.take_lease(options.limits.lease_time, folder.seat().as_deref(), standby).await?;
        database.lease.iter().for_each(|lease| folder.share(lease.clone()));
    }
    let checked = async {
        if is_writer {
            // Again, since a standby may have waited for a newer writer.
            database.format_version().await?;
            folder.inventory.restore(database.inventory().await?);
        }
        database.check_placement(folder, is_writer).await?;
        if is_writer && options.usage != Usage::Inspect { database.migrate().await } else { Ok(()) }
    };
    let checked = checked.await;
    if let Some(lease) = database.lease.as_ref().filter(|_| checked.is_err()) {
        lease.give_up().await;
    }
    checked.and_then(|()| folder.note_catalog())?;
    folder.load_cache().map(|()| database)
}

impl Store {
    /// Opens or creates the database. State tables stay unreadable until `open_histories`, and a replica is empty until it follows.
    pub async fn open(options: StoreOptions) -> Result<Arc<Self>> {
        let folder = Arc::new(open_folder(&options)?);
        let mut database = open_catalog(&folder, &options).await?;
        let StoreOptions { limits, clock, usage, .. } = options;
        let (runtime, mut scratch) = (query_runtime(&folder, &limits)?, None);
        if usage == Usage::Inspect && database.upgrade_from().await?.is_some() {
            let copy = scratch.insert(folder.scratch_folder()?).path().join(CATALOG_FILE);
            database = database.into_migrated_copy(&copy).await?;
        }
        let database = Arc::new(database);
        let head = Head { commit: CommitId(0), time: Timestamp(0), definitions: database.first_definitions().await? };
        let timeline = Arc::new(Timeline::new(database.clone()));
        let live = Arc::new(Live {
            head: watch::Sender::new(head),
            timeline,
            registers: Default::default(),
            states: Default::default(),
            erasing: Default::default(),
            new_registers: Default::default(),
            new_states: Default::default(),
            progress: Default::default(),
        });
        let (log, reserved) = if usage == Usage::Replica {
            (Log::Followed(Arc::new(Following::new(limits.lease_time + limits.heartbeat))), Timestamp(0))
        } else {
            load(&live, &folder, &database).await?;
            // The last run may have reserved a little time ahead. Waiting it out keeps commit times
            // true to the clock. If the clock has stepped further back, they run ahead of it instead.
            let reserved = database.head().await?.1;
            if let ahead @ 1..=RESERVE_MICROS = reserved.0.saturating_sub(clock.now().0) {
                tokio::time::sleep(Duration::from_micros(ahead.unsigned_abs())).await;
            }
            let shown = (live.clone(), folder.inventory.clone());
            (Log::start(database.clone(), shown, clock.clone(), usage == Usage::Import).await?, reserved)
        };
        let stop = CancellationToken::new();
        let definitions = live.head().definitions;
        let versions = definitions.every_table().flat_map(|table| definitions.versions(table.id));
        let last_table_id = versions.map(|(_, table)| table.history().map_or(table.id.0, |id| id.0)).max().unwrap_or(0);
        Ok(Arc::new(Self {
            state: Arc::new(StateContext::new(
                folder.clone(),
                limits.clone(),
                Arc::new(log.clone()),
                live.timeline.clone(),
                stop.clone(),
            )),
            register_context: RegisterContext {
                folder: folder.clone(),
                limits: limits.clone(),
                log: Arc::new(log.clone()),
            },
            past: Arc::default(),
            footers: Arc::new(Footers::new(limits.footer_cache_bytes)),
            erased_through: AtomicI64::new(database.erased_through().await?.0),
            backed_up_at: database.backed_up_at().await?,
            paimon_tables: Mutex::default(),
            exposed_tables: Mutex::default(),
            watches: freshness::Watches::default(),
            agent_memory: Arc::new(QueryMemory::new(limits.agents.query_memory, Some(runtime.memory_pool.clone()))),
            stalled_memory: Arc::new(QueryMemory::new(limits.stalled_subscription_bytes_max, None)),
            runtime,
            last_table_id: AtomicI64::new(last_table_id.max(0)),
            read_ids_end: AtomicI64::new(database.read_ids_end().await?),
            latest_now: AtomicI64::new(reserved.0),
            tail_is_large: Notify::new(),
            published: Notify::new(),
            tasks: TaskTracker::new(),
            scratch: Mutex::new(scratch),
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

    /// Opens the history of every definition that a state table has had. Each comes with its commit, in their order.
    /// Those that are `reshaped` begin empty.
    pub async fn open_histories(
        &self,
        states: Vec<(CommitId, Arc<Table>, Derivation)>,
        reshaped: &[HistoryId],
    ) -> Result<()> {
        let definitions = self.head().definitions;
        for (since, table, derivation) in states {
            let Some(id) = table.history() else { continue };
            let (state, checkpoint) = (self.tables().state_table(table.id)?, self.database.checkpoint(id).await?);
            let stored = (checkpoint.as_deref().filter(|_| !reshaped.contains(&id)), definitions.removals(&table));
            state.add(since, Arc::new(History::open(table, derivation, self.state.clone(), stored)?));
        }
        Ok(())
    }

    /// Starts the background work, once the histories are open.
    pub async fn start(self: &Arc<Self>) -> Result<()> {
        let definitions = self.head().definitions;
        if self.usage != Usage::Inspect {
            // Small commits do not need a remote warehouse, so the server starts without it.
            match self.folder.sweep(false) {
                Err(error) if self.folder.is_remote() => tracing::error!("{error}"),
                Err(error) => return Err(error),
                // A backup keeps a file for as long as the catalog lists it, and the crash may have come in between.
                Ok(()) if self.removal().erased_through() < definitions.last_erasure() => {
                    self.folder.forget_missing()?
                }
                Ok(()) => {}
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
            let settled = register.settle_in(|| self.head_and_time(), &self.register_context).await;
            settled.unwrap_or_else(|error| tracing::error!("{error}"));
        }
    }
}

/// Reads back the definitions and the tails. The work does not grow with the number of commits.
async fn load(live: &Live, folder: &Folder, database: &Database) -> Result<()> {
    let definitions = database.definitions(live.head().definitions, CommitId(0)).await?;
    live.timeline.extend(live.timeline.read_later(database).await?);
    let ((commit, time), mut files) = (live.timeline.last(), HashMap::<_, Vec<_>>::new());
    for (table, file) in database.register_files(folder, None, "").await? {
        files.entry(table).or_default().push(file);
    }
    let (id_runs, mut publications) = (database.id_runs(folder).await?, database.publications().await?);

    let (mut registers, progress) = (BTreeMap::new(), database.progress().await?);
    for table in definitions.every_table().filter(|table| table.is_register()) {
        let register = Register::defined_by(
            &definitions,
            table,
            database.last_commit(table.id, commit).await?.unwrap_or_default(),
        );
        let own_runs = id_runs.iter().filter(|(owner, ..)| *owner == table.id);
        register.ids.write().runs = own_runs.map(|(_, last, run)| (*last, run.clone())).collect();
        let (own_files, tail) =
            (files.remove(&table.id).unwrap_or_default(), database.tail(table.id, CommitId(0)).await?);
        register.restore(publications.remove(&table.id), own_files, tail)?;
        registers.insert(table.id, Arc::new(register));
    }
    let states = definitions.every_table().filter(|table| table.history().is_some());
    *live.states.write() = states.map(|table| (table.id, Arc::default())).collect();
    *live.registers.write() = registers;
    *live.progress.write() = progress;
    live.head.send_replace(Head { commit, time, definitions });
    Ok(())
}
