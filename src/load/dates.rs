//! Dates and times as people write them.

use chrono::{Month, NaiveDate, NaiveTime};
use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Order {
    Dmy,
    Mdy,
    Ymd,
}

pub(super) const ORDERS: [Order; 3] = [Order::Dmy, Order::Mdy, Order::Ymd];
/// As in POSIX, a year of two digits is from 1969 to 2068.
const CENTURY_PIVOT: i32 = 69;
const TEXT_BYTES_MAX: usize = 64;
/// As in 1-Oct-26.
const DIGITS_MIN: usize = 3;

#[derive(PartialEq)]
pub(super) struct Moment {
    /// In ISO 8601.
    pub text: String,
    pub has_time: bool,
    pub has_offset: bool,
}

/// Whether `order` is likely enough for this spelling to be weighed without a flag. Dates with dots begin with the day
/// nearly everywhere, and hardly anyone puts a short year first between slashes.
pub(super) fn is_usual(text: &str, order: Order) -> bool {
    let first = text.split(|character: char| !character.is_ascii_digit()).next().unwrap_or_default();
    match (text[first.len()..].chars().next(), first.len()) {
        (Some('.'), 1 | 2) => order == Order::Dmy,
        (Some('/'), 1 | 2) => order != Order::Ymd,
        _ => true,
    }
}

fn number(text: &str, digits_max: usize) -> Option<u32> {
    text.parse().ok().filter(|_| text.len() <= digits_max && text.bytes().all(|byte| byte.is_ascii_digit()))
}

fn year(text: &str) -> Option<i32> {
    match (number(text, 4)? as i32, text.len()) {
        (year, 4) => Some(year),
        (year, 2) => Some(year + if year < CENTURY_PIVOT { 2000 } else { 1900 }),
        _ => None,
    }
}

fn month_named(text: &str) -> Option<u32> {
    let name = if text.eq_ignore_ascii_case("sept") { "sep" } else { text };
    name.parse::<Month>().ok().map(|month| month.number_from_month())
}

fn date(text: &str, order: Order) -> Option<NaiveDate> {
    let is_weekday = |part: &&str| part.parse::<chrono::Weekday>().is_ok();
    let parts: Vec<&str> =
        text.split(['-', '/', '.', ' ', ',']).filter(|part| !part.is_empty()).skip_while(is_weekday).collect();
    let [a, b, c] = parts[..] else { return None };
    let day =
        |text: &str| number(["st", "nd", "rd", "th"].iter().find_map(|end| text.strip_suffix(end)).unwrap_or(text), 2);
    match (month_named(a), month_named(b)) {
        (Some(month), _) => return NaiveDate::from_ymd_opt(year(c)?, month, day(b)?),
        (_, Some(month)) if a.len() == 4 && year(a).is_some() => {
            return NaiveDate::from_ymd_opt(year(a)?, month, day(c)?);
        }
        (_, Some(month)) => return NaiveDate::from_ymd_opt(year(c)?, month, day(a)?),
        _ => {}
    }
    // With one separator throughout. Otherwise it is some other three numbers, as is a version such as 1.2.10.
    let separator =
        text.chars().find(|character| !character.is_ascii_digit()).filter(|separator| "-/.".contains(*separator))?;
    if text.trim_end_matches('.').matches(separator).count() != 2
        || text.contains(',')
        || (separator == '.' && a.len() + b.len() + c.len() < 6)
    {
        return None;
    }
    let (y, m, d) = match order {
        _ if a.len() == 4 => (a, b, c),
        Order::Ymd => (a, b, c),
        Order::Dmy => (c, b, a),
        Order::Mdy => (c, a, b),
    };
    NaiveDate::from_ymd_opt(year(y)?, number(m, 2)?, number(d, 2)?)
}

/// The time as ISO writes it, and whether it has an offset.
fn time(text: &str) -> Option<(String, bool)> {
    let (clock, rest) = text.split_at(
        text.find(|character: char| !character.is_ascii_digit() && !":.,".contains(character)).unwrap_or(text.len()),
    );
    let (clock, fraction) = clock.split_once(['.', ',']).unwrap_or((clock, ""));
    let numbers = clock
        .split(':')
        .map(|part| number(part, 2))
        .collect::<Option<Vec<u32>>>()
        .filter(|numbers| (2..=3).contains(&numbers.len()))?;
    let rest = rest.trim().to_ascii_uppercase().replace('.', "");
    let (hour, zone) = match rest.split_at_checked(2) {
        Some((half @ ("AM" | "PM"), zone)) if (1..=12).contains(&numbers[0]) => {
            (numbers[0] % 12 + if half == "PM" { 12 } else { 0 }, zone.trim())
        }
        _ => (numbers[0], rest.as_str()),
    };
    let clock = NaiveTime::from_hms_opt(hour, numbers[1], numbers.get(2).copied().unwrap_or(0))?;
    let offset = match zone.trim_start_matches("UTC").trim_start_matches("GMT") {
        _ if zone.is_empty() => "",
        "" | "Z" => "Z",
        offset
            if offset.starts_with(['+', '-'])
                && [3, 5, 6].contains(&offset.len())
                && offset[1..].bytes().all(|byte| byte.is_ascii_digit() || byte == b':') =>
        {
            offset
        }
        _ => return None,
    };
    let is_fraction = fraction.bytes().all(|byte| byte.is_ascii_digit()) && (fraction.is_empty() || numbers.len() == 3);
    is_fraction.then(|| {
        (format!("{clock}{}{fraction}{offset}", if fraction.is_empty() { "" } else { "." }), !offset.is_empty())
    })
}

/// `None` if it is no date in that order. A year of four digits in front, or a month's name, settles the order by itself.
pub(super) fn read(text: &str, order: Order) -> Option<Moment> {
    if text.len() > TEXT_BYTES_MAX || text.bytes().filter(u8::is_ascii_digit).count() < DIGITS_MIN {
        return None;
    }
    let Some(colon) = text.find(':') else {
        return date(text, order).map(|date| Moment { text: date.to_string(), has_time: false, has_offset: false });
    };
    let day = text[..colon].trim_end_matches(|character: char| character.is_ascii_digit());
    let (clock, has_offset) = time(&text[day.len()..])?;
    let date = date(day.trim_end_matches(['T', 't', ' ', ',']), order)?;
    Some(Moment { text: format!("{date}T{clock}"), has_time: true, has_offset })
}

/// 20261021 is a date only where the column says so.
pub(super) fn compact(text: &str) -> Option<String> {
    number(text, 8)
        .filter(|_| text.len() == 8)
        .and_then(|_| NaiveDate::parse_from_str(text, "%Y%m%d").ok())
        .map(|date| date.to_string())
}
