//! An Iceberg metadata file. The crate's own type renumbers fields, and cannot give a snapshot another parent.

use std::collections::BTreeMap;

use iceberg::spec::Schema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::disk::Folder;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, Result};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Document {
    pub location: String,
    pub last_sequence_number: i64,
    pub last_updated_ms: i64,
    pub last_column_id: i32,
    pub current_schema_id: i32,
    pub schemas: Vec<Schema>,
    #[serde(default)]
    pub properties: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current_snapshot_id: Option<i64>,
    #[serde(default)]
    pub snapshots: Vec<Snapshot>,
    /// The snapshots that have been the present and have not expired, oldest first.
    #[serde(default)]
    pub snapshot_log: Vec<LoggedSnapshot>,
    #[serde(default)]
    pub metadata_log: Vec<LoggedMetadata>,
    #[serde(default)]
    pub refs: BTreeMap<String, Reference>,
    #[serde(flatten)]
    unchanging: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Snapshot {
    pub snapshot_id: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_snapshot_id: Option<i64>,
    pub sequence_number: i64,
    pub timestamp_ms: i64,
    pub manifest_list: String,
    pub summary: BTreeMap<String, String>,
    pub schema_id: i32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct LoggedSnapshot {
    pub snapshot_id: i64,
    pub timestamp_ms: i64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct LoggedMetadata {
    pub metadata_file: String,
    pub timestamp_ms: i64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Reference {
    pub snapshot_id: i64,
    #[serde(rename = "type")]
    pub kind: String,
}

impl Snapshot {
    /// One of the numbers in its summary.
    pub(crate) fn count(&self, name: &str) -> u64 {
        self.summary.get(name).and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    pub(crate) fn operation(&self) -> &str {
        self.summary.get("operation").map_or("", String::as_str)
    }
}

impl Document {
    /// Of a new, unpartitioned table with no schema yet.
    pub(super) fn empty(location: String) -> Result<Self> {
        Ok(serde_json::from_value(json!({
            "format-version": 2,
            "table-uuid": uuid::Uuid::new_v4(),
            "location": location,
            "last-sequence-number": 0,
            "last-updated-ms": 0,
            "last-column-id": 0,
            "current-schema-id": 0,
            "schemas": [],
            "default-spec-id": 0,
            "partition-specs": [{"spec-id": 0, "fields": []}],
            "last-partition-id": 999,
            "default-sort-order-id": 0,
            "sort-orders": [{"order-id": 0, "fields": []}],
        }))?)
    }

    pub(crate) fn read(folder: &Folder, relative: &str) -> Result<Self> {
        serde_json::from_slice(&folder.read(relative)?).map_err(|cause| folder.error(relative, cause))
    }

    pub(crate) fn snapshot(&self, id: i64) -> Option<&Snapshot> {
        self.snapshots.iter().rfind(|snapshot| snapshot.snapshot_id == id)
    }

    pub(crate) fn current(&self) -> Option<&Snapshot> {
        self.snapshot(self.current_snapshot_id?)
    }

    /// How many of the log's first snapshots had been replaced by `cutoff`.
    pub(crate) fn count_expired(&self, cutoff: Timestamp) -> usize {
        self.snapshot_log.iter().skip(1).take_while(|next| next.timestamp_ms * 1000 <= cutoff.0).count()
    }

    /// Where one of its files lies now, if the table is at `location`. The data folder may have moved since it was written.
    pub(crate) fn find(&self, location: &str, url: &str) -> Result<String> {
        let inside = url.strip_prefix(&self.location);
        let inside = inside.ok_or_else(|| Error::internal(format!("{url} lies outside {}.", self.location)))?;
        Ok(format!("{location}{inside}"))
    }
}
