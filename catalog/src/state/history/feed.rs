//! Filters, projections, unnesting and lookups over a source's rows, which keep their order.

use std::fmt::Debug;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, new_null_array};
use arrow::compute::{FilterBuilder, take};
use arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use arrow::error::ArrowError;
use datafusion::common::cast::as_boolean_array;
use datafusion::physical_expr::expressions;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, split_conjunction};

use super::source::ChangeSource;
use super::table::StateTable;
use super::unnest::unnest;
use super::view::Flow;
use crate::definitions::merge_options::KIND_COLUMN;
use crate::model::batch::relabel;
use crate::model::column::{Column, UTC};
use crate::model::conform::conform;
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;
use crate::model::table::Table;
use crate::register::events::Positioned;

/// How a history gets its rows: from feeds whose records it merges, or from a view's steps, of which they are the sources.
#[derive(Clone, Default)]
pub struct Derivation {
    pub feeds: Vec<Feed>,
    pub flow: Option<Arc<Flow>>,
}

impl From<Vec<Feed>> for Derivation {
    fn from(feeds: Vec<Feed>) -> Self {
        Self { feeds, flow: None }
    }
}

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
    /// The lists at these places become their elements.
    Unnest(Vec<usize>, SchemaRef),
    Lookup(Arc<dyn FeedLookup>),
    /// Stands for a query that cannot be planned, and fails with this at the first row.
    Stall(Error),
}

/// A lookup join within a feed. The SQL crate plans it.
pub trait FeedLookup: Debug + Send + Sync {
    /// The table that is looked up, and the definition that the lookup was planned for.
    fn target(&self) -> (&Arc<StateTable>, &Arc<Table>);

    /// The columns that it adds.
    fn fields(&self) -> &[FieldRef];

    fn keeps_unmatched(&self) -> bool;

    /// Adds the table's columns to each row, as of no later than that row's commit. Also says
    /// which rows the join keeps, unless that is all. It blocks.
    fn join(&self, rows: &RecordBatch, commits: &[i64]) -> Result<(RecordBatch, Option<BooleanArray>)>;
}

impl FeedStep {
    /// `beside` has the rows' commits, and one more number for each. They go with their rows. It blocks.
    pub(super) fn apply(&self, rows: &RecordBatch, beside: [&Int64Array; 2]) -> Result<(RecordBatch, [Int64Array; 2])> {
        let evaluate = |expr: &Arc<dyn PhysicalExpr>| expr.evaluate(rows)?.into_array(rows.num_rows());
        let picked = |pick: &dyn Fn(&Int64Array) -> Result<ArrayRef, ArrowError>| {
            Ok::<_, Error>([pick(beside[0])?, pick(beside[1])?].map(|numbers| numbers.as_primitive().clone()))
        };
        let (batch, kept) = match self {
            Self::Filter(predicate) => (rows.clone(), Some(as_boolean_array(&evaluate(predicate)?)?.clone())),
            Self::Project(exprs, schema) => {
                let columns = exprs.iter().map(evaluate).collect::<Result<Vec<_>, _>>()?;
                (relabel(&columns, schema, rows.num_rows())?, None)
            }
            Self::Unnest(places, schema) => {
                let (batch, parents) = unnest(rows, places, schema)?;
                return Ok((batch, picked(&|numbers| take(numbers, &parents, None))?));
            }
            Self::Lookup(lookup) => lookup.join(rows, beside[0].values())?,
            Self::Stall(cause) => return Err(cause.clone()),
        };
        let Some(kept) = kept.filter(|kept| kept.true_count() < kept.len()) else {
            return Ok((batch, beside.map(Int64Array::clone)));
        };
        let filter = FilterBuilder::new(&kept).optimize().build();
        Ok((filter.filter_record_batch(&batch)?, picked(&|numbers| filter.filter(numbers))?))
    }
}

