//! `+`, `-`, `*`, `/` and `%`. They fail on overflow, where DataFusion's would wrap or give an infinity.
//!
//! Upstream: apache/datafusion#17539 (overflow).

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Datum, Decimal128Array, new_empty_array};
use arrow::buffer::NullBuffer;
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Decimal128Type, Float32Type, Float64Type, i256};
use arrow::error::ArrowError;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::logical_expr::Operator;

use super::casts::{cast, convert, widened};
use super::kernel::{Call, Kernel, Risk};
use super::times;
use super::types::{
    BIGINT, DIGITS_MAX, DOUBLE, INTERVAL, OPEN_SCALE, TIME, adopt, as_decimal, is_moment, operand_type, type_name,
};
use super::value::Value;

pub(super) static KERNELS: &[&Kernel] = &[&ADD, &SUBTRACT, &MULTIPLY, &DIVIDE, &DIVIDE_SAFELY, &REMAINDER, &NEGATE];

static ADD: Kernel = Kernel::new("add", Risk::Overflow, |call| checked(call, Operator::Plus));
static SUBTRACT: Kernel = Kernel::new("subtract", Risk::Overflow, |call| checked(call, Operator::Minus));
static MULTIPLY: Kernel = Kernel::new("multiply", Risk::Overflow, |call| checked(call, Operator::Multiply));
static DIVIDE: Kernel = Kernel::new("divide", Risk::Values, divide);
/// For a divisor that is zero in no row that counts.
static DIVIDE_SAFELY: Kernel = Kernel::new("divide_safely", Risk::Overflow, divide);
static REMAINDER: Kernel = Kernel::new("remainder", Risk::Values, |call| checked(call, Operator::Modulo));
static NEGATE: Kernel =
    Kernel::new("negate", Risk::Overflow, |call| numeric::neg(&call.values[0]).map_err(|_| overflow(call.gives)));

pub(super) fn division_by_zero() -> Error {
    Error::invalid("Division by zero. nullif(divisor, 0) gives NULL instead.")
}

pub(super) fn overflow(kind: &DataType) -> Error {
    Error::invalid(format!("Arithmetic overflow: a result does not fit {}.", type_name(kind)))
}

pub(crate) fn no_operator(left: &Value, operator: impl std::fmt::Display, right: &Value) -> Error {
    let (left, right) = (type_name(&left.kind), type_name(&right.kind));
    Error::invalid(format!("There is no operator {left} {operator} {right}. Cast one side."))
}

pub(crate) fn negative(value: Value) -> Result<Value> {
    let value = if value.is_untyped() { cast(value, &BIGINT)? } else { value };
    match value.kind.clone() {
        kind if kind.is_numeric() || kind == INTERVAL => Ok(NEGATE.call([value], kind)),
        kind => Err(Error::invalid(format!("{} has no negative.", type_name(&kind)))),
    }
}

/// What an untyped operand stands for beside a time.
fn beside_time(value: Value, operator: Operator, other: &Value) -> Result<Value> {
    let is_time = is_moment(&other.kind) || other.kind == TIME;
    match operator {
        _ if !value.is_untyped() => Ok(value),
        Operator::Plus if is_time => cast(value, &INTERVAL),
        Operator::Minus if is_time => cast(value.clone(), &other.kind).or_else(|_| cast(value, &INTERVAL)),
        Operator::Multiply | Operator::Divide if other.kind == INTERVAL => cast(value, &DOUBLE),
        _ => Ok(value),
    }
}

