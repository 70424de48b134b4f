//! Points in the database's history, and how what users write becomes one.

use std::fmt;

use arrow::array::timezone::Tz;
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::datatypes::{DataType, TimeUnit};
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::conform::with_seconds;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::{Horizon, Principal, Privilege};
use asofdb_catalog::model::table::TableName;
use asofdb_catalog::model::valid_time::moment_of;
use asofdb_catalog::store::Store;
use datafusion::common::ScalarValue;

/// The moment at which a table is read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Point {
    /// The commit that is read.
    pub commit: CommitId,
    /// What `now()` gives.
    pub time: Timestamp,
    pub origin: Origin,
}

/// How a point was asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Origin {
    Present,
    Time,
    Version,
    /// Stands in for a parameter while a statement is prepared.
    Assumed,
}

/// As the subject of a sentence.
impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.origin {
            Origin::Time => self.time.fmt(f),
            _ => write!(f, "Commit {}", self.commit),
        }
    }
}

impl Point {
    /// The latest point that `viewer` can see.
    pub(crate) fn present(store: &Store, viewer: &Principal) -> Self {
        match viewer.horizon {
            Some(Horizon { commit, time }) => Self { commit, time, origin: Origin::Version },
            None => Self { commit: store.head().commit, time: store.now(), origin: Origin::Present },
        }
    }

    /// The point that a time gives, which is commit 0 if it is before the first.
    pub(crate) async fn at_time(store: &Store, viewer: &Principal, value: &ScalarValue, zone: &str) -> Result<Self> {
        let (time, present) = (instant(value, zone)?, Self::present(store, viewer));
        if time > present.time {
            return Err(Error::invalid(format!(
                "{time} is in the future. {}",
                database_range(store, Some(present)).await?
            )));
        }
        let last = viewer.horizon.map_or(CommitId::LATEST, |horizon| horizon.commit);
        Ok(Self { commit: store.commits().commit_at(time).await?.min(last), time, origin: Origin::Time })
    }

    /// The point that a commit number gives, or a tag as it stood at `tags_at`.
    pub(crate) async fn at_version(
        store: &Store,
        viewer: &Principal,
        value: &ScalarValue,
        tags_at: CommitId,
    ) -> Result<Self> {
        let (head, definitions) = (Self::present(store, viewer), store.head().definitions);
        let tags_at = if tags_at == CommitId::LATEST { head.commit } else { tags_at };
        let commit = match value.try_as_str().flatten() {
            Some(text) => match text.trim().parse() {
                Ok(number) => CommitId(number),
                Err(_) => definitions.existing_tag(text, tags_at)?.commit,
            },
            None => commit_number(value)?,
        };
        if commit < CommitId::FIRST || commit > head.commit {
            let why = if commit > head.commit { "is in the future" } else { "is before the first" };
            return Err(Error::invalid(format!("Commit {commit} {why}. {}", database_range(store, Some(head)).await?)));
        }
        Ok(Self { commit, time: store.commits().time_of(commit).await?, origin: Origin::Version })
    }

    /// The point that a commit, a tag or a time gives.
    pub(crate) async fn of_value(
        store: &Store,
        viewer: &Principal,
        value: &ScalarValue,
        zone: &str,
        tags_at: CommitId,
    ) -> Result<Self> {
        let is_version = match value.try_as_str().flatten().map(str::trim) {
            Some(text) => text.parse::<i64>().is_ok() || !text.starts_with(|c: char| c.is_ascii_digit()),
            None => value.data_type().is_numeric(),
        };
        if is_version {
            Self::at_version(store, viewer, value, tags_at).await
        } else {
            Self::at_time(store, viewer, value, zone).await
        }
    }

    pub(crate) async fn of_setting(store: &Store, viewer: &Principal, value: &ScalarValue, zone: &str) -> Result<Self> {
        let point = Self::of_value(store, viewer, value, zone, CommitId::LATEST).await?;
        point.check_started(store).await.map(|()| point)
    }

