//! A table's definition and files as the actions of Delta's protocol, and those as a checkpoint.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use arrow::json::{ArrayWriter, ReaderBuilder};
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde_json::{Map, Value, json};

use super::{DeltaFile, DeltaTable};
use crate::model::column::{COMMIT, Column, ColumnType};
use crate::model::delta_features::{DeltaFeature, types_of};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// No engine knows this feature, so each refuses to write. `VACUUM` would remove every file that the log does not name.
const ONLY_OWN_WRITES: &str = "asofdbWritesOnly";

/// The lowest reader version that has the features.
pub(super) fn protocol(features: &BTreeSet<DeltaFeature>) -> Value {
    let names: Vec<&str> = features.iter().map(|feature| feature.name()).collect();
    let version = match Vec::from_iter(features)[..] {
        [] => 1,
        [DeltaFeature::ColumnMapping] => 2,
        _ => 3,
    };
    let of_writers = [&["appendOnly", "invariants", ONLY_OWN_WRITES], &names[..]].concat();
    let mut protocol = json!({"minReaderVersion": version, "minWriterVersion": 7, "writerFeatures": of_writers});
    if version == 3 {
        protocol["readerFeatures"] = names.into();
    }
    protocol
}

/// Whether a log with protocol `old` can go on with `new`. Delta lets a log gain features, but not lose any.
pub(super) fn can_become(old: &Value, new: &Value) -> bool {
    let features = |protocol: &Value| match protocol["minReaderVersion"].as_i64() {
        Some(2) => vec![DeltaFeature::ColumnMapping.name().into()],
        _ => protocol["readerFeatures"].as_array().cloned().unwrap_or_default(),
    };
    features(old).iter().all(|feature| features(new).contains(feature))
}

/// `previous` is the log's metadata so far, if it has any.
pub(super) fn metadata(table: &DeltaTable, previous: &Value, millis: i64) -> Value {
    const HIGHEST_ID: &str = "delta.columnMapping.maxColumnId";
    let (columns, mut configuration) = (&table.description.columns, Map::new());
    // Without this, deltalake takes a column with no statistics for one with no values, and skips its file.
    match columns.iter().any(|column| column.name == COMMIT) && !table.earlier.is_empty() {
        true => configuration.insert("delta.dataSkippingStatsColumns".into(), COMMIT.into()),
        false => configuration.insert("delta.dataSkippingNumIndexedCols".into(), "0".into()),
    };
    for feature in &table.features {
        let (key, value) = match feature {
            DeltaFeature::ColumnMapping => ("delta.columnMapping.mode", "name"),
            DeltaFeature::TypeWidening => ("delta.enableTypeWidening", "true"),
            DeltaFeature::DeletionVectors => ("delta.enableDeletionVectors", "true"),
            DeltaFeature::TimestampNtz => continue,
        };
        configuration.insert(key.into(), value.into());
    }
    if table.features.contains(&DeltaFeature::ColumnMapping) {
        let all = table.earlier.iter().flat_map(|table| &table.columns).chain(columns).flat_map(Column::family);
        let known = previous["configuration"][HIGHEST_ID].as_str().and_then(|id| id.parse().ok()).unwrap_or(0);
        configuration.insert(HIGHEST_ID.into(), all.map(|field| field.id.0).fold(known, i32::max).to_string().into());
    }
    let kept = |name: &str, new: Value| previous.get(name).cloned().unwrap_or(new);
    let mut metadata = json!({
        "id": kept("id", uuid::Uuid::new_v4().to_string().into()), "createdTime": kept("createdTime", millis.into()),
        "format": {"provider": "parquet", "options": {}}, "partitionColumns": [],
        "schemaString": table.fields(columns).to_string(), "configuration": configuration,
    });
    table.description.comment.iter().for_each(|text| metadata["description"] = text.as_str().into());
    metadata
}

impl DeltaTable<'_> {
    fn fields(&self, columns: &[Column]) -> Value {
        let field = |column: &Column| {
            let (mut metadata, changes) = (Map::new(), self.type_changes(column, &[]));
            metadata
                .extend(self.description.column_comments.get(&column.id).map(|text| ("comment".into(), json!(text))));
            if self.features.contains(&DeltaFeature::ColumnMapping) {
                metadata.insert("delta.columnMapping.id".into(), column.id.0.into());
                metadata.insert("delta.columnMapping.physicalName".into(), column.stored_name.clone().into());
            }
            if !changes.is_empty() {
                metadata.insert("delta.typeChanges".into(), changes.into());
            }
            json!({"name": column.name, "type": self.kind(&column.kind), "nullable": column.nullable, "metadata": metadata})
        };
        json!({"type": "struct", "fields": columns.iter().map(field).collect::<Value>()})
    }

    /// A column's past changes of type. Delta notes those inside a list or a map on the field around it.
    fn type_changes(&self, column: &Column, path: &[&str]) -> Vec<Value> {
        let inner = |column: &Column, step: &str| self.type_changes(column, &[path, &[step]].concat());
        let change = |pair: &[&ColumnType]| {
            let mut change = json!({"fromType": self.kind(pair[0]), "toType": self.kind(pair[1])});
            if !path.is_empty() {
                change["fieldPath"] = path.join(".").into();
            }
            change
        };
        match &column.kind {
            ColumnType::List(element) => inner(element, "element"),
            ColumnType::Map { key, value } => [inner(key, "key"), inner(value, "value")].concat(),
            _ if !self.features.contains(&DeltaFeature::TypeWidening) => Vec::new(),
            _ => types_of(column, self.earlier).windows(2).map(change).collect(),
        }
    }

    fn kind(&self, kind: &ColumnType) -> Value {
        match kind {
            ColumnType::Boolean => "boolean".into(),
            ColumnType::Int => "integer".into(),
            ColumnType::BigInt => "long".into(),
            ColumnType::Real => "float".into(),
            ColumnType::Double => "double".into(),
            ColumnType::Decimal { precision, scale } => format!("decimal({precision},{scale})").into(),
            ColumnType::Date => "date".into(),
            ColumnType::Timestamp => "timestamp_ntz".into(),
            ColumnType::TimestampTz => "timestamp".into(),
            ColumnType::Varchar | ColumnType::Json | ColumnType::Uuid | ColumnType::Time => "string".into(),
            ColumnType::Binary => "binary".into(),
            ColumnType::List(element) => {
                json!({"type": "array", "elementType": self.kind(&element.kind), "containsNull": element.nullable})
            }
            ColumnType::Struct(fields) => self.fields(fields),
            ColumnType::Map { key, value } => json!({
                "type": "map", "keyType": self.kind(&key.kind), "valueType": self.kind(&value.kind), "valueContainsNull": value.nullable,
            }),
        }
    }
}

