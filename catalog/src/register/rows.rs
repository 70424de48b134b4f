//! Rows that are ready to commit, and the last checks that none of them is a repeat.

use std::collections::HashMap;
use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use arrow::ipc::MetadataVersion;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};

use super::data_file::DataFile;
use super::event_ids::run::IdRun;
use super::event_ids::{Entry, IdSet, Known, Probe};
use super::{Register, memory_schema};
use crate::disk::file::StoredFile;
use crate::log::chain::{Chunk, Chunker};
use crate::model::clock::Timestamp;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, TableId};
use crate::model::table::Table;

/// Rows for one register. Dropping them removes their files.
pub struct Rows {
    /// The definition that they were written under, which may have been altered by the time they commit.
    pub(crate) table: Arc<Table>,
    pub(crate) first_seq: i64,
    pub(crate) part: Part,
    pub(crate) chunks: Vec<Chunk>,
    /// They repeat no event id up to this commit.
    pub(crate) checked: CommitId,
    /// How many were dropped as repeats. It is final once they have committed.
    pub repeats: Arc<AtomicI64>,
    /// The kind of proposal whose insert gave them, at its last approval.
    pub approved_as: Option<String>,
}

/// Where the rows of a write are: in memory, or in staged files.
pub(crate) enum Part {
    Empty,
    Inline {
        /// The user's columns, and the same as Arrow IPC for the catalog.
        batch: RecordBatch,
        ipc: Vec<u8>,
        /// One for each row, if the register has event ids.
        probes: Vec<Probe>,
    },
    /// The rows of a series of commits, which ends in this one. They have the server's columns too.
    Spanning {
        batch: RecordBatch,
        ipc: Vec<u8>,
        first: CommitId,
    },
    Staged {
        files: Vec<DataFile>,
        ids: Option<Arc<IdRun>>,
    },
}

fn decode(ipc: &[u8]) -> Result<RecordBatch> {
    let damaged = |cause: String| Error::internal(format!("Unpublished rows in the catalog are damaged: {cause}"));
    let batch = StreamReader::try_new(Cursor::new(ipc), None).and_then(|mut batches| batches.next().transpose());
    batch.map_err(|cause| damaged(cause.to_string()))?.ok_or_else(|| damaged("none are left".into()))
}

/// Also gives the batch as it is read back, so that the tail holds no slice of a larger buffer.
fn encode(batch: &RecordBatch) -> Result<(RecordBatch, Vec<u8>)> {
    let options = IpcWriteOptions::try_new(8, false, MetadataVersion::V5)?;
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), batch.schema_ref(), options)?;
    writer.write(batch)?;
    let ipc = writer.into_inner()?;
    Ok((decode(&ipc)?, ipc))
}

impl Part {
    pub(super) fn inline(batch: &RecordBatch, probes: Vec<Probe>) -> Result<Self> {
        if batch.num_rows() == 0 {
            return Ok(Self::Empty);
        }
        encode(batch).map(|(batch, ipc)| Self::Inline { batch, ipc, probes })
    }

    pub(super) fn spanning(batch: &RecordBatch, first: CommitId) -> Result<Self> {
        encode(batch).map(|(batch, ipc)| Self::Spanning { batch, ipc, first })
    }
}

/// The event ids of commits that are not visible yet, by register.
#[derive(Default)]
pub(crate) struct GroupIds(HashMap<TableId, IdSet>);

impl GroupIds {
    pub(crate) fn absorb(&mut self, other: Self) {
        for (table, IdSet { recent, runs }) in other.0 {
            let own = self.0.entry(table).or_default();
            own.recent.extend(recent);
            own.runs.extend(runs);
        }
    }
}

impl Rows {
    /// `first` is the first commit of a series.
    pub(super) fn restored(
        table: Arc<Table>,
        first_seq: i64,
        (ipc, ids): (&[u8], &[u8]),
        first: Option<CommitId>,
    ) -> Result<Self> {
        let (batch, probes) = (decode(ipc)?, Entry::decode(ids).map(|entry| Probe { entry, as_sent: entry.values }));
        let part = match first {
            None => Part::Inline { batch, ipc: Vec::new(), probes: probes.collect() },
            Some(first) => {
                Part::Spanning { batch: batch.with_schema(memory_schema(&table.columns))?, ipc: Vec::new(), first }
            }
        };
        Ok(Self::checked(table, first_seq, part))
    }

