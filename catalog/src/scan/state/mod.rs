//! A state table at a commit: a plain filter over each run of one epoch, or else a lookup of the
//! keys that the query names.
//!
//! Storing a version's true end would mean rewriting its file whenever its key changes. So a scan goes through the runs
//! from the newest, and sets a bit for the slot of each key that has a version by the wanted commit. It drops the rows
//! of older runs whose bit is set, and compares no keys.
//!
//! `VisibleVersionsExec` does the dropping. An ordinary filter would be merged with the user's, whose expressions could
//! then fail on rows from another time.

mod key_read;
pub mod nodes;

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder, RecordBatch};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::datasource::TableType;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::ParquetSource;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use tokio::task::spawn_blocking;

use super::named_keys::{key_pushdown, named_keys};
use super::read_log::ReadLog;
use crate::disk::shared_file::BytesRead;
use crate::model::batch::relabel;
use crate::model::column::query_schema;
use crate::model::error::Error;
use crate::model::ids::CommitId;
use crate::model::table::Table;
use crate::state::history::History;
use crate::state::runs::shape::Shape;
use crate::state::runs::{Body, Run};
use key_read::KeyReadExec;
use nodes::{Plan, Visibility, VisibleVersionsExec, combine, parquet_scan};

/// A state table at one commit, for DataFusion.
#[derive(Clone, Debug)]
pub struct StateScan {
    history: Arc<History>,
    at: CommitId,
    schema: SchemaRef,
    /// Where a write notes what it reads.
    pub log: Option<Arc<ReadLog>>,
}

impl StateScan {
    pub fn new(history: Arc<History>, at: CommitId) -> Self {
        Self { schema: query_schema(&history.table().columns), history, at, log: None }
    }

    /// The same definition must answer for that commit.
    pub fn at(self, at: CommitId) -> Self {
        Self { at, ..self }
    }

    /// The definition that is read, and the commit.
    pub fn point(&self) -> (&Arc<Table>, CommitId) {
        (self.history.table(), self.at)
    }

    /// The row of one key, or none. It reads a block or two, which is quicker than moving to another thread.
    pub async fn read_key(
        &self,
        key: &[ArrayRef],
        columns: &[usize],
        schema: &SchemaRef,
    ) -> crate::model::error::Result<RecordBatch> {
        self.history.check_kept(self.at)?;
        self.history.reach(self.at).await?;
        self.history.check_complete(self.at, Some(key))?;
        let found = self.history.lookup(key, &[self.at], columns, &BytesRead::default())?;
        // Checked again, since a retirement may have run meanwhile. The horizon moves before any version goes.
        self.history.check_kept(self.at)?;
        let rows = found.matched.true_count();
        Ok(relabel(&found.columns.iter().map(|values| values.slice(0, rows)).collect::<Vec<_>>(), schema, rows)?)
    }
}

/// The columns to read of one run, and how to tell which of its rows count.
struct RunScan {
    run: Arc<Run>,
    columns: Vec<usize>,
    visibility: Visibility,
}

/// Leaves out each test that a run's span shows to be needless.
fn plan_runs(
    shape: &Shape,
    runs: &[Arc<Run>],
    at: CommitId,
    wanted: &[usize],
) -> crate::model::error::Result<Vec<RunScan>> {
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

    fn statistics(&self) -> Option<Statistics> {
        Some(Statistics::new_unknown(&self.schema).with_num_rows(Precision::Inexact(self.history.row_count())))
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(key_pushdown(self.history.table(), filters))
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Plan> {
        self.history.check_kept(self.at)?;
        self.history.reach(self.at).await?;
        let wanted = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let (schema, width) = (Arc::new(self.schema.project(&wanted)?), wanted.len());
        let (history, at) = (self.history.clone(), self.at);
        let keys = named_keys(history.table(), session, filters)?;
        history.check_complete(at, keys.as_deref())?;
        self.log.iter().for_each(|log| log.note(history.table(), keys.as_deref()));
        if let Some(keys) = keys {
            return Ok(Arc::new(KeyReadExec::new(history, at, keys, wanted, schema)));
        }
        let layout = history.readable_layout()?;
        history.check_kept(at)?;
        let scans = spawn_blocking(move || plan_runs(&history.shape, layout.runs_at(at), at, &wanted));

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
                    plans.push(VisibleVersionsExec::wrap(scan, visibility, width)?);
                }
            }
        }
        combine(&schema, plans, &in_memory)
    }
}
