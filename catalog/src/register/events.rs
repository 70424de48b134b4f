//! Reads a stretch of a register in the order of its events, for feeds. It blocks.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{Fields, Int64Type, Schema};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::errors::ParquetError;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::statistics::Statistics;

use super::data_file::DataFile;
use super::{Piece, Register, commit_column, time_column};
use crate::model::batch::relabel;
use crate::model::column::{COMMIT, Column, RECORDED_AT};
use crate::model::error::Result;
use crate::model::evolve::read_column;
use crate::model::ids::{CommitId, Position, partition_point};
use crate::model::table::Table;

const BATCH_ROWS_MAX: usize = 8192;
const BATCH_BYTES: i64 = 4 << 20;

/// The rows that lie after `after` and within `through`.
pub(super) fn rows_between(commits: &[i64], seqs: &[i64], after: Position, through: CommitId) -> Range<usize> {
    let start = partition_point(commits.len(), |row| Position::new(commits[row], seqs[row]) <= after);
    start..commits.partition_point(|commit| *commit <= through.0).max(start)
}

/// Rows with the position of the event or change that each came from.
#[derive(Clone)]
pub(crate) struct Positioned {
    pub batch: RecordBatch,
    pub commits: Int64Array,
    pub seqs: Int64Array,
}

impl Positioned {
    pub(crate) fn len(&self) -> usize {
        self.commits.len()
    }

    pub(crate) fn position(&self, row: usize) -> Position {
        Position::new(self.commits.value(row), self.seqs.value(row))
    }

    pub(crate) fn split(&self, at: usize) -> [Self; 2] {
        [(0, at), (at, self.len() - at)].map(|(start, count)| Self {
            batch: self.batch.slice(start, count),
            commits: self.commits.slice(start, count),
            seqs: self.seqs.slice(start, count),
        })
    }
}

/// Reads a range of a register's events in their order.
pub(crate) struct Events {
    table: Arc<Table>,
    /// The wanted columns, then `_commit` and `_seq`.
    columns: Vec<usize>,
    after: Position,
    through: CommitId,
    /// Events that were reverted by this commit are left out.
    pub counted_at: CommitId,
    register: Arc<Register>,
    /// Where the pieces taken so far end. Each is taken when it is needed, so that a slow reader holds no published tail.
    taken: Position,
    open: Option<(Arc<DataFile>, Arc<Table>, ParquetRecordBatchReader)>,
}

impl Register {
    pub(crate) fn has_files(&self, after: Position, through: CommitId) -> bool {
        self.pieces(after, through).any(|piece| matches!(piece, Piece::File(_)))
    }
    /// Reads the `wanted` columns of `table`. Rows that were written after a column was widened keep the wider type.
    pub(crate) fn events(
        self: &Arc<Self>,
        table: &Arc<Table>,
        wanted: &[usize],
        after: Position,
        through: CommitId,
    ) -> Result<Events> {
        self.check_is_whole(through)?;
        let commit = table.user_columns().len();
        Ok(Events {
            table: table.clone(),
            columns: wanted.iter().copied().chain([commit, commit + 1]).collect(),
            after,
            through,
            counted_at: CommitId(0),
            register: self.clone(),
            taken: after,
            open: None,
        })
    }
}

impl Events {
    /// The next events as queries would see them. Never empty.
    pub(crate) fn next_batch(&mut self) -> Result<Option<Positioned>> {
        while let Some(columns) = self.next_columns()? {
            let (wanted, position) = columns.split_at(columns.len() - 2);
            let [commits, seqs] = [0, 1].map(|index| position[index].as_primitive::<Int64Type>());
            let rows = rows_between(commits.values(), seqs.values(), self.after, self.through);
            if !rows.is_empty() {
                let (start, count) = (rows.start, rows.len());
                let field = |(index, values): (&usize, &ArrayRef)| {
                    let field = self.table.columns[*index].query_field();
                    let is_nullable = field.is_nullable() || values.null_count() > 0;
                    field.with_data_type(values.data_type().clone()).with_nullable(is_nullable)
                };
                let schema = Arc::new(Schema::new(self.columns.iter().zip(wanted).map(field).collect::<Fields>()));
                let batch = relabel(wanted, &schema, commits.len())?.slice(start, count);
                return Ok(Some(Positioned {
                    batch,
                    commits: commits.slice(start, count),
                    seqs: seqs.slice(start, count),
                }));
            }
        }
        Ok(None)
    }

