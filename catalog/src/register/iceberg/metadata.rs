//! Writes the next version of a register's Iceberg v2 metadata: snapshots, manifests and tags.
//!
//! The `iceberg` crate does not sync what it writes, so it writes to memory and we store the bytes.
//!
//! The `iceberg` crate has no rewrite, so snapshots are built from its parts. Only the manifests that are small, or
//! that name a replaced file, are written again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use iceberg::io::{FileIO, OutputFile};
use iceberg::spec::{
    self, MAIN_BRANCH, ManifestFile, ManifestListWriter, ManifestWriter, ManifestWriterBuilder, Operation, Snapshot,
    SnapshotReference, SnapshotRetention, TableMetadata, TableMetadataBuilder,
};
use serde_json::json;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use super::files::{expired, file_name, manifests_of, read_manifest, read_metadata};
use super::schema::{describe, schema_of};
use super::tags::NewTag;
use crate::disk::Folder;
use crate::disk::file::StoredFile;
use crate::model::clock::Timestamp;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;
use crate::model::table::{COMMIT_PROPERTY, Table};
use crate::register::data_file::DataFile;
use crate::register::publish::location;

/// A manifest with this many files is full. Smaller ones are merged once there are `SMALL_MANIFESTS_MAX` of them.
const FULL_MANIFEST_FILES: u32 = 256;
const SMALL_MANIFESTS_MAX: usize = 16;

/// How the next version of the metadata changes a register's list of files.
#[derive(Clone, Copy)]
pub(crate) enum FileChange<'a> {
    None,
    Append(&'a [Arc<DataFile>]),
    Compact {
        removed: &'a [Arc<DataFile>],
        added: &'a [Arc<DataFile>],
    },
    /// Some rows go, and earlier snapshots keep them.
    Delete {
        removed: &'a [Arc<DataFile>],
        added: &'a [Arc<DataFile>],
    },
    /// No earlier snapshot or manifest stays, since they have the bounds of the files that go.
    StartOver {
        removed: &'a [Arc<DataFile>],
        added: &'a [Arc<DataFile>],
    },
}

impl<'a> FileChange<'a> {
    pub(crate) fn added(self) -> &'a [Arc<DataFile>] {
        match self {
            Self::None => &[],
            Self::Append(added)
            | Self::Compact { added, .. }
            | Self::Delete { added, .. }
            | Self::StartOver { added, .. } => added,
        }
    }

    pub(crate) fn removed(self) -> &'a [Arc<DataFile>] {
        match self {
            Self::None | Self::Append(_) => &[],
            Self::Compact { removed, .. } | Self::Delete { removed, .. } | Self::StartOver { removed, .. } => removed,
        }
    }

    /// The same kind of change, of other files.
    pub(crate) fn of<'b>(self, removed: &'b [Arc<DataFile>], added: &'b [Arc<DataFile>]) -> FileChange<'b> {
        match self {
            Self::None => FileChange::None,
            Self::Append(_) => FileChange::Append(added),
            Self::Compact { .. } => FileChange::Compact { removed, added },
            Self::Delete { .. } => FileChange::Delete { removed, added },
            Self::StartOver { .. } => FileChange::StartOver { removed, added },
        }
    }

    fn removed_names(self) -> HashSet<&'a str> {
        self.removed().iter().map(|data| file_name(&data.file.relative)).collect()
    }
}

/// All that is needed to write the next version of a register's Iceberg metadata.
pub(crate) struct NewMetadata<'a> {
    pub table: &'a Table,
    pub previous_metadata: Option<&'a str>,
    pub files: FileChange<'a>,
    /// The published files before that change.
    pub live: &'a [Arc<DataFile>],
    pub commit: CommitId,
    pub time: Timestamp,
    pub expire_before: Timestamp,
    pub old_tags: &'a BTreeMap<String, CommitId>,
    pub tags: &'a BTreeMap<String, CommitId>,
    /// Those of `tags` that need a snapshot.
    pub new_tags: &'a [NewTag],
}

/// The files so far of a new version, by their names.
struct Draft<'a> {
    folder: &'a Folder,
    metadata_folder: String,
    base: &'a TableMetadata,
    memory: FileIO,
    names: Vec<String>,
    sequence_number: i64,
}

impl Draft<'_> {
    fn output(&mut self, name: String) -> Result<OutputFile> {
        let output = self.memory.new_output(self.url(&name))?;
        self.names.push(name);
        Ok(output)
    }

    fn url(&self, name: &str) -> String {
        self.folder.url(&format!("{}/{name}", self.metadata_folder))
    }
}

