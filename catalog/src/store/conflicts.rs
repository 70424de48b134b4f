//! What makes a commit that has read serializable: the check of its keys, and keeping other writers out for a moment.
//!
//! The writer task cannot wait for state to be merged, so it only knows which registers have changed. Keys are checked
//! here, while no other commit can write to the registers that they are derived from. The writer task then confirms that
//! none did, so no lock is needed for a right result. The locks only make sure that a commit gets its turn.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::ArrayRef;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::commit::Commits;
use crate::commit::{Change, Commit, ReadSet};
use crate::definitions::Definitions;
use crate::disk::shared_file::BytesRead;
use crate::model::error::Result;
use crate::model::ids::{CommitId, TableId};
use crate::model::table::Table;
use crate::register::rewrite::Locks;
use crate::register::rows::Rows;
use crate::state::history::table::StateTable;

/// Keeps all other writers from some registers, until it is dropped or its time is up.
#[derive(Default)]
pub struct Exclusion {
    registers: BTreeSet<TableId>,
    locks: Arc<Mutex<Option<Locks>>>,
}

impl Exclusion {
    pub const TIME_MAX: Duration = Duration::from_secs(3);

    /// Its locks, if they still hold and no more are needed. Taking more could break the order of locks.
    pub(super) fn covering<'a>(self, mut needed: impl Iterator<Item = &'a TableId>) -> Option<Locks> {
        self.locks.lock().take().filter(|_| needed.all(|id| self.registers.contains(id)))
    }
}

impl Commit {
    /// The tables that it writes or has read, with all that they are derived from.
    pub fn tables_used(&self, definitions: &Definitions) -> BTreeSet<TableId> {
        let read =
            self.reads.iter().flat_map(|read| read.tables.iter().copied().chain(read.sources_of_keys(definitions)));
        read.chain(self.appends().map(|rows| rows.table.id)).collect()
    }

    fn appends(&self) -> impl Iterator<Item = &Rows> {
        self.changes.iter().filter_map(|change| if let Change::Append(rows) = change { Some(rows) } else { None })
    }
}

impl ReadSet {
    fn sources_of_keys(&self, definitions: &Definitions) -> BTreeSet<TableId> {
        self.keys.iter().flat_map(|(table, _)| definitions.lineage(table.id, self.at)).collect()
    }
}

impl Commits<'_> {
    /// Returns once all writes to the registers among `tables` are visible.
    pub async fn exclude_others(self, tables: BTreeSet<TableId>) -> Exclusion {
        let locks = Arc::new(Mutex::new(Some(self.lock(tables.iter().map(|id| (*id, true)).collect()).await)));
        let lapsing = Arc::downgrade(&locks);
        tokio::spawn(async move {
            tokio::time::sleep(Exclusion::TIME_MAX).await;
            lapsing.upgrade().and_then(|locks| locks.lock().take())
        });
        Exclusion { registers: tables, locks }
    }

    /// Each with whether the commit must have it alone.
    pub(super) fn registers_to_lock(self, commit: &Commit) -> BTreeMap<TableId, bool> {
        let mut wanted = BTreeMap::new();
        for rows in commit.appends() {
            *wanted.entry(rows.table.id).or_default() |= rows.staged_ids().is_some();
        }
        for change in &commit.changes {
            if let Change::Series(_, all) = change {
                wanted.extend(all.iter().map(|rows| (rows.table.id, false)));
            }
        }
        for read in commit.reads.iter().filter(|read| !read.keys.is_empty()) {
            wanted.extend(read.sources_of_keys(&self.store.head().definitions).into_iter().map(|id| (id, true)));
        }
        wanted
    }

    /// In the order of their ids, so that no two commits wait for each other.
    pub(super) async fn lock(self, wanted: BTreeMap<TableId, bool>) -> Locks {
        let mut locks = Locks::new();
        for (table, is_alone) in wanted {
            match self.store.live.register(table).ok().map(|register| register.checking.clone()) {
                Some(lock) if is_alone => locks.push(Box::new(lock.write_owned().await)),
                Some(lock) => locks.push(Box::new(lock.read_owned().await)),
                None => {}
            }
        }
        locks
    }

    /// Fails if a key that was read has another row by now. Gives what must stay unchanged from now on.
    pub(super) async fn check_keys(self, reads: &[ReadSet]) -> Result<Vec<ReadSet>> {
        let mut checked = Vec::new();
        for read in reads.iter().filter(|read| !read.keys.is_empty()) {
            let head = self.store.head();
            for (table, keys) in &read.keys {
                if !self.store.tables().has_changed_since(table.id, read.at) {
                    continue;
                }
                let (state, commits) = (self.store.tables().state_table(table.id)?, [read.at, head.commit]);
                let is_rebuilt =
                    head.definitions.last_erasure() > read.at || head.definitions.last_change(table.id) > Some(read.at);
                state.reach(head.commit).await?;
                let (table, keys) = (table.clone(), keys.clone());
                if is_rebuilt || spawn_blocking(move || differ(&state, &table, &keys, commits)).await?? {
                    return Err(read.conflict("A row"));
                }
            }
            let tables = read.sources_of_keys(&head.definitions);
            checked.push(ReadSet { at: head.commit, tables, ..ReadSet::default() });
        }
        Ok(checked)
    }
}

/// Whether any of the keys has one row at the first commit and another at the second. It blocks.
fn differ(state: &StateTable, table: &Table, keys: &[ArrayRef], commits: [CommitId; 2]) -> Result<bool> {
    let (count, columns) = (keys.first().map_or(0, |values| values.len()), Vec::from_iter(0..table.columns.len()));
    let [then, now] = commits.map(|commit| {
        let commits = vec![commit; count];
        state.check_complete(table, keys, &commits)?;
        state.lookup(table, keys, &commits, &columns, &BytesRead::default())
    });
    let (then, now) = (then?, now?);
    Ok(then.matched != now.matched || then.columns != now.columns)
}
