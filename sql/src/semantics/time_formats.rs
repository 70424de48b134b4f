//! PostgreSQL's patterns for `to_char`, `to_date` and `to_timestamp`. A pattern with a `%` code is strftime's instead.
//!
//! Upstream: apache/datafusion#5398, which was closed in favour of strftime's patterns.

use std::fmt::Write;

use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use chrono::{Datelike, FixedOffset, NaiveDate, TimeZone, Timelike};

use super::calendar::{DAY, HOUR, MINUTE, SECOND, Zone, micros_of, out_of_range, time_of};
use super::kernel::{Kernel, Risk};
use super::time_text;

pub(super) static KERNELS: &[&Kernel] = &[&FORMAT, &SCAN];

pub(super) static FORMAT: Kernel = Kernel::new("format_time", Risk::Values, |call| {
    let (zone, has_zone) = (Zone::of(call.kind(0))?, matches!(call.kind(0), DataType::Timestamp(_, Some(_))));
    call.map2(|moment: i64, pattern: &str| match is_strftime(pattern) {
        true => strftime(moment, zone, pattern),
        false => pieces(pattern).map(|piece| piece.print(moment, zone, has_zone)).collect(),
    })
});
pub(super) static SCAN: Kernel = Kernel::new("scan_time", Risk::Values, |call| {
    let zone = Zone::of(call.gives)?;
    call.map2(|text: &str, pattern: &str| {
        scan(text, pattern, zone)
            .ok_or_else(|| Error::invalid(format!("'{text}' is not a time of the form '{pattern}'.")))
    })
});

/// A longer one stands before any that it begins with.
const CODES: &[&str] = &[
    "A.M.", "P.M.", "AM", "PM", "AD", "BC", "CC", "DAY", "DDD", "DD", "DY", "D", "FF1", "FF2", "FF3", "FF4", "FF5",
    "FF6", "HH24", "HH12", "HH", "IDDD", "ID", "IW", "IYYY", "IYY", "IY", "I", "J", "MI", "MM", "MONTH", "MON", "MS",
    "OF", "Q", "RM", "SSSSS", "SSSS", "SS", "TZH", "TZM", "TZ", "US", "WW", "W", "Y,YYY", "YYYY", "YYY", "YY", "Y",
];
const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const ROMAN_MONTHS: [&str; 12] = ["I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII"];

pub(super) fn is_strftime(pattern: &str) -> bool {
    pattern
        .split('%')
        .skip(1)
        .any(|code| code.starts_with(|first: char| first.is_ascii_alphanumeric() || "-_.:#+".contains(first)))
}

fn strftime(moment: i64, zone: Zone, pattern: &str) -> Result<String> {
    let offset = FixedOffset::east_opt((zone.offset(moment) / SECOND) as i32).ok_or_else(out_of_range)?;
    let mut text = String::new();
    write!(text, "{}", offset.from_utc_datetime(&time_of(moment)?).format(pattern))
        .map_err(|_| Error::invalid(format!("'{pattern}' has a % code that is not known.")))?;
    Ok(text)
}

enum Piece<'a> {
    Text(&'a str),
    Code {
        code: &'static str,
        /// Its case is that of the result.
        written: &'a str,
        /// After `FM`.
        is_unpadded: bool,
        /// `TH` or `th`.
        ordinal: Option<&'a str>,
    },
}

fn split_word<'a>(text: &'a str, word: &str) -> Option<(&'a str, &'a str)> {
    text.split_at_checked(word.len()).filter(|(start, _)| start.eq_ignore_ascii_case(word))
}

fn pieces(mut rest: &str) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || {
        let prefix = ["FM", "TM", "FX"].into_iter().find_map(|prefix| split_word(rest, prefix));
        let body = prefix.map_or(rest, |(_, body)| body);
        // Only a name may mix the cases, so that `Dd` is twice `D`.
        let is_code = |written: &str, code: &str| {
            written == code || written == code.to_lowercase() || ["Day", "Dy", "Month", "Mon"].contains(&written)
        };
        let found = CODES.iter().find_map(|code| {
            split_word(body, code).filter(|(written, _)| is_code(written, code)).map(|parts| (*code, parts))
        });
        if let Some((code, (written, after))) = found {
            let ordinal = split_word(after, "TH");
            rest = ordinal.map_or(after, |(_, after)| after);
            let is_unpadded = prefix.is_some_and(|(prefix, _)| !prefix.eq_ignore_ascii_case("FX"));
            return Some(Piece::Code { code, written, is_unpadded, ordinal: ordinal.map(|(suffix, _)| suffix) });
        }
        let text;
        (text, rest) = match body.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').unwrap_or((quoted, "")),
            None if body.starts_with("\\\"") => body[1..].split_at(1),
            None => body.split_at(body.chars().next()?.len_utf8()),
        };
        Some(Piece::Text(text))
    })
}

