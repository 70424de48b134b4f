//! Parquet's mix of repeated and bit-packed runs, for codes and for NULLs.

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use parquet::errors::Result;

use super::{malformed, put_varint, take_varint};

/// Bit-packed values come this many at a time.
pub(super) const PACK: usize = 8;
/// So that a run's header is one byte, as other writers have it.
const RUN_PACKS_MAX: usize = 63;
/// Fewer equal values stay among the packed ones.
const REPEATS_MIN: usize = 2 * PACK;

pub(super) fn repeat(value: u16, count: usize, width: usize, bytes: &mut Vec<u8>) {
    put_varint(bytes, (count as u64) << 1);
    bytes.extend_from_slice(&value.to_le_bytes()[..width.div_ceil(8)]);
}

pub(super) fn pack(mut values: &[u16], width: usize, bytes: &mut Vec<u8>) {
    let begins_repeats =
        |values: &[u16]| values.first_chunk::<REPEATS_MIN>().is_some_and(|next| *next == [next[0]; REPEATS_MIN]);
    while let Some(first) = values.first() {
        let count = if begins_repeats(values) {
            let count = values.iter().take_while(|value| *value == first).count();
            repeat(*first, count, width, bytes);
            count
        } else {
            let most = values.len().div_ceil(PACK).min(RUN_PACKS_MAX);
            let packs = (1..most).find(|pack| begins_repeats(&values[pack * PACK..])).unwrap_or(most);
            let count = values.len().min(packs * PACK);
            put_varint(bytes, (packs as u64) << 1 | 1);
            for pack in values[..count].chunks(PACK) {
                // In two halves, since shifting 128 bits is slow.
                let half = |half: &[u16]| half.iter().rev().fold(0, |word, value| word << width | u64::from(*value));
                let (low, high) = match pack.as_chunks::<{ PACK / 2 }>() {
                    ([low, high], _) => (half(low), half(high)),
                    ([low], rest) => (half(low), half(rest)),
                    (_, rest) => (half(rest), 0),
                };
                let word = u128::from(low) | u128::from(high) << (width * PACK / 2);
                // A whole word is quicker to copy than a part of one.
                let end = bytes.len() + width;
                bytes.extend_from_slice(&word.to_le_bytes());
                bytes.truncate(end);
            }
            count
        };
        values = &values[count..];
    }
}

/// Appends `count` values, at most 16 bits wide.
pub(super) fn unpack(mut bytes: &[u8], width: u8, count: usize, values: &mut Vec<u16>) -> Result<()> {
    type Unpack = fn(&[u8], &mut [[u16; PACK]]);
    const BY_WIDTH: [Unpack; 17] = [
        unpack_packs::<0>,
        unpack_packs::<1>,
        unpack_packs::<2>,
        unpack_packs::<3>,
        unpack_packs::<4>,
        unpack_packs::<5>,
        unpack_packs::<6>,
        unpack_packs::<7>,
        unpack_packs::<8>,
        unpack_packs::<9>,
        unpack_packs::<10>,
        unpack_packs::<11>,
        unpack_packs::<12>,
        unpack_packs::<13>,
        unpack_packs::<14>,
        unpack_packs::<15>,
        unpack_packs::<16>,
    ];
    let (width, end) = (usize::from(width), values.len() + count);
    let unpack = BY_WIDTH.get(width).ok_or_else(malformed)?;
    while values.len() < end {
        let header = take_varint(&mut bytes)? as usize;
        let (length, start) = (header >> 1, values.len());
        if header & 1 == 0 {
            let value = bytes.split_off(..width.div_ceil(8)).ok_or_else(malformed)?;
            values.resize(
                start + length.min(end - start),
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

/// `count` values of one bit, which are packed as Arrow packs them.
pub(super) fn unpack_bits(mut bytes: &[u8], count: usize) -> Result<BooleanBuffer> {
    let mut bits = BooleanBufferBuilder::new(count);
    while bits.len() < count {
        let header = take_varint(&mut bytes)? as usize;
        let (length, left) = (header >> 1, count - bits.len());
        if header & 1 == 0 {
            bits.append_n(length.min(left), *bytes.split_off_first().ok_or_else(malformed)? != 0);
        } else {
            let packed = bytes.split_off(..length.min(left.div_ceil(PACK))).ok_or_else(malformed)?;
            bits.append_packed_range(0..left.min(packed.len() * PACK), packed);
        }
    }
    Ok(bits.finish())
}

/// Each pack takes `WIDTH` bytes. Loading a whole word is quicker, and goes on into whatever follows.
fn unpack_packs<const WIDTH: usize>(bytes: &[u8], packs: &mut [[u16; PACK]]) {
    for (index, pack) in packs.iter_mut().enumerate() {
        let rest = &bytes[index * WIDTH..];
        let word = match rest.first_chunk() {
            Some(word) => u128::from_le_bytes(*word),
            None => rest.iter().rev().fold(0, |word, byte| word << 8 | u128::from(*byte)),
        };
        *pack = std::array::from_fn(|value| (word >> (value * WIDTH) & ((1 << WIDTH) - 1)) as u16);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example_of_the_specification() {
        let mut bytes = Vec::new();
        pack(&[0, 1, 2, 3, 4, 5, 6, 7], 3, &mut bytes);
        assert_eq!(bytes, [0b11, 0b1000_1000, 0b1100_0110, 0b1111_1010]);
    }

    #[test]
    fn every_width_and_length_comes_back() {
        for (width, count) in (1..=16_u8).flat_map(|width| [1, 7, 8, 9, 40, 1100].map(|count| (width, count))) {
            let value = |index: u32| {
                if index % 100 > 60 { 1 } else { (index.wrapping_mul(2_654_435_761) >> (32 - width)) as u16 }
            };
            let (values, mut bytes, mut read): (Vec<u16>, _, _) =
                ((0..count).map(value).collect(), Vec::new(), Vec::new());
            pack(&values, width.into(), &mut bytes);
            unpack(&bytes, width, values.len(), &mut read).unwrap();
            assert_eq!(read, values, "width {width}");
            if width == 1 {
                assert!(unpack_bits(&bytes, values.len()).unwrap().iter().map(u16::from).eq(values.iter().copied()));
            }
            assert!(unpack(&bytes[..bytes.len() - 1], width, values.len(), &mut Vec::new()).is_err());
        }
    }
}
