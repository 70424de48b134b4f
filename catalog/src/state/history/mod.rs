//! A state table's list of runs, and how it is joined, sealed and checkpointed.

mod bulk;
mod change_stream;
pub mod changes;
mod chunk_reader;
mod erased_keys;
pub mod feed;
mod follow;
pub(crate) mod gaps;
mod rebuild;
mod register_changes;
mod removal;
mod replica;
pub mod retractions;
mod revert;
pub mod source;
pub(crate) mod spill;
pub mod table;
mod trial;
mod unnest;
pub(crate) mod valid;
pub(crate) mod versions;
pub mod view;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{concat_batches, is_null, not, nullif};
use arrow::datatypes::Schema;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

use self::gaps::Skips;
use super::merge::chunk::Progress;
use super::runs::compact::{join_runs, replace, worth_joining};
use super::runs::file::{BlockCache, FileEntry, RunFile};
use super::runs::lookup::{Found, Probe, Search};
use super::runs::shape::{Shape, numbers};
use super::runs::sorted::{Batches, keep};
use super::runs::writer::RunWriter;
use super::runs::{Run, Span};
use crate::definitions::removals::Removals;
use crate::disk::file::StoredFile;
use crate::disk::shared_file::BytesRead;
use crate::disk::{Folder, HISTORY};
use crate::log::timeline::Timeline;
use crate::log::{Record, RecordLog, SkippedEvent};
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, HistoryId};
use crate::model::limits::Limits;
use crate::model::table::Table;
use feed::{Derivation, Feed};
use view::Flow;
use view::hidden::{Hidden, Storage, StoredHidden};

/// An epoch is sealed when it has this many versions for each key.
const EPOCH_VERSIONS_PER_KEY: usize = 4;

/// What all state tables share.
pub(crate) struct StateContext {
    pub(super) folder: Arc<Folder>,
    pub(super) limits: Limits,
    pub(super) log: Arc<dyn RecordLog>,
    pub(super) timeline: Arc<Timeline>,
    pub(super) runtime: Handle,
    /// Ends the work that a shutdown can do without.
    pub(super) stop: CancellationToken,
    pub(super) bulk_merges: Semaphore,
    pub(super) large_sorts: Semaphore,
    large_rounds: Semaphore,
    pub(super) publishes: Semaphore,
    /// Held while histories are told of an erasure, so that none starts over from a source that has not been told yet.
    pub(super) marking: Mutex<()>,
    cache: Arc<BlockCache>,
    /// The size of the runs in memory, over all state tables.
    recent_bytes: AtomicUsize,
    table_count: AtomicUsize,
}

impl StateContext {
    pub(crate) fn new(
        folder: Arc<Folder>,
        limits: Limits,
        log: Arc<dyn RecordLog>,
        timeline: Arc<Timeline>,
        stop: CancellationToken,
    ) -> Self {
        Self {
            folder,
            log,
            timeline,
            stop,
            runtime: Handle::current(),
            bulk_merges: Semaphore::new(limits.bulk_jobs_max),
            large_sorts: Semaphore::new(limits.bulk_jobs_max),
            large_rounds: Semaphore::new(limits.bulk_jobs_max),
            publishes: Semaphore::new(limits.bulk_jobs_max),
            cache: Arc::new(BlockCache::new(limits.block_cache_bytes)),
            marking: Mutex::new(()),
            recent_bytes: AtomicUsize::new(0),
            table_count: AtomicUsize::new(0),
            limits,
        }
    }
}

/// The runs at one instant. Readers take a copy and then need no lock.
#[derive(Clone, Default)]
pub(crate) struct Layout {
    /// The sealed epochs, oldest first. Each is one run, with the commit at which the next epoch takes over.
    pub sealed: Arc<Vec<(CommitId, Arc<Run>)>>,
    /// The runs of the open epoch, oldest first. Those in files therefore come before those in memory.
    pub open: Vec<Arc<Run>>,
    pub merged: Progress,
    /// How far the files alone reach.
    pub stored: Progress,
    pub removed: Removed,
    /// A history that has started over is not read until it has reached this commit again.
    pub floor: CommitId,
    pub skips: Arc<Vec<Skips>>,
    /// Its base was in a damaged file, so it can never be read again.
    pub is_lost: bool,
    pub hidden: Hidden,
}

