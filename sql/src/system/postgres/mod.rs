//! `pg_catalog`: our definitions as PostgreSQL's tools look for them, at the reader's point and within its rights.

pub(crate) mod facts;
mod relations;
mod rows;

use std::sync::{Arc, LazyLock};

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use arrow::json::ReaderBuilder;
use asofdb_catalog::model::column::ColumnType;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::{INFORMATION_SCHEMA, POSTGRES_SCHEMA, TableName};
use serde_json::{Map, Value};

use super::Columns;
use super::listing::Listing;
use crate::semantics::postgres::FROM_ZERO;
use crate::semantics::types::list_of;
use crate::translate::scope::Scope;

/// One entry of `tables.txt`.
pub(super) struct CatalogTable {
    /// With its schema, unless that is `pg_catalog`.
    pub name: &'static str,
    oid: i64,
    pub schema: SchemaRef,
    defaults: Map<String, Value>,
}

static TABLES: LazyLock<Vec<CatalogTable>> = LazyLock::new(|| {
    static TEXT: LazyLock<String> =
        LazyLock::new(|| include_str!("tables.txt").replace("\n  ", " ").replace("\" \"", "\"\\u0020\""));
    TEXT.lines().filter(|line| !line.starts_with('#')).filter_map(CatalogTable::read).collect()
});

impl CatalogTable {
    fn read(line: &'static str) -> Option<Self> {
        let (head, columns) = line.split_once(": ")?;
        let ((name, oid), mut fields, mut defaults) = (head.split_once(' ')?, Vec::new(), Map::new());
        for column in columns.split(' ') {
            let (column, default) = column.split_once('=').unwrap_or((column, "null"));
            let (name, kind) = column.split_once(':').unwrap_or((column, "text"));
            let kind = match kind {
                "text" => DataType::Utf8,
                "bool" => DataType::Boolean,
                "int" => DataType::Int32,
                "oid" => DataType::Int64,
                "real" => DataType::Float64,
                "time" => ColumnType::TimestampTz.arrow(),
                "texts" => list_of(DataType::Utf8),
                "ints" => list_of(DataType::Int32),
                "oids" => list_of(DataType::Int64),
                "vector" => DataType::List(Field::new(FROM_ZERO, DataType::Int32, true).into()),
                _ => return None,
            };
            fields.push(Field::new(name, kind, true));
            defaults.insert(name.to_owned(), serde_json::from_str(default).ok()?);
        }
        Some(Self { name, oid: oid.parse().ok()?, schema: Arc::new(Schema::new(Fields::from(fields))), defaults })
    }
}

/// `information_schema.columns` has PostgreSQL's names of types only for those who came by its protocol.
pub(super) fn table(name: &TableName, is_postgres: bool) -> Result<Option<&'static CatalogTable>> {
    let find = |name: &str| TABLES.iter().find(|table| table.name == name);
    match name.schema.as_str() {
        POSTGRES_SCHEMA => {
            find(&name.table).map(Some).ok_or_else(|| Error::not_found(format!("There is no table {name}.")))
        }
        INFORMATION_SCHEMA if is_postgres => Ok(find(&format!("{INFORMATION_SCHEMA}.{}", name.table))),
        _ => Ok(None),
    }
}

pub(super) async fn columns(table: &'static CatalogTable, listing: Listing, scope: Scope) -> Result<Columns> {
    let (rows, mut text) = (rows::of(table.name, &listing, &scope).await?, Vec::new());
    for row in &rows {
        let mut whole = table.defaults.clone();
        whole.extend(row.as_object().cloned().unwrap_or_default());
        serde_json::to_writer(&mut text, &whole)?;
    }
    let reader = ReaderBuilder::new(table.schema.clone()).with_batch_size(rows.len().max(1)).with_strict_mode(true);
    let batch = reader.build(&text[..])?.next().transpose()?;
    Ok(batch.unwrap_or_else(|| RecordBatch::new_empty(table.schema.clone())).columns().to_vec())
}
