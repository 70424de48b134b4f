//! `LIMIT` and windows. Rows that tie are taken in the order of their values, so that a view never depends on chance.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::error::Result;
use datafusion::common::DFSchema;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    BinaryExpr, Expr, FetchType, Filter, Limit, LogicalPlan, Operator, SkipType, SortExpr, Window,
};
use datafusion::physical_expr::expressions::lit;
use datafusion::physical_planner::create_window_expr;

use super::node::{Node, columns, least};
use super::{Compiler, refusal};
use crate::lookup::rewrite::is_key;

/// The highest row number that a condition lets through, if it says.
fn last_number(filter: &Filter, window: &Window) -> Option<i64> {
    let [call] = &window.window_expr[..] else { return None };
    let is_number = matches!(call.clone().unalias(), Expr::WindowFunction(call) if call.fun.name() == "row_number");
    let number = window.schema.columns().pop().filter(|_| is_number)?;
    let bounds = split_conjunction(&filter.predicate).into_iter().filter_map(|condition| {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else { return None };
        let (op, bound) =
            if is_key(left, &number) { (*op, right) } else { (op.swap().filter(|_| is_key(right, &number))?, left) };
        let bound: i64 = bound.as_literal().filter(|bound| bound.data_type().is_integer())?.to_string().parse().ok()?;
        match op {
            Operator::Eq | Operator::LtEq => Some(bound),
            Operator::Lt => bound.checked_sub(1),
            _ => None,
        }
    });
    bounds.min().map(|bound| bound.max(0))
}

/// The rows of a plan with their partition and their sort keys in front.
struct Sorted {
    node: Node,
    keys: usize,
    order: Vec<SortOptions>,
    /// Where each of the plan's own columns is.
    places: Vec<usize>,
}

impl Compiler<'_> {
    fn sorted(&mut self, input: &Node, schema: &DFSchema, partition: &[Expr], order: &[SortExpr]) -> Result<Sorted> {
        let first = self.all_physical(partition.iter().chain(order.iter().map(|key| &key.expr)), schema)?;
        let (node, places) = input.led_by(&mut self.steps, first)?;
        let order = order.iter().map(|key| SortOptions { descending: !key.asc, nulls_first: key.nulls_first });
        Ok(Sorted { node, keys: partition.len(), order: order.collect(), places })
    }

    fn top(&mut self, rows: &mut Sorted, places: Range<i64>) -> Result<()> {
        rows.node.keys.extend((places.end - places.start <= 1).then(|| (0..rows.keys).collect()));
        rows.node.keys = least(std::mem::take(&mut rows.node.keys));
        rows.node.step = self.steps.top(rows.node.step, rows.keys, &rows.order, places)?;
        Ok(())
    }

    pub(super) fn limit(&mut self, limit: &Limit) -> Result<Node> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) = (limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            return Err(refusal("a LIMIT that is no constant"));
        };
        self.first_rows(
            &limit.input,
            skip as i64..fetch.map_or(i64::MAX, |count| (skip as i64).saturating_add(count as i64)),
        )
    }

    fn first_rows(&mut self, plan: &LogicalPlan, places: Range<i64>) -> Result<Node> {
        // The optimiser may have put a choice of columns between a limit and its sort.
        if let LogicalPlan::Projection(own) = plan
            && matches!(*own.input, LogicalPlan::Sort(_))
        {
            let exprs = self.all_physical(&own.expr, own.input.schema())?;
            return self.first_rows(&own.input, places)?.project(&mut self.steps, exprs);
        }
        let (input, order) = (self.node(plan)?, if let LogicalPlan::Sort(sort) = plan { &sort.expr[..] } else { &[] });
        let mut rows = self.sorted(&input, plan.schema(), &[], order)?;
        self.top(&mut rows, places)?;
        rows.node.project(&mut self.steps, columns(rows.places))
    }

    /// The input of a filter. If that only keeps the first rows by their numbers, the others are never numbered.
    pub(super) fn window_under(&mut self, filter: &Filter) -> Result<Node> {
        match &*filter.input {
            LogicalPlan::Window(window) => self.window(window, last_number(filter, window)),
            other => self.node(other),
        }
    }

    pub(super) fn window(&mut self, window: &Window, last_number: Option<i64>) -> Result<Node> {
        let (input, logical) = (self.node(&window.input)?, window.input.schema());
        let calls: Vec<_> = window.window_expr.iter().map(|call| call.clone().unalias()).collect();
        let Some(Expr::WindowFunction(first)) = calls.first() else { return Ok(input) };
        let mut rows = self.sorted(&input, logical, &first.params.partition_by, &first.params.order_by)?;
        last_number.map_or(Ok(()), |last| self.top(&mut rows, 0..last))?;
        let (Sorted { node, keys, order, places }, steps) = (rows, &mut self.steps);
        if last_number == Some(1) {
            return node.project(steps, [columns(places), vec![lit(1_u64)]].concat());
        }
        let planned = window
            .window_expr
            .iter()
            .map(|call| create_window_expr(call, &window.schema, self.planner.state.execution_props()));
        let (planned, own, width) =
            (planned.collect::<Result<Vec<_>, _>>()?, steps.schema(input.step), node.width(steps));
        let added = window.schema.fields()[places.len()..].to_vec();
        let (result, kept) = ([&steps.schema(node.step).fields()[keys..], &added].concat(), places.clone());
        let function = move |rows: &RecordBatch| {
            let input = relabel(rows.project(&kept)?.columns(), &own, rows.num_rows())?;
            let values = planned
                .iter()
                .zip(&added)
                .map(|(call, field)| Ok(arrow::compute::cast(&call.evaluate(&input)?, field.data_type())?));
            rows.columns()[keys..].iter().cloned().map(Ok).chain(values).collect()
        };
        let result: Vec<_> = result.iter().map(|field| Arc::new(field.as_ref().clone().with_nullable(true))).collect();
        let step = steps.recompute((node.step, keys, &order), "a window".to_owned(), &result, Box::new(function))?;
        let exprs = columns(places.into_iter().chain(width..width + calls.len()));
        Node { step, keys: node.keys }.project(steps, exprs)
    }
}