pub(crate) fn operate(left: Value, operator: Operator, right: Value) -> Result<Value> {
    let left = if left.is_untyped() && right.is_untyped() { cast(left, &BIGINT)? } else { left };
    let left = adopt(beside_time(left, operator, &right)?, &right)?;
    let right = adopt(beside_time(right, operator, &left)?, &left)?;
    if (left.kind.is_temporal() || right.kind.is_temporal())
        && let Some(result) = times::operate(&left, operator, &right)?
    {
        return Ok(result);
    }
    let is_sum = matches!(operator, Operator::Plus | Operator::Minus);
    let kind = operand_type(&left.kind, &right.kind).filter(|kind| kind.is_numeric() || (is_sum && *kind == INTERVAL));
    let kind = kind.ok_or_else(|| no_operator(&left, operator, &right))?;
    let is_divisor_safe = right.constant().is_some_and(|divisor| {
        datafusion::common::ScalarValue::new_zero(&right.kind).is_ok_and(|zero| *divisor != zero)
    });
    let kernel = match operator {
        Operator::Plus => &ADD,
        Operator::Minus => &SUBTRACT,
        Operator::Multiply => &MULTIPLY,
        Operator::Divide if is_divisor_safe => &DIVIDE_SAFELY,
        Operator::Divide => &DIVIDE,
        _ => &REMAINDER,
    };
    if !kind.is_decimal() {
        return Ok(kernel.call([cast(left, &kind)?, cast(right, &kind)?], kind));
    }
    let (left, right) = (exact(left)?, exact(right)?);
    let gives = match operator {
        Operator::Divide => quotient_type(&left.kind),
        _ => match arrow_kernel(operator)(&new_empty_array(&left.kind), &new_empty_array(&right.kind)) {
            Ok(none) => none.data_type().clone(),
            Err(_) => {
                return Err(Error::invalid(format!(
                    "A product would have more than {DIGITS_MAX} digits after the point. Round a factor first."
                )));
            }
        },
    };
    Ok(kernel.call([left, right], gives))
}

/// A whole number as a decimal.
pub(super) fn exact(value: Value) -> Result<Value> {
    match as_decimal(&value.kind) {
        Some((precision, scale)) => widened(value, &DataType::Decimal128(precision, scale)),
        None => cast(value, &DataType::Decimal128(DIGITS_MAX, OPEN_SCALE)),
    }
}

fn quotient_type(dividend: &DataType) -> DataType {
    DataType::Decimal128(DIGITS_MAX, as_decimal(dividend).map_or(0, |(_, scale)| scale).max(OPEN_SCALE))
}

/// Divides a sum by its count. That cannot fail on zero, since the sum is NULL wherever the count is 0.
pub(super) fn mean(sum: Value, count: Value) -> Result<Value> {
    if as_decimal(&sum.kind).is_none() {
        return operate(sum, Operator::Divide, count);
    }
    let gives = quotient_type(&sum.kind);
    Ok(DIVIDE_SAFELY.call([exact(sum)?, exact(count)?], gives))
}

fn arrow_kernel(operator: Operator) -> fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError> {
    match operator {
        Operator::Plus => numeric::add,
        Operator::Minus => numeric::sub,
        Operator::Multiply => numeric::mul,
        Operator::Divide => numeric::div,
        _ => numeric::rem,
    }
}

fn checked(call: &Call, operator: Operator) -> Result<ArrayRef> {
    let (left, right) = (call.datum(0), call.datum(1));
    if let Some(result) = small_decimals(operator, left.as_ref(), right.as_ref(), call.gives) {
        return Ok(result);
    }
    let result = arrow_kernel(operator)(left.as_ref(), right.as_ref()).map_err(|error| match error {
        ArrowError::DivideByZero => division_by_zero(),
        _ => overflow(call.gives),
    })?;
    let is_ordinary = match call.gives {
        DataType::Float32 => result.as_primitive::<Float32Type>().values().iter().all(|value| value.is_finite()),
        DataType::Float64 => result.as_primitive::<Float64Type>().values().iter().all(|value| value.is_finite()),
        DataType::Decimal128(..) => {
            let fits = result.as_primitive::<Decimal128Type>().validate_decimal_precision(DIGITS_MAX);
            return fits.map(|()| result.clone()).map_err(|_| overflow(call.gives));
        }
        _ => true,
    };
    if !is_ordinary {
        let values = [&call.values[0], &call.values[1], &result].map(|values| convert(values, &DOUBLE));
        let doubles = Call { values: values.into_iter().collect::<Result<_>>()?, gives: &DOUBLE, ..*call };
        doubles.map3(|left: f64, right: f64, result: f64| match operator {
            Operator::Divide | Operator::Modulo if right == 0.0 && !left.is_nan() => Err(division_by_zero()),
            _ if result.is_infinite() && left.is_finite() && right.is_finite() => Err(overflow(call.gives)),
            _ => Ok(result),
        })?;
    }
    Ok(result)
}

