//! Window functions that DataFusion gets wrong: those over a frame that moves, and shifts that skip NULL or vary by row.
//!
//! DataFusion still partitions and sorts. The frames are worked out here, a whole partition at a time.
//!
//! Upstream: apache/datafusion#25471 (`IGNORE NULLS`) and #23872 (moving frames).

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt32Array, make_comparator};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{SortOptions, filter, is_not_null, partition, prep_null_mask_filter, take};
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type};
use asofdb_catalog::model::error::Error;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::function::{PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion::logical_expr::{AggregateUDF, PartitionEvaluator, Signature, Volatility, WindowUDFImpl};

use super::sorted::standalone;

/// A long frame is made of the states of blocks of so many rows, and the rows at its ends.
const BLOCK_ROWS: usize = 512;

/// What a window function computes over each frame.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    Aggregate {
        function: Arc<AggregateUDF>,
        is_distinct: bool,
    },
    /// Takes the value and its place in the frame, from 1.
    Nth {
        from_end: bool,
    },
    /// Takes the value, how many rows ahead to look, and the default.
    Shift,
}

/// One end of a frame. Offsets count forwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Bound {
    Unbounded,
    Rows(i64),
    /// In groups of rows that the order does not tell apart.
    Groups(i64),
    /// Where the first sort key reaches the value of a further argument.
    Value,
}

/// A window function over our own frames. Its arguments are those of `work`, which rows count, the sort keys, and a
/// value for each bound that takes one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Framed {
    pub work: Work,
    pub bounds: [Bound; 2],
    pub order: Vec<SortOptions>,
    /// Whether the window has a `PARTITION BY`. If so, DataFusion need hold only one partition at a time. If not, working
    /// that way would copy the only partition again for each batch.
    pub is_partitioned: bool,
    pub gives: DataType,
}

impl WindowUDFImpl for Framed {
    fn name(&self) -> &str {
        "framed"
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
        &SIGNATURE
    }

    fn partition_evaluator(&self, _: PartitionEvaluatorArgs) -> Result<Box<dyn PartitionEvaluator>> {
        Ok(Box::new(Evaluator { framed: self.clone(), results: None, given: 0 }))
    }

    fn field(&self, args: WindowUDFFieldArgs) -> Result<FieldRef> {
        Ok(Arc::new(Field::new(args.name(), self.gives.clone(), true)))
    }
}

#[derive(Debug)]
struct Evaluator {
    framed: Framed,
    results: Option<ArrayRef>,
    given: usize,
}

impl PartitionEvaluator for Evaluator {
    fn evaluate_all(&mut self, values: &[ArrayRef], _: usize) -> Result<ArrayRef> {
        self.framed.evaluate(values)
    }

    fn supports_bounded_execution(&self) -> bool {
        self.framed.is_partitioned
    }

    /// Claims the whole partition as each row's range, so that DataFusion asks for no result until the partition has ended.
    fn get_range(&self, _: usize, rows: usize) -> Result<Range<usize>> {
        Ok(0..rows)
    }

    fn evaluate(&mut self, values: &[ArrayRef], _: &Range<usize>) -> Result<ScalarValue> {
        let results = self.results.take().map_or_else(|| self.framed.evaluate(values), Ok)?;
        self.given += 1;
        ScalarValue::try_from_array(self.results.insert(results), self.given - 1)
    }
}

impl Framed {
    fn evaluate(&self, values: &[ArrayRef]) -> Result<ArrayRef> {
        let (rest, edges) =
            values.split_at(values.len() - self.bounds.iter().filter(|bound| **bound == Bound::Value).count());
        let (rest, keys) = rest.split_at(rest.len() - self.order.len());
        let (arguments, counts) = (&rest[..rest.len() - 1], rest[rest.len() - 1].as_boolean());
        let counts = if counts.null_count() > 0 { prep_null_mask_filter(counts) } else { counts.clone() };
        let counted: Vec<u32> = counts.values().set_indices_u32().collect();
        let before = |row: usize| {
            if counted.len() == counts.len() { row } else { counted.partition_point(|own| (*own as usize) < row) }
        };

        let starts = self.ends(0, counts.len(), keys, edges.first())?;
        let ends = self.ends(1, counts.len(), keys, edges.last())?;
        // In terms of the rows that count.
        let frames = starts.into_iter().zip(ends).map(|(start, end)| before(start)..before(end.max(start)));
        let numbers = || arguments[1].as_primitive::<Int64Type>();
        match &self.work {
            Work::Aggregate { function, is_distinct } => aggregate(function, *is_distinct, arguments, &counts, frames),
            Work::Nth { from_end } => {
                if numbers().iter().flatten().any(|place| place < 1) {
                    return Err(Error::invalid("nth_value counts from 1.").into());
                }
                let picks = frames.zip(numbers()).map(|(mut frame, place)| {
                    let skipped = place? as usize - 1;
                    Some(counted[if *from_end { frame.nth_back(skipped) } else { frame.nth(skipped) }?])
                });
                Ok(take(&arguments[0], &picks.collect::<UInt32Array>(), None)?)
            }
            Work::Shift => {
                let picks = numbers().iter().enumerate().map(|(row, ahead)| match ahead? {
                    0 => Some(row as u32),
                    ahead @ 1.. => counted.get(before(row + 1).saturating_add(ahead as usize - 1)).copied(),
                    ahead => counted.get(before(row).checked_sub(ahead.unsigned_abs() as usize)?).copied(),
                });
                let picks: UInt32Array = picks.collect();
                let is_outside = &!is_not_null(&picks)?.values() & is_not_null(numbers())?.values();
                Ok(zip(&BooleanArray::new(is_outside, None), &arguments[2], &take(&arguments[0], &picks, None)?)?)
            }
        }
    }

