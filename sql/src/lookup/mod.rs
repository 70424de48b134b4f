//! The lookup join: each left row meets a state table's row as it stood at that row's time.
//!
//! The binder plans the table as a `LookupSource`. `rewrite` turns the join around it into a
//! `LookupJoin`, and `exec` runs that by fetching only the keys that the left rows hold.
//! `key_join` makes one of an ordinary join that meets few keys. `as_of` is the join to the nearest row in time.

pub(crate) mod as_of;
pub(crate) mod exec;
pub(crate) mod join;
pub(crate) mod node;
pub(crate) mod rewrite;

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use asofdb_catalog::model::column::query_schema;
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::Table;
use asofdb_catalog::scan::read_log::ReadLog;
use asofdb_catalog::state::history::table::StateTable;
use asofdb_catalog::store::Store;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::TableType;
use datafusion::error::Result;
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;

use crate::parse::Clause;

/// Says which rows a reader may see, given all their columns. It blocks.
pub(crate) type RowTest = Arc<dyn Fn(&[ArrayRef]) -> asofdb_catalog::model::error::Result<BooleanArray> + Send + Sync>;

/// The right side of a lookup join. It is never scanned, but lets the optimiser drop the
/// columns that the query does not use.
#[derive(Clone)]
pub(crate) struct LookupSource {
    store: Arc<Store>,
    state: Arc<StateTable>,
    /// The definition whose columns are read.
    pub(crate) table: Arc<Table>,
    /// No row is looked up later than this.
    pub(crate) latest: CommitId,
    clause: Clause,
    /// `TIMESTAMPTZ` in the query's zone.
    zoned_time: DataType,
    pub(crate) schema: SchemaRef,
    /// Where a write notes the keys that it looks up.
    pub(crate) log: Option<Arc<ReadLog>>,
    /// A row that fails it is not found.
    pub(crate) policy: Option<RowTest>,
}

impl LookupSource {
    pub(crate) fn new(
        store: Arc<Store>,
        (state, table): (Arc<StateTable>, Arc<Table>),
        latest: CommitId,
        clause: Clause,
        zoned_time: DataType,
    ) -> Self {
        let in_zone = |field: &FieldRef| match field.data_type() {
            DataType::Timestamp(_, Some(_)) => field.as_ref().clone().with_data_type(zoned_time.clone()),
            _ => field.as_ref().clone(),
        };
        let schema =
            Arc::new(Schema::new(query_schema(&table.columns).fields().iter().map(in_zone).collect::<Fields>()));
        Self { state, store, table, latest, clause, zoned_time, schema, log: None, policy: None }
    }

    /// The indexes of the key columns.
    fn key(&self) -> impl Iterator<Item = usize> + '_ {
        self.table.key().iter().filter_map(|name| self.schema.index_of(name).ok())
    }
}

impl fmt::Debug for LookupSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.table.name)
    }
}

#[async_trait]
impl TableProvider for LookupSource {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(EmptyExec::new(datafusion::common::project_schema(&self.schema, projection)?)))
    }
}
