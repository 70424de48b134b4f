//! The aggregate functions. Each keeps the running value of one column, and works on row numbers
//! of one array: the stored values, then the records' values, and last a NULL.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, DynComparator, ListArray, MapArray, NullBufferBuilder, PrimitiveArray, PrimitiveBuilder,
    StringArray, StringBuilder, UInt32Array, make_comparator,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{SortOptions, take};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Decimal128Type, Float64Type, Int64Type, i256};
use arrow::row::{RowConverter, SortField};

use crate::definitions::merge_options::Function;
use crate::model::column::ColumnType;
use crate::model::error::{Error, Result};

const NO_RETRACTION: &str = "has an aggregate function that cannot take a retraction";

/// What a record does to one column.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Step {
    pub is_retraction: bool,
    /// Its sequence is below the stored one, so its value comes before the stored value.
    pub is_late: bool,
    /// The column has had no record yet.
    pub is_first: bool,
}

pub(crate) trait Merger {
    /// Makes the value in `row` the running one.
    fn start(&mut self, row: usize);
    /// Why the step cannot be taken, if it cannot.
    fn objection(&self, step: Step, row: usize) -> Option<&'static str>;
    fn apply(&mut self, step: Step, row: usize);
    /// Adds the running value to the output.
    fn keep(&mut self);
    fn finish(self: Box<Self>) -> Result<ArrayRef>;
}

pub(crate) fn merger(function: &Function, kind: &ColumnType, values: ArrayRef) -> Result<Box<dyn Merger>> {
    Ok(match function {
        Function::Sum | Function::Product => arithmetic(*function == Function::Product, kind, &values),
        Function::ListAgg { delimiter } => {
            let (values, delimiter) = (values.as_string().clone(), delimiter.clone());
            Box::new(ListAgg { values, delimiter, text: None, kept: StringBuilder::new() })
        }
        Function::Collect { is_distinct } => Box::new(Elements::new(values, *is_distinct)?),
        Function::MergeMap => Box::new(Elements::new(values, true)?),
        _ => {
            let is_ranked = matches!(function, Function::Min | Function::Max);
            let compare = is_ranked.then(|| make_comparator(&values, &values, SortOptions::default())).transpose()?;
            Box::new(Choose {
                function: function.clone(),
                nulls: values.logical_nulls(),
                values,
                compare,
                chosen: 0,
                kept: Vec::new(),
            })
        }
    })
}

/// A function whose result is one of its inputs, so that only a row number needs to be tracked.
struct Choose {
    function: Function,
    values: ArrayRef,
    nulls: Option<NullBuffer>,
    compare: Option<DynComparator>,
    chosen: usize,
    kept: Vec<u32>,
}

impl Merger for Choose {
    fn start(&mut self, row: usize) {
        self.chosen = row;
    }

    fn objection(&self, step: Step, _: usize) -> Option<&'static str> {
        (step.is_retraction && !matches!(self.function, Function::Last | Function::LastNonNull))
            .then_some(NO_RETRACTION)
    }

    fn apply(&mut self, step: Step, row: usize) {
        let is_null = |row| self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
        let beats = |order| self.compare.as_ref().is_some_and(|compare| compare(row, self.chosen) == order);
        let replaces = match self.function {
            Function::Last => !step.is_late,
            Function::First => step.is_first || step.is_late,
            _ if is_null(row) => false,
            _ if is_null(self.chosen) => true,
            Function::LastNonNull => !step.is_late,
            Function::FirstNonNull => step.is_late,
            Function::Min => beats(Ordering::Less),
            _ => beats(Ordering::Greater),
        };
        if replaces {
            self.chosen = if step.is_retraction { self.values.len() - 1 } else { row };
        }
    }

    fn keep(&mut self) {
        self.kept.push(self.chosen as u32);
    }

    fn finish(self: Box<Self>) -> Result<ArrayRef> {
        Ok(take(&self.values, &UInt32Array::from(self.kept), None)?)
    }
}

