//! `DELTA_BINARY_PACKED`: each whole number as its difference from the one before, in as few bits as its neighbours need.

use arrow::array::NullBufferBuilder;
use arrow::buffer::NullBuffer;
use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::errors::Result;
use parquet::schema::types::ColumnDescriptor;

use super::runs::PACK;
use super::{DataPage, malformed, put_varint, take_varint};

const MINIBLOCK: usize = 32;
const MINIBLOCKS: usize = 4;

type AddUp = fn(&[u8], usize, [i64; 2], &mut Vec<i64>) -> i64;

macro_rules! by_width {
    ($($width:literal)*) => { [$(add_up::<$width>),*] };
}

/// With its offset in a byte, a value must lie within one word. So wider ones are left to the crate.
const BY_WIDTH: [AddUp; 57] = by_width!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29
    30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56
);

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

/// Takes the pages of a column that is not nested. `None` if they have a form that is not known here.
/// Of an `INT32`, only the low half of each value counts.
pub(crate) fn decode_differences(
    pages: impl Iterator<Item = Result<Page>>,
    column: &ColumnDescriptor,
    rows: usize,
) -> Result<Option<(Vec<i64>, Option<NullBuffer>)>> {
    let (mut values, mut nulls) = (Vec::with_capacity(rows + PACK), NullBufferBuilder::new(rows));
    for page in pages {
        let page = page?;
        let Some(page) = DataPage::of(&page, Encoding::DELTA_BINARY_PACKED, column)? else { return Ok(None) };
        if page.present > 0 && !unpack(page.values, page.present, &mut values)? {
            return Ok(None);
        }
        page.spread(&mut values, 0);
        match page.valid {
            Some(valid) => nulls.append_buffer(&NullBuffer::new(valid)),
            None => nulls.append_n_non_nulls(page.rows),
        }
    }
    if values.len() == rows { Ok(Some((values, nulls.finish()))) } else { Err(malformed()) }
}

/// Says whether it could.
fn unpack(mut bytes: &[u8], count: usize, values: &mut Vec<i64>) -> Result<bool> {
    let mut number = || take_varint(&mut bytes).map(|number| number as usize);
    let (block, miniblocks, announced, end) = (number()?, number()?, number()?, values.len() + count);
    let miniblock = block
        .checked_div(miniblocks)
        .filter(|size| (1..=1 << 16).contains(size) && size % PACK == 0 && announced == count)
        .ok_or_else(malformed)?;
    let mut last = take_signed(&mut bytes)?;
    values.extend((count > 0).then_some(last));
    let mut padded = Vec::new();
    while values.len() < end {
        let least = take_signed(&mut bytes)?;
        for width in bytes.split_off(..miniblocks).ok_or_else(malformed)?.iter().map(|width| usize::from(*width)) {
            let (wanted, size) = (miniblock.min(end.saturating_sub(values.len())), miniblock * width / 8);
            if wanted == 0 {
                break;
            }
            let Some(add_up) = BY_WIDTH.get(width) else { return Ok(false) };
            // Each value is loaded as a whole word, which goes on into whatever follows.
            let mut packed = bytes;
            if packed.len() < size + size_of::<u64>() {
                padded.splice(.., bytes.iter().copied().chain([0; size_of::<u64>()]));
                packed = &padded;
            }
            bytes.split_off(..size).ok_or_else(malformed)?;
            last = add_up(packed, wanted.div_ceil(PACK), [last, least], values);
        }
    }
    values.truncate(end);
    Ok(true)
}

/// Appends whole packs of values, and gives the last. With a constant width, so is each shift.
fn add_up<const WIDTH: usize>(packed: &[u8], packs: usize, [mut last, least]: [i64; 2], values: &mut Vec<i64>) -> i64 {
    for bytes in (0..packs).map_while(|pack| packed.get(pack * WIDTH..)?.get(..WIDTH + size_of::<u64>())) {
        let pack: [i64; PACK] = std::array::from_fn(|index| {
            let word = bytes[index * WIDTH / 8..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
            last = last.wrapping_add(least.wrapping_add((word >> (index * WIDTH % 8) & ((1 << WIDTH) - 1)) as i64));
            last
        });
        values.extend_from_slice(&pack);
    }
    last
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
    fn every_width_comes_back() {
        for width in 0..56 {
            let values =
                Vec::from_iter((1..70_i64).map(|index| index.wrapping_mul(0x1e37_79b9_7f4a_7c15) & ((1 << width) - 1)));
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
