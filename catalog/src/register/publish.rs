//! Moves a register's tail into its Iceberg table. Files are synced first; then one catalog
//! transaction records them and drops the tail, so a crash in between loses nothing.

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use arrow::datatypes::SchemaRef;
use parquet::arrow::arrow_writer::compute_leaves;
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use tokio::task::spawn_blocking;

use super::append::create_writer;
use super::data_file::{Summary, stored_schema};
use super::{DataFile, Piece, Register, commit_column, iceberg_metadata, positions, time_column};
use crate::folder::{Folder, REGISTERS, StoredFile};
use crate::ids::Position;
use crate::log::{Log, Record};
use crate::parquet_writer::{ParquetWriter, batch_bytes};
use crate::{Column, CommitId, Limits, Result, Table, TableId, Timestamp};

/// What a call to publish did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Published {
    pub tables: u64,
    pub files: u64,
    pub rows: u64,
}

pub(crate) struct Publication {
    pub table: TableId,
    pub through: CommitId,
    pub files: Vec<DataFile>,
    /// The staged files that `files` replace.
    pub staged_paths: Vec<String>,
    pub metadata_path: String,
    pub metadata_url: String,
    metadata_files: Vec<Arc<StoredFile>>,
    previous: Option<(CommitId, String)>,
    started: Instant,
}

impl Publication {
    pub(crate) fn new_files(&self) -> impl Iterator<Item = &Arc<StoredFile>> {
        self.files.iter().map(|file| &file.file).chain(&self.metadata_files)
    }
}

impl Register {
    /// Publishes the commits up to `head`. A later one may not be wholly in the tail yet.
    pub(crate) async fn publish(
        &self,
        head: impl Fn() -> (CommitId, Timestamp),
        folder: &Arc<Folder>,
        limits: &Limits,
        log: &Log,
    ) -> Result<Published> {
        let _one_at_a_time = self.publishing.lock().await;
        let (started, (head, time)) = (Instant::now(), head());
        let (through, previous) = (self.last_commit().min(head), self.publication());
        let after = previous.as_ref().map_or(CommitId(0), |(commit, _)| *commit);
        if through <= after {
            return Ok(Published::default());
        }
        let pieces = self.pieces(Position::end_of(after), through);
        let staged_paths = pieces.iter().filter_map(|piece| match piece {
            Piece::File(staged) => Some(staged.file.relative.clone()),
            Piece::Memory(_) => None,
        });
        let staged_paths = staged_paths.collect();

        let location = format!("{REGISTERS}/{}", self.table.folder_name());
        let output = Output {
            folder: folder.clone(),
            limits: limits.clone(),
            table: self.table.clone(),
            data: format!("{location}/data"),
        };
        let files = spawn_blocking(move || output.write(&pieces)).await??;
        let snapshot = iceberg_metadata::NewSnapshot {
            table: &self.table,
            location: &location,
            previous_metadata: previous.as_ref().map(|(_, path)| path.as_str()),
            files: &files,
            commit: through,
            time,
        };
        let (metadata_path, metadata_files) = snapshot.write(folder).await?;

        let rows = files.iter().map(|file| file.summary.rows).sum();
        let published = Published { tables: 1, files: files.len() as u64, rows };
        let metadata_url = folder.url(&metadata_path);
        log.record(Record::Published(Publication {
            table: self.table.id,
            through,
            files,
            staged_paths,
            metadata_path,
            metadata_url,
            metadata_files,
            previous,
            started,
        }))
        .await?;
        Ok(published)
    }

    /// Whether `publication` builds on the register's present files.
    pub(crate) fn precedes(&self, publication: &Publication) -> bool {
        self.contents.lock().publication == publication.previous
    }

    /// Swaps the published part of the tail for its files.
    pub(crate) fn published(&self, publication: Publication) {
        let mut contents = self.contents.lock();
        let (mut rest, mut rest_bytes) = (Vec::new(), 0);
        for piece in std::mem::take(&mut contents.tail) {
            match (piece.clone().between(Position::end_of(publication.through), CommitId::LATEST), piece) {
                (Some(Piece::Memory(batch)), _) => {
                    rest_bytes += batch_bytes(&batch);
                    rest.push(Piece::Memory(batch));
                }
                (Some(staged), _) => rest.push(staged),
                (None, Piece::File(staged)) => staged.file.discard(),
                (None, Piece::Memory(_)) => {}
            }
        }
        (contents.tail, contents.tail_bytes) = (rest, rest_bytes);
        Arc::make_mut(&mut contents.files).extend(publication.files.into_iter().map(Arc::new));
        contents.unpublished_since = (contents.last_commit > publication.through).then_some(publication.started);
        contents.publication = Some((publication.through, publication.metadata_path));
    }
}

