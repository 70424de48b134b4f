//! A run as a Parquet file whose pages are small blocks, with an index of where each begins.
//! Scans read it as plain Parquet. Lookups decode single blocks, and cache them. It all blocks.
//!
//! Blocks are small because Parquet's usual page of 20,000 rows is too much to decode for one key. The files have no
//! dictionaries for the same reason. The index lies inside the file, so scans and lookups share one copy of the data.

use std::fs::File;
use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
};
use parquet::basic::Encoding;
use parquet::file::metadata::PageIndexPolicy;
use parquet::file::properties::EnabledStatistics;
use parquet::file::reader::ChunkReader;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};

use super::Index;
use super::shape::{Shape, with_hidden};
use super::sorted::Batches;
use crate::definitions::reserved_columns::HIDDEN_COLUMNS;
use crate::disk::file::StoredFile;
use crate::disk::shared_file::{BytesRead, SharedFile};
use crate::model::batch::relabel;
use crate::model::column::{Column, ColumnType};
use crate::model::error::Result;
use crate::model::limits::Limits;
use crate::parquet::writer::{ParquetWriter, batch_bytes, column_path, properties};

/// The footer entry that locates the index: Arrow IPC of each block's first key and commit.
const INDEX_ENTRY: &str = "asofdb.block-index";
const BLOCK_BYTES: usize = 64 << 10;
const GROUP_BLOCKS_MAX: usize = 128;
const SCAN_BLOCKS: usize = 8;
const OPEN_FILES_MAX: usize = 128;
/// A lookup checks a file against its checksum only up to this size, since the check reads the whole file.
const CHECKED_FOR_LOOKUP_BYTES_MAX: u64 = 1 << 20;
/// The column number under which a block's `Index` is cached. No real column has it.
const INDEX_COLUMN: usize = usize::MAX;

/// Decoded blocks, and open files, of all state tables.
#[derive(Debug)]
pub(crate) struct BlockCache {
    blocks: Cache<(u64, usize, usize), Block, BlockBytes>,
    files: Cache<u64, Arc<Opened>>,
    next_file: AtomicU64,
}

#[derive(Clone, Debug)]
enum Block {
    Index(Arc<Index>),
    Column(ArrayRef),
}

#[derive(Clone)]
struct BlockBytes;

impl Weighter<(u64, usize, usize), Block> for BlockBytes {
    fn weight(&self, _: &(u64, usize, usize), block: &Block) -> u64 {
        match block {
            Block::Index(index) => index.bytes() as u64,
            Block::Column(column) => column.get_array_memory_size() as u64,
        }
    }
}

impl BlockCache {
    pub(crate) fn new(bytes: usize) -> Self {
        Self {
            blocks: Cache::with_weighter(bytes / (16 << 10) + 1, bytes as u64, BlockBytes),
            files: Cache::new(OPEN_FILES_MAX),
            next_file: AtomicU64::new(0),
        }
    }
}

/// What a checkpoint records of a run's file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FileEntry {
    pub path: String,
    pub bytes: u64,
    block_rows: usize,
}

/// A run's Parquet file, read whole by scans and in cached blocks by lookups.
#[derive(Debug)]
pub(crate) struct RunFile {
    pub file: Arc<StoredFile>,
    pub entry: FileEntry,
    rows: usize,
    cache: Arc<BlockCache>,
    cache_id: u64,
}

#[derive(Debug)]
struct Opened {
    source: SharedFile,
    metadata: ArrowReaderMetadata,
    block_starts: Arc<Index>,
}

impl RunFile {
    pub(crate) fn new(file: Arc<StoredFile>, entry: FileEntry, rows: usize, cache: Arc<BlockCache>) -> Self {
        let cache_id = cache.next_file.fetch_add(1, Ordering::Relaxed);
        Self { file, entry, rows, cache, cache_id }
    }

    fn opened(&self, shape: &Shape, read: &BytesRead) -> Result<Arc<Opened>> {
        let open = || {
            if self.entry.bytes <= CHECKED_FOR_LOOKUP_BYTES_MAX && self.file.if_checked().is_none() {
                self.file.check().map(|_| read.add(self.entry.bytes))?;
            }
            self.open(self.file.open()?, shape, read).map(Arc::new).map_err(|cause| self.file.error(cause))
        };
        self.cache.files.get_or_insert_with(&self.cache_id, open)
    }

