//! `GROUP BY`. Aggregates that need different memory get steps of their own, whose rows are joined by their groups.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::compute::{SortColumn, SortOptions, filter_record_batch, lexsort_to_indices, take_arrays};
use arrow::datatypes::{DataType, Field, Schema};
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::state::history::view::steps::Steps;
use asofdb_catalog::state::history::view::totals::Total;
use datafusion::logical_expr::{Aggregate, Operator};
use datafusion::physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregate, LoweredAggregateBuilder};
use datafusion::physical_expr::expressions::{BinaryExpr, case, cast, lit, not};

use super::Compiler;
use super::join::join_alike;
use super::node::{Node, Physical, column, columns};

const NULLS_LAST: SortOptions = SortOptions { descending: false, nulls_first: false };

enum How {
    Running(Total),
    /// Over the different values of its one column.
    Distinct(Total),
    /// Its columns are whether the row counts, the arguments, and the sort keys.
    Recompute(Arc<AggregateFunctionExpr>, Vec<SortOptions>),
}

/// One aggregate. A row in which all of its columns are NULL does not count.
struct Call {
    how: How,
    values: Vec<Physical>,
    /// It counts the rows that would settle it, and is true if the count compares so with 0.
    verdict: Option<Operator>,
}

fn call_of(lowered: LoweredAggregate, schema: &Schema) -> Result<Call> {
    let LoweredAggregate { aggregate, filter, order_bys } = lowered;
    let counted = |value: Physical| match &filter {
        Some(filter) => case(None, vec![(filter.clone(), value)], None),
        None => Ok(value),
    };
    let (arguments, gives, name) =
        (aggregate.expressions(), aggregate.field().data_type().clone(), aggregate.fun().name());
    let (keys, order): (Vec<_>, Vec<_>) = order_bys.into_iter().map(|key| (key.expr, key.options)).unzip();
    let running = |total: Total, value: Physical, verdict| {
        let how = if aggregate.is_distinct() { How::Distinct(total) } else { How::Running(total) };
        Ok(Call { how, values: vec![counted(value)?], verdict })
    };
    let [value] = &arguments[..] else {
        return Ok(Call {
            values: [vec![counted(lit(true))?], arguments, keys].concat(),
            how: How::Recompute(aggregate, order),
            verdict: None,
        });
    };
    let (value, kind) = (value.clone(), value.data_type(schema)?);
    match name {
        "count" => running(Total::Count, value, None),
        "sum" if matches!(kind, DataType::Int64 | DataType::Float64 | DataType::Decimal128(..)) => {
            running(Total::Sum(gives), value, None)
        }
        "var" | "var_pop" | "stddev" | "stddev_pop" => {
            let total = Total::Variance { is_sample: !name.ends_with("pop"), is_root: name.starts_with("stddev") };
            running(total, cast(value, schema, DataType::Float64)?, None)
        }
        "bool_or" => running(Total::Sum(DataType::Int64), cast(value, schema, DataType::Int64)?, Some(Operator::Gt)),
        "bool_and" => {
            running(Total::Sum(DataType::Int64), cast(not(value)?, schema, DataType::Int64)?, Some(Operator::Eq))
        }
        "min" | "max" if !kind.is_nested() => {
            let total = Total::First(vec![SortOptions { descending: name == "max", ..NULLS_LAST }]);
            Ok(Call { how: How::Running(total), values: vec![counted(value)?], verdict: None })
        }
        "first_value" | "last_value" if !aggregate.is_distinct() => {
            let order = order.into_iter().map(|options| if name == "last_value" { !options } else { options });
            let total = Total::First([NULLS_LAST].into_iter().chain(order).chain([NULLS_LAST]).collect());
            Ok(Call {
                how: How::Running(total),
                values: [vec![counted(lit(true))?], keys, vec![counted(value)?]].concat(),
                verdict: None,
            })
        }
        _ => Ok(Call {
            values: [vec![counted(lit(true))?], arguments, keys].concat(),
            how: How::Recompute(aggregate, order),
            verdict: None,
        }),
    }
}

/// One value from a group's rows, which have the columns of `How::Recompute`.
fn evaluate(aggregate: &AggregateFunctionExpr, order: &[SortOptions], rows: &RecordBatch) -> Result<ArrayRef> {
    let mut values = filter_record_batch(rows, rows.column(0).as_boolean())?.columns()[1..].to_vec();
    if !order.is_empty() {
        let keys = values[values.len() - order.len()..].iter().zip(order);
        let keys: Vec<_> =
            keys.map(|(values, options)| SortColumn { values: values.clone(), options: Some(*options) }).collect();
        values = take_arrays(&values, &lexsort_to_indices(&keys, None)?, None)?;
    }
    let mut accumulator = aggregate.create_accumulator()?;
    accumulator.update_batch(&values)?;
    Ok(arrow::compute::cast(&accumulator.evaluate()?.to_array()?, aggregate.field().data_type())?)
}

