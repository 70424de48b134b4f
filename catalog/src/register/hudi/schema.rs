//! A register's columns as the Avro schema that a Hudi commit holds.

use serde_json::{Value, json};

use crate::model::column::{Column, ColumnType};
use crate::model::published::Description;

pub(super) fn avro_schema(description: &Description) -> String {
    let mut schema = record("event", &description.columns, description);
    description.comment.iter().for_each(|text| schema["doc"] = text.as_str().into());
    schema.to_string()
}

fn record(name: &str, columns: &[Column], description: &Description) -> Value {
    let field = |column: &Column| {
        let mut field = json!({"name": column.name, "type": avro_type(column, description)});
        if column.nullable {
            field["default"] = Value::Null;
        }
        description.column_comments.get(&column.id).into_iter().for_each(|text| field["doc"] = text.as_str().into());
        field
    };
    json!({"type": "record", "name": name, "fields": columns.iter().map(field).collect::<Value>()})
}

fn avro_type(column: &Column, description: &Description) -> Value {
    let logical = |plain: &str, name: &str| json!({"type": plain, "logicalType": name});
    let kind = match &column.kind {
        ColumnType::Boolean => "boolean".into(),
        ColumnType::Int => "int".into(),
        ColumnType::BigInt => "long".into(),
        ColumnType::Real => "float".into(),
        ColumnType::Double => "double".into(),
        ColumnType::Decimal { precision, scale } => {
            json!({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale})
        }
        ColumnType::Date => logical("int", "date"),
        ColumnType::Timestamp => logical("long", "local-timestamp-micros"),
        ColumnType::TimestampTz => logical("long", "timestamp-micros"),
        ColumnType::Varchar | ColumnType::Json | ColumnType::Uuid | ColumnType::Time => "string".into(),
        ColumnType::Binary => "bytes".into(),
        ColumnType::List(element) => json!({"type": "array", "items": avro_type(element, description)}),
        ColumnType::Map { value, .. } => json!({"type": "map", "values": avro_type(value, description)}),
        ColumnType::Struct(fields) => record(&format!("field_{}", column.id.0), fields, description),
    };
    if column.nullable { json!(["null", kind]) } else { kind }
}
