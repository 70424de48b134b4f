//! Definitions that depend on others of the same transaction, and `CASCADE`.
//!
//! A dependant is defined again from its own text, once all that it reads is up to date: when a later step needs it, or
//! else at the end. So a script can still give it a new query itself.

use std::collections::BTreeSet;
use std::sync::Arc;

use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::merge_options::FROM_HORIZON;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::table::{Table, TableName};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::Transaction;
use super::apply::Wanted;
use crate::bind::Binder;
use crate::bind::show_create::Audience;
use crate::parse::{StateDefinition, ViewDefinition, Write, own_definition};
use crate::session::point::Point;

impl<'a> Transaction<'a> {
    pub(super) fn has_defined(&self, table: TableId) -> bool {
        self.definitions.last_change(table) == Some(self.own_commit())
    }

    /// A binder that knows its definitions so far. Its plans are for `own_point`, and are not to be run.
    pub(super) fn own_binder(&self) -> Binder<'a> {
        let mut binder = Binder::new(self.context, self.binder.caller.clone());
        (binder.definitions, binder.uncommitted) = (Some(self.definitions.clone()), self.postponed.histories.clone());
        binder
    }

    pub(super) fn own_point(&self) -> Point {
        Point {
            commit: if self.postponed.has_definitions { self.own_commit() } else { self.scope.point.commit },
            ..self.scope.point
        }
    }

    pub(super) fn audience(&self) -> Audience<'_> {
        Audience {
            definitions: &self.definitions,
            commit: CommitId::LATEST,
            schema: &self.scope.schema,
            zone: &self.scope.planner.zone,
        }
    }

    /// A query is stored with the definitions that its commit leaves, so those must not change after it is planned.
    pub(super) fn check_comes_before_its_users(&self, change: &DefinitionChange) -> Result<()> {
        let DefinitionChange::Replace(new) = change else { return Ok(()) };
        let is_alike =
            |old: &Arc<Table>| old.columns == new.columns && old.history() == new.history() && old.is_same_view(new);
        let user = (!self.definitions.live(new.id).is_ok_and(is_alike))
            .then(|| self.definitions.late_user_of(new.id, self.own_commit()));
        match user.flatten() {
            Some(user) => {
                Err(Error::invalid(format!("This script changes {} after {user} uses it. Change it first.", new.name)))
            }
            None => Ok(()),
        }
    }

    pub(super) fn cascade_if(&mut self, cascades: bool, name: &TableName) {
        self.postponed.cascading.extend(self.definitions.current(name).filter(|_| cascades).map(|table| table.id));
    }

    /// Each after all that it is derived from.
    fn in_order(&self, tables: impl IntoIterator<Item = TableId>) -> Vec<TableId> {
        let mut tables = Vec::from_iter(tables);
        tables.sort_by_cached_key(|id| (self.definitions.lineage(*id, CommitId::LATEST).len(), *id));
        tables
    }

    fn with_dependants(&self, tables: &BTreeSet<TableId>) -> Vec<TableId> {
        let all = self.definitions.tables(CommitId::LATEST).map(|table| table.id);
        self.in_order(all.filter(|id| !self.definitions.lineage(*id, CommitId::LATEST).is_disjoint(tables)))
    }

    pub(super) fn drop_tables(&mut self, tables: BTreeSet<TableId>, cascades: bool) -> Result<()> {
        let tables = if cascades { self.with_dependants(&tables) } else { self.in_order(tables) };
        tables.into_iter().rev().try_for_each(|id| self.define(DefinitionChange::Drop(id)))
    }

    /// Whether a change that cascades bears on a table.
    fn is_outdated(&self, table: &Table) -> bool {
        let Some(query) = table.query().filter(|query| query.bound_at < self.own_commit()) else { return false };
        let bears = |then: &Table, now: &Table| match now.history() {
            // Only a feed keeps what it took from an earlier definition.
            Some(_) => !now.extends(then) || (table.history().is_some() && table.materialized().is_none()),
            None if now.is_view() => true,
            None => query.fields.iter().filter(|(id, _)| *id == now.id).any(|(_, field)| {
                let [then, now] =
                    [then, now].map(|own| own.column_by_id(*field).map(|column| (&column.kind, column.nullable)));
                then != now
            }),
        };
        table.sources().filter(|id| self.postponed.cascading.contains(id) && self.has_defined(*id)).any(|id| {
            let [then, now] = [self.scope.point.commit, CommitId::LATEST].map(|at| self.definitions.version(id, at));
            then.zip(now).is_some_and(|((_, then), (_, now))| bears(then, now))
        })
    }

    async fn update(&mut self, id: TableId) -> Result<()> {
        let Ok(table) = self.definitions.live(id).cloned() else { return Ok(()) };
        if let Some(wanted) = self.wanted.remove(&table.name) {
            self.make_as(&table.name, wanted).await?;
        }
        let table = self.definitions.live(id)?.clone();
        let Some(query) = table.query() else { return Ok(()) };
        let given = self.postponed.unchanged.remove(&table.name);
        let takes_in_more = given.as_ref().map_or(Ok(false), |given| self.takes_in_more(query, given))?;
        if !takes_in_more && !self.is_outdated(&table) {
            return Ok(());
        }
        if self.owner().is_some() && !self.definitions.owns(&self.job.principal, &table) {
            return Err(Error::denied("CASCADE would reach another's table, which only an admin can change."));
        }
        if !self.job.principal.is_admin() && self.check_is_seen(&table).is_err() {
            return Err(Error::denied(format!(
                "CASCADE would reach a table that {} cannot read.",
                self.job.principal.name()
            )));
        }
        let sql = self.audience().text(query, false)?;
        let again = match (given, own_definition(&self.audience().statement(&table)?)?) {
            (Some(given), _) => given,
            (_, Write::CreateState(own)) => Wanted::State(StateDefinition { sql, ..own }),
            (_, Write::CreateView(own)) => Wanted::View(ViewDefinition { sql, ..own }),
            _ => return Ok(()),
        };
        self.postponed.creators.extend(
            (table.is_view() || query.is_personal)
                .then(|| (table.name.clone(), (query.creator.clone(), query.is_personal))),
        );
        let defined = self.replace_cascading(table.name.clone(), again).await;
        defined.map_err(|error| error.context(format!("The {} {} cannot be defined again", table.noun(), table.name)))
    }

    pub(super) async fn replace_cascading(&mut self, name: TableName, wanted: Wanted) -> Result<()> {
        // A 'from-horizon' in its text accepts only what was retired before that was written.
        if self.definitions.current(&name).is_some_and(|old| old.history().is_some() && self.definitions.has_base(old))
        {
            let message = format!(
                "It has rows from retired events, which deriving it again would lose. To accept that, replace it by hand with '{FROM_HORIZON}' = 'true'."
            );
            return Err(Error::new(ErrorKind::Precondition, message));
        }
        let (or_replace, cascades) = (true, true);
        match wanted {
            Wanted::State(own) => self.create_state(name, &StateDefinition { or_replace, cascades, ..own }).await,
            Wanted::View(own) => self.create_view(name, &ViewDefinition { or_replace, cascades, ..own }).await,
        }
    }

    /// Makes the definitions that are due of a table and of all that it is derived from.
    pub(super) fn bring_up_to_date(&mut self, name: TableName) -> BoxFuture<'_, Result<()>> {
        async move {
            if let Some(wanted) = self.wanted.remove(&name) {
                self.make_as(&name, wanted).await?;
            }
            let has_work =
                !self.postponed.cascading.is_empty() || !self.wanted.is_empty() || !self.postponed.unchanged.is_empty();
            let lineage = self
                .definitions
                .current(&name)
                .filter(|_| has_work)
                .map(|own| self.definitions.lineage(own.id, CommitId::LATEST));
            for id in self.in_order(lineage.unwrap_or_default()) {
                self.update(id).await?;
            }
            Ok(())
        }
        .boxed()
    }

    /// Comes after the last step.
    pub(crate) fn finish_definitions(&mut self) -> BoxFuture<'_, Result<()>> {
        async move {
            for id in self.with_dependants(&self.postponed.cascading) {
                self.update(id).await?;
            }
            let mut reshaped = self.postponed.reshaped.iter().filter_map(|id| self.definitions.live(*id).ok());
            reshaped.try_for_each(|view| self.check_has_no_user(view))?;
            self.definitions.check_dependants(self.own_commit(), self.defined())
        }
        .boxed()
    }
}
