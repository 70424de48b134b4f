//! Casts. DataFusion's own serves only where no value changes, since Arrow truncates, reads clocks in UTC, and prints
//! and parses otherwise than PostgreSQL, and since pruning takes any cast to keep the order.
//!
//! Upstream: apache/datafusion#11886 (rounding).

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, ListArray, MapArray, StructArray, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options, concat, nullif};
use arrow::datatypes::{DataType, Decimal128Type, Field, Float32Type, Int64Type, IntervalMonthDayNano, TimeUnit};
use arrow::util::display::array_value_to_string;
use asofdb_catalog::model::conform::{bytes_of, plain_number};
use asofdb_catalog::model::document::canonical;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::text_types::{canonical_uuid, readable, with_plain_bytes};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Cast, Expr};

use super::calendar::{DAY, Zone, date_of, days_of, micros_of};
use super::kernel::{Call, Kernel, Risk};
use super::types::{
    DATE, DIGITS_MAX, DOUBLE, INTERVAL, JSON, TEXT, TIME, UUID, as_decimal, is_bytes, is_moment, type_name,
    whole_digits,
};
use super::value::Value;
use super::{intervals, list_text, time_text};

pub(super) static KERNELS: &[&Kernel] = &[&CONVERT, &CONVERT_ANY, &TRY_CONVERT];

static CONVERT: Kernel = Kernel::new("convert", Risk::Values, |call| convert(&call.values[0], call.gives));
/// For casts that every value survives.
static CONVERT_ANY: Kernel = Kernel::new("convert_any", Risk::None, |call| convert(&call.values[0], call.gives));
static TRY_CONVERT: Kernel =
    Kernel::new("try_convert", Risk::None, |call| convert_or_null(&call.values[0], call.gives)).giving_nulls();

pub(crate) fn cast(value: Value, to: &DataType) -> Result<Value> {
    let from = &value.kind;
    match &value.expr {
        Expr::Placeholder(Placeholder { id, field: None }) if !to.is_null() => {
            let field = Some(Arc::new(Field::new("", to.clone(), true)));
            Ok(Value { expr: Expr::Placeholder(Placeholder { id: id.clone(), field }), kind: to.clone() })
        }
        _ if from == to => Ok(value),
        // Any other constant that fails is left for a row that needs it, since a `CASE` may guard it.
        Expr::Literal(constant, _) if value.is_untyped() => {
            check(from, to)?;
            Ok(Value::literal(ScalarValue::try_from_array(&convert(&constant.to_array()?, to)?, 0)?))
        }
        _ if keeps_values(from, to) => {
            Ok(Value::new(Expr::Cast(Cast::new(Box::new(value.expr), to.clone())), to.clone()))
        }
        _ => {
            check(from, to)?;
            let cannot_fail =
                to.is_string() || (from.is_numeric() && *to == DOUBLE) || (is_moment(from) && to.is_temporal());
            Ok(if cannot_fail { &CONVERT_ANY } else { &CONVERT }.call([value], to.clone()))
        }
    }
}

/// For an operand of arithmetic, which no comparison needs to see through. `to` must hold all its values.
pub(super) fn widened(value: Value, to: &DataType) -> Result<Value> {
    match value.kind.is_integer() && value.expr.any_column_refs() {
        true => Ok(CONVERT_ANY.call([value], to.clone())),
        false => cast(value, to),
    }
}

pub(crate) fn try_cast(value: Value, to: &DataType) -> Result<Value> {
    if value.kind == *to || value.is_open_parameter() {
        return cast(value, to);
    }
    check(&value.kind, to)?;
    Ok(TRY_CONVERT.call([value], to.clone()))
}