    fn open(&self, file: File, shape: &Shape, read: &BytesRead) -> Result<Opened, Box<dyn std::error::Error>> {
        let source = SharedFile::new(Arc::new(file), self.entry.bytes).counted(read);
        let options = ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Required);
        let metadata = ArrowReaderMetadata::load(&source, options)?;
        let entries = metadata.metadata().file_metadata().key_value_metadata();
        let place = entries.into_iter().flatten().find(|entry| entry.key == INDEX_ENTRY);
        let (offset, length) =
            place.and_then(|entry| entry.value.as_ref()?.split_once(',')).ok_or("it has no index")?;
        let ipc = source.get_bytes(offset.parse()?, length.parse()?)?;
        let starts = StreamReader::try_new(Cursor::new(ipc), None)?.next().ok_or("its index is empty")??;
        Ok(Opened { source, metadata, block_starts: Arc::new(Index::new(shape, starts.columns())?) })
    }

    /// The first key and commit of each block.
    pub(crate) fn block_starts(&self, shape: &Shape, read: &BytesRead) -> Result<Arc<Index>> {
        Ok(self.opened(shape, read)?.block_starts.clone())
    }

    pub(crate) fn batches(&self, shape: &Shape, columns: &[usize]) -> Result<Batches> {
        self.file.check()?;
        self.read(shape, columns, self.entry.block_rows * SCAN_BLOCKS, &BytesRead::default(), |builder| builder)
    }

    fn read(
        &self,
        shape: &Shape,
        columns: &[usize],
        batch_rows: usize,
        read: &BytesRead,
        narrow: impl FnOnce(ParquetRecordBatchReaderBuilder<SharedFile>) -> ParquetRecordBatchReaderBuilder<SharedFile>,
    ) -> Result<Batches> {
        let opened = self.opened(shape, read)?;
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(opened.source.counted(read), opened.metadata.clone());
        let mask = ProjectionMask::roots(builder.parquet_schema(), columns.iter().copied());
        let reader = narrow(builder.with_projection(mask).with_batch_size(batch_rows)).build();
        let (schema, file) = (Arc::new(shape.schema.project(columns)?), self.file.clone());
        Ok(Box::new(reader.map_err(|cause| self.file.error(cause))?.map(move |batch| {
            let batch = batch.map_err(|cause| file.error(cause))?;
            Ok(relabel(batch.columns(), &schema, batch.num_rows())?)
        })))
    }

    /// One batch for each of `blocks`. They and `columns` must be in ascending order.
    pub(crate) fn blocks(
        &self,
        shape: &Shape,
        columns: &[usize],
        blocks: &[usize],
        read: &BytesRead,
    ) -> Result<Batches> {
        let block_rows = self.entry.block_rows;
        self.read(shape, columns, block_rows, read, |builder| {
            // Every row group but the last has this many blocks.
            let group_blocks = (builder.metadata().row_group(0).num_rows() as usize).div_ceil(block_rows);
            let (mut groups, mut ranges) = (Vec::new(), Vec::new());
            for block in blocks {
                if groups.last() != Some(&(block / group_blocks)) {
                    groups.push(block / group_blocks);
                }
                let start = ((groups.len() - 1) * group_blocks + block % group_blocks) * block_rows;
                ranges.push(start..start + block_rows.min(self.rows - block * block_rows));
            }
            let end = ranges.last().map_or(0, |range| range.end);
            builder
                .with_row_groups(groups)
                .with_row_selection(RowSelection::from_consecutive_ranges(ranges.into_iter(), end))
        })
    }

    pub(crate) fn block_rows(&self) -> usize {
        self.entry.block_rows
    }

    fn read_blocks(
        &self,
        shape: &Shape,
        columns: &[usize],
        blocks: &[usize],
        read: &BytesRead,
    ) -> Result<Vec<RecordBatch>> {
        let batches = self.blocks(shape, columns, blocks, read)?.collect::<Result<Vec<_>>>()?;
        if batches.len() != blocks.len() {
            return Err(self.file.error("it has fewer rows than the catalog says"));
        }
        Ok(batches)
    }

    /// Takes `blocks` of one column from the cache, and reads those that are missing in one go.
    fn cached(
        &self,
        column: usize,
        blocks: &[usize],
        read: impl FnOnce(&[usize]) -> Result<Vec<Block>>,
    ) -> Result<impl Iterator<Item = Block>> {
        let key = |block: usize| (self.cache_id, column, block);
        let found: Vec<Option<Block>> = blocks.iter().map(|block| self.cache.blocks.get(&key(*block))).collect();
        let missing: Vec<usize> =
            blocks.iter().zip(&found).filter(|(_, found)| found.is_none()).map(|(block, _)| *block).collect();
        let fresh = if missing.is_empty() { Vec::new() } else { read(&missing)? };
        for (block, value) in missing.iter().zip(&fresh) {
            self.cache.blocks.insert(key(*block), value.clone());
        }

        let mut fresh = fresh.into_iter();
        Ok(found.into_iter().filter_map(move |block| block.or_else(|| fresh.next())))
    }

    pub(crate) fn indexes(&self, shape: &Shape, blocks: &[usize], read: &BytesRead) -> Result<Vec<Arc<Index>>> {
        let found = self.cached(INDEX_COLUMN, blocks, |missing| {
            let in_key_order: Vec<usize> = shape.options.key.iter().copied().chain([shape.since()]).collect();
            let mut columns = in_key_order.clone();
            columns.sort_unstable();
            let index = |batch: RecordBatch| {
                let column = |wanted: &usize| batch.column(columns.partition_point(|other| other < wanted)).clone();
                let index = Index::new(shape, &in_key_order.iter().map(column).collect::<Vec<_>>())?;
                Ok(Block::Index(Arc::new(index)))
            };
            self.read_blocks(shape, &columns, missing, read)?.into_iter().map(index).collect()
        })?;
        Ok(found.filter_map(|block| if let Block::Index(index) = block { Some(index) } else { None }).collect())
    }

    pub(crate) fn column(
        &self,
        shape: &Shape,
        column: usize,
        blocks: &[usize],
        read: &BytesRead,
    ) -> Result<Vec<ArrayRef>> {
        let found = self.cached(column, blocks, |missing| {
            let batches = self.read_blocks(shape, &[column], missing, read)?;
            Ok(batches.iter().map(|batch| Block::Column(batch.column(0).clone())).collect())
        })?;
        Ok(found.filter_map(|block| if let Block::Column(values) = block { Some(values) } else { None }).collect())
    }
}

