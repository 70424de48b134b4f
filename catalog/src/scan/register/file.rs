//! A register's Parquet file, open for a scan.
//!
//! Reads block, and do so on the query's own thread: checking the file has brought it into the system's cache.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, make_array};
use arrow::buffer::Buffer;
use arrow::datatypes::{DECIMAL64_MAX_PRECISION, DataType, FieldRef, Fields, Schema, SchemaRef};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
};
use parquet::basic::{Encoding, Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, PageIndexPolicy, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::SchemaDescriptor;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::task::spawn_blocking;

use crate::disk::shared_file::SharedFile;
use crate::model::column::Column;
use crate::model::error::Result;
use crate::model::ids::CommitId;
use crate::model::table::Table;
use crate::parquet::encoding::dictionary::Coded;
use crate::parquet::encoding::differences::decode_differences;
use crate::register::data_file::DataFile;
use crate::register::events::commit_bounds;

/// A cache of Parquet footers, by the file's path, which is never used twice.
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
        // The estimate of items is low on purpose, so that the cache has few shards, and each has room for a large footer.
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
        let file = match (stored.if_checked(), stored.clone()) {
            (Some(_in_use), _) => stored.open()?,
            (None, stored) => spawn_blocking(move || stored.open_checked()).await??,
        };
        let source = SharedFile::new(Arc::new(file), data.summary.bytes);
        let footer = footers.0.get_or_insert_with(&stored.relative, || Footer::read(&source));
        Ok(Arc::new(Self { data: data.clone(), written, footer: footer.map_err(|cause| stored.error(cause))?, source }))
    }

    pub(super) fn groups(&self) -> &[RowGroupMetaData] {
        self.footer.metadata.metadata().row_groups()
    }

    pub(super) fn parquet_schema(&self) -> &SchemaDescriptor {
        self.footer.metadata.parquet_schema()
    }

    /// The row groups that may have rows of `commit` or before.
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

    /// Gives `read` the pages of a column that is not nested, with the type that they are to have, if they use `encoding`.
    fn decode<T>(
        &self,
        (group, column, encoding): (usize, &Column, Encoding),
        read: impl FnOnce(
            SerializedPageReader<SharedFile>,
            &ColumnChunkMetaData,
            &DataType,
        ) -> Result<Option<T>, ParquetError>,
    ) -> Result<Option<T>> {
        let (root, schema, metadata) = (self.root(column)?, self.parquet_schema(), &self.footer.metadata);
        let leaf = (root..schema.num_columns()).find(|leaf| schema.get_column_root_idx(*leaf) == root);
        let Some(leaf) = leaf.filter(|_| !column.kind.is_nested()) else { return Ok(None) };
        let chunk = self.groups()[group].column(leaf);
        if !chunk.encodings_mask().is_set(encoding) {
            return Ok(None);
        }
        let pages = metadata
            .metadata()
            .offset_index()
            .and_then(|index| Some(index.get(group)?.get(leaf)?.page_locations().clone()));
        SerializedPageReader::new(Arc::new(self.source.clone()), chunk, self.rows(group), pages)
            .and_then(|pages| read(pages, chunk, metadata.schema().field(root).data_type()))
            .map_err(|cause| self.data.file.error(cause))
    }

    pub(super) fn rows(&self, group: usize) -> usize {
        self.groups()[group].num_rows() as usize
    }

    /// `None` unless all of the column's chunk is coded by one dictionary.
    pub(super) fn coded(&self, group: usize, column: &Column) -> Result<Option<Coded>> {
        self.decode((group, column, Encoding::RLE_DICTIONARY), |pages, chunk, kind| {
            Coded::decode(pages, chunk.column_descr(), kind, self.rows(group))
        })
    }

    fn differences(&self, group: usize, column: &Column) -> Result<Option<ArrayRef>> {
        self.decode((group, column, Encoding::DELTA_BINARY_PACKED), |pages, chunk, kind| {
            let Some((values, nulls)) = decode_differences(pages, chunk.column_descr(), self.rows(group))? else {
                return Ok(None);
            };
            let narrow = values.iter().map(|value| *value as i32);
            let buffer = match (chunk.column_type(), kind.primitive_width()) {
                (Type::INT32, Some(4)) => Buffer::from_vec(narrow.collect()),
                (Type::INT32, _) => Buffer::from_vec(narrow.map(i64::from).collect()),
                _ => Buffer::from_vec(values),
            };
            Ok(Some(make_array(
                ArrayData::builder(kind.clone()).len(self.rows(group)).nulls(nulls).add_buffer(buffer).build()?,
            )))
        })
    }

    /// Decodes `rows` of one column. If they are a small part of the row group, only their pages are read.
    pub(super) fn plain(&self, group: usize, column: &Column, rows: Range<usize>) -> Result<ArrayRef> {
        if rows.len() > self.rows(group) / 4
            && let Some(all) = self.differences(group, column)?
        {
            return Ok(all.slice(rows.start, rows.len()));
        }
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
