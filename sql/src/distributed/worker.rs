//! A worker: it runs the stages that a server sends, and keeps nothing but copies of files.

use std::fmt;
use std::sync::Arc;

use asofdb_catalog::model::column::UTC;
use asofdb_catalog::scan::register::share::WorkerFiles;
use asofdb_meter::Account;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_distributed::{
    BroadcastExec, DistributedExt, Worker, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse, WorkerQueryContext,
};
use futures::{StreamExt, stream};

use super::codec::Codec;
use super::peers::Peers;
use super::{VERSION, ZONE_HEADER};
use crate::optimize::Plan;
use crate::optimize::planner::worker_session;
use crate::optimize::running_filters::RunningFilters;
use crate::session::metering::{follow_tasks, step};

pub fn worker(files: Arc<WorkerFiles>, peers: Peers) -> Worker {
    follow_tasks();
    let runtime = files.runtime.clone();
    let session = move |WorkerQueryContext { builder, headers }| {
        let builder = builder
            .with_distributed_channel_resolver(peers.clone())
            .with_distributed_user_codec(Codec(Some(files.clone())))
            .with_distributed_worker_plan_rewrite_handler(prepare);
        let zone = headers.get(ZONE_HEADER).and_then(|zone| zone.to_str().ok()).unwrap_or(UTC);
        std::future::ready(worker_session(builder, zone).map_err(Into::into))
    };
    Worker::from_session_builder(session).with_runtime_env(runtime).with_version(VERSION)
}

fn prepare(
    WorkerPlanRewriteEvent { mut plan, session_config }: WorkerPlanRewriteEvent,
) -> Result<WorkerPlanRewriteEventResponse> {
    // A `ChildrenIsolatorUnionExec` knows which of its inputs this worker runs, so a plan with one is left as it came.
    if !plan.exists(|node| Ok(node.name() == "ChildrenIsolatorUnionExec"))? {
        plan = RunningFilters.optimize(plan, session_config.options())?;
    }
    // `datafusion-distributed` replaces a repartition or a broadcast at the top, so the panic guard goes below it.
    let is_replaced = plan.is::<RepartitionExec>() || plan.is::<BroadcastExec>();
    let guarded = |plan: &Plan| Arc::new(CatchPanicExec(plan.clone())) as Plan;
    let plan = if is_replaced {
        plan.clone().with_new_children(plan.children().into_iter().map(guarded).collect())?
    } else {
        guarded(&plan)
    };
    Ok(WorkerPlanRewriteEventResponse::new(plan))
}

/// Runs a plan under an account, and turns a panic into an error. `datafusion-distributed` would take it for the end of the rows.
#[derive(Debug)]
struct CatchPanicExec(Plan);

impl DisplayAs for CatchPanicExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for CatchPanicExec {
    fn name(&self) -> &str {
        "CatchPanicExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.0]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self(children.pop().unwrap_or_else(|| self.0.clone()))))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let bytes_max =
            if let MemoryLimit::Finite(bytes) = context.memory_pool().memory_limit() { bytes } else { usize::MAX };
        let account = Account::new(bytes_max, None);
        let mut batches = account.run(|| self.0.execute(partition, context))?;
        let batches = stream::poll_fn(move |waker| {
            let next = || batches.poll_next_unpin(waker).map(|batch| Ok(batch.transpose()?));
            step(&account, next).map(|batch| batch.map_err(Into::into).transpose())
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
