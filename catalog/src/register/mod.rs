//! A register's rows: published files, and the tail of commits that are not published yet.
//!
//! A file is read with the columns that it was written with, and then fitted by field id, so `ALTER TABLE` rewrites
//! nothing. The bounds of each file are in the catalog too, so a query plans from memory and reads no manifest.

pub mod append;
mod compact;
pub mod convert;
pub(crate) mod data_file;
pub(crate) mod delta;
pub mod erase;
pub(crate) mod event_ids;
pub(crate) mod events;
mod expose;
mod hudi;
pub(crate) mod iceberg;
mod output;
pub mod publish;
mod refit;
mod revert;
pub mod rewrite;
pub mod rows;
pub mod series;
pub(crate) mod statements;
mod tidy;
pub(crate) mod written;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, TimestampMicrosecondArray};
use arrow::compute::concat_batches;
use arrow::datatypes::{Fields, Int64Type, Schema, SchemaRef};
use parking_lot::{Mutex, RwLock};

use self::statements::StoredAppend;
use crate::definitions::Definitions;
use crate::disk::file::StoredFile;
use crate::model::batch::batch_bytes;
use crate::model::clock::Timestamp;
use crate::model::column::{Column, UTC};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, Position, TableId};
use crate::model::table::Table;
use data_file::DataFile;
use event_ids::IdSet;
use event_ids::run::IdRun;
use publish::IcebergPointer;
use rows::{Part, Rows};

/// Small batches of the tail are joined up to this size, so that scans meet few of them.
const JOINED_ROWS_MAX: usize = 8192;
const JOINED_BYTES_MAX: usize = 4 << 20;
/// The memory that one event id takes, counting the spare room of its hash map.
const RECENT_ID_BYTES: usize = 64;

/// The events of one register: its published files, and its tail.
#[derive(Debug)]
pub(crate) struct Register {
    pub id: TableId,
    pub(crate) contents: Mutex<Contents>,
    pub ids: RwLock<IdSet>,
    /// Shared by writes until they are visible. A commit holds it alone if no other may come between a check and its turn: a
    /// large write with event ids, or one that has read this register.
    pub checking: Arc<tokio::sync::RwLock<()>>,
    publishing: Arc<tokio::sync::Mutex<()>>,
    /// Held while files are joined, removed or verified. It is taken before `publishing`.
    pub upkeep: tokio::sync::Mutex<()>,
    exposed: Mutex<expose::Known>,
}

#[derive(Debug)]
pub(crate) struct Contents {
    /// By revision.
    pub(crate) definitions: Vec<Arc<Table>>,
    /// In the order of their events, as is the tail, which follows them.
    files: Arc<Vec<Arc<DataFile>>>,
    tail: Vec<Piece>,
    last_commit: CommitId,
    /// The last commit that appended rows since the server started.
    last_append: CommitId,
    /// The events up to this commit were retired.
    horizon: CommitId,
    /// Each commit whose rows were reverted, and the commit that did so. Those rows are published, in files of their own.
    reverts: Arc<BTreeMap<CommitId, CommitId>>,
    publication: Option<IcebergPointer>,
    tail_bytes: usize,
    /// The first commit whose unpublished rows were found changed, and are left out.
    damaged_commit: Option<CommitId>,
}

/// Consecutive events of one register. Never empty.
#[derive(Clone, Debug)]
pub(crate) enum Piece {
    /// With all the columns of that definition.
    Memory(RecordBatch, Arc<Table>),
    File(Arc<DataFile>),
}

/// The `_commit` and `_seq` of a batch with all of a register's columns.
fn positions(batch: &RecordBatch) -> (&[i64], &[i64]) {
    let from_end = |count: usize| batch.column(batch.num_columns() - count).as_primitive::<Int64Type>().values();
    (from_end(3), from_end(2))
}

impl Piece {
    pub(crate) fn rows(&self) -> usize {
        match self {
            Self::Memory(batch, _) => batch.num_rows(),
            Self::File(file) => file.summary.rows as usize,
        }
    }

    pub(crate) fn revision(&self) -> u32 {
        match self {
            Self::Memory(_, table) => table.revision(),
            Self::File(file) => file.summary.revision,
        }
    }

