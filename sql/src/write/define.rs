//! `CREATE` and `DROP`.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use arrow::datatypes::Field;
use asofdb_catalog::commit::ReadSet;
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::dependants::way_past;
use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, FieldId, TableId};
use asofdb_catalog::model::table::{BoundQuery, Table, TableKind, TableName};
use asofdb_catalog::scan::register::scanned_register;
use asofdb_catalog::state::history::History;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::Optimizer;
use datafusion::optimizer::optimize_projections::OptimizeProjections;

use super::Transaction;
use crate::bind::Binder;
use crate::bind::references::find_references;
use crate::derive::feeds::source_of;
use crate::optimize::planner::Planner;
use crate::parse::{Name, Options, PAST_OPTION, SCHEMA_OPTION, ViewDefinition, Write, ZONE_OPTION, stored_query};
use crate::session::check_zone;
use crate::session::point::Point;
use crate::translate::scope::Purpose;

impl Transaction<'_> {
    pub(super) async fn run_definition(&mut self, step: &Write) -> Result<()> {
        match step {
            Write::CreateRegister { name, if_not_exists, options, contents } => {
                if let Some(name) = self.name_to_create(name, *if_not_exists) {
                    self.create_register(name, options.clone(), contents).await?;
                }
                Ok(())
            }
            Write::Alter { name, if_exists, alterations, cascades } => {
                self.cascade_if(*cascades, &name.in_schema(&self.scope.schema));
                self.alter(name, *if_exists, alterations).await
            }
            Write::Rename { name, if_exists, kinds, to } => self.rename(name, *if_exists, kinds, to),
            Write::CreateState(definition) => {
                if let Some(name) = self.name_to_create(&definition.name, definition.if_not_exists) {
                    self.create_state(name, definition).await?;
                }
                Ok(())
            }
            Write::CreateView(definition) => {
                if let Some(name) = self.name_to_create(&definition.name, definition.if_not_exists) {
                    self.create_view(name, definition).await?;
                }
                Ok(())
            }
            Write::AlterView { name, if_exists, options } => self.alter_view(name, *if_exists, options.clone()),
            Write::CreateProposalKind(definition) => self.create_proposal_kind(definition).await,
            Write::DropProposalKind { name, if_exists } => {
                if !*if_exists || self.definitions.proposal_kind(name, CommitId::LATEST).is_some() {
                    self.define(DefinitionChange::ProposalKind { name: name.clone(), kind: None })?;
                }
                Ok(())
            }
            Write::Drop { names, if_exists, kinds, cascades } => {
                let tables = names.iter().filter_map(|name| self.table_to_drop(name, *if_exists, kinds).transpose());
                self.drop_tables(tables.collect::<Result<_>>()?, *cascades)
            }
            Write::CreateSchema { name, if_not_exists } => {
                if !(*if_not_exists && self.definitions.has_schema(name)) {
                    self.define(DefinitionChange::CreateSchema(name.clone()))?;
                }
                Ok(())
            }
            Write::DropSchema { name, if_exists, cascades } => {
                if !*if_exists || self.definitions.has_schema(name) {
                    let tables =
                        self.definitions.tables(CommitId::LATEST).filter(|own| *cascades && own.name.schema == *name);
                    self.drop_tables(tables.map(|table| table.id).collect(), true)?;
                    self.define(DefinitionChange::DropSchema(name.clone()))?;
                }
                Ok(())
            }
            Write::Comment { target, text } => self.comment(target, text.clone()).await,
            Write::CreatePrincipal(request) => self.issue_token(request).map(drop),
            Write::AlterPrincipal { kind, name, settings } => self.alter_principal(*kind, name, settings),
            Write::CreateRole { name, if_not_exists } => self.create_role(name, *if_not_exists),
            Write::DropRole { name, if_exists } => self.drop_role(name, *if_exists),
            Write::Membership { is_grant, roles, members } => {
                let mut pairs = roles.iter().flat_map(|role| members.iter().map(move |member| (role, member)));
                pairs.try_for_each(|(role, member)| self.change_membership(*is_grant, role, member))
            }
            Write::CreatePolicy(definition) => self.create_policy(definition).await,
            Write::DropPolicy { name, table, if_exists } => self.drop_policy(name, table, *if_exists),
            Write::Rights { privileges, targets, limit: Some(text), principals, .. } => {
                self.grant_where((privileges, targets), text, principals).await
            }
            Write::DropPrincipal { kind, name, if_exists } => self.drop_principal(*kind, name, *if_exists),
            Write::Rights { is_grant, privileges, targets, principals, .. } => {
                self.change_rights(*is_grant, privileges, targets, principals)
            }
            Write::Insert { .. } | Write::Mutate { .. } => Err(Error::internal("This statement defines nothing.")),
        }
    }

    fn name_to_create(&self, name: &Name, if_not_exists: bool) -> Option<TableName> {
        Some(name.in_schema(&self.scope.schema))
            .filter(|name| !if_not_exists || self.definitions.current(name).is_none())
    }

    /// Plans a query that is to be stored, and notes the tables, the schema and the time zone that it is bound to.
    pub(super) async fn bind(
        &mut self,
        sql: &str,
        options: &mut Options,
        purpose: Purpose,
    ) -> Result<(LogicalPlan, BoundQuery)> {
        self.bind_feeds(sql, options, purpose, false).await
    }

    /// With `takes_latest`, feeds read each state table by its present definition, also for past events.
    pub(super) async fn bind_feeds(
        &mut self,
        sql: &str,
        options: &mut Options,
        purpose: Purpose,
        takes_latest: bool,
    ) -> Result<(LogicalPlan, BoundQuery)> {
        let mut scope = self.scope.clone();
        if let Some(zone) = options.remove(ZONE_OPTION) {
            scope.planner = self.context.planner(&check_zone(zone)?)?;
        }
        scope.schema = options.remove(SCHEMA_OPTION).unwrap_or(scope.schema);
        let mut query = stored_query(sql)?;
        for reference in find_references(&mut query)?.0 {
            self.bring_up_to_date(reference.name.in_schema(&scope.schema)).await?;
        }
        // A definition that this transaction has replaced is no longer there to be read.
        let is_replacement = |own: &Arc<History>| self.context.store().tables().state_table(own.table().id).is_ok();
        let takes_latest =
            purpose == Purpose::Feed && (takes_latest || self.postponed.histories.iter().any(is_replacement));
        let mut binder = self.own_binder();
        (binder.takes_latest, scope.point) = (takes_latest, self.own_point());
        let plan = binder.query(*query, &scope, purpose).await?;
        self.note_copy(&binder.footprint);
        let is_personal = self.owner().is_some();
        if is_personal && purpose.follows() && binder.hidden_reads > 0 {
            return Err(Error::denied(format!(
                "A state table keeps all that its query gives, so {} needs SELECT on all the tables behind it. Create a plain view.",
                self.job.principal.name()
            )));
        }
        let (tables, footprint) = (binder.footprint.named, &mut self.binder.footprint);
        (footprint.named, footprint.is_private) = (tables.clone(), footprint.is_private || binder.footprint.is_private);
        self.binder.read.extend(&binder.read);
        self.binder.reads_system |= binder.reads_system;
        let is_bound_late = binder.read.iter().any(|id| self.has_defined(*id));
        if is_bound_late {
            // Its commit cannot tell what it was planned with.
            self.require(ReadSet { at: self.scope.point.commit, definitions: binder.read, ..ReadSet::default() });
        }
        if let Some((name, _)) = tables.iter().find(|(_, id)| self.definitions.dropped(*id).is_some()) {
            return Err(Error::invalid(format!("That {name} was dropped, so no definition can use it.")));
        }
        let tables_have_state =
            tables.iter().any(|(_, id)| self.definitions.live(*id).is_ok_and(|own| own.history().is_some()));
        let fields = used_fields(&plan, &scope.planner)?;
        let (default_schema, time_zone) = (scope.schema, scope.planner.zone.clone());
        Ok((
            plan,
            BoundQuery {
                sql: sql.to_owned(),
                default_schema,
                time_zone,
                tables,
                fields,
                bound_at: if is_bound_late { self.own_commit() } else { self.scope.point.commit },
                creator: self.job.principal.identity.clone(),
                is_bound_late,
                takes_latest: takes_latest && tables_have_state,
                is_personal,
            },
        ))
    }

    pub(super) async fn create_view(&mut self, name: TableName, own: &ViewDefinition) -> Result<()> {
        let mut options = own.options.clone();
        let (_, mut query) = self.bind(&own.sql, &mut options, Purpose::Read).await?;
        (query.creator, query.is_personal) =
            self.postponed.creators.remove(&name).unwrap_or((query.creator, query.is_personal));
        let replaced = self.definitions.current(&name).filter(|old| own.or_replace && old.is_view()).cloned();
        let is_past_open = take_is_past_open(&mut options)?;
        if let Some(other) = options.keys().next() {
            return Err(Error::invalid(format!(
                "'{other}' is not an option of a view. There are '{SCHEMA_OPTION}', '{ZONE_OPTION}' and '{PAST_OPTION}'."
            )));
        }
        let id = replaced.as_ref().map_or_else(|| self.context.store().tables().new_id(), |old| old.id);
        let kind = TableKind::View { column_names: own.columns.clone(), query, is_past_open, added: Vec::new() };
        let mut view = Table { id, name, columns: Vec::new(), kind };

        let columns = self.view_columns(&view).await?;
        let mut seen = HashSet::new();
        if let Some(twice) = columns.iter().find(|column| !seen.insert(column.name())) {
            let way_out = match SYSTEM_COLUMNS.contains(&&twice.name()[..]) {
                true => format!("Each register has its own, so write * EXCLUDE ({})", SYSTEM_COLUMNS.join(", ")),
                false => "Rename one".to_owned(),
            };
            return Err(Error::invalid(format!("The view has two columns named {}. {way_out}.", twice.name())));
        }
        let Some(old) = replaced else {
            return self.define(DefinitionChange::Create(Arc::new(view)));
        };
        self.cascade_if(own.cascades, &view.name);
        if self.definitions.user_of(id, self.own_commit()).is_some() {
            let stored = Binder::new(self.context, self.job.principal.clone());
            let earlier = columns_of(stored, &old, self.scope.point).await.ok();
            match &earlier {
                Some(earlier) if columns.starts_with(earlier) => {}
                _ if own.cascades => _ = self.postponed.reshaped.insert(id),
                _ => self.check_has_no_user(&view)?,
            }
            if let (Some(earlier), TableKind::View { added, .. }) = (earlier, &mut view.kind) {
                let names = columns.iter().map(|column| column.name().clone());
                added.extend(names.filter(|name| earlier.iter().all(|column| column.name() != name)));
            }
        }
        self.define(DefinitionChange::Replace(Arc::new(view)))
    }

    pub(super) fn check_has_no_user(&self, view: &Table) -> Result<()> {
        let Some(user) = self.definitions.user_of(view.id, self.own_commit()) else { return Ok(()) };
        let message = format!(
            "The columns of {} cannot change, because {user} uses it, though new ones can go at the end. {}.",
            view.name,
            way_past(&user)
        );
        Err(Error::new(ErrorKind::Precondition, message))
    }

    fn rename(&mut self, name: &Name, if_exists: bool, kinds: &[&str], to: &str) -> Result<()> {
        let name = name.in_schema(&self.scope.schema);
        let Some(table) = self.definitions.current(&name).filter(|table| !table.id.is_trail()) else {
            return if if_exists { Ok(()) } else { Err(self.missing(&name)) };
        };
        if !kinds.contains(&table.kind_name()) {
            return Err(Error::invalid(format!("{name} is a {}. Use ALTER TABLE.", table.noun())));
        } else if table.name.table == to {
            return Err(Error::new(ErrorKind::AlreadyExists, format!("{name} has that name already.")));
        }
        self.replace_in_place(table.renamed(to.to_owned()))
    }

    /// The query is taken over as it is, so it must still be the latest at the commit.
    pub(super) fn replace_in_place(&mut self, mut table: Table) -> Result<()> {
        if let TableKind::View { added, .. } = &mut table.kind {
            added.clear();
        }
        let before = self.definitions.versions(table.id).take_while(|(since, _)| *since < self.own_commit()).last();
        if table.query() != before.and_then(|(_, own)| own.query()) {
            return Err(Error::invalid(format!("This script gives {} its query. Alter it in another.", table.name)));
        }
        self.require(ReadSet { at: self.scope.point.commit, definitions: [table.id].into(), ..ReadSet::default() });
        self.define(DefinitionChange::Replace(Arc::new(table)))
    }

    fn alter_view(&mut self, name: &Name, if_exists: bool, mut options: Options) -> Result<()> {
        let (name, is_open) = (name.in_schema(&self.scope.schema), take_is_past_open(&mut options)?);
        if let Some(other) = options.keys().next() {
            return Err(Error::invalid(format!(
                "ALTER VIEW sets only '{PAST_OPTION}'. For '{other}', use CREATE OR REPLACE."
            )));
        }
        let Some(mut view) = self.definitions.current(&name).map(|view| Table::clone(view)) else {
            return if if_exists { Ok(()) } else { Err(self.missing(&name)) };
        };
        match &mut view.kind {
            TableKind::View { is_past_open, .. } => *is_past_open = is_open,
            _ => return Err(Error::invalid(format!("{name} is a {}, and no view.", view.noun()))),
        }
        self.replace_in_place(view)
    }

    pub(super) async fn view_columns(&self, view: &Table) -> Result<Vec<Field>> {
        columns_of(self.own_binder(), view, self.own_point()).await
    }

    fn table_to_drop(&self, name: &Name, if_exists: bool, kinds: &[&str]) -> Result<Option<TableId>> {
        let name = name.in_schema(&self.scope.schema);
        match self.definitions.current(&name) {
            Some(table) if kinds.contains(&table.kind_name()) => Ok(Some(table.id)),
            Some(table) => {
                let word = if table.is_view() || table.materialized().is_some() {
                    table.noun().to_uppercase()
                } else {
                    "TABLE".to_owned()
                };
                Err(Error::invalid(format!("{name} is a {}. Use DROP {word}.", table.noun())))
            }
            None if if_exists => Ok(None),
            None => Err(self.missing(&name)),
        }
    }
}

