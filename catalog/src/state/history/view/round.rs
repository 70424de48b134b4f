//! One pass through a view's steps, for all the commits that it lacks. It changes nothing but its own results. It blocks.

use std::sync::atomic::Ordering;

use arrow::array::{AsArray, Int64Array, RecordBatch};
use arrow::compute::{max, min};
use tokio::sync::SemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::events::{Given, Output, Sorter};
use super::index::{Index, Runs, Storage};
use super::rows::{Transform, Weighted};
use super::{Flow, Keyed, Work};
use crate::model::batch::batch_bytes;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, Position};
use crate::state::history::chunk_reader::{bytes_allowed, guarded};
use crate::state::history::source::Reading;
use crate::state::history::{History, StateContext};

pub(super) struct Round<'a> {
    history: &'a History,
    pub flow: &'a Flow,
    pub context: &'a StateContext,
    pub stop: &'a CancellationToken,
    /// What waits for each step.
    sorters: Vec<Sorter>,
    /// Taken once the round is large, so that only a few of those are in memory at a time.
    permit: Option<SemaphorePermit<'a>>,
    /// The first and the last commit that have given the view a row.
    pub commits: [CommitId; 2],
    /// Each change of the first error: its commit, its weight and its message.
    pub errors: Vec<(CommitId, i64, String)>,
}

/// The commits that a round takes.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub after: CommitId,
    pub through: CommitId,
    /// What happened before this commit counts as happening in it, since no earlier one can be read.
    pub floor: CommitId,
    /// Nothing has been derived yet.
    pub is_first: bool,
}

impl<'a> Round<'a> {
    pub(super) fn new(history: &'a History, flow: &'a Flow, stop: &'a CancellationToken) -> Self {
        let (sorters, commits) =
            (flow.steps.iter().map(|_| Sorter::default()).collect(), [CommitId::LATEST, CommitId(0)]);
        Self { history, flow, context: &history.context, stop, sorters, permit: None, commits, errors: Vec::new() }
    }

    /// Runs the steps before `end`, and gives the runs that they add to each index.
    pub(super) fn run(
        &mut self,
        stretch: Stretch,
        (storage, old): (&Storage, &[Runs]),
        end: usize,
    ) -> Result<Vec<Runs>> {
        let (flow, mut added) = (self.flow, vec![Runs::new(); self.flow.index_count()]);
        let is_long = |step: &&super::Step| matches!(step.work, Work::Source { .. } | Work::Keyed(_));
        let (share, mut done) = (1.0 / flow.steps.iter().filter(is_long).count() as f32, 0.0);
        for (number, step) in flow.steps[..end].iter().enumerate() {
            let show = |part: f32| flow.progress.store((done + part * share).to_bits(), Ordering::Relaxed);
            show(0.0);
            match &step.work {
                Work::Source { feed, is_state } => self.read(number, *feed, *is_state, stretch)?,
                Work::Constant(batch) if stretch.is_first => {
                    let [commits, weights] =
                        [stretch.floor.0, 1].map(|value| Int64Array::from_value(value, batch.num_rows()));
                    self.hand_on(number, Weighted { batch: batch.clone(), commits, weights })?
                }
                Work::Keyed(keyed) if self.sorters[number].count > 0 => {
                    let own =
                        keyed.indexes.clone().map(|place| Index::new(storage, old.get(place).map_or(&[], |runs| runs)));
                    let mut indexes: Vec<Index> = own.collect();
                    self.drain(number, keyed, &mut indexes, show)?;
                    for (place, index) in keyed.indexes.clone().zip(indexes) {
                        added[place] = index.finish()?;
                    }
                }
                _ => {}
            }
            done += if is_long(&step) { share } else { 0.0 };
        }
        Ok(added)
    }

    /// What waits for a step.
    pub(super) fn take(&mut self, step: usize) -> Sorter {
        std::mem::take(&mut self.sorters[step])
    }

    fn read(&mut self, step: usize, feed: usize, is_state: bool, stretch: Stretch) -> Result<()> {
        let feed = &self.history.feeds[feed];
        if feed.source.last_commit() <= stretch.after {
            return Ok(());
        }
        let (width, kind) = (feed.columns.len(), feed.kind_of_source().filter(|_| is_state));
        let columns = [&feed.columns, kind.as_slice()].concat();
        let mut reader = feed.source.clone().counted_at(stretch.floor).read(Reading::new(
            &columns,
            Position::end_of(stretch.after),
            stretch.through,
            self.stop,
        ))?;
        while let Some(rows) = reader()? {
            let weights = match rows.batch.columns().get(width) {
                Some(kinds) => {
                    let kinds = kinds.as_string_view().iter().flatten();
                    Int64Array::from_iter_values(kinds.map(|kind| if kind.starts_with('+') { 1 } else { -1 }))
                }
                None => Int64Array::from_value(1, rows.len()),
            };
            let (batch, commits) =
                (rows.batch.project(&Vec::from_iter(0..width))?, rows.commits.unary(|own| own.max(stretch.floor.0)));
            self.hand_on(step, Weighted { batch, commits, weights })?;
        }
        Ok(())
    }