    pub(crate) async fn check_started(&self, store: &Store) -> Result<()> {
        match self.origin {
            Origin::Time if self.commit < CommitId::FIRST => Err(before_first_commit(store, self).await),
            _ => Ok(()),
        }
    }

    /// Why `name` cannot be read here, and when it can be.
    pub(crate) async fn misses(
        &self,
        store: &Store,
        definitions: &Definitions,
        reader: &Principal,
        name: &TableName,
    ) -> Result<Error> {
        if reader.horizon.is_some()
            || !reader.is_admin()
                && !definitions
                    .current(name)
                    .is_some_and(|table| definitions.allows_some(reader, Privilege::Select, table))
        {
            return Ok(no_such_table(definitions, reader, name));
        }
        let stretches = definitions.readable(name);
        let Some((start, _)) = stretches.first() else {
            return Ok(no_such_table(definitions, reader, name));
        };
        let mut ranges = Vec::new();
        for (first, last) in stretches.iter().filter(|(first, last)| last.is_none_or(|last| last >= *first)) {
            let from = format!("from {} (commit {first})", store.commits().time_of(*first).await?);
            ranges.push(match last {
                Some(last) => {
                    format!("{from} until {} (commit {last} is the last)", store.commits().time_of(last.next()).await?)
                }
                None => from,
            });
        }
        let range = format!("It can be read {}.", ranges.join(", and "));
        Ok(match self.origin {
            _ if ranges.is_empty() => no_such_table(definitions, reader, name),
            Origin::Present | Origin::Assumed => Error::not_found(format!("{name} was dropped. {range}")),
            _ if self.commit < *start => Error::invalid(format!("{self} is before {name} existed. {range}")),
            _ => Error::invalid(format!("{self} is after {name} was dropped. {range}")),
        })
    }
}

/// The error for a missing table. It is the same for one that the reader may not know of, so that it reveals nothing.
pub(crate) fn no_such_table(definitions: &Definitions, reader: &Principal, name: &TableName) -> Error {
    let is_like = |other: &TableName| other != name && other.table.to_lowercase() == name.table.to_lowercase();
    let mut readable =
        definitions.tables(CommitId::LATEST).filter(|table| definitions.allows_some(reader, Privilege::Select, table));
    let whose = if reader.is_admin() { String::new() } else { format!(" that {} has a right to", reader.name()) };
    let error = Error::not_found(match readable.find(|table| is_like(&table.name)) {
        Some(table) => format!("There is no table {name}{whose}. Did you mean {}?", table.name),
        None => format!("There is no table {name}{whose}. SHOW TABLES lists those that can be read."),
    });
    match definitions.current(name).filter(|table| !definitions.shows(reader, table)) {
        Some(table) if definitions.describes(reader, table) => {
            Error::denied(format!("{} has no SELECT on {name}.", reader.name()))
        }
        Some(_) => error.into_refusal(),
        None => error,
    }
}

pub(crate) async fn before_first_commit(store: &Store, what: &(dyn fmt::Display + Sync)) -> Error {
    match database_range(store, None).await {
        Ok(range) => Error::invalid(format!("{what} is before the first commit. {range}")),
        Err(error) => error,
    }
}

async fn database_range(store: &Store, end: Option<Point>) -> Result<String> {
    if store.head().commit < CommitId::FIRST {
        return Ok("The database has no commits yet.".to_owned());
    }
    let end = end.map(|end| format!(" to {} (commit {})", end.time, end.commit)).unwrap_or_default();
    Ok(format!("The database can be read from {} (commit 1){end}.", store.commits().time_of(CommitId::FIRST).await?))
}

fn commit_number(value: &ScalarValue) -> Result<CommitId> {
    let is_whole = value.data_type().is_integer() || matches!(value, ScalarValue::Decimal128(_, _, 0));
    match value.cast_to(&DataType::Int64) {
        Ok(ScalarValue::Int64(Some(number))) if is_whole => Ok(CommitId(number)),
        _ => Err(Error::invalid(format!(
            "A version is a commit number or a tag, and {} is neither. For a time, write FOR SYSTEM_TIME AS OF.",
            shown(value)
        ))),
    }
}

