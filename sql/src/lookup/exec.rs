//! Runs a lookup join, a batch of left rows at a time.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{cast, filter_record_batch, not, nullif, prep_null_mask_filter};
use arrow::datatypes::{Fields, Int64Type, Schema, SchemaRef, TimestampMicrosecondType};
use asofdb_catalog::{CommitId, Error, Timestamp};
use async_trait::async_trait;
use datafusion::common::cast::as_boolean_array;
use datafusion::common::{Statistics, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{LogicalPlan, UserDefinedLogicalNode};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::metrics::{BaselineMetrics, Count, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::TryStreamExt;

use super::node::{LookupJoin, Target};
use crate::point::before_first_commit;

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
        let target = join.target.clone();
        target.source.history.reach(target.source.latest).await?;

        // The left columns come first, so an expression over the join also fits a left batch.
        let exprs = join
            .exprs
            .iter()
            .map(|expr| planner.create_physical_expr(&expr.clone().unalias_nested().data, &join.schema, state));
        let mut keys = exprs.collect::<Result<Vec<_>>>()?;
        let mut rest = keys.split_off(target.source.key().count()).into_iter();
        let Some(point) = rest.next() else { return internal_err!("A lookup join has no point") };

        let (mut fields, mut columns) = (left.schema().fields().to_vec(), Vec::new());
        for field in join.right.schema().fields() {
            let Some(column) = target.column_names.iter().position(|name| name == field.name()) else {
                return internal_err!("A lookup join has no column {}", field.name());
            };
            columns.push(column);
            fields.push(Arc::new(field.as_ref().clone().with_nullable(field.is_nullable() || target.keeps_unmatched)));
        }
        let schema = Arc::new(Schema::new(fields));
        let lookup = Lookup { target, keys, point, condition: rest.next(), columns, schema };
        Ok(Some(Arc::new(LookupJoinExec::new(Arc::new(lookup), left.clone()))))
    }
}

#[derive(Debug)]
struct Lookup {
    target: Arc<Target>,
    keys: Vec<Arc<dyn PhysicalExpr>>,
    point: Arc<dyn PhysicalExpr>,
    /// Applies after the version is chosen.
    condition: Option<Arc<dyn PhysicalExpr>>,
    /// The table's columns to fetch.
    columns: Vec<usize>,
    schema: SchemaRef,
}

impl Lookup {
    /// The commit to read for each row. Commit 0 finds nothing.
    async fn commits(&self, left: &RecordBatch) -> Result<Vec<CommitId>> {
        let source = &self.target.source;
        let points = self.point.evaluate(left)?.into_array(left.num_rows())?;
        let commits = if source.clause.is_version {
            let commits: Vec<CommitId> =
                points.as_primitive::<Int64Type>().iter().map(|commit| CommitId(commit.unwrap_or(0))).collect();
            if let Some(commit) = commits.iter().find(|commit| commit.0 < 0) {
                return Err(before_first_commit(&source.store, &format!("The lookup's commit {commit}")).await.into());
            }
            commits
        } else {
            let times = points.as_primitive::<TimestampMicrosecondType>();
            let mut commits = source.store.commits_at(times.values()).await?;
            for (commit, time) in commits.iter_mut().zip(times) {
                match time {
                    Some(time) if commit.0 == 0 => {
                        return Err(before_first_commit(
                            &source.store,
                            &format!("The lookup's time {}", Timestamp(time)),
                        )
                        .await
                        .into());
                    }
                    Some(_) => {}
                    None => *commit = CommitId(0),
                }
            }
            commits
        };
        Ok(commits.into_iter().map(|commit| commit.min(source.latest)).collect())
    }

    /// It may read files, and so blocks.
    fn join(&self, left: &RecordBatch, commits: &[CommitId], blocks_read: &Count) -> Result<RecordBatch> {
        let source = &self.target.source;
        let keys = self.keys.iter().zip(source.key()).map(|(key, column)| {
            // A value that does not fit the key's type turns into NULL, and finds nothing.
            let values =
                cast(&key.evaluate(left)?.into_array(left.num_rows())?, source.schema.field(column).data_type())?;
            Ok(cast(&values, &source.history.table().columns[column].kind.arrow())?)
        });
        let found = source.history.lookup(&keys.collect::<Result<Vec<_>>>()?, commits, &self.columns)?;
        blocks_read.add(found.blocks_read);

        let right_fields = &self.schema.fields()[left.num_columns()..];
        let right = found.columns.iter().zip(right_fields).map(|(values, field)| cast(values, field.data_type()));
        let mut right = right.collect::<Result<Vec<_>, _>>()?;
        let nullable = self.schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        let nullable = Arc::new(Schema::new(nullable.collect::<Fields>()));
        let joined = batch(&nullable, [left.columns(), &right].concat(), left.num_rows())?;

        let mut matched = found.matched;
        if let Some(condition) = &self.condition {
            let holds = condition.evaluate_selection(&joined, &matched)?.into_array(left.num_rows())?;
            let holds = as_boolean_array(&holds)?;
            let holds = if holds.null_count() > 0 { prep_null_mask_filter(holds) } else { holds.clone() };
            matched = BooleanArray::new(matched.values() & holds.values(), None);
            if self.target.keeps_unmatched {
                let failed = not(&matched)?;
                right = right.iter().map(|values| nullif(values, &failed)).collect::<Result<_, _>>()?;
            }
        }
        if self.target.keeps_unmatched {
            return batch(&self.schema, [left.columns(), &right].concat(), left.num_rows());
        }
        let kept = filter_record_batch(&joined, &matched)?;
        batch(&self.schema, kept.columns().to_vec(), kept.num_rows())
    }
}

fn batch(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        columns,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )?)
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
            EquivalenceProperties::new(lookup.schema.clone()),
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
        let blocks_read = MetricBuilder::new(&self.metrics).counter("blocks_read", partition);
        let batches = self.left.execute(partition, context)?.and_then(move |left| {
            let (lookup, baseline, blocks_read) = (lookup.clone(), baseline.clone(), blocks_read.clone());
            keys_asked.add(left.num_rows());
            async move {
                let commits = lookup.commits(&left).await?;
                let joined = tokio::task::spawn_blocking(move || {
                    let _timer = baseline.elapsed_compute().timer();
                    lookup
                        .join(&left, &commits, &blocks_read)
                        .inspect(|joined| baseline.record_output(joined.num_rows()))
                });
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
