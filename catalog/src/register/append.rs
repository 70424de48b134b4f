//! Collects a statement's rows before its commit. A large write goes to staged files as it
//! arrives, and so holds up no other writer.

use std::io::Cursor;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use arrow::ipc::MetadataVersion;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use tokio::task::spawn_blocking;

use super::data_file::{ROW_GROUP_ROWS, Summary, staged_columns, stored_schema};
use super::{DataFile, seq_column};
use crate::folder::{Folder, STAGING, StoredFile};
use crate::ids::Position;
use crate::parquet_writer::{ParquetWriter, batch_bytes, properties};
use crate::{Column, CommitId, Error, Limits, Result, Table, TableId, Timestamp};

/// Rows for one register that are ready to commit. Dropping them removes their files.
pub struct Rows {
    pub(crate) table: TableId,
    pub(crate) first_seq: i64,
    pub(crate) part: Part,
}

pub(crate) enum Part {
    Empty,
    /// The user's columns, and the same as Arrow IPC for the catalog.
    Inline {
        batch: RecordBatch,
        ipc: Vec<u8>,
    },
    Staged(Vec<DataFile>),
}

impl Rows {
    pub fn count(&self) -> i64 {
        match &self.part {
            Part::Empty => 0,
            Part::Inline { batch, .. } => batch.num_rows() as i64,
            Part::Staged(files) => files.iter().map(|file| file.summary.rows as i64).sum(),
        }
    }

    pub(crate) fn stamp(&mut self, commit: CommitId, time: Timestamp) {
        if let Part::Staged(files) = &mut self.part {
            for DataFile { summary, .. } in files {
                (summary.first.commit, summary.last.commit, summary.staged_at) = (commit, commit, Some(time));
            }
        }
    }
}

pub(crate) fn decode_inline(table: TableId, first_seq: i64, ipc: &[u8]) -> Result<Rows> {
    let damaged = |cause: String| Error::internal(format!("Unpublished rows in the catalog are damaged: {cause}"));
    let batch = StreamReader::try_new(Cursor::new(ipc), None).and_then(|mut batches| batches.next().transpose());
    let batch = batch.map_err(|cause| damaged(cause.to_string()))?.ok_or_else(|| damaged("none are left".into()))?;
    Ok(Rows { table, first_seq, part: Part::Inline { batch, ipc: Vec::new() } })
}

pub struct Appender {
    table: Arc<Table>,
    first_seq: i64,
    schema: SchemaRef,
    inline_bytes_max: usize,
    pending: Vec<RecordBatch>,
    pending_bytes: usize,
    /// Away while a blocking thread has it.
    stager: Option<Stager>,
    is_staged: bool,
}

impl Appender {
    pub(crate) fn new(folder: Arc<Folder>, limits: &Limits, table: Arc<Table>, first_seq: i64) -> Self {
        let stager = Stager {
            folder,
            limits: limits.clone(),
            columns: staged_columns(&table),
            next_seq: first_seq,
            open: None,
            files: Vec::new(),
        };
        Self {
            schema: stored_schema(table.user_columns(), Column::field),
            table,
            first_seq,
            inline_bytes_max: limits.inline_bytes_max,
            pending: Vec::new(),
            pending_bytes: 0,
            stager: Some(stager),
            is_staged: false,
        }
    }

    /// Takes one array for each user column, already conformed to it.
    pub async fn push(&mut self, columns: Vec<ArrayRef>) -> Result<()> {
        let batch = RecordBatch::try_new(self.schema.clone(), columns)?;
        if batch.num_rows() > 0 {
            self.pending_bytes += batch_bytes(&batch);
            self.pending.push(batch);
        }
        if self.pending_bytes > self.inline_bytes_max {
            self.is_staged = true;
            self.stager = Some(self.stage(Ok).await?);
        }
        Ok(())
    }

    /// Returns once any staged files are durable.
    pub async fn finish(mut self) -> Result<Rows> {
        let part = if self.is_staged {
            Part::Staged(self.stage(Stager::finish).await?)
        } else if self.pending.is_empty() {
            Part::Empty
        } else {
            let options = IpcWriteOptions::try_new(8, false, MetadataVersion::V5)?;
            let mut writer = StreamWriter::try_new_with_options(Vec::new(), &self.schema, options)?;
            writer.write(&concat_batches(&self.schema, &self.pending)?)?;
            let ipc = writer.into_inner()?;
            // Read back, so that the tail holds no slice of a larger buffer.
            match decode_inline(self.table.id, self.first_seq, &ipc)?.part {
                Part::Inline { batch, .. } => Part::Inline { batch, ipc },
                other => other,
            }
        };
        Ok(Rows { table: self.table.id, first_seq: self.first_seq, part })
    }

    async fn stage<T: Send + 'static>(&mut self, then: fn(Stager) -> Result<T>) -> Result<T> {
        let mut stager = self.stager.take().ok_or_else(|| Error::internal("An earlier write failed."))?;
        let batches = std::mem::take(&mut self.pending);
        self.pending_bytes = 0;
        spawn_blocking(move || {
            batches.iter().try_for_each(|batch| stager.write(batch))?;
            then(stager)
        })
        .await?
    }
}

struct Stager {
    folder: Arc<Folder>,
    limits: Limits,
    columns: Vec<Column>,
    next_seq: i64,
    /// The file being written, and the `_seq` of its first row.
    open: Option<(ParquetWriter, Arc<StoredFile>, i64)>,
    files: Vec<DataFile>,
}

impl Stager {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let (writer, ..) = match &mut self.open {
            Some(open) => open,
            None => {
                let file = self.folder.new_file(STAGING, &format!("{}.parquet", uuid::Uuid::new_v4()))?;
                let writer = create_writer(&file, &self.columns, &self.limits)?;
                self.open.insert((writer, file, self.next_seq))
            }
        };
        let mut columns = batch.columns().to_vec();
        columns.push(seq_column(self.next_seq, batch.num_rows()));
        writer.write(&RecordBatch::try_new(stored_schema(&self.columns, Column::field), columns)?)?;
        self.next_seq += batch.num_rows() as i64;
        if writer.bytes_written() >= self.limits.file_bytes_max {
            self.close_file()?;
        }
        Ok(())
    }

    fn close_file(&mut self) -> Result<()> {
        if let Some((writer, file, first_seq)) = self.open.take() {
            let (first, last) = (Position::new(0, first_seq), Position::new(0, self.next_seq - 1));
            self.files.push(DataFile { file, summary: Summary::of(writer.finish()?, &self.columns, first, last)? });
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<DataFile>> {
        self.close_file()?;
        Ok(self.files)
    }
}

pub(super) fn create_writer(file: &Arc<StoredFile>, columns: &[Column], limits: &Limits) -> Result<ParquetWriter> {
    use parquet::basic::Encoding;
    let seq = crate::parquet_writer::column_path(crate::column::SEQ);
    let properties = properties(columns)
        .set_column_dictionary_enabled(seq.clone(), false)
        .set_column_encoding(seq, Encoding::DELTA_BINARY_PACKED);
    let schema = stored_schema(columns, Column::stored_field);
    ParquetWriter::create(file.clone(), schema, properties.build(), ROW_GROUP_ROWS, limits.row_group_bytes_max)
}