fn arithmetic(is_product: bool, kind: &ColumnType, values: &ArrayRef) -> Box<dyn Merger> {
    match *kind {
        ColumnType::Decimal { precision, scale } => {
            let (limit, one) =
                (10_u128.pow(precision.into()), i256::from_i128(10_i128.pow(scale.unsigned_abs().into())));
            Arithmetic::<Decimal128Type, _>::boxed(values, is_product, move |total, value, undoes| {
                let wide = (i256::from_i128(total), i256::from_i128(value));
                let result = match (is_product, undoes) {
                    (false, false) => total.checked_add(value),
                    (false, true) => total.checked_sub(value),
                    (true, false) => rounded_quotient(wide.0.checked_mul(wide.1)?, one),
                    (true, true) => rounded_quotient(wide.0.checked_mul(one)?, wide.1),
                };
                result.filter(|result| result.unsigned_abs() < limit)
            })
        }
        ColumnType::Double => {
            Arithmetic::<Float64Type, _>::boxed(values, is_product, move |total, value, undoes| {
                match (is_product, undoes) {
                    (false, false) => Some(total + value),
                    (false, true) => Some(total - value),
                    (true, false) => Some(total * value),
                    (true, true) => (value != 0.0).then(|| total / value),
                }
            })
        }
        _ => Arithmetic::<Int64Type, _>::boxed(values, is_product, move |total: i64, value, undoes| {
            match (is_product, undoes) {
                (false, false) => total.checked_add(value),
                (false, true) => total.checked_sub(value),
                (true, false) => total.checked_mul(value),
                (true, true) => total.checked_div(value),
            }
        }),
    }
}

/// Halves go away from zero.
fn rounded_quotient(dividend: i256, divisor: i256) -> Option<i128> {
    let half = divisor.checked_abs()?.checked_div(i256::from_i128(2))?;
    let nudged = if dividend.is_negative() { dividend.checked_sub(half) } else { dividend.checked_add(half) };
    nudged?.checked_div(divisor)?.to_i128()
}

struct Arithmetic<T: ArrowPrimitiveType, F> {
    values: PrimitiveArray<T>,
    is_product: bool,
    /// Takes the total, a value, and whether to undo it. Gives `None` if that cannot be done.
    operate: F,
    total: Option<T::Native>,
    kept: PrimitiveBuilder<T>,
}

impl<T: ArrowPrimitiveType, F: Fn(T::Native, T::Native, bool) -> Option<T::Native> + 'static> Arithmetic<T, F> {
    fn boxed(values: &ArrayRef, is_product: bool, operate: F) -> Box<dyn Merger> {
        let kept = PrimitiveBuilder::new().with_data_type(values.data_type().clone());
        Box::new(Self { values: values.as_primitive::<T>().clone(), is_product, operate, total: None, kept })
    }

    fn value(&self, row: usize) -> Option<T::Native> {
        self.values.is_valid(row).then(|| self.values.value(row))
    }

    /// The total after a step, which may be NULL. The outer `None` means that the step overflows or divides by zero.
    fn after(&self, step: Step, row: usize) -> Option<Option<T::Native>> {
        match (self.total, self.value(row)) {
            (total, None) => Some(total),
            (None, value) if !step.is_retraction => Some(value),
            (None, _) if self.is_product => Some(None),
            (total, Some(value)) => (self.operate)(total.unwrap_or_default(), value, step.is_retraction).map(Some),
        }
    }
}

impl<T: ArrowPrimitiveType, F: Fn(T::Native, T::Native, bool) -> Option<T::Native> + 'static> Merger
    for Arithmetic<T, F>
{
    fn start(&mut self, row: usize) {
        self.total = self.value(row);
    }

    fn objection(&self, step: Step, row: usize) -> Option<&'static str> {
        let problem = if self.is_product && step.is_retraction {
            "would overflow or be divided by zero"
        } else {
            "would overflow"
        };
        self.after(step, row).is_none().then_some(problem)
    }

    fn apply(&mut self, step: Step, row: usize) {
        self.total = self.after(step, row).flatten();
    }

    fn keep(&mut self) {
        self.kept.append_option(self.total);
    }

    fn finish(mut self: Box<Self>) -> Result<ArrayRef> {
        Ok(Arc::new(self.kept.finish()))
    }
}

/// A value that grows is copied into each version, so one key could otherwise fill all memory.
const GROWN_SIZE_MAX: usize = 64 << 10;
const TOO_LONG: &str = "would grow past 65,536 bytes or elements";

struct ListAgg {
    values: StringArray,
    delimiter: String,
    text: Option<String>,
    kept: StringBuilder,
}

impl Merger for ListAgg {
    fn start(&mut self, row: usize) {
        self.text = self.values.is_valid(row).then(|| self.values.value(row).to_owned());
    }

