//! Days, clocks and zones. A *moment* counts microseconds from the epoch in UTC, and a *reading* counts them on a clock.
//!
//! Upstream: apache/datafusion#25084 (clock times that come twice or never).

use arrow::datatypes::DataType;
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::error::{Error, Result};
use chrono::{DateTime, Datelike, FixedOffset, NaiveDate, NaiveDateTime, Offset, TimeZone};

pub(super) const SECOND: i64 = 1_000_000;
pub(super) const MINUTE: i64 = 60 * SECOND;
pub(super) const HOUR: i64 = 60 * MINUTE;
pub(super) const DAY: i64 = 24 * HOUR;
/// 1970-01-01, counting from the first day of the year 1.
const EPOCH_DAY: i32 = 719_163;
/// The zones' tables end here, though their rules go on.
const LISTED_YEAR_MAX: i32 = 2099;

pub(super) fn out_of_range() -> Error {
    Error::invalid("A date or a time is out of range.")
}

pub(super) fn date_of(days: i32) -> Result<NaiveDate> {
    days.checked_add(EPOCH_DAY).and_then(NaiveDate::from_num_days_from_ce_opt).ok_or_else(out_of_range)
}

pub(super) fn days_of(date: NaiveDate) -> i32 {
    date.num_days_from_ce() - EPOCH_DAY
}

pub(super) fn time_of(reading: i64) -> Result<NaiveDateTime> {
    DateTime::from_timestamp_micros(reading).map(|time| time.naive_utc()).ok_or_else(out_of_range)
}

pub(super) fn micros_of(time: NaiveDateTime) -> i64 {
    time.and_utc().timestamp_micros()
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Zone {
    /// So many microseconds ahead of UTC. The clock of a `TIMESTAMP` is none ahead.
    Fixed(i64),
    Named(chrono_tz::Tz),
}

impl Zone {
    pub(super) fn of(kind: &DataType) -> Result<Self> {
        match kind {
            DataType::Timestamp(_, Some(name)) => Self::named(name),
            _ => Ok(Self::Fixed(0)),
        }
    }

    pub(super) fn named(name: &str) -> Result<Self> {
        if [UTC, "Z", "GMT"].iter().any(|utc| name.eq_ignore_ascii_case(utc)) {
            return Ok(Self::Fixed(0));
        }
        let unknown = |_| Error::invalid(format!("'{name}' is not a time zone. Write one such as 'Europe/Oslo'."));
        if let Ok(zone) = name.parse() {
            return Ok(Self::Named(zone));
        }
        let fixed = name.parse::<arrow::array::timezone::Tz>().map_err(unknown)?;
        Ok(Self::Fixed(micros_ahead(fixed.offset_from_utc_datetime(&NaiveDateTime::default()).fix())))
    }

    /// How far the clock is ahead of UTC.
    pub(super) fn offset(self, moment: i64) -> i64 {
        let zone = match self {
            Self::Fixed(offset) => return offset,
            Self::Named(zone) => zone,
        };
        let Ok(time) = time_of(moment) else { return 0 };
        // A year with the same calendar has the same changes of the clock.
        let alike = |year| {
            time.with_year(year).filter(|other| {
                (other.weekday(), other.date().leap_year()) == (time.weekday(), time.date().leap_year())
            })
        };
        let listed = (time.year() > LISTED_YEAR_MAX).then(|| (2040..=LISTED_YEAR_MAX).find_map(alike)).flatten();
        micros_ahead(zone.offset_from_utc_datetime(&listed.unwrap_or(time)).fix())
    }

    pub(super) fn reading(self, moment: i64) -> i64 {
        moment.saturating_add(self.offset(moment))
    }

    /// A reading that occurs twice is the later one, and one that is skipped goes by the clock before the change.
    pub(super) fn moment(self, reading: i64) -> i64 {
        if let Self::Fixed(offset) = self {
            return reading.saturating_sub(offset);
        }
        let after = self.offset(reading.saturating_add(DAY));
        let offset = match self.offset(reading.saturating_sub(after)) == after {
            true => after,
            false => self.offset(reading.saturating_sub(DAY)),
        };
        reading.saturating_sub(offset)
    }

    /// Such as `CET`.
    pub(super) fn abbreviation(self, moment: i64) -> Result<String> {
        Ok(match self {
            Self::Fixed(0) => UTC.to_owned(),
            Self::Fixed(offset) => super::time_text::offset(offset),
            Self::Named(zone) => zone.offset_from_utc_datetime(&time_of(moment)?).to_string(),
        })
    }
}

fn micros_ahead(offset: FixedOffset) -> i64 {
    i64::from(offset.local_minus_utc()) * SECOND
}
