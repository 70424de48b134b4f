//! Runs a proposer's own SQL for someone else: its reads, and `holds_while`. It always has the
//! proposer's rights and limits.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Fields, Schema, SchemaRef};
use asofdb_catalog::model::batch::batch_bytes;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::limits::{Allowance, Limits};
use asofdb_catalog::model::rights::{Horizon, Identity, Principal};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use futures::FutureExt;

use super::digest::Digest;
use super::evidence::kept_rows;
use super::receipt::{Receipt, has_later_commit};
use super::sent::Sent;
use super::tables::Proposal;
use crate::bind::{Binder, Footprint, Rerun};
use crate::context::Context;
use crate::optimize::planner::Planner;
use crate::parse::format_1::respelled;
use crate::parse::{Body, Points, Statement};
use crate::session::Caller;
use crate::session::parameters::{Parameters, whole_number};
use crate::session::point::{Origin, Point};

pub(super) struct Planned {
    pub plan: LogicalPlan,
    planner: Arc<Planner>,
    principal: Arc<Principal>,
    /// Whether a later commit can change its answer.
    is_live: bool,
    reads_clock: bool,
    pub tables: BTreeSet<TableId>,
}

/// Turns an error that is the query's own fault into the answer `on_failure`. Others, such as a failing disk, are passed on.
pub(super) fn or_else<T>(outcome: Result<T>, on_failure: T) -> Result<T> {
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

/// Plans a read at its own point, or else as if it were sent at `later`.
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
    let judged = receipt.judged_at.map(|time| Point { commit: receipt.at_commit, time, ..then });
    let (later, rights) = (later.or(judged), Point { commit: receipt.head, time: receipt.read_at, ..then });
    let horizon = match later {
        Some(later) => Horizon { commit: later.commit.max(receipt.head), time: later.time.max(receipt.read_at) },
        None => Horizon { commit: receipt.head, time: receipt.read_at },
    };
    let access = context.store().head().definitions.access_at(receipt.head);
    let reader = access.current(&Identity { name: receipt.actor.clone(), since: receipt.actor_id });
    let principal = Arc::new(reader.ok_or_else(|| Error::denied("The reader is gone."))?.up_to(horizon));
    let caller = Caller::with(principal.clone(), &receipt.default_schema, &receipt.time_zone);

    let statement = Statement::parse(&sql, &Allowance::widest())?;
    let mut scope = context.scope_at(&caller, later.map_or(then, |later| Point { origin: then.origin, ..later }))?;
    scope.parameters = Some(Parameters::bind(statement.parameter_count, receipt.bound_parameters()?.as_ref())?);
    scope.last_read_id = receipt.last_read_id;
    let mut binder = Binder::for_rerun(context, principal.clone(), Rerun { then, after: receipt.after, rights });
    binder.viewer.clone_from(&receipt.viewer);
    let plan = match &statement.body {
        Body::Query { query, points, explain } => {
            let system = points.system.clone().filter(|_| later.is_none() || !receipt.is_point_current);
            binder.statement(scope.clone(), query, &Points { system, ..points.clone() }, *explain).await?
        }
        Body::Subscribe(query) => binder.statement(scope.clone(), query, &Points::default(), None).await?,
        _ => return Err(Error::internal("A receipt is not of a read.")),
    };
    Ok(Planned::new(plan, scope.planner, principal, &binder.footprint))
}

