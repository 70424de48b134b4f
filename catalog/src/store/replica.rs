//! A replica's side of the catalog. Each round reads what is new at one moment, and then shows all of it at once.
//!
//! State is fed here as on the writer. Whenever the writer stores a history, the replica takes over those files, so its own
//! work covers only the newest commits.
//!
//! It *pins* a serial number of the catalog, and the older files that it still holds. The writer removes a file only
//! once every pin is past the transaction that dropped it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::Store;
use crate::commit::following::Following;
use crate::definitions::Head;
use crate::definitions::removals::Removals;
use crate::disk::STAGING;
use crate::disk::file::StoredFile;
use crate::disk::inventory::Pins;
use crate::log::open::Database;
use crate::log::replicas::Standing;
use crate::log::timeline::Times;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result, unless_stalled};
use crate::model::ids::{CommitId, HistoryId};
use crate::model::table::Table;
use crate::register::Register;
use crate::register::data_file::DataFile;
use crate::register::publish::IcebergPointer;
use crate::register::statements::StoredAppend;
use crate::state::history::History;
use crate::state::history::feed::Derivation;

const FEED_EVERY: Duration = Duration::from_millis(100);
const PINS_IN_A_LEASE: u32 = 10;
/// After more commits than this, every register is read, in place of finding those that they wrote to.
const LISTED_COMMITS_MAX: i64 = 4096;

/// What the writer last stored of a history.
struct Checkpoint {
    version: String,
    json: String,
    /// Held, so that they stay until the history has taken them over.
    files: Vec<Arc<StoredFile>>,
}

struct Rows {
    register: Arc<Register>,
    last_commit: CommitId,
    publication: Option<IcebergPointer>,
    /// Or else they only follow those that it has.
    is_whole: bool,
    files: Vec<DataFile>,
    tail: Vec<StoredAppend>,
}

/// All that has changed since the last round.
pub struct News {
    /// The head once it is shown.
    pub head: Head,
    /// The definitions of state tables that need their feeds planned, each with its commit.
    pub states: Vec<(CommitId, Arc<Table>)>,
    standing: Standing,
    times: Times,
    rows: Vec<Rows>,
    checkpoints: HashMap<HistoryId, Arc<Checkpoint>>,
}

#[derive(Default)]
struct Shown {
    /// `None` before the first round, and after one that failed halfway.
    serial: Option<i64>,
    pinned_serial: i64,
    closed: Timestamp,
    /// No statement that began before this erasure still runs.
    readers_ended_through: CommitId,
    /// Nor is any file from before this one held.
    erased_through: CommitId,
    failing_since: Option<Instant>,
    checkpoints: HashMap<HistoryId, Arc<Checkpoint>>,
}

/// Brings a replica's store up to date with the catalog, one round at a time.
pub struct Follower {
    store: Arc<Store>,
    following: Arc<Following>,
    id: String,
    shown: Mutex<Shown>,
    pin_is_due: Notify,
}

impl Follower {
    /// `None` unless the store is a replica. It pins every file until its first round has been shown.
    pub async fn of(store: &Arc<Store>) -> Result<Option<Arc<Self>>> {
        let Some(following) = store.log.following().cloned() else { return Ok(None) };
        let (store, id) = (store.clone(), uuid::Uuid::new_v4().to_string());
        let follower = Arc::new(Self { store, following, id, shown: Mutex::default(), pin_is_due: Notify::new() });
        follower.pin().await?;
        follower.store.tasks.spawn(follower.clone().keep_pinning());
        follower.store.tasks.spawn(follower.clone().keep_feeding());
        Ok(Some(follower))
    }

    /// Waits until a round is due, and gives what `finish` needs.
    pub async fn begin(&self) -> u64 {
        self.following.begin().await
    }

    /// Lets the statements go on that waited for the round. Those that read erased rows must have been ended.
    pub fn finish(&self, round: u64, outcome: Result<()>) {
        let mut shown = self.shown.lock();
        shown.readers_ended_through = self.store.head().definitions.last_erasure();
        shown.failing_since = outcome.is_err().then(|| shown.failing_since.unwrap_or_else(Instant::now));
        if let (true, Err(error)) = (self.following.finish(round, outcome.clone().map(|()| shown.closed)), outcome) {
            tracing::error!("cannot follow the catalog: {error}");
        }
    }

