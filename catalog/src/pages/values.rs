//! The values of a column of one row group, made ready for an encoding, with their bounds.

use std::hash::Hash;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::Decimal128Type;
use datafusion::common::HashMap;
use parquet::basic::Type;
use parquet::file::statistics::Statistics;

use super::Choice;
use super::dictionary::CODES;

const DICTIONARY_BYTES_MAX: usize = 1 << 20;
/// The crate shortens longer bounds, and is left to do so. It also ends a page by its bytes, which longer values need.
const BOUND_BYTES_MAX: usize = 64;
const SHORT_BYTES: usize = 32;

/// Of the rows that are not NULL.
pub(super) enum Values<'a> {
    /// With the dictionary's page, and its length.
    Coded(Vec<u16>, Vec<u8>, usize),
    Numbers(Vec<i64>),
    Text(Vec<&'a [u8]>),
}

type Prepared<'a> = Option<(Values<'a>, Statistics)>;

pub(super) fn put_prefixed(bytes: &mut Vec<u8>, value: &[u8]) {
    bytes.extend_from_slice(&(value.len() as u32).to_le_bytes());
    bytes.extend_from_slice(value);
}

/// Each value's code, and the values by their codes. `None` if there are too many.
fn intern<T: Copy + Eq + Hash>(values: impl Iterator<Item = T>, count: usize) -> Option<(Vec<u16>, Vec<T>)> {
    let (mut known, mut codes, mut distinct) = (HashMap::<T, u16>::default(), Vec::with_capacity(count), Vec::new());
    values.for_each(|value| {
        codes.push(known.get(&value).copied().unwrap_or_else(|| {
            // Beyond the last code it only runs to the end.
            let code = distinct.len() as u16;
            if distinct.len() < CODES {
                distinct.push(value);
                known.insert(value, code);
            }
            code
        }));
    });
    (distinct.len() < CODES).then_some((codes, distinct))
}

/// The same with no hashing, for values from `least` on that span no more than there are codes.
fn intern_near(values: &[i64], least: i64, span: usize) -> (Vec<u16>, Vec<i64>) {
    let (mut known, mut distinct) = (vec![u16::MAX; span], Vec::new());
    let codes = values.iter().map(|value| {
        let code = &mut known[value.abs_diff(least) as usize];
        if *code == u16::MAX {
            *code = distinct.len() as u16;
            distinct.push(*value);
        }
        *code
    });
    (codes.collect(), distinct)
}

pub(super) fn numbers(choice: Choice, parts: &[ArrayRef], physical: Type, nulls: Option<u64>) -> Prepared<'_> {
    let mut values: Vec<i64> = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
    for part in parts {
        let data = part.to_data();
        match part.data_type().primitive_width()? {
            4 => values.extend(data.buffer::<i32>(0)[..part.len()].iter().map(|value| i64::from(*value))),
            8 => values.extend_from_slice(&data.buffer(0)[..part.len()]),
            _ => values.extend(part.as_primitive_opt::<Decimal128Type>()?.values().iter().map(|value| *value as i64)),
        }
    }
    let first = *values.first()?;
    let (least, greatest) =
        values.iter().fold((first, first), |(least, greatest), value| (least.min(*value), greatest.max(*value)));
    let (statistics, width) = match physical {
        Type::INT32 => (Statistics::int32(Some(least as i32), Some(greatest as i32), None, nulls, false), 4),
        _ => (Statistics::int64(Some(least), Some(greatest), None, nulls, false), 8),
    };
    let interned = match greatest.abs_diff(least) {
        _ if choice == Choice::Differences => None,
        span if span < u64::from(u16::MAX) => Some(intern_near(&values, least, span as usize + 1)),
        _ => intern(values.iter().copied(), values.len()),
    };
    let coded = interned.map(|(codes, distinct)| {
        Values::Coded(
            codes,
            distinct.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)).collect(),
            distinct.len(),
        )
    });
    Some((coded.unwrap_or(Values::Numbers(values)), statistics))
}

