//! Writes sorted versions as a run's file, with the index of its blocks and the checksums of its sectors. It blocks.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_arrays};
use arrow::ipc::writer::StreamWriter;
use parquet::basic::Encoding;
use parquet::file::properties::EnabledStatistics;

use super::file::{BlockCache, FileEntry, INDEX_ENTRY, RunFile, SECTORS_ENTRY};
use super::shape::{Shape, with_hidden};
use super::sorted::SortKey;
use crate::definitions::reserved_columns::HIDDEN_COLUMNS;
use crate::disk::file::StoredFile;
use crate::disk::sectors::{SECTOR_BYTES, crc};
use crate::model::batch::{batch_bytes, rows_bytes, slices};
use crate::model::column::{Column, ColumnType};
use crate::model::error::{Error, Result};
use crate::model::limits::Limits;
use crate::parquet::writer::{ParquetWriter, column_path, properties};

const BLOCK_BYTES: usize = 64 << 10;
/// Each column of a block is a page with a fixed cost, so a table of many columns has larger blocks.
const PAGE_BYTES: usize = 1 << 10;
/// Where rows differ much in size, blocks have fewer rows, until none has more than this or each has one row.
const BLOCK_BYTES_MAX: usize = 1 << 20;
const GROUP_BLOCKS_MAX: usize = 128;

/// Each row group has blocks of its own size, by the width of its rows.
pub(crate) struct RunWriter {
    file: Arc<StoredFile>,
    writer: ParquetWriter,
    block_rows_max: usize,
    group_bytes_max: usize,
    /// The rows for the next row group, with their count and their bytes.
    pending: (Vec<RecordBatch>, usize, usize),
    rows: usize,
    key: SortKey,
    index_columns: Vec<usize>,
    block_starts: Vec<RecordBatch>,
}

impl RunWriter {
    pub(crate) fn create(file: Arc<StoredFile>, shape: &Shape, limits: &Limits) -> Result<Self> {
        // No dictionaries: reading one block would mean decoding its row group's whole dictionary.
        let columns = &shape.columns;
        let mut properties =
            properties(columns).set_dictionary_enabled(false).set_statistics_enabled(EnabledStatistics::Chunk);
        for key in shape.options.key.iter().map(|index| &columns[*index]) {
            properties =
                properties.set_column_statistics_enabled(column_path(&key.stored_name), EnabledStatistics::Page);
        }
        let integers = columns.iter().filter(|column| matches!(column.kind, ColumnType::Int | ColumnType::BigInt));
        for name in integers.map(|column| column.stored_name.as_str()).chain(HIDDEN_COLUMNS) {
            properties = properties.set_column_encoding(column_path(name), Encoding::DELTA_BINARY_PACKED);
        }
        Ok(Self {
            writer: ParquetWriter::create_paged(
                file.clone(),
                with_hidden(columns, Column::stored_field),
                properties.build(),
            )?,
            file,
            block_rows_max: limits.block_rows_max,
            group_bytes_max: limits.row_group_bytes_max,
            pending: Default::default(),
            rows: 0,
            key: shape.key.clone(),
            index_columns: shape.options.key.iter().copied().chain([shape.since()]).collect(),
            block_starts: Vec::new(),
        })
    }

    pub(crate) fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        for part in slices(batch, self.group_bytes_max.min(BLOCK_BYTES_MAX)) {
            let (batches, rows, bytes) = &mut self.pending;
            (*rows, *bytes) = (*rows + part.num_rows(), *bytes + batch_bytes(&part));
            batches.push(part);
            if *bytes >= self.group_bytes_max.min(2 * GROUP_BLOCKS_MAX * BLOCK_BYTES)
                || *rows >= GROUP_BLOCKS_MAX * self.block_rows_max
            {
                self.end_group(false)?;
            }
        }
        Ok(())
    }

    fn end_group(&mut self, is_last: bool) -> Result<()> {
        let (batches, count, bytes) = std::mem::take(&mut self.pending);
        let Some(first) = batches.first() else { return Ok(()) };
        let all = concat_batches(first.schema_ref(), &batches)?;
        drop(batches);
        let block_bytes = BLOCK_BYTES.max(PAGE_BYTES * all.num_columns());
        let mut block_rows = (block_bytes * count / bytes.max(1)).next_power_of_two().min(self.block_rows_max);
        let is_large = |start: usize, rows: usize| rows_bytes(&all, start..count.min(start + rows)) > BLOCK_BYTES_MAX;
        while block_rows > 1 && (0..count).step_by(block_rows).any(|start| is_large(start, block_rows)) {
            block_rows /= 2;
        }
        // What fills no block waits for the next group, since blocks of one size are read together.
        let written = if is_last || count < block_rows { count } else { count / block_rows * block_rows };
        if written < count {
            let rest = all.slice(written, count - written);
            self.pending = (vec![rest.clone()], rest.num_rows(), batch_bytes(&rest));
        }
        let starts = UInt32Array::from_iter_values((0..written as u32).step_by(block_rows));
        let rows = Int64Array::from_iter_values(starts.values().iter().map(|row| self.rows as i64 + i64::from(*row)));
        let mut index = take_arrays(all.project(&self.index_columns)?.columns(), &starts, None)?;
        self.key.shorten(&mut index);
        let index = index.into_iter().chain([Arc::new(rows) as ArrayRef]).map(|values| ("", values, true));
        self.block_starts.push(RecordBatch::try_from_iter_with_nullable(index)?);
        self.rows += written;
        self.writer.write_group(all.slice(0, written), block_rows)
    }

    /// Returns once the file is durable.
    pub(crate) fn finish(mut self, cache: Arc<BlockCache>) -> Result<RunFile> {
        self.end_group(true)?;
        let schema =
            self.block_starts.first().ok_or_else(|| Error::internal("A run of state history is empty."))?.schema();
        let mut ipc = StreamWriter::try_new(Vec::new(), &schema)?;
        ipc.write(&concat_batches(&schema, &self.block_starts)?)?;
        self.writer.attach(INDEX_ENTRY, &ipc.into_inner()?)?;
        let sectors = self.writer.sector_table()?;
        self.writer.attach(SECTORS_ENTRY, &sectors)?;
        let ((_, bytes), start) = (self.writer.finish()?, (sectors.len() / size_of::<u32>() * SECTOR_BYTES) as u64);
        let mut end = vec![0; (bytes - start) as usize];
        self.file.open()?.read_exact_at(&mut end, start).map_err(|cause| self.file.error(cause))?;
        let entry =
            FileEntry { path: self.file.relative.clone(), bytes, block_rows: None, end: Some((start, crc(&end))) };
        Ok(RunFile::new(self.file, entry, self.rows, cache))
    }
}
