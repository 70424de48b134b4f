//! Writes the manifest, manifest list and metadata file of one Iceberg v2 snapshot.
//!
//! The `iceberg` crate does not sync what it writes, so it writes to memory and we store the bytes.

use std::collections::HashMap;
use std::sync::Arc;

use iceberg::io::FileIO;
use iceberg::spec::{
    self, DataContentType, DataFileBuilder, DataFileFormat, Datum, FormatVersion, ListType, MAIN_BRANCH, ManifestFile,
    ManifestList, ManifestListWriter, ManifestWriterBuilder, MapType, NestedField, NestedFieldRef, Operation,
    PrimitiveType, Snapshot, StructType, TableMetadata, TableMetadataBuilder, Type,
};
use serde_json::json;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use super::DataFile;
use super::data_file::{Bound, ColumnSummary};
use crate::folder::{Folder, StoredFile};
use crate::{Column, ColumnType, CommitId, Error, Result, Table, Timestamp};

const COMMIT_PROPERTY: &str = "asofdb.commit";

pub(super) struct NewSnapshot<'a> {
    pub table: &'a Table,
    /// The table's folder, under the warehouse.
    pub location: &'a str,
    pub previous_metadata: Option<&'a str>,
    pub files: &'a [DataFile],
    pub commit: CommitId,
    pub time: Timestamp,
}

impl NewSnapshot<'_> {
    /// Returns the new metadata file's path, and every file written, once they are durable.
    pub(super) async fn write(&self, folder: &Arc<Folder>) -> Result<(String, Vec<Arc<StoredFile>>)> {
        let base = match self.previous_metadata {
            Some(path) => serde_json::from_slice(&read(folder, path).await?)?,
            None => self.empty_metadata(folder)?,
        };
        let metadata_folder = format!("{}/metadata", self.location);
        let url = |name: &str| folder.url(&format!("{metadata_folder}/{name}"));
        let unique = Uuid::new_v4();
        let snapshot_id = (unique.as_u64_pair().1 >> 1) as i64;
        let sequence_number = base.last_sequence_number() + 1;
        let memory = FileIO::new_with_memory();
        let mut outputs = Vec::new();

        let mut manifests = Vec::new();
        if !self.files.is_empty() {
            let name = format!("{unique}-m0.avro");
            let (schema, spec) = (base.current_schema().clone(), base.default_partition_spec().as_ref().clone());
            let mut writer =
                ManifestWriterBuilder::new(memory.new_output(url(&name))?, Some(snapshot_id), schema, spec)
                    .build_v2_data();
            for file in self.files {
                writer.add_file(self.describe(file, folder)?, sequence_number)?;
            }
            manifests.push(writer.write_manifest_file().await?);
            outputs.push((memory.new_input(url(&name))?.read().await?, name));
        }
        manifests.extend(earlier_manifests(&base, folder, &metadata_folder).await?);

        let list_name = format!("snap-{snapshot_id}-{unique}.avro");
        let output = memory.new_output(url(&list_name))?.writer().await?;
        let mut list = ManifestListWriter::v2(output, snapshot_id, base.current_snapshot_id(), sequence_number);
        list.add_manifests(manifests.into_iter())?;
        list.close().await?;

        let snapshot = Snapshot::builder()
            .with_snapshot_id(snapshot_id)
            .with_parent_snapshot_id(base.current_snapshot_id())
            .with_sequence_number(sequence_number)
            .with_timestamp_ms((self.time.0 / 1000).max(base.last_updated_ms()))
            .with_manifest_list(url(&list_name))
            .with_summary(self.summary(&base))
            .with_schema_id(base.current_schema_id())
            .build();
        outputs.push((memory.new_input(url(&list_name))?.read().await?, list_name));
        let metadata =
            TableMetadataBuilder::new_from_metadata(base, self.previous_metadata.map(|path| folder.url(path)))
                .set_location(folder.url(self.location))
                .set_branch_snapshot(snapshot, MAIN_BRANCH)?
                .build()?;
        let name = format!("{sequence_number:05}-{unique}.metadata.json");
        let path = format!("{metadata_folder}/{name}");
        outputs.push((serde_json::to_vec(&metadata.metadata)?.into(), name));

        let folder = folder.clone();
        let store = move |(bytes, name): (bytes::Bytes, String)| {
            let file = folder.new_file(&metadata_folder, &name)?;
            file.write(&bytes).map(|()| file)
        };
        Ok((path, spawn_blocking(move || outputs.into_iter().map(store).collect::<Result<_>>()).await??))
    }

    /// Made from JSON, because the crate's builder would renumber the fields.
    fn empty_metadata(&self, folder: &Folder) -> Result<TableMetadata> {
        let schema = spec::Schema::builder().with_fields(self.table.columns.iter().map(field)).build()?;
        let metadata = json!({
            "format-version": 2,
            "table-uuid": Uuid::new_v4(),
            "location": folder.url(self.location),
            "last-sequence-number": 0,
            "last-updated-ms": self.time.0 / 1000,
            "last-column-id": schema.highest_field_id(),
            "current-schema-id": schema.schema_id(),
            "schemas": [schema],
            "default-spec-id": 0,
            "partition-specs": [{"spec-id": 0, "fields": []}],
            "last-partition-id": 999,
            "default-sort-order-id": 0,
            "sort-orders": [{"order-id": 0, "fields": []}],
        });
        Ok(serde_json::from_str(&metadata.to_string())?)
    }

    fn summary(&self, base: &TableMetadata) -> spec::Summary {
        let total = |part: fn(&DataFile) -> u64| self.files.iter().map(part).sum::<u64>();
        let mut properties = HashMap::from([(COMMIT_PROPERTY.to_owned(), self.commit.to_string())]);
        for (name, added) in [
            ("data-files", total(|_| 1)),
            ("records", total(|file| file.summary.rows)),
            ("files-size", total(|file| file.summary.bytes)),
            ("delete-files", 0),
            ("position-deletes", 0),
            ("equality-deletes", 0),
        ] {
            let key = format!("total-{name}");
            let before =
                base.current_snapshot().and_then(|snapshot| snapshot.summary().additional_properties.get(&key));
            let before: u64 = before.and_then(|count| count.parse().ok()).unwrap_or(0);
            properties.insert(key, (before + added).to_string());
            if added > 0 {
                properties.insert(format!("added-{name}"), added.to_string());
            }
        }
        spec::Summary { operation: Operation::Append, additional_properties: properties }
    }

    fn describe(&self, file: &DataFile, folder: &Folder) -> Result<spec::DataFile> {
        let summary = &file.summary;
        let known = || self.table.columns.iter().filter_map(|column| Some((column, summary.columns.get(&column.id)?)));
        let bounds = |side: fn(&ColumnSummary) -> Option<&Bound>| -> HashMap<i32, Datum> {
            known().filter_map(|(column, known)| Some((column.id.0, datum(side(known)?, &column.kind)?))).collect()
        };
        DataFileBuilder::default()
            .content(DataContentType::Data)
            .file_path(folder.url(&file.file.relative))
            .file_format(DataFileFormat::Parquet)
            .record_count(summary.rows)
            .file_size_in_bytes(summary.bytes)
            .value_counts(known().map(|(column, _)| (column.id.0, summary.rows)).collect())
            .null_value_counts(known().filter_map(|(column, known)| Some((column.id.0, known.nulls?))).collect())
            .lower_bounds(bounds(|known| known.lower.as_ref()))
            .upper_bounds(bounds(|known| known.upper.as_ref()))
            .build()
            .map_err(|cause| Error::internal(format!("Iceberg metadata: {cause}")))
    }
}

