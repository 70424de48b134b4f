//! A register's Parquet file, open for a scan.
//!
//! Reads block, and do so on the query's own thread: checking the file has brought it into the system's cache.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DECIMAL64_MAX_PRECISION, DataType, FieldRef, Fields, Schema, SchemaRef};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
};
use parquet::basic::Encoding;
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::SchemaDescriptor;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::task::spawn_blocking;

use super::dictionary::Coded;
use crate::register::DataFile;
use crate::register::events::commit_bounds;
use crate::shared_file::SharedFile;
use crate::{Column, CommitId, Result, Table};

/// By the file's path, which is never used twice.
#[derive(Debug)]
pub(crate) struct Footers(Cache<String, Footer, FooterBytes>);

#[derive(Clone, Debug)]
pub(super) struct Footer {
    /// The file's own types. `metadata` has those that are quickest to decode.
    pub stored: SchemaRef,
    metadata: ArrowReaderMetadata,
}

#[derive(Clone)]
struct FooterBytes;

impl Weighter<String, Footer> for FooterBytes {
    fn weight(&self, _: &String, footer: &Footer) -> u64 {
        footer.metadata.metadata().memory_size() as u64
    }
}

impl Footers {
    pub(crate) fn new(bytes: usize) -> Self {
        // Few items are announced, so that there are few shards, and each has room for a large footer.
        Self(Cache::with_weighter(32, bytes as u64, FooterBytes))
    }
}

impl Footer {
    fn read(source: &SharedFile) -> Result<Self, ParquetError> {
        let options = ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Optional);
        let plain = ArrowReaderMetadata::load(source, options.clone())?;
        let quick = |field: &FieldRef| {
            field.as_ref().clone().with_data_type(match *field.data_type() {
                DataType::Utf8 => DataType::Utf8View,
                DataType::Decimal128(precision @ ..=DECIMAL64_MAX_PRECISION, scale) => {
                    DataType::Decimal64(precision, scale)
                }
                ref other => other.clone(),
            })
        };
        let schema = Arc::new(Schema::new(plain.schema().fields().iter().map(quick).collect::<Fields>()));
        let metadata = ArrowReaderMetadata::try_new(plain.metadata().clone(), options.with_schema(schema))?;
        Ok(Self { stored: plain.schema().clone(), metadata })
    }
}

pub(super) struct OpenFile {
    pub data: Arc<DataFile>,
    pub written: Arc<Table>,
    pub footer: Footer,
    source: SharedFile,
}

impl OpenFile {
    /// Refuses a damaged file before any of its rows is given.
    pub(super) async fn open(data: &Arc<DataFile>, written: Arc<Table>, footers: &Footers) -> Result<Arc<Self>> {
        let stored = &data.file;
        if !stored.is_checked() {
            let stored = stored.clone();
            spawn_blocking(move || stored.check()).await??;
        }
        let source = SharedFile::new(
            Arc::new(File::open(&stored.path).map_err(|cause| stored.error(cause))?),
            data.summary.bytes,
        );
        let footer = footers.0.get_or_insert_with(&stored.relative, || Footer::read(&source));
        Ok(Arc::new(Self { data: data.clone(), written, footer: footer.map_err(|cause| stored.error(cause))?, source }))
    }

    pub(super) fn groups(&self) -> &[RowGroupMetaData] {
        self.footer.metadata.metadata().row_groups()
    }

    pub(super) fn parquet_schema(&self) -> &SchemaDescriptor {
        self.footer.metadata.parquet_schema()
    }

    /// Those that may have rows of `commit` or before.
    pub(super) fn groups_through(&self, commit: CommitId) -> Range<usize> {
        let is_later = |group| commit_bounds(group).is_some_and(|commits| *commits.start() > commit);
        0..self.groups().iter().position(is_later).unwrap_or(self.groups().len())
    }

    /// Whether a row group may have rows of later commits.
    pub(super) fn goes_past(&self, group: usize, commit: CommitId) -> bool {
        self.data.summary.last.commit > commit
            && commit_bounds(&self.groups()[group]).is_none_or(|commits| *commits.end() > commit)
    }

    fn root(&self, column: &Column) -> Result<usize> {
        self.footer.stored.index_of(&column.stored_name).map_err(|cause| self.data.file.error(cause))
    }

    /// `None` unless all of the column's chunk is coded by one dictionary.
    pub(super) fn coded(&self, group: usize, column: &Column) -> Result<Option<Coded>> {
        let (root, schema, metadata) = (self.root(column)?, self.parquet_schema(), &self.footer.metadata);
        let leaf = (root..schema.num_columns()).find(|leaf| schema.get_column_root_idx(*leaf) == root);
        let Some(leaf) = leaf.filter(|_| !column.kind.is_nested()) else { return Ok(None) };
        let (chunk, rows) = (self.groups()[group].column(leaf), self.groups()[group].num_rows() as usize);
        if !chunk.page_encoding_stats_mask().is_some_and(|mask| mask.is_only(Encoding::RLE_DICTIONARY)) {
            return Ok(None);
        }
        let pages = metadata
            .metadata()
            .offset_index()
            .and_then(|index| Some(index.get(group)?.get(leaf)?.page_locations().clone()));
        SerializedPageReader::new(Arc::new(self.source.clone()), chunk, rows, pages)
            .and_then(|pages| {
                Coded::decode(pages, chunk.column_descr(), metadata.schema().field(root).data_type(), rows)
            })
            .map_err(|cause| self.data.file.error(cause))
    }

    /// Pages outside `rows` are not read.
    pub(super) fn plain(&self, group: usize, column: &Column, rows: Range<usize>) -> Result<ArrayRef> {
        let mask = ProjectionMask::roots(self.parquet_schema(), [self.root(column)?]);
        let read = || -> Result<ArrayRef, ParquetError> {
            let reader =
                ParquetRecordBatchReaderBuilder::new_with_metadata(self.source.clone(), self.footer.metadata.clone())
                    .with_row_groups(vec![group])
                    .with_projection(mask)
                    .with_row_selection(RowSelection::from_consecutive_ranges([rows.clone()].into_iter(), rows.end))
                    .with_batch_size(rows.len())
                    .build()?;
            match &reader.collect::<Result<Vec<_>, _>>()?[..] {
                [only] if only.num_rows() == rows.len() => Ok(only.column(0).clone()),
                _ => Err(ParquetError::EOF("a column has fewer rows than its row group".into())),
            }
        };
        read().map_err(|cause| self.data.file.error(cause))
    }
}
