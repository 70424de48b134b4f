//! Collects a statement's rows before its commit. A large write goes to staged files as it
//! arrives, and so holds up no other writer.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrow::array::RecordBatch;
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::SchemaRef;
use tokio::task::spawn_blocking;

use super::data_file::{DataFile, ROW_GROUP_ROWS, Summary, staged_columns, stored_schema};
use super::event_ids::hash::hash_rows;
use super::event_ids::run::{IdRun, merge_if_due};
use super::event_ids::{IdSet, Known, Probe};
use super::events::open_file;
use super::rows::{Part, Rows};
use super::{Register, memory_schema, seq_column};
use crate::definitions::intake::Completed;
use crate::disk::file::StoredFile;
use crate::disk::{Folder, STAGING};
use crate::log::chain::Chunker;
use crate::model::batch::batch_bytes;
use crate::model::batch::relabel;
use crate::model::column::Column;
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, Position};
use crate::model::limits::Limits;
use crate::model::table::Table;
use crate::parquet::writer::{ParquetWriter, properties};

/// The event ids of up to this many rows are looked up on the caller's thread, without moving to a blocking one.
const QUICK_ROWS_MAX: usize = 64;

/// Gathers the rows of one write to a register, in memory or else in staged files.
pub struct Appender {
    first_seq: i64,
    schema: SchemaRef,
    pending: Vec<RecordBatch>,
    pending_bytes: usize,
    is_staged: bool,
    checked: CommitId,
    repeats: Arc<AtomicI64>,
    /// `None` while a blocking thread has the stager, and after that thread's work has failed.
    stager: Option<Box<Stager>>,
}

impl Appender {
    /// `register` is `None` if the same commit creates it. `head` is the newest commit now.
    pub(crate) fn new(
        (folder, limits): (Arc<Folder>, &Limits),
        table: Arc<Table>,
        (register, head): (Option<Arc<Register>>, CommitId),
        first_seq: i64,
    ) -> Self {
        let (schema, columns) = (memory_schema(table.user_columns()), staged_columns(&table));
        let stager = Stager {
            chunker: Chunker::new(&table, first_seq),
            folder,
            limits: limits.clone(),
            table,
            columns,
            next_seq: first_seq,
            open: None,
            files: Vec::new(),
            register,
            earlier: IdSet::default(),
            ids: IdSet::default(),
            probes: Vec::new(),
        };
        Self {
            first_seq,
            schema,
            pending: Vec::new(),
            pending_bytes: 0,
            is_staged: false,
            checked: head,
            repeats: Arc::default(),
            stager: Some(Box::new(stager)),
        }
    }

    /// Has it use files however few its rows are, for a commit that holds enough in memory already.
    pub fn staged(self) -> Self {
        Self { is_staged: true, ..self }
    }

    fn stager(&mut self) -> Result<&mut Stager> {
        self.stager.as_deref_mut().ok_or_else(|| Error::internal("An earlier write failed."))
    }

    async fn blocking<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Stager) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut stager = self.stager.take().ok_or_else(|| Error::internal("An earlier write failed."))?;
        let (outcome, stager) = spawn_blocking(move || work(&mut stager).map(|outcome| (outcome, stager))).await??;
        self.stager = Some(stager);
        Ok(outcome)
    }

    /// Adds rows to the write, less those whose event ids are known already.
    pub async fn push(&mut self, Completed { columns, defaulted }: Completed) -> Result<()> {
        let mut batch = RecordBatch::try_new(self.schema.clone(), columns)?;
        if self.stager()?.table.event_id().is_some() {
            let count = batch.num_rows();
            let sift = move |stager: &mut Stager| stager.sift(&batch, &defaulted);
            batch = if count <= QUICK_ROWS_MAX && !self.is_staged {
                sift(self.stager()?)?
            } else {
                self.blocking(sift).await?
            };
            self.repeats.fetch_add((count - batch.num_rows()) as i64, Ordering::Relaxed);
        }
        if batch.num_rows() > 0 {
            self.pending_bytes += batch_bytes(&batch);
            self.pending.push(batch);
        }
        if self.pending_bytes > self.stager()?.limits.inline_bytes_max {
            self.stage().await?;
        }
        Ok(())
    }

    async fn stage(&mut self) -> Result<()> {
        let batches = std::mem::take(&mut self.pending);
        (self.pending_bytes, self.is_staged) = (0, true);
        self.blocking(move |stager| {
            batches.iter().try_for_each(|batch| stager.write(batch))?;
            stager.probes = Vec::new();
            if stager.ids.recent.len() > stager.limits.pending_ids_max { stager.spill_ids() } else { Ok(()) }
        })
        .await
    }

    /// Returns once any staged files are durable.
    pub async fn finish(mut self) -> Result<Rows> {
        self.stager()?.register.iter().try_for_each(|register| register.check_is_whole(CommitId::LATEST))?;
        let part = if self.is_staged {
            self.stage().await?;
            self.blocking(Stager::finish).await?
        } else {
            let batch = concat_batches(&self.schema, &self.pending)?;
            self.stager()?.chunker.add(batch.columns(), batch.num_rows())?;
            Part::inline(&batch, std::mem::take(&mut self.stager()?.probes))?
        };
        Ok(Rows {
            approved_as: None,
            table: self.stager()?.table.clone(),
            first_seq: self.first_seq,
            part,
            chunks: self.stager()?.chunker.finish()?,
            checked: self.checked,
            repeats: self.repeats,
        })
    }

    /// Stages `rows` again, without those whose event ids have been committed since, or are among the commit's
    /// `earlier` ids.
    pub(crate) async fn again(mut self, rows: &Rows, earlier: IdSet) -> Result<Rows> {
        (self.repeats, self.stager()?.earlier) = (rows.repeats.clone(), earlier);
        let files = if let Part::Staged { files, .. } = &rows.part { &files[..] } else { &[] };
        for data in files {
            let mut batches = open_file(data, rows.table.user_columns().iter(), CommitId(0)..=CommitId::LATEST)?;
            loop {
                let batch;
                (batch, batches) = spawn_blocking(move || (batches.next().transpose(), batches)).await?;
                let Some(batch) = batch.map_err(|cause| data.file.error(cause))? else { break };
                let columns = rows.table.user_columns().iter().zip(batch.columns());
                let columns = columns
                    .map(|(column, values)| crate::model::evolve::adapt(values, column, column, &column.kind.arrow()));
                self.push(
                    relabel(&columns.collect::<Result<Vec<_>>>()?, &self.schema, batch.num_rows())?
                        .columns()
                        .to_vec()
                        .into(),
                )
                .await?;
            }
        }
        self.finish().await
    }
}

