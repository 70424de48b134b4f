//! Aggregates that take their rows in an order of their own. Each sorts for itself, so that none takes another's order.
//!
//! Upstream: apache/datafusion#8582 (several orders) and #12824 (ordered-set aggregates).

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array, new_empty_array};
use arrow::compute::{SortColumn, SortOptions, concat, lexsort_to_indices, partition, take};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type, Schema};
use asofdb_catalog::model::error::Error;
use datafusion::common::ScalarValue;
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::expressions::Column;

use super::types::list_of;

/// What is made of the sorted rows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Finish {
    Aggregate(Arc<AggregateUDF>),
    /// Takes the value and the separator that goes before it, which may differ from row to row.
    Joined,
    /// The first of the most frequent values.
    Mode,
    /// Takes the value and the fraction.
    Percentile {
        is_continuous: bool,
    },
}

/// Its arguments are those of `finish`, and then a sort key for each of `order`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Sorted {
    pub finish: Finish,
    pub order: Vec<SortOptions>,
    /// Of rows with the same sort keys, only one counts.
    pub is_distinct: bool,
    pub gives: DataType,
}

/// Runs an aggregate over columns of these types, with no plan around it.
pub(super) fn standalone<'a>(
    function: &Arc<AggregateUDF>,
    kinds: impl Iterator<Item = &'a DataType>,
    is_distinct: bool,
) -> Result<AggregateFunctionExpr> {
    let fields: Vec<Field> = kinds.map(|kind| Field::new("", kind.clone(), true)).collect();
    let columns = (0..fields.len()).map(|place| Arc::new(Column::new("", place)) as _).collect();
    let builder = AggregateExprBuilder::new(function.clone(), columns).schema(Arc::new(Schema::new(fields)));
    builder.alias(function.name()).with_distinct(is_distinct).build()
}

impl AggregateUDFImpl for Sorted {
    fn name(&self) -> &str {
        "sorted"
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.gives.clone())
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let list = |(place, field): (usize, &FieldRef)| {
            Arc::new(Field::new(format!("{}[{place}]", args.name), list_of(field.data_type().clone()), true))
        };
        Ok(args.input_fields.iter().enumerate().map(list).collect())
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let columns = args.expr_fields.iter().map(|field| vec![new_empty_array(field.data_type())]).collect();
        Ok(Box::new(Rows { sorted: self.clone(), columns, bytes: 0 }))
    }
}

#[derive(Debug)]
struct Rows {
    sorted: Sorted,
    columns: Vec<Vec<ArrayRef>>,
    bytes: usize,
}

impl Rows {
    fn whole(&self) -> Result<Vec<ArrayRef>> {
        let join = |parts: &Vec<ArrayRef>| Ok(concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?);
        self.columns.iter().map(join).collect()
    }

    /// The arguments in order, and the sort keys.
    fn in_order(&self) -> Result<(Vec<ArrayRef>, Vec<ArrayRef>)> {
        let Sorted { order, is_distinct, .. } = &self.sorted;
        let (mut columns, width) = (self.whole()?, self.columns.len() - order.len());
        let pick = |columns: &[ArrayRef], rows: &UInt32Array| {
            columns.iter().map(|column| take(column, rows, None)).collect::<Result<Vec<_>, _>>()
        };
        if !order.is_empty() {
            let keys = columns[width..].iter().zip(order);
            let keys = keys.map(|(values, options)| SortColumn { values: values.clone(), options: Some(*options) });
            columns = pick(&columns, &lexsort_to_indices(&keys.collect::<Vec<_>>(), None)?)?;
        }
        if *is_distinct {
            let firsts = partition(&columns[width..])?.ranges().into_iter().map(|peers| peers.start as u32);
            columns = pick(&columns, &firsts.collect())?;
        }
        let keys = columns.split_off(width);
        Ok((columns, keys))
    }
}

impl Accumulator for Rows {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for (parts, values) in self.columns.iter_mut().zip(values) {
            // A copy, or a few rows would keep the whole of their batch in memory.
            let mut own = take(values, &(0..values.len() as u32).collect::<UInt32Array>(), None)?;
            if let Some(texts) = own.as_string_view_opt() {
                own = Arc::new(texts.gc());
            }
            self.bytes += own.get_array_memory_size();
            parts.push(own);
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let rows = states.first().map_or(0, |lists| lists.len());
        (0..rows).try_for_each(|row| {
            self.update_batch(&states.iter().map(|lists| lists.as_list::<i32>().value(row)).collect::<Vec<_>>())
        })
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(self.whole()?.into_iter().map(|values| SingleRowListArrayBuilder::new(values).build_list_scalar()).collect())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let (arguments, keys) = self.in_order()?;
        let (values, count) = (&arguments[0], arguments[0].len());
        match &self.sorted.finish {
            Finish::Aggregate(function) => {
                let kinds = arguments.iter().map(|values| values.data_type());
                let mut accumulator = standalone(function, kinds, false)?.create_accumulator()?;
                accumulator.update_batch(&arguments)?;
                accumulator.evaluate()
            }
            _ if count == 0 => ScalarValue::try_from(&self.sorted.gives),
            Finish::Joined => {
                let rows = values.as_string_view().iter().zip(arguments[1].as_string_view());
                let pieces = rows.flat_map(|(value, separator)| [separator, value].map(Option::unwrap_or_default));
                Ok(ScalarValue::Utf8View(Some(pieces.skip(1).collect())))
            }
            Finish::Mode => {
                let most = partition(&keys)?.ranges().into_iter().rev().max_by_key(|peers| peers.len());
                ScalarValue::try_from_array(values, most.map_or(0, |peers| peers.start))
            }
            Finish::Percentile { is_continuous } => {
                let fraction = match arguments[1].as_primitive::<Float64Type>().iter().next().flatten() {
                    Some(fraction @ 0.0..=1.0) => fraction,
                    Some(other) => {
                        return Err(Error::invalid(format!("The percentile {other} is not between 0 and 1.")).into());
                    }
                    None => return ScalarValue::try_from(&self.sorted.gives),
                };
                if !is_continuous {
                    return ScalarValue::try_from_array(values, ((fraction * count as f64).ceil() as usize).max(1) - 1);
                }
                let (numbers, place) = (values.as_primitive::<Float64Type>(), fraction * (count - 1) as f64);
                let (below, above) = (numbers.value(place as usize), numbers.value(place.ceil() as usize));
                Ok((if place.fract() == 0.0 { below } else { below + place.fract() * (above - below) }).into())
            }
        }
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.bytes
    }
}
