//! A state table through time: one history for each definition that it has had.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, new_null_array};
use arrow::compute::kernels::zip::zip;
use arrow::compute::or;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::RwLock;

use super::History;
use super::changes::{Origin, Stretch, retyped};
use super::versions::Window;
use crate::definitions::Head;
use crate::disk::shared_file::BytesRead;
use crate::model::column::{Column, ColumnType};
use crate::model::error::{Error, ErrorKind, Result, unless_stalled};
use crate::model::ids::{CommitId, HistoryId};
use crate::model::table::Table;
use crate::state::runs::lookup::Found;

/// A definition, and the commit from which it answers. The first answers from commit 0.
pub(crate) type Generation = (CommitId, Arc<History>);

/// The histories of one state table.
#[derive(Debug, Default)]
pub struct StateTable {
    generations: RwLock<Arc<Vec<Generation>>>,
    /// If it only stands for another, of which it leaves out the earlier definitions.
    later_part: Option<LaterPart>,
}

#[derive(Debug)]
struct LaterPart {
    whole: Arc<StateTable>,
    first: Option<HistoryId>,
    /// That history, if it had no commit yet.
    uncommitted: Option<Arc<History>>,
}

impl StateTable {
    pub(crate) fn add(&self, since: CommitId, history: Arc<History>) {
        history.mark_committed();
        let mut generations = self.generations.write();
        let since = if generations.is_empty() { CommitId(0) } else { since };

        Arc::make_mut(&mut generations).push((since, history));
    }

    pub(crate) fn generations(&self) -> Arc<Vec<Generation>> {
        let Some(LaterPart { whole, first, uncommitted }) = &self.later_part else {
            return self.generations.read().clone();
        };
        let all = whole.generations();
        let mut later: Vec<_> = all.iter().skip_while(|(_, history)| Some(history.id()) != *first).cloned().collect();
        match later.first_mut() {
            Some((since, _)) => *since = CommitId(0),
            None => later.extend(uncommitted.clone().map(|history| (CommitId(0), history))),
        }
        Arc::new(later)
    }

    /// The table as if `definition` had been its first. `uncommitted` is its history, while its transaction is open.
    pub fn beginning_with(self: Arc<Self>, definition: &Table, uncommitted: Option<Arc<History>>) -> Arc<Self> {
        let later_part = Some(LaterPart { whole: self, first: definition.history(), uncommitted });
        Arc::new(Self { later_part, ..Self::default() })
    }

    /// Each history, with the commits for which it answers.
    pub(crate) fn spans(&self) -> Vec<(RangeInclusive<CommitId>, Arc<History>)> {
        let generations = self.generations();
        let each = generations.iter().enumerate();
        each.map(|(index, (since, history))| (*since..=last_commit_of(&generations, index), history.clone())).collect()
    }

    pub fn history_at(&self, commit: CommitId) -> Result<Arc<History>> {
        let generations = self.generations();
        Ok(generations[place(&generations, commit)?].1.clone())
    }

    /// Whether every definition so far has the key of `table`.
    pub fn always_had_key_of(&self, table: &Table) -> bool {
        self.generations().iter().all(|(_, history)| history.table().has_key_of(table))
    }

    /// The size of the files of all its histories.
    pub fn file_bytes(&self) -> u64 {
        self.generations().iter().map(|(_, history)| history.file_bytes()).sum()
    }

    /// The first commit that can be read, or 0 if nothing was retired.
    pub(crate) fn horizon(&self) -> CommitId {
        self.generations().iter().map(|(_, history)| history.removals().horizon).max().unwrap_or_default()
    }

    /// The last erasure or upgrade that files published from it must reflect. One that is later than `head` does not count,
    /// since only that head was taken before any row was read.
    pub(crate) fn last_erasure(&self, head: &Head) -> CommitId {
        let generations = self.generations();
        let each = generations.iter().filter(|(since, _)| *since <= head.commit).map(|(_, own)| own.removals().erasure);
        each.max().unwrap_or_default().min(head.definitions.last_erasure().max(head.definitions.last_upgrade()))
    }

    /// Fails if any of `commits` lies before the horizon. Commit 0 is allowed, since it finds nothing anyway.
    pub fn check_kept(&self, table: &Table, commits: &[CommitId]) -> Result<()> {
        let horizon = self.horizon();
        if commits.iter().any(|commit| (1..horizon.0).contains(&commit.0)) {
            Err(Error::retired(&table.name, horizon))
        } else {
            Ok(())
        }
    }

    /// No later commit changes the table.
    pub(crate) fn last_change(&self) -> CommitId {
        self.generations().last().map_or(CommitId(0), |(since, history)| history.last_input().max(*since))
    }

