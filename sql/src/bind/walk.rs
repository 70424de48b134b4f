//! The walk through all that a query selects from, and on into each view. Rights are checked here, table by table.

use std::sync::Arc;

use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::column::HIDDEN_KEY;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::{Principal, Privilege};
use asofdb_catalog::model::table::{Table, TableKind, TableName, is_reserved};
use asofdb_catalog::scan::changes::ChangesScan;
use asofdb_catalog::scan::state::StateScan;
use asofdb_catalog::state::history::History;
use asofdb_catalog::state::history::table::StateTable;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::Query;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::changes::Range;
use super::plans::{FeedSource, Read, Wanted, as_planned, in_zone, only_state, scan, without};
use super::policy::RowFilter;
use super::references::{Form, Reference, find_references};
use super::system::own_rows;
use super::valid::no_valid_time;
use super::versions::all_versions;
use super::{Binder, Rerun};
use crate::lookup::LookupSource;
use crate::optimize::barrier::Barrier;
use crate::parse::evidence::PLACE_COLUMN;
use crate::parse::inspect::{has_column, has_subquery, reads_clock};
use crate::semantics::logic::filtered;
use crate::session::point::{Origin, Point, no_such_table};
use crate::translate::scope::{Purpose, Scope};
use crate::translate::{self, Sources, Translator};

fn in_kept_order(plan: LogicalPlan) -> translate::Source {
    let has_places = plan.schema().fields().last().is_some_and(|field| field.name() == PLACE_COLUMN);
    translate::Source { plan, order: Vec::from_iter(has_places.then(Default::default)) }
}

async fn visible(plan: LogicalPlan, filter: Option<RowFilter>, scope: &Scope, purpose: Purpose) -> Result<LogicalPlan> {
    match filter {
        None => Ok(plan),
        Some(filter) if purpose.follows() => Box::pin(filter.follow(plan)).await,
        Some(filter) => in_zone(filter.apply(plan).await?, scope),
    }
}

