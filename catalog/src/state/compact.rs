//! Joins neighbouring runs into one, a batch at a time. It blocks.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};

use super::keys::Keys;
use super::lookup::pick;
use super::run::{Batches, Run, Span};
use super::shape::{Shape, numbers};
use crate::parquet_writer::batch_bytes;
use crate::{Error, Result};

/// Joining fewer at a time would rewrite each version more often.
const RUNS_JOINED_MIN: usize = 4;
const BATCH_ROWS_MAX: usize = 8192;
const BATCH_BYTES: usize = 1 << 20;

/// The newest stretch of runs in which none is larger than the later ones together. Joining only
/// those leaves a logarithmic number of runs, and rewrites a version a logarithmic number of times.
pub(super) fn worth_joining(runs: &[Arc<Run>]) -> Option<Range<usize>> {
    (1..=runs.len()).rev().find_map(|end| {
        let (mut start, mut rows) = (end - 1, runs[end - 1].span.rows);
        // Half as much again, so that runs of about one size count as equal.
        while start > 0 && runs[start - 1].span.rows <= rows + runs[end - 1].span.rows / 2 {
            start -= 1;
            rows += runs[start].span.rows;
        }
        (end - start >= RUNS_JOINED_MIN).then_some(start..end)
    })
}

struct Cursor<'a> {
    batches: Batches<'a>,
    keys: Keys,
    /// The batch's place in `Joiner::sources`.
    source: usize,
    row: usize,
}

#[derive(Clone, Copy)]
struct Version {
    source: usize,
    row: usize,
    since: i64,
    slot: i64,
}

/// Gives the versions of several runs in order, each with the commit that ended it.
pub(super) struct Joiner<'a> {
    shape: &'a Shape,
    /// Oldest run first.
    cursors: Vec<Cursor<'a>>,
    sources: Vec<RecordBatch>,
    /// Held back until the next version shows when it ended.
    waiting: Option<Version>,
    /// Of all that has been given so far.
    pub span: Span,
}

impl<'a> Joiner<'a> {
    pub(super) fn new(shape: &'a Shape, runs: &'a [Arc<Run>]) -> Result<Self> {
        let spans = runs.iter().map(|run| run.span);
        let span = spans.reduce(|all, one| Span {
            first_commit: all.first_commit.min(one.first_commit),
            last_commit: all.last_commit.max(one.last_commit),
            slot_end: all.slot_end.max(one.slot_end),
            ..all
        });
        let span = Span { rows: 0, keys: 0, ..span.ok_or_else(|| Error::internal("There are no runs to join."))? };
        let (mut cursors, mut sources) = (Vec::new(), Vec::new());
        for run in runs {
            let mut batches = run.batches(shape, &(0..=shape.slot()).collect::<Vec<_>>())?;
            if let Some(batch) = batches.next().transpose()? {
                let keys = shape.keys(&shape.key_columns(batch.columns()))?;
                cursors.push(Cursor { batches, keys, source: sources.len(), row: 0 });
                sources.push(batch);
            }
        }
        Ok(Self { shape, cursors, sources, waiting: None, span })
    }

    pub(super) fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let row_bytes = self.sources.iter().map(|batch| batch_bytes(batch) / batch.num_rows().max(1)).max();
        let rows_max = (BATCH_BYTES / row_bytes.unwrap_or(1).max(1)).clamp(1, BATCH_ROWS_MAX);
        let (mut picks, mut until) = (Vec::new(), Vec::new());
        while picks.len() < rows_max {
            let next = self.pop()?;
            let ended_by = match (self.waiting, next) {
                (None, None) => break,
                (None, Some(_)) => None,
                (Some(version), Some(next)) if next.slot == version.slot => {
                    // One commit can span runs, and its last word on a key is the version.
                    (next.since > version.since).then_some((version, next.since))
                }
                (Some(version), _) => {
                    self.span.keys += 1;
                    Some((version, self.span.last_commit.0 + 1))
                }
            };
            if let Some((version, commit)) = ended_by {
                picks.push((version.source, version.row));
                until.push(commit);
            }
            self.waiting = next;
        }
        if picks.is_empty() {
            return Ok(None);
        }
        self.span.rows += picks.len();
        let until: ArrayRef = Arc::new(Int64Array::from(until));
        let column = |index: usize| match index == self.shape.until() {
            true => Ok(until.clone()),
            false => pick(&self.sources.iter().map(|batch| batch.column(index).clone()).collect::<Vec<_>>(), &picks),
        };
        let columns = (0..=self.shape.slot()).map(column).collect::<Result<_>>()?;
        self.drop_used_sources();
        Ok(Some(RecordBatch::try_new(self.shape.schema.clone(), columns)?))
    }

    /// The least version left. Among equal keys that is the one from the oldest run.
    fn pop(&mut self) -> Result<Option<Version>> {
        let cursors = self.cursors.iter().enumerate();
        let Some((index, _)) = cursors.min_by(|(_, a), (_, b)| a.keys.compare(a.row, &b.keys, b.row)) else {
            return Ok(None);
        };
        let cursor = &mut self.cursors[index];
        let (source, row) = (cursor.source, cursor.row);
        let hidden = |column| numbers(&self.sources[source], column)[row];
        let version = Version { source, row, since: hidden(self.shape.since()), slot: hidden(self.shape.slot()) };
        cursor.row += 1;
        if cursor.row == cursor.keys.len() {
            match cursor.batches.next().transpose()? {
                Some(batch) => {
                    cursor.keys = self.shape.keys(&self.shape.key_columns(batch.columns()))?;
                    (cursor.source, cursor.row) = (self.sources.len(), 0);
                    self.sources.push(batch);
                }
                None => drop(self.cursors.remove(index)),
            }
        }
        Ok(Some(version))
    }

    fn drop_used_sources(&mut self) {
        let all = std::mem::take(&mut self.sources);
        let cursors = self.cursors.iter_mut().map(|cursor| &mut cursor.source);
        for source in cursors.chain(self.waiting.as_mut().map(|version| &mut version.source)) {
            self.sources.push(all[*source].clone());
            *source = self.sources.len() - 1;
        }
    }
}