    /// Returns once the table can be read up to `commit`, which must be visible.
    pub fn reach(&self, commit: CommitId) -> BoxFuture<'static, Result<()>> {
        let generations = self.generations();
        async move {
            for (index, (_, history)) in generations.iter().enumerate().filter(|(_, (since, _))| *since <= commit) {
                // A stall of an earlier definition is ignored, since replacing that definition mended the table from
                // then on.
                match last_commit_of(&generations, index) {
                    last if last < commit => unless_stalled(history.reach(last).await)?,
                    _ => history.reach(commit).await?,
                }
            }
            Ok(())
        }
        .boxed()
    }

    /// The rows that the keys had at `commits`, in the given columns of `table`. Commit 0 finds
    /// nothing. It blocks.
    pub fn lookup(
        &self,
        table: &Table,
        keys: &[ArrayRef],
        commits: &[CommitId],
        columns: &[usize],
        read: &BytesRead,
    ) -> Result<Found> {
        let rows = commits.len();
        let fields: Vec<_> = columns.iter().map(|column| table.columns[*column].query_field()).collect();
        let mut all: Option<Found> = None;
        for (own, history) in self.spans() {
            let Some(commit) = commits.iter().find(|commit| commit.0 > 0 && own.contains(commit)) else { continue };
            let then = history.table();
            let lacking = fields.iter().find(|field| then.column_index(field.name()).is_none());
            let unlike = |what: String| {
                let message = format!(
                    "{} cannot be looked up at commit {commit}, since it had {what} until commit {}. Read it there by VERSION AS OF {commit}, or leave out the rows of that time.",
                    table.name,
                    own.end().0.saturating_add(1)
                );
                Error::new(ErrorKind::Stalled, message)
            };
            if !then.takes_keys_of(table) {
                return Err(unlike(format!("another key ({})", then.key().join(", "))));
            }
            if let Some(field) = lacking.filter(|_| !then.has_only_columns_of(table)) {
                return Err(unlike(format!("other columns, and none named {},", field.name())));
            }
            let commits: Vec<CommitId> =
                commits.iter().map(|at| if own.contains(at) { *at } else { CommitId(0) }).collect();
            let places: Vec<_> = fields.iter().map(|field| history.table().column_index(field.name())).collect();
            // An integer that the earlier type cannot hold becomes NULL, which finds nothing.
            let narrowed = |(values, column): (&ArrayRef, &Column)| match column.kind {
                ColumnType::Int => arrow::compute::cast(values, &column.kind.arrow()),
                _ => Ok(values.clone()),
            };
            let keys = keys.iter().zip(then.key_columns()).map(narrowed).collect::<Result<Vec<_>, _>>()?;
            let mut found =
                history.lookup(&keys, &commits, &places.iter().flatten().copied().collect::<Vec<_>>(), read)?;
            let mut fetched = found.columns.iter();
            let each = fields.iter().zip(places).map(|(field, place)| {
                let stored = place.and_then(|_| fetched.next());
                let values = retyped(stored, field.data_type(), rows)?;
                match stored.is_some_and(|stored| stored.null_count() < values.null_count()) {
                    true => Err(unlike(format!("values of another type in {}", field.name()))),
                    false => Ok(values),
                }
            });
            found.columns = each.collect::<Result<_>>()?;
            if let Some(earlier) = all {
                let both = found.columns.iter().zip(&earlier.columns);
                found.columns =
                    both.map(|(later, earlier)| zip(&found.matched, later, earlier)).collect::<Result<_, _>>()?;
                found.matched = or(&found.matched, &earlier.matched)?;
            }
            all = Some(found);
        }
        Ok(all.unwrap_or_else(|| Found {
            columns: fields.iter().map(|field| new_null_array(field.data_type(), rows)).collect(),
            matched: BooleanArray::from(vec![false; rows]),
        }))
    }

    /// The first stretch of a window, which must not be empty.
    pub(crate) fn stretch(&self, Window { after, through }: Window) -> Result<Stretch> {
        let (generations, first) = (self.generations(), after.next());
        let index = place(&generations, first)?;
        let (since, history) = generations[index].clone();
        if since == first {
            generations[index - 1].1.check_not_stalled(after)?;
            let from = Origin::Replaced(generations[index - 1].1.clone());
            return Ok(Stretch { window: Window { after, through: first }, history, from });
        }
        let through = through.min(last_commit_of(&generations, index));
        history.check_not_stalled(through).and_then(|()| history.stretch(Window { after, through }))
    }
}

fn place(generations: &[Generation], commit: CommitId) -> Result<usize> {
    let count = generations.partition_point(|(since, _)| *since <= commit);
    count.checked_sub(1).ok_or_else(|| Error::internal("A state table has no history."))
}

fn last_commit_of(generations: &[Generation], index: usize) -> CommitId {
    generations.get(index + 1).map_or(CommitId::LATEST, |(since, _)| since.previous())
}
