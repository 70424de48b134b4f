//! Narrows a row group down to the rows that meet a scan's conditions, the cheapest first.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, NullArray, RecordBatch, RecordBatchOptions};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::common::cast::as_boolean_array;
use datafusion::common::pruning::PruningStatistics;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::utils::{collect_columns, split_conjunction};
use datafusion::physical_expr_common::physical_expr::{snapshot_generation, snapshot_physical_expr};
use datafusion::physical_optimizer::pruning::PruningPredicate;
use parking_lot::Mutex;

use super::group::Group;
use super::partition::BATCH_ROWS;
use crate::model::error::Result;
use crate::scan::key_set::AmongKeys;

/// An optional condition that keeps more than this share of a row group is left out for some of the next.
const WORTHWHILE_SHARE_MAX: f64 = 0.6;
const RESTING_GROUPS: usize = 12;

/// A filter of a scan. Its column numbers are places in the table, not in the scan's output.
#[derive(Debug)]
pub(super) struct Condition {
    pub expr: Arc<dyn PhysicalExpr>,
    /// An optional condition only spares a later node some work, and may change as the query runs.
    is_optional: bool,
    /// The cached test of bounds, with DataFusion's count of changes to `expr` at the time that the test was made.
    pruning: Mutex<Option<(u64, Option<Arc<PruningPredicate>>)>>,
}

impl Condition {
    pub(super) fn required(expr: Arc<dyn PhysicalExpr>) -> Arc<Self> {
        Arc::new(Self { expr, is_optional: false, pruning: Mutex::new(None) })
    }

    pub(super) fn optional(expr: Arc<dyn PhysicalExpr>) -> Arc<Self> {
        Arc::new(Self { expr, is_optional: true, pruning: Mutex::new(None) })
    }

    fn pruning(&self, schema: &SchemaRef) -> Option<Arc<PruningPredicate>> {
        let (mut known, generation) = (self.pruning.lock(), snapshot_generation(&self.expr));
        known.take_if(|(own, _)| *own != generation);
        let make =
            || PruningPredicate::try_new(self.expr.clone(), schema.clone()).ok().filter(|made| !made.always_true());
        known.get_or_insert_with(|| (generation, make().map(Arc::new))).1.clone()
    }
}

/// A condition as it now stands.
struct Test {
    expr: Arc<dyn PhysicalExpr>,
    places: Vec<usize>,
    /// The table's schema, with the type `Null` for the columns that `expr` does not use.
    schema: SchemaRef,
}

impl Test {
    fn new(condition: &Condition, table: &Schema) -> Result<Self> {
        let whole = snapshot_physical_expr(condition.expr.clone())?;
        // The bounds that come with a join's keys are only for pruning.
        let expr = split_conjunction(&whole).into_iter().find(|part| part.is::<AmongKeys>()).unwrap_or(&whole).clone();
        let places: Vec<usize> = collect_columns(&expr).iter().map(|column| column.index()).collect();
        let unused = Arc::new(Field::new("", DataType::Null, true));
        let fields = table
            .fields()
            .iter()
            .enumerate()
            .map(|(place, field)| if places.contains(&place) { field } else { &unused });
        Ok(Self { schema: Arc::new(Schema::new(fields.cloned().collect::<Fields>())), expr, places })
    }

