//! The lookup join in a logical plan.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchemaRef, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Extension, JoinType, LogicalPlan, UserDefinedLogicalNodeCore, build_join_schema};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::LookupSource;
use crate::semantics::logic::filtered;

/// The state table that a lookup join reads, and how. The optimiser never changes this part of the join.
#[derive(Debug)]
pub(crate) struct Target {
    pub source: LookupSource,
    /// What the query calls each of the table's columns.
    pub column_names: Vec<String>,
    /// True for a `LEFT JOIN`.
    pub keeps_unmatched: bool,
}

/// The logical plan node of a join in which each row reads a state table at its own point.
#[derive(Debug)]
pub(crate) struct LookupJoin {
    pub(super) target: Arc<Target>,
    /// A value for each key column, the point, and then any other conditions as one.
    pub exprs: Vec<Expr>,
    pub left: LogicalPlan,
    pub right: LogicalPlan,
    pub schema: DFSchemaRef,
}

impl LookupJoin {
    pub(crate) fn new(target: Arc<Target>, exprs: Vec<Expr>, left: LogicalPlan, right: LogicalPlan) -> Result<Self> {
        let join_type = if target.keeps_unmatched { JoinType::Left } else { JoinType::Inner };
        let schema = Arc::new(build_join_schema(left.schema(), right.schema(), &join_type)?);
        Ok(Self { target, exprs, left, right, schema })
    }

    /// The time or the commit of each lookup.
    pub(crate) fn point(&self) -> &Expr {
        &self.exprs[self.target.source.key().count()]
    }

    pub(crate) fn is_by_commit(&self) -> bool {
        self.target.source.clause.is_version
    }

    fn identity(&self) -> (*const Target, &[Expr], &LogicalPlan, &LogicalPlan) {
        (Arc::as_ptr(&self.target), &self.exprs, &self.left, &self.right)
    }
}

impl PartialEq for LookupJoin {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for LookupJoin {}

impl PartialOrd for LookupJoin {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.identity().partial_cmp(&other.identity())
    }
}

impl Hash for LookupJoin {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl UserDefinedLogicalNodeCore for LookupJoin {
    fn name(&self) -> &str {
        "LookupJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.left, &self.right]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        self.exprs.clone()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "LookupJoin: {:?} as of {}", self.target.source, self.target.source.clause.expr)
    }

    fn with_exprs_and_inputs(&self, exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        match <[LogicalPlan; 2]>::try_from(inputs) {
            Ok([left, right]) => Self::new(self.target.clone(), exprs, left, right),
            Err(_) => internal_err!("A lookup join has two inputs"),
        }
    }

    fn necessary_children_exprs(&self, outputs: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(by_side(outputs, &self.left))
    }
}

/// Some of a join's columns, by their places in its left and its right side.
pub(super) fn by_side(columns: &[usize], left: &LogicalPlan) -> Vec<Vec<usize>> {
    let left_width = left.schema().fields().len();
    let (left, right): (Vec<usize>, Vec<usize>) = columns.iter().partition(|index| **index < left_width);
    vec![left, right.into_iter().map(|index| index - left_width).collect()]
}

/// Filters the left rows before they are looked up, or matched in time. DataFusion's own rule would hand the filter
/// to both inputs.
#[derive(Debug)]
pub(crate) struct PushFilterBelowLookup;

impl OptimizerRule for PushFilterBelowLookup {
    fn name(&self) -> &str {
        "push_filter_below_lookup"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Filter(filter) = &plan else { return Ok(Transformed::no(plan)) };
        let LogicalPlan::Extension(extension) = filter.input.as_ref() else { return Ok(Transformed::no(plan)) };
        let join = &extension.node;
        let [left, right] = join.inputs()[..] else { return Ok(Transformed::no(plan)) };

        let is_on_left = |condition: &Expr| {
            !condition.is_volatile() && condition.column_refs().iter().all(|column| left.schema().has_column(column))
        };
        let (below, above): (Vec<Expr>, Vec<Expr>) =
            split_conjunction(&filter.predicate).into_iter().cloned().partition(is_on_left);
        if below.is_empty() {
            return Ok(Transformed::no(plan));
        }
        let node =
            join.with_exprs_and_inputs(join.expressions(), vec![filtered(left.clone(), below)?, right.clone()])?;
        filtered(LogicalPlan::Extension(Extension { node }), above).map(Transformed::yes)
    }
}
