//! One register's rows of many small commits. They are stored and joined as one batch, as that costs far more than a row does.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, TimestampMicrosecondArray};

use super::memory_schema;
use super::rows::{Part, Rows};
use crate::log::chain::{Chunk, Chunker};
use crate::model::clock::Timestamp;
use crate::model::column::UTC;
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;
use crate::model::table::Table;

/// The rows that one commit of a series adds to one register.
#[derive(Clone, Copy)]
pub struct Stretch {
    /// Counted from the first of the series.
    pub commit: usize,
    pub first_seq: i64,
    pub count: usize,
}

/// Rows that are ready to commit.
pub struct SeriesRows {
    pub(crate) table: Arc<Table>,
    columns: Vec<ArrayRef>,
    /// In the order of the rows, each with its chunks.
    pub(crate) stretches: Vec<(Stretch, Vec<Chunk>)>,
}

impl SeriesRows {
    /// Takes an array for each of the user's columns. The register must have no event ids.
    pub fn new(table: Arc<Table>, columns: Vec<ArrayRef>, stretches: &[Stretch]) -> Result<Self> {
        let batch = RecordBatch::try_new(memory_schema(table.user_columns()), columns)?;
        if table.event_id().is_some() || stretches.iter().map(|own| own.count).sum::<usize>() != batch.num_rows() {
            return Err(Error::internal(format!("{} cannot take this series.", table.name)));
        }
        let (mut chunker, mut start) = (Chunker::new(&table, 0), 0);
        let digested = stretches.iter().map(|stretch| {
            start += stretch.count;
            chunker.begin_at(stretch.first_seq);
            chunker.add_part(batch.columns(), start - stretch.count..start)?;
            Ok((*stretch, chunker.finish()?))
        });
        let stretches = digested.collect::<Result<_>>()?;
        Ok(Self { table, columns: batch.columns().to_vec(), stretches })
    }

    /// Given the number and the time of each commit. The rows go with the last that has any of them, which this gives too.
    pub(crate) fn stamped(&self, stamps: &[(CommitId, Timestamp)]) -> Result<Option<(usize, Rows)>> {
        let (Some((first, _)), Some((last, _))) = (self.stretches.first(), self.stretches.last()) else {
            return Ok(None);
        };
        let each_row = || self.stretches.iter().flat_map(|(own, _)| (0..own.count).map(move |row| (own, row as i64)));
        let times = TimestampMicrosecondArray::from_iter_values(each_row().map(|(own, _)| stamps[own.commit].1.0));
        let system: [ArrayRef; 3] = [
            Arc::new(Int64Array::from_iter_values(each_row().map(|(own, _)| stamps[own.commit].0.0))),
            Arc::new(Int64Array::from_iter_values(each_row().map(|(own, row)| own.first_seq + row))),
            Arc::new(times.with_timezone(UTC)),
        ];
        let batch = RecordBatch::try_new(memory_schema(&self.table.columns), [&self.columns[..], &system].concat())?;
        let part = Part::spanning(&batch, stamps[first.commit].0)?;
        Ok(Some((last.commit, Rows::checked(self.table.clone(), last.first_seq, part))))
    }
}
