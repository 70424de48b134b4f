//! How a history follows an erasure or a retirement.
//!
//! The commit only tells the history what it must reflect. The history does the work before it next takes events or is
//! read, and so also after a crash. Retirement cuts off the versions that had ended by the horizon. The rows that were
//! live then are the history's *base*. Erasure makes the history start over from that base, or from nothing.
//!
//! That derives every key again, since a lookup or a changed key can carry a value into any other key. Where neither can,
//! `erased_keys` does with less.
//!
//! The commit names the keys to erase from a base by their slots, because it must not hold the erased values itself. An
//! upgrade starts a history over in the same way.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{Array, BooleanArray, RecordBatch};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::versions::Window;
use super::{History, Layout, Removed};
use crate::definitions::Definitions;
use crate::definitions::removals::Removals;
use crate::log::Record;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, Position};
use crate::state::merge::chunk::Progress;
use crate::state::runs::Span;
use crate::state::runs::compact::{join_runs, replace};
use crate::state::runs::shape::numbers;
use crate::state::runs::sorted::{Batches, keep, map};

impl History {
    pub(crate) fn removals(&self) -> Arc<Removals> {
        self.removals.read().clone()
    }

    pub(crate) fn require(&self, removals: Removals) {
        *self.removals.write() = Arc::new(removals);
    }

    pub(crate) fn require_of_all(histories: &[Arc<Self>], definitions: &Definitions) {
        let _marking = histories.first().map(|history| history.context.marking.lock());
        histories.iter().for_each(|history| history.require(definitions.removals(history.table())));
    }

    pub(crate) fn is_behind_removals(&self, layout: &Layout) -> bool {
        let wanted = self.removals.read();
        layout.removed.erasure < wanted.erasure || layout.removed.base < wanted.base
    }

    pub(crate) fn awaits_removal(&self) -> bool {
        self.is_behind_removals(&self.layout())
    }

    /// The commit to reach so that `commit` can be read, and the erasure that this takes account of.
    pub(crate) fn goal(&self, commit: CommitId) -> (CommitId, CommitId) {
        let (layout, erasure) = (self.layout(), self.removals().erasure);
        let reached = if layout.removed.erasure < erasure { layout.merged.through.whole_commit() } else { commit };
        (commit.max(layout.floor).max(reached), erasure)
    }