    pub(crate) fn first(&self) -> Position {
        match self {
            Self::Memory(batch, _) => Position::new(positions(batch).0[0], positions(batch).1[0]),
            Self::File(file) => file.summary.first,
        }
    }
}

fn memory_schema(columns: &[Column]) -> SchemaRef {
    Arc::new(Schema::new(columns.iter().map(Column::field).collect::<Fields>()))
}

pub(crate) fn commit_column(commit: CommitId, rows: usize) -> ArrayRef {
    Arc::new(Int64Array::from_value(commit.0, rows))
}

pub(crate) fn time_column(time: Timestamp, rows: usize) -> ArrayRef {
    Arc::new(TimestampMicrosecondArray::from_value(time.0, rows).with_timezone(UTC))
}

fn seq_column(first: i64, rows: usize) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(first..first + rows as i64))
}

impl Contents {
    fn push(&mut self, mut batch: RecordBatch, table: Arc<Table>) -> Result<()> {
        self.tail_bytes += batch_bytes(&batch);
        // Joining only batches of like size copies each row a few times at most.
        while let Some(Piece::Memory(previous, written)) = self.tail.last()
            && written.revision() == table.revision()
            && previous.num_rows() <= batch.num_rows() * 2
            && previous.num_rows() + batch.num_rows() <= JOINED_ROWS_MAX
            && batch_bytes(previous) + batch_bytes(&batch) <= JOINED_BYTES_MAX
        {
            batch = concat_batches(batch.schema_ref(), [previous, &batch])?;
            self.tail.pop();
        }
        self.tail.push(Piece::Memory(batch, table));
        Ok(())
    }
}

impl Register {
    pub(crate) fn new(table: Arc<Table>, last_commit: CommitId) -> Self {
        let (id, definitions) = (table.id, vec![table]);
        let contents = Contents {
            definitions,
            files: Arc::default(),
            tail: Vec::new(),
            last_commit,
            last_append: CommitId(0),
            horizon: CommitId(0),
            reverts: Arc::default(),
            publication: None,
            tail_bytes: 0,
            damaged_commit: None,
        };
        Self {
            id,
            contents: Mutex::new(contents),
            ids: RwLock::default(),
            checking: Arc::default(),
            publishing: Arc::default(),
            upkeep: tokio::sync::Mutex::default(),
            exposed: Mutex::default(),
        }
    }

    /// With every definition that `table` has had.
    pub(crate) fn defined_by(definitions: &Definitions, table: &Arc<Table>, last_commit: CommitId) -> Self {
        let register =
            Self::new(definitions.versions(table.id).next().map_or(table, |(_, first)| first).clone(), last_commit);
        register.follow_definitions(definitions, last_commit);
        register.set_horizon(definitions.horizon(table));
        register
    }

    pub(crate) fn follow_definitions(&self, definitions: &Definitions, last_commit: CommitId) {
        let known = self.contents.lock().definitions.len();
        definitions.versions(self.id).skip(known).for_each(|(since, later)| self.alter(later.clone(), since));
        let mut contents = self.contents.lock();
        contents.last_commit = contents.last_commit.max(last_commit);
        contents.follow_reverts(self.id, definitions);
    }

    /// Replaces the contents with those of `other`, and drops the event ids. A replica has no use for them, and a new register has none.
    pub(crate) fn become_like(&self, other: Self) {
        let _before = std::mem::replace(&mut *self.contents.lock(), other.contents.into_inner());
        *self.ids.write() = IdSet::default();
    }

    pub(crate) fn alter(&self, table: Arc<Table>, commit: CommitId) {
        let mut contents = self.contents.lock();
        contents.definitions.push(table);
        contents.last_commit = contents.last_commit.max(commit);
    }

    pub(crate) fn definition(&self, revision: u32) -> Result<Arc<Table>> {
        let found = self.contents.lock().definitions.get(revision as usize).cloned();
        found
            .ok_or_else(|| Error::internal(format!("The register with id {} has no definition {revision}.", self.id.0)))
    }

    /// The definition that has the columns of a file.
    pub(crate) fn definition_of(&self, file: &DataFile) -> Result<Arc<Table>> {
        let (table, added) = (self.definition(file.summary.revision)?, &file.summary.converted);
        Ok(if added.is_empty() { table } else { Arc::new(table.with_columns(added)) })
    }

