//! Writes the manifests and manifest lists of one snapshot, and gives the snapshot's own text.
//!
//! Each snapshot merges all earlier manifests into one, which is small because compaction keeps
//! the files few. The `paimon` crate does not sync what it writes, so it writes to memory.

use std::collections::HashMap;
use std::sync::Arc;

use chrono::DateTime;
use paimon::io::{FileIO, FileIOBuilder};
use paimon::spec::{
    BinaryRow, CommitKind, DataFileMeta, EMPTY_SERIALIZED_ROW, FileKind, Manifest, ManifestEntry, ManifestFileMeta,
    ManifestList, Snapshot,
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::runtime::Handle;

use super::layout::{MANIFESTS, TableFolder};
use super::ledger::DataFile;
use super::schema::PaimonSchema;
use crate::disk::file::StoredFile;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::ids::CommitId;
use crate::model::table::COMMIT_PROPERTY;

const SNAPSHOT_VERSION: i32 = 3;
const MANIFEST_VERSION: i32 = 2;

pub(super) struct NewSnapshot<'a> {
    pub id: i64,
    pub kind: CommitKind,
    pub commit: CommitId,
    pub time: Timestamp,
    /// The table's schemas, oldest first. The last is the snapshot's own.
    pub schemas: &'a [PaimonSchema],
    /// The files of the snapshot before.
    pub base: &'a [DataFile],
    pub removed: &'a [DataFile],
    pub added: &'a [DataFile],
    pub changelog: &'a [DataFile],
}

/// Manifests and lists, by their paths in the table's folder.
pub(super) type Manifests = Vec<(Arc<StoredFile>, String)>;

/// Builds statistics by way of JSON, because the `paimon` crate has no public name for their type.
fn statistics<T: DeserializeOwned>([least, greatest]: [&[u8]; 2], null_counts: &[Option<i64>]) -> Result<T> {
    Ok(serde_json::from_value(json!({"_MIN_VALUES": least, "_MAX_VALUES": greatest, "_NULL_COUNTS": null_counts}))?)
}

impl NewSnapshot<'_> {
    /// It blocks. The files are not synced yet.
    pub(super) fn write(&self, folder: &TableFolder) -> Result<(String, Manifests)> {
        let mut output = Output { folder, memory: FileIOBuilder::new("memory").build()?, files: Vec::new() };
        let entries = |kind: FileKind, files: &[DataFile]| {
            files.iter().map(|file| self.entry(kind, file)).collect::<Result<Vec<_>>>()
        };
        let mut list = |removed: &[DataFile], added: &[DataFile]| {
            let all = [entries(FileKind::Delete, removed)?, entries(FileKind::Add, added)?].concat();
            Handle::current().block_on(output.list(&all, removed.len(), self.schema_id()))
        };
        let rows = |files: &[DataFile]| files.iter().map(|file| file.rows as i64).sum::<i64>();
        let delta_rows = rows(self.added) - rows(self.removed);
        let snapshot = Snapshot::builder()
            .version(SNAPSHOT_VERSION)
            .id(self.id)
            .schema_id(self.schema_id())
            .base_manifest_list(list(&[], self.base)?)
            .delta_manifest_list(list(self.removed, self.added)?)
            .changelog_manifest_list((!self.changelog.is_empty()).then(|| list(&[], self.changelog)).transpose()?)
            .commit_user("asofdb".to_owned())
            .commit_identifier(self.commit.0)
            .commit_kind(self.kind.clone())
            .time_millis((self.time.0 / 1000).unsigned_abs())
            .total_record_count(Some(rows(self.base) + delta_rows))
            .delta_record_count(Some(delta_rows))
            .changelog_record_count(Some(rows(self.changelog)))
            .properties(Some(HashMap::from([(COMMIT_PROPERTY.to_owned(), self.commit.to_string())])))
            .build();
        Ok((serde_json::to_string_pretty(&snapshot)?, output.files))
    }

    fn schema_id(&self) -> i64 {
        self.schemas.len() as i64 - 1
    }

    fn entry(&self, kind: FileKind, file: &DataFile) -> Result<ManifestEntry> {
        let schema = &self.schemas[file.schema_id];
        let fields = schema.fields()?;
        let nulls: Vec<_> = fields.iter().map(|field| (None, field.data_type())).collect();
        let unknown = BinaryRow::from_datums(&nulls).to_serialized_bytes();
        let meta = DataFileMeta {
            file_name: file.name.clone(),
            file_size: file.bytes as i64,
            row_count: file.rows as i64,
            min_key: file.keys[0].clone(),
            max_key: file.keys[1].clone(),
            key_stats: statistics([&file.key_bounds[0], &file.key_bounds[1]], &vec![Some(0); schema.key().len()])?,
            // Unknown for each column. Readers before Paimon 1.0 fail on a shorter list.
            value_stats: statistics([&unknown; 2], &vec![None; fields.len()])?,
            value_stats_cols: None,
            min_sequence_number: file.commits[0],
            max_sequence_number: file.commits[1],
            schema_id: file.schema_id as i64,
            level: file.level,
            extra_files: Vec::new(),
            creation_time: DateTime::from_timestamp_millis(file.created.0 / 1000),
            delete_row_count: Some(file.retractions as i64),
            embedded_index: None,
            // 0 is an append, and 1 a compaction.
            file_source: Some(i32::from(file.level > 0)),
            external_path: None,
            first_row_id: None,
            write_cols: None,
            column_max_sequence_numbers: None,
        };
        Ok(ManifestEntry::new(
            kind,
            EMPTY_SERIALIZED_ROW.clone(),
            file.bucket,
            schema.options().buckets,
            meta,
            MANIFEST_VERSION,
        ))
    }
}

struct Output<'a> {
    folder: &'a TableFolder,
    memory: FileIO,
    files: Manifests,
}

impl Output<'_> {
    /// Gives the name of a new list, with one manifest if there are any entries.
    async fn list(&mut self, entries: &[ManifestEntry], removed: usize, schema_id: i64) -> Result<String> {
        const SCRATCH: &str = "memory:/manifest";
        let (unique, mut manifests) = (uuid::Uuid::new_v4(), Vec::new());
        if !entries.is_empty() {
            let name = format!("manifest-{unique}-0");
            Manifest::write(&self.memory, SCRATCH, entries).await?;
            let bytes = self.store(&name, &self.memory.new_input(SCRATCH)?.read().await?)?;
            let (added, partitions) = (entries.len() - removed, statistics([&EMPTY_SERIALIZED_ROW; 2], &[])?);
            manifests.push(ManifestFileMeta::new(name, bytes, added as i64, removed as i64, partitions, schema_id));
        }
        let name = format!("manifest-list-{unique}-0");
        ManifestList::write(&self.memory, SCRATCH, &manifests).await?;
        self.store(&name, &self.memory.new_input(SCRATCH)?.read().await?).map(|_| name)
    }

    fn store(&mut self, name: &str, bytes: &[u8]) -> Result<i64> {
        let file = self.folder.new_file(MANIFESTS, name)?;
        file.write_unsynced(bytes)?;
        self.files.push((file, format!("{MANIFESTS}/{name}")));
        Ok(bytes.len() as i64)
    }
}
