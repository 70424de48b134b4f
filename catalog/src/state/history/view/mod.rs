//! A materialized view's query, as steps that turn the changes of its tables into its own.
//!
//! Rows flow with a commit and a *weight*: 1 for a row that comes, and -1 for one that goes. A step that needs memory sorts
//! what it is given by key and commit, and then takes one key at a time, beside its *indexes*. So one *round* covers any number
//! of commits at the cost of their rows, and reads each index in order.
//!
//! What a step gives depends only on the sum of the weights so far. It may therefore get a commit's rows in any order, and
//! in parts. A row that fails becomes an error with the same weight, which goes when the row does.

mod base;
mod codec;
mod events;
mod exact;
mod failures;
pub(crate) mod hidden;
mod index;
mod join;
mod reduce;
mod round;
mod rows;
pub mod steps;
mod table;
pub mod totals;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::utils::collect_columns;

use self::codec::Codec;
use self::events::{Event, Output};
use self::index::Index;
use self::rows::{Transform, Weighted};
use super::feed::FeedStep;
use super::table::StateTable;
use crate::model::error::{Error, Result};
use crate::model::table::Table;

/// All steps of one view. Each comes after its inputs. The last two take the errors and the table's rows.
pub struct Flow {
    steps: Vec<Step>,
    /// For each step, those that read it, and as which of their inputs.
    readers: Vec<Vec<(usize, usize)>>,
    /// Indexes that were made under another are of no use.
    signature: String,
    base: Option<base::Keeping>,
    /// Of the round under way, as the bits of an `f32`.
    progress: AtomicU32,
}

struct Step {
    inputs: Vec<usize>,
    schema: SchemaRef,
    work: Work,
    /// Whether no row that it gives is ever taken back.
    only_grows: bool,
}

enum Work {
    /// The rows of one of the history's feeds. Those of a state table come as its changes.
    Source {
        feed: usize,
        is_state: bool,
    },
    Constant(RecordBatch),
    Transform(Transform),
    /// Its one column has the messages of errors.
    Fail,
    Keyed(Keyed),
}

/// A step with memory. Its key is the first columns of each input.
struct Keyed {
    key: Codec,
    /// For the other columns of each input.
    rest: Vec<Codec>,
    output: Codec,
    operator: Box<dyn Operator>,
    /// The places of its indexes among all of the view's.
    indexes: std::ops::Range<usize>,
}

/// What a step with memory does for one key.
trait Operator: Send + Sync {
    /// What it does, and what it keeps.
    fn describe(&self) -> [String; 2];

    fn index_count(&self) -> usize {
        1
    }

    /// Makes events of rows.
    fn events(&self, step: &Keyed, input: usize, rows: &Weighted) -> Result<RecordBatch> {
        events::one_for_each_row(step, input, rows)
    }

    /// The row of one event that stands for all of these, where there is such a thing.
    fn sum_up(&self, _: &[Event]) -> Result<Vec<u8>> {
        Err(Error::internal("Only totals add up."))
    }

    /// `events` are in the order of their commits. A key with very many gets them in several calls.
    fn apply(&self, key: &[u8], events: &mut Vec<Event>, indexes: &mut [Index], output: &mut Output) -> Result<()>;
}

/// A step, as `EXPLAIN` shows it.
pub struct Explained {
    /// The numbers of earlier ones, from 1.
    pub inputs: Vec<usize>,
    pub does: String,
    pub keeps: String,
}

impl Flow {
    pub fn lookups(&self) -> impl Iterator<Item = (&Arc<StateTable>, &Arc<Table>)> {
        self.steps.iter().filter_map(|step| match &step.work {
            Work::Transform(Transform::Feed(FeedStep::Lookup(lookup))) => Some(lookup.target()),
            _ => None,
        })
    }

    /// Whether it can go on counting events that are retired.
    pub fn keeps_base(&self) -> bool {
        self.base.is_some()
    }

    /// How much of the present round is done, from 0 to 1. Each step with a source or with memory counts alike.
    pub fn progress(&self) -> f32 {
        f32::from_bits(self.progress.load(Ordering::Relaxed))
    }

    /// The feeds, and which of their columns, that some of the view's columns are made from. Those are numbered with the key first.
    pub(super) fn sources_of(&self, places: &[usize]) -> BTreeSet<(usize, usize)> {
        let (mut found, mut wanted) = (BTreeSet::new(), vec![BTreeSet::<usize>::new(); self.steps.len()]);
        wanted[self.steps.len() - 1].extend(places);
        for (number, step) in self.steps.iter().enumerate().rev() {
            let width = |input: usize| self.steps[step.inputs[input]].schema.fields().len();
            for place in std::mem::take(&mut wanted[number]) {
                let everywhere = |place| (0..step.inputs.len()).map(|input| (input, place)).collect();
                let used: Vec<(usize, usize)> = match &step.work {
                    Work::Source { feed, .. } => {
                        found.insert((*feed, place));
                        continue;
                    }
                    Work::Transform(Transform::Feed(FeedStep::Project(exprs, _))) => {
                        collect_columns(&exprs[place]).iter().map(|column| (0, column.index())).collect()
                    }
                    Work::Transform(Transform::Conform(own)) => {
                        let shown = place.checked_sub(own.hashed.iter().len());
                        shown.map(|place| (0, own.columns[place].0)).into_iter().collect()
                    }
                    Work::Keyed(join) if step.inputs.len() == 2 && place >= join.key.kinds.len() => {
                        vec![
                            place.checked_sub(width(0)).map_or((0, place), |beyond| (1, join.key.kinds.len() + beyond)),
                        ]
                    }
                    _ => everywhere(place),
                };
                for (input, place) in used.into_iter().filter(|(input, place)| *place < width(*input)) {
                    wanted[step.inputs[input]].insert(place);
                }
            }
        }
        found
    }

    fn index_count(&self) -> usize {
        self.keyed(self.steps.len() - 1).map_or(0, |last| last.indexes.end)
    }

    fn keyed(&self, step: usize) -> Result<&Keyed> {
        match &self.steps[step].work {
            Work::Keyed(keyed) => Ok(keyed),
            _ => Err(Error::internal("A step of a view has no key.")),
        }
    }
}
