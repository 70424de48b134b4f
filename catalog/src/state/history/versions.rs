//! Reads the versions that a stretch of commits made, in the order of their keys. It blocks.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;

use super::History;
use crate::disk::shared_file::BytesRead;
use crate::model::error::Result;
use crate::model::ids::CommitId;
use crate::state::runs::compact::join;
use crate::state::runs::file::RunFile;
use crate::state::runs::keys::Keys;
use crate::state::runs::shape::{Shape, numbers};
use crate::state::runs::sorted::{BATCH_BYTES, Batches, generate, keep, map, slices};
use crate::state::runs::{Body, Index, Run};

/// The commits after one, up to and including another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub after: CommitId,
    pub through: CommitId,
}

impl Window {
    fn holds(self, commit: i64) -> bool {
        self.after.0 < commit && commit <= self.through.0
    }

    /// For each of `keys`, in order, the entries of `index` that are its own and in the window.
    fn entries(self, index: &Index, keys: &Keys) -> Vec<Range<usize>> {
        let count = |key: u32, commit| index.count_through(0, keys, key as usize, commit);
        let order = keys.sort(&(0..keys.len() as u32).collect::<Vec<_>>());
        let mut ranges: Vec<_> =
            order.into_iter().map(|key| count(key, self.after)..count(key, self.through)).collect();
        ranges.dedup();
        ranges
    }
}

impl History {
    /// The versions in `runs`, which are one epoch's. If `keys` are given, other keys may come
    /// with only some of their versions.
    pub(crate) fn versions(&self, runs: &[Arc<Run>], window: Window, keys: Option<&[ArrayRef]>) -> Result<Batches> {
        let keys = keys.map(|keys| self.shape.keys(keys)).transpose()?;
        let runs =
            runs.iter().filter(|run| run.span.last_commit > window.after && run.span.first_commit <= window.through);
        let streams = runs.map(|run| within(&self.shape, run, window, keys.as_ref()));
        join(&self.shape, streams.collect::<Result<_>>()?, window.through)
    }

    /// The table's rows at a commit that the history has reached.
    pub(crate) fn rows_at(&self, commit: CommitId) -> Result<Batches> {
        let window = Window { after: CommitId(0), through: commit };
        let (until, present) = (self.shape.until(), self.shape.present);
        let own: Vec<usize> = (0..self.table().columns.len()).collect();
        Ok(map(self.versions(self.readable_layout()?.runs_at(commit), window, None)?, move |batch| {
            let ends = numbers(&batch, until);
            let is_present = |row| present.is_none_or(|present| batch.column(present).is_valid(row));
            keep(&batch.project(&own)?, |row| ends[row] > commit.0 && is_present(row))
        }))
    }
}

fn within(shape: &Shape, run: &Run, window: Window, keys: Option<&Keys>) -> Result<Batches> {
    let is_inside = window.holds(run.span.first_commit.0) && window.holds(run.span.last_commit.0);
    let (all, read) = (shape.all_columns(), BytesRead::default());
    let candidates = match (&run.body, keys) {
        (Body::Memory { batch, .. }, None) => slices(batch.clone(), BATCH_BYTES),
        (Body::Memory { batch, index }, Some(keys)) => {
            let (batch, mut ranges) = (batch.clone(), window.entries(index, keys).into_iter());
            generate(move || Ok(ranges.next().map(|rows| batch.slice(rows.start, rows.len()))))
        }
        (Body::File(file), None) if is_inside => file.batches(shape, &all)?,
        (Body::File(file), None) => file.blocks(shape, &all, &blocks_in_window(shape, file, window)?, &read)?,
        (Body::File(file), Some(keys)) => {
            let starts = window.entries(&*file.block_starts(shape, &read)?, keys);
            // A key's versions may begin in the block before the first that starts with it.
            let mut blocks: Vec<usize> = starts.into_iter().flat_map(|at| at.start.saturating_sub(1)..at.end).collect();
            blocks.dedup();
            file.blocks(shape, &all, &blocks, &read)?
        }
    };
    if is_inside {
        return Ok(candidates);
    }
    let since = shape.since();
    Ok(map(candidates, move |batch| {
        let commits = numbers(&batch, since);
        keep(&batch, |row| window.holds(commits[row]))
    }))
}

/// Reads only the column of commits, which is a small part of the file.
fn blocks_in_window(shape: &Shape, file: &RunFile, window: Window) -> Result<Vec<usize>> {
    let spans = file.block_commits(shape)?;
    let (mut blocks, mut unsure) = (Vec::new(), Vec::new());
    for (block, [first, last]) in spans.iter().enumerate() {
        if window.holds(*first) || window.holds(*last) {
            blocks.push(block);
        } else if *first <= window.after.0 && window.through.0 < *last {
            unsure.push(block);
        }
    }
    for (block, commits) in unsure.iter().zip(file.blocks(shape, &[shape.since()], &unsure, &BytesRead::default())?) {
        blocks.extend(numbers(&commits?, 0).iter().any(|commit| window.holds(*commit)).then_some(*block));
    }
    blocks.sort_unstable();
    Ok(blocks)
}
