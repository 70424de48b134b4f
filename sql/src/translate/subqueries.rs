//! Subqueries in expressions. Each becomes a test for rows or an aggregate over them, which `decorrelate` makes a join.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::Spans;
use datafusion::functions::core::r#struct;
use datafusion::logical_expr::expr::InSubquery;
use datafusion::logical_expr::{Expr, LogicalPlan, Operator, Subquery, lit};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator};

use super::expr::{comparison, negated_if, without_brackets};
use super::outer_columns::has_subquery;
use super::plans::{Slot, project};
use super::{Relation, Translator};
use crate::semantics::aggregates::Request;
use crate::semantics::casts::cast;
use crate::semantics::compare::{Summary, compare, compare_rows, holds_for_extreme, in_list, meet};
use crate::semantics::logic::{and, any, coalesce, is_null, not, of_single_row, or};
use crate::semantics::order;
use crate::semantics::value::Value;

fn subquery(plan: LogicalPlan, outer_ref_columns: Vec<Expr>) -> Subquery {
    Subquery { subquery: Arc::new(plan), outer_ref_columns, spans: Spans::new() }
}

/// A test of whether the plan `rows` gives any row. The plan refers to each of `arguments` by its slot.
fn has_rows(rows: LogicalPlan, arguments: &[(Slot, Value)]) -> Value {
    let values = arguments.iter().map(|(_, value)| value.expr.clone()).chain([lit(true)]);
    let rows = subquery(rows, arguments.iter().map(|(slot, _)| slot.expr()).collect());
    // The struct only carries the arguments. They stay outside the subquery's plan, where `regroup` can find them.
    Value::condition(Expr::InSubquery(InSubquery::new(Box::new(r#struct().call(values.collect())), rows, false)))
}

fn only(mut values: Vec<Value>) -> Result<Value> {
    match (values.pop(), values.len()) {
        (Some(value), 0) => Ok(value),
        (_, others) => Err(Error::invalid(format!("A subquery that stands for one value has {} columns.", others + 1))),
    }
}

impl Translator<'_> {
    pub(super) fn subquery_once(&mut self, expr: &ast::Expr) -> Result<Value> {
        let level = self.level()?;
        if level.clause.0 == "WHERE" {
            return self.compound(expr);
        }
        if let Some((_, known)) = level.subqueries.iter().find(|(known, _)| known == expr && level.clause.0 != "SELECT")
        {
            return Ok(known.clone());
        }
        let value = self.compound(expr)?;
        self.level()?.subqueries.push((expr.clone(), value.clone()));
        Ok(value)
    }

    fn subquery(&mut self, query: &ast::Query) -> Result<Relation> {
        self.check_may_have("a subquery")?;
        if self.is_standalone {
            return Err(Error::invalid("A subquery cannot stand here."));
        }
        self.query(query, false)
    }

    /// Wraps each value over an aggregate without groups in a scalar subquery, for the query around it to use.
    fn of_aggregate(&mut self, aggregate: &LogicalPlan, values: Vec<Value>) -> Result<Vec<Value>> {
        let seen = |Value { expr, kind }| {
            let plan = project(aggregate.clone(), [self.plans.slot("subquery", &kind).holding(expr)])?;
            Ok(Value { expr: Expr::ScalarSubquery(subquery(plan, Vec::new())), kind })
        };
        values.into_iter().map(seen).collect()
    }

    fn over_all(&mut self, rows: LogicalPlan, calls: Vec<(Slot, Expr)>, values: Vec<Value>) -> Result<Vec<Value>> {
        let (aggregate, _) = self.plans.group(rows, Vec::new(), calls)?;
        self.of_aggregate(&aggregate, values)
    }

    pub(super) fn exists(&mut self, query: &ast::Query) -> Result<Value> {
        Ok(has_rows(self.subquery(query)?.plan, &[]))
    }

    pub(super) fn scalar_subquery(&mut self, query: &ast::Query) -> Result<Value> {
        only(self.single_row(query)?)
    }

    /// NULLs if there is no row, and an error if there are several.
    pub(super) fn single_row(&mut self, query: &ast::Query) -> Result<Vec<Value>> {
        let Relation { plan, columns, .. } = self.subquery(query)?;
        let values: Vec<Value> = columns.into_iter().map(|column| column.value).collect();
        let is_one_row = matches!(&plan, LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty());
        if is_one_row && !values.iter().any(|value| has_subquery(&value.expr) || value.is_open_parameter()) {
            return self.of_aggregate(&plan, values);
        }
        let ((plan, slots), mut calls, mut values) = (self.plans.compute(plan, values)?, Vec::new(), Vec::new());
        let count = self.plans.aggregated(&mut calls, "count", Request::default())?;
        for slot in slots {
            // Any aggregate would do, and this one is the quickest.
            let has_max = (slot.kind.is_primitive() || slot.kind.is_string()) && !order::needs_key(&slot.kind);
            let value = self.plans.aggregated(
                &mut calls,
                if has_max { "max" } else { "first_value" },
                Request::of([slot.value()]),
            )?;
            values.push(of_single_row(value, count.clone())?);
        }
        self.over_all(plan, calls, values)
    }

    pub(super) fn array_subquery(&mut self, query: &ast::Query) -> Result<Value> {
        let (Relation { plan, columns, order }, mut calls) = (self.subquery(query)?, Vec::new());
        let element = only(columns.into_iter().map(|column| column.value).collect())?;
        let order = order.into_iter().map(|(slot, options)| (slot.value(), options)).collect();
        let list = self.plans.aggregated(&mut calls, "array_agg", Request { order, ..Request::of([element]) })?;
        let none = cast(self.call("make_array", [])?, &list.kind)?;
        only(self.over_all(plan, calls, vec![coalesce(vec![list, none])?])?)
    }

    /// `ANY` and `ALL`. A comparison holds for all members unless its opposite holds for any.
    pub(super) fn quantified(
        &mut self,
        left: &ast::Expr,
        written: &BinaryOperator,
        right: &ast::Expr,
        is_all: bool,
    ) -> Result<Value> {
        let operator = comparison(written).and_then(|operator| if is_all { operator.negate() } else { Some(operator) });
        let found = match (without_brackets(right), operator) {
            (ast::Expr::Subquery(query), Some(operator)) => self.any_row(left, operator, query)?,
            (ast::Expr::Array(list), Some(Operator::Eq)) => in_list(self.expr(left)?, self.exprs(&list.elem)?)?,
            (ast::Expr::Array(list), _) => {
                let (value, members) = (self.expr(left)?, self.exprs(&list.elem)?);
                let tests = members
                    .into_iter()
                    .map(|member| Ok(negated_if(is_all, self.operate(value.clone(), written, member)?)));
                any(tests.collect::<Result<_>>()?)
            }
            (_, Some(operator)) => {
                let (value, list) = (self.expr(left)?, self.expr(right)?);
                self.functions.any_in_list(value, operator, list)?
            }
            _ => return Err(super::unsupported(format!("{written} with ANY or ALL, other than of ARRAY[…],"))),
        };
        Ok(negated_if(is_all, found))
    }

    /// True if the comparison is true of any row, false if it is false of all, and otherwise NULL.
    pub(super) fn any_row(&mut self, left: &ast::Expr, operator: Operator, query: &ast::Query) -> Result<Value> {
        let (values, Relation { plan, columns, .. }) = (self.row(left)?, self.subquery(query)?);
        if values.len() != columns.len() {
            let (wanted, given) = (values.len(), columns.len());
            return Err(Error::invalid(format!("The subquery has {given} columns, and is compared with {wanted}.")));
        }
        let (mut arguments, mut members) = (Vec::new(), Vec::new());
        for (value, column) in values.into_iter().zip(columns) {
            let (value, member) = meet(value, operator, column.value)?;
            arguments.push((self.plans.slot("compared", &value.kind), value));
            members.push(member);
        }
        // The rows are read more than once below, and must be the same each time.
        let plan = self.plans.settle(
            plan,
            members.iter_mut().filter(|member| member.expr.is_volatile() || has_subquery(&member.expr)),
        )?;
        let plan = self.plans.share(plan)?;
        let given: Vec<Value> = arguments.iter().map(|(slot, _)| slot.outer()).collect();
        let test = compare_rows(&given, operator, &members)?;
        let mut has_row_where =
            |test: Value| Ok::<_, Error>(has_rows(self.plans.filter(plan.clone(), test)?, &arguments));
        let ([(_, value)], [member]) = (&arguments[..], &members[..]) else {
            let (is_found, is_unknown) = (has_row_where(test.clone())?, has_row_where(is_null(test))?);
            return Ok(or(is_found, and(is_unknown, Value::literal(None::<bool>))));
        };
        // For one column, counts and extremes tell as much, and spare comparing each value with each row.
        let is_equal = (operator == Operator::Eq).then(|| has_row_where(test)).transpose()?;
        let mut calls = Vec::new();
        let mut aggregated = |name, request| self.plans.aggregated(&mut calls, name, request);
        let (all, known) =
            (aggregated("count", Request::default())?, aggregated("count", Request::of([member.clone()]))?);
        let mut facts =
            vec![compare(all.clone(), Operator::Gt, Value::literal(0_i64))?, not(compare(all, Operator::Eq, known)?)];
        for name in ["min", "max"].into_iter().filter(|_| is_equal.is_none()) {
            facts.push(aggregated(name, Request::of([member.clone()]))?);
        }
        let facts = self.over_all(plan, calls, facts)?;
        let is_found =
            is_equal.map_or_else(|| holds_for_extreme(value, operator, facts[2].clone(), facts[3].clone()), Ok)?;
        Ok(Summary { has_any: facts[0].clone(), has_null: facts[1].clone() }.any(value.clone(), is_found))
    }
}
