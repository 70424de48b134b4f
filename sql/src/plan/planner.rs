//! DataFusion, set up for one time zone. It has no catalog: the binder supplies every table.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use asofdb_catalog::{KeepChangesInOrder, Limits, Result, Store};
use async_trait::async_trait;
use datafusion::common::DFSchema;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::runtime_env::RuntimeEnv;

use datafusion::execution::{
    FunctionRegistry, SendableRecordBatchStream, SessionState, SessionStateBuilder, SessionStateDefaults, TaskContext,
};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::optimizer::{Optimizer, OptimizerRule};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::filter_pushdown::FilterPushdown;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};

use super::barrier::{BarrierPlanner, PassHarmlessFilters};
use super::casts::conversions;
use super::coercion::{Operators, recoerced_functions};
use super::join_order::{EqualityKeys, order_joins};
use super::overflow::checked_operators;
use super::rewrite::{self, Rewrite};
use super::runaway::{bounded_functions, make_stoppable};
use super::running_filters::RunningFilters;
use super::sum::checked_sum;
use crate::jobs::Job;
use crate::lookup::{LookupPlanner, PushFilterBelowLookup, look_up_keys};
use crate::spread::{Spread, Workers};

/// Smaller files are not split among cores.
const SPLIT_FILE_BYTES_MIN: usize = 512 << 10;
/// Held back by each sort, to merge what it spills. The default would fill a small `--memory`.
const SORT_MERGE_RESERVE_BYTES: usize = 2 << 20;

/// Up to this many rows, divided by the cores, one core builds a join's table for all. That spares dealing out the other side.
const SHARED_BUILD_ROWS_MAX: usize = 256 << 20;

pub(crate) struct Planner {
    pub zone: String,
    pub state: SessionState,
    /// The same, but for giving large scans to workers.
    spreading: Option<SessionState>,
}

/// Our settings and functions, on top of what `builder` has.
fn session(mut builder: SessionStateBuilder, zone: &str, limits: &Limits) -> Result<SessionState> {
    let options = builder.config().get_or_insert_default().options_mut();
    options.catalog.create_default_catalog_and_schema = false;
    options.execution.time_zone = Some(zone.to_owned());
    options.execution.sort_spill_reservation_bytes = SORT_MERGE_RESERVE_BYTES;
    options.sql_parser.parse_float_as_decimal = true;
    // A view's ORDER BY should show.
    options.sql_parser.enable_subquery_sort_elimination = false;
    // The sides of each join have been chosen already.
    options.optimizer.join_reordering = false;
    options.optimizer.hash_join_single_partition_threshold_rows =
        SHARED_BUILD_ROWS_MAX / options.execution.target_partitions;
    options.optimizer.hash_join_single_partition_threshold = usize::MAX;
    // It would put a projection into the table's side of a lookup join, which is never run.
    options.optimizer.enable_leaf_expression_pushdown = false;
    options.optimizer.repartition_file_min_size = SPLIT_FILE_BYTES_MIN;
    let mut state = builder.build();
    let zoned = state
        .scalar_functions()
        .values()
        .filter_map(|function| function.inner().with_updated_config(state.config_options()));
    let functions =
        zoned.map(Arc::new).chain(recoerced_functions()).chain(bounded_functions(&state, limits.generated_bytes_max));
    for function in functions.collect::<Vec<_>>() {
        state.register_udf(function)?;
    }
    state.register_udaf(Arc::new(checked_sum()))?;
    let options = state.config_options().clone();
    state.execution_props_mut().config_options = Some(options);
    Ok(state)
}

/// It also has the functions that only a plan can name, and no query.
pub(crate) fn worker_session(builder: SessionStateBuilder, zone: &str, limits: &Limits) -> Result<SessionState> {
    let mut state = session(builder, zone, limits)?;
    for function in checked_operators().into_iter().chain(conversions()) {
        state.register_udf(Arc::new(function))?;
    }
    Ok(state)
}