/// The last erasure that a history reflects, and the commit before which it has only what was live then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Removed {
    pub erasure: CommitId,
    pub base: CommitId,
}

impl Layout {
    pub(super) fn epoch_number(&self, commit: CommitId) -> usize {
        self.sealed.partition_point(|(end, _)| *end <= commit)
    }

    fn epoch(&self, number: usize) -> &[Arc<Run>] {
        self.sealed.get(number).map_or(&self.open, |(_, run)| std::slice::from_ref(run))
    }

    pub(crate) fn runs_at(&self, commit: CommitId) -> &[Arc<Run>] {
        self.epoch(self.epoch_number(commit))
    }

    /// The last commit of the epoch that answers for `commit`.
    pub(super) fn epoch_last_commit(&self, commit: CommitId) -> CommitId {
        self.sealed.get(self.epoch_number(commit)).map_or(CommitId::LATEST, |(end, _)| end.previous())
    }

    /// The open epoch's runs in files, and those in memory.
    pub(super) fn split(&self) -> (&[Arc<Run>], &[Arc<Run>]) {
        self.open.split_at(self.open.partition_point(|run| run.file().is_some()))
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &RunFile> {
        self.sealed.iter().map(|(_, run)| run).chain(&self.open).chain(self.hidden.runs()).filter_map(|run| run.file())
    }

    fn memory_bytes(&self) -> usize {
        self.open.iter().chain(self.hidden.runs()).map(|run| run.memory_bytes()).sum()
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Checkpoint {
    sealed: Vec<(CommitId, Span, FileEntry)>,
    open: Vec<(Span, FileEntry)>,
    progress: Progress,
    removed: Removed,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    skips: Vec<Skips>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_lost: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    hidden: Option<StoredHidden>,
}

/// What the catalog knows of a history from its last checkpoint.
struct Checkpointed {
    reach: (Progress, Removed),
    /// Every file that the catalog's checkpoint may name. Holding them here keeps them from being removed.
    files: Vec<Arc<StoredFile>>,
}

/// Every version of the rows of one definition of a state table.
pub struct History {
    pub(crate) shape: Shape,
    pub(super) feeds: Vec<Feed>,
    /// Of a materialized view: its steps, unless it is stalled, and where they keep their indexes.
    flow: Option<Arc<Flow>>,
    storage: Option<Storage>,
    pub(super) context: Arc<StateContext>,
    layout: RwLock<Arc<Layout>>,
    /// Wakes the one task that joins its files.
    pub(crate) changed: Arc<Notify>,
    /// No input came after the first of these commits, through the second.
    quiet: Mutex<(CommitId, CommitId)>,
    /// Held while events are merged, or runs in memory are replaced.
    pub(super) feeding: Arc<tokio::sync::Mutex<()>>,
    /// Held while files are joined.
    pub(super) compacting: Mutex<()>,
    checkpointed: Mutex<Checkpointed>,
    pub(super) removals: RwLock<Arc<Removals>>,
    erased_keys: Mutex<Option<erased_keys::ErasedKeys>>,
    /// Of a history that is built only to be looked at, how many events it has skipped.
    pub(super) trial_skips: Option<AtomicUsize>,
    /// What `CREATE` skipped, until that is recorded.
    early_skips: Mutex<Vec<SkippedEvent>>,
    /// The last stall that it met, its own or that of a table which it reads.
    stalled: Mutex<Option<Error>>,
    /// False while `CREATE` builds the history. If that fails, the files go with it.
    is_committed: AtomicBool,
}

impl fmt::Debug for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "History({})", self.shape.table.name)
    }
}

