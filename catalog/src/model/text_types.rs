//! `JSON` and `UUID`, whose values are text in one spelling.
//!
//! Files and clients have them as text. A plan tells types apart only by their Arrow types, and loses a field's metadata at
//! most steps. So there the same bytes have two of Arrow's forms of binary, which nothing else may have.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use arrow::error::ArrowError;
use uuid::Uuid;

use super::batch::relabel;

pub const JSON: DataType = DataType::BinaryView;
pub const UUID: DataType = DataType::LargeBinary;

const TYPE_NAME: &str = "ARROW:FLIGHT:SQL:TYPE_NAME";
const JSON_EXTENSION: &str = "arrow.json";
const UUID_EXTENSION: &str = "arrow.uuid";

/// Whether it is `VARBINARY`.
pub fn is_bytes(kind: &DataType) -> bool {
    kind.is_binary() && ![JSON, UUID].contains(kind)
}

/// As in PostgreSQL, it may have capitals and braces, and a hyphen after any four digits.
pub fn canonical_uuid(text: &str) -> Option<String> {
    let digits = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(text);
    let is_grouped = digits.split('-').all(|group| !group.is_empty() && group.len() % 4 == 0);
    Some(Uuid::try_parse(&digits.replace('-', "")).ok().filter(|_| is_grouped)?.to_string())
}

/// `field` with each of its plain fields changed.
fn retyped(field: &Field, change: &impl Fn(&Field) -> Field) -> Field {
    let within = |child: &FieldRef| Arc::new(retyped(child, change));
    field.clone().with_data_type(match field.data_type() {
        DataType::List(item) => DataType::List(within(item)),
        DataType::LargeList(item) => DataType::LargeList(within(item)),
        DataType::ListView(item) => DataType::ListView(within(item)),
        DataType::LargeListView(item) => DataType::LargeListView(within(item)),
        DataType::FixedSizeList(item, size) => DataType::FixedSizeList(within(item), *size),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(within).collect()),
        DataType::Map(entry, is_sorted) => DataType::Map(within(entry), *is_sorted),
        _ => return change(field),
    })
}

/// A plan's field as a client gets it: text, with its type's name beside it.
pub fn for_client(field: &Field) -> Field {
    retyped(field, &|field| {
        let labels: &[_] = match *field.data_type() {
            JSON => &[(TYPE_NAME, "JSON"), ("ARROW:extension:name", JSON_EXTENSION), ("ARROW:extension:metadata", "")],
            UUID => &[(TYPE_NAME, "UUID")],
            _ => return field.clone(),
        };
        let labels: HashMap<_, _> =
            labels.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).collect();
        Field::new(field.name(), DataType::Utf8, field.is_nullable()).with_metadata(labels)
    })
}

/// The type that a client's field has in a plan.
pub fn from_client(field: &Field) -> Field {
    retyped(field, &|field| {
        let kind = match (field.extension_type_name(), field.metadata().get(TYPE_NAME).map(String::as_str)) {
            (Some(JSON_EXTENSION), _) | (_, Some("JSON")) => JSON,
            (Some(UUID_EXTENSION), _) | (_, Some("UUID")) => UUID,
            _ => with_plain_bytes(field.data_type()),
        };
        Field::new(field.name(), kind, field.is_nullable())
    })
}

/// For a type from outside, where every form of binary means `VARBINARY`.
pub fn with_plain_bytes(kind: &DataType) -> DataType {
    let plain = |field: &Field| match field.data_type() {
        &JSON | &UUID => field.clone().with_data_type(DataType::Binary),
        DataType::Dictionary(_, values) if values.is_binary() => field.clone().with_data_type(DataType::Binary),
        _ => field.clone(),
    };
    retyped(&Field::new("", kind.clone(), true), &plain).data_type().clone()
}

/// A plan's values in types that print as users know them.
pub fn readable(values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    cast(values, for_client(&Field::new("", values.data_type().clone(), true)).data_type())
}

/// A plan's rows as a client gets them.
pub fn readable_rows(rows: &RecordBatch) -> datafusion::error::Result<RecordBatch> {
    let fields = rows.schema_ref().fields().iter().map(|field| for_client(field));
    relabel(rows.columns(), &Arc::new(Schema::new(fields.collect::<Fields>())), rows.num_rows())
}
