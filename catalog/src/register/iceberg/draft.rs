//! The next version of a table's Iceberg metadata, and the files that are written for it.
//!
//! The `iceberg` crate does not sync what it writes, so it writes to memory and we store the bytes.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use futures::executor::block_on;
use iceberg::io::FileIO;
use iceberg::spec::{
    self, DataContentType, DataFileBuilder, MAIN_BRANCH, ManifestContentType, ManifestEntryRef, ManifestFile,
    ManifestListWriter, ManifestWriterBuilder, PartitionSpec, SchemaRef,
};
use uuid::Uuid;

use super::document::{Document, LoggedMetadata, LoggedSnapshot, Reference, Snapshot};
use super::files::{read_entries, read_list};
use super::schema::schema_of;
use crate::disk::Folder;
use crate::disk::file::{StoredFile, make_durable};
use crate::model::clock::Timestamp;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;
use crate::model::published::Description;
use crate::model::table::COMMIT_PROPERTY;

const EARLIER_VERSIONS: usize = 5;
/// Before Iceberg 1.10, Spark's vectorised reader fails on `DELTA_BINARY_PACKED`. A session's own setting overrides this.
const NOT_VECTORISED: (&str, &str) = ("read.parquet.vectorization.enabled", "false");

pub(crate) struct Draft<'a> {
    folder: &'a Folder,
    location: String,
    pub document: Document,
    /// The number that begins the metadata file's name.
    version: u64,
    millis: i64,
    pub written: Vec<Arc<StoredFile>>,
}

/// A file that an earlier snapshot added, with that snapshot's id, and its data and file sequence numbers.
pub(crate) struct Earlier {
    pub file: spec::DataFile,
    pub snapshot_id: i64,
    sequence_numbers: (i64, i64),
}

/// A snapshot that is yet to be written.
pub(crate) struct NewSnapshot {
    pub id: i64,
    pub sequence_number: i64,
    pub millis: i64,
    pub parent: Option<Snapshot>,
    pub schema: SchemaRef,
    pub operation: &'static str,
    pub commit: CommitId,
    pub added: Vec<spec::DataFile>,
    pub removed: Vec<Earlier>,
    /// The files that it keeps and lists again.
    pub kept: Vec<Earlier>,
    /// The manifests that it keeps as they are.
    pub manifests: Vec<ManifestFile>,
}

impl NewSnapshot {
    /// One that was never the present. Some readers take the highest sequence number or time for that, so it lies before.
    pub(crate) fn aside(id: i64, before: &Snapshot, schema: SchemaRef, commit: CommitId) -> Self {
        let (added, removed, kept, manifests) = Default::default();
        let (millis, operation) = (before.timestamp_ms - 1, "append");
        Self {
            id,
            sequence_number: 0,
            millis,
            parent: None,
            schema,
            operation,
            commit,
            added,
            removed,
            kept,
            manifests,
        }
    }

    fn summary(&self) -> BTreeMap<String, String> {
        let mut summary = BTreeMap::from([
            ("operation".to_owned(), self.operation.to_owned()),
            (COMMIT_PROPERTY.to_owned(), self.commit.to_string()),
            ("total-equality-deletes".to_owned(), "0".to_owned()),
        ]);
        type Measure = fn(&spec::DataFile) -> u64;
        let (data, deletes) = (Some(DataContentType::Data), Some(DataContentType::PositionDeletes));
        let parts: [(_, _, _, Measure); 5] = [
            ("data-files", "deleted", data, |_| 1),
            ("records", "deleted", data, spec::DataFile::record_count),
            ("delete-files", "removed", deletes, |_| 1),
            ("position-deletes", "removed", deletes, spec::DataFile::record_count),
            ("files-size", "removed", None, spec::DataFile::file_size_in_bytes),
        ];
        for (name, gone, content, measure) in parts {
            let part =
                |file: &spec::DataFile| measure(file) * u64::from(content.is_none_or(|own| own == file.content_type()));
            let (added, removed): (u64, u64) =
                (self.added.iter().map(part).sum(), self.removed.iter().map(|earlier| part(&earlier.file)).sum());
            let before = self.parent.as_ref().map_or(0, |parent| parent.count(&format!("total-{name}")));
            let counts = [("total", (before + added).saturating_sub(removed)), ("added", added), (gone, removed)];
            let counts = counts.into_iter().filter(|(what, count)| *what == "total" || *count > 0);
            summary.extend(counts.map(|(what, count)| (format!("{what}-{name}"), count.to_string())));
        }
        summary
    }
}

/// For an entry that no scan filters. Its bounds may be retired values, or of types that have been widened since.
pub(super) fn without_bounds(file: &spec::DataFile) -> Result<spec::DataFile> {
    DataFileBuilder::default()
        .content(file.content_type())
        .file_path(file.file_path().to_owned())
        .file_format(file.file_format())
        .record_count(file.record_count())
        .file_size_in_bytes(file.file_size_in_bytes())
        .build()
        .map_err(|cause| Error::internal(format!("Iceberg metadata: {cause}")))
}

