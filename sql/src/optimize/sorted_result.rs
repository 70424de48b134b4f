//! Keeps a sorted result in one stream.
//!
//! DataFusion asks for the order only at the sort. Above that, it deals the batches out to all cores for a projection, and they
//! then arrive in any order.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::output_requirements::OutputRequirementExec;
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::repartition::RepartitionExec;

use super::Plan;

/// It must directly follow `EnforceDistribution`, while a node still marks the sort that the result's order comes from.
#[derive(Debug)]
pub(super) struct KeepResultSorted;

/// `None` if the mark is not below `plan`.
fn in_one_stream(plan: &Plan) -> Result<Option<Plan>> {
    if plan.downcast_ref::<OutputRequirementExec>().is_some() {
        return Ok(Some(plan.clone()));
    }
    let [child] = plan.children()[..] else { return Ok(None) };
    let Some(child) = in_one_stream(child)? else { return Ok(None) };
    match plan.downcast_ref::<RepartitionExec>().map(RepartitionExec::partitioning) {
        Some(Partitioning::RoundRobinBatch(_)) => Ok(Some(child)),
        _ => Arc::clone(plan).with_new_children(vec![child]).map(Some),
    }
}

impl PhysicalOptimizerRule for KeepResultSorted {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        Ok(in_one_stream(&plan)?.unwrap_or(plan))
    }

    fn name(&self) -> &str {
        "KeepResultSorted"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
