//! The columns of a run: the table's own, any that removal needs, and three hidden ones.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Fields, Int64Type, Schema, SchemaRef};

use super::keys::Keys;
use super::sorted::SortKey;
use crate::definitions::merge_options::{KIND_COLUMN, MergeOptions, ROW_KIND_OPTION};
use crate::definitions::reserved_columns::{HIDDEN_COLUMNS, HIDDEN_PREFIX};
use crate::model::column::{Column, ColumnType};
use crate::model::error::{Error, Result};
use crate::model::ids::{FieldId, HistoryId};
use crate::model::table::{Table, TableKind};
use crate::model::value_bytes::encoded;

/// The columns, key and merge rules of one history.
#[derive(Debug)]
pub(crate) struct Shape {
    pub table: Arc<Table>,
    pub history: HistoryId,
    pub options: MergeOptions,
    /// The table's columns. If it has row kinds, then also the value of each `sequence.field`
    /// column when the row was last removed, and `present`.
    pub columns: Vec<Column>,
    /// The column that is true, or NULL in a version that has no row.
    pub present: Option<usize>,
    pub schema: SchemaRef,
    /// The same, in the types that queries see.
    pub query_schema: SchemaRef,
    pub key: SortKey,
}

impl Shape {
    pub(crate) fn new(table: Arc<Table>) -> Result<Self> {
        let TableKind::State { key, options, history, .. } = &table.kind else {
            return Err(Error::internal(format!("{} is not a state table.", table.name)));
        };
        let mut options = options.clone();
        options.extend(table.materialized().map(|_| (ROW_KIND_OPTION.to_owned(), KIND_COLUMN.to_owned())));
        let options = MergeOptions::parse(&table.columns, key, &options)?;

        let mut columns = table.columns.clone();
        let mut add = |name: String, kind: &ColumnType| {
            // Counted down, to stay clear of the table's own ids.
            let (id, name) = (FieldId(i32::MAX - columns.len() as i32), format!("{HIDDEN_PREFIX}{name}"));
            columns.push(Column { id, stored_name: name.clone(), name, kind: kind.clone(), nullable: true });
            columns.len() - 1
        };
        let present = options.kind_column.map(|_| {
            for source in options.sequences.iter().flatten().filter(|_| !options.has_groups) {
                add(format!("floor_{source}"), &table.columns[*source].kind);
            }
            add("present".to_owned(), &ColumnType::Boolean)
        });
        let (schema, query_schema) = (with_hidden(&columns, Column::field), with_hidden(&columns, Column::query_field));
        let key = SortKey::new(&schema, options.key.clone())?;
        Ok(Self { history: *history, table, options, columns, present, schema, query_schema, key })
    }

    /// How many columns come before the hidden three.
    pub(crate) fn width(&self) -> usize {
        self.columns.len()
    }

    /// The columns that get their values by merging: all but the key and `present`.
    pub(crate) fn merged_columns(&self) -> Vec<usize> {
        (0..self.present.unwrap_or(self.width())).filter(|column| !self.options.key.contains(column)).collect()
    }

    /// The column of the records that a merged column takes its values from.
    pub(crate) fn source_of(&self, column: usize) -> usize {
        column.checked_sub(self.table.columns.len()).map_or(column, |floor| self.options.sequences[0][floor])
    }

    pub(crate) fn since(&self) -> usize {
        self.width()
    }

    pub(crate) fn until(&self) -> usize {
        self.width() + 1
    }

    pub(crate) fn slot(&self) -> usize {
        self.width() + 2
    }

    pub(crate) fn all_columns(&self) -> Vec<usize> {
        (0..=self.slot()).collect()
    }

    pub(crate) fn keys(&self, key_columns: &[ArrayRef]) -> Result<Keys> {
        self.key.keys(key_columns)
    }
}

pub(crate) fn with_hidden(columns: &[Column], field: fn(&Column) -> Field) -> SchemaRef {
    let hidden = HIDDEN_COLUMNS.map(|name| Field::new(name, DataType::Int64, false));
    Arc::new(Schema::new(columns.iter().map(field).chain(hidden).collect::<Fields>()))
}

/// The values of a hidden column.
pub(crate) fn numbers(batch: &RecordBatch, column: usize) -> &[i64] {
    batch.column(column).as_primitive::<Int64Type>().values()
}

/// A hash of one row of a table's key columns.
pub(crate) fn key_hash(table: &Table, keys: &[ArrayRef], row: usize) -> u64 {
    let mut hasher = blake3::Hasher::new();
    for (column, values) in table.key_columns().zip(keys) {
        // A column's id differs from one definition to the next.
        hasher.update(&encoded(&Column { id: FieldId(0), ..column.clone() }, values, row));
    }
    u64::from_le_bytes(hasher.finalize().as_bytes().first_chunk().copied().unwrap_or_default())
}
