//! Joins neighbouring runs into one, a batch at a time. It blocks.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};

use super::shape::{Shape, numbers};
use super::sorted::{Batches, keep, map_with_next, merge};
use super::{Run, Span};
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;

pub(crate) fn worth_joining(runs: &[Arc<Run>]) -> Option<Range<usize>> {
    crate::model::compaction::worth_joining(runs, |run| run.span.rows)
}

pub(crate) fn replace(runs: &mut Vec<Arc<Run>>, old: &[Arc<Run>], new: Option<Run>) {
    let is_old = |run: &Arc<Run>| old.iter().any(|old| Arc::ptr_eq(old, run));
    let start = runs.iter().position(is_old).unwrap_or(runs.len());
    runs.retain(|run| !is_old(run));
    runs.splice(start..start, new.map(Arc::new));
}

/// All versions of `runs`, and their span. Its `rows` and `keys` are 0 until the caller adds them up with `Span::count`.
pub(crate) fn join_runs(shape: &Shape, runs: &[Arc<Run>]) -> Result<(Span, Batches)> {
    let span = runs.iter().map(|run| run.span).reduce(Span::with);
    let span = Span { rows: 0, keys: 0, ..span.ok_or_else(|| Error::internal("There are no runs to join."))? };
    let streams = runs.iter().map(|run| run.batches(shape, &shape.all_columns())).collect::<Result<_>>()?;
    Ok((span, join(shape, streams, span.last_commit)?))
}

/// The versions of one epoch's streams, given oldest first, each with the commit that ended it.
/// A key's last version ends just after `last_commit`.
pub(crate) fn join(shape: &Shape, streams: Vec<Batches>, last_commit: CommitId) -> Result<Batches> {
    let (since, until, slot) = (shape.since(), shape.until(), shape.slot());
    Ok(map_with_next(merge(streams, shape.key.clone())?, move |batch, next| {
        let (commits, slots) = (numbers(&batch, since), numbers(&batch, slot));
        let next = next.map(|next| (numbers(&next, since)[0], numbers(&next, slot)[0]));
        let ends = (0..commits.len()).map(|row| {
            let follower = commits.get(row + 1).map(|commit| (*commit, slots[row + 1])).or(next);
            follower.filter(|(_, slot)| *slot == slots[row]).map_or(last_commit.0 + 1, |(commit, _)| commit)
        });
        let ends = Int64Array::from_iter_values(ends);
        let mut columns = batch.columns().to_vec();
        columns[until] = Arc::new(ends.clone());
        // One commit can give a key a version in each of several runs. Only the last of those is kept.
        keep(&RecordBatch::try_new(batch.schema(), columns)?, |row| ends.value(row) > commits[row])
    }))
}