impl Piece<'_> {
    fn print(&self, moment: i64, zone: Zone, has_zone: bool) -> Result<String> {
        let (code, written, is_unpadded, ordinal) = match *self {
            Self::Text(text) => return Ok(text.to_owned()),
            Self::Code { code, written, is_unpadded, ordinal } => (code, written, is_unpadded, ordinal),
        };
        let (reading, offset) = (zone.reading(moment), zone.offset(moment));
        let (time, is_afternoon) = (time_of(reading)?, reading.rem_euclid(DAY) >= 12 * HOUR);
        let word = |word: &str, width: usize| {
            let word = if is_unpadded { word.to_owned() } else { format!("{word:width$}") };
            Ok(match written {
                _ if written == code => word.to_uppercase(),
                _ if written == code.to_lowercase() => word.to_lowercase(),
                _ => word,
            })
        };
        let last_digits = |year: i32| (i64::from(year) % 10_i64.pow(code.len() as u32), code.len());
        let fraction =
            |digits: u32| Ok(format!("{:01$}", reading.rem_euclid(SECOND) / 10_i64.pow(6 - digits), digits as usize));
        let (number, width): (i64, usize) = match code {
            "AM" | "PM" => return word(if is_afternoon { "PM" } else { "AM" }, 0),
            "A.M." | "P.M." => return word(if is_afternoon { "P.M." } else { "A.M." }, 0),
            "AD" | "BC" => return word(if time.year() > 0 { "AD" } else { "BC" }, 0),
            "DAY" => return word(&time.format("%A").to_string(), 9),
            "DY" => return word(&time.weekday().to_string(), 0),
            "MONTH" => return word(MONTHS[time.month0() as usize], 9),
            "MON" => return word(&MONTHS[time.month0() as usize][..3], 0),
            "RM" => return word(ROMAN_MONTHS[time.month0() as usize], 4),
            "TZ" => return word(&if has_zone { zone.abbreviation(moment)? } else { String::new() }, 0),
            "OF" => return Ok(time_text::offset(offset / MINUTE * MINUTE)),
            "TZH" => return Ok(format!("{}{:02}", if offset < 0 { '-' } else { '+' }, offset.abs() / HOUR)),
            "Y,YYY" => return Ok(format!("{},{:03}", time.year() / 1000, time.year() % 1000)),
            "MS" => return fraction(3),
            "US" => return fraction(6),
            "FF1" | "FF2" | "FF3" | "FF4" | "FF5" | "FF6" => return fraction(code[2..].parse().unwrap_or(6)),
            "TZM" => (offset.abs() % HOUR / MINUTE, 2),
            "CC" => (i64::from(time.year() + 99) / 100, 2),
            "YYYY" => (time.year().into(), 4),
            "YYY" | "YY" | "Y" => last_digits(time.year()),
            "IYYY" => (time.iso_week().year().into(), 4),
            "IYY" | "IY" | "I" => last_digits(time.iso_week().year()),
            "Q" => (time.quarter().into(), 1),
            "MM" => (time.month().into(), 2),
            "WW" => (i64::from(time.ordinal0()) / 7 + 1, 2),
            "W" => (i64::from(time.day0()) / 7 + 1, 1),
            "IW" => (time.iso_week().week().into(), 2),
            "DDD" => (time.ordinal().into(), 3),
            "IDDD" => ((time.iso_week().week0() * 7 + time.weekday().number_from_monday()).into(), 3),
            "DD" => (time.day().into(), 2),
            "D" => (time.weekday().number_from_sunday().into(), 1),
            "ID" => (time.weekday().number_from_monday().into(), 1),
            "J" => (i64::from(time.num_days_from_ce()) + 1_721_425, 1),
            "HH24" => (time.hour().into(), 2),
            "HH12" | "HH" => (time.hour12().1.into(), 2),
            "MI" => (time.minute().into(), 2),
            "SS" => (time.second().into(), 2),
            _ => (time.num_seconds_from_midnight().into(), 1),
        };
        let suffix = match (number % 10, number % 100) {
            (_, 11..=13) | (0 | 4.., _) | (..0, _) => "th",
            (1, _) => "st",
            (2, _) => "nd",
            (3, _) => "rd",
        };
        let suffix = ordinal.map(|written| if written == "TH" { suffix.to_uppercase() } else { suffix.to_owned() });
        let width = if is_unpadded { 0 } else { width };
        Ok(format!("{number:0width$}{}", suffix.unwrap_or_default()))
    }
}

