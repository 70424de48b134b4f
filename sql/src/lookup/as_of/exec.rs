//! Runs an as-of join. Each core holds the right rows of its keys in the order of their times, and searches them for each
//! left row, so the left side is neither held nor sorted.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array, make_comparator};
use arrow::buffer::NullBuffer;
use arrow::compute::{SortOptions, concat_batches, take, take_arrays};
use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use asofdb_catalog::model::batch::{batch_bytes, relabel};
use asofdb_catalog::model::error::Error;
use async_trait::async_trait;
use datafusion::common::Statistics;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{LogicalPlan, Operator, UserDefinedLogicalNode};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use futures::{StreamExt, TryStreamExt, stream};

use super::{AsOfJoin, Matching};

type Plan = Arc<dyn ExecutionPlan>;
type Exprs = Vec<Arc<dyn PhysicalExpr>>;

/// Turns an `AsOfJoin` into its plan node.
pub(crate) struct AsOfPlanner;

#[async_trait]
impl ExtensionPlanner for AsOfPlanner {
    async fn plan_extension(
        &self,
        planner: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Plan],
        state: &SessionState,
    ) -> Result<Option<Plan>> {
        let (Some(join), [left, right]) = (node.as_any().downcast_ref::<AsOfJoin>(), inputs) else { return Ok(None) };
        let (of_left, of_right) = join.exprs.split_at(join.matching.key_count + 1);
        let physical = |exprs: &[_], side: &LogicalPlan| {
            exprs.iter().map(|expr| planner.create_physical_expr(expr, side.schema(), state)).collect::<Result<Exprs>>()
        };
        let exprs = [physical(of_left, &join.sides[0])?, physical(of_right, &join.sides[1])?];
        Ok(Some(Arc::new(AsOfJoinExec::new(join.matching, exprs, [left.clone(), right.clone()]))))
    }
}

#[derive(Clone, Debug)]
struct AsOfJoinExec {
    matching: Matching,
    exprs: [Exprs; 2],
    sides: [Plan; 2],
    properties: Arc<PlanProperties>,
}

impl AsOfJoinExec {
    fn new(matching: Matching, exprs: [Exprs; 2], sides: [Plan; 2]) -> Self {
        let [left, right] = sides.each_ref().map(|side| side.schema());
        let added = right.fields().iter().map(|field| Arc::new(field.as_ref().clone().with_nullable(true)));
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(Schema::new(
                left.fields().iter().cloned().chain(added).collect::<Fields>(),
            ))),
            Partitioning::UnknownPartitioning(sides[0].output_partitioning().partition_count()),
            sides[0].pipeline_behavior(),
            sides[0].boundedness(),
        );
        Self { matching, exprs, sides, properties: Arc::new(properties) }
    }
}

fn evaluate(exprs: &Exprs, rows: &RecordBatch) -> Result<Vec<ArrayRef>> {
    exprs.iter().map(|expr| expr.evaluate(rows)?.into_array(rows.num_rows())).collect()
}

/// The rows in which none of the values is NULL. `None` if that is all.
fn known(values: &[ArrayRef]) -> Option<NullBuffer> {
    values.iter().fold(None, |known, values| NullBuffer::union(known.as_ref(), values.logical_nulls().as_ref()))
}

/// One core's right rows.
struct Timelines {
    matching: Matching,
    rows: RecordBatch,
    /// Numbers the keys. `None` if there are no key columns.
    keys: Option<Box<dyn GroupValues>>,
    /// Where each key's entries begin, and where the last one's end.
    starts: Vec<usize>,
    /// An entry for each row that can match, by key, and then from the farthest in time to the nearest.
    entries: Vec<u32>,
    times: ArrayRef,
    reservation: MemoryReservation,
    /// What it holds besides its keys.
    bytes: usize,
}

impl Timelines {
    fn direction(matching: Matching) -> SortOptions {
        SortOptions { descending: matches!(matching.operator, Operator::Lt | Operator::LtEq), nulls_first: true }
    }

    fn numbers(keys: &mut Option<Box<dyn GroupValues>>, values: &[ArrayRef], count: usize) -> Result<Vec<usize>> {
        let mut numbers = vec![0; count];
        keys.iter_mut().try_for_each(|keys| keys.intern(values, &mut numbers)).map(|()| numbers)
    }

