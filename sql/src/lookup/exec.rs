//! Runs a lookup join, a batch of left rows at a time.

use std::fmt;
use std::sync::Arc;

use arrow::compute::filter_record_batch;
use arrow::datatypes::Schema;
use asofdb_catalog::disk::shared_file::BytesRead;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::error::Error;
use async_trait::async_trait;
use datafusion::common::Statistics;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{LogicalPlan, UserDefinedLogicalNode};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::TryStreamExt;

use super::join::Lookup;
use super::node::LookupJoin;

/// Turns a `LookupJoin` into its plan node.
pub(crate) struct LookupPlanner;

#[async_trait]
impl ExtensionPlanner for LookupPlanner {
    async fn plan_extension(
        &self,
        planner: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        state: &SessionState,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let (Some(join), [left, _]) = (node.as_any().downcast_ref::<LookupJoin>(), inputs) else {
            return Ok(None);
        };
        join.target.source.state.reach(join.target.source.latest).await?;
        let exprs = join
            .exprs
            .iter()
            .map(|expr| planner.create_physical_expr(&expr.clone().unalias_nested().data, &join.schema, state));
        let lookup = Lookup::with_exprs(join, exprs.collect::<Result<_>>()?)?;
        Ok(Some(Arc::new(LookupJoinExec::new(Arc::new(lookup), left.clone()))))
    }
}

#[derive(Debug)]
struct LookupJoinExec {
    lookup: Arc<Lookup>,
    left: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl LookupJoinExec {
    fn new(lookup: Arc<Lookup>, left: Arc<dyn ExecutionPlan>) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(Schema::new(
                [&left.schema().fields()[..], &lookup.fields[..]].concat(),
            ))),
            Partitioning::UnknownPartitioning(left.output_partitioning().partition_count()),
            left.pipeline_behavior(),
            left.boundedness(),
        );
        Self { lookup, left, properties: Arc::new(properties), metrics: ExecutionPlanMetricsSet::new() }
    }
}

impl DisplayAs for LookupJoinExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let Lookup { target, keys, point, condition, .. } = self.lookup.as_ref();
        let keys: Vec<String> = keys.iter().map(ToString::to_string).collect();
        let join_type = if target.keeps_unmatched { "Left" } else { "Inner" };
        write!(
            f,
            "LookupJoinExec: table={:?}, join_type={join_type}, key=[{}], as_of={point}",
            target.source,
            keys.join(", ")
        )?;
        condition.iter().try_for_each(|condition| write!(f, ", filter={condition}"))
    }
}

impl ExecutionPlan for LookupJoinExec {
    fn name(&self) -> &str {
        "LookupJoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.left]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(self.lookup.clone(), children.pop().unwrap_or_else(|| self.left.clone()))))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let lookup = self.lookup.clone();
        let baseline = Arc::new(BaselineMetrics::new(&self.metrics, partition));
        let keys_asked = MetricBuilder::new(&self.metrics).counter("keys_asked", partition);
        let bytes_read = BytesRead::shown_in(&self.metrics, partition, lookup.target.source.state.file_bytes());
        let schema = self.schema();
        let batches = self.left.execute(partition, context)?.and_then(move |left| {
            let (lookup, baseline, bytes_read, schema) =
                (lookup.clone(), baseline.clone(), bytes_read.clone(), schema.clone());
            keys_asked.add(left.num_rows());
            async move {
                let commits = lookup.commits(&left).await?;
                let joined = tokio::task::spawn_blocking(asofdb_meter::carry(move || {
                    let _timer = baseline.elapsed_compute().timer();
                    let keys = lookup.keys_for_query(&left, &commits)?;
                    let joined = match lookup.extend(&left, (&keys, &commits), &bytes_read)? {
                        (all, Some(kept)) => filter_record_batch(&all, &kept)?,
                        (all, None) => all,
                    };
                    // Checked after the read. Retention moves the horizon before it removes versions, so this notices any
                    // that were missed.
                    lookup.check_kept(&commits)?;
                    baseline.record_output(joined.num_rows());
                    relabel(joined.columns(), &schema, joined.num_rows())
                }));
                joined.await.map_err(Error::from)?
            }
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        let rows = self.left.partition_statistics(partition)?.num_rows.to_inexact();
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }
}
