//! A column chunk as its dictionary and each row's code in it.
//!
//! The `parquet` crate reads the pages, but would turn every code into its value. With the codes at hand, a condition
//! is judged once for each distinct value, and only the rows that pass are made.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, BinaryViewBuilder, UInt32Array, make_array, new_null_array};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::compute::{concat, take};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescriptor;

const CODES: usize = 1 << u16::BITS;
/// Bit-packed values come this many at a time.
const PACK: usize = 8;

pub(super) struct Coded {
    /// If any row is NULL, so is its last entry.
    pub dictionary: ArrayRef,
    codes: Vec<u16>,
}

fn malformed() -> ParquetError {
    ParquetError::General("a page is malformed".into())
}

impl Coded {
    pub(super) fn constant(value: ArrayRef, rows: usize) -> Self {
        Self { dictionary: value, codes: vec![0; rows] }
    }

    /// Takes the pages of a column that is not nested. `None` if they have a form that is not known here.
    pub(super) fn decode(
        mut pages: impl Iterator<Item = Result<Page>>,
        column: &ColumnDescriptor,
        kind: &DataType,
        rows: usize,
    ) -> Result<Option<Self>> {
        let dictionary = match pages.next().transpose()? {
            Some(Page::DictionaryPage { buf, num_values, .. }) if (num_values as usize) < CODES => {
                dictionary_values(&buf, num_values as usize, column.physical_type(), kind)?
            }
            _ => None,
        };
        let Some(mut dictionary) = dictionary else { return Ok(None) };
        let (mut codes, mut levels, mut has_nulls) = (Vec::with_capacity(rows + PACK), Vec::new(), false);
        for page in pages {
            let Page::DataPage {
                buf,
                num_values,
                encoding: Encoding::RLE_DICTIONARY,
                def_level_encoding: Encoding::RLE,
                ..
            } = page?
            else {
                return Ok(None);
            };
            let (mut bytes, count, start) = (&buf[..], num_values as usize, codes.len());
            let mut present = count;
            if column.max_def_level() > 0 {
                levels.clear();
                unpack_runs(take_prefixed(&mut bytes)?, 1, count, &mut levels)?;
                present = levels.iter().filter(|level| **level != 0).count();
            }
            if present > 0 {
                let (width, runs) = bytes.split_first().ok_or_else(malformed)?;
                unpack_runs(runs, *width, present, &mut codes)?;
            }
            if codes[start..].iter().copied().max().is_some_and(|code| usize::from(code) >= dictionary.len()) {
                return Err(malformed());
            }
            if present < count {
                has_nulls = true;
                let mut own = codes.split_off(start).into_iter();
                let null = dictionary.len() as u16;
                codes.extend(levels.iter().map(|level| if *level == 0 { null } else { own.next().unwrap_or(null) }));
            }
        }
        if has_nulls {
            dictionary = concat(&[&dictionary, &new_null_array(dictionary.data_type(), 1)])?;
        }
        if codes.len() == rows { Ok(Some(Self { dictionary, codes })) } else { Err(malformed()) }
    }

    /// Keeps the rows whose entry in the dictionary passes.
    pub(super) fn retain(&self, rows: &mut Vec<u32>, passes: &BooleanBuffer) {
        match passes.count_set_bits() {
            0 => rows.clear(),
            count if count == passes.len() => {}
            _ => {
                let (passes, mut kept) = (passes.iter().map(u8::from).collect::<Vec<_>>(), 0);
                // With no branch, which could not be predicted.
                for index in 0..rows.len() {
                    let row = rows[index];
                    rows[kept] = row;
                    kept += usize::from(passes[usize::from(self.codes[row as usize])]);
                }
                rows.truncate(kept);
            }
        }
    }

    pub(super) fn take(&self, rows: &[u32]) -> Result<ArrayRef, ArrowError> {
        let codes: Vec<u32> = rows.iter().map(|row| self.codes[*row as usize].into()).collect();
        take(&self.dictionary, &UInt32Array::from(codes), None)
    }
}

