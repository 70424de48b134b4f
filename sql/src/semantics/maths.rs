//! Rounding, powers and logarithms. Decimals stay exact, and an argument with no answer is an error.
//!
//! Upstream: apache/datafusion#22271 (arguments with no answer).

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::logical_expr::Operator;

use super::arithmetic::{exact, operate, overflow};
use super::casts::cast;
use super::kernel::{Call, Kernel, Risk};
use super::types::{BIGINT, DIGITS_MAX, DOUBLE, as_decimal, decimal, whole_digits};
use super::value::Value;
use super::{compare, logic};

pub(super) static KERNELS: &[&Kernel] = &[&ROUND, &POWER, &LOGARITHM, &DOUBLE_FUNCTION, &FLOAT_BUCKET];

/// Takes the number, the digits to keep, and the place of a `Rounding`.
static ROUND: Kernel = Kernel::new("round_number", Risk::Overflow, round_rows);
static POWER: Kernel = Kernel::new("raise", Risk::Values, |call| {
    call.map2(|base: f64, exponent: f64| within_range("power", base.powf(exponent), &[base, exponent]))
});
static LOGARITHM: Kernel = Kernel::new("logarithm", Risk::Values, |call| {
    call.map2(|base: f64, number: f64| {
        // The quotient alone gives 2.9999999999999996 for 1000 to the base 10.
        let rough = if base > 0.0 { number.ln() / base.ln() } else { f64::NAN };
        within_range("log", if base.powf(rough.round()) == number { rough.round() } else { rough }, &[base, number])
    })
});
/// Takes the number, and a place in `DOUBLE_FUNCTIONS`.
static DOUBLE_FUNCTION: Kernel = Kernel::new("double_function", Risk::Values, |call| {
    call.map2(|number: f64, place: i64| {
        let (name, function) = DOUBLE_FUNCTIONS[place as usize];
        within_range(name, function(number), &[number])
    })
});
static FLOAT_BUCKET: Kernel = Kernel::new("float_bucket", Risk::Values, |call| {
    let (value, low, high) = (call.argument::<f64>(0)?, call.argument::<f64>(1)?, call.argument::<f64>(2)?);
    let count = call.argument::<i32>(3)?;
    call.each_row(|row| {
        let (Some(value), Some(low), Some(high), Some(count)) = (value(row), low(row), high(row), count(row)) else {
            return Ok(None);
        };
        if value.is_nan() || !low.is_finite() || !high.is_finite() || low == high || !(1..i32::MAX).contains(&count) {
            return Err(Error::invalid("width_bucket needs a number, two different bounds and a positive count."));
        }
        let (share, is_past) = ((value - low) / (high - low), if low < high { value >= high } else { value <= high });
        let within = ((f64::from(count) * share) as i32).min(count - 1) + 1;
        Ok(Some(if is_past { count + 1 } else { within * i32::from(share >= 0.0) }))
    })
});

type DoubleFunction = fn(f64) -> f64;

const DOUBLE_FUNCTIONS: [(&str, DoubleFunction); 11] = [
    ("sqrt", f64::sqrt),
    ("exp", f64::exp),
    ("ln", f64::ln),
    ("log", f64::log10),
    ("log10", f64::log10),
    ("log2", f64::log2),
    ("asin", f64::asin),
    ("acos", f64::acos),
    ("sin", f64::sin),
    ("cos", f64::cos),
    ("tan", f64::tan),
];

fn within_range(name: &str, result: f64, arguments: &[f64]) -> Result<f64> {
    let is_made_up = (result.is_nan() && !arguments.iter().any(|argument| argument.is_nan()))
        || (result.is_infinite() && arguments.iter().all(|argument| argument.is_finite()));
    if is_made_up {
        let arguments: Vec<String> = arguments.iter().map(f64::to_string).collect();
        return Err(Error::invalid(format!("{name}({}) has no value that a DOUBLE holds.", arguments.join(", "))));
    }
    Ok(result)
}

/// `None` if there is no such function here.
pub(super) fn of_double(name: &str, number: &Value) -> Option<Result<Value>> {
    let place = DOUBLE_FUNCTIONS.iter().position(|(known, _)| *known == name)? as i64;
    Some(cast(number.clone(), &DOUBLE).map(|number| DOUBLE_FUNCTION.call([number, Value::literal(place)], DOUBLE)))
}

pub(super) fn power(base: Value, exponent: Value) -> Result<Value> {
    Ok(POWER.call([cast(base, &DOUBLE)?, cast(exponent, &DOUBLE)?], DOUBLE))
}

