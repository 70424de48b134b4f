//! Makes a query that would go on for long without yielding stop when it is told to.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use arrow::array::{Array, RecordBatch};
use arrow::compute::concat;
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

const FIRST_SLICE_ROWS: usize = 16;
/// About how long a condition is tested between two looks at its job.
const SLICE_TIME: Duration = Duration::from_millis(20);

/// Makes joins and recursion stop when their job ends. DataFusion yields only where rows are read, and a join can spend
/// minutes on one batch, making rows or testing them.
pub(super) fn make_stoppable(plan: Plan, job: &Arc<Job>) -> Result<Plan> {
    let checked = |filter: Option<&JoinFilter>| {
        filter.map(|filter| {
            let condition = Arc::new(WhileRunning::new(filter.expression().clone(), job.clone()));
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
    /// Follows what the rows cost: on long texts, one batch can take minutes.
    slice_rows: AtomicUsize,
}

impl WhileRunning {
    fn new(condition: Arc<dyn PhysicalExpr>, job: Arc<Job>) -> Self {
        Self { condition, job, slice_rows: AtomicUsize::new(FIRST_SLICE_ROWS) }
    }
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
        let mut answers = Vec::new();
        let mut done = 0;
        while answers.is_empty() || done < batch.num_rows() {
            self.job.check()?;
            let allowed = self.slice_rows.load(Ordering::Relaxed);
            let rows = allowed.min(batch.num_rows() - done);
            let started = Instant::now();
            answers.push(self.condition.evaluate(&batch.slice(done, rows))?.into_array(rows)?);
            done += rows;
            if started.elapsed() > SLICE_TIME {
                self.slice_rows.store((rows / 2).max(1), Ordering::Relaxed);
            } else if rows == allowed {
                self.slice_rows.store(rows * 2, Ordering::Relaxed);
            }
        }
        let answers: Vec<&dyn Array> = answers.iter().map(AsRef::as_ref).collect();
        Ok(ColumnarValue::Array(concat(&answers)?))
    }

    fn children(&self) -> Vec<&Arc<dyn PhysicalExpr>> {
        vec![&self.condition]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Arc<dyn PhysicalExpr>>) -> Result<Arc<dyn PhysicalExpr>> {
        Ok(Arc::new(Self::new(children.pop().unwrap_or_else(|| self.condition.clone()), self.job.clone())))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.condition.fmt_sql(f)
    }
}
