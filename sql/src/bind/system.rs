//! Plans what a query selects from in the server's schemas, as far as its reader may see it.

use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::table::{INFORMATION_SCHEMA, POSTGRES_SCHEMA, TableName};
use asofdb_catalog::store::tables::Tables;
use datafusion::catalog::TableProvider;
use datafusion::common::{Column, ScalarValue};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::sql::sqlparser::ast::{self, Query};

use super::Binder;
use super::plans::{Wanted, in_zone, only_state, scan};
use super::references::{Form, STORED_EVENTS_PARAMETERS};
use crate::parse::Name;
use crate::parse::evidence::EvidenceFunction;
use crate::session::parameters::whole_number;
use crate::session::point::Origin;
use crate::translate::postgres::{Facts, facts_needed};
use crate::translate::scope::{Purpose, Scope};

impl Binder<'_> {
    /// Gives the table's whole name, and whether it is one of `pg_catalog`. A user's own table of that name comes first.
    pub(super) fn resolve(&self, name: &Name, scope: &Scope) -> (TableName, bool) {
        let own = name.in_schema(&scope.schema);
        let may_be = name.schema.as_ref().map_or(name.table.starts_with("pg_"), |schema| schema == POSTGRES_SCHEMA);
        let is_users =
            || self.written.contains(&own) || !self.context.store().head().definitions.readable(&own).is_empty();
        if may_be && !is_users() {
            (TableName { schema: POSTGRES_SCHEMA.to_owned(), ..own }, true)
        } else {
            (own, false)
        }
    }

    /// What the query's calls of `pg_catalog`'s functions look up.
    pub(super) async fn facts(&mut self, query: &Query, scope: &Scope, purpose: Purpose) -> Result<Facts> {
        let mut facts = Facts::new();
        for kind in facts_needed(query) {
            if purpose.follows() {
                return Err(purpose.cannot_have("a function that reads the catalog"));
            }
            self.hidden_reads += usize::from(scope.reader.identity != self.caller.identity);
            self.reads_postgres_catalog |= self.depth == 0;
            self.is_of_its_moment = true;
            facts.insert(kind, self.context.computed.facts(self.context, kind, scope).await?);
        }
        Ok(facts)
    }

    /// Plans an Iceberg metadata table, such as `payments$snapshots`. `None` for any other name, or if a real table has it.
    pub(crate) async fn iceberg_relation(
        &mut self,
        wanted: &Wanted,
        scope: &Scope,
        purpose: Purpose,
    ) -> Result<Option<LogicalPlan>> {
        let (store, name) = (self.context.store(), &wanted.name);
        let Some((table, kind)) = name.table.rsplit_once('$').filter(|(_, kind)| Tables::ICEBERG_TABLES.contains(kind))
        else {
            return Ok(None);
        };
        let definitions = store.head().definitions;
        let register = definitions
            .current(&TableName { table: table.to_owned(), ..name.clone() })
            .filter(|table| table.is_register());
        let Some(register) =
            register.filter(|table| definitions.shows(&scope.reader, table) && definitions.readable(name).is_empty())
        else {
            return Ok(None);
        };
        if !scope.reader.is_admin() {
            return Err(Error::denied(format!("{name} shows the server's paths, so only an admin reads it.")));
        }
        if purpose.follows()
            || !matches!(wanted.form, Form::Plain)
            || matches!(wanted.point.origin, Origin::Time | Origin::Version)
        {
            return Err(Error::invalid(format!(
                "{name} shows the files as they are now. It has no past and no changes."
            )));
        }
        self.hidden_reads += usize::from(!self.caller.is_admin());
        (self.reads_system, self.footprint.is_private) = (true, true);
        scan(wanted.written.clone(), provider_as_source(store.tables().iceberg_table(register, kind).await?), scope)
            .map(Some)
    }

    pub(super) async fn computed_relation(
        &mut self,
        wanted: Wanted,
        scope: &Scope,
        purpose: Purpose,
    ) -> Result<LogicalPlan> {
        let Wanted { name, written, form, point, .. } = wanted;
        self.hidden_reads += usize::from(scope.reader.identity != self.caller.identity);
        if name.schema == POSTGRES_SCHEMA || (name.schema == INFORMATION_SCHEMA && scope.postgres.is_some()) {
            self.reads_postgres_catalog |= self.depth == 0;
        } else {
            self.reads_system |= point.origin == Origin::Present;
            self.footprint.is_private |= self.depth == 0;
        }
        match form {
            Form::Plain | Form::Evidence(..) | Form::StoredEvents(_) if purpose.follows() => {
                Err(purpose.cannot_read(&name, "at all, as it is a system table"))
            }
            Form::Plain if self.is_nested && name.table == EvidenceFunction::Reads.name() => {
                Err(Error::invalid(format!("{name} cannot be used here.")))
            }
            Form::Plain => scan(
                written,
                provider_as_source(self.context.computed.system_table(self.context, &name, scope, point)?),
                scope,
            ),
            Form::Evidence(function, _) if self.is_nested => {
                Err(Error::invalid(format!("{} cannot be used here.", function.name())))
            }
            Form::Evidence(function, arguments) => {
                let numbers = self.numbers(function.name(), function.parameters(), &arguments, scope)?;
                self.hidden_reads += usize::from(!self.caller.is_admin());
                let plan = self.context.computed.evidence(
                    self.context,
                    function,
                    numbers,
                    (&scope.reader, point),
                    scope.parameters.is_some(),
                );
                let (plan, quoted) = plan.await?;
                self.footprint.quoted.extend(quoted);
                in_zone(LogicalPlanBuilder::from(plan).alias(written)?.build()?, scope)
            }
            Form::StoredEvents(_) if !(self.caller.is_admin() && scope.reader.is_admin()) || self.is_nested => {
                Err(Error::denied(format!("Only an admin reads {}.", name.table)))
            }
            Form::StoredEvents(arguments) => {
                let numbers = self.numbers(&name.table, &STORED_EVENTS_PARAMETERS, &arguments, scope)?;
                scan(written, provider_as_source(self.stored_events(numbers.as_deref(), point.commit)?), scope)
            }
            form => Err(only_state(&name, "system table", &form)),
        }
    }

    /// `None` if any is a parameter that is not bound yet.
    fn numbers(
        &mut self,
        function: &str,
        parameters: &[&str],
        arguments: &[ast::Expr],
        scope: &Scope,
    ) -> Result<Option<Vec<i64>>> {
        let mut numbers = Vec::new();
        for (argument, name) in arguments.iter().zip(parameters) {
            let value = scope.constant(argument, &DataType::Int64, &mut self.parameter_types)?;
            let wrong = || Error::invalid(format!("{function} takes {name} as a whole number."));
            numbers.push(value.map(|value| whole_number(&value).ok_or_else(wrong)).transpose()?);
        }
        Ok(numbers.into_iter().collect())
    }

    /// A register through a commit, in a definition that this commit ended. No name reaches what it both wrote and dropped.
    fn stored_events(&mut self, numbers: Option<&[i64]>, latest: CommitId) -> Result<Arc<dyn TableProvider>> {
        let wrong = || Error::invalid("Call stored_events as system.dump_queries gives it.");
        let Some(&[id, revision, through]) = numbers else { return Err(wrong()) };
        let (store, through) = (self.context.store(), CommitId(through));
        let definitions = store.head().definitions;
        let latest = if self.takes_what_is_there { store.head().commit } else { latest };
        let mut forms = definitions.versions(TableId(id)).filter(|(since, _)| *since <= through && through <= latest);
        let form = forms.find(|(_, own)| {
            own.is_register() && own.id != TableId::KEPT_READS && i64::from(own.revision()) == revision
        });
        let (_, table) = form.ok_or_else(wrong)?;
        self.footprint.tables.insert(table.id);
        Ok(store.tables().register_scan(table, through, self.takes_what_is_there))
    }
}

/// A filter for a table of the trail: `reader` sees its own reads and proposals, and those that it may decide or carry out.
pub(super) fn own_rows(table: TableId, reader: &Principal) -> Expr {
    let (column, id) = (|name| Expr::Column(Column::new_unqualified(name)), lit(reader.identity.since.0));
    match table {
        TableId::READS => column("actor_id").eq(id),
        _ => reader
            .proposal_kinds()
            .map(|kind| column("kind").eq(lit(ScalarValue::new_utf8view(kind))))
            .fold(column("proposer_id").eq(id), Expr::or),
    }
}