    fn new(matching: Matching, exprs: &Exprs, rows: RecordBatch, reservation: MemoryReservation) -> Result<Self> {
        let values = evaluate(exprs, &rows)?;
        let (key, (time, ties)) =
            (&values[..matching.key_count], (&values[matching.key_count], &values[matching.key_count + 1..]));
        let fields: Fields = key.iter().map(|values| Field::new("", values.data_type().clone(), true)).collect();
        let keys = (!key.is_empty()).then(|| new_group_values(Arc::new(Schema::new(fields)), &GroupOrdering::None));
        let mut keys = keys.transpose()?;
        let numbers = Self::numbers(&mut keys, key, rows.num_rows())?;
        let known = known(&values[..matching.key_count + usize::from(!matching.is_null_earliest)]);
        let matchable = || (0..rows.num_rows()).filter(|row| known.as_ref().is_none_or(|known| known.is_valid(*row)));

        let mut starts = vec![0; keys.as_ref().map_or(1, |keys| keys.len()) + 1];
        matchable().for_each(|row| starts[numbers[row] + 1] += 1);
        (1..starts.len()).for_each(|key| starts[key] += starts[key - 1]);
        let (mut entries, mut next) = (vec![0_u32; starts[starts.len() - 1]], starts.clone());
        for row in matchable() {
            entries[next[numbers[row]]] = row as u32;
            next[numbers[row]] += 1;
        }
        let by_time = make_comparator(time, time, Self::direction(matching))?;
        let by_ties = ties.iter().map(|values| make_comparator(values, values, SortOptions::default()));
        let by_ties = by_ties.collect::<Result<Vec<_>, _>>()?;
        for span in starts.windows(2) {
            entries[span[0]..span[1]].sort_unstable_by(|one, other| {
                let (one, other) = (*one as usize, *other as usize);
                by_ties.iter().fold(by_time(one, other), |order, by_tie| order.then_with(|| by_tie(one, other)))
            });
        }
        let times = take(time, &UInt32Array::from(entries.clone()), None)?;
        let bytes =
            batch_bytes(&rows) + times.get_buffer_memory_size() + size_of_val(&entries[..]) + size_of_val(&starts[..]);
        Ok(Self { matching, rows, keys, starts, entries, times, reservation, bytes })
    }

    fn join(&mut self, exprs: &Exprs, left: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
        let (values, key_count) = (evaluate(exprs, left)?, self.matching.key_count);
        // A key that the right side lacks gets a number beyond `starts`.
        let numbers = Self::numbers(&mut self.keys, &values[..key_count], left.num_rows())?;
        self.reservation.try_resize(self.bytes + self.keys.as_ref().map_or(0, |keys| keys.size()))?;
        let compare = make_comparator(&self.times, &values[key_count], Self::direction(self.matching))?;
        let (known, is_strict) = (known(&values), matches!(self.matching.operator, Operator::Gt | Operator::Lt));
        let nearest = |(row, key): (usize, &usize)| {
            let end = *self.starts.get(key + 1).filter(|_| known.as_ref().is_none_or(|known| known.is_valid(row)))?;
            let (start, mut span) = (self.starts[*key], self.starts[*key]..end);
            while !span.is_empty() {
                let middle = span.start.midpoint(span.end);
                let order = compare(middle, row);
                span = if order.is_lt() || (order.is_eq() && !is_strict) {
                    middle + 1..span.end
                } else {
                    span.start..middle
                };
            }
            (span.start > start).then(|| self.entries[span.start - 1])
        };
        let found: UInt32Array = numbers.iter().enumerate().map(nearest).collect();
        let columns = [left.columns(), &take_arrays(self.rows.columns(), &found, None)?].concat();
        relabel(&columns, schema, left.num_rows())
    }
}

impl DisplayAs for AsOfJoinExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let (Matching { key_count, operator, .. }, [left, right]) = (self.matching, &self.exprs);
        write!(f, "AsOfJoinExec: match={} {operator} {}", left[key_count], right[key_count])?;
        left.iter().zip(right).take(key_count).try_for_each(|(left, right)| write!(f, ", {left} = {right}"))
    }
}

impl ExecutionPlan for AsOfJoinExec {
    fn name(&self) -> &str {
        "AsOfJoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.sides.iter().collect()
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        let by_key = |exprs: &Exprs| match &exprs[..self.matching.key_count] {
            [] => Distribution::SinglePartition,
            key => Distribution::HashPartitioned(key.to_vec()),
        };
        self.exprs.iter().map(by_key).collect()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let sides = children.try_into().map_err(|_| Error::internal("An as-of join has two inputs."))?;
        Ok(Arc::new(Self::new(self.matching, self.exprs.clone(), sides)))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let [left, right] = self.sides.each_ref().map(|side| side.output_partitioning().partition_count());
        if left != right {
            return Err(Error::internal("The sides of an as-of join are split unevenly.").into());
        }
        let reservation = MemoryConsumer::new("The right side of an ASOF JOIN").register(context.memory_pool());
        let (node, mut right) = (self.clone(), self.sides[1].execute(partition, context.clone())?);
        let joined = async move {
            let mut batches = Vec::new();
            while let Some(batch) = right.try_next().await? {
                reservation.try_grow(batch_bytes(&batch))?;
                batches.push(batch);
            }
            let (schema, [of_left, of_right]) = (node.schema(), node.exprs);
            let rows = concat_batches(&right.schema(), &std::mem::take(&mut batches))?;
            let sort = asofdb_meter::carry(move || Timelines::new(node.matching, &of_right, rows, reservation));
            let mut timelines = tokio::task::spawn_blocking(sort).await.map_err(Error::from)??;
            let left = node.sides[0].execute(partition, context)?;
            Ok::<_, DataFusionError>(left.map(move |left| timelines.join(&of_left, &left?, &schema)))
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::once(joined).try_flatten())))
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        let rows = self.sides[0].partition_statistics(partition)?.num_rows.to_inexact();
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(rows)))
    }
}