    /// Takes a column for each of `places`.
    fn passes(&self, used: Vec<ArrayRef>, rows: usize) -> Result<BooleanBuffer> {
        let mut columns = vec![Arc::new(NullArray::new(rows)) as ArrayRef; self.schema.fields().len()];
        self.places.iter().zip(used).for_each(|(place, values)| columns[*place] = values);
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)?;
        let outcome = self.expr.evaluate(&batch)?.into_array(rows)?;
        let outcome = as_boolean_array(&outcome)?;
        Ok(outcome.nulls().map_or_else(|| outcome.values().clone(), |valid| outcome.values() & valid.inner()))
    }

    /// Judges each distinct value once, if the column has few. Says whether it could.
    fn sift_by_dictionary(&self, group: &mut Group, rows: &mut Vec<u32>) -> Result<bool> {
        let [place] = self.places[..] else { return Ok(false) };
        let Some(coded) = group.coded(place)?.filter(|coded| coded.dictionary.len() <= rows.len()) else {
            return Ok(false);
        };
        // An error here does not count: the value that caused it may be only in rows of later commits, or in rows that
        // another condition drops. The rows are then judged one by one.
        let Ok(passes) = self.passes(vec![coded.dictionary.clone()], coded.dictionary.len()) else { return Ok(false) };
        coded.retain(rows, &passes);
        Ok(true)
    }

    async fn sift_by_rows(&self, group: &mut Group, rows: &mut Vec<u32>, is_optional: bool) -> Result<()> {
        let mut kept = Vec::with_capacity(rows.len());
        for start in (0..rows.len()).step_by(BATCH_ROWS) {
            let part = start..rows.len().min(start + BATCH_ROWS);
            let used =
                self.places.iter().map(|place| group.values(*place, rows, part.clone())).collect::<Result<_>>()?;
            match self.passes(used, part.len()) {
                Ok(passes) => kept.extend(passes.set_indices().map(|row| rows[start + row])),
                Err(_) if is_optional => kept.extend_from_slice(&rows[part]),
                Err(error) => return Err(error),
            }
            tokio::task::coop::consume_budget().await;
        }
        *rows = kept;
        Ok(())
    }
}

struct Step {
    condition: Arc<Condition>,
    /// Of the rows that it last saw, the share that it kept.
    share: f64,
    resting: usize,
}

impl Step {
    fn note(&mut self, before: usize, after: usize) {
        self.share = after as f64 / before as f64;
        if self.condition.is_optional && self.share > WORTHWHILE_SHARE_MAX {
            self.resting = RESTING_GROUPS;
        }
    }
}

pub(super) struct Sieve {
    schema: SchemaRef,
    steps: Vec<Step>,
}

impl Sieve {
    pub(super) fn new(schema: SchemaRef, conditions: &[Arc<Condition>]) -> Self {
        let steps = conditions.iter().map(|condition| Step { condition: condition.clone(), share: 0.0, resting: 0 });
        Self { schema, steps: steps.collect() }
    }

    /// It changes when any condition does.
    pub(super) fn generation(&self) -> u64 {
        self.steps.iter().map(|step| snapshot_generation(&step.condition.expr)).fold(0, u64::wrapping_add)
    }

    /// For each file or row group, whether its bounds leave room for a row that meets the conditions.
    pub(super) fn may_match(&self, bounds: &impl PruningStatistics) -> Vec<bool> {
        let mut all = vec![true; bounds.num_containers()];
        for one in self.steps.iter().filter_map(|step| step.condition.pruning(&self.schema)?.prune(bounds).ok()) {
            all.iter_mut().zip(one).for_each(|(all, one)| *all &= one);
        }
        all
    }

    pub(super) async fn sift(&mut self, group: &mut Group, rows: &mut Vec<u32>) -> Result<()> {
        let mut by_rows = Vec::new();
        for step in &mut self.steps {
            if step.resting > 0 || rows.is_empty() {
                step.resting = step.resting.saturating_sub(1);
                continue;
            }
            let (test, before) = (Test::new(&step.condition, &self.schema)?, rows.len());
            match test.sift_by_dictionary(group, rows)? {
                true => step.note(before, rows.len()),
                false => by_rows.push((step, test)),
            }
        }
        // The required ones keep their order, since one may guard the next from an error.
        let rank = |step: &Step| if step.condition.is_optional { step.share } else { f64::MAX };
        by_rows.sort_by(|a, b| rank(a.0).total_cmp(&rank(b.0)));
        for (step, test) in by_rows {
            let before = rows.len();
            test.sift_by_rows(group, rows, step.condition.is_optional).await?;
            if before > 0 && !test.places.is_empty() {
                step.note(before, rows.len());
            }
        }
        Ok(())
    }
}
