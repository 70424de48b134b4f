//! Writes a register's published data files. It blocks.
//!
//! A staged file lacks `_commit` and `_recorded_at`, which other engines need as real columns. Its column chunks are
//! copied as they are, and only those two are encoded, which saves decoding and compressing a load again.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use parquet::arrow::arrow_writer::compute_leaves;
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use uuid::Uuid;

use super::append::{as_stored, create_writer};
use super::data_file::{DataFile, Summary, stored_schema};
use super::events::rows_between;
use super::hudi::instant::Instant;
use super::publish::RegisterContext;
use super::written::{file_rows, position};
use super::{Piece, Register, commit_column, positions, time_column};
use crate::disk::file::StoredFile;
use crate::disk::{Folder, REGISTERS};
use crate::model::column::Column;
use crate::model::error::Result;
use crate::model::formats::Format;
use crate::model::ids::{CommitId, Position};
use crate::model::limits::Limits;
use crate::model::table::Table;
use crate::parquet::writer::ParquetWriter;

pub(super) const ALL_COMMITS: RangeInclusive<CommitId> = CommitId::FIRST..=CommitId::LATEST;

/// Where new files go, and how they are named.
pub(crate) struct Output {
    folder: Arc<Folder>,
    limits: Limits,
    location: String,
    /// Set if the register is exposed to Hudi, which wants its files at the root, named by the commit that adds them.
    instant: Option<Instant>,
}

pub(super) fn location(table: &Table) -> String {
    format!("{REGISTERS}/{}", table.folder_name())
}

impl Output {
    /// For the files of one publication.
    pub(super) fn new(context: &RegisterContext, register: &Register) -> Result<Self> {
        let is_hudi =
            register.contents.lock().definitions.last().is_some_and(|last| last.formats().contains(&Format::Hudi));
        Ok(Self {
            folder: context.folder.clone(),
            limits: context.limits.clone(),
            location: location(&*register.definition(0)?),
            instant: is_hudi.then(Instant::next),
        })
    }

    fn new_file(&self, first: CommitId) -> Result<Arc<StoredFile>> {
        match &self.instant {
            Some(instant) => self.folder.new_file(&self.location, &instant.new_file_name()),
            None => self
                .folder
                .new_file(&format!("{}/data", self.location), &format!("{:012}-{}.parquet", first.0, Uuid::new_v4())),
        }
    }

    /// The same file under a new name.
    pub(super) fn link(&self, data: &DataFile) -> Result<Arc<DataFile>> {
        let file = self.new_file(data.summary.first.commit)?;
        file.link_to(&data.file).map(|()| Arc::new(DataFile { file, summary: data.summary.clone() }))
    }

    /// One file with the rows of `batches`, if they have any. `converted` are the columns of `table` that its revision lacks.
    pub(super) fn write_rows(
        &self,
        (table, converted): (&Arc<Table>, &[Column]),
        batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<Option<Arc<DataFile>>> {
        let mut batches = batches.filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0));
        let Some(first) = batches.next().transpose()? else { return Ok(None) };
        let pieces =
            [Ok(first.clone())].into_iter().chain(batches).map(|batch| Ok(Piece::Memory(batch?, table.clone())));
        let mut data = self.write_file(table, position(&first, 0), pieces)?;
        data.summary.converted = converted.to_vec();
        Ok(Some(Arc::new(data)))
    }

    /// A file with the rows that one of `register` has of some commits, if it has any.
    pub(super) fn copy_part(
        &self,
        register: &Register,
        file: &Arc<DataFile>,
        commits: RangeInclusive<CommitId>,
    ) -> Result<Option<Arc<DataFile>>> {
        let (table, after) = (register.definition_of(file)?, Position::end_of(commits.start().previous()));
        let part = |batch: RecordBatch| {
            let (own, seqs) = positions(&batch);
            let rows = rows_between(own, seqs, after, *commits.end());
            batch.slice(rows.start, rows.len())
        };
        self.write_rows((&table, &file.summary.converted), file_rows(file, &table)?.map(|batch| batch.map(part)))
    }

    /// One file for each stretch of rows in memory that share a definition, and one for each staged file.
    pub(super) fn write(&self, register: &Register, pieces: &[Piece]) -> Result<Vec<Arc<DataFile>>> {
        let stretches = pieces
            .chunk_by(|a, b| matches!((a, b), (Piece::Memory(..), Piece::Memory(..))) && a.revision() == b.revision());
        let write = |stretch: &[Piece]| match stretch {
            [Piece::File(staged)] if register.lacks_stand_ins(staged) => self.copy_part(register, staged, ALL_COMMITS),
            _ => {
                let (table, first) = (register.definition(stretch[0].revision())?, stretch[0].first());
                Ok(Some(Arc::new(self.write_file(&table, first, stretch.iter().cloned().map(Ok))?)))
            }
        };
        stretches.filter_map(|stretch| write(stretch).transpose()).collect()
    }

    fn write_file(
        &self,
        table: &Table,
        first: Position,
        pieces: impl Iterator<Item = Result<Piece>>,
    ) -> Result<DataFile> {
        let file = self.new_file(first.commit)?;
        let mut writer = create_writer(&file, &table.columns, &self.limits)?;
        let mut last = first;
        for piece in pieces {
            match &piece? {
                Piece::Memory(batch, _) => {
                    writer.write(&as_stored(&table.columns, batch)?)?;
                    last = position(batch, batch.num_rows() - 1);
                }
                Piece::File(staged) => {
                    let schema = stored_schema(&table.columns);
                    copy_staged(staged, &staged.file.open_checked()?, &schema, &mut writer)
                        .map_err(|cause| staged.file.error(cause))?;
                    last = staged.summary.last;
                }
            }
        }
        Ok(DataFile { file, summary: Summary::of(writer.finish()?, (table.revision(), &table.columns), first, last)? })
    }
}

