//! `changes` in a query.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::datasource::TableType;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{TryStreamExt, stream};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::named_keys::{key_pushdown, named_keys};
use super::state::nodes::Plan;
use crate::model::error::Error;
use crate::model::ids::{CommitId, Position};
use crate::state::history::gaps::check_gaps;
use crate::state::history::source::{ChangeSource, Reading};

/// The table function `changes`, for DataFusion.
#[derive(Clone, Debug)]
pub struct ChangesScan {
    pub source: ChangeSource,
    pub after: CommitId,
    pub through: CommitId,
}

#[async_trait]
impl TableProvider for ChangesScan {
    fn schema(&self) -> SchemaRef {
        self.source.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(key_pushdown(&self.source.table, filters))
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let mut keys = None;
        if let Some(state) = self.source.state() {
            state.reach(self.through).await?;
            keys = named_keys(&self.source.table, session, filters)?;
            let (table, commits) = (&self.source.table, self.after.next()..=self.through);
            check_gaps(state.gaps(), commits, table, keys.as_deref().filter(|_| state.always_had_key_of(table)))?;
        }
        let columns = projection.cloned().unwrap_or_else(|| (0..self.source.schema.fields().len()).collect());
        let schema = Arc::new(self.source.schema.project(&columns)?);
        let partition = Arc::new(Partition { scan: self.clone(), columns, keys, schema: schema.clone() });
        Ok(Arc::new(StreamingTableExec::try_new(schema, vec![partition], None, [], false, limit)?))
    }
}

#[derive(Debug)]
struct Partition {
    scan: ChangesScan,
    columns: Vec<usize>,
    keys: Option<Vec<ArrayRef>>,
    schema: SchemaRef,
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (ChangesScan { source, after, through }, stop) = (&self.scan, CancellationToken::new());
        let reading = Reading::new(&self.columns, Position::end_of(*after), *through, &stop);
        let reader = source.read_for_user(Reading { keys: self.keys.clone(), ..reading });
        let batches = stream::try_unfold((reader, stop.drop_guard()), async |(reader, abandon)| {
            let mut reader = reader?;
            let (rows, reader) = spawn_blocking(asofdb_meter::carry(move || (reader(), reader))).await?;
            Ok::<_, Error>(rows?.map(|rows| (rows.batch, (Ok(reader), abandon))))
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches.err_into()))
    }
}

/// DataFusion would deal the batches of one stream out to several cores, and so shuffle them.
/// Changes mean most in their order, and reading them is the slow part anyway.
#[derive(Debug)]
pub struct KeepChangesInOrder;

impl PhysicalOptimizerRule for KeepChangesInOrder {
    fn name(&self) -> &str {
        "keep_changes_in_order"
    }

    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let undeal = |node: Plan| match node.downcast_ref::<RepartitionExec>() {
            Some(deal)
                if matches!(deal.partitioning(), Partitioning::RoundRobinBatch(_)) && is_one_stream(deal.input()) =>
            {
                Ok(Transformed::yes(deal.input().clone()))
            }
            _ => Ok(Transformed::no(node)),
        };
        Ok(plan.transform_up(undeal)?.data)
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn is_one_stream(plan: &Plan) -> bool {
    match plan.children().as_slice() {
        [only] => is_one_stream(only),
        _ => plan.is::<StreamingTableExec>(),
    }
}