impl Binder<'_> {
    /// Binds each table that the query names, and gives a translator that holds their plans.
    pub(crate) fn translator<'b, 's: 'b>(
        &'b mut self,
        query: &'b mut Query,
        scope: &'s Scope,
        purpose: Purpose,
    ) -> BoxFuture<'b, Result<Translator<'s>>> {
        async move {
            self.footprint.reads_clock |= reads_clock(query);
            let (references, count) = find_references(query)?;
            if self.depth == 0 {
                (self.reference_count, self.footprint.named) = (0, Vec::new());
            }
            self.count_references(count, purpose)?;
            let mut stored = scope.stored.as_ref().map(|(_, tables)| tables.clone());
            let mut sources = Sources::new();
            for reference in references {
                let (place, written) = (reference.place, reference.written.clone());
                let source = match self.given.take_if(|(own, _)| *own == place && self.depth == 0) {
                    Some((_, rows)) => rows.into(),
                    None => self.relation(reference, scope, purpose, stored.as_mut()).await?,
                };
                sources.insert(place, (written, source));
            }
            let facts = self.facts(query, scope, purpose).await?;
            Ok(Translator::new(scope, purpose, sources, self.keeps_register_order).with_facts(facts))
        }
        .boxed()
    }

    fn count_references(&mut self, count: usize, purpose: Purpose) -> Result<()> {
        self.reference_count = self.reference_count.saturating_add(count);
        let is_stored_feed = purpose.follows() && self.views_at.is_some();
        let count_max = self.context.store().limits().of(&self.caller).statement_tables;
        if self.reference_count > count_max && !is_stored_feed {
            return Err(Error::new(
                ErrorKind::Exhausted,
                format!("A query may read {count_max} tables, counting those in its views and each use of a CTE."),
            ));
        }
        Ok(())
    }

    /// `stored` holds the tables that a stored query was bound to, and that no reference has taken yet.
    async fn relation(
        &mut self,
        Reference { name, written, form, valid, .. }: Reference,
        scope: &Scope,
        purpose: Purpose,
        stored: Option<&mut Vec<(TableName, TableId)>>,
    ) -> Result<translate::Source> {
        let (name, is_of_postgres) = self.resolve(&name, scope);
        self.is_of_its_moment |= !matches!(form, Form::Plain) || valid.is_some();
        let is_own_point =
            matches!(&form, Form::AsOf(clause) if !has_column(&clause.expr) || has_subquery(clause.expr.as_ref()));
        let is_fixed = is_own_point && matches!(&form, Form::AsOf(clause) if !reads_clock(&clause.expr));
        let (point, form) = match form {
            Form::AsOf(clause) if is_own_point && !purpose.follows() => {
                let point = self.point(&clause, scope).await?;
                // `AS OF now()` is the present, which a write must not read unchecked.
                let is_present = !is_fixed && point.origin == Origin::Time && point.time == scope.point.time;
                (if is_present && scope.point.origin == Origin::Present { scope.point } else { point }, Form::Plain)
            }
            Form::AsOf(_) | Form::All if purpose.follows() && (is_own_point || matches!(form, Form::All)) => {
                return Err(purpose.cannot_read(&name, "at a fixed point or across time"));
            }
            form => (scope.point, form),
        };
        let (is_system, is_changes) = (is_of_postgres || is_reserved(&name.schema), matches!(form, Form::Changes(_)));
        let was_live = self.footprint.is_live;
        self.footprint.is_live |= !is_system && !is_changes && !is_fixed;
        let point = match self.rerun {
            Some(Rerun { then, after, .. })
                if (is_system || (is_changes && after.is_some())) && !is_own_point && point.commit > then.commit =>
            {
                then
            }
            _ => point,
        };
        let mut wanted = Wanted { name: name.clone(), written, form, point, is_own_point };
        let (outer, timed_before) = (self.valid_time.clone(), self.timed_reads);
        valid.iter().try_for_each(|clause| self.take_valid_clause(clause, &mut wanted, scope, purpose))?;
        let source = match self.iceberg_relation(&wanted, scope, purpose).await? {
            Some(plan) => Ok(plan.into()),
            None if is_system => self.system_relation(wanted, scope, purpose, stored).await.map(in_kept_order),
            None => self.table_relation(wanted, scope, purpose, stored).await,
        };
        self.valid_time = outer;
        if source.is_ok() && valid.is_some() && self.timed_reads == timed_before {
            return Err(no_valid_time(&format!("{name} has no business time")));
        }
        // The tables of a view take its point, so they are as fixed as it is.
        self.footprint.is_live &= was_live || !is_fixed;
        source
    }

    async fn table_relation(
        &mut self,
        Wanted { name, written, form, point, is_own_point }: Wanted,
        scope: &Scope,
        purpose: Purpose,
        stored: Option<&mut Vec<(TableName, TableId)>>,
    ) -> Result<translate::Source> {
        let store = self.context.store();
        let definitions = self.definitions.clone().unwrap_or_else(|| store.head().definitions);
        let bound =
            stored.and_then(|tables| Some(tables.remove(tables.iter().position(|(other, _)| *other == name)?).1));
        let then = self.table(&definitions, &name, (&scope.reader, point), bound, is_own_point).await?;
        // A stored query keeps the columns that it was planned with, whatever was replaced since.
        let planned = scope
            .bound_at()
            .filter(|_| !is_own_point && !then.is_view())
            .and_then(|at| definitions.as_planned(then.id, at));
        let taken =
            definitions.version(then.id, self.views_at.unwrap_or(point.commit)).map_or(then, |(_, table)| table);
        let table = &match planned {
            _ if then.is_view() => taken.clone(),
            Some(table) if table.is_register() && purpose == Purpose::Materialize => {
                Arc::new(table.widened_like(taken))
            }
            // A view follows a column that was widened since. A feed must not, as its state table's types are fixed.
            Some(table) if table.is_register() && !purpose.follows() => Arc::new(table.widened_like(then)),
            planned => planned.unwrap_or_else(|| then.clone()),
        };
        let mut hidden = definitions.gone_before_grant(&scope.reader, table);
        hidden.extend(table.has_hidden_key().then_some(HIDDEN_KEY));
        let log = self.read_log.clone().filter(|_| point.origin == Origin::Present && !table.is_view());
        if table.is_register() || matches!(form, Form::All | Form::Changes(_)) {
            log.iter().for_each(|log| log.note(table, None));
        }
        let read = Read { definitions: &definitions, table, then, point, log: log.as_deref() };
        let mut filter = self.row_filter(table, scope, purpose)?;
        if !table.is_view() {
            self.footprint.points.commits.insert(point.commit);
            self.footprint.points.spans_commits |= matches!(form, Form::AsOf(_) | Form::All | Form::Changes(_));
        }
        if let Some(plan) = Box::pin(self.by_valid_time(read, (&written, &form), scope)).await? {
            return without(&hidden, visible(plan, filter, scope, purpose).await?).map(Into::into);
        }
        let plan = match (&table.kind, form) {
            (_, Form::AsOf(_)) if table.has_hidden_key() => {
                Err(Error::invalid(format!("{name} has no key to look up. Give it a PRIMARY KEY.")))
            }
            (TableKind::State { .. }, Form::AsOf(_)) if !hidden.is_empty() => Err(Error::denied(format!(
                "At this point {name} has columns that were gone before {} could read it. Look it up from a later point.",
                scope.reader.name()
            ))),
            (TableKind::Register { .. } | TableKind::State { .. }, Form::Changes(bounds)) => {
                // The bounds are compared as text. A feed is planned again at each start, when an expression could give
                // another commit.
                if matches!(purpose, Purpose::Feed | Purpose::Materialize)
                    && !bounds.iter().map(ToString::to_string).eq(["0"].into_iter().take(bounds.len()))
                {
                    return Err(Error::invalid(
                        "A state table's query cannot have changes from or to a commit. Write changes('table').",
                    ));
                }
                let can_wait = purpose == Purpose::Subscribe;
                let range = match self.rerun.and_then(|rerun| rerun.after) {
                    Some(after) => Range { after, last: None },
                    None => {
                        Range::of(&bounds, scope, (store, &self.caller), &mut self.parameter_types, can_wait).await?
                    }
                };
                let source = match purpose {
                    Purpose::Feed if table.is_register() => store.tables().changes(table).without_removals(),
                    _ if table.is_register() => store.tables().changes(table),
                    _ => store.tables().changes_of(table, self.state_of(table, purpose)),
                };
                range.check_bearer(&definitions, table)?;
                if purpose.follows() {
                    let plan = scan(written, Arc::new(FeedSource { source, range, rows_key: None }), scope)?;
                    return without(&hidden, visible(plan, filter, scope, purpose).await?).map(Into::into);
                }
                let through = range.last.unwrap_or(point.commit).min(point.commit);
                scan(written, provider_as_source(Arc::new(ChangesScan { source, after: range.after, through })), scope)
            }
            (TableKind::State { .. }, Form::AsOf(clause)) => {
                let latest = if purpose.follows() { CommitId::LATEST } else { point.commit };
                let mut source = LookupSource::new(
                    store.clone(),
                    (self.state_of(table, purpose), table.clone()),
                    latest,
                    clause,
                    scope.zoned_time(),
                );
                source.log = log.clone();
                if let Some(filter) = filter.take() {
                    source.policy = Some(Box::pin(filter.into_test(source.schema.fields())).await?);
                }
                Ok(LogicalPlanBuilder::scan(written, provider_as_source(Arc::new(source)), None)?.build()?)
            }
            (TableKind::State { .. }, Form::All) => {
                in_zone(Box::pin(all_versions(store, table, written, point.commit)).await?, scope)
            }
            (TableKind::Register { .. }, Form::Plain) if matches!(purpose, Purpose::Feed | Purpose::Materialize) => {
                scan(
                    written,
                    Arc::new(FeedSource {
                        source: store.tables().events(table),
                        range: Range::default(),
                        rows_key: None,
                    }),
                    scope,
                )
            }
            (TableKind::State { key, .. }, Form::Plain) if purpose == Purpose::Materialize => {
                let is_steady = definitions
                    .versions(table.id)
                    .all(|(since, own)| since > self.views_at.unwrap_or(point.commit) || own.has_key_of(table));
                let rows_key = Some(if is_steady { key.clone() } else { Vec::new() });
                scan(
                    written,
                    Arc::new(FeedSource {
                        source: store.tables().changes_of(table, self.state_of(table, purpose)),
                        range: Range::default(),
                        rows_key,
                    }),
                    scope,
                )
            }
            (_, Form::Plain) if purpose.is_one_pass() => {
                Err(purpose.cannot_read(&name, &format!("directly, as it is a {}", table.noun())))
            }
            (TableKind::View { .. }, Form::Plain) => {
                let was_at_stored_point = self.is_at_stored_point;
                if is_own_point && scope.bound_at().is_some() {
                    self.is_at_stored_point = !scope.is_personal || self.rerun.is_some();
                }
                let purpose = if purpose.follows() { purpose } else { Purpose::Read };
                let plan = self.named_view(table, (point, self.depth == 0 || scope.is_personal), purpose).await;
                self.is_at_stored_point = was_at_stored_point;
                let translate::Source { plan, order } = plan?;
                let plan = visible(plan, filter, scope, purpose).await?;
                let at = self.views_at.unwrap_or(point.commit);
                let gained = scope.bound_at().map(|bound_at| definitions.gained_columns(table.id, bound_at, at));
                let (gained, mut columns) = (gained.unwrap_or_default(), plan.schema().columns());
                columns.retain(|column| !gained.contains(&&column.name));
                let plan = if gained.is_empty() {
                    plan
                } else {
                    LogicalPlanBuilder::from(plan).project(columns.into_iter().map(Expr::Column))?.build()?
                };
                return Ok(translate::Source { plan: in_zone(plan, scope)?, order });
            }
            (TableKind::Register { .. }, Form::Plain) => {
                // With no state table, the register is all that its readers have of the source's table.
                let is_alone = definitions.source_of(table.id).is_some_and(|(_, own)| own.is_register_only);
                let mut unseen = definitions.unseen(table.id).iter().filter(|_| is_alone && !self.takes_what_is_there);
                if let Some(unseen) = unseen.find(|unseen| unseen.commits.contains(&point.commit)) {
                    return Err(unseen.error(&name));
                }
                self.register_rows(read, written, scope)
            }
            (_, Form::Plain) => {
                let mut rows = StateScan::new(self.history_of(then, point.commit)?, point.commit);
                rows.log = log.clone();
                let plan = LogicalPlanBuilder::scan(written, provider_as_source(Arc::new(rows)), None)?.build()?;
                in_zone(as_planned(read, plan)?, scope)
            }
            (_, form) => Err(only_state(&name, table.noun(), &form)),
        };
        without(&hidden, visible(plan?, filter, scope, purpose).await?).map(Into::into)
    }

    fn uncommitted_history(&self, table: &Table) -> Option<Arc<History>> {
        self.uncommitted.iter().find(|history| history.table().history() == table.history()).cloned()
    }

    pub(super) fn history_of(&self, table: &Table, at: CommitId) -> Result<Arc<History>> {
        self.uncommitted_history(table).map_or_else(|| self.context.store().tables().state_of(table).history_at(at), Ok)
    }

    /// What a query reads of a state table, given the definition that it is planned with.
    fn state_of(&self, table: &Table, purpose: Purpose) -> Arc<StateTable> {
        let tables = self.context.store().tables();
        match (self.takes_latest && purpose == Purpose::Feed) || tables.state_table(table.id).is_err() {
            true => tables.state_of(table).beginning_with(table, self.uncommitted_history(table)),
            false => tables.state_of(table),
        }
    }

    async fn system_relation(
        &mut self,
        wanted: Wanted,
        scope: &Scope,
        purpose: Purpose,
        stored: Option<&mut Vec<(TableName, TableId)>>,
    ) -> Result<LogicalPlan> {
        let (store, reader) = (self.context.store(), &scope.reader);
        wanted.point.check_started(store).await?;
        let definitions = store.head().definitions;
        match definitions.current(&wanted.name) {
            None => self.computed_relation(wanted, scope, purpose).await,
            Some(table) if definitions.allows(reader, Privilege::Select, table) => {
                Ok(self.table_relation(wanted, scope, purpose, stored).await?.plan)
            }
            Some(table) if !definitions.shows(reader, table) => Err(no_such_table(&definitions, reader, &wanted.name)),
            Some(_) if matches!(wanted.form, Form::AsOf(_)) => Err(Error::denied(format!(
                "A lookup in {} needs SELECT on all of it. Use an ordinary join.",
                wanted.name
            ))),
            Some(table) => {
                let all =
                    self.table_relation(wanted, &scope.with_reader(store.logins().admin()?), purpose, stored).await?;
                let own = filtered(all.plan, vec![own_rows(table.id, reader)])?;
                // A barrier keeps the reader's own conditions off hidden rows. A feed needs none, as it runs its steps in
                // order.
                Ok(if purpose.follows() { own } else { Barrier::over(own) })
            }
        }
    }

    /// Finds the definition to read, and checks the reader's right to it. `bound` is the table that the name meant when a
    /// stored query was defined.
    async fn table<'d>(
        &mut self,
        definitions: &'d Definitions,
        name: &TableName,
        (reader, point): (&Principal, Point),
        bound: Option<TableId>,
        is_own_point: bool,
    ) -> Result<&'d Arc<Table>> {
        let mut at = point.commit;
        if point.origin == Origin::Assumed && self.caller.horizon.is_none() {
            at = definitions.last_readable(name).unwrap_or(at);
        }
        let id = match bound {
            // A stored query that is read at a point before one of its tables existed finds that table empty.
            Some(id) => Some(id).filter(|id| !is_own_point || definitions.reach(*id) <= at),
            None => definitions.resolve(name, at).map(|table| table.id),
        };
        let found = id.and_then(|id| definitions.version(id, at)).map(|(_, table)| table);
        if let Some(table) = found {
            if !reader.is_admin() && !definitions.is_granted(reader, Privilege::Select, table) {
                return Err(match definitions.allows(reader, Privilege::Insert, table) {
                    true => {
                        Error::denied(format!("{} may insert into {name}, but has no SELECT on it.", reader.name()))
                    }
                    false => no_such_table(definitions, reader, name),
                });
            }
            let mut readers = [reader, &*self.caller].into_iter().chain(self.viewer.as_deref());
            if let Some(reader) = readers.find(|own| !own.is_admin() && !definitions.is_backed(own, table)) {
                return Err(Error::denied(format!(
                    "{name} holds rows that its creator can no longer read, or that a policy hides from {}. An admin can take it over by CREATE OR REPLACE.",
                    reader.name()
                )));
            }
            let is_wider = reader.identity != self.caller.identity && self.caller.policies_on(table.id).is_some();
            self.hidden_reads +=
                usize::from(is_wider || !definitions.allows_some(&self.caller, Privilege::Select, table));
        }
        let lineage = id.map(|id| definitions.lineage(id, at)).unwrap_or_default();
        self.footprint.tables.extend(&lineage);
        if point.origin == Origin::Present {
            let sources = lineage.iter().filter_map(|id| Some(&definitions.version(*id, at)?.1.name));
            if let Some(written) = [name].into_iter().chain(sources).find(|name| self.written.contains(name)) {
                return Err(Error::invalid(format!(
                    "This script writes {written} and then reads {name}, but a script, a transaction, or a statement with several rows of parameters, reads the commit at its start and would miss its own write. Read first, or use two commits."
                )));
            }
            self.read.extend(lineage);
        }
        let Some(table) = found else {
            return Err(point.misses(self.context.store(), definitions, reader, name).await?);
        };
        if self.depth == 0 {
            self.footprint.named.push((name.clone(), table.id));
        }
        Ok(table)
    }
}
