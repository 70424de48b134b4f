//! Joins one batch of left rows to a state table, for a query, a feed or a subscription.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::{cast, not, nullif, prep_null_mask_filter};
use arrow::datatypes::{FieldRef, Fields, Int64Type, Schema, TimestampMicrosecondType};
use asofdb_catalog::disk::shared_file::BytesRead;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::Table;
use asofdb_catalog::state::history::feed::FeedLookup;
use asofdb_catalog::state::history::table::StateTable;
use datafusion::common::cast::as_boolean_array;
use datafusion::execution::SessionState;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use tokio::runtime::Handle;

use super::node::{LookupJoin, Target};
use crate::session::point::before_first_commit;

/// Joins batches of rows to a state table, for a query or a feed.
#[derive(Debug)]
pub(crate) struct Lookup {
    pub(super) target: Arc<Target>,
    pub(super) keys: Vec<Arc<dyn PhysicalExpr>>,
    pub(super) point: Arc<dyn PhysicalExpr>,
    /// The rest of the `ON` clause. It is tested on the version that was found, and has no part in choosing it.
    pub(super) condition: Option<Arc<dyn PhysicalExpr>>,
    /// The table's columns to fetch, and their fields in the result.
    columns: Vec<usize>,
    pub(super) fields: Vec<FieldRef>,
}

impl Lookup {
    pub(crate) fn new(join: &LookupJoin, state: &SessionState) -> Result<Self> {
        let physical = |expr: &_| create_physical_expr(expr, &join.schema, state.execution_props());
        Self::with_exprs(join, join.exprs.iter().map(physical).collect::<Result<_, _>>()?)
    }

    /// `keys` is `join.exprs` in physical form. The join's left columns come first, so the keys and the point can be
    /// evaluated on a left batch alone.
    pub(super) fn with_exprs(join: &LookupJoin, mut keys: Vec<Arc<dyn PhysicalExpr>>) -> Result<Self> {
        let target = join.target.clone();
        let mut rest = keys.split_off(target.source.key().count()).into_iter();
        let point = rest.next().ok_or_else(|| Error::internal("A lookup join has no point."))?;
        let (mut fields, mut columns) = (Vec::new(), Vec::new());
        for field in join.right.schema().fields() {
            let column = target.column_names.iter().position(|name| name == field.name());
            columns
                .push(column.ok_or_else(|| Error::internal(format!("A lookup join has no column {}.", field.name())))?);
            fields.push(Arc::new(field.as_ref().clone().with_nullable(field.is_nullable() || target.keeps_unmatched)));
        }
        Ok(Self { target, keys, point, condition: rest.next(), columns, fields })
    }

    /// The commit to read for each row. Commit 0 finds nothing.
    pub(super) async fn commits(&self, left: &RecordBatch) -> Result<Vec<CommitId>> {
        let source = &self.target.source;
        let points = self.point.evaluate(left)?.into_array(left.num_rows())?;
        let commits = if source.clause.is_version {
            let commits: Vec<CommitId> =
                points.as_primitive::<Int64Type>().iter().map(|commit| CommitId(commit.unwrap_or(0))).collect();
            if let Some(commit) = commits.iter().find(|commit| commit.0 < 0) {
                return Err(before_first_commit(&source.store, &format!("The lookup's commit {commit}")).await);
            }
            commits
        } else {
            let times = points.as_primitive::<TimestampMicrosecondType>();
            let mut commits = source.store.commits().commits_at(times.values()).await?;
            for (commit, time) in commits.iter_mut().zip(times) {
                match time {
                    Some(time) if commit.0 == 0 => {
                        return Err(before_first_commit(
                            &source.store,
                            &format!("The lookup's time {}", Timestamp(time)),
                        )
                        .await);
                    }
                    Some(_) => {}
                    None => *commit = CommitId(0),
                }
            }
            commits
        };
        Ok(commits.into_iter().map(|commit| commit.min(source.latest)).collect())
    }

