//! Which events of an import share a commit.

use arrow::array::timezone::Tz;
use asofdb_catalog::model::clock::{Clock, SystemClock, Timestamp};
use asofdb_catalog::model::table::parse_duration;
use chrono::{DateTime, Offset, TimeZone};

use crate::cli::Result;

const DAY_MICROS: i64 = 86_400_000_000;

pub(super) struct Windows {
    micros: Option<i64>,
    zone: Tz,
}

impl Windows {
    pub(super) fn new(every: Option<&str>, zone: &str) -> Result<Self> {
        if every.is_some_and(|text| ["mon", "year"].iter().any(|unit| text.to_lowercase().contains(unit))) {
            return Err(
                "--every takes a fixed length, such as '1 minute' or '30 days', which a month or a year is not.".into(),
            );
        }
        let length = every.map(|text| parse_duration("--every", text)).transpose()?;
        Ok(Self {
            micros: length.map(|length| i64::try_from(length.as_micros()).unwrap_or(i64::MAX).min(DAY_MICROS * 36_500)),
            zone: zone.parse()?,
        })
    }

    fn offset(&self, time: i64) -> i64 {
        let utc = DateTime::from_timestamp_micros(time).unwrap_or_default().naive_utc();
        i64::from(self.zone.offset_from_utc_datetime(&utc).fix().local_minus_utc()) * 1_000_000
    }

    /// The last time in an event's window, and the time of that window's commit. Windows follow the clock of the zone.
    pub(super) fn around(&self, event: Timestamp) -> (Timestamp, Timestamp) {
        let Some(length) = self.micros else { return (event, event) };
        let offset = self.offset(event.0);
        let mut end = ((event.0 + offset).div_euclid(length) + 1) * length - offset;
        if length % DAY_MICROS == 0 {
            // A day with a change of the clocks still ends at midnight.
            end = (end + offset - self.offset(end)).max(event.0 + 1);
        }
        (Timestamp(end - 1), Timestamp(end).min(SystemClock.now()))
    }
}