impl Feed {
    pub fn unnests(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, FeedStep::Unnest(..)))
    }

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
    pub(super) fn fit(&self, batch: RecordBatch) -> Result<RecordBatch> {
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

    /// The key columns of the record that one event would have given, if they can be worked out although the rest failed.
    pub(crate) fn key_of(&self, event: Positioned, key: &[usize]) -> Option<Vec<ArrayRef>> {
        let (batch, commit) = (self.fit(event.batch).ok()?, event.commits.value(0));
        let values = self.foresee(batch.columns().iter().cloned().map(Some).collect(), commit).ok()??;
        key.iter().map(|column| values.get(*column)?.clone()).collect()
    }

    /// Runs the steps over one row, of which only some values are known. Whatever fails, or needs an unknown value, is
    /// unknown too. Gives `None` if a filter is sure to drop the row.
    pub(crate) fn foresee(
        &self,
        mut values: Vec<Option<ArrayRef>>,
        commit: i64,
    ) -> Result<Option<Vec<Option<ArrayRef>>>> {
        let mut fields = self.source.schema.project(&self.columns)?.fields().to_vec();
        for step in &self.steps {
            let filled = fields.iter().zip(&values).map(|(field, value)| {
                (field.name(), value.clone().unwrap_or_else(|| new_null_array(field.data_type(), 1)), true)
            });
            let row = match fields.is_empty() {
                true => relabel(&[], &Arc::new(Schema::empty()), 1)?,
                false => RecordBatch::try_from_iter_with_nullable(filled)?,
            };
            let evaluate = |expr: &Arc<dyn PhysicalExpr>| {
                let is_known = collect_columns(expr).iter().all(|column| values[column.index()].is_some());
                is_known.then(|| expr.evaluate(&row).and_then(|value| value.into_array(1)).ok())?
            };
            match step {
                FeedStep::Filter(predicate) => {
                    let mut parts = split_conjunction(predicate).into_iter().filter_map(evaluate);
                    if parts.any(|truth| truth.as_boolean_opt().is_some_and(|truth| truth.true_count() == 0)) {
                        return Ok(None);
                    }
                }
                FeedStep::Project(exprs, schema) => {
                    (values, fields) = (exprs.iter().map(evaluate).collect(), schema.fields().to_vec());
                }
                FeedStep::Unnest(places, schema) => {
                    places.iter().for_each(|place| values[*place] = None);
                    fields = schema.fields().to_vec();
                }
                FeedStep::Lookup(lookup) => {
                    let joined =
                        values.iter().all(Option::is_some).then(|| lookup.join(&row, &[commit]).ok()).flatten();
                    fields.extend_from_slice(lookup.fields());
                    let added =
                        (values.len()..fields.len()).map(|place| Some(joined.as_ref()?.0.column(place).clone()));
                    values.extend(added);
                }
                FeedStep::Stall(cause) => return Err(cause.clone()),
            }
        }
        Ok(Some(values))
    }

    /// The source's column that one of the feed's own is, unchanged.
    pub(crate) fn source_column_of(&self, mut place: usize) -> Option<usize> {
        for step in self.steps.iter().rev() {
            match step {
                FeedStep::Project(exprs, _) => place = exprs.get(place)?.downcast_ref::<expressions::Column>()?.index(),
                FeedStep::Unnest(places, _) if places.contains(&place) => return None,
                _ => {}
            }
        }
        self.columns.get(place).copied()
    }

    /// Which column of a state table's changes has their kind. `None` for any other source.
    pub(crate) fn kind_of_source(&self) -> Option<usize> {
        self.source.state().and_then(|_| self.source.schema.index_of(KIND_COLUMN).ok())
    }

    /// The same, unless the query reads that column, and so deals with the kinds itself.
    pub(crate) fn unread_kind(&self) -> Option<usize> {
        self.kind_of_source().filter(|kind| !self.columns.contains(kind))
    }

    /// Runs the steps over `rows`. Gives `None` if no row is left. It blocks.
    pub(crate) fn run(&self, mut rows: Positioned) -> Result<Option<Positioned>> {
        rows.batch = self.fit(rows.batch)?;
        for step in &self.steps {
            (rows.batch, [rows.commits, rows.seqs]) = step.apply(&rows.batch, [&rows.commits, &rows.seqs])?;
            if rows.len() == 0 {
                return Ok(None);
            }
        }
        Ok(Some(rows))
    }
}
