//! The few simplifications that plans need. Many of DataFusion's are unsound with NULL, NaN or a cast that can fail.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::utils::{conjunction, split_binary, split_binary_owned, split_conjunction};
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, Filter, Like, LogicalPlan, Operator, binary_expr, lit,
};
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::opaque::Opaque;
use crate::semantics::casts::narrowed;
use crate::semantics::logic;
use crate::semantics::logic::{connect, truth, without_settled_branches};
use crate::semantics::value::{Value, fold};

fn is_comparison(operator: Operator) -> bool {
    matches!(operator, Operator::Eq | Operator::NotEq | Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq)
}

fn simplified_node(expr: Expr) -> Transformed<Expr> {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
            let is_settled = |side: &Expr| truth(side).flatten().is_some();
            let is_changed = is_settled(&left) || is_settled(&right);
            Transformed::new_transformed(connect(*left, op, *right), is_changed)
        }
        Expr::Case(case)
            if case.expr.is_none() && case.when_then_expr.iter().any(|(when, _)| truth(when).is_some()) =>
        {
            Transformed::yes(without_settled_branches(case))
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right })
            if is_comparison(op) && (left.as_literal().is_some() != right.as_literal().is_some()) =>
        {
            match (left.as_literal().or(right.as_literal()), op.swap()) {
                (Some(constant), _) if constant.is_null() => Transformed::yes(lit(ScalarValue::Boolean(None))),
                (_, Some(swapped)) if left.as_literal().is_some() => {
                    Transformed::yes(binary_expr(*right, swapped, *left))
                }
                _ => Transformed::no(binary_expr(*left, op, *right)),
            }
        }
        other => fold(other),
    }
}

/// Works out what has become constant.
pub(crate) fn simplified(expr: Expr) -> Result<Expr> {
    Ok(expr.transform_up(|expr| Ok(simplified_node(expr)))?.data)
}

/// A condition that passes the same rows, with `NOT` moved inwards and what all sides of an `OR` need moved out.
/// NULL then has the effect of false.
pub(crate) fn as_condition(expr: Expr) -> Expr {
    match expr {
        Expr::Not(inner) => match *inner {
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
                let op = if op == Operator::And { Operator::Or } else { Operator::And };
                as_condition(binary_expr(Expr::Not(left), op, Expr::Not(right)))
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) if let Some(opposite) = op.negate() => {
                as_condition(binary_expr(*left, opposite, *right))
            }
            Expr::Not(plain) => as_condition(*plain),
            Expr::IsNull(value) => Expr::IsNotNull(value),
            Expr::IsNotNull(value) => Expr::IsNull(value),
            Expr::InList(list) => Expr::InList(InList { negated: !list.negated, ..list }),
            Expr::Like(like) => Expr::Like(Like { negated: !like.negated, ..like }),
            other if let Some(truth) = truth(&other) => lit(truth == Some(false)),
            other => Expr::Not(Box::new(other)),
        },
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            connect(as_condition(*left), Operator::And, as_condition(*right))
        }
        Expr::BinaryExpr(BinaryExpr { op: Operator::Or, .. }) => factored(as_alternatives(expr)),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::IsNotDistinctFrom, right })
            if truth(&right) == Some(Some(true)) =>
        {
            as_condition(*left)
        }
        other if truth(&other) == Some(None) => lit(false),
        other => other,
    }
}

fn as_alternatives(expr: Expr) -> Expr {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            connect(as_alternatives(*left), Operator::Or, as_alternatives(*right))
        }
        other => as_condition(other),
    }
}

/// `(a AND b) OR (a AND c)` is `a AND (b OR c)`, where `a` may be the key of a join.
fn factored(expr: Expr) -> Expr {
    let sides: Vec<Vec<&Expr>> = split_binary(&expr, Operator::Or).into_iter().map(split_conjunction).collect();
    let is_in_all = |part: &&Expr| sides[1..].iter().all(|side| side.contains(part)) && !part.is_volatile();
    let common: Vec<&Expr> = sides[0].iter().copied().filter(is_in_all).collect();
    if sides.len() < 2 || common.is_empty() {
        // DataFusion works out the type of each operand from the leaves up, which in a chain takes quadratic time.
        return logic::any(split_binary_owned(expr, Operator::Or).into_iter().map(Value::condition).collect()).expr;
    }
    let rest = |side: &Vec<&Expr>| {
        let own = side.iter().filter(|part| !common.contains(part)).map(|part| (*part).clone());
        Value::condition(conjunction(own).unwrap_or(lit(true)))
    };
    let either = logic::any(sides.iter().map(rest).collect()).expr;
    common.iter().rev().fold(either, |later, part| connect((*part).clone(), Operator::And, later))
}