    /// For each row, the first in its frame (side 0), or the first after it (side 1).
    fn ends(&self, side: usize, rows: usize, keys: &[ArrayRef], edges: Option<&ArrayRef>) -> Result<Vec<usize>> {
        let moved =
            |place: usize, offset: i64, last: usize| (place + side).saturating_add_signed(offset as isize).min(last);
        Ok(match (self.bounds[side], edges) {
            (Bound::Rows(offset), _) => (0..rows).map(|row| moved(row, offset, rows)).collect(),
            (Bound::Groups(offset), _) => {
                let groups =
                    if keys.is_empty() { std::iter::once(0..rows).collect() } else { partition(keys)?.ranges() };
                let start = |group: usize| groups.get(group).map_or(rows, |peers| peers.start);
                let each = groups.iter().enumerate();
                each.flat_map(|(group, peers)| peers.clone().map(move |_| start(moved(group, offset, rows)))).collect()
            }
            (Bound::Value, Some(edges)) => {
                let compare = make_comparator(&keys[0], edges, self.order[0])?;
                let passed = if side == 0 { Ordering::Less } else { Ordering::Equal };
                let all: Vec<usize> = (0..rows).collect();
                (0..rows).map(|row| all.partition_point(|other| compare(*other, row) <= passed)).collect()
            }
            _ => vec![side * rows; rows],
        })
    }
}

/// Each frame is added up afresh, so that a NaN or a huge value leaves no trace once it has left.
fn aggregate(
    function: &Arc<AggregateUDF>,
    is_distinct: bool,
    arguments: &[ArrayRef],
    counts: &BooleanArray,
    frames: impl Iterator<Item = Range<usize>>,
) -> Result<ArrayRef> {
    let aggregate = standalone(function, arguments.iter().map(|values| values.data_type()), is_distinct)?;
    let arguments = arguments.iter().map(|values| filter(values, counts)).collect::<Result<Vec<_>, _>>()?;
    let slice = |columns: &[ArrayRef], rows: Range<usize>| -> Vec<ArrayRef> {
        columns.iter().map(|values| values.slice(rows.start, rows.len())).collect()
    };
    let block_states = || -> Result<Vec<ArrayRef>> {
        let mut columns = vec![Vec::new(); aggregate.state_fields()?.len()];
        for block in 0..counts.true_count() / BLOCK_ROWS {
            let mut accumulator = aggregate.create_accumulator()?;
            accumulator.update_batch(&slice(&arguments, block * BLOCK_ROWS..(block + 1) * BLOCK_ROWS))?;
            columns.iter_mut().zip(accumulator.state()?).for_each(|(column, value)| column.push(value));
        }
        columns.into_iter().map(ScalarValue::iter_to_array).collect()
    };
    let (mut results, mut last, mut states) = (Vec::<ScalarValue>::new(), None, None);
    for frame in frames {
        if let Some(same) = results.last().filter(|_| last.as_ref() == Some(&frame)) {
            results.push(same.clone());
            continue;
        }
        let (mut accumulator, blocks) =
            (aggregate.create_accumulator()?, frame.start.div_ceil(BLOCK_ROWS)..frame.end / BLOCK_ROWS);
        if blocks.len() < 2 {
            accumulator.update_batch(&slice(&arguments, frame.clone()))?;
        } else {
            let known = states.take().map_or_else(block_states, Ok)?;
            accumulator.update_batch(&slice(&arguments, frame.start..blocks.start * BLOCK_ROWS))?;
            accumulator.merge_batch(&slice(states.insert(known), blocks.clone()))?;
            accumulator.update_batch(&slice(&arguments, blocks.end * BLOCK_ROWS..frame.end))?;
        }
        results.push(accumulator.evaluate()?);
        last = Some(frame);
    }
    ScalarValue::iter_to_array(results)
}