struct Stager {
    folder: Arc<Folder>,
    limits: Limits,
    table: Arc<Table>,
    columns: Vec<Column>,
    chunker: Chunker,
    next_seq: i64,
    /// The file being written, and the `_seq` of its first row.
    open: Option<(ParquetWriter, Arc<StoredFile>, i64)>,
    files: Vec<DataFile>,
    register: Option<Arc<Register>>,
    /// The ids of other rows in the same commit, and those of this write.
    earlier: IdSet,
    ids: IdSet,
    /// The hashed event ids of the rows that are not staged.
    probes: Vec<Probe>,
}

impl Stager {
    fn sift(&mut self, batch: &RecordBatch, defaulted: &[usize]) -> Result<RecordBatch> {
        let Some(id) = self.table.event_id() else { return Ok(batch.clone()) };
        let probes = hash_rows(&self.table, id, batch.columns(), defaulted)?;
        let (mut known, all) = (Known::new(&probes), CommitId(0));
        let mut runs =
            self.register.as_ref().map(|register| known.search_recent(&register.ids.read(), all)).unwrap_or_default();
        runs.extend(
            known.search_recent(&self.earlier, all).into_iter().chain(self.ids.runs.iter().map(|(_, run)| run.clone())),
        );
        known.search_runs(&runs)?;
        let is_new = known.sift(&self.table, batch.columns(), &mut self.ids)?;
        self.probes.extend(is_new.values().set_indices().map(|row| probes[row]));
        Ok(filter_record_batch(batch, &is_new)?)
    }

    fn spill_ids(&mut self) -> Result<()> {
        let fresh = (CommitId::LATEST, self.ids.recent_through(CommitId::LATEST));
        self.ids = IdSet { runs: merge_if_due(&self.folder, &self.ids.runs, fresh)?, ..IdSet::default() };
        Ok(())
    }
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.chunker.add(batch.columns(), batch.num_rows())?;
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
        writer.write(&as_stored(&self.columns, &RecordBatch::try_new(memory_schema(&self.columns), columns)?)?)?;
        self.next_seq += batch.num_rows() as i64;
        if writer.bytes_written() >= self.limits.file_bytes_max {
            self.close_file()?;
        }
        Ok(())
    }

    fn close_file(&mut self) -> Result<()> {
        if let Some((writer, file, first_seq)) = self.open.take() {
            let (first, last) = (Position::new(0, first_seq), Position::new(0, self.next_seq - 1));
            self.files.push(DataFile {
                file,
                summary: Summary::of(writer.finish()?, (self.table.revision(), &self.columns), first, last)?,
            });
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<Part> {
        self.close_file()?;
        let ids = self
            .table
            .event_id()
            .map(|_| IdRun::join(&self.folder, &self.ids.runs, self.ids.recent_through(CommitId::LATEST)));
        Ok(Part::Staged { files: std::mem::take(&mut self.files), ids: ids.transpose()? })
    }
}

/// Gives a batch the schema that its file has, with stand-in types, and the names that nested fields have in Parquet.
pub(crate) fn as_stored(columns: &[Column], batch: &RecordBatch) -> Result<RecordBatch> {
    let schema = stored_schema(columns);
    let each = columns.iter().zip(batch.columns()).zip(schema.fields());
    let values =
        each.map(|((column, values), field)| crate::model::evolve::adapt(values, column, column, field.data_type()));
    Ok(RecordBatch::try_new(schema.clone(), values.collect::<Result<_>>()?)?)
}

pub(crate) fn create_writer(file: &Arc<StoredFile>, columns: &[Column], limits: &Limits) -> Result<ParquetWriter> {
    use parquet::basic::Encoding;
    let seq = crate::parquet::writer::column_path(crate::model::column::SEQ);
    let properties = properties(columns)
        .set_column_dictionary_enabled(seq.clone(), false)
        .set_column_encoding(seq, Encoding::DELTA_BINARY_PACKED);
    let schema = stored_schema(columns);
    ParquetWriter::create(file.clone(), schema, properties.build(), ROW_GROUP_ROWS, limits.row_group_bytes_max)
        .map(ParquetWriter::choosing_encodings)
}
