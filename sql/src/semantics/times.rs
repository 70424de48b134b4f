//! Arithmetic on dates, times and timestamps, on the clock of the value's zone.
//!
//! Upstream: apache/datafusion#19527 (dates) and #13212 (zones).

use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, IntervalMonthDayNano as Interval};
use asofdb_catalog::model::error::{Error, Result};
use chrono::{Datelike, Months, NaiveDate};
use datafusion::logical_expr::Operator;

use super::calendar::{DAY, HOUR, MINUTE, Zone, date_of, micros_of, out_of_range, time_of};
use super::casts::cast;
use super::intervals::{interval, length, micros};
use super::kernel::{Call, Kernel, Output, Risk};
use super::types::{BIGINT, DATE, DOUBLE, INTERVAL, TEXT, TIME, TIMESTAMP, is_moment, wider};
use super::value::Value;
use super::{arithmetic, intervals};

pub(super) static KERNELS: &[&Kernel] =
    &[&ADD_DAYS, &DAYS_BETWEEN, &ADD_INTERVAL, &SPAN_BETWEEN, &AGE, &AT_ZONE, &FROM_EPOCH, &MAKE_TIMESTAMP, &SERIES];

static ADD_DAYS: Kernel = Kernel::new("add_days", Risk::Overflow, |call| {
    call.map2(|date: i32, days: i64| {
        let sum = days.checked_add(date.into()).and_then(|sum| sum.try_into().ok()).ok_or_else(out_of_range)?;
        date_of(sum).map(|_| sum)
    })
});
static DAYS_BETWEEN: Kernel =
    Kernel::new("days_between", Risk::None, |call| call.map2(|a: i32, b: i32| Ok(i64::from(a) - i64::from(b))));
static ADD_INTERVAL: Kernel = Kernel::new("add_interval", Risk::Overflow, |call| {
    let zone = Zone::of(call.gives)?;
    match *call.gives == TIME {
        true => call.map2(|time: i64, span: Interval| Ok((time + micros(span) % DAY).rem_euclid(DAY))),
        false => call.map2(|moment: i64, span: Interval| shifted(moment, span, zone)),
    }
});
static SPAN_BETWEEN: Kernel = Kernel::new("span_between", Risk::Overflow, |call| {
    call.map2(|a: i64, b: i64| {
        let micros = i128::from(a) - i128::from(b);
        interval(0, micros / i128::from(DAY), micros % i128::from(DAY))
    })
});
pub(super) static AGE: Kernel = Kernel::new("age", Risk::Overflow, |call| {
    let zone = Zone::of(call.kind(0))?;
    call.map2(|a: i64, b: i64| {
        let (sign, later, earlier) = if a < b { (-1, b, a) } else { (1, a, b) };
        let (later, earlier) = (zone.reading(later), zone.reading(earlier));
        let (to, from) = (time_of(later)?, time_of(earlier)?);
        let mut months = (to.year() - from.year()) * 12 + to.month() as i32 - from.month() as i32;
        let micros = later.rem_euclid(DAY) - earlier.rem_euclid(DAY);
        let mut days = to.day() as i32 - from.day() as i32 - i32::from(micros < 0);
        if days < 0 {
            (months, days) = (months - 1, days + i32::from(from.num_days_in_month()));
        }
        interval(sign * i128::from(months), sign * i128::from(days), sign * i128::from(micros.rem_euclid(DAY)))
    })
});
static AT_ZONE: Kernel = Kernel::new("at_time_zone", Risk::Values, |call| {
    let (gives_reading, mut last) = (*call.gives == TIMESTAMP, None);
    call.map2(|time: i64, name: &str| {
        let (_, zone) = match last.filter(|(known, _)| *known == name) {
            Some(known) => known,
            None => *last.insert((name, Zone::named(name)?)),
        };
        Ok(if gives_reading { zone.reading(time) } else { zone.moment(time) })
    })
});
/// Takes microseconds.
pub(super) static FROM_EPOCH: Kernel =
    Kernel::new("from_epoch", Risk::Overflow, |call| call.map1(|micros: i64| time_of(micros).map(|_| micros)));
pub(super) static MAKE_TIMESTAMP: Kernel = Kernel::new("make_timestamp", Risk::Values, |call| {
    let (whole, seconds) = ((0..5).map(|place| call.argument::<i64>(place)), call.argument::<f64>(5)?);
    let whole = whole.collect::<Result<Vec<_>>>()?;
    call.each_row(|row| {
        let parts: Option<Vec<i64>> = whole.iter().map(|part| part(row)).collect();
        let (Some(&[year, month, day, hour, minute]), Some(seconds)) = (parts.as_deref(), seconds(row)) else {
            return Ok(None);
        };
        let date = || NaiveDate::from_ymd_opt(year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?);
        let is_time = (0..24).contains(&hour) && (0..60).contains(&minute) && (0.0..=60.0).contains(&seconds);
        let date = date().filter(|_| is_time && year > 0).ok_or_else(out_of_range)?;
        Ok(Some(micros_of(date.into()) + hour * HOUR + minute * MINUTE + (seconds * 1e6).round_ties_even() as i64))
    })
});
/// Takes the first, the last, the step, and whether the last counts.
pub(super) static SERIES: Kernel = Kernel::new("time_series", Risk::Values, series);