/// Whether the plan's rows come in an order that it asks for.
fn is_ordered(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(_) | LogicalPlan::Limit(_) => plan.inputs().into_iter().all(is_ordered),
        plan => matches!(plan, LogicalPlan::Sort(_)),
    }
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
    pub(super) fn new(
        plan: LogicalPlan,
        planner: Arc<Planner>,
        principal: Arc<Principal>,
        footprint: &Footprint,
    ) -> Self {
        let is_live = footprint.is_live && !footprint.has_fixed_point;
        Self { plan, planner, principal, is_live, reads_clock: footprint.reads_clock, tables: footprint.tables.clone() }
    }

    pub(super) fn columns(&self) -> SchemaRef {
        self.plan.schema().inner().clone()
    }

    /// `each` says whether to go on.
    pub(super) async fn run(&self, context: &Context, each: impl FnMut(RecordBatch) -> Result<bool>) -> Result<()> {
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

    /// Crosses off the `sent` rows that the plan gives, and says whether it gives any beyond them that count. A `LIMIT` with no
    /// `ORDER BY` may pick any rows, so if one was reached, the query runs without it, and counts as cut.
    async fn compare(
        mut self,
        context: &Context,
        sent: &[RecordBatch],
        (row_count, mut is_cut): (usize, bool),
    ) -> Result<(Sent, bool)> {
        if let Some((whole, count)) = without_limit(&self.plan)
            && !self.has(|node| matches!(node, LogicalPlan::Sort(_)))?
            && (is_cut || count == row_count as i64)
        {
            (is_cut, self.plan) = (true, whole);
        }
        let has_sums = self.has(|node| matches!(node, LogicalPlan::Aggregate(_) | LogicalPlan::Window(_)))?;
        let (mut sent, mut has_more) = (Sent::new(sent, has_sums)?, false);
        let cross_off = |batch| {
            has_more |= sent.cross_off(&batch)?.false_count() > 0;
            Ok(!sent.is_all_found() || !(is_cut || has_more))
        };
        self.run(context, cross_off).await?;
        Ok((sent, has_more && !is_cut))
    }

    async fn gives(self, context: &Context, sent: &[RecordBatch], size: (usize, bool)) -> Result<bool> {
        self.compare(context, sent, size).await.map(|(sent, has_more)| sent.is_all_found() && !has_more)
    }

    /// `None` if there are more than a read can keep.
    pub(super) async fn collect(&self, context: &Context) -> Result<Option<Vec<RecordBatch>>> {
        let (mut all, mut bytes) = (Vec::new(), 0);
        let keep = |batch: RecordBatch| {
            bytes += batch_bytes(&batch);
            all.push(batch);
            Ok(bytes <= Limits::KEPT_BYTES_MAX)
        };
        self.run(context, keep).await?;
        Ok((bytes <= Limits::KEPT_BYTES_MAX).then_some(all))
    }

    /// Whether it gives at least one row, and only true. Also gives the tables that it reads.
    pub(super) async fn evaluate(self, context: &Context) -> Result<(bool, BTreeSet<TableId>)> {
        let (mut rows, mut true_rows) = (0, 0);
        let count = |batch: RecordBatch| {
            rows += batch.num_rows();
            true_rows += batch.column(0).as_boolean_opt().map_or(0, |values| values.true_count());
            Ok(rows == true_rows)
        };
        self.run(context, count).await?;
        Ok((rows > 0 && rows == true_rows, self.tables))
    }
}

/// For a read whose own commit has been retired, the first point at which it can still be run.
pub(crate) async fn first_kept_point(context: &Context, receipt: &Receipt) -> Result<Option<Point>> {
    let definitions = context.store().head().definitions;
    let tables = receipt.table_ids.iter().filter_map(|id| definitions.version(*id, CommitId::LATEST));
    let horizon = tables.map(|(_, table)| definitions.horizon(table)).max().filter(|first| *first > receipt.at_commit);
    let Some(commit) = horizon else { return Ok(None) };
    Ok(Some(Point { commit, time: context.store().commits().time_of(commit).await?, origin: Origin::Version }))
}

/// The digest of what a read gives today at its own commit, or as near to it as is kept. `None` if it is refused.
pub(crate) async fn todays_digest(context: &Arc<Context>, receipt: &Receipt) -> Result<Option<String>> {
    let run = async {
        let mut digest = Digest::default();
        let planned = plan_read(context, receipt, first_kept_point(context, receipt).await?).await?;
        planned.run(context, |batch| digest.add(&batch).map(|()| true)).await?;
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
        let mut planned = plan_read(context, receipt, later).await?;
        // The first rows of an order were sent as the first, so it matters if others now come before them.
        if receipt.is_cut && later.is_some() && is_ordered(&planned.plan) {
            planned.plan = LogicalPlanBuilder::from(planned.plan).limit(0, Some(receipt.row_count))?.build()?;
        }
        match receipt.is_kept {
            true => {
                let size = (receipt.row_count, receipt.is_cut || (receipt.has_gap && later.is_none()));
                planned.gives(context, &kept_rows(context, cited_at, receipt).await?.1, size).await
            }
            false => planned.has_digest_of(context, receipt, |_| Ok(())).await,
        }
    };
    or_else(compare.await, false)
}

/// The kept rows that a read still gives after an erasure. Its columns may have other names by now, since one can be
/// named by a literal.
pub(crate) async fn surviving_rows(
    context: &Arc<Context>,
    cited_at: CommitId,
    receipt: &Receipt,
) -> Result<(SchemaRef, Vec<RecordBatch>)> {
    let planned = plan_read(context, receipt, first_kept_point(context, receipt).await?).await?;
    let (schema, kept) = kept_rows(context, cited_at, receipt).await?;
    let columns = planned.columns();
    let renamed =
        schema.fields().iter().zip(columns.fields()).map(|(old, new)| old.as_ref().clone().with_name(new.name()));
    let schema = Arc::new(Schema::new(renamed.collect::<Fields>()));
    let (mut missing, _) = planned.compare(context, &kept, (receipt.row_count, receipt.is_cut)).await?;
    let survivors = kept.iter().map(|batch| {
        let rows = filter_record_batch(batch, &arrow::compute::not(&missing.cross_off(batch)?)?)?;
        Ok(relabel(rows.columns(), &schema, rows.num_rows())?)
    });
    Ok((schema.clone(), survivors.collect::<Result<_>>()?))
}

