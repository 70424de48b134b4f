//! Writes changes, sorted by key, as the data or changelog files of each bucket. It blocks.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{max, min, take_record_batch};
use arrow::datatypes::{DataType, Fields, Int8Type, Int64Type, Schema, SchemaRef};
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::Accumulator;
use paimon::spec::{DataField, batch_hash_codes, batch_to_serialized_bytes};
use parquet::basic::Encoding;

use super::layout::{TableFolder, bucket_folder};
use super::ledger::DataFile;
use super::schema::PaimonSchema;
use crate::disk::file::{FileWriter, StoredFile};
use crate::model::batch::relabel;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::limits::Limits;
use crate::parquet::writer::{ParquetWriter, column_path, properties};
use crate::state::history::changes::{DELETE, UPDATE_BEFORE};

/// Paimon's top level, by default. Readers take a bucket whose files are all there without merging.
pub(super) const TOP_LEVEL: i32 = 5;
const ROW_GROUP_ROWS: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) enum Content {
    Data { level: i32 },
    Changelog,
}

pub(super) struct BucketWriter<'a> {
    folder: &'a TableFolder,
    schema: &'a PaimonSchema,
    limits: &'a Limits,
    content: Content,
    now: Timestamp,
    file_schema: SchemaRef,
    key_fields: Vec<DataField>,
    open: Vec<Option<OpenFile>>,
    written: Vec<(Arc<StoredFile>, DataFile)>,
}

struct OpenFile {
    file: Arc<StoredFile>,
    writer: ParquetWriter,
    entry: DataFile,
    bounds: Vec<(MinAccumulator, MaxAccumulator)>,
}

impl<'a> BucketWriter<'a> {
    pub(super) fn new(
        folder: &'a TableFolder,
        schema: &'a PaimonSchema,
        limits: &'a Limits,
        content: Content,
        now: Timestamp,
    ) -> Result<Self> {
        let fields = schema.fields()?;
        Ok(Self {
            key_fields: schema.key().iter().map(|index| fields[*index].clone()).collect(),
            file_schema: schema.file_schema(),
            open: (0..schema.options().buckets).map(|_| None).collect(),
            written: Vec::new(),
            folder,
            schema,
            limits,
            content,
            now,
        })
    }

    fn key(&self) -> Vec<usize> {
        (0..self.key_fields.len()).collect()
    }

    /// A change's sequence number is its commit.
    pub(super) fn write(&mut self, changes: &RecordBatch) -> Result<()> {
        let (row, kind_and_commit) = changes.columns().split_at(changes.num_columns() - 2);
        let keys = self.schema.key().iter().map(|index| &row[*index]);
        let columns: Vec<ArrayRef> = keys.chain(kind_and_commit.iter().rev()).chain(row).cloned().collect();
        let batch = relabel(&columns, &self.file_schema, changes.num_rows())?;
        if self.open.len() == 1 {
            return self.write_bucket(0, &batch);
        }
        let mut rows = vec![Vec::new(); self.open.len()];
        for (row, hash) in (0..).zip(batch_hash_codes(&batch, &self.key(), &self.key_fields)?) {
            // Java's `Math.abs(hash % buckets)`.
            rows[hash.unsigned_abs() as usize % self.open.len()].push(row);
        }
        rows.into_iter().enumerate().try_for_each(|(bucket, rows)| {
            self.write_bucket(bucket, &take_record_batch(&batch, &UInt32Array::from(rows))?)
        })
    }

