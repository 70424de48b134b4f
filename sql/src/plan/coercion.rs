//! The type in which unlike values meet, where DataFusion's choice would lose something.
//!
//! It casts a float to a decimal, which rounds small values and fails on large ones. It compares
//! a date with a time in nanoseconds and with no zone, and drops the hours added to a date.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, Projection, Union, cast};

/// A quotient has four more digits after the point than its dividend, and so at least ten.
const DIVIDEND_SCALE_MIN: i8 = 6;
const TIMESTAMP: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);
const MIXING_FUNCTIONS: [&str; 7] = ["coalesce", "greatest", "least", "make_array", "nullif", "nvl", "nvl2"];

fn is_moment(kind: &DataType) -> bool {
    matches!(kind, DataType::Date32 | DataType::Date64 | DataType::Timestamp(..))
}

/// What a value of type `kind` must first be cast to, if it meets all of `kinds`.
fn yields_to(kind: &DataType, kinds: &[DataType]) -> Option<DataType> {
    let zoned = || kinds.iter().find(|kind| matches!(kind, DataType::Timestamp(_, Some(_)))).cloned();
    let has_hours =
        |kind: &DataType| matches!(kind, DataType::Timestamp(..) | DataType::Interval(_) | DataType::Duration(_));
    match kind {
        _ if kind.is_decimal() && kinds.iter().any(DataType::is_floating) => Some(DataType::Float64),
        DataType::Date32 | DataType::Date64 if kinds.iter().any(has_hours) => zoned().or(Some(TIMESTAMP)),
        DataType::Timestamp(_, None) => zoned(),
        _ => None,
    }
}

fn cast_to(operand: Expr, from: &DataType, to: DataType) -> Expr {
    // Arrow takes a date straight to a zoned time as if it were in UTC.
    let is_date_to_zoned = is_moment(from) && !matches!(from, DataType::Timestamp(..)) && to != TIMESTAMP;
    cast(if is_date_to_zoned { cast(operand, TIMESTAMP) } else { operand }, to)
}

/// Casts an expression's own operands.
pub(super) fn operands(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let kind = |operand: &Expr| operand.get_type(schema).unwrap_or(DataType::Null);
    let met: Vec<DataType> = match &expr {
        Expr::BinaryExpr(binary) if !binary.op.is_logic_operator() && binary.op != Operator::StringConcat => {
            vec![kind(&binary.left), kind(&binary.right)]
        }
        Expr::Between(between) => vec![kind(&between.expr), kind(&between.low), kind(&between.high)],
        Expr::InList(list) => list.list.iter().chain([list.expr.as_ref()]).map(kind).collect(),
        Expr::Case(_) => return case(expr, schema),
        Expr::ScalarFunction(call) if MIXING_FUNCTIONS.contains(&call.name()) => call.args.iter().map(kind).collect(),
        // With decimals, these would keep only as many digits as their argument has.
        Expr::ScalarFunction(call) if ["log", "power"].contains(&call.name()) => vec![DataType::Float64],
        Expr::ScalarFunction(call) if ["date_bin", "date_trunc"].contains(&call.name()) => vec![TIMESTAMP],
        _ => return Ok(Transformed::no(expr)),
    };
    match (expr, met.as_slice()) {
        (Expr::BinaryExpr(BinaryExpr { left, op: Operator::Divide, right }), [dividend, divisor])
            if needs_digits(dividend, divisor) =>
        {
            Ok(Transformed::yes(cast(*left, DataType::Decimal128(38, DIVIDEND_SCALE_MIN)) / *right))
        }
        (expr, _) if met.iter().any(|kind| kind.is_floating() || is_moment(kind)) => {
            expr.map_children(|operand| Ok(meet(operand, &met, schema)))
        }
        (expr, _) => Ok(Transformed::no(expr)),
    }
}

fn needs_digits(dividend: &DataType, divisor: &DataType) -> bool {
    match dividend {
        DataType::Decimal128(_, scale) => *scale < DIVIDEND_SCALE_MIN && (divisor.is_decimal() || divisor.is_integer()),
        _ => dividend.is_integer() && divisor.is_decimal(),
    }
}

fn meet(operand: Expr, met: &[DataType], schema: &DFSchema) -> Transformed<Expr> {
    let kind = operand.get_type(schema).unwrap_or(DataType::Null);
    match yields_to(&kind, met) {
        Some(common) => Transformed::yes(cast_to(operand, &kind, common)),
        None => Transformed::no(operand),
    }
}

/// Makes `values` meet, and says whether any had to be cast.
fn meet_all(values: Vec<&mut Expr>, schema: &DFSchema) -> bool {
    let met: Vec<DataType> = values.iter().filter_map(|value| value.get_type(schema).ok()).collect();
    let mut is_cast = false;
    for value in values {
        let common = meet(std::mem::take(value), &met, schema);
        is_cast |= common.transformed;
        *value = common.data;
    }
    is_cast
}

/// A `CASE` has two sets of values: those that it compares, and its results.
fn case(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let mut is_cast = false;
    if let Expr::Case(case) = &mut expr {
        let (whens, thens): (Vec<_>, Vec<_>) = case.when_then_expr.iter_mut().map(|(when, then)| (when, then)).unzip();
        if let Some(subject) = &mut case.expr {
            is_cast |= meet_all(whens.into_iter().chain([subject]).map(AsMut::as_mut).collect(), schema);
        }
        is_cast |= meet_all(thens.into_iter().chain(&mut case.else_expr).map(AsMut::as_mut).collect(), schema);
    }
    Ok(Transformed::new_transformed(expr, is_cast))
}

/// Casts the columns that meet in a union.
pub(super) fn inputs(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Union(union) = &plan else {
        return Ok(Transformed::no(plan));
    };
    // Under BY NAME, each input claims the types of the first.
    let own_types = |input: &Arc<LogicalPlan>| input.as_ref().clone().recompute_schema().map(Arc::new);
    let branches = union.inputs.iter().map(own_types).collect::<Result<Vec<_>>>()?;
    let kinds = |index: usize| -> Vec<DataType> {
        branches.iter().filter_map(|input| Some(input.schema().fields().get(index)?.data_type().clone())).collect()
    };
    let met: Vec<Vec<DataType>> = (0..union.schema.fields().len()).map(kinds).collect();
    let mut inputs = Vec::new();
    for input in &branches {
        let mut is_cast = false;
        let columns = input.schema().columns().into_iter().zip(&met).map(|(column, met)| {
            let common = meet(Expr::Column(column.clone()), met, input.schema());
            is_cast |= common.transformed;
            if common.transformed { common.data.alias_qualified(column.relation, column.name) } else { common.data }
        });
        let columns = columns.collect();
        inputs.push(if is_cast {
            Arc::new(LogicalPlan::Projection(Projection::try_new(columns, input.clone())?))
        } else {
            input.clone()
        });
    }
    // Rebuilt in any case, as an input's types may have changed.
    let is_same = inputs == union.inputs
        && union.schema.fields().iter().zip(&met).all(|(field, met)| met.first() == Some(field.data_type()));
    if is_same {
        return Ok(Transformed::no(plan));
    }
    Ok(Transformed::yes(LogicalPlan::Union(Union::try_new_with_loose_types(inputs)?)))
}
