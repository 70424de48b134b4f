//! Moves a register's tail into its Iceberg table. Files are synced first; then one catalog
//! transaction records them and drops the tail, so a crash in between loses nothing.
//!
//! The `iceberg` crate does not sync, so it encodes into memory and we write the bytes.
//!
//! A staged file lacks `_commit` and `_recorded_at`, which other engines need as real columns. Its column chunks are
//! copied as they are, and only those two are encoded, which saves decoding and compressing a load again.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use parquet::arrow::arrow_writer::compute_leaves;
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use tokio::task::spawn_blocking;

use super::append::{as_stored, create_writer};
use super::data_file::{DataFile, Summary, stored_schema};
use super::delta::DeltaChange;
use super::event_ids::run::{IdRun, merge_if_due};
use super::events::rows_between;
use super::iceberg::files::read_metadata;
use super::iceberg::metadata::{FileChange, NewMetadata};
use super::iceberg::tags::NewTag;
use super::written::{file_rows, position};
use super::{Piece, RECENT_ID_BYTES, Register, commit_column, positions, time_column};
use crate::definitions::{Definitions, Head};
use crate::disk::file::StoredFile;
use crate::disk::{Folder, REGISTERS};
use crate::log::RecordLog;
use crate::model::batch::batch_bytes;
use crate::model::clock::Timestamp;
use crate::model::column::Column;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, Position, TableId};
use crate::model::limits::Limits;
use crate::model::table::Table;
use crate::parquet::writer::ParquetWriter;

/// What a call to publish did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Published {
    pub tables: u64,
    pub files: u64,
    pub rows: u64,
}

impl std::ops::Add for Published {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { tables: self.tables + other.tables, files: self.files + other.files, rows: self.rows + other.rows }
    }
}

/// A register's present Iceberg metadata.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct IcebergPointer {
    pub through: CommitId,
    pub metadata_path: String,
    pub tags: BTreeMap<String, CommitId>,
}

/// A register's new files and metadata, which count once the catalog has recorded them.
pub(crate) struct Publication {
    pub table: TableId,
    pub pointer: IcebergPointer,
    pub files: Vec<Arc<DataFile>>,
    /// The files, staged or published, whose rows are now in `files` or are gone.
    pub replaced_paths: Vec<String>,
    pub metadata_url: String,
    /// A new run with the event ids of the small commits, and the runs that it takes in.
    pub ids: Option<(CommitId, Arc<IdRun>)>,
    pub merged_ids: Vec<Arc<IdRun>>,
    /// The new files that only outside readers use: Iceberg's metadata, and copies made for tags.
    other_files: Vec<Arc<StoredFile>>,
    previous: Option<IcebergPointer>,
}

/// Where a register records its publications.
#[async_trait]
pub(crate) trait PublicationLog: RecordLog {
    /// Returns once the publication is durable, and the register has swapped its tail for the new files.
    async fn publish(&self, publication: Publication) -> Result<()>;
}

/// What is needed to write a register's files.
#[derive(Clone)]
pub(crate) struct RegisterContext {
    pub folder: Arc<Folder>,
    pub limits: Limits,
    pub log: Arc<dyn PublicationLog>,
}

impl Publication {
    pub(crate) fn new_files(&self) -> impl Iterator<Item = &Arc<StoredFile>> {
        self.files
            .iter()
            .map(|file| &file.file)
            .chain(&self.other_files)
            .chain(self.ids.iter().map(|(_, run)| &run.file))
    }
}

type NewIds = (Option<(CommitId, Arc<IdRun>)>, Vec<Arc<IdRun>>);

