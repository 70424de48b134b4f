//! Takes the query of a state table or a subscription apart into feeds, and refuses what a feed cannot do.

use std::any::Any;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use asofdb_catalog::definitions::Head;
use asofdb_catalog::definitions::merge_options::KIND_COLUMN;
use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::rights::ADMIN;
use asofdb_catalog::model::table::{BoundQuery, Table};
use asofdb_catalog::state::history::feed::{Derivation, Feed, FeedStep};
use asofdb_catalog::state::history::retractions::{check_can_retract, check_lookups, with_row_kinds};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableScan, Unnest, Volatility, lit};
use datafusion::optimizer::Optimizer;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::physical_expr::create_physical_expr;

use super::view::table::Compiled;
use crate::bind::Binder;
use crate::bind::changes::Range;
use crate::bind::plans::FeedSource;
use crate::context::Context;
use crate::lookup::join::Lookup;
use crate::lookup::node::LookupJoin;
use crate::optimize::guards::with_guards;
use crate::optimize::planner::Planner;
use crate::parse::stored_query;
use crate::session::point::{Origin, Point};
use crate::translate::scope::Purpose;

/// Plans a stored query with the definitions of `head`, which need not be visible yet.
pub(crate) async fn stored_plan(
    context: &Arc<Context>,
    query: &BoundQuery,
    head: &Head,
    purpose: Purpose,
) -> Result<LogicalPlan> {
    // Planned with the admin's rights, since a state table must keep running even if its creator loses a right or is
    // dropped.
    let admin = head.definitions.access().named(ADMIN)?;
    let point = Point { commit: head.commit, time: head.time, origin: Origin::Present };
    let (scope, mut binder) = (context.stored_scope(query, admin.clone(), point)?, Binder::new(context, admin.clone()));
    (binder.definitions, binder.views_at) = (Some(head.definitions.clone()), Some(query.bound_at));
    binder.takes_latest = query.takes_latest;
    binder.query(*stored_query(&query.sql)?, &scope, purpose).await
}

/// How a state table is derived, planned at `head`. If its query no longer plans, it gets feeds that stall the table.
pub(crate) async fn stored_derivation(context: &Arc<Context>, table: &Table, head: &Head) -> Result<Derivation> {
    let Some(query) = table.query() else { return Ok(Derivation::default()) };
    let planned = async {
        if let Some(own) = table.materialized() {
            let plan = stored_plan(context, query, head, Purpose::Materialize).await?;
            let derivation =
                Compiled::of(plan, &*context.planner(&query.time_zone)?).await?.finish(&table.columns, table.key())?;
            let has_lost_base = own.keeps_base && derivation.flow.as_ref().is_some_and(|flow| !flow.keeps_base());
            return if has_lost_base { Err(Error::invalid("It can no longer keep a base.")) } else { Ok(derivation) };
        }
        let (fields, feeds) =
            state_feeds(stored_plan(context, query, head, Purpose::Feed).await?, &*context.planner(&query.time_zone)?)?;
        match fields.iter().filter(|field| field.name() != KIND_COLUMN).count() == table.columns.len() {
            true if with_row_kinds(table, &feeds, fields.find(KIND_COLUMN).is_some())?.is_some() => {
                Err(Error::invalid(
                    "It takes the old row of an update for a new one, and its rows cannot all be derived again.",
                ))
            }
            true => check_lookups(table, &feeds).map(|()| feeds.into()),
            false => Err(Error::invalid("It gives other columns than the table has.")),
        }
    };
    match planned.await {
        Err(cause) if cause.kind() != ErrorKind::Unavailable => {
            let name = &table.name;
            let why = format!(
                "{name} is stalled, as its query can no longer be planned: {cause} CREATE OR REPLACE {} gives it another.",
                table.noun().to_uppercase()
            );
            tracing::error!("{why}");
            Ok(stalled_feeds(context, table, head, &Error::new(ErrorKind::Stalled, why)))
        }
        planned => planned,
    }
}

/// Whether a table from an earlier format version lacks the row kinds that it would get today, and can be given them.
pub(crate) async fn can_gain_row_kinds(context: &Arc<Context>, table: &Table, head: &Head) -> Result<bool> {
    let Some(query) = table.query().filter(|_| !table.is_view() && !head.definitions.has_base(table)) else {
        return Ok(false);
    };
    let (fields, feeds) =
        state_feeds(stored_plan(context, query, head, Purpose::Feed).await?, &*context.planner(&query.time_zone)?)?;
    let Some(table) = with_row_kinds(table, &feeds, fields.find(KIND_COLUMN).is_some())? else { return Ok(false) };
    check_can_retract(&table, &feeds).and(check_lookups(&table, &feeds)).map(|()| true)
}