fn is_small(manifest: &ManifestFile) -> bool {
    manifest.added_files_count.unwrap_or(0) + manifest.existing_files_count.unwrap_or(0) < FULL_MANIFEST_FILES
}

fn total(snapshot: &Snapshot, name: &str) -> u64 {
    let count = snapshot.summary().additional_properties.get(&format!("total-{name}"));
    count.and_then(|count| count.parse().ok()).unwrap_or(0)
}

impl NewMetadata<'_> {
    /// Returns the new metadata file's path, and every file written, once they are durable.
    pub(crate) async fn write(&self, folder: &Arc<Folder>) -> Result<(String, Vec<Arc<StoredFile>>)> {
        let mut base = match self.previous_metadata {
            Some(path) => read_metadata(folder, path)?,
            None => self.empty_metadata(folder)?,
        };
        let has_moved = base.location() != folder.url(&location(self.table));
        if has_moved && !matches!(self.files, FileChange::StartOver { .. }) {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "Its Iceberg metadata could not be mended after the data folder moved. Restart the server.",
            ));
        }
        if has_moved {
            let mut json = serde_json::to_value(&base)?;
            json["metadata-log"] = json!([]);
            base = serde_json::from_str(&json.to_string())?;
        }
        let mut tag_schemas = Vec::new();
        for tag in self.new_tags {
            base = with_schema(base, &tag.table)?;
            tag_schemas.push(base.current_schema().clone());
        }
        let base = with_schema(base, self.table)?;
        let (metadata_folder, memory) = (format!("{}/metadata", location(self.table)), FileIO::new_with_memory());
        let mut draft = Draft {
            folder,
            metadata_folder,
            base: &base,
            memory,
            names: Vec::new(),
            sequence_number: base.last_sequence_number(),
        };
        // After a move, the earlier metadata leads to the old folder.
        let previous = self.previous_metadata.filter(|_| !has_moved).map(|path| folder.url(path));
        let mut metadata = TableMetadataBuilder::new_from_metadata(base.clone(), previous)
            .set_location(folder.url(&location(self.table)));

        let mut tagged = Vec::new();
        for (tag, schema) in self.new_tags.iter().zip(&tag_schemas) {
            let Some(files) = &tag.files else { continue };
            let rows: u64 = files.iter().map(|file| file.summary.rows).sum();
            match base
                .snapshots()
                .find(|snapshot| total(snapshot, "records") == rows && snapshot.schema_id() == Some(schema.schema_id()))
                .filter(|_| tag.is_told_by_count)
            {
                Some(same) => tagged.push((&tag.name, same.snapshot_id())),
                None => {
                    let snapshot = self
                        .snapshot(&mut draft, None, FileChange::Append(files), (tag.commit, &tag.table, schema))
                        .await?;
                    tagged.push((&tag.name, snapshot.snapshot_id()));
                    metadata = metadata.add_snapshot(snapshot)?;
                }
            }
        }
        // Some readers take the newest snapshot for the present, so one for a tag must not be the last.
        let mut current = base.current_snapshot_id();
        let starts_over = matches!(self.files, FileChange::StartOver { .. });
        if !matches!(self.files, FileChange::None) || !draft.names.is_empty() {
            let parent = base.current_snapshot().map(AsRef::as_ref).filter(|_| !starts_over);
            let snapshot =
                self.snapshot(&mut draft, parent, self.files, (self.commit, self.table, base.current_schema())).await?;
            current = Some(snapshot.snapshot_id());
            metadata = metadata.set_branch_snapshot(snapshot, MAIN_BRANCH)?;
        }
        tagged.extend(
            self.new_tags.iter().filter(|tag| tag.files.is_none()).filter_map(|tag| Some((&tag.name, current?))),
        );
        let (kept, gone): (Vec<_>, Vec<_>) =
            self.old_tags.iter().partition(|(name, commit)| self.tags.get(*name) == Some(commit));
        let kept = kept.into_iter().filter_map(|(name, _)| Some(base.snapshot_for_ref(name)?.snapshot_id()));
        let in_use = kept.chain(tagged.iter().map(|(_, snapshot)| *snapshot)).collect();
        let replaced_at = (current != base.current_snapshot_id()).then_some(self.time);
        let expired =
            expired(&base, &in_use, replaced_at, if starts_over { Timestamp(i64::MAX) } else { self.expire_before });
        metadata =
            gone.into_iter().fold(metadata, |metadata, (name, _)| metadata.remove_ref(name)).remove_snapshots(&expired);
        for (name, snapshot) in tagged {
            metadata = metadata
                .set_ref(name, SnapshotReference::new(snapshot, SnapshotRetention::Tag { max_ref_age_ms: None }))?;
        }

        let mut outputs = Vec::new();
        for name in &draft.names {
            outputs.push((draft.memory.new_input(draft.url(name))?.read().await?, name.clone()));
        }
        let (metadata_folder, name) =
            (draft.metadata_folder, format!("{:05}-{}.metadata.json", self.version(), Uuid::new_v4()));
        let path = format!("{metadata_folder}/{name}");
        outputs.push((serde_json::to_vec(&metadata.build()?.metadata)?.into(), name));

        let folder = folder.clone();
        let store = move |(bytes, name): (bytes::Bytes, String)| {
            let file = folder.new_file(&metadata_folder, &name)?;
            file.write(&bytes).map(|()| file)
        };
        Ok((path, spawn_blocking(move || outputs.into_iter().map(store).collect::<Result<_>>()).await??))
    }

    /// The number that begins the metadata file's name.
    fn version(&self) -> u64 {
        let number = |path: &str| path.rsplit('/').next()?.split('-').next()?.parse::<u64>().ok();
        self.previous_metadata.and_then(number).unwrap_or(0) + 1
    }

    /// Moves the entries of the newest `manifests` into `writer`. It goes on until every removed file has been found,
    /// and then for as long as the manifests are small.
    fn merge_manifests(
        &self,
        draft: &Draft,
        manifests: &mut Vec<ManifestFile>,
        writer: &mut ManifestWriter,
    ) -> Result<()> {
        let live: HashMap<&str, &Arc<DataFile>> =
            self.live.iter().map(|data| (file_name(&data.file.relative), data)).collect();
        let (mut removed, mut count) = (self.files.removed_names(), 0);
        while let Some(manifest) = manifests.get(count).filter(|manifest| !removed.is_empty() || is_small(manifest)) {
            for entry in read_manifest(draft.folder, &draft.metadata_folder, manifest)?
                .entries()
                .iter()
                .filter(|entry| entry.is_alive())
            {
                let name = file_name(entry.file_path());
                let data = live
                    .get(name)
                    .ok_or_else(|| Error::internal(format!("A manifest names {name}, and the catalog does not.")))?;
                let (file, sequence) = (
                    describe(self.table, data, draft.folder)?,
                    entry.sequence_number.unwrap_or(manifest.sequence_number),
                );
                let file_sequence = entry.file_sequence_number.or(Some(manifest.sequence_number));
                match removed.remove(name) {
                    true => writer.add_delete_file(file, sequence, file_sequence)?,
                    false => writer.add_existing_file(
                        file,
                        entry.snapshot_id.unwrap_or(manifest.added_snapshot_id),
                        sequence,
                        file_sequence,
                    )?,
                }
            }
            count += 1;
        }
        manifests.drain(..count);
        if removed.is_empty() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Conflict, "The register was compacted meanwhile."))
        }
    }

    /// A snapshot with the files of `parent`, changed.
    async fn snapshot(
        &self,
        draft: &mut Draft<'_>,
        parent: Option<&Snapshot>,
        change: FileChange<'_>,
        (commit, table, schema): (CommitId, &Table, &spec::SchemaRef),
    ) -> Result<Snapshot> {
        draft.sequence_number += 1;
        let (base, unique, sequence_number) = (draft.base, Uuid::new_v4(), draft.sequence_number);
        let (snapshot_id, parent_id) = ((unique.as_u64_pair().1 >> 1) as i64, parent.map(Snapshot::snapshot_id));
        let mut manifests =
            parent.map_or(Ok(Vec::new()), |parent| manifests_of(draft.folder, &draft.metadata_folder, parent))?;
        let (mut added, removed) = (change.added().to_vec(), change.removed_names());
        if let FileChange::StartOver { .. } = change {
            added.extend(self.live.iter().filter(|data| !removed.contains(file_name(&data.file.relative))).cloned());
            added.sort_by_key(|data| data.summary.first);
        }
        let replaces = parent.is_some() && !removed.is_empty();
        if !added.is_empty() || replaces {
            let spec = base.default_partition_spec().as_ref().clone();
            let output = draft.output(format!("{unique}-m0.avro"))?;
            let mut writer =
                ManifestWriterBuilder::new(output, Some(snapshot_id), schema.clone(), spec).build_v2_data();
            for file in &added {
                writer.add_file(describe(table, file, draft.folder)?, sequence_number)?;
            }
            let small = manifests.iter().take_while(|manifest| is_small(manifest)).count();
            if replaces || small >= SMALL_MANIFESTS_MAX {
                self.merge_manifests(draft, &mut manifests, &mut writer)?;
            }
            manifests.insert(0, writer.write_manifest_file().await?);
        }
        let list_name = format!("snap-{snapshot_id}-{unique}.avro");
        let output = draft.output(list_name.clone())?.writer().await?;
        let mut list = ManifestListWriter::v2(output, snapshot_id, parent_id, sequence_number);
        list.add_manifests(manifests.into_iter())?;
        list.close().await?;
        Ok(Snapshot::builder()
            .with_snapshot_id(snapshot_id)
            .with_parent_snapshot_id(parent_id)
            .with_sequence_number(sequence_number)
            .with_timestamp_ms(
                (self.time.0 / 1000).max(base.last_updated_ms()) + sequence_number - base.last_sequence_number() - 1,
            )
            .with_manifest_list(draft.url(&list_name))
            .with_summary(summary(parent, change, &added, commit))
            .with_schema_id(schema.schema_id())
            .build())
    }

    /// Made from JSON, because the crate's builder would renumber the fields.
    fn empty_metadata(&self, folder: &Folder) -> Result<TableMetadata> {
        let schema = schema_of(self.table)?;
        let metadata = json!({
            "format-version": 2,
            "table-uuid": Uuid::new_v4(),
            "location": folder.url(&location(self.table)),
            "last-sequence-number": 0,
            "last-updated-ms": self.time.0 / 1000,
            "last-column-id": schema.highest_field_id(),
            "current-schema-id": schema.schema_id(),
            "schemas": [schema],
            "default-spec-id": 0,
            "partition-specs": [{"spec-id": 0, "fields": []}],
            "last-partition-id": 999,
            "properties": {"write.metadata.previous-versions-max": "5"},
            "default-sort-order-id": 0,
            "sort-orders": [{"order-id": 0, "fields": []}],
        });
        Ok(serde_json::from_str(&metadata.to_string())?)
    }
}

