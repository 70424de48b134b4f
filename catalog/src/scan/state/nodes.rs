//! The plan nodes that a scan of a state table is made of.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Int64Type, SchemaRef};
use bytes::Bytes;
use datafusion::catalog::Session;
use datafusion::common::Statistics;
use datafusion::config::ConfigOptions;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::parquet::CachedParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfigBuilder, ParquetFileReaderFactory, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::filter_pushdown::{FilterDescription, FilterPushdownPhase};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
};
use futures::StreamExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use tokio::task::spawn_blocking;

use crate::disk::cache::InUse;
use crate::disk::file::StoredFile;
use crate::model::batch::relabel;
use crate::model::error::Error;
use crate::model::ids::CommitId;

pub(crate) const WAREHOUSE_URL: &str = "asofdb://warehouse";
const BATCH_ROWS: usize = 8192;

/// A node of a DataFusion plan, with all the nodes below it.
pub(crate) type Plan = Arc<dyn ExecutionPlan>;

/// Reads files with DataFusion's own Parquet reader. Filters above reach it and prune files,
/// row groups and pages by their statistics.
pub(crate) fn parquet_scan(
    session: &dyn Session,
    source: ParquetSource,
    files: Vec<(Arc<StoredFile>, PartitionedFile)>,
    projection: Vec<usize>,
) -> Result<Plan> {
    use datafusion::datasource::physical_plan::FileSource;
    let url = ObjectStoreUrl::parse(WAREHOUSE_URL)?;
    let runtime = session.runtime_env();
    let footers = runtime.cache_manager.get_file_metadata_cache();
    let pins = files.iter().map(|(file, listed)| (listed.object_meta.location.clone(), file.clone())).collect();
    let files: Vec<_> = files.into_iter().map(|(_, listed)| listed).collect();
    let readers = PinningReaders {
        inner: CachedParquetFileReaderFactory::new(runtime.object_store(&url)?, footers),
        pins,
        in_use: Arc::default(),
    };
    let each = files.iter().filter_map(|file| file.statistics.as_deref());
    let statistics = Statistics::try_merge_iter(each, source.table_schema().table_schema())?;
    let source = source.with_parquet_file_reader_factory(Arc::new(readers));
    let config = FileScanConfigBuilder::new(url, Arc::new(source))
        .with_file_groups(FileGroup::new(files).split_files(session.config().target_partitions()))
        .with_statistics(statistics)
        .with_projection_indices(Some(projection))?
        .build();
    Ok(DataSourceExec::from_data_source(config))
}

/// Keeps a scan's files on disk for as long as it may open them.
#[derive(Debug)]
struct PinningReaders {
    inner: CachedParquetFileReaderFactory,
    pins: HashMap<object_store::path::Path, Arc<StoredFile>>,
    in_use: Arc<Mutex<Vec<InUse>>>,
}

impl ParquetFileReaderFactory for PinningReaders {
    fn create_reader(
        &self,
        partition: usize,
        file: PartitionedFile,
        metadata_size_hint: Option<usize>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Result<Box<dyn AsyncFileReader + Send>> {
        let stored = self.pins.get(&file.object_meta.location).cloned();
        let stored = stored.ok_or_else(|| Error::internal("A scan opened a file that is not its own."))?;
        Ok(Box::new(CheckedReader {
            inner: self.inner.create_reader(partition, file, metadata_size_hint, metrics)?,
            file: stored,
            in_use: self.in_use.clone(),
        }))
    }
}

/// Refuses a damaged file before any of its rows is given.
struct CheckedReader {
    inner: Box<dyn AsyncFileReader + Send>,
    file: Arc<StoredFile>,
    in_use: Arc<Mutex<Vec<InUse>>>,
}

impl AsyncFileReader for CheckedReader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, parquet::errors::Result<Bytes>> {
        self.inner.get_bytes(range)
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, parquet::errors::Result<Vec<Bytes>>> {
        self.inner.get_byte_ranges(ranges)
    }