/// Feeds for a stalled table. They fail with `cause` as soon as a source has a new row. Until then the stored rows are still
/// right, and can be read.
pub(crate) fn stalled_feeds(context: &Context, table: &Table, head: &Head, cause: &Error) -> Derivation {
    let (tables, bound_at) = (context.store().tables(), table.query().map_or(head.commit, |query| query.bound_at));
    let feed = |named: &Arc<Table>| {
        let source = if named.is_register() { tables.events(named) } else { tables.changes(named) };
        Feed { source, columns: Vec::new(), steps: vec![FeedStep::Stall(cause.clone())] }
    };
    let (mut sources, mut feeds) = (Vec::from_iter(table.sources()), Vec::new());
    while let Some((_, named)) =
        (!sources.is_empty()).then(|| sources.remove(0)).and_then(|id| head.definitions.version(id, bound_at))
    {
        match named.is_view() {
            true => sources.extend(named.sources()),
            false => feeds.push(feed(named)),
        }
    }
    feeds.into()
}

/// The query's columns, with any `_kind` last, and one feed for each branch, in order.
pub(crate) fn state_feeds(plan: LogicalPlan, planner: &Planner) -> Result<(Fields, Vec<Feed>)> {
    check(&plan, Purpose::Feed)?;
    let mut columns = plan.schema().columns();
    columns.sort_by_key(|column| column.name == KIND_COLUMN);
    let (fields, feeds) =
        compile(LogicalPlanBuilder::from(plan).project(columns.into_iter().map(Expr::Column))?.build()?, planner)?;
    Ok((fields, feeds.into_iter().map(|(feed, _)| feed).collect()))
}

pub(crate) fn subscription_feed(plan: LogicalPlan, planner: &Planner) -> Result<(Fields, Feed, Range)> {
    check(&plan, Purpose::Subscribe)?;
    let (fields, mut feeds) = compile(plan, planner)?;
    let (feed, range) = feeds.pop().ok_or_else(|| Error::internal("A subscription has no feed."))?;
    Ok((fields, feed, range))
}

fn compile(plan: LogicalPlan, planner: &Planner) -> Result<(Fields, Vec<(Feed, Range)>)> {
    let fields = plan.schema().fields().clone();
    // No other rule runs, since one might move an expression ahead of the filter that keeps it from failing.
    let optimizer = Optimizer::with_rules(vec![Arc::new(OptimizeProjections::new())]);
    Ok((fields, feeds(&with_guards(optimizer.optimize(plan, &planner.state, |_, _| {})?)?, planner)?))
}

pub(crate) fn source_of(scan: &TableScan) -> Option<&FeedSource> {
    (scan.source.as_ref() as &dyn Any).downcast_ref()
}

pub(super) fn lookup_of(plan: &LogicalPlan) -> Option<&LookupJoin> {
    if let LogicalPlan::Extension(extension) = plan { extension.node.as_any().downcast_ref() } else { None }
}

pub(crate) fn check(node: &LogicalPlan, purpose: Purpose) -> Result<()> {
    let is_state = purpose == Purpose::Feed;
    let refuse = |what: &str| purpose.cannot_have(what);
    let mut inputs = node.inputs();
    match node {
        LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Unnest(_)
        | LogicalPlan::SubqueryAlias(_) => {}
        LogicalPlan::Union(_) if is_state => {}
        LogicalPlan::TableScan(scan) if source_of(scan).is_some() => {}
        _ if let Some(lookup) = lookup_of(node) => {
            inputs.truncate(1);
            if is_state {
                check_lookup_point(lookup, purpose)?;
            }
        }
        LogicalPlan::Aggregate(_) if is_state => {
            return Err(refuse("GROUP BY or an aggregate together with an option of merging"));
        }
        LogicalPlan::Aggregate(_) => return Err(refuse("GROUP BY or an aggregate")),
        LogicalPlan::Union(_) => return Err(refuse("UNION")),
        LogicalPlan::Window(_) => return Err(refuse("a window function")),
        LogicalPlan::Limit(_) => return Err(refuse("LIMIT")),
        LogicalPlan::Sort(_) => return Err(refuse("ORDER BY")),
        LogicalPlan::Distinct(_) => return Err(refuse("DISTINCT, or a UNION without ALL")),
        LogicalPlan::Join(_) => return Err(refuse("a join that is not a lookup")),
        _ => return Err(refuse("rows that come from no table")),
    }
    check_is_steady(node, purpose)?;
    inputs.into_iter().try_for_each(|input| check(input, purpose))
}

pub(super) fn check_is_steady(node: &LogicalPlan, purpose: Purpose) -> Result<()> {
    node.apply_expressions(|expr| {
        expr.apply(|expr| match expr {
            Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable => {
                Err(purpose.cannot_have(&format!("{}(), whose value changes from run to run", call.name())).into())
            }
            _ => Ok(TreeNodeRecursion::Continue),
        })
    })?;
    Ok(())
}

