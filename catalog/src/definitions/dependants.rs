//! What a new definition of a table must keep for the queries that were stored before it.

use std::sync::Arc;

use super::proposal_kind::ProposalKind;
use super::{DefinitionChange, Definitions};
use crate::model::column::Column;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, TableId};
use crate::model::table::{BoundQuery, Table, TableKind};

const KIND: &str = "the proposal kind";
const POLICY: &str = "the policy";
const LIMIT: &str = "the limit on APPROVE of";

/// `user` is in the words of [`Definitions::user_of`].
pub fn way_past(user: &str) -> &'static str {
    if [KIND, POLICY, LIMIT].iter().any(|start| user.starts_with(start)) {
        "Replace or drop that first"
    } else {
        "Replace or drop that first, or add CASCADE"
    }
}

pub(super) fn cannot_go(column: &Column, table: &Table, why: &str) -> Error {
    let verb = if table.successor_of(column.id) == column.id { "dropped" } else { "converted" };
    let message = format!("The column {} of {} cannot be {verb}, because {why}.", column.name, table.name);
    Error::new(ErrorKind::Precondition, message)
}

fn is_bound_before(table: &Table, commit: CommitId) -> bool {
    table.query().is_some_and(|query| query.bound_at < commit)
}

impl Definitions {
    /// A table or a kind of proposal that uses a table, and was planned before `commit`, in words.
    pub fn user_of(&self, id: TableId, commit: CommitId) -> Option<String> {
        let names_it = |query: &BoundQuery| query.bound_at < commit && query.tables.iter().any(|(_, own)| *own == id);
        let writes_it = |kind: &ProposalKind| kind.carry_out.iter().any(|own| own.register == id);
        let kind = || self.kind_that(|kind| kind.queries().any(names_it) || writes_it(kind));
        self.table_that(names_it).or_else(kind).or_else(|| self.right_that(Some(id), names_it))
    }

    /// A table or a kind of proposal whose query was planned in `commit` with what that had made of a table, in words.
    pub fn late_user_of(&self, id: TableId, commit: CommitId) -> Option<String> {
        let reads_it = |query: &BoundQuery| {
            query.bound_at == commit && query.tables.iter().any(|(_, own)| self.lineage(*own, commit).contains(&id))
        };
        self.table_that(reads_it).or_else(|| self.kind_that(|kind| kind.queries().any(reads_it)))
    }

    fn table_that(&self, is_wanted: impl Fn(&BoundQuery) -> bool) -> Option<String> {
        let table = self.tables(CommitId::LATEST).find(|table| table.query().is_some_and(&is_wanted))?;
        Some(format!("the {} {}", table.noun(), table.name))
    }

    /// A policy stays when its own table goes, as the past can still be read. So those of `going` do not count.
    fn right_that(&self, going: Option<TableId>, is_wanted: impl Fn(&BoundQuery) -> bool) -> Option<String> {
        let policy = self.access.policies().iter().find_map(|((table, name), policy)| {
            let table = self.live(*table).ok().filter(|table| Some(table.id) != going)?;
            is_wanted(&policy.condition.query).then(|| format!("{POLICY} {name} on {}", table.name))
        });
        let mut limited = self.access.all_holdings().filter(|(_, own)| {
            own.grants.values().flat_map(|grant| &grant.limits).any(|limit| is_wanted(&limit.query))
        });
        policy.or_else(|| limited.next().map(|(name, _)| format!("{LIMIT} {name}")))
    }

    fn kind_that(&self, is_wanted: impl Fn(&ProposalKind) -> bool) -> Option<String> {
        let (name, _) = self.proposal_kinds(CommitId::LATEST).find(|(_, kind)| is_wanted(kind))?;
        Some(format!("{KIND} {name}"))
    }

    /// A materialized view from before `commit` that is wanted, or reads a plain view that is.
    fn materialized_user(&self, commit: CommitId, is_wanted: impl Fn(&Table) -> bool) -> Option<&Arc<Table>> {
        let mut views =
            self.tables(CommitId::LATEST).filter(|own| own.materialized().is_some() && is_bound_before(own, commit));
        views.find(|view| {
            self.behind_views(view).into_iter().filter(|own| own.is_view()).chain([*view]).any(|own| is_wanted(own))
        })
    }

    /// The columns that a view has gained after `bound_at`, up to `at`.
    pub fn gained_columns(&self, view: TableId, bound_at: CommitId, at: CommitId) -> Vec<&String> {
        let later = self.versions(view).filter(|(since, _)| bound_at < *since && *since <= at);
        later
            .flat_map(|(_, own)| if let TableKind::View { added, .. } = &own.kind { &added[..] } else { &[] })
            .collect()
    }

    /// Fails if the `changes` of `commit`, which are applied, leave an earlier query without what it was planned with.
    pub fn check_dependants<'a>(
        &self,
        commit: CommitId,
        changes: impl IntoIterator<Item = &'a DefinitionChange>,
    ) -> Result<()> {
        for change in changes {
            if let DefinitionChange::Replace(table) = change
                && let (Some((_, old)), Ok(new)) = (self.version(table.id, commit.previous()), self.live(table.id))
            {
                if new.is_register() {
                    self.check_columns_kept(commit, old, new)?
                } else {
                    self.check_rows_kept(commit, old, new)?
                }
            }
        }
        Ok(())
    }

    fn check_columns_kept(&self, commit: CommitId, old: &Table, new: &Table) -> Result<()> {
        for column in &old.columns {
            let uses = |query: &BoundQuery| query.bound_at < commit && query.fields.contains(&(new.id, column.id));
            let fills = |kind: &ProposalKind| {
                kind.carry_out.iter().any(|own| own.register == new.id && own.fields.contains(&column.id))
            };
            match new.column_by_id(column.id) {
                None => {
                    let kind = || self.kind_that(|kind| kind.queries().any(uses) || fills(kind));
                    if let Some(user) = self.table_that(uses).or_else(kind).or_else(|| self.right_that(None, uses)) {
                        return Err(cannot_go(column, new, &format!("{user} uses it. {}", way_past(&user))));
                    }
                }
                Some(now) if now.nullable != column.nullable || (now.kind != column.kind && !now.kind.is_nested()) => {
                    if let Some(user) = self.materialized_user(commit, |own| own.query().is_some_and(uses)) {
                        let message = format!(
                            "The column {} of {} must keep its type and its NOT NULL, because the materialized view {} uses it. Replace or drop that first, or add CASCADE.",
                            column.name, new.name, user.name
                        );
                        return Err(Error::new(ErrorKind::Precondition, message));
                    }
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    fn check_rows_kept(&self, commit: CommitId, old: &Table, new: &Table) -> Result<()> {
        let name = &new.name;
        let message = if let Some(user) =
            self.materialized_user(commit, |used| used.id == new.id && !new.is_same_view(old))
        {
            format!(
                "The query of {name} cannot change, because the materialized view {} uses it. Replace or drop that first, or add CASCADE.",
                user.name
            )
        } else if let Some(user) = self.user_of(new.id, commit).filter(|_| !new.extends(old)) {
            format!(
                "{name} must keep its key, and each column with its type, because {user} uses it. {}.",
                way_past(&user)
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Precondition, message))
    }
}
