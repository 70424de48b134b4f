//! What one cell of a workbook means. A sheet stores dates, times and codes as doubles, and only their formats tell them apart.

use calamine::{DataRef, ExcelDateTime};
use chrono::{NaiveTime, TimeDelta};
use serde::{Deserialize, Serialize};

use super::guess::Guess;
use crate::spreadsheet::{DAY_MILLIS, DIGITS_MAX, origin, significant_digits};

/// A result that needs only so many digits was meant to be exact, as 0.1 + 0.2 is.
const MEANT_DIGITS_MAX: usize = 12;
const FRACTION_DIGITS_MAX: usize = 18;
/// From here on, a double does not hold every whole number.
const WHOLE_MAX: f64 = (1_u64 << 53) as f64;
/// Excel counts a 29 February 1900, so days before it have another origin.
const FALSE_LEAP_DAY: i64 = 60;
const DAYS_TO_1904: i64 = 1462;
const LAST_DAY: i64 = 2_958_465;

#[derive(Serialize, Deserialize)]
pub(super) enum Cell {
    /// Also a date, as ISO writes it.
    Text(String),
    /// With all the digits of its double, and at least the decimals that its format shows.
    Number(String),
    Boolean(bool),
    Time(String),
    /// Such as `#DIV/0!`.
    Error(String),
    /// A number that is formatted as a date, and is none.
    NoDate(String),
}

/// The part of a number format that is for positive numbers, in lower case, less its colours, locales and quoted words.
fn pattern(format: &str) -> String {
    let (mut pattern, mut characters) = (String::new(), format.chars());
    while let Some(character) = characters.next() {
        match character {
            ';' => break,
            '"' => drop(characters.find(|next| *next == '"')),
            '[' => drop(characters.find(|next| *next == ']')),
            '_' | '*' => drop(characters.next()),
            '\\' => pattern.extend(characters.next().filter(|next| !next.is_alphanumeric())),
            _ => pattern.push(character.to_ascii_lowercase()),
        }
    }
    pattern
}

/// A postal code or the like, as a format such as `00000` or `000-00-0000` shows it.
fn code(digits: &str, pattern: &str) -> Option<String> {
    let is_code = pattern.starts_with("00") && pattern.ends_with('0') && pattern.chars().all(|own| "0- ".contains(own));
    if !is_code || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let mut digits = digits.chars().rev();
    let mut shown: Vec<char> =
        pattern.chars().rev().map(|own| if own == '0' { digits.next().unwrap_or('0') } else { own }).collect();
    shown.extend(digits);
    Some(shown.into_iter().rev().collect())
}

fn number(value: f64, pattern: &str) -> Cell {
    let text = value.to_string();
    if !value.is_finite() {
        return Cell::Text(text);
    }
    if let Some(code) = code(&text, pattern) {
        return Cell::Text(code);
    }
    let shown = pattern.split_once('.').map_or(0, |(_, rest)| rest.bytes().take_while(|byte| *byte == b'0').count());
    let wanted = if pattern.contains("e+") { 0 } else { shown + 2 * usize::from(pattern.contains('%')) };
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    Cell::Number(if wanted > fraction.len() { format!("{whole}.{fraction:0<wanted$}") } else { text })
}

/// To the millisecond, which is as fine as a spreadsheet keeps them.
fn moment(value: &ExcelDateTime, pattern: &str, is_1904: bool) -> Option<Cell> {
    let millis = (value.as_f64() * DAY_MILLIS as f64).round() as i64;
    let (days, rest) = (millis.div_euclid(DAY_MILLIS), millis.rem_euclid(DAY_MILLIS));
    let time = NaiveTime::MIN + TimeDelta::milliseconds(rest);
    if value.is_duration() {
        let (sign, millis) = (if millis < 0 { "-" } else { "" }, millis.checked_abs()?);
        let within_hour = NaiveTime::MIN + TimeDelta::milliseconds(millis % 3_600_000);
        return Some(Cell::Text(format!("{sign}{:02}:{}", millis / 3_600_000, within_hour.format("%M:%S%.f"))));
    }
    if days == 0 && !pattern.contains(['y', 'd']) {
        return Some(Cell::Time(time.to_string()));
    }
    let days = match days {
        0.. if is_1904 => days + DAYS_TO_1904,
        1..FALSE_LEAP_DAY => days + 1,
        _ => Some(days).filter(|days| *days > FALSE_LEAP_DAY)?,
    };
    let date = origin() + TimeDelta::days(Some(days).filter(|days| *days <= LAST_DAY)?);
    Some(Cell::Text(if rest > 0 || pattern.contains('h') { format!("{date} {time}") } else { date.to_string() }))
}

impl Cell {
    /// `None` if it is empty.
    pub(super) fn of(value: &DataRef, format: &str, is_1904: bool) -> Option<Self> {
        Some(match value {
            DataRef::Empty => return None,
            DataRef::Int(value) => Self::Number(value.to_string()),
            DataRef::Float(value) => number(*value, &pattern(format)),
            DataRef::Bool(value) => Self::Boolean(*value),
            DataRef::SharedString(text) => Self::Text((*text).to_owned()),
            DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => Self::Text(text.clone()),
            DataRef::DateTime(value) => {
                moment(value, &pattern(format), is_1904).unwrap_or_else(|| Self::NoDate(value.as_f64().to_string()))
            }
            DataRef::Error(error) => Self::Error(error.to_string()),
        })
        .filter(|cell| !cell.text().is_empty())
    }

    pub(super) fn text(&self) -> &str {
        match self {
            Self::Text(text) | Self::Number(text) | Self::Time(text) | Self::Error(text) | Self::NoDate(text) => text,
            Self::Boolean(true) => "true",
            Self::Boolean(false) => "false",
        }
    }
}

/// A cell's number for a column that is exact, without the noise of binary arithmetic. `None` if it may have lost whole digits.
pub(super) fn exact(number: &str) -> Option<String> {
    let value = number.parse::<f64>().ok().filter(|value| value.abs() < WHOLE_MAX)?;
    if significant_digits(number) <= DIGITS_MAX || value.fract() == 0.0 {
        return Some(number.to_owned());
    }
    let shown = format!("{value:.0$e}", DIGITS_MAX - 1).parse::<f64>().ok()?.to_string();
    Some(if significant_digits(&shown) <= MEANT_DIGITS_MAX { shown } else { number.to_owned() })
}

/// A fraction that does not end, as a third does not, is a float.
pub(super) fn guess(number: &str) -> Guess {
    let ends = |exact: &String| match exact.split_once('.') {
        Some((_, fraction)) => significant_digits(exact) <= DIGITS_MAX && fraction.len() <= FRACTION_DIGITS_MAX,
        None => true,
    };
    exact(number).filter(ends).map_or(Guess::Double, |exact| Guess::of_number(&exact))
}