fn check(from: &DataType, to: &DataType) -> Result<()> {
    let is_known = matches!((from, to), (&TIME, &INTERVAL) | (&INTERVAL, &TIME)) || from.is_string() || to.is_string();
    let is_meaningless = (*from == DATE && *to == TIME)
        || (*from == INTERVAL && to.is_numeric())
        || (from.is_numeric() && to.is_binary());
    let is_allowed = match (from, to) {
        (DataType::List(from), DataType::List(to)) => check(from.data_type(), to.data_type()).is_ok(),
        (_, DataType::List(element)) if from.is_string() => check(from, element.data_type()).is_ok(),
        (&JSON, _) => to.is_string() || to.is_numeric() || matches!(*to, DataType::Boolean | JSON),
        (&UUID, _) | (_, &JSON | &UUID) => from.is_null() || from == to || is_known,
        // Arrow would make a list of one element.
        _ if to.is_nested() && !from.is_nested() => from.is_null(),
        _ => is_known || (arrow::compute::can_cast_types(from, to) && !is_meaningless),
    };
    match is_allowed {
        true => Ok(()),
        false => Err(Error::invalid(format!("{} cannot be cast to {}.", type_name(from), type_name(to)))),
    }
}

/// Whether each value stays as it is, so that a comparison means the same before the cast.
pub(crate) fn keeps_values(from: &DataType, to: &DataType) -> bool {
    use DataType::{Decimal128, Null, Timestamp};
    match (from, to) {
        (Null, _) => true,
        _ if from.is_signed_integer() && to.is_signed_integer() => from.primitive_width() <= to.primitive_width(),
        (_, Decimal128(precision, scale)) => as_decimal(from).is_some_and(|own| {
            own.1 <= *scale && (whole_digits(own) <= whole_digits((*precision, *scale)) || *precision == DIGITS_MAX)
        }),
        (Timestamp(from, Some(_)), Timestamp(to, Some(_))) => from == to,
        _ => (from.is_string() && to.is_string()) || (is_bytes(from) && is_bytes(to)),
    }
}

/// The same constant in the narrower type `kind`, if that holds it exactly.
pub(crate) fn narrowed(constant: &ScalarValue, kind: &DataType) -> Option<ScalarValue> {
    let wide = constant.to_array().ok().filter(|wide| keeps_values(kind, wide.data_type()) && !kind.is_null())?;
    let narrow = convert(&wide, kind).ok()?;
    (convert(&narrow, wide.data_type()).ok()? == wide).then(|| ScalarValue::try_from_array(&narrow, 0).ok())?
}

/// Converts values, with NULL for those that fail. On a failure it tries each half, until the bad values stand alone.
fn convert_or_null(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    convert(values, to).or_else(|_| match values.len() / 2 {
        0 => Ok(new_null_array(to, values.len())),
        half => {
            let parts = [values.slice(0, half), values.slice(half, values.len() - half)];
            Ok(concat(&[&convert_or_null(&parts[0], to)?, &convert_or_null(&parts[1], to)?])?)
        }
    })
}

