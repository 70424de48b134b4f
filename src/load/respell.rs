//! Writes a text file's values as SQL would, once it is known how their columns spell numbers and dates.

use asofdb_catalog::model::column::{Column, ColumnType};
use asofdb_catalog::model::conform::plain_number;
use serde_json::Value;

use super::spelling::Spelling;
use super::survey::{is_moment, is_no_value, is_numeric};
use super::{Reading, argument, dates, losses, numbers, shown};

/// Gives `None` for a value that stays as it is: either it is right already, or it is refused later, as the file wrote it.
pub(super) fn respell(
    value: &Value,
    column: &Column,
    spelling: &Spelling,
    reading: &Reading,
) -> Result<Option<Value>, String> {
    let kind = &column.kind;
    let Some(text) = value
        .as_str()
        .filter(|_| !matches!(kind, ColumnType::Varchar | ColumnType::Binary | ColumnType::Json))
        .map(str::trim)
    else {
        return Ok(None);
    };
    let misfit = |why: &str| format!("is {kind}, and '{}' {why}", shown(text));
    Ok(Some(if is_no_value(text) {
        Value::Null
    } else if is_numeric(kind) {
        let number = numbers::read(text, spelling.mark);
        if let Some(number) = &number {
            losses::check_code((text, number), kind, column, reading)?;
        }
        match number {
            Some(number) if kind.is_float() => number.text.into(),
            Some(number) if numbers::may_be_rounded(&number.text) => {
                return Err(misfit("has lost digits, as a spreadsheet shortens long numbers. Save it in full"));
            }
            Some(number) if number.text.contains('e') || !matches!(kind, ColumnType::Decimal { .. }) => {
                plain_number(&number.text).into()
            }
            Some(number) => number.text.into(),
            None if numbers::MARKS.iter().any(|mark| numbers::read(text, *mark).is_some()) => {
                return Err(misfit("has another decimal mark than the rest, or than --decimal. Correct it"));
            }
            None if kind.is_float() && text.parse::<f64>().is_ok() => text.into(),
            None => {
                let way_out = format!("Correct it, or give --null {} if it means no value", argument(text));
                return Err(misfit(&format!("is not a number. {way_out}")));
            }
        }
    } else if is_moment(kind) {
        match dates::read(text, spelling.order).map(|moment| moment.text).or_else(|| dates::compact(text)) {
            Some(moment) => moment.into(),
            None if dates::ORDERS.iter().any(|order| dates::read(text, *order).is_some()) => {
                return Err(misfit("has another order than the rest, or than --date-order. Correct it"));
            }
            None => text.into(),
        }
    } else if kind.is_nested() {
        serde_json::from_str(text).map_err(|_| misfit("is not JSON"))?
    } else {
        text.into()
    }))
}
