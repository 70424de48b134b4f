//! Gives workers the largest parts of a plan that have a large scan, and nothing that only the server can run.
//!
//! Lookups, state tables and system tables stay, as they read what is in the server's memory.

use std::fmt;
use std::sync::Arc;

use asofdb_catalog::scan::register::exec::RegisterScanExec;
use asofdb_catalog::store::Store;
use async_trait::async_trait;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{exec_err, internal_datafusion_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_expr::AcrossPartitions;
use datafusion::physical_expr::expressions::UnKnownColumn;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse, DistributedExec, DistributedExt, DistributedLeafExec,
    RouteTasksEvent, RouteTasksEventResponse, ScaleUpLeafNodeEvent, ScaleUpLeafNodeEventResponse,
    SessionStateBuilderExt,
};
use futures::FutureExt;

use super::ZONE_HEADER;
use super::codec::{Codec, as_it_would_arrive};
use super::peers::Workers;
use crate::optimize::Plan;
use crate::optimize::distributed_exec::DistributedPartExec;
use crate::optimize::planner::worker_session;
use crate::optimize::running_filters::RunningFilters;

/// The number of workers limits it further.
const TASKS_MAX: usize = 1 << 16;
/// The nodes that `datafusion-distributed` is known to cut into stages correctly.
const PORTABLE: [&str; 15] = [
    "AggregateExec",
    "BarrierExec",
    "CoalescePartitionsExec",
    "CooperativeExec",
    "FilterExec",
    "GlobalLimitExec",
    "HashJoinExec",
    "OpaqueExec",
    "ProjectionExec",
    "RegisterScanExec",
    "RepartitionExec",
    "SortExec",
    "SortExec(TopK)",
    "SortPreservingMergeExec",
    "UnionExec",
];

/// The optimiser rule that gives parts of a plan to workers.
pub(crate) struct Distribute {
    workers: Workers,
    rows_min: usize,
    config: SessionConfig,
    runtime: Arc<RuntimeEnv>,
    /// A context like a worker's, in which to test that a plan would arrive as it was sent.
    trial: Arc<TaskContext>,
}

impl fmt::Debug for Distribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Distribute")
    }
}

fn partitions(plan: &Plan) -> usize {
    plan.output_partitioning().partition_count()
}

fn is_large(plan: &Plan, rows_min: usize) -> bool {
    partitions(plan) > 1 && plan.downcast_ref::<RegisterScanExec>().is_some_and(|scan| scan.rows_to_read() >= rows_min)
}

/// Whether workers can run `plan` without breaking what the nodes above assume of its partitions, such as their order.
fn can_be_cut_off(plan: &Plan) -> bool {
    let constants = plan.equivalence_properties().constants();
    let are_alike = constants.iter().all(|constant| matches!(constant.across_partitions, AcrossPartitions::Uniform(_)));
    !plan.is::<RepartitionExec>() && (partitions(plan) == 1 || (plan.output_ordering().is_none() && are_alike))
}

fn split_scan(event: ScaleUpLeafNodeEvent) -> Option<Result<ScaleUpLeafNodeEventResponse>> {
    let scan = event.plan.downcast_ref::<RegisterScanExec>().filter(|_| event.task_count > 1)?;
    let shares = (0..event.task_count).map(|task| Arc::new(scan.share(task, event.task_count)) as Plan);
    Some(
        DistributedLeafExec::try_new(event.plan.clone(), shares)
            .map(|leaf| ScaleUpLeafNodeEventResponse::new(Arc::new(leaf))),
    )
}

/// A planner that gives a ready plan, since `datafusion-distributed` cuts only what comes from a planner that it wraps.
#[derive(Debug)]
struct Given(Plan);

#[async_trait]
impl QueryPlanner for Given {
    async fn create_physical_plan(&self, _: &LogicalPlan, _: &SessionState) -> Result<Plan> {
        Ok(self.0.clone())
    }
}

