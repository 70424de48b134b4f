//! Dates, times and intervals as text: what a cast reads and prints.
//!
//! Upstream: apache/datafusion#8282 (dates and times at large) and #11271 (intervals).

use std::fmt::Write;

use arrow::datatypes::IntervalMonthDayNano;
use asofdb_catalog::model::error::Result;
use chrono::NaiveDate;

use super::calendar::{DAY, HOUR, MINUTE, SECOND, Zone, micros_of, time_of};
use super::intervals;

pub(super) struct Written {
    pub date: NaiveDate,
    time: i64,
    pub zone: Option<Zone>,
}

impl Written {
    pub(super) fn reading(&self) -> i64 {
        micros_of(self.date.into()) + self.time
    }
}

fn digits(text: &str) -> Option<u32> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

fn split_where(text: &str, is_end: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(is_end).unwrap_or(text.len()))
}

/// The year comes first, since `01/02/2024` is two dates.
pub(super) fn moment(text: &str) -> Option<Written> {
    let (date, rest) = split_where(text.trim(), |letter| letter.is_whitespace() || letter.is_ascii_alphabetic());
    let (year, month, day) = match date.split(['-', '/']).collect::<Vec<_>>()[..] {
        [year, month, day] if year.len() >= 4 => (year, month, day),
        [all] if all.len() == 8 => (all.get(..4)?, all.get(4..6)?, all.get(6..)?),
        _ => return None,
    };
    let year = digits(year).filter(|year| *year > 0)?.try_into().ok()?;
    let date = NaiveDate::from_ymd_opt(year, digits(month)?, digits(day)?)?;
    let rest = rest.strip_prefix(['T', 't']).unwrap_or(rest).trim_start();
    let (time, zone) =
        if rest.starts_with(|first: char| first.is_ascii_digit()) { time_of_day(rest)? } else { (0, rest) };
    Some(Written { date, time, zone: if zone.is_empty() { None } else { Some(Zone::named(zone).ok()?) } })
}

/// With the text that follows.
fn time_of_day(text: &str) -> Option<(i64, &str)> {
    let (clock, rest) = split_where(text, |letter| !letter.is_ascii_digit() && !":.".contains(letter));
    let (mut time, mut rest) = (hours_and_less(clock)?, rest.trim_start());
    let (word, after) = split_where(rest, char::is_whitespace);
    if let Some(half) = ["am", "pm"].iter().position(|half| word.eq_ignore_ascii_case(half)) {
        (time, rest) =
            ((time < 13 * HOUR).then_some(time % (12 * HOUR))? + half as i64 * 12 * HOUR, after.trim_start());
    }
    (time <= DAY).then_some((time, rest))
}

/// `9:14`, or `09:14:05.25`.
fn hours_and_less(text: &str) -> Option<i64> {
    let (hours, minutes, seconds) = match text.split(':').collect::<Vec<_>>()[..] {
        [hours, minutes] => (hours, minutes, "0"),
        [hours, minutes, seconds] => (hours, minutes, seconds),
        _ => return None,
    };
    let (seconds, fraction) = seconds.split_once('.').unwrap_or((seconds, "0"));
    let fraction: f64 = format!("0.{fraction}").parse().ok()?;
    let (minutes, seconds) =
        (digits(minutes).filter(|count| *count < 60)?, digits(seconds).filter(|count| *count <= 60)?);
    let micros = i64::from(minutes) * MINUTE + i64::from(seconds) * SECOND + (fraction * 1e6).round_ties_even() as i64;
    i64::from(digits(hours)?).checked_mul(HOUR)?.checked_add(micros)
}

pub(super) fn time(text: &str) -> Option<i64> {
    let alone = time_of_day(text.trim()).filter(|(_, zone)| zone.is_empty() || Zone::named(zone).is_ok());
    let with_date = || moment(text).filter(|_| text.contains(':')).map(|written| written.time);
    alone.map(|(time, _)| time).or_else(with_date).filter(|time| *time < DAY)
}

/// One of a unit, in months, days and microseconds.
pub(super) fn unit(name: &str) -> Option<(i32, i32, i64)> {
    Some(match name {
        "millennium" | "millennia" | "millenniums" => (12_000, 0, 0),
        "century" | "centuries" => (1200, 0, 0),
        "decade" | "decades" => (120, 0, 0),
        "y" | "yr" | "yrs" | "year" | "years" => (12, 0, 0),
        "quarter" | "quarters" => (3, 0, 0),
        "mon" | "mons" | "month" | "months" => (1, 0, 0),
        "w" | "week" | "weeks" => (0, 7, 0),
        "d" | "day" | "days" => (0, 1, 0),
        "h" | "hr" | "hrs" | "hour" | "hours" => (0, 0, HOUR),
        "m" | "min" | "mins" | "minute" | "minutes" => (0, 0, MINUTE),
        "s" | "sec" | "secs" | "second" | "seconds" => (0, 0, SECOND),
        "ms" | "msec" | "msecs" | "millisecond" | "milliseconds" => (0, 0, 1000),
        "us" | "usec" | "usecs" | "microsecond" | "microseconds" => (0, 0, 1),
        _ => return None,
    })
}

