//! No filter moves into shared rows, since another copy may need what it drops. But if each copy is read for only some
//! values of a column, as for this year and the last, the rows of other values need not be worked out.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::utils::{conjunction, disjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Filter, LogicalPlan, Operator};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::shared::Shared;

/// For the places of some columns, the constants of which each must be one.
type Wanted = BTreeMap<usize, Vec<Expr>>;

#[derive(Debug)]
pub(super) struct NarrowSharedRows;

fn wanted_by(filter: &Filter) -> Wanted {
    let wanted = |condition: &Expr| {
        let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return None };
        let place = filter.input.schema().maybe_index_of_column(left.try_as_col()?)?;
        right.as_literal().map(|_| (place, vec![(**right).clone()]))
    };
    split_conjunction(&filter.predicate).into_iter().filter_map(wanted).collect()
}

/// Keeps the columns that both limit.
fn widen(all: &mut Wanted, mut other: Wanted) {
    all.retain(|place, values| {
        let Some(mut more) = other.remove(place) else { return false };
        more.retain(|value| !values.contains(value));
        values.append(&mut more);
        true
    });
}

impl OptimizerRule for NarrowSharedRows {
    fn name(&self) -> &str {
        "narrow_shared_rows"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let mut all = HashMap::<u64, Wanted>::new();
        plan.apply_with_subqueries(|node| {
            for shared in node.inputs().into_iter().filter_map(Shared::of).filter(|shared| !shared.is_narrowed) {
                let wanted = if let LogicalPlan::Filter(filter) = node { wanted_by(filter) } else { Wanted::new() };
                widen(all.entry(shared.id).or_insert_with(|| wanted.clone()), wanted);
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        if all.values().all(Wanted::is_empty) {
            return Ok(Transformed::no(plan));
        }
        plan.transform_up_with_subqueries(|node| {
            let Some((shared, wanted)) = Shared::of(&node).and_then(|own| Some((own, all.get(&own.id)?))) else {
                return Ok(Transformed::no(node));
            };
            let is_wanted = |(place, values): (&usize, &Vec<Expr>)| {
                let column = Expr::Column(Column::from(shared.input.schema().qualified_field(*place)));
                disjunction(values.iter().map(|value| column.clone().eq(value.clone())))
            };
            let Some(condition) = conjunction(wanted.iter().filter_map(is_wanted)) else {
                return Ok(Transformed::no(node));
            };
            let input = LogicalPlan::Filter(Filter::try_new(condition, Arc::new(shared.input.clone()))?);
            Ok(Transformed::yes(Shared { id: shared.id, input, is_narrowed: true }.into_plan()))
        })
    }
}
