//! The plans that stand for one table: scans in the query's zone, and the sources of feeds.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::column::query_schema;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::{Table, TableName};
use asofdb_catalog::model::valid_time::VALID_COLUMNS;
use asofdb_catalog::scan::read_log::ReadLog;
use asofdb_catalog::state::history::source::ChangeSource;
use datafusion::common::{Column, TableReference};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableSource, cast};

use super::changes::Range;
use super::references::Form;
use crate::semantics::casts::try_cast;
use crate::semantics::value::Value;
use crate::session::point::Point;
use crate::translate::scope::Scope;

/// Stands for a source of rows in the plan of a state table's query or of a subscription.
#[derive(Debug)]
pub(crate) struct FeedSource {
    pub source: ChangeSource,
    pub range: Range,
    /// If its changes stand for the rows of a state table: the key that this has always had, if any.
    pub rows_key: Option<Vec<String>>,
}

impl TableSource for FeedSource {
    fn schema(&self) -> SchemaRef {
        if self.rows_key.is_some() { query_schema(&self.source.table.columns) } else { self.source.schema.clone() }
    }
}

/// A table that a query names, with the point to read it at.
pub(crate) struct Wanted {
    pub name: TableName,
    pub written: TableReference,
    pub form: Form,
    pub point: Point,
    /// Whether the point comes from an `AS OF` on this table, and not from the statement or the connection.
    pub is_own_point: bool,
}

/// A table that was found, and may be read.
#[derive(Clone, Copy)]
pub(super) struct Read<'a> {
    pub definitions: &'a Definitions,
    /// The definition whose columns the query gets.
    pub table: &'a Arc<Table>,
    /// The one that held at the point.
    pub then: &'a Arc<Table>,
    pub point: Point,
    /// Where a write notes what it reads.
    pub log: Option<&'a ReadLog>,
}

/// Gives the rows that a state table had at a point the columns that the query was written for.
pub(super) fn as_planned(Read { table, then, point, .. }: Read, plan: LogicalPlan) -> Result<LogicalPlan> {
    if !table.has_only_columns_of(then) && !then.has_only_columns_of(table) {
        return Err(Error::invalid(format!(
            "At commit {}, {} had other columns than this query was written for. Read it directly there.",
            point.commit, then.name
        )));
    }
    if then.columns == table.columns { Ok(plan) } else { with_columns_of(table, plan) }
}

pub(crate) fn only_state(name: &TableName, noun: &str, form: &Form) -> Error {
    Error::invalid(match form {
        Form::Changes(_) => format!("{name} is a {noun}, and only a register or a state table has changes."),
        Form::All => format!(
            "{name} is a {noun}, and only the rows of a state table have versions. Leave out FOR SYSTEM_TIME ALL."
        ),
        Form::Valid => format!(
            "{name} is a {noun}, and only a state table that merges events has versions in business time. Give FOR VALID_TIME AS OF a constant."
        ),
        _ => format!(
            "{name} is a {noun}, and only a state table can be looked up at each row's own time. Give a constant point, with a time or a tag in single quotes."
        ),
    })
}

/// Gives the rows of `plan` the columns of `table`. A column that the plan lacks, or a value that does not convert, is NULL.
pub(super) fn with_columns_of(table: &Table, plan: LogicalPlan) -> Result<LogicalPlan> {
    let (schema, wanted) = (plan.schema().clone(), query_schema(&table.columns));
    let qualifier = schema.iter().next().and_then(|(qualifier, _)| qualifier.cloned());
    let spans = schema
        .fields()
        .iter()
        .filter(|field| VALID_COLUMNS.contains(&field.name().as_str()) && table.column_index(field.name()).is_none());
    let columns = wanted.fields().iter().chain(spans).map(|field| {
        let converted = schema.iter().find(|(_, own)| own.name() == field.name()).and_then(|(table, own)| {
            let expr = Expr::Column(Column::from((table, own)));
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

pub(super) fn without(hidden: &[&str], plan: LogicalPlan) -> Result<LogicalPlan> {
    if hidden.is_empty() {
        return Ok(plan);
    }
    let shown = plan.schema().columns().into_iter().filter(|column| !hidden.contains(&column.name()));
    Ok(LogicalPlanBuilder::from(plan).project(shown.map(Expr::Column))?.build()?)
}
