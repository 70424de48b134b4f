//! What merging takes, and how far it has got.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::take_arrays;
use serde::{Deserialize, Serialize};

use crate::log::SkippedEvent;
use crate::model::error::Result;
use crate::model::ids::{CommitId, Position, TableId};
use crate::state::runs::shape::{Shape, key_hash, numbers};

/// How far a history has merged its events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Progress {
    /// Every event up to here is merged.
    pub through: Position,
    /// How many slots are given out.
    pub slot_end: usize,
    /// How many keys have a row.
    pub present_rows: usize,
}

/// All records of the events in one stretch of the log.
pub(crate) struct Chunk {
    /// The state table's columns, then any row kinds. Empty if there are no records.
    pub columns: Vec<ArrayRef>,
    pub commits: Vec<i64>,
    pub seqs: Vec<i64>,
    /// The records' indexes in merge order: by commit, `_seq` and feed.
    pub order: Vec<u32>,
    /// The id of the table that each record came from.
    pub sources: Vec<i64>,
    pub skipped: Vec<SkippedEvent>,
    /// Where the stretch ends.
    pub through: Position,
}

/// What sorting and merging need for each record, beyond its values.
pub(crate) const RECORD_OVERHEAD_BYTES: usize = 96;

impl Chunk {
    pub(crate) fn bytes(&self) -> usize {
        let values: usize = self.columns.iter().map(|values| values.get_buffer_memory_size()).sum();
        values + self.order.len() * RECORD_OVERHEAD_BYTES
    }

    pub(crate) fn skip(&self, shape: &Shape, record: usize, error: String) -> SkippedEvent {
        let (commit, seq) = (CommitId(self.commits[record]), self.seqs[record]);
        let key: Vec<ArrayRef> = shape.options.key.iter().map(|column| self.columns[*column].clone()).collect();
        let key = Some(key_hash(&shape.table, &key, record));
        SkippedEvent { history: shape.history, source: TableId(self.sources[record]), commit, seq, error, key }
    }

    /// The records by key, and then in merge order, each followed by where it came from.
    pub(crate) fn sorted(&self, shape: &Shape) -> Result<Option<RecordBatch>> {
        if self.order.is_empty() {
            return Ok(None);
        }
        let origins = [&self.commits, &self.seqs, &self.sources]
            .map(|numbers| Arc::new(Int64Array::from(numbers.clone())) as ArrayRef);
        let order = UInt32Array::from(shape.key.of(&self.columns)?.sort(&self.order));
        let columns = take_arrays(&[&self.columns[..], &origins].concat(), &order, None)?;
        Ok(Some(RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|column| ("", column, true)))?))
    }

    pub(crate) fn of_sorted(records: &RecordBatch, through: Position) -> Self {
        let width = records.num_columns() - 3;
        let [commits, seqs, sources] = [0, 1, 2].map(|origin| numbers(records, width + origin).to_vec());
        let (columns, order) = (records.columns()[..width].to_vec(), (0..records.num_rows() as u32).collect());
        Self { columns, commits, seqs, order, sources, skipped: Vec::new(), through }
    }
}
