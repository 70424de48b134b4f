//! The keys on one side of a join, as a condition that is quick to test on the other.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, Schema};
use datafusion::common::ScalarValue;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::error::Result;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;

/// Whole numbers get an exact bitmap if their range needs fewer bits than this for each key, or than `EXACT_BITS_MIN`.
const EXACT_BITS_PER_KEY_MAX: usize = 256;
const EXACT_BITS_MIN: usize = 1 << 21;
/// Other keys are hashed into this many bits for each key, so about one in this many other values passes too.
const HASHED_BITS_PER_KEY: usize = 16;
const HASHED_BITS_MIN: usize = 1 << 16;

/// A bitmap of keys. Its last word is always zero, and answers for every place beyond the end.
struct Bits {
    words: Vec<u64>,
    /// What the first bit stands for, unless keys are hashed.
    least: Option<i64>,
}

impl Bits {
    /// Calls `with(numbers, first, mask)`, with a number for each value. A value's bit is at `(number - first) & mask`.
    fn places<T>(&self, values: &ArrayRef, with: impl FnOnce(&[u64], u64, u64) -> T) -> Result<T> {
        Ok(match self.least {
            Some(least) => with(
                cast(values, &DataType::Int64)?.as_primitive::<Int64Type>().values().inner().typed_data(),
                least as u64,
                u64::MAX,
            ),
            None => {
                let mut hashes = vec![0; values.len()];
                create_hashes([values], &RandomState::default(), &mut hashes)?;
                with(&hashes, 0, (self.words.len() as u64 - 1) * 64 - 1)
            }
        })
    }

    fn insert(&mut self, values: &ArrayRef) -> Result<()> {
        let places: Vec<u64> = self.places(values, |numbers, first, mask| {
            numbers.iter().map(|number| number.wrapping_sub(first) & mask).collect()
        })?;
        for (_, place) in
            places.into_iter().enumerate().filter(|(row, _)| values.null_count() == 0 || values.is_valid(*row))
        {
            if let Some(word) = self.words.get_mut((place / 64) as usize) {
                *word |= 1 << (place % 64);
            }
        }
        Ok(())
    }

    fn contains(&self, values: &ArrayRef) -> Result<BooleanBuffer> {
        let (words, beyond) = (&self.words[..], self.words.len() as u64 - 1);
        self.places(values, |numbers, first, mask| {
            let bit = |number: &u64| {
                let place = number.wrapping_sub(first) & mask;
                words[(place / 64).min(beyond) as usize] >> (place % 64) & 1
            };
            let packed: Vec<u64> = numbers
                .chunks(64)
                .map(|numbers| numbers.iter().rev().fold(0, |word, number| word << 1 | bit(number)))
                .collect();
            BooleanBuffer::new(packed.into(), 0, numbers.len())
        })
    }
}

/// True for each of the keys, and for few other values.
#[derive(Clone)]
pub struct AmongKeys {
    value: Arc<dyn PhysicalExpr>,
    bits: Arc<Bits>,
}

impl AmongKeys {
    /// `bounds` are the least and the greatest of `keys`.
    pub fn new(value: Arc<dyn PhysicalExpr>, keys: &[ArrayRef], bounds: [&ScalarValue; 2]) -> Result<Self> {
        let count: usize = keys.iter().map(|keys| keys.len()).sum();
        let numbers = bounds.map(|bound| match bound {
            ScalarValue::Int64(number) => *number,
            ScalarValue::Int32(number) | ScalarValue::Date32(number) => number.map(i64::from),
            _ => None,
        });
        let (least, bits) = match numbers {
            [Some(least), Some(greatest)]
                if greatest.abs_diff(least) < (count * EXACT_BITS_PER_KEY_MAX).max(EXACT_BITS_MIN) as u64 =>
            {
                (Some(least), greatest.abs_diff(least) as usize + 1)
            }
            _ => (None, (count * HASHED_BITS_PER_KEY).max(HASHED_BITS_MIN).next_power_of_two()),
        };
        let mut bits = Bits { words: vec![0; bits.div_ceil(64) + 1], least };
        keys.iter().try_for_each(|keys| bits.insert(keys))?;
        Ok(Self { value, bits: Arc::new(bits) })
    }
}

impl fmt::Display for AmongKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "among_keys({})", self.value)
    }
}

impl fmt::Debug for AmongKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl PartialEq for AmongKeys {
    fn eq(&self, other: &Self) -> bool {
        self.value.eq(&other.value) && Arc::ptr_eq(&self.bits, &other.bits)
    }
}

impl Eq for AmongKeys {}

impl Hash for AmongKeys {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.value.hash(state);
    }
}

impl PhysicalExpr for AmongKeys {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn nullable(&self, _: &Schema) -> Result<bool> {
        Ok(true)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let values = self.value.evaluate(batch)?.into_array(batch.num_rows())?;
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::new(self.bits.contains(&values)?, values.logical_nulls()))))
    }

    fn children(&self) -> Vec<&Arc<dyn PhysicalExpr>> {
        vec![&self.value]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn PhysicalExpr>>) -> Result<Arc<dyn PhysicalExpr>> {
        Ok(Arc::new(Self { value: children.pop().unwrap_or_else(|| self.value.clone()), bits: self.bits.clone() }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
