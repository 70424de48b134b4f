//! Plans one thing that a query selects from: a table, a view, a lookup or `changes`.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use asofdb_catalog::model::column::query_schema;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::table::{Table, TableKind, TableName};
use asofdb_catalog::scan::changes::ChangesScan;
use asofdb_catalog::state::history::source::Source;
use datafusion::common::{Column, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableSource, cast};

use super::changes::{Range, all_versions};
use super::references::{Form, Reference, has_column, has_subquery};
use super::{Binder, Purpose, Rerun, Scope};
use crate::lookup::LookupSource;
use crate::semantics::casts::try_cast;
use crate::semantics::value::Value;
use crate::session::point::Point;
use crate::{system, translate};

/// Stands for a source of rows in the plan of a state table's query or of a subscription.
#[derive(Debug)]
pub(crate) struct FeedSource {
    pub source: Source,
    pub range: Range,
}

impl TableSource for FeedSource {
    fn schema(&self) -> SchemaRef {
        self.source.schema.clone()
    }
}

/// A reference with its point.
pub(crate) struct Wanted {
    pub name: TableName,
    pub written: TableReference,
    pub form: Form,
    pub point: Point,
    /// The point is from a clause on the table itself.
    pub is_own_point: bool,
}

pub(crate) fn only_state(name: &TableName, noun: &str, form: &Form) -> Error {
    Error::invalid(match form {
        Form::Changes(_) => format!("{name} is a {noun}, and only a register or a state table has changes."),
        Form::All => format!(
            "{name} is a {noun}, and only the rows of a state table have versions. Leave out FOR SYSTEM_TIME ALL."
        ),
        _ => format!(
            "{name} is a {noun}, and only a state table can be looked up at each row's own time. Give a constant point, with a time or a tag in single quotes."
        ),
    })
}

impl Binder<'_> {
    /// `stored` holds the tables that a stored query was bound to, and that no reference has taken yet.
    pub(crate) async fn relation(
        &mut self,
        Reference { name, written, form, .. }: Reference,
        scope: &Scope,
        purpose: Purpose,
        stored: Option<&mut Vec<(TableName, TableId)>>,
    ) -> Result<translate::Source> {
        let name = name.in_schema(&scope.schema);
        let is_own_point =
            matches!(&form, Form::AsOf(clause) if !has_column(&clause.expr) || has_subquery(clause.expr.as_ref()));
        let (point, form) = match form {
            Form::AsOf(clause) if is_own_point && !purpose.follows() => {
                (self.point(&clause, scope).await?, Form::Plain)
            }
            Form::AsOf(_) | Form::All if purpose.follows() && (is_own_point || matches!(form, Form::All)) => {
                return Err(purpose.cannot_read(&name, "at a fixed point or across time"));
            }
            form => (scope.point, form),
        };
        let (is_system, is_changes) = (system::is_reserved(&name.schema), matches!(form, Form::Changes(_)));
        self.footprint.is_live |= !is_system && !is_changes;
        let point = match self.rerun {
            Some(Rerun { then, .. }) if (is_system || is_changes) && !is_own_point && point.commit > then.commit => {
                then
            }
            _ => point,
        };
        let wanted = Wanted { name, written, form, point, is_own_point };
        if let Some(plan) = self.iceberg_relation(&wanted, scope, purpose).await? {
            return Ok(plan.into());
        }
        match is_system {
            true => self.system_relation(wanted, scope, purpose, stored).await.map(Into::into),
            false => self.table_relation(wanted, scope, purpose, stored).await,
        }
    }

    pub(crate) async fn table_relation(
        &mut self,
        Wanted { name, written, form, point, is_own_point }: Wanted,
        scope: &Scope,
        purpose: Purpose,
        stored: Option<&mut Vec<(TableName, TableId)>>,
    ) -> Result<translate::Source> {
        let store = self.engine.store();
        let definitions = self.definitions.clone().unwrap_or_else(|| store.head().definitions);
        let bound =
            stored.and_then(|tables| Some(tables.remove(tables.iter().position(|(other, _)| *other == name)?).1));
        let then = self.table(&definitions, &name, (&scope.reader, point), bound, is_own_point).await?;
        // A stored query keeps the columns that it was planned with, whatever was replaced since.
        let planned = scope
            .bound_at()
            .filter(|_| !is_own_point && !then.is_view())
            .and_then(|at| definitions.version(then.id, at));
        let table = &match planned {
            // A feed keeps its types, as its table's are fixed. A view has none to keep.
            Some((_, table)) if table.is_register() && !purpose.follows() => Arc::new(table.widened_like(then)),
            _ => planned.map_or(then, |(_, table)| table).clone(),
        };
        let plan = match (&table.kind, form) {
            (TableKind::Register { .. } | TableKind::State { .. }, Form::Changes(bounds)) => {
                // By its text, since a feed is planned again at each start, when an expression may give another commit.
                if purpose == Purpose::Feed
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
                let source = store.changes(table)?;
                range.check_bearer(&definitions, table)?;
                if purpose.follows() {
                    return scan(written, Arc::new(FeedSource { source, range }), scope).map(Into::into);
                }
                let through = range.last.unwrap_or(point.commit).min(point.commit);
                scan(written, provider_as_source(Arc::new(ChangesScan { source, after: range.after, through })), scope)
            }
            (TableKind::State { .. }, Form::AsOf(clause)) => {
                let latest = if purpose.follows() { CommitId::LATEST } else { point.commit };
                let source = LookupSource::new(store.clone(), table.clone(), latest, clause, scope.zoned_time())?;
                Ok(LogicalPlanBuilder::scan(written, provider_as_source(Arc::new(source)), None)?.build()?)
            }
            (TableKind::State { .. }, Form::All) => in_zone(all_versions(store, table, written, point.commit)?, scope),
            (TableKind::Register { .. }, Form::Plain) if purpose == Purpose::Feed => {
                scan(written, Arc::new(FeedSource { source: store.events(table)?, range: Range::default() }), scope)
            }
            (_, Form::Plain) if purpose.follows() => {
                Err(purpose.cannot_read(&name, &format!("directly, as it is a {}", table.noun())))
            }
            (TableKind::View { .. }, Form::Plain) => {
                let was_at_stored_point = self.is_at_stored_point;
                self.is_at_stored_point |= is_own_point && scope.bound_at().is_some();
                let plan = self.view(table, point).await;
                self.is_at_stored_point = was_at_stored_point;
                let translate::Source { plan, order } = plan?;
                return Ok(translate::Source { plan: in_zone(plan, scope)?, order });
            }
            (TableKind::Register { .. }, Form::Plain) => {
                scan(written, provider_as_source(store.provider(table, point.commit)?), scope)
            }
            (_, Form::Plain) => {
                let plan =
                    LogicalPlanBuilder::scan(written, provider_as_source(store.provider(then, point.commit)?), None)?
                        .build()?;
                in_zone(if then.columns == table.columns { plan } else { with_columns_of(table, plan)? }, scope)
            }
            (_, form) => Err(only_state(&name, table.noun(), &form)),
        };
        plan.map(Into::into)
    }
}

