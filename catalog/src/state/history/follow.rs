//! Keeps a history up with its sources. Commits do not wait for this; a read waits for its
//! own tables only.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::History;
use super::chunk_reader::ChunkReader;
use super::feed::FeedStep;
use crate::log::{Record, SkippedEvent};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, Position};
use crate::state::merge::chunk::Chunk;
use crate::state::merge::merge;
use crate::state::runs::sorted::if_it_fits;

/// With more files than this in the open epoch, merging waits for them to be joined.
const OPEN_FILES_MAX: usize = 12;
/// How many copies of its records an ordinary merge holds at its peak.
const MERGE_COPIES: usize = 6;
/// `CREATE` holds the events that it skips in memory, and fails beyond this many.
const EARLY_SKIPS_MAX: usize = 100_000;

impl History {
    /// Whether every event up to the end of `commit`, which must be visible, is merged.
    pub(crate) fn has_reached(&self, commit: CommitId) -> bool {
        let layout = self.layout();
        let reached = layout.merged.through.whole_commit();
        !self.is_behind_removals(&layout)
            && !layout.is_lost
            && layout.floor <= reached
            && (commit <= self.with_quiet(reached) || self.last_input() <= reached)
    }

    /// The last commit that it has merged, or knows to have given it nothing.
    pub(crate) fn reached(&self) -> CommitId {
        self.with_quiet(self.layout().merged.through.whole_commit())
    }

    fn with_quiet(&self, merged: CommitId) -> CommitId {
        let (after, through) = *self.quiet.lock();
        if after <= merged { merged.max(through) } else { merged }
    }

    /// The last commit that may have given a feed any rows.
    pub(crate) fn last_input(&self) -> CommitId {
        // A view can have rows that come from no table.
        let constants = self.flow.iter().map(|_| CommitId::FIRST);
        self.feeds.iter().map(|feed| feed.source.last_commit()).chain(constants).max().unwrap_or_default()
    }

    /// Why its own query cannot be planned, if it cannot.
    pub(crate) fn stall(&self) -> Option<&Error> {
        let mut steps = self.feeds.iter().flat_map(|feed| &feed.steps);
        steps.find_map(|step| if let FeedStep::Stall(cause) = step { Some(cause) } else { None })
    }

    /// Fails if a stall keeps the history from reaching `commit`. It does not wait: the caller must have called `reach`.
    pub(crate) fn check_not_stalled(&self, commit: CommitId) -> Result<()> {
        self.stalled.lock().clone().filter(|_| !self.has_reached(commit)).map_or(Ok(()), Err)
    }

    /// Returns once the history can be read at `commit`, which must be visible.
    pub async fn reach(self: &Arc<Self>, commit: CommitId) -> Result<()> {
        self.record_early_skips().await?;
        let Err(error) = self.merge_through(commit).await else { return Ok(()) };
        if error.kind() == ErrorKind::Stalled {
            *self.stalled.lock() = Some(error.clone());
        }
        // A history that cannot be derived again must still lose what was erased.
        if self.awaits_removal() {
            let (history, feeding) = (self.clone(), self.hold_feeding().await);
            spawn_blocking(move || (history.follow_removals(&CancellationToken::new()), feeding).0).await??;
        }
        Err(error)
    }