/// A lookup at a later point than its row's own would find another row as time goes on.
pub(super) fn check_lookup_point(lookup: &LookupJoin, purpose: Purpose) -> Result<()> {
    let [commit, _, time] = SYSTEM_COLUMNS;
    let (stamp, steps_max) = if lookup.is_by_commit() { (commit, 1) } else { (time, 0) };
    if steps_back(lookup.point(), &lookup.left, stamp).is_none_or(|steps| steps > steps_max) {
        return Err(
            purpose.cannot_have("a lookup as of anything but the event's own _recorded_at, _commit or _commit - 1")
        );
    }
    Ok(())
}

/// If `expr` over `plan` is the source's column `stamp` minus a constant, gives that constant.
fn steps_back(expr: &Expr, plan: &LogicalPlan, stamp: &str) -> Option<i64> {
    match expr {
        Expr::Alias(alias) => steps_back(&alias.expr, plan, stamp),
        Expr::Cast(cast) if matches!(cast.field.data_type(), DataType::Int64 | DataType::Timestamp(_, Some(_))) => {
            steps_back(&cast.expr, plan, stamp)
        }
        Expr::ScalarFunction(call) if call.name() == "subtract" && call.args.last() == Some(&lit(1_i64)) => {
            Some(steps_back(&call.args[0], plan, stamp)? + 1)
        }
        Expr::Column(column) => {
            let index = plan.schema().maybe_index_of_column(column)?;
            let below = |input: &LogicalPlan| {
                steps_back(&Expr::Column(input.schema().columns().get(index)?.clone()), input, stamp)
            };
            match plan {
                LogicalPlan::TableScan(_) => (column.name == stamp).then_some(0),
                LogicalPlan::Projection(projection) => steps_back(&projection.expr[index], &projection.input, stamp),
                LogicalPlan::Union(union) => {
                    union.inputs.iter().map(|input| below(input)).try_fold(0, |most, steps| Some(steps?.max(most)))
                }
                LogicalPlan::SubqueryAlias(alias) => below(&alias.input),
                _ => {
                    steps_back(expr, plan.inputs().into_iter().find(|input| input.schema().has_column(column))?, stamp)
                }
            }
        }
        _ => None,
    }
}

pub(super) fn unnesting(own: &Unnest) -> FeedStep {
    let fields = own.schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
    FeedStep::Unnest(
        own.list_type_columns.iter().map(|(place, _)| *place).collect(),
        Arc::new(Schema::new(fields.collect::<Fields>())),
    )
}

fn feeds(plan: &LogicalPlan, planner: &Planner) -> Result<Vec<(Feed, Range)>> {
    let physical =
        |expr, input: &LogicalPlan| create_physical_expr(expr, input.schema(), planner.state.execution_props());
    let (input, step) = match plan {
        LogicalPlan::TableScan(scan) if let Some(FeedSource { source, range, .. }) = source_of(scan) => {
            let columns = scan.projection.clone().unwrap_or_else(|| (0..source.schema.fields().len()).collect());
            return Ok(vec![(Feed { source: source.clone(), columns, steps: Vec::new() }, *range)]);
        }
        LogicalPlan::Union(union) => {
            return Ok(union.inputs.iter().map(|branch| feeds(branch, planner)).collect::<Result<Vec<_>>>()?.concat());
        }
        LogicalPlan::SubqueryAlias(alias) => return feeds(&alias.input, planner),
        LogicalPlan::Filter(filter) => (&*filter.input, FeedStep::Filter(physical(&filter.predicate, &filter.input)?)),
        LogicalPlan::Projection(projection) => {
            let input = &*projection.input;
            let exprs = projection.expr.iter().map(|expr| physical(expr, input)).collect::<Result<Vec<_>, _>>()?;
            let fields = exprs
                .iter()
                .zip(projection.schema.fields())
                .map(|(expr, field)| Ok(Field::new(field.name(), expr.data_type(input.schema().as_arrow())?, true)));
            let schema = Arc::new(Schema::new(fields.collect::<Result<Fields>>()?));
            (input, FeedStep::Project(exprs, schema))
        }
        LogicalPlan::Unnest(own) => (&*own.input, unnesting(own)),
        _ if let Some(join) = lookup_of(plan) => {
            (&join.left, FeedStep::Lookup(Arc::new(Lookup::new(join, &planner.state)?)))
        }
        other => return Err(Error::internal(format!("A feed cannot run {}.", other.display()))),
    };
    let mut feeds = feeds(input, planner)?;
    feeds.iter_mut().for_each(|(feed, _)| feed.steps.push(step.clone()));
    Ok(feeds)
}
