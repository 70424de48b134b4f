//! Writes one Parquet file, encoding its row groups on several cores. It blocks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves};
use parquet::basic::Compression;
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{ColumnPath, SchemaDescriptor};

use super::encoding::choice::{Choice, choose};
use super::encoding::chunk::encode_chunk;
use crate::disk::file::{FileWriter, StoredFile};
use crate::disk::sectors::SectorWriter;
use crate::model::batch::batch_bytes;
use crate::model::column::Column;
use crate::model::error::Result;

const ENCODERS_MAX: usize = 4;

type Encoded = Result<Vec<Chunk>, ParquetError>;

enum Chunk {
    OfCrate(Box<ArrowColumnChunk>),
    Own(Box<(Bytes, ColumnCloseResult)>),
}

/// Takes batches, and makes one durable Parquet file of them.
pub(crate) struct ParquetWriter {
    file: Arc<StoredFile>,
    schema: SchemaRef,
    writer: SerializedFileWriter<FileWriter>,
    factory: ArrowRowGroupWriterFactory,
    chooses_encodings: bool,
    /// How many rows each page of the open row group has, if that is fixed.
    page_rows: Option<usize>,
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

impl ParquetWriter {
    /// A row group ends at exactly `group_rows_max` rows, or soon after `group_bytes_max`.
    pub(crate) fn create(
        file: Arc<StoredFile>,
        schema: SchemaRef,
        properties: WriterProperties,
        group_rows_max: usize,
        group_bytes_max: usize,
    ) -> Result<Self> {
        Self::over(file.create()?, file, schema, properties, [group_rows_max, group_bytes_max])
    }

    /// For a file that is read a page at a time. Its rows come by `write_group`, and its sectors get checksums.
    pub(crate) fn create_paged(file: Arc<StoredFile>, schema: SchemaRef, properties: WriterProperties) -> Result<Self> {
        let mut output = file.create()?;
        output.sectors = Some(SectorWriter::default());
        Self::over(output, file, schema, properties, [usize::MAX; 2])
    }

    fn over(
        output: FileWriter,
        file: Arc<StoredFile>,
        schema: SchemaRef,
        properties: WriterProperties,
        [group_rows_max, group_bytes_max]: [usize; 2],
    ) -> Result<Self> {
        let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
        let (mut writer, factory) = ArrowWriter::try_new_with_options(output, schema.clone(), options)
            .and_then(ArrowWriter::into_serialized_writer)
            .map_err(|cause| file.error(cause))?;
        // Spark refuses dates before 1582 and times before 1900, unless this says that they follow its present calendar.
        writer.append_key_value_metadata(KeyValue::new("org.apache.spark.version".to_owned(), "3.1.0".to_owned()));
        Ok(Self {
            file,
            schema,
            writer,
            factory,
            chooses_encodings: false,
            page_rows: None,
            group_rows_max,
            group_bytes_max,
            group: Vec::new(),
            group_rows: 0,
            group_bytes: 0,
            encoding: VecDeque::new(),
        })
    }

