//! A table's columns and files in Iceberg's terms.

use std::collections::HashMap;
use std::sync::Arc;

use iceberg::spec::{
    self, DataContentType, DataFileBuilder, DataFileFormat, Datum, ListType, MapType, NestedField, NestedFieldRef,
    PrimitiveType, StructType, Type,
};

use crate::disk::Folder;
use crate::model::column::{Column, ColumnType};
use crate::model::error::{Error, Result};
use crate::model::published::{Description, avoid_names};
use crate::register::data_file::{Bound, ColumnSummary, DataFile};

/// Java's readers refuse a table with a column of one of these names.
const METADATA_COLUMNS: [&str; 7] =
    ["_file", "_pos", "_deleted", "_spec_id", "_partition", "_row_id", "_last_updated_sequence_number"];

pub(super) fn schema_of(description: &Description, id: i32) -> Result<spec::Schema> {
    let mut columns = description.columns.clone();
    avoid_names(&mut columns, &METADATA_COLUMNS);
    let commented = |column: &Column| {
        let doc = description.column_comments.get(&column.id).cloned();
        Arc::new(NestedField { doc, ..Arc::unwrap_or_clone(field(column)) })
    };
    Ok(spec::Schema::builder().with_schema_id(id).with_fields(columns.iter().map(commented)).build()?)
}

pub(crate) fn describe_file(table: &Description, file: &DataFile, folder: &Folder) -> Result<spec::DataFile> {
    let summary = &file.summary;
    let known = || table.columns.iter().filter_map(|column| Some((column, summary.columns.get(&column.id)?)));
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
        ColumnType::Timestamp => PrimitiveType::Timestamp,
        ColumnType::TimestampTz => PrimitiveType::Timestamptz,
        ColumnType::Varchar | ColumnType::Json | ColumnType::Uuid | ColumnType::Time => PrimitiveType::String,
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
        (Bound::Int(_), ColumnType::Varchar) => return None,
        (Bound::Int(value), _) => value.to_le_bytes().to_vec(),
        (Bound::Decimal(value), _) => value.parse::<i128>().ok()?.to_be_bytes().to_vec(),
        (Bound::Text(value), _) => value.as_bytes().to_vec(),
    };
    Datum::try_from_bytes(&bytes, iceberg_type(kind).as_primitive_type()?.clone()).ok()
}
