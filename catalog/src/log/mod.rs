//! The commit log: one order for every change, kept in the catalog database.

pub mod chain;
mod copy;
pub(crate) mod database;
pub(crate) mod lease;
pub(crate) mod migrations;
pub(crate) mod open;
pub mod placement;
pub mod progress;
pub(crate) mod records;
pub(crate) mod replicas;
pub(crate) mod script;
pub(crate) mod space;
pub(crate) mod sql;
pub(crate) mod timeline;

use async_trait::async_trait;

use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::ids::{CHANGE_SEQ_STEP, CommitId, HistoryId, TableId};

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
    /// A hash of the key that it was meant for, if that is known. The catalog does not keep it.
    pub(crate) key: Option<u64>,
}

impl SkippedEvent {
    /// `None` for a state table's change, which has no `_seq`.
    pub fn event_seq(&self) -> Option<i64> {
        Some(self.seq).filter(|seq| *seq < CHANGE_SEQ_STEP)
    }
}

/// Bookkeeping that changes no answer, and so is no commit.
pub(crate) enum Record {
    Checkpoint {
        history: HistoryId,
        json: String,
    },
    Ledger(LedgerChange),
    /// The same for exposed state, with the URL of its Iceberg metadata for the catalog's outside readers.
    Exposed(LedgerChange, TableId, Option<String>),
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

/// One transaction's worth of changes to the catalog's record of a state table's published folder.
pub(crate) struct LedgerChange {
    pub folder: String,
    /// `None` forgets the folder.
    pub ledger: Option<String>,
    /// The tags that changed, each as JSON, or `None` if it is gone.
    pub tags: Vec<(String, Option<String>)>,
    /// A snapshot that was just replaced, when, and the files that go with it, as JSON.
    pub replaced: Option<(i64, Timestamp, String)>,
    /// Snapshots before this one are gone.
    pub earliest_id: i64,
}

/// How state tables and registers reach the writer task, which lies above them.
#[async_trait]
pub(crate) trait RecordLog: Send + Sync {
    /// Returns once the record is durable.
    async fn record(&self, record: Record) -> Result<()>;

    /// Returns once all that was sent before has happened, or never will.
    async fn settle(&self) -> Result<()>;

    /// Whether another server writes the catalog.
    fn is_followed(&self) -> bool;
}
