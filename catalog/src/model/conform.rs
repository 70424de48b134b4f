//! Turns incoming values into a column's type. A register keeps them for good, so a value that
//! would be rounded or cut short is refused instead.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, ListArray, MapArray, StringArray, StructArray, UInt32Array,
    new_null_array,
};
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::kernels::zip::zip;
use arrow::compute::{CastOptions, cast, cast_with_options, take};
use arrow::datatypes::{DataType, Field, TimeUnit};
use arrow::error::ArrowError;
use arrow::util::display::array_value_to_string;

use super::column::{Column, ColumnType};
use super::document::canonical;
use super::error::{Error, in_sql_words};
use super::text_types::{JSON, UUID, canonical_uuid, is_bytes};

const SHOWN_CHARS_MAX: usize = 80;

/// A value that does not fit its column.
#[derive(Debug)]
pub struct BadValue {
    /// The index in the array, if one value is to blame.
    pub row: Option<usize>,
    column: String,
    problem: String,
}

impl BadValue {
    /// `problem` is the rest of a sentence about the column.
    pub fn new(row: Option<usize>, column: &Column, problem: String) -> Self {
        Self { row, column: column.name.clone(), problem }
    }

    pub fn column(&self) -> &str {
        &self.column
    }
}

impl fmt::Display for BadValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "column {} {}", self.column, self.problem)
    }
}

impl From<BadValue> for Error {
    fn from(bad: BadValue) -> Self {
        Self::invalid(bad.to_string())
    }
}

/// `values` in the type of `column`. Times with no offset are in `zone`.
pub fn conform(values: &ArrayRef, column: &Column, zone: &str) -> Result<ArrayRef, BadValue> {
    let bad = |row, problem| BadValue { row, column: column.name.clone(), problem };
    let converted = convert(values, &column.kind, zone).map_err(|problem| match problem {
        Problem::Value { row, text, cause } => bad(
            row.or_else(|| first_bad_row(values, &column.kind, zone)),
            format!("is {}, and '{text}' {cause}", column.kind),
        ),
        Problem::Type(cause) => bad(None, format!("is {}, and {cause}", column.kind)),
    })?;
    if !column.nullable && converted.null_count() > 0 {
        let row = (0..converted.len()).find(|row| converted.is_null(*row));
        return Err(bad(row, "cannot be NULL".to_owned()));
    }
    Ok(converted)
}

/// For a nested value, whose own place tells nothing.
fn first_bad_row(values: &ArrayRef, kind: &ColumnType, zone: &str) -> Option<usize> {
    let is_good =
        |row: u32| take(values, &UInt32Array::from(vec![row]), None).is_ok_and(|one| convert(&one, kind, zone).is_ok());
    (0..values.len()).find(|row| !is_good(*row as u32))
}

enum Problem {
    Value { row: Option<usize>, text: String, cause: &'static str },
    Type(String),
}

impl From<ArrowError> for Problem {
    fn from(error: ArrowError) -> Self {
        Self::Type(error.to_string())
    }
}

impl Problem {
    fn at(values: &dyn Array, row: usize, cause: &'static str) -> Self {
        let text = array_value_to_string(values, row).unwrap_or_default();
        Self::Value { row: Some(row), text: text.chars().take(SHOWN_CHARS_MAX).collect(), cause }
    }

