//! Finds and replaces a subquery's references to the columns of the queries around it.

use std::collections::BTreeMap;

use asofdb_catalog::model::error::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::expr::InSubquery;
use datafusion::logical_expr::{Expr, LogicalPlan, Subquery};

use super::plans::Slot;

pub(super) fn subquery_of(expr: &Expr) -> Option<&Subquery> {
    match expr {
        Expr::ScalarSubquery(subquery) | Expr::InSubquery(InSubquery { subquery, .. }) => Some(subquery),
        _ => None,
    }
}

pub(super) fn has_subquery(expr: &Expr) -> bool {
    expr.exists(|expr| Ok(subquery_of(expr).is_some())).unwrap_or(true)
}

pub(super) fn each_expr(plan: &LogicalPlan, each: &mut impl FnMut(&Expr)) {
    let _ = plan.apply(|node| {
        node.apply_expressions(|expr| {
            each(expr);
            Ok(TreeNodeRecursion::Continue)
        })?;
        // An alias stands over a table or a view, which cannot refer to this query's columns.
        Ok(if matches!(node, LogicalPlan::SubqueryAlias(_)) {
            TreeNodeRecursion::Jump
        } else {
            TreeNodeRecursion::Continue
        })
    });
}

/// The columns of queries further out that a plan uses.
pub(super) fn outer_columns(plan: &LogicalPlan) -> Vec<Slot> {
    let mut found = BTreeMap::new();
    each_expr(plan, &mut |expr| {
        let _ = expr.apply(|expr| {
            if let Expr::OuterReferenceColumn(field, column) = expr {
                found.insert(column.clone(), field.data_type().clone());
            }
            Ok(TreeNodeRecursion::Continue)
        });
    });
    found.into_iter().map(|(column, kind)| Slot { column, kind }).collect()
}

/// All the columns that an expression needs, also for its subqueries.
pub(super) fn free_columns(expr: &Expr) -> Vec<Column> {
    let mut found = Vec::new();
    let _ = expr.apply(|expr| {
        match (expr, subquery_of(expr)) {
            (Expr::Column(column) | Expr::OuterReferenceColumn(_, column), _) => found.push(column.clone()),
            (_, Some(subquery)) => found.extend(outer_columns(&subquery.subquery).into_iter().map(|slot| slot.column)),
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    });
    found
}

/// Puts other expressions in place of references to outer columns.
pub(super) fn substituted(expr: Expr, replacement: &impl Fn(&Column) -> Option<Expr>) -> Result<Expr> {
    let replace = |expr: Expr| match &expr {
        Expr::OuterReferenceColumn(_, column) if let Some(new) = replacement(column) => Ok(Transformed::yes(new)),
        _ => Ok(Transformed::no(expr)),
    };
    Ok(expr.transform_up(replace)?.data)
}

pub(super) fn substituted_in(plan: LogicalPlan, replacement: &impl Fn(&Column) -> Option<Expr>) -> Result<LogicalPlan> {
    let each = |node: LogicalPlan| node.map_expressions(|expr| Ok(Transformed::yes(substituted(expr, replacement)?)));
    Ok(plan.transform_up(each)?.data)
}

/// Turns references to the columns of `outer` into plain columns, for an expression that moves out of a subquery.
pub(super) fn moved_out(expr: Expr, outer: &DFSchema) -> Result<Expr> {
    substituted(expr, &|column| outer.has_column(column).then(|| Expr::Column(column.clone())))
}

/// Turns the columns of `outer` into outer references, for an expression that moves into a subquery.
pub(super) fn moved_in(expr: Expr, outer: &DFSchema) -> Result<Expr> {
    let replace = |expr: Expr| match expr {
        Expr::Column(column) if outer.has_column(&column) => {
            let kind = outer.qualified_field_from_column(&column)?.1.data_type().clone();
            Ok(Transformed::yes(Slot { column, kind }.outer().expr))
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(expr.transform_up(replace)?.data)
}

pub(super) fn parameters_of(plan: &LogicalPlan, outer: &DFSchema) -> Vec<Slot> {
    outer_columns(plan).into_iter().filter(|slot| outer.has_column(&slot.column)).collect()
}

pub(super) fn uses(expr: &Expr, outer: &DFSchema) -> bool {
    free_columns(expr).iter().any(|column| outer.has_column(column))
}
