//! Runs a part of a plan on workers. If that fails before it has given a row, the server runs it itself.

use super::Plan;
use std::fmt;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, ErrorKind};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties, execute_stream,
};
use datafusion::prelude::SessionConfig;
use futures::{StreamExt, TryStreamExt, stream};

/// The plan node over a part that workers run. `EXPLAIN` shows it as `SpreadExec`.
#[derive(Clone, Debug)]
pub(crate) struct DistributedPartExec {
    pub stages: Plan,
    pub config: Arc<SessionConfig>,
    /// A plan that gives the same rows on this server, in case the workers fail.
    pub local: Plan,
}

impl DistributedPartExec {
    pub(crate) fn new(stages: Plan, config: SessionConfig, local: Plan) -> Self {
        let is_whole = local.output_partitioning().partition_count() == 1;
        Self {
            stages,
            config: Arc::new(config),
            local: if is_whole { local } else { Arc::new(CoalescePartitionsExec::new(local)) },
        }
    }
}

/// Reports a failure as a worker's, unless it is the query's own error, which stays as it is.
fn of_a_worker(error: DataFusionError) -> DataFusionError {
    use DataFusionError::{ArrowError, Execution, ResourcesExhausted};
    if matches!(error.find_root(), ArrowError(..) | Execution(_) | ResourcesExhausted(_)) {
        return error;
    }
    let message =
        format!("A worker failed, so the rows so far are not all: {}. Run the query again.", cause_of(&error));
    Error::new(ErrorKind::Unavailable, message).into()
}

impl DisplayAs for DistributedPartExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for DistributedPartExec {
    fn name(&self) -> &str {
        "SpreadExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.local.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.stages]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self { stages: children.pop().unwrap_or_else(|| self.stages.clone()), ..Self::clone(&self) }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let own = TaskContext::default()
            .with_session_config(SessionConfig::clone(&self.config))
            .with_runtime(context.runtime_env());
        let (mut remote, local) = (self.stages.execute(0, Arc::new(own))?, self.local.clone());
        let batches = stream::once(async move {
            match remote.try_next().await {
                Ok(first) => Ok(stream::iter(first.map(Ok)).chain(remote.map_err(of_a_worker)).boxed()),
                Err(error) => {
                    tracing::warn!("running a query here, as it failed on its workers");
                    // The cause is logged only at the debug level, since it may quote a value.
                    tracing::debug!("{}", cause_of(&error));
                    drop(remote);
                    execute_stream(local, context).map(StreamExt::boxed)
                }
            }
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten())))
    }
}

/// An error's message, without what gRPC and DataFusion wrap it in.
pub(crate) fn cause_of(error: &DataFusionError) -> String {
    match error.find_root() {
        DataFusionError::External(cause) if let Some(status) = cause.downcast_ref::<tonic::Status>() => {
            status.message().to_owned()
        }
        other => other.message().into_owned(),
    }
}
