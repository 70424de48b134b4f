//! The order of floats, intervals and JSON, which Arrow compares by their bits, field by field and as text.
//!
//! In SQL, `-0.0` equals `0.0`, every NaN is the same and the greatest, and `24 hours` equals `1 day`.
//!
//! Upstream: apache/datafusion#11108 (negative zero) and #8468 (intervals).

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::{SortOptions, is_null, nullif};
use arrow::datatypes::{DataType, Float32Type, Float64Type, IntervalMonthDayNano as Interval, i256};
use arrow::row::{RowConverter, SortField};
use asofdb_catalog::model::error::{Error, Result};

use super::casts::cast;
use super::intervals::{interval, length};
use super::json_values::order_key;
use super::kernel::{Document, Kernel, Risk};
use super::types::{BIGINT, DIGITS_MAX, DOUBLE, INTERVAL, JSON};
use super::value::Value;

pub(super) static KERNELS: &[&Kernel] = &[&KEY, &NESTED_KEY, &ORDINAL, &FROM_ORDINAL];

static KEY: Kernel = Kernel::new("order_key", Risk::None, |call| match call.kind(0) {
    DataType::Float32 => {
        let plain = |value: f32| if value.is_nan() { f32::NAN } else { value + 0.0 };
        Ok(Arc::new(call.values[0].as_primitive::<Float32Type>().unary::<_, Float32Type>(plain)))
    }
    DataType::Float64 => Ok(Arc::new(call.values[0].as_primitive::<Float64Type>().unary::<_, Float64Type>(plain))),
    &JSON => call.map1(|document: Document| Ok(order_key(&document.parsed()?))),
    _ => call.map1(|span: Interval| Ok(length(span))),
});
static NESTED_KEY: Kernel = Kernel::new("nested_order_key", Risk::None, |call| {
    let rows = RowConverter::new(vec![nulls_last(call.kind(0))])?.convert_columns(&call.values)?;
    Ok(nullif(&rows.try_into_binary()?, &is_null(&call.values[0])?)?)
});
static ORDINAL: Kernel = Kernel::new("ordinal", Risk::None, |call| match call.kind(0) {
    DataType::Float64 => call.map1(|value: f64| Ok(flip(plain(value).to_bits() as i64))),
    _ => call.map1(|span: Interval| {
        let parts = u128::from(span.months as u32) << 32 | u128::from(span.days as u32);
        Ok(i256::from_parts(parts, length(span)))
    }),
});
static FROM_ORDINAL: Kernel = Kernel::new("from_ordinal", Risk::None, |call| match call.gives {
    DataType::Float64 => call.map1(|ordinal: i64| Ok(f64::from_bits(flip(ordinal) as u64))),
    _ => call.map1(|ordinal: i256| {
        let (parts, whole) = ordinal.to_parts();
        let (months, days) = ((parts >> 32) as i32, parts as i32);
        interval(months.into(), days.into(), whole - length(Interval::new(months, days, 0)))
    }),
});

fn nulls_last(kind: &DataType) -> SortField {
    SortField::new_with_options(kind.clone(), SortOptions { descending: false, nulls_first: false })
}

fn plain(value: f64) -> f64 {
    if value.is_nan() { f64::NAN } else { value + 0.0 }
}

/// Between a float's bits and an integer in the same order.
fn flip(bits: i64) -> i64 {
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}

pub(crate) fn needs_key(kind: &DataType) -> bool {
    matches!(*kind, DataType::Float32 | DOUBLE | INTERVAL | JSON)
}

/// What to compare, group and join by in place of `value`.
pub(crate) fn key(value: Value) -> Value {
    match value.kind.clone() {
        INTERVAL => KEY.call([value], DataType::Decimal128(DIGITS_MAX, 0)),
        JSON => KEY.call([value], DataType::Binary),
        kind if needs_key(&kind) => KEY.call([value], kind),
        _ => value,
    }
}

/// Like `key`, but for sorting. Within a list or a struct, NULL is the greatest, whatever `NULLS FIRST` says.
pub(crate) fn sort_key(value: Value) -> Value {
    match value.kind.is_nested() && RowConverter::supports_fields(&[nulls_last(&value.kind)]) {
        true => NESTED_KEY.call([value], DataType::Binary),
        false => key(value),
    }
}

/// A whole number that sorts as `value` does, for `min` and `max`. `from_ordinal` turns it back into the value.
pub(crate) fn ordinal(value: Value) -> Result<Value> {
    Ok(match value.kind {
        JSON => return Err(Error::invalid("JSON has no least or greatest value. Cast it to a number or to text.")),
        INTERVAL => ORDINAL.call([value], DataType::Decimal256(76, 0)),
        DataType::Float32 | DOUBLE => ORDINAL.call([cast(value, &DOUBLE)?], BIGINT),
        _ => value,
    })
}

pub(crate) fn from_ordinal(ordinal: Value, kind: &DataType) -> Result<Value> {
    match *kind {
        INTERVAL => Ok(FROM_ORDINAL.call([ordinal], INTERVAL)),
        DataType::Float32 | DOUBLE => cast(FROM_ORDINAL.call([ordinal], DOUBLE), kind),
        _ => Ok(ordinal),
    }
}