    async fn merge_through(self: &Arc<Self>, commit: CommitId) -> Result<()> {
        // So that this commit never has to wait for later ones.
        let seen = (self.last_input(), commit);
        if seen.0 < commit {
            let mut quiet = self.quiet.lock();
            *quiet = seen.max(*quiet);
        }
        let (feeding, commit) = loop {
            if self.has_reached(commit) {
                return Ok(());
            }
            let goal = self.goal(commit);
            for feed in &self.feeds {
                feed.reach(goal.0).await?;
            }
            for state in self.flow.iter().flat_map(|flow| flow.lookups()).map(|(state, _)| state).collect::<Vec<_>>() {
                state.reach(goal.0).await?;
            }
            let feeding = self.feeding.clone().lock_owned().await;
            // If an erasure came while this waited, the goal has changed. Go round again, so the sources start over first.
            if !self.has_reached(commit) && self.goal(commit) == goal {
                break (feeding, goal.0);
            }
        };
        // A new table's history is abandoned with its CREATE, and a view's round, which may never end, with its caller.
        // Any other work is worth finishing.
        let stop = if self.is_committed() { CancellationToken::new() } else { self.context.stop.child_token() };
        let _abandon = (!self.is_committed() || self.flow.is_some()).then(|| stop.clone().drop_guard());
        let (history, (reply, merged)) = (self.clone(), tokio::sync::oneshot::channel());
        // The merge does not run on the caller's threads, which may have a low priority, since others wait for it too.
        self.context.runtime.spawn_blocking(move || {
            let _feeding = feeding;
            let _ = reply.send(history.follow_removals(&stop).and_then(|()| history.advance(commit, &stop)));
            if let Err(error) = history.tidy_memory() {
                tracing::error!("cannot store the history of {}: {error}", history.table().name);
            }
        });
        merged.await.map_err(|_| Error::internal(format!("Merging events into {} failed.", self.table().name)))?
    }

    fn advance(self: &Arc<Self>, through: CommitId, stop: &CancellationToken) -> Result<()> {
        self.check_is_not_lost()?;
        self.flow.iter().try_for_each(|flow| self.drop_other_indexes(flow, stop))?;
        while let Some(revert) = self.next_revert().filter(|revert| *revert <= through) {
            self.take_events(revert.previous(), stop)?;
            self.follow_revert(revert, stop)?;
        }
        self.take_events(through, stop)
    }

    pub(super) fn take_events(self: &Arc<Self>, through: CommitId, stop: &CancellationToken) -> Result<()> {
        let (context, after, end) = (&self.context, self.layout().merged.through, Position::end_of(through));
        if after >= end {
            return Ok(());
        } else if let Some(flow) = &self.flow {
            return self.advance_view(flow, through, stop);
        }
        let is_bulk = self.feeds.iter().any(|feed| feed.source.is_bulk(after, through));
        let mut reader = ChunkReader::new(
            &self.shape,
            &self.feeds,
            (after, through),
            !self.is_committed() && self.trial_skips.is_none() && !self.shape.options.accepts_skips,
            stop,
        )?;
        loop {
            if stop.is_cancelled() {
                return Err(Error::stopping());
            }
            // The permit is taken for one chunk at a time, so that a long backfill lets other tables in.
            let take_permit = || context.runtime.block_on(context.bulk_merges.acquire());
            let permit = is_bulk.then(take_permit);
            let chunk = self.next_chunk(&mut reader)?;
            let is_worth_sorting = chunk.through < end && self.is_worth_sorting(&chunk);
            if is_worth_sorting || !self.merge_in_memory(&chunk)? {
                let _permit = permit.unwrap_or_else(take_permit);
                let end = if is_worth_sorting { end } else { chunk.through };
                self.merge_sorted(chunk, &mut reader, end, stop)?;
            }
            if self.layout().merged.through >= end {
                return Ok(());
            }
            self.tidy_memory()?;
            if self.layout().split().0.len() > OPEN_FILES_MAX {
                let _compacting = self.compacting.lock();
                self.compact(stop)?;
            }
        }
    }

    /// Gives false, and does nothing, if the rows that the chunk fetches or the versions that it makes are too large for that.
    fn merge_in_memory(&self, chunk: &Chunk) -> Result<bool> {
        let (before, bytes_max) = (self.layout(), chunk.bytes() * MERGE_COPIES + self.context.limits.step_bytes_max);
        let merged = if_it_fits(bytes_max, || merge(&self.shape, &before.open, chunk, before.merged));
        let Some(merged) = merged.transpose()? else { return Ok(false) };
        self.note_skipped(merged.skipped)?;
        drop(before);
        self.update(|layout| {
            layout.open.extend(merged.run.map(Arc::new));
            layout.merged = merged.progress;
        });
        Ok(true)
    }