/// Splits off bytes that follow their own length.
fn take_prefixed<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk().ok_or_else(malformed)?;
    *bytes = rest;
    bytes.split_off(..u32::from_le_bytes(*length) as usize).ok_or_else(malformed)
}

fn dictionary_values(mut bytes: &[u8], count: usize, physical: Type, kind: &DataType) -> Result<Option<ArrayRef>> {
    let kind = match (physical, kind) {
        (Type::BYTE_ARRAY, DataType::Utf8View) => {
            let mut text = BinaryViewBuilder::with_capacity(count).with_fixed_block_size(bytes.len().max(1) as u32);
            (0..count).try_for_each(|_| take_prefixed(&mut bytes).map(|value| text.append_value(value)))?;
            return Ok(Some(Arc::new(text.finish().to_string_view()?)));
        }
        (Type::INT32, DataType::Decimal64(precision, scale)) => DataType::Decimal32(*precision, *scale),
        (Type::INT32 | Type::FLOAT, _) if kind.primitive_width() == Some(4) => kind.clone(),
        (Type::INT64 | Type::DOUBLE, _) if kind.primitive_width() == Some(8) => kind.clone(),
        _ => return Ok(None),
    };
    Ok(Some(make_array(ArrayData::try_new(kind, count, None, 0, vec![Buffer::from(bytes)], Vec::new())?)))
}

/// Appends `count` values of Parquet's mix of repeated and bit-packed runs.
fn unpack_runs(mut bytes: &[u8], width: u8, count: usize, values: &mut Vec<u16>) -> Result<()> {
    type Unpack = fn(&[u8], &mut [[u16; PACK]]);
    const BY_WIDTH: [Unpack; 17] = [
        unpack::<0>,
        unpack::<1>,
        unpack::<2>,
        unpack::<3>,
        unpack::<4>,
        unpack::<5>,
        unpack::<6>,
        unpack::<7>,
        unpack::<8>,
        unpack::<9>,
        unpack::<10>,
        unpack::<11>,
        unpack::<12>,
        unpack::<13>,
        unpack::<14>,
        unpack::<15>,
        unpack::<16>,
    ];
    let (width, end) = (usize::from(width), values.len() + count);
    let unpack = BY_WIDTH.get(width).ok_or_else(malformed)?;
    while values.len() < end {
        let digits = bytes.iter().take(5).position(|byte| byte & 0x80 == 0).and_then(|last| bytes.split_off(..=last));
        let header =
            digits.ok_or_else(malformed)?.iter().rev().fold(0, |header, byte| header << 7 | usize::from(byte & 0x7f));
        let (length, start) = (header >> 1, values.len());
        if header & 1 == 0 {
            let value = bytes.split_off(..width.div_ceil(8)).ok_or_else(malformed)?;
            values.resize(
                end.min(start + length),
                value.iter().rev().fold(0, |value, byte| value << 8 | u16::from(*byte)),
            );
        } else {
            let (packs, from) = (length.min((end - start).div_ceil(PACK)), bytes);
            bytes.split_off(..packs * width).ok_or_else(malformed)?;
            values.resize(start + packs * PACK, 0);
            unpack(from, values[start..].as_chunks_mut().0);
        }
    }
    values.truncate(end);
    Ok(())
}

/// Each pack takes `WIDTH` bytes. Loading a whole word is quicker, and goes on into whatever follows.
fn unpack<const WIDTH: usize>(bytes: &[u8], packs: &mut [[u16; PACK]]) {
    for (index, pack) in packs.iter_mut().enumerate() {
        let rest = &bytes[index * WIDTH..];
        let word = match rest.first_chunk() {
            Some(word) => u128::from_le_bytes(*word),
            None => rest.iter().rev().fold(0, |word, byte| word << 8 | u128::from(*byte)),
        };
        *pack = std::array::from_fn(|value| (word >> (value * WIDTH) & ((1 << WIDTH) - 1)) as u16);
    }
}