/// Knows the codes that fix a time in one way, and fails on any other.
fn scan(text: &str, pattern: &str, zone: Zone) -> Option<i64> {
    let (mut year, mut month, mut day, mut day_of_year, mut time) = (1, 1, 1, None, 0);
    let (mut is_afternoon, mut offset) = (None, None);
    let (mut rest, mut pieces) = (text, pieces(pattern).peekable());
    while let Some(piece) = pieces.next() {
        let (code, ordinal) = match piece {
            _ if rest.is_empty() => break,
            Piece::Code { code, ordinal, .. } => (code, ordinal),
            Piece::Text(own) if own.contains(char::is_alphanumeric) => {
                rest = rest.get(own.len()..)?;
                continue;
            }
            Piece::Text(_) => {
                let is_before_offset = matches!(pieces.peek(), Some(Piece::Code { code: "TZH" | "OF", .. }));
                let is_separator =
                    |first: char| !(first.is_alphanumeric() || (is_before_offset && "+-".contains(first)));
                rest = rest.strip_prefix(is_separator).unwrap_or(rest);
                continue;
            }
        };
        rest = rest.trim_start();
        let mut take_word = |words: &mut dyn Iterator<Item = &str>| {
            let (place, (_, after)) =
                words.enumerate().find_map(|(place, word)| Some((place, split_word(rest, word)?)))?;
            rest = after;
            Some(place)
        };
        match code {
            "MONTH" => month = take_word(&mut MONTHS.into_iter())? as i64 + 1,
            "MON" => month = take_word(&mut MONTHS.into_iter().map(|name| &name[..3]))? as i64 + 1,
            "AM" | "PM" => is_afternoon = Some(take_word(&mut ["AM", "PM"].into_iter())? == 1),
            "DAY" | "DY" => rest = rest.trim_start_matches(char::is_alphabetic),
            _ => {
                let sign =
                    if matches!(code, "TZH" | "OF") { [1, -1][take_word(&mut ["+", "-"].into_iter())?] } else { 1 };
                let width = match code {
                    _ if !matches!(pieces.peek(), Some(Piece::Code { .. })) => 9,
                    "YYYY" => 4,
                    "DDD" | "MS" => 3,
                    "US" => 6,
                    _ => 2,
                };
                let digits;
                (digits, rest) = rest.split_at(rest.bytes().take(width).take_while(u8::is_ascii_digit).count());
                rest = if ordinal.is_some() { rest.get(2..)? } else { rest };
                match (code, digits.parse::<i64>().ok()?) {
                    ("YYYY", number) => year = number,
                    ("YY", number @ ..100) => year = number + if number < 70 { 2000 } else { 1900 },
                    ("MM", number) => month = number,
                    ("DD", number) => day = number,
                    ("DDD", number) => day_of_year = Some(number as u32),
                    ("HH24", number @ ..24) => time += number * HOUR,
                    ("HH12" | "HH", number @ 1..=12) => time += number % 12 * HOUR,
                    ("MI", number @ ..60) => time += number * MINUTE,
                    ("SS", number @ ..60) => time += number * SECOND,
                    ("MS" | "US" | "FF3" | "FF6", number) => {
                        time += number * 10_i64.pow(6_u32.checked_sub(digits.len() as u32)?)
                    }
                    ("TZH" | "OF", number @ ..16) => offset = Some((sign, number * HOUR)),
                    ("TZM", number @ ..60) => offset.as_mut()?.1 += number * MINUTE,
                    _ => return None,
                }
            }
        }
    }
    let date = match day_of_year {
        Some(day) => NaiveDate::from_yo_opt(year as i32, day),
        None => NaiveDate::from_ymd_opt(year as i32, month as u32, day as u32),
    };
    let afternoon = if is_afternoon == Some(true) && time < 12 * HOUR { 12 * HOUR } else { 0 };
    let reading = micros_of(date.filter(|_| year > 0)?.into()) + time + afternoon;
    let is_cut_short = rest.starts_with(|next: char| next.is_ascii_digit()) || (offset.is_some() && !rest.is_empty());
    (!is_cut_short).then(|| offset.map_or_else(|| zone.moment(reading), |(sign, size)| reading - sign * size))
}
