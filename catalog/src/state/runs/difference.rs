//! How one sorted stream of rows differs from another. It blocks.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int8Array, RecordBatch, make_comparator};
use arrow::compute::{SortOptions, interleave_record_batch, nullif};
use arrow::datatypes::Int8Type;
use arrow::util::display::array_value_to_string;

use super::keys::Keys;
use super::sorted::{Batches, SortKey, generate, map_with_next};
use crate::model::error::{Error, Result};

/// What the last column of a difference says of its row.
pub const ADDED: i8 = 0;
pub const CHANGED: i8 = 1;
pub const GONE: i8 = 2;

struct Side {
    batches: Batches,
    current: Option<(RecordBatch, Keys)>,
    row: usize,
}

impl Side {
    fn fill(&mut self, key: &SortKey) -> Result<()> {
        if self.current.as_ref().is_none_or(|(_, keys)| self.row == keys.len()) {
            let batch = self.batches.next().transpose()?;
            let keys = batch.as_ref().map(|batch| key.of(batch.columns())).transpose()?;
            (self.current, self.row) = (batch.zip(keys), 0);
        }
        Ok(())
    }

    fn take_rest(&mut self, kind: i8) -> Result<Option<RecordBatch>> {
        let Some((batch, _)) = self.current.take() else { return Ok(None) };
        let rest = batch.slice(self.row, batch.num_rows() - self.row);
        marked(&rest, vec![kind; rest.num_rows()]).map(Some)
    }
}

fn marked(rows: &RecordBatch, kinds: Vec<i8>) -> Result<RecordBatch> {
    let columns = rows.columns().iter().cloned().chain([Arc::new(Int8Array::from(kinds)) as ArrayRef]);
    Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|values| ("", values, true)))?)
}

/// The rows that only one stream has, and the new one of two that have the same key and other values. Each gains a column that
/// says which it is. Rows that repeat a key are paired in their order.
pub(crate) fn difference(old: Batches, new: Batches, key: SortKey) -> Batches {
    let [mut old, mut new] = [old, new].map(|batches| Side { batches, current: None, row: 0 });
    generate(move || {
        old.fill(&key).and(new.fill(&key))?;
        let (Some((old_rows, old_keys)), Some((new_rows, new_keys))) = (&old.current, &new.current) else {
            return if old.current.is_some() { old.take_rest(GONE) } else { new.take_rest(ADDED) };
        };
        let pairs = old_rows.columns().iter().zip(new_rows.columns());
        let comparators = pairs.map(|(old, new)| make_comparator(old, new, SortOptions::default()));
        let comparators = comparators.collect::<Result<Vec<_>, _>>()?;
        let mut found = Vec::new();
        while old.row < old_keys.len() && new.row < new_keys.len() {
            let order = old_keys.compare(old.row, new_keys, new.row);
            match order {
                Ordering::Less => found.push(((0, old.row), GONE)),
                Ordering::Greater => found.push(((1, new.row), ADDED)),
                Ordering::Equal if comparators.iter().all(|compare| compare(old.row, new.row).is_eq()) => {}
                Ordering::Equal => found.push(((1, new.row), CHANGED)),
            }
            old.row += usize::from(order.is_le());
            new.row += usize::from(order.is_ge());
        }
        let (picks, kinds): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        marked(&interleave_record_batch(&[old_rows, new_rows], &picks)?, kinds).map(Some)
    })
}

/// The columns of some rows of a difference, less the last. A row that is gone keeps only its key.
pub fn values_to_record(rows: &RecordBatch, key: &[usize]) -> Result<Vec<ArrayRef>> {
    let Some((kinds, columns)) = rows.columns().split_last() else { return Ok(Vec::new()) };
    let is_gone = BooleanArray::from_unary(kinds.as_primitive::<Int8Type>(), |kind| kind == GONE);
    let each = columns.iter().enumerate();
    each.map(|(place, values)| Ok(if key.contains(&place) { values.clone() } else { nullif(values, &is_gone)? }))
        .collect()
}

/// The same sorted stream, which fails at a key that it has twice.
pub(crate) fn with_unique_keys(sorted: Batches, key: SortKey) -> Batches {
    map_with_next(sorted, move |batch, next| {
        let (keys, next) = (key.of(batch.columns())?, next.map(|next| key.of(next.columns())).transpose()?);
        let is_repeated = |row: &usize| match row + 1 < keys.len() {
            true => keys.compare(*row, &keys, row + 1).is_eq(),
            false => next.as_ref().is_some_and(|next| keys.compare(*row, next, 0).is_eq()),
        };
        let Some(row) = (0..keys.len()).find(is_repeated) else { return Ok(batch) };
        let values = key.columns(batch.columns()).into_iter().map(|values| array_value_to_string(&values, row));
        Err(Error::invalid(format!(
            "The dump has more than one row with the key '{}'. Remove all but one, or choose a key that tells them apart.",
            values.collect::<Result<Vec<_>, _>>()?.join("', '")
        )))
    })
}

#[cfg(test)]
mod tests {
    use arrow::array::Int64Array;
    use arrow::datatypes::Int64Type;

    use super::*;

    fn batches(rows: &[[i64; 2]], size: usize) -> Vec<RecordBatch> {
        let column = |rows: &[[i64; 2]], place: usize| {
            ("", Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row[place]))) as ArrayRef)
        };
        rows.chunks(size).map(|rows| RecordBatch::try_from_iter([column(rows, 0), column(rows, 1)]).unwrap()).collect()
    }

    #[test]
    fn a_repeated_key_is_found_wherever_batches_end() {
        for size in 1..=4 {
            let check = |rows: &[[i64; 2]]| {
                let batches = batches(rows, size);
                let key = SortKey::new(batches[0].schema_ref(), vec![0]).unwrap();
                with_unique_keys(Box::new(batches.into_iter().map(Ok)), key).collect::<Result<Vec<_>>>()
            };
            assert!(check(&[[1, 0], [2, 0], [3, 0], [4, 0]]).is_ok());
            assert!(check(&[[1, 0], [2, 0], [2, 1], [4, 0]]).unwrap_err().to_string().contains("the key '2'"));
        }
    }

    #[test]
    fn where_batches_end_changes_nothing() {
        let (old, new) = ([[1, 10], [2, 20], [4, 40], [4, 40], [9, 90]], [[0, 0], [2, 21], [4, 40], [5, 50]]);
        for (old_size, new_size) in [(1, 1), (2, 3), (5, 1), (5, 4)] {
            let [old, new] = [batches(&old, old_size), batches(&new, new_size)];
            let key = SortKey::new(old[0].schema_ref(), vec![0]).unwrap();
            let mut found = Vec::new();
            for batch in difference(Box::new(old.into_iter().map(Ok)), Box::new(new.into_iter().map(Ok)), key) {
                let batch = batch.unwrap();
                let (values, kinds) =
                    (batch[""].as_primitive::<Int64Type>(), batch.column(2).as_primitive::<Int8Type>());
                found.extend(values.values().iter().copied().zip(kinds.values().iter().copied()));
            }
            assert_eq!(found, [(0, ADDED), (1, GONE), (2, CHANGED), (4, GONE), (5, ADDED), (9, GONE)]);
        }
    }
}
