//! PostgreSQL's types, and its text for their values.
//!
//! Each type has a *ladder* of ours, which ends in text. A column begins on the first rung, and climbs when a value does not fit
//! exactly. So `infinity`, `NaN` or a second dimension is never rounded or dropped.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, BooleanArray, ListArray, PrimitiveArray, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::compute::kernels::cast_utils::{Parser, string_to_datetime};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Field, Float32Type, Float64Type, Int32Type, Int64Type,
    Time64MicrosecondType, TimestampMicrosecondType,
};
use asofdb_catalog::model::column::ColumnType;
use asofdb_catalog::model::document::canonical;
use asofdb_catalog::model::text_types::JSON;

pub(super) const TEXT: u32 = 25;
pub(super) const VARCHAR: u32 = 1043;
/// `char(n)`. Its padding means nothing to PostgreSQL, which drops it in a cast to text too.
pub(super) const PADDED: u32 = 1042;
const NUMERIC: u32 = 1700;
const DIGITS_MAX: u8 = 38;
/// For a `numeric` with no bounds: first what amounts need, and then what a division gives.
const OPEN_SCALES: [i8; 2] = [6, 20];

fn decimals(modifier: i32) -> Vec<ColumnType> {
    let Some(packed) = modifier.checked_sub(4).filter(|packed| *packed >= 0) else {
        return OPEN_SCALES.map(|scale| ColumnType::Decimal { precision: DIGITS_MAX, scale }).into();
    };
    // The scale has eleven bits, and may be negative or above the precision.
    let (precision, scale) = (packed >> 16, ((packed & 0x7ff) ^ 0x400) - 0x400);
    let precision = (precision - scale.min(0)).max(scale).min(DIGITS_MAX.into());
    let fitting = ColumnType::Decimal { precision: precision as u8, scale: scale.max(0) as i8 };
    (scale <= precision).then_some(fitting).into_iter().collect()
}

fn element_field(kind: DataType) -> Arc<Field> {
    Arc::new(Field::new("element", kind, true))
}

/// A key cannot be a float, JSON or a list.
pub(super) fn ladder((base, modifier, is_array): (u32, i32, bool), is_key: bool) -> Vec<DataType> {
    let mut kinds = match base {
        16 => vec![ColumnType::Boolean],
        17 => vec![ColumnType::Binary],
        21 | 23 => vec![ColumnType::Int],
        20 | 26 => vec![ColumnType::BigInt],
        700 if !is_key => vec![ColumnType::Real],
        701 if !is_key => vec![ColumnType::Double],
        1082 => vec![ColumnType::Date],
        1083 => vec![ColumnType::Time],
        1114 => vec![ColumnType::Timestamp],
        1184 => vec![ColumnType::TimestampTz],
        114 | 3802 if !is_key => vec![ColumnType::Json],
        2950 => vec![ColumnType::Uuid],
        NUMERIC => decimals(modifier),
        _ => Vec::new(),
    };
    kinds.push(ColumnType::Varchar);
    let kinds = kinds.iter().map(ColumnType::declared);
    let list = |kind| DataType::List(element_field(kind));
    match is_array {
        true => kinds.filter(|_| !is_key).map(list).chain([DataType::Utf8]).collect(),
        false => kinds.collect(),
    }
}

fn decimal(text: &str, precision: u8, scale: i8) -> Option<i128> {
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let fraction = fraction.trim_end_matches('0');
    let zeros = u32::try_from(scale).ok()?.checked_sub(u32::try_from(fraction.len()).ok()?)?;
    let add = |number: i128, digit: char| number.checked_mul(10)?.checked_add(digit.to_digit(10)?.into());
    let number = whole.chars().chain(fraction.chars()).try_fold(0, add)?.checked_mul(10_i128.pow(zeros))?;
    (number < 10_i128.pow(precision.into())).then_some(sign * number)
}

fn bytes(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let pairs = text.strip_prefix("\\x")?.as_bytes().as_chunks::<2>().0.iter();
    pairs.map(|[high, low]| Some((digit(*high)? * 16 + digit(*low)?) as u8)).collect()
}

/// The elements of an array that has one dimension, and counts from 1.
fn elements(text: &str) -> Option<Vec<Option<Cow<'_, str>>>> {
    let (mut rest, mut found) = (text.strip_prefix('{')?.strip_suffix('}')?, Vec::new());
    while !rest.is_empty() {
        if let Some(quoted) = rest.strip_prefix('"') {
            let (mut element, mut characters) = (String::new(), quoted.chars());
            loop {
                match characters.next()? {
                    '"' => break,
                    '\\' => element.push(characters.next()?),
                    other => element.push(other),
                }
            }
            found.push(Some(element.into()));
            rest = characters.as_str().strip_prefix(',').unwrap_or_default();
        } else {
            let element;
            (element, rest) = rest.split_once(',').unwrap_or((rest, ""));
            found
                .push((!element.starts_with('{')).then_some(element).map(|own| (own != "NULL").then_some(own.into()))?);
        }
    }
    Some(found)
}