pub(super) fn convert(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    use DataType::{Date32, Decimal128, Float32, Float64, List, Timestamp};
    const MICROS: TimeUnit = TimeUnit::Microsecond;
    let (from, call) = (values.data_type(), Call { values: vec![values.clone()], rows: values.len(), gives: to });
    match (from, to) {
        _ if from == to => Ok(values.clone()),
        // Arrow would check each value against the precision.
        (DataType::Int32 | DataType::Int64, Decimal128(_, 0)) if keeps_values(from, to) => {
            let wide = arrow_cast(values, &DataType::Int64)?;
            let digits = wide.as_primitive::<Int64Type>().unary::<_, Decimal128Type>(i128::from);
            Ok(Arc::new(digits.with_data_type(to.clone())))
        }
        _ if keeps_values(from, to) => arrow_cast(values, to),
        (List(_), List(element)) => {
            let lists = values.as_list::<i32>();
            let elements = convert(lists.values(), element.data_type())?;
            Ok(Arc::new(ListArray::try_new(
                element.clone(),
                lists.offsets().clone(),
                elements,
                lists.nulls().cloned(),
            )?))
        }
        (DataType::Struct(own), DataType::Struct(fields)) if own.len() == fields.len() && has_text_types(to) => {
            let structs = values.as_struct();
            let each = fields.iter().zip(structs.columns()).map(|(field, by_place)| {
                convert(structs.column_by_name(field.name()).unwrap_or(by_place), field.data_type())
            });
            Ok(Arc::new(StructArray::try_new(fields.clone(), each.collect::<Result<_>>()?, structs.nulls().cloned())?))
        }
        (DataType::Map(..), DataType::Map(entry, _)) if has_text_types(to) => {
            let maps = values.as_map();
            let entries =
                convert(&(Arc::new(maps.entries().clone()) as ArrayRef), entry.data_type())?.as_struct().clone();
            Ok(Arc::new(MapArray::try_new(
                entry.clone(),
                maps.offsets().clone(),
                entries,
                maps.nulls().cloned(),
                false,
            )?))
        }
        (&JSON | &UUID, _) if to.is_string() => arrow_cast(values, to),
        (&JSON, _) => {
            let texts = arrow_cast(values, &TEXT)?;
            let texts = nullif(&texts, &BooleanArray::from_unary(texts.as_string_view(), |text| text == "null"))?;
            // A fraction is rounded, as it is from a decimal.
            if to.is_integer() {
                convert(&convert(&texts, &Decimal128(DIGITS_MAX, 0))?, to)
            } else {
                convert(&texts, to)
            }
        }
        _ if from.is_string() => parse(&Call { values: vec![arrow_cast(values, &TEXT)?], ..call }),
        _ if to.is_string() => print(&call),
        // Between decimals, Arrow does round.
        (Decimal128(..), _) if to.is_integer() => arrow_cast(&arrow_cast(values, &Decimal128(DIGITS_MAX, 0))?, to),
        (Decimal128(_, scale), Float64) => call.map1(|unscaled: i128| Ok(decimal_to_double(unscaled, *scale))),
        (Decimal128(..), Float32) => convert(&convert(values, &DOUBLE)?, to),
        (Float64, Float32) => {
            let too_large = |value: f64| value.is_finite() && (value as f32).is_infinite();
            let checked = Call { gives: from, ..call }
                .map1(|value: f64| if too_large(value) { Err(unfit(&float_text(value), to)) } else { Ok(value) });
            arrow_cast(&checked?, to)
        }
        (Float32 | Float64, Decimal128(..)) => {
            // The digits that the float is sure of, so that 3.05 is not 3.0499999523.
            let digits = if *from == Float32 { 5 } else { 14 };
            let wide = Call { values: vec![arrow_cast(values, &DOUBLE)?], ..call };
            wide.map1(|value: f64| parse_decimal(&format!("{value:.digits$e}"), to))
        }
        (Float32 | Float64, _) if to.is_integer() => {
            let wide = Call { values: vec![arrow_cast(values, &DOUBLE)?], gives: &DOUBLE, ..call };
            arrow_cast(&wide.map1(|value: f64| Ok(value.round_ties_even()))?, to)
        }
        (Date32, Timestamp(MICROS, _)) => {
            let zone = Zone::of(to)?;
            call.map1(|days: i32| Ok(zone.moment(micros_of(date_of(days)?.into()))))
        }
        (Timestamp(MICROS, _), Timestamp(MICROS, _)) => {
            let (from, to) = (Zone::of(from)?, Zone::of(to)?);
            call.map1(|moment: i64| Ok(to.moment(from.reading(moment))))
        }
        (Timestamp(MICROS, _), Date32) => {
            let zone = Zone::of(from)?;
            call.map1(|moment: i64| Ok(zone.reading(moment).div_euclid(DAY) as i32))
        }
        (Timestamp(MICROS, _), &TIME) => {
            let zone = Zone::of(from)?;
            call.map1(|moment: i64| Ok(zone.reading(moment).rem_euclid(DAY)))
        }
        (&TIME, &INTERVAL) => call.map1(|time: i64| intervals::interval(0, 0, time.into())),
        (&INTERVAL, &TIME) => call.map1(|span: IntervalMonthDayNano| Ok(intervals::micros(span).rem_euclid(DAY))),
        // A number counts from the epoch, which Arrow would take for a reading of the zone's clock.
        (_, Timestamp(unit, Some(_))) if from.is_numeric() => {
            arrow_cast(&arrow_cast(values, &Timestamp(*unit, Some(asofdb_catalog::model::column::UTC.into())))?, to)
        }
        _ => arrow_cast(values, to),
    }
}