    /// A child's index is not a row of its parent.
    fn in_child(self) -> Self {
        match self {
            Self::Value { text, cause, .. } => Self::Value { row: None, text, cause },
            other => other,
        }
    }
}

const DOES_NOT_FIT: &str = "does not fit that type";
const WOULD_ROUND: &str = "would lose precision. Round or cast it first";

fn convert(values: &ArrayRef, to: &ColumnType, zone: &str) -> Result<ArrayRef, Problem> {
    use ColumnType as To;
    let (source, target) = (values.data_type(), to.arrow());
    if *source == target && target == to.declared() {
        return within_range(values, to);
    }
    let mismatch = || Problem::Type(format!("cannot take a value of type {}", describe(source)));
    match source {
        DataType::Null => return Ok(new_null_array(&target, values.len())),
        DataType::Dictionary(_, plain) => return convert(&cast(values, plain)?, to, zone),
        &JSON | &UUID if to.is_stored_as_text() => return convert(&cast_all(values, &DataType::Utf8)?, to, zone),
        DataType::RunEndEncoded(_, plain) => {
            return convert(&cast(values, plain.data_type())?, to, zone);
        }
        _ => {}
    }
    if to.is_nested() {
        return convert_nested(values, to, zone)?.ok_or_else(mismatch);
    }
    let is_moment = matches!(source, DataType::Date32 | DataType::Date64 | DataType::Timestamp(..));
    let is_binary = is_bytes(source) || matches!(source, DataType::FixedSizeBinary(_));
    match to {
        _ if source.is_string() => parse(values, to, zone),
        To::Varchar if !source.is_nested() && !is_binary => cast_all(values, &target),
        To::Uuid if is_binary => {
            let ids = cast_all(values, &DataType::Binary)?;
            let texts =
                ids.as_binary::<i32>().iter().map(|id| id.map(|id| Some(uuid::Uuid::from_slice(id).ok()?.to_string())));
            respelled(values, texts, DOES_NOT_FIT)
        }
        To::Binary if is_binary => cast_all(values, &target),
        To::Real | To::Double if source.is_numeric() => to_float(values, &target),
        To::Int | To::BigInt | To::Decimal { .. } if source.is_numeric() => cast_exactly(values, &target),
        To::Time if matches!(source, DataType::Time32(_) | DataType::Time64(_)) => cast_exactly(values, &target),
        To::Date | To::Timestamp | To::TimestampTz if is_moment => convert_moment(values, to, zone),
        _ => Err(mismatch()),
    }
}

/// `texts` has `Some(None)` for a value that does not fit.
fn respelled(
    values: &ArrayRef,
    texts: impl Iterator<Item = Option<Option<String>>>,
    cause: &'static str,
) -> Result<ArrayRef, Problem> {
    let each = texts
        .enumerate()
        .map(|(row, text)| text.map(|own| own.ok_or_else(|| Problem::at(values, row, cause))).transpose());
    Ok(Arc::new(each.collect::<Result<StringArray, _>>()?))
}

fn describe(source: &DataType) -> String {
    ColumnType::nearest(source).map_or_else(|| in_sql_words(&source.to_string()), |kind| kind.to_string())
}

/// Arrow does not check these two when an array is built or received.
fn within_range(values: &ArrayRef, kind: &ColumnType) -> Result<ArrayRef, Problem> {
    use arrow::datatypes::{Decimal128Type, Time64MicrosecondType};
    let outside = match kind {
        ColumnType::Decimal { precision, .. } => {
            let limit = 10_u128.pow(u32::from(*precision));
            let mut decimals = values.as_primitive::<Decimal128Type>().values().iter().enumerate();
            decimals.position(|(row, value)| value.unsigned_abs() >= limit && values.is_valid(row))
        }
        ColumnType::Time => {
            let mut times = values.as_primitive::<Time64MicrosecondType>().iter();
            times.position(|time| time.is_some_and(|time| !(0..86_400_000_000).contains(&time)))
        }
        _ => None,
    };
    outside.map_or_else(|| Ok(values.clone()), |row| Err(Problem::at(values, row, DOES_NOT_FIT)))
}

/// Casts, and blames the first value that turned into NULL.
fn cast_all(values: &ArrayRef, target: &DataType) -> Result<ArrayRef, Problem> {
    let converted = cast_with_options(values, target, &CastOptions::default())?;
    if converted.null_count() > values.null_count()
        && let Some(row) = (0..values.len()).find(|row| converted.is_null(*row) && values.is_valid(*row))
    {
        let cause = match target {
            DataType::Timestamp(_, Some(_)) => "is not a time, or not exactly one in this time zone",
            _ => DOES_NOT_FIT,
        };
        return Err(Problem::at(values, row, cause));
    }
    Ok(converted)
}

fn cast_exactly(values: &ArrayRef, target: &DataType) -> Result<ArrayRef, Problem> {
    let converted = cast_all(values, target)?;
    let changed = distinct(values, &cast(&converted, values.data_type())?)?;
    refuse_first(&changed, values, WOULD_ROUND)?;
    Ok(converted)
}

fn refuse_first(refused: &BooleanArray, values: &ArrayRef, cause: &'static str) -> Result<(), Problem> {
    let first = refused.values().set_indices().find(|row| refused.is_valid(*row));
    first.map_or(Ok(()), |row| Err(Problem::at(values, row, cause)))
}

/// Floats are approximate, so they may round, but a finite number must stay finite.
fn to_float(values: &ArrayRef, target: &DataType) -> Result<ArrayRef, Problem> {
    use arrow::datatypes::Float64Type;
    let wide = cast_all(values, &DataType::Float64)?;
    if *target == DataType::Float32 {
        let too_large = BooleanArray::from_unary(wide.as_primitive::<Float64Type>(), |value| {
            value.is_finite() && (value as f32).is_infinite()
        });
        refuse_first(&too_large, values, DOES_NOT_FIT)?;
    }
    cast_all(&wide, target)
}

pub fn micros(zone: Option<&str>) -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, zone.map(Into::into))
}