    fn write_bucket(&mut self, bucket: usize, batch: &RecordBatch) -> Result<()> {
        let Some(last) = batch.num_rows().checked_sub(1) else { return Ok(()) };
        let mut open = match self.open[bucket].take() {
            Some(open) => open,
            None => self.create(bucket, self.binary_key(&batch.slice(0, 1))?)?,
        };
        open.writer.write(batch)?;
        for (values, (least, greatest)) in batch.columns().chunks(1).zip(&mut open.bounds) {
            least.update_batch(values)?;
            greatest.update_batch(values)?;
        }
        let (entry, width) = (&mut open.entry, self.key_fields.len());
        let (commits, kinds) =
            (batch.column(width).as_primitive::<Int64Type>(), batch.column(width + 1).as_primitive::<Int8Type>());
        entry.commits =
            [entry.commits[0].min(min(commits).unwrap_or(0)), entry.commits[1].max(max(commits).unwrap_or(0))];
        entry.retractions +=
            kinds.values().iter().filter(|kind| matches!(**kind, UPDATE_BEFORE | DELETE)).count() as u64;
        entry.rows += batch.num_rows() as u64;
        entry.keys[1] = self.binary_key(&batch.slice(last, 1))?;
        match open.writer.bytes_written() >= self.limits.file_bytes_max / 2 {
            true => self.close(open)?,
            false => self.open[bucket] = Some(open),
        }
        Ok(())
    }

    fn binary_key(&self, row: &RecordBatch) -> Result<Vec<u8>> {
        Ok(batch_to_serialized_bytes(row, &self.key(), &self.key_fields)?.concat())
    }

    fn create(&self, bucket: usize, first_key: Vec<u8>) -> Result<OpenFile> {
        let (prefix, level) = match self.content {
            Content::Data { level } => ("data", level),
            Content::Changelog => ("changelog", 0),
        };
        let (bucket, name) = (bucket as i32, format!("{prefix}-{}-0.parquet", uuid::Uuid::new_v4()));
        let file = self.folder.new_file(&bucket_folder(bucket), &name)?;
        let keys = &self.file_schema.fields()[..self.key_fields.len()];
        // Plain once a dictionary is full, since older Java readers know no other fallback.
        let mut properties = properties(&self.schema.history.table().columns).set_encoding(Encoding::PLAIN);
        if let [only] = self.schema.history.table().key() {
            for name in [only, keys[0].name()] {
                properties = properties.set_column_dictionary_enabled(column_path(name), false);
            }
        }
        let group_bytes = (self.limits.row_group_bytes_max / self.open.len()).max(1);
        let writer = ParquetWriter::create(
            file.clone(),
            self.file_schema.clone(),
            properties.build(),
            ROW_GROUP_ROWS,
            group_bytes,
        )?;
        let bounds = keys
            .iter()
            .map(|key| Ok((MinAccumulator::try_new(key.data_type())?, MaxAccumulator::try_new(key.data_type())?)));
        let entry = DataFile {
            name,
            bucket,
            level,
            schema_id: self.schema.id,
            created: self.now,
            bytes: 0,
            rows: 0,
            retractions: 0,
            commits: [i64::MAX, 0],
            keys: [first_key, Vec::new()],
            key_bounds: Default::default(),
        };
        Ok(OpenFile { file, writer, entry, bounds: bounds.collect::<Result<_>>()? })
    }

    fn close(&mut self, OpenFile { file, writer, mut entry, bounds }: OpenFile) -> Result<()> {
        entry.bytes = writer.finish_by(FileWriter::leave_unsynced)?.1;
        let (mut least, mut greatest) = (Vec::new(), Vec::new());
        for (mut lower, mut upper) in bounds {
            for (side, bound) in [(&mut least, lower.evaluate()?), (&mut greatest, upper.evaluate()?)] {
                // Binary keys get no bounds: readers before Paimon 1.0 compare bytes as signed, and would skip files
                // that match.
                side.push(if bound.data_type() == DataType::Binary {
                    new_null_array(&DataType::Binary, 1)
                } else {
                    bound.to_array()?
                });
            }
        }
        let keys = self.file_schema.fields()[..least.len()].iter().map(|key| key.as_ref().clone().with_nullable(true));
        let schema = Arc::new(Schema::new(keys.collect::<Fields>()));
        entry.key_bounds =
            [self.binary_key(&relabel(&least, &schema, 1)?)?, self.binary_key(&relabel(&greatest, &schema, 1)?)?];
        self.written.push((file, entry));
        Ok(())
    }

    /// The files are not synced yet.
    pub(super) fn finish(mut self) -> Result<Vec<(Arc<StoredFile>, DataFile)>> {
        std::mem::take(&mut self.open).into_iter().flatten().try_for_each(|open| self.close(open))?;
        Ok(self.written)
    }
}