    pub(super) fn check_kept(&self, commits: &[CommitId]) -> Result<()> {
        self.target.source.state.check_kept(&self.target.source.table, commits)
    }

    fn key_values(&self, left: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let source = &self.target.source;
        let keys = self.keys.iter().zip(source.key()).map(|(key, column)| {
            // A value that does not fit the key's type turns into NULL, and finds nothing.
            let values =
                cast(&key.evaluate(left)?.into_array(left.num_rows())?, source.schema.field(column).data_type())?;
            Ok(cast(&values, &source.table.columns[column].kind.arrow())?)
        });
        keys.collect()
    }

    /// The keys that a query looks up. Unlike a feed, it fails for one that lacks a skipped event.
    pub(super) fn keys_for_query(&self, left: &RecordBatch, commits: &[CommitId]) -> Result<Vec<ArrayRef>> {
        let (source, keys) = (&self.target.source, self.key_values(left)?);
        source.log.iter().for_each(|log| log.note(&source.table, Some(&keys)));
        source.state.check_complete(&source.table, &keys, commits).map(|()| keys)
    }

    /// Gives every left row with the table's columns added, and a mask of the rows that an inner join keeps. It blocks.
    pub(super) fn extend(
        &self,
        left: &RecordBatch,
        (keys, commits): (&[ArrayRef], &[CommitId]),
        read: &BytesRead,
    ) -> Result<(RecordBatch, Option<BooleanArray>)> {
        let (source, rows) = (&self.target.source, left.num_rows());
        let mut found = source.state.lookup(&source.table, keys, commits, &self.columns, read)?;
        if let Some(is_visible) = &source.policy {
            let all = Vec::from_iter(0..source.table.columns.len());
            let visible = is_visible(&source.state.lookup(&source.table, keys, commits, &all, read)?.columns)?;
            let hidden = not(&visible)?;
            found.matched = BooleanArray::new(found.matched.values() & visible.values(), None);
            found.columns = found.columns.iter().map(|values| nullif(values, &hidden)).collect::<Result<_, _>>()?;
        }

        let fields = left.schema_ref().fields().iter().chain(&self.fields);
        let schema =
            Arc::new(Schema::new(fields.map(|field| field.as_ref().clone().with_nullable(true)).collect::<Fields>()));
        let mut joined = relabel(&[left.columns(), &found.columns].concat(), &schema, rows)?;
        let mut matched = found.matched;
        if let Some(condition) = &self.condition {
            let holds = condition.evaluate_selection(&joined, &matched)?.into_array(rows)?;
            let holds = as_boolean_array(&holds)?;
            let holds = if holds.null_count() > 0 { prep_null_mask_filter(holds) } else { holds.clone() };
            matched = BooleanArray::new(matched.values() & holds.values(), None);
            if self.target.keeps_unmatched {
                let failed = not(&matched)?;
                let right =
                    found.columns.iter().map(|values| nullif(values, &failed)).collect::<Result<Vec<_>, _>>()?;
                joined = relabel(&[left.columns(), &right].concat(), &schema, rows)?;
            }
        }
        Ok((joined, (!self.target.keeps_unmatched).then_some(matched)))
    }
}

impl FeedLookup for Lookup {
    fn target(&self) -> (&Arc<StateTable>, &Arc<Table>) {
        (&self.target.source.state, &self.target.source.table)
    }

    fn fields(&self) -> &[FieldRef] {
        &self.fields
    }

    fn keeps_unmatched(&self) -> bool {
        self.target.keeps_unmatched
    }

    fn join(&self, rows: &RecordBatch, own_commits: &[i64]) -> Result<(RecordBatch, Option<BooleanArray>)> {
        let mut commits = Handle::current().block_on(self.commits(rows))?;
        commits.iter_mut().zip(own_commits).for_each(|(commit, own)| commit.0 = commit.0.min(*own));
        self.target.source.state.check_query_runs(&commits)?;
        self.extend(rows, (&self.key_values(rows)?, &commits), &BytesRead::default())
    }
}