    /// `None` if nothing has changed. New tables are made known, and stay empty and out of sight until `show`.
    pub async fn read(&self) -> Result<Option<News>> {
        let (store, serial) = (&self.store, self.shown.lock().serial);
        if serial == Some(store.database.head().await?.0) {
            return Ok(None);
        }
        let (catalog, before) = (store.database.snapshot().await?, store.head());
        catalog.check_is_up_to_date().await?;
        let standing = catalog.standing().await?;
        if standing.commit < before.commit {
            return Err(Error::internal("The catalog has lost commits that this replica has seen. Restart it."));
        }
        let definitions = catalog.definitions(before.definitions, before.commit).await?;
        let time =
            catalog.commits(standing.commit, standing.commit).await?.pop().map_or(before.time, |entry| entry.time);
        let head = Head { commit: standing.commit, time, definitions };
        let rows = self.read_rows(&catalog, &head, serial.map(|_| before.commit)).await?;
        let checkpoints = self.read_checkpoints(&catalog).await?;

        let files = rows.iter().flat_map(|rows| &rows.files).map(|data| &data.file);
        let files = files.chain(checkpoints.values().flat_map(|checkpoint| &checkpoint.files));
        let unknown: Vec<&str> =
            files.filter(|file| file.checksum().is_none()).map(|file| file.relative.as_str()).collect();
        if !unknown.is_empty() {
            for (path, checksum) in catalog.checksums(&unknown).await? {
                store.folder.inventory.set_checksum(&path, checksum);
            }
        }
        let known: HashSet<HistoryId> = store.live.all_histories().iter().map(|history| history.id()).collect();
        let states =
            head.definitions.generations().filter(|(_, table)| table.history().is_some_and(|id| !known.contains(&id)));
        let states: Vec<_> = states.map(|(since, table)| (since, table.clone())).collect();
        states.iter().for_each(|(_, table)| _ = store.live.states.write().entry(table.id).or_default());
        let times = store.live.timeline.read_later(&catalog).await?;
        Ok(Some(News { head, states, standing, times, rows, checkpoints }))
    }

    /// `after` is the commit up to which the registers have their rows, if they can be built on.
    async fn read_rows(&self, catalog: &Database, head: &Head, after: Option<CommitId>) -> Result<Vec<Rows>> {
        let (store, mut publications, mut all) = (&self.store, catalog.publications().await?, Vec::new());
        let after = after.filter(|after| head.commit.0 - after.0 <= LISTED_COMMITS_MAX);
        let commits = catalog.commits(after.unwrap_or(head.commit).next(), head.commit).await?;
        let written: BTreeSet<_> = commits.iter().flat_map(|entry| &entry.tables).map(|(table, _)| *table).collect();
        for table in head.definitions.every_table().filter(|table| table.is_register()).collect::<Vec<_>>() {
            let new = || Arc::new(Register::defined_by(&head.definitions, table, CommitId(0)));
            let (register, publication) = (
                store.live.registers.write().entry(table.id).or_insert_with(new).clone(),
                publications.remove(&table.id),
            );
            let after = after.filter(|_| publication == register.publication());
            if after.is_some() && !written.contains(&table.id) {
                continue;
            }
            let files = catalog
                .register_files(&store.folder, Some(table.id), if after.is_some() { STAGING } else { "" })
                .await?;
            let files = files
                .into_iter()
                .map(|(_, data)| data)
                .filter(|data| Some(data.summary.first.commit) > after)
                .collect();
            let tail = catalog.tail(table.id, after.unwrap_or_default()).await?;
            let last_commit = catalog.last_commit(table.id, head.commit).await?.unwrap_or_default();
            all.push(Rows { register, last_commit, publication, is_whole: after.is_none(), files, tail });
        }
        Ok(all)
    }

    async fn read_checkpoints(&self, catalog: &Database) -> Result<HashMap<HistoryId, Arc<Checkpoint>>> {
        let mut all = self.shown.lock().checkpoints.clone();
        for (history, version) in catalog.checkpoint_versions().await? {
            if all.get(&history).is_none_or(|known| known.version != version)
                && let Some(json) = catalog.checkpoint(history).await?
            {
                let files = History::paths_in(&json)?.into_iter().map(|path| self.store.folder.file(path)).collect();
                all.insert(history, Arc::new(Checkpoint { version, json, files }));
            }
        }
        Ok(all)
    }

