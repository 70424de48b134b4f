//! Keeps a reader's own expressions away from the rows that a view hides.
//!
//! The optimiser would run them below the view's filter, where an error such as a failed cast
//! quotes a hidden value. Only plain comparisons of stored columns pass, as they cannot fail.

use std::fmt;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, ErrorKind};
use asofdb_catalog::model::table::TableName;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchemaRef, Statistics, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    BinaryExpr, Expr, Extension, JoinType, LogicalPlan, Operator, UserDefinedLogicalNodeCore,
};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::TryStreamExt;

use crate::semantics::logic::filtered;

const POLICY: &str = "A policy on";

/// A plan node that keeps a reader's expressions away from rows that are hidden below it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Hash)]
pub(crate) struct Barrier {
    input: LogicalPlan,
    /// The columns that are a table's own, with nothing computed on the way.
    stored: Vec<String>,
    /// The view or the policy below it, if any, in words. Its errors may quote hidden values, so they are replaced by one that only names it.
    pub(super) view: Option<String>,
}

impl Barrier {
    pub(crate) fn over(input: LogicalPlan) -> LogicalPlan {
        Self::plan(input, None)
    }

    pub(crate) fn over_view(input: LogicalPlan, view: &TableName) -> LogicalPlan {
        Self::plan(input, Some(format!("The query of the view {view}")))
    }

    pub(crate) fn over_policy(input: LogicalPlan, table: &TableName) -> LogicalPlan {
        Self::plan(input, Some(format!("{POLICY} {table}")))
    }

    pub(crate) fn is_over_policy(plan: &LogicalPlan) -> bool {
        Self::of(plan).and_then(|own| own.view.as_ref()).is_some_and(|what| what.starts_with(POLICY))
    }

    fn plan(input: LogicalPlan, view: Option<String>) -> LogicalPlan {
        let columns = input.schema().fields().iter().enumerate().filter(|(index, _)| is_stored(&input, *index));
        let stored = columns.map(|(_, field)| field.name().clone()).collect();
        LogicalPlan::Extension(Extension { node: Arc::new(Self { input, stored, view }) })
    }

    pub(super) fn of(plan: &LogicalPlan) -> Option<&Self> {
        if let LogicalPlan::Extension(extension) = plan { extension.node.as_any().downcast_ref() } else { None }
    }

    fn lets_pass(&self, condition: &Expr) -> bool {
        use Operator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
        match condition {
            Expr::Column(column) => self.stored.contains(&column.name),
            Expr::Literal(..) => true,
            Expr::IsNull(value) | Expr::IsNotNull(value) => self.lets_pass(value),
            Expr::InList(list) => self.lets_pass(&list.expr) && list.list.iter().all(|value| self.lets_pass(value)),
            Expr::BinaryExpr(BinaryExpr { left, op: And | Or | Eq | NotEq | Lt | LtEq | Gt | GtEq, right }) => {
                self.lets_pass(left) && self.lets_pass(right)
            }
            _ => false,
        }
    }
}

fn is_stored(plan: &LogicalPlan, index: usize) -> bool {
    match plan {
        LogicalPlan::TableScan(_) => true,
        LogicalPlan::Projection(projection) => {
            let column = projection.expr[index].clone().unalias();
            let below = column.try_as_col().and_then(|column| projection.input.schema().maybe_index_of_column(column));
            below.is_some_and(|below| is_stored(&projection.input, below))
        }
        LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Sort(_) => {
            plan.inputs().iter().all(|input| is_stored(input, index))
        }
        // These only pick among the rows of their left side.
        LogicalPlan::Join(join)
            if matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark) =>
        {
            index < join.left.schema().fields().len() && is_stored(&join.left, index)
        }
        _ => Barrier::of(plan).is_some_and(|barrier| is_stored(&barrier.input, index)),
    }
}

impl UserDefinedLogicalNodeCore for Barrier {
    fn name(&self) -> &str {
        "Barrier"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.input.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Barrier")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        match inputs.pop() {
            Some(input) => Ok(Self { input, stored: self.stored.clone(), view: self.view.clone() }),
            None => internal_err!("A barrier has one input"),
        }
    }

    fn necessary_children_exprs(&self, outputs: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![outputs.to_vec()])
    }

    fn supports_limit_pushdown(&self) -> bool {
        true
    }
}

/// Moves the conditions that cannot fail below a `Barrier`, where DataFusion's own rule stops every condition on a column.
#[derive(Debug)]
pub(super) struct PassHarmlessFilters;

impl OptimizerRule for PassHarmlessFilters {
    fn name(&self) -> &str {
        "pass_harmless_filters"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Filter(filter) = &plan else { return Ok(Transformed::no(plan)) };
        let Some(barrier) = Barrier::of(&filter.input) else { return Ok(Transformed::no(plan)) };
        let (below, above): (Vec<Expr>, Vec<Expr>) = split_conjunction(&filter.predicate)
            .into_iter()
            .cloned()
            .partition(|condition| barrier.lets_pass(condition));
        if below.is_empty() {
            return Ok(Transformed::no(plan));
        }
        let node = Arc::new(barrier.with_exprs_and_inputs(Vec::new(), vec![filtered(barrier.input.clone(), below)?])?);
        filtered(LogicalPlan::Extension(Extension { node }), above).map(Transformed::yes)
    }
}

/// A `Barrier` in a physical plan. Like any node by default, it lets no filter or projection through.
#[derive(Debug)]
pub(crate) struct BarrierExec {
    pub input: Arc<dyn ExecutionPlan>,
    pub view: Option<String>,
}

fn without_values(view: &str, error: Error) -> Error {
    match error.kind() {
        kind @ (ErrorKind::Invalid | ErrorKind::Unsupported | ErrorKind::Internal) => {
            Error::new(kind, format!("{view} failed on a row. One who can read its tables sees the cause."))
        }
        _ => error,
    }
}

impl DisplayAs for BarrierExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for BarrierExec {
    fn name(&self) -> &str {
        "BarrierExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: children.pop().unwrap_or_else(|| self.input.clone()), view: self.view.clone() }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let rows = self.input.execute(partition, context)?;
        let Some(view) = self.view.clone() else { return Ok(rows) };
        let rows = rows.map_err(move |error| without_values(&view, error.into()).into());
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        self.input.partition_statistics(partition)
    }
}
