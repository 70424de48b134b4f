//! PostgreSQL's binary form of each plain type. A value that arrives in it is turned into its text, and read as that.

use std::borrow::Cow;
use std::fmt::Write;

use arrow::array::{ArrayRef, AsArray, BinaryViewArray};
use arrow::compute::cast;
use arrow::datatypes::{
    DataType, Date32Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, IntervalMonthDayNanoType,
    Time64MicrosecondType, TimestampMicrosecondType,
};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_sql::semantics::postgres::{PostgresType, converted, oid};
use bytes::Bytes;
use chrono::{DateTime, NaiveDateTime};
use uuid::Uuid;

use super::values::put_text_list;
use super::wire::{Body, malformed, utf8};

/// PostgreSQL counts from 2000-01-01.
const EPOCH_DAYS: i32 = 10_957;
const DAY_MICROS: i64 = 86_400_000_000;
const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * DAY_MICROS;
const JSONB_VERSION: u8 = 1;
const NEGATIVE: i16 = 0x4000;

/// `values` have the type of `kind`, except that a `numeric` may be any number.
pub(super) fn encoded(values: &ArrayRef, kind: PostgresType) -> Result<BinaryViewArray> {
    macro_rules! each {
        ($arrow:ty, $bytes:expr) => {
            values.as_primitive::<$arrow>().iter().map(|value| value.map($bytes)).collect()
        };
    }
    let of_texts = |bytes: fn(&str) -> Vec<u8>| {
        let texts = converted(values, &DataType::Utf8View)?;
        Ok::<_, Error>(texts.as_string_view().iter().map(|text| text.map(bytes)).collect())
    };
    Ok(match kind.plain.oid {
        oid::BOOL => values.as_boolean().iter().map(|is| Some([u8::from(is?)])).collect(),
        oid::INT2 => each!(Int16Type, i16::to_be_bytes),
        oid::INT4 => each!(Int32Type, i32::to_be_bytes),
        oid::INT8 => each!(Int64Type, i64::to_be_bytes),
        oid::FLOAT4 => each!(Float32Type, f32::to_be_bytes),
        oid::FLOAT8 => each!(Float64Type, f64::to_be_bytes),
        oid::DATE => each!(Date32Type, |days| days.saturating_sub(EPOCH_DAYS).to_be_bytes()),
        oid::TIME => each!(Time64MicrosecondType, i64::to_be_bytes),
        oid::TIMESTAMP | oid::TIMESTAMPTZ => {
            each!(TimestampMicrosecondType, |micros| micros.saturating_sub(EPOCH_MICROS).to_be_bytes())
        }
        oid::INTERVAL => each!(IntervalMonthDayNanoType, |span| {
            [&(span.nanoseconds / 1000).to_be_bytes()[..], &span.days.to_be_bytes(), &span.months.to_be_bytes()]
                .concat()
        }),
        oid::NUMERIC => of_texts(numeric)?,
        oid::UUID => of_texts(|text| Uuid::try_parse(text).unwrap_or_default().into())?,
        oid::JSONB => of_texts(|text| [&[JSONB_VERSION], text.as_bytes()].concat())?,
        _ => cast(values, &DataType::BinaryView)?.as_binary_view().clone(),
    })
}

/// Its digits go in groups of four from the point.
fn numeric(text: &str) -> Vec<u8> {
    let (whole, fraction) = text.trim_start_matches('-').split_once('.').unwrap_or((text.trim_start_matches('-'), ""));
    let (before, after) = (whole.len().next_multiple_of(4), fraction.len().next_multiple_of(4));
    let digits = format!("{whole:0>before$}{fraction:0<after$}");
    let group = |digits: &[u8]| digits.iter().fold(0, |value, digit| value * 10 + i16::from(digit & 0xf));
    let mut groups: Vec<i16> = digits.as_bytes().chunks(4).map(group).collect();
    while groups.pop_if(|last| *last == 0).is_some() {}
    let zeros = groups.iter().take_while(|group| **group == 0).count();
    let weight = if groups.is_empty() { 0 } else { (before / 4) as i16 - 1 - zeros as i16 };
    let head = [
        (groups.len() - zeros) as i16,
        weight,
        if text.starts_with('-') { NEGATIVE } else { 0 },
        fraction.len() as i16,
    ];
    head.iter().chain(&groups[zeros..]).flat_map(|number| number.to_be_bytes()).collect()
}

