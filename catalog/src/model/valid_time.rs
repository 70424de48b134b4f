//! A point in business time.

use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{Array, ArrayRef, AsArray, TimestampMicrosecondArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimestampMicrosecondType};
use chrono::{DateTime, Days, Offset, TimeZone};
use datafusion::common::{Column as Named, ScalarValue};
use datafusion::logical_expr::{Expr, lit};

use super::clock::Timestamp;
use super::column::{Column, ColumnType, UTC};
use super::conform::{BadValue, wall_clock};
use super::error::Result;
use super::table::Table;

pub const VALID_TIME_OPTION: &str = "valid-time";
/// What `FOR VALID_TIME ALL` adds.
pub const VALID_COLUMNS: [&str; 2] = ["_valid_from", "_valid_to"];
/// The name of the time's column in a definition that lacks it.
pub const ADDED_TIME_COLUMN: &str = "#valid_time";

/// A moment, and the zone in which dates and times without one are compared with it.
#[derive(Clone, Debug)]
pub struct ValidTime {
    pub time: Timestamp,
    pub zone: String,
}

impl ValidTime {
    /// The condition that an event's time in `column` is no later.
    pub fn admits(&self, column: &Column) -> Result<Expr> {
        let moment: ArrayRef = Arc::new(TimestampMicrosecondArray::from_value(self.time.0, 1).with_timezone(UTC));
        let last = match column.kind {
            ColumnType::TimestampTz => moment,
            _ => cast(&wall_clock(&moment, &self.zone)?, &column.kind.arrow())?,
        };
        Ok(Expr::Column(Named::new_unqualified(&column.name)).lt_eq(lit(ScalarValue::try_from_array(&last, 0)?)))
    }
}

/// The first moment at which a clock in `zone` showed a time. One that it skipped is read as if it had not been set forward.
pub fn moment_of(shown: Timestamp, zone: &Tz) -> Timestamp {
    let Some(time) = DateTime::from_timestamp_micros(shown.0).map(|time| time.naive_utc()) else { return shown };
    let before = || zone.offset_from_utc_datetime(&time.checked_sub_days(Days::new(1)).unwrap_or(time));
    let offset = zone.offset_from_local_datetime(&time).earliest().unwrap_or_else(before);
    Timestamp(shown.0 - i64::from(offset.fix().local_minus_utc()) * 1_000_000)
}

/// Events' times as numbers in the type of `axis`, which is at least as fine as theirs.
pub(crate) fn on_axis(times: &ArrayRef, axis: &Column, zone: &str) -> Result<ArrayRef> {
    if axis.kind != ColumnType::TimestampTz || matches!(times.data_type(), DataType::Timestamp(_, Some(_))) {
        return Ok(cast(&cast(times, &axis.kind.arrow())?, &DataType::Int64)?);
    }
    let (zone, shown) = (zone.parse()?, cast(times, &ColumnType::Timestamp.arrow())?);
    let shown = shown.as_primitive::<TimestampMicrosecondType>();
    Ok(Arc::new(shown.unary::<_, Int64Type>(|time| moment_of(Timestamp(time), &zone).0)))
}

impl Column {
    pub fn can_be_valid_time(&self) -> bool {
        matches!(self.kind, ColumnType::Date | ColumnType::Timestamp | ColumnType::TimestampTz)
    }
}

impl Table {
    /// Refuses an event with no business time.
    pub fn check_has_time(&self, column: &Column, values: &ArrayRef) -> Result<(), BadValue> {
        if values.null_count() == 0 || self.valid_time().is_none_or(|time| time.id != column.id) {
            return Ok(());
        }
        let row = (0..values.len()).find(|row| values.is_null(*row));
        Err(BadValue::new(row, column, format!("cannot be NULL, as it is the '{VALID_TIME_OPTION}'")))
    }

    /// This definition of a register with the column that is the business time of `then`, which is another, and that column.
    pub fn with_valid_time_of(&self, then: &Self) -> Option<(Self, Column)> {
        let time = then.valid_time()?;
        Some(match self.column_by_id(time.id) {
            Some(own) => (self.clone(), own.clone()),
            None => {
                let added = Column { name: ADDED_TIME_COLUMN.to_owned(), ..time.clone() };
                (self.with_columns(std::slice::from_ref(&added)), added)
            }
        })
    }
}
