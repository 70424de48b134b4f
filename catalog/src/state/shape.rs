//! The columns of a run: the table's own, then three hidden ones.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Fields, Int64Type, Schema, SchemaRef};
use arrow::row::{RowConverter, SortField};

use super::MergeOptions;
use super::keys::Keys;
use crate::{Column, Error, Result, Table, TableKind};

/// - The commit that made the version.
/// - The commit of the key's next version in the same run, or else the run's last commit plus one.
/// - A number that the key keeps for good. A bitmap of these tells a scan which keys a newer
///   run has replaced, so that it never has to compare keys.
pub(super) const HIDDEN_COLUMNS: [&str; 3] = ["_version_since", "_version_until", "_key_slot"];

#[derive(Debug)]
pub(super) struct Shape {
    pub table: Arc<Table>,
    pub options: MergeOptions,
    pub schema: SchemaRef,
    /// The same, in the types that queries see.
    pub query_schema: SchemaRef,
    converter: RowConverter,
}

impl Shape {
    pub(super) fn new(table: Arc<Table>) -> Result<Self> {
        let TableKind::State { key, options, .. } = &table.kind else {
            return Err(Error::internal(format!("{} is not a state table.", table.name)));
        };
        let options = MergeOptions::parse(&table.columns, key, options)?;
        let key_types = options.key.iter().map(|index| SortField::new(table.columns[*index].kind.arrow()));
        let converter = RowConverter::new(key_types.collect())?;
        Ok(Self {
            schema: with_hidden(&table.columns, Column::field),
            query_schema: with_hidden(&table.columns, Column::query_field),
            table,
            options,
            converter,
        })
    }

    /// How many columns are the table's own.
    pub(super) fn width(&self) -> usize {
        self.table.columns.len()
    }

    pub(super) fn since(&self) -> usize {
        self.width()
    }

    pub(super) fn until(&self) -> usize {
        self.width() + 1
    }

    pub(super) fn slot(&self) -> usize {
        self.width() + 2
    }

    pub(super) fn key_columns(&self, columns: &[ArrayRef]) -> Vec<ArrayRef> {
        self.options.key.iter().map(|index| columns[*index].clone()).collect()
    }

    pub(super) fn keys(&self, key_columns: &[ArrayRef]) -> Result<Keys> {
        Ok(Keys::new(self.converter.convert_columns(key_columns)?))
    }
}

pub(super) fn with_hidden(columns: &[Column], field: fn(&Column) -> Field) -> SchemaRef {
    let hidden = HIDDEN_COLUMNS.map(|name| Field::new(name, DataType::Int64, false));
    Arc::new(Schema::new(columns.iter().map(field).chain(hidden).collect::<Fields>()))
}

/// The values of a hidden column.
pub(super) fn numbers(batch: &RecordBatch, column: usize) -> &[i64] {
    batch.column(column).as_primitive::<Int64Type>().values()
}
