//! While a view's query fails, its rows stand still. What would have changed is held, and counts at the commit that mends it.
//! So its changes never show a row that could not be read. It blocks.

use std::ops::RangeInclusive;

use arrow::array::{BinaryArray, RecordBatch};

use super::base::{joined_with_length, split_by_length};
use super::events::{self, Sorter, with_commits};
use super::index::{Runs, Storage, Writer};
use super::round::{Round, Stretch};
use crate::model::error::Result;
use crate::model::ids::CommitId;
use crate::state::runs::sorted::BATCH_BYTES;

/// Events that go to one sorter, as key, row, commit and weight.
#[derive(Default)]
struct Moved(Vec<(Vec<u8>, Vec<u8>, i64, i64)>, usize);

impl Moved {
    fn add(&mut self, key: &[u8], row: &[u8], commit: CommitId, weight: i64) {
        self.0.push((key.to_vec(), row.to_vec(), commit.0, weight));
        self.1 += key.len() + row.len() + size_of_val(&self.0[0]);
    }

    fn take(&mut self) -> Result<RecordBatch> {
        let Self(events, _) = std::mem::take(self);
        let keys = BinaryArray::from_iter_values(events.iter().map(|own| &own.0));
        let orders = with_commits(&keys, &Vec::from_iter(events.iter().map(|own| own.2)));
        let rows = BinaryArray::from_iter_values(events.iter().map(|own| &own.1));
        events::batch(orders, rows, events.iter().map(|own| own.3).collect(), 0)
    }
}

impl Round<'_> {
    /// Moves the events that wait for the last step past the `failing` commits, which are sorted by their starts. Gives the run
    /// to add to those that are `held`.
    pub(super) fn hold_back(
        &mut self,
        failing: &[RangeInclusive<CommitId>],
        Stretch { after, through, .. }: Stretch,
        (storage, held): (&Storage, &Runs),
    ) -> Result<Runs> {
        let past = |commit: CommitId, range: &RangeInclusive<CommitId>| {
            if range.contains(&commit) { CommitId(range.end().0.saturating_add(1)) } else { commit }
        };
        let mended = |commit: CommitId| Some(failing.iter().fold(commit, past)).filter(|commit| *commit <= through);
        // The step of the errors has run, so its sorter is free for what is held.
        let (last, bytes_max) = (self.flow.steps.len() - 1, self.context.limits.step_bytes_max / 4);
        let (mut portions, mut moved) =
            (self.take(last).finish(bytes_max, true)?, [Moved::default(), Moved::default()]);
        let (stop, mut commits) = (self.stop, [CommitId::LATEST, CommitId(0)]);
        let mut add = |key: &[u8], row: &[u8], commit: Option<CommitId>, weight| {
            match commit {
                Some(commit) => {
                    moved[0].add(key, row, commit, weight);
                    commits = [commits[0].min(commit), commits[1].max(commit)];
                }
                None => moved[1].add(&joined_with_length(key, row), &[], after, weight),
            }
            let mut full = moved.iter_mut().enumerate().filter(|(_, own)| own.1 > BATCH_BYTES);
            full.try_for_each(|(place, own)| self.gather(last - place, own.take()?))
        };
        while let Some(portion) = portions.next()? {
            portion.each_key(|key, events| {
                events.iter().try_for_each(|own| add(key, own.row, mended(CommitId(own.commit)), own.weight))
            })?;
        }
        if let Some(commit) = mended(after.next()) {
            storage.each_entry(held, stop, |entry, weight| {
                let (key, row) = split_by_length(entry);
                add(key, row, Some(commit), weight).and_then(|()| add(key, row, None, -weight))
            })?;
        }
        self.commits = commits;
        moved.iter_mut().enumerate().try_for_each(|(place, own)| self.gather(last - place, own.take()?))?;
        run_of(self.take(last - 1), storage, bytes_max)
    }
}

/// The key of each event is a whole entry.
fn run_of(events: Sorter, storage: &Storage, bytes_max: usize) -> Result<Runs> {
    let (mut portions, mut writer) =
        (events.finish(bytes_max, true)?, Writer::new(storage, storage.memory_bytes_max()));
    while let Some(portion) = portions.next()? {
        portion.each_key(|entry, events| writer.add(entry, &[], events.iter().map(|own| own.weight).sum()))?;
    }
    Ok(writer.finish()?.map(Into::into).into_iter().collect())
}
