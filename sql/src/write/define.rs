//! `CREATE` and `DROP`.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use arrow::datatypes::Field;
use asofdb_catalog::commit::ReadSet;
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, FieldId, TableId};
use asofdb_catalog::model::table::{BoundQuery, Table, TableKind, TableName};
use asofdb_catalog::scan::register::scanned_register;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::Optimizer;
use datafusion::optimizer::optimize_projections::OptimizeProjections;

use super::Transaction;
use crate::bind::Binder;
use crate::derive::feeds::source_of;
use crate::optimize::planner::Planner;
use crate::parse::{Name, Options, PAST_OPTION, SCHEMA_OPTION, Write, ZONE_OPTION, stored_query};
use crate::session::check_zone;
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
            Write::Alter { name, if_exists, alterations } => self.alter(name, *if_exists, alterations),
            Write::CreateState(definition) => {
                if let Some(name) = self.name_to_create(&definition.name, definition.if_not_exists) {
                    self.create_state(name, definition).await?;
                }
                Ok(())
            }
            Write::CreateView { name, if_not_exists, or_replace, columns, options, sql } => {
                if let Some(name) = self.name_to_create(name, *if_not_exists) {
                    self.create_view(name, *or_replace, columns, options.clone(), sql).await?;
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
            Write::Drop { names, if_exists, kinds } => {
                names.iter().try_for_each(|name| self.drop_table(name, *if_exists, kinds))
            }
            Write::CreateSchema { name, if_not_exists } => {
                if !(*if_not_exists && self.definitions.has_schema(name)) {
                    self.define(DefinitionChange::CreateSchema(name.clone()))?;
                }
                Ok(())
            }
            Write::DropSchema { name, if_exists } => {
                if !*if_exists || self.definitions.has_schema(name) {
                    self.define(DefinitionChange::DropSchema(name.clone()))?;
                }
                Ok(())
            }
            Write::Comment { target, text } => self.comment(target, text.clone()).await,
            Write::SetValidUntil { kind, name, time } => self.set_valid_until(*kind, name, time),
            Write::DropPrincipal { kind, name, if_exists } => self.drop_principal(*kind, name, *if_exists),
            Write::Rights { is_grant, privileges, targets, principals } => {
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
        let mut scope = self.scope.clone();
        if let Some(zone) = options.remove(ZONE_OPTION) {
            scope.planner = self.context.planner(&check_zone(zone)?)?;
        }
        scope.schema = options.remove(SCHEMA_OPTION).unwrap_or(scope.schema);
        let plan = self.binder.query(*stored_query(sql)?, &scope, purpose).await?;
        let tables = self.binder.footprint.named.clone();
        if let Some((name, _)) = tables.iter().find(|(_, id)| self.definitions.dropped(*id).is_some()) {
            return Err(Error::invalid(format!("That {name} was dropped, so no definition can use it.")));
        }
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
                bound_at: self.scope.point.commit,
                creator: self.job.principal.identity.clone(),
            },
        ))
    }

    async fn create_view(
        &mut self,
        name: TableName,
        or_replace: bool,
        column_names: &[String],
        mut options: Options,
        sql: &str,
    ) -> Result<()> {
        let replaced = self.definitions.current(&name).filter(|old| or_replace && old.is_view()).cloned();
        let (_, query) = self.bind(sql, &mut options, Purpose::Read).await?;
        let is_past_open = take_is_past_open(&mut options)?;
        if let Some(other) = options.keys().next() {
            return Err(Error::invalid(format!(
                "'{other}' is not an option of a view. There are '{SCHEMA_OPTION}', '{ZONE_OPTION}' and '{PAST_OPTION}'."
            )));
        }
        let id = replaced.as_ref().map_or_else(|| self.context.store().tables().new_id(), |old| old.id);
        let kind = TableKind::View { column_names: column_names.to_vec(), query, is_past_open };
        let view = Arc::new(Table { id, name, columns: Vec::new(), kind });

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
            return self.define(DefinitionChange::Create(view));
        };
        if let Some(user) = self.definitions.user_of(id)
            && self.view_columns(&old).await? != columns
        {
            return Err(Error::new(
                ErrorKind::Precondition,
                format!("The columns of {} cannot change, because {user} uses it. Drop that first.", view.name),
            ));
        }
        self.define(DefinitionChange::Replace(view))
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
        // The query is taken over as it is, so it must still be the latest at the commit.
        self.require(ReadSet { at: self.scope.point.commit, definitions: [view.id].into(), ..ReadSet::default() });
        self.define(DefinitionChange::Replace(Arc::new(view)))
    }

    pub(super) async fn view_columns(&self, view: &Table) -> Result<Vec<Field>> {
        let plan =
            Binder::new(self.context, self.job.principal.clone()).view(view, self.scope.point).await?.into_rows()?;
        Ok(plan
            .schema()
            .fields()
            .iter()
            .map(|field| Field::new(field.name(), field.data_type().clone(), true))
            .collect())
    }

    fn drop_table(&mut self, name: &Name, if_exists: bool, kinds: &[&str]) -> Result<()> {
        let name = name.in_schema(&self.scope.schema);
        match self.definitions.current(&name) {
            Some(table) if kinds.contains(&table.kind_name()) => self.define(DefinitionChange::Drop(table.id)),
            Some(table) => {
                let word = if table.is_view() || table.materialized().is_some() {
                    table.noun().to_uppercase()
                } else {
                    "TABLE".to_owned()
                };
                Err(Error::invalid(format!("{name} is a {}. Use DROP {word}.", table.noun())))
            }
            None if if_exists => Ok(()),
            None => Err(self.missing(&name)),
        }
    }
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
