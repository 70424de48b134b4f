//! DataFusion, set up for one time zone. It has no catalog: the binder supplies every table.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::scan::changes::KeepChangesInOrder;
use asofdb_catalog::store::Store;
use async_trait::async_trait;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{
    FunctionRegistry, SendableRecordBatchStream, SessionState, SessionStateBuilder, TaskContext,
};
use datafusion::logical_expr::{Expr, LogicalPlan, UserDefinedLogicalNode};
use datafusion::optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::eliminate_filter::EliminateFilter;
use datafusion::optimizer::eliminate_limit::EliminateLimit;
use datafusion::optimizer::eliminate_outer_join::EliminateOuterJoin;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::push_down_limit::PushDownLimit;
use datafusion::optimizer::{Optimizer, OptimizerRule};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::aggregate_statistics::AggregateStatistics;
use datafusion::physical_optimizer::enforce_distribution::EnforceDistribution;
use datafusion::physical_optimizer::filter_pushdown::FilterPushdown;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_optimizer::projection_pushdown::ProjectionPushdown;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::physical_planner::{DefaultPhysicalPlanner, ExtensionPlanner, PhysicalPlanner};
use parking_lot::Mutex;

use super::barrier::{Barrier, BarrierExec, PassHarmlessFilters};
use super::dense_ends::read_only_ends;
use super::guards::{guard_node, guarded, with_guards};
use super::join_order::{EqualityKeys, order_joins};
use super::key_join::look_up_keys;
use super::narrowed_rules::{AnswerFromStatistics, MoveProjectionsDown};
use super::opaque::{Opaque, OpaqueExec};
use super::runaway::make_stoppable;
use super::running_filters::RunningFilters;
use super::shared::{Shared, SharedExec, SharedRun};
use super::shared_filters::NarrowSharedRows;
use super::simplify::PushDownConditions;
use super::sorted_result::KeepResultSorted;
use super::window_totals::with_spilling_windows;
use crate::lookup::as_of::exec::AsOfPlanner;
use crate::lookup::exec::LookupPlanner;
use crate::lookup::node::PushFilterBelowLookup;
use crate::semantics::functions::Functions;
use crate::semantics::kernels;
use crate::semantics::sum::checked_sum;
use crate::session::jobs::Job;

/// Smaller files are not split among cores.
const SPLIT_FILE_BYTES_MIN: usize = 512 << 10;
/// Held back by each sort, to merge what it spills. The default would fill a small `--memory`.
const SORT_MERGE_RESERVE_BYTES: usize = 2 << 20;

/// Up to this many rows, divided by the cores, a join builds one hash table that all cores share. Then the other side need
/// not be repartitioned.
const SHARED_BUILD_ROWS_MAX: usize = 256 << 20;

type PhysicalRule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

/// Optimises and runs plans in one time zone.
pub(crate) struct Planner {
    pub zone: String,
    pub functions: Arc<Functions>,
    pub state: SessionState,
    /// Like `state`, but with the rule that gives large scans to workers.
    distributing: Option<SessionState>,
}

/// Our settings and functions, on top of what `builder` has.
fn session(mut builder: SessionStateBuilder, zone: &str) -> Result<SessionState> {
    let options = builder.config().get_or_insert_default().options_mut();
    options.catalog.create_default_catalog_and_schema = false;
    options.execution.time_zone = Some(zone.to_owned());
    options.execution.sort_spill_reservation_bytes = SORT_MERGE_RESERVE_BYTES;
    // That check compares whether columns can be NULL, which logical and physical plans work out differently.
    options.execution.skip_physical_aggregate_schema_check = true;
    // These four push a limit into groups and windows, and lose NULL groups and rows that `lag` or `lead` needs.
    options.optimizer.enable_distinct_aggregation_soft_limit = false;
    options.optimizer.enable_topk_aggregation = false;
    options.optimizer.enable_window_limits = false;
    options.optimizer.enable_topk_repartition = false;
    // The sides of each join have been chosen already.
    options.optimizer.join_reordering = false;
    options.optimizer.hash_join_single_partition_threshold_rows =
        SHARED_BUILD_ROWS_MAX / options.execution.target_partitions;
    options.optimizer.hash_join_single_partition_threshold = usize::MAX;
    options.optimizer.repartition_file_min_size = SPLIT_FILE_BYTES_MIN;
    let mut state = builder.build();
    let zoned = state
        .scalar_functions()
        .values()
        .filter_map(|function| function.inner().with_updated_config(state.config_options()));
    for function in zoned.map(Arc::new).collect::<Vec<_>>() {
        state.register_udf(function)?;
    }
    state.register_udaf(Arc::new(checked_sum()))?;
    let options = state.config_options().clone();
    state.execution_props_mut().config_options = Some(options);
    Ok(state)
}

