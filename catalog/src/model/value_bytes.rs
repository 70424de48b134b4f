//! A value as bytes that stay the same when columns are added, renamed or widened. Event ids are hashed from them.

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};

use crate::model::column::{Column, ColumnType};
use crate::model::ids::FieldId;

/// By field, the encoded default that counts as NULL does.
pub(crate) type Defaults = BTreeMap<FieldId, Vec<u8>>;

/// Bytes that stand for one value.
pub(crate) fn encoded(column: &Column, values: &dyn Array, row: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_field(column, values, row, &Defaults::new(), &mut bytes);
    bytes
}

/// NULL adds nothing, as a column that is added later is NULL in the rows before it.
pub(crate) fn encode_field(column: &Column, values: &dyn Array, row: usize, defaults: &Defaults, out: &mut Vec<u8>) {
    if values.is_valid(row) {
        let start = out.len();
        out.extend(column.id.0.to_le_bytes());
        encode(&column.kind, values, row, defaults, out);
        if defaults.get(&column.id).is_some_and(|default| *default == out[start..]) {
            out.truncate(start);
        }
    }
}

fn encode(kind: &ColumnType, values: &dyn Array, row: usize, defaults: &Defaults, out: &mut Vec<u8>) {
    let float = |number: f64| if number.is_nan() { f64::NAN } else { number }.to_le_bytes();
    let start = out.len();
    match kind {
        ColumnType::Boolean => return out.push(values.as_boolean().value(row).into()),
        ColumnType::Int => return out.extend(i64::from(values.as_primitive::<Int32Type>().value(row)).to_le_bytes()),
        ColumnType::BigInt => return out.extend(values.as_primitive::<Int64Type>().value(row).to_le_bytes()),
        ColumnType::Real => return out.extend(float(values.as_primitive::<Float32Type>().value(row).into())),
        ColumnType::Double => return out.extend(float(values.as_primitive::<Float64Type>().value(row))),
        ColumnType::Decimal { .. } => {
            return out.extend(values.as_primitive::<Decimal128Type>().value(row).to_le_bytes());
        }
        ColumnType::Date => return out.extend(values.as_primitive::<Date32Type>().value(row).to_le_bytes()),
        ColumnType::Time => return out.extend(values.as_primitive::<Time64MicrosecondType>().value(row).to_le_bytes()),
        ColumnType::Timestamp | ColumnType::TimestampTz => {
            return out.extend(values.as_primitive::<TimestampMicrosecondType>().value(row).to_le_bytes());
        }
        ColumnType::Varchar | ColumnType::Json | ColumnType::Uuid => {
            out.extend(values.as_string::<i32>().value(row).as_bytes())
        }
        ColumnType::Binary => out.extend(values.as_binary::<i32>().value(row)),
        ColumnType::Struct(fields) => {
            let mut fields: Vec<_> = fields.iter().zip(values.as_struct().columns()).collect();
            fields.sort_by_key(|(field, _)| field.id);
            fields.into_iter().for_each(|(field, values)| encode_field(field, values, row, defaults, out));
        }
        ColumnType::List(element) => {
            let items = values.as_list::<i32>().value(row);
            for item in 0..items.len() {
                encode_field(element, &items, item, defaults, out);
                out.push(items.is_valid(item).into());
            }
        }
        // Writers put a map's entries in any order.
        ColumnType::Map { key, value } => {
            let entries = values.as_map().value(row);
            let each = (0..entries.len()).map(|entry| {
                let mut bytes = Vec::new();
                [key, value]
                    .into_iter()
                    .zip(entries.columns())
                    .for_each(|(column, values)| encode_field(column, values, entry, defaults, &mut bytes));
                bytes
            });
            let mut each: Vec<Vec<u8>> = each.collect();
            each.sort();
            out.extend(each.concat());
        }
    }
    let length = (out.len() - start) as u32;
    out.extend(length.to_le_bytes());
}
