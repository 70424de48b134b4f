//! Runs a state table's feeds over new events, and hands on the records in register order.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, RecordBatchOptions};
use arrow::compute::{FilterBuilder, cast, concat};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::cast::as_boolean_array;
use datafusion::physical_expr::PhysicalExpr;

use super::KIND_COLUMN;
use super::row::parse_kinds;
use super::shape::Shape;
use crate::ids::{Position, partition_point};
use crate::parquet_writer::batch_bytes;
use crate::register::Events;
use crate::{CommitId, Error, Result, SkippedEvent, TableId, TableKind, UTC, conform};

/// What sorting and merging need for each record, beyond its values.
const RECORD_OVERHEAD_BYTES: usize = 96;
const SKIPPED_PER_CHUNK_MAX: usize = 4096;

/// One branch of a state table's query.
#[derive(Clone, Debug)]
pub struct Feed {
    pub register: TableId,
    /// The register's columns that the first step takes.
    pub columns: Vec<usize>,
    /// The last gives the state table's columns.
    pub steps: Vec<FeedStep>,
}

#[derive(Clone, Debug)]
pub enum FeedStep {
    Filter(Arc<dyn PhysicalExpr>),
    Project(Vec<Arc<dyn PhysicalExpr>>, SchemaRef),
}

/// Rows with the position of the event that each came from.
#[derive(Clone)]
struct Positioned {
    batch: RecordBatch,
    commits: Int64Array,
    seqs: Int64Array,
}

impl Positioned {
    fn len(&self) -> usize {
        self.commits.len()
    }

    fn position(&self, row: usize) -> Position {
        Position::new(self.commits.value(row), self.seqs.value(row))
    }

    fn bytes(&self) -> usize {
        batch_bytes(&self.batch) + self.len() * RECORD_OVERHEAD_BYTES
    }

    fn split(&self, at: usize) -> [Self; 2] {
        [(0, at), (at, self.len() - at)].map(|(start, count)| Self {
            batch: self.batch.slice(start, count),
            commits: self.commits.slice(start, count),
            seqs: self.seqs.slice(start, count),
        })
    }
}

impl Feed {
    fn run(&self, shape: &Shape, mut rows: Positioned) -> Result<Positioned> {
        for step in &self.steps {
            let evaluate = |expr: &Arc<dyn PhysicalExpr>| expr.evaluate(&rows.batch)?.into_array(rows.len());
            match step {
                FeedStep::Filter(predicate) => {
                    let filter = FilterBuilder::new(as_boolean_array(&evaluate(predicate)?)?).optimize().build();
                    let kept = |column: &Int64Array| Ok::<_, Error>(filter.filter(column)?.as_primitive().clone());
                    let batch = filter.filter_record_batch(&rows.batch)?;
                    rows = Positioned { batch, commits: kept(&rows.commits)?, seqs: kept(&rows.seqs)? };
                    if rows.len() == 0 {
                        return Ok(rows);
                    }
                }
                FeedStep::Project(exprs, schema) => {
                    let columns = exprs.iter().map(evaluate).collect::<Result<_, _>>()?;
                    let options =
                        RecordBatchOptions::new().with_row_count(Some(rows.len())).with_match_field_names(false);
                    rows.batch = RecordBatch::try_new_with_options(schema.clone(), columns, &options)?;
                }
            }
        }
        let zone = match &shape.table.kind {
            TableKind::State { query, .. } => query.time_zone.as_str(),
            _ => UTC,
        };
        let columns = rows.batch.columns().iter().zip(&shape.table.columns);
        let columns = columns.map(|(values, column)| Ok((column.name.as_str(), conform(values, column, zone)?)));
        let kinds = shape
            .options
            .kind_column
            .map(|index| Ok((KIND_COLUMN, parse_kinds(cast(rows.batch.column(index), &DataType::Utf8)?.as_string())?)));
        rows.batch = RecordBatch::try_from_iter(columns.chain(kinds).collect::<Result<Vec<_>>>()?)?;
        Ok(rows)
    }
}

