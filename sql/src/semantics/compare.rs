//! Comparing values, rows and lists of values.
//!
//! Upstream: apache/datafusion#24246 (`IN` with NULL).

use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::logical_expr::{Operator, binary_expr};

use super::arithmetic::no_operator;
use super::casts::{cast, narrowed};
use super::logic::{all, and, any, is_null, or};
use super::once::once;
use super::order;
use super::types::{DATE, TEXT, adopt, common_type, operand_type};
use super::value::Value;

/// Up to so many constants, `=` and `OR` are quicker than a set.
const SHORT_LIST_MAX: usize = 3;

/// The constant in the other side's type if that holds it, so that files can be pruned and keys looked up.
fn fitted(constant: Value, other: &Value) -> Value {
    let fits = constant.constant().filter(|_| other.constant().is_none() && constant.kind != other.kind);
    fits.and_then(|value| narrowed(value, &other.kind)).map_or(constant, Value::literal)
}

/// The two sides of a comparison, in one type.
pub(crate) fn meet(left: Value, operator: Operator, right: Value) -> Result<(Value, Value)> {
    let left = adopt(left, &right)?;
    let right = adopt(right, &left)?;
    let kind = operand_type(&left.kind, &right.kind).ok_or_else(|| no_operator(&left, operator, &right))?;
    let kind = if kind.is_null() { TEXT } else { kind };
    let widen = |side: Value| if side.constant().is_some() { cast(side, &kind) } else { Ok(side) };
    let (left, right) = (widen(left)?, widen(right)?);
    let left = fitted(left, &right);
    let right = fitted(right, &left);
    match left.kind == right.kind && !left.kind.is_null() {
        true => Ok((left, right)),
        false => Ok((cast(left, &kind)?, cast(right, &kind)?)),
    }
}

/// Rewrites a comparison of a date with a constant time as one with that time's day, so that files can be pruned.
fn against_day(date: &Value, operator: Operator, time: &Value) -> Option<Result<Value>> {
    let is_constant_time = matches!(time.kind, DataType::Timestamp(..)) && time.constant().is_some();
    let day = (date.kind == DATE && is_constant_time).then(|| cast(time.clone(), &DATE).ok())??;
    let operator = match operator {
        _ if cast(day.clone(), &time.kind).is_ok_and(|midnight| midnight == *time) => operator,
        Operator::Lt | Operator::LtEq => Operator::LtEq,
        Operator::Gt | Operator::GtEq => Operator::Gt,
        _ => return None,
    };
    Some(compare(date.clone(), operator, day))
}

pub(crate) fn compare(left: Value, operator: Operator, right: Value) -> Result<Value> {
    if let Some(by_day) = against_day(&left, operator, &right).or_else(|| against_day(&right, operator.swap()?, &left))
    {
        return by_day;
    }
    let (left, right) = meet(left, operator, right)?;
    if matches!(left.kind, DataType::Map(..)) && !matches!(operator, Operator::Eq | Operator::NotEq) {
        return Err(no_operator(&left, operator, &right));
    }
    let is_ordering = matches!(operator, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq);
    let [left, right] =
        [left, right].map(|side| if is_ordering { order::sort_key(side) } else { order::key(side) }.expr);
    // Estimates and key reads look for the constant on the right.
    Ok(Value::condition(match operator.swap().filter(|_| left.as_literal().is_some()) {
        Some(swapped) => binary_expr(right, swapped, left),
        None => binary_expr(left, operator, right),
    }))
}

