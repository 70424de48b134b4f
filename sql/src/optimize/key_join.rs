//! Turns an ordinary join on a state table's whole key into a lookup, when few rows meet it.
//!
//! Where bounds do not tell how many rows a side has, the guess takes `=` to keep one in a thousand, as a filter that
//! names a value mostly names an id. A wrong guess costs time, not memory.

use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::model::column::ColumnType;
use asofdb_catalog::scan::state::StateScan;
use asofdb_catalog::store::Store;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, NullEquality, TableReference};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Expr, ExprSchemable, Extension, Join, JoinType, LogicalPlan, LogicalPlanBuilder, Operator, Projection, binary_expr,
    lit,
};
use datafusion::sql::sqlparser::ast;

use super::estimate::{Estimator, UNKNOWN_ROWS};
use crate::lookup::LookupSource;
use crate::lookup::node::{LookupJoin, Target};
use crate::parse::Clause;

/// Up to this many rows are looked up, whatever the table's size. That covers a source without statistics, like `changes`.
const FEW_ROWS: f64 = UNKNOWN_ROWS;
/// A lookup costs about as much as scanning this many rows.
const ROWS_PER_LOOKUP: f64 = 100.0;

/// Takes a plan that is optimised already.
pub(crate) fn look_up_keys(plan: LogicalPlan, store: &Arc<Store>) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up(|node| {
        let LogicalPlan::Join(join) = &node else { return Ok(Transformed::no(node)) };
        let mut sides = [(true, rows(&join.left)), (false, rows(&join.right))];
        sides.sort_by(|a, b| a.1.total_cmp(&b.1));
        for (is_table_on_right, outer_rows) in sides {
            if let Some(lookup) = as_lookup(join, is_table_on_right, outer_rows, store)? {
                return Ok(Transformed::yes(lookup));
            }
        }
        Ok(Transformed::no(node))
    });
    Ok(rewritten?.data)
}

/// Estimates a plan's rows, taking `=` to keep one in a thousand, as a filter on a value is mostly on an id.
fn rows(plan: &LogicalPlan) -> f64 {
    Estimator { equal_share: 0.001 }.of(plan).rows
}

/// One side of a join that is a state table, perhaps filtered, with each of its columns in terms
/// of the table's.
struct TableSide {
    source: LookupSource,
    scan: LogicalPlan,
    rows: f64,
    exprs: Vec<Expr>,
    filters: Vec<Expr>,
}

impl TableSide {
    fn of(plan: &LogicalPlan, store: &Arc<Store>) -> Result<Option<Self>> {
        let (input, projection, filter) = match plan {
            LogicalPlan::SubqueryAlias(alias) => (&alias.input, None, None),
            LogicalPlan::Filter(filter) if !filter.predicate.is_volatile() => {
                (&filter.input, None, Some(&filter.predicate))
            }
            // Any other expression might give a value where an outer join needs NULL.
            LogicalPlan::Projection(projection) if projection.expr.iter().all(is_column_or_cast) => {
                (&projection.input, Some(&projection.expr), None)
            }
            LogicalPlan::TableScan(scan) if scan.fetch.is_none() => {
                let provider = source_as_provider(&scan.source)?;
                let Some(state) = provider.downcast_ref::<StateScan>() else { return Ok(None) };
                let (table, at) = state.point();
                let clause = Clause {
                    is_version: true,
                    expr: Box::new(ast::Expr::value(ast::Value::Number(at.to_string(), false))),
                };
                let mut source = LookupSource::new(
                    store.clone(),
                    (store.tables().state_of(table), table.clone()),
                    at,
                    clause,
                    ColumnType::TimestampTz.arrow(),
                );
                source.log.clone_from(&state.log);
                // The scan does not go by the table's name, which the other side of a self-join has too.
                let (name, provider) =
                    (format!("lookup in {}", table.name), provider_as_source(Arc::new(source.clone())));
                let scan =
                    LogicalPlanBuilder::scan(TableReference::bare(name), provider, scan.projection.clone())?.build()?;
                let exprs = scan.schema().columns().into_iter().map(Expr::Column).collect();
                return Ok(Some(Self { source, scan, rows: rows(plan), exprs, filters: Vec::new() }));
            }
            _ => return Ok(None),
        };
        let Some(mut side) = Self::of(input, store)? else { return Ok(None) };
        side.filters.extend(filter.map(|filter| side.inline(filter, input)).transpose()?);
        if let Some(exprs) = projection {
            side.exprs = exprs.iter().map(|expr| side.inline(&expr.clone().unalias(), input)).collect::<Result<_>>()?;
        }
        Ok(Some(side))
    }

    /// Replaces the columns of `plan`, which this side stands for, in an expression.
    fn inline(&self, expr: &Expr, plan: &LogicalPlan) -> Result<Expr> {
        let replace =
            |expr: Expr| match expr.try_as_col().and_then(|column| plan.schema().maybe_index_of_column(column)) {
                Some(index) => Ok(Transformed::yes(self.exprs[index].clone())),
                None => Ok(Transformed::no(expr)),
            };
        Ok(expr.clone().transform_up(replace)?.data)
    }

    /// Whether `expr` is the key column `name`, or a cast of it under which no two keys are equal.
    fn is_key(&self, expr: &Expr, name: &str) -> bool {
        let Expr::Cast(cast) = expr else { return expr.try_as_col().is_some_and(|column| column.name == name) };
        let keeps_apart = match (cast.expr.get_type(self.scan.schema()), cast.field.data_type()) {
            (Ok(from), to) if from.is_integer() => to.is_integer() || matches!(to, DataType::Decimal128(_, 0..)),
            (Ok(DataType::Decimal128(_, from)), DataType::Decimal128(_, to)) => *to >= from,
            (Ok(DataType::Timestamp(from, Some(_))), DataType::Timestamp(to, Some(_))) => *to == from,
            _ => false,
        };
        keeps_apart && self.is_key(&cast.expr, name)
    }
}

