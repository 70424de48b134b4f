//! Plans a view with its creator's rights, and keeps a reader from undoing its limits by reading its past.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem::take;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::Horizon;
use asofdb_catalog::model::table::{Table, TableKind};
use datafusion::common::Column;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};

use super::Binder;
use crate::optimize::barrier::Barrier;
use crate::parse::inspect::{has_except_or_intersect, limits_by_clock, reads_clock};
use crate::parse::stored_query;
use crate::session::point::{Origin, Point};
use crate::translate;
use crate::translate::scope::Purpose;

impl Binder<'_> {
    /// Plans a view afresh, with its creator's rights. It passes the point on to its tables.
    pub(crate) async fn view(&mut self, view: &Table, point: Point) -> Result<translate::Source> {
        self.view_for(view, point, Purpose::Read).await
    }

    async fn view_for(&mut self, view: &Table, point: Point, purpose: Purpose) -> Result<translate::Source> {
        let TableKind::View { column_names, query, .. } = &view.kind else {
            return Err(Error::internal(format!("{} is not a view.", view.name)));
        };
        let (definitions, name) = (self.context.store().head().definitions, &view.name);
        // A view that is not stored yet is the caller's own query, and so is planned with the caller's rights.
        // That of a person gives no more than she may read, to an admin either.
        let is_limited =
            !self.caller.is_admin() || (query.is_personal && self.views_at.is_none() && !purpose.follows());
        let is_anothers =
            is_limited && definitions.versions(view.id).any(|(_, stored)| std::ptr::eq(stored.as_ref(), view));
        let mut reader = self.caller.clone();
        if is_anothers {
            if !self.is_at_stored_point && !self.caller.is_admin() && definitions.is_outdated_view(view) {
                return Err(Error::denied(format!(
                    "{name} has been replaced or dropped since, and only an admin can read an earlier definition."
                )));
            }
            // The rights are those of whoever defined the view last, so an admin can take over the view of one who has left.
            let latest =
                definitions.version(view.id, CommitId::LATEST).and_then(|(_, latest)| latest.query()).unwrap_or(query);
            let gone = || {
                Error::denied(format!(
                    "{name} reads with the rights of its creator, who was dropped. An admin can replace it."
                ))
            };
            reader = definitions.access().current(&latest.creator).ok_or_else(gone)?.clone();
        }
        let (mut scope, hidden_before) = (self.context.stored_scope(query, reader, point)?, self.hidden_reads);
        scope.caller = self.subject.as_ref().unwrap_or(&self.caller).clone();
        let (query_creator, mut query) = (scope.reader.identity.clone(), stored_query(&query.sql)?);
        self.is_limited_by_clock |=
            if self.depth == self.outermost { limits_by_clock(&query) } else { reads_clock(&query) };
        self.is_limited_by_set |= has_except_or_intersect(&query);
        self.depth += 1;
        let translator = self.translator(&mut query, &scope, purpose).await;
        self.depth -= 1;
        let translate::Source { plan, order } = match translator
            .and_then(|translator| translator.view(&query, column_names))
        {
            // The cause may name a table that the caller cannot read.
            Err(error)
                if is_anothers
                    && !self.caller.is_admin()
                    && query_creator != self.caller.identity
                    && error.kind() != ErrorKind::Exhausted =>
            {
                return Err(Error::denied(format!(
                    "{name} cannot be read here. Its creator may have lost a right, a view under it may have been replaced since, or this script may have written to its tables."
                )));
            }
            source => source?,
        };
        Ok(translate::Source {
            plan: if self.hidden_reads > hidden_before { Barrier::over_view(plan, name) } else { plan },
            order,
        })
    }

    /// Like `view`, for one that a query names. Its past is refused if that could show the reader what it hides today.
    /// `is_picked` says that no admin's view names it, and so has chosen its point.
    pub(super) async fn named_view(
        &mut self,
        view: &Table,
        (point, is_picked): (Point, bool),
        purpose: Purpose,
    ) -> Result<translate::Source> {
        if !is_picked {
            return self.view_for(view, point, purpose).await;
        }
        // What limits it is judged apart from what limits a view around it.
        let outer = (take(&mut self.is_limited_by_clock), take(&mut self.is_limited_by_set), self.outermost);
        self.outermost = self.depth;
        let source = self.picked_view(view, point, purpose).await;
        self.is_limited_by_clock |= outer.0;
        self.is_limited_by_set |= outer.1;
        self.outermost = outer.2;
        source
    }

    async fn picked_view(&mut self, view: &Table, point: Point, purpose: Purpose) -> Result<translate::Source> {
        let (store, hidden_before, timed_before) = (self.context.store(), self.hidden_reads, self.timed_reads);

        let source = self.view_for(view, point, purpose).await?;
        let definitions = store.head().definitions;
        let is_open =
            matches!(definitions.live(view.id).map(|now| &now.kind), Ok(TableKind::View { is_past_open: true, .. }));
        if self.hidden_reads == hidden_before || is_open || self.rerun.is_some() {
            return Ok(source);
        }
        let limit = match self.is_limited_by_clock {
            true => "the time of reading",
            false if self.is_limited_by_set || has_table_that_only_limits(&source) => {
                "a table from which it gives no column"
            }
            false => return Ok(source),
        };
        self.footprint.has_closed_past = true;
        // A transaction may go on reading its own point for as long as a query may run.
        let is_stale =
            store.now().0.saturating_sub(point.time.0) > store.limits().of(&self.caller).run_time.as_micros() as i64;
        let time = if is_stale { store.now() } else { self.began };
        let present = self.caller.horizon.unwrap_or(Horizon { commit: CommitId::LATEST, time });
        let is_past = (point.commit < present.commit && store.tables().has_changed_since(view.id, point.commit))
            || (self.is_limited_by_clock && point.time < present.time);
        let is_asked_for =
            matches!(point.origin, Origin::Time | Origin::Version) || (is_stale && self.read_log.is_some());
        if (is_past && is_asked_for) || (self.valid_time.is_some() && self.timed_reads > timed_before) {
            return Err(Error::denied(format!(
                "{0} is limited by {limit}, so its past could show rows that it hides from {1} today. An admin can allow that by ALTER VIEW {0} SET ('past' = 'open').",
                view.name,
                self.caller.name()
            )));
        }
        Ok(source)
    }
}