    fn objection(&self, step: Step, row: usize) -> Option<&'static str> {
        let grows_past =
            |text: &String| text.len() + self.delimiter.len() + self.values.value(row).len() > GROWN_SIZE_MAX;
        let is_too_long = self.values.is_valid(row) && self.text.as_ref().is_some_and(grows_past);
        step.is_retraction.then_some(NO_RETRACTION).or(is_too_long.then_some(TOO_LONG))
    }

    fn apply(&mut self, step: Step, row: usize) {
        match &mut self.text {
            _ if self.values.is_null(row) => {}
            None => self.start(row),
            Some(text) if step.is_late => text.insert_str(0, &[self.values.value(row), &self.delimiter].concat()),
            Some(text) => text.extend([&self.delimiter, self.values.value(row)]),
        }
    }

    fn keep(&mut self) {
        self.kept.append_option(self.text.as_deref());
    }

    fn finish(mut self: Box<Self>) -> Result<ArrayRef> {
        Ok(Arc::new(self.kept.finish()))
    }
}

/// `collect` and `merge_map`. The running value is a list of places in the array's elements.
struct Elements {
    values: ArrayRef,
    offsets: OffsetBuffer<i32>,
    /// A number for each element, the same for equal ones. In a map, only the key counts.
    identities: Vec<u32>,
    is_distinct: bool,
    running: Option<Vec<u32>>,
    kept: Vec<u32>,
    kept_lengths: Vec<usize>,
    kept_nulls: NullBufferBuilder,
}

impl Elements {
    fn new(values: ArrayRef, is_distinct: bool) -> Result<Self> {
        let (offsets, compared) = match values.as_map_opt() {
            Some(maps) => (maps.offsets().clone(), maps.keys()),
            None => (values.as_list::<i32>().offsets().clone(), values.as_list::<i32>().values()),
        };
        let converter = RowConverter::new(vec![SortField::new(compared.data_type().clone())])?;
        let (rows, mut first_places) = (converter.convert_columns(std::slice::from_ref(compared))?, HashMap::new());
        let identities = (0..).zip(&rows).map(|(place, row)| *first_places.entry(row).or_insert(place)).collect();
        let (kept, kept_lengths, kept_nulls) = (Vec::new(), Vec::new(), NullBufferBuilder::new(0));
        Ok(Self { values, offsets, identities, is_distinct, running: None, kept, kept_lengths, kept_nulls })
    }

    fn places(&self, row: usize) -> Option<Vec<u32>> {
        self.values.is_valid(row).then(|| (self.offsets[row] as u32..self.offsets[row + 1] as u32).collect())
    }
}

impl Merger for Elements {
    fn start(&mut self, row: usize) {
        self.running = self.places(row);
    }

    fn objection(&self, step: Step, row: usize) -> Option<&'static str> {
        let added = (self.offsets[row + 1] - self.offsets[row]) as usize;
        let is_too_long = self.running.as_ref().map_or(0, Vec::len) + added > GROWN_SIZE_MAX;
        (is_too_long && !step.is_retraction).then_some(TOO_LONG)
    }

    fn apply(&mut self, step: Step, row: usize) {
        let Some(mut incoming) = self.places(row).filter(|_| !step.is_retraction || self.running.is_some()) else {
            return;
        };
        let mut running = self.running.take().unwrap_or_default();
        if step.is_late && !step.is_retraction {
            // Everything is added again in the new order, so that repeats are found.
            incoming.append(&mut running);
        }
        for place in incoming {
            let is_same = |other: &u32| self.identities[*other as usize] == self.identities[place as usize];
            let found = (self.is_distinct || step.is_retraction).then(|| running.iter().position(is_same)).flatten();
            match (found, step.is_retraction) {
                (Some(index), true) => drop(running.remove(index)),
                (Some(index), false) => running[index] = place,
                (None, true) => {}
                (None, false) => running.push(place),
            }
        }
        self.running = Some(running);
    }

    fn keep(&mut self) {
        self.kept.extend(self.running.iter().flatten());
        self.kept_lengths.push(self.running.as_ref().map_or(0, Vec::len));
        self.kept_nulls.append(self.running.is_some());
    }

    fn finish(mut self: Box<Self>) -> Result<ArrayRef> {
        let (offsets, nulls) = (OffsetBuffer::from_lengths(self.kept_lengths), self.kept_nulls.finish());
        let places = UInt32Array::from(self.kept);
        Ok(match self.values.data_type() {
            DataType::Map(field, _) => {
                let entries = take(self.values.as_map().entries(), &places, None)?;
                Arc::new(MapArray::try_new(field.clone(), offsets, entries.as_struct().clone(), nulls, false)?)
            }
            DataType::List(field) => Arc::new(ListArray::try_new(
                field.clone(),
                offsets,
                take(self.values.as_list::<i32>().values(), &places, None)?,
                nulls,
            )?),
            other => return Err(Error::internal(format!("{other} has no elements."))),
        })
    }
}