impl Drop for RunFile {
    fn drop(&mut self) {
        self.cache.files.remove(&self.cache_id);
        let (blocks, id) = (&self.cache.blocks, self.cache_id);
        blocks.retain(|(file, ..), _| *file != id);
    }
}

/// Writes sorted versions as a run's file, with the index of its blocks.
pub(crate) struct RunWriter {
    file: Arc<StoredFile>,
    writer: ParquetWriter,
    block_rows: usize,
    rows: usize,
    index_columns: Vec<usize>,
    block_starts: Vec<RecordBatch>,
}

impl RunWriter {
    /// Sizes blocks by the width of the rows in `sample`.
    pub(crate) fn create(file: Arc<StoredFile>, shape: &Shape, limits: &Limits, sample: &RecordBatch) -> Result<Self> {
        let row_bytes = batch_bytes(sample).div_ceil(sample.num_rows().max(1)).max(1);
        let block_rows = (BLOCK_BYTES / row_bytes).next_power_of_two().min(limits.block_rows_max);
        let group_blocks = (limits.row_group_bytes_max / (block_rows * row_bytes)).clamp(1, GROUP_BLOCKS_MAX);

        // No dictionaries: reading one block would mean decoding its row group's whole dictionary.
        let columns = &shape.columns;
        let mut properties = properties(columns)
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_write_batch_size(block_rows)
            .set_data_page_row_count_limit(block_rows);
        for key in shape.options.key.iter().map(|index| &columns[*index]) {
            properties =
                properties.set_column_statistics_enabled(column_path(&key.stored_name), EnabledStatistics::Page);
        }
        let integers = columns.iter().filter(|column| matches!(column.kind, ColumnType::Int | ColumnType::BigInt));
        for name in integers.map(|column| column.stored_name.as_str()).chain(HIDDEN_COLUMNS) {
            properties = properties.set_column_encoding(column_path(name), Encoding::DELTA_BINARY_PACKED);
        }
        let schema = with_hidden(columns, Column::stored_field);
        let writer =
            ParquetWriter::create(file.clone(), schema, properties.build(), block_rows * group_blocks, usize::MAX)?;
        let index_columns = shape.options.key.iter().copied().chain([shape.since()]).collect();
        Ok(Self { file, writer, block_rows, rows: 0, index_columns, block_starts: Vec::new() })
    }

    pub(crate) fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let first = self.rows.next_multiple_of(self.block_rows) - self.rows;
        let starts: Vec<usize> = (first..batch.num_rows()).step_by(self.block_rows).collect();
        let indexes = UInt32Array::from_iter_values(starts.iter().map(|row| *row as u32));
        self.block_starts.push(take_record_batch(&batch.project(&self.index_columns)?, &indexes)?);
        // Parquet ends a page only between writes, so each write must stay within a block.
        let mut start = 0;
        for end in [first, batch.num_rows()].map(|end| end.min(batch.num_rows())) {
            self.writer.write(&batch.slice(start, end - start))?;
            start = end;
        }
        self.rows += batch.num_rows();
        Ok(())
    }

    /// Returns once the file is durable.
    pub(crate) fn finish(mut self, shape: &Shape, cache: Arc<BlockCache>) -> Result<RunFile> {
        let schema = Arc::new(shape.schema.project(&self.index_columns)?);
        let mut ipc = StreamWriter::try_new(Vec::new(), &schema)?;
        ipc.write(&concat_batches(&schema, &self.block_starts)?)?;
        self.writer.attach(INDEX_ENTRY, &ipc.into_inner()?)?;
        let (_, bytes) = self.writer.finish()?;
        let entry = FileEntry { path: self.file.relative.clone(), bytes, block_rows: self.block_rows };
        Ok(RunFile::new(self.file, entry, self.rows, cache))
    }
}
