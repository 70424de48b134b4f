//! Follows an erasure by deriving only the keys that the erased events went into. It blocks.
//!
//! That is right where each event goes straight to its own keys: the feeds read registers, and look nothing up. The keys are
//! worked out before the erasure's commit, and are held only in memory, as nothing that is stored may have them. Without
//! them, as after a crash, the history starts over.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat_batches;
use tokio_util::sync::CancellationToken;

use super::chunk_reader::{ChunkReader, EVENT_BYTES_MAX, guarded, records};
use super::source::Reading;
use super::{History, Layout};
use crate::disk::shared_file::BytesRead;
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, Position, TableId};
use crate::register::erase::RowErasure;
use crate::state::merge::chunk::Progress;
use crate::state::merge::merge;
use crate::state::runs::compact::join;
use crate::state::runs::keys::Keys;
use crate::state::runs::lookup::{Probe, Search};
use crate::state::runs::shape::numbers;
use crate::state::runs::sorted::{BATCH_BYTES, if_it_fits, keep, map, slices};
use crate::state::runs::{Run, Span};

/// With more erased events, starting over is not much slower, and needs no memory for them.
const EVENTS_MAX: usize = 10_000;

/// What an erasure that is about to be committed takes from a history.
pub(super) struct ErasedKeys {
    /// The last erasure before it, and the commit up to which skipped events were accepted then.
    follows: (CommitId, CommitId),
    keys: Vec<RecordBatch>,
    /// The events that stay with other values, and so may go into other keys too.
    changed: Vec<(TableId, Vec<(i64, i64)>)>,
}

/// Some keys, and their order.
struct KeySet(Keys, Vec<u32>);

impl KeySet {
    fn has(&self, keys: &Keys, row: usize) -> bool {
        self.1.binary_search_by(|own| self.0.compare(*own as usize, keys, row)).is_ok()
    }
}

impl History {
    fn keeps_keys_apart(&self) -> bool {
        let are_plain = self.feeds.iter().all(|feed| !feed.source.is_changes() && feed.lookups().next().is_none());
        are_plain
            && self.storage.is_none()
            && self.stall().is_none()
            && self.revert_after(CommitId(0)).is_none()
            && self.removals().base.0 == 0
            && !self.shape.options.accepts_skips
    }

    /// Each erasure from its sources must call this before its commit. A history that `has_skipped` events starts over, which
    /// records them anew.
    pub(crate) fn expect_erasure(&self, erasures: &[&RowErasure], has_skipped: bool) {
        let (removals, mut expected) = (self.removals(), self.erased_keys.lock());
        let is_few = erasures.iter().map(|own| own.rows.len()).sum::<usize>() <= EVENTS_MAX;
        let each = erasures.iter().map(|own| self.keys_of_events(own.table, &own.rows));
        let keys = (is_few && !has_skipped && self.keeps_keys_apart()).then(|| each.collect::<Result<Vec<_>>>());
        let changed = erasures.iter().filter(|own| !own.replacements.is_empty());
        *expected = keys.and_then(Result::ok).map(|keys| ErasedKeys {
            follows: (removals.erasure, removals.accepted_skips),
            keys: keys.concat(),
            changed: changed.map(|own| (own.table, own.rows.clone())).collect(),
        });
    }

    fn keys_of_events(&self, register: TableId, events: &[(i64, i64)]) -> Result<Vec<RecordBatch>> {
        let (Some((first, _)), Some((last, _))) = (events.first(), events.last()) else { return Ok(Vec::new()) };
        let (after, mut keys) = (Position::end_of(CommitId(*first).previous()), Vec::new());
        for feed in self.feeds.iter().filter(|feed| feed.source.table.id == register) {
            let mut next = feed.source.read(Reading::new(&feed.columns, after, CommitId(*last), &self.context.stop))?;
            while let Some(rows) = next()? {
                let is_erased = |row: &usize| events.binary_search(&(rows.commits.value(*row), rows.seqs.value(*row)));
                for row in (0..rows.len()).filter(|row| is_erased(row).is_ok()) {
                    let [_, from_it] = rows.split(row);
                    let [event, _] = from_it.split(1);
                    let made = guarded(EVENT_BYTES_MAX, || records(feed, &self.shape, event))?;
                    keys.extend(made.map(|own| self.copy_of_keys(own.batch.columns())).transpose()?);
                }
            }
        }
        Ok(keys)
    }

    /// A slice would hold on to its whole batch.
    fn copy_of_keys(&self, columns: &[ArrayRef]) -> Result<RecordBatch> {
        let schema = Arc::new(self.shape.schema.project(&self.shape.options.key)?);
        let keys = RecordBatch::try_new(schema.clone(), self.shape.key.columns(columns))?;
        Ok(concat_batches(&schema, [&keys, &keys.slice(0, 0)])?)
    }

