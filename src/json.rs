//! Values as JSON, with lists, structs and maps as arrays and objects.

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, Field};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use asofdb_catalog::model::display;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::json_rows::is_json;
use serde_json::Value;

/// The greatest whole number below which a double holds them all.
const EXACT_MAX: u64 = 1 << 53;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Numbers {
    /// Each is a JSON number, with all its digits.
    Plain,
    /// Decimals and large whole numbers are text, since JavaScript would round them.
    Unroundable,
}

/// A value that is not nested, with bytes in PostgreSQL's form.
pub(crate) fn text_of(values: &dyn Array, formatter: &ArrayFormatter, row: usize) -> Result<String> {
    let text = formatter.value(row).try_to_string()?;
    Ok(if values.data_type().is_binary() { format!("\\x{text}") } else { text })
}

/// The value of a field, which may be a `JSON`. The numbers in that stay unroundable only as its text.
pub(crate) fn json_within(field: &Field, values: &dyn Array, row: usize, numbers: Numbers) -> Result<Value> {
    match json_of(values, row, numbers)? {
        Value::String(text) if numbers == Numbers::Plain && is_json(field) => Ok(serde_json::from_str(&text)?),
        other => Ok(other),
    }
}

pub(crate) fn json_of(values: &dyn Array, row: usize, numbers: Numbers) -> Result<Value> {
    let within = |field: &Field, values: &dyn Array, row: usize| json_within(field, values, row, numbers);
    let items = |field: &Field, items: &dyn Array| {
        (0..items.len()).map(|item| within(field, items, item)).collect::<Result<Vec<_>>>()
    };
    Ok(match values.data_type() {
        kind if kind.is_null() || values.is_null(row) => Value::Null,
        DataType::List(item) => items(item, &values.as_list::<i32>().value(row))?.into(),
        DataType::FixedSizeList(item, _) => items(item, &values.as_fixed_size_list().value(row))?.into(),
        DataType::Struct(fields) => {
            let each = fields.iter().zip(values.as_struct().columns());
            let each = each.map(|(field, values)| Ok((field.name().clone(), within(field, values, row)?)));
            Value::Object(each.collect::<Result<_>>()?)
        }
        DataType::Map(..) => {
            let entries = values.as_map().value(row);
            let keys = items(&entries.fields()[0], entries.column(0))?.into_iter();
            let keys = keys.map(|key| key.as_str().map_or_else(|| key.to_string(), str::to_owned));
            Value::Object(keys.zip(items(&entries.fields()[1], entries.column(1))?).collect())
        }
        kind => {
            let text = text_of(values, &display::formatter(values, &FormatOptions::new())?, row)?;
            let is_large =
                kind.is_integer() && text.trim_start_matches('-').parse().is_ok_and(|size: u64| size >= EXACT_MAX);
            let is_kept_as_text = numbers == Numbers::Unroundable && (kind.is_decimal() || is_large);
            let is_bare = (kind.is_numeric() || *kind == DataType::Boolean) && !is_kept_as_text;
            Some(&text).filter(|_| is_bare).and_then(|text| text.parse().ok()).unwrap_or(text.into())
        }
    })
}
