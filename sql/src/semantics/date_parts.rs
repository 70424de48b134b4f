//! `extract`, `date_trunc` and `date_bin`, over all the years that a timestamp holds.
//!
//! Upstream: apache/datafusion#3996 (decimals) and #25432 (the range of years).

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, IntervalMonthDayNano as Interval};
use asofdb_catalog::model::error::{Error, Result};
use chrono::{Datelike, NaiveDate};

use super::calendar::{DAY, HOUR, MINUTE, SECOND, Zone, date_of, days_of, micros_of, out_of_range, time_of};
use super::casts::cast;
use super::intervals::{interval, length, micros};
use super::kernel::{Call, Kernel, Risk};
use super::time_text;
use super::times::{as_timestamp, shifted};
use super::types::{DATE, INTERVAL, TEXT, TIME, TIMESTAMP, type_name};
use super::value::Value;

pub(super) static KERNELS: &[&Kernel] = &[&EXTRACT, &TRUNCATE, &BIN];

static EXTRACT: Kernel = Kernel::new("extract_field", Risk::Overflow, extract_rows);
static TRUNCATE: Kernel = Kernel::new("truncate_time", Risk::Values, truncate_rows);
/// Takes the stride, the time and the origin.
pub(super) static BIN: Kernel = Kernel::new("bin_time", Risk::Values, |call| {
    let zone = Zone::of(call.gives)?;
    call.map3(|stride: Interval, moment: i64, origin: i64| match (stride.months, length(stride)) {
        (0, size @ 1..) => {
            let start = i128::from(moment) - (i128::from(moment) - i128::from(origin)).rem_euclid(size);
            i64::try_from(start).map_err(|_| out_of_range())
        }
        (months @ 1.., _) if stride == Interval::new(months, 0, 0) => {
            let month = |moment| time_of(zone.reading(moment)).map(|time| time.year() * 12 + time.month() as i32);
            let whole = (month(moment)? - month(origin)?).div_euclid(months) * months;
            let start = |months| shifted(origin, Interval::new(months, 0, 0), zone);
            if start(whole)? <= moment { start(whole) } else { start(whole.saturating_sub(months)) }
        }
        _ => Err(Error::invalid("The stride of date_bin must be positive, and either whole months or free of them.")),
    })
});

type OfDate = fn(NaiveDate) -> i64;
type OfMicros = fn(i64) -> i64;

/// There is no year 0.
fn year_number(year: i32) -> i64 {
    i64::from(year - i32::from(year <= 0))
}

fn of_date(field: &str) -> Option<OfDate> {
    Some(match field {
        "millennium" => |date| year_number((date.year() + 999).div_euclid(1000)),
        "century" => |date| year_number((date.year() + 99).div_euclid(100)),
        "decade" => |date| date.year().div_euclid(10).into(),
        "year" => |date| year_number(date.year()),
        "isoyear" => |date| year_number(date.iso_week().year()),
        "quarter" => |date| date.quarter().into(),
        "month" => |date| date.month().into(),
        "week" => |date| date.iso_week().week().into(),
        "day" => |date| date.day().into(),
        "doy" => |date| date.ordinal().into(),
        "dow" => |date| date.weekday().num_days_from_sunday().into(),
        "isodow" => |date| date.weekday().number_from_monday().into(),
        _ => return None,
    })
}

/// With the digits after the point that the result counts in.
fn of_clock(field: &str) -> Option<(OfMicros, i8)> {
    Some(match field {
        "hour" => (|time| time / HOUR, 0),
        "minute" => (|time| time % HOUR / MINUTE, 0),
        "second" => (|time| time % MINUTE, 6),
        "millisecond" => (|time| time % MINUTE, 3),
        "microsecond" => (|time| time % MINUTE, 0),
        "nanosecond" => (|time| time % MINUTE * 1000, 0),
        _ => return None,
    })
}

fn of_offset(field: &str) -> Option<OfMicros> {
    Some(match field {
        "timezone" => |offset| offset / SECOND,
        "timezone_hour" => |offset| offset / HOUR,
        "timezone_minute" => |offset| offset % HOUR / MINUTE,
        _ => return None,
    })
}

fn of_span(field: &str) -> Option<fn(Interval) -> i32> {
    Some(match field {
        "millennium" => |span| span.months / 12_000,
        "century" => |span| span.months / 1200,
        "decade" => |span| span.months / 120,
        "year" => |span| span.months / 12,
        "quarter" => |span| if span.months < 0 { span.months % 12 / 3 - 1 } else { span.months % 12 / 3 + 1 },
        "month" => |span| span.months % 12,
        "week" => |span| span.days / 7,
        "day" => |span| span.days,
        _ => return None,
    })
}

fn field_name(written: &str) -> String {
    let name = written.trim_matches(['\'', '"']).to_ascii_lowercase();
    let known = match &name[..] {
        "dayofweek" => "dow",
        "dayofyear" => "doy",
        "isoweek" => "week",
        "centuries" => "century",
        "millennia" | "millenium" => "millennium",
        "y" | "yr" | "yrs" => "year",
        "qtr" => "quarter",
        "mon" | "mons" => "month",
        "w" => "week",
        "d" => "day",
        "h" | "hr" | "hrs" => "hour",
        "m" | "min" | "mins" => "minute",
        "s" | "sec" | "secs" => "second",
        "ms" => "millisecond",
        "us" => "microsecond",
        plural => plural.strip_suffix('s').unwrap_or(plural),
    };
    known.to_owned()
}

