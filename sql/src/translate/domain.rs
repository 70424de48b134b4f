//! Rewrites a subquery to answer for all the values of its parameters at once, which become columns of its own.

use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::utils::{split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    Aggregate, BinaryExpr, Expr, Extension, FetchType, Join, JoinType, Limit, LogicalPlan, Operator, SkipType, Window,
    binary_expr, lit, when,
};

use super::outer_columns::{each_expr, outer_columns, substituted};
use super::plans::{Plans, Slot, extend, filter, join, project, union, unnest};
use crate::optimize::opaque::Opaque;
use crate::semantics::kernel::{Risk, risk};
use crate::semantics::logic;

/// The conditions at the top of a plan, innermost first, and what is under them.
pub(super) fn peeled(plan: LogicalPlan) -> (LogicalPlan, Vec<Expr>) {
    let LogicalPlan::Filter(top) = plan else { return (plan, Vec::new()) };
    let (input, mut conditions) = peeled(Arc::unwrap_or_clone(top.input));
    conditions.extend(split_conjunction_owned(top.predicate));
    (input, conditions)
}

/// An expression for each aggregate that gives its value over no rows, such as 0 for a count, where an outer join left NULL.
pub(super) fn with_defaults(aggregate: &Aggregate) -> Result<Vec<(Slot, Expr)>> {
    let slots = Slot::all(&aggregate.schema).into_iter().skip(aggregate.group_expr.len());
    let each = slots.zip(&aggregate.aggr_expr).map(|(slot, call)| {
        let default = match call.clone().unalias() {
            Expr::AggregateFunction(call)
                if call.func.name().contains("count") || call.func.name() == "approx_distinct" =>
            {
                ScalarValue::new_zero(&slot.kind)?
            }
            _ => return Ok((slot.clone(), slot.expr())),
        };
        Ok((slot.clone(), when(slot.expr().is_null(), lit(default)).otherwise(slot.expr())?))
    });
    each.collect()
}

/// A plan for the whole domain, and its columns that hold the parameters.
type Pushed = (LogicalPlan, Vec<Slot>);

pub(super) struct Domain<'a> {
    plans: &'a mut Plans,
    rows: &'a LogicalPlan,
    pub parameters: Vec<Slot>,
    /// Whether the domain is read from the outer rows. Otherwise it comes from the subquery's own columns, and has no NULL.
    pub is_read: bool,
    /// The subquery cannot fail, so it may as well answer for values that no outer row has.
    is_harmless: bool,
}

impl<'a> Domain<'a> {
    pub(super) fn new(
        plans: &'a mut Plans,
        rows: &'a LogicalPlan,
        parameters: Vec<Slot>,
        subquery: &LogicalPlan,
    ) -> Self {
        let mut is_harmless = true;
        each_expr(subquery, &mut |expr| is_harmless &= risk(expr) < Risk::Values);
        Self { plans, rows, parameters, is_read: false, is_harmless }
    }

    fn is_used_by(&self, plan: &LogicalPlan) -> bool {
        outer_columns(plan).iter().any(|used| self.parameters.iter().any(|own| own.column == used.column))
    }

    fn fresh_keys(&mut self) -> Vec<Slot> {
        self.parameters.iter().map(|own| self.plans.slot(&own.column.name, &own.kind)).collect()
    }

    fn values(&mut self) -> Result<Pushed> {
        let keys = self.fresh_keys();
        // Each copy of the outer rows counts towards the query's size.
        each_expr(self.rows, &mut |_| self.plans.count += 1);
        self.plans.check_size()?;
        self.is_read = true;
        let rows =
            project(self.rows.clone(), keys.iter().zip(&self.parameters).map(|(key, own)| key.holding(own.expr())))?;
        let columns = rows.schema().columns();
        Ok((self.plans.aggregate(rows, &columns, Vec::new())?, keys))
    }

    fn bound(&self, expr: Expr, keys: &[Slot]) -> Result<Expr> {
        substituted(expr, &|column| Some(keys[self.parameters.iter().position(|own| own.column == *column)?].expr()))
    }

