//! The plan nodes that run a state table's feeds and its merge for one query.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{Int64Type, SchemaRef};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
};
use futures::{TryStreamExt, stream};

use super::ValidScan;
use crate::model::batch::relabel;
use crate::model::error::{self, Error};
use crate::model::valid_time::on_axis;
use crate::scan::state::nodes::Plan;
use crate::state::history::valid::{ALWAYS, NEVER, TimedMerge};

/// What sorting holds at its peak, for each byte of its records.
const SORT_COPIES: usize = 3;

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> error::Result<T> + Send + 'static) -> error::Result<T> {
    tokio::task::spawn_blocking(asofdb_meter::carry(work)).await?
}

fn properties(schema: SchemaRef, input: &Plan, emission: EmissionType) -> Arc<PlanProperties> {
    let partitioning = Partitioning::UnknownPartitioning(input.output_partitioning().partition_count());
    Arc::new(PlanProperties::new(EquivalenceProperties::new(schema), partitioning, emission, Boundedness::Bounded))
}

/// Makes records of one feed's events.
#[derive(Clone, Debug)]
pub(super) struct FeedExec {
    scan: Arc<ValidScan>,
    feed: usize,
    /// Where the input has the feed's columns, any time, `_commit` and `_seq`.
    places: Vec<usize>,
    input: Plan,
    properties: Arc<PlanProperties>,
}

impl FeedExec {
    pub(super) fn new(scan: Arc<ValidScan>, feed: usize, places: Vec<usize>, input: Plan) -> Self {
        let properties = properties(scan.history.timed_schema(), &input, EmissionType::Incremental);
        Self { scan, feed, places, input, properties }
    }

    fn records(&self, events: &RecordBatch) -> error::Result<Vec<RecordBatch>> {
        let (scan, events) = (&self.scan, events.project(&self.places)?);
        let names = events.schema_ref().fields().iter().map(|field| field.name().as_str());
        let mut columns: Vec<(&str, ArrayRef)> = names.zip(events.columns().iter().cloned()).collect();
        let (time, mut made) = (scan.history.feeds()[self.feed].columns.len(), Vec::new());
        match scan.sources[self.feed].time {
            Some(_) => columns[time].1 = on_axis(&columns[time].1, &scan.axis, &scan.zone)?,
            None => columns.insert(time, ("", Arc::new(Int64Array::from_value(ALWAYS, events.num_rows())))),
        }
        scan.history.timed_records(self.feed, &RecordBatch::try_from_iter(columns)?, &mut made).map(|()| made)
    }
}

impl DisplayAs for FeedExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "FeedExec: feed={}", self.feed + 1)
    }
}

impl ExecutionPlan for FeedExec {
    fn name(&self) -> &str {
        "FeedExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children.pop().unwrap_or_else(|| self.input.clone());
        Ok(Arc::new(Self::new(self.scan.clone(), self.feed, self.places.clone(), input)))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let node = Arc::new(self.clone());
        let made = self.input.execute(partition, context)?.and_then(move |events| {
            let node = node.clone();
            async move { Ok(stream::iter(blocking(move || node.records(&events)).await?.into_iter().map(Result::Ok))) }
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), made.try_flatten())))
    }
}

/// Merges the records of each key in the order of their times.
#[derive(Clone, Debug)]
pub(super) struct ValidMergeExec {
    scan: Arc<ValidScan>,
    wanted: Vec<usize>,
    input: Plan,
    properties: Arc<PlanProperties>,
}

impl ValidMergeExec {
    pub(super) fn new(scan: Arc<ValidScan>, wanted: Vec<usize>, input: Plan) -> Result<Self> {
        let properties = properties(Arc::new(scan.schema.project(&wanted)?), &input, EmissionType::Final);
        Ok(Self { scan, wanted, input, properties })
    }

    fn rows(&self, versions: &RecordBatch) -> error::Result<RecordBatch> {
        let column = |place: &usize| match versions.column(*place) {
            values if *place < self.scan.table().columns.len() => Ok(values.clone()),
            times => {
                let known = |time: i64| Some(time).filter(|time| ![ALWAYS, NEVER].contains(time));
                cast(&times.as_primitive::<Int64Type>().unary_opt::<_, Int64Type>(known), &self.scan.axis.kind.arrow())
            }
        };
        let columns = self.wanted.iter().map(column).collect::<Result<Vec<_>, _>>()?;
        Ok(relabel(&columns, &self.schema(), versions.num_rows())?)
    }
}

impl DisplayAs for ValidMergeExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let time = self.scan.time.as_ref().map_or("all".to_owned(), |own| own.time.to_string());
        write!(f, "ValidMergeExec: table={}, valid_as_of={time}", self.scan.table().name)
    }
}

impl ExecutionPlan for ValidMergeExec {
    fn name(&self) -> &str {
        "ValidMergeExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        let (table, key) = (self.scan.table(), self.scan.history.shape.options.key.iter());
        vec![Distribution::HashPartitioned(
            key.map(|place| Arc::new(Column::new(&table.columns[*place].name, *place)) as _).collect(),
        )]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children.pop().unwrap_or_else(|| self.input.clone());
        Ok(Arc::new(Self::new(self.scan.clone(), self.wanted.clone(), input)?))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let reservation =
            MemoryConsumer::new("Events by business time").with_can_spill(true).register(context.memory_pool());
        let (node, mut input) = (Arc::new(self.clone()), self.input.execute(partition, context)?);
        let gather = async move {
            let mut merge = TimedMerge::new(node.scan.history.clone(), node.scan.gives_versions);
            while let Some(records) = input.try_next().await? {
                if merge.add(records) || reservation.try_resize(merge.held_bytes * SORT_COPIES).is_err() {
                    merge = blocking(move || merge.spill().map(|()| merge)).await?;
                    reservation.free();
                }
            }
            let versions = blocking(move || merge.finish()).await?;
            Ok::<_, Error>(stream::try_unfold(
                (versions, node, reservation),
                async |(mut versions, node, reservation)| {
                    blocking(move || {
                        let rows = versions.next().map(|batch| node.rows(&batch?)).transpose()?;
                        Ok(rows.map(|rows| (rows, (versions, node, reservation))))
                    })
                    .await
                },
            ))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::once(gather).try_flatten().err_into())))
    }
}
