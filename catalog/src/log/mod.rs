//! The commit log: one order for every change, kept in the catalog database.

pub(crate) mod chain;
mod copy;
pub(crate) mod database;
pub(crate) mod lease;
pub(crate) mod open;
pub(crate) mod placement;
mod records;
pub(crate) mod replicas;
mod script;
pub(crate) mod space;
pub(crate) mod sql;
pub(crate) mod timeline;

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::definitions::{DefinitionChange, Definitions};
use crate::model::clock::Timestamp;
use crate::model::ids::{CommitId, HistoryId, TableId};
use crate::model::rights::Principal;
use crate::register::erase::Rewrite;
use crate::register::publish::Publication;
use crate::register::rows::Rows;
use crate::state::history::History;
use crate::state::history::chunk::CHANGE_SEQ_STEP;
use crate::state::paimon::ledger::LedgerChange;
use chain::Chunk;

/// Changes that happen together or not at all.
pub struct Commit {
    /// With the rights that the changes were checked against. `None` is the server.
    pub actor: Option<Arc<Principal>>,
    pub kind: &'static str,
    pub changes: Vec<Change>,
    /// The commit fails when any of this has changed.
    pub reads: Vec<ReadSet>,
    /// Only an import gives the time.
    pub at: Option<Timestamp>,
}

pub enum Change {
    Define(DefinitionChange),
    /// Creates or replaces a state table whose history has been built already.
    DefineState(DefinitionChange, Arc<History>),
    Append(Rows),
    /// The files that an erasure or a retirement in the same commit replaces.
    Rewrite(Box<Rewrite>),
}

/// What a serializable script read, and at which commit.
#[derive(Default)]
pub struct ReadSet {
    pub at: CommitId,
    pub tables: BTreeSet<TableId>,
    /// Tables of which only the definition counts.
    pub definitions: BTreeSet<TableId>,
    /// It read something that every commit changes.
    pub everything: bool,
}

/// The newest durable commit.
#[derive(Clone)]
pub struct Head {
    pub commit: CommitId,
    pub time: Timestamp,
    pub definitions: Arc<Definitions>,
}

/// A row of `system.commits`.
#[derive(Clone, Debug)]
pub struct CommitEntry {
    pub commit: CommitId,
    pub time: Timestamp,
    pub actor: String,
    pub kind: String,
    /// Under the names that they had then.
    pub tables: Vec<(TableId, String)>,
    pub row_count: i64,
    pub imported_at: Option<Timestamp>,
    pub hash: blake3::Hash,
}

/// An event that a state table could not process.
#[derive(Clone, Debug)]
pub struct SkippedEvent {
    pub history: HistoryId,
    /// The table that the feed reads.
    pub source: TableId,
    pub commit: CommitId,
    pub(crate) seq: i64,
    pub error: String,
}

impl SkippedEvent {
    /// `None` for a state table's change, which has no `_seq`.
    pub fn event_seq(&self) -> Option<i64> {
        Some(self.seq).filter(|seq| *seq < CHANGE_SEQ_STEP)
    }
}

/// Bookkeeping that changes no answer, and so is no commit.
pub(crate) enum Record {
    Published(Publication),
    Checkpoint {
        history: HistoryId,
        json: String,
    },
    Paimon(LedgerChange),
    Skipped(Vec<SkippedEvent>),
    /// Forgets the events that a history skipped up to a commit.
    Unskipped(HistoryId, CommitId),
    ErasedThrough(CommitId),
    /// Closes a time, and tells replicas so.
    Closed(Timestamp),
    /// Gives free pages back to the file system. Like any record, it also stores the inventory.
    Tidy,
    /// Ids below this may have been given to reads.
    ReadIds(i64),
}

/// A checked commit with its number and time.
pub(crate) struct Stamped {
    pub entry: CommitEntry,
    pub tables: BTreeSet<TableId>,
    /// Each also as JSON, which its hash covers.
    pub definitions: Vec<DefinitionChange>,
    pub definition_texts: Vec<String>,
    pub histories: Vec<Arc<History>>,
    pub appends: Vec<Rows>,
    pub publications: Vec<Publication>,
    pub chunks: Vec<Chunk>,
}

/// What one transaction of the catalog database writes.
pub(crate) struct Group {
    /// Counts transactions, to tell afterwards whether one with an unknown outcome happened, and to shut out a former writer.
    pub serial: i64,
    /// No commit after this group is stamped at or before this time, even after a restart.
    pub reserved: Timestamp,
    pub commits: Vec<Stamped>,
    pub records: Vec<Record>,
    /// The definitions after the last of the commits.
    pub definitions: Arc<Definitions>,
}

impl Group {
    pub(crate) fn publications(&self) -> impl Iterator<Item = &Publication> {
        let records = self
            .records
            .iter()
            .filter_map(|record| if let Record::Published(publication) = record { Some(publication) } else { None });
        self.commits.iter().flat_map(|commit| &commit.publications).chain(records)
    }
}
