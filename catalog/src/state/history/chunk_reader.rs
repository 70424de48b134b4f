//! Runs a state table's feeds over new events, and hands on the records in register order.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, AsArray, Int64Array, RecordBatch, StringArray, UInt32Array};
use arrow::compute::{cast, concat, take};
use arrow::datatypes::DataType;
use asofdb_meter::Account;
use tokio_util::sync::CancellationToken;

use super::feed::Feed;
use super::source::{Reader, Reading};
use crate::definitions::merge_options::KIND_COLUMN;
use crate::log::SkippedEvent;
use crate::model::batch::batch_bytes;
use crate::model::column::UTC;
use crate::model::conform::conform;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CHANGE_SEQ_STEP, CommitId, Position, partition_point};
use crate::model::limits::Limits;
use crate::register::events::Positioned;
use crate::state::merge::chunk::{Chunk, RECORD_OVERHEAD_BYTES};
use crate::state::merge::row::parse_kinds;
use crate::state::runs::shape::{Shape, key_hash};

const SKIPPED_PER_CHUNK_MAX: usize = 4096;
/// What a feed may allocate for one event. It is fixed, so that `--memory` has no say in which events are skipped.
pub(super) const EVENT_BYTES_MAX: usize = 4 * Limits::ROW_BYTES_MAX;
/// How many copies of its events an ordinary feed holds at its peak.
const FEED_COPIES: usize = 4;
/// Runs a feed, and gives its rows the state table's types. The events may have their kinds as one more column.
pub(super) fn records(feed: &Feed, shape: &Shape, events: Positioned) -> Result<Option<Positioned>> {
    let Some(mut rows) = feed.run(without_kinds(feed, &events)?)? else { return Ok(None) };
    let columns = rows.batch.columns().iter().zip(&shape.table.columns);
    let columns = columns.map(|(values, column)| Ok((column.name.as_str(), conform(values, column, zone(shape))?)));
    let kinds = shape.options.kind_column.map(|index| {
        let kinds = match (rows.batch.columns().get(index), events.batch.columns().get(feed.columns.len())) {
            (Some(given), _) => given.clone(),
            (None, Some(kinds)) => {
                let event_of = |row| partition_point(events.len(), |event| events.position(event) < rows.position(row));
                take(kinds, &UInt32Array::from_iter_values((0..rows.len()).map(|row| event_of(row) as u32)), None)?
            }
            (None, None) => Arc::new(StringArray::new_repeated("+I", rows.len())),
        };
        Ok((KIND_COLUMN, parse_kinds(cast(&kinds, &DataType::Utf8)?.as_string())?))
    });
    rows.batch = RecordBatch::try_from_iter(columns.chain(kinds).collect::<Result<Vec<_>>>()?)?;
    Ok(Some(rows))
}

fn without_kinds(feed: &Feed, events: &Positioned) -> Result<Positioned> {
    Ok(Positioned { batch: events.batch.project(&Vec::from_iter(0..feed.columns.len()))?, ..events.clone() })
}

fn zone(shape: &Shape) -> &str {
    shape.table.query().map_or(UTC, |query| &query.time_zone)
}

/// The hash of the key that an event was meant for, if it can be told.
fn key_meant(feed: &Feed, shape: &Shape, event: &Positioned) -> Option<u64> {
    let key = feed.key_of(without_kinds(feed, event).ok()?, &shape.options.key)?;
    let typed =
        key.iter().zip(shape.table.key_columns()).map(|(value, column)| conform(value, column, zone(shape)).ok());
    Some(key_hash(&shape.table, &typed.collect::<Option<Vec<_>>>()?, 0))
}

pub(crate) struct ChunkReader<'a> {
    shape: &'a Shape,
    cursors: Vec<Cursor<'a>>,
    end: Position,
    /// Whether an event that cannot be processed ends the reading.
    is_strict: bool,
}

struct Cursor<'a> {
    feed: &'a Feed,
    events: Reader,
    /// Every event of this feed up to here has been run.
    reached: Position,
    /// Events that were read and have yet to be run, the last first.
    unrun: Vec<Positioned>,
    records: VecDeque<Positioned>,
}