/// Copies a staged file's columns as they are encoded, and adds `_commit` and `_recorded_at`.
fn copy_staged(
    staged: &DataFile,
    source: &std::fs::File,
    schema: &SchemaRef,
    writer: &mut ParquetWriter,
) -> Result<(), ParquetError> {
    let footer =
        ParquetMetaDataReader::new().with_page_index_policy(PageIndexPolicy::Optional).parse_and_finish(source)?;
    if footer.offset_index().is_none_or(|groups| {
        groups.iter().zip(footer.row_groups()).any(|(index, group)| index.len() != group.num_columns())
    }) {
        return Err(ParquetError::General("it has no page index".into()));
    }
    let (commit, time) = (staged.summary.first.commit, staged.summary.staged_at.unwrap_or_default());
    let (writer, factory) = writer.parts();
    for (index, group) in footer.row_groups().iter().enumerate() {
        let rows = usize::try_from(group.num_rows())?;
        // Parquet counts leaves, and the user's nested columns may have several each.
        let seq_leaf = group.num_columns() - 1;
        let mut encoders = factory.create_column_writers(index)?.into_iter().skip(seq_leaf).step_by(2);
        let mut constant = |from_end: usize, values| {
            let mut encoder = encoders.next().ok_or_else(|| ParquetError::General("it has other columns".into()))?;
            for leaf in compute_leaves(schema.field(schema.fields().len() - from_end), &values)? {
                encoder.write(&leaf)?;
            }
            encoder.close()
        };
        let mut output = writer.next_row_group()?;
        for leaf in 0..seq_leaf {
            output.append_column(source, encoded_column(&footer, index, leaf))?;
        }
        constant(3, commit_column(commit, rows))?.append_to_row_group(&mut output)?;
        output.append_column(source, encoded_column(&footer, index, seq_leaf))?;
        constant(1, time_column(time, rows))?.append_to_row_group(&mut output)?;
        output.close()?;
    }
    Ok(())
}

fn encoded_column(footer: &ParquetMetaData, group: usize, leaf: usize) -> ColumnCloseResult {
    let metadata = footer.row_group(group).column(leaf).clone();
    let column_index = footer.column_index().and_then(|index| index.get(group)?.get(leaf));
    ColumnCloseResult {
        bytes_written: metadata.compressed_size().unsigned_abs(),
        rows_written: footer.row_group(group).num_rows().unsigned_abs(),
        metadata,
        bloom_filter: None,
        column_index: column_index.filter(|index| !matches!(index, ColumnIndexMetaData::NONE)).cloned(),
        offset_index: footer.offset_index().and_then(|index| index.get(group)?.get(leaf)).cloned(),
    }
}