/// A decimal quotient is rounded half away from zero.
fn divide(call: &Call) -> Result<ArrayRef> {
    let scales = [call.kind(0), call.kind(1), call.gives].map(|kind| as_decimal(kind).map_or(0, |(_, scale)| scale));
    if !call.gives.is_decimal() {
        return checked(call, Operator::Divide);
    }
    let factor = i256::from(10).checked_pow((scales[2] - scales[0] + scales[1]).unsigned_abs().into());
    let (small_factor, limit) = (factor.and_then(i256::to_i128), 10_u128.pow(DIGITS_MAX.into()));
    call.map2(|dividend: i128, divisor: i128| {
        let wide = || {
            let (scaled, divisor) = (i256::from_i128(dividend).checked_mul(factor?)?, i256::from_i128(divisor));
            Some((scaled.checked_div(divisor)?.to_i128()?, scaled.checked_rem(divisor)?.to_i128()?))
        };
        let parts = match small_factor.and_then(|factor| dividend.checked_mul(factor)) {
            _ if divisor == 0 => return Err(division_by_zero()),
            Some(scaled) => scaled.checked_div(divisor).zip(scaled.checked_rem(divisor)),
            None => wide(),
        };
        let quotient = parts.and_then(|(whole, rest)| {
            let is_half = rest.unsigned_abs() >= divisor.unsigned_abs() - rest.unsigned_abs();
            whole.checked_add(i128::from(is_half) * dividend.signum() * divisor.signum())
        });
        quotient.filter(|quotient| quotient.unsigned_abs() < limit).ok_or_else(|| overflow(call.gives))
    })
}

/// Decimals that fit in 64 bits cannot overflow 128, and need no check. `None` for any others.
fn small_decimals(operator: Operator, left: &dyn Datum, right: &dyn Datum, kind: &DataType) -> Option<ArrayRef> {
    let (&DataType::Decimal128(_, scale), Operator::Plus | Operator::Minus | Operator::Multiply) = (kind, operator)
    else {
        return None;
    };
    let side = |operand: &dyn Datum| {
        let (values, is_constant) = operand.get();
        let values = values.as_primitive_opt::<Decimal128Type>()?.clone();
        let is_small = values.values().iter().fold(true, |all, value| all & (*value == i128::from(*value as i64)));
        let factor = if operator == Operator::Multiply {
            1
        } else {
            10_i64.checked_pow(scale.checked_sub(values.scale())?.try_into().ok()?)?
        };
        (is_small && !(is_constant && values.null_count() > 0)).then_some((values, is_constant, factor))
    };
    let ((left, is_left_constant, a), (right, is_right_constant, b)) = (side(left)?, side(right)?);
    fn each(left: &[i128], right: &[i128], constants: (bool, bool), combine: impl Fn(i64, i64) -> i128) -> Vec<i128> {
        match (constants, left, right) {
            ((true, false), [left], _) => right.iter().map(|right| combine(*left as i64, *right as i64)).collect(),
            ((false, true), _, [right]) => left.iter().map(|left| combine(*left as i64, *right as i64)).collect(),
            _ => left.iter().zip(right).map(|(left, right)| combine(*left as i64, *right as i64)).collect(),
        }
    }
    let (constants, product) = ((is_left_constant, is_right_constant), |a: i64, b: i64| i128::from(a) * i128::from(b));
    let b = if operator == Operator::Minus { -b } else { b };
    let values = match operator {
        Operator::Multiply => each(left.values(), right.values(), constants, product),
        _ => each(left.values(), right.values(), constants, |left, right| product(left, a) + product(right, b)),
    };
    let nulls =
        NullBuffer::union(left.nulls().filter(|_| !is_left_constant), right.nulls().filter(|_| !is_right_constant));
    Some(Arc::new(Decimal128Array::new(values.into(), nulls).with_data_type(kind.clone())))
}