/// Field by field, where NULL is unknown as anywhere else. A single value is a row of one.
pub(crate) fn compare_rows(left: &[Value], operator: Operator, right: &[Value]) -> Result<Value> {
    if left.len() != right.len() {
        let (left, right) = (left.len(), right.len());
        return Err(Error::invalid(format!("A comparison has {left} values on one side, and {right} on the other.")));
    }
    let each = |operator| {
        left.iter().zip(right).map(|(a, b)| compare(a.clone(), operator, b.clone())).collect::<Result<Vec<_>>>()
    };
    match (operator, left, right) {
        (Operator::Eq | Operator::IsNotDistinctFrom, ..) => each(operator).map(all),
        (Operator::NotEq | Operator::IsDistinctFrom, ..) => each(operator).map(any),
        (_, [a], [b]) => compare(a.clone(), operator, b.clone()),
        (_, [a, later_left @ ..], [b, later_right @ ..]) => {
            let strict = if matches!(operator, Operator::Lt | Operator::LtEq) { Operator::Lt } else { Operator::Gt };
            let (differs, ties) =
                (compare(a.clone(), strict, b.clone())?, compare(a.clone(), Operator::Eq, b.clone())?);
            Ok(or(differs, and(ties, compare_rows(later_left, operator, later_right)?)))
        }
        _ => Err(Error::invalid("A row has no values.")),
    }
}

/// As in PostgreSQL, several constants take one type with the value, so that a `REAL` finds `0.05` among them.
pub(crate) fn in_list(value: Value, list: Vec<Value>) -> Result<Value> {
    if value.expr.is_volatile() {
        return once(vec![value], |mut value| in_list(value.remove(0), list));
    }
    let (mut constants, mut others): (Vec<_>, Vec<_>) = list.into_iter().partition(|item| item.constant().is_some());
    let mut tests = Vec::new();
    let kind = common_type(constants.iter().chain([&value]), "IN").ok();
    match kind.filter(|kind| constants.len() > 1 && !kind.is_nested() && !kind.is_null()) {
        Some(kind)
            if kind.is_string() == value.kind.is_string()
                && constants.iter().all(|item| item.is_untyped() || item.kind.is_string() == kind.is_string()) =>
        {
            let has_null = constants.iter().any(|item| item.constant().is_some_and(|item| item.is_null()));
            constants.retain(|item| item.constant().is_some_and(|item| !item.is_null()));
            let wide = constants.into_iter().map(|item| cast(item, &kind)).collect::<Result<Vec<_>>>()?;
            let narrow: Vec<Value> = wide.iter().map(|item| fitted(item.clone(), &value)).collect();
            let (value, items) = match narrow.iter().all(|item| item.kind == value.kind) && !value.is_untyped() {
                true => (value.clone(), narrow),
                false => (cast(value.clone(), &kind)?, wide),
            };
            if items.len() <= SHORT_LIST_MAX {
                for item in items {
                    tests.push(compare(value.clone(), Operator::Eq, item)?);
                }
            } else {
                let items = items.into_iter().map(|item| order::key(item).expr).collect();
                tests.push(Value::condition(order::key(value).expr.in_list(items, false)));
            }
            tests.extend(has_null.then(|| Value::literal(None::<bool>)));
        }
        _ => others.append(&mut constants),
    }
    for item in others {
        tests.push(compare(value.clone(), Operator::Eq, item)?);
    }
    Ok(any(tests))
}

/// What `ANY` needs to know of a set of single values.
pub(crate) struct Summary {
    pub has_any: Value,
    pub has_null: Value,
}

impl Summary {
    /// `is_found` tells whether the comparison is true of a member. If not, it may still be unknown.
    pub(crate) fn any(self, value: Value, is_found: Value) -> Value {
        let is_unknown = or(and(is_null(value), self.has_any), self.has_null);
        or(is_found, and(is_unknown, Value::literal(None::<bool>)))
    }
}

/// Whether a comparison other than `=` is true of a member of a set, which is so if it is true of an extreme one.
pub(crate) fn holds_for_extreme(value: &Value, operator: Operator, least: Value, greatest: Value) -> Result<Value> {
    let holds = |extreme| compare(value.clone(), operator, extreme).map(super::logic::is_true);
    match operator {
        Operator::Lt | Operator::LtEq => holds(greatest),
        Operator::Gt | Operator::GtEq => holds(least),
        _ => Ok(or(holds(least)?, holds(greatest)?)),
    }
}
