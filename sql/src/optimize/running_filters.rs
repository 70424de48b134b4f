//! Hands scans what a join or a sort learns as it runs: the keys of a join's smaller side, and the value that a row must
//! beat to be among the first. They also get the conditions that stay above them, to prune by.
//!
//! DataFusion's own rule follows columns by name, and so takes one for another where both sides of a join have the name.
//! It also drops the NULL keys that `NOT IN`, `INTERSECT` and `EXCEPT` must see.

use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::scan::state::nodes::VisibleVersionsExec;
use datafusion::common::NullEquality;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::JoinType;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::{collect_columns, split_conjunction};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::filter_pushdown::{ChildFilterPushdownResult, ChildPushdownResult, FilterPushdownPhase};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::UnionExec;

use super::Plan;
use super::distributed_exec::DistributedPartExec;
use super::join_keys::{JoinKey, JoinKeysExec};
use super::opaque::OpaqueExec;

type Filter = Arc<dyn PhysicalExpr>;

/// The optimiser rule that hands scans the filters that are found while a query runs, such as a join's keys.
#[derive(Debug)]
pub(crate) struct RunningFilters;

impl PhysicalOptimizerRule for RunningFilters {
    fn name(&self) -> &str {
        "running_filters"
    }

    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let rewritten = plan.transform_down(|node| {
            let changed = if let Some(join) = node.downcast_ref::<HashJoinExec>() {
                of_join(join, config)?
            } else if let Some(sort) = node.downcast_ref::<SortExec>()
                && let Some(filter) =
                    sort.dynamic_filter_expr().filter(|filter| !is_volatile(&(filter.clone() as Filter)))
                && let Some(input) = hand_down(sort.input(), &(filter as Filter), config)?
            {
                Some(node.clone().with_new_children(vec![input])?)
            } else if let Some(filter) = node.downcast_ref::<FilterExec>() {
                let mut input = filter.input().clone();
                for condition in
                    split_conjunction(filter.predicate()).into_iter().filter(|condition| !is_volatile(condition))
                {
                    input = hand_down(&input, condition, config)?.unwrap_or(input);
                }
                (!Arc::ptr_eq(&input, filter.input()))
                    .then(|| node.clone().with_new_children(vec![input]))
                    .transpose()?
            } else if node.is::<RecursiveQueryExec>() || node.is::<DistributedPartExec>() {
                // A recursive plan runs many times, with other keys each time. Workers add filters to their own part.
                return Ok(Transformed::new(node, false, TreeNodeRecursion::Jump));
            } else {
                None
            };
            Ok(changed.map_or(Transformed::no(node), Transformed::yes))
        });
        Ok(rewritten?.data)
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Each key makes a filter of its own, since they may come from different tables.
fn of_join(join: &HashJoinExec, config: &ConfigOptions) -> Result<Option<Plan>> {
    let needs_nulls = join.null_aware || join.null_equality() == NullEquality::NullEqualsNull;
    let drops_unmatched = join.join_type().on_lr_is_preserved().1;
    let (mut right, mut keys) = (join.right().clone(), Vec::new());
    for (built, probed) in join.on().iter().filter(|_| drops_unmatched && !needs_nulls) {
        let kind = probed.data_type(&right.schema())?;
        let has_bounds = kind.is_integer()
            || kind.is_decimal()
            || kind.is_string()
            || matches!(kind, DataType::Date32 | DataType::Timestamp(..));
        let key = JoinKey::new(built.clone(), probed.clone());
        if has_bounds
            && built.data_type(&join.left().schema())? == kind
            && !is_volatile(built)
            && !is_volatile(probed)
            && let Some(filtered) = hand_down(&right, &(key.filter.clone() as Filter), config)?
        {
            right = filtered;
            keys.push(key);
        }
    }
    if keys.is_empty() {
        return Ok(None);
    }
    let left = Arc::new(JoinKeysExec::new(join.left().clone(), keys.into()));
    join.builder().with_new_children(vec![left, right])?.build_exec().map(Some)
}

/// The plan with `filter` in its scans, if it reaches any. The rows that fail it are of no use further up.
fn hand_down(plan: &Plan, filter: &Filter, config: &ConfigOptions) -> Result<Option<Plan>> {
    let mut inputs: Vec<Plan> = plan.children().into_iter().cloned().collect();
    if plan.fetch().is_some() {
        return Ok(None);
    } else if inputs.is_empty() {
        let offer = ChildFilterPushdownResult { filter: filter.clone(), child_results: Vec::new() };
        let offered = ChildPushdownResult { parent_filters: vec![offer], self_filters: Vec::new() };
        return Ok(plan.handle_child_pushdown_result(FilterPushdownPhase::Post, offered, config)?.updated_node);
    }
    let (columns, mut is_taken) = (collect_columns(filter), false);
    for (side, input) in inputs.iter_mut().enumerate() {
        if columns.is_empty() || columns.iter().any(|column| origin(plan, side, column.index()).is_none()) {
            continue;
        }
        let schema = input.schema();
        let moved = filter.clone().transform_down(|expr| {
            Ok(match expr.downcast_ref::<Column>().and_then(|column| origin(plan, side, column.index())) {
                Some(index) => Transformed::yes(Arc::new(Column::new(schema.field(index).name(), index)) as Filter),
                None => Transformed::no(expr),
            })
        })?;
        if let Some(filtered) = hand_down(input, &moved.data, config)? {
            (*input, is_taken) = (filtered, true);
        }
    }
    is_taken.then(|| plan.clone().with_new_children(inputs)).transpose()
}

/// The column of one input that a column of `plan` is a copy of, if dropping rows there only drops rows here.
fn origin(plan: &Plan, side: usize, index: usize) -> Option<usize> {
    let plain = |expr: &Filter| expr.downcast_ref::<Column>().map(Column::index);
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        plain(&projection.expr().get(index)?.expr)
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        filter.projection().as_ref().map_or(Some(index), |kept| kept.get(index).copied())
    } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
        let is_plain = aggregate.group_expr().is_single() && aggregate.limit_options().is_none();
        plain(&aggregate.group_expr().expr().get(index).filter(|_| is_plain)?.0)
    } else if let Some(join) = plan.downcast_ref::<HashJoinExec>().filter(|join| !join.null_aware) {
        let index = join.projection.as_ref().map_or(Some(index), |kept| kept.get(index).copied())?;
        let [left, right] = [join.left(), join.right()].map(|input| input.schema().fields().len());
        match (side, join.join_type()) {
            (0, JoinType::Inner | JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark) => {
                (index < left).then_some(index)
            }
            (1, JoinType::Inner | JoinType::Right) => index.checked_sub(left),
            (1, JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark) => (index < right).then_some(index),
            _ => None,
        }
    } else {
        let only_moves_rows =
            plan.is::<RepartitionExec>() || plan.is::<CoalescePartitionsExec>() || plan.is::<CooperativeExec>();
        (only_moves_rows || plan.is::<UnionExec>() || plan.is::<OpaqueExec>() || plan.is::<VisibleVersionsExec>())
            .then_some(index)
    }
}