    fn all_bound(&self, exprs: impl IntoIterator<Item = Expr>, keys: &[Slot]) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.bound(expr, keys)).collect()
    }

    pub(super) fn aggregate(
        &mut self,
        input: LogicalPlan,
        keys: &[Slot],
        groups: &[Expr],
        calls: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        let groups = keys.iter().map(Slot::expr).chain(groups.iter().cloned()).collect();
        Ok(LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(input), groups, self.all_bound(calls, keys)?)?))
    }

    fn push_input(&mut self, input: Arc<LogicalPlan>) -> Result<Pushed> {
        self.push(Arc::unwrap_or_clone(input))
    }

    pub(super) fn push(&mut self, plan: LogicalPlan) -> Result<Pushed> {
        if let Some(opaque) = Opaque::of(&plan) {
            let (input, keys) = self.push(opaque.input.clone())?;
            return Ok((Opaque::over(input)?, keys));
        }
        if !self.is_used_by(&plan) {
            let (values, keys) = self.values()?;
            return Ok((join(values, plan, JoinType::Inner, Vec::new())?, keys));
        }
        match plan {
            LogicalPlan::Filter(_) => {
                let (input, mut conditions) = peeled(plan);
                if let Some(pushed) = self.equated(&input, &mut conditions)? {
                    return Ok(pushed);
                }
                let (input, keys) = self.push(input)?;
                Ok((filter(input, self.all_bound(conditions, &keys)?)?, keys))
            }
            LogicalPlan::Projection(own) => {
                let (input, keys) = self.push_input(own.input)?;
                Ok((
                    project(input, self.all_bound(own.expr, &keys)?.into_iter().chain(keys.iter().map(Slot::expr)))?,
                    keys,
                ))
            }
            LogicalPlan::Aggregate(own) => {
                let defaults = with_defaults(&own)?;
                let (input, keys) = self.push_input(own.input)?;
                let groups = self.aggregate(input, &keys, &own.group_expr, own.aggr_expr)?;
                if !own.group_expr.is_empty() {
                    return Ok((groups, keys));
                }
                // An aggregate without groups gives a row even for no input, so every value of the domain must get one.
                let (values, all_keys) = self.values()?;
                let joined = join(values, groups, JoinType::Left, same(&all_keys, &keys))?;
                let columns = defaults.into_iter().map(|(slot, value)| slot.holding(value));
                Ok((project(joined, columns.chain(all_keys.iter().map(Slot::expr)))?, all_keys))
            }
            LogicalPlan::Window(own) => {
                let (input, keys) = self.push_input(own.input)?;
                let partitioned = |call: Expr| {
                    call.transform_up(|mut expr| {
                        if let Expr::WindowFunction(call) = &mut expr {
                            call.params.partition_by.splice(..0, keys.iter().map(Slot::expr));
                        }
                        Ok(Transformed::yes(expr))
                    })
                };
                let calls =
                    own.window_expr.into_iter().map(|call| Ok(partitioned(call)?.data)).collect::<Result<_>>()?;
                Ok((LogicalPlan::Window(Window::try_new(calls, Arc::new(input))?), keys))
            }
            LogicalPlan::Limit(own) => self.push_limit(own),
            LogicalPlan::Join(own) => self.push_join(own),
            LogicalPlan::Union(own) => {
                let (slots, mut branches) = (self.fresh_keys(), Vec::new());
                for branch in own.inputs {
                    let columns = branch.schema().columns().into_iter().map(Expr::Column);
                    let (branch, keys) = self.push_input(branch)?;
                    branches.push(project(
                        branch,
                        columns.chain(slots.iter().zip(keys).map(|(slot, key)| slot.holding(key.expr()))),
                    )?);
                }
                Ok((union(branches)?, slots))
            }
            LogicalPlan::Unnest(own) => {
                let (input, keys) = self.push_input(own.input)?;
                Ok((unnest(input, own.exec_columns)?, keys))
            }
            // A lookup join, whose second input is a table.
            LogicalPlan::Extension(own) => {
                let mut inputs: Vec<LogicalPlan> = own.node.inputs().into_iter().cloned().collect();
                let keys;
                (inputs[0], keys) = self.push(std::mem::take(&mut inputs[0]))?;
                let node = own.node.with_exprs_and_inputs(self.all_bound(own.node.expressions(), &keys)?, inputs)?;
                Ok((LogicalPlan::Extension(Extension { node }), keys))
            }
            _ => Err(Error::unsupported("A recursive query cannot use the columns of a query around it.")),
        }
    }

    /// Where conditions equate each parameter with a value of `input`, those values are the domain.
    fn equated(&mut self, input: &LogicalPlan, conditions: &mut Vec<Expr>) -> Result<Option<Pushed>> {
        let value_of = |own: &Slot| {
            conditions.iter().enumerate().find_map(|(place, condition)| {
                let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return None };
                let sides = [(left, right), (right, left)];
                let (_, value) =
                    sides.into_iter().find(|(side, value)| ***side == own.outer().expr && !value.contains_outer())?;
                (!value.is_volatile() && !own.kind.is_nested() && own.kind != DataType::Null)
                    .then(|| (place, (**value).clone()))
            })
        };
        let found: Option<Vec<(usize, Expr)>> = self.parameters.iter().map(value_of).collect();
        let Some(found) = found.filter(|_| self.is_harmless && !self.is_used_by(input)) else { return Ok(None) };
        found.iter().for_each(|(place, value)| conditions[*place] = value.clone().is_not_null());
        let replacement =
            |column: &Column| Some(found[self.parameters.iter().position(|own| own.column == *column)?].1.clone());
        let conditions =
            conditions.drain(..).map(|condition| substituted(condition, &replacement)).collect::<Result<_>>()?;
        let keys = self.fresh_keys();
        let values = keys.iter().zip(found).map(|(key, (_, value))| key.holding(value)).collect();
        Ok(Some((extend(filter(input.clone(), conditions)?, values)?, keys)))
    }

    /// Each value of the domain gets its own first rows.
    fn push_limit(&mut self, limit: Limit) -> Result<Pushed> {
        // Either may be a parameter while a statement is prepared, and then the plan is not run.
        let skip = if let SkipType::Literal(skip) = limit.get_skip_type()? { skip as i64 } else { 0 };
        let fetch = if let FetchType::Literal(fetch) = limit.get_fetch_type()? { fetch } else { None };
        let (input, order) = match Arc::unwrap_or_clone(limit.input) {
            LogicalPlan::Sort(sort) => (Arc::unwrap_or_clone(sort.input), sort.expr),
            other => (other, Vec::new()),
        };
        let (input, keys) = self.push(input)?;
        let (numbered, number) = self.plans.numbered(input, keys.iter().map(Slot::expr).collect(), order)?;
        let last = fetch.map(|fetch| number.expr.clone().lt_eq(lit(skip.saturating_add(fetch as i64))));
        Ok((filter(numbered, [number.expr.gt(lit(skip))].into_iter().chain(last).collect())?, keys))
    }

    fn push_join(&mut self, own: Join) -> Result<Pushed> {
        let (kind, [left, right]) = (own.join_type, [own.left, own.right].map(Arc::unwrap_or_clone));
        let conditions: Vec<Expr> = own.filter.iter().flat_map(split_conjunction).cloned().collect();
        let (left, right, keys, others) = match (self.is_used_by(&left), self.is_used_by(&right)) {
            (false, true) if kind == JoinType::Inner => {
                let (right, keys) = self.push(right)?;
                (left, right, keys, Vec::new())
            }
            (_, false) if kind != JoinType::Full => {
                let (left, keys) = self.push(left)?;
                (left, right, keys, Vec::new())
            }
            _ => {
                let ((left, keys), (right, others)) = (self.push(left)?, self.push(right)?);
                (left, right, keys, others)
            }
        };
        let joined = join(left, right, kind, [same(&keys, &others), self.all_bound(conditions, &keys)?].concat())?;
        if kind != JoinType::Full {
            return Ok((joined, keys));
        }
        let either = keys.iter().zip(others).map(|(key, other)| logic::coalesce(vec![key.value(), other.value()]));
        self.plans.compute(joined, either.collect::<Result<_>>()?)
    }
}

fn same(keys: &[Slot], others: &[Slot]) -> Vec<Expr> {
    keys.iter()
        .zip(others)
        .map(|(key, other)| binary_expr(key.expr(), Operator::IsNotDistinctFrom, other.expr()))
        .collect()
}