/// Whether the read gives other rows `now` than when it was `seen`, unless those are the rows that were sent.
pub(super) async fn has_changed_between(
    context: &Arc<Context>,
    proposal: &Proposal,
    receipt: &Receipt,
    [seen, now]: [Point; 2],
) -> Result<bool> {
    let last_erasure = context.store().head().definitions.last_erasure();
    if receipt.is_erased() || (receipt.has_gap && last_erasure > seen.commit) {
        return Ok(last_erasure > seen.commit);
    }
    if has_changed(context, proposal, receipt, now).await? != Some(true) {
        return Ok(false);
    }
    if has_changed(context, proposal, receipt, seen).await? != Some(true) {
        return Ok(true);
    }
    let reads_clock = or_else(plan_read(context, receipt, Some(now)).await.map(|planned| planned.reads_clock), false)?;
    if !reads_clock && !has_later_commit(context, &receipt.table_ids, seen.commit) {
        return Ok(false);
    }
    // A read that shows the clock is never the same twice, so both of its runs get the same time.
    let [second, two_seconds] = [1, 2].map(|count| Point { time: Timestamp(now.time.0 - count * 1_000_000), ..now });
    let shows_clock = reads_clock
        && differs(context, [(receipt, second), (receipt, now)]).await?
        && differs(context, [(receipt, two_seconds), (receipt, second)]).await?;
    let seen = if shows_clock { Point { time: now.time, ..seen } } else { seen };
    differs(context, [(receipt, seen), (receipt, now)]).await
}

/// Whether two runs of a read give other rows, or only one fails.
pub(super) async fn differs(context: &Arc<Context>, [one, other]: [(&Receipt, Point); 2]) -> Result<bool> {
    let rows_at = |(receipt, point)| async move {
        let rows = async { plan_read(context, receipt, Some(point)).await?.collect(context).await.map(Some) };
        or_else(rows.await, None)
    };
    match rows_at(one).await? {
        None => Ok(rows_at(other).await?.is_some()),
        Some(None) => Ok(true),
        Some(Some(rows)) => {
            let size = (rows.iter().map(RecordBatch::num_rows).sum(), false);
            let is_same = async { plan_read(context, other.0, Some(other.1)).await?.gives(context, &rows, size).await };
            Ok(!or_else(is_same.await, false)?)
        }
    }
}

/// Whether the read would give other rows at `later`. `None` for a read of the past, which says nothing of the present.
pub(super) async fn has_changed(
    context: &Arc<Context>,
    proposal: &Proposal,
    receipt: &Receipt,
    later: Point,
) -> Result<Option<bool>> {
    let is_erased = receipt.is_erased() || receipt.has_gap;
    if is_erased || !receipt.is_live {
        return Ok(is_erased.then_some(true));
    }
    let planned = or_else(plan_read(context, receipt, Some(later)).await.map(Some), None)?;
    let (is_live, reads_clock) = planned.map_or((true, false), |planned| (planned.is_live, planned.reads_clock));
    let is_touched =
        is_before_upgrade(context, receipt.head) || has_later_commit(context, &receipt.table_ids, receipt.at_commit);
    Ok(match is_live {
        false => None,
        // With the same rows and no clock, another answer would only show that the query is not deterministic.
        true if !is_touched && !reads_clock => Some(false),
        true => Some(!gives_the_same(context, proposal.proposed_commit, receipt, Some(later)).await?),
    })
}

/// Plans a proposal's `holds_while`.
pub(super) async fn plan_condition(context: &Arc<Context>, proposer: &Caller, sql: &str) -> Result<Planned> {
    let wrong = || {
        Error::invalid(
            "It must be a query with one BOOLEAN column, such as SELECT on_hand >= 40 FROM stock WHERE sku = 7.",
        )
    };
    let statement = context.parse(proposer, sql).await?;
    let Body::Query { query, points, explain: None } = &statement.body else { return Err(wrong()) };
    let scope = context.scope(proposer, Some(Parameters::bind(statement.parameter_count, None)?))?;
    let mut binder = Binder::new(context, proposer.principal.clone());
    binder.is_nested = true;
    let plan = binder.statement(scope.clone(), query, points, None).await?;
    match &plan.schema().clone().fields()[..] {
        [only] if *only.data_type() == DataType::Boolean => {
            Ok(Planned::new(plan, scope.planner, proposer.principal.clone(), &binder.footprint))
        }
        _ => Err(wrong()),
    }
}

/// Whether `holds_while` gives at least one row, and only true, with the rights that the proposer has today.
pub(super) async fn holds(context: &Arc<Context>, proposal: &Proposal, at: Point) -> Result<(bool, BTreeSet<TableId>)> {
    let Some(sql) = &proposal.holds_while else { return Ok((true, BTreeSet::new())) };
    let check = async {
        let (definitions, identity) = (context.store().head().definitions, proposal.proposer());
        let proposer = definitions.access().current(&identity).ok_or_else(|| Error::denied("The proposer is gone."))?;
        let proposer = Arc::new(proposer.up_to(Horizon { commit: at.commit, time: at.time }));
        let proposer = &Caller::with(proposer, &proposal.default_schema, &proposal.time_zone);
        let plan = |sql: String| async move { plan_condition(context, proposer, &sql).await };
        plan(in_todays_words(context, sql, proposal.proposed_commit, plan).await).await?.evaluate(context).await
    };
    or_else(check.await, (false, BTreeSet::new()))
}
