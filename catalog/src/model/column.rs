//! Columns and their types: those that both Iceberg and Arrow can hold.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use datafusion::common::utils::quote_identifier;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use serde::{Deserialize, Serialize};

use super::error::{Error, Result, in_sql_words};
use super::ids::FieldId;
use super::text_types::{JSON, UUID};

pub const UTC: &str = "UTC";
pub(crate) const COMMIT: &str = "_commit";
pub(crate) const SEQ: &str = "_seq";
pub(crate) const RECORDED_AT: &str = "_recorded_at";
/// What the server adds to each register, after the user's columns.
pub const SYSTEM_COLUMNS: [&str; 3] = [COMMIT, SEQ, RECORDED_AT];

/// The last column of a materialized view whose own columns hold no key. Only its Paimon files show it.
pub const HIDDEN_KEY: &str = "_row_key";
/// Keeps a stored definition within what a JSON reader will nest.
const NESTING_MAX: usize = 16;

/// A column of a table, or a field within one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Column {
    pub id: FieldId,
    pub name: String,
    /// The name in Parquet files. It never changes, so a rename rewrites nothing.
    pub stored_name: String,
    #[serde(rename = "type")]
    pub kind: ColumnType,
    pub nullable: bool,
}

/// A type that can be stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum ColumnType {
    Boolean,
    Int,
    BigInt,
    Real,
    Double,
    Decimal { precision: u8, scale: i8 },
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Varchar,
    Binary,
    Json,
    Uuid,
    List(Box<Column>),
    Struct(Vec<Column>),
    Map { key: Box<Column>, value: Box<Column> },
}

impl Column {
    /// Columns for `fields`, numbered from 1, each with the nearest type that can be stored.
    pub fn from_fields(fields: &Fields) -> Result<Vec<Self>> {
        Numbering::default().columns(fields, 0)
    }

    /// Of a materialized view.
    pub fn is_hidden_key(&self) -> bool {
        self.name == HIDDEN_KEY
    }

    /// The column as writers and state history hold it in memory.
    pub fn field(&self) -> Field {
        Field::new(&self.name, self.kind.arrow(), self.nullable)
    }

    /// The column as it is written to Parquet.
    pub(crate) fn stored_field(&self) -> Field {
        let id = HashMap::from([(PARQUET_FIELD_ID_META_KEY.to_owned(), self.id.0.to_string())]);
        Field::new(&self.stored_name, self.kind.arrow_with(Self::stored_field), self.nullable).with_metadata(id)
    }

    /// The field from which `from_fields` makes this column again.
    pub fn declared_field(&self) -> Field {
        self.field().with_data_type(self.kind.declared())
    }

    /// The column as queries see it. Views of strings are much faster to scan and filter.
    pub fn query_field(&self) -> Field {
        match self.kind {
            ColumnType::Varchar => self.field().with_data_type(DataType::Utf8View),
            _ => self.declared_field(),
        }
    }
}

pub fn query_schema(columns: &[Column]) -> SchemaRef {
    Arc::new(Schema::new(columns.iter().map(Column::query_field).collect::<Fields>()))
}

impl ColumnType {
    pub fn arrow(&self) -> DataType {
        self.arrow_with(Column::field)
    }

    /// Unlike `arrow`, it tells `JSON` and `UUID` from text.
    pub fn declared(&self) -> DataType {
        match self {
            Self::Json => JSON,
            Self::Uuid => UUID,
            _ => self.arrow_with(Column::declared_field),
        }
    }

    pub(crate) fn arrow_with(&self, child: fn(&Column) -> Field) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::BigInt => DataType::Int64,
            Self::Real => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale),
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            Self::Varchar | Self::Json | Self::Uuid => DataType::Utf8,
            Self::Binary => DataType::Binary,
            Self::List(element) => DataType::List(Arc::new(child(element))),
            Self::Struct(fields) => DataType::Struct(fields.iter().map(child).collect()),
            Self::Map { key, value } => {
                let entry = DataType::Struct(vec![child(key), child(value)].into());
                DataType::Map(Arc::new(Field::new("key_value", entry, false)), false)
            }
        }
    }

    /// The type that stores values of `source`, if there is one.
    pub fn nearest(source: &DataType) -> Option<Self> {
        Numbering::default().kind("", source, 0).ok()
    }

    pub fn is_nested(&self) -> bool {
        matches!(self, Self::List(_) | Self::Struct(_) | Self::Map { .. })
    }

    pub fn is_float(&self) -> bool {
        matches!(self, Self::Real | Self::Double)
    }

    pub fn is_stored_as_text(&self) -> bool {
        matches!(self, Self::Varchar | Self::Json | Self::Uuid)
    }

    /// Equal values of the other types can be stored differently, as `1.0` and `1` are in JSON.
    pub fn can_be_key(&self) -> bool {
        !self.is_nested() && !self.is_float() && *self != Self::Json
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Boolean => "BOOLEAN",
            Self::Int => "INTEGER",
            Self::BigInt => "BIGINT",
            Self::Real => "REAL",
            Self::Double => "DOUBLE",
            Self::Date => "DATE",
            Self::Time => "TIME",
            Self::Timestamp => "TIMESTAMP",
            Self::TimestampTz => "TIMESTAMPTZ",
            Self::Varchar => "VARCHAR",
            Self::Binary => "VARBINARY",
            Self::Json => "JSON",
            Self::Uuid => "UUID",
            Self::Decimal { precision, scale } => return write!(f, "DECIMAL({precision},{scale})"),
            Self::List(element) => return write!(f, "{}[]", element.kind),
            Self::Map { key, value } => return write!(f, "MAP({}, {})", key.kind, value.kind),
            Self::Struct(fields) => {
                let fields: Vec<_> =
                    fields.iter().map(|field| format!("{} {}", quote_identifier(&field.name), field.kind)).collect();
                return write!(f, "STRUCT<{}>", fields.join(", "));
            }
        })
    }
}

