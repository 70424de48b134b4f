//! Guards against a query that would not stop when told to, or would take memory that no pool counts.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Float64Type, IntervalMonthDayNanoType, Schema, TimeUnit};
use asofdb_catalog::model::error::Error;
use asofdb_catalog::parquet::writer::batch_bytes;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};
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

/// The functions that make a value of any size from a number.
pub(super) fn bounded_functions(state: &SessionState, bytes_max: usize) -> Vec<Arc<ScalarUDF>> {
    let names = ["array_repeat", "array_resize", "generate_series", "lpad", "range", "repeat", "rpad"];
    let found = names.into_iter().filter_map(|name| state.scalar_functions().get(name));
    found.map(|inner| Arc::new(Bounded { inner: inner.clone(), bytes_max }.into())).collect()
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Bounded {
    inner: Arc<ScalarUDF>,
    bytes_max: usize,
}

impl Bounded {
    /// About how large the result would be.
    fn bytes(&self, arguments: &[ArrayRef]) -> Result<f64> {
        let total = |counts: Vec<f64>| counts.into_iter().filter(|count| *count > 0.0).sum::<f64>();
        let each = |values: &ArrayRef| {
            Ok::<_, Error>(
                batch_bytes(&RecordBatch::try_from_iter([("", values.clone())])?) as f64 / values.len().max(1) as f64,
            )
        };
        Ok(match (self.name(), arguments) {
            ("range" | "generate_series", [end]) => total(amounts(end)?) * 8.0,
            ("range" | "generate_series", [start, end, step @ ..]) => {
                let steps = step.first().map(amounts).transpose()?.unwrap_or_else(|| vec![1.0; end.len()]);
                let spans = amounts(start)?.into_iter().zip(amounts(end)?).zip(steps);
                total(spans.filter(|(_, step)| *step != 0.0).map(|((start, end), step)| (end - start) / step).collect())
                    * 8.0
            }
            ("repeat", [text, count]) => {
                let lengths = amounts(&arrow::compute::kernels::length::length(text)?)?;
                total(lengths.into_iter().zip(amounts(count)?).map(|(length, count)| length * count).collect())
            }
            ("array_repeat", [value, count]) | ("array_resize", [_, count, value]) => {
                total(amounts(count)?) * each(value)?.max(1.0)
            }
            ("array_resize", [_, count]) => total(amounts(count)?) * 16.0,
            (_, [_, count, ..]) => total(amounts(count)?),
            _ => 0.0,
        })
    }
}

/// Numbers as they are, and times and intervals in seconds. NULL is 0.
fn amounts(values: &ArrayRef) -> Result<Vec<f64>> {
    if let Some(intervals) = values.as_primitive_opt::<IntervalMonthDayNanoType>() {
        let seconds = intervals.iter().map(Option::unwrap_or_default);
        return Ok(seconds
            .map(|step| {
                f64::from(step.months) * 2.6e6 + f64::from(step.days) * 86_400.0 + step.nanoseconds as f64 / 1e9
            })
            .collect());
    }
    let numbers = match values.data_type().is_temporal() {
        true => cast(&cast(values, &DataType::Timestamp(TimeUnit::Second, None))?, &DataType::Int64)?,
        false => values.clone(),
    };
    Ok(cast(&numbers, &DataType::Float64)?
        .as_primitive::<Float64Type>()
        .iter()
        .map(Option::unwrap_or_default)
        .collect())
}

impl ScalarUDFImpl for Bounded {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn aliases(&self) -> &[String] {
        self.inner.aliases()
    }

    fn signature(&self) -> &Signature {
        self.inner.signature()
    }

    fn coerce_types(&self, kinds: &[DataType]) -> Result<Vec<DataType>> {
        self.inner.coerce_types(kinds)
    }

    fn return_type(&self, kinds: &[DataType]) -> Result<DataType> {
        self.inner.return_type(kinds)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        self.inner.return_field_from_args(args)
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.bytes(&ColumnarValue::values_to_arrays(&args.args)?)? > self.bytes_max as f64 {
            return Err(Error::exhausted(format!(
                "{}() would make more than {} bytes at once.",
                self.name(),
                self.bytes_max
            ))
            .into());
        }
        self.inner.invoke_with_args(args)
    }
}