struct Output {
    folder: Arc<Folder>,
    limits: Limits,
    table: Arc<Table>,
    data: String,
}

impl Output {
    /// One file for each stretch of rows in memory, and one for each staged file.
    fn write(&self, pieces: &[Piece]) -> Result<Vec<DataFile>> {
        let stretches = pieces.chunk_by(|a, b| matches!((a, b), (Piece::Memory(_), Piece::Memory(_))));
        stretches.map(|stretch| self.write_file(stretch)).collect()
    }

    fn write_file(&self, pieces: &[Piece]) -> Result<DataFile> {
        let first = pieces[0].first();
        let name = format!("{:012}-{}.parquet", first.commit.0, uuid::Uuid::new_v4());
        let file = self.folder.new_file(&self.data, &name)?;
        let mut writer = create_writer(&file, &self.table.columns, &self.limits)?;
        let mut last = first;
        for piece in pieces {
            match piece {
                Piece::Memory(batch) => {
                    writer.write(batch)?;
                    let ((commits, seqs), row) = (positions(batch), batch.num_rows() - 1);
                    last = Position::new(commits[row], seqs[row]);
                }
                Piece::File(staged) => {
                    let schema = stored_schema(&self.table.columns, Column::stored_field);
                    copy_staged(staged, &schema, &mut writer).map_err(|cause| staged.file.error(cause))?;
                    last = staged.summary.last;
                }
            }
        }
        Ok(DataFile { file, summary: Summary::of(writer.finish()?, &self.table.columns, first, last)? })
    }
}

/// Copies a staged file's columns as they are encoded, and adds `_commit` and `_recorded_at`.
fn copy_staged(staged: &DataFile, schema: &SchemaRef, writer: &mut ParquetWriter) -> Result<(), ParquetError> {
    let source = File::open(&staged.file.path)?;
    let footer =
        ParquetMetaDataReader::new().with_page_index_policy(PageIndexPolicy::Optional).parse_and_finish(&source)?;
    let (commit, time) = (staged.summary.first.commit, staged.summary.staged_at.unwrap_or_default());
    let (writer, factory) = writer.parts();
    for (index, group) in footer.row_groups().iter().enumerate() {
        let rows = usize::try_from(group.num_rows())?;
        // Parquet counts leaves, and the user's nested columns may have several each.
        let seq_leaf = group.num_columns() - 1;
        let mut encoders = factory.create_column_writers(index)?.into_iter().skip(seq_leaf).step_by(2);
        let mut constant = |from_end: usize, values| {
            let mut encoder = encoders.next().ok_or_else(|| ParquetError::General("it has other columns".into()))?;
            for leaf in compute_leaves(schema.field(schema.fields().len() - from_end), &values)? {
                encoder.write(&leaf)?;
            }
            encoder.close()
        };
        let mut output = writer.next_row_group()?;
        for leaf in 0..seq_leaf {
            output.append_column(&source, encoded_column(&footer, index, leaf))?;
        }
        constant(3, commit_column(commit, rows))?.append_to_row_group(&mut output)?;
        output.append_column(&source, encoded_column(&footer, index, seq_leaf))?;
        constant(1, time_column(time, rows))?.append_to_row_group(&mut output)?;
        output.close()?;
    }
    Ok(())
}

fn encoded_column(footer: &ParquetMetaData, group: usize, leaf: usize) -> ColumnCloseResult {
    let metadata = footer.row_group(group).column(leaf).clone();
    let column_index = footer.column_index().and_then(|index| index.get(group)?.get(leaf));
    ColumnCloseResult {
        bytes_written: metadata.compressed_size().unsigned_abs(),
        rows_written: footer.row_group(group).num_rows().unsigned_abs(),
        metadata,
        bloom_filter: None,
        column_index: column_index.filter(|index| !matches!(index, ColumnIndexMetaData::NONE)).cloned(),
        offset_index: footer.offset_index().and_then(|index| index.get(group)?.get(leaf)).cloned(),
    }
}