impl Register {
    /// Publishes the commits up to `head` only, as a later one may not be wholly in the tail yet. It stops at a tag, so
    /// that no file holds rows from both sides of one, and also gives whether it got to the end.
    pub(crate) async fn publish(
        self: &Arc<Self>,
        head: impl Fn() -> (Head, Timestamp),
        context: &RegisterContext,
    ) -> Result<(Published, bool)> {
        let _one_at_a_time = self.publishing.lock().await;
        self.check_is_whole(CommitId::LATEST)?;
        let (head, time) = head();
        let (last, previous) = (self.last_commit().min(head.commit), self.publication());
        let (after, old_tags) = previous.clone().map(|known| (known.through, known.tags)).unwrap_or_default();
        let mut tags = head.definitions.tags_of(self.id);
        let through = tags.values().copied().filter(|commit| *commit > after).fold(last, CommitId::min).max(after);
        tags.retain(|_, commit| *commit <= through || through >= last);
        if through == after && tags == old_tags {
            return self
                .update_delta(DeltaChange::Rows, (&head, time), context)
                .await
                .map(|()| (Published::default(), true));
        }
        let pieces: Vec<_> = self.pieces(Position::end_of(after), through).collect();
        let staged_paths = pieces.iter().filter_map(|piece| match piece {
            Piece::File(staged) => Some(staged.file.relative.clone()),
            Piece::Memory(..) => None,
        });
        let replaced_paths = staged_paths.collect();

        let definition = |commit| head.definitions.version(self.id, commit).map(|(_, table)| table.clone());
        let table =
            definition(through).ok_or_else(|| Error::new(ErrorKind::Conflict, "The register is not visible yet."))?;
        let output = Output::new(context, &table);
        let new_tags = tags.iter().filter(|(name, commit)| old_tags.get(*name) != Some(commit));
        let new_tags: Vec<_> =
            new_tags.filter_map(|(name, commit)| Some((name.clone(), *commit, definition(*commit)?))).collect();
        let register = self.clone();
        let (files, new_tags, (ids, merged_ids)) = spawn_blocking(move || {
            let files = output.write(&register, &pieces)?;
            let new_tags = new_tags.into_iter().map(|tag| register.new_tag(tag, (after, &files), &output));
            let new_tags = new_tags.collect::<Result<Vec<_>>>()?;
            Ok::<_, Error>((files, new_tags, register.store_ids(&output.folder, through)?))
        })
        .await??;
        let metadata = NewMetadata {
            table: &table,
            previous_metadata: previous.as_ref().map(|known| known.metadata_path.as_str()),
            files: if through > after { FileChange::Append(&files) } else { FileChange::None },
            live: &self.files_that_count(CommitId::LATEST),
            commit: through,
            time,
            expire_before: context.limits.grace_start(time),
            old_tags: &old_tags,
            tags: &tags,
            new_tags: &new_tags,
        };
        let (metadata_path, mut other_files) = metadata.write(&context.folder).await?;
        other_files.extend(new_tags.iter().filter_map(NewTag::own_file));

        let rows = files.iter().map(|file| file.summary.rows).sum();
        let published = Published { tables: 1, files: files.len() as u64, rows };
        let (table, metadata_url) = (self.id, context.folder.url(&metadata_path));
        let pointer = IcebergPointer { through, metadata_path, tags };
        let publication =
            Publication { table, pointer, files, replaced_paths, metadata_url, ids, merged_ids, other_files, previous };
        context.log.publish(publication).await?;
        self.update_delta(DeltaChange::Rows, (&head, time), context).await?;
        Ok((published, through >= last))
    }

    /// Iceberg's metadata has absolute paths. If the data folder has moved, this writes it anew, and the next publication
    /// makes the tags again. It also makes good what a crash kept from the Delta log.
    pub(crate) async fn settle_in(
        &self,
        head: impl Fn() -> (Head, Timestamp),
        context: &RegisterContext,
    ) -> Result<bool> {
        let _publishing = self.publishing.lock().await;
        let ((head, time), Some(pointer)) = (head(), self.publication()) else { return Ok(false) };
        let has_moved = read_metadata(&context.folder, &pointer.metadata_path)?.location()
            != context.folder.url(&location(&*self.definition(0)?));
        if has_moved {
            let publication = self
                .republish(FileChange::StartOver { removed: &[], added: &[] }, (&head, time), time, context)
                .await?;
            context.log.publish(publication).await?;
        }
        self.update_delta(DeltaChange::Rows, (&head, time), context).await.map(|()| has_moved)
    }

