//! Lets one condition guard another, as in `qty <> 0 AND 10 / qty > 3`.
//!
//! DataFusion works out both sides of `AND` and `OR` for all rows. So once a plan is optimised, the conditions that
//! cannot fail go first, and each of the others sees only the rows that are still undecided.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{split_binary_owned, split_conjunction_owned};
use datafusion::logical_expr::{BinaryExpr, Case, Expr, LogicalPlan, Operator, binary_expr, lit};

use crate::semantics::kernel::{Risk, risk};
use crate::semantics::logic::{self, filtered};
use crate::semantics::value::Value;

/// Guarding a value names its conditions twice, which must not double a deeply nested one at each level.
const GUARDED_NODES_MAX: usize = 20_000;

fn can_fail(expr: &Expr) -> bool {
    risk(expr) > Risk::None
}

fn joined(parts: Vec<Expr>, operator: Operator) -> Expr {
    let join = if operator == Operator::And { logic::all } else { logic::any };
    join(parts.into_iter().map(Value::condition).collect()).expr
}

/// Rewrites `AND` and `OR` so that a part that can fail sees only undecided rows. `is_condition` says that the result only
/// filters rows, so that NULL may be treated as false.
pub(crate) fn guarded(expr: Expr, is_condition: bool) -> Result<Expr> {
    let Expr::BinaryExpr(BinaryExpr { op: operator @ (Operator::And | Operator::Or), .. }) = expr else {
        return Ok(expr.map_children(|child| guarded(child, false).map(Transformed::yes))?.data);
    };
    if !can_fail(&expr) {
        return Ok(expr);
    }
    let (risky, safe): (Vec<_>, Vec<_>) = split_binary_owned(expr, operator).into_iter().partition(can_fail);
    let first = (!safe.is_empty()).then(|| Ok(joined(safe, operator)));
    let mut steps = first
        .into_iter()
        .chain(risky.into_iter().map(|part| guarded(part, is_condition)))
        .collect::<Result<Vec<_>>>()?;
    let mut nodes = 0;
    for step in steps.iter().filter(|_| !is_condition) {
        step.apply(|_| {
            nodes += 1;
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    if nodes > GUARDED_NODES_MAX || (!is_condition && steps.iter().any(Expr::is_volatile)) {
        return Ok(joined(steps, operator));
    }
    let whole = (!is_condition).then(|| joined(steps.clone(), operator));
    let (last, settling) = (steps.pop(), operator == Operator::Or);
    let settles = |step| match is_condition && !settling {
        true => binary_expr(step, Operator::IsDistinctFrom, lit(true)),
        false => binary_expr(step, Operator::IsNotDistinctFrom, lit(settling)),
    };
    let branches = steps.into_iter().map(|step| (Box::new(settles(step)), Box::new(lit(settling))));
    Ok(Expr::Case(Case::new(None, branches.collect(), whole.or(last).map(Box::new))))
}

pub(crate) fn with_guards(plan: LogicalPlan) -> Result<LogicalPlan> {
    Ok(plan.transform_up(guard_node)?.data)
}

pub(super) fn guard_node(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    match node {
        // Two nodes, so that the safe conditions can still prune files.
        LogicalPlan::Filter(filter) if can_fail(&filter.predicate) => {
            let (risky, safe) = split_conjunction_owned(filter.predicate).into_iter().partition(can_fail);
            let input = filtered(std::sync::Arc::unwrap_or_clone(filter.input), safe)?;
            filtered(input, vec![guarded(joined(risky, Operator::And), true)?]).map(Transformed::yes)
        }
        // A register's scan takes its conditions one after another.
        LogicalPlan::TableScan(mut scan) => {
            scan.filters.sort_by_cached_key(can_fail);
            scan.filters = scan.filters.into_iter().map(|filter| guarded(filter, true)).collect::<Result<_>>()?;
            Ok(Transformed::yes(LogicalPlan::TableScan(scan)))
        }
        LogicalPlan::Join(mut join) => {
            join.filter = join.filter.map(|filter| guarded(filter, true)).transpose()?;
            Ok(Transformed::yes(LogicalPlan::Join(join)))
        }
        node => {
            let names = NamePreserver::new(&node);
            node.map_expressions(|expr| {
                match expr.exists(|part| {
                    Ok(matches!(part, Expr::BinaryExpr(BinaryExpr { op: Operator::And | Operator::Or, .. })))
                })? {
                    true => Ok(Transformed::yes(names.save(&expr).restore(guarded(expr, false)?))),
                    false => Ok(Transformed::no(expr)),
                }
            })
        }
    }
}
