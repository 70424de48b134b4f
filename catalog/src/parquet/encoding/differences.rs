//! `DELTA_BINARY_PACKED`: each whole number as its difference from the one before, in as few bits as its neighbours need.

use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::errors::Result;
use parquet::schema::types::ColumnDescriptor;

use super::{DataPage, malformed, put_varint, take_varint};

const MINIBLOCK: usize = 32;
const MINIBLOCKS: usize = 4;
/// With its offset in a byte, a value must lie within one word.
const QUICK_WIDTH_MAX: usize = 56;

fn put_signed(bytes: &mut Vec<u8>, number: i64) {
    put_varint(bytes, (number << 1 ^ number >> 63) as u64);
}

fn take_signed(bytes: &mut &[u8]) -> Result<i64> {
    take_varint(bytes).map(|number| (number >> 1) as i64 ^ -((number & 1) as i64))
}

/// The differences wrap in the width of `physical`.
pub(super) fn pack(values: &[i64], physical: Type, bytes: &mut Vec<u8>) {
    [MINIBLOCK * MINIBLOCKS, MINIBLOCKS, values.len()].into_iter().for_each(|number| put_varint(bytes, number as u64));
    put_signed(bytes, values.first().copied().unwrap_or(0));
    let unused_bits = if physical == Type::INT32 { 32 } else { 0 };
    let differences: Vec<i64> =
        values.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]) << unused_bits >> unused_bits).collect();
    for block in differences.chunks(MINIBLOCK * MINIBLOCKS) {
        let least = block.iter().copied().min().unwrap_or(0);
        put_signed(bytes, least);
        let widths = bytes.len();
        bytes.extend([0; MINIBLOCKS]);
        for (index, miniblock) in block.chunks(MINIBLOCK).enumerate() {
            let above = miniblock.iter().map(|difference| difference.wrapping_sub(least) as u64);
            let width = u64::BITS - above.clone().fold(0, |all, one| all | one).leading_zeros();
            let (end, mut word, mut filled) = (bytes.len() + MINIBLOCK * width as usize / 8, 0_u64, 0);
            for value in above {
                word |= value << filled;
                filled += width;
                if filled >= u64::BITS {
                    bytes.extend_from_slice(&word.to_le_bytes());
                    filled -= u64::BITS;
                    word = value.unbounded_shr(width - filled);
                }
            }
            bytes.extend_from_slice(&word.to_le_bytes());
            bytes.resize(end, 0);
            bytes[widths + index] = width as u8;
        }
    }
}

/// Takes the pages of a column that is not nested. `None` if it has NULLs, or a form that is not known here.
/// Of an `INT32`, only the low half of each value counts.
pub(crate) fn decode_differences(
    pages: impl Iterator<Item = Result<Page>>,
    column: &ColumnDescriptor,
    rows: usize,
) -> Result<Option<Vec<i64>>> {
    let mut values = Vec::with_capacity(rows);
    for page in pages {
        let page = page?;
        match DataPage::of(&page, Encoding::DELTA_BINARY_PACKED, column)? {
            Some(page) if page.present == page.rows && unpack(page.values, page.rows, &mut values)? => {}
            _ => return Ok(None),
        }
    }
    if values.len() == rows { Ok(Some(values)) } else { Err(malformed()) }
}

/// Says whether it could.
fn unpack(mut bytes: &[u8], count: usize, values: &mut Vec<i64>) -> Result<bool> {
    let mut number = || take_varint(&mut bytes).map(|number| number as usize);
    let (block, miniblocks, announced, end) = (number()?, number()?, number()?, values.len() + count);
    let miniblock = block
        .checked_div(miniblocks)
        .filter(|size| (1..=1 << 16).contains(size) && announced == count)
        .ok_or_else(malformed)?;
    let mut last = take_signed(&mut bytes)?;
    values.extend((count > 0).then_some(last));
    let mut padded = Vec::new();
    while values.len() < end {
        let least = take_signed(&mut bytes)?;
        for width in bytes.split_off(..miniblocks).ok_or_else(malformed)?.iter().map(|width| usize::from(*width)) {
            let (wanted, size) = (miniblock.min(end - values.len()), miniblock * width / 8);
            if wanted == 0 {
                break;
            } else if width > QUICK_WIDTH_MAX {
                return Ok(false);
            }
            // Each value is loaded as a whole word, which goes on into whatever follows.
            let mut packed = bytes;
            if packed.len() < size + size_of::<u64>() {
                padded.splice(.., bytes.iter().copied().chain([0; size_of::<u64>()]));
                packed = &padded;
            }
            bytes.split_off(..size).ok_or_else(malformed)?;
            let mask = (1 << width) - 1;
            values.extend((0..wanted).map(move |index| index * width).map(|bit| {
                let word = packed
                    .get(bit / 8..bit / 8 + 8)
                    .and_then(|word| word.try_into().ok())
                    .map_or(0, u64::from_le_bytes);
                (word >> (bit % 8) & mask) as i64
            }));
            let start = values.len() - wanted;
            for value in &mut values[start..] {
                last = last.wrapping_add(value.wrapping_add(least));
                *value = last;
            }
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn there_and_back(values: &[i64], physical: Type) -> Option<Vec<i64>> {
        let (mut bytes, mut read) = (Vec::new(), Vec::new());
        pack(values, physical, &mut bytes);
        unpack(&bytes, values.len(), &mut read).unwrap().then_some(read)
    }

    #[test]
    fn numbers_come_back_across_blocks() {
        for count in [0, 1, 2, 33, 129, 1000] {
            let values: Vec<i64> = (0..count).map(|index| index * index * 7919 % 1_000_003 - 500_000).collect();
            assert_eq!(there_and_back(&values, Type::INT64), Some(values));
        }
    }

    #[test]
    fn differences_of_small_integers_wrap() {
        let values = [i32::MAX, i32::MIN, 0, i32::MAX];
        let read = there_and_back(&values.map(i64::from), Type::INT32).unwrap();
        assert!(read.into_iter().map(|value| value as i32).eq(values));
    }

    #[test]
    fn the_widest_differences_are_left_to_the_crate() {
        assert_eq!(there_and_back(&[0, 1 << 60, 0], Type::INT64), None);
    }
}
