//! The catalog as one principal sees it at one point.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::Field;
use asofdb_catalog::definitions::{Commented, Definitions};
use asofdb_catalog::model::column::query_schema;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::rights::{Principal, Privilege};
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, SYSTEM_SCHEMA, Table, TableName};
use futures::future::BoxFuture;

use crate::bind::Binder;
use crate::context::Context;
use crate::session::point::{Origin, Point};

/// The schemas and tables that one principal sees.
pub struct Listing {
    pub schemas: BTreeSet<String>,
    /// Those that can be read, or audited.
    pub tables: Vec<TableEntry>,
    /// Registers that can only be written. They are shown to one who asks by name.
    pub write_only: Vec<TableEntry>,
    context: Arc<Context>,
    pub(crate) definitions: Arc<Definitions>,
    pub(crate) principal: Arc<Principal>,
    pub(crate) point: Point,
}

pub struct TableEntry {
    pub name: TableName,
    /// `None` for a system table that is not stored.
    pub(crate) table: Option<Arc<Table>>,
}

pub struct ColumnEntry {
    pub field: Field,
    pub comment: Option<String>,
}

impl TableEntry {
    /// To a BI tool, all that is in the server's schema is a view.
    pub(crate) fn users_table(&self) -> Option<&Arc<Table>> {
        self.table.as_ref().filter(|table| !table.id.is_trail())
    }

    pub fn is_view(&self) -> bool {
        self.users_table().is_none_or(|table| table.is_view())
    }

    pub fn key(&self) -> &[String] {
        self.users_table().filter(|table| !table.has_hidden_key()).map_or(&[], |table| table.key())
    }
}

impl Listing {
    pub(crate) fn new(context: &Arc<Context>, principal: &Arc<Principal>, point: Point) -> Self {
        let definitions = context.store().head().definitions;
        let (mut tables, mut write_only) = (Vec::new(), Vec::new());
        for table in definitions.tables(point.commit) {
            let entry = TableEntry { name: table.name.clone(), table: Some(table.clone()) };
            if definitions.describes(principal, table) {
                tables.push(entry);
            } else if definitions.allows(principal, Privilege::Insert, table) {
                write_only.push(entry);
            }
        }
        tables.extend(
            super::names().filter(|name| name.schema == SYSTEM_SCHEMA).map(|name| TableEntry { name, table: None }),
        );
        let granted = definitions
            .schemas(point.commit)
            .into_iter()
            .filter(|schema| definitions.holds_on_schema(principal, schema));
        let schemas = tables
            .iter()
            .map(|table| table.name.schema.as_str())
            .chain(granted)
            .chain([DEFAULT_SCHEMA])
            .map(str::to_owned)
            .collect();
        Self { schemas, tables, write_only, context: context.clone(), definitions, principal: principal.clone(), point }
    }

    pub(crate) fn comment(&self, on: Commented) -> Option<String> {
        self.definitions.comment(&on, self.point.commit).map(str::to_owned)
    }

    /// A table's columns. A view that cannot be planned at this point has none, so that it does not fail the whole listing.
    pub fn columns<'a>(&'a self, entry: &'a TableEntry) -> BoxFuture<'a, Result<Vec<ColumnEntry>>> {
        Box::pin(async move {
            match self.try_columns(entry).await {
                Err(_) if entry.is_view() => Ok(Vec::new()),
                outcome => outcome,
            }
        })
    }

    pub(crate) async fn try_columns(&self, entry: &TableEntry) -> Result<Vec<ColumnEntry>> {
        let schema = match &entry.table {
            None => super::schema(&entry.name)?,
            Some(view) if view.is_view() => {
                let point = Point { origin: Origin::Version, ..self.point };
                // An auditor may know the columns of any definition.
                let planner = if self.principal.is_auditor() {
                    self.context.store().logins().admin()?
                } else {
                    self.principal.clone()
                };
                Binder::new(&self.context, planner).view(view, point).await?.into_rows()?.schema().inner().clone()
            }
            Some(table) => query_schema(if table.is_register() { &table.columns } else { table.user_columns() }),
        };
        let comment = |name: &String| self.comment(Commented::Column(entry.table.as_ref()?.id, name.clone()));
        let hidden = self.hidden_columns(entry);
        Ok(schema
            .fields()
            .iter()
            .filter(|field| !hidden.contains(&field.name().as_str()))
            .map(|field| ColumnEntry { field: field.as_ref().clone(), comment: comment(field.name()) })
            .collect())
    }

    /// Those that were dropped before the principal got its right.
    pub(crate) fn hidden_columns<'a>(&self, entry: &'a TableEntry) -> Vec<&'a str> {
        let stored = entry.table.as_ref().filter(|table| !table.is_view() && !self.principal.is_auditor());
        stored.map(|table| self.definitions.gone_before_grant(&self.principal, table)).unwrap_or_default()
    }

    /// Whether the principal may see a table's definition. It may not if that names a table or a column which it cannot read.
    pub(crate) fn shows_definition(&self, table: &Table) -> bool {
        let is_readable = |id| {
            self.definitions
                .version(id, self.point.commit)
                .is_some_and(|(_, source)| self.definitions.allows_some(&self.principal, Privilege::Select, source))
        };
        self.principal.is_auditor()
            || (table.sources().all(is_readable)
                && (table.is_view() || self.definitions.gone_before_grant(&self.principal, table).is_empty()))
    }
}
