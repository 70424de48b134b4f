//! What a value of any file would lose in its column: a code's zeros, or digits of a second. Flags can allow both.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use asofdb_catalog::model::column::{Column, ColumnType};
use asofdb_catalog::model::conform::plain_number;

use super::leaves::{Changed, change_values, unreadable};
use super::numbers::{self, Code, Mark, Number};
use super::survey::is_numeric;
use super::{Reading, argument, microseconds, shown};

/// Refuses `text`, which reads as `number`, if it may be a code. `kind` is that of `column`, or of a part of it.
pub(super) fn check_code(
    (text, number): (&str, &Number),
    kind: &ColumnType,
    column: &Column,
    reading: &Reading,
) -> Result<(), String> {
    let has_fractions = kind.is_float() || matches!(kind, ColumnType::Decimal { scale: 1.., .. });
    let is_code = number.code.is_some_and(|code| code == Code::Anywhere || !has_fractions);
    if !is_code || reading.is_number(&column.name) {
        return Ok(());
    }
    Err(format!(
        "is {}, and '{}' may be a code, which a number would not keep as it is written. Load it into a VARCHAR column, or give --number {} if it is the number {}",
        column.kind,
        shown(text),
        argument(&column.name),
        shown(&plain_number(&number.text))
    ))
}

/// A quick test for a plain number that cannot be a code, which spares most values a second parse.
fn is_ordinary(text: &str) -> bool {
    !text.starts_with('0') && !text.ends_with('.') && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
}

/// `values`, with times rounded if that is asked for.
pub(super) fn check(values: &ArrayRef, column: &Column, reading: &Reading) -> Changed {
    change_values(values, Some(&column.kind), &mut |values, wanted| {
        let is_time = matches!(wanted, Some(ColumnType::Time | ColumnType::Timestamp | ColumnType::TimestampTz));
        let Some(kind) = wanted.filter(|kind| is_time || is_numeric(kind)) else { return Ok(values.clone()) };
        let values = match values.data_type() {
            DataType::Dictionary(_, plain) => cast(values, plain).map_err(unreadable)?,
            _ => values.clone(),
        };
        if !values.data_type().is_string() {
            return if is_time { microseconds::of_typed(&values, reading) } else { Ok(values) };
        }
        let texts = cast(&values, &DataType::Utf8).map_err(unreadable)?;
        if is_time {
            return microseconds::of_texts(texts.as_string(), reading);
        }
        for (row, text) in texts.as_string::<i32>().iter().enumerate() {
            if let Some(text) = text.filter(|text| !is_ordinary(text))
                && let Some(number) = numbers::read(text.trim(), Mark::Point)
            {
                check_code((text, &number), kind, column, reading).map_err(|problem| (row, problem))?;
            }
        }
        Ok(texts)
    })
}
