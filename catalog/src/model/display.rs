//! Values as text for a reader, in Arrow's forms.

use std::fmt::Write;

use arrow::array::timezone::Tz;
use arrow::array::{Array, AsArray, TimestampMicrosecondArray};
use arrow::datatypes::Field;
use arrow::error::ArrowError;
use arrow::util::display::{ArrayFormatter, ArrayFormatterFactory, DisplayIndex, FormatOptions, FormatResult};
use chrono::{Offset, SecondsFormat};

/// Before standard time, zones had seconds in their offsets. RFC 3339 has none, so those instants are given in UTC.
pub(super) struct Instants<'a> {
    times: &'a TimestampMicrosecondArray,
    zone: Tz,
}

impl<'a> Instants<'a> {
    pub(super) fn of(values: &'a dyn Array) -> Option<Self> {
        let times: &TimestampMicrosecondArray = values.as_primitive_opt()?;
        Some(Self { times, zone: times.timezone()?.parse().ok()? })
    }

    /// `None` where the zone's own form is exact.
    pub(super) fn in_utc(&self, row: usize) -> Option<String> {
        let time = self.times.value_as_datetime_with_tz(row, self.zone).filter(|_| self.times.is_valid(row))?;
        let has_seconds = time.offset().fix().local_minus_utc() % 60 != 0;
        has_seconds.then(|| time.to_utc().to_rfc3339_opts(SecondsFormat::AutoSi, true))
    }
}

struct Exact<'a>(Instants<'a>, ArrayFormatter<'a>);

impl DisplayIndex for Exact<'_> {
    fn write(&self, row: usize, out: &mut dyn Write) -> FormatResult {
        match self.0.in_utc(row) {
            Some(text) => Ok(out.write_str(&text)?),
            None => Ok(self.1.value(row).write(out)?),
        }
    }
}

#[derive(Debug)]
struct ExactInstants;

impl ArrayFormatterFactory for ExactInstants {
    fn create_array_formatter<'a>(
        &self,
        values: &'a dyn Array,
        options: &FormatOptions<'a>,
        _: Option<&'a Field>,
    ) -> Result<Option<ArrayFormatter<'a>>, ArrowError> {
        let Some(instants) = Instants::of(values) else { return Ok(None) };
        let exact = Exact(instants, ArrayFormatter::try_new(values, options)?);
        Ok(Some(ArrayFormatter::new(Box::new(exact), options.safe())))
    }
}

pub fn formatter<'a>(values: &'a dyn Array, options: &FormatOptions<'a>) -> Result<ArrayFormatter<'a>, ArrowError> {
    let options = options.clone().with_formatter_factory(Some(&ExactInstants));
    let own = ExactInstants.create_array_formatter(values, &options, None)?;
    own.map_or_else(|| ArrayFormatter::try_new(values, &options), Ok)
}
