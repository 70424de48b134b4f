//! An Avro schema, and the Arrow types that hold its values.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Fields, TimeUnit};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::column::ColumnType;
use crate::model::error::{Error, Result};

/// A parsed Avro schema, with the text that it came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct AvroSchema {
    /// As it was given.
    pub text: String,
    /// The specification's Parsing Canonical Form, and the CRC-64-AVRO of that.
    pub canonical: String,
    pub fingerprint: i64,
    pub(super) json: Value,
    pub(crate) root: Type,
}

/// One Avro type, with its named types filled in.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Type {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    String,
    Fixed(Arc<Name>, usize),
    Enum(Arc<Enum>),
    Array(Arc<Type>),
    Map(Arc<Type>),
    Union(Arc<[Type]>),
    Record(Arc<Record>),
    /// With the type that it annotates.
    Logical(Logical, Arc<Type>),
    /// A record within itself.
    Recursive(Arc<Name>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Logical {
    Decimal { precision: u32, scale: u32 },
    Uuid,
    Date,
    Time(TimeUnit),
    Timestamp { unit: TimeUnit, is_local: bool },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Name {
    pub full: String,
    pub aliases: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Enum {
    pub name: Arc<Name>,
    pub symbols: Vec<Arc<str>>,
    pub default: Option<Arc<str>>,
}

/// An Avro record type.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub name: Arc<Name>,
    pub doc: Option<String>,
    pub fields: Vec<Field>,
}

/// One field of an Avro record.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Field {
    pub name: String,
    pub aliases: Vec<String>,
    pub doc: Option<String>,
    pub kind: Type,
    pub default: Option<Value>,
}

impl From<AvroSchema> for String {
    fn from(schema: AvroSchema) -> Self {
        schema.text
    }
}

impl TryFrom<String> for AvroSchema {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text)
    }
}

impl AvroSchema {
    /// Whether they differ only in spaces and in the order of their keys.
    pub fn is_same(&self, other: &Self) -> bool {
        self.json == other.json || self.root == other.root
    }

    pub(crate) fn record(&self) -> Result<&Arc<Record>> {
        match &self.root {
            Type::Record(record) => Ok(record),
            other => {
                Err(Error::invalid(format!("The schema of rows must be an Avro record, and this one is {other}.")))
            }
        }
    }
}

impl Name {
    /// Resolution ignores namespaces.
    pub(super) fn reads(&self, written: &Self) -> bool {
        fn short(name: &str) -> &str {
            name.rsplit('.').next().unwrap_or(name)
        }
        [&self.full].into_iter().chain(&self.aliases).any(|name| short(name) == short(&written.full))
    }
}

impl Record {
    /// The field that takes the value of a writer's field. Its own name goes before another's alias.
    pub(crate) fn reader_of(&self, name: &str, written: &Self) -> Option<usize> {
        let by_alias = |field: &Field| {
            field.aliases.iter().any(|alias| alias == name)
                && !written.fields.iter().any(|other| other.name == field.name)
        };
        self.fields.iter().position(|field| field.name == name).or_else(|| self.fields.iter().position(by_alias))
    }

    pub(crate) fn arrow(&self) -> Result<Fields> {
        let field = |field: &Field| {
            let kind = field.kind.arrow().map_err(|error| error.context(format!("The field {}", field.name)))?;
            Ok(arrow::datatypes::Field::new(&field.name, kind, field.kind.is_optional()))
        };
        self.fields.iter().map(field).collect()
    }
}

impl Type {
    pub(crate) fn is_optional(&self) -> bool {
        matches!(self, Self::Union(branches) if branches.contains(&Self::Null))
    }

    /// Of a union of one type and perhaps null, that type.
    pub(crate) fn plain(&self) -> &Self {
        let Self::Union(branches) = self else { return self };
        match &branches[..] {
            [only] | [Self::Null, only] | [only, Self::Null] => only,
            _ => self,
        }
    }

    pub(crate) fn optional(&self) -> Self {
        Self::Union([Self::Null, self.plain().clone()].into())
    }

    pub(crate) fn arrow(&self) -> Result<DataType> {
        let nullable = |name: &str, kind: DataType| Arc::new(arrow::datatypes::Field::new(name, kind, true));
        let kind = match self.plain() {
            Self::Boolean => ColumnType::Boolean,
            Self::Int => ColumnType::Int,
            Self::Long => ColumnType::BigInt,
            Self::Float => ColumnType::Real,
            Self::Double => ColumnType::Double,
            Self::Bytes | Self::Fixed(..) => ColumnType::Binary,
            Self::String | Self::Enum(_) | Self::Logical(Logical::Uuid, _) => ColumnType::Varchar,
            Self::Logical(Logical::Decimal { precision: precision @ ..=38, scale }, _) => {
                ColumnType::Decimal { precision: *precision as u8, scale: *scale as i8 }
            }
            Self::Logical(Logical::Date, _) => ColumnType::Date,
            Self::Logical(Logical::Time(_), _) => ColumnType::Time,
            Self::Logical(Logical::Timestamp { is_local: true, .. }, _) => ColumnType::Timestamp,
            Self::Logical(Logical::Timestamp { .. }, _) => ColumnType::TimestampTz,
            Self::Array(element) => return Ok(DataType::List(nullable("element", element.arrow()?))),
            Self::Map(value) => {
                let pair = vec![
                    Arc::new(arrow::datatypes::Field::new("key", DataType::Utf8, false)),
                    nullable("value", value.arrow()?),
                ];
                return Ok(DataType::Map(
                    Arc::new(arrow::datatypes::Field::new("key_value", DataType::Struct(pair.into()), false)),
                    false,
                ));
            }
            Self::Record(record) if !record.fields.is_empty() => {
                return Ok(DataType::Struct(
                    record.arrow()?.iter().map(|field| nullable(field.name(), field.data_type().clone())).collect(),
                ));
            }
            other => return Err(Error::invalid(format!("Iceberg has no type that holds {other}."))),
        };
        Ok(kind.arrow())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = |unit: &TimeUnit| match unit {
            TimeUnit::Nanosecond => "nanos",
            TimeUnit::Microsecond => "micros",
            _ => "millis",
        };
        match self {
            Self::Fixed(name, size) => write!(f, "fixed {} of {size} bytes", name.full),
            Self::Enum(symbols) => write!(f, "enum {}", symbols.name.full),
            Self::Array(element) => write!(f, "array of {element}"),
            Self::Map(value) => write!(f, "map of {value}"),
            Self::Union(branches) => {
                write!(f, "[{}]", branches.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Record(record) => write!(f, "record {}", record.name.full),
            Self::Recursive(name) => write!(f, "record {} within itself", name.full),
            Self::Logical(Logical::Decimal { precision, scale }, _) => write!(f, "decimal({precision},{scale})"),
            Self::Logical(Logical::Time(of), _) => write!(f, "time-{}", unit(of)),
            Self::Logical(Logical::Timestamp { unit: of, is_local }, _) => {
                write!(f, "{}timestamp-{}", if *is_local { "local-" } else { "" }, unit(of))
            }
            Self::Logical(plain, _) => f.write_str(&format!("{plain:?}").to_lowercase()),
            primitive => f.write_str(&format!("{primitive:?}").to_lowercase()),
        }
    }
}
