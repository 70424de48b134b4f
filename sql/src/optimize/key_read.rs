//! Answers a query for the columns of one key without optimising it, which would take longer than the read.
//!
//! The query is still bound each time, so its rights, its point and its receipt are those of any other.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::text_types::UUID;
use asofdb_catalog::scan::state::StateScan;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator};

/// A query for the plain columns of one key, which needs no optimiser.
pub(crate) struct KeyRead {
    scan: StateScan,
    key: Vec<ArrayRef>,
    columns: Vec<usize>,
    pub schema: SchemaRef,
}

impl KeyRead {
    /// `None` unless the plan selects plain columns of a state table, where its key equals constants.
    pub(crate) fn of(plan: &LogicalPlan) -> Option<Self> {
        let LogicalPlan::Projection(projection) = plan else { return None };
        let LogicalPlan::Filter(filter) = projection.input.as_ref() else { return None };
        let mut source = filter.input.as_ref();
        while let LogicalPlan::SubqueryAlias(alias) = source {
            source = &alias.input;
        }
        let LogicalPlan::TableScan(table) = source else { return None };
        let scan = source_as_provider(&table.source).ok()?.downcast_ref::<StateScan>()?.clone();
        let place = |expr: &Expr| filter.input.schema().maybe_index_of_column(expr.try_as_col()?);
        let (table, conditions) = (scan.point().0, split_conjunction(&filter.predicate));
        let value_of = |name: &String| {
            let column = table.column_index(name)?;
            let value = conditions.iter().find_map(|condition| match condition {
                Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) if place(left) == Some(column) => {
                    right.as_literal()
                }
                _ => None,
            })?;
            let (given, kind) = (value.data_type(), table.columns[column].kind.arrow());
            // A whole number that does not fit turns into NULL, and finds nothing.
            let is_exact = (given == kind && !kind.is_floating())
                || (given.is_integer() && kind.is_integer())
                || ((given.is_string() || given == UUID) && kind.is_string());
            cast(&value.to_array().ok().filter(|_| is_exact)?, &kind).ok()
        };
        let key =
            table.key().iter().map(value_of).collect::<Option<Vec<_>>>().filter(|key| key.len() == conditions.len())?;
        let columns =
            projection.expr.iter().map(|expr| place(if let Expr::Alias(alias) = expr { &alias.expr } else { expr }));
        Some(Self { columns: columns.collect::<Option<_>>()?, schema: Arc::clone(plan.schema().inner()), scan, key })
    }

    pub(crate) async fn run(self) -> Result<RecordBatch> {
        self.scan.read_key(&self.key, &self.columns, &self.schema).await
    }
}
