//! A run as a Parquet file whose pages are small blocks, with an index of where each begins.
//! Scans read it as plain Parquet. Lookups decode single blocks, and cache them. It all blocks.
//!
//! Blocks are small because Parquet's usual page of 20,000 rows is too much to decode for one key. The files have no
//! dictionaries for the same reason. The index lies inside the file, so scans and lookups share one copy of the data.

use std::fs::File;
use std::io::Cursor;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::ipc::reader::StreamReader;
use asofdb_meter::unmetered;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
};
use parquet::file::metadata::PageIndexPolicy;
use parquet::file::reader::ChunkReader;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};

use super::Index;
use super::shape::{Shape, numbers};
use super::sorted::{BATCH_BYTES, BATCH_ROWS_MAX, Batches};
use crate::disk::file::StoredFile;
use crate::disk::sectors::crc;
use crate::disk::shared_file::{BytesRead, SharedFile};
use crate::model::batch::relabel;
use crate::model::error::{Error, Result};

/// The footer entry that locates the index: Arrow IPC of each block's first key, commit and row.
pub(super) const INDEX_ENTRY: &str = "asofdb.block-index";
/// The one that locates the checksums of the sectors.
pub(super) const SECTORS_ENTRY: &str = "asofdb.sectors";
const OPEN_FILES_MAX: usize = 128;
/// A file up to this size is checked whole when it is opened, which also mends a damaged copy of a remote one.
const CHECKED_WHOLE_BYTES_MAX: u64 = 1 << 20;
/// The column number under which a block's `Index` is cached. No real column has it.
const INDEX_COLUMN: usize = usize::MAX;

/// Decoded blocks, and open files, of all state tables.
#[derive(Debug)]
pub(crate) struct BlockCache {
    blocks: Cache<(u64, usize, usize), Block, BlockBytes>,
    files: Cache<u64, Arc<Opened>>,
    next_file: AtomicU64,
}

/// What becomes of the blocks that a lookup decodes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Caching {
    Keep,
    /// One pass over most of a table would push everything else out.
    Pass,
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
    /// A file of format version 1 has this many rows in each block, and its index does not say where each begins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) block_rows: Option<usize>,
    /// Where the sectors that have checksums end, and the checksum of all that follows. A file without is checked whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) end: Option<(u64, u32)>,
}

/// A run's Parquet file, read whole by scans and in cached blocks by lookups.
#[derive(Debug)]
pub(crate) struct RunFile {
    pub file: Arc<StoredFile>,
    pub entry: FileEntry,
    rows: usize,
    cache: Arc<BlockCache>,
    cache_id: u64,
    block_commits: OnceLock<Vec<[i64; 2]>>,
}

#[derive(Debug)]
struct Opened {
    source: SharedFile,
    metadata: ArrowReaderMetadata,
    block_starts: Arc<Index>,
    /// The first row of each block and of each row group. Each ends with the count of all rows.
    block_rows: Vec<usize>,
    group_rows: Vec<usize>,
}

impl Opened {
    fn rows_of(&self, block: usize) -> Range<usize> {
        self.block_rows[block]..self.block_rows[block + 1]
    }

    fn group_of(&self, block: usize) -> usize {
        self.group_rows.partition_point(|start| *start <= self.block_rows[block]) - 1
    }

    /// Without compression.
    fn row_bytes(&self, group: usize) -> usize {
        let group = self.metadata.metadata().row_group(group);
        (group.total_byte_size() / group.num_rows().max(1)).max(1) as usize
    }
}

/// What one Parquet reader reads.
struct Part {
    groups: Vec<usize>,
    rows: Option<RowSelection>,
    batch_rows: usize,
}

impl RunFile {
    pub(crate) fn new(file: Arc<StoredFile>, entry: FileEntry, rows: usize, cache: Arc<BlockCache>) -> Self {
        let cache_id = cache.next_file.fetch_add(1, Ordering::Relaxed);
        Self { file, entry, rows, cache, cache_id, block_commits: OnceLock::new() }
    }

    fn opened(&self, shape: &Shape, read: &BytesRead) -> Result<Arc<Opened>> {
        let open = || {
            let is_checked_whole = self.entry.end.is_none() || self.entry.bytes <= CHECKED_WHOLE_BYTES_MAX;
            if is_checked_whole && self.file.if_checked().is_none() {
                self.file.check().map(|_| read.add(self.entry.bytes))?;
            }
            self.open(self.file.open()?, shape, read).map(Arc::new).map_err(|cause| self.file.diagnose(cause))
        };
        unmetered(|| self.cache.files.get_or_insert_with(&self.cache_id, open))
    }

