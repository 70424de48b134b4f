//! Writes one Parquet file, encoding its row groups on several cores. It blocks.

use std::collections::VecDeque;

use std::sync::Arc;
use std::thread::JoinHandle;

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves,
};
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::ColumnPath;

use crate::folder::{FileWriter, StoredFile};
use crate::{Column, Result};

const ENCODERS_MAX: usize = 4;

type Encoded = Result<Vec<ArrowColumnChunk>, ParquetError>;

/// Changes the settings for one row group, given its rows.
type Choose = fn(WriterPropertiesBuilder, &[RecordBatch]) -> Result<WriterPropertiesBuilder, ArrowError>;

pub(crate) struct ParquetWriter {
    file: Arc<StoredFile>,
    schema: SchemaRef,
    writer: SerializedFileWriter<FileWriter>,
    factory: ArrowRowGroupWriterFactory,
    choose: Option<Choose>,
    group_rows_max: usize,
    group_bytes_max: usize,
    group: Vec<RecordBatch>,
    group_rows: usize,
    group_bytes: usize,
    encoding: VecDeque<JoinHandle<Encoded>>,
}

/// The settings that all our Parquet files share.
pub(crate) fn properties(columns: &[Column]) -> WriterPropertiesBuilder {
    let builder = WriterProperties::builder().set_compression(Compression::SNAPPY);
    // Statistics leave out NaN, which SQL sorts last, so pruning by them would lose rows.
    columns.iter().filter(|column| column.kind.is_float()).fold(builder, |builder, column| {
        builder.set_column_statistics_enabled(column_path(&column.stored_name), EnabledStatistics::None)
    })
}

/// `ColumnPath::from` would split a name at its dots.
pub(crate) fn column_path(name: &str) -> ColumnPath {
    ColumnPath::new(vec![name.to_owned()])
}

/// The bytes that a batch's own rows take, even if it is a slice of something larger.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    let bytes = |column: &dyn Array| {
        column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_array_memory_size())
    };
    batch.columns().iter().map(|column| bytes(column)).sum()
}

impl ParquetWriter {
    /// A row group ends at exactly `group_rows_max` rows, or soon after `group_bytes_max`.
    pub(crate) fn create(
        file: Arc<StoredFile>,
        schema: SchemaRef,
        properties: WriterProperties,
        group_rows_max: usize,
        group_bytes_max: usize,
    ) -> Result<Self> {
        let output = file.create()?;
        let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
        let (writer, factory) = ArrowWriter::try_new_with_options(output, schema.clone(), options)
            .and_then(ArrowWriter::into_serialized_writer)
            .map_err(|cause| file.error(cause))?;
        Ok(Self {
            file,
            schema,
            writer,
            factory,
            choose: None,
            group_rows_max,
            group_bytes_max,
            group: Vec::new(),
            group_rows: 0,
            group_bytes: 0,
            encoding: VecDeque::new(),
        })
    }

    pub(crate) fn choosing(self, choose: Choose) -> Self {
        Self { choose: Some(choose), ..self }
    }

    pub(crate) fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let row_bytes = batch_bytes(batch).div_ceil(batch.num_rows().max(1)).max(1);
        let mut offset = 0;
        while offset < batch.num_rows() {
            let rows = (batch.num_rows() - offset)
                .min(self.group_rows_max - self.group_rows)
                .min((self.group_bytes_max - self.group_bytes).div_ceil(row_bytes));
            self.group.push(batch.slice(offset, rows));
            offset += rows;
            self.group_rows += rows;
            self.group_bytes += rows * row_bytes;
            if self.group_rows == self.group_rows_max || self.group_bytes >= self.group_bytes_max {
                self.end_group().map_err(|cause| self.file.error(cause))?;
            }
        }
        Ok(())
    }

    pub(crate) fn bytes_written(&self) -> u64 {
        self.writer.bytes_written() as u64
    }

    fn end_group(&mut self) -> Result<(), ParquetError> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.append_encoded(cores.min(ENCODERS_MAX) - 1)?;
        let index = self.writer.flushed_row_groups().len() + self.encoding.len();
        let writers = match self.choose {
            Some(choose) => {
                // The crate takes a column's settings from a file's, so they come from a file that is never written.
                let properties =
                    choose(WriterProperties::clone(self.writer.properties()).into_builder(), &self.group)?.build();
                let file = SerializedFileWriter::new(
                    std::io::sink(),
                    self.writer.schema_descr().root_schema_ptr(),
                    Arc::new(properties),
                )?;
                ArrowRowGroupWriterFactory::new(&file, self.schema.clone()).create_column_writers(index)?
            }
            None => self.factory.create_column_writers(index)?,
        };
        let (schema, batches) = (self.schema.clone(), std::mem::take(&mut self.group));
        (self.group_rows, self.group_bytes) = (0, 0);
        let encoder = std::thread::Builder::new().spawn(move || encode(&schema, writers, &batches))?;
        self.encoding.push_back(encoder);
        Ok(())
    }

    fn append_encoded(&mut self, leave: usize) -> Result<(), ParquetError> {
        while self.encoding.len() > leave
            && let Some(encoder) = self.encoding.pop_front()
        {
            let chunks = encoder.join().map_err(|_| ParquetError::General("encoding failed".to_owned()))??;
            let mut group = self.writer.next_row_group()?;
            chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
            group.close()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), ParquetError> {
        if !self.group.is_empty() {
            self.end_group()?;
        }
        self.append_encoded(0)
    }

    /// For adding row groups whose columns are encoded already.
    pub(crate) fn parts(&mut self) -> (&mut SerializedFileWriter<FileWriter>, &ArrowRowGroupWriterFactory) {
        (&mut self.writer, &self.factory)
    }

    /// Stores bytes after the last row group, and their `offset,length` in the footer.
    pub(crate) fn attach(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.flush().map_err(|cause| self.file.error(cause))?;
        let place = format!("{},{}", self.writer.bytes_written(), bytes.len());
        self.writer.append_key_value_metadata(KeyValue::new(name.to_owned(), place));
        self.writer.write_all(bytes).map_err(|cause| self.file.error(cause))
    }

    /// Returns the footer and the file's size, once the file is durable.
    pub(crate) fn finish(mut self) -> Result<(ParquetMetaData, u64)> {
        let footer = self.flush().and_then(|()| self.writer.finish());
        let footer = footer.map_err(|cause| self.file.error(cause))?;
        self.writer.inner().sync()?;
        Ok((footer, self.bytes_written()))
    }
}

fn encode(schema: &SchemaRef, mut writers: Vec<ArrowColumnWriter>, batches: &[RecordBatch]) -> Encoded {
    for batch in batches {
        let mut leaf_writers = writers.iter_mut();
        for (field, column) in schema.fields().iter().zip(batch.columns()) {
            for (leaf, writer) in compute_leaves(field, column)?.iter().zip(&mut leaf_writers) {
                writer.write(leaf)?;
            }
        }
    }
    writers.into_iter().map(ArrowColumnWriter::close).collect()
}
