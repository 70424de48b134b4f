//! Turns subqueries and lateral joins into ordinary joins, after Neumann and Kemper, "Unnesting Arbitrary Queries".
//!
//! A subquery's *parameters* are the columns of the outer rows that it uses, and its *domain* is their distinct values.
//! The subquery is rewritten to answer for the whole domain at once, with the parameters as columns of its own. Then it
//! is joined to the outer rows on those. Inner subqueries are done first, so each step sees a plan that has none.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, ScalarValue};
use datafusion::functions_aggregate::count::count;
use datafusion::logical_expr::expr::InSubquery;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{
    Expr, ExprSchemable, JoinType, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, binary_expr, lit,
};

use super::domain::{Domain, peeled, with_defaults};
use super::outer_columns::{
    has_subquery, moved_in, moved_out, outer_columns, parameters_of, subquery_of, substituted_in, uses,
};
use super::plans::{Plans, Slot, extend, filter, join, project, union, unnest};
use crate::optimize::shared::Shared;
use crate::optimize::simplify::{as_condition, simplified};
use crate::semantics::kernel::{Risk, risk};
use crate::semantics::types::BIGINT;
use crate::semantics::value::Value;

fn replaced(expr: Expr, columns: &[(Slot, Expr)]) -> Result<Expr> {
    let replace = |expr: Expr| match columns.iter().find(|(slot, _)| expr.try_as_col() == Some(&slot.column)) {
        Some((_, new)) => Ok(Transformed::yes(new.clone())),
        None => Ok(Transformed::no(expr)),
    };
    Ok(expr.transform_up(replace)?.data)
}

impl Plans {
    /// Lets a plan be read twice and give the same rows, as one with `LIMIT` or `random()` might not.
    pub(super) fn share(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        if Shared::is_repeatable(&plan) {
            return Ok(plan);
        }
        if outer_columns(&plan).is_empty() {
            self.has_shared = true;
            return Ok(Shared::over(plan));
        }
        Ok(plan.map_children(|input| Ok(Transformed::yes(self.share(input)?)))?.data)
    }

    /// Like `share`, and also for a plan that groups: its rows are few for the work that they take.
    pub(super) fn share_if_costly(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        if plan.exists(|node| Ok(matches!(node, LogicalPlan::Aggregate(_))))? && outer_columns(&plan).is_empty() {
            self.has_shared = true;
            return Ok(Shared::over(plan));
        }
        self.share(plan)
    }

    /// Joins the subqueries of `exprs` to `plan`, and puts columns in their place.
    pub(super) fn attach(&mut self, plan: LogicalPlan, exprs: &mut [Expr]) -> Result<LogicalPlan> {
        if !exprs.iter().any(has_subquery) {
            return Ok(plan);
        }
        let mut outer = Outer::new(self, plan)?;
        for expr in exprs {
            *expr = outer.attach(std::mem::take(expr), |_| true)?;
        }
        Ok(outer.plan)
    }

    pub(super) fn filter(&mut self, plan: LogicalPlan, condition: Value) -> Result<LogicalPlan> {
        let conditions = split_conjunction_owned(as_condition(condition.expr));
        let (with_subqueries, plain): (Vec<_>, Vec<_>) = conditions.into_iter().partition(has_subquery);
        let plan = filter(plan, plain)?;
        if with_subqueries.is_empty() {
            return Ok(plan);
        }
        let mut outer = Outer::new(self, plan)?;
        for condition in with_subqueries {
            match condition {
                Expr::InSubquery(test) => outer.keep_if(test, JoinType::LeftSemi)?,
                Expr::Not(ref inner) if let Expr::InSubquery(test) = &**inner => {
                    outer.keep_if(test.clone(), JoinType::LeftAnti)?
                }
                other => {
                    let condition = outer.attach(other, |_| true)?;
                    outer.plan = filter(outer.plan, vec![condition])?;
                }
            }
        }
        Ok(outer.plan)
    }

