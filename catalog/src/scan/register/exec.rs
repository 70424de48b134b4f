//! The plan node that reads a register, and applies the query's conditions on the way.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Statistics;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::filter_pushdown::{ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, SortOrderPushdownResult,
};
use futures::{TryStreamExt, stream};

use super::RegisterScan;
use super::condition::Condition;
use super::partition::{BATCH_ROWS, Partition};
use crate::model::error::Error;
use crate::register::Piece;
use crate::scan::state::nodes::Plan;

/// The plan node that reads a register.
#[derive(Clone, Debug)]
pub struct RegisterScanExec {
    pub(super) scan: RegisterScan,
    pub(super) pieces: Arc<[Piece]>,
    /// The columns that it gives, by their places in the table.
    pub(super) places: Vec<usize>,
    pub(super) conditions: Vec<Arc<Condition>>,
    /// The query's `LIMIT`, if the scan may stop at that many rows.
    pub(super) limit: Option<usize>,
    pub(super) is_newest_first: bool,
    pub(super) metrics: ExecutionPlanMetricsSet,
    /// `(step, first)`: of a large file's row groups, it reads every `step`th from `first` on. Other workers read the rest.
    pub(super) stride: (usize, usize),
    statistics: Arc<Statistics>,
    properties: Arc<PlanProperties>,
}

impl RegisterScanExec {
    pub(super) fn new(
        (scan, pieces): (RegisterScan, Vec<Piece>),
        places: Vec<usize>,
        conditions: Vec<Arc<Condition>>,
        limit: Option<usize>,
        cores: usize,
    ) -> Result<Self> {
        let mut statistics = scan.statistics_of(&pieces, &places)?;
        if !conditions.is_empty() || limit.is_some() {
            statistics = statistics.to_inexact();
        }
        let partitions = pieces.iter().map(Piece::rows).sum::<usize>().div_ceil(BATCH_ROWS).clamp(1, cores.max(1));
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(scan.schema.project(&places)?)),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Ok(Self {
            scan,
            pieces: pieces.into(),
            places,
            conditions,
            limit,
            is_newest_first: false,
            stride: (1, 0),
            metrics: ExecutionPlanMetricsSet::new(),
            statistics: Arc::new(statistics),
            properties: Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative)),
        })
    }

    pub(super) fn partitions(&self) -> usize {
        self.properties.partitioning.partition_count()
    }

    pub(super) fn with_partitions(self, count: usize) -> Self {
        let properties =
            PlanProperties::clone(&self.properties).with_partitioning(Partitioning::UnknownPartitioning(count));
        Self { properties: Arc::new(properties), ..self }
    }

    fn over_the_table(&self, filter: Arc<dyn PhysicalExpr>) -> Result<Arc<dyn PhysicalExpr>> {
        let moved = filter.transform_up(|expr| {
            Ok(match expr.downcast_ref::<Column>() {
                Some(column) => {
                    let place = self.places[column.index()];
                    Transformed::yes(Arc::new(Column::new(self.scan.schema.field(place).name(), place)) as _)
                }
                None => Transformed::no(expr),
            })
        });
        Ok(moved?.data)
    }
}

impl DisplayAs for RegisterScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let (RegisterScan { table, at, .. }, schema) = (&self.scan, self.schema());
        let names: Vec<&str> = schema.fields().iter().map(|field| field.name().as_str()).collect();
        write!(f, "RegisterScanExec: table={}, commit={at}, columns=[{}]", table.name, names.join(", "))?;
        self.conditions.iter().try_for_each(|condition| write!(f, ", filter={}", condition.expr))
    }
}

impl ExecutionPlan for RegisterScanExec {
    fn name(&self) -> &str {
        "RegisterScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = stream::try_unfold(Box::new(Partition::new(self.clone(), partition)), async |mut partition| {
            Ok::<_, Error>(partition.next_batch().await?.map(|batch| (batch, partition)))
        });
        Ok(make_cooperative(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.err_into()))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        Ok(match partition.filter(|_| self.partitions() > 1) {
            Some(_) => Arc::new(Statistics::clone(&self.statistics).to_inexact()),
            None => self.statistics.clone(),
        })
    }

    /// Takes the offered filters as optional conditions. It reports them as unsupported, so a later node applies them too.
    fn handle_child_pushdown_result(
        &self,
        _: FilterPushdownPhase,
        offered: ChildPushdownResult,
        _: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Plan>> {
        if self.limit.is_some() {
            return Ok(FilterPushdownPropagation::all_unsupported(offered));
        }
        let mut node = self.clone();
        for offer in &offered.parent_filters {
            node.conditions.push(Condition::optional(self.over_the_table(offer.filter.clone())?));
        }
        Ok(FilterPushdownPropagation::all_unsupported(offered).with_updated_node(Arc::new(node) as Plan))
    }

    /// Times and ids mostly grow, so a search for the greatest can soon pass over the older files.
    fn try_pushdown_sort(&self, order: &[PhysicalSortExpr]) -> Result<SortOrderPushdownResult<Plan>> {
        Ok(match self.limit.is_none() && order.first().is_some_and(|first| first.options.descending) {
            true => {
                SortOrderPushdownResult::Inexact { inner: Arc::new(Self { is_newest_first: true, ..self.clone() }) }
            }
            false => SortOrderPushdownResult::Unsupported,
        })
    }
}
