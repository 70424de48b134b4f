//! Reads the rows of the keys that a query's filter names.

use std::fmt;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::filter;
use arrow::datatypes::SchemaRef;
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties};
use tokio::task::spawn_blocking;

use super::nodes::Plan;
use crate::disk::shared_file::BytesRead;
use crate::model::batch::relabel;
use crate::model::error::Error;
use crate::model::ids::CommitId;
use crate::state::history::History;
use crate::state::runs::lookup::Found;

#[derive(Clone, Debug)]
pub(crate) struct KeyReadExec {
    history: Arc<History>,
    at: CommitId,
    keys: Vec<ArrayRef>,
    columns: Vec<usize>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl KeyReadExec {
    pub(crate) fn new(
        history: Arc<History>,
        at: CommitId,
        keys: Vec<ArrayRef>,
        columns: Vec<usize>,
        schema: SchemaRef,
    ) -> Self {
        let (equivalences, one) = (EquivalenceProperties::new(schema), Partitioning::UnknownPartitioning(1));
        let properties = Arc::new(PlanProperties::new(equivalences, one, EmissionType::Final, Boundedness::Bounded));
        Self { history, at, keys, columns, properties, metrics: ExecutionPlanMetricsSet::new() }
    }

    fn key_count(&self) -> usize {
        self.keys.first().map_or(0, |keys| keys.len())
    }
}

impl DisplayAs for KeyReadExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "KeyReadExec: table={}, commit={}, keys={}", self.history.table().name, self.at, self.key_count())
    }
}

impl ExecutionPlan for KeyReadExec {
    fn name(&self) -> &str {
        "KeyReadExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (node, baseline) = (self.clone(), BaselineMetrics::new(&self.metrics, partition));
        let bytes_read = BytesRead::shown_in(&self.metrics, partition, self.history.file_bytes());
        let read = move || {
            let (_timer, commits) = (baseline.elapsed_compute().timer(), vec![node.at; node.key_count()]);
            let Found { columns, matched } = node.history.lookup(&node.keys, &commits, &node.columns, &bytes_read)?;
            let columns = columns.iter().map(|values| filter(values, &matched)).collect::<Result<Vec<_>, _>>()?;
            baseline.record_output(matched.true_count());
            relabel(&columns, &node.schema(), matched.true_count())
        };
        let batch =
            futures::stream::once(async { spawn_blocking(asofdb_meter::carry(read)).await.map_err(Error::from)? });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batch)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn partition_statistics(&self, _: Option<usize>) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(Precision::Inexact(self.key_count()))))
    }
}
