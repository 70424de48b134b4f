//! Notes the keys that go into a join's hash table. Once it is built, they become filters for the other side's scans.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use asofdb_catalog::scan::key_set::AmongKeys;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::{Accumulator, Operator};
use datafusion::physical_expr::expressions::{BinaryExpr, DynamicFilterPhysicalExpr, lit};
use datafusion::physical_expr::{PhysicalExpr, conjunction};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};
use futures::{StreamExt, stream};
use parking_lot::Mutex;

#[derive(Debug)]
pub(super) struct JoinKey {
    /// The key's expression over the side that the hash table is built from. `probed` is that over the other side.
    built: Arc<dyn PhysicalExpr>,
    probed: Arc<dyn PhysicalExpr>,
    /// The filter for the probed side. It passes every row until the hash table is built.
    pub filter: Arc<DynamicFilterPhysicalExpr>,
    seen: Mutex<Vec<ArrayRef>>,
}

impl JoinKey {
    pub(super) fn new(built: Arc<dyn PhysicalExpr>, probed: Arc<dyn PhysicalExpr>) -> Self {
        let filter = Arc::new(DynamicFilterPhysicalExpr::new(vec![probed.clone()], lit(true)));
        Self { built, probed, filter, seen: Mutex::default() }
    }

    fn note(&self, batch: &RecordBatch) -> Result<()> {
        let keys = self.built.evaluate(batch)?.into_array(batch.num_rows())?;
        self.seen.lock().push(keys);
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let seen = std::mem::take(&mut *self.seen.lock());
        let Some(kind) = seen.first().map(|keys| keys.data_type()) else { return self.filter.update(lit(false)) };
        let (mut least, mut greatest) = (MinAccumulator::try_new(kind)?, MaxAccumulator::try_new(kind)?);
        seen.chunks(1).try_for_each(|keys| least.update_batch(keys).and_then(|()| greatest.update_batch(keys)))?;
        let (least, greatest) = (least.evaluate()?, greatest.evaluate()?);
        let among = Arc::new(AmongKeys::new(self.probed.clone(), &seen, [&least, &greatest])?) as _;
        let bound = |operator, bound| Arc::new(BinaryExpr::new(self.probed.clone(), operator, lit(bound))) as _;
        self.filter.update(conjunction([bound(Operator::GtEq, least), bound(Operator::LtEq, greatest), among]))
    }
}

#[derive(Debug)]
pub(super) struct JoinKeysExec {
    input: Arc<dyn ExecutionPlan>,
    keys: Arc<[JoinKey]>,
    unfinished_partitions: Arc<Mutex<usize>>,
}

impl JoinKeysExec {
    pub(super) fn new(input: Arc<dyn ExecutionPlan>, keys: Arc<[JoinKey]>) -> Self {
        Self { unfinished_partitions: Arc::new(Mutex::new(input.output_partitioning().partition_count())), input, keys }
    }
}

impl DisplayAs for JoinKeysExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "JoinKeysExec: keys=[{}]",
            self.keys.iter().map(|key| key.built.to_string()).collect::<Vec<_>>().join(", ")
        )
    }
}

impl ExecutionPlan for JoinKeysExec {
    fn name(&self) -> &str {
        "JoinKeysExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(children.pop().unwrap_or_else(|| self.input.clone()), self.keys.clone())))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let state = (self.input.execute(partition, context)?, self.keys.clone(), self.unfinished_partitions.clone());
        let batches = stream::try_unfold(state, async |(mut batches, keys, unfinished)| {
            if let Some(batch) = batches.next().await.transpose()? {
                keys.iter().try_for_each(|key| key.note(&batch))?;
                return Ok(Some((batch, (batches, keys, unfinished))));
            }
            let mut unfinished = unfinished.lock();
            *unfinished = unfinished.saturating_sub(1);
            keys.iter().filter(|_| *unfinished == 0).try_for_each(JoinKey::finish).map(|()| None)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.fuse())))
    }
}