/// For each reference to a table, whether the view gives any of its columns.
type Given = HashMap<*const (), bool>;

fn has_table_that_only_limits(source: &translate::Source) -> bool {
    let mut given = Given::new();
    trace(&source.plan, (0..source.plan.schema().fields().len() - source.order.len()).collect(), &mut given);
    given.len() > 1 && given.values().any(|is_given| !is_given)
}

/// The columns that an expression's values come from. Those that only pick among the values of others are left out.
fn given_columns(expr: &Expr) -> HashSet<&Column> {
    let mut columns = HashSet::new();
    let _ = expr.apply(|part| {
        if let Expr::Case(case) = part {
            let results = case.when_then_expr.iter().map(|(_, result)| result).chain(&case.else_expr);
            let picked: HashSet<&Column> = results.flat_map(|result| given_columns(result)).collect();
            if !picked.is_empty() {
                columns.extend(picked);
                return Ok(TreeNodeRecursion::Jump);
            }
        }
        columns.extend(part.try_as_col());
        Ok(TreeNodeRecursion::Continue)
    });
    columns
}

fn equated_columns(condition: &Expr) -> HashSet<&Column> {
    match condition {
        Expr::BinaryExpr(BinaryExpr { op: Operator::Eq | Operator::IsNotDistinctFrom, left, right })
            if left.any_column_refs() && right.any_column_refs() =>
        {
            condition.column_refs()
        }
        _ => HashSet::new(),
    }
}

/// Follows some of a plan's columns down to the tables that their values come from.
fn trace(plan: &LogicalPlan, columns: Vec<usize>, given: &mut Given) {
    let used = |exprs: Vec<&Expr>, input: &LogicalPlan| {
        let named = exprs.into_iter().flat_map(given_columns);
        named.filter_map(|column| input.schema().maybe_index_of_column(column)).collect::<BTreeSet<_>>()
    };
    // A policy is judged by today's entitlements at any point.
    if Barrier::is_over_policy(plan) {
        *given.entry(std::ptr::from_ref(plan).cast()).or_default() |= !columns.is_empty();
        return;
    }
    if let LogicalPlan::TableScan(scan) = plan {
        *given.entry(Arc::as_ptr(&scan.source).cast()).or_default() |= !columns.is_empty();
    }
    for input in plan.inputs() {
        let width = input.schema().fields().len();
        let below = match plan {
            _ if columns.is_empty() => BTreeSet::new(),
            LogicalPlan::Projection(own) => used(columns.iter().map(|place| &own.expr[*place]).collect(), input),
            LogicalPlan::Aggregate(own) => used(own.group_expr.iter().chain(&own.aggr_expr).collect(), input),
            LogicalPlan::Window(own) => {
                let calls = columns.iter().filter_map(|place| own.window_expr.get(place.checked_sub(width)?));
                let passed = columns.iter().copied().filter(|place| *place < width);
                passed.chain(used(calls.collect(), input)).collect()
            }
            _ if width == plan.schema().fields().len() && !matches!(plan, LogicalPlan::Join(_)) => {
                columns.iter().copied().collect()
            }
            _ => {
                // A table that gives only what it is joined by adds no value of its own.
                let condition = if let LogicalPlan::Join(join) = plan { join.filter.as_ref() } else { None };
                let keys: HashSet<&Column> =
                    condition.into_iter().flat_map(split_conjunction).flat_map(equated_columns).collect();
                let named = columns.iter().map(|place| Column::from(plan.schema().qualified_field(*place)));
                let named = named.filter(|column| !keys.contains(column));
                named.filter_map(|column| input.schema().maybe_index_of_column(&column)).collect()
            }
        };
        trace(input, below.into_iter().collect(), given);
    }
}