pub(crate) fn new_snapshot_id() -> i64 {
    (Uuid::new_v4().as_u64_pair().1 >> 1) as i64
}

impl<'a> Draft<'a> {
    /// With `starts_over`, it keeps no snapshot. Only such a version can follow one that was written in another place.
    pub(crate) fn open(
        folder: &'a Folder,
        location: String,
        (previous, starts_over): (Option<&str>, bool),
        now: Timestamp,
    ) -> Result<Self> {
        let url = folder.url(&location);
        let mut document =
            previous.map_or_else(|| Document::empty(url.clone()), |path| Document::read(folder, path))?;
        let timestamp_ms = document.last_updated_ms;
        document
            .metadata_log
            .extend(previous.map(|path| LoggedMetadata { metadata_file: folder.url(path), timestamp_ms }));
        let has_moved = std::mem::replace(&mut document.location, url) != document.location;
        if has_moved && !starts_over {
            let message = "Its Iceberg metadata could not be mended after the data folder moved. Restart the server.";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let kept = if has_moved { 0 } else { EARLIER_VERSIONS };
        document.metadata_log.drain(..document.metadata_log.len().saturating_sub(kept));
        if starts_over {
            (document.current_snapshot_id, document.snapshots, document.snapshot_log, document.refs) =
                Default::default();
        }
        let number = |path: &str| path.rsplit('/').next()?.split('-').next()?.parse::<u64>().ok();
        // Readers refuse times that go back, as the clock may.
        let (version, millis) = (previous.and_then(number).unwrap_or(0) + 1, timestamp_ms.max(now.0 / 1000));
        Ok(Self { folder, location, document, version, millis, written: Vec::new() })
    }

    /// A table's schema, under the id that it has had before, if any.
    pub(crate) fn schema(&mut self, description: &Description) -> Result<SchemaRef> {
        let Document { schemas, last_column_id, .. } = &mut self.document;
        let schema = schema_of(description, schemas.iter().map(|known| known.schema_id() + 1).max().unwrap_or(0))?;
        if let Some(known) = schemas.iter().find(|known| known.as_struct() == schema.as_struct()) {
            return Ok(Arc::new(known.clone()));
        }
        *last_column_id = schema.highest_field_id().max(*last_column_id);
        schemas.push(schema.clone());
        Ok(Arc::new(schema))
    }

    /// Makes it the table's present schema and comment.
    pub(crate) fn describe(&mut self, description: &Description) -> Result<SchemaRef> {
        let schema = self.schema(description)?;
        let properties = [Some(NOT_VECTORISED), description.comment.as_deref().map(|text| ("comment", text))];
        self.document.properties =
            properties.into_iter().flatten().map(|(key, text)| (key.into(), text.into())).collect();
        self.document.current_schema_id = schema.schema_id();
        Ok(schema)
    }

    pub(crate) fn manifests(&self, snapshot: &Snapshot) -> Result<Vec<ManifestFile>> {
        read_list(self.folder, &self.find(&snapshot.manifest_list)?)
    }

    pub(crate) fn files(&self, manifest: &ManifestFile) -> Result<Vec<Earlier>> {
        let earlier = |entry: ManifestEntryRef| Earlier {
            file: entry.data_file().clone(),
            snapshot_id: entry.snapshot_id.unwrap_or(manifest.added_snapshot_id),
            sequence_numbers: [entry.sequence_number, entry.file_sequence_number]
                .map(|own| own.unwrap_or(manifest.sequence_number))
                .into(),
        };
        Ok(read_entries(self.folder, &self.find(&manifest.manifest_path)?)?.into_iter().map(earlier).collect())
    }

    /// The path under the warehouse.
    pub(crate) fn find(&self, url: &str) -> Result<String> {
        self.document.find(&self.location, url)
    }

    /// The snapshot to follow the current one. It has no files so far.
    pub(crate) fn next(&self, operation: &'static str, schema: SchemaRef, commit: CommitId) -> NewSnapshot {
        let (parent, sequence_number) = (self.document.current().cloned(), self.document.last_sequence_number + 1);
        let millis = parent.as_ref().map_or(0, |parent| parent.timestamp_ms + 1).max(self.millis);
        // A stream begins with the first snapshot, and passes over any that is no append.
        let operation = if parent.is_some() { operation } else { "append" };
        let (id, (added, removed, kept, manifests)) = (new_snapshot_id(), Default::default());
        NewSnapshot { id, sequence_number, millis, parent, schema, operation, commit, added, removed, kept, manifests }
    }

    fn url(&self, name: &str) -> String {
        format!("{}/metadata/{name}", self.document.location)
    }

    fn store(&mut self, name: &str, bytes: &[u8]) -> Result<String> {
        let file = self.folder.new_file(&format!("{}/metadata", self.location), name)?;
        self.written.push(file.clone());
        file.write_unsynced(bytes).map(|()| file.relative.clone())
    }

    /// Adds a snapshot, and does not make it the present.
    pub(crate) fn add(&mut self, mut new: NewSnapshot) -> Result<Snapshot> {
        let (memory, unique, summary) = (FileIO::new_with_memory(), Uuid::new_v4(), new.summary());
        let mut names = Vec::new();
        for content in [ManifestContentType::Data, ManifestContentType::Deletes] {
            let is_own = |file: &spec::DataFile| {
                (file.content_type() == DataContentType::Data) == (content == ManifestContentType::Data)
            };
            let added: Vec<_> = new.added.extract_if(.., |file| is_own(file)).collect();
            let [removed, kept] = [&mut new.removed, &mut new.kept]
                .map(|files| Vec::from_iter(files.extract_if(.., |earlier| is_own(&earlier.file))));
            if added.len() + removed.len() + kept.len() == 0 {
                continue;
            }
            let name = format!("{unique}-m{}.avro", names.len());
            let (output, spec) = (memory.new_output(self.url(&name))?, PartitionSpec::unpartition_spec());
            let builder = ManifestWriterBuilder::new(output, Some(new.id), new.schema.clone(), spec);
            let mut writer = match content {
                ManifestContentType::Data => builder.build_v2_data(),
                ManifestContentType::Deletes => builder.build_v2_deletes(),
            };
            added.into_iter().try_for_each(|file| writer.add_file(file, new.sequence_number))?;
            for Earlier { file, sequence_numbers: (data, own), .. } in removed {
                writer.add_delete_file(without_bounds(&file)?, data, Some(own))?;
            }
            for Earlier { file, snapshot_id, sequence_numbers: (data, own) } in kept {
                writer.add_existing_file(file, snapshot_id, data, Some(own))?;
            }
            new.manifests.insert(0, block_on(writer.write_manifest_file())?);
            names.push(name);
        }
        let (name, parent) = (format!("snap-{}-{unique}.avro", new.id), new.parent.map(|parent| parent.snapshot_id));
        let output = block_on(memory.new_output(self.url(&name))?.writer())?;
        let mut list = ManifestListWriter::v2(output, new.id, parent, new.sequence_number);
        list.add_manifests(new.manifests.into_iter())?;
        block_on(list.close())?;
        for name in names.iter().chain([&name]) {
            self.store(name, &block_on(memory.new_input(self.url(name))?.read())?)?;
        }
        let snapshot = Snapshot {
            snapshot_id: new.id,
            parent_snapshot_id: parent,
            sequence_number: new.sequence_number,
            timestamp_ms: new.millis,
            manifest_list: self.url(&name),
            summary,
            schema_id: new.schema.schema_id(),
        };
        self.document.snapshots.push(snapshot.clone());
        Ok(snapshot)
    }

    /// Adds a snapshot from `next`, and makes it the present.
    pub(crate) fn advance(&mut self, new: NewSnapshot) -> Result<()> {
        let Snapshot { snapshot_id, sequence_number, timestamp_ms, .. } = self.add(new)?;
        self.document.snapshot_log.push(LoggedSnapshot { snapshot_id, timestamp_ms });
        (self.document.current_snapshot_id, self.document.last_sequence_number) = (Some(snapshot_id), sequence_number);
        self.millis = timestamp_ms;
        Ok(())
    }

    pub(crate) fn expire(&mut self, cutoff: Timestamp) {
        self.document.snapshot_log.drain(..self.document.count_expired(cutoff));
    }

    /// Keeps the snapshots of the log, those of `tags`, and `others`. Gives the new file's path, and all that was written, once that is durable.
    pub(crate) fn finish(
        mut self,
        tags: BTreeMap<String, i64>,
        others: Option<i64>,
    ) -> Result<(String, Vec<Arc<StoredFile>>)> {
        let document = &mut self.document;
        let logged = document.snapshot_log.iter().map(|logged| logged.snapshot_id);
        let kept: HashSet<i64> = logged.chain(tags.values().copied()).chain(others).collect();
        document.snapshots.retain(|snapshot| kept.contains(&snapshot.snapshot_id));
        document.snapshots.sort_by_key(|snapshot| snapshot.sequence_number);
        let main = document.current_snapshot_id.map(|id| (MAIN_BRANCH.to_owned(), id, "branch"));
        let refs = tags.into_iter().map(|(name, id)| (name, id, "tag")).chain(main);
        document.refs =
            refs.map(|(name, snapshot_id, kind)| (name, Reference { snapshot_id, kind: kind.into() })).collect();
        document.last_updated_ms = self.millis;
        let (name, text) =
            (format!("{:05}-{}.metadata.json", self.version, Uuid::new_v4()), serde_json::to_vec(document)?);
        let path = self.store(&name, &text)?;
        make_durable(&self.written).map(|()| (path, self.written))
    }
}
