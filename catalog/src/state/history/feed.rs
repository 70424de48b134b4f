//! Filters, projections and lookups over a source's rows, which keep their order.

use std::fmt::Debug;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch};
use arrow::compute::FilterBuilder;
use arrow::datatypes::{Field, SchemaRef};
use datafusion::common::cast::as_boolean_array;
use datafusion::physical_expr::PhysicalExpr;

use super::source::ChangeSource;
use super::table::StateTable;
use crate::model::batch::relabel;
use crate::model::column::{Column, UTC};
use crate::model::conform::conform;
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;
use crate::model::table::Table;
use crate::register::events::Positioned;

/// One branch of a state table's query, or the query of a subscription.
#[derive(Clone, Debug)]
pub struct Feed {
    pub source: ChangeSource,
    /// The source's columns that the first step takes.
    pub columns: Vec<usize>,
    pub steps: Vec<FeedStep>,
}

/// One thing that a feed does to each row.
#[derive(Clone, Debug)]
pub enum FeedStep {
    Filter(Arc<dyn PhysicalExpr>),
    Project(Vec<Arc<dyn PhysicalExpr>>, SchemaRef),
    Lookup(Arc<dyn FeedLookup>),
    /// Stands for a query that cannot be planned, and fails with this at the first row.
    Stall(Error),
}

/// A lookup join within a feed. The SQL crate plans it.
pub trait FeedLookup: Debug + Send + Sync {
    /// The table that is looked up, and the definition that the lookup was planned for.
    fn target(&self) -> (&Arc<StateTable>, &Arc<Table>);

    /// Adds the table's columns to each row, as of no later than that row's commit. Also says
    /// which rows the join keeps, unless that is all. It blocks.
    fn join(&self, rows: &RecordBatch, commits: &[i64]) -> Result<(RecordBatch, Option<BooleanArray>)>;
}

impl Feed {
    pub(crate) fn lookups(&self) -> impl Iterator<Item = (&Arc<StateTable>, &Arc<Table>)> {
        self.steps
            .iter()
            .filter_map(|step| if let FeedStep::Lookup(lookup) = step { Some(lookup.target()) } else { None })
    }

    /// Returns once every state table that the feed reads has reached `commit`.
    pub(crate) async fn reach(&self, commit: CommitId) -> Result<()> {
        let states: Vec<_> = self.source.state().into_iter().chain(self.lookups().map(|(state, _)| state)).collect();
        for state in states {
            state.reach(commit).await?;
        }
        Ok(())
    }

    /// An event that was written after its register was altered may not fit the types that the feed was planned with.
    fn fit(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let (table, planned) = (&self.source.table, self.columns.iter().map(|index| self.source.schema.field(*index)));
        let fits = |(field, values): (&Field, &ArrayRef)| {
            field.data_type() == values.data_type() && (field.is_nullable() || values.null_count() == 0)
        };
        if !table.is_register() || planned.clone().zip(batch.columns()).all(fits) {
            return Ok(batch);
        }
        let each = self.columns.iter().zip(planned).zip(batch.columns()).map(|((index, field), values)| {
            match fits((field, values)) {
                true => Ok(values.clone()),
                false => {
                    conform(values, &Column { nullable: field.is_nullable(), ..table.columns[*index].clone() }, UTC)
                }
            }
        });
        Ok(relabel(
            &each.collect::<Result<Vec<_>, _>>()?,
            &Arc::new(self.source.schema.project(&self.columns)?),
            batch.num_rows(),
        )?)
    }

    /// Runs the steps over `rows`. Gives `None` if no row is left. It blocks.
    pub(crate) fn run(&self, mut rows: Positioned) -> Result<Option<Positioned>> {
        rows.batch = self.fit(rows.batch)?;
        for step in &self.steps {
            let evaluate = |expr: &Arc<dyn PhysicalExpr>| expr.evaluate(&rows.batch)?.into_array(rows.len());
            let kept = match step {
                FeedStep::Filter(predicate) => Some(as_boolean_array(&evaluate(predicate)?)?.clone()),
                FeedStep::Project(exprs, schema) => {
                    let columns = exprs.iter().map(evaluate).collect::<Result<Vec<_>, _>>()?;
                    rows.batch = relabel(&columns, schema, rows.len())?;
                    None
                }
                FeedStep::Stall(cause) => return Err(cause.clone()),
                FeedStep::Lookup(lookup) => {
                    let (joined, kept) = lookup.join(&rows.batch, rows.commits.values())?;
                    rows.batch = joined;
                    kept
                }
            };
            if let Some(kept) = kept {
                let filter = FilterBuilder::new(&kept).optimize().build();
                let numbers = |column: &Int64Array| Ok::<_, Error>(filter.filter(column)?.as_primitive().clone());
                let batch = filter.filter_record_batch(&rows.batch)?;
                rows = Positioned { batch, commits: numbers(&rows.commits)?, seqs: numbers(&rows.seqs)? };
                if rows.len() == 0 {
                    return Ok(None);
                }
            }
        }
        Ok(Some(rows))
    }
}