fn convert_moment(values: &ArrayRef, to: &ColumnType, zone: &str) -> Result<ArrayRef, Problem> {
    let source_zone = match values.data_type() {
        DataType::Timestamp(_, zone) => zone.as_deref(),
        _ => None,
    };
    let moments = cast_exactly(values, &micros(source_zone))?;
    if *to == ColumnType::TimestampTz {
        return cast_all(&cast_all(&moments, &micros(Some(zone)))?, &to.arrow());
    }
    let local = if source_zone.is_some() { wall_clock(&moments, zone)? } else { moments };
    cast_exactly(&local, &to.arrow())
}

/// What a clock in `zone` showed at each moment.
pub fn wall_clock(moments: &ArrayRef, zone: &str) -> Result<ArrayRef, ArrowError> {
    use arrow::datatypes::TimestampMicrosecondType as Micros;
    let zone: arrow::array::timezone::Tz = zone.parse()?;
    let local = moments.as_primitive::<Micros>().try_unary::<_, Micros, _>(|moment| {
        use chrono::Offset;
        let time = chrono::DateTime::from_timestamp_micros(moment)
            .ok_or_else(|| ArrowError::CastError("a time is out of range".to_owned()))?;
        let offset = time.with_timezone(&zone).offset().fix().local_minus_utc();
        Ok::<_, ArrowError>(moment + i64::from(offset) * 1_000_000)
    })?;
    Ok(Arc::new(local))
}

/// Whether a time such as `2026-10-21 09:14` goes on to give an offset or a zone.
pub fn has_offset(time: &str) -> bool {
    let after_date = time.trim_end().get("2026-10-21 ".len()..).unwrap_or_default();
    after_date.bytes().any(|byte| !byte.is_ascii_digit() && !b":.".contains(&byte))
}

/// Arrow reads no time that lacks seconds, such as `2026-10-21 09:14+02:00`.
pub fn with_seconds(time: &str) -> Cow<'_, str> {
    const MINUTES_END: usize = "2026-10-21 09:14".len();
    match time.split_at_checked(MINUTES_END) {
        Some((minutes, rest)) if minutes.as_bytes()[MINUTES_END - 3] == b':' && !rest.starts_with(':') => {
            Cow::Owned(format!("{minutes}:00{rest}"))
        }
        _ => Cow::Borrowed(time),
    }
}

fn parse(values: &ArrayRef, to: &ColumnType, zone: &str) -> Result<ArrayRef, Problem> {
    let mut values = cast(values, &DataType::Utf8)?;
    if matches!(to, ColumnType::Timestamp | ColumnType::TimestampTz) {
        let whole = values.as_string::<i32>().iter().map(|text| text.map(with_seconds));
        values = Arc::new(whole.collect::<StringArray>());
    }
    if matches!(to, ColumnType::Decimal { .. })
        && values.as_string::<i32>().value_data().iter().any(|byte| b"eE".contains(byte))
    {
        // An exponent would hide digits from the check below.
        values = Arc::new(values.as_string::<i32>().iter().map(|text| text.map(plain_number)).collect::<StringArray>());
    }
    let values = &values;
    let text = values.as_string::<i32>();
    let fraction_digits = match to {
        ColumnType::Decimal { scale, .. } => {
            // Arrow reads an empty string, or a sign alone, as zero.
            let no_digit = BooleanArray::from_unary(text, |text| !text.bytes().any(|b| b.is_ascii_digit()));
            refuse_first(&no_digit, values, DOES_NOT_FIT)?;
            Some(usize::from(scale.unsigned_abs()))
        }
        ColumnType::Time | ColumnType::Timestamp | ColumnType::TimestampTz => Some(6),
        _ => None,
    };
    let parsed = match to {
        ColumnType::Real | ColumnType::Double => {
            // Arrow reads 1e999 as infinity.
            let wide = cast_all(values, &DataType::Float64)?;
            let numbers = wide.as_primitive::<arrow::datatypes::Float64Type>();
            let overflows = BooleanArray::from_binary(numbers, text, |number, text| {
                number.is_infinite() && text.bytes().any(|byte| byte.is_ascii_digit())
            });
            refuse_first(&overflows, values, DOES_NOT_FIT)?;
            to_float(values, &to.arrow())?
        }
        ColumnType::Date => convert_moment(&cast_all(values, &micros(None))?, to, zone)?,
        ColumnType::Timestamp => {
            // Arrow turns a time with an offset into UTC.
            let read = cast_all(values, &to.arrow())?;
            zip(&BooleanArray::from_unary(text, has_offset), &wall_clock(&read, zone)?, &read)?
        }
        ColumnType::Binary => {
            let bytes = text.iter().enumerate().map(|(row, text)| {
                text.map(|text| bytes_of(text).ok_or_else(|| Problem::at(values, row, "is not hexadecimal")))
                    .transpose()
            });
            Arc::new(bytes.collect::<Result<BinaryArray, _>>()?)
        }
        ColumnType::TimestampTz => cast_all(&cast_all(values, &micros(Some(zone)))?, &to.arrow())?,
        ColumnType::Json => {
            respelled(values, text.iter().map(|text| text.map(canonical)), "is not JSON, or has a key twice")?
        }
        ColumnType::Uuid => respelled(values, text.iter().map(|text| text.map(canonical_uuid)), DOES_NOT_FIT)?,
        _ => cast_all(values, &to.arrow())?,
    };
    if let Some(kept) = fraction_digits {
        let loses_digits = BooleanArray::from_unary(text, |text| {
            let fraction = text.split_once('.').map_or("", |(_, fraction)| fraction);
            fraction.bytes().take_while(u8::is_ascii_digit).skip(kept).any(|digit| digit != b'0')
        });
        refuse_first(&loses_digits, values, WOULD_ROUND)?;
    }
    Ok(parsed)
}

