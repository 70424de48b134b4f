//! A register's changes: each event as `+I` in its own commit, and as `-D` in one that reverts it. It blocks.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, StringViewArray};
use arrow::datatypes::{Fields, Schema, SchemaRef};

use super::StateContext;
use super::changes::{DELETE, INSERT, KIND_NAMES};
use super::source::Reading;
use crate::model::batch::relabel;
use crate::model::error::Result;
use crate::model::ids::{CommitId, Position};
use crate::model::table::Table;
use crate::register::events::{Events, Positioned};
use crate::register::{Register, commit_column, time_column};

pub(super) struct RegisterChanges {
    /// In order. Those of a reverted commit come with the commit that reverted it.
    parts: VecDeque<(Events, Option<CommitId>)>,
    context: Arc<StateContext>,
    /// For each wanted column, whether it is the kind, the commit or its time, as 0, 1 or 2.
    added: Vec<Option<usize>>,
    schema: SchemaRef,
}

impl RegisterChanges {
    /// With `counted_at`, it gives no removals, and leaves out the events that were reverted by then.
    pub(super) fn new(
        (register, context, table): (&Arc<Register>, Arc<StateContext>, &Arc<Table>),
        schema: SchemaRef,
        Reading { columns, mut after, through, .. }: Reading,
        counted_at: Option<CommitId>,
    ) -> Result<Self> {
        // `_kind` and `_commit` stand where the register has `_commit` and `_seq`.
        let kind = table.user_columns().len();
        let stored: Vec<usize> = columns.iter().map(|index| if *index == kind + 1 { kind } else { *index }).collect();
        let mut reverts: Vec<_> = register.reverts().iter().map(|(commit, by)| (*by, *commit)).collect();
        reverts.retain(|(by, _)| counted_at.is_none() && Position::end_of(*by) > after && *by <= through);
        reverts.sort_unstable();
        let mut parts = VecDeque::new();
        for (by, commit) in reverts {
            let start =
                if after.commit == by { Position { commit, ..after } } else { Position::end_of(commit.previous()) };
            parts.push_back((register.events(table, &stored, after, by.previous())?, None));
            parts.push_back((register.events(table, &stored, start, commit)?, Some(by)));
            after = Position::end_of(by);
        }
        let mut rest = register.events(table, &stored, after, through)?;
        rest.counted_at = counted_at.unwrap_or_default();
        parts.push_back((rest, None));
        Ok(Self { parts, context, added: columns.iter().map(|index| index.checked_sub(kind)).collect(), schema })
    }

    pub(super) fn next_batch(&mut self) -> Result<Option<Positioned>> {
        while let Some((events, by)) = self.parts.front_mut() {
            let by = *by;
            match events.next_batch()? {
                Some(rows) => return self.as_changes(rows, by).map(Some),
                None => self.parts.pop_front(),
            };
        }
        Ok(None)
    }

    fn as_changes(&self, rows: Positioned, reverted_by: Option<CommitId>) -> Result<Positioned> {
        let (count, kind) = (rows.len(), KIND_NAMES[if reverted_by.is_some() { DELETE } else { INSERT } as usize]);
        let columns = rows.batch.columns().iter().zip(&self.added).map(|(values, added)| {
            Ok(match (added, reverted_by) {
                (Some(0), _) => Arc::new(StringViewArray::from_iter_values(std::iter::repeat_n(kind, count))),
                (Some(1), Some(by)) => commit_column(by, count),
                (Some(_), Some(by)) => {
                    time_column(self.context.runtime.block_on(self.context.timeline.time_of(by))?, count)
                }
                _ => values.clone(),
            })
        });
        let columns = columns.collect::<Result<Vec<ArrayRef>>>()?;
        let fields = self.schema.fields().iter().zip(&columns);
        let fields = fields.map(|(field, values)| field.as_ref().clone().with_data_type(values.data_type().clone()));
        let batch = relabel(&columns, &Arc::new(Schema::new(fields.collect::<Fields>())), count)?;
        let commits = reverted_by.map_or(rows.commits, |by| Int64Array::from_value(by.0, count));
        Ok(Positioned { batch, commits, seqs: rows.seqs })
    }
}
