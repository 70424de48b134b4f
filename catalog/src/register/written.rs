//! Reads a register's rows in order, each in the definition that it was written under. It blocks.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int64Type, TimestampMicrosecondType};
use blake3::Hash;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::reader::Length;

use super::data_file::{DataFile, Summary, staged_columns};
use super::events::{file_column, open_file};
use super::{Piece, Register, memory_schema, positions};
use crate::log::chain::Chunk;
use crate::log::chain::digest::Digester;
use crate::model::batch::relabel;
use crate::model::clock::Timestamp;
use crate::model::column::{COMMIT, SEQ};
use crate::model::error::{Error, Result};
use crate::model::evolve::adapt;
use crate::model::ids::{CommitId, Position, partition_point};
use crate::model::table::Table;

type Written = (RecordBatch, Arc<Table>);

/// With all the columns of `table`, which is the file's own definition.
pub(super) fn file_rows(
    file: &Arc<DataFile>,
    table: &Arc<Table>,
) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
    let (file, table, schema) = (file.clone(), table.clone(), memory_schema(&table.columns));
    Ok(open_file(&file, table.columns.iter(), CommitId(0)..=CommitId::LATEST)?.map(move |batch| {
        let batch = batch.map_err(|cause| file.file.error(cause))?;
        let columns = table.columns.iter().map(|column| {
            adapt(&file_column(&file, &batch, &column.stored_name)?, column, column, &column.kind.arrow())
        });
        Ok(relabel(&columns.collect::<Result<Vec<_>>>()?, &schema, batch.num_rows())?)
    }))
}

pub(super) fn position(batch: &RecordBatch, row: usize) -> Position {
    let (commits, seqs) = positions(batch);
    Position::new(commits[row], seqs[row])
}

impl Register {
    /// Checks the catalog's summary of each file against the file. Scans skip files by those summaries, and no hash
    /// covers them.
    pub(crate) fn check_summaries(&self) -> Vec<Error> {
        let files = self
            .pieces(Position::default(), CommitId::LATEST)
            .filter_map(|piece| if let Piece::File(data) = piece { Some(data) } else { None });
        files.filter_map(|data| self.check_summary(&data).err()).collect()
    }

    fn check_summary(&self, data: &DataFile) -> Result<()> {
        let (table, known, input) = (self.definition_of(data)?, &data.summary, data.file.open_checked()?);
        let footer = ParquetMetaDataReader::new().parse_and_finish(&input).map_err(|cause| data.file.error(cause))?;
        let (position_columns, mut ends) = (&table.columns[table.user_columns().len()..][..2], None);
        for batch in open_file(data, position_columns.iter(), CommitId(0)..=CommitId::LATEST)? {
            let batch = batch.map_err(|cause| data.file.error(cause))?;
            let (commits, seqs) = (file_column(data, &batch, COMMIT)?, file_column(data, &batch, SEQ)?);
            let at = |row| {
                Position::new(
                    commits.as_primitive::<Int64Type>().value(row),
                    seqs.as_primitive::<Int64Type>().value(row),
                )
            };
            ends = Some((ends.map_or(at(0), |(first, _)| first), at(batch.num_rows() - 1)));
        }
        let ((first, last), columns) = (
            ends.unwrap_or_default(),
            if known.staged_at.is_some() { staged_columns(&table) } else { table.columns.clone() },
        );
        let found = Summary {
            staged_at: known.staged_at,
            converted: known.converted.clone(),
            ..Summary::of((footer, input.len()), (known.revision, &columns), first, last)?
        };
        if found == *known { Ok(()) } else { Err(data.file.error("the catalog has other counts or bounds for it")) }
    }
}

/// Reads a register's rows in the types that they were written with, to check their digests.
pub(crate) struct WrittenRows {
    batches: Box<dyn Iterator<Item = Result<Written>> + Send>,
    next: Option<Written>,
}

/// What a chunk's rows are now.
pub(crate) struct Contents {
    pub hash: Hash,
    pub rows: u64,
    /// The least and the greatest `_recorded_at`.
    pub times: Option<[Timestamp; 2]>,
}

impl WrittenRows {
    fn of_pieces(register: &Arc<Register>, pieces: impl Iterator<Item = Piece> + Send + 'static) -> Self {
        let register = register.clone();
        let batches = pieces.flat_map(move |piece| -> Box<dyn Iterator<Item = Result<Written>> + Send> {
            let open = |file: &Arc<DataFile>| {
                register.definition_of(file).and_then(|table| Ok((file_rows(file, &table)?, table)))
            };
            match piece {
                Piece::Memory(batch, table) => Box::new([Ok((batch, table))].into_iter()),
                Piece::File(file) => match open(&file) {
                    Ok((batches, table)) => Box::new(batches.map(move |batch| Ok((batch?, table.clone())))),
                    Err(error) => Box::new([Err(error)].into_iter()),
                },
            }
        });
        Self { batches: Box::new(batches), next: None }
    }

    pub(super) fn of_files(register: &Arc<Register>, files: Vec<Arc<DataFile>>) -> Self {
        Self::of_pieces(register, files.into_iter().map(Piece::File))
    }

    pub(crate) fn all(register: &Arc<Register>) -> Self {
        Self::of_pieces(register, register.pieces(Position::default(), CommitId::LATEST))
    }

    /// Some of the next rows, if they lie before `end`.
    fn take_before(&mut self, end: Position) -> Result<Option<Written>> {
        while self.next.as_ref().is_none_or(|(batch, _)| batch.num_rows() == 0) {
            let Some(next) = self.batches.next().transpose()? else { return Ok(None) };
            self.next = Some(next);
        }
        let Some((batch, table)) = &mut self.next else { return Ok(None) };
        let count = partition_point(batch.num_rows(), |row| position(batch, row) < end);
        let taken = batch.slice(0, count);
        *batch = batch.slice(count, batch.num_rows() - count);
        Ok((count > 0).then(|| (taken, table.clone())))
    }

    /// Passes over the rows before `end`, and gives the place of the first.
    pub(crate) fn skip_to(&mut self, end: Position) -> Result<Option<Position>> {
        let mut first = None;
        while let Some((batch, _)) = self.take_before(end)? {
            first = first.or(Some(position(&batch, 0)));
        }
        Ok(first)
    }

    /// Chunks must be asked for in their order.
    pub(crate) fn contents(&mut self, chunk: &Chunk) -> Result<Contents> {
        self.skip_to(chunk.first)?;
        let (mut digester, mut rows, mut times) = (None, 0, None);
        while let Some((batch, table)) = self.take_before(chunk.end())? {
            digester
                .get_or_insert_with(|| Digester::new(table.user_columns()))
                .add(batch.columns(), positions(&batch).1)?;
            rows += batch.num_rows() as u64;
            for time in batch
                .column(batch.num_columns() - 1)
                .as_primitive::<TimestampMicrosecondType>()
                .values()
                .iter()
                .copied()
                .map(Timestamp)
            {
                times = Some(
                    times.map_or([time; 2], |[least, greatest]: [Timestamp; 2]| [least.min(time), greatest.max(time)]),
                );
            }
        }
        Ok(Contents { hash: digester.unwrap_or_default().finish(), rows, times })
    }
}