/// The rows of one definition in the columns of another. What they lack, or cannot hold, is NULL.
fn with_columns_of(table: &Table, plan: LogicalPlan) -> Result<LogicalPlan> {
    let (schema, wanted) = (plan.schema().clone(), query_schema(&table.columns));
    let qualifier = schema.iter().next().and_then(|(qualifier, _)| qualifier.cloned());
    let columns = wanted.fields().iter().map(|field| {
        let converted = schema.as_arrow().field_with_name(field.name()).ok().and_then(|own| {
            let expr = Expr::Column(Column::new(qualifier.clone(), own.name()));
            try_cast(Value { expr, kind: own.data_type().clone() }, field.data_type()).ok()
        });
        let value = converted.map_or_else(|| Value::null(field.data_type()), Ok)?.expr;
        Ok(value.alias_qualified(qualifier.clone(), field.name()))
    });
    Ok(LogicalPlanBuilder::from(plan).project(columns.collect::<Result<Vec<_>>>()?)?.build()?)
}

pub(crate) fn scan(written: TableReference, source: Arc<dyn TableSource>, scope: &Scope) -> Result<LogicalPlan> {
    in_zone(LogicalPlanBuilder::scan(written, source, None)?.build()?, scope)
}

/// Labels each `TIMESTAMPTZ` with the query's zone. Comparing with text, truncating and
/// extracting take the zone from the column's type.
pub(crate) fn in_zone(plan: LogicalPlan, scope: &Scope) -> Result<LogicalPlan> {
    let is_elsewhere =
        |kind: &DataType| matches!(kind, DataType::Timestamp(_, Some(zone)) if **zone != scope.planner.zone);
    if !plan.schema().fields().iter().any(|field| is_elsewhere(field.data_type())) {
        return Ok(plan);
    }
    let columns = plan.schema().iter().map(|(table, field)| {
        let column = Expr::Column(Column::from((table, field)));
        match is_elsewhere(field.data_type()) {
            true => cast(column, scope.zoned_time()).alias_qualified(table.cloned(), field.name()),
            false => column,
        }
    });
    let columns: Vec<Expr> = columns.collect();
    Ok(LogicalPlanBuilder::from(plan).project(columns)?.build()?)
}