async fn read(folder: &Folder, relative: &str) -> Result<Vec<u8>> {
    let path = folder.warehouse().join(relative);
    tokio::fs::read(&path).await.map_err(|cause| Error::file(&path, cause))
}

async fn earlier_manifests(base: &TableMetadata, folder: &Folder, metadata_folder: &str) -> Result<Vec<ManifestFile>> {
    let Some(snapshot) = base.current_snapshot() else {
        return Ok(Vec::new());
    };
    // By its name alone, so that publishing goes on in a data folder that was moved.
    let name = snapshot.manifest_list().rsplit('/').next().unwrap_or_default();
    let bytes = read(folder, &format!("{metadata_folder}/{name}")).await?;
    Ok(ManifestList::parse_with_version(&bytes, FormatVersion::V2)?.consume_entries().into_iter().collect())
}

fn field(column: &Column) -> NestedFieldRef {
    Arc::new(match column.nullable {
        true => NestedField::optional(column.id.0, &column.name, iceberg_type(&column.kind)),
        false => NestedField::required(column.id.0, &column.name, iceberg_type(&column.kind)),
    })
}

fn iceberg_type(kind: &ColumnType) -> Type {
    Type::Primitive(match kind {
        ColumnType::Boolean => PrimitiveType::Boolean,
        ColumnType::Int => PrimitiveType::Int,
        ColumnType::BigInt => PrimitiveType::Long,
        ColumnType::Real => PrimitiveType::Float,
        ColumnType::Double => PrimitiveType::Double,
        ColumnType::Decimal { precision, scale } => {
            PrimitiveType::Decimal { precision: u32::from(*precision), scale: u32::from(scale.unsigned_abs()) }
        }
        ColumnType::Date => PrimitiveType::Date,
        ColumnType::Time => PrimitiveType::Time,
        ColumnType::Timestamp => PrimitiveType::Timestamp,
        ColumnType::TimestampTz => PrimitiveType::Timestamptz,
        ColumnType::Varchar => PrimitiveType::String,
        ColumnType::Binary => PrimitiveType::Binary,
        ColumnType::List(element) => return Type::List(ListType::new(field(element))),
        ColumnType::Struct(fields) => return Type::Struct(StructType::new(fields.iter().map(field).collect())),
        ColumnType::Map { key, value } => return Type::Map(MapType::new(field(key), field(value))),
    })
}

/// By way of the specification's binary form for single values.
fn datum(bound: &Bound, kind: &ColumnType) -> Option<Datum> {
    let bytes = match (bound, kind) {
        (Bound::Int(value), ColumnType::Int | ColumnType::Date) => i32::try_from(*value).ok()?.to_le_bytes().to_vec(),
        (Bound::Int(value), _) => value.to_le_bytes().to_vec(),
        (Bound::Decimal(value), _) => value.parse::<i128>().ok()?.to_be_bytes().to_vec(),
        (Bound::Text(value), _) => value.as_bytes().to_vec(),
    };
    Datum::try_from_bytes(&bytes, iceberg_type(kind).as_primitive_type()?.clone()).ok()
}