    pub(crate) fn next_chunk(&self, reader: &mut ChunkReader) -> Result<Chunk> {
        let mut chunk = reader.next_chunk(&self.context.limits, self.context.limits.merge_chunk_bytes)?;
        self.note_skipped(std::mem::take(&mut chunk.skipped)).map(|()| chunk)
    }

    /// Records the events that were skipped while `CREATE` built the history, once that has its commit.
    pub(super) async fn record_early_skips(&self) -> Result<()> {
        let events = if self.is_committed() { self.early_skips.lock().clone() } else { Vec::new() };
        if !events.is_empty() {
            self.context.log.record(Record::Skipped(events)).await?;
            *self.early_skips.lock() = Vec::new();
        }
        Ok(())
    }

    /// A bad event fails `CREATE`, unless it was reverted or the table accepts skips. After that it is recorded, and merging goes on.
    pub(crate) fn note_skipped(&self, mut events: Vec<SkippedEvent>) -> Result<()> {
        if let Some(count) = &self.trial_skips {
            count.fetch_add(events.len(), Ordering::Relaxed);
            if !events.is_empty() {
                self.add_skips(&events);
            }
            return Ok(());
        }
        let is_reverted = |event: &mut SkippedEvent| {
            self.feeds.iter().any(|feed| feed.source.table.id == event.source && feed.source.is_reverted(event.commit))
        };
        let reverted: Vec<_> = events.extract_if(.., |event| !self.is_committed() && is_reverted(event)).collect();
        if !reverted.is_empty() {
            self.add_skips(&reverted);
        }
        let Some(first) = events.iter().min_by_key(|event| (event.commit, event.seq)) else {
            return Ok(());
        };
        let (name, event) = (&self.table().name, self.describe(first));
        if !self.is_committed() {
            let mut early = self.early_skips.lock();
            if !self.shape.options.accepts_skips || early.len() + events.len() > EARLY_SKIPS_MAX {
                return Err(Error::invalid(format!(
                    "{name} cannot process {event}: {}. Filter such events out, or mend them in the query.",
                    first.error.trim_end_matches('.')
                )));
            }
            early.extend(events);
            return Ok(());
        }
        // The error may quote a value, so it stays out of the log.
        tracing::warn!("{name} skipped {} events, first {event}; see system.skipped", events.len());
        self.add_skips(&events);
        self.context.runtime.block_on(self.context.log.record(Record::Skipped(events)))
    }

    /// Writes what is in memory to a file, so that a restart need not merge it again.
    pub(crate) async fn store(self: &Arc<Self>) -> Result<()> {
        self.store_until(None).await
    }

    /// The same for a definition that may have an `end`. A view that has got there has no more use for its indexes.
    pub(crate) async fn store_until(self: &Arc<Self>, end: Option<CommitId>) -> Result<()> {
        let (history, feeding) = (self.clone(), self.feeding.clone().lock_owned().await);
        spawn_blocking(move || {
            let _feeding = feeding;
            if history.has_unstored() {
                history.flush()?;
            }
            if end.is_some_and(|end| history.has_reached(end.previous())) && !history.layout().hidden.all().is_empty() {
                let _compacting = history.compacting.lock();
                history.update(|layout| layout.hidden.forget_indexes());
                history.checkpoint()?;
            }
            Ok(())
        })
        .await?
    }

    /// Joins files, and seals the epoch, if either is due.
    pub(crate) async fn compact_if_due(self: &Arc<Self>) -> Result<()> {
        if self.next_compaction().is_none() && self.layout().hidden.worth_joining(true).is_empty() {
            return Ok(());
        }
        let history = self.clone();
        spawn_blocking(move || {
            let _compacting = history.compacting.lock();
            history.compact(&history.context.stop)
        })
        .await?
    }
}
