//! Writes past events as the commits that they would have been.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::TimestampMicrosecondType;
use asofdb_catalog::commit::{Change, Commit};
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::loads::{Load, LoadedFile};
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::TableId;
use asofdb_catalog::model::table::Table;
use asofdb_catalog::register::append::Appender;
use asofdb_catalog::state::runs::sorted::Batches;
use asofdb_catalog::store::commit::Submitted;
use tokio::task::block_in_place;

use super::Engine;

/// How many commits may be submitted and not yet durable. Having many at once lets them share a sync.
const UNDER_WAY_MAX: usize = 1024;

/// One file's events in the order of their times.
pub struct PastEvents {
    table: Arc<Table>,
    /// The register's own columns, and then each event's time.
    batches: Batches,
    /// The batch to take events from next. It has at least one row, and is `None` at the end of the file.
    next: Option<RecordBatch>,
    /// Taken by the commit of its last event.
    file: Option<LoadedFile>,
}

fn times(batch: &RecordBatch) -> &[i64] {
    batch.column(batch.num_columns() - 1).as_primitive::<TimestampMicrosecondType>().values()
}

impl PastEvents {
    /// Reads the first batch, and so blocks the thread.
    pub fn new(table: Arc<Table>, file: LoadedFile, mut batches: Batches) -> Result<Self> {
        Ok(Self { table, next: batches.next().transpose()?, batches, file: Some(file) })
    }

    pub fn next_time(&self) -> Option<Timestamp> {
        self.next.as_ref().map(|batch| Timestamp(times(batch)[0]))
    }

    /// For the same register in another database.
    pub fn with_table(self, table: Arc<Table>) -> Self {
        Self { table, ..self }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    /// The change that notes its file, once all its events are taken.
    fn finish(&mut self) -> Option<Change> {
        let file = self.file.take_if(|_| self.next.is_none())?;
        let load = Load { table: self.table.id, files: vec![file], may_repeat: true };
        Some(Change::Define(DefinitionChange::Load(Arc::new(load))))
    }

    /// Some of the next events, all of them at or before `last`.
    fn take(&mut self, last: Timestamp) -> Result<Option<RecordBatch>> {
        let Some(batch) = self.next.take() else { return Ok(None) };
        let count = times(&batch).partition_point(|time| *time <= last.0);
        self.next = match batch.num_rows() - count {
            0 => block_in_place(|| self.batches.next()).transpose()?,
            rest => Some(batch.slice(count, rest)),
        };
        Ok(Some(batch.slice(0, count)))
    }
}

/// The time of the earliest next event, and the index of its file, leaving out the file `but`. The first file wins a tie.
fn earliest(files: &[PastEvents], but: Option<usize>) -> Option<(Timestamp, usize)> {
    files
        .iter()
        .enumerate()
        .filter(|(index, _)| Some(*index) != but)
        .filter_map(|(index, file)| Some((file.next_time()?, index)))
        .min()
}

struct UnderWay {
    commit: Submitted,
    rows: i64,
    /// For each append, the repeated events that were dropped before it was submitted, and a counter of all that are
    /// dropped.
    repeats: Vec<(i64, Arc<AtomicI64>)>,
}

impl UnderWay {
    /// Waits for the commit, and gives its number of rows, less the repeats that the writer task found.
    async fn wait(self) -> Result<u64> {
        self.commit.wait().await?;
        let late: i64 = self.repeats.iter().map(|(early, all)| all.load(Ordering::Relaxed) - early).sum();
        Ok((self.rows - late).unsigned_abs())
    }
}

impl Engine {
    /// Commits the files' events in the order of their times, and returns how many were not repeats. Given the time of a
    /// commit's first event, `window` gives the latest event time that the commit takes, and the commit's own time.
    pub async fn import(
        &self,
        mut files: Vec<PastEvents>,
        window: impl Fn(Timestamp) -> (Timestamp, Timestamp),
        progress: impl Fn(usize) -> Result<()>,
    ) -> Result<u64> {
        let (store, mut under_way, mut written) = (self.store(), VecDeque::new(), 0);
        while let Some((first, _)) = earliest(&files, None) {
            let ((last, at), mut changes, mut seq) = (window(first), Vec::new(), 0);
            let (mut open, mut repeats): (Option<(TableId, Appender)>, _) = (None, Vec::new());
            loop {
                let next = earliest(&files, None).filter(|(time, _)| *time <= last).map(|(_, index)| index);
                if let Some((_, appender)) =
                    open.take_if(|(table, _)| next.is_none_or(|index| files[index].table.id != *table))
                {
                    let rows = appender.finish().await?;
                    seq += rows.count();
                    repeats.push((rows.repeats.load(Ordering::Relaxed), rows.repeats.clone()));
                    changes.extend((rows.count() > 0).then_some(Change::Append(rows)));
                }
                let Some(index) = next else { break };
                let rival = earliest(&files, Some(index))
                    .map(|(time, other)| if other < index { Timestamp(time.0 - 1) } else { time });
                let (file, until) = (&mut files[index], rival.map_or(last, |time| time.min(last)));
                let (_, appender) =
                    open.get_or_insert_with(|| (file.table.id, store.tables().appender(file.table.clone(), seq)));
                if let Some(batch) = file.take(until)? {
                    appender.push(batch.columns()[..batch.num_columns() - 1].to_vec().into()).await?;
                    progress(batch.num_rows())?;
                }
            }
            let finished: Vec<Change> = files.iter_mut().filter_map(PastEvents::finish).collect();
            if !changes.is_empty() {
                changes.extend(finished);
                let commit = Commit {
                    actor: Some(store.logins().admin()?),
                    kind: "import",
                    changes,
                    reads: Vec::new(),
                    at: Some(at),
                };
                under_way.push_back(UnderWay { commit: store.commits().submit(commit).await?, rows: seq, repeats });
            }
            if under_way.len() > UNDER_WAY_MAX
                && let Some(oldest) = under_way.pop_front()
            {
                written += oldest.wait().await?;
            }
        }
        for commit in under_way {
            written += commit.wait().await?;
        }
        Ok(written)
    }
}