/// Each value as its length, and the bytes from its start on.
fn texts(parts: &[ArrayRef]) -> impl Iterator<Item = (usize, &[u8])> {
    parts.iter().map(|part| part.as_string::<i32>()).flat_map(|part| {
        let (offsets, bytes) = (part.value_offsets(), part.value_data());
        offsets.windows(2).map(move |ends| ((ends[1] - ends[0]) as usize, &bytes[ends[0] as usize..]))
    })
}

/// Short text as two numbers, with its length in the last byte. They hash and compare with no branch on the length.
fn as_numbers((length, bytes): (usize, &[u8])) -> (u128, u128) {
    const MASKS: &[u8] = [[u8::MAX; SHORT_BYTES], [0; SHORT_BYTES]].as_flattened();
    let words = |bytes: &[u8]| {
        let padded = || std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
        let all: [u8; SHORT_BYTES] = bytes.first_chunk().copied().unwrap_or_else(padded);
        let halves = all.as_chunks().0;
        (u128::from_le_bytes(halves[0]), u128::from_le_bytes(halves[1]))
    };
    let (value, mask) = (words(bytes), words(&MASKS[SHORT_BYTES - length..]));
    (value.0 & mask.0, value.1 & mask.1 | (length as u128) << 120)
}

fn text_bounds<'a>(mut values: impl Iterator<Item = &'a [u8]>, nulls: Option<u64>) -> Option<Statistics> {
    let first = values.next()?;
    // Most values differ from both bounds in their first byte.
    let is_before = |a: &[u8], b: &[u8]| a.first() <= b.first() && a < b;
    let (least, greatest) = values.fold((first, first), |(least, greatest), value| {
        (if is_before(value, least) { value } else { least }, if is_before(greatest, value) { value } else { greatest })
    });
    let bound = |bound: &[u8]| (bound.len() <= BOUND_BYTES_MAX).then(|| Some(bound.to_vec().into()));
    Some(Statistics::byte_array(bound(least)?, bound(greatest)?, None, nulls, false))
}

fn longest(parts: &[ArrayRef]) -> usize {
    let each = parts.iter().map(|part| part.as_string::<i32>().value_offsets());
    each.map(|offsets| offsets.windows(2).fold(0, |most, ends| most.max(ends[1] - ends[0]))).max().unwrap_or(0) as usize
}

pub(super) fn coded_text(parts: &[ArrayRef], nulls: Option<u64>) -> Prepared<'_> {
    let count = parts.iter().map(|part| part.len()).sum();
    let short: Vec<u8>;
    let (codes, distinct) = if longest(parts) < SHORT_BYTES {
        let (codes, distinct) = intern(texts(parts).map(as_numbers), count)?;
        short = distinct.iter().flat_map(|(low, high)| [low.to_le_bytes(), high.to_le_bytes()]).flatten().collect();
        (codes, short.chunks(SHORT_BYTES).map(|value| &value[..value[SHORT_BYTES - 1].into()]).collect())
    } else {
        intern(texts(parts).map(|(length, bytes)| &bytes[..length]), count)?
    };
    let (statistics, mut page) = (text_bounds(distinct.iter().copied(), nulls)?, Vec::new());
    distinct.iter().for_each(|value| put_prefixed(&mut page, value));
    (page.len() <= DICTIONARY_BYTES_MAX).then_some((Values::Coded(codes, page, distinct.len()), statistics))
}

pub(super) fn plain_text(parts: &[ArrayRef], nulls: Option<u64>) -> Prepared<'_> {
    if longest(parts) > BOUND_BYTES_MAX {
        return None;
    }
    let mut values = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
    texts(parts).for_each(|(length, bytes)| values.push(&bytes[..length]));
    let statistics = text_bounds(values.iter().copied(), nulls)?;
    Some((Values::Text(values), statistics))
}
