//! Runs a proposer's own SQL for someone else: its reads, and `holds_while`. It always has the
//! proposer's rights and limits.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, SchemaRef};
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::limits::Allowance;
use asofdb_catalog::model::rights::{Horizon, Identity, Principal};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use futures::{FutureExt, TryFutureExt};

use super::digest::Digest;
use super::evidence::kept_rows;
use super::receipt::Receipt;
use super::sent::Sent;
use super::tables::Proposal;
use crate::bind::{Binder, Rerun};
use crate::context::Context;
use crate::optimize::planner::Planner;
use crate::parse::format_1::respelled;
use crate::parse::{Body, Statement};
use crate::session::Caller;
use crate::session::parameters::{Parameters, whole_number};
use crate::session::point::{Origin, Point};

pub(super) struct Planned {
    pub plan: LogicalPlan,
    planner: Arc<Planner>,
    principal: Arc<Principal>,
}

/// Turns an error that is the query's own fault into the answer `on_failure`. Others, such as a failing disk, are passed on.
fn or_else<T>(outcome: Result<T>, on_failure: T) -> Result<T> {
    use ErrorKind::{Denied, Invalid, NotFound, Stalled, Unsupported};
    outcome.or_else(|error| {
        if matches!(error.kind(), Invalid | NotFound | Denied | Stalled | Unsupported) {
            Ok(on_failure)
        } else {
            Err(error)
        }
    })
}

/// Rewrites SQL that was sent when `head` was the newest commit, so that it means the same after an upgrade.
async fn in_todays_words<Planning: Future<Output = Result<Planned>>>(
    context: &Context,
    sql: &str,
    head: CommitId,
    plan: impl Fn(String) -> Planning,
) -> String {
    let only_plan = |sql| plan(sql).map(|planned| Some(planned.ok()?.plan));
    if is_before_upgrade(context, head) { respelled(sql, only_plan).await } else { sql.to_owned() }
}

/// Whether an upgrade has corrected answers since `head` was the newest commit.
pub(crate) fn is_before_upgrade(context: &Context, head: CommitId) -> bool {
    head < context.store().head().definitions.last_upgrade()
}

/// Plans a recorded read again, at its own commit or at `later`. Either way, `now()` gives the time that it gave then.
pub(super) async fn plan_read(context: &Arc<Context>, receipt: &Receipt, later: Option<Point>) -> Result<Planned> {
    let plan = |sql| plan_as_receipt(context, sql, receipt, later);
    plan(in_todays_words(context, &receipt.sql, receipt.head, plan).await).await
}

async fn plan_as_receipt(
    context: &Arc<Context>,
    sql: String,
    receipt: &Receipt,
    later: Option<Point>,
) -> Result<Planned> {
    let then = Point { commit: receipt.pinned, time: receipt.now, origin: Origin::Version };
    let horizon = match later {
        Some(later) => Horizon { commit: later.commit.max(receipt.head), time: later.time.max(receipt.read_at) },
        None => Horizon { commit: receipt.head, time: receipt.read_at },
    };
    let access = context.store().head().definitions.access_at(receipt.head);
    let reader = access.current(&Identity { name: receipt.actor.clone(), since: receipt.actor_id });
    let principal = Arc::new(reader.ok_or_else(|| Error::denied("The reader is gone."))?.up_to(horizon));
    let caller = Caller::with(principal.clone(), &receipt.default_schema, &receipt.time_zone);

    let statement = Statement::parse(&sql, &Allowance::widest())?;
    let mut scope =
        context.scope_at(&caller, Point { commit: later.map_or(then.commit, |later| later.commit), ..then })?;
    scope.parameters = Some(Parameters::bind(statement.parameter_count, receipt.bound_parameters()?.as_ref())?);
    scope.last_read_id = receipt.last_read_id;
    let mut binder = Binder::for_rerun(context, principal.clone(), Rerun { then, after: receipt.after });
    let plan = match &statement.body {
        Body::Query { query, point, explain } => {
            binder.statement(scope.clone(), query, point.as_ref(), *explain).await?
        }
        Body::Subscribe(query) => binder.statement(scope.clone(), query, None, None).await?,
        _ => return Err(Error::internal("A receipt is not of a read.")),
    };
    Ok(Planned { plan, planner: scope.planner, principal })
}

