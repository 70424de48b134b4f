//! A state table at a commit: a plain filter over each run of one epoch, or else a lookup of the
//! keys that the query names.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder, UInt32Array};
use arrow::compute::{cast, filter, take};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{DFSchema, ScalarValue, Statistics};
use datafusion::datasource::TableType;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::ParquetSource;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_expr::utils::{Guarantee, LiteralGuarantee};
use tokio::task::spawn_blocking;

use super::run::{Body, Run};
use super::shape::Shape;
use super::{Found, History};
use crate::scan::{AsOfExec, Plan, Visibility, combine, parquet_scan, relabel};
use crate::{CommitId, Error, query_schema};

/// A filter that names more keys than this is answered by a scan.
const NAMED_KEYS_MAX: usize = 10_000;

#[derive(Debug)]
pub(crate) struct StateScan {
    history: Arc<History>,
    at: CommitId,
    schema: SchemaRef,
}

impl StateScan {
    pub(crate) fn new(history: Arc<History>, at: CommitId) -> Self {
        Self { schema: query_schema(&history.table().columns), history, at }
    }

    /// The only keys that can pass `filters`, if those give a few values for each key column.
    fn named_keys(&self, session: &dyn Session, filters: &[Expr]) -> Result<Option<Vec<ArrayRef>>> {
        let schema = DFSchema::try_from(self.schema.clone())?;
        // One with a subquery cannot be planned here, and names no key.
        let filters =
            filters.iter().filter_map(|filter| create_physical_expr(filter, &schema, session.execution_props()).ok());
        let guarantees: Vec<LiteralGuarantee> = filters.flat_map(|filter| LiteralGuarantee::analyze(&filter)).collect();
        let (mut lists, mut count) = (Vec::new(), 1_usize);
        for column in self.history.shape.options.key.iter().map(|index| &self.history.table().columns[*index]) {
            let on_column =
                guarantees.iter().filter(|known| known.guarantee == Guarantee::In && known.column.name == column.name);
            let Some(values) = on_column.map(|known| &known.literals).min_by_key(|values| values.len()) else {
                return Ok(None);
            };
            count = count.saturating_mul(values.len());
            if !(1..=NAMED_KEYS_MAX).contains(&count) {
                return Ok(None);
            }
            lists.push(cast(&ScalarValue::iter_to_array(values.iter().cloned())?, &column.kind.arrow())?);
        }
        // Every combination: each column runs through its values more slowly than the one before.
        let mut stride = 1;
        let spread = lists.iter().map(|values| {
            let places = UInt32Array::from_iter_values((0..count).map(|key| (key / stride % values.len()) as u32));
            stride *= values.len();
            take(values, &places, None)
        });
        Ok(Some(spread.collect::<Result<_, _>>()?))
    }
}

/// The columns to read of one run, and how to tell which of its rows count.
struct RunScan {
    run: Arc<Run>,
    columns: Vec<usize>,
    visibility: Visibility,
}

/// Leaves out each test that a run's span shows to be needless.
fn plan_runs(shape: &Shape, runs: &[Arc<Run>], at: CommitId, wanted: &[usize]) -> crate::Result<Vec<RunScan>> {
    let runs: Vec<&Arc<Run>> = runs.iter().filter(|run| run.span.first_commit <= at).collect();
    // Only keys in the older runs can have been replaced.
    let slot_end = runs.iter().rev().skip(1).map(|run| run.span.slot_end).max().unwrap_or(0);
    let mut replaced = BooleanBufferBuilder::new(slot_end);
    replaced.append_n(slot_end, false);

    let mut scans = Vec::new();
    for (older, run) in runs.into_iter().enumerate().rev() {
        let (span, mut columns) = (run.span, wanted.to_vec());
        let mut read = |column: usize| {
            columns.push(column);
            columns.len() - 1
        };
        let slots = replaced.finish_cloned().slice(0, span.slot_end.min(slot_end));
        let visibility = Visibility {
            commit: at.min(span.last_commit),
            since: (at < span.last_commit).then(|| read(shape.since())),
            until: (span.rows > span.keys).then(|| read(shape.until())),
            present: shape.present.map(&mut read),
            replaced: (slots.count_set_bits() > 0).then(|| (read(shape.slot()), slots)),
        };
        if older > 0 {
            run.mark_slots(shape, at, &mut replaced)?;
        }
        scans.push(RunScan { run: run.clone(), columns, visibility });
    }
    Ok(scans)
}

#[async_trait]
impl TableProvider for StateScan {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let key = self.history.table().key();
        let pushdown = |filter: &&Expr| match filter.column_refs().iter().all(|column| key.contains(&column.name)) {
            true => TableProviderFilterPushDown::Inexact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(pushdown).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Plan> {
        self.history.reach(self.at).await?;
        let wanted = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let (schema, width) = (Arc::new(self.schema.project(&wanted)?), wanted.len());
        let (history, at) = (self.history.clone(), self.at);
        if let Some(keys) = self.named_keys(session, filters)? {
            let read = move || history.lookup(&keys, &vec![at; keys[0].len()], &wanted);
            let Found { columns, matched, .. } = spawn_blocking(read).await.map_err(Error::from)??;
            let columns = columns.iter().map(|values| filter(values, &matched)).collect::<Result<Vec<_>, _>>()?;
            return combine(&schema, Vec::new(), &[relabel(&columns, &schema, matched.true_count())?]);
        }
        let scans = spawn_blocking(move || plan_runs(&history.shape, history.layout().runs_at(at), at, &wanted));

        let file_schema = self.history.shape.query_schema.clone();
        let (mut plans, mut in_memory) = (Vec::new(), Vec::new());
        for RunScan { run, columns, visibility } in scans.await.map_err(Error::from)??.into_iter().rev() {
            match &run.body {
                Body::Memory { batch, .. } => in_memory.push(visibility.apply(&batch.project(&columns)?, width)?),
                Body::File(file) => {
                    let statistics =
                        Statistics::new_unknown(&file_schema).with_num_rows(Precision::Exact(run.span.rows));
                    let listed = PartitionedFile::new(file.entry.path.as_str(), file.entry.bytes)
                        .with_statistics(Arc::new(statistics));
                    let scan = parquet_scan(
                        session,
                        ParquetSource::new(file_schema.clone()),
                        vec![(file.file.clone(), listed)],
                        columns,
                    )?;
                    plans.push(AsOfExec::wrap(scan, visibility, width)?);
                }
            }
        }
        combine(&schema, plans, &in_memory)
    }
}
