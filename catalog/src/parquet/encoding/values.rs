//! The values of a column of one row group, made ready for an encoding, with their bounds.

use std::array::from_fn;
use std::hash::Hash;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::Decimal128Type;
use datafusion::common::HashMap;
use parquet::basic::Type;
use parquet::file::statistics::Statistics;

use super::choice::Choice;
use super::dictionary::CODES;

const DICTIONARY_BYTES_MAX: usize = 1 << 20;
/// The crate shortens longer bounds, and is left to do so. It also ends a page by its bytes, which longer values need.
const BOUND_BYTES_MAX: usize = 64;
const SHORT_BYTES: usize = 32;
const HINT_BITS: u32 = 12;
/// 2⁶⁴ divided by the golden ratio.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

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

/// Gives each value a code, in the order that they first come.
struct Interner<T> {
    known: HashMap<T, u16>,
    /// The last code under each hint. Few values hardly ever share one, and so need no real hash.
    recent: Box<[u16; 1 << HINT_BITS]>,
    distinct: Vec<T>,
}

impl<T: Copy + Eq + Hash> Interner<T> {
    fn new() -> Self {
        Self { known: HashMap::default(), recent: Box::new([0; _]), distinct: Vec::new() }
    }

    /// Equal values have equal hints.
    #[inline(always)]
    fn code(&mut self, value: T, hint: u64) -> u16 {
        let slot = (hint.wrapping_mul(SPREAD) >> (u64::BITS - HINT_BITS)) as usize;
        if self.distinct.get(usize::from(self.recent[slot])) != Some(&value) {
            self.recent[slot] = self.look_up(value);
        }
        self.recent[slot]
    }

    #[inline(never)]
    fn look_up(&mut self, value: T) -> u16 {
        self.known.get(&value).copied().unwrap_or_else(|| {
            // Beyond the last code it only runs to the end.
            let code = self.distinct.len() as u16;
            if self.distinct.len() < CODES {
                self.distinct.push(value);
                self.known.insert(value, code);
            }
            code
        })
    }

    /// The values by their codes. `None` if there are too many.
    fn finish(self) -> Option<Vec<T>> {
        (self.distinct.len() < CODES).then_some(self.distinct)
    }
}

/// Each value's code, and the values by their codes. It needs no hashing for values from `least` on that span
/// no more than there are codes.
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
        _ => {
            let mut interner = Interner::new();
            let codes = values.iter().map(|value| interner.code(*value, *value as u64)).collect();
            interner.finish().map(|distinct| (codes, distinct))
        }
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

/// Short text as numbers, with its length in the last byte. They hash and compare with no branch on the length.
#[inline(always)]
fn as_words<const WORDS: usize>(length: usize, bytes: &[u8]) -> [u64; WORDS] {
    const MASKS: &[u8] = [[u8::MAX; SHORT_BYTES], [0; SHORT_BYTES]].as_flattened();
    let words = |bytes: &[u8]| match bytes.as_chunks().0.first_chunk::<WORDS>() {
        Some(words) => words.map(u64::from_le_bytes),
        None => from_fn(|word| u64::from_le_bytes(from_fn(|byte| bytes.get(word * 8 + byte).copied().unwrap_or(0)))),
    };
    let (value, mask) = (words(bytes), words(&MASKS[SHORT_BYTES - length..]));
    from_fn(|word| value[word] & mask[word] | if word == WORDS - 1 { (length as u64) << 56 } else { 0 })
}

/// For text that is shorter than `WORDS` numbers. Gives the codes, and the values by their codes.
fn intern_short<const WORDS: usize>(parts: &[ArrayRef]) -> Option<(Vec<u16>, Vec<Vec<u8>>)> {
    let (mut interner, mut codes) = (Interner::new(), Vec::with_capacity(parts.iter().map(|part| part.len()).sum()));
    for part in parts.iter().map(|part| part.as_string::<i32>()) {
        codes.extend(part.value_offsets().windows(2).map(|ends| {
            let words = as_words::<WORDS>((ends[1] - ends[0]) as usize, &part.value_data()[ends[0] as usize..]);
            interner.code(words, words.iter().fold(0, |hint: u64, word| hint.rotate_left(23) ^ word))
        }));
    }
    let text =
        |words: [u64; WORDS]| words.map(u64::to_le_bytes).as_flattened()[..(words[WORDS - 1] >> 56) as usize].to_vec();
    Some((codes, interner.finish()?.into_iter().map(text).collect()))
}

fn intern_long(parts: &[ArrayRef]) -> Option<(Vec<u16>, Vec<Vec<u8>>)> {
    let mut interner = Interner::new();
    let codes = texts(parts).map(|(length, bytes)| interner.look_up(&bytes[..length])).collect();
    Some((codes, interner.finish()?.into_iter().map(<[u8]>::to_vec).collect()))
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
    let (codes, distinct) = match longest(parts) {
        ..8 => intern_short::<1>(parts)?,
        8..SHORT_BYTES => intern_short::<{ SHORT_BYTES / 8 }>(parts)?,
        _ => intern_long(parts)?,
    };
    let (statistics, mut page) = (text_bounds(distinct.iter().map(Vec::as_slice), nulls)?, Vec::new());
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