/// If a `LIMIT` bounds the plan's result, the plan without it, and its count.
fn without_limit(plan: &LogicalPlan) -> Option<(LogicalPlan, i64)> {
    match plan {
        LogicalPlan::Limit(limit) => {
            Some((limit.input.as_ref().clone(), whole_number(limit.fetch.as_ref()?.as_literal()?)?))
        }
        LogicalPlan::Projection(projection) => {
            let ((input, count), mut projection) = (without_limit(&projection.input)?, projection.clone());
            projection.input = Arc::new(input);
            Some((LogicalPlan::Projection(projection), count))
        }
        _ => None,
    }
}

impl Planned {
    pub(super) fn columns(&self) -> SchemaRef {
        self.plan.schema().inner().clone()
    }

    /// `each` says whether to go on.
    async fn run(&self, context: &Context, each: impl FnMut(RecordBatch) -> Result<bool>) -> Result<()> {
        context.run(&self.principal, &self.planner, &self.plan, each).await
    }

    /// Runs the read, and compares its digest with the receipt's. If the read was cut, only as many rows count as were sent.
    /// `each` gets the rows that count.
    pub(super) async fn has_digest_of(
        &self,
        context: &Context,
        receipt: &Receipt,
        mut each: impl FnMut(&RecordBatch) -> Result<()>,
    ) -> Result<bool> {
        let (mut digest, rows_max) = (Digest::default(), receipt.row_count + usize::from(!receipt.is_cut));
        let add = |batch: RecordBatch| {
            let counted = batch.slice(0, batch.num_rows().min(rows_max - digest.rows));
            digest.add(&counted).and_then(|()| each(&counted))?;
            Ok(digest.rows < rows_max)
        };
        self.run(context, add).await.map(|()| digest.text() == receipt.digest)
    }