    /// Whether any of `ids` has been committed after `commit`. It blocks.
    pub(crate) fn has_ids_since(&self, ids: &Arc<IdRun>, commit: CommitId) -> Result<bool> {
        let later = {
            let all = self.ids.read();
            let recent = all.recent.iter().filter(|(_, (_, own))| *own > commit).map(|(id, known)| (*id, *known));
            IdSet { recent: recent.collect(), runs: all.runs.clone() }
        };
        later.overlaps(ids, commit)
    }

    /// Puts back what the catalog holds. `inline` is in commit order.
    pub(crate) fn restore(
        &self,
        publication: Option<IcebergPointer>,
        files: Vec<DataFile>,
        inline: Vec<StoredAppend>,
    ) -> Result<()> {
        let (staged, mut published): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| file.summary.staged_at.is_some());
        published.sort_by_key(|file| file.summary.first);
        self.extend_tail(staged, inline)?;
        let mut contents = self.contents.lock();
        // A publication that stops at a tag can take a part of a series.
        let after = publication.as_ref().map_or(Position::default(), |own| Position::end_of(own.through));
        contents.tail = contents.tail.drain(..).filter_map(|piece| piece.between(after, CommitId::LATEST)).collect();
        (contents.files, contents.publication) = (Arc::new(published.into_iter().map(Arc::new).collect()), publication);
        Ok(())
    }

    pub(crate) fn extend_tail(&self, mut staged: Vec<DataFile>, inline: Vec<StoredAppend>) -> Result<()> {
        staged.sort_by_key(|file| file.summary.first);
        let mut staged = staged.into_iter().map(Arc::new).peekable();
        for (commit, time, first_seq, revision, ipc, ids, checksum, first_commit) in inline {
            if checksum.is_some_and(|written| written != statements::checksum(&ipc, &ids)) {
                self.contents.lock().damaged_commit.get_or_insert(CommitId(first_commit.unwrap_or(commit)));
                self.check_is_whole(CommitId::LATEST).unwrap_or_else(|error| tracing::error!("{error}"));
                continue;
            }
            let table = self.definition(revision.try_into().unwrap_or(u32::MAX))?;
            let (rows, commit, time) = (
                Rows::restored(table, first_seq, (&ipc, &ids), first_commit.map(CommitId))?,
                CommitId(commit),
                Timestamp(time),
            );
            let position = Position { commit, seq: rows.first_seq };
            while let Some(file) = staged.next_if(|file| file.summary.first < position) {
                self.contents.lock().tail.push(Piece::File(file));
            }
            self.append(rows, commit, time)?;
        }
        self.contents.lock().tail.extend(staged.map(Piece::File));
        Ok(())
    }

    /// Fails if any of its rows up to `through` were found damaged.
    pub(crate) fn check_is_whole(&self, through: CommitId) -> Result<()> {
        let contents = self.contents.lock();
        let Some((commit, table)) =
            contents.damaged_commit.filter(|commit| *commit <= through).zip(contents.definitions.last())
        else {
            return Ok(());
        };
        let message = format!(
            "The rows that commit {commit} added to {} are damaged in the catalog. It can be read before that commit. Restore a backup to have the rest.",
            table.name
        );
        Err(Error::new(ErrorKind::Unavailable, message).into_damage())
    }

    /// Adds the rows of a durable commit to the tail.
    pub(crate) fn append(&self, rows: Rows, commit: CommitId, time: Timestamp) -> Result<()> {
        let mut contents = self.contents.lock();
        match rows.part {
            Part::Empty => {}
            Part::Staged { files, ids } => {
                contents.tail.extend(files.into_iter().map(|file| Piece::File(Arc::new(file))));
                self.ids.write().runs.extend(ids.map(|run| (commit, run)));
            }
            Part::Inline { batch, probes, .. } => {
                self.ids
                    .write()
                    .recent
                    .extend(probes.iter().map(|probe| (probe.entry.id, (probe.entry.values, commit))));
                let count = batch.num_rows();
                let mut columns = batch.columns().to_vec();
                columns.extend([
                    commit_column(commit, count),
                    seq_column(rows.first_seq, count),
                    time_column(time, count),
                ]);
                contents.tail_bytes += probes.len() * RECENT_ID_BYTES;
                contents.push(RecordBatch::try_new(memory_schema(&rows.table.columns), columns)?, rows.table)?;
            }
            Part::Spanning { batch, .. } => contents.push(batch, rows.table)?,
        }
        (contents.last_commit, contents.last_append) = (contents.last_commit.max(commit), commit);
        Ok(())
    }

    /// The commit that created the register, or the last that altered it or appended to it.
    pub(crate) fn last_commit(&self) -> CommitId {
        self.contents.lock().last_commit
    }

    pub(crate) fn is_empty(&self) -> bool {
        let contents = self.contents.lock();
        contents.files.is_empty() && contents.tail.is_empty()
    }

    pub(crate) fn horizon(&self) -> CommitId {
        self.contents.lock().horizon
    }

    pub(crate) fn set_horizon(&self, horizon: CommitId) {
        let mut contents = self.contents.lock();
        contents.horizon = contents.horizon.max(horizon);
    }

    fn files(&self) -> Arc<Vec<Arc<DataFile>>> {
        self.contents.lock().files.clone()
    }

    /// Its data files, staged ones too, and those of its event ids.
    pub(crate) fn stored_files(&self) -> Vec<Arc<StoredFile>> {
        let ids: Vec<_> = self.ids.read().runs.iter().map(|(_, run)| run.file.clone()).collect();
        let pieces = self.pieces(Position::default(), CommitId::LATEST);
        pieces
            .filter_map(|piece| if let Piece::File(data) = piece { Some(data.file.clone()) } else { None })
            .chain(ids)
            .collect()
    }

    pub(crate) fn publication(&self) -> Option<IcebergPointer> {
        self.contents.lock().publication.clone()
    }

    pub(crate) fn tail_bytes(&self) -> usize {
        // A damaged tail cannot be published, so it must not be what other writers wait for.
        Some(self.contents.lock())
            .filter(|contents| contents.damaged_commit.is_none())
            .map_or(0, |contents| contents.tail_bytes)
    }

    /// The commit of the oldest event that it keeps.
    pub(crate) fn first_commit(&self) -> Option<CommitId> {
        Some(self.pieces(Position::default(), CommitId::LATEST).next()?.first().commit)
    }

    /// In order, the pieces that hold the events after `after`, up to the end of `through`.
    /// Those in memory hold no others. A file may.
    pub(crate) fn pieces(&self, after: Position, through: CommitId) -> impl Iterator<Item = Piece> + use<> {
        self.pieces_that_count(after, through, CommitId(0))
    }

    /// The same, less those that were reverted by the commit `at`.
    pub(crate) fn pieces_that_count(
        &self,
        after: Position,
        through: CommitId,
        at: CommitId,
    ) -> impl Iterator<Item = Piece> + use<> {
        let (files, tail, counts) = {
            let contents = self.contents.lock();
            (contents.files.clone(), contents.tail.clone(), contents.counts_at(at))
        };
        let published = files.partition_point(|file| file.summary.last <= after)..files.len();
        let all = published.map(move |index| files[index].clone()).filter(move |file| counts(file));
        let all = all.map(Piece::File).chain(tail);
        all.take_while(move |piece| piece.first().commit <= through)
            .filter_map(move |piece| piece.between(after, through))
    }
}

impl Piece {
    pub(crate) fn last(&self) -> Position {
        match self {
            Self::Memory(batch, _) => {
                let ((commits, seqs), last) = (positions(batch), batch.num_rows() - 1);
                Position::new(commits[last], seqs[last])
            }
            Self::File(file) => file.summary.last,
        }
    }

    fn between(self, after: Position, through: CommitId) -> Option<Self> {
        match &self {
            Self::File(file) => (file.summary.last > after && file.summary.first.commit <= through).then_some(self),
            Self::Memory(batch, table) => {
                let (commits, seqs) = positions(batch);
                let rows = events::rows_between(commits, seqs, after, through);
                (!rows.is_empty()).then(|| Self::Memory(batch.slice(rows.start, rows.len()), table.clone()))
            }
        }
    }
}