impl History {
    pub(crate) fn open(
        table: Arc<Table>,
        Derivation { feeds, flow }: Derivation,
        context: Arc<StateContext>,
        (checkpoint, removals): (Option<&str>, Removals),
    ) -> Result<Self> {
        let empty = || Checkpoint {
            removed: Removed { erasure: removals.erasure, base: CommitId(0) },
            ..Checkpoint::default()
        };
        let checkpoint = checkpoint.map(serde_json::from_str).transpose()?.unwrap_or_else(empty);
        let run = |span: Span, entry: FileEntry| {
            let file = context.folder.file(entry.path.clone());
            Arc::new(Run::in_file(span, RunFile::new(file, entry, span.rows, context.cache.clone())))
        };
        let layout = Arc::new(Layout {
            sealed: Arc::new(checkpoint.sealed.into_iter().map(|(end, span, entry)| (end, run(span, entry))).collect()),
            open: checkpoint.open.into_iter().map(|(span, entry)| run(span, entry)).collect(),
            merged: checkpoint.progress,
            stored: checkpoint.progress,
            removed: checkpoint.removed,
            floor: CommitId(0),
            skips: Arc::new(checkpoint.skips),
            is_lost: checkpoint.is_lost,
            hidden: checkpoint
                .hidden
                .unwrap_or_default()
                .map(CommitId::LATEST, |(span, entry)| Some(run(*span, entry.clone()))),
        });
        let storage = table.materialized().map(|_| Storage::of(&table, context.clone())).transpose()?;
        let (shape, is_own) = (Shape::new(table)?, !context.log.is_followed());
        context.table_count.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            shape,
            feeds,
            flow,
            storage,
            quiet: Mutex::default(),
            context,
            checkpointed: Mutex::new(Checkpointed {
                reach: (layout.stored, layout.removed),
                files: layout.files().filter(|_| is_own).map(|run| run.file.clone()).collect(),
            }),
            removals: RwLock::new(Arc::new(removals)),
            erased_keys: Mutex::new(None),
            trial_skips: None,
            early_skips: Mutex::default(),
            stalled: Mutex::new(None),
            layout: RwLock::new(layout),
            changed: Arc::default(),
            feeding: Arc::default(),
            compacting: Mutex::new(()),
            is_committed: AtomicBool::new(false),
        })
    }

    pub(crate) fn paths_in(checkpoint: &str) -> Result<Vec<String>> {
        let Checkpoint { sealed, open, hidden, .. } = serde_json::from_str(checkpoint)?;
        let others = open.iter().chain(hidden.iter().flat_map(Hidden::runs)).map(|(_, entry)| entry);
        Ok(sealed.iter().map(|(.., entry)| entry).chain(others).map(|entry| entry.path.clone()).collect())
    }

    pub(super) fn derivation(&self) -> Derivation {
        Derivation { feeds: self.feeds.clone(), flow: self.flow.clone() }
    }

    pub(crate) fn id(&self) -> HistoryId {
        self.shape.history
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.shape.table
    }

    pub(crate) fn mark_committed(&self) {
        self.is_committed.store(true, Ordering::Release);
    }

    pub(super) fn is_committed(&self) -> bool {
        self.is_committed.load(Ordering::Acquire)
    }

    pub(crate) fn stored_files(&self) -> Vec<Arc<StoredFile>> {
        self.layout().files().map(|run| run.file.clone()).collect()
    }

    pub(crate) fn has_files_after(&self, commit: CommitId) -> bool {
        let layout = self.layout();
        let newest = layout.split().0.last().or(layout.sealed.last().map(|(_, run)| run));
        newest.is_some_and(|run| run.span.last_commit > commit)
    }

    pub(crate) fn file_bytes(&self) -> u64 {
        self.layout().files().map(|run| run.entry.bytes).sum()
    }

    /// The size of its files and of what it has in memory, with a view's steps.
    pub fn bytes(&self) -> u64 {
        self.file_bytes() + self.layout().memory_bytes() as u64
    }

    /// How many rows the table had when it was last fed.
    pub fn row_count(&self) -> usize {
        self.layout().merged.present_rows
    }

    pub(crate) fn layout(&self) -> Arc<Layout> {
        self.layout.read().clone()
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Layout)) {
        let mut layout = self.layout.write();
        let before = layout.memory_bytes();
        change(Arc::make_mut(&mut layout));
        self.context.recent_bytes.fetch_add(layout.memory_bytes(), Ordering::Relaxed);
        self.context.recent_bytes.fetch_sub(before, Ordering::Relaxed);
        self.changed.notify_one();
    }

    /// The rows that `keys` had at `commits`, a key for each. A key that is NULL, or whose commit
    /// is 0, finds nothing. The history must have reached those commits. It blocks.
    pub fn lookup(
        &self,
        key_columns: &[ArrayRef],
        commits: &[CommitId],
        columns: &[usize],
        read: &BytesRead,
    ) -> Result<Found> {
        // A view can have a row whose key is NULL.
        let is_known = |row: usize| key_columns.iter().all(|values| values.is_valid(row));
        let commits = commits.iter().enumerate().map(|(row, commit)| if is_known(row) { *commit } else { CommitId(0) });
        self.lookup_as(&self.shape.query_schema, key_columns, &commits.collect::<Vec<_>>(), columns, read)
    }

    /// Like `lookup`, but gives the columns in the types of `schema`.
    pub(super) fn lookup_as(
        &self,
        schema: &Schema,
        key_columns: &[ArrayRef],
        commits: &[CommitId],
        columns: &[usize],
        read: &BytesRead,
    ) -> Result<Found> {
        commits.iter().max().filter(|last| last.0 > 0).map_or(Ok(()), |last| self.check_not_stalled(*last))?;
        let (layout, keys) = (self.readable_layout()?, self.shape.keys(key_columns)?);
        let mut rows: Vec<u32> = (0..).zip(commits).filter(|(_, commit)| commit.0 > 0).map(|(row, _)| row).collect();
        rows.sort_by_key(|row| commits[*row as usize]);
        let epoch_of = |row: &u32| layout.epoch_number(commits[*row as usize]);

        let fetched: Vec<usize> = columns.iter().copied().chain(self.shape.present).collect();
        let mut search = Search::new(&self.shape, &keys, schema, &fetched, commits.len(), read);
        for rows in rows.chunk_by(|a, b| commits[*a as usize] == commits[*b as usize] || epoch_of(a) == epoch_of(b)) {
            let probes =
                keys.sort(rows).into_iter().map(|row| Probe { key: row, answer: row, commit: commits[row as usize] });
            search.epoch(layout.epoch(epoch_of(&rows[0])), probes.collect())?;
        }
        let mut found = search.finish()?;
        if let Some(present) = self.shape.present.and_then(|_| found.columns.pop()) {
            let is_absent = is_null(&present)?;
            found.columns = found.columns.iter().map(|values| nullif(values, &is_absent)).collect::<Result<_, _>>()?;
            found.matched = not(&is_absent)?;
        }
        Ok(found)
    }

    /// Keeps the runs in memory few and small. The caller holds `feeding`.
    pub(super) fn tidy_memory(&self) -> Result<()> {
        let (layout, context) = (self.layout(), &self.context);
        let budget = context.limits.recent_history_bytes_max;
        let is_short = context.recent_bytes.load(Ordering::Relaxed) > budget;
        let share = budget / if is_short { context.table_count.load(Ordering::Relaxed).max(2) } else { 2 };
        if layout.memory_bytes() > share {
            return self.flush();
        }
        let (_, recent) = layout.split();
        let joined = self.join_hidden(layout.hidden.worth_joining(false), false, &CancellationToken::new())?;
        if !joined.is_empty() {
            self.update(|layout| layout.hidden.take(joined));
        }
        if let Some(stretch) = worth_joining(recent) {
            let (mut span, batches) = join_runs(&self.shape, &recent[stretch.clone()])?;
            let batch = concat_batches(&self.shape.schema, &batches.collect::<Result<Vec<_>>>()?)?;
            span.count(&self.shape, &batch);
            let run = Run::in_memory(&self.shape, span, batch)?;
            self.update(|layout| replace(&mut layout.open, &recent[stretch], Some(run)));
        }
        Ok(())
    }

    /// Moves the runs in memory to a file. The caller holds `feeding`.
    pub(super) fn flush(&self) -> Result<()> {
        let before = self.layout();
        let (_, recent) = before.split();
        let run =
            if recent.is_empty() { None } else { self.join_to_files(recent, false, &CancellationToken::new())?.0 };
        let joined = self.join_hidden(before.hidden.in_memory(), true, &CancellationToken::new())?;
        self.update(|layout| {
            replace(&mut layout.open, recent, run);
            layout.hidden.take(joined);
            layout.stored = before.merged;
        });
        self.checkpoint()
    }

    /// Whether a restart would have to merge events again. It blocks.
    pub(super) fn has_unstored(&self) -> bool {
        let layout = self.layout();
        self.checkpointed.lock().reach != (layout.merged, layout.removed)
    }

    /// The files to join next, and whether that seals the epoch.
    pub(super) fn next_compaction(&self) -> Option<(Vec<Arc<Run>>, bool)> {
        let layout = self.layout();
        let (files, _) = layout.split();
        let versions: usize = files.iter().map(|run| run.span.rows).sum();
        let Progress { slot_end, present_rows, .. } = layout.stored;
        let keys = if self.shape.options.remembers_removed() { slot_end } else { present_rows };
        if versions >= (keys * EPOCH_VERSIONS_PER_KEY).max(self.context.limits.epoch_rows_min) {
            return Some((files.to_vec(), true));
        }
        worth_joining(files).map(|stretch| (files[stretch].to_vec(), false))
    }

    /// Joins files until none are worth joining. The caller holds `compacting`.
    pub(super) fn compact(&self, stop: &CancellationToken) -> Result<()> {
        while let chosen @ [_, ..] = &self.layout().hidden.worth_joining(true)[..] {
            let joined = self.join_hidden(chosen.to_vec(), true, stop)?;
            self.update(|layout| layout.hidden.take(joined));
            self.checkpoint()?;
        }
        while let Some((runs, is_sealing)) = self.next_compaction() {
            let (whole, base) = self.join_to_files(&runs, is_sealing, stop)?;
            let whole = whole.ok_or_else(|| Error::internal("A run of state history is empty."))?;
            self.update(|layout| {
                if is_sealing {
                    replace(&mut layout.open, &runs, base);
                    // The last commit may be only partly here, so the next epoch answers for it.
                    Arc::make_mut(&mut layout.sealed).push((whole.span.last_commit, Arc::new(whole)));
                } else {
                    replace(&mut layout.open, &runs, Some(whole));
                }
            });
            self.checkpoint()?;
        }
        Ok(())
    }

    /// Writes `runs` as one file, and if asked, another with only the last version of each key
    /// that has something to remember, if any has.
    fn join_to_files(
        &self,
        runs: &[Arc<Run>],
        with_base: bool,
        stop: &CancellationToken,
    ) -> Result<(Option<Run>, Option<Run>)> {
        let (span, batches) = join_runs(&self.shape, runs)?;
        self.write_files(span, batches, with_base, stop)
    }

    pub(super) fn write_files(
        &self,
        mut span: Span,
        batches: Batches,
        with_base: bool,
        stop: &CancellationToken,
    ) -> Result<(Option<Run>, Option<Run>)> {
        let (mut whole, mut base, mut base_rows) = (None, None, 0);
        for batch in batches {
            if stop.is_cancelled() {
                return Err(Error::stopping());
            }
            let batch = batch?;
            span.count(&self.shape, &batch);
            self.write(&mut whole, &batch)?;
            if with_base {
                let (since, until) = (numbers(&batch, self.shape.since()), numbers(&batch, self.shape.until()));
                let present = self.shape.present.filter(|_| !self.shape.options.remembers_removed());
                // The next epoch gives the changes of the last commit, so it needs that commit's removals.
                let is_needed = |row| {
                    since[row] == span.last_commit.0
                        || present.is_none_or(|present| batch.column(present).is_valid(row))
                };
                let kept = keep(&batch, |row| until[row] > span.last_commit.0 && is_needed(row))?;
                base_rows += kept.num_rows();
                self.write(&mut base, &kept)?;
            }
        }
        let finish =
            |writer: RunWriter, span| Ok::<_, Error>(Run::in_file(span, writer.finish(self.context.cache.clone())?));

        let whole = whole.map(|whole| finish(whole, span)).transpose()?;
        Ok((whole, base.map(|base| finish(base, Span { rows: base_rows, keys: base_rows, ..span })).transpose()?))
    }

    fn write(&self, writer: &mut Option<RunWriter>, batch: &RecordBatch) -> Result<()> {
        let writer = match writer {
            _ if batch.num_rows() == 0 => return Ok(()),
            Some(writer) => writer,
            None => {
                let name = format!("{}-{}.parquet", self.table().folder_name(), uuid::Uuid::new_v4());
                let file = self.context.folder.new_file(HISTORY, &name)?;
                writer.insert(RunWriter::create(file, &self.shape, &self.context.limits)?)
            }
        };
        writer.write(batch)
    }

    /// Tells the catalog of the present files, and lets go of those that they replace.
    pub(super) fn checkpoint(&self) -> Result<()> {
        if !self.is_committed() || self.context.log.is_followed() {
            return Ok(());
        }
        self.context.runtime.block_on(self.record_early_skips())?;
        let mut known = self.checkpointed.lock();
        let mut layout = Layout::clone(&self.layout());
        layout.open.retain(|run| run.file().is_some());
        let entry = |run: &Run| Some((run.span, run.file()?.entry.clone()));
        let sealed = layout.sealed.iter().filter_map(|(end, run)| entry(run).map(|(span, file)| (*end, span, file)));
        let open = layout.open.iter().filter_map(|run| entry(run));
        let checkpoint = Checkpoint {
            sealed: sealed.collect(),
            open: open.collect(),
            progress: layout.stored,
            removed: layout.removed,
            skips: layout.skips.to_vec(),
            is_lost: layout.is_lost,
            hidden: self
                .storage
                .as_ref()
                .map(|_| layout.hidden.map(layout.stored.through.whole_commit(), |run| entry(run))),
        };
        let files: Vec<_> = layout.files().map(|run| run.file.clone()).collect();
        // New files are marked to be kept before the checkpoint is written, since a write that fails may still have
        // happened.
        known.files.extend(files.iter().filter(|file| file.is_new()).inspect(|file| file.keep()).cloned());
        let record = Record::Checkpoint { history: self.shape.history, json: serde_json::to_string(&checkpoint)? };
        self.context.runtime.block_on(self.context.log.record(record))?;
        let needed: HashSet<&str> = files.iter().map(|file| file.relative.as_str()).collect();
        known.files.iter().filter(|old| !needed.contains(old.relative.as_str())).for_each(|old| old.discard());
        *known = Checkpointed { reach: (layout.stored, layout.removed), files };
        Ok(())
    }
}

impl Drop for History {
    fn drop(&mut self) {
        self.changed.notify_one();
        self.context.table_count.fetch_sub(1, Ordering::Relaxed);
        self.context.recent_bytes.fetch_sub(self.layout().memory_bytes(), Ordering::Relaxed);
    }
}
