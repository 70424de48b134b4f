//! The as-of join in a logical plan: each left row meets the right row of its key that is nearest in time on one side.
//!
//! A left row with no such row is kept. It serves `ASOF JOIN`, and lookups by business time.

pub(crate) mod exec;

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use datafusion::common::{DFSchemaRef, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, Operator, UserDefinedLogicalNodeCore, build_join_schema};

/// How rows are matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub(crate) struct Matching {
    pub key_count: usize,
    /// It stands between the left row's time and the right one's.
    pub operator: Operator,
    /// A right row whose time is NULL has held since before any other. Otherwise it matches nothing.
    pub is_null_earliest: bool,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct AsOfJoin {
    matching: Matching,
    /// The left side's keys and its time, and the right side's. Any more rank the right rows of one time, and the last wins.
    exprs: Vec<Expr>,
    sides: [LogicalPlan; 2],
    schema: DFSchemaRef,
}

impl AsOfJoin {
    pub(crate) fn new(matching: Matching, exprs: Vec<Expr>, sides: [LogicalPlan; 2]) -> Result<Self> {
        let schema = Arc::new(build_join_schema(sides[0].schema(), sides[1].schema(), &JoinType::Left)?);
        Ok(Self { matching, exprs, sides, schema })
    }
}

impl PartialOrd for AsOfJoin {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self.matching, &self.exprs, &self.sides).partial_cmp(&(other.matching, &other.exprs, &other.sides))
    }
}

impl UserDefinedLogicalNodeCore for AsOfJoin {
    fn name(&self) -> &str {
        "AsOfJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.sides.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        self.exprs.clone()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Matching { key_count, operator, .. } = self.matching;
        write!(f, "AsOfJoin: {} {operator} {}", self.exprs[key_count], self.exprs[2 * key_count + 1])
    }

    fn with_exprs_and_inputs(&self, exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        match inputs.try_into() {
            Ok(sides) => Self::new(self.matching, exprs, sides),
            Err(_) => internal_err!("An as-of join has two inputs"),
        }
    }

    fn necessary_children_exprs(&self, outputs: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(super::node::by_side(outputs, &self.sides[0]))
    }
}