    fn has(&self, is_wanted: fn(&LogicalPlan) -> bool) -> Result<bool> {
        let mut is_found = false;
        self.plan.apply_with_subqueries(|node| {
            is_found |= is_wanted(node);
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(is_found)
    }

    /// Whether the plan gives the rows that were `sent`. A `LIMIT` with no `ORDER BY` may pick any rows, so if one was
    /// reached, it is enough that the sent rows are among those of the query without it.
    async fn gives(mut self, context: &Context, receipt: &Receipt, sent: &[RecordBatch]) -> Result<bool> {
        let mut is_cut = receipt.is_cut;
        if let Some((whole, count)) = without_limit(&self.plan)
            && !self.has(|node| matches!(node, LogicalPlan::Sort(_)))?
            && (is_cut || count == receipt.row_count as i64)
        {
            (is_cut, self.plan) = (true, whole);
        }
        let has_sums = self.has(|node| matches!(node, LogicalPlan::Aggregate(_) | LogicalPlan::Window(_)))?;
        let (mut sent, mut has_more) = (Sent::new(sent, has_sums)?, false);
        let cross_off = |batch| {
            has_more |= !sent.cross_off(&batch)?;
            Ok(if is_cut { !sent.is_all_found() } else { !has_more })
        };
        self.run(context, cross_off).await.map(|()| sent.is_all_found() && (is_cut || !has_more))
    }
}

/// The digest of what a read gives today at its own commit. `None` if it is refused.
pub(crate) async fn todays_digest(context: &Arc<Context>, receipt: &Receipt) -> Result<Option<String>> {
    let run = async {
        let mut digest = Digest::default();
        plan_read(context, receipt, None).await?.run(context, |batch| digest.add(&batch).map(|()| true)).await?;
        Ok(Some(digest.text()))
    };
    or_else(run.await, None)
}

/// Whether the read gives what was sent. If it was cut, it may give more.
pub(crate) async fn gives_the_same(
    context: &Arc<Context>,
    cited_at: CommitId,
    receipt: &Receipt,
    later: Option<Point>,
) -> Result<bool> {
    if receipt.is_erased() {
        return Ok(false);
    }
    let compare = async {
        let planned = plan_read(context, receipt, later).await?;
        match receipt.is_kept {
            true => planned.gives(context, receipt, &kept_rows(context, cited_at, receipt).await?.1).await,
            false => planned.has_digest_of(context, receipt, |_| Ok(())).await,
        }
    };
    or_else(compare.await, false)
}

pub(super) async fn has_changed(
    context: &Arc<Context>,
    proposal: &Proposal,
    receipt: &Receipt,
    later: Point,
) -> Result<bool> {
    // With no commit to its tables since, other rows would only show that the query is not deterministic.
    let is_touched =
        |table: &TableId| !table.is_trail() && context.store().tables().has_changed_since(*table, receipt.at_commit);
    if !receipt.is_erased()
        && (!receipt.is_live || !(is_before_upgrade(context, receipt.head) || receipt.table_ids.iter().any(is_touched)))
    {
        return Ok(false);
    }
    gives_the_same(context, proposal.proposed_commit, receipt, Some(later)).await.map(|is_same| !is_same)
}

/// Plans a proposal's `holds_while`, and gives the tables that it reads.
pub(super) async fn plan_condition(
    context: &Arc<Context>,
    proposer: &Caller,
    sql: &str,
) -> Result<(Planned, BTreeSet<TableId>)> {
    let wrong = || {
        Error::invalid(
            "It must be a query with one BOOLEAN column, such as SELECT on_hand >= 40 FROM stock WHERE sku = 7.",
        )
    };
    let statement = context.parse(proposer, sql).await?;
    let Body::Query { query, point, explain: None } = &statement.body else { return Err(wrong()) };
    let scope = context.scope(proposer, Some(Parameters::bind(statement.parameter_count, None)?))?;
    let mut binder = Binder::new(context, proposer.principal.clone());
    binder.is_nested = true;
    let plan = binder.statement(scope.clone(), query, point.as_ref(), None).await?;
    match &plan.schema().clone().fields()[..] {
        [only] if *only.data_type() == DataType::Boolean => Ok((
            Planned { plan, planner: scope.planner, principal: proposer.principal.clone() },
            binder.footprint.tables,
        )),
        _ => Err(wrong()),
    }
}

/// Whether `holds_while` gives at least one row, and only true, with the rights that the proposer has today.
pub(super) async fn holds(context: &Arc<Context>, proposal: &Proposal, at: Point) -> Result<(bool, BTreeSet<TableId>)> {
    let Some(sql) = &proposal.holds_while else { return Ok((true, BTreeSet::new())) };
    let check = async {
        let (definitions, identity) = (
            context.store().head().definitions,
            Identity { name: proposal.proposer.clone(), since: proposal.proposer_id },
        );
        let proposer = definitions.access().current(&identity).ok_or_else(|| Error::denied("The proposer is gone."))?;
        let proposer = Arc::new(proposer.up_to(Horizon { commit: at.commit, time: at.time }));
        let proposer = &Caller::with(proposer, &proposal.default_schema, &proposal.time_zone);
        let plan = |sql: String| async move { plan_condition(context, proposer, &sql).await };
        let only_plan = |sql| plan(sql).map_ok(|(planned, _)| planned);
        let (planned, tables) = plan(in_todays_words(context, sql, proposal.proposed_commit, only_plan).await).await?;
        let (mut rows, mut true_rows) = (0, 0);
        let count = |batch: RecordBatch| {
            rows += batch.num_rows();
            true_rows += batch.column(0).as_boolean_opt().map_or(0, |values| values.true_count());
            Ok(rows == true_rows)
        };
        planned.run(context, count).await.map(|()| (rows > 0 && rows == true_rows, tables))
    };
    or_else(check.await, (false, BTreeSet::new()))
}