/// Months and days go by the calendar, so that a day later is the same time of day.
pub(super) fn shifted(mut moment: i64, span: Interval, zone: Zone) -> Result<i64> {
    if span.months != 0 {
        let (time, months) = (time_of(zone.reading(moment))?, Months::new(span.months.unsigned_abs()));
        let time = if span.months > 0 { time.checked_add_months(months) } else { time.checked_sub_months(months) };
        moment = zone.moment(micros_of(time.ok_or_else(out_of_range)?));
    }
    if span.days != 0 {
        moment = zone.moment(zone.reading(moment).saturating_add(i64::from(span.days).saturating_mul(DAY)));
    }
    let moment = moment.saturating_add(micros(span));
    time_of(moment).map(|_| moment)
}

fn series(call: &Call) -> Result<ArrayRef> {
    let (first, last, step) = (call.argument::<i64>(0)?, call.argument::<i64>(1)?, call.argument::<Interval>(2)?);
    let has_last = call.argument::<bool>(3)?(0) == Some(true);
    let (zone, mut moments, mut lengths, mut is_valid) = (Zone::of(call.kind(0))?, Vec::new(), Vec::new(), Vec::new());
    for row in 0..call.rows {
        let (before, given) = (moments.len(), first(row).zip(last(row)).zip(step(row)));
        if let Some(((mut next, last), step)) = given {
            if length(step) == 0 {
                return Err(Error::invalid("The step of a series cannot be zero."));
            }
            while last.cmp(&next) == length(step).cmp(&0) || (has_last && next == last) {
                moments.push(next);
                next = shifted(next, step, zone)?;
            }
        }
        lengths.push(moments.len() - before);
        is_valid.push(given.is_some());
    }
    let values = i64::array(moments.into_iter().map(|moment| Ok(Some(moment))), call.kind(0))?;
    let element = Arc::new(Field::new_list_field(call.kind(0).clone(), true));
    Ok(Arc::new(ListArray::try_new(element, OffsetBuffer::from_lengths(lengths), values, Some(is_valid.into()))?))
}

/// A date becomes the midnight that starts it.
pub(super) fn as_timestamp(value: Value) -> Result<Value> {
    if matches!(value.kind, DataType::Timestamp(..)) { Ok(value) } else { cast(value, &TIMESTAMP) }
}

/// Casts both to the one type of timestamp that holds them.
pub(super) fn as_timestamps(a: Value, b: Value) -> Result<[Value; 2]> {
    let typed = [&a.kind, &b.kind].into_iter().filter(|kind| is_moment(kind));
    let kind = typed.fold(TIMESTAMP, |kind, own| wider(&kind, own).unwrap_or(kind));
    Ok([cast(a, &kind)?, cast(b, &kind)?])
}

/// A `TIMESTAMPTZ` gives the reading of that zone's clock, and a `TIMESTAMP` is taken for one.
pub(crate) fn at_time_zone(time: Value, zone: Value, zoned: &DataType) -> Result<Value> {
    let (time, gives) = if time.kind == TIMESTAMP { (time, zoned.clone()) } else { (cast(time, zoned)?, TIMESTAMP) };
    Ok(AT_ZONE.call([time, cast(zone, &TEXT)?], gives))
}

/// `None` if the operator does not take these types.
pub(super) fn operate(left: &Value, operator: Operator, right: &Value) -> Result<Option<Value>> {
    use Operator::{Divide, Minus, Multiply, Plus};
    let is_whole = |kind: &DataType| kind.is_integer() || matches!(kind, DataType::Decimal128(_, 0));
    let signed = |value: Value| if operator == Minus { arithmetic::negative(value) } else { Ok(value) };
    let (a, b) = (left.clone(), right.clone());
    Ok(Some(match (&left.kind, operator, &right.kind) {
        (&DATE, Plus | Minus, days) if is_whole(days) => ADD_DAYS.call([a, signed(cast(b, &BIGINT)?)?], DATE),
        (&DATE, Minus, &DATE) => DAYS_BETWEEN.call([a, b], BIGINT),
        (&TIME, Minus, &TIME) => SPAN_BETWEEN.call([a, b], INTERVAL),
        (later, Minus, earlier) if is_moment(later) && is_moment(earlier) => {
            SPAN_BETWEEN.call(as_timestamps(a, b)?, INTERVAL)
        }
        (&TIME, Plus | Minus, &INTERVAL) => ADD_INTERVAL.call([a, signed(b)?], TIME),
        (moment, Plus | Minus, &INTERVAL | &TIME) if is_moment(moment) => {
            let start = as_timestamp(a)?;
            let kind = start.kind.clone();
            ADD_INTERVAL.call([start, signed(cast(b, &INTERVAL)?)?], kind)
        }
        (&INTERVAL, Multiply, number) if number.is_numeric() => {
            intervals::MULTIPLY.call([a, cast(b, &DOUBLE)?], INTERVAL)
        }
        (&INTERVAL, Divide, number) if number.is_numeric() => intervals::DIVIDE.call([a, cast(b, &DOUBLE)?], INTERVAL),
        (number, Multiply, &INTERVAL) if number.is_numeric() => return operate(right, operator, left),
        (other, Plus, moment) if is_moment(moment) && !is_moment(other) => return operate(right, operator, left),
        (&INTERVAL, Plus, &TIME) => return operate(right, operator, left),
        _ => return Ok(None),
    }))
}
