//! A state table's changes in the order of their commits, and within a commit by key. It blocks.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringViewArray, TimestampMicrosecondArray};
use arrow::compute::take;
use arrow::datatypes::{Int8Type, Int64Type, SchemaRef};
use tokio_util::sync::CancellationToken;

use super::StateContext;
use super::changes::{KIND_NAMES, changes_schema};
use super::source::Reading;
use super::spill::sort;
use super::table::StateTable;
use super::versions::Window;
use crate::model::batch::relabel;
use crate::model::column::{Column, UTC};
use crate::model::error::Result;
use crate::model::ids::{Position, partition_point};
use crate::model::table::Table;
use crate::register::events::Positioned;
use crate::state::runs::sorted::{Batches, SortKey};

pub(crate) struct ChangeStream {
    state: Arc<StateTable>,
    context: Arc<StateContext>,
    /// The definition whose key `keys` has.
    table: Arc<Table>,
    keys: Option<Vec<ArrayRef>>,
    wanted: Vec<Column>,
    /// For each column of the output, its place among `wanted`, the kind, the commit and its time.
    places: Vec<usize>,
    schema: SchemaRef,
    /// What no stretch has covered yet.
    unread: Window,
    stretch: Option<Batches>,
    after: Position,
    /// The `_seq` of each commit's first change.
    first_seq: i64,
    last: Position,
    stop: CancellationToken,
}

impl ChangeStream {
    /// `reading.columns` are places in `columns`. The three places past its end are the kind, the commit and its time.
    pub(crate) fn new(
        (state, context, table): (Arc<StateTable>, Arc<StateContext>, Arc<Table>),
        columns: &[Column],
        schema: SchemaRef,
        reading: Reading,
    ) -> Self {
        let own: Vec<usize> = reading.columns.iter().copied().filter(|index| *index < columns.len()).collect();
        let place = |index: &usize| {
            own.iter().position(|own| own == index).unwrap_or_else(|| own.len() + index - columns.len())
        };
        Self {
            state,
            context,
            table,
            keys: reading.keys,
            wanted: own.iter().map(|index| columns[*index].clone()).collect(),
            places: reading.columns.iter().map(place).collect(),
            schema,
            unread: Window {
                after: reading.after.whole_commit().max(crate::model::ids::CommitId(0)),
                through: reading.through,
            },
            stretch: None,
            after: reading.after,
            first_seq: reading.first_change_seq,
            last: Position::default(),
            stop: reading.stop,
        }
    }

    /// The next changes. A batch is never empty.
    pub(crate) fn next_batch(&mut self) -> Result<Option<Positioned>> {
        loop {
            if let Some(batch) = self.stretch.as_mut().and_then(Iterator::next) {
                let rows = self.position(batch?.columns())?;
                let seen = partition_point(rows.len(), |row| rows.position(row) <= self.after);
                match rows.split(seen) {
                    [_, fresh] if fresh.len() > 0 => return Ok(Some(fresh)),
                    _ => continue,
                }
            }
            self.stretch = None;
            if self.unread.after >= self.unread.through {
                return Ok(None);
            }
            let stretch = self.state.stretch(self.unread)?;
            let keys = self.keys.as_deref().filter(|_| stretch.history.table().has_key_of(&self.table));
            let by_commit = SortKey::new(&changes_schema(&self.wanted), vec![self.wanted.len() + 1])?;
            self.stretch = Some(sort(stretch.changes(&self.wanted, keys)?, by_commit, &self.context, &self.stop)?);
            self.unread.after = stretch.window.through;
        }
    }

    fn position(&mut self, changes: &[ArrayRef]) -> Result<Positioned> {
        let width = self.wanted.len();
        let commits = changes[width + 1].as_primitive::<Int64Type>().clone();
        let seqs = Int64Array::from_iter_values(commits.values().iter().map(|commit| {
            let seq = if *commit == self.last.commit.0 { self.last.seq + 1 } else { self.first_seq };
            self.last = Position::new(*commit, seq);
            seq
        }));
        let column = |place: &usize| -> Result<ArrayRef> {
            Ok(match place.checked_sub(width) {
                Some(0) => take(
                    &StringViewArray::from_iter_values(KIND_NAMES),
                    changes[width].as_primitive::<Int8Type>(),
                    None,
                )?,
                Some(2) => {
                    let times = self.context.runtime.block_on(self.context.timeline.times_of(commits.values()))?;
                    Arc::new(TimestampMicrosecondArray::from(times).with_timezone(UTC))
                }
                _ => changes[*place].clone(),
            })
        };
        let columns = self.places.iter().map(column).collect::<Result<Vec<_>>>()?;
        Ok(Positioned { batch: relabel(&columns, &self.schema, commits.len())?, commits, seqs })
    }
}
