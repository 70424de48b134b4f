//! `CREATE STATE TABLE` and `CREATE MATERIALIZED VIEW`.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use asofdb_catalog::commit::Change;
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::merge_options::{FROM_HORIZON, KIND_COLUMN, MergeOptions};
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::formats::{EXPOSE, Format};
use asofdb_catalog::model::ids::{CommitId, HistoryId, TableId};
use asofdb_catalog::model::table::{Freshness, Materialized, Table, TableKind, TableName};
use asofdb_catalog::state::history::feed::Derivation;
use asofdb_catalog::state::history::retractions::{check_can_retract, check_lookups, with_row_kinds};
use asofdb_catalog::state::history::view::Explained;

use super::Transaction;
use crate::derive::feeds::state_feeds;
use crate::derive::view::table::{Compiled, is_option_of_views};
use crate::parse::{StateDefinition, Write};
use crate::translate::scope::Purpose;

impl Transaction<'_> {
    /// The table, with the id that a new one would get, and how it is derived.
    async fn plan_state(&mut self, name: TableName, own: &StateDefinition, id: TableId) -> Result<(Table, Derivation)> {
        // A table that answers for the past shows what was known then. Any other derives from today's definitions.
        let takes_latest = !self.definitions.readable(&name).is_empty();
        let mut given = own.options.clone();
        let freshness =
            given.remove("freshness").map_or_else(|| Ok(Freshness::default()), |text| Freshness::parse(&text))?;
        let table = |columns, key, options, query, materialized| {
            let kind = TableKind::State { history: HistoryId(id.0), freshness, key, options, query, materialized };
            Table { id, name, columns, kind }
        };
        if !own.is_materialized {
            let mut options = given.clone();
            let planned = match self.bind_feeds(&own.sql, &mut options, Purpose::Feed, takes_latest).await {
                Ok((plan, query)) => {
                    state_feeds(plan, &*self.context.planner(&query.time_zone)?).map(|fed| (fed, query))
                }
                Err(error) => Err(error),
            };
            // With no option that speaks of merging, a query that gives other than one record for an event means its own rows.
            let may_be_view = options.keys().all(|name| is_option_of_views(name));
            match planned {
                Ok(((_, feeds), _)) if may_be_view && feeds.iter().any(|feed| feed.unnests()) => {}
                Ok(((fields, feeds), query)) => {
                    let columns = MergeOptions::columns(&fields, &own.key, &options)?;
                    let table = table(columns, own.key.clone(), options, query, None);
                    let table = with_row_kinds(&table, &feeds, fields.find(KIND_COLUMN).is_some())?.unwrap_or(table);
                    check_can_retract(&table, &feeds).and(check_lookups(&table, &feeds))?;
                    return Ok((table, feeds.into()));
                }
                Err(error) if error.kind() == ErrorKind::Invalid && may_be_view => {}
                Err(error) => return Err(error),
            }
        }
        let (plan, query) = self.bind(&own.sql, &mut given, Purpose::Materialize).await?;
        let compiled = Compiled::of(plan, &*self.context.planner(&query.time_zone)?).await?;
        let (columns, key) = compiled.table(&own.key, &given)?;
        let derivation = compiled.finish(&columns, &key)?;
        let keeps_base = derivation.flow.as_ref().is_some_and(|flow| flow.keeps_base());
        let materialized = Materialized { is_key_stated: !own.key.is_empty(), keeps_base };
        Ok((table(columns, key, given, query, Some(materialized)), derivation))
    }

    pub(super) async fn create_state(&mut self, name: TableName, own: &StateDefinition) -> Result<()> {
        let store = self.context.store();
        let replaced =
            self.definitions.current(&name).filter(|old| own.or_replace && old.history().is_some()).map(|old| old.id);
        let (mut table, derivation) = self.plan_state(name, own, store.tables().new_id()).await?;
        if let TableKind::State { query, .. } = &mut table.kind
            && let Some(kept) = self.postponed.creators.remove(&table.name)
        {
            (query.creator, query.is_personal) = kept;
        }
        let is_personal = |own: &Table| own.query().is_some_and(|query| query.is_personal);
        if let Some(source) =
            self.definitions.behind_views(&table).into_iter().find(|own| is_personal(own) && !is_personal(&table))
        {
            return Err(Error::new(
                ErrorKind::Precondition,
                format!(
                    "{} is a person's own, and {} would give more of it than she may read. First take it over, by CREATE OR REPLACE.",
                    source.name, table.name
                ),
            ));
        }
        if replaced.is_some_and(|id| self.has_defined(id)) {
            return Err(Error::invalid(format!("This script defines {} twice.", table.name)));
        }
        let table = Arc::new(Table { id: replaced.unwrap_or(table.id), ..table });
        let needed = if derivation.flow.is_some() { derivation.needs_past_of() } else { vec![&table] };
        let horizon = needed.into_iter().map(|table| self.definitions.horizon(table)).max().unwrap_or_default();
        if horizon.0 > 0 && own.options.get(FROM_HORIZON).is_none_or(|value| value != "true") {
            return Err(Error::new(
                ErrorKind::Precondition,
                format!(
                    "Events up to commit {horizon} that {} would be derived from were retired, so its sums would be short. To accept that, give '{FROM_HORIZON}' = 'true'.",
                    table.name
                ),
            ));
        }
        let change =
            if replaced.is_some() { DefinitionChange::Replace } else { DefinitionChange::Create }(table.clone());
        self.cascade_if(own.cascades, &table.name);
        self.note(&change)?;
        self.job.building.lock().clone_from(&derivation.flow);
        let (at, is_trial) = (self.point_of_rows().commit, self.trial_at.is_some());
        let (is_postponed, id) = (self.reads_unbuilt(&table), table.id);
        if is_postponed {
            derivation
                .flow
                .iter()
                .flat_map(|flow| flow.lookups())
                .try_for_each(|(_, own)| self.check_keeps_key(own))?;
        }
        let history = store.tables().new_history(table, derivation, is_trial)?;
        if is_postponed {
            self.postponed.unbuilt.insert(id);
        } else {
            history.reach(at).await?;
            // A proposer does not get the cause: it may quote a value, and no receipt would record that.
            history
                .check_query_runs(at)
                .map_err(|error| Error::invalid(error.with_cause(|_| !is_trial).to_string()))?;
        }
        self.postponed.histories.push(history.clone());
        self.changes.push(Change::DefineState(change, history));
        Ok(())
    }

    /// Unlike the other options, it changes no row, so the table keeps its history.
    pub(super) fn expose_state(&mut self, table: &Table, list: &str) -> Result<()> {
        let mut table = table.clone();
        if let TableKind::State { options, .. } = &mut table.kind {
            options.remove(EXPOSE);
            options.extend((!Format::of_state(list)?.is_empty()).then(|| (EXPOSE.to_owned(), list.to_owned())));
        }
        self.replace_in_place(table)
    }

    /// A materialized view looks up each point by the definition of that time, and so would fail for good.
    fn check_keeps_key(&self, looked_up: &Table) -> Result<()> {
        match self.definitions.version(looked_up.id, self.scope.point.commit) {
            Some((_, before)) if !before.takes_keys_of(looked_up) => Err(Error::invalid(format!(
                "It looks up {} at earlier commits, when that had another key. A state table can do so, and a materialized view cannot.",
                looked_up.name
            ))),
            _ => Ok(()),
        }
    }

    /// Whether some rows that it is derived from will differ in the commit, in a way that cannot be read before.
    fn reads_unbuilt(&self, table: &Table) -> bool {
        let (tables, mut sources) =
            (self.context.store().tables(), self.definitions.lineage(table.id, CommitId::LATEST));
        sources.remove(&table.id);
        // A materialized view takes a new definition of a state table as a change in that commit.
        let is_replaced =
            |id: &TableId| table.materialized().is_some() && self.has_defined(*id) && tables.state_table(*id).is_ok();
        sources.iter().any(|id| self.postponed.unbuilt.contains(id) || is_replaced(id))
    }

    /// The steps that a materialized view would have.
    pub(crate) async fn explain_state(&mut self, own: &StateDefinition) -> Result<RecordBatch> {
        self.check_may_run(&Write::CreateState(own.clone()))?;
        let (_, derivation) = self.plan_state(own.name.in_schema(&self.scope.schema), own, TableId(0)).await?;
        if derivation.flow.is_none() {
            return Err(Error::invalid(
                "This state table merges its feeds, and has no steps. EXPLAIN takes a materialized view.",
            ));
        }
        let steps: Vec<(i64, Explained)> = (1..).zip(derivation.explain()).collect();
        let texts = |text: fn(&Explained) -> String| {
            Arc::new(StringArray::from_iter_values(steps.iter().map(|(_, step)| text(step)))) as ArrayRef
        };
        Ok(RecordBatch::try_from_iter([
            ("step", Arc::new(Int64Array::from_iter_values(steps.iter().map(|(number, _)| *number))) as _),
            ("inputs", texts(|step| step.inputs.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))),
            ("does", texts(|step| step.does.clone())),
            ("keeps", texts(|step| step.keeps.clone())),
        ])?)
    }
}
