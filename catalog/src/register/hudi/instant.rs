//! The times that name Hudi's commits, and the files that each adds.

use std::fmt;
use std::sync::atomic::{AtomicI64, Ordering};

use chrono::{DateTime, NaiveDateTime};
use uuid::Uuid;

use crate::model::clock::{Clock, SystemClock};

const FORMAT: &str = "%Y%m%d%H%M%S%3f";
/// Stands where Hudi has the task and the attempt that wrote a file.
const WRITE_TOKEN: &str = "_0-0-0_";

/// In milliseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instant(i64);

impl Instant {
    /// Readers take any file from before a timeline's first commit for committed, so each begins with an empty one here.
    pub(super) const FIRST: Self = Self(0);

    pub(crate) fn next() -> Self {
        Self::FIRST.and_later()
    }

    /// One that lies after this, and that has not been given before.
    pub(super) fn and_later(self) -> Self {
        static LAST: AtomicI64 = AtomicI64::new(0);
        LAST.fetch_max(self.0.max(SystemClock.now().0 / 1000 - 1), Ordering::Relaxed);
        Self(LAST.fetch_add(1, Ordering::Relaxed) + 1)
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        Some(Self(NaiveDateTime::parse_from_str(text, FORMAT).ok()?.and_utc().timestamp_millis()))
    }

    pub(crate) fn new_file_name(self) -> String {
        format!("{}-0{WRITE_TOKEN}{self}.parquet", Uuid::new_v4())
    }

    /// With the file's id. `None` if its name is not of Hudi's form.
    pub(crate) fn of_file(relative: &str) -> Option<(Self, &str)> {
        let (id, instant) = relative.rsplit('/').next()?.strip_suffix(".parquet")?.split_once(WRITE_TOKEN)?;
        Some((Self::parse(instant)?, id))
    }
}

impl fmt::Display for Instant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        DateTime::from_timestamp_millis(self.0).unwrap_or_default().format(FORMAT).fmt(f)
    }
}