async fn columns_of(mut binder: Binder<'_>, view: &Table, point: Point) -> Result<Vec<Field>> {
    let plan = binder.view(view, point).await?.into_rows()?;
    Ok(plan.schema().fields().iter().map(|field| Field::new(field.name(), field.data_type().clone(), true)).collect())
}

/// The columns of registers that a plan reads.
fn used_fields(plan: &LogicalPlan, planner: &Planner) -> Result<BTreeSet<(TableId, FieldId)>> {
    let optimizer = Optimizer::with_rules(vec![Arc::new(OptimizeProjections::new())]);
    let mut used = BTreeSet::new();
    optimizer.optimize(plan.clone(), &planner.state, |_, _| {})?.apply(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            let (provider, fed) =
                (source_as_provider(&scan.source).ok(), source_of(scan).map(|feed| &feed.source.table));
            if let Some(table) =
                provider.as_deref().and_then(scanned_register).or(fed).filter(|table| table.is_register())
            {
                let places = scan.projected_schema.fields().iter().filter_map(|field| table.column_index(field.name()));
                used.extend(places.map(|place| (table.id, table.columns[place].id)));
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(used)
}

fn take_is_past_open(options: &mut Options) -> Result<bool> {
    match options.remove(PAST_OPTION).as_deref() {
        None | Some("closed") => Ok(false),
        Some("open") => Ok(true),
        Some(_) => Err(Error::invalid(format!("'{PAST_OPTION}' is 'open' or 'closed'."))),
    }
}
