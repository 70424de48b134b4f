//! Intervals. Months, days and time are kept apart, and a month counts as 30 days where they must be weighed.
//!
//! Upstream: apache/datafusion#13850 (arithmetic) and #8468 (comparing).

use arrow::datatypes::IntervalMonthDayNano as Interval;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::ScalarValue;

use super::calendar::{DAY, SECOND};
use super::casts::cast;
use super::kernel::{Kernel, Risk};
use super::time_text;
use super::types::{DOUBLE, INTERVAL};
use super::value::Value;

pub(super) static KERNELS: &[&Kernel] = &[&MULTIPLY, &DIVIDE, &JUSTIFY_HOURS, &JUSTIFY_DAYS, &JUSTIFY];

pub(super) static MULTIPLY: Kernel = Kernel::new("multiply_interval", Risk::Overflow, |call| {
    call.map2(|span: Interval, factor: f64| scaled(span, |part| part * factor))
});
pub(super) static DIVIDE: Kernel = Kernel::new("divide_interval", Risk::Values, |call| {
    call.map2(|span: Interval, divisor: f64| match divisor == 0.0 {
        true => Err(super::arithmetic::division_by_zero()),
        false => scaled(span, |part| part / divisor),
    })
});
pub(super) static JUSTIFY_HOURS: Kernel = Kernel::new("justify_hours", Risk::Overflow, |call| {
    call.map1(|span: Interval| {
        let micros = i128::from(span.days) * i128::from(DAY) + i128::from(micros(span));
        interval(span.months.into(), micros / i128::from(DAY), micros % i128::from(DAY))
    })
});
pub(super) static JUSTIFY_DAYS: Kernel = Kernel::new("justify_days", Risk::Overflow, |call| {
    call.map1(|span: Interval| {
        let days = i128::from(span.months) * 30 + i128::from(span.days);
        interval(days / 30, days % 30, micros(span).into())
    })
});
pub(super) static JUSTIFY: Kernel = Kernel::new("justify_interval", Risk::Overflow, |call| {
    call.map1(|span: Interval| {
        let (days, micros) = (length(span) / i128::from(DAY), length(span) % i128::from(DAY));
        interval(days / 30, days % 30, micros)
    })
});

fn out_of_range() -> Error {
    Error::invalid("An interval is out of range. Its hours hold up to 292 years.")
}

pub(super) fn interval(months: i128, days: i128, micros: i128) -> Result<Interval> {
    match (months.try_into(), days.try_into(), micros.saturating_mul(1000).try_into()) {
        (Ok(months), Ok(days), Ok(nanoseconds)) => Ok(Interval::new(months, days, nanoseconds)),
        _ => Err(out_of_range()),
    }
}

/// Of its time part.
pub(super) fn micros(span: Interval) -> i64 {
    span.nanoseconds / 1000
}

/// In microseconds. Intervals compare by this.
pub(super) fn length(span: Interval) -> i128 {
    (i128::from(span.months) * 30 + i128::from(span.days)) * i128::from(DAY) + i128::from(micros(span))
}

/// A part of a month becomes days, and a part of a day becomes hours.
fn scaled(span: Interval, scale: impl Fn(f64) -> f64) -> Result<Interval> {
    let to_micros = |value: f64| (value * 1e6).round_ties_even() / 1e6;
    let (months, days) = (scale(span.months.into()), scale(span.days.into()));
    let month_days = to_micros(months.fract() * 30.0);
    let seconds = to_micros((days.fract() + month_days.fract()) * 86_400.0);
    let second_days = (seconds / 86_400.0).trunc();
    let micros = (scale(micros(span) as f64) + (seconds - second_days * 86_400.0) * SECOND as f64).round_ties_even();
    if !micros.is_finite() {
        return Err(out_of_range());
    }
    interval(months as i128, (days.trunc() + month_days.trunc() + second_days) as i128, micros as i128)
}

/// So many of a unit such as `day`.
pub(crate) fn of_unit(count: Value, unit: &str) -> Result<Value> {
    let (months, days, micros) =
        time_text::unit(unit).ok_or_else(|| Error::invalid(format!("{unit} is not a unit of an interval.")))?;
    let one = Value::literal(ScalarValue::IntervalMonthDayNano(Some(Interval::new(months, days, micros * 1000))));
    Ok(MULTIPLY.call([one, cast(count, &DOUBLE)?], INTERVAL))
}
