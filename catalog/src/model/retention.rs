//! How long a register keeps its events.

use arrow::compute::kernels::cast_utils::parse_interval_month_day_nano;
use chrono::{DateTime, Months, TimeDelta};
use serde::{Deserialize, Serialize};

use super::clock::Timestamp;
use super::error::{Error, Result};
use super::table::parse_duration;

/// A length of time as it was written. Its months and years are the calendar's, so that no event goes early.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Retention(pub String);

impl Retention {
    pub const OPTION: &str = "retain";

    pub fn parse(text: &str) -> Result<Self> {
        // Events go for good, and '6 M' would be six minutes.
        let units = ["year", "month", "week", "day", "hour", "minute", "second"];
        let is_plain = |word: &str| word.parse::<u32>().is_ok() || units.contains(&word.trim_end_matches('s'));
        if !text.to_lowercase().split_whitespace().all(is_plain) {
            let option = Self::OPTION;
            return Err(Error::invalid(format!(
                "'{option}' = '{text}' is not a length of time in whole numbers and whole words, such as '7 years' or '18 months'."
            )));
        }
        parse_duration(Self::OPTION, text).map(|_| Self(text.to_owned()))
    }

    /// The events before this time need not be kept. `None` if no time is that early.
    pub(crate) fn start(&self, now: Timestamp) -> Option<Timestamp> {
        let length = parse_interval_month_day_nano(&self.0).ok()?;
        let rest = TimeDelta::try_days(length.days.into())?.checked_add(&TimeDelta::nanoseconds(length.nanoseconds))?;
        let start =
            DateTime::from_timestamp_micros(now.0)?.checked_sub_months(Months::new(length.months.try_into().ok()?))?;
        Some(Timestamp(start.checked_sub_signed(rest)?.timestamp_micros()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_year_is_the_calendars() {
        let at = |text: &str| Timestamp(DateTime::parse_from_rfc3339(text).unwrap().timestamp_micros());
        let start = Retention::parse("7 years").unwrap().start(at("2026-12-31T12:00:00Z"));
        assert_eq!(start, Some(at("2019-12-31T12:00:00Z")));
    }
}
