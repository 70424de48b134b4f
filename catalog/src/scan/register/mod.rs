//! A register at a commit: its rows with `_commit` up to that one, wherever they are now.
//!
//! Rows are in commit order, so time travel needs no old Iceberg snapshot.
//!
//! DataFusion's `ParquetSource` decodes every value, or else is slower still on scattered rows. This scan decodes one
//! column at a time, judges a condition once for each entry of a dictionary, and makes Arrow arrays only of the rows
//! that pass. Nothing decoded is cached, so time follows the work at any size.
//!
//! A condition's error counts only on a row that it would reach, since a dictionary also has the values of later
//! commits.
//!
//! | Module | Job |
//! |---|---|
//! | `exec`, `partition` | The plan node, and one core's share of its work |
//! | `share` | One worker's share, and how it gets there |
//! | `condition`, `bounds` | What rows must meet, and which files and row groups cannot |
//! | `group`, `file` | Decoding a row group a column at a time, for the rows that are left |

mod bounds;
mod condition;
pub mod exec;
pub(crate) mod file;
mod group;
mod partition;
pub mod share;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, Statistics};
use datafusion::datasource::TableType;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use datafusion::physical_expr::create_physical_expr;

use super::changes::ChangesScan;
use super::state::nodes::Plan;
use crate::model::column::query_schema;
use crate::model::error::Error;
use crate::model::ids::{CommitId, Position};
use crate::model::table::Table;
use crate::register::{Piece, Register};
use condition::Condition;
use exec::RegisterScanExec;
use file::Footers;

/// A register at one commit, for DataFusion.
#[derive(Clone, Debug)]
pub(crate) struct RegisterScan {
    register: Arc<Register>,
    /// The definition whose columns it gives.
    table: Arc<Table>,
    at: CommitId,
    /// Rows that were reverted by this commit are left out.
    pub counted_at: CommitId,
    schema: SchemaRef,
    footers: Arc<Footers>,
}

/// The register that a provider reads, whether its rows or its changes.
pub fn scanned_register(provider: &dyn TableProvider) -> Option<&Arc<Table>> {
    let of_changes = || provider.downcast_ref::<ChangesScan>().map(|scan| &scan.source.table);
    provider
        .downcast_ref::<RegisterScan>()
        .map(|scan| &scan.table)
        .or_else(of_changes)
        .filter(|table| table.is_register())
}

impl RegisterScan {
    pub(crate) fn new(register: Arc<Register>, table: Arc<Table>, at: CommitId, footers: Arc<Footers>) -> Self {
        Self { schema: query_schema(&table.columns), register, table, at, counted_at: at, footers }
    }

    fn pieces(&self) -> Vec<Piece> {
        self.register.pieces_that_count(Position::default(), self.at, self.counted_at).collect()
    }
}

#[async_trait]
impl TableProvider for RegisterScan {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn statistics(&self) -> Option<Statistics> {
        let places: Vec<usize> = (0..self.table.columns.len()).collect();
        self.statistics_of(&self.pieces(), &places).ok()
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let has_subquery = |expr: &Expr| {
            Ok(matches!(expr, Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_) | Expr::SetComparison(_)))
        };
        let pushdown = |filter: &&Expr| {
            Ok(match filter.is_volatile() || filter.contains_outer() || filter.exists(has_subquery)? {
                true => TableProviderFilterPushDown::Unsupported,
                false => TableProviderFilterPushDown::Exact,
            })
        };
        filters.iter().map(pushdown).collect()
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        // The pieces are taken before the horizon is read. The horizon moves before rows go, so missing rows are noticed.
        let (pieces, horizon) = (self.pieces(), self.register.horizon());
        if self.at < horizon {
            return Err(Error::retired(&self.table.name, horizon).into());
        }
        self.register.check_is_whole(self.at)?;
        let schema = DFSchema::try_from(self.schema.clone())?;
        let conditions = filters
            .iter()
            .map(|filter| Ok(Condition::required(create_physical_expr(filter, &schema, session.execution_props())?)));
        let (conditions, cores) = (conditions.collect::<Result<_>>()?, session.config().target_partitions());
        let places = projection.cloned().unwrap_or_else(|| (0..self.table.columns.len()).collect());
        Ok(Arc::new(RegisterScanExec::new((self.clone(), pieces), places, conditions, limit, cores)?))
    }
}