    /// For each column of each row group, by its values.
    pub(crate) fn choosing_encodings(self) -> Self {
        Self { chooses_encodings: true, ..self }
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

    /// Writes one row group, whose pages each have `page_rows` rows, or end sooner if a column's values are large.
    pub(crate) fn write_group(&mut self, rows: RecordBatch, page_rows: usize) -> Result<()> {
        (self.group, self.page_rows) = (vec![rows], Some(page_rows));
        self.end_group().map_err(|cause| self.file.error(cause))
    }

    /// The checksums of the file's whole sectors so far, which take in every row group.
    pub(crate) fn sector_table(&mut self) -> Result<Vec<u8>> {
        self.flush().and_then(|()| Ok(self.writer.flush()?)).map_err(|cause| self.file.error(cause))?;
        Ok(self.writer.inner().sectors.as_ref().map(SectorWriter::table).unwrap_or_default())
    }

    pub(crate) fn bytes_written(&self) -> u64 {
        self.writer.bytes_written() as u64
    }

    fn end_group(&mut self) -> Result<(), ParquetError> {
        let cores = datafusion::common::utils::get_available_parallelism();
        self.append_encoded(cores.min(ENCODERS_MAX) - 1)?;
        let mut properties = WriterProperties::clone(self.writer.properties());
        if let Some(rows) = self.page_rows {
            properties =
                properties.into_builder().set_write_batch_size(rows).set_data_page_row_count_limit(rows).build();
        }
        let group = Group {
            batches: std::mem::take(&mut self.group),
            schema: self.schema.clone(),
            leaves: self.writer.schema_descr().clone(),
            properties,
            chooses_encodings: self.chooses_encodings,
        };
        (self.group_rows, self.group_bytes) = (0, 0);
        let encoder = std::thread::Builder::new().spawn(move || group.encode())?;
        self.encoding.push_back(encoder);
        Ok(())
    }

    fn append_encoded(&mut self, leave: usize) -> Result<(), ParquetError> {
        while self.encoding.len() > leave
            && let Some(encoder) = self.encoding.pop_front()
        {
            let chunks = encoder.join().map_err(|_| ParquetError::General("encoding failed".to_owned()))??;
            let mut group = self.writer.next_row_group()?;
            chunks.into_iter().try_for_each(|chunk| match chunk {
                Chunk::OfCrate(chunk) => chunk.append_to_row_group(&mut group),
                Chunk::Own(chunk) => group.append_column(&chunk.0, chunk.1),
            })?;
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
    pub(crate) fn finish(self) -> Result<(ParquetMetaData, u64)> {
        self.finish_by(FileWriter::sync)
    }

    pub(crate) fn finish_by(mut self, close: fn(&FileWriter) -> Result<()>) -> Result<(ParquetMetaData, u64)> {
        let footer = self.flush().and_then(|()| self.writer.finish());
        let footer = footer.map_err(|cause| self.file.error(cause))?;
        close(self.writer.inner())?;
        Ok((footer, self.bytes_written()))
    }
}

struct Group {
    batches: Vec<RecordBatch>,
    schema: SchemaRef,
    leaves: SchemaDescriptor,
    properties: WriterProperties,
    chooses_encodings: bool,
}

impl Group {
    fn encode(self) -> Encoded {
        let parts = |place: usize| self.batches.iter().map(|batch| batch.column(place)).collect::<Vec<_>>();
        let (mut properties, mut choices) = (self.properties.into_builder(), Vec::new());
        for (place, field) in self.schema.fields().iter().enumerate() {
            let choice = if self.chooses_encodings { choose(&parts(place))? } else { None };
            if choice == Some(Choice::Plain) {
                properties = properties.set_column_dictionary_enabled(column_path(field.name()), false);
            }
            choices.push(choice);
        }
        // The crate takes a column's settings from a file's, so they come from a file that is never written.
        let file =
            SerializedFileWriter::new(std::io::sink(), self.leaves.root_schema_ptr(), Arc::new(properties.build()))?;
        let mut writers =
            ArrowRowGroupWriterFactory::new(&file, self.schema.clone()).create_column_writers(0)?.into_iter();
        let mut chunks = Vec::new();
        for (place, (field, choice)) in self.schema.fields().iter().zip(choices).enumerate() {
            let leaves = (chunks.len()..self.leaves.num_columns())
                .take_while(|leaf| self.leaves.get_column_root_idx(*leaf) == place);
            let mut own: Vec<_> = writers.by_ref().take(leaves.count()).collect();
            if let Some(choice) = choice
                && let Some(chunk) = encode_chunk(choice, &self.leaves.column(chunks.len()), &parts(place))?
            {
                chunks.push(Chunk::Own(Box::new(chunk)));
                continue;
            }
            for part in parts(place) {
                compute_leaves(field, part)?.iter().zip(&mut own).try_for_each(|(leaf, writer)| writer.write(leaf))?;
            }
            for writer in own {
                chunks.push(Chunk::OfCrate(Box::new(writer.close()?)));
            }
        }
        Ok(chunks)
    }
}
