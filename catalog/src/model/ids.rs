//! Numbers that name things for good, whatever they are called.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A place in the one order of all changes. Commit 0 is the empty database.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CommitId(pub i64);

impl CommitId {
    pub const FIRST: Self = Self(1);
    /// Later than every real commit.
    pub const LATEST: Self = Self(i64::MAX);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub fn previous(self) -> Self {
        Self(self.0 - 1)
    }
}

impl fmt::Display for CommitId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Names a table for good. It is never used again, even after a drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableId(pub i64);

/// Names one definition of a state table. It is drawn from the same numbers as a `TableId`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HistoryId(pub i64);

/// Unique within a table, nested fields included. It is also the Iceberg field id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FieldId(pub i32);

/// An event's place among all events: its `_commit` and `_seq`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Position {
    pub commit: CommitId,
    pub seq: i64,
}

impl Position {
    pub(crate) fn new(commit: i64, seq: i64) -> Self {
        Self { commit: CommitId(commit), seq }
    }

    /// After every event of `commit`.
    pub(crate) fn end_of(commit: CommitId) -> Self {
        Self { commit, seq: i64::MAX }
    }

    /// The last commit that lies wholly at or before this position.
    pub(crate) fn whole_commit(self) -> CommitId {
        if self.seq == i64::MAX { self.commit } else { self.commit.previous() }
    }
}

/// The first index in `0..len` for which `is_before` is false, given that it is true for a prefix.
pub(crate) fn partition_point(len: usize, is_before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low + (high - low) / 2;
        if is_before(middle) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}

/// In a commit, changes follow all events, table by table. Each table's are numbered from a multiple of this.
pub(crate) const CHANGE_SEQ_STEP: i64 = 1 << 48;
