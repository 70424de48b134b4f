//! How a view goes on counting events that are retired.
//!
//! A view of state tables needs nothing for that: it can be derived again from their bases. One that reads the register itself
//! can keep a base only if its memory is running totals, one for each of its keys. Any other step would keep the retired rows.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, BooleanArray, Int64Array, RecordBatch, new_null_array};
use datafusion::physical_expr::expressions::Column;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::events::{self, with_commits};
use super::hidden::Hidden;
use super::index::Writer;
use super::round::{Round, Stretch};
use super::rows::Transform;
use super::{Flow, Work};
use crate::definitions::Definitions;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;
use crate::model::table::Table;
use crate::state::history::feed::{Derivation, FeedStep};
use crate::state::history::{History, Layout};
use crate::state::runs::Run;
use crate::state::runs::sorted::BATCH_ROWS_MAX;

/// The step whose totals are a view's base.
pub(super) struct Keeping {
    pub step: usize,
    /// For each column of the table's key, its place in the step's.
    pub key: Vec<usize>,
    /// What the totals are. The rest of the flow may change.
    pub signature: String,
}

/// The totals of each key at a horizon.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "R: Deserialize<'de>"))]
pub(crate) struct Base<R = Arc<Run>> {
    pub commit: CommitId,
    signature: String,
    pub run: Option<R>,
}

impl<R> Base<R> {
    pub(super) fn with<S>(&self, run: Option<S>) -> Base<S> {
        Base { commit: self.commit, signature: self.signature.clone(), run }
    }
}

/// An entry from which its key can be told without knowing its types.
pub(super) fn joined_with_length(key: &[u8], row: &[u8]) -> Vec<u8> {
    [key, row, &(key.len() as u32).to_be_bytes()].concat()
}

pub(super) fn split_by_length(entry: &[u8]) -> (&[u8], &[u8]) {
    let (both, length) =
        entry.split_last_chunk().map_or((entry, 0), |(both, length)| (both, u32::from_be_bytes(*length)));
    both.split_at(both.len().min(length as usize))
}

impl Flow {
    /// For a part of the key of its base: each feed, and which of its columns goes there unchanged, if one does.
    pub(crate) fn origins_of_key(&self, part: usize) -> Vec<(usize, Option<usize>)> {
        let mut open = Vec::from_iter(self.base.as_ref().map(|base| (base.step, base.key.get(part).copied())));
        let mut origins = Vec::new();
        while let Some((step, mut place)) = open.pop() {
            match &self.steps[step].work {
                Work::Source { feed, .. } => origins.push((*feed, place)),
                Work::Transform(Transform::Feed(FeedStep::Project(exprs, _))) => {
                    place = place.and_then(|place| Some(exprs[place].downcast_ref::<Column>()?.index()))
                }
                Work::Transform(Transform::Feed(FeedStep::Unnest(lists, _))) => {
                    place = place.filter(|place| !lists.contains(place))
                }
                _ => {}
            }
            // A lookup adds columns that its input lacks.
            let within = |input: usize| place.filter(|place| *place < self.steps[input].schema.fields().len());
            open.extend(self.steps[step].inputs.iter().map(|input| (*input, within(*input))));
        }
        origins
    }
}

impl Derivation {
    /// The tables of which a view needs the whole past, and not only the rows.
    pub fn needs_past_of(&self) -> Vec<&Arc<Table>> {
        let Some(flow) = &self.flow else { return Vec::new() };
        let read = flow.steps.iter().filter_map(|step| match step.work {
            Work::Source { feed, is_state: false } => Some(&self.feeds[feed].source.table),
            _ => None,
        });
        read.chain(flow.lookups().map(|(_, table)| table)).collect()
    }
}

impl History {
    /// Visits a base's entries in batches, as keys and totals.
    fn each_in_base(
        &self,
        base: &Base,
        stop: &CancellationToken,
        mut visit: impl FnMut([BinaryArray; 2]) -> Result<()>,
    ) -> Result<()> {
        let mut held = Vec::new();
        let mut hand_on = |held: &mut Vec<Vec<u8>>| {
            let parts = std::mem::take(held);
            let (keys, totals): (Vec<_>, Vec<_>) = parts.iter().map(|entry| split_by_length(entry)).unzip();
            if keys.is_empty() { Ok(()) } else { visit([keys, totals].map(BinaryArray::from_iter_values)) }
        };
        self.storage()?.each_entry(base.run.as_slice(), stop, |entry, _| {
            held.push(entry.to_vec());
            if held.len() == BATCH_ROWS_MAX { hand_on(&mut held) } else { Ok(()) }
        })?;
        hand_on(&mut held)
    }