#[derive(Default)]
struct Sum {
    months: i128,
    days: i128,
    micros: i128,
}

impl Sum {
    /// A part of a year is whole months, one of a month is days, and one of a day is hours.
    fn add(&mut self, number: &str, (months, days, micros): (i32, i32, i64)) -> Option<()> {
        let number: f64 = number.parse().ok().filter(|number: &f64| number.abs() < 1e17)?;
        let (whole, part) = (number.trunc() as i128, number.fract());
        let part_days = part * f64::from(if months == 1 { 30 } else { days });
        self.months += whole * i128::from(months)
            + if months > 1 { (part * f64::from(months)).round_ties_even() as i128 } else { 0 };
        self.days += whole * i128::from(days) + part_days as i128;
        let part_micros = part_days.fract() * DAY as f64 + part * micros as f64;
        self.micros += whole * i128::from(micros) + part_micros.round_ties_even() as i128;
        Some(())
    }
}

/// `1 year 2 mons`, `3 days 04:05:06 ago`, `1-2` or `P1Y2M3DT4H`. A number alone is seconds.
pub(super) fn interval(text: &str) -> Option<IntervalMonthDayNano> {
    let text = text.trim().to_ascii_lowercase();
    let (is_iso, mut has_time) = (text.starts_with('p'), false);
    let (mut rest, sign) = text.strip_suffix("ago").map_or((&text[..], 1), |rest| (rest, -1));
    let mut sum = Sum::default();
    rest = rest.strip_prefix(['@', 'p']).unwrap_or(rest).trim_start();
    loop {
        if let Some(after) = rest.strip_prefix('t').filter(|_| is_iso) {
            (rest, has_time) = (after, true);
        }
        let (number, after) = split_where(rest, |letter| !letter.is_ascii_digit() && !"+-.:".contains(letter));
        let (name, after) = match is_iso {
            true => after.split_at_checked(1)?,
            false => split_where(after.trim_start(), |letter| !letter.is_ascii_alphabetic()),
        };
        rest = after.trim_start_matches([' ', ',']);
        let (own_sign, size) = (if number.starts_with('-') { -1 } else { 1 }, number.trim_start_matches(['+', '-']));
        match name {
            "" if size.contains(':') => sum.micros += own_sign * i128::from(hours_and_less(size)?),
            "" if let Some((years, months)) = size.split_once('-') => {
                sum.months += own_sign
                    * (i128::from(digits(years)?) * 12 + i128::from(digits(months).filter(|count| *count < 12)?));
            }
            "" if rest.is_empty() => sum.add(number, unit("second")?)?,
            "" if rest.contains(':') => sum.add(number, unit("day")?)?,
            "m" if is_iso && !has_time => sum.add(number, unit("month")?)?,
            _ => sum.add(number, unit(name)?)?,
        }
        if rest.is_empty() {
            return intervals::interval(sign * sum.months, sign * sum.days, sign * sum.micros).ok();
        }
    }
}

/// Hours may pass 24.
pub(super) fn clock(micros: i64) -> String {
    let whole = format!("{:02}:{:02}:{:02}", micros / HOUR, micros % HOUR / MINUTE, micros % MINUTE / SECOND);
    match micros % SECOND {
        0 => whole,
        fraction => format!("{whole}.{fraction:06}").trim_end_matches('0').to_owned(),
    }
}

/// `+01`, or `-03:30`.
pub(super) fn offset(micros: i64) -> String {
    let size = clock(micros.abs());
    let size = size.strip_suffix(":00").map_or(&size[..], |rest| rest.strip_suffix(":00").unwrap_or(rest));
    format!("{}{size}", if micros < 0 { '-' } else { '+' })
}

pub(super) fn timestamp(moment: i64, zone: Option<Zone>) -> Result<String> {
    let reading = zone.map_or(moment, |zone| zone.reading(moment));
    let ahead = zone.map(|_| offset(reading - moment)).unwrap_or_default();
    Ok(format!("{} {}{ahead}", time_of(reading)?.date(), clock(reading.rem_euclid(DAY))))
}

pub(super) fn span(span: IntervalMonthDayNano) -> String {
    let (mut text, mut follows_minus) = (String::new(), false);
    for (count, name) in [(span.months / 12, "year"), (span.months % 12, "mon"), (span.days, "day")] {
        if count != 0 {
            let (plus, plural) = (if follows_minus && count > 0 { "+" } else { "" }, if count == 1 { "" } else { "s" });
            let _ = write!(text, "{plus}{count} {name}{plural} ");
            follows_minus = count < 0;
        }
    }
    match intervals::micros(span) {
        0 if !text.is_empty() => text.trim_end().to_owned(),
        micros @ ..0 => format!("{text}-{}", clock(-micros)),
        micros => format!("{text}{}{}", if follows_minus { "+" } else { "" }, clock(micros)),
    }
}
