//! Rows that a query reads in several places, and that must be the same in each.
//!
//! A plan is a tree, so a CTE or a subquery's outer rows stand in it as copies. With `LIMIT`, `random()`, or floats added
//! up in any order, two copies could differ. Of those, and of a CTE that groups, only one runs, and all read what it gave.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::RecordBatch;
use asofdb_catalog::model::batch::batch_bytes;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchemaRef, Statistics, internal_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::disk_manager::RefCountedTempFile;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties, SpillManager,
    execute_stream,
};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

/// Shared rows beyond this size go to a file, to leave memory for the joins and sorts that read them.
const KEPT_BYTES_MAX: usize = 16 << 20;

/// A plan node whose rows are worked out once, however often the query reads them.
#[derive(Debug, PartialEq, Eq, PartialOrd, Hash)]
pub(crate) struct Shared {
    /// The same in all its copies.
    pub id: u64,
    pub(super) input: LogicalPlan,
    /// Its input has been limited to the rows that any copy is read for.
    pub(super) is_narrowed: bool,
}

impl Shared {
    pub(crate) fn over(input: LogicalPlan) -> LogicalPlan {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self { id: COUNT.fetch_add(1, Ordering::Relaxed), input, is_narrowed: false }.into_plan()
    }

    pub(super) fn into_plan(self) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(self) })
    }

    pub(crate) fn of(plan: &LogicalPlan) -> Option<&Self> {
        if let LogicalPlan::Extension(extension) = plan { extension.node.as_any().downcast_ref() } else { None }
    }

    /// Whether each run gives the same rows.
    pub(crate) fn is_repeatable(plan: &LogicalPlan) -> bool {
        let is_exact = |(call, field): (&Expr, &arrow::datatypes::FieldRef)| match call.clone().unalias() {
            Expr::AggregateFunction(call) if call.func.name() == "sum" => !field.data_type().is_floating(),
            Expr::AggregateFunction(call) => ["count", "min", "max", "bool_and", "bool_or"].contains(&call.func.name()),
            _ => false,
        };
        let is_own_repeatable = match plan {
            _ if Self::of(plan).is_some() => return true,
            LogicalPlan::Limit(_) | LogicalPlan::Window(_) => false,
            LogicalPlan::Aggregate(own) => {
                own.aggr_expr.iter().zip(&own.schema.fields()[own.group_expr.len()..]).all(is_exact)
            }
            _ => true,
        };
        let stop_at_volatile =
            |expr: &Expr| Ok(if expr.is_volatile() { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue });
        is_own_repeatable
            && matches!(plan.apply_expressions(stop_at_volatile), Ok(TreeNodeRecursion::Continue))
            && plan.inputs().into_iter().all(Self::is_repeatable)
    }
}

/// Removes each `Shared` node that has only one copy, so that the optimiser can work on what is below it.
pub(crate) fn without_single_shares(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut copies = HashMap::<u64, usize>::new();
    plan.apply(|node| {
        let count = Shared::of(node).map(|shared| copies.entry(shared.id).and_modify(|count| *count += 1).or_insert(1));
        // Only one copy runs, so the `Shared` nodes inside the other copies are not counted.
        Ok(if count.is_some_and(|count| *count > 1) { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
    })?;
    let unwrapped = plan.transform_up(|node| match Shared::of(&node) {
        Some(shared) if copies.get(&shared.id) == Some(&1) => Ok(Transformed::yes(shared.input.clone())),
        _ => Ok(Transformed::no(node)),
    });
    Ok(unwrapped?.data)
}

impl UserDefinedLogicalNodeCore for Shared {
    fn name(&self) -> &str {
        "Shared"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.input.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Shared")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        inputs.pop().map_or_else(
            || internal_err!("Shared rows have one input"),
            |input| Ok(Self { id: self.id, input, is_narrowed: self.is_narrowed }),
        )
    }

    /// Another copy may need any of the columns.
    fn necessary_children_exprs(&self, _: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![(0..self.input.schema().fields().len()).collect()])
    }
}

struct Kept {
    batches: Vec<RecordBatch>,
    later: Option<(SpillManager, RefCountedTempFile)>,
    _reservation: MemoryReservation,
}

/// The one run of a shared plan. Whichever copy polls it makes it progress.
type Run = futures::future::Shared<BoxFuture<'static, Result<Arc<Kept>, Arc<DataFusionError>>>>;

/// The run that all copies of one `Shared` node read. The first copy to execute starts it.
#[derive(Clone, Debug, Default)]
pub(super) struct SharedRun(Arc<Mutex<Option<Run>>>);

#[derive(Debug)]
pub(super) struct SharedExec {
    input: Arc<dyn ExecutionPlan>,
    run: SharedRun,
    properties: Arc<PlanProperties>,
}

impl SharedExec {
    pub(super) fn new(input: Arc<dyn ExecutionPlan>, run: SharedRun) -> Self {
        let (nothing, whole) = (EquivalenceProperties::new(input.schema()), Partitioning::UnknownPartitioning(1));
        let properties = Arc::new(PlanProperties::new(nothing, whole, EmissionType::Final, input.boundedness()));
        Self { input, run, properties }
    }
}

async fn keep(plan: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<Arc<Kept>> {
    let reservation = MemoryConsumer::new("Rows that are read twice").register(context.memory_pool());
    let spills =
        SpillManager::new(context.runtime_env(), SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0), plan.schema());
    let (mut rows, mut batches, mut file) = (execute_stream(plan, context)?, Vec::new(), None);
    while let Some(batch) = rows.try_next().await? {
        let bytes = batch_bytes(&batch);
        if file.is_none() && reservation.size() + bytes <= KEPT_BYTES_MAX && reservation.try_grow(bytes).is_ok() {
            batches.push(batch);
        } else {
            let open = file.take().map_or_else(|| spills.create_in_progress_file("rows that are read twice"), Ok)?;
            file.insert(open).append_batch(&batch)?;
        }
    }
    let later = file.map(|mut file| file.finish()).transpose()?.flatten().map(|file| (spills, file));
    Ok(Arc::new(Kept { batches, later, _reservation: reservation }))
}

impl DisplayAs for SharedExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for SharedExec {
    fn name(&self) -> &str {
        "SharedExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(children.pop().unwrap_or_else(|| self.input.clone()), self.run.clone())))
    }

    /// Called before each round of a recursive query. The rows are dropped only if they depend on the previous round.
    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        if self.input.exists(|node| Ok(node.name() == "WorkTableExec"))? {
            *self.run.0.lock() = None;
        }
        Ok(self)
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let start = || keep(self.input.clone(), context).map(|kept| kept.map_err(Arc::new)).boxed().shared();
        let batches = stream::once(self.run.0.lock().get_or_insert_with(start).clone()).map(|kept| {
            let kept = kept.map_err(DataFusionError::Shared)?;
            let later = kept
                .later
                .as_ref()
                .map(|(spills, file)| spills.read_spill_as_stream(file.clone(), None))
                .transpose()?;
            Ok::<_, DataFusionError>(stream::iter(kept.batches.clone()).map(Ok).chain(stream::iter(later).flatten()))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten())))
    }

    fn partition_statistics(&self, _: Option<usize>) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Arc::unwrap_or_clone(self.input.partition_statistics(None)?).to_inexact()))
    }
}