pub(super) fn text_of(bytes: &[u8], kind: PostgresType) -> Result<Cow<'_, str>> {
    let mut body = match (kind.is_array, kind.plain.oid, bytes) {
        (false, oid::JSONB, [JSONB_VERSION, text @ ..]) => return utf8(text).map(Cow::Borrowed),
        (false, oid::TEXT | oid::VARCHAR | oid::BPCHAR | oid::NAME | oid::CHAR | oid::JSON, _) => {
            return utf8(bytes).map(Cow::Borrowed);
        }
        _ => Body(Bytes::copy_from_slice(bytes)),
    };
    let text = if kind.is_array { list_text(&mut body) } else { plain_text(&mut body, kind) };
    match text {
        Ok(text) if body.0.is_empty() => Ok(text.into()),
        Err(error) if !error.to_string().contains("protocol") => Err(error),
        _ => Err(malformed(&format!("a binary value is no {}", kind.plain.spelling))),
    }
}

fn plain_text(body: &mut Body, kind: PostgresType) -> Result<String> {
    let time = |micros: Option<i64>| -> Result<NaiveDateTime> {
        let time = micros.and_then(|micros| DateTime::from_timestamp_micros(micros.checked_add(EPOCH_MICROS)?));
        time.map(|time| time.naive_utc()).ok_or_else(|| Error::invalid("A date or a time is out of range."))
    };
    Ok(match kind.plain.oid {
        oid::BOOL => (body.array()? != [0]).to_string(),
        oid::INT2 => body.i16()?.to_string(),
        oid::INT4 => body.i32()?.to_string(),
        oid::INT8 => body.i64()?.to_string(),
        oid::OID => (body.i32()? as u32).to_string(),
        oid::FLOAT4 => format!("{:e}", f32::from_be_bytes(body.array()?)),
        oid::FLOAT8 => format!("{:e}", f64::from_be_bytes(body.array()?)),
        oid::NUMERIC => numeric_text(body)?,
        oid::DATE => time(i64::from(body.i32()?).checked_mul(DAY_MICROS))?.date().to_string(),
        oid::TIME => time(Some(body.i64()?).filter(|micros| (0..DAY_MICROS).contains(micros)))?.time().to_string(),
        oid::TIMESTAMP => time(Some(body.i64()?))?.to_string(),
        oid::TIMESTAMPTZ => format!("{}+00:00", time(Some(body.i64()?))?),
        oid::INTERVAL => {
            let (micros, days, months) = (body.i64()?, body.i32()?, body.i32()?);
            format!("{months} months {days} days {micros} microseconds")
        }
        oid::UUID => Uuid::from_bytes(body.array()?).to_string(),
        oid::BYTEA => std::mem::take(&mut body.0).iter().fold("\\x".to_owned(), |mut text, byte| {
            let _ = write!(text, "{byte:02x}");
            text
        }),
        _ => return Err(malformed("a value has an unknown version")),
    })
}

fn numeric_text(body: &mut Body) -> Result<String> {
    let [count, weight, sign, scale] = [body.i16()?, body.i16()?, body.i16()?, body.i16()?];
    let groups = (0..count).map(|_| body.i16()).collect::<Result<Vec<_>>>()?;
    if ![0, NEGATIVE].contains(&sign)
        || !(0..=1000).contains(&scale)
        || weight > 250
        || groups.iter().any(|own| !(0..10_000).contains(own))
    {
        return Err(Error::invalid("A decimal is a finite number of at most 38 digits."));
    }
    let digits = |power: i16| {
        let place = usize::try_from(i32::from(weight) - i32::from(power)).ok();
        format!("{:04}", place.and_then(|place| groups.get(place)).unwrap_or(&0))
    };
    let whole: String = (0..=weight.max(0)).rev().map(digits).collect();
    let fraction: String = (1..=(scale + 3) / 4).map(|power| digits(-power)).collect();
    let (sign, point) = (if sign == NEGATIVE { "-" } else { "" }, if scale > 0 { "." } else { "" });
    Ok(format!("{sign}{:0>1}{point}{}", whole.trim_start_matches('0'), &fraction[..scale as usize]))
}

fn list_text(body: &mut Body) -> Result<String> {
    let [dimensions, _, element] = [body.i32()?, body.i32()?, body.i32()?];
    let element = PostgresType::numbered(element as u32).filter(|own| !own.is_array && (0..=1).contains(&dimensions));
    let element =
        element.ok_or_else(|| Error::unsupported("An array has one dimension, and a type that pg_type lists."))?;
    let [count, _] = if dimensions == 1 { [body.i32()?, body.i32()?] } else { [0, 0] };
    let each = (0..count).map(|_| body.value()?.map(|bytes| text_of(&bytes, element).map(Cow::into_owned)).transpose());
    let (items, mut text) = (each.collect::<Result<Vec<_>>>()?, Vec::new());
    put_text_list(items.iter().map(|item| item.as_deref().map(str::as_bytes)), &mut text);
    utf8(&text).map(str::to_owned)
}
