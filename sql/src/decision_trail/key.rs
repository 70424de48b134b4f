//! Which columns of a read's result tell its rows apart, so that a row then can be paired with a row now.

use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::scan::register::scanned_register;
use asofdb_catalog::scan::state::StateScan;
use datafusion::common::Column;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, LogicalPlan};

/// Whether a column is part of the key of one of the plan's tables, or of its groups.
pub(super) fn is_of_key(plan: &LogicalPlan, place: usize) -> bool {
    let is_below = |column: &Column| {
        let mut inputs = plan.inputs().into_iter();
        inputs.any(|input| input.schema().maybe_index_of_column(column).is_some_and(|place| is_of_key(input, place)))
    };
    let (table, field) = plan.schema().qualified_field(place);
    match plan {
        LogicalPlan::TableScan(scan) => {
            source_as_provider(&scan.source).is_ok_and(|rows| match rows.downcast_ref::<StateScan>() {
                Some(state) => state.point().0.key().contains(field.name()),
                None => {
                    scanned_register(rows.as_ref()).is_some() && SYSTEM_COLUMNS[..2].contains(&field.name().as_str())
                }
            })
        }
        LogicalPlan::Aggregate(own) => own.group_expr_len().is_ok_and(|count| place < count),
        LogicalPlan::Projection(own) => match own.expr[place].clone().unalias() {
            Expr::Cast(cast) => cast.expr.try_as_col().is_some_and(is_below),
            expr => expr.try_as_col().is_some_and(is_below),
        },
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => {
            plan.inputs().iter().all(|input| is_of_key(input, place))
        }
        _ => is_below(&Column::from((table, field))),
    }
}