/// As in PostgreSQL, `\x00ff` is two bytes, and other text is its own UTF-8.
pub fn bytes_of(text: &str) -> Option<Vec<u8>> {
    let Some(hex) = text.strip_prefix("\\x") else {
        return Some(text.into());
    };
    let digit = |byte: Option<&u8>| char::from(*byte?).to_digit(16);
    hex.as_bytes().chunks(2).map(|pair| u8::try_from(digit(pair.first())? * 16 + digit(pair.get(1))?).ok()).collect()
}

/// `None` if the shapes differ.
fn convert_nested(values: &ArrayRef, to: &ColumnType, zone: &str) -> Result<Option<ArrayRef>, Problem> {
    let child = |values, column: &Column| convert(values, &column.kind, zone).map_err(Problem::in_child);
    Ok(Some(match (values.data_type(), to, to.arrow()) {
        (
            DataType::List(from)
            | DataType::LargeList(from)
            | DataType::FixedSizeList(from, _)
            | DataType::ListView(from)
            | DataType::LargeListView(from),
            ColumnType::List(element),
            DataType::List(field),
        ) => {
            let plain = Field::new_list_field(from.data_type().clone(), true);
            let lists = cast(values, &DataType::List(Arc::new(plain)))?;
            let lists = lists.as_list::<i32>();
            let elements = convert(lists.values(), &element.kind, zone).map_err(Problem::in_child)?;
            Arc::new(ListArray::try_new(field, lists.offsets().clone(), elements, lists.nulls().cloned())?)
        }
        (DataType::Struct(from), ColumnType::Struct(columns), DataType::Struct(fields)) => {
            let known = |field: &Arc<Field>| columns.iter().any(|column| column.name == *field.name());
            if let Some(extra) = from.iter().find(|field| !known(field)) {
                return Err(Problem::Type(format!("has no field {}", extra.name())));
            }
            let structs = values.as_struct();
            let children = columns.iter().map(|column| match structs.column_by_name(&column.name) {
                Some(values) => child(values, column),
                None => Ok(new_null_array(&column.kind.arrow(), structs.len())),
            });
            let children = children.collect::<Result<_, _>>()?;
            Arc::new(StructArray::try_new(fields, children, structs.nulls().cloned())?)
        }
        (DataType::Map(..), ColumnType::Map { key, value }, DataType::Map(entry, _)) => {
            let maps = values.as_map();
            let pair = vec![child(maps.keys(), key)?, child(maps.values(), value)?];
            let entries = StructArray::try_new(vec![key.field(), value.field()].into(), pair, None)?;
            Arc::new(MapArray::try_new(entry, maps.offsets().clone(), entries, maps.nulls().cloned(), false)?)
        }
        _ => return Ok(None),
    }))
}

/// The same number with no exponent and no zeros at the end of its fraction. Anything else stays as it is.
pub fn plain_number(text: &str) -> String {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (sign, unsigned) = mantissa.split_at(usize::from(mantissa.starts_with(['-', '+'])));
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = [whole, fraction].concat();
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    let Some(exponent) = exponent.parse::<i16>().ok().filter(|exponent| is_number && exponent.unsigned_abs() < 400)
    else {
        return text.to_owned();
    };
    let point = whole.len() as isize + isize::from(exponent);
    let padded = [
        "0".repeat((1 - point).max(0) as usize),
        digits.clone(),
        "0".repeat((point - digits.len() as isize).max(0) as usize),
    ]
    .concat();
    let (whole, fraction) = padded.split_at(point.max(1) as usize);
    match fraction.trim_end_matches('0') {
        "" => format!("{sign}{whole}"),
        fraction => format!("{sign}{whole}.{fraction}"),
    }
}
