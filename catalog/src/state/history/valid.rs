//! Runs a state table's feeds and its merge again, with the events in the order of their own times. It blocks.
//!
//! A record here has the table's columns and any row kind, and then its time, `_commit`, `_seq` and the number of its
//! feed. The time takes the place of the commit in the merge, so the versions that come out span business time.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take, take_record_batch};
use arrow::datatypes::{DataType, Field, Fields, Int64Type, Schema, SchemaRef};

use super::chunk_reader::{bytes_allowed, guarded, records};
use super::feed::Feed;
use super::spill::Spill;
use super::{History, Layout};
use crate::definitions::Definitions;
use crate::definitions::merge_options::KIND_COLUMN;
use crate::log::SkippedEvent;
use crate::model::batch::{batch_bytes, relabel};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, Position};
use crate::register::events::Positioned;
use crate::state::runs::compact::join;
use crate::state::runs::shape::numbers;
use crate::state::runs::sorted::{BATCH_BYTES, Batches, SortKey, keep, map, slices};

/// The time of an event whose register has none.
pub(crate) const ALWAYS: i64 = i64::MIN;
/// The end of a version that has none.
pub(crate) const NEVER: i64 = i64::MAX;
const ORDER_COLUMNS: [&str; 4] = ["#time", "#commit", "#seq", "#feed"];

impl History {
    /// Whether any events that are merged into it, here or further up, have a business time at a commit.
    pub fn has_valid_time(&self, definitions: &Definitions, at: CommitId) -> bool {
        self.feeds.iter().any(|feed| match feed.source.state() {
            Some(state) => state.history_at(at).is_ok_and(|history| history.has_valid_time(definitions, at)),
            None => definitions.version(feed.source.table.id, at).is_some_and(|(_, then)| then.valid_time().is_some()),
        })
    }

    pub(crate) fn feeds(&self) -> &[Feed] {
        &self.feeds
    }

    pub(crate) fn timed_schema(&self) -> SchemaRef {
        let own = self.table().columns.iter().map(|column| column.field());
        let kind = self.shape.options.kind_column.map(|_| Field::new(KIND_COLUMN, DataType::UInt8, true));
        let order = ORDER_COLUMNS.map(|name| Field::new(name, DataType::Int64, false));
        Arc::new(Schema::new(own.chain(kind).chain(order).collect::<Fields>()))
    }

    /// The records of events that have a feed's columns, and then their time, `_commit` and `_seq`. An event that the
    /// feed cannot process is left out, as it was when it came. So the caller must have checked for gaps.
    pub(crate) fn timed_records(&self, feed: usize, events: &RecordBatch, made: &mut Vec<RecordBatch>) -> Result<()> {
        let (count, width) = (events.num_rows(), events.num_columns() - 3);
        let run = || {
            let (batch, commits) = (events.project(&Vec::from_iter(0..width))?, events.column(width + 1));
            let places = Int64Array::from_iter_values(0..count as i64);
            records(
                &self.feeds[feed],
                &self.shape,
                Positioned { batch, commits: commits.as_primitive::<Int64Type>().clone(), seqs: places },
            )
        };
        match guarded(bytes_allowed(count, batch_bytes(events), &self.context.limits), run) {
            Ok(None) => {}
            Ok(Some(rows)) => {
                let mut columns = rows.batch.columns().to_vec();
                for order in &events.columns()[width..] {
                    columns.push(take(order, &rows.seqs, None)?);
                }
                columns.push(Arc::new(Int64Array::from_value(feed as i64, rows.len())));
                made.push(relabel(&columns, &self.timed_schema(), rows.len())?);
            }
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Stalled) => return Err(error),
            Err(_) if count <= 1 => {}
            Err(_) => {
                self.timed_records(feed, &events.slice(0, count / 2), made)?;
                self.timed_records(feed, &events.slice(count / 2, count - count / 2), made)?;
            }
        }
        Ok(())
    }

    /// In another order, a merge can fail that did not before, as when a sum overflows on the way.
    fn refuse_skips(&self, events: Vec<SkippedEvent>) -> Result<()> {
        match events.iter().find(|event| event.seq > self.accepted_skips().0) {
            Some(event) => Err(Error::invalid(format!(
                "In the order of business time, {} cannot merge an event of commit {}.",
                self.table().name,
                event.seq
            ))),
            None => Ok(()),
        }
    }
}

/// Gathers all the records of some keys, and merges them.
pub(crate) struct TimedMerge {
    history: Arc<History>,
    /// Otherwise only the last row of each key is wanted.
    gives_versions: bool,
    held: Vec<RecordBatch>,
    pub held_bytes: usize,
    spill: Option<Spill>,
}

impl TimedMerge {
    pub(crate) fn new(history: Arc<History>, gives_versions: bool) -> Self {
        Self { history, gives_versions, held: Vec::new(), held_bytes: 0, spill: None }
    }

    /// Says whether it should spill now.
    pub(crate) fn add(&mut self, records: RecordBatch) -> bool {
        self.held_bytes += batch_bytes(&records);
        self.held.push(records);
        self.held_bytes > self.history.context.limits.merge_chunk_bytes
    }

    fn take_sorted(&mut self) -> Result<RecordBatch> {
        let (shape, schema) = (&self.history.shape, self.history.timed_schema());
        let all = concat_batches(&schema, &std::mem::take(&mut self.held))?;
        self.held_bytes = 0;
        let [times, commits, seqs, feeds] = [4, 3, 2, 1].map(|from_end| numbers(&all, all.num_columns() - from_end));
        let only_last = !self.gives_versions && shape.options.keeps_only_last();
        let order =
            shape.key.of(all.columns())?.sort_in_time(times, |row| (commits[row], seqs[row], feeds[row]), only_last);
        Ok(take_record_batch(&all, &UInt32Array::from(order))?)
    }

    pub(crate) fn spill(&mut self) -> Result<()> {
        let part = self.take_sorted()?;
        let spill = self.spill.take().map_or_else(|| Spill::new(&self.history.context.folder), Ok)?;
        self.spill.insert(spill).add(part)
    }

    /// The versions that have a row: the table's columns, and then when each began and ended.
    pub(crate) fn finish(mut self) -> Result<Batches> {
        let (history, gives_versions, last) = (self.history.clone(), self.gives_versions, self.take_sorted()?);
        let (shape, time) = (&history.shape, last.num_columns() - ORDER_COLUMNS.len());
        let sorted = match self.spill {
            None => slices(last, BATCH_BYTES),
            Some(mut spill) => {
                let order = shape.options.key.iter().copied().chain(time..last.num_columns()).collect();
                let key = SortKey::new(last.schema_ref(), order)?;
                spill.add(last).and_then(|()| spill.merge(key))?
            }
        };
        // A chunk's `_seq` is only told of an event that fails, so that holds the commit here.
        let records = map(sorted, move |batch| {
            let mut columns: Vec<ArrayRef> = batch.columns()[..time + 3].to_vec();
            if !gives_versions {
                columns[time] = Arc::new(Int64Array::from_value(0, batch.num_rows()));
            }
            Ok(RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|values| ("", values, true)))?)
        });
        let (versions, _) =
            history.merge_stream(records, &Layout::default(), Position::default(), History::refuse_skips);
        let shown: Vec<usize> = (0..shape.table.columns.len()).chain([shape.since(), shape.until()]).collect();
        let present = shape.present;
        Ok(map(join(shape, vec![versions], CommitId(NEVER - 1))?, move |batch| {
            keep(&batch.project(&shown)?, |row| present.is_none_or(|present| batch.column(present).is_valid(row)))
        }))
    }
}
