//! Aggregates over whole partitions, such as `sum(v) OVER ()`, in bounded memory.
//!
//! DataFusion holds all of such a window's input, and counts none of it. Here only the partition that is still open waits, and it
//! goes to disk when the query's memory is used up.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{concat, partition};
use arrow::datatypes::SchemaRef;
use asofdb_catalog::model::batch::relabel;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::disk_manager::RefCountedTempFile;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Accumulator, Expr, LogicalPlan};
use datafusion::physical_expr::window::{PlainAggregateWindowExpr, WindowExpr};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet, SpillMetrics};
use datafusion::physical_plan::spill::{SpillManager, get_record_batch_memory_size};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc::Sender;

use super::Plan;

fn aggregate(call: &Arc<dyn WindowExpr>) -> Option<&PlainAggregateWindowExpr> {
    let frame = call.get_window_frame();
    call.as_any().downcast_ref().filter(|_| frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded())
}

/// `physical` is the finished plan of `logical`.
pub(super) fn with_spilling_windows(physical: Plan, logical: &LogicalPlan) -> Result<Plan> {
    // A physical window does not show its `FILTER`, so a plan with one stays as it is.
    let has_filter = |expr: &Expr| Ok(matches!(expr, Expr::WindowFunction(call) if call.params.filter.is_some()));
    let mut is_filtered = false;
    logical.apply_with_subqueries(|node| {
        if let LogicalPlan::Window(window) = node {
            is_filtered |= window.window_expr.iter().any(|expr| expr.exists(has_filter).unwrap_or(true));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let replace = |node: Plan| match node.downcast_ref::<WindowAggExec>() {
        Some(window) if !is_filtered && window.window_expr().iter().all(|call| aggregate(call).is_some()) => {
            let (input, calls, properties) =
                (window.input().clone(), window.window_expr().to_vec(), window.properties().clone());
            Ok(Transformed::yes(
                Arc::new(WindowTotalsExec { input, calls, properties, metrics: Default::default() }) as Plan
            ))
        }
        _ => Ok(Transformed::no(node)),
    };
    Ok(physical.transform_up(replace)?.data)
}

/// Its input has the rows of each partition together.
#[derive(Clone, Debug)]
struct WindowTotalsExec {
    input: Plan,
    calls: Vec<Arc<dyn WindowExpr>>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl DisplayAs for WindowTotalsExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for WindowTotalsExec {
    fn name(&self) -> &str {
        "WindowTotalsExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self { input: children.pop().unwrap_or_else(|| self.input.clone()), ..Self::clone(&self) }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let mut output = RecordBatchReceiverStreamBuilder::new(self.schema(), 1);
        let totals = Totals {
            calls: self.calls.clone(),
            schema: self.schema(),
            output: output.tx(),
            memory: MemoryConsumer::new(self.name()).with_can_spill(true).register(context.memory_pool()),
            spills: SpillManager::new(
                context.runtime_env(),
                SpillMetrics::new(&self.metrics, partition),
                self.input.schema(),
            ),
            open: None,
        };
        output.spawn(totals.run(self.input.execute(partition, context)?));
        Ok(output.build())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

/// A partition whose end has not come yet.
struct Open {
    /// Its last row's values of `PARTITION BY`.
    key: Vec<ArrayRef>,
    accumulators: Vec<Box<dyn Accumulator>>,
    /// Its earlier rows, and then its later ones.
    spilled: Vec<RefCountedTempFile>,
    held: Vec<RecordBatch>,
}

struct Totals {
    calls: Vec<Arc<dyn WindowExpr>>,
    schema: SchemaRef,
    output: Sender<Result<RecordBatch>>,
    memory: MemoryReservation,
    spills: SpillManager,
    open: Option<Open>,
}

impl Totals {
    async fn run(mut self, mut input: SendableRecordBatchStream) -> Result<()> {
        while let Some(batch) = input.try_next().await? {
            if batch.num_rows() > 0 {
                self.take(batch).await?;
            }
        }
        self.close().await
    }

    async fn take(&mut self, batch: RecordBatch) -> Result<()> {
        let count = batch.num_rows();
        let keys = self.calls[0].partition_by().iter().map(|key| key.evaluate(&batch)?.into_array(count));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let key_at = |row| keys.iter().map(|values| values.slice(row, 1)).collect::<Vec<_>>();
        if let Some(open) = self.open.as_ref().filter(|_| !keys.is_empty()) {
            let pairs = open.key.iter().zip(key_at(0)).map(|(last, first)| concat(&[last, &first]));
            if partition(&pairs.collect::<Result<Vec<_>, _>>()?)?.len() > 1 {
                self.close().await?;
            }
        }
        let ranges = if keys.is_empty() { Vec::new() } else { partition(&keys)?.ranges() };
        let mut last_start = 0;
        if let [first, inner @ .., last] = &ranges[..] {
            self.add(batch.slice(0, first.end), key_at(0))?;
            self.close().await?;
            if !inner.is_empty() {
                let totals = self.calls.iter().map(|call| {
                    let each = inner.iter().map(|rows| call.evaluate(&batch.slice(rows.start, rows.len())));
                    let each = each.collect::<Result<Vec<_>>>()?;
                    Ok(concat(&each.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
                });
                let totals = totals.collect::<Result<_>>()?;
                send(&self.output, &self.schema, &batch.slice(first.end, last.start - first.end), totals).await?;
            }
            last_start = last.start;
        }
        self.add(batch.slice(last_start, count - last_start), key_at(count - 1))
    }

    fn add(&mut self, rows: RecordBatch, key: Vec<ArrayRef>) -> Result<()> {
        let open = match &mut self.open {
            Some(open) => open,
            None => {
                let each =
                    self.calls.iter().filter_map(aggregate).map(|call| call.get_aggregate_expr().create_accumulator());
                self.open.insert(Open {
                    key,
                    accumulators: each.collect::<Result<_>>()?,
                    spilled: Vec::new(),
                    held: Vec::new(),
                })
            }
        };
        for (accumulator, call) in open.accumulators.iter_mut().zip(&self.calls) {
            accumulator.update_batch(&call.evaluate_args(&rows)?)?;
        }
        let has_room = self.memory.try_grow(get_record_batch_memory_size(&rows)).is_ok();
        open.held.push(rows);
        if !has_room {
            open.spilled
                .extend(self.spills.spill_record_batch_and_finish(&std::mem::take(&mut open.held), "A window")?);
            self.memory.free();
        }
        Ok(())
    }

    /// Sends the open partition's rows, with its totals.
    async fn close(&mut self) -> Result<()> {
        let Some(Open { mut accumulators, spilled, held, .. }) = self.open.take() else { return Ok(()) };
        let totals: Vec<ScalarValue> =
            accumulators.iter_mut().map(|accumulator| accumulator.evaluate()).collect::<Result<_>>()?;
        let spills = self.spills.clone();
        let spilled = stream::iter(spilled).map(move |file| spills.read_spill_as_stream(file, None)).try_flatten();
        let mut batches = spilled.chain(stream::iter(held).map(Ok)).boxed();
        while let Some(rows) = batches.try_next().await? {
            let totals = totals.iter().map(|total| total.to_array_of_size(rows.num_rows())).collect::<Result<_>>()?;
            send(&self.output, &self.schema, &rows, totals).await?;
        }
        self.memory.free();
        Ok(())
    }
}

async fn send(
    output: &Sender<Result<RecordBatch>>,
    schema: &SchemaRef,
    rows: &RecordBatch,
    totals: Vec<ArrayRef>,
) -> Result<()> {
    // If nobody reads, this task is about to be stopped.
    let _ = output.send(Ok(relabel(&[rows.columns(), &totals].concat(), schema, rows.num_rows())?)).await;
    Ok(())
}