    fn get_metadata<'a>(
        &'a mut self,
        options: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, parquet::errors::Result<Arc<ParquetMetaData>>> {
        Box::pin(async move {
            let in_use = match (self.file.if_checked(), self.file.clone()) {
                (Some(in_use), _) => Ok(in_use),
                (None, file) => spawn_blocking(move || file.check()).await.unwrap_or_else(|cause| Err(cause.into())),
            };
            self.in_use.lock().push(in_use.map_err(|error| ParquetError::External(Box::new(error)))?);
            self.inner.get_metadata(options).await
        })
    }
}

/// Joins the scans of files and the rows in memory into one plan with `schema`.
pub(crate) fn combine(schema: &SchemaRef, mut plans: Vec<Plan>, in_memory: &[RecordBatch]) -> Result<Plan> {
    let mut batches = Vec::new();
    for batch in in_memory {
        let batch = relabel(batch.columns(), schema, batch.num_rows())?;
        let starts = (0..batch.num_rows()).step_by(BATCH_ROWS);
        batches.extend(starts.map(|start| batch.slice(start, BATCH_ROWS.min(batch.num_rows() - start))));
    }
    if !batches.is_empty() {
        let source = MemorySourceConfig::try_new(&[batches], schema.clone(), None)?;
        plans.push(DataSourceExec::from_data_source(source.with_show_sizes(false)));
    }
    if plans.is_empty() {
        return Ok(Arc::new(EmptyExec::new(schema.clone())));
    }
    UnionExec::try_new(plans)
}

/// Which stored rows belong to one commit. Each test names a column of the input.
#[derive(Clone, Debug)]
pub(crate) struct Visibility {
    pub commit: CommitId,
    /// The commit that wrote the row.
    pub since: Option<usize>,
    /// The commit that replaced it.
    pub until: Option<usize>,
    /// NULL if the version records that its row was removed.
    pub present: Option<usize>,
    /// The slot of the row's key, and the slots that newer rows have taken over.
    pub replaced: Option<(usize, BooleanBuffer)>,
}

impl Visibility {
    pub(crate) fn is_everything(&self) -> bool {
        self.since.is_none() && self.until.is_none() && self.present.is_none() && self.replaced.is_none()
    }

    /// The visible rows of the first `width` columns.
    pub(crate) fn apply(&self, batch: &RecordBatch, width: usize) -> Result<RecordBatch> {
        fn test(batch: &RecordBatch, column: usize, keep: impl Fn(i64) -> bool) -> BooleanBuffer {
            let values = batch.column(column).as_primitive::<Int64Type>().values();
            BooleanBuffer::collect_bool(values.len(), |row| keep(values[row]))
        }
        let commit = self.commit.0;
        let tests = [
            self.since.map(|column| test(batch, column, |since| since <= commit)),
            self.until.map(|column| test(batch, column, |until| until > commit)),
            self.present.and_then(|column| Some(batch.column(column).nulls()?.inner().clone())),
            self.replaced.as_ref().map(|(column, slots)| {
                test(batch, *column, |slot| slot as usize >= slots.len() || !slots.value(slot as usize))
            }),
        ];
        let wanted = batch.project(&(0..width).collect::<Vec<_>>())?;
        match tests.into_iter().flatten().reduce(|all, one| &all & &one) {
            Some(visible) => Ok(filter_record_batch(&wanted, &BooleanArray::new(visible, None))?),
            None => Ok(wanted),
        }
    }
}

/// Drops the rows that are not part of a commit.
///
/// An ordinary filter would be merged with the user's, whose expressions would then run on rows
/// from other times and could fail on them. This node lets filters through only for pruning.
#[derive(Debug)]
pub struct VisibleVersionsExec {
    input: Plan,
    visibility: Visibility,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl VisibleVersionsExec {
    /// Gives the first `width` columns of `input`.
    pub(crate) fn wrap(input: Plan, visibility: Visibility, width: usize) -> Result<Plan> {
        if visibility.is_everything() {
            return Ok(input);
        }
        let schema = Arc::new(input.schema().project(&(0..width).collect::<Vec<_>>())?);
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
            input.pipeline_behavior(),
            input.boundedness(),
        );
        let metrics = ExecutionPlanMetricsSet::new();
        Ok(Arc::new(Self { input, visibility, properties: Arc::new(properties), metrics }))
    }
}

impl DisplayAs for VisibleVersionsExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "VisibleVersionsExec: commit={}", self.visibility.commit)
    }
}

impl ExecutionPlan for VisibleVersionsExec {
    fn name(&self) -> &str {
        "VisibleVersionsExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children.pop().unwrap_or_else(|| self.input.clone());
        Self::wrap(input, self.visibility.clone(), self.schema().fields().len())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (visibility, width) = (self.visibility.clone(), self.schema().fields().len());
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let batches = self.input.execute(partition, context)?.map(move |batch| {
            let _timer = metrics.elapsed_compute().timer();
            let visible = visibility.apply(&batch?, width)?;
            metrics.record_output(visible.num_rows());
            Ok(visible)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        let mut statistics = Arc::unwrap_or_clone(self.input.partition_statistics(partition)?);
        statistics.column_statistics.truncate(self.schema().fields().len());
        Ok(Arc::new(statistics.to_inexact()))
    }

    fn gather_filters_for_pushdown(
        &self,
        _: FilterPushdownPhase,
        filters: Vec<Arc<dyn PhysicalExpr>>,
        _: &ConfigOptions,
    ) -> Result<FilterDescription> {
        FilterDescription::from_children(filters, &self.children())
    }
}
