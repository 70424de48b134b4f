//! Erasure and retention: the two ways in which the past is changed, and what they mean for derived state.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Definitions;
use super::source::Unseen;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, HistoryId, TableId};
use crate::model::table::Table;

/// The record of an erasure. It holds nothing of what was erased, nor of how that was found.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Erasure {
    /// A register, or a state table whose base loses keys.
    pub table: TableId,
    pub reason: String,
    /// None, if whole rows are gone.
    pub columns: Vec<String>,
    pub row_count: u64,
    /// The first commit that it changed.
    pub first: CommitId,
    /// The last commit that was searched.
    pub through: CommitId,
    /// The slots of the keys that each base loses.
    pub slots: Vec<(HistoryId, Vec<i64>)>,
    /// The state tables whose bases may still hold the values. It is not finished until each has had its own erasure.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub open_bases: Vec<TableId>,
    /// For an erasure from a base, the commits of the earlier ones that waited for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub settles: Vec<CommitId>,
    /// The other tables that held an erased text.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also_in: Vec<TableId>,
}

/// The record that a register's oldest events were dropped.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Retirement {
    pub table: TableId,
    /// The last commit whose events are dropped, and the first that can still be read.
    pub horizon: CommitId,
    /// The state tables of this commit have stored their rows at the horizon.
    pub(crate) prepared_at: CommitId,
}

/// What one definition of a state table must reflect.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Removals {
    /// The last commit that makes it start over: an erasure from anything that it is derived from, or an upgrade.
    pub erasure: CommitId,
    /// Its rows at this commit cannot be derived again, as their events are gone.
    pub base: CommitId,
    /// It had ended by then, so it has no rows there.
    pub is_void: bool,
    /// The first commit at which it can be read.
    pub horizon: CommitId,
    /// Each with the commit that erased its key from the base.
    pub slots: Vec<(CommitId, i64)>,
    /// It may be read without the events that it skipped up to this commit.
    pub accepted_skips: CommitId,
    /// Where the followed registers that it reads lack changes.
    pub unseen: Vec<Unseen>,
}

impl Definitions {
    /// Oldest first, each with its commit.
    pub fn erasures(&self) -> &[(CommitId, Arc<Erasure>)] {
        &self.erasures
    }

    /// The bases that the erasure in `commit` still waits for.
    pub fn open_bases(&self, commit: CommitId, erasure: &Erasure) -> Vec<TableId> {
        let is_settled = |base: &TableId| {
            self.erasures.iter().any(|(_, later)| later.table == *base && later.settles.contains(&commit))
        };
        erasure.open_bases.iter().copied().filter(|base| !is_settled(base)).collect()
    }

    /// Whether a definition of a state table has rows that cannot be derived again.
    pub fn has_base(&self, table: &Table) -> bool {
        self.removals(table).base.0 > 0 && table.materialized().is_none_or(|own| own.keeps_base)
    }

    /// How far a definition of a state table is derived unasked. A view may have been dropped because it took too long.
    pub(crate) fn worth_reaching(&self, table: &Table, head: CommitId) -> CommitId {
        let is_dropped_view = table.materialized().is_some() && self.live(table.id).is_err();
        if is_dropped_view { CommitId(0) } else { self.end_of(table).map_or(head, CommitId::previous) }
    }

    pub fn last_erasure(&self) -> CommitId {
        self.erasures.last().map_or(CommitId(0), |(commit, _)| *commit)
    }

    /// A definition's table, and all that it is derived from by any definition up to `at`.
    pub fn ancestry(&self, table: &Table, at: CommitId) -> BTreeSet<TableId> {
        let (mut found, mut pending) = (BTreeSet::from([table.id]), Vec::from_iter(table.sources()));
        while let Some(id) = pending.pop() {
            if found.insert(id) {
                pending.extend(
                    self.versions(id).filter(|(since, _)| *since <= at).flat_map(|(_, source)| source.sources()),
                );
            }
        }
        found
    }

    /// Each definition of a state table that holds anything of `source`, dropped ones too, and since when it held.
    pub fn derived_from(&self, source: TableId) -> impl Iterator<Item = (CommitId, &Arc<Table>)> {
        self.generations().filter(move |(_, table)| self.ancestry(table, CommitId::LATEST).contains(&source))
    }

    /// A table, and every state table that is or was derived from it.
    pub fn with_derived(&self, table: TableId) -> BTreeSet<TableId> {
        self.derived_from(table).map(|(_, derived)| derived.id).chain([table]).collect()
    }