    /// The layout after the erasure that follows `before`, or `None` if it must start over.
    pub(super) fn without_erased_keys(&self, before: &Layout, stop: &CancellationToken) -> Result<Option<Layout>> {
        let (through, known) = (before.merged.through.whole_commit(), (before.removed.erasure, self.accepted_skips()));
        let is_whole = before.merged.through == Position::end_of(through) && before.floor <= through;
        let is_fit = is_whole && before.skips.is_empty() && !before.is_lost && self.keeps_keys_apart();
        let erased = self.erased_keys.lock().take_if(|own| own.follows.0 <= known.0);
        let Some(ErasedKeys { mut keys, changed, .. }) = erased.filter(|own| own.follows == known && is_fit) else {
            return Ok(None);
        };
        for (register, events) in changed {
            keys.extend(self.keys_of_events(register, &events)?);
        }
        let Some(first) = keys.first() else { return Ok(Some(before.clone())) };
        let keys = self.shape.keys(concat_batches(first.schema_ref(), &keys)?.columns())?;
        let mut order = keys.sort(&Vec::from_iter(0..keys.len() as u32));
        order.dedup_by(|one, other| keys.compare(*one as usize, &keys, *other as usize).is_eq());
        let keys = Arc::new(KeySet(keys, order));
        let Some((versions, made)) = self.versions_of(&keys, before.merged, stop)? else { return Ok(None) };

        let (since, until, is_spent) = (self.shape.since(), self.shape.until(), self.is_spent());
        let mend = |runs: &[Arc<Run>], start: CommitId, end: CommitId| {
            let (since, until) = (numbers(&versions, since), numbers(&versions, until));
            let is_needed = |row| since[row] >= start.0 || (until[row] > start.0 && !is_spent(&versions, row));
            let own = keep(&versions, |row| since[row] <= end.0 && is_needed(row))?;
            let is_untouched = end < CommitId::LATEST && own.num_rows() == 0 && self.find(runs, &keys)?.0 == 0;
            match runs {
                [run] if is_untouched => Ok(Some(run.clone())),
                _ => self.with_versions(runs, &keys, (own, made.slot_end), stop).map(|run| run.map(Arc::new)),
            }
        };
        let (mut sealed, mut start) = (Vec::new(), CommitId(0));
        for (end, run) in before.sealed.iter() {
            sealed.extend(mend(std::slice::from_ref(run), start, *end)?.map(|run| (*end, run)));
            start = *end;
        }
        let present_rows = before.merged.present_rows - self.find(&before.open, &keys)?.1 + made.present_rows;
        let (open, merged) = (mend(&before.open, start, CommitId::LATEST)?, Progress { present_rows, ..made });
        Ok(Some(Layout {
            sealed: Arc::new(sealed),
            open: Vec::from_iter(open),
            merged,
            stored: merged,
            ..before.clone()
        }))
    }

    /// All versions that the keys now have, under new slots. `None` if they are too many, or an event is skipped.
    fn versions_of(
        &self,
        keys: &KeySet,
        reached: Progress,
        stop: &CancellationToken,
    ) -> Result<Option<(RecordBatch, Progress)>> {
        let (shape, through, limits) = (&self.shape, reached.through.whole_commit(), &self.context.limits);
        let mut reader = ChunkReader::new(shape, &self.feeds, (Position::default(), through), true, stop)?;
        let (mut runs, mut progress) = (Vec::new(), Progress { slot_end: reached.slot_end, ..Progress::default() });
        while progress.through < reached.through {
            if stop.is_cancelled() {
                return Err(Error::stopping());
            }
            let mut chunk = reader.next_chunk(limits, limits.merge_chunk_bytes / 16)?;
            if !chunk.order.is_empty() {
                let found = shape.key.of(&chunk.columns)?;
                chunk.order.retain(|record| keys.has(&found, *record as usize));
            }
            let merged = if_it_fits(limits.step_bytes_max, || merge(shape, &runs, &chunk, progress)).transpose()?;
            let Some(merged) = merged.filter(|own| own.skipped.is_empty() && chunk.skipped.is_empty()) else {
                return Ok(None);
            };
            runs.extend(merged.run.map(Arc::new));
            progress = merged.progress;
            if runs.iter().map(|run| run.memory_bytes()).sum::<usize>() > limits.step_bytes_max / 2 {
                return Ok(None);
            }
        }
        let streams = runs.iter().map(|run| run.batches(shape, &shape.all_columns())).collect::<Result<_>>()?;
        let versions = join(shape, streams, through)?.collect::<Result<Vec<_>>>()?;
        Ok(Some((concat_batches(&shape.schema, &versions)?, progress)))
    }

    /// How many of the keys have a version in an epoch, and how many have a row at its end.
    fn find(&self, runs: &[Arc<Run>], KeySet(keys, order): &KeySet) -> Result<(usize, usize)> {
        let (read, columns) = (BytesRead::default(), self.shape.present.as_slice());
        let mut search = Search::new(&self.shape, keys, &self.shape.schema, columns, order.len(), &read);
        let probes = (0..).zip(order).map(|(answer, key)| Probe { key: *key, answer, commit: CommitId::LATEST });
        search.epoch(runs, probes.collect())?;
        let found = search.finish()?;
        let count = found.matched.true_count();
        Ok((count, found.columns.first().map_or(count, |present| present.len() - present.null_count())))
    }

    /// An epoch as one file, with `own` in place of all that it had of the keys.
    fn with_versions(
        &self,
        runs: &[Arc<Run>],
        keys: &Arc<KeySet>,
        (own, slot_end): (RecordBatch, usize),
        stop: &CancellationToken,
    ) -> Result<Option<Run>> {
        let at = |commit| Span { first_commit: commit, last_commit: commit, rows: 0, keys: 0, slot_end };
        let added = numbers(&own, self.shape.since()).iter().map(|commit| at(CommitId(*commit)));
        let Some(span) = runs.iter().map(|run| run.span).chain(added).reduce(Span::with) else { return Ok(None) };
        let mut streams = Vec::from_iter((own.num_rows() > 0).then(|| slices(own, BATCH_BYTES)));
        for run in runs {
            let (keys, key) = (keys.clone(), self.shape.key.clone());
            streams.push(map(run.batches(&self.shape, &self.shape.all_columns())?, move |batch| {
                let found = key.of(batch.columns())?;
                keep(&batch, |row| !keys.has(&found, row))
            }));
        }
        let versions = join(&self.shape, streams, span.last_commit)?;
        Ok(self.write_files(Span { rows: 0, keys: 0, ..span }, versions, false, stop)?.0)
    }
}