    fn drain(&mut self, step: usize, keyed: &Keyed, indexes: &mut [Index], show: impl Fn(f32)) -> Result<()> {
        let (sorter, flow, stop) = (self.take(step), self.flow, self.stop);
        let (count, mut done) = (sorter.count, 0);
        let mut portions = sorter.finish(self.context.limits.step_bytes_max / 4, true)?;
        let mut hand_on = |given| match given {
            Given::Rows(rows) => self.hand_on(step, rows),
            Given::Errors(errors) => self.fail(&errors),
        };
        let mut output = Output::new(&keyed.output, &flow.steps[step].schema, &mut hand_on);
        while let Some(portion) = portions.next()? {
            portion.each_key(|key, events| match stop.is_cancelled() {
                true => Err(Error::stopping()),
                false => keyed.operator.apply(key, events, indexes, &mut output),
            })?;
            indexes.iter_mut().filter(|_| portion.is_split).try_for_each(|index| index.seal(stop))?;
            done += portion.events.num_rows();
            show(done as f32 / count as f32);
        }
        output.flush()
    }

    fn hand_on(&mut self, step: usize, rows: Weighted) -> Result<()> {
        let (flow, last) = (self.flow, self.flow.steps.len() - 1);
        if self.stop.is_cancelled() {
            return Err(Error::stopping());
        } else if step == last - 1 {
            let messages = rows
                .batch
                .column(0)
                .as_string_view()
                .iter()
                .flatten()
                .zip(rows.commits.values())
                .zip(rows.weights.values());
            self.errors
                .extend(messages.map(|((message, commit), weight)| (CommitId(*commit), *weight, message.to_owned())));
        }
        for (reader, input) in flow.readers[step].iter().filter(|_| rows.len() > 0) {
            match &flow.steps[*reader].work {
                Work::Transform(transform) => self.transform(*reader, transform, &rows)?,
                Work::Keyed(keyed) => self.gather(*reader, keyed.operator.events(keyed, *input, &rows)?)?,
                _ => self.fail(&rows)?,
            }
            if *reader == last {
                let [first, latest] =
                    [min(&rows.commits), max(&rows.commits)].map(|commit| CommitId(commit.unwrap_or(0)));
                self.commits = [self.commits[0].min(first), self.commits[1].max(latest)];
            }
        }
        Ok(())
    }

    /// Rows that fail together, or take too much memory, are tried in halves, until those to blame stand alone.
    fn transform(&mut self, step: usize, transform: &Transform, rows: &Weighted) -> Result<()> {
        let bytes_max = bytes_allowed(rows.len(), batch_bytes(&rows.batch), &self.context.limits);
        match guarded(bytes_max, || transform.apply(rows, &self.flow.steps[step].schema)) {
            Ok(given) => self.hand_on(step, given),
            Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Stalled) => Err(error),
            Err(_) if self.stop.is_cancelled() => Err(Error::stopping()),
            Err(error) if rows.len() == 1 => {
                self.fail(&Weighted::error(&error.to_string(), rows.commits.value(0), rows.weights.value(0))?)
            }
            Err(_) => {
                let half = rows.len() / 2;
                self.transform(step, transform, &rows.slice(0, half))?;
                self.transform(step, transform, &rows.slice(half, rows.len() - half))
            }
        }
    }

    fn fail(&mut self, errors: &Weighted) -> Result<()> {
        let step = self.flow.steps.len() - 2;
        let keyed = self.flow.keyed(step)?;
        self.gather(step, keyed.operator.events(keyed, 0, errors)?)
    }

    pub(super) fn gather(&mut self, step: usize, events: RecordBatch) -> Result<()> {
        let (context, limits) = (self.context, &self.context.limits);
        self.sorters[step].add(events);
        let held: usize = self.sorters.iter().map(|sorter| sorter.held_bytes).sum();
        if self.permit.is_none() && held > limits.merge_chunk_bytes / 16 {
            self.permit = context
                .runtime
                .block_on(self.stop.run_until_cancelled(context.large_rounds.acquire()))
                .and_then(Result::ok);
        }
        let largest =
            self.sorters.iter_mut().filter(|_| held > limits.merge_chunk_bytes).max_by_key(|sorter| sorter.held_bytes);
        largest.map_or(Ok(()), |sorter| sorter.spill(&context.folder))
    }
}