    fn retirements_of<'a>(
        &'a self,
        table: &'a Table,
        since: CommitId,
    ) -> impl Iterator<Item = &'a (CommitId, Retirement)> {
        self.retirements
            .iter()
            .filter(move |(commit, retired)| self.ancestry(table, since.max(*commit)).contains(&retired.table))
    }

    /// The first commit at which a table can be read, by its latest definition. It is 0 if nothing was retired.
    pub fn horizon(&self, table: &Table) -> CommitId {
        self.retirements_of(table, CommitId::LATEST).map(|(_, retired)| retired.horizon).max().unwrap_or_default()
    }

    pub(crate) fn removals(&self, table: &Table) -> Removals {
        let own = self.versions(table.id).find(|(_, version)| version.history() == table.history());
        let (since, mut removals) = (own.map_or(CommitId::LATEST, |(since, _)| since), Removals::default());
        let end = own.and_then(|_| self.end_of(table)).unwrap_or(CommitId::LATEST);
        for (commit, Retirement { horizon, .. }) in self.retirements_of(table, since) {
            removals.horizon = removals.horizon.max(*horizon);
            removals.base = removals.base.max(if *commit > since { end.min(*horizon) } else { CommitId(0) });
        }
        let ever = self.ancestry(table, CommitId::LATEST);
        let mut erasures = self.erasures.iter().filter(|(_, erasure)| ever.contains(&erasure.table));
        for (commit, erasure) in erasures.clone() {
            let slots = erasure.slots.iter().filter(|(history, _)| Some(*history) == table.history());
            removals.slots.extend(slots.flat_map(|(_, slots)| slots).map(|slot| (*commit, *slot)));
        }
        let latest =
            erasures.rfind(|(commit, erasure)| self.ancestry(table, since.max(*commit)).contains(&erasure.table));
        let upgrade = self.last_upgrade_of(|(_, history)| Some(*history) == table.history());
        let sources = self.behind_views(own.map_or(table, |(_, stored)| stored));
        Removals {
            erasure: latest.map_or(upgrade, |(commit, _)| upgrade.max(*commit)),
            is_void: removals.base == end,
            accepted_skips: self.accepted_skips.get(&table.id).copied().unwrap_or_default().max(self.last_upgrade()),
            unseen: sources.iter().flat_map(|source| self.unseen(source.id)).cloned().collect(),
            ..removals
        }
    }

    /// The state tables with rows at a horizon that events of `source` may have gone into, from `commit` on.
    pub fn bases_with(&self, source: TableId, commit: CommitId) -> Vec<&Arc<Table>> {
        self.derived_from(source)
            .map(|(_, table)| table)
            .filter(|table| {
                let Removals { base, is_void, .. } = self.removals(table);
                !is_void && base >= commit.max(CommitId::FIRST) && self.has_base(table)
            })
            .collect()
    }

    pub(crate) fn check_retirement(&self, retirement: &Retirement) -> Result<()> {
        if let Some((name, _)) = self.tags(CommitId::LATEST).find(|(_, tag)| tag.commit < retirement.horizon) {
            let message =
                format!("The tag '{name}' names a point that would be retired. Delete it first, or retire less.");
            return Err(Error::new(ErrorKind::Precondition, message));
        }
        if let Some((by, commit)) = self.revert_across(retirement.table, retirement.horizon) {
            let message = format!(
                "Commit {commit} is reverted by commit {by}, and cannot be retired without that. Retire less, or more."
            );
            return Err(Error::new(ErrorKind::Precondition, message));
        }
        match self.derived_from(retirement.table).find(|(since, _)| *since > retirement.prepared_at) {
            Some((_, table)) => Err(Error::new(
                ErrorKind::Conflict,
                format!("{} was defined meanwhile. Nothing was retired: run it again.", table.name),
            )),
            None => Ok(()),
        }
    }

    pub(super) fn check_is_not_retired(&self, commit: CommitId) -> Result<()> {
        let retired = self.retirements.iter().map(|(_, retired)| retired).filter(|retired| retired.horizon > commit);
        match retired
            .max_by_key(|retired| retired.horizon)
            .and_then(|retired| Some((self.version(retired.table, commit)?.1, retired.horizon)))
        {
            Some((table, horizon)) => Err(Error::retired(&table.name, horizon)),
            None => Ok(()),
        }
    }

    /// Its history may have been built from events that are gone by now.
    pub(super) fn check_not_retired_since(&self, table: &Table, planned: CommitId) -> Result<()> {
        if table.history().is_some()
            && self.retirements_of(table, CommitId::LATEST).any(|(commit, _)| *commit > planned)
        {
            let message = format!("History was retired while {} was built. Nothing was committed.", table.name);
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(())
    }
}