/// All records of the events in one stretch of the log.
pub(super) struct Chunk {
    /// The state table's columns, then any row kinds. Empty if there are no records.
    pub columns: Vec<ArrayRef>,
    pub commits: Vec<i64>,
    pub seqs: Vec<i64>,
    /// The records' indexes in merge order: by commit, `_seq` and feed.
    pub order: Vec<u32>,
    /// For each feed, its register and the end of its records.
    feed_ends: Vec<(TableId, usize)>,
    pub skipped: Vec<SkippedEvent>,
    /// Where the stretch ends.
    pub through: Position,
}

impl Chunk {
    pub(super) fn skip(&self, shape: &Shape, record: usize, error: String) -> SkippedEvent {
        let feed = self.feed_ends.partition_point(|(_, end)| *end <= record);
        let (commit, seq) = (CommitId(self.commits[record]), self.seqs[record]);
        SkippedEvent { table: shape.table.id, register: self.feed_ends[feed].0, commit, seq, error }
    }
}

pub(super) struct ChunkReader<'a> {
    shape: &'a Shape,
    cursors: Vec<Cursor<'a>>,
    end: Position,
    /// Whether an event that cannot be processed ends the reading.
    is_strict: bool,
}

struct Cursor<'a> {
    feed: &'a Feed,
    events: Events,
    /// Every event of this feed up to here has been run.
    reached: Position,
    records: VecDeque<Positioned>,
}

impl<'a> ChunkReader<'a> {
    pub(super) fn new(
        shape: &'a Shape,
        feeds: Vec<(&'a Feed, Events)>,
        after: Position,
        through: CommitId,
        is_strict: bool,
    ) -> Self {
        let cursor = |(feed, events)| Cursor { feed, events, reached: after, records: VecDeque::new() };
        Self { shape, cursors: feeds.into_iter().map(cursor).collect(), end: Position::end_of(through), is_strict }
    }

    /// Reads about `bytes` of records. A chunk may end in the middle of a commit.
    pub(super) fn next_chunk(&mut self, bytes: usize) -> Result<Chunk> {
        let (mut read, mut skipped) = (0, Vec::new());
        let skipped_max = if self.is_strict { 1 } else { SKIPPED_PER_CHUNK_MAX };
        // Always reading the feed that is furthest behind keeps the others from piling up.
        while read < bytes
            && skipped.len() < skipped_max
            && let Some(cursor) =
                self.cursors.iter_mut().filter(|cursor| cursor.reached < self.end).min_by_key(|cursor| cursor.reached)
        {
            let Some((batch, commits, seqs)) = cursor.events.next_batch()? else {
                cursor.reached = self.end;
                continue;
            };
            let events = Positioned { batch, commits, seqs };
            cursor.reached = events.position(events.len() - 1);
            read += cursor.run(self.shape, events, &mut skipped, self.is_strict);
        }
        self.cut(skipped)
    }

    /// Takes the records that no feed can add anything in front of.
    fn cut(&mut self, skipped: Vec<SkippedEvent>) -> Result<Chunk> {
        let through = self.cursors.iter().map(|cursor| cursor.reached).min().unwrap_or(self.end);
        let (mut parts, mut feed_ends, mut count) = (Vec::new(), Vec::new(), 0);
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
            feed_ends.push((cursor.feed.register, count));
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
        Ok(Chunk { columns, commits, seqs, order, feed_ends, skipped, through })
    }
}

impl Cursor<'_> {
    /// Runs the feed, halving a batch that fails until the events to blame stand alone.
    /// Returns the bytes of the records made.
    fn run(&mut self, shape: &Shape, events: Positioned, skipped: &mut Vec<SkippedEvent>, is_strict: bool) -> usize {
        if is_strict && !skipped.is_empty() {
            return 0;
        }
        // Some of DataFusion's functions panic on an odd value, and that must not stop the table.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.feed.run(shape, events.clone())));
        match outcome.unwrap_or_else(|_| Err(Error::invalid("a function failed on its values"))) {
            Ok(records) if records.len() == 0 => 0,
            Ok(records) => {
                let bytes = records.bytes();
                self.records.push_back(records);
                bytes
            }
            Err(error) if events.len() == 1 => {
                let Position { commit, seq } = events.position(0);
                let (table, register) = (shape.table.id, self.feed.register);
                skipped.push(SkippedEvent { table, register, commit, seq, error: error.to_string() });
                0
            }
            Err(_) => events.split(events.len() / 2).map(|half| self.run(shape, half, skipped, is_strict)).iter().sum(),
        }
    }
}