    /// Any join but a right one. The right side may use the left's columns, and the condition may have subqueries.
    pub(super) fn join(
        &mut self,
        mut left: LogicalPlan,
        mut right: LogicalPlan,
        kind: JoinType,
        on: Value,
    ) -> Result<LogicalPlan> {
        let mut condition = as_condition(on.expr);
        if has_subquery(&condition) && kind == JoinType::Inner {
            let pairs = self.join(left, right, kind, Value::literal(true))?;
            return self.filter(pairs, Value::condition(condition));
        }
        if has_subquery(&condition) {
            (left, condition) = self.attach_own(left, condition, &right)?;
            (right, condition) = self.attach_own(right, condition, &left)?;
        }
        if has_subquery(&condition) && kind == JoinType::Full {
            return self.full_join(left, right, Value::condition(condition));
        }
        if has_subquery(&condition) {
            right = self.filter(right, Value::condition(moved_in(condition, left.schema())?))?;
            condition = lit(true);
        }
        if parameters_of(&right, left.schema()).is_empty() {
            return join(left, right, kind, vec![condition]);
        }
        if kind == JoinType::Inner
            && let Some(grafted) = grafted(&right, &left)?
        {
            return filter(grafted, vec![condition]);
        }
        let mut outer = Outer::new(self, left)?;
        let (right, matches) = outer.unnested(right, false)?;
        join(outer.plan, right, kind, matches.into_iter().chain([condition]).collect())
    }

    /// Joins to one side of a join the subqueries of its condition that need nothing of the `other`.
    fn attach_own(&mut self, side: LogicalPlan, condition: Expr, other: &LogicalPlan) -> Result<(LogicalPlan, Expr)> {
        let mut outer = Outer::new(self, side)?;
        let condition = outer.attach(condition, |subquery| !uses(subquery, other.schema()))?;
        Ok((outer.plan, condition))
    }

    /// Plans a full join as the union of a left join and the right rows that have no match.
    fn full_join(&mut self, left: LogicalPlan, right: LogicalPlan, on: Value) -> Result<LogicalPlan> {
        let ([left, right], own) = ([self.share(left)?, self.share(right)?], Slot::value);
        let (lefts, rights) = (Slot::all(left.schema()), Slot::all(right.schema()));
        let all = [&lefts[..], &rights].concat();
        let slots: Vec<Slot> = all.iter().map(|slot| self.slot(&slot.column.name, &slot.kind)).collect();
        let matched = self.join(left.clone(), right.clone(), JoinType::Left, on.clone())?;
        let unmatched = self.join(right, left, JoinType::LeftAnti, on)?;
        let nulls = lefts.iter().map(|_| Value::literal(ScalarValue::Null));
        let branches = vec![
            self.fill(matched, &slots, all.iter().map(own).collect())?,
            self.fill(unmatched, &slots, nulls.chain(rights.iter().map(own)).collect())?,
        ];
        project(union(branches)?, all.iter().zip(&slots).map(|(own, slot)| own.holding(slot.expr())))
    }
}

/// A lateral plan that reads no table, such as `unnest(list)`, with the outer rows in place of its one row.
fn grafted(plan: &LogicalPlan, outer: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    let input = match (plan, &plan.inputs()[..]) {
        (LogicalPlan::EmptyRelation(empty), _) => return Ok(empty.produce_one_row.then(|| outer.clone())),
        (_, [input]) => grafted(input, outer)?,
        _ => None,
    };
    let (Some(input), moved) = (input, |expr: &Expr| moved_out(expr.clone(), outer.schema())) else { return Ok(None) };
    Ok(Some(match plan {
        LogicalPlan::Projection(own) => {
            let kept = outer.schema().columns().into_iter().map(|column| Ok(Expr::Column(column)));
            project(input, kept.chain(own.expr.iter().map(moved)).collect::<Result<Vec<_>>>()?)?
        }
        LogicalPlan::Filter(own) => filter(input, vec![moved(&own.predicate)?])?,
        LogicalPlan::Unnest(own) => unnest(input, own.exec_columns.clone())?,
        _ => return Ok(None),
    }))
}