impl Distribute {
    pub(crate) fn new(workers: &Workers, store: &Store, zone: &str) -> Result<Self> {
        let (rows_min, runtime, own) = (store.limits().spread_rows, store.runtime().clone(), workers.clone());
        // A scan with one partition may be under nodes that take it for all the rows. It gets no answer here, and so one task.
        let count_tasks = move |event: DesiredTaskCountEvent| {
            let count = if is_large(event.plan, rows_min) { TASKS_MAX } else { 1 };
            (event.plan.is::<RegisterScanExec>() && partitions(event.plan) > 1)
                .then(|| Ok(DesiredTaskCountEventResponse::desired(count)))
        };
        let route = move |event: RouteTasksEvent| {
            let urls: Vec<_> = own.live().into_iter().cycle().take(event.task_count).collect();
            Some(if urls.is_empty() { exec_err!("No worker answers") } else { Ok(RouteTasksEventResponse::new(urls)) })
        };
        let header = (
            http::HeaderName::from_static(ZONE_HEADER),
            zone.parse().map_err(|_| internal_datafusion_err!("{zone} is no header"))?,
        );
        let config = SessionConfig::new()
            .with_create_default_catalog_and_schema(false)
            .with_distributed_worker_resolver(workers.clone())
            .with_distributed_channel_resolver(workers.peers.clone())
            .with_distributed_user_codec(Codec(None))
            .with_distributed_desired_task_count_handler(count_tasks)
            .with_distributed_scale_up_leaf_node_handler(split_scan)
            .with_distributed_route_tasks_handler(route)
            // Metrics are matched to nodes by position, which fails since a worker adds nodes of its own.
            .with_distributed_metrics_collection(false)?
            .with_distributed_passthrough_headers([header].into_iter().collect())?;
        let like_a_worker = SessionStateBuilder::new().with_default_features().with_runtime_env(runtime.clone());
        let trial = worker_session(like_a_worker, zone)?.task_ctx();
        Ok(Self { workers: workers.clone(), rows_min, config, runtime, trial })
    }

    fn spread(&self, part: &Plan, options: &ConfigOptions) -> Result<Option<Plan>> {
        // Scans are wrapped since `datafusion-distributed` ends no stage right above a scan, and would then run a node that
        // needs all rows on each worker's share. Joins are wrapped so that they yield.
        let wrapped = as_it_would_arrive(part, &self.trial)?.transform_up(|node| {
            Ok(match node.is::<RegisterScanExec>() || node.is::<HashJoinExec>() {
                true => Transformed::yes(Arc::new(CooperativeExec::new(node)) as Plan),
                false => Transformed::no(node),
            })
        })?;
        let state = SessionStateBuilder::new()
            .with_config(self.config.clone().with_distributed_max_tasks_per_stage(self.workers.live().len().max(2))?)
            .with_runtime_env(self.runtime.clone())
            .with_query_planner(Arc::new(Given(wrapped.data)))
            .with_distributed_planner()
            .build();
        let stages = state
            .query_planner()
            .create_physical_plan(&LogicalPlanBuilder::empty(false).build()?, &state)
            .now_or_never();
        let Some(stages) =
            stages.transpose()?.filter(|stages| stages.is::<DistributedExec>() && partitions(stages) == 1)
        else {
            return Ok(None);
        };
        let whole = Arc::new(DistributedPartExec::new(
            stages,
            state.config().clone(),
            RunningFilters.optimize(part.clone(), options)?,
        ));
        let partitioning = match part.output_partitioning() {
            _ if partitions(part) == 1 => return Ok(Some(whole)),
            Partitioning::Hash(keys, count)
                if !keys.iter().any(|key| key.exists(|part| Ok(part.is::<UnKnownColumn>())).unwrap_or(true)) =>
            {
                Partitioning::Hash(keys.clone(), *count)
            }
            other => Partitioning::RoundRobinBatch(other.partition_count()),
        };
        Ok(Some(Arc::new(RepartitionExec::try_new(whole, partitioning)?)))
    }
}

impl PhysicalOptimizerRule for Distribute {
    fn name(&self) -> &str {
        "spread"
    }

    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        if self.workers.live().is_empty() {
            return Ok(plan);
        }
        let rewritten = plan.transform_down(|node| {
            if node.is::<RecursiveQueryExec>() || !node.exists(|below| Ok(is_large(below, self.rows_min)))? {
                return Ok(Transformed::new(node, false, TreeNodeRecursion::Jump));
            }
            if !can_be_cut_off(&node) || node.exists(|below| Ok(!PORTABLE.contains(&below.name())))? {
                return Ok(Transformed::no(node));
            }
            let spread =
                self.spread(&node, options).inspect_err(|why| tracing::debug!("{} stays here: {why}", node.name()));
            Ok(spread
                .ok()
                .flatten()
                .map_or(Transformed::no(node), |spread| Transformed::new(spread, true, TreeNodeRecursion::Jump)))
        });
        Ok(rewritten?.data)
    }

    fn schema_check(&self) -> bool {
        true
    }
}