/// Whether it is or holds `JSON` or `UUID`, whose values Arrow's own cast would not check.
pub(super) fn has_text_types(kind: &DataType) -> bool {
    with_plain_bytes(kind) != *kind
}

/// Blames the first value that Arrow cannot cast.
fn arrow_cast(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let converted = cast_with_options(values, to, &CastOptions::default())?;
    let lost = (converted.logical_null_count() > values.logical_null_count())
        .then(|| (0..values.len()).find(|row| converted.is_null(*row) && values.is_valid(*row)));
    match lost.flatten() {
        Some(row) => Err(unfit(&array_value_to_string(values, row)?, to)),
        None => Ok(converted),
    }
}

fn unfit(value: &str, to: &DataType) -> Error {
    let shown: String = value.chars().take(80).collect();
    Error::invalid(format!("Cannot cast '{shown}' to {}. TRY_CAST gives NULL for such a value.", type_name(to)))
}

fn decimal_to_double(unscaled: i128, scale: i8) -> f64 {
    // Both are exact as doubles, so the quotient is rounded once.
    match unscaled.unsigned_abs() < 1 << 53 && (0..=22).contains(&scale) {
        true => unscaled as i64 as f64 / 10_f64.powi(scale.into()),
        false => format!("{unscaled}e{}", -scale).parse().unwrap_or(f64::NAN),
    }
}

/// Rounds half away from zero.
fn parse_decimal(text: &str, kind: &DataType) -> Result<i128> {
    let read = || {
        let (precision, scale) = as_decimal(kind)?;
        let (digits, exponent) = text.trim().split_once(['e', 'E']).unwrap_or((text.trim(), "0"));
        let (is_negative, digits) = (digits.starts_with('-'), digits.strip_prefix(['+', '-']).unwrap_or(digits));
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let digits = [whole, fraction].concat().into_bytes();
        let kept = (whole.len() as i64 + i64::from(scale)).checked_add(exponent.parse::<i32>().ok()?.into())?;
        if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) || kept > digits.len() as i64 + 400 {
            return None;
        }
        let digit = |place: i64| Some(i128::from(digits.get(usize::try_from(place).ok()?)? - b'0'));
        let push = |value: i128, place| value.checked_mul(10)?.checked_add(digit(place).unwrap_or(0));
        let value = (0..kept).try_fold(0, push)?.checked_add(i128::from(digit(kept) >= Some(5)))?;
        (value < 10_i128.pow(precision.into())).then_some(if is_negative { -value } else { value })
    };
    read().ok_or_else(|| unfit(&plain_number(text), kind))
}