/// The session of a worker. It also has the internal functions that a plan can name, though no query can.
pub(crate) fn worker_session(builder: SessionStateBuilder, zone: &str) -> Result<SessionState> {
    let mut state = session(builder, zone)?;
    for function in kernels() {
        state.register_udf(Arc::new(function))?;
    }
    Ok(state)
}

impl Planner {
    /// `distribute` is the rule that gives parts of a plan to workers, if there are any.
    pub(crate) fn new(store: &Arc<Store>, zone: &str, distribute: Option<PhysicalRule>) -> Result<Self> {
        let state = |distribute: Option<PhysicalRule>| {
            let builder = SessionStateBuilder::new()
                .with_runtime_env(store.runtime().clone())
                .with_default_features()
                // The translator has settled the types.
                .with_analyzer_rules(Vec::new())
                .with_optimizer_rules(optimizer_rules())
                .with_physical_optimizer_rules(physical_rules(distribute)?)
                .with_query_planner(Arc::new(WithLookups(store.clone())));
            session(builder, zone)
        };
        let distributing = distribute.map(|rule| state(Some(rule))).transpose()?;
        let state = state(None)?;
        let functions = Arc::new(Functions::new(&state, zone));
        Ok(Self { zone: zone.to_owned(), functions, state, distributing })
    }

    /// The rules that a materialized view can use. None moves a limit, or goes by what the tables hold.
    pub(crate) fn optimize_for_view(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let unfit = [PushDownLimit::new().name().to_owned(), CommonSubexprEliminate::new().name().to_owned()];
        let rules = optimizer_rules().into_iter().filter(|rule| unfit.iter().all(|name| name != rule.name()));
        let plan = Optimizer::with_rules(rules.collect()).optimize(plan, &self.state, |_, _| {})?;
        let guard = |node| match node {
            // A join's keys are picked from its condition first.
            LogicalPlan::Join(_) => Ok(Transformed::no(node)),
            node => guard_node(node),
        };
        Ok(plan.transform_up(guard)?.data)
    }

    /// Starts a plan that `state` has optimised.
    pub(crate) async fn run(&self, plan: &LogicalPlan, job: &Arc<Job>) -> Result<SendableRecordBatchStream> {
        self.start(self.distributing.as_ref().filter(|_| job.may_be_distributed()).unwrap_or(&self.state), plan, job)
            .await
    }

    /// Like `run`, for rows that go into a register. The rows of one stream, such as a series, are not spread over the
    /// cores, which would change their order.
    pub(crate) async fn run_in_order(&self, plan: &LogicalPlan, job: &Arc<Job>) -> Result<SendableRecordBatchStream> {
        let mut state = self.state.clone();
        state.config_mut().options_mut().optimizer.enable_round_robin_repartition = false;
        self.start(&state, plan, job).await
    }

    async fn start(
        &self,
        state: &SessionState,
        plan: &LogicalPlan,
        job: &Arc<Job>,
    ) -> Result<SendableRecordBatchStream> {
        let physical = state.query_planner().create_physical_plan(plan, state).await?;
        let physical = with_spilling_windows(physical, plan)?;
        let runtime = RuntimeEnv { memory_pool: job.memory.clone(), ..self.state.runtime_env().as_ref().clone() };
        // A plan holds its functions, so the task needs no list of them.
        let config = self.state.config().clone();
        let task = TaskContext::new(
            None,
            String::new(),
            config,
            [].into(),
            [].into(),
            [].into(),
            [].into(),
            Arc::new(runtime),
        );
        Ok(execute_stream(make_stoppable(physical, job)?, Arc::new(task))?)
    }

    /// Evaluates an expression for each row of `batch`, without making a plan.
    pub(crate) fn evaluate(&self, expr: Expr, batch: &RecordBatch) -> Result<ArrayRef> {
        match expr {
            Expr::Literal(value, _) => Ok(value.to_array_of_size(batch.num_rows())?),
            Expr::Column(column) => Ok(batch.column(batch.schema_ref().index_of(&column.name)?).clone()),
            expr => {
                let schema = DFSchema::try_from(batch.schema())?;
                let physical = create_physical_expr(&guarded(expr, false)?, &schema, self.state.execution_props())?;
                Ok(physical.evaluate(batch)?.into_array(batch.num_rows())?)
            }
        }
    }
}