/// Makes a definition's columns the current schema, under the id that they have had before, if any.
fn with_schema(metadata: TableMetadata, table: &Table) -> Result<TableMetadata> {
    let schema = schema_of(table)?;
    if metadata.current_schema().as_struct() == schema.as_struct() {
        return Ok(metadata);
    }
    Ok(TableMetadataBuilder::new_from_metadata(metadata, None).add_current_schema(schema)?.build()?.metadata)
}

fn summary(parent: Option<&Snapshot>, change: FileChange, added: &[Arc<DataFile>], commit: CommitId) -> spec::Summary {
    let mut properties = HashMap::from([(COMMIT_PROPERTY.to_owned(), commit.to_string())]);
    let removed = if parent.is_some() { change.removed() } else { &[] };
    type Measure = fn(&DataFile) -> u64;
    let parts: [(_, _, Measure); 3] = [
        ("data-files", "deleted", |_| 1),
        ("records", "deleted", |data| data.summary.rows),
        ("files-size", "removed", |data| data.summary.bytes),
    ];
    for (name, gone, part) in parts {
        let [added, removed] = [added, removed].map(|files| files.iter().map(|data| part(data)).sum::<u64>());
        let total = (parent.map_or(0, |parent| total(parent, name)) + added).saturating_sub(removed);
        let counts = [("total", total), ("added", added), (gone, removed)]
            .into_iter()
            .filter(|(what, count)| *what == "total" || *count > 0);
        properties.extend(counts.map(|(what, count)| (format!("{what}-{name}"), count.to_string())));
    }
    properties.extend(
        ["delete-files", "position-deletes", "equality-deletes"].map(|name| (format!("total-{name}"), "0".to_owned())),
    );
    let operation = match change {
        FileChange::Compact { .. } => Operation::Replace,
        FileChange::Delete { added: [], .. } => Operation::Delete,
        FileChange::Delete { .. } | FileChange::StartOver { .. } => Operation::Overwrite,
        FileChange::None | FileChange::Append(_) => Operation::Append,
    };
    spec::Summary { operation, additional_properties: properties }
}
