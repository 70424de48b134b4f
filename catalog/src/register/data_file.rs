//! What is known of a register's Parquet file without opening it.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{Fields, Schema, SchemaRef};
use arrow::error::ArrowError;
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, ScalarValue};
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use parquet::arrow::parquet_to_arrow_schema;
use parquet::file::metadata::ParquetMetaData;
use serde::{Deserialize, Serialize};

use crate::disk::file::StoredFile;
use crate::model::clock::Timestamp;
use crate::model::column::{Column, ColumnType, UTC};
use crate::model::error::Result;
use crate::model::ids::{FieldId, Position};
use crate::model::published::need_stand_ins;
use crate::model::table::Table;

pub(super) const ROW_GROUP_ROWS: usize = 128 * 1024;

/// One of a register's Parquet files, staged or published, or one of exposed state.
#[derive(Debug)]
pub(crate) struct DataFile {
    pub file: Arc<StoredFile>,
    pub summary: Summary,
}

/// A file's size, the events that it spans, and the bounds of its columns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Summary {
    /// The definition that it was written under, which all its rows share.
    pub revision: u32,
    pub rows: u64,
    pub bytes: u64,
    pub first: Position,
    pub last: Position,
    /// The commit time of a staged file, and `None` for a published one. A staged file was written before its commit
    /// had a number, so it lacks the columns `_commit` and `_recorded_at`.
    pub staged_at: Option<Timestamp>,
    pub columns: BTreeMap<FieldId, ColumnSummary>,
    /// The columns that it has besides those of its revision, with values that were converted to a later type.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub converted: Vec<Column>,
    /// Whether it has columns in their stand-in types. Format 1 wrote none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_stand_ins: bool,
}

/// The count of NULLs and the bounds of one column in one file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ColumnSummary {
    pub nulls: Option<u64>,
    pub lower: Option<Bound>,
    pub upper: Option<Bound>,
    /// False if a bound was shortened. It is then wider than any value, never narrower.
    pub exact: bool,
}

/// A column's least or greatest value, as the catalog stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub(crate) enum Bound {
    /// Whole numbers, dates and times.
    Int(i64),
    /// Unscaled, and as text because it has 128 bits.
    Decimal(String),
    Text(String),
}

/// The columns of a staged file: the user's, and `_seq`.
pub(super) fn staged_columns(table: &Table) -> Vec<Column> {
    let seq = table.columns.get(table.user_columns().len() + 1);
    table.user_columns().iter().chain(seq).cloned().collect()
}

pub(crate) fn stored_schema(columns: &[Column]) -> SchemaRef {
    Arc::new(Schema::new(columns.iter().map(|column| column.published().stored_field()).collect::<Fields>()))
}

impl Summary {
    pub(crate) fn of(
        (footer, bytes): (ParquetMetaData, u64),
        (revision, columns): (u32, &[Column]),
        first: Position,
        last: Position,
    ) -> Result<Self> {
        let schema = parquet_to_arrow_schema(footer.file_metadata().schema_descr(), None);
        let schema = Arc::new(schema.map_err(ArrowError::from)?);
        let mut types = schema.fields().iter().zip(stored_schema(columns).fields().to_vec());
        let has_stand_ins =
            need_stand_ins(columns) && types.all(|(own, wanted)| own.data_type().equals_datatype(wanted.data_type()));
        let statistics = DFParquetMetadata::statistics_from_parquet_metadata(&footer, &schema)?;
        let known = columns.iter().zip(statistics.column_statistics);
        let known = known.filter(|(column, _)| !column.kind.is_nested() && !column.kind.is_float());
        let columns = known.map(|(column, statistics)| {
            let (lower, upper) = (statistics.min_value, statistics.max_value);
            let summary = ColumnSummary {
                nulls: match statistics.null_count {
                    Precision::Exact(count) => Some(count as u64),
                    _ => None,
                },
                exact: lower.is_exact() == Some(true) && upper.is_exact() == Some(true),
                lower: lower.get_value().and_then(Bound::of),
                upper: upper.get_value().and_then(Bound::of),
            };
            (column.id, summary)
        });
        let rows = footer.file_metadata().num_rows().unsigned_abs();
        Ok(Self {
            revision,
            rows,
            bytes,
            first,
            last,
            staged_at: None,
            columns: columns.collect(),
            converted: Vec::new(),
            has_stand_ins,
        })
    }

    pub(crate) fn statistics(&self, column: &Column) -> ColumnStatistics {
        let Some(summary) = self.columns.get(&column.id) else { return ColumnStatistics::new_unknown() };
        let bound = |bound: &Option<Bound>| match bound.as_ref().and_then(|bound| bound.scalar(&column.kind)) {
            Some(value) if summary.exact => Precision::Exact(value),
            Some(value) => Precision::Inexact(value),
            None => Precision::Absent,
        };
        ColumnStatistics::new_unknown()
            .with_null_count(summary.nulls.map_or(Precision::Absent, |count| Precision::Exact(count as usize)))
            .with_min_value(bound(&summary.lower))
            .with_max_value(bound(&summary.upper))
    }
}

impl Bound {
    fn of(value: &ScalarValue) -> Option<Self> {
        Some(match value {
            ScalarValue::Int32(value) | ScalarValue::Date32(value) => Self::Int(i64::from((*value)?)),
            ScalarValue::Int64(value)
            | ScalarValue::Time64Microsecond(value)
            | ScalarValue::TimestampMicrosecond(value, _) => Self::Int((*value)?),
            ScalarValue::Decimal128(value, ..) => Self::Decimal((*value)?.to_string()),
            ScalarValue::Utf8(value) => Self::Text(value.clone()?),
            _ => return None,
        })
    }

    fn scalar(&self, kind: &ColumnType) -> Option<ScalarValue> {
        Some(match (self, kind) {
            (Self::Int(value), ColumnType::Int) => ScalarValue::Int32(Some((*value).try_into().ok()?)),
            (Self::Int(value), ColumnType::Date) => ScalarValue::Date32(Some((*value).try_into().ok()?)),
            // DataFusion overflows when it counts the values in the whole range.
            (Self::Int(i64::MIN), _) => return None,
            (Self::Int(value), ColumnType::BigInt) => ScalarValue::Int64(Some(*value)),
            (Self::Int(value), ColumnType::Time) => ScalarValue::Time64Microsecond(Some(*value)),
            (Self::Int(value), ColumnType::Timestamp) => ScalarValue::TimestampMicrosecond(Some(*value), None),
            (Self::Int(value), ColumnType::TimestampTz) => {
                ScalarValue::TimestampMicrosecond(Some(*value), Some(UTC.into()))
            }
            (Self::Decimal(value), ColumnType::Decimal { precision, scale }) => {
                ScalarValue::Decimal128(Some(value.parse().ok()?), *precision, *scale)
            }
            (Self::Text(value), ColumnType::Varchar) => ScalarValue::Utf8View(Some(value.clone())),
            (Self::Text(value), ColumnType::Time) => ScalarValue::try_from_string(value.clone(), &kind.arrow()).ok()?,
            (Self::Text(value), ColumnType::Uuid) => ScalarValue::LargeBinary(Some(value.clone().into())),
            _ => return None,
        })
    }
}