fn shown(value: &ScalarValue) -> String {
    let array = value.to_array().ok().filter(|_| !value.is_null());
    let text = array.and_then(|array| arrow::util::display::array_value_to_string(&array, 0).ok());
    text.unwrap_or_else(|| "NULL".to_owned())
}

/// A time with no offset is in `zone`, and a date is the midnight that starts it.
pub(crate) fn instant(value: &ScalarValue, zone: &str) -> Result<Timestamp> {
    let kind = value.data_type();
    let text = match (&kind, value.try_as_str().flatten()) {
        (_, Some(text)) => text.to_owned(),
        (DataType::Timestamp(_, Some(_)), _) if !value.is_null() => {
            match value.cast_to(&DataType::Timestamp(TimeUnit::Microsecond, Some(zone.into())))? {
                ScalarValue::TimestampMicrosecond(Some(micros), _) => return Ok(Timestamp(micros)),
                other => shown(&other),
            }
        }
        (DataType::Timestamp(..) | DataType::Date32 | DataType::Date64, _) if !value.is_null() => shown(value),
        _ => {
            return Err(Error::invalid(format!(
                "{} is not a time. For a commit or a tag, write VERSION AS OF after a table, or AS OF VERSION before a query.",
                shown(value)
            )));
        }
    };
    let whole = with_seconds(text.trim());
    match string_to_datetime(&zone.parse::<Tz>()?, &whole) {
        Ok(time) => Ok(Timestamp(time.timestamp_micros())),
        Err(_) if string_to_datetime(&chrono::Utc, &whole).is_ok() => Err(Error::invalid(format!(
            "'{text}' is ambiguous or missing in {zone}, where daylight-saving time changes then. Give an offset, such as +01:00."
        ))),
        Err(_) => Err(Error::invalid(format!(
            "'{text}' is not a time. Write it like '2026-10-21 09:14+02:00'. For a tag, use VERSION."
        ))),
    }
}

/// Like `instant`, for `VALID AS OF`, which knows no commits or tags.
pub(crate) fn business_time(value: &ScalarValue, zone: &str) -> Result<Timestamp> {
    instant(value, zone).or_else(|error| match instant(value, "UTC") {
        // Some zones change their clocks at midnight, and their days still begin.
        Ok(shown) if shown.0 % (86_400 * 1_000_000) == 0 => Ok(moment_of(shown, &zone.parse()?)),
        Ok(_) => Err(error),
        Err(_) => Err(Error::invalid(format!(
            "'{}' is not a business time. Write it like '2026-06-30' or '2026-06-30 09:14+02:00'.",
            shown(value)
        ))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_oslo(text: &str) -> Result<String> {
        Ok(chrono::DateTime::from_timestamp_micros(instant(&text.into(), "Europe/Oslo")?.0)
            .unwrap()
            .naive_utc()
            .to_string())
    }

    #[test]
    fn a_time_with_no_offset_is_in_the_zone() {
        assert_eq!(in_oslo("2026-07-01 09:14").unwrap(), "2026-07-01 07:14:00");
        assert_eq!(in_oslo("2026-07-01 09:14-04:00").unwrap(), "2026-07-01 13:14:00");
        assert_eq!(in_oslo("2026-01-01").unwrap(), "2025-12-31 23:00:00");
    }

    #[test]
    fn a_time_that_the_clock_shows_twice_or_never_is_refused() {
        for text in ["2026-03-29 02:30", "2026-10-25 02:30"] {
            assert!(in_oslo(text).unwrap_err().to_string().contains("daylight-saving"), "{text}");
        }
    }

    #[test]
    fn a_commit_is_a_whole_number() {
        assert_eq!(commit_number(&ScalarValue::Int32(Some(7))).unwrap(), CommitId(7));
        assert!(commit_number(&7.0.into()).is_err() && commit_number(&ScalarValue::Int64(None)).is_err());
    }
}
