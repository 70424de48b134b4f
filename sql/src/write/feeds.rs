//! Takes a state table's query apart into feeds, and refuses what a feed cannot do.

use std::any::Any;
use std::sync::Arc;

use arrow::datatypes::{Field, Fields, Schema};
use asofdb_catalog::{CommitId, Error, Feed, FeedStep, KIND_COLUMN, Result, Table, TableKind};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Volatility};
use datafusion::optimizer::Optimizer;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use datafusion::physical_expr::create_physical_expr;

use crate::Engine;
use crate::parse::stored_query;
use crate::plan::{Binder, FeedSource, Planner, Purpose, Scope};
use crate::point::Point;

/// The feeds of a state table that was defined earlier.
pub(crate) async fn stored_feeds(engine: &Engine, table: &Table) -> Result<Vec<Feed>> {
    let TableKind::State { query, .. } = &table.kind else {
        return Ok(Vec::new());
    };
    let scope = Scope::stored(engine, query, CommitId::LATEST, Point::present(engine.store()))?;
    let query = stored_query(&query.sql, engine.store().limits())?;
    let plan = Binder::new(engine).query(*query, &scope, Purpose::Feed).await?;
    Ok(compile(plan, &scope.planner)?.1)
}

/// The query's columns, with any `_kind` last, and one feed for each branch, in order.
pub(super) fn compile(plan: LogicalPlan, planner: &Planner) -> Result<(Fields, Vec<Feed>)> {
    plan.apply(|node| Ok(check(node).map(|()| TreeNodeRecursion::Continue)?))?;
    let mut columns = plan.schema().columns();
    columns.sort_by_key(|column| column.name == KIND_COLUMN);
    let plan =
        planner.analyze(LogicalPlanBuilder::from(plan).project(columns.into_iter().map(Expr::Column))?.build()?)?;
    let fields = plan.schema().fields().clone();
    // Only these two, so that filters keep guarding the expressions after them.
    let optimizer =
        Optimizer::with_rules(vec![Arc::new(SimplifyExpressions::new()), Arc::new(OptimizeProjections::new())]);
    Ok((fields, feeds(&optimizer.optimize(plan, &planner.state, |_, _| {})?, planner)?))
}

fn refuse(what: &str) -> Error {
    Error::invalid(format!(
        "A state table's query cannot have {what}. Each feed reads one register, with projections and filters, and UNION ALL joins the feeds."
    ))
}

fn check(node: &LogicalPlan) -> Result<()> {
    match node {
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => {
        }
        LogicalPlan::TableScan(scan) if (scan.source.as_ref() as &dyn Any).is::<FeedSource>() => {}
        LogicalPlan::Aggregate(_) => {
            return Err(refuse("GROUP BY or an aggregate: use 'merge-engine' = 'aggregation'"));
        }
        LogicalPlan::Window(_) => return Err(refuse("a window function")),
        LogicalPlan::Limit(_) => return Err(refuse("LIMIT")),
        LogicalPlan::Sort(_) => return Err(refuse("ORDER BY")),
        LogicalPlan::Distinct(_) => return Err(refuse("DISTINCT, or a UNION without ALL")),
        LogicalPlan::Join(_) => return Err(refuse("a join")),
        LogicalPlan::Unnest(_) => return Err(refuse("UNNEST")),
        _ => return Err(refuse("rows that come from no register")),
    }
    node.apply_expressions(|expr| {
        expr.apply(|expr| match expr {
            Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable => {
                Err(refuse(&format!("{}(), whose value changes from run to run", call.name())).into())
            }
            Expr::Exists(_) | Expr::InSubquery(_) | Expr::ScalarSubquery(_) | Expr::SetComparison(_) => {
                Err(refuse("a subquery").into())
            }
            _ => Ok(TreeNodeRecursion::Continue),
        })
    })?;
    Ok(())
}

fn feeds(plan: &LogicalPlan, planner: &Planner) -> Result<Vec<Feed>> {
    let physical =
        |expr, input: &LogicalPlan| create_physical_expr(expr, input.schema(), planner.state.execution_props());
    let (input, step) = match plan {
        LogicalPlan::TableScan(scan) => {
            let source = (scan.source.as_ref() as &dyn Any).downcast_ref::<FeedSource>();
            let register = source.ok_or_else(|| refuse("rows that come from no register"))?.register;
            let columns = scan.projection.clone().unwrap_or_else(|| (0..scan.source.schema().fields().len()).collect());
            return Ok(vec![Feed { register, columns, steps: Vec::new() }]);
        }
        LogicalPlan::Union(union) => {
            return Ok(union.inputs.iter().map(|branch| feeds(branch, planner)).collect::<Result<Vec<_>>>()?.concat());
        }
        LogicalPlan::SubqueryAlias(alias) => return feeds(&alias.input, planner),
        LogicalPlan::Filter(filter) => (&filter.input, FeedStep::Filter(physical(&filter.predicate, &filter.input)?)),
        LogicalPlan::Projection(projection) => {
            let input = &projection.input;
            let exprs = projection.expr.iter().map(|expr| physical(expr, input)).collect::<Result<Vec<_>, _>>()?;
            let fields = exprs
                .iter()
                .zip(projection.schema.fields())
                .map(|(expr, field)| Ok(Field::new(field.name(), expr.data_type(input.schema().as_arrow())?, true)));
            let schema = Arc::new(Schema::new(fields.collect::<Result<Fields>>()?));
            (input, FeedStep::Project(exprs, schema))
        }
        other => return Err(refuse(&other.display().to_string())),
    };
    let mut feeds = feeds(input, planner)?;
    feeds.iter_mut().for_each(|feed| feed.steps.push(step.clone()));
    Ok(feeds)
}