/// A step that gives the groups with the value of one aggregate in its last column. `rows` has the groups and its columns.
fn own_step(steps: &mut Steps, rows: &Node, keys: usize, how: How) -> Result<usize> {
    match how {
        How::Running(total) => {
            let order = if let Total::First(order) = total { order } else { Vec::new() };
            steps.top(rows.step, keys, &order, 0..1)
        }
        How::Distinct(total) => {
            let values = rows.distinct(steps, columns(0..=keys))?;
            steps.totals(values.step, keys, &[total])
        }
        How::Recompute(aggregate, order) => {
            let name = aggregate.fun().name().replace("sorted", "an aggregate in order");
            let result = Arc::new(Field::new("", aggregate.field().data_type().clone(), true));
            let function = move |rows: &RecordBatch| {
                Ok(vec![evaluate(&aggregate, &order, &rows.project(&Vec::from_iter(keys..rows.num_columns()))?)?])
            };
            steps.recompute((rows.step, keys, &[]), name, &[result], Box::new(function))
        }
    }
}

impl Compiler<'_> {
    pub(super) fn aggregate(&mut self, aggregate: &Aggregate) -> Result<Node> {
        let (input, logical, keys) =
            (self.node(&aggregate.input)?, aggregate.input.schema(), aggregate.group_expr.len());
        let (groups, steps) = (self.all_physical(&aggregate.group_expr, logical)?, &mut self.steps);
        if aggregate.aggr_expr.is_empty() {
            return input.distinct(steps, groups);
        }
        let (schema, settings) = (steps.schema(input.step), self.planner.state.execution_props());
        let lowered = aggregate
            .aggr_expr
            .iter()
            .map(|call| LoweredAggregateBuilder::new(call, logical, &schema, settings).build());
        let calls = lowered.map(|call| call_of(call?, &schema)).collect::<Result<Vec<_>>>()?;
        let mut rows = input
            .project(steps, groups.into_iter().chain(calls.iter().flat_map(|call| call.values.clone())).collect())?;
        if keys == 0 {
            // Its one group is there even without rows.
            let schema = steps.schema(rows.step);
            let nulls: Vec<_> = schema.fields().iter().map(|field| new_null_array(field.data_type(), 1)).collect();
            let filler = steps.constant(relabel(&nulls, &schema, 1)?);
            rows = Node::unkeyed(steps.union(&[rows.step, filler]));
        }

        // For each call, the step that has its value, or `None` for that of the totals, and its place there.
        let (mut totals, mut taken, mut found, mut start) = (Vec::new(), Vec::from_iter(0..keys), Vec::new(), keys);
        for Call { how, values, verdict } in calls {
            let own = start..start + values.len();
            start = own.end;
            match how {
                How::Running(total) if !matches!(total, Total::First(_)) || steps.only_grows(rows.step) => {
                    totals.push(total);
                    taken.extend(own);
                    found.push((None, taken.len() - 1, verdict));
                }
                how => {
                    let rows = rows.project(steps, columns((0..keys).chain(own)))?;
                    let step = own_step(steps, &rows, keys, how)?;
                    found.push((Some(step), steps.schema(step).fields().len() - 1, verdict));
                }
            }
        }
        let keyed = |step| Node { step, keys: vec![(0..keys).collect()] };
        let mut joined = match totals.is_empty() {
            true => None,
            false => {
                let rows = rows.project(steps, columns(taken))?;
                Some(keyed(steps.totals(rows.step, keys, &totals)?))
            }
        };
        let mut results = columns(0..keys);
        for (step, mut place, verdict) in found {
            if let Some(own) = step.map(keyed) {
                place += joined.as_ref().map_or(0, |joined| joined.width(steps));
                joined =
                    Some(joined.map_or(Ok(own.clone()), |joined| join_alike(steps, [joined, own], columns(0..keys)))?);
            }
            results.push(
                verdict.map_or(column(place), |verdict| Arc::new(BinaryExpr::new(column(place), verdict, lit(0_i64)))),
            );
        }
        Ok(keyed(joined.unwrap_or(rows).project(steps, results)?.step))
    }
}
