//! The types of a query's values, and the one in which unlike values meet.
//!
//! Upstream: apache/datafusion#14296 (rules of one's own for coercion).

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, IntervalUnit, TimeUnit};
use asofdb_catalog::model::column::ColumnType;
use asofdb_catalog::model::error::{Error, Result};
pub(crate) use asofdb_catalog::model::text_types::{JSON, UUID, is_bytes};
use datafusion::logical_expr::binary::comparison_coercion;

use super::casts::cast;
use super::value::Value;

pub(crate) const TEXT: DataType = DataType::Utf8View;
pub(crate) const BIGINT: DataType = DataType::Int64;
pub(crate) const DOUBLE: DataType = DataType::Float64;
pub(crate) const DATE: DataType = DataType::Date32;
pub(crate) const TIME: DataType = DataType::Time64(TimeUnit::Microsecond);
pub(crate) const TIMESTAMP: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);
pub(crate) const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
pub(crate) const DIGITS_MAX: u8 = 38;
/// The digits after the point that a decimal keeps at least, where PostgreSQL's would have no fixed number.
pub(crate) const OPEN_SCALE: i8 = 10;

/// A type as SQL spells it.
pub fn type_name(kind: &DataType) -> String {
    match (kind, ColumnType::nearest(kind)) {
        (DataType::Interval(_) | DataType::Duration(_), _) => "INTERVAL".to_owned(),
        // Results carry it as a signed number.
        (DataType::UInt64, _) => ColumnType::BigInt.to_string(),
        (_, Some(stored)) => stored.to_string(),
        (DataType::List(element), None) => format!("{}[]", type_name(element.data_type())),
        (DataType::Struct(_), None) => "STRUCT".to_owned(),
        (DataType::Map(..), None) => "MAP".to_owned(),
        (other, None) => other.to_string().to_uppercase(),
    }
}

pub(crate) fn list_of(element: DataType) -> DataType {
    DataType::List(Arc::new(Field::new_list_field(element, true)))
}

pub(crate) fn element_of(kind: &DataType) -> Option<&DataType> {
    match kind {
        DataType::List(element) | DataType::LargeList(element) | DataType::FixedSizeList(element, _) => {
            Some(element.data_type())
        }
        _ => None,
    }
}

/// The type that stands for `kind` in a query, which has one for each sort of value.
pub(crate) fn usual(kind: &DataType) -> DataType {
    match kind {
        DataType::Dictionary(_, values) => usual(values),
        DataType::UInt8 | DataType::UInt16 => DataType::Int32,
        DataType::UInt32 | DataType::UInt64 => BIGINT,
        DataType::Float16 => DataType::Float32,
        DataType::Decimal32(precision, scale)
        | DataType::Decimal64(precision, scale)
        | DataType::Decimal256(precision @ ..=DIGITS_MAX, scale) => DataType::Decimal128(*precision, *scale),
        DataType::Decimal128(_, ..0) => DataType::Decimal128(DIGITS_MAX, 0),
        DataType::Date64 => DATE,
        DataType::Time32(_) | DataType::Time64(_) => TIME,
        DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
        DataType::Interval(_) | DataType::Duration(_) => INTERVAL,
        DataType::LargeUtf8 => TEXT,
        other => other.clone(),
    }
}

pub(crate) fn is_moment(kind: &DataType) -> bool {
    matches!(kind, DataType::Date32 | DataType::Timestamp(..))
}

/// The precision and scale of the decimal that holds each value of an exact type.
pub(crate) fn as_decimal(kind: &DataType) -> Option<(u8, i8)> {
    Some(match kind {
        DataType::Int8 => (3, 0),
        DataType::Int16 => (5, 0),
        DataType::Int32 => (10, 0),
        DataType::Int64 => (20, 0),
        DataType::Decimal128(precision, scale) => (*precision, *scale),
        _ => return None,
    })
}

/// A decimal with room for so many digits before and after the point, as far as there is any.
pub(crate) fn decimal(whole_digits: i16, scale: i8) -> DataType {
    DataType::Decimal128((whole_digits + i16::from(scale)).clamp(1, DIGITS_MAX.into()) as u8, scale)
}

pub(crate) fn whole_digits((precision, scale): (u8, i8)) -> i16 {
    i16::from(precision) - i16::from(scale)
}