    fn base_of<'a>(&self, flow: &'a Flow, layout: &'a Layout) -> Result<Option<(&'a Keeping, &'a Base)>> {
        let Some(base) = layout.hidden.bases.iter().find(|base| base.commit == layout.removed.base) else {
            return Ok(None);
        };
        let unfit = || {
            let message = format!("The base of {} no longer fits its query. Replace it.", self.table().name);
            Error::new(ErrorKind::Stalled, message)
        };
        flow.base.as_ref().filter(|own| own.signature == base.signature).map(|own| Some((own, base))).ok_or_else(unfit)
    }

    /// Gives a first round the totals of the base, if there is one, and says after which commit its events begin.
    pub(super) fn begin_at_base(
        &self,
        round: &mut Round,
        flow: &Flow,
        layout: &Layout,
        stop: &CancellationToken,
    ) -> Result<CommitId> {
        let Some((keeping, base)) = self.base_of(flow, layout)? else { return Ok(CommitId(0)) };
        self.each_in_base(base, stop, |[keys, totals]| {
            let count = keys.iter().len();
            let orders = with_commits(&keys, &vec![base.commit.0; count]);
            round.gather(keeping.step, events::batch(orders, totals, Int64Array::from_value(1, count), 0)?)
        })?;
        Ok(base.commit)
    }

    /// What a view starts over from: its base at `commit`, less the entries at the `erased` places.
    pub(crate) fn hidden_at_base(
        &self,
        from: &Hidden,
        commit: CommitId,
        erased: &HashSet<i64>,
        stop: &CancellationToken,
    ) -> Result<Hidden> {
        let mut hidden = Hidden::default();
        if let Some(base) = from.bases.iter().find(|base| base.commit == commit) {
            let (mut writer, mut places) = (Writer::new(self.storage()?, 0), 0..);
            self.storage()?.each_entry(base.run.as_slice(), stop, |entry, weight| {
                writer.add(
                    entry,
                    &[],
                    if places.next().is_some_and(|place| erased.contains(&place)) { 0 } else { weight },
                )
            })?;
            hidden.bases.push(base.with(writer.finish()?.map(Arc::new)));
        }
        Ok(hidden)
    }

    /// The places in the base of the keys that `is_erased` picks. It gets the table's columns, with values only in the key.
    pub(crate) fn places_in_base(
        &self,
        flow: &Flow,
        mut is_erased: impl FnMut(&RecordBatch) -> Result<BooleanArray>,
    ) -> Result<Option<Vec<i64>>> {
        let (layout, mut places, mut start) = (self.layout(), Vec::new(), 0);
        let Some((keeping, base)) = self.base_of(flow, &layout)? else { return Ok(None) };
        self.each_in_base(base, &self.context.stop, |[keys, _]| {
            let (count, key) = (keys.iter().len(), flow.keyed(keeping.step)?.key.decode(keys.iter().flatten())?);
            let mut columns: Vec<ArrayRef> =
                self.table().columns.iter().map(|own| new_null_array(&own.kind.arrow(), count)).collect();
            self.shape
                .options
                .key
                .iter()
                .zip(&keeping.key)
                .for_each(|(column, place)| columns[*column] = key[*place].clone());
            columns.iter_mut().zip(&self.table().columns).filter(|(_, own)| own.is_hidden_key()).for_each(
                |(values, _)| {
                    *values = Arc::new(keys.clone());
                },
            );
            let picked =
                is_erased(&RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|own| ("", own, true)))?)?;
            places.extend(
                (start..).zip(&picked).filter(|(_, is_picked)| *is_picked == Some(true)).map(|(place, _)| place),
            );
            start += count as i64;
            Ok(())
        })?;
        Ok(Some(places))
    }

    /// Fails if retiring the register's events would leave them in a step of this view.
    pub(crate) fn check_can_retire(&self, register: &Table, definitions: &Definitions) -> Result<()> {
        let needs = |table: &Arc<Table>| definitions.ancestry(table, CommitId::LATEST).contains(&register.id);
        if self.flow.as_ref().is_some_and(|flow| !flow.keeps_base())
            && self.derivation().needs_past_of().into_iter().any(needs)
        {
            let message = format!(
                "The materialized view {} needs the rows of {} themselves, so they cannot be retired up to a point at which it existed. Only running totals by the view's key, and views of state tables, can do without them.",
                self.table().name,
                register.name
            );
            return Err(Error::new(ErrorKind::Precondition, message));
        }
        Ok(())
    }

    /// Stores the totals at `horizon`, before the events go.
    pub(crate) async fn prepare_base(self: &Arc<Self>, horizon: CommitId) -> Result<()> {
        let (history, feeding) = (self.clone(), self.hold_feeding().await);
        spawn_blocking(move || {
            let (_feeding, layout, stop) = (feeding, history.layout(), &history.context.stop);
            let Some((flow, keeping)) = history.flow.as_ref().and_then(|flow| Some((flow, flow.base.as_ref()?))) else {
                return Ok(());
            };
            let (storage, mut round) = (history.storage()?, Round::new(&history, flow, stop));
            let after = history.begin_at_base(&mut round, flow, &layout, stop)?;
            if after >= horizon {
                return Ok(());
            }
            let stretch = Stretch { after, through: horizon, floor: horizon, is_first: true };
            round.run(stretch, (storage, &[]), keeping.step)?;
            let (mut portions, mut writer) =
                (round.take(keeping.step).finish(usize::MAX, false)?, Writer::new(storage, 0));
            while let Some(portion) = portions.next()? {
                portion.each_key(|key, events| {
                    let totals = flow.keyed(keeping.step)?.operator.sum_up(events)?;
                    writer.add(&joined_with_length(key, &totals), &[], 1)
                })?;
            }
            let run = writer.finish()?.map(Arc::new);
            history.update(|layout| {
                let base = layout.removed.base;
                layout.hidden.bases.retain(|own| own.commit == base);
                layout.hidden.bases.push(Base { commit: horizon, signature: keeping.signature.clone(), run });
            });
            history.checkpoint()
        })
        .await?
    }
}