    /// Rows that need no more checks and no digests.
    pub(super) fn checked(table: Arc<Table>, first_seq: i64, part: Part) -> Self {
        Self {
            table,
            first_seq,
            part,
            chunks: Vec::new(),
            checked: CommitId::LATEST,
            repeats: Arc::default(),
            approved_as: None,
        }
    }

    pub fn count(&self) -> i64 {
        match &self.part {
            Part::Empty => 0,
            Part::Inline { batch, .. } | Part::Spanning { batch, .. } => batch.num_rows() as i64,
            Part::Staged { files, .. } => files.iter().map(|file| file.summary.rows as i64).sum(),
        }
    }

    /// The memory that they take until their commit.
    pub fn held_bytes(&self) -> usize {
        const OVERHEAD: usize = 1 << 10;
        match &self.part {
            Part::Inline { batch, ipc, .. } => OVERHEAD + batch.get_array_memory_size() + ipc.capacity(),
            _ => OVERHEAD,
        }
    }

    pub(crate) fn is_all_repeats(&self) -> bool {
        self.count() == 0 && self.repeats.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn new_files(&self) -> Vec<&Arc<StoredFile>> {
        let Part::Staged { files, ids } = &self.part else { return Vec::new() };
        files.iter().map(|data| &data.file).chain(ids.iter().map(|run| &run.file)).collect()
    }

    pub(crate) fn stamp(&mut self, commit: CommitId, time: Timestamp) {
        self.chunks.iter_mut().for_each(|chunk| chunk.first.commit = commit);
        if let Part::Staged { files, .. } = &mut self.part {
            for DataFile { summary, .. } in files {
                (summary.first.commit, summary.last.commit, summary.staged_at) = (commit, commit, Some(time));
            }
        }
    }

    /// Their ids, if they are staged.
    pub(crate) fn staged_ids(&self) -> Option<&Arc<IdRun>> {
        if let Part::Staged { ids, .. } = &self.part { ids.as_ref() } else { None }
    }

    /// Adds their ids to those of a write.
    pub(crate) fn add_ids_to(&self, set: &mut IdSet) {
        if let Part::Inline { probes, .. } = &self.part {
            set.recent.extend(probes.iter().map(|probe| (probe.entry.id, (probe.entry.values, CommitId::LATEST))));
        }
        set.runs.extend(self.staged_ids().map(|run| (CommitId::LATEST, run.clone())));
    }

    /// Drops the rows whose event ids were committed after they were checked. The writer task calls this, since it
    /// alone knows the order of commits. `own` gathers the ids of the commit that these rows are in.
    pub(crate) fn drop_late_repeats(
        &mut self,
        register: Option<&Register>,
        group: &GroupIds,
        own: &mut GroupIds,
    ) -> Result<()> {
        if self.table.event_id().is_none() {
            return Ok(());
        }
        let (group, own) = (group.0.get(&self.table.id), own.0.entry(self.table.id).or_default());
        let Part::Inline { batch, probes, .. } = &self.part else {
            // Staged rows are not searched again. `Register::checking` kept other writes out since their check, unless
            // one had an unknown outcome. If one did get in, this write fails.
            if self.staged_ids().is_some()
                && (group.is_some()
                    || register.is_some_and(|register| register.contents.lock().last_append > self.checked))
            {
                return Err(Error::new(
                    ErrorKind::Conflict,
                    format!("{} changed while this write was checked. Send it again.", self.table.name),
                ));
            }
            self.add_ids_to(own);
            return Ok(());
        };
        let mut known = Known::new(probes);
        let mut runs =
            register.map(|register| known.search_recent(&register.ids.read(), self.checked)).unwrap_or_default();
        group.into_iter().chain([&*own]).for_each(|set| runs.extend(known.search_recent(set, CommitId(0))));
        known.search_runs(&runs)?;
        let is_new = known.sift(&self.table, batch.columns(), own)?;
        if is_new.false_count() > 0 {
            self.repeats.fetch_add(is_new.false_count() as i64, Ordering::Relaxed);
            let probes = is_new.values().set_indices().map(|row| probes[row]).collect();
            let (batch, mut chunker) =
                (filter_record_batch(batch, &is_new)?, Chunker::new(&self.table, self.first_seq));
            chunker.add(batch.columns(), batch.num_rows())?;
            (self.part, self.chunks) = (Part::inline(&batch, probes)?, chunker.finish()?);
        }
        Ok(())
    }
}