    /// New metadata for the commits that are published already. The caller holds `publishing`.
    pub(super) async fn republish(
        &self,
        change: FileChange<'_>,
        (head, time): (&Head, Timestamp),
        expire_before: Timestamp,
        context: &RegisterContext,
    ) -> Result<Publication> {
        let previous = self.publication().ok_or_else(|| Error::internal("The register has never been published."))?;
        let (_, table) = head
            .definitions
            .version(self.id, previous.through)
            .ok_or_else(|| Error::internal("The register has no definition."))?;
        // Starting over loses the tags, and the next publication makes them again.
        let tags = if matches!(change, FileChange::StartOver { .. }) { BTreeMap::new() } else { previous.tags.clone() };
        // The metadata never names the files of reverted rows.
        let counts = self.contents.lock().counts_at(CommitId::LATEST);
        let shown = |files: &[Arc<DataFile>]| files.iter().filter(|data| counts(data)).cloned().collect::<Vec<_>>();
        let (removed, added) = (shown(change.removed()), shown(change.added()));
        let metadata = NewMetadata {
            table,
            previous_metadata: Some(&previous.metadata_path),
            files: change.of(&removed, &added),
            live: &self.files_that_count(CommitId::LATEST),
            commit: previous.through,
            time,
            expire_before,
            old_tags: &previous.tags,
            tags: &tags,
            new_tags: &[],
        };
        let (metadata_path, other_files) = metadata.write(&context.folder).await?;
        Ok(Publication {
            table: self.id,
            files: change.added().to_vec(),
            replaced_paths: change.removed().iter().map(|data| data.file.relative.clone()).collect(),
            metadata_url: context.folder.url(&metadata_path),
            pointer: IcebergPointer { through: previous.through, metadata_path, tags },
            ids: None,
            merged_ids: Vec::new(),
            other_files,
            previous: Some(previous),
        })
    }

    /// Writes the event ids up to `through` to a run. Gives that run, if one is needed, and the runs merged into it. It
    /// blocks.
    fn store_ids(&self, folder: &Folder, through: CommitId) -> Result<NewIds> {
        let (runs, fresh) = {
            let ids = self.ids.read();
            (ids.runs.clone(), ids.recent_through(through))
        };
        let mut after = merge_if_due(folder, &runs, (through, fresh))?;
        let new = after.pop_if(|(_, last)| !runs.iter().any(|(_, run)| Arc::ptr_eq(run, last)));
        Ok((new, runs.into_iter().skip(after.len()).map(|(_, run)| run).collect()))
    }

    /// Whether `publication` builds on the register's present files.
    pub(crate) fn precedes(&self, publication: &Publication) -> bool {
        self.contents.lock().publication == publication.previous
    }

    /// Like `published`, for the files that `commit` itself wrote again. It counts as a change of the register.
    pub(crate) fn rewritten(&self, publication: Publication, commit: CommitId, definitions: &Definitions) {
        self.published(publication);
        let mut contents = self.contents.lock();
        contents.last_commit = commit;
        contents.follow_reverts(self.id, definitions);
    }

    /// Swaps the published part of the tail for its files. Published files that it replaces stay, for outside readers.
    pub(crate) fn published(&self, publication: Publication) {
        let mut contents = self.contents.lock();
        let mut ids = self.ids.write();
        let is_merged = |run: &Arc<IdRun>| publication.merged_ids.iter().any(|merged| Arc::ptr_eq(merged, run));
        let place = ids.runs.iter().position(|(_, run)| is_merged(run)).unwrap_or(ids.runs.len());
        ids.runs.splice(place..place, publication.ids.clone());
        ids.runs.retain(|(_, run)| !is_merged(run));
        ids.recent.retain(|_, (_, commit)| *commit > publication.pointer.through);
        ids.recent.shrink_to_fit();
        publication.merged_ids.iter().for_each(|run| run.file.discard());
        let (mut rest, mut rest_bytes) = (Vec::new(), ids.recent.len() * RECENT_ID_BYTES);
        for piece in std::mem::take(&mut contents.tail) {
            match (piece.clone().between(Position::end_of(publication.pointer.through), CommitId::LATEST), piece) {
                (Some(Piece::Memory(batch, table)), _) => {
                    rest_bytes += batch_bytes(&batch);
                    rest.push(Piece::Memory(batch, table));
                }
                (Some(staged), _) => rest.push(staged),
                (None, Piece::File(staged)) => staged.file.discard(),
                (None, Piece::Memory(..)) => {}
            }
        }
        (contents.tail, contents.tail_bytes) = (rest, rest_bytes);
        let (files, replaced) =
            (Arc::make_mut(&mut contents.files), HashSet::<&String>::from_iter(&publication.replaced_paths));
        files.retain(|data| !replaced.contains(&data.file.relative));
        files.extend(publication.files);
        files.sort_by_key(|data| data.summary.first);
        contents.publication = Some(publication.pointer);
    }
}

/// Writes a register's published data files.
pub(crate) struct Output {
    folder: Arc<Folder>,
    limits: Limits,
    data: String,
}