    /// `stored` gives a column of `written` by its place.
    fn read_as_wanted(
        &self,
        written: &Table,
        rows: usize,
        stored: impl Fn(usize) -> Result<ArrayRef>,
    ) -> Result<Vec<ArrayRef>> {
        let columns = self.columns.iter().map(|index| &self.table.columns[*index]);
        columns.map(|column| read_column(written, column, (column.query_field().data_type(), rows), &stored)).collect()
    }

    fn next_columns(&mut self) -> Result<Option<Vec<ArrayRef>>> {
        loop {
            if let Some((file, written, reader)) = &mut self.open
                && let Some(batch) = reader.next()
            {
                let (batch, file, written) =
                    (batch.map_err(|cause| file.file.error(cause))?, file.clone(), written.clone());
                let stored = |place: usize| file_column(&file, &batch, &written.columns[place].stored_name);
                return self.read_as_wanted(&written, batch.num_rows(), stored).map(Some);
            }
            (self.after, self.open) = (self.taken, None);
            let piece = self.register.pieces_that_count(self.after, self.through, self.counted_at).next();
            self.taken = piece.as_ref().map_or(self.taken, Piece::last);
            match piece {
                None => return Ok(None),
                Some(Piece::Memory(batch, written)) => {
                    return self
                        .read_as_wanted(&written, batch.num_rows(), |place| Ok(batch.column(place).clone()))
                        .map(Some);
                }
                Some(Piece::File(file)) => {
                    let reader = open_file(
                        &file,
                        self.columns.iter().map(|index| &self.table.columns[*index]),
                        self.after.commit..=self.through,
                    )?;
                    self.open = Some((file.clone(), self.register.definition_of(&file)?, reader));
                }
            }
        }
    }
}

/// The least and greatest `_commit` of a row group. `None` in a staged file, which lacks that column.
pub(crate) fn commit_bounds(group: &RowGroupMetaData) -> Option<RangeInclusive<CommitId>> {
    match group.columns().iter().rfind(|leaf| leaf.column_path().parts() == [COMMIT])?.statistics()? {
        Statistics::Int64(known) => Some(CommitId(*known.min_opt()?)..=CommitId(*known.max_opt()?)),
        _ => None,
    }
}

/// Reads those of `columns` that the file has, in the row groups that may have any of `commits`.
pub(super) fn open_file<'a>(
    file: &DataFile,
    columns: impl Iterator<Item = &'a Column>,
    commits: RangeInclusive<CommitId>,
) -> Result<ParquetRecordBatchReader> {
    let input = file.file.open_checked()?;
    let open = || -> Result<_, ParquetError> {
        let builder = ParquetRecordBatchReaderBuilder::try_new(input)?;
        let may_have = |group: &usize| {
            commit_bounds(builder.metadata().row_group(*group))
                .is_none_or(|own| own.end() >= commits.start() && own.start() <= commits.end())
        };
        let groups = (0..builder.metadata().num_row_groups()).filter(may_have).collect();
        let mask = ProjectionMask::roots(
            builder.parquet_schema(),
            columns.filter_map(|column| builder.schema().index_of(&column.stored_name).ok()),
        );
        let row_bytes =
            builder.metadata().row_groups().iter().map(|group| group.total_byte_size() / group.num_rows().max(1));
        // A dictionary hides the size of the values. But a full row group was cut by that size, so its count of rows tells too.
        let full_groups = builder.metadata().row_groups().iter().rev().skip(1).map(RowGroupMetaData::num_rows);
        let batch_rows = full_groups.fold(BATCH_BYTES / row_bytes.max().unwrap_or(1).max(1), i64::min);
        builder
            .with_row_groups(groups)
            .with_projection(mask)
            .with_batch_size((batch_rows as usize).clamp(1, BATCH_ROWS_MAX))
            .build()
    };
    open().map_err(|cause| file.file.error(cause))
}

pub(super) fn file_column(file: &DataFile, batch: &RecordBatch, name: &str) -> Result<ArrayRef> {
    match (batch.column_by_name(name), file.summary.staged_at, name) {
        (Some(column), ..) => Ok(column.clone()),
        (None, Some(_), COMMIT) => Ok(commit_column(file.summary.first.commit, batch.num_rows())),
        (None, Some(time), RECORDED_AT) => Ok(time_column(time, batch.num_rows())),
        _ => Err(file.file.error(format!("it has no column {name}"))),
    }
}