pub(super) fn add(file: &DeltaFile, location: &str, millis: i64, changes_rows: bool) -> Value {
    let path = file.relative.strip_prefix(location).unwrap_or(&file.relative).trim_start_matches('/');
    let mut add = json!({
        "path": path, "partitionValues": {}, "size": file.bytes, "modificationTime": millis,
        "dataChange": changes_rows, "stats": file.statistics.to_string(),
    });
    file.vector.iter().for_each(|vector| add["deletionVector"] = vector.clone());
    add
}

pub(super) fn remove(add: &Value, millis: i64, changes_rows: bool) -> Value {
    let mut remove = json!({"path": add["path"], "deletionTimestamp": millis, "dataChange": changes_rows});
    add.get("deletionVector").into_iter().for_each(|vector| remove["deletionVector"] = vector.clone());
    remove
}

/// What tells the file of an `add` or a `remove` from others: its path, and that of its deletion vector.
pub(super) fn identity(action: &Value) -> [String; 2] {
    [&action["path"], &action["deletionVector"]["pathOrInlineDv"]].map(|path| path.as_str().unwrap_or_default().into())
}

fn checkpoint_schema() -> Schema {
    use DataType::{Boolean, Int32, Int64, Utf8};
    fn group<const N: usize>(fields: [(&str, DataType); N]) -> Fields {
        fields.into_iter().map(|(name, kind)| Field::new(name, kind, true)).collect()
    }
    let entry = Fields::from(vec![Field::new("key", Utf8, false), Field::new("value", Utf8, true)]);
    let map = || DataType::Map(Arc::new(Field::new("key_value", DataType::Struct(entry.clone()), false)), false);
    let list = || DataType::List(Arc::new(Field::new("element", Utf8, true)));
    let format = DataType::Struct(group([("provider", Utf8), ("options", map())]));
    let vector = DataType::Struct(group([
        ("storageType", Utf8),
        ("pathOrInlineDv", Utf8),
        ("offset", Int32),
        ("sizeInBytes", Int32),
        ("cardinality", Int64),
    ]));
    let actions = [
        (
            "protocol",
            group([
                ("minReaderVersion", Int32),
                ("minWriterVersion", Int32),
                ("readerFeatures", list()),
                ("writerFeatures", list()),
            ]),
        ),
        (
            "metaData",
            group([
                ("id", Utf8),
                ("name", Utf8),
                ("description", Utf8),
                ("format", format),
                ("schemaString", Utf8),
                ("partitionColumns", list()),
                ("configuration", map()),
                ("createdTime", Int64),
            ]),
        ),
        (
            "add",
            group([
                ("path", Utf8),
                ("partitionValues", map()),
                ("size", Int64),
                ("modificationTime", Int64),
                ("dataChange", Boolean),
                ("stats", Utf8),
                ("deletionVector", vector.clone()),
            ]),
        ),
        (
            "remove",
            group([("path", Utf8), ("deletionTimestamp", Int64), ("dataChange", Boolean), ("deletionVector", vector)]),
        ),
        ("txn", group([("appId", Utf8), ("version", Int64), ("lastUpdated", Int64)])),
    ];
    Schema::new(group(actions.map(|(name, fields)| (name, DataType::Struct(fields)))))
}

pub(super) fn to_checkpoint(actions: &[Value]) -> Outcome<Vec<u8>> {
    let (schema, text) = (Arc::new(checkpoint_schema()), to_lines(actions));
    let mut writer = ArrowWriter::try_new(Vec::new(), schema.clone(), None)?;
    for batch in ReaderBuilder::new(schema).build(text.as_bytes())? {
        writer.write(&batch?)?;
    }
    Ok(writer.into_inner()?)
}

pub(super) fn of_checkpoint(bytes: Vec<u8>) -> Outcome<Vec<Value>> {
    let mut writer = ArrayWriter::new(Vec::new());
    for batch in ParquetRecordBatchReader::try_new(Bytes::from(bytes), 1024)? {
        writer.write(&batch?)?;
    }
    writer.finish()?;
    Ok(serde_json::from_slice(&writer.into_inner())?)
}

pub(super) fn to_lines(actions: &[Value]) -> String {
    actions.iter().map(|action| format!("{action}\n")).collect()
}

pub(super) fn of_lines(bytes: Vec<u8>) -> Outcome<Vec<Value>> {
    Ok(serde_json::Deserializer::from_slice(&bytes).into_iter().collect::<Result<_, _>>()?)
}