fn each<'a, T, All: FromIterator<Option<T>>>(
    texts: &[Option<&'a str>],
    read: impl Fn(&'a str) -> Option<T>,
) -> Option<All> {
    texts.iter().map(|text| text.map_or(Some(None), |text| read(text).map(Some))).collect()
}

fn numbers<T: ArrowPrimitiveType>(
    texts: &[Option<&str>],
    kind: &DataType,
    read: impl Fn(&str) -> Option<T::Native>,
) -> Option<ArrayRef> {
    let values: Vec<Option<T::Native>> = each(texts, read)?;
    Some(Arc::new(PrimitiveArray::<T>::from_iter(values).with_data_type(kind.clone())))
}

/// The values as they are stored. `None` if one does not fit exactly.
pub(super) fn parse(texts: &[Option<&str>], kind: &DataType, is_padded: bool) -> Option<ArrayRef> {
    // Others are before the year 1, after 9999, or infinite.
    let is_plain = |text: &str| text.as_bytes().get(4) == Some(&b'-') && !text.ends_with("BC");
    match kind {
        DataType::Boolean => Some(Arc::new(each::<_, BooleanArray>(texts, |text| Some(text == "t"))?)),
        DataType::Binary => Some(Arc::new(each::<_, BinaryArray>(texts, bytes)?)),
        &JSON => Some(Arc::new(each::<_, StringArray>(texts, canonical)?)),
        DataType::Int32 => numbers::<Int32Type>(texts, kind, |text| text.parse().ok()),
        DataType::Int64 => numbers::<Int64Type>(texts, kind, |text| text.parse().ok()),
        DataType::Float32 => numbers::<Float32Type>(texts, kind, |text| text.parse().ok()),
        DataType::Float64 => numbers::<Float64Type>(texts, kind, |text| text.parse().ok()),
        DataType::Decimal128(precision, scale) => {
            numbers::<Decimal128Type>(texts, kind, |text| decimal(text, *precision, *scale))
        }
        DataType::Date32 => {
            numbers::<Date32Type>(texts, kind, |text| is_plain(text).then(|| Date32Type::parse(text))?)
        }
        DataType::Time64(_) => numbers::<Time64MicrosecondType>(texts, kind, Time64MicrosecondType::parse),
        DataType::Timestamp(..) => numbers::<TimestampMicrosecondType>(texts, kind, |text| {
            let time =
                is_plain(text).then(|| string_to_datetime(&chrono::Utc, text.strip_suffix("+00").unwrap_or(text)));
            Some(time?.ok()?.timestamp_micros())
        }),
        DataType::List(field) => {
            let lists: Vec<Option<Vec<_>>> = each(texts, elements)?;
            let all: Vec<Option<&str>> = lists.iter().flatten().flatten().map(Option::as_deref).collect();
            let offsets = OffsetBuffer::from_lengths(lists.iter().map(|list| list.as_ref().map_or(0, Vec::len)));
            let (values, nulls) =
                (parse(&all, field.data_type(), is_padded)?, lists.iter().map(Option::is_some).collect());
            Some(Arc::new(
                ListArray::try_new(element_field(values.data_type().clone()), offsets, values, Some(nulls)).ok()?,
            ))
        }
        _ if is_padded => Some(Arc::new(each::<_, StringArray>(texts, |text| Some(text.trim_end_matches(' ')))?)),
        _ => Some(Arc::new(StringArray::from_iter(texts))),
    }
}

#[cfg(test)]
mod tests {
    use arrow::util::display::array_value_to_string;

    use super::*;

    /// The first rung that takes it, and how it then shows.
    fn climb(kind: (u32, i32, bool), text: &str) -> (usize, String) {
        let mut rungs = ladder(kind, false).into_iter().enumerate();
        let (rung, values) = rungs.find_map(|(rung, kind)| Some((rung, parse(&[Some(text)], &kind, false)?))).unwrap();
        (rung, array_value_to_string(&values, 0).unwrap())
    }

    #[test]
    fn a_number_climbs_until_it_fits_exactly() {
        let open = (NUMERIC, -1, false);
        assert_eq!(climb(open, "-0.5000000000"), (0, "-0.500000".to_owned()));
        assert_eq!(climb(open, "0.0000001"), (1, "0.00000010000000000000".to_owned()));
        for text in ["NaN", "-Infinity", "0.000000000000000000001", &"9".repeat(33), &"9".repeat(200)] {
            assert_eq!(climb(open, text), (2, text.to_owned()));
        }
    }

    #[test]
    fn a_time_beyond_our_calendar_is_text() {
        for (base, text) in [(1082, "0044-03-15 BC"), (1082, "10000-01-01"), (1184, "infinity"), (1083, "24:00:00")] {
            assert_eq!(climb((base, -1, false), text), (1, text.to_owned()));
        }
    }

    #[test]
    fn an_array_is_a_list_if_it_has_one_plain_dimension() {
        assert_eq!(
            elements(r#"{a,NULL,"NULL","","\"\\,{"}"#).unwrap(),
            [Some("a"), None, Some("NULL"), Some(""), Some("\"\\,{")].map(|text| text.map(Cow::from))
        );
        for text in ["{{1,2},{3,4}}", "[0:1]={1,2}"] {
            assert_eq!(climb((23, -1, true), text), (2, text.to_owned()));
        }
    }
}
