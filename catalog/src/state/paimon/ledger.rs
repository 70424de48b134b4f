//! What the catalog holds of a Paimon table. Paths are relative to the table's folder.

use std::collections::BTreeMap;

use paimon::spec::Snapshot;
use serde::{Deserialize, Serialize};

use super::layout::bucket_folder;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::ids::{CommitId, HistoryId, TableId};

/// What takes a ledger's place once its files are removed. Java's readers cache snapshots by number, so none is used twice.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Ended {
    pub last_snapshot_id: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Ledger {
    pub table: TableId,
    /// The definition that schema 0 describes.
    pub first_history: HistoryId,
    /// The last erasure that its files reflect.
    pub erasure: CommitId,
    /// The last horizon that its data files reflect, and the last snapshot from before that.
    pub retired: (CommitId, i64),
    pub through: CommitId,
    pub earliest_id: i64,
    pub snapshot_id: i64,
    /// The text of that snapshot's file.
    pub snapshot: String,
    /// Oldest first.
    pub runs: Vec<SortedRun>,
    /// Manifests, changelogs and the files of deleted tags. The next snapshot needs none of them, except for a data
    /// file that is also in `runs`.
    pub passing_files: Vec<String>,
    /// Each has a row of its own in the catalog. Format 1 has them here.
    #[serde(default, skip_serializing)]
    pub tags: BTreeMap<String, TagFiles>,
}

/// The last change of each key in a stretch of commits. Its files do not overlap.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SortedRun {
    /// The stretch begins after this commit.
    pub after: CommitId,
    pub files: Vec<DataFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DataFile {
    pub name: String,
    pub bucket: i32,
    pub level: i32,
    pub schema_id: usize,
    pub created: Timestamp,
    pub bytes: u64,
    pub rows: u64,
    pub retractions: u64,
    pub commits: [i64; 2],
    /// The least and the greatest key, as Paimon's binary rows.
    pub keys: [Vec<u8>; 2],
    /// The same for each key column by itself.
    pub key_bounds: [Vec<u8>; 2],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TagFiles {
    pub commit: CommitId,
    /// The text of the tag's file. `None` if the table had another key or other buckets then.
    pub snapshot: Option<String>,
    /// Other tags and snapshots may have them too.
    pub files: Vec<String>,
    #[serde(default)]
    pub numbering: Numbering,
    #[serde(skip)]
    pub has_row: bool,
}

/// What the snapshot id in a tag's file stands for. Readers order tags by it, and take two with one id for equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Numbering {
    /// No snapshot is known to have its rows.
    #[default]
    Unsettled,
    Snapshot,
    /// It lies below every snapshot's, in the order of the commits.
    Commit,
}

impl DataFile {
    pub(super) fn path(&self) -> String {
        format!("{}/{}", bucket_folder(self.bucket), self.name)
    }
}

impl SortedRun {
    pub(super) fn rows(&self) -> u64 {
        self.files.iter().map(|file| file.rows).sum()
    }
}

impl Ledger {
    /// The commit of the newest snapshot. No row has changed from then through the ledger's commit.
    pub(super) fn last_change(&self) -> Result<CommitId> {
        Ok(CommitId(serde_json::from_str::<Snapshot>(&self.snapshot)?.commit_identifier()))
    }

    pub(super) fn data_files(&self) -> impl Iterator<Item = &DataFile> {
        self.runs.iter().flat_map(|run| &run.files)
    }

    /// All that the newest snapshot may need.
    pub(super) fn current_files(&self) -> impl Iterator<Item = String> {
        self.data_files().map(DataFile::path).chain(self.passing_files.iter().cloned())
    }

    pub(super) fn tagged_files(&self) -> impl Iterator<Item = &String> {
        self.tags.values().flat_map(|tag| &tag.files)
    }
}