    fn open(&self, file: File, shape: &Shape, read: &BytesRead) -> Result<Opened, Box<dyn std::error::Error>> {
        let mut source = SharedFile::new(Arc::new(file), self.entry.bytes).counted(read);
        if let Some((start, sum)) = self.entry.end {
            let end = source.get_bytes(start, self.entry.bytes.saturating_sub(start) as usize)?;
            if crc(&end) != sum {
                return Err("its footer does not have its checksum".into());
            }
            source = source.ending_with(end);
        }
        let options = ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Required);
        let metadata = ArrowReaderMetadata::load(&source, options)?;
        let attached = |source: &SharedFile, name: &str| -> Result<_, Box<dyn std::error::Error>> {
            let entries = metadata.metadata().file_metadata().key_value_metadata();
            let place = entries.into_iter().flatten().find(|entry| entry.key == name);
            let (offset, length) =
                place.and_then(|entry| entry.value.as_ref()?.split_once(',')).ok_or("it has no index")?;
            Ok(source.get_bytes(offset.parse()?, length.parse()?)?)
        };
        if self.entry.end.is_some() {
            source = source.clone().checked_by(attached(&source, SECTORS_ENTRY)?);
        }
        let ipc = attached(&source, INDEX_ENTRY)?;
        let starts = StreamReader::try_new(Cursor::new(ipc), None)?.next().ok_or("its index is empty")??;
        let mut block_rows: Vec<usize> = match self.entry.block_rows {
            Some(each) => (0..self.rows).step_by(each).collect(),
            None => numbers(&starts, starts.num_columns() - 1).iter().map(|row| *row as usize).collect(),
        };
        block_rows.push(self.rows);
        let mut group_rows = vec![0];
        for group in metadata.metadata().row_groups() {
            group_rows.push(group_rows[group_rows.len() - 1] + group.num_rows() as usize);
        }
        Ok(Opened {
            source,
            metadata,
            block_starts: Arc::new(Index::new(shape, starts.columns())?),
            block_rows,
            group_rows,
        })
    }

    /// The first key and commit of each block.
    pub(crate) fn block_starts(&self, shape: &Shape, read: &BytesRead) -> Result<Arc<Index>> {
        Ok(self.opened(shape, read)?.block_starts.clone())
    }

    /// The first row of each block, and then the count of rows.
    pub(crate) fn block_rows(&self, shape: &Shape) -> Result<Vec<usize>> {
        Ok(self.opened(shape, &BytesRead::default())?.block_rows.clone())
    }

    /// How many of the first `blocks` fit in `bytes`. It is at least one.
    pub(crate) fn count_fitting(
        &self,
        shape: &Shape,
        blocks: impl Iterator<Item = usize>,
        mut bytes: usize,
    ) -> Result<usize> {
        let opened = self.opened(shape, &BytesRead::default())?;
        let sizes = blocks.map(|block| opened.rows_of(block).len() * opened.row_bytes(opened.group_of(block)));
        Ok(sizes.map_while(|size| bytes.checked_sub(size).map(|left| bytes = left)).count().max(1))
    }

    pub(crate) fn batches(&self, shape: &Shape, columns: &[usize]) -> Result<Batches> {
        if self.entry.end.is_none() {
            self.file.check()?;
        }
        let opened = self.opened(shape, &BytesRead::default())?;
        let parts = (0..opened.group_rows.len() - 1).map(|group| Part {
            groups: vec![group],
            rows: None,
            batch_rows: (BATCH_BYTES / 2 / opened.row_bytes(group)).clamp(1, BATCH_ROWS_MAX),
        });
        self.read(shape, columns, parts.collect(), &BytesRead::default())
    }

    /// One batch for each of `blocks`. They and `columns` must be in ascending order.
    pub(crate) fn blocks(
        &self,
        shape: &Shape,
        columns: &[usize],
        blocks: &[usize],
        read: &BytesRead,
    ) -> Result<Batches> {
        let opened = self.opened(shape, read)?;
        let part = |blocks: &[usize]| {
            // Rows are counted over just the row groups that are read.
            let (mut groups, mut ranges, mut end) = (Vec::new(), Vec::new(), 0);
            for block in blocks {
                let (group, rows) = (opened.group_of(*block), opened.rows_of(*block));
                if groups.last() != Some(&group) {
                    groups.push(group);
                    end += opened.group_rows[group + 1] - opened.group_rows[group];
                }
                let start = end - (opened.group_rows[group + 1] - rows.start);
                ranges.push(start..start + rows.len());
            }
            let last = ranges.last().map_or(0, |range| range.end);
            let rows = Some(RowSelection::from_consecutive_ranges(ranges.into_iter(), last));
            Part { groups, rows, batch_rows: opened.rows_of(blocks[0]).len() }
        };
        let alike = blocks.chunk_by(|one, other| opened.rows_of(*one).len() == opened.rows_of(*other).len());
        self.read(shape, columns, alike.map(part).collect(), read)
    }

    fn read(&self, shape: &Shape, columns: &[usize], parts: Vec<Part>, read: &BytesRead) -> Result<Batches> {
        let (opened, schema) = (self.opened(shape, read)?, Arc::new(shape.schema.project(columns)?));
        let (source, mask) = (
            opened.source.counted(read),
            ProjectionMask::roots(opened.metadata.parquet_schema(), columns.iter().copied()),
        );
        let batches = parts.into_iter().flat_map(move |Part { groups, rows, batch_rows }| {
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(source.clone(), opened.metadata.clone());
            let builder = builder.with_projection(mask.clone()).with_batch_size(batch_rows).with_row_groups(groups);
            let (reader, failure) =
                match rows.into_iter().fold(builder, |builder, rows| builder.with_row_selection(rows)).build() {
                    Ok(reader) => (Some(reader), None),
                    Err(cause) => (None, Some(Err(cause.into()))),
                };
            reader.into_iter().flatten().chain(failure)
        });
        let (file, cache, cache_id) = (self.file.clone(), self.cache.clone(), self.cache_id);
        Ok(Box::new(batches.map(move |batch| {
            let batch = batch.map_err(|cause| {
                // The next read opens it anew, as the file may have been put back by then.
                cache.files.remove(&cache_id);
                file.diagnose(cause)
            })?;
            Ok(relabel(batch.columns(), &schema, batch.num_rows())?)
        })))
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
        (blocks, caching): (&[usize], Caching),
        read: impl FnOnce(&[usize]) -> Result<Vec<Block>>,
    ) -> Result<impl Iterator<Item = Block>> {
        let key = |block: usize| (self.cache_id, column, block);
        let found: Vec<Option<Block>> = blocks.iter().map(|block| self.cache.blocks.get(&key(*block))).collect();
        let missing: Vec<usize> =
            blocks.iter().zip(&found).filter(|(_, found)| found.is_none()).map(|(block, _)| *block).collect();
        // The blocks are the cache's, and count against its limit.
        let fresh = unmetered(|| {
            let fresh = if missing.is_empty() { Vec::new() } else { read(&missing)? };
            let kept = missing.iter().zip(&fresh).filter(|_| caching == Caching::Keep);
            kept.for_each(|(block, value)| self.cache.blocks.insert(key(*block), value.clone()));
            Ok::<_, Error>(fresh)
        })?;

        let mut fresh = fresh.into_iter();
        Ok(found.into_iter().filter_map(move |block| block.or_else(|| fresh.next())))
    }

    pub(super) fn has_decoded(&self, block: usize) -> bool {
        self.cache.blocks.contains_key(&(self.cache_id, INDEX_COLUMN, block))
    }

    /// The first and the last commit in each block. It reads that column once.
    pub(crate) fn block_commits(&self, shape: &Shape) -> Result<&[[i64; 2]]> {
        if let Some(known) = self.block_commits.get() {
            return Ok(known);
        }
        let starts = self.block_rows(shape)?;
        let (mut all, mut block, mut row) = (unmetered(|| vec![[i64::MAX, 0]; starts.len() - 1]), 0, 0);
        for batch in self.batches(shape, &[shape.since()])? {
            for commit in numbers(&batch?, 0) {
                block += usize::from(starts.get(block + 1) == Some(&row));
                all[block] = [all[block][0].min(*commit), all[block][1].max(*commit)];
                row += 1;
            }
        }
        Ok(self.block_commits.get_or_init(|| all))
    }

    pub(crate) fn indexes(
        &self,
        shape: &Shape,
        blocks: (&[usize], Caching),
        read: &BytesRead,
    ) -> Result<Vec<Arc<Index>>> {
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
        blocks: (&[usize], Caching),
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
