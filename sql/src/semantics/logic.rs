//! Three-valued logic, and choosing among values.
//!
//! Upstream: apache/datafusion#8927 (operands that should be skipped).

use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Case, Expr, Filter, LogicalPlan, Operator, binary_expr, lit};

use super::casts::cast;
use super::compare::{compare, meet};
use super::kernel::{Kernel, Risk};
use super::types::{type_name, unify};
use super::value::Value;

pub(super) static KERNELS: &[&Kernel] = &[&SINGLE_ROW];

/// Takes a subquery's count of rows, and gives true or fails.
static SINGLE_ROW: Kernel = Kernel::new("single_row", Risk::Values, |call| {
    call.map1(|count: i64| match count {
        ..=1 => Ok(true),
        _ => Err(Error::invalid(
            "A subquery that stands for one value gave more than one row. Aggregate them, or add ORDER BY and LIMIT 1.",
        )),
    })
});

/// `place` names where the value stands, as `WHERE` does.
pub(crate) fn condition(value: Value, place: &str) -> Result<Value> {
    match value.kind == DataType::Boolean || value.is_untyped() {
        true => cast(value, &DataType::Boolean),
        false => Err(Error::invalid(format!("{place} needs a BOOLEAN, and has {}.", type_name(&value.kind)))),
    }
}

pub(crate) fn truth(expr: &Expr) -> Option<Option<bool>> {
    if let Expr::Literal(ScalarValue::Boolean(truth), _) = expr { Some(*truth) } else { None }
}

/// `AND` or `OR`, less a constant side that settles it or has no effect.
pub(crate) fn connect(left: Expr, operator: Operator, right: Expr) -> Expr {
    let settling = operator == Operator::Or;
    match (truth(&left), truth(&right)) {
        (Some(Some(truth)), _) | (_, Some(Some(truth))) if truth == settling => lit(settling),
        (Some(Some(_)), _) | (Some(None), Some(None)) => right,
        (_, Some(Some(_))) => left,
        _ => binary_expr(left, operator, right),
    }
}

pub(crate) fn and(left: Value, right: Value) -> Value {
    Value::condition(connect(left.expr, Operator::And, right.expr))
}

pub(crate) fn or(left: Value, right: Value) -> Value {
    Value::condition(connect(left.expr, Operator::Or, right.expr))
}

/// In a balanced tree, since later steps recurse through it.
fn balanced(mut values: Vec<Value>, join: fn(Value, Value) -> Value) -> Option<Value> {
    if values.len() < 2 {
        return values.pop();
    }
    let later = values.split_off(values.len() / 2);
    Some(join(balanced(values, join)?, balanced(later, join)?))
}

pub(crate) fn all(values: Vec<Value>) -> Value {
    balanced(values, and).unwrap_or(Value::literal(true))
}

pub(crate) fn any(values: Vec<Value>) -> Value {
    balanced(values, or).unwrap_or(Value::literal(false))
}

pub(crate) fn not(value: Value) -> Value {
    Value::condition(Expr::Not(Box::new(value.expr)))
}

pub(crate) fn is_null(value: Value) -> Value {
    Value::condition(value.expr.is_null())
}

pub(crate) fn is_not_null(value: Value) -> Value {
    Value::condition(value.expr.is_not_null())
}

pub(crate) fn is_true(value: Value) -> Value {
    Value::condition(binary_expr(value.expr, Operator::IsNotDistinctFrom, lit(true)))
}

/// Each branch is a condition and its result. A result is worked out only for the rows that take it.
pub(crate) fn case(branches: Vec<(Value, Value)>, otherwise: Option<Value>) -> Result<Value> {
    let (conditions, results): (Vec<_>, Vec<_>) = branches.into_iter().unzip();
    let last = otherwise.unwrap_or(Value::literal(ScalarValue::Null));
    let (mut results, kind) = unify(results.into_iter().chain([last]).collect(), "CASE")?;
    let last = results.pop().map(|last| Box::new(last.expr));
    let branches = conditions.into_iter().zip(results).map(|(when, then)| (Box::new(when.expr), Box::new(then.expr)));
    Ok(Value::new(without_settled_branches(Case::new(None, branches.collect(), last)), kind))
}

pub(crate) fn without_settled_branches(mut case: Case) -> Expr {
    case.when_then_expr.retain(|(when, _)| !matches!(truth(when), Some(None | Some(false))));
    if let Some(place) = case.when_then_expr.iter().position(|(when, _)| truth(when).is_some()) {
        case.else_expr = case.when_then_expr.drain(place..).next().map(|(_, then)| then);
    }
    match case {
        Case { when_then_expr, else_expr: Some(last), .. } if when_then_expr.is_empty() => *last,
        case => Expr::Case(case),
    }
}

pub(crate) fn coalesce(values: Vec<Value>) -> Result<Value> {
    let (mut values, _) = unify(values, "coalesce")?;
    let last = values.pop();
    case(values.into_iter().map(|value| (is_not_null(value.clone()), value)).collect(), last)
}

pub(super) fn null_if(value: Value, other: Value) -> Result<Value> {
    // PostgreSQL widens the first only where it has no `=` between the two types.
    let is_alike = (value.kind.is_integer() && other.kind.is_integer())
        || value.kind.is_floating()
        || (value.kind.is_temporal() && !value.is_untyped());
    let result = match is_alike || value.kind.is_decimal() && !other.kind.is_floating() {
        true => value.clone(),
        false if other.kind.is_decimal() && value.kind.is_integer() => super::arithmetic::exact(value.clone())?,
        false => meet(value.clone(), Operator::Eq, other.clone())?.0,
    };
    case(vec![(compare(value, Operator::Eq, other)?, Value::null(&result.kind)?)], Some(result))
}

/// The value of a subquery that gave `count` rows.
pub(crate) fn of_single_row(value: Value, count: Value) -> Result<Value> {
    case(vec![(SINGLE_ROW.call([count], DataType::Boolean), value)], None)
}

/// `input` under a filter, unless there are no conditions.
pub(crate) fn filtered(input: LogicalPlan, conditions: Vec<Expr>) -> datafusion::error::Result<LogicalPlan> {
    match conjunction(conditions) {
        Some(predicate) => Filter::try_new(predicate, Arc::new(input)).map(LogicalPlan::Filter),
        None => Ok(input),
    }
}