/// A decimal, as in PostgreSQL, so that dividing it keeps the remainder.
pub(super) fn extract(field: &str, value: Value) -> Result<Value> {
    let (field, value) = (field_name(field), if value.kind.is_temporal() { value } else { as_timestamp(value)? });
    let has_field = field == "epoch"
        || of_clock(&field).is_some()
        || match value.kind {
            TIME => false,
            INTERVAL => of_span(&field).is_some(),
            DATE | TIMESTAMP => of_date(&field).is_some(),
            _ => of_date(&field).is_some() || of_offset(&field).is_some(),
        };
    if !has_field {
        return Err(Error::invalid(format!("{} has no field {field}.", type_name(&value.kind))));
    }
    let gives = match of_clock(&field) {
        _ if field == "epoch" => DataType::Decimal128(24, if value.kind == DATE { 0 } else { 6 }),
        clock => DataType::Decimal128(11, clock.map_or(0, |(_, scale)| scale)),
    };
    Ok(EXTRACT.call([value, cast(Value::literal(field), &TEXT)?], gives))
}

fn extract_rows(call: &Call) -> Result<ArrayRef> {
    let (field, zone) = (call.argument::<&str>(1)?(0).unwrap_or_default(), Zone::of(call.kind(0))?);
    let (of_date, of_clock) = (of_date(field), of_clock(field).map(|(of_clock, _)| of_clock));
    let (of_span, of_offset) = (of_span(field), of_offset(field));
    match *call.kind(0) {
        DATE => call.map1(|days: i32| {
            Ok(i128::from(match (of_date, of_clock) {
                (Some(of_date), _) => of_date(date_of(days)?),
                (_, Some(_)) => 0,
                _ => i64::from(days) * (DAY / SECOND),
            }))
        }),
        INTERVAL => call.map1(|span: Interval| {
            Ok(match (of_span, of_clock) {
                (Some(of_span), _) => i128::from(of_span(span)),
                (_, Some(of_clock)) => of_clock(micros(span)).into(),
                // A whole year has 365.25 days.
                _ => length(span) + i128::from(span.months / 12) * i128::from(5 * DAY + 6 * HOUR),
            })
        }),
        _ => call.map1(|moment: i64| {
            Ok(i128::from(match (of_date, of_clock, of_offset) {
                (Some(of_date), ..) => of_date(date_of(zone.reading(moment).div_euclid(DAY) as i32)?),
                (_, Some(of_clock), _) => of_clock(zone.reading(moment).rem_euclid(DAY)),
                (.., Some(of_offset)) => of_offset(zone.offset(moment)),
                _ => moment,
            }))
        }),
    }
}

pub(super) fn truncate(unit: Value, value: Value) -> Result<Value> {
    let value = if matches!(value.kind, TIME | INTERVAL) { value } else { as_timestamp(value)? };
    let gives = value.kind.clone();
    Ok(TRUNCATE.call([cast(unit, &TEXT)?, value], gives))
}

fn truncate_rows(call: &Call) -> Result<ArrayRef> {
    let mut last = None;
    let mut size_of = |name| match last.filter(|(known, _)| *known == name) {
        Some((_, size)) => Ok(size),
        None => match time_text::unit(&field_name(name)) {
            Some(size) => Ok(last.insert((name, size)).1),
            None => Err(Error::invalid(format!("date_trunc has no unit '{name}'. Write one such as 'month'."))),
        },
    };
    if *call.gives == INTERVAL {
        return call.map2(|unit: &str, span: Interval| match size_of(unit)? {
            (0, 0, size) => interval(span.months.into(), span.days.into(), (micros(span) / size * size).into()),
            (0, size, _) => Ok(Interval::new(span.months, span.days / size * size, 0)),
            (size, ..) => Ok(Interval::new(span.months / size * size, 0, 0)),
        });
    }
    let (zone, is_time) = (Zone::of(call.gives)?, *call.gives == TIME);
    call.map2(|unit: &str, moment: i64| {
        let reading = zone.reading(moment);
        let date = date_of(reading.div_euclid(DAY) as i32)?;
        let start = match size_of(unit)? {
            (0, 0, size) => return Ok(moment - reading.rem_euclid(size)),
            _ if is_time => return Ok(0),
            (0, 1, _) => date,
            (0, ..) => date_of(days_of(date) - date.weekday().num_days_from_monday() as i32)?,
            (size, ..) => {
                // Centuries begin with the year 1, and decades with 0.
                let (month, first) = (date.year() * 12 + date.month0() as i32, if size > 120 { 12 } else { 0 });
                let month = month - (month - first).rem_euclid(size);
                let start = NaiveDate::from_ymd_opt(month.div_euclid(12), month.rem_euclid(12) as u32 + 1, 1);
                start.ok_or_else(out_of_range)?
            }
        };
        Ok(zone.moment(micros_of(start.into())))
    })
}