#[derive(Default)]
struct Numbering {
    last_id: i32,
}

impl Numbering {
    fn columns(&mut self, fields: &Fields, depth: usize) -> Result<Vec<Column>> {
        let mut seen = HashSet::new();
        for field in fields {
            if field.name().is_empty() {
                return Err(Error::invalid("A column has no name."));
            }
            // Most outside readers ignore case.
            if !seen.insert(field.name().to_lowercase()) {
                return Err(Error::invalid(format!(
                    "There are two columns named {}, ignoring case. Rename one.",
                    field.name()
                )));
            }
        }
        fields.iter().map(|field| self.column(field.name(), field, field.is_nullable() || depth > 0, depth)).collect()
    }

    fn column(&mut self, name: &str, field: &Field, nullable: bool, depth: usize) -> Result<Column> {
        self.last_id += 1;
        Ok(Column {
            id: FieldId(self.last_id),
            name: name.to_owned(),
            stored_name: name.to_owned(),
            kind: self.kind(field.name(), field.data_type(), depth)?,
            nullable,
        })
    }

    fn kind(&mut self, name: &str, source: &DataType, depth: usize) -> Result<ColumnType> {
        use DataType as Arrow;
        if depth > NESTING_MAX {
            return Err(Error::invalid(format!("Column {name} nests more than {NESTING_MAX} deep.")));
        }
        let unstorable = || {
            let source = in_sql_words(&source.to_string());
            Error::invalid(format!("Column {name} has the type {source}, which cannot be stored. Cast it to another."))
        };
        Ok(match source {
            Arrow::Boolean => ColumnType::Boolean,
            Arrow::Int8 | Arrow::Int16 | Arrow::Int32 | Arrow::UInt8 | Arrow::UInt16 => ColumnType::Int,
            Arrow::Int64 | Arrow::UInt32 => ColumnType::BigInt,
            Arrow::UInt64 => ColumnType::Decimal { precision: 20, scale: 0 },
            Arrow::Float16 | Arrow::Float32 => ColumnType::Real,
            Arrow::Float64 => ColumnType::Double,
            Arrow::Decimal32(precision, scale)
            | Arrow::Decimal64(precision, scale)
            | Arrow::Decimal128(precision, scale)
            | Arrow::Decimal256(precision, scale) => {
                let precision = precision.saturating_add(scale.min(&0).unsigned_abs());
                if !(1..=38).contains(&precision) || i16::from(*scale) > i16::from(precision) {
                    return Err(unstorable());
                }
                ColumnType::Decimal { precision, scale: *scale.max(&0) }
            }
            Arrow::Date32 | Arrow::Date64 => ColumnType::Date,
            Arrow::Time32(_) | Arrow::Time64(_) => ColumnType::Time,
            Arrow::Timestamp(_, None) => ColumnType::Timestamp,
            Arrow::Timestamp(_, Some(_)) => ColumnType::TimestampTz,
            Arrow::Utf8 | Arrow::LargeUtf8 | Arrow::Utf8View => ColumnType::Varchar,
            Arrow::Binary | Arrow::FixedSizeBinary(_) => ColumnType::Binary,
            &JSON => ColumnType::Json,
            &UUID => ColumnType::Uuid,
            Arrow::Dictionary(_, values) => self.kind(name, values, depth + 1)?,
            Arrow::RunEndEncoded(_, values) => self.kind(name, values.data_type(), depth + 1)?,
            Arrow::List(element)
            | Arrow::LargeList(element)
            | Arrow::FixedSizeList(element, _)
            | Arrow::ListView(element)
            | Arrow::LargeListView(element) => {
                ColumnType::List(Box::new(self.column("element", element, true, depth + 1)?))
            }
            Arrow::Struct(fields) if !fields.is_empty() => ColumnType::Struct(self.columns(fields, depth + 1)?),
            Arrow::Map(entry, _) => match entry.data_type() {
                Arrow::Struct(pair) if pair.len() == 2 => ColumnType::Map {
                    key: Box::new(self.column("key", &pair[0], false, depth + 1)?),
                    value: Box::new(self.column("value", &pair[1], true, depth + 1)?),
                },
                _ => return Err(unstorable()),
            },
            _ => return Err(unstorable()),
        })
    }
}
