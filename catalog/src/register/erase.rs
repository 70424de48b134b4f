//! Drafts a register's files without some rows or values, for an erasure or a retirement.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{filter_record_batch, interleave, take_arrays};

use super::data_file::DataFile;
use super::event_ids::hash::hash_rows;
use super::output::Output;
use super::publish::RegisterContext;
use super::rewrite::{Draft, Purpose};
use super::written::{file_rows, position};
use super::{Register, positions};
use crate::log::chain::Chunk;
use crate::model::column::UTC;
use crate::model::conform::conform;
use crate::model::error::Result;
use crate::model::ids::{CommitId, FieldId, Position, TableId};
use crate::model::table::Table;

/// What one call erases from a register.
pub struct RowErasure {
    pub table: TableId,
    /// The `_commit` and `_seq` of each row, in order.
    pub rows: Vec<(i64, i64)>,
    /// For each field, one value for all the rows, a value for each, or else NULL. With no fields, the rows go.
    pub replacements: Vec<(FieldId, Option<ArrayRef>)>,
}

impl RowErasure {
    /// The places of its rows that lie from `first` to `last`.
    fn between(&self, first: Position, last: Position) -> std::ops::Range<usize> {
        let at = |row: &(i64, i64)| Position::new(row.0, row.1);
        self.rows.partition_point(|row| at(row) < first)..self.rows.partition_point(|row| at(row) <= last)
    }

    pub(crate) fn touches(&self, chunk: &Chunk) -> bool {
        !self.between(chunk.first, Position { seq: chunk.end().seq - 1, ..chunk.first }).is_empty()
    }

    /// For each row of `batch` that is to be erased, its place in the batch and its place in `self.rows`.
    fn hits(&self, batch: &RecordBatch) -> Vec<(usize, usize)> {
        let Some(last) = batch.num_rows().checked_sub(1) else { return Vec::new() };
        let ((commits, seqs), own) = (positions(batch), self.between(position(batch, 0), position(batch, last)));
        let rows = (0..batch.num_rows()).filter(|_| !own.is_empty());
        rows.filter_map(|row| {
            Some((row, own.start + self.rows[own.clone()].binary_search(&(commits[row], seqs[row])).ok()?))
        })
        .collect()
    }

    fn apply(&self, table: &Table, batch: RecordBatch, ids: &mut HashSet<u128>) -> Result<RecordBatch> {
        let hits = self.hits(&batch);
        if hits.is_empty() {
            return Ok(batch);
        }
        if let Some(id) = table.event_id() {
            let rows = UInt32Array::from_iter_values(hits.iter().map(|(row, _)| *row as u32));
            let columns = take_arrays(&batch.columns()[..table.user_columns().len()], &rows, None)?;
            ids.extend(hash_rows(table, id, &columns, &[])?.iter().map(|probe| probe.entry.id));
        }
        if self.replacements.is_empty() {
            let mut stays = vec![true; batch.num_rows()];
            hits.iter().for_each(|(row, _)| stays[*row] = false);
            return Ok(filter_record_batch(&batch, &BooleanArray::from(stays))?);
        }
        let mut columns = batch.columns().to_vec();
        for (field, values) in &self.replacements {
            let Some(place) = table.columns.iter().position(|column| column.id == *field) else { continue };
            let values = values.clone().unwrap_or_else(|| new_null_array(columns[place].data_type(), 1));
            let (values, mut picks) = (
                conform(&values, &table.columns[place], UTC)?,
                Vec::from_iter((0..batch.num_rows()).map(|row| (0, row))),
            );
            hits.iter().for_each(|(row, own)| picks[*row] = (1, (*own).min(values.len() - 1)));
            columns[place] = interleave(&[&columns[place], &values], &picks)?;
        }
        Ok(RecordBatch::try_new(batch.schema(), columns)?)
    }
}

impl Register {
    fn files_with(&self, erasures: &[RowErasure]) -> Vec<Arc<DataFile>> {
        let is_hit = |data: &&Arc<DataFile>| {
            erasures.iter().any(|own| !own.between(data.summary.first, data.summary.last).is_empty())
        };
        self.files().iter().filter(is_hit).cloned().collect()
    }

    /// How many published files hold rows of `erasure`.
    pub(crate) fn count_files_with(&self, erasure: &RowErasure) -> usize {
        self.files_with(std::slice::from_ref(erasure)).len()
    }

    /// The rows must be published. `chunks` are those that hold any, in order. It blocks.
    pub(crate) fn draft_erasure(
        self: &Arc<Self>,
        erasures: &[RowErasure],
        chunks: Vec<Chunk>,
        context: &RegisterContext,
    ) -> Result<Draft> {
        let mut draft = Draft { removed: self.files_with(erasures), ..Draft::default() };
        let (counts, mut of_reverted) = (self.contents.lock().counts_at(CommitId::LATEST), HashSet::new());
        let output = Output::new(context, self)?;
        for file in &draft.removed {
            // The id of a reverted row may be another's by now.
            let (table, ids) =
                (self.definition_of(file)?, if counts(file) { &mut draft.ids } else { &mut of_reverted });
            let erased = file_rows(file, &table)?
                .map(|batch| erasures.iter().try_fold(batch?, |batch, own| own.apply(&table, batch, ids)));
            draft.added.extend(output.write_rows((&table, &file.summary.converted), erased)?);
        }
        self.digest_again(&mut draft, &chunks).map(|()| draft)
    }

    /// The rows up to `horizon` must be published. Also gives how many go. It blocks.
    pub(crate) fn draft_retirement(&self, horizon: CommitId, context: &RegisterContext) -> Result<(Draft, u64)> {
        let removed = self.files().iter().take_while(|data| data.summary.first.commit <= horizon).cloned().collect();
        let mut draft = Draft { purpose: Purpose::Retirement, removed, ..Draft::default() };
        if let Some(file) = draft.removed.last().filter(|data| data.summary.last.commit > horizon) {
            let output = Output::new(context, self)?;
            draft.added.extend(output.copy_part(self, file, horizon.next()..=CommitId::LATEST)?);
        }
        let [before, after] =
            [&draft.removed, &draft.added].map(|files| files.iter().map(|data| data.summary.rows).sum::<u64>());
        Ok((draft, before - after))
    }
}
