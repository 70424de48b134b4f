//! A register's definition and files as the actions of Delta's protocol, and those as a checkpoint.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use arrow::json::{ArrayWriter, ReaderBuilder};
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde_json::{Map, Value, json};

use crate::model::column::{COMMIT, Column, ColumnType};
use crate::model::delta_features::{DeltaFeature, Exposure, types_of};
use crate::model::table::Table;
use crate::register::data_file::DataFile;
use crate::register::iceberg::files::file_name;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// The lowest versions that have the features.
pub(super) fn protocol(exposure: &Exposure) -> Value {
    let names: Vec<&str> = exposure.used.iter().map(|feature| feature.name()).collect();
    match Vec::from_iter(&exposure.used)[..] {
        [] => json!({"minReaderVersion": 1, "minWriterVersion": 2}),
        [DeltaFeature::ColumnMapping] => json!({"minReaderVersion": 2, "minWriterVersion": 5}),
        _ => json!({
            "minReaderVersion": 3, "minWriterVersion": 7,
            "readerFeatures": names, "writerFeatures": ([&["appendOnly", "invariants"], &names[..]].concat()),
        }),
    }
}

/// Whether a log with protocol `old` can go on with `new`. Delta lets a log gain features, but not lose any.
pub(super) fn can_become(old: &Value, new: &Value) -> bool {
    let features = |protocol: &Value| match protocol["minReaderVersion"].as_i64() {
        Some(2) => vec![DeltaFeature::ColumnMapping.name().into()],
        _ => protocol["readerFeatures"].as_array().cloned().unwrap_or_default(),
    };
    features(old).iter().all(|feature| features(new).contains(feature))
}

/// `definitions` are all of the register's, up to the one to describe.
pub(super) fn metadata(definitions: &[Arc<Table>], exposure: &Exposure, (id, created): (Value, Value)) -> Value {
    let describer = Describer { definitions, is_mapped: exposure.used.contains(&DeltaFeature::ColumnMapping) };
    let mut configuration = Map::new();
    // Without this, deltalake takes a column with no statistics for one with no values, and skips its file.
    configuration.insert("delta.dataSkippingStatsColumns".into(), COMMIT.into());
    if describer.is_mapped {
        let ids = definitions.iter().flat_map(|table| &table.columns).flat_map(Column::family).map(|field| field.id.0);
        configuration.insert("delta.columnMapping.mode".into(), "name".into());
        configuration.insert("delta.columnMapping.maxColumnId".into(), ids.max().unwrap_or(0).to_string().into());
    }
    if exposure.used.contains(&DeltaFeature::TypeWidening) {
        configuration.insert("delta.enableTypeWidening".into(), "true".into());
    }
    json!({
        "id": id, "createdTime": created, "format": {"provider": "parquet", "options": {}}, "partitionColumns": [],
        "schemaString": describer.fields(definitions.last().map_or(&[], |table| &table.columns)).to_string(),
        "configuration": configuration,
    })
}

struct Describer<'a> {
    definitions: &'a [Arc<Table>],
    is_mapped: bool,
}

impl Describer<'_> {
    fn fields(&self, columns: &[Column]) -> Value {
        let field = |column: &Column| {
            let (mut metadata, changes) = (Map::new(), self.type_changes(column, &[]));
            if self.is_mapped {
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
            _ => types_of(column, self.definitions).windows(2).map(change).collect(),
        }
    }

    fn kind(&self, kind: &ColumnType) -> Value {
        match kind {
            ColumnType::Boolean => "boolean".into(),
            ColumnType::Int => "integer".into(),
            // TIME never gets here, since a register with such a column has no Delta log.
            ColumnType::BigInt | ColumnType::Time => "long".into(),
            ColumnType::Real => "float".into(),
            ColumnType::Double => "double".into(),
            ColumnType::Decimal { precision, scale } => format!("decimal({precision},{scale})").into(),
            ColumnType::Date => "date".into(),
            ColumnType::Timestamp => "timestamp_ntz".into(),
            ColumnType::TimestampTz => "timestamp".into(),
            ColumnType::Varchar | ColumnType::Json | ColumnType::Uuid => "string".into(),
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

pub(super) fn path_of(data: &DataFile) -> String {
    format!("data/{}", file_name(&data.file.relative))
}

/// The statistics have no value of a user's, so that an erasure has none to remove from the log.
pub(super) fn add(data: &DataFile, millis: i64, changes_rows: bool) -> Value {
    let summary = &data.summary;
    let statistics = json!({
        "numRecords": summary.rows, "nullCount": {COMMIT: 0},
        "minValues": {COMMIT: summary.first.commit}, "maxValues": {COMMIT: summary.last.commit},
    });
    json!({
        "path": path_of(data), "partitionValues": {}, "size": summary.bytes, "modificationTime": millis,
        "dataChange": changes_rows, "stats": statistics.to_string(),
    })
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
            ]),
        ),
        ("remove", group([("path", Utf8), ("deletionTimestamp", Int64), ("dataChange", Boolean)])),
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
