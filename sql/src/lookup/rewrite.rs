//! Makes a lookup join of a join whose right side is looked up, and checks that it can be one.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::{Column, DFSchema};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Extension, JoinType, LogicalPlan, Operator};

use super::LookupSource;
use super::node::{LookupJoin, Target};
use crate::parse::Clause;
use crate::semantics::casts::cast;
use crate::semantics::types::{BIGINT, is_moment, type_name};
use crate::semantics::value::Value;

impl LookupSource {
    /// The `LookupSource` that `plan` scans, if the plan is only such a scan under any aliases.
    pub(crate) fn of(plan: &LogicalPlan) -> Option<Self> {
        match plan {
            LogicalPlan::TableScan(scan) => source_as_provider(&scan.source).ok()?.downcast_ref::<Self>().cloned(),
            LogicalPlan::SubqueryAlias(alias) => Self::of(&alias.input),
            _ => None,
        }
    }

    pub(crate) fn clause(&self) -> &Clause {
        &self.clause
    }

    pub(crate) fn misplaced(&self) -> Error {
        Error::invalid(format!(
            "The point {} names a column, which makes it a lookup. That needs the state table on the right of a JOIN or LEFT JOIN … ON its key. Quote a time or a tag in single quotes.",
            self.clause.expr
        ))
    }

    pub(crate) fn wrong_point(&self, cause: Error) -> Error {
        cause.context(format!("The point of the lookup in {} can use only the left side", self.table.name))
    }

    fn as_commit_or_time(&self, point: Value) -> Result<Expr> {
        let (kind, is_open) = (&point.kind, point.kind.is_null() || point.is_open_parameter());
        let wrong = |needed: &str| {
            Error::invalid(format!("{} is {}, and this lookup needs {needed}.", self.clause.expr, type_name(kind)))
        };
        let wanted = match self.clause.is_version {
            true if kind.is_integer() || is_open => &BIGINT,
            true => return Err(wrong("a commit number. For a time, write FOR SYSTEM_TIME AS OF")),
            false if is_moment(kind) || is_open => &self.zoned_time,
            false => return Err(wrong("a timestamp. For a commit, write VERSION AS OF")),
        };
        Ok(cast(point, wanted)?.expr)
    }
}

pub(crate) fn lookup_join(
    [left, right]: [LogicalPlan; 2],
    kind: JoinType,
    mut conditions: Vec<Expr>,
    point: Value,
    source: LookupSource,
) -> Result<LogicalPlan> {
    let (table, name) = (right.schema(), &source.table.name);
    if !matches!(kind, JoinType::Inner | JoinType::Left) {
        return Err(Error::invalid(format!("A lookup in {name} must be a JOIN or a LEFT JOIN.")));
    }
    let mut keys = Vec::new();
    for index in source.key() {
        let column = Column::from(table.qualified_field(index));
        let found = conditions
            .iter()
            .enumerate()
            .find_map(|(place, condition)| Some((place, equated(condition, &column, table)?)));
        let Some((place, (own, value))) = found else {
            return Err(Error::invalid(format!(
                "A lookup in {name} needs its whole key ({}). Say in ON that {column} equals a value from the left side.",
                source.table.key().join(", ")
            )));
        };
        if table.field(index).data_type().is_string() && matches!(own, Expr::ScalarFunction(_)) {
            return Err(Error::invalid(format!(
                "The key {column} is text, and what it equals is not. Cast that to VARCHAR."
            )));
        }
        let is_exact = own.try_as_col().is_some();
        keys.push(value.clone());
        // A cast to the key's type may round, as from 1.5 to 1. So the equality is dropped only if the key is compared as it
        // is.
        if is_exact {
            conditions.remove(place);
        }
    }
    let exprs = keys.into_iter().chain([source.as_commit_or_time(point)?]).chain(conjunction(conditions)).collect();
    let column_names = table.fields().iter().map(|field| field.name().clone()).collect();
    let target = Arc::new(Target { source, column_names, keeps_unmatched: kind == JoinType::Left });
    Ok(LogicalPlan::Extension(Extension { node: Arc::new(LookupJoin::new(target, exprs, left, right)?) }))
}

/// If `condition` is `key = value`, gives those two sides. The key may be cast, and the value uses no column of `table`.
fn equated<'a>(condition: &'a Expr, key: &Column, table: &DFSchema) -> Option<(&'a Expr, &'a Expr)> {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return None };
    let is_elsewhere = |value: &Expr| value.column_refs().iter().all(|column| !table.has_column(column));
    [(&**left, &**right), (right, left)].into_iter().find(|(own, value)| is_key(own, key) && is_elsewhere(value))
}

pub(crate) fn is_key(expr: &Expr, key: &Column) -> bool {
    match expr {
        Expr::Cast(cast) => is_key(&cast.expr, key),
        Expr::ScalarFunction(call) if is_conversion(call) => is_key(&call.args[0], key),
        other => other.try_as_col() == Some(key),
    }
}

fn is_conversion(call: &datafusion::logical_expr::expr::ScalarFunction) -> bool {
    ["convert", "convert_any", "order_key"].contains(&call.name())
}
