//! The index that makes a retried event count once: a hash of each event id, with a hash of its row's values.
//!
//! Random ids defeat the bounds of data files, so they have files of their own. The ids of unpublished small commits are
//! in memory, and in the catalog beside their rows. All others are in sorted *runs*, of which there are few.
//!
//! Hashes are spread evenly, so an id's place in a file is worked out from its value, and a search mostly takes one
//! read for each file. A write is checked as it arrives, and again by the writer task against the commits since.

pub(crate) mod hash;
pub(crate) mod run;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::util::display::array_value_to_string;

use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;
use crate::model::table::{EventId, Table};
use run::IdRun;

/// The hash of an event's id, and the hash of its row's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Entry {
    pub id: u128,
    pub values: u64,
}

impl Entry {
    const BYTES: usize = 24;
    /// Stands in place of the hash of the values once those are erased. Every repeat of such an id is dropped.
    pub(crate) const ERASED: u64 = 0;

    pub(crate) fn encode(entries: &[Self]) -> Vec<u8> {
        entries.iter().flat_map(|entry| entry.id.to_be_bytes().into_iter().chain(entry.values.to_be_bytes())).collect()
    }

    pub(crate) fn decode(bytes: &[u8]) -> impl Iterator<Item = Self> + '_ {
        bytes.as_chunks::<{ Self::BYTES }>().0.iter().map(Self::from_bytes)
    }

    fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        let (id, values) =
            (bytes.first_chunk().copied().unwrap_or_default(), bytes.last_chunk().copied().unwrap_or_default());
        Self { id: u128::from_be_bytes(id), values: u64::from_be_bytes(values) }
    }
}

/// A row to check for being a repeat. `as_sent` is the hash of its values without those that a contract's defaults
/// filled in, since the first try may have been stored without them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Probe {
    pub entry: Entry,
    pub as_sent: u64,
}

/// The event ids of a register, or of a write that is not committed yet.
#[derive(Clone, Debug, Default)]
pub(crate) struct IdSet {
    pub recent: HashMap<u128, (u64, CommitId)>,
    /// Oldest first, each with the last commit that it has ids of.
    pub runs: Vec<(CommitId, Arc<IdRun>)>,
}

/// For each probe, the hash of the values that its id has had.
pub(crate) struct Known<'a> {
    probes: &'a [Probe],
    values: Vec<Option<u64>>,
}

impl<'a> Known<'a> {
    pub(crate) fn new(probes: &'a [Probe]) -> Self {
        Self { probes, values: vec![None; probes.len()] }
    }

    /// Looks in memory, and gives the runs that remain to be searched, which then needs no lock.
    pub(crate) fn search_recent(&mut self, set: &IdSet, after: CommitId) -> Vec<Arc<IdRun>> {
        for (probe, known) in self.probes.iter().zip(&mut self.values).filter(|_| !set.recent.is_empty()) {
            *known = known.or(set.recent.get(&probe.entry.id).map(|(values, _)| *values));
        }
        set.runs.iter().filter(|(last, _)| *last > after).map(|(_, run)| run.clone()).collect()
    }

    /// It blocks.
    pub(crate) fn search_runs(&mut self, runs: &[Arc<IdRun>]) -> Result<()> {
        let mut rows: Vec<usize> = (0..self.probes.len()).filter(|_| !runs.is_empty()).collect();
        rows.sort_unstable_by_key(|row| self.probes[*row].entry.id);
        for run in runs {
            rows.retain(|row| self.values[*row].is_none());
            let mut search = run.search()?;
            for row in &rows {
                self.values[*row] = search.find(self.probes[*row].entry.id)?;
            }
        }
        Ok(())
    }

    /// Says which rows are new, and adds their ids to `own`, so that a repeat within the same write is found too.
    pub(crate) fn sift(self, table: &Table, columns: &[ArrayRef], own: &mut IdSet) -> Result<BooleanArray> {
        let keeps_first = table.event_id().is_some_and(|id| id.keeps_first);
        let is_new =
            self.probes.iter().zip(self.values).enumerate().map(|(row, (Probe { entry, as_sent }, known))| match known
                .or_else(|| own.recent.get(&entry.id).map(|(values, _)| *values))
            {
                None => Ok(Some(own.recent.insert(entry.id, (entry.values, CommitId::LATEST)).is_none())),
                Some(values) if keeps_first || [entry.values, *as_sent, Entry::ERASED].contains(&values) => {
                    Ok(Some(false))
                }
                Some(_) => Err(conflict(table, columns, row)),
            });
        is_new.collect()
    }
}

fn conflict(table: &Table, columns: &[ArrayRef], row: usize) -> Error {
    let shown = table.event_id().into_iter().flat_map(|id: &EventId| id.places(table)).map(|place| {
        let text: String = array_value_to_string(&columns[place], row).unwrap_or_default().chars().take(80).collect();
        format!("{} = {text}", table.columns[place].name)
    });
    let message = format!(
        "{} already has the event with {}, and with other values. Nothing was committed. A correction needs an id of its own.",
        table.name,
        shown.collect::<Vec<_>>().join(", ")
    );
    Error::new(ErrorKind::AlreadyExists, message)
}

impl IdSet {
    /// Whether it has any of `ids` in memory, or in a run that reaches past `after`. It blocks.
    pub(crate) fn overlaps(&self, ids: &Arc<IdRun>, after: CommitId) -> Result<bool> {
        fn has_any(run: &IdRun, entries: impl Iterator<Item = Result<Entry>>) -> Result<bool> {
            let mut search = run.search()?;
            for entry in entries {
                if search.find(entry?.id)?.is_some() {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        for (_, own) in self.runs.iter().filter(|(last, _)| *last > after) {
            let (smaller, larger) = if own.count < ids.count { (own, ids) } else { (ids, own) };
            if has_any(larger, smaller.entries()?)? {
                return Ok(true);
            }
        }
        has_any(ids, self.recent_through(CommitId::LATEST).into_iter().map(Ok))
    }

    /// Sorted, as a run needs them.
    pub(crate) fn recent_through(&self, commit: CommitId) -> Vec<Entry> {
        let entries = self
            .recent
            .iter()
            .filter(|(_, (_, own))| *own <= commit)
            .map(|(id, (values, _))| Entry { id: *id, values: *values });
        let mut entries: Vec<Entry> = entries.collect();
        entries.sort_unstable();
        entries
    }
}