impl<'a> ChunkReader<'a> {
    pub(crate) fn new(
        shape: &'a Shape,
        feeds: &'a [Feed],
        (after, through): (Position, CommitId),
        is_strict: bool,
        stop: &CancellationToken,
    ) -> Result<Self> {
        let cursor = |feed: &'a Feed| {
            let rank = feeds.iter().take_while(|other| other.source.table.id != feed.source.table.id).count();
            let kind = feed.unread_kind().filter(|_| shape.options.kind_column.is_some());
            let reading = Reading::new(&[&feed.columns, kind.as_slice()].concat(), after, through, stop);
            let events =
                feed.source.read(Reading { first_change_seq: (rank as i64 + 1) * CHANGE_SEQ_STEP, ..reading })?;
            Ok(Cursor { feed, events, reached: after, unrun: Vec::new(), records: VecDeque::new() })
        };
        let cursors = feeds.iter().map(cursor).collect::<Result<_>>()?;
        Ok(Self { shape, cursors, end: Position::end_of(through), is_strict })
    }

    /// A chunk has about `bytes`, and may end in the middle of a commit.
    pub(crate) fn next_chunk(&mut self, limits: &Limits, bytes: usize) -> Result<Chunk> {
        let (mut read, mut skipped) = (0, Vec::new());
        let skipped_max = if self.is_strict { 1 } else { SKIPPED_PER_CHUNK_MAX };
        // Always reading the feed that is furthest behind keeps the others from piling up.
        while read < bytes
            && skipped.len() < skipped_max
            && let Some(cursor) =
                self.cursors.iter_mut().filter(|cursor| cursor.reached < self.end).min_by_key(|cursor| cursor.reached)
        {
            let Some(events) = cursor.unrun.pop().map_or_else(&mut cursor.events, |events| Ok(Some(events)))? else {
                cursor.reached = self.end;
                continue;
            };

            read += cursor.run(self.shape, events, &mut skipped, limits)?;
        }
        self.cut(skipped)
    }

    /// Makes a chunk of the records up to the position that every feed has passed, so that no earlier record can follow.
    fn cut(&mut self, skipped: Vec<SkippedEvent>) -> Result<Chunk> {
        let through = self.cursors.iter().map(|cursor| cursor.reached).min().unwrap_or(self.end);
        let (mut parts, mut sources, mut count) = (Vec::new(), Vec::new(), 0);
        for cursor in &mut self.cursors {
            while let Some(records) = cursor.records.pop_front() {
                let [ready, rest] =
                    records.split(partition_point(records.len(), |row| records.position(row) <= through));
                count += ready.len();
                parts.push(ready);
                if rest.len() > 0 {
                    cursor.records.push_front(rest);
                    break;
                }
            }
            sources.resize(count, cursor.feed.source.table.id.0);
        }
        let numbers = |column: fn(&Positioned) -> &Int64Array| -> Vec<i64> {
            parts.iter().map(|part| column(part).values().as_ref()).collect::<Vec<&[i64]>>().concat()
        };
        let (commits, seqs) = (numbers(|part| &part.commits), numbers(|part| &part.seqs));
        let mut order: Vec<u32> = (0..count as u32).collect();
        if self.cursors.len() > 1 {
            // Stable, so that one event's records stay in the order of the feeds.
            order.sort_by_key(|record| (commits[*record as usize], seqs[*record as usize]));
        }
        let column = |index: usize| {
            concat(&parts.iter().map(|part| part.batch.column(index).as_ref()).collect::<Vec<&dyn Array>>())
        };
        let columns =
            (0..parts.first().map_or(0, |part| part.batch.num_columns())).map(column).collect::<Result<_, _>>()?;
        Ok(Chunk { columns, commits, seqs, order, sources, skipped, through })
    }
}

impl Cursor<'_> {
    /// Runs the feed, and gives the bytes of the records made. A batch that fails or takes too much memory is put back in halves,
    /// until the events to blame stand alone.
    fn run(
        &mut self,
        shape: &Shape,
        events: Positioned,
        skipped: &mut Vec<SkippedEvent>,
        limits: &Limits,
    ) -> Result<usize> {
        let bytes_max = bytes_allowed(events.len(), batch_bytes(&events.batch), limits);
        let (last, mut bytes) = (events.position(events.len() - 1), 0);
        match guarded(bytes_max, || records(self.feed, shape, events.clone())) {
            Ok(None) => {}
            Ok(Some(records)) => {
                bytes = batch_bytes(&records.batch) + records.len() * RECORD_OVERHEAD_BYTES;
                self.records.push_back(records);
            }
            // A lookup that cannot read its files is no fault of the event.
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Stalled) => return Err(error),
            Err(error) if events.len() == 1 => {
                let (Position { commit, seq }, history, source) = (last, shape.history, self.feed.source.table.id);
                let key = guarded(bytes_max, || Ok(key_meant(self.feed, shape, &events))).ok().flatten();
                skipped.push(SkippedEvent { history, source, commit, seq, error: error.to_string(), key });
            }
            Err(_) => {
                self.unrun.extend(events.split(events.len() / 2).into_iter().rev());
                return Ok(0);
            }
        }
        self.reached = last;
        Ok(bytes)
    }
}

/// Some of DataFusion's functions panic on an odd value, or make a huge one. Neither must stop the table.
pub(super) fn guarded<T>(bytes_max: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(|| Account::within(bytes_max, work))) {
        Ok(Some(outcome)) => outcome,
        Ok(None) => Err(Error::exhausted(format!("its values take more than {} MiB", bytes_max >> 20))),
        Err(_) => Err(Error::invalid("a function failed on its values")),
    }
}

/// What one step over some rows may allocate.
pub(super) fn bytes_allowed(rows: usize, bytes: usize, limits: &Limits) -> usize {
    if rows == 1 { EVENT_BYTES_MAX } else { (bytes * FEED_COPIES + limits.step_bytes_max).min(EVENT_BYTES_MAX) }
}
