//! `IN (SELECT …)` where it matters that the answer can be NULL.
//!
//! DataFusion gets that right only for a plain `NOT IN` that is not correlated. Elsewhere it takes NULL for false, and so
//! `NOT IN` for true.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlanBuilder, Operator, Subquery, lit};

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// The whole condition fails unless this is true.
    Conjunct,
    /// NULL has the effect of false.
    Positive,
    Other,
}

pub(super) fn with_nulls(condition: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    rewrite(condition, Place::Conjunct, schema)
}

fn rewrite(expr: Expr, place: Place, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let inner = match (&expr, place) {
        (Expr::InSubquery(test), _) if !is_right_as_it_is(test, place, schema)? => {
            return spelled_out(test).map(Transformed::yes);
        }
        (Expr::BinaryExpr(BinaryExpr { op: Operator::And, .. }), _) => place,
        (Expr::BinaryExpr(BinaryExpr { op: Operator::Or, .. }), Place::Conjunct | Place::Positive)
        | (Expr::IsTrue(_), _) => Place::Positive,
        _ => Place::Other,
    };
    expr.map_children(|child| rewrite(child, inner, schema))
}

fn is_right_as_it_is(test: &InSubquery, place: Place, schema: &DFSchema) -> Result<bool> {
    let members = test.subquery.subquery.schema();
    let can_be_null = test.expr.nullable(schema)? || members.fields().iter().any(|field| field.is_nullable());
    let is_plain =
        place == Place::Conjunct && test.subquery.outer_ref_columns.is_empty() && test.expr.any_column_refs();
    Ok(!can_be_null || members.fields().len() != 1 || if test.negated { is_plain } else { place != Place::Other })
}

fn spelled_out(test: &InSubquery) -> Result<Expr> {
    let Subquery { subquery, outer_ref_columns, .. } = &test.subquery;
    let exists = |rows: LogicalPlanBuilder| -> Result<Expr> {
        // Or each row would be compared with all of them.
        let rows = if outer_ref_columns.is_empty() { rows.limit(0, Some(1))? } else { rows };
        Ok(Expr::Exists(Exists::new(Subquery { subquery: Arc::new(rows.build()?), ..test.subquery.clone() }, false)))
    };
    let (members, member) =
        (LogicalPlanBuilder::from(subquery.clone()), Expr::Column(Column::from(subquery.schema().qualified_field(0))));
    let is_unknown =
        test.expr.clone().is_null().and(exists(members.clone())?).or(exists(members.filter(member.is_null())?)?);
    let is_found = Expr::InSubquery(InSubquery { negated: false, ..test.clone() }).is_true();
    let is_in = is_found.or(is_unknown.and(lit(ScalarValue::Boolean(None))));
    Ok(if test.negated { !is_in } else { is_in })
}
