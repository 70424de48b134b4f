//! Two of DataFusion's physical rules, less the cases that they get wrong.

use datafusion::common::JoinType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::aggregate_statistics::AggregateStatistics;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::projection::{
    ProjectionExec, physical_to_column_exprs, remove_unnecessary_projections, try_embed_projection,
};

use super::Plan;

/// Moves projections into the nodes below them.
///
/// DataFusion's rule works out a value below the filter or the part of a join's condition that guards it. It also takes
/// the columns of every join to be those of its left side and then its right, and so mixes up those of a semi join.
#[derive(Debug)]
pub(super) struct MoveProjectionsDown;

fn gives_both_sides(kind: &JoinType) -> bool {
    matches!(kind, JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full)
}

fn moved_down(plan: Plan) -> Result<Transformed<Plan>> {
    let Some(projection) = plan.downcast_ref::<ProjectionExec>() else { return Ok(Transformed::no(plan)) };
    let (input, computes) = (projection.input(), physical_to_column_exprs(projection.expr()).is_none());
    let narrowed = if let Some(filter) = input.downcast_ref::<FilterExec>().filter(|_| computes) {
        try_embed_projection(projection, filter)?
    } else if let Some(join) = input.downcast_ref::<HashJoinExec>()
        && !(gives_both_sides(join.join_type()) || join.contains_projection())
    {
        try_embed_projection(projection, join)?
    } else if let Some(join) = input.downcast_ref::<NestedLoopJoinExec>()
        && !(gives_both_sides(join.join_type()) || join.contains_projection())
    {
        try_embed_projection(projection, join)?
    } else {
        return remove_unnecessary_projections(plan);
    };
    Ok(narrowed.map_or(Transformed::no(plan), Transformed::yes))
}

impl PhysicalOptimizerRule for MoveProjectionsDown {
    fn name(&self) -> &str {
        "move_projections_down"
    }

    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        Ok(plan.transform_down(moved_down)?.data)
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Answers `count`, `min` and `max` from what is known of the files.
///
/// For an aggregate with a `FILTER`, DataFusion's rule gives the answer of any other aggregate that it finds below.
#[derive(Debug)]
pub(super) struct AnswerFromStatistics;

impl PhysicalOptimizerRule for AnswerFromStatistics {
    fn name(&self) -> &str {
        "answer_from_statistics"
    }

    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let has_filter = |aggregate: &AggregateExec| aggregate.filter_expr().iter().any(Option::is_some);
        match plan.exists(|node: &Plan| Ok(node.downcast_ref().is_some_and(has_filter)))? {
            true => Ok(plan),
            false => AggregateStatistics::new().optimize(plan, config),
        }
    }

    /// Off, since the rule replaces an aggregate that may be NULL with a constant that cannot be, which changes the schema.
    fn schema_check(&self) -> bool {
        false
    }
}