/// The logical rules: ours, and only those of DataFusion's that a translated plan needs and that give right answers.
fn optimizer_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    vec![
        Arc::new(EqualityKeys),
        Arc::new(EliminateFilter::new()),
        Arc::new(EliminateCrossJoin::new()),
        Arc::new(EliminateLimit::new()),
        Arc::new(EliminateOuterJoin::new()),
        Arc::new(PushDownLimit::new()),
        Arc::new(PushDownConditions),
        // These three come straight after the push-down, since later rules put a projection between a filter and its lookup.
        Arc::new(PassHarmlessFilters),
        Arc::new(PushFilterBelowLookup),
        Arc::new(NarrowSharedRows),
        Arc::new(CommonSubexprEliminate::new()),
        Arc::new(OptimizeProjections::new()),
    ]
}

fn physical_rules(distribute: Option<PhysicalRule>) -> Result<Vec<PhysicalRule>> {
    let replacements: [(PhysicalRule, Option<PhysicalRule>); 4] = [
        (Arc::new(AggregateStatistics::new()), Some(Arc::new(AnswerFromStatistics))),
        (Arc::new(ProjectionPushdown::new()), Some(Arc::new(MoveProjectionsDown))),
        // `RunningFilters` does the work of these two.
        (Arc::new(FilterPushdown::new()), None),
        (Arc::new(FilterPushdown::new_post_optimization()), None),
    ];
    let mut rules = PhysicalOptimizer::new().rules;
    for (theirs, ours) in replacements {
        // If DataFusion renamed a rule, it would stay in the list unnoticed and give wrong answers.
        if rules.iter().all(|rule| rule.name() != theirs.name()) {
            return Err(Error::internal(format!("DataFusion has no rule {}.", theirs.name())));
        }
        let replaced = |rule: PhysicalRule| if rule.name() == theirs.name() { ours.clone() } else { Some(rule) };
        rules = rules.into_iter().filter_map(replaced).collect();
    }
    let spreading = rules.iter().position(|rule| rule.name() == EnforceDistribution::new().name());
    let spreading = spreading.ok_or_else(|| Error::internal("DataFusion has no rule EnforceDistribution."))?;
    rules.insert(spreading + 1, Arc::new(KeepResultSorted));
    rules.push(Arc::new(KeepChangesInOrder));
    rules.extend(distribute);
    rules.push(Arc::new(RunningFilters));
    Ok(rules)
}

struct WithLookups(Arc<Store>);

impl fmt::Debug for WithLookups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("WithLookups")
    }
}

#[async_trait]
impl QueryPlanner for WithLookups {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        state: &SessionState,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let planner = DefaultPhysicalPlanner::with_extension_planners(vec![
            Arc::new(LookupPlanner),
            Arc::new(AsOfPlanner),
            Arc::new(OwnNodes::default()),
        ]);
        let plan = with_guards(order_joins(look_up_keys(read_only_ends(plan.clone())?, &self.0)?, state)?)?;
        planner.create_physical_plan(&plan, state).await
    }
}

/// Plans those of our nodes that have one input, for one run of a query.
#[derive(Default)]
struct OwnNodes {
    runs: Mutex<HashMap<u64, SharedRun>>,
}

#[async_trait]
impl ExtensionPlanner for OwnNodes {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &SessionState,
    ) -> datafusion::error::Result<Option<Arc<dyn ExecutionPlan>>> {
        let ([input], node) = (inputs, node.as_any()) else { return Ok(None) };
        Ok(match node.downcast_ref::<Shared>() {
            Some(shared) => {
                Some(Arc::new(SharedExec::new(input.clone(), self.runs.lock().entry(shared.id).or_default().clone())))
            }
            None if node.is::<Opaque>() => Some(Arc::new(OpaqueExec::new(input.clone()))),
            None => node
                .downcast_ref()
                .map(|Barrier { view, .. }| Arc::new(BarrierExec { input: input.clone(), view: view.clone() }) as _),
        })
    }
}

#[cfg(test)]
mod tests {
    use datafusion::logical_expr::Volatility;

    use super::*;

    /// An upgrade of DataFusion then shows which stored queries would give other answers.
    #[test]
    fn every_function_that_a_stored_query_may_use_has_a_sample() {
        let samples =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/slt/samples.slt")).unwrap();
        let state = SessionStateBuilder::new().with_default_features().build();
        let scalars = state
            .scalar_functions()
            .values()
            .filter(|function| function.signature().volatility == Volatility::Immutable);
        let names = scalars
            .map(|function| function.name())
            .chain(state.aggregate_functions().values().map(|function| function.name()));
        let names = names.chain(state.window_functions().values().map(|function| function.name()));
        let missing: std::collections::BTreeSet<_> =
            names.filter(|name| !samples.contains(&format!("SELECT {name}("))).collect();
        assert!(missing.is_empty(), "{missing:?}");
    }
}
