//! Merges a long stretch of events into a large history. It blocks.
//!
//! A chunk of scattered keys touches nearly every block of the open epoch. Sorting many chunks by
//! key on disk first lets one pass over the epoch serve them all.
//!
//! The versions go to a file as they are made, so this way also takes a small chunk that makes large ones.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::chunk_reader::ChunkReader;
use super::spill::Spill;
use super::{History, Layout};
use crate::log::SkippedEvent;
use crate::model::cores::Ahead;
use crate::model::error::Result;
use crate::model::ids::{CommitId, Position};
use crate::state::merge::chunk::{Chunk, Progress};
use crate::state::merge::merge;
use crate::state::runs::compact::join;
use crate::state::runs::sorted::{Batches, Parts, generate};
use crate::state::runs::{Body, Span};

/// Sorting pays once the epoch has this many versions for each record of a chunk.
const VERSIONS_PER_RECORD_MIN: usize = 4;
/// The most chunks that are sorted together, since each needs a little memory while they are merged.
const CHUNKS_MAX: usize = 256;

impl History {
    fn open_versions(&self) -> usize {
        self.layout().open.iter().map(|run| run.span.rows).sum()
    }

    pub(crate) fn is_worth_sorting(&self, chunk: &Chunk) -> bool {
        !chunk.order.is_empty() && self.open_versions() > chunk.order.len() * VERSIONS_PER_RECORD_MIN
    }

    /// Gives the versions that sorted records make on top of `before`, and the progress once those have all been taken.
    pub(super) fn merge_stream(
        self: &Arc<Self>,
        records: Batches,
        before: &Layout,
        through: Position,
        on_skips: fn(&Self, Vec<SkippedEvent>) -> Result<()>,
    ) -> (Batches, Arc<Mutex<Progress>>) {
        let progress = Arc::new(Mutex::new(before.merged));
        let (history, reached) = (self.clone(), progress.clone());
        let mut sorted = Parts::new(records, self.context.limits.step_bytes_max);
        let (mut runs, epoch_runs) = (before.open.clone(), before.open.len());
        let versions = generate(move || {
            let mut reached = reached.lock();
            while let Some(merged) =
                sorted.next(|records| merge(&history.shape, &runs, &Chunk::of_sorted(records, through), *reached))?
            {
                *reached = merged.progress;
                on_skips(&history, merged.skipped)?;
                if let Some(run) = merged.run.map(Arc::new)
                    && let Body::Memory { batch, .. } = &run.body
                {
                    // This batch's last key may go on in the next batch, so the next merge must see this run too.
                    runs.splice(epoch_runs.., [run.clone()]);
                    return Ok(Some(batch.clone()));
                }
            }
            Ok(None)
        });
        (versions, progress)
    }

    /// Merges `chunk` and those after it, about as many records as the epoch has versions, into
    /// one file. The caller holds `feeding`.
    pub(crate) fn merge_sorted(
        self: &Arc<Self>,
        mut chunk: Chunk,
        reader: &mut ChunkReader,
        end: Position,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (mut spill, mut records, mut commits) = (Spill::new(&self.context.folder)?, 0, [i64::MAX, 0]);
        // The sorted chunks are read side by side, and a row of each is in memory then.
        let (limits, mut row_bytes) = (&self.context.limits, 0);
        for count in 1.. {
            records += chunk.order.len();
            row_bytes += chunk.bytes() / chunk.order.len().max(1);
            commits =
                chunk.commits.iter().fold(commits, |[first, last], commit| [first.min(*commit), last.max(*commit)]);
            chunk.sorted(&self.shape)?.map_or(Ok(()), |part| spill.add(part))?;
            if chunk.through >= end
                || records >= self.open_versions()
                || count == CHUNKS_MAX
                || row_bytes > limits.step_bytes_max
                || stop.is_cancelled()
            {
                break;
            }
            chunk = self.next_chunk(reader)?;
        }
        let (through, [first_commit, last_commit]) = ({ chunk }.through, commits.map(CommitId));

        // Runs in files must come before those in memory, so memory is written out before the new file is added.
        self.flush()?;
        let before = self.layout();
        let records = Box::new(Ahead::of(spill.merge(self.shape.key.clone())?)?);
        let (versions, progress) = self.merge_stream(records, &before, through, Self::note_skipped);
        let versions = Box::new(Ahead::of(versions)?);
        let span = Span { first_commit, last_commit, rows: 0, keys: 0, slot_end: 0 };
        let (mut run, _) = self.write_files(span, join(&self.shape, vec![versions], last_commit)?, false, stop)?;
        let progress = *progress.lock();
        run.iter_mut().for_each(|run| run.span.slot_end = progress.slot_end);
        self.update(|layout| {
            layout.open.extend(run.map(Arc::new));
            // Both move in the same update as the runs, since a compaction may checkpoint the layout at any moment.
            (layout.merged, layout.stored) = (progress, progress);
        });
        self.flush()
    }
}
