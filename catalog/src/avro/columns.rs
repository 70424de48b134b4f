//! From Avro's values to Arrow's arrays.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, Decimal128Array, Float64Array, Int32Array, Int64Array, ListArray, MapArray,
    StructArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use serde_json::Value;

use super::decode::{Datum, interpret};
use super::schema::Type;
use crate::model::error::Result;

/// A field's default, which the schema gives as JSON. `None` if it is not of that type.
pub(crate) fn default_value(json: &Value, kind: &Type) -> Option<Datum> {
    let latin1 = || json.as_str()?.chars().map(|character| u8::try_from(character).ok()).collect::<Option<Vec<u8>>>();
    Some(match kind {
        Type::Null => json.as_null().map(|()| Datum::Null)?,
        Type::Boolean => Datum::Boolean(json.as_bool()?),
        Type::Int => Datum::Long(i32::try_from(json.as_i64()?).ok()?.into()),
        Type::Long => Datum::Long(json.as_i64()?),
        // JSON has no NaN or infinity, so Java writes those as text.
        Type::Float | Type::Double => Datum::Double(
            json.as_f64().or_else(|| json.as_str()?.parse().ok().filter(|number: &f64| !number.is_finite()))?,
        ),
        Type::String => Datum::Bytes(json.as_str()?.into()),
        Type::Bytes => Datum::Bytes(latin1()?),
        Type::Fixed(_, size) => Datum::Bytes(latin1().filter(|bytes| bytes.len() == *size)?),
        Type::Enum(symbols) => {
            Datum::Symbol(symbols.symbols.iter().find(|symbol| json.as_str() == Some(symbol))?.clone())
        }
        Type::Logical(logical, plain) => interpret(*logical, plain, default_value(json, plain)?).ok()?,
        Type::Union(branches) => branches.iter().find_map(|branch| default_value(json, branch))?,
        Type::Array(element) => {
            Datum::List(json.as_array()?.iter().map(|item| default_value(item, element)).collect::<Option<_>>()?)
        }
        Type::Map(value) => {
            let entries = json
                .as_object()?
                .iter()
                .flat_map(|(key, item)| [Some(Datum::Bytes(key.as_str().into())), default_value(item, value)]);
            Datum::Map(entries.collect::<Option<_>>()?)
        }
        Type::Record(record) => {
            let given = json.as_object()?;
            let values = record
                .fields
                .iter()
                .map(|field| default_value(given.get(&field.name).or(field.default.as_ref())?, &field.kind));
            Datum::List(values.collect::<Option<_>>()?)
        }
        Type::Recursive(_) => json.as_object().map(|_| Datum::Null)?,
    })
}

fn items(value: &Datum) -> &[Datum] {
    if let Datum::List(items) | Datum::Map(items) = value { items } else { &[] }
}

/// `kind` is from `Type::arrow`, of the type that the values were resolved to.
pub(crate) fn array(values: &[&Datum], kind: &DataType) -> Result<ArrayRef> {
    let nulls = || Some(values.iter().map(|value| !matches!(value, Datum::Null)).collect::<NullBuffer>());
    let offsets = |step: usize| OffsetBuffer::from_lengths(values.iter().map(|value| items(value).len() / step));
    let children = |skip: usize, step: usize, kind| {
        array(&values.iter().flat_map(|value| items(value)).skip(skip).step_by(step).collect::<Vec<_>>(), kind)
    };
    let longs = || values.iter().map(|value| if let Datum::Long(number) = value { Some(*number) } else { None });
    let plain: ArrayRef = match kind {
        DataType::List(field) => {
            return Ok(Arc::new(ListArray::try_new(
                field.clone(),
                offsets(1),
                children(0, 1, field.data_type())?,
                nulls(),
            )?));
        }
        DataType::Map(entry, _) if let DataType::Struct(pair) = entry.data_type() => {
            let entries = StructArray::try_new(
                pair.clone(),
                vec![children(0, 2, pair[0].data_type())?, children(1, 2, pair[1].data_type())?],
                None,
            )?;
            return Ok(Arc::new(MapArray::try_new(entry.clone(), offsets(2), entries, nulls(), false)?));
        }
        DataType::Struct(fields) => {
            let columns = fields.iter().enumerate().map(|(place, field)| {
                array(
                    &values.iter().map(|value| items(value).get(place).unwrap_or(&Datum::Null)).collect::<Vec<_>>(),
                    field.data_type(),
                )
            });
            return Ok(Arc::new(StructArray::try_new(fields.clone(), columns.collect::<Result<_>>()?, nulls())?));
        }
        DataType::Boolean => Arc::new(
            values
                .iter()
                .map(|value| if let Datum::Boolean(flag) = value { Some(*flag) } else { None })
                .collect::<BooleanArray>(),
        ),
        DataType::Decimal128(..) => {
            let unscaled =
                values.iter().map(|value| if let Datum::Decimal(unscaled) = value { Some(*unscaled) } else { None });
            Arc::new(unscaled.collect::<Decimal128Array>().with_data_type(kind.clone()))
        }
        DataType::Float32 | DataType::Float64 => {
            let number = |value: &&Datum| match value {
                Datum::Double(number) => Some(*number),
                Datum::Long(number) => Some(*number as f64),
                _ => None,
            };
            Arc::new(values.iter().map(number).collect::<Float64Array>())
        }
        DataType::Utf8 | DataType::Binary => {
            let bytes = values.iter().map(|value| match value {
                Datum::Bytes(bytes) => Some(bytes.as_slice()),
                Datum::Symbol(symbol) => Some(symbol.as_bytes()),
                _ => None,
            });
            Arc::new(bytes.collect::<BinaryArray>())
        }
        DataType::Int32 | DataType::Date32 => {
            Arc::new(longs().map(|number| i32::try_from(number?).ok()).collect::<Int32Array>())
        }
        _ => Arc::new(longs().collect::<Int64Array>()),
    };
    Ok(cast_with_options(&plain, kind, &CastOptions { safe: false, ..CastOptions::default() })?)
}
