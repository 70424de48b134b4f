//! Times as the reader's clock shows them. The script tells the browser's zone in a cookie, and without it they are in UTC.

use arrow::array::timezone::Tz;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::error::Result;
use chrono::{DateTime, FixedOffset, Utc};
use maud::{Markup, html};

pub(super) const COOKIE_NAME: &str = "asofdb_zone";

pub(super) struct Zone {
    pub name: String,
    rules: Tz,
}

impl Zone {
    pub(super) fn utc() -> Result<Self> {
        Ok(Self { name: "UTC".to_owned(), rules: UTC.parse()? })
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        Some(Self { name: name.to_owned(), rules: name.parse().ok()? })
    }

    pub(super) fn local(&self, time: DateTime<Utc>) -> DateTime<FixedOffset> {
        time.with_timezone(&self.rules).fixed_offset()
    }

    /// To the second. The whole time is in the element.
    pub(super) fn time(&self, text: &str) -> Markup {
        self.element(text, |time| match time.offset().local_minus_utc() {
            0 => "%Y-%m-%d %H:%M:%S UTC",
            _ => "%Y-%m-%d %H:%M:%S %:z",
        })
    }

    /// With all its digits, and as `AS OF` takes it.
    pub(super) fn exact_time(&self, text: &str) -> Markup {
        self.element(text, |_| "%Y-%m-%d %H:%M:%S%.6f%:z")
    }

    pub(super) fn stamp(&self, time: Timestamp) -> Markup {
        self.time(&DateTime::from_timestamp_micros(time.0).unwrap_or_default().to_rfc3339())
    }

    fn element(&self, text: &str, pattern: fn(&DateTime<FixedOffset>) -> &'static str) -> Markup {
        let time = DateTime::parse_from_rfc3339(text).map(|time| self.local(time.to_utc()));
        let shown = time.map(|time| time.format(pattern(&time)).to_string());
        html! { time datetime=(text) title=(text) { (shown.as_deref().unwrap_or(text)) } }
    }
}
