//! Moves a register's tail into its Iceberg table. Files are synced first; then one catalog
//! transaction records them and drops the tail, so a crash in between loses nothing.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::task::spawn_blocking;

use super::data_file::DataFile;
use super::delta::DeltaChange;
use super::event_ids::run::{IdRun, merge_if_due};
use super::iceberg::document::Document;
use super::iceberg::metadata::{ChangeKind, FileChange, NewMetadata};
use super::output::{Output, location};
use super::{Piece, RECENT_ID_BYTES, Register};
use crate::definitions::{Definitions, Head};
use crate::disk::Folder;
use crate::disk::file::StoredFile;
use crate::log::RecordLog;
use crate::model::batch::batch_bytes;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, Position, TableId};
use crate::model::limits::Limits;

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
    pub previous: Option<IcebergPointer>,
}

pub(crate) fn published_meanwhile() -> Error {
    Error::new(ErrorKind::Conflict, "The register was published meanwhile. Try again.")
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
        let last = self.last_commit().max(head.definitions.last_described(self.id)).min(head.commit);
        let previous = self.publication();
        let (after, old_tags) = previous.clone().map(|known| (known.through, known.tags)).unwrap_or_default();
        let mut tags = head.definitions.tags_of(self.id);
        // A tag from before the first new row is no reason to stop, which would hide the later ones for a moment.
        let first = self.pieces(Position::end_of(after), last).next().map_or(last, |piece| piece.first().commit);
        let stops = tags.values().copied().filter(|commit| *commit > after && *commit >= first);
        let through = stops.fold(last, CommitId::min).max(after);
        tags.retain(|_, commit| *commit <= through || through >= last);
        if through == after && tags == old_tags {
            self.update_exposed(DeltaChange::Rows, (&head, time), context).await?;
            return Ok((Published::default(), true));
        }
        let pieces: Vec<_> = self.pieces(Position::end_of(after), through).collect();
        let staged_paths = pieces.iter().filter_map(|piece| match piece {
            Piece::File(staged) => Some(staged.file.relative.clone()),
            Piece::Memory(..) => None,
        });
        let replaced_paths = staged_paths.collect();
        let (register, output, folder) = (self.clone(), Output::new(context, self)?, context.folder.clone());
        let write = move || Ok::<_, Error>((output.write(&register, &pieces)?, register.store_ids(&folder, through)?));
        let (added, (ids, merged_ids)) = spawn_blocking(write).await??;
        let rows = added.iter().map(|file| file.summary.rows).sum();
        let published = Published { tables: 1, files: added.len() as u64, rows };
        let change = FileChange { added, ..FileChange::default() };
        let publication = self.publication_of(change, (previous, through, tags), (&head, time), None, context).await?;
        context.log.publish(Publication { replaced_paths, ids, merged_ids, ..publication }).await?;
        self.update_exposed(DeltaChange::Rows, (&head, time), context).await?;
        Ok((published, through >= last))
    }

    /// Iceberg's metadata has absolute paths. If the data folder has moved, this writes it anew. It also makes good what a
    /// crash kept from the other formats.
    pub(crate) async fn settle_in(
        self: &Arc<Self>,
        head: impl Fn() -> (Head, Timestamp),
        context: &RegisterContext,
    ) -> Result<()> {
        let _publishing = self.publishing.lock().await;
        let ((head, time), Some(pointer)) = (head(), self.publication()) else { return Ok(()) };
        let (folder, location) = (&context.folder, location(&*self.definition(0)?));
        if Document::read(folder, &pointer.metadata_path)?.location != folder.url(&location) {
            let change = FileChange { kind: ChangeKind::StartOver, ..FileChange::default() };
            context.log.publish(self.republish(change, (&head, time), None, context).await?).await?;
        }
        self.update_exposed(DeltaChange::Rows, (&head, time), context).await
    }

    /// New metadata for the commits that are published already. The caller holds `publishing`.
    pub(super) async fn republish(
        self: &Arc<Self>,
        change: FileChange,
        (head, time): (&Head, Timestamp),
        expire_before: Option<Timestamp>,
        context: &RegisterContext,
    ) -> Result<Publication> {
        let known = self.publication().ok_or_else(|| Error::internal("The register has never been published."))?;
        self.publication_of(
            change,
            (Some(known.clone()), known.through, known.tags),
            (head, time),
            expire_before,
            context,
        )
        .await
    }

    /// `previous` is the publication that the change was worked out from. One whose caller went away may have followed it since.
    async fn publication_of(
        self: &Arc<Self>,
        change: FileChange,
        (previous, through, tags): (Option<IcebergPointer>, CommitId, BTreeMap<String, CommitId>),
        (head, time): (&Head, Timestamp),
        expire_before: Option<Timestamp>,
        context: &RegisterContext,
    ) -> Result<Publication> {
        let (register, definitions, context) = (self.clone(), head.definitions.clone(), context.clone());
        spawn_blocking(move || {
            let (register, definitions, context) = (&*register, &*definitions, &context);
            let metadata = NewMetadata { register, definitions, context, change: &change, through, tags: &tags };
            let written = metadata.write(time, expire_before);
            register.check_follows(&previous)?;
            let (metadata_path, other_files) = written?;
            // A file that is set aside whole stays in the catalog as it is.
            let only = |some: &[Arc<DataFile>], others: &[Arc<DataFile>]| {
                Vec::from_iter(some.iter().filter(|data| !others.iter().any(|own| Arc::ptr_eq(own, data))).cloned())
            };
            let gone = only(&change.removed, &change.set_aside);
            Ok(Publication {
                table: register.id,
                files: [&change.added[..], &only(&change.set_aside, &change.removed)].concat(),
                replaced_paths: gone.iter().map(|data| data.file.relative.clone()).collect(),
                metadata_url: context.folder.url(&metadata_path),
                pointer: IcebergPointer { through, metadata_path, tags },
                ids: None,
                merged_ids: Vec::new(),
                other_files,
                previous,
            })
        })
        .await?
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

    /// Fails unless `previous` is the register's present publication.
    pub(crate) fn check_follows(&self, previous: &Option<IcebergPointer>) -> Result<()> {
        if self.contents.lock().publication == *previous { Ok(()) } else { Err(published_meanwhile()) }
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
