//! A file of entries in the order of their ids. It blocks.
//!
//! Hashes are spread evenly, so an id's place can be worked out from its value. A search needs no index, and mostly one read.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::Entry;
use crate::disk::file::StoredFile;
use crate::disk::{EVENT_IDS, Folder};
use crate::model::error::Result;
use crate::model::ids::CommitId;

const WINDOW_ENTRIES: u64 = 160;
/// A run is merged with those after it, unless it is this many times as large as they are together.
const SIZE_RATIO: u64 = 3;

/// A file of hashed event ids, in sorted order.
#[derive(Debug)]
pub(crate) struct IdRun {
    pub file: Arc<StoredFile>,
    pub count: u64,
}

type Entries<'a> = Box<dyn Iterator<Item = Result<Entry>> + 'a>;

impl IdRun {
    /// It is durable when this returns.
    fn write(folder: &Folder, entries: impl Iterator<Item = Result<Entry>>) -> Result<Arc<Self>> {
        let file = folder.new_file(EVENT_IDS, &format!("{}.ids", uuid::Uuid::new_v4()))?;
        let (failed, mut count) = (|cause| file.error(cause), 0);
        let mut output = BufWriter::new(file.create()?);
        for entry in entries {
            let Entry { id, values } = entry?;
            output
                .write_all(&id.to_be_bytes())
                .and_then(|()| output.write_all(&values.to_be_bytes()))
                .map_err(failed)?;
            count += 1;
        }
        output.flush().map_err(failed)?;
        output.get_ref().sync().map(|()| Arc::new(Self { file, count }))
    }

    /// `fresh` is sorted.
    pub(crate) fn join(folder: &Folder, runs: &[(CommitId, Arc<Self>)], fresh: Vec<Entry>) -> Result<Arc<Self>> {
        Self::write(folder, Self::in_order(runs, fresh)?)
    }

    /// One run with what `change` leaves of the entries of `runs`.
    pub(crate) fn changed(
        folder: &Folder,
        runs: &[(CommitId, Arc<Self>)],
        mut change: impl FnMut(Entry) -> Result<Option<Entry>>,
    ) -> Result<Arc<Self>> {
        Self::write(
            folder,
            Self::in_order(runs, Vec::new())?.filter_map(|entry| entry.and_then(&mut change).transpose()),
        )
    }

    fn in_order(runs: &[(CommitId, Arc<Self>)], fresh: Vec<Entry>) -> Result<Entries<'_>> {
        let mut all: Entries = Box::new(fresh.into_iter().map(Ok));
        // Smallest first, so that most entries pass through few comparisons.
        for (_, run) in runs.iter().rev() {
            all = merged(run.entries()?, all);
        }
        Ok(all)
    }

    pub(crate) fn entries(&self) -> Result<Entries<'_>> {
        let mut input = BufReader::new(self.file.open_checked()?);
        Ok(Box::new((0..self.count).map(move |_| {
            let mut bytes = [0; Entry::BYTES];
            input.read_exact(&mut bytes).map(|()| Entry::from_bytes(&bytes)).map_err(|cause| self.file.error(cause))
        })))
    }

    pub(crate) fn search(&self) -> Result<Search<'_>> {
        Ok(Search { run: self, file: self.file.open_checked()?, start: 0, window: Vec::new() })
    }
}

/// Keeps the entries that it read last, which serves ids that come in order.
pub(crate) struct Search<'a> {
    run: &'a IdRun,
    file: File,
    start: u64,
    window: Vec<u8>,
}

impl Search<'_> {
    /// The hash of the id's values.
    pub(crate) fn find(&mut self, id: u128) -> Result<Option<u64>> {
        // The id can only lie at a place from `low.0` until `high.0`. `low.1` and `high.1` are the ids just outside
        // that range.
        let (mut low, mut high) = ((0, 0), (self.run.count, u128::MAX));
        loop {
            let entries = self.window.as_chunks::<{ Entry::BYTES }>().0;
            if let (Some(first), Some(last)) =
                (entries.first().map(Entry::from_bytes), entries.last().map(Entry::from_bytes))
            {
                if id < first.id {
                    high = high.min((self.start, first.id));
                } else if id > last.id {
                    low = low.max((self.start + entries.len() as u64, last.id));
                } else {
                    let place = entries.binary_search_by_key(&id, |bytes| Entry::from_bytes(bytes).id);
                    return Ok(place.ok().map(|place| Entry::from_bytes(&entries[place]).values));
                }
            }
            if low.0 >= high.0 {
                return Ok(None);
            }
            let share = (id - low.1) as f64 / (high.1 - low.1) as f64;
            let guess = low.0 + ((high.0 - low.0) as f64 * share) as u64;
            self.start = guess.saturating_sub(WINDOW_ENTRIES / 2).clamp(low.0, high.0 - 1);
            self.window.resize(WINDOW_ENTRIES.min(self.run.count - self.start) as usize * Entry::BYTES, 0);
            self.file
                .read_exact_at(&mut self.window, self.start * Entry::BYTES as u64)
                .map_err(|cause| self.run.file.error(cause))?;
        }
    }
}

fn merged<'a>(one: Entries<'a>, other: Entries<'a>) -> Entries<'a> {
    let (mut one, mut other) = (one.peekable(), other.peekable());
    Box::new(std::iter::from_fn(move || match (one.peek(), other.peek()) {
        (Some(Ok(first)), Some(Ok(second))) if second < first => other.next(),
        (None, _) | (_, Some(Err(_))) => other.next(),
        _ => one.next(),
    }))
}

/// The runs with `fresh` added, and the newest of them merged until each is far smaller than the one before.
/// That keeps both their number and the times that an id is rewritten logarithmic.
pub(crate) fn merge_if_due(
    folder: &Folder,
    runs: &[(CommitId, Arc<IdRun>)],
    fresh: (CommitId, Vec<Entry>),
) -> Result<Vec<(CommitId, Arc<IdRun>)>> {
    let (mut kept, mut count) = (0, fresh.1.len() as u64 + runs.iter().map(|(_, run)| run.count).sum::<u64>());
    while let Some((_, run)) = runs.get(kept).filter(|(_, run)| run.count > (count - run.count) * SIZE_RATIO) {
        (kept, count) = (kept + 1, count - run.count);
    }
    let (kept, joined) = runs.split_at(kept);
    if fresh.1.is_empty() && joined.len() <= 1 {
        return Ok(runs.to_vec());
    }
    let last = joined.iter().map(|(commit, _)| *commit).fold(fresh.0, CommitId::max);
    Ok(kept.iter().cloned().chain([(last, IdRun::join(folder, joined, fresh.1)?)]).collect())
}