/// The type that holds the values of both, as in a `UNION` or a `CASE`.
pub(crate) fn wider(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::{Date32, Float32, Float64, List, Null, Timestamp};
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        _ if a.is_integer() && b.is_integer() => if a.primitive_width() > b.primitive_width() { a } else { b }.clone(),
        _ if let (Some(a), Some(b)) = (as_decimal(a), as_decimal(b)) => {
            decimal(whole_digits(a).max(whole_digits(b)), a.1.max(b.1))
        }
        (Float64, other) | (other, Float64) if other.is_numeric() => Float64,
        (Float32, other) | (other, Float32) if other.is_numeric() => Float32,
        (zoned @ Timestamp(_, Some(_)), other) | (other, zoned @ Timestamp(_, Some(_))) if is_moment(other) => {
            zoned.clone()
        }
        (Timestamp(..), Date32) | (Date32, Timestamp(..)) => TIMESTAMP,
        _ if a.is_string() && !b.is_nested() && !is_bytes(b) => TEXT,
        _ if b.is_string() && !a.is_nested() && !is_bytes(a) => TEXT,
        (List(a), List(b)) => list_of(wider(a.data_type(), b.data_type())?),
        _ if (a.is_nested() && b.is_nested()) || (is_bytes(a) && is_bytes(b)) => comparison_coercion(a, b)?,
        _ => return None,
    })
}

/// The type of a set of results. `what` names the construct in an error.
pub(crate) fn common_type<'a>(values: impl Iterator<Item = &'a Value> + Clone, what: &str) -> Result<DataType> {
    let widen = |kind: DataType, value: &Value| {
        wider(&kind, &value.kind).ok_or_else(|| {
            let (one, other) = (type_name(&kind), type_name(&value.kind));
            Error::invalid(format!("{what} has both {one} and {other}. Cast them to one type."))
        })
    };
    // Beside a date or a time, text is read as one.
    let has_time = values.clone().any(|value| value.kind.is_temporal());
    let is_typed = |value: &&Value| !(value.is_untyped() || has_time && value.kind.is_string());
    let mut kind = values.clone().filter(is_typed).try_fold(DataType::Null, widen)?;
    for value in values.filter(|value| value.is_untyped() && !value.kind.is_null()) {
        kind = match read_as(value, &kind) {
            Ok(read) if !kind.is_null() => widen(kind, &read)?,
            _ => widen(kind, value)?,
        };
    }
    Ok(kind)
}

/// Reads text as a value to go with those of `kind`. A decimal keeps all its digits.
pub(crate) fn read_as(text: &Value, kind: &DataType) -> Result<Value> {
    match (kind, text.constant_text()) {
        (DataType::Decimal128(..), Some(digits)) => {
            let scale =
                asofdb_catalog::json::plain_number(digits.trim()).split_once('.').map_or(0, |(_, tail)| tail.len());
            let scale = scale.min(DIGITS_MAX.into()) as i8;
            cast(text.clone(), &decimal(digits.len().min(99) as i16, scale))
        }
        _ => cast(text.clone(), kind),
    }
}

/// Casts all to their common type.
pub(crate) fn unify(values: Vec<Value>, what: &str) -> Result<(Vec<Value>, DataType)> {
    let kind = common_type(values.iter(), what)?;
    Ok((values.into_iter().map(|value| cast(value, &kind)).collect::<Result<_>>()?, kind))
}

/// Gives an operand that is untyped, or text beside something else, the other's type.
pub(crate) fn adopt(value: Value, other: &Value) -> Result<Value> {
    match value.kind.is_null() || (value.kind.is_string() && !other.kind.is_string() && !other.kind.is_null()) {
        true if value.is_untyped() || other.kind.is_floating() || !other.kind.is_numeric() => {
            read_as(&value, &other.kind)
        }
        true => cast(value, &DataType::Decimal128(DIGITS_MAX, OPEN_SCALE)),
        false => Ok(value),
    }
}

/// The type in which an operator takes two values. Unlike in a set of results, a `REAL` beside another number widens.
pub(crate) fn operand_type(a: &DataType, b: &DataType) -> Option<DataType> {
    wider(a, b).map(|kind| if kind.is_floating() && a != b { DOUBLE } else { kind })
}
