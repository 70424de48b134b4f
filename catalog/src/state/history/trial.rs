//! Histories that are built only to be compared: for a proposed definition, and to verify a stored one.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::AsArray;
use arrow::datatypes::Int8Type;
use datafusion::physical_expr::utils::collect_columns;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::changes::{Origin, Stretch};
use super::feed::{Derivation, FeedStep};
use super::versions::Window;
use super::{History, Layout, Removed, StateContext};
use crate::definitions::removals::Removals;
use crate::model::error::Result;
use crate::model::ids::{CommitId, FieldId, TableId};
use crate::model::table::Table;
use crate::model::value_bytes::encoded;
use crate::state::runs::shape::numbers;

impl History {
    /// An empty history that only counts the events that it cannot process, and goes on.
    pub(crate) fn trial(table: Arc<Table>, derivation: Derivation, context: Arc<StateContext>) -> Result<Self> {
        let mut trial = Self::open(table, derivation, context, (None, Removals::default()))?;
        trial.trial_skips = Some(AtomicUsize::new(0));
        Ok(trial)
    }

    /// A trial of this definition that has only the base of `layout`. It blocks.
    pub(super) fn trial_from_base(
        &self,
        derivation: Derivation,
        layout: &Layout,
        stop: &CancellationToken,
    ) -> Result<Arc<Self>> {
        let (trial, base) = (Self::trial(self.table().clone(), derivation, self.context.clone())?, layout.removed.base);
        let first = trial.layout_at_base(layout, base, HashSet::new(), stop)?;
        trial.update(|layout| *layout = Layout { removed: Removed { base, ..Removed::default() }, ..first });
        Ok(Arc::new(trial))
    }

    pub fn skipped_in_trial(&self) -> usize {
        self.trial_skips.as_ref().map_or(0, |count| count.load(Ordering::Relaxed))
    }

    /// How many rows would be inserted, updated and deleted if this history replaced `old` after `commit`. Both
    /// histories must have reached `commit`.
    pub async fn count_differences(self: &Arc<Self>, old: Arc<Self>, commit: CommitId) -> Result<[usize; 3]> {
        let stretch = Stretch {
            window: Window { after: commit, through: commit.next() },
            history: self.clone(),
            from: Origin::Replaced(old),
        };
        spawn_blocking(move || {
            let mut counts = [0; 4];
            for batch in stretch.changes(&[], None)? {
                batch?
                    .column(0)
                    .as_primitive::<Int8Type>()
                    .values()
                    .iter()
                    .for_each(|kind| counts[*kind as usize] += 1);
            }
            Ok([counts[0], counts[2], counts[3]])
        })
        .await?
    }

    /// Derives the history again up to `through`, and gives the first commit whose changes come out differently.
    pub(crate) async fn first_difference(self: &Arc<Self>, through: CommitId) -> Result<Option<CommitId>> {
        self.reach(through).await?;
        let (own, after) = (self.clone(), self.removals().base);
        let trial =
            spawn_blocking(move || own.trial_from_base(own.derivation(), &*own.readable_layout()?, &own.context.stop))
                .await??;
        // A view has all that came before its horizon in that one commit.
        let after = if self.storage.is_some() { after.max(self.removals().horizon) } else { after };
        trial.reach(through).await?;
        let own = self.clone();
        spawn_blocking(move || {
            let mut sums = BTreeMap::new();
            own.tally(Window { after, through }, 1, &mut sums)?;
            trial.tally(Window { after, through }, u64::MAX, &mut sums)?;
            Ok(sums.into_iter().find(|(_, sum)| *sum != 0).map(|(commit, _)| CommitId(commit)))
        })
        .await?
    }

    /// Adds a hash of each change, times `sign`, to its commit's sum.
    fn tally(
        self: &Arc<Self>,
        Window { mut after, through }: Window,
        sign: u64,
        sums: &mut BTreeMap<i64, u64>,
    ) -> Result<()> {
        let columns = &self.table().columns;
        while after < through {
            let stretch = self.stretch(Window { after, through })?;
            for batch in stretch.changes(columns, None)? {
                let batch = batch?;
                for (row, kind) in batch.column(columns.len()).as_primitive::<Int8Type>().values().iter().enumerate() {
                    let mut bytes = kind.to_le_bytes().to_vec();
                    columns
                        .iter()
                        .zip(batch.columns())
                        .for_each(|(column, values)| bytes.extend(encoded(column, values, row)));
                    let hash =
                        u64::from_le_bytes(blake3::hash(&bytes).as_bytes().first_chunk().copied().unwrap_or_default());
                    let sum = sums.entry(numbers(&batch, columns.len() + 1)[row]).or_default();
                    *sum = sum.wrapping_add(hash.wrapping_mul(sign));
                }
            }
            after = stretch.window.through;
        }
        Ok(())
    }

    /// For each key column that every feed from `register` fills with one and the same field, unchanged: its name and that
    /// field.
    pub fn key_fields(&self, register: TableId) -> Vec<(&str, FieldId)> {
        let field_of = |(part, column): (usize, &usize)| {
            let origins: Vec<_> = match &self.flow {
                Some(flow) => {
                    flow.origins_of_key(part).into_iter().map(|(feed, place)| (&self.feeds[feed], place)).collect()
                }
                None => self.feeds.iter().map(|feed| (feed, Some(*column))).collect(),
            };
            let mut each =
                origins.into_iter().filter(|(feed, _)| feed.source.table.id == register).map(|(feed, place)| {
                    Some(feed.source.table.columns.get(feed.source_column_of(place?)?)?.id)
                        .filter(|_| !feed.source.is_changes())
                });
            let first = each.next()??;
            each.all(|other| other == Some(first)).then(|| (self.table().columns[*column].name.as_str(), first))
        };
        self.shape.options.key.iter().enumerate().filter_map(field_of).collect()
    }

    /// The fields of registers that its key is made from, as far as that cannot be NULL.
    pub(crate) fn key_sources(&self) -> BTreeSet<(TableId, FieldId)> {
        self.sources_of(
            self.shape.options.key.iter().copied().filter(|key| !self.table().columns[*key].nullable).collect(),
        )
    }

    fn sources_of(&self, columns: Vec<usize>) -> BTreeSet<(TableId, FieldId)> {
        let mut found = BTreeSet::new();
        let own = Vec::from_iter((0..).zip(self.key_first()).filter(|own| columns.contains(&own.1)).map(|own| own.0));
        let of_view = self.flow.as_ref().map(|flow| flow.sources_of(&own));
        for (number, feed) in self.feeds.iter().enumerate() {
            let mut places = match &of_view {
                Some(used) => used.iter().filter(|own| own.0 == number).map(|own| own.1).collect(),
                None => columns.clone(),
            };
            for step in feed.steps.iter().rev() {
                if let FeedStep::Project(exprs, _) = step {
                    places = places
                        .iter()
                        .filter_map(|place| exprs.get(*place))
                        .flat_map(collect_columns)
                        .map(|column| column.index())
                        .collect();
                }
            }
            let (source, places) = (&feed.source.table, places.iter().filter_map(|place| feed.columns.get(*place)));
            let used: Vec<_> = places.filter_map(|place| source.columns.get(*place)).collect();
            match feed.source.state() {
                None => found.extend(used.iter().map(|column| (source.id, column.id))),
                Some(state) => {
                    for (_, history) in state.generations().iter() {
                        found.extend(history.sources_of(
                            used.iter().filter_map(|column| history.table().column_index(&column.name)).collect(),
                        ));
                    }
                }
            }
        }
        found
    }
}
