//! Reads only one end of a table for its first or last rows, or its least or greatest value, by a column that numbers
//! the rows without a gap, as `system.commits` has.

use std::sync::Arc;

use datafusion::common::ScalarValue::Int64;
use datafusion::common::stats::Precision::Exact;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, TableScan, ident, lit};

use super::opaque::Opaque;

/// Takes a plan that is optimised already.
pub(super) fn read_only_ends(plan: LogicalPlan) -> Result<LogicalPlan> {
    let narrow = |node: LogicalPlan| {
        let Some(scan) = narrowed_scan(&node) else { return Ok(Transformed::no(node)) };
        // The node has no other scan below it.
        node.transform_up(|own| match own {
            LogicalPlan::TableScan(_) => Ok(Transformed::yes(scan.clone())),
            own => Ok(Transformed::no(own)),
        })
    };
    Ok(plan.transform_up(narrow)?.data)
}

fn narrowed_scan(node: &LogicalPlan) -> Option<LogicalPlan> {
    let (mut plan, mut expr, count, is_ascending) = match node {
        LogicalPlan::Sort(sort) => (&*sort.input, &sort.expr.first()?.expr, sort.fetch?, sort.expr.first()?.asc),
        LogicalPlan::Aggregate(own) if own.group_expr.is_empty() && own.aggr_expr.len() == 1 => {
            let Expr::AggregateFunction(call) = unaliased(&own.aggr_expr[0]) else { return None };
            let name = Some(call.func.name()).filter(|name| ["min", "max"].contains(name))?;
            (&*own.input, call.params.args.first().filter(|_| call.params.filter.is_none())?, 1, name == "min")
        }
        _ => return None,
    };
    let place_in = |plan: &LogicalPlan, expr| plan.schema().maybe_index_of_column(unaliased(expr).try_as_col()?);
    let mut place = place_in(plan, expr)?;
    let scan = loop {
        match plan {
            LogicalPlan::SubqueryAlias(alias) => plan = &alias.input,
            _ if let Some(opaque) = Opaque::of(plan) => plan = &opaque.input,
            LogicalPlan::Projection(projection) => {
                (plan, expr) = (&*projection.input, &projection.expr[place]);
                place = place_in(plan, expr)?;
            }
            LogicalPlan::TableScan(scan) if scan.filters.is_empty() && scan.fetch.is_none() => break scan,
            _ => return None,
        }
    };
    let (name, statistics) =
        (scan.projected_schema.field(place).name(), source_as_provider(&scan.source).ok()?.statistics()?);
    let column = statistics.column_statistics.get(scan.source.schema().index_of(name).ok()?)?;
    let (Exact(Int64(Some(least))), Exact(Int64(Some(greatest))), Exact(rows)) =
        (&column.min_value, &column.max_value, statistics.num_rows)
    else {
        return None;
    };
    let is_dense = column.distinct_count == Exact(rows) && greatest.abs_diff(*least) + 1 == rows as u64;
    let count = i64::try_from(count).ok().filter(|_| is_dense && count < rows)?;
    let end = if is_ascending { ident(name).lt(lit(least + count)) } else { ident(name).gt(lit(greatest - count)) };
    let scan = LogicalPlan::TableScan(TableScan { filters: vec![end.clone()], ..scan.clone() });
    Filter::try_new(end, Arc::new(scan)).ok().map(LogicalPlan::Filter)
}

fn unaliased(expr: &Expr) -> &Expr {
    if let Expr::Alias(alias) = expr { unaliased(&alias.expr) } else { expr }
}