    /// The layout, unless the history has yet to be derived again after an erasure. A reader that began before the
    /// erasure must get neither the old rows nor only a part of the new ones.
    pub(crate) fn readable_layout(&self) -> Result<Arc<Layout>> {
        let layout = self.layout();
        if layout.removed.erasure < self.removals.read().erasure
            || layout.floor > layout.merged.through.whole_commit().max(CommitId(0))
        {
            let message = format!("{} is being derived again. Try again.", self.table().name);
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(layout)
    }

    pub(crate) fn check_kept(&self, commit: CommitId) -> Result<()> {
        let horizon = self.removals.read().horizon;
        if commit < horizon { Err(Error::retired(&self.table().name, horizon)) } else { Ok(()) }
    }

    /// Does the erasures and retirements that the layout does not reflect yet. The caller holds `feeding`. It blocks.
    pub(crate) fn follow_removals(&self, stop: &CancellationToken) -> Result<()> {
        let wanted = {
            let _marking = self.context.marking.lock();
            self.removals()
        };
        if !self.awaits_removal() {
            return Ok(());
        }
        let (_compacting, before) = (self.compacting.lock(), self.layout());
        let removed = Removed { erasure: wanted.erasure, base: wanted.base };
        let starts_over = before.removed.erasure < wanted.erasure;
        // The error of a skipped event may quote a value that is being removed, so those errors are forgotten too.
        let unskipped = Record::Unskipped(self.id(), if starts_over { CommitId::LATEST } else { wanted.base });
        self.context.runtime.block_on(self.context.log.record(unskipped))?;
        if wanted.is_void {
            let progress = Progress { through: Position::end_of(wanted.base), ..Progress::default() };
            self.update(|layout| *layout = Layout { removed, merged: progress, stored: progress, ..Layout::default() });
        } else if starts_over && let Ok(Some(mended)) = self.without_erased_keys(&before, stop) {
            self.update(|layout| *layout = Layout { removed, ..mended });
        } else if starts_over {
            let erased =
                wanted.slots.iter().filter(|(commit, _)| *commit > before.removed.erasure).map(|(_, slot)| *slot);
            // A damaged file may hold what was erased, so it goes even if the base goes with it.
            self.start_over(removed, erased.collect(), true, stop)?;
        } else {
            self.flush()?;
            self.cut_off(removed, stop)?;
        }
        self.checkpoint()
    }

    /// Leaves only the base, less the `erased` slots. The caller holds `feeding` and `compacting`, and then makes a checkpoint.
    pub(super) fn start_over(
        &self,
        removed: Removed,
        erased: HashSet<i64>,
        may_lose_base: bool,
        stop: &CancellationToken,
    ) -> Result<()> {
        let before = self.layout();
        let base = match self.layout_at_base(&before, removed.base, erased, stop) {
            Err(error) if error.is_damage() && may_lose_base => {
                tracing::error!("{} has lost its base: {error}", self.table().name);
                Layout { is_lost: true, ..Layout::default() }
            }
            base => Layout { is_lost: before.is_lost, ..base? },
        };
        let floor = before.floor.max(before.merged.through.whole_commit());
        self.update(|layout| *layout = Layout { removed, floor, ..base });
        Ok(())
    }

    /// Gives a test for versions that only mark a removed row, and so are of no more use once they are in the past.
    pub(super) fn is_spent(&self) -> impl Fn(&RecordBatch, usize) -> bool + use<> {
        let present = self.shape.present.filter(|_| !self.shape.options.remembers_removed());
        move |batch, row| present.is_some_and(|present| batch.column(present).is_null(row))
    }

    pub(super) fn versions_at_base(&self, layout: &Layout, base: CommitId) -> Result<Batches> {
        let (until, is_spent) = (self.shape.until(), self.is_spent());
        let versions = self.versions(layout.runs_at(base), Window { after: CommitId(0), through: base }, None)?;
        Ok(map(versions, move |batch| {
            keep(&batch, |row| numbers(&batch, until)[row] > base.0 && !is_spent(&batch, row))
        }))
    }

    /// Writes the versions that `from` has at `base` as a file of this history's own.
    pub(crate) fn layout_at_base(
        &self,
        from: &Layout,
        base: CommitId,
        erased: HashSet<i64>,
        stop: &CancellationToken,
    ) -> Result<Layout> {
        if base.0 == 0 || self.storage.is_some() {
            return Ok(Layout { hidden: self.hidden_at_base(&from.hidden, base, &erased, stop)?, ..Layout::default() });
        }
        self.layout_of(self.versions_at_base(from, base)?, CommitId(0)..=base, erased, stop)
    }

    /// A layout of one file, with those of some live versions whose slots are not `erased`.
    pub(super) fn layout_of(
        &self,
        versions: Batches,
        commits: RangeInclusive<CommitId>,
        erased: HashSet<i64>,
        stop: &CancellationToken,
    ) -> Result<Layout> {
        let (first_commit, last_commit) = commits.into_inner();
        let progress =
            Arc::new(Mutex::new(Progress { through: Position::end_of(last_commit), slot_end: 0, present_rows: 0 }));
        let (counted, slot, present) = (progress.clone(), self.shape.slot(), self.shape.present);
        let versions = map(versions, move |batch| {
            let batch = keep(&batch, |row| !erased.contains(&numbers(&batch, slot)[row]))?;
            let mut counted = counted.lock();
            counted.slot_end =
                numbers(&batch, slot).iter().fold(counted.slot_end, |end, slot| end.max(*slot as usize + 1));
            counted.present_rows += batch.num_rows() - present.map_or(0, |present| batch.column(present).null_count());
            Ok(batch)
        });
        let span = Span { first_commit, last_commit, rows: 0, keys: 0, slot_end: 0 };
        let (mut run, progress) = (self.write_files(span, versions, false, stop)?.0, *progress.lock());
        run.iter_mut().for_each(|run| run.span.slot_end = progress.slot_end);
        Ok(Layout {
            open: run.into_iter().map(Arc::new).collect(),
            merged: progress,
            stored: progress,
            ..Layout::default()
        })
    }

    /// Drops the epochs before the base, and what had ended by then from the one that holds it.
    fn cut_off(&self, removed: Removed, stop: &CancellationToken) -> Result<()> {
        let (before, base) = (self.layout(), removed.base);
        let old: Vec<_> =
            before.runs_at(base).iter().take_while(|run| run.span.first_commit <= base).cloned().collect();
        let mut new = None;
        if !old.is_empty() {
            let ((span, versions), is_spent) = (join_runs(&self.shape, &old)?, self.is_spent());
            let (since, until, cutoff) = (self.shape.since(), self.shape.until(), base.min(span.last_commit));
            let versions = map(versions, move |batch| {
                let (since, until) = (numbers(&batch, since), numbers(&batch, until));
                keep(&batch, |row| until[row] > cutoff.0 && (since[row] > base.0 || !is_spent(&batch, row)))
            });
            new = self.write_files(span, versions, false, stop)?.0;
        }
        // Entries that cancel may hold retired values.
        let joined = self.join_hidden(before.hidden.all(), true, stop)?;
        self.update(|layout| {
            layout.hidden.take(joined);
            layout.hidden.cut_off(base);
            let (epoch, sealed) = (layout.epoch_number(base), Arc::make_mut(&mut layout.sealed));
            sealed.drain(..epoch);
            match (sealed.first_mut(), new) {
                _ if old.is_empty() => {}
                (Some((_, run)), Some(new)) => *run = Arc::new(new),
                (Some(_), None) => drop(sealed.remove(0)),
                (None, new) => replace(&mut layout.open, &old, new),
            }
            layout.removed = removed;
        });
        Ok(())
    }

    /// The slots of the keys in the base that `is_erased` picks, given their rows. `None` if there is no base. It blocks.
    pub fn slots_in_base(
        &self,
        mut is_erased: impl FnMut(&RecordBatch) -> Result<BooleanArray>,
    ) -> Result<Option<Vec<i64>>> {
        let (base, mut slots) = (self.removals().base, Vec::new());
        if base.0 == 0 {
            return Ok(None);
        } else if self.storage.is_some() {
            return self.flow.as_ref().map_or(Ok(None), |flow| self.places_in_base(flow, is_erased));
        }
        // A stalled history keeps its base but never catches up after starting over, so `readable_layout` would refuse it.
        let layout = if self.stalled.lock().is_some() { self.layout() } else { self.readable_layout()? };
        for batch in self.versions_at_base(&layout, base)? {
            let batch = batch?;
            let picked = is_erased(&batch.project(&Vec::from_iter(0..self.table().columns.len()))?)?;
            let rows = picked.values().set_indices().filter(|row| picked.is_valid(*row));
            slots.extend(rows.map(|row| numbers(&batch, self.shape.slot())[row]));
        }
        Ok(Some(slots))
    }
}
