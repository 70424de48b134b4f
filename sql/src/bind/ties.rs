//! Makes a query settle its ties by the rows' values, as the materialized view that it defines does.

use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::model::error::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::{
    Aggregate, Expr, Limit, LogicalPlan, Projection, Sort, SortExpr, Window, WindowFrameUnits,
};
use datafusion::optimizer::Optimizer;
use datafusion::optimizer::optimize_projections::OptimizeProjections;

use crate::optimize::planner::Planner;

type Planned = datafusion::error::Result<LogicalPlan>;

/// These give rows that tie one answer, whatever their frame.
const OF_PEERS: [&str; 4] = ["rank", "dense_rank", "percent_rank", "cume_dist"];

pub(super) fn settle_ties(plan: LogicalPlan, planner: &Planner) -> Result<LogicalPlan> {
    // A view has only the columns that it uses.
    let optimizer = Optimizer::with_rules(vec![Arc::new(OptimizeProjections::new())]);
    let settled = optimizer.optimize(plan, &planner.state, |_, _| {})?.transform_up(|node| {
        Ok(Transformed::yes(match node {
            LogicalPlan::Limit(own) => LogicalPlan::Limit(Limit { input: Arc::new(sorted(&own.input)?), ..own }),
            LogicalPlan::Window(own) => windows(own)?,
            LogicalPlan::Aggregate(Aggregate { input, group_expr, aggr_expr, .. }) => LogicalPlan::Aggregate(
                Aggregate::try_new(input, group_expr, aggr_expr.iter().map(aggregate).collect())?,
            ),
            other => other,
        }))
    })?;
    Ok(settled.data)
}

fn by_values(order: &[SortExpr], schema: &DFSchema) -> Vec<SortExpr> {
    let sortable = schema.iter().filter(|(_, field)| !matches!(field.data_type(), DataType::Map(..)));
    order.iter().cloned().chain(sortable.map(|own| Expr::Column(Column::from(own)).sort(true, true))).collect()
}

fn sorted(plan: &LogicalPlan) -> Planned {
    let (order, input) = match plan {
        LogicalPlan::Projection(own) if matches!(*own.input, LogicalPlan::Sort(_)) => {
            return Projection::try_new(own.expr.clone(), Arc::new(sorted(&own.input)?)).map(LogicalPlan::Projection);
        }
        LogicalPlan::Sort(own) => (&own.expr[..], own.input.clone()),
        other => (&[][..], Arc::new(other.clone())),
    };
    let expr = by_values(order, input.schema());
    Ok(if expr.is_empty() { plan.clone() } else { LogicalPlan::Sort(Sort { expr, input, fetch: None }) })
}

/// Each call gets a node of its own, since their orders now differ.
fn windows(Window { input, window_expr, .. }: Window) -> Planned {
    let schema = input.schema().clone();
    window_expr.into_iter().try_fold(Arc::unwrap_or_clone(input), |plan, call| {
        let (name, mut call) = (call.qualified_name(), call.unalias());
        if let Expr::WindowFunction(own) = &mut call
            && !OF_PEERS.contains(&own.fun.name())
            && (own.params.window_frame.units == WindowFrameUnits::Rows
                || (own.fun.name() == "first_value" && own.params.window_frame.can_accept_multi_orderby()))
        {
            own.params.order_by = by_values(&own.params.order_by, &schema);
        }
        Window::try_new(vec![call.alias_qualified(name.0, name.1)], Arc::new(plan)).map(LogicalPlan::Window)
    })
}

fn aggregate(call: &Expr) -> Expr {
    let Expr::AggregateFunction(mut own) = call.clone().unalias() else { return call.clone() };
    let (is_first, value) = (own.func.name() == "first_value", own.params.args.first().cloned());
    let Some(value) = value.filter(|_| is_first || own.func.name() == "last_value") else { return call.clone() };
    own.params.order_by.push(value.sort(is_first, !is_first));
    let (table, name) = call.qualified_name();
    Expr::AggregateFunction(own).alias_qualified(table, name)
}