/// Rows that subqueries are being joined to.
struct Outer<'a> {
    plans: &'a mut Plans,
    plan: LogicalPlan,
    /// The outer rows before any subquery was joined. Domains are read from these, so that none repeats the earlier joins.
    base: LogicalPlan,
    /// The tests that have been joined, with their outcomes.
    tests: Vec<(InSubquery, Expr)>,
}

impl<'a> Outer<'a> {
    fn new(plans: &'a mut Plans, plan: LogicalPlan) -> Result<Self> {
        let base = plans.share(plan)?;
        Ok(Self { plans, plan: base.clone(), base, tests: Vec::new() })
    }

    fn join(&mut self, right: LogicalPlan, kind: JoinType, conditions: Vec<Expr>) -> Result<()> {
        self.plan = join(std::mem::take(&mut self.plan), right, kind, conditions)?;
        Ok(())
    }

    /// The subquery's rows for every value of its parameters, and the conditions that match them to an outer row. With
    /// `is_aggregate`, the subquery is an aggregate without groups, and a value with no rows to aggregate gets no row.
    fn unnested(&mut self, plan: LogicalPlan, is_aggregate: bool) -> Result<(LogicalPlan, Vec<Expr>)> {
        let parameters = parameters_of(&plan, self.plan.schema());
        if parameters.iter().any(|slot| !self.base.schema().has_column(&slot.column)) {
            self.plan = self.plans.share(std::mem::take(&mut self.plan))?;
            self.base = self.plan.clone();
        }
        let mut domain = Domain::new(self.plans, &self.base, parameters, &plan);
        let (plan, keys) = match plan {
            LogicalPlan::Aggregate(own) if is_aggregate => {
                let (input, keys) = domain.push(Arc::unwrap_or_clone(own.input))?;
                (domain.aggregate(input, &keys, &[], own.aggr_expr)?, keys)
            }
            plan => domain.push(plan)?,
        };
        let operator = if domain.is_read { Operator::IsNotDistinctFrom } else { Operator::Eq };
        let matches =
            domain.parameters.iter().zip(keys).map(|(own, key)| binary_expr(own.expr(), operator, key.expr()));
        Ok((plan, matches.collect()))
    }

    /// The rows that a test looks for, with its arguments made columns of the outer rows.
    fn tested(&mut self, test: InSubquery) -> Result<LogicalPlan> {
        let (Expr::ScalarFunction(arguments), Subquery { subquery, outer_ref_columns: names, .. }) =
            (*test.expr, test.subquery)
        else {
            return Err(Error::internal("A subquery has lost its arguments."));
        };
        let mut given = Vec::new();
        for (name, argument) in names.into_iter().zip(arguments.args) {
            let argument = self.attach(argument, |_| true)?;
            let value = Value { kind: argument.get_type(self.plan.schema())?, expr: argument };
            if value.expr.column_refs().is_empty() && !value.expr.is_volatile() {
                given.push((name, value.expr));
                continue;
            }
            let is_of_base = value.expr.column_refs().iter().all(|column| self.base.schema().has_column(column));
            let slots;
            (self.plan, slots) = self.plans.compute(std::mem::take(&mut self.plan), vec![value.clone()])?;
            if is_of_base && !value.expr.is_volatile() && !self.base.schema().has_column(&slots[0].column) {
                self.base = extend(std::mem::take(&mut self.base), vec![slots[0].holding(value.expr)])?;
            }
            given.push((name, slots[0].outer().expr));
        }
        let replacement =
            |column: &Column| Some(given.iter().find(|(name, _)| name.try_as_col() == Some(column))?.1.clone());
        substituted_in(Arc::unwrap_or_clone(subquery), &replacement)
    }

    /// Keeps the outer rows for which a test finds rows, or those for which it finds none.
    fn keep_if(&mut self, test: InSubquery, kind: JoinType) -> Result<()> {
        let rows = self.tested(test)?;
        let (outer, (input, conditions)) = (self.plan.schema().clone(), peeled(rows.clone()));
        let (right, matches) = match parameters_of(&input, &outer).is_empty() {
            true => {
                let (shared, own): (Vec<_>, Vec<_>) =
                    conditions.into_iter().partition(|condition| uses(condition, &outer));
                let right = filter(input, own)?;
                let right = if shared.is_empty() { first_row(right)? } else { right };
                (right, shared.into_iter().map(|condition| moved_out(condition, &outer)).collect::<Result<_>>()?)
            }
            false => self.unnested(rows, false)?,
        };
        self.join(right, kind, matches)
    }