fn is_column_or_cast(expr: &Expr) -> bool {
    match expr {
        Expr::Alias(alias) => is_column_or_cast(&alias.expr),
        Expr::Cast(cast) => is_column_or_cast(&cast.expr),
        other => other.try_as_col().is_some(),
    }
}

fn as_lookup(join: &Join, is_table_on_right: bool, outer_rows: f64, store: &Arc<Store>) -> Result<Option<LogicalPlan>> {
    let (outer, table) = if is_table_on_right { (&join.left, &join.right) } else { (&join.right, &join.left) };
    // A key has one row, so a semi join that keeps the other side's rows is an inner join.
    let (keeps_unmatched, keeps_table_only) =
        match if is_table_on_right { join.join_type } else { join.join_type.swap() } {
            JoinType::Inner | JoinType::LeftSemi => (false, false),
            JoinType::Left => (true, false),
            JoinType::RightSemi => (false, true),
            _ => return Ok(None),
        };
    let side = TableSide::of(table, store)?;
    // A lookup finds nothing for NULL.
    let side = side
        .filter(|side| join.null_equality == NullEquality::NullEqualsNothing || !side.source.table.has_nullable_key());
    let Some(side) = side.filter(|side| outer_rows <= FEW_ROWS.max(side.rows / ROWS_PER_LOOKUP)) else {
        return Ok(None);
    };
    let pairs = join.on.iter().map(|(left, right)| if is_table_on_right { (left, right) } else { (right, left) });
    // The other side's columns get names that none of the table's can be taken for.
    let outer_columns = outer.schema().columns();
    let renamed = |index: usize| Column::new(Some("other side"), format!("column {index} of the other side"));
    let rebind = |expr: &Expr| {
        let replace = |expr: Expr| {
            let Some(column) = expr.try_as_col() else { return Ok(Transformed::no(expr)) };
            let exact = outer_columns.iter().position(|other| other == column);
            let is_own = table.schema().columns().contains(column);
            match exact.or_else(|| outer.schema().maybe_index_of_column(column).filter(|_| !is_own)) {
                Some(index) => Ok(Transformed::yes(Expr::Column(renamed(index)))),
                None => side.inline(&expr, table).map(Transformed::yes),
            }
        };
        expr.clone().transform_up(replace).map(|rebound| rebound.data)
    };
    let mut pairs =
        pairs.map(|(value, own)| Ok((rebind(value)?, side.inline(own, table)?))).collect::<Result<Vec<_>>>()?;
    let key = side.source.table.key();
    let places: Option<Vec<usize>> =
        key.iter().map(|name| pairs.iter().position(|(_, own)| side.is_key(own, name))).collect();
    let is_plain = pairs.len() == key.len() && join.filter.is_none();
    let has_volatile = pairs.iter().any(|(value, _)| value.is_volatile());
    let Some(places) = places.filter(|_| (is_plain || !keeps_table_only) && !has_volatile) else { return Ok(None) };

    let named = |expr: Expr, name: Column| expr.alias_qualified(name.relation, name.name);
    let columns =
        outer_columns.iter().enumerate().map(|(index, column)| named(Expr::Column(column.clone()), renamed(index)));
    let filter = join.filter.as_ref().map(rebind).transpose()?;
    let mut outer = LogicalPlan::Projection(Projection::try_new(columns.collect(), outer.clone())?);
    if keeps_table_only {
        // As in `key IN (SELECT …)`. Each value must be looked up once.
        let values = pairs
            .iter()
            .enumerate()
            .map(|(index, (value, _))| value.clone().alias(format!("value {index} to look up")));
        outer = LogicalPlanBuilder::from(outer).aggregate(values, Vec::<Expr>::new())?.build()?;
        pairs.iter_mut().zip(outer.schema().columns()).for_each(|((value, _), column)| *value = Expr::Column(column));
    }
    let mut exprs: Vec<Expr> =
        places.iter().map(|place| pairs[*place].0.clone()).chain([lit(side.source.latest.0)]).collect();
    // Casting a value to the key's type may round it, so only an exact match needs no check.
    let unchecked =
        pairs.into_iter().enumerate().filter(|(place, (_, own))| !places.contains(place) || own.try_as_col().is_none());
    let equal = match join.null_equality {
        NullEquality::NullEqualsNothing => Operator::Eq,
        NullEquality::NullEqualsNull => Operator::IsNotDistinctFrom,
    };
    let equalities = unchecked.map(|(_, (value, own))| binary_expr(value, equal, own));

    exprs.extend(conjunction(side.filters.iter().cloned().chain(equalities).chain(filter)));

    let column_names = side.source.schema.fields().iter().map(|field| field.name().clone()).collect();
    let target = Arc::new(Target { source: side.source.clone(), column_names, keeps_unmatched });
    let node = Arc::new(LookupJoin::new(target, exprs, outer, side.scan.clone())?);
    let (others, own) =
        ((0..outer_columns.len()).map(|index| Expr::Column(renamed(index))), side.exprs.iter().cloned());
    let values: Vec<Expr> = match (keeps_table_only, is_table_on_right) {
        (true, _) => own.collect(),
        _ if is_table_on_right || join.join_type == JoinType::RightSemi => others.chain(own).collect(),
        _ => own.chain(others).collect(),
    };
    let columns = values.into_iter().zip(join.schema.columns()).map(|(value, name)| named(value, name)).collect();
    Ok(Some(LogicalPlan::Projection(Projection::try_new(
        columns,
        Arc::new(LogicalPlan::Extension(Extension { node })),
    )?)))
}