pub(super) fn logarithm(base: Value, number: Value) -> Result<Value> {
    Ok(LOGARITHM.call([cast(base, &DOUBLE)?, cast(number, &DOUBLE)?], DOUBLE))
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rounding {
    Nearest,
    /// Of two that are as near, the even one.
    NearestEven,
    Down,
    Up,
    TowardsZero,
}

/// As in PostgreSQL, an integer alone becomes a `DOUBLE`, and with `digits` a decimal. A `DOUBLE` alone rounds a half to even.
pub(super) fn round(number: Value, digits: Option<Value>, rounding: Rounding) -> Result<Value> {
    let is_exact = number.kind.is_decimal() || (number.kind.is_integer() && digits.is_some());
    let is_to_even = rounding == Rounding::Nearest && !is_exact && digits.is_none();
    let rounding = if is_to_even { Rounding::NearestEven } else { rounding };
    let digits = cast(digits.unwrap_or(Value::literal(0_i64)), &BIGINT)?;
    let number = if is_exact { exact(number)? } else { cast(number, &DOUBLE)? };
    let gives = as_decimal(&number.kind).map_or(DOUBLE, |own| {
        let room = (i16::from(DIGITS_MAX) - whole_digits(own)).max(own.1.into());
        decimal(whole_digits(own) + 1, digits.constant_integer().map_or(own.1, |kept| kept.clamp(0, room.into()) as i8))
    });
    Ok(ROUND.call([number, digits, Value::literal(rounding as i64)], gives))
}

/// Keeps `digits` after the point, and the scale as it is.
pub(super) fn rounded(unscaled: i128, scale: i8, digits: i64, rounding: Rounding) -> Result<i128> {
    let dropped = i64::from(scale).saturating_sub(digits).clamp(0, 99) as u32;
    let Some(unit) = 10_i128.checked_pow(dropped) else { return Ok(0) };
    let rest = unscaled % unit;
    let step = match rounding {
        Rounding::Nearest if rest.abs() >= unit - rest.abs() => rest.signum(),
        Rounding::Down => rest.signum().min(0),
        Rounding::Up => rest.signum().max(0),
        _ => 0,
    };
    (unscaled - rest).checked_add(step * unit).ok_or_else(|| overflow(&DataType::Decimal128(DIGITS_MAX, scale)))
}

fn round_rows(call: &Call) -> Result<ArrayRef> {
    let place = call.argument::<i64>(2)?(0).unwrap_or_default();
    let rounding =
        [Rounding::Nearest, Rounding::NearestEven, Rounding::Down, Rounding::Up, Rounding::TowardsZero][place as usize];
    let (Some((_, from)), Some((precision, to))) = (as_decimal(call.kind(0)), as_decimal(call.gives)) else {
        return call.map2(|number: f64, digits: i64| {
            let factor = 10_f64.powi(digits.clamp(-308, 308) as i32);
            let whole = match rounding {
                Rounding::NearestEven => number.round_ties_even(),
                Rounding::Nearest => (number * factor).round(),
                Rounding::Down => number.floor(),
                Rounding::Up => number.ceil(),
                Rounding::TowardsZero => (number * factor).trunc(),
            };
            Ok(if whole.is_finite() { whole / factor } else { number })
        });
    };
    let (factor, limit) = (10_i128.pow(from.abs_diff(to).into()), 10_u128.pow(precision.into()));
    call.map2(|unscaled: i128, digits: i64| {
        let value = rounded(unscaled, from, digits, rounding)?;
        let value = if to < from { Some(value / factor) } else { value.checked_mul(factor) };
        value.filter(|value| value.unsigned_abs() < limit).ok_or_else(|| overflow(call.gives))
    })
}

pub(super) fn sign(number: Value) -> Result<Value> {
    let kind = if number.kind.is_decimal() { DataType::Decimal128(1, 0) } else { DOUBLE };
    let number = if number.kind.is_decimal() { number } else { cast(number, &DOUBLE)? };
    let is = |operator| compare::compare(number.clone(), operator, Value::literal(0_i64));
    // NaN is the one value above infinity, and has no sign.
    let mut branches = Vec::new();
    if kind == DOUBLE {
        branches.push((compare::compare(number.clone(), Operator::Gt, Value::literal(f64::INFINITY))?, 0_i64));
    }
    branches.extend([(is(Operator::Gt)?, 1), (is(Operator::Lt)?, -1), (is(Operator::Eq)?, 0)]);
    let branches = branches.into_iter().map(|(when, sign)| Ok((when, cast(Value::literal(sign), &kind)?)));
    logic::case(branches.collect::<Result<_>>()?, None)
}

/// The whole quotient, worked out without rounding.
pub(super) fn whole_quotient(dividend: Value, divisor: Value) -> Result<Value> {
    let (dividend, divisor) = (exact(dividend)?, exact(divisor)?);
    let rest = operate(dividend.clone(), Operator::Modulo, divisor.clone())?;
    let quotient = operate(operate(dividend, Operator::Minus, rest)?, Operator::Divide, divisor)?;
    cast(quotient, &DataType::Decimal128(DIGITS_MAX, 0))
}

pub(super) fn width_bucket(value: Value, low: Value, high: Value, count: Value) -> Result<Value> {
    let numbers = [&value, &low, &high];
    let is_exact = numbers.iter().any(|number| number.kind.is_decimal())
        && numbers.iter().all(|number| as_decimal(&number.kind).is_some());
    let (count, int) = (cast(count, &DataType::Int32)?, DataType::Int32);
    let doubles = numbers.into_iter().map(|number| cast(number.clone(), &DOUBLE)).collect::<Result<Vec<_>>>()?;
    let rough = FLOAT_BUCKET.call(doubles.into_iter().chain([count.clone()]), int.clone());
    if !is_exact {
        return Ok(rough);
    }
    // A float may fall on the wrong side of a bucket's edge, so within the bounds it only checks the arguments.
    let is_within = logic::and(
        compare::compare(rough.clone(), Operator::Gt, Value::literal(0))?,
        compare::compare(rough.clone(), Operator::LtEq, count.clone())?,
    );
    let passed = operate(operate(value, Operator::Minus, low.clone())?, Operator::Multiply, count)?;
    let before = whole_quotient(passed, operate(high, Operator::Minus, low)?)?;
    logic::case(vec![(is_within, cast(operate(before, Operator::Plus, Value::literal(1))?, &int)?)], Some(rough))
}
