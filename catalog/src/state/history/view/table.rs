//! The last step: from the rows that come and go under each key to the versions of the view's own history. It blocks.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt8Array};
use arrow::compute::concat_batches;
use tokio_util::sync::CancellationToken;

use super::events::{Event, Given, Output, Sorter, consolidate};
use super::index::Index;
use super::rows::Weighted;
use super::{Flow, Operator};
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, Position};
use crate::state::history::{History, Layout};
use crate::state::merge::chunk::Progress;
use crate::state::merge::row::{ADD, DELETE};
use crate::state::runs::compact::join;
use crate::state::runs::sorted::generate;
use crate::state::runs::{Run, Span};

/// Gives one row for each key and commit: the new one with the weight 1, or else the old one with -1.
/// Its index has what is held back while the query fails.
pub(super) struct Settle;

impl Operator for Settle {
    fn describe(&self) -> [String; 2] {
        ["the view's rows", "every version"].map(str::to_owned)
    }

    fn apply(&self, key: &[u8], events: &mut Vec<Event>, _: &mut [Index], output: &mut Output) -> Result<()> {
        consolidate(events);
        events.sort_unstable_by_key(|event| (event.commit, event.weight));
        for events in events.chunk_by(|one, other| one.commit == other.commit) {
            match events {
                [last @ Event { weight: 1 | -1, .. }] | [Event { weight: -1, .. }, last @ Event { weight: 1, .. }] => {
                    output.give(&[key, last.row], last.commit, last.weight)?
                }
                _ => return Err(Error::internal("A materialized view has two rows for one key.")),
            }
        }
        Ok(())
    }
}

impl History {
    /// The places of the table's columns as the last step has them: those of the key, and then the others.
    pub(crate) fn key_first(&self) -> Vec<usize> {
        let key = &self.shape.options.key;
        key.iter().copied().chain((0..self.table().columns.len()).filter(|place| !key.contains(place))).collect()
    }

    fn records(&self, rows: &Weighted) -> Result<RecordBatch> {
        let mut columns: Vec<(usize, ArrayRef)> =
            self.key_first().into_iter().zip(rows.batch.columns().to_vec()).collect();
        columns.sort_by_key(|(place, _)| *place);
        let kinds = UInt8Array::from_iter_values(
            rows.weights.values().iter().map(|weight| if *weight > 0 { ADD } else { DELETE }),
        );
        // No record is skipped, so none needs its `_seq` and its source.
        let origins = [(); 3].map(|()| Arc::new(rows.commits.clone()) as ArrayRef);
        let columns = columns.into_iter().map(|(_, values)| values).chain([Arc::new(kinds) as ArrayRef]).chain(origins);
        Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|values| ("", values, true)))?)
    }

    /// The versions that a round makes on top of `before`. `commits` are the first and the last of its events.
    pub(super) fn versions_of_round(
        self: &Arc<Self>,
        flow: &Arc<Flow>,
        (events, commits): (Sorter, [CommitId; 2]),
        (before, through): (&Layout, Position),
        stop: &CancellationToken,
    ) -> Result<(Option<Run>, Progress)> {
        if events.count == 0 {
            return Ok((None, Progress { through, ..before.merged }));
        }
        let (limits, history, flow) = (&self.context.limits, self.clone(), flow.clone());
        let is_small = !events.has_spilled() && events.held_bytes <= limits.recent_history_bytes_max / 2;
        let (mut portions, mut ready) =
            (events.finish(limits.step_bytes_max / 4, false)?, std::collections::VecDeque::new());
        let records = generate(move || {
            while ready.is_empty()
                && let Some(portion) = portions.next()?
            {
                let last = flow.steps.len() - 1;
                let mut hand_on =
                    |(Given::Rows(rows) | Given::Errors(rows))| history.records(&rows).map(|own| ready.push_back(own));
                let mut output = Output::new(&flow.keyed(last)?.output, &flow.steps[last].schema, &mut hand_on);
                portion.each_key(|key, events| Settle.apply(key, events, &mut [], &mut output))?;
                output.flush()?;
            }
            Ok(ready.pop_front())
        });
        let (versions, progress) = self.merge_stream(records, before, through, Self::note_skipped);
        let [first_commit, last_commit] = commits;
        let mut span = Span { first_commit, last_commit, rows: 0, keys: 0, slot_end: 0 };
        let versions = join(&self.shape, vec![versions], last_commit)?;
        let mut run = if is_small {
            let batch = concat_batches(&self.shape.schema, &versions.collect::<Result<Vec<_>>>()?)?;
            span.count(&self.shape, &batch);
            (span.rows > 0).then(|| Run::in_memory(&self.shape, span, batch)).transpose()?
        } else {
            self.write_files(span, versions, false, stop)?.0
        };
        let progress = Progress { through, ..*progress.lock() };
        run.iter_mut().for_each(|run| run.span.slot_end = progress.slot_end);
        Ok((run, progress))
    }
}
