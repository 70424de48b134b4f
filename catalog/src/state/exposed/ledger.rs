//! What the catalog holds of exposed state. It has no value of a user's. Paths are relative to the warehouse.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::formats::Formats;
use crate::model::ids::{CommitId, HistoryId};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Ledger {
    pub formats: Formats,
    /// Where the table was when this was written. Iceberg's files have absolute paths.
    pub url: String,
    /// The definition whose rows the runs have.
    pub history: Option<HistoryId>,
    /// The last erasure and the last horizon that the runs reflect.
    pub erasure: CommitId,
    pub horizon: CommitId,
    /// Files from before that erasure may still be in the folder.
    pub holds_erased: bool,
    pub through: CommitId,
    /// Oldest first.
    pub runs: Vec<Run>,
    pub metadata_path: Option<String>,
    pub tags: BTreeMap<String, CommitId>,
}

/// The rows that the keys which changed in a stretch of commits had at its end, in key order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Run {
    /// The stretch begins after this commit.
    pub after: CommitId,
    pub files: Vec<RowFile>,
    /// Iceberg's position deletes, oldest first.
    pub deletes: Vec<SizedFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SizedFile {
    pub path: String,
    pub rows: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RowFile {
    pub file: SizedFile,
    /// How many of its rows later runs have replaced or removed.
    pub deleted: u64,
    pub vector: Option<Vector>,
}

/// Where a file's Delta deletion vector lies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Vector {
    pub file_id: String,
    pub offset: usize,
    pub bytes: usize,
}

impl Run {
    pub(super) fn rows(&self) -> u64 {
        self.files.iter().map(|own| own.file.rows).sum()
    }
}

impl Ledger {
    pub(super) fn row_files(&self) -> impl Iterator<Item = &RowFile> {
        self.runs.iter().flat_map(|run| &run.files)
    }
}
