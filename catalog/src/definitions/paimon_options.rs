//! The options of a state table that shape its Paimon files, under Paimon's names.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::model::error::{Error, Result};
use crate::model::table::parse_duration;

/// A publish has two files open for each bucket.
const BUCKETS_MAX: i32 = 128;

/// Those options of a state table that concern only its Paimon files.
#[derive(Clone, Debug)]
pub(crate) struct PaimonOptions {
    pub buckets: i32,
    /// How long a snapshot stays after the next one has replaced it.
    pub time_retained: Duration,
    pub snapshots_min: i32,
    pub snapshots_max: i32,
}

impl PaimonOptions {
    /// Removes the options that it knows. The defaults are Paimon's, but for `bucket`.
    pub(crate) fn take(options: &mut BTreeMap<String, String>) -> Result<Self> {
        let mut number = |name: &str, range: RangeInclusive<i32>| {
            let wrong = || {
                Error::invalid(format!("'{name}' must be a whole number from {} to {}.", range.start(), range.end()))
            };
            let parse =
                |text: String| text.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(wrong);
            options.remove(name).map(parse).transpose()
        };
        let buckets = number("bucket", 1..=BUCKETS_MAX)?.unwrap_or(1);
        let snapshots_max = number("snapshot.num-retained.max", 1..=i32::MAX)?.unwrap_or(i32::MAX);
        let snapshots_min = number("snapshot.num-retained.min", 1..=snapshots_max)?.unwrap_or(snapshots_max.min(10));
        let time_retained = match options.remove_entry("snapshot.time-retained") {
            Some((name, text)) => parse_duration(&name, &text)?,
            None => Duration::from_secs(3600),
        };
        Ok(Self { buckets, time_retained, snapshots_min, snapshots_max })
    }
}
