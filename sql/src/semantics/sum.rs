//! `sum`, failing on overflow where DataFusion's would wrap. Values are added in twice as many
//! bits and checked at the end, so the outcome does not depend on the order of the rows.
//!
//! Upstream: apache/datafusion#17539 (overflow).

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Decimal128Type, Decimal256Type, FieldRef, Int64Type, i256};
use datafusion::common::{ScalarValue, exec_datafusion_err};
use datafusion::error::Result;
use datafusion::functions_aggregate::sum::Sum;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, ReversedUDAF, Signature,
};

pub(crate) fn checked_sum() -> AggregateUDF {
    CheckedSum(Sum::new()).into()
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct CheckedSum(Sum);

/// The field to add in, if that is wider than the result.
fn wide_field(result: &FieldRef) -> Option<FieldRef> {
    let wide = match result.data_type() {
        DataType::Int64 => DataType::Decimal128(38, 0),
        // A decimal of lower precision needs no wider field, as its sum has ten digits to spare.
        DataType::Decimal128(38, scale) => DataType::Decimal256(76, *scale),
        _ => return None,
    };
    Some(Arc::new(result.as_ref().clone().with_data_type(wide)))
}

impl AggregateUDFImpl for CheckedSum {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let return_field = wide_field(&args.return_field).unwrap_or_else(|| args.return_field.clone());
        self.0.state_fields(StateFieldsArgs { return_field, ..args })
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match wide_field(&args.return_field) {
            Some(return_field) => Ok(Box::new(Widened(self.0.accumulator(AccumulatorArgs { return_field, ..args })?))),
            None => self.0.accumulator(args),
        }
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        self.0.groups_accumulator_supported(args)
    }

    fn create_groups_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        match wide_field(&args.return_field) {
            Some(return_field) => {
                Ok(Box::new(Widened(self.0.create_groups_accumulator(AccumulatorArgs { return_field, ..args })?)))
            }
            None => self.0.create_groups_accumulator(args),
        }
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }
}

#[derive(Debug)]
struct Widened<A>(A);

fn widen(values: &[ArrayRef]) -> Vec<ArrayRef> {
    let wide = |values: &ArrayRef| -> ArrayRef {
        match values.data_type() {
            DataType::Decimal128(_, scale) => {
                let wide = values.as_primitive::<Decimal128Type>().unary::<_, Decimal256Type>(i256::from_i128);
                Arc::new(wide.with_data_type(DataType::Decimal256(76, *scale)))
            }
            _ => {
                let wide = values.as_primitive::<Int64Type>().unary::<_, Decimal128Type>(i128::from);
                Arc::new(wide.with_data_type(DataType::Decimal128(38, 0)))
            }
        }
    };
    values.iter().map(wide).collect()
}

fn narrow(sums: &ArrayRef) -> Result<ArrayRef> {
    let (kind, advice) = match sums.data_type() {
        DataType::Decimal256(_, scale) => (DataType::Decimal128(38, *scale), "38 digits"),
        _ => (DataType::Int64, "BIGINT. Cast to DECIMAL(38,0) first"),
    };
    cast_with_options(sums, &kind, &CastOptions { safe: false, ..CastOptions::default() })
        .map_err(|_| exec_datafusion_err!("Arithmetic overflow: a sum does not fit {advice}."))
}

impl Accumulator for Widened<Box<dyn Accumulator>> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.update_batch(&widen(values))
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.merge_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.0.state()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&narrow(&self.0.evaluate()?.to_array()?)?, 0)
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}

impl GroupsAccumulator for Widened<Box<dyn GroupsAccumulator>> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.0.update_batch(&widen(values), groups, filter, count)
    }

    fn merge_batch(
        &mut self,
        states: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.0.merge_batch(states, groups, filter, count)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        self.0.state(emit_to)
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        self.0.convert_to_state(&widen(values), filter)
    }

    fn supports_convert_to_state(&self) -> bool {
        self.0.supports_convert_to_state()
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        narrow(&self.0.evaluate(emit_to)?)
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}