/// Compares a column itself where a cast of it meets constants, so that files can be pruned and keys looked up.
fn without_cast(expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    let unwrapped = |value: &Expr, constants: &mut dyn Iterator<Item = &Expr>| {
        let Expr::Cast(cast) = value else { return None };
        let kind = cast.expr.try_as_col().and_then(|_| cast.expr.get_type(schema).ok())?;
        let narrow = constants
            .map(|constant| constant.as_literal().and_then(|wide: &ScalarValue| narrowed(wide, &kind)).map(lit));
        Some((cast.expr.as_ref().clone(), narrow.collect::<Option<Vec<Expr>>>()?))
    };
    let plain = match &expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(*op) => {
            let found = unwrapped(left, &mut [&**right].into_iter());
            found.map(|(column, mut constants)| binary_expr(column, *op, constants.remove(0)))
        }
        Expr::InList(list) => unwrapped(&list.expr, &mut list.list.iter())
            .map(|(column, constants)| column.in_list(constants, list.negated)),
        _ => None,
    };
    plain.map_or(Transformed::no(expr), Transformed::yes)
}

/// Whether no condition may move below `node`. DataFusion goes by a condition's columns, and so would move one that has
/// none, such as `false`.
fn stops_conditions(node: &LogicalPlan) -> bool {
    match node {
        // An aggregate without groups gives its row even if a condition below it drops every row.
        LogicalPlan::Aggregate(aggregate) => aggregate.group_expr.is_empty(),
        // Shared rows have other readers, and barriers and lookups have rules of their own.
        LogicalPlan::Extension(extension) => !extension.node.as_any().is::<Opaque>(),
        _ => false,
    }
}

/// Merges stacked filters into one, with the lower conditions first. DataFusion would merge and push them in one step,
/// before they could be simplified.
fn merged(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let (mut conditions, mut input, mut count) = (Vec::new(), &plan, 0);
    while let LogicalPlan::Filter(filter) = input {
        conditions.splice(..0, split_conjunction(&filter.predicate));
        (input, count) = (&filter.input, count + 1);
    }
    let mut seen = HashSet::new();
    match conjunction(conditions.into_iter().filter(|condition| seen.insert(*condition)).cloned()) {
        Some(all) if count > 1 => {
            Ok(Transformed::yes(LogicalPlan::Filter(Filter::try_new(all, Arc::new(input.clone()))?)))
        }
        _ => Ok(Transformed::no(plan)),
    }
}

fn with_simple_conditions(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let schema = match &plan {
        LogicalPlan::Filter(filter) => filter.input.schema().clone(),
        LogicalPlan::TableScan(scan) if !scan.filters.is_empty() => {
            DFSchema::try_from_qualified_schema(scan.table_name.clone(), &scan.source.schema())?.into()
        }
        _ => return Ok(Transformed::no(plan)),
    };
    plan.map_expressions(|condition| {
        condition.transform_up(|expr| simplified_node(expr).transform_data(|expr| Ok(without_cast(expr, &schema))))
    })
}

/// DataFusion's filter push-down, with the conditions simplified before each step, as they meet constants on their way down.
/// That rule merges the limits on a column, and does so wrongly unless each is a known value on the right of its operator.
#[derive(Debug)]
pub(super) struct PushDownConditions;

impl OptimizerRule for PushDownConditions {
    fn name(&self) -> &str {
        "push_down_conditions"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        merged(plan)?.transform_data(with_simple_conditions)?.transform_data(|plan| match &plan {
            LogicalPlan::Filter(filter) if stops_conditions(&filter.input) => Ok(Transformed::no(plan)),
            _ => PushDownFilter::new().rewrite(plan, config),
        })
    }
}
