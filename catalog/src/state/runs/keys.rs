//! Keys of any type, in a form that compares quickly. It is never stored.

use std::cmp::Ordering;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray};
use arrow::datatypes::{Int32Type, Int64Type};
use datafusion::common::HashMap;

const PREFIX_BYTES: usize = 16;

/// The first bytes of a key in Arrow's row format, which sorts as the key does.
type Prefix = (u64, u64);

/// The keys of some rows, encoded so that they can be compared and sorted quickly.
#[derive(Debug)]
pub(crate) struct Keys {
    prefixes: Vec<Prefix>,
    /// Kept only if some key is longer than its prefix.
    whole: Option<BinaryArray>,
}

impl Keys {
    pub(crate) fn new(rows: BinaryArray) -> Self {
        let mut is_cut = false;
        let prefixes = (0..rows.len()).map(|row| {
            let (bytes, mut padded) = (rows.value(row), [0; PREFIX_BYTES]);
            let length = bytes.len().min(PREFIX_BYTES);
            padded[..length].copy_from_slice(&bytes[..length]);
            is_cut |= bytes.len() > PREFIX_BYTES;
            let prefix = u128::from_be_bytes(padded);
            ((prefix >> 64) as u64, prefix as u64)
        });
        let prefixes = prefixes.collect();
        Self { prefixes, whole: is_cut.then_some(rows) }
    }

    /// For the commonest key, one `INT` or `BIGINT`, what `new` gives, without making Arrow's rows first.
    pub(super) fn of_whole_numbers(key_columns: &[ArrayRef]) -> Option<Self> {
        let [values] = key_columns else { return None };
        // A row is a byte that says it is not NULL, and then the number with its sign flipped.
        let prefix = |number: i64| ((1 << 56) | ((number ^ i64::MIN) as u64 >> 8), (number as u64) << 56);
        let prefixes = match (values.as_primitive_opt::<Int64Type>(), values.as_primitive_opt::<Int32Type>()) {
            _ if values.null_count() > 0 => return None,
            (Some(wide), _) => wide.values().iter().map(|number| prefix(*number)).collect(),
            (_, narrow) => narrow?.values().iter().map(|number| prefix(i64::from(*number) << 32)).collect(),
        };
        Some(Self { prefixes, whole: None })
    }

    pub(crate) fn len(&self) -> usize {
        self.prefixes.len()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.prefixes.len() * PREFIX_BYTES + self.whole.as_ref().map_or(0, Array::get_buffer_memory_size)
    }

    #[inline]
    pub(crate) fn compare(&self, row: usize, other: &Self, other_row: usize) -> Ordering {
        self.prefixes[row].cmp(&other.prefixes[other_row]).then_with(|| match (&self.whole, &other.whole) {
            (Some(ours), Some(theirs)) => ours.value(row).cmp(theirs.value(other_row)),
            // No encoded key starts with another, so a short key that ties is the same key.
            _ => Ordering::Equal,
        })
    }

    /// All rows, ordered by key, then by their `times`, and then by `tie`. With `only_last`, just the last of each key.
    pub(crate) fn sort_in_time<T: Ord>(&self, times: &[i64], tie: impl Fn(usize) -> T, only_last: bool) -> Vec<u32> {
        let whole = |row: u32| self.whole.as_ref().map(|whole| whole.value(row as usize));
        let then = |one: &(Prefix, i64, u32), other: &(Prefix, i64, u32)| {
            one.1.cmp(&other.1).then_with(|| (tie(one.2 as usize), one.2).cmp(&(tie(other.2 as usize), other.2)))
        };
        let all = (0..).zip(&self.prefixes).zip(times).map(|((row, prefix), time)| (*prefix, *time, row));
        let mut entries: Vec<(Prefix, i64, u32)> = if only_last {
            let mut lasts = HashMap::new();
            for entry in all {
                let last = lasts.entry((entry.0, whole(entry.2))).or_insert(entry);
                if then(last, &entry).is_lt() {
                    *last = entry;
                }
            }
            lasts.into_values().collect()
        } else {
            all.collect()
        };
        entries.sort_unstable_by_key(|entry| entry.0);
        for tied in entries.chunk_by_mut(|a, b| a.0 == b.0) {
            tied.sort_unstable_by(|one, other| whole(one.2).cmp(&whole(other.2)).then_with(|| then(one, other)));
        }
        entries.into_iter().map(|(.., row)| row).collect()
    }

    /// If the keys differ in so few bits that each fits one word together with its rank, those words are sorted.
    fn sort_narrow(&self, rows: &[u32]) -> Option<Vec<u32>> {
        let number = |row: &u32| {
            let (high, low) = self.prefixes[*row as usize];
            u128::from(high) << 64 | u128::from(low)
        };
        let least = rows.iter().take_while(|_| self.whole.is_none()).map(number).min()?;
        let differing = rows.iter().fold(0, |bits, row| bits | (number(row) - least));
        let (shift, rank_bits) = (differing.trailing_zeros() % 128, usize::BITS - rows.len().leading_zeros());
        ((differing >> shift) >> (u64::BITS - rank_bits) == 0).then_some(())?;
        let word = |(rank, row): (u64, &u32)| (((number(row) - least) >> shift) as u64) << rank_bits | rank;
        let mut words: Vec<u64> = (0..).zip(rows).map(word).collect();
        words.sort_unstable();
        Some(words.iter().map(|word| rows[(word & ((1 << rank_bits) - 1)) as usize]).collect())
    }

    /// `rows` ordered by key. Those with one key stay in the order given.
    pub(crate) fn sort(&self, rows: &[u32]) -> Vec<u32> {
        if let Some(sorted) = self.sort_narrow(rows) {
            return sorted;
        }
        let mut entries: Vec<(Prefix, u32)> =
            (0..).zip(rows).map(|(rank, row)| (self.prefixes[*row as usize], rank)).collect();
        entries.sort_unstable();
        if let Some(whole) = &self.whole {
            for tied in entries.chunk_by_mut(|a, b| a.0 == b.0) {
                tied.sort_by_key(|(_, rank)| whole.value(rows[*rank as usize] as usize));
            }
        }
        entries.into_iter().map(|(_, rank)| rows[rank as usize]).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int32Array, Int64Array};
    use arrow::row::{RowConverter, SortField};

    use super::*;

    #[test]
    fn whole_numbers_have_the_keys_and_the_order_of_their_rows() {
        for scale in [0, 1, -256, 1 << 24, 1 << 50, i64::MAX] {
            let numbers = Vec::from_iter((-40..40_i64).map(|step| (step * step * step % 23).saturating_mul(scale)));
            let narrow = Int32Array::from_iter_values(numbers.iter().map(|number| *number as i32));
            for values in [Arc::new(Int64Array::from(numbers)) as ArrayRef, Arc::new(narrow)] {
                let converter = RowConverter::new(vec![SortField::new(values.data_type().clone())]).unwrap();
                let columns = [values];
                let (rows, keys) =
                    (converter.convert_columns(&columns).unwrap(), Keys::of_whole_numbers(&columns).unwrap());
                assert_eq!(keys.prefixes, Keys::new(BinaryArray::from_iter_values(rows.iter())).prefixes);
                let mut order = Vec::from_iter((3..80).rev());
                let sorted = keys.sort(&order);
                order.sort_by_key(|row| rows.row(*row as usize));
                assert_eq!(sorted, order, "{scale}");
            }
        }
    }
}