fn parse(call: &Call) -> Result<ArrayRef> {
    let to = call.gives;
    let written = |text: &str| time_text::moment(text).ok_or_else(|| unfit(text, to));
    match to {
        DataType::Decimal128(..) => call.map1(|text: &str| parse_decimal(text, to)),
        DataType::Float32 | DataType::Float64 => {
            let number = |text: &str| {
                let number = match to {
                    DataType::Float32 => text.trim().parse::<f32>().ok().map(f64::from),
                    _ => text.trim().parse().ok(),
                };
                let has_digits = text.bytes().any(|byte| byte.is_ascii_digit());
                number.filter(|number| number.is_finite() || !has_digits).ok_or_else(|| unfit(text, to))
            };
            arrow_cast(&Call { values: call.values.clone(), gives: &DOUBLE, ..*call }.map1(number)?, to)
        }
        _ if to.is_signed_integer() => {
            let wide = Call { values: call.values.clone(), gives: &DataType::Int64, ..*call };
            arrow_cast(&wide.map1(|text: &str| text.trim().parse::<i64>().map_err(|_| unfit(text, to)))?, to)
        }
        DataType::List(element) => convert(&list_text::lists(&call.values[0], element.data_type().is_nested())?, to),
        &DATE => call.map1(|text: &str| Ok(days_of(written(text)?.date))),
        &TIME => call.map1(|text: &str| time_text::time(text).ok_or_else(|| unfit(text, to))),
        // As in PostgreSQL, a type with no zone passes over the text's.
        DataType::Timestamp(TimeUnit::Microsecond, None) => call.map1(|text: &str| Ok(written(text)?.reading())),
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            let zone = Zone::of(to)?;
            call.map1(|text: &str| written(text).map(|read| read.zone.unwrap_or(zone).moment(read.reading())))
        }
        &INTERVAL => call.map1(|text: &str| time_text::interval(text).ok_or_else(|| unfit(text, to))),
        &JSON => call.map1(|text: &str| canonical(text).ok_or_else(|| unfit(text, to))),
        &UUID => call.map1(|text: &str| canonical_uuid(text).ok_or_else(|| unfit(text, to))),
        DataType::Binary => {
            let texts = call.values[0].as_string_view().iter();
            let bytes = texts.map(|text| text.map(|text| bytes_of(text).ok_or_else(|| unfit(text, to))).transpose());
            Ok(Arc::new(bytes.collect::<Result<BinaryArray>>()?))
        }
        _ => arrow_cast(&call.values[0], to),
    }
}

fn print(call: &Call) -> Result<ArrayRef> {
    let values = &call.values[0];
    match values.data_type() {
        DataType::Float64 => call.map1(|value: f64| Ok(float_text(value))),
        DataType::Float32 => {
            let values = values.as_primitive::<Float32Type>();
            call.each_row(|row| Ok(values.is_valid(row).then(|| shortest(&format!("{:e}", values.value(row)), 6))))
        }
        &TIME => call.map1(|time: i64| Ok(time_text::clock(time))),
        kind @ DataType::Timestamp(TimeUnit::Microsecond, label) => {
            let zone = Zone::of(kind)?;
            call.map1(|moment: i64| time_text::timestamp(moment, label.as_ref().map(|_| zone)))
        }
        &INTERVAL => call.map1(|span: IntervalMonthDayNano| Ok(time_text::span(span))),
        kind if kind.is_binary() => call.each_row(|row| {
            let hex = values.is_valid(row).then(|| array_value_to_string(values, row)).transpose()?;
            Ok(hex.map(|hex| format!("\\x{hex}")))
        }),
        kind if kind.is_nested() => {
            let values = &readable(values)?;
            call.each_row(|row| Ok(values.is_valid(row).then(|| array_value_to_string(values, row)).transpose()?))
        }
        _ => arrow_cast(values, call.gives),
    }
}

fn float_text(value: f64) -> String {
    shortest(&format!("{value:e}"), 15)
}

/// Prints a float as PostgreSQL does, given its shortest scientific form. That form is kept only for an exponent below -4,
/// or from `plain_max` up.
fn shortest(scientific: &str, plain_max: i32) -> String {
    match scientific.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        None => scientific.replace("inf", "Infinity"),
        Some((digits, 0)) => digits.to_owned(),
        Some((_, exponent)) if (-4..plain_max).contains(&exponent) => plain_number(scientific),
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
    }
}