    /// Takes how each of its states is derived.
    pub async fn show(&self, news: News, feeds: Vec<Derivation>) -> Result<()> {
        let (store, News { head, states, standing, times, rows, checkpoints }) = (&self.store, news);
        let open = |table: Arc<Table>, feeds| {
            let checkpoint = table.history().and_then(|id| checkpoints.get(&id));
            let stored = (checkpoint.map(|checkpoint| checkpoint.json.as_str()), head.definitions.removals(&table));
            History::open(table, feeds, store.state.clone(), stored)
        };
        let new =
            states.into_iter().zip(feeds).map(|((since, table), feeds)| Ok((since, Arc::new(open(table, feeds)?))));
        let new = new.collect::<Result<Vec<_>>>()?;

        // After an erasure or a retirement, only the writer's own files are sure to fit the events that are left.
        let (mut outdated, mut restarts) = (store.live.all_histories(), Vec::new());
        if Arc::ptr_eq(&head.definitions, &store.head().definitions) {
            outdated.clear();
        }
        outdated.retain(|history| *history.removals() != head.definitions.removals(history.table()));
        let _past = if outdated.is_empty() { None } else { Some(store.past.write().await) };
        for history in &outdated {
            restarts.push((history.hold_feeding().await, open(history.table().clone(), Derivation::default())?));
        }

        self.shown.lock().serial = None;
        store.live.announce_erasures(&head.definitions);
        History::require_of_all(&outdated, &head.definitions);
        outdated.iter().zip(&restarts).for_each(|(history, (_, stored))| history.restart_from(stored));
        for Rows { register, last_commit, publication, is_whole, files, tail } in rows {
            let table = register.definition(0)?;
            if is_whole {
                let other = Register::defined_by(&head.definitions, &table, last_commit);
                other.restore(publication, files, tail)?;
                register.become_like(other);
            } else {
                register.follow_definitions(&head.definitions, last_commit);
                register.extend_tail(files, tail)?;
            }
        }
        for (since, history) in new {
            store.tables().state_table(history.table().id)?.add(since, history);
        }
        store.erased_through.store(standing.erased_through.0, Ordering::Release);
        let closed = standing.closed.max(head.time);
        store.live.head.send_if_modified(|shown| {
            store.live.timeline.extend(times);
            std::mem::replace(shown, head).commit != shown.commit
        });
        *self.following.writer.lock() = standing.writer;
        let mut shown = self.shown.lock();
        (shown.serial, shown.pinned_serial, shown.closed, shown.checkpoints) =
            (Some(standing.serial), standing.serial, closed, checkpoints);
        Ok(())
    }

    async fn pin(&self) -> Result<()> {
        let store = &self.store;
        // The number first. Files that leave the catalog after it need not be named.
        let (serial, erased_through, checkpoints) = {
            let shown = self.shown.lock();
            // It answers nothing, so it must not hold up the writer.
            if shown.failing_since.is_some_and(|since| since.elapsed() > store.limits.lease_time) {
                return Ok(());
            }
            (shown.pinned_serial, shown.erased_through, shown.checkpoints.clone())
        };
        let (mut paths, registers): (_, Vec<_>) =
            (store.folder.inventory.held(), store.live.registers.read().values().cloned().collect());
        let named = registers.iter().flat_map(|register| register.stored_files());
        for file in named.chain(checkpoints.values().flat_map(|checkpoint| checkpoint.files.clone())) {
            paths.remove(&file.relative);
        }
        store.database.pin(&self.id, &Pins { serial, paths, erased_through }, store.limits.lease_time).await
    }

    async fn keep_pinning(self: Arc<Self>) {
        let (store, period) = (&self.store, self.store.limits.lease_time / PINS_IN_A_LEASE);
        let pins = async {
            loop {
                let _ = timeout(period, self.pin_is_due.notified()).await;
                self.pin().await.unwrap_or_else(|error| tracing::error!("{error}"));
            }
        };
        store.stop.run_until_cancelled(pins).await;
        let _ = timeout(period, store.database.unpin(&self.id)).await;
    }

    /// Says whether it is rid of the files from before its removals. `adopted` has the checkpoint that it took over last.
    async fn feed(&self, history: &Arc<History>, adopted: &mut Option<(String, Removals)>) -> Result<bool> {
        let _past = self.store.past.read().await;
        let Some(checkpoint) = self.shown.lock().checkpoints.get(&history.id()).cloned() else { return Ok(true) };
        let (head, wanted) =
            (self.store.head(), Some((checkpoint.version.clone(), Removals::clone(&history.removals()))));
        // Until the writer has caught up with a removal, only a read is worth the same work here.
        if *adopted != wanted && !history.adopt(&checkpoint.json).await? {
            return Ok(false);
        }
        *adopted = wanted;
        unless_stalled(history.reach(head.definitions.worth_reaching(history.table(), head.commit)).await)?;
        Ok(true)
    }

    async fn keep_feeding(self: Arc<Self>) {
        let (store, mut adopted) = (&self.store, HashMap::new());
        while store.pause(FEED_EVERY).await {
            let (erased, mut is_rid) = (self.shown.lock().readers_ended_through, true);
            for history in store.live.all_histories() {
                let step = self.feed(&history, adopted.entry(history.id()).or_default());
                match store.stop.run_until_cancelled(step).await {
                    Some(Ok(is_own_rid)) => is_rid &= is_own_rid,
                    Some(Err(error)) => {
                        let removals =
                            adopted.get(&history.id()).and_then(Option::as_ref).map(|(_, removals)| removals);
                        is_rid &=
                            history.removals().erasure <= removals.map_or(CommitId(0), |removals| removals.erasure);
                        store.back_off(error.context(format!("Cannot feed {}", history.table().name))).await;
                    }
                    None => return,
                }
            }
            if is_rid && std::mem::replace(&mut self.shown.lock().erased_through, erased) < erased {
                self.pin_is_due.notify_one();
            }
        }
    }
}
