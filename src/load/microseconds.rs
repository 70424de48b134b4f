//! A register keeps six digits of a second. Finer times are refused, or rounded under `--round-times`.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use arrow::util::display::array_value_to_string;
use chrono::{Datelike, NaiveDateTime, NaiveTime, TimeDelta};

use super::leaves::{Changed, unreadable};
use super::{Reading, shown};

const DIGITS: usize = 6;
const FRACTION_MAX: u32 = 999_999;
const YEAR_10000_MICROS: i64 = 253_402_300_800_000_000;
pub(super) const DAY_MICROS: i64 = 86_400_000_000;
pub(super) const WAY_OUT: &str = "Give --round-times to round it to microseconds";

pub(super) fn too_fine(time: &str) -> String {
    format!("has '{}', which has more than six digits of a second. {WAY_OUT}", shown(time))
}

/// A half goes to the later microsecond.
pub(super) fn nearest(nanos: i64) -> i64 {
    nanos.saturating_add(500).div_euclid(1000)
}

/// The end of the year 9999 stands for "no end", and rounding must not carry it into a year that few programs can read.
pub(super) fn within_9999(micros: i64) -> i64 {
    micros - i64::from(micros == YEAR_10000_MICROS)
}

/// `None` at the end of a day's times, or of the year 9999.
fn next_second(whole: &str) -> Option<String> {
    if let Ok(time) = whole.parse::<NaiveTime>() {
        let (next, wrapped) = time.overflowing_add_signed(TimeDelta::seconds(1));
        return (wrapped == 0).then(|| next.to_string());
    }
    let next = whole.replacen(' ', "T", 1).parse::<NaiveDateTime>().ok()?.checked_add_signed(TimeDelta::seconds(1))?;
    (next.year() <= 9999).then(|| next.to_string())
}

/// `None` if no digit would be lost.
fn rounded(time: &str) -> Option<String> {
    let (whole, rest) = time.split_once('.').filter(|(whole, _)| whole.contains(':'))?;
    let (fraction, offset) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    let (kept, lost) = fraction.split_at_checked(DIGITS).filter(|(_, lost)| lost.bytes().any(|digit| digit != b'0'))?;
    let micros = kept.parse::<u32>().ok()? + u32::from(lost >= "5");
    Some(match (micros > FRACTION_MAX).then(|| next_second(whole)).flatten() {
        Some(next) => format!("{next}{offset}"),
        None => format!("{whole}.{:06}{offset}", micros.min(FRACTION_MAX)),
    })
}

pub(super) fn of_texts(times: &StringArray, reading: &Reading) -> Changed {
    let each = times.iter().enumerate().map(|(row, time)| match (time, time.and_then(rounded)) {
        (Some(time), Some(_)) if !reading.round_times => Err((row, too_fine(time))),
        (time, rounded) => Ok(rounded.map(Cow::Owned).or(time.map(Cow::Borrowed))),
    });
    Ok(Arc::new(each.collect::<Result<StringArray, _>>()?))
}

/// Anything but nanoseconds stays as it is.
pub(super) fn of_typed(times: &ArrayRef, reading: &Reading) -> Changed {
    let (kind, micros_max) = match times.data_type() {
        DataType::Timestamp(TimeUnit::Nanosecond, zone) => {
            (DataType::Timestamp(TimeUnit::Microsecond, zone.clone()), i64::MAX)
        }
        DataType::Time64(TimeUnit::Nanosecond) => (DataType::Time64(TimeUnit::Microsecond), DAY_MICROS - 1),
        _ => return Ok(times.clone()),
    };
    let nanos = cast(times, &DataType::Int64).map_err(unreadable)?;
    let nanos = nanos.as_primitive::<Int64Type>();
    if !reading.round_times
        && let Some(row) = nanos.iter().position(|nanos| nanos.is_some_and(|nanos| nanos % 1000 != 0))
    {
        return Err((row, too_fine(&array_value_to_string(times, row).unwrap_or_default())));
    }
    // Rounding must not carry a time past the end of its day. One that is past it already is left to be refused.
    let micros: Int64Array = nanos.unary(|nanos| nearest(nanos).min(micros_max.max(nanos / 1000)));
    cast(&micros, &kind).map_err(unreadable)
}
