//! How a history follows a revert. It blocks.
//!
//! No merge rule can take back every event: a maximum or a first row has forgotten the others. So the table is derived
//! again without the reverted rows, and the result begins a new epoch. The earlier epochs stay as they are.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use tokio_util::sync::CancellationToken;

use super::History;
use super::gaps::skips_across;
use crate::model::error::Result;
use crate::model::ids::CommitId;
use crate::state::runs::sorted::map;

impl History {
    /// The first commit after `commit` that reverted rows of a register that it reads.
    pub(super) fn revert_after(&self, commit: CommitId) -> Option<CommitId> {
        self.feeds.iter().filter_map(|feed| feed.source.revert_after(commit)).min()
    }

    /// The first that its rows do not reflect.
    pub(super) fn next_revert(&self) -> Option<CommitId> {
        let layout = self.layout();
        let base = Some(layout.removed.base).filter(|base| layout.hidden.has_base_at(*base));
        self.revert_after(layout.merged.through.whole_commit().max(base.unwrap_or_default()))
    }

    /// It must have merged all that came before `revert`. The caller holds `feeding`.
    pub(super) fn follow_revert(self: &Arc<Self>, revert: CommitId, stop: &CancellationToken) -> Result<()> {
        let mut derivation = self.derivation();
        derivation.feeds.iter_mut().for_each(|feed| feed.source = feed.source.clone().counted_at(revert));
        let mended = self.trial_from_base(derivation, &self.layout(), stop)?;
        mended.take_events(revert, stop).and_then(|()| mended.flush())?;
        let (mended, since) = (mended.layout(), self.shape.since());
        let versions = map(self.versions_at_base(&mended, revert)?, move |batch| {
            let mut columns = batch.columns().to_vec();
            columns[since] = Arc::new(Int64Array::from_value(revert.0, batch.num_rows()));
            Ok(RecordBatch::try_new(batch.schema(), columns)?)
        });
        let next = self.layout_of(versions, revert..=revert, HashSet::new(), stop)?;

        let _compacting = self.compacting.lock();
        self.flush()?;
        let ended = match &self.layout().open[..] {
            runs @ ([] | [_]) => runs.first().cloned(),
            runs => self.join_to_files(runs, false, stop)?.0.map(Arc::new),
        };
        self.update(|layout| {
            Arc::make_mut(&mut layout.sealed).extend(ended.map(|run| (revert, run)));
            (layout.open, layout.merged, layout.stored) = (next.open, next.merged, next.stored);
            layout.skips = Arc::new(skips_across(&layout.skips, revert, &mended.skips));
            layout.hidden.go_on_as(&mended.hidden, revert);
        });
        self.checkpoint()
    }
}
