//! Many small commits that came as one request, as when a source catches up.

use std::collections::BTreeSet;

use super::group::Stamped;
use crate::definitions::Definitions;
use crate::log::CommitEntry;
use crate::log::chain::link;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::ids::CommitId;
use crate::register::series::SeriesRows;

/// `first` is the entry that the first would have with no rows. Its hash is that of the commit before.
pub(super) fn stamp(
    first: CommitEntry,
    count: usize,
    all: Vec<SeriesRows>,
    definitions: &Definitions,
) -> Result<Vec<Stamped>> {
    let stamps: Vec<_> =
        (0..count as i64).map(|place| (CommitId(first.commit.0 + place), Timestamp(first.time.0 + place))).collect();
    let empty = |(commit, time): &(CommitId, Timestamp)| Stamped {
        entry: CommitEntry { commit: *commit, time: *time, ..first.clone() },
        tables: BTreeSet::new(),
        definitions: Vec::new(),
        definition_texts: Vec::new(),
        histories: Vec::new(),
        appends: Vec::new(),
        publications: Vec::new(),
        chunks: Vec::new(),
    };
    let mut commits: Vec<Stamped> = stamps.iter().map(empty).collect();
    for rows in all {
        let table = rows.table.id;
        let name = definitions.check_approved(table, None).and(definitions.live(table))?.name.to_string();
        if let Some((last, whole)) = rows.stamped(&stamps)? {
            commits[last].appends.push(whole);
        }
        for (stretch, mut chunks) in rows.stretches {
            let commit = &mut commits[stretch.commit];
            chunks.iter_mut().for_each(|chunk| chunk.first.commit = commit.entry.commit);
            commit.chunks.append(&mut chunks);
            commit.tables.insert(table);
            commit.entry.tables.push((table, name.clone()));
            commit.entry.row_count += stretch.count as i64;
        }
    }
    let mut previous = first.hash;
    for Stamped { entry, chunks, .. } in &mut commits {
        entry.tables.sort();
        chunks.sort_by_key(|chunk| chunk.first);
        previous = link(previous, entry, &[], chunks);
        entry.hash = previous;
    }
    Ok(commits)
}
