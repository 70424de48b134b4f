//! Makes a query that would go on for long without yielding stop when it is told to.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec, NestedLoopJoinExecBuilder};
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;

use super::Plan;
use super::distributed_exec::DistributedPartExec;
use crate::session::jobs::Job;

/// Makes joins and recursion stop when their job ends. DataFusion yields only where rows are read, and a join can spend
/// minutes on one batch, making rows or testing them.
pub(super) fn make_stoppable(plan: Plan, job: &Arc<Job>) -> Result<Plan> {
    let checked = |filter: Option<&JoinFilter>| {
        filter.map(|filter| {
            let condition = Arc::new(WhileRunning { condition: filter.expression().clone(), job: job.clone() });
            JoinFilter::new(condition, filter.column_indices().to_vec(), filter.schema().clone())
        })
    };
    // What goes to workers is left as it is.
    let down = |node: Plan| {
        let Some(spread) = node.downcast_ref::<DistributedPartExec>() else { return Ok(Transformed::no(node)) };
        let spread = DistributedPartExec { local: make_stoppable(spread.local.clone(), job)?, ..spread.clone() };
        Ok(Transformed::new(Arc::new(spread) as Plan, true, TreeNodeRecursion::Jump))
    };
    let stoppable = plan.transform_down_up(down, |node| {
        let node: Plan = if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
            Arc::new(NestedLoopJoinExecBuilder::from(join).with_filter(checked(join.filter())).build()?)
        } else if let Some(join) = node.downcast_ref::<HashJoinExec>().filter(|join| join.filter().is_some()) {
            join.builder().with_filter(checked(join.filter())).build_exec()?
        } else if node.is::<HashJoinExec>() || node.is::<CrossJoinExec>() || node.is::<RecursiveQueryExec>() {
            node
        } else {
            return Ok(Transformed::no(node));
        };
        Ok(Transformed::yes(Arc::new(CooperativeExec::new(node)) as Plan))
    });
    Ok(stoppable?.data)
}

/// A condition that fails once its job has ended.
struct WhileRunning {
    condition: Arc<dyn PhysicalExpr>,
    job: Arc<Job>,
}

impl fmt::Debug for WhileRunning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.condition, f)
    }
}

impl fmt::Display for WhileRunning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.condition, f)
    }
}

impl PartialEq for WhileRunning {
    fn eq(&self, other: &Self) -> bool {
        self.condition.eq(&other.condition)
    }
}

impl Eq for WhileRunning {}

impl Hash for WhileRunning {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.condition.hash(state);
    }
}

impl PhysicalExpr for WhileRunning {
    fn return_field(&self, schema: &Schema) -> Result<FieldRef> {
        self.condition.return_field(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        self.job.check()?;
        self.condition.evaluate(batch)
    }

    fn children(&self) -> Vec<&Arc<dyn PhysicalExpr>> {
        vec![&self.condition]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn PhysicalExpr>>) -> Result<Arc<dyn PhysicalExpr>> {
        Ok(Arc::new(Self {
            condition: children.pop().unwrap_or_else(|| self.condition.clone()),
            job: self.job.clone(),
        }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.condition.fmt_sql(f)
    }
}