pub(super) fn location(table: &Table) -> String {
    format!("{REGISTERS}/{}", table.folder_name())
}

impl Output {
    pub(super) fn new(context: &RegisterContext, table: &Table) -> Self {
        Self {
            folder: context.folder.clone(),
            limits: context.limits.clone(),
            data: format!("{}/data", location(table)),
        }
    }

    /// One file with the rows of `batches`, if they have any. `converted` are the columns of `table` that its revision lacks.
    pub(super) fn write_rows(
        &self,
        (table, converted): (&Arc<Table>, &[Column]),
        batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<Option<Arc<DataFile>>> {
        let mut batches = batches.filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0));
        let Some(first) = batches.next().transpose()? else { return Ok(None) };
        let pieces =
            [Ok(first.clone())].into_iter().chain(batches).map(|batch| Ok(Piece::Memory(batch?, table.clone())));
        let mut data = self.write_file(table, position(&first, 0), pieces)?;
        data.summary.converted = converted.to_vec();
        Ok(Some(Arc::new(data)))
    }

    /// A file with the rows that one of `register` has of some commits, if it has any.
    pub(super) fn copy_part(
        &self,
        register: &Register,
        file: &Arc<DataFile>,
        commits: RangeInclusive<CommitId>,
    ) -> Result<Option<Arc<DataFile>>> {
        let (table, after) = (register.definition_of(file)?, Position::end_of(commits.start().previous()));
        let part = |batch: RecordBatch| {
            let (own, seqs) = positions(&batch);
            let rows = rows_between(own, seqs, after, *commits.end());
            batch.slice(rows.start, rows.len())
        };
        self.write_rows((&table, &file.summary.converted), file_rows(file, &table)?.map(|batch| batch.map(part)))
    }

    /// One file for each stretch of rows in memory that share a definition, and one for each staged file.
    fn write(&self, register: &Register, pieces: &[Piece]) -> Result<Vec<Arc<DataFile>>> {
        let stretches = pieces
            .chunk_by(|a, b| matches!((a, b), (Piece::Memory(..), Piece::Memory(..))) && a.revision() == b.revision());
        let write = |stretch: &[Piece]| {
            self.write_file(
                &*register.definition(stretch[0].revision())?,
                stretch[0].first(),
                stretch.iter().cloned().map(Ok),
            )
            .map(Arc::new)
        };
        stretches.map(write).collect()
    }

    fn write_file(
        &self,
        table: &Table,
        first: Position,
        pieces: impl Iterator<Item = Result<Piece>>,
    ) -> Result<DataFile> {
        let name = format!("{:012}-{}.parquet", first.commit.0, uuid::Uuid::new_v4());
        let file = self.folder.new_file(&self.data, &name)?;
        let mut writer = create_writer(&file, &table.columns, &self.limits)?;
        let mut last = first;
        for piece in pieces {
            match &piece? {
                Piece::Memory(batch, _) => {
                    writer.write(&as_stored(&table.columns, batch)?)?;
                    last = position(batch, batch.num_rows() - 1);
                }
                Piece::File(staged) => {
                    let schema = stored_schema(&table.columns);
                    copy_staged(staged, &staged.file.open_checked()?, &schema, &mut writer)
                        .map_err(|cause| staged.file.error(cause))?;
                    last = staged.summary.last;
                }
            }
        }
        Ok(DataFile { file, summary: Summary::of(writer.finish()?, (table.revision(), &table.columns), first, last)? })
    }
}

/// Copies a staged file's columns as they are encoded, and adds `_commit` and `_recorded_at`.
fn copy_staged(
    staged: &DataFile,
    source: &std::fs::File,
    schema: &SchemaRef,
    writer: &mut ParquetWriter,
) -> Result<(), ParquetError> {
    let footer =
        ParquetMetaDataReader::new().with_page_index_policy(PageIndexPolicy::Optional).parse_and_finish(source)?;
    if footer.offset_index().is_none_or(|groups| {
        groups.iter().zip(footer.row_groups()).any(|(index, group)| index.len() != group.num_columns())
    }) {
        return Err(ParquetError::General("it has no page index".into()));
    }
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
            output.append_column(source, encoded_column(&footer, index, leaf))?;
        }
        constant(3, commit_column(commit, rows))?.append_to_row_group(&mut output)?;
        output.append_column(source, encoded_column(&footer, index, seq_leaf))?;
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