    fn attach(&mut self, expr: Expr, is_wanted: impl Fn(&Expr) -> bool) -> Result<Expr> {
        let attached = expr.transform_up(|expr| {
            Ok(match expr {
                _ if subquery_of(&expr).is_none() || !is_wanted(&expr) => Transformed::no(expr),
                Expr::InSubquery(ref test)
                    if let Some((_, known)) = self.tests.iter().find(|(known, _)| known == test) =>
                {
                    Transformed::yes(known.clone())
                }
                Expr::InSubquery(test) => {
                    let (mut rows, counted) = (self.tested(test.clone())?, self.plans.slot("found", &BIGINT));
                    if parameters_of(&rows, self.plan.schema()).is_empty() {
                        rows = first_row(rows)?;
                    }
                    let aggregate = self.plans.aggregate(rows, &[], vec![counted.holding(count(lit(1_i64)))])?;
                    let outcome = self.value_of(&aggregate, counted.expr().gt(lit(0_i64)), None)?;
                    self.tests.push((test, outcome.clone()));
                    Transformed::yes(outcome)
                }
                Expr::ScalarSubquery(ref scalar) if let LogicalPlan::Projection(top) = &*scalar.subquery => {
                    Transformed::yes(self.value_of(
                        &top.input,
                        top.expr[0].clone().unalias(),
                        Slot::all(&top.schema).pop(),
                    )?)
                }
                other => Transformed::no(other),
            })
        });
        Ok(attached?.data)
    }

    /// Joins an aggregate without groups to the outer rows, and gives `value`, an expression over its columns, in terms of
    /// the result. If `value` is worked out before the join, it goes into `slot`.
    fn value_of(&mut self, plan: &LogicalPlan, value: Expr, slot: Option<Slot>) -> Result<Expr> {
        let LogicalPlan::Aggregate(aggregate) = plan else {
            return Err(Error::internal("A subquery has no aggregate."));
        };
        let (outer, defaults) = (self.plan.schema().clone(), with_defaults(aggregate)?);
        let is_correlated = !parameters_of(plan, &outer).is_empty();
        let value = moved_out(value, &outer)?;
        let whole = if is_correlated { replaced(value.clone(), &defaults)? } else { value.clone() };
        // A value that is NULL for no rows can be worked out before the join. A condition on the value then lets the
        // optimiser make the join an inner one.
        let nulls = defaults.iter().map(|(slot, _)| Ok((slot.clone(), Value::null(&slot.kind)?.expr)));
        let for_no_rows = simplified(replaced(whole.clone(), &nulls.collect::<Result<Vec<_>>>()?)?)?;
        let is_early = for_no_rows.as_literal().is_some_and(ScalarValue::is_null) && risk(&value) < Risk::Values;
        let slot = slot.filter(|_| {
            is_early
                && value.try_as_col().is_none()
                && value.column_refs().iter().all(|column| plan.schema().has_column(column))
        });
        if !outer.has_column(&slot.as_ref().unwrap_or(&defaults[0].0).column) {
            let (mut right, matches) = match is_correlated {
                true => self.unnested(plan.clone(), true)?,
                false => (plan.clone(), Vec::new()),
            };
            if let Some(slot) = &slot {
                let keys = right.schema().columns().into_iter().take(matches.len()).map(Expr::Column);
                right = project(right, keys.chain([slot.holding(value)]))?;
            }
            self.join(right, if is_correlated { JoinType::Left } else { JoinType::Inner }, matches)?;
        }
        Ok(slot.map_or(whole, |slot| slot.expr()))
    }
}

fn first_row(plan: LogicalPlan) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::from(plan).limit(0, Some(1))?.build()?)
}