impl Planner {
    pub(crate) fn new(store: &Arc<Store>, zone: &str, workers: Option<&Workers>) -> Result<Self> {
        let state = |spread: Option<Spread>| {
            let builder = SessionStateBuilder::new()
                .with_runtime_env(store.runtime().clone())
                .with_default_features()
                .with_expr_planners(
                    [vec![Arc::new(Operators) as _], SessionStateDefaults::default_expr_planners()].concat(),
                )
                .with_analyzer_rules(rewrite::analyzer_rules())
                .with_optimizer_rules(optimizer_rules())
                .with_physical_optimizer_rules(physical_rules(spread))
                .with_query_planner(Arc::new(WithLookups(store.clone())));
            session(builder, zone, store.limits())
        };
        let spreading = workers.map(|workers| state(Some(Spread::new(workers, store, zone)?))).transpose()?;
        Ok(Self { zone: zone.to_owned(), state: state(None)?, spreading })
    }

    /// Settles the types, without optimising.
    pub(crate) fn analyze(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        Ok(self.state.analyzer().execute_and_check(plan, self.state.config_options(), |_, _| {})?)
    }

    /// Starts a plan that `state` has optimised.
    pub(crate) async fn run(&self, plan: &LogicalPlan, job: &Arc<Job>) -> Result<SendableRecordBatchStream> {
        let state = self.spreading.as_ref().filter(|_| job.may_be_spread()).unwrap_or(&self.state);
        let physical = state.query_planner().create_physical_plan(plan, state).await?;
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

    pub(crate) fn simplify(&self, expr: Expr, schema: &DFSchema) -> Result<Expr> {
        let context = SimplifyContext::builder()
            .with_schema(Arc::new(schema.clone()))
            .with_config_options(self.state.config_options().clone());
        let simplifier = ExprSimplifier::new(context.build());
        let coerced = simplifier.coerce(Rewrite::BeforeCoercion.expr(expr, schema, &self.zone)?.data, schema)?;
        Ok(simplifier.simplify(Rewrite::AfterCoercion.expr(coerced, schema, &self.zone)?.data)?)
    }

    /// Evaluates an expression for each row of `batch`, without making a plan.
    pub(crate) fn evaluate(&self, expr: Expr, batch: &RecordBatch) -> Result<ArrayRef> {
        match expr {
            Expr::Literal(value, _) => Ok(value.to_array_of_size(batch.num_rows())?),
            Expr::Column(column) => Ok(batch.column(batch.schema_ref().index_of(&column.name)?).clone()),
            expr => {
                let schema = DFSchema::try_from(batch.schema())?;
                let physical =
                    create_physical_expr(&self.simplify(expr, &schema)?, &schema, self.state.execution_props())?;
                Ok(physical.evaluate(batch)?.into_array(batch.num_rows())?)
            }
        }
    }
}

fn optimizer_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    let mut rules = Optimizer::new().rules;
    rules.iter_mut().filter(|rule| rule.name() == EqualityKeys.name()).for_each(|rule| *rule = Arc::new(EqualityKeys));
    // Straight after, since later rules put a projection between a filter and its lookup.
    let after = rules.iter().position(|rule| rule.name() == "push_down_filter").map_or(0, |index| index + 1);
    rules.splice(after..after, [Arc::new(PassHarmlessFilters) as _, Arc::new(PushFilterBelowLookup) as _]);
    rules
}

fn physical_rules(spread: Option<Spread>) -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let mut rules = PhysicalOptimizer::new().rules;
    let replaced = [FilterPushdown::new(), FilterPushdown::new_post_optimization()];
    rules.retain(|rule| replaced.iter().all(|other| other.name() != rule.name()));
    rules.push(Arc::new(KeepChangesInOrder));
    rules.extend(spread.map(|spread| Arc::new(spread) as _));
    rules.push(Arc::new(RunningFilters));
    rules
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
        let planner =
            DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(LookupPlanner), Arc::new(BarrierPlanner)]);
        planner.create_physical_plan(&order_joins(look_up_keys(plan.clone(), &self.0)?, state)?, state).await
    }
}
