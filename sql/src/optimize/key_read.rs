//! Answers a query of one key without optimising it, which would take longer than the read.
//!
//! The query is still bound each time, so its rights, its point and its receipt are those of any other.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::table::Table;
use asofdb_catalog::model::text_types::UUID;
use asofdb_catalog::scan::state::StateScan;
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, plan_datafusion_err};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, FetchType, LogicalPlan, Operator, SkipType, ident};

use super::guards::guarded;
use super::planner::Planner;

/// A value is worked out anew wherever it is named, which must not double at each level of nested queries.
const COPIED_BYTES_MAX: usize = 1 << 20;

/// A query of the row of one key, which needs no optimiser.
pub(crate) struct KeyRead {
    scan: StateScan,
    key: Vec<ArrayRef>,
    /// What else the row must meet. Like `values`, it names the table's own columns.
    condition: Option<Expr>,
    values: Vec<Expr>,
    pub schema: SchemaRef,
    planner: Arc<Planner>,
}

/// A query's values and conditions, in terms of a node further and further down its plan.
struct Lowered {
    values: Vec<Expr>,
    /// The outermost first.
    conditions: Vec<Expr>,
    copied_bytes: usize,
}

impl Lowered {
    /// Replaces each column of `schema` by what `source` gives for its place.
    fn lower(&mut self, schema: &DFSchema, source: impl Fn(usize) -> Expr) -> Option<()> {
        let mut replace = |expr: Expr| {
            let Expr::Column(column) = &expr else { return Ok(Transformed::no(expr)) };
            let new = source(schema.index_of_column(column)?).unalias();
            new.apply(|part| {
                self.copied_bytes += part.as_literal().map_or(size_of::<Expr>(), |value| value.size());
                Ok(TreeNodeRecursion::Continue)
            })?;
            let is_fit = self.copied_bytes <= COPIED_BYTES_MAX && !new.is_volatile();
            is_fit.then(|| Transformed::yes(new)).ok_or_else(|| plan_datafusion_err!("It needs a plan."))
        };
        for expr in self.values.iter_mut().chain(&mut self.conditions) {
            *expr = std::mem::take(expr).transform_up(&mut replace).ok()?.data;
        }
        Some(())
    }
}

impl KeyRead {
    /// `None` unless the plan only filters and projects a state table, where its key equals constants.
    pub(crate) fn of(plan: &LogicalPlan, planner: &Arc<Planner>) -> Option<Self> {
        let mut leaf = plan;
        while let [input] = leaf.inputs()[..] {
            leaf = input;
        }
        let LogicalPlan::TableScan(table) = leaf else { return None };
        let scan = source_as_provider(&table.source).ok()?.downcast_ref::<StateScan>()?.clone();
        // The result's own names need not differ, so its values are taken by place.
        let LogicalPlan::Projection(result) = plan else { return None };
        let values = Vec::from_iter(result.expr.iter().map(|value| value.clone().unalias()));
        let (mut query, mut node) = (Lowered { values, conditions: Vec::new(), copied_bytes: 0 }, &*result.input);
        while let [input] = node.inputs()[..] {
            match node {
                LogicalPlan::Projection(own) => query.lower(&own.schema, |place| own.expr[place].clone())?,
                LogicalPlan::SubqueryAlias(own) => {
                    query.lower(&own.schema, |place| input.schema().qualified_field(place).into())?
                }
                LogicalPlan::Filter(own) if !own.predicate.is_volatile() => {
                    query.conditions.extend(split_conjunction(&own.predicate).into_iter().rev().cloned())
                }
                LogicalPlan::Limit(own) if query.conditions.is_empty() => {
                    let cut = (own.get_skip_type().ok()?, own.get_fetch_type().ok()?);
                    matches!(cut, (SkipType::Literal(0), FetchType::Literal(None | Some(1..)))).then_some(())?
                }
                _ => return None,
            }
            node = input;
        }
        (table.filters.is_empty() && table.fetch.is_none()).then_some(())?;
        query.lower(&table.projected_schema, |place| ident(table.projected_schema.field(place).name()))?;
        let Lowered { values, mut conditions, .. } = query;
        let key = scan.point().0.key().iter().map(|name| take_key(scan.point().0, name, &mut conditions));
        let (key, schema) = (key.collect::<Option<_>>()?, Arc::clone(plan.schema().inner()));
        Some(Self {
            condition: conjunction(conditions.into_iter().rev()),
            key,
            scan,
            values,
            schema,
            planner: planner.clone(),
        })
    }

    pub(crate) async fn run(self) -> Result<RecordBatch> {
        let (whole, mut columns) = (self.scan.schema(), Vec::new());
        for column in self.values.iter().chain(&self.condition).flat_map(Expr::column_refs) {
            columns.push(whole.index_of(&column.name)?);
        }
        columns.sort_unstable();
        columns.dedup();
        let row = self.scan.read_key(&self.key, &columns, &Arc::new(whole.project(&columns)?)).await?;
        let passes = match self.condition.filter(|_| row.num_rows() > 0) {
            Some(condition) => self
                .planner
                .evaluate(guarded(condition, true)?, &row)?
                .as_boolean_opt()
                .is_some_and(|own| own.true_count() > 0),
            None => row.num_rows() > 0,
        };
        if !passes {
            return Ok(RecordBatch::new_empty(self.schema));
        }
        let values = self.values.into_iter().map(|value| self.planner.evaluate(value, &row));
        Ok(relabel(&values.collect::<Result<Vec<_>>>()?, &self.schema, 1)?)
    }
}

/// Takes out the condition that gives a key column its value.
fn take_key(table: &Table, name: &str, conditions: &mut Vec<Expr>) -> Option<ArrayRef> {
    let (place, value) = conditions.iter().enumerate().find_map(|(place, condition)| {
        let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return None };
        let named = |column: &Expr| column.try_as_col().is_some_and(|column| column.name == name);
        Some((place, if named(left) { right.as_literal() } else { left.as_literal().filter(|_| named(right)) }?))
    })?;
    let (given, kind) = (value.data_type(), table.columns[table.column_index(name)?].kind.arrow());
    // A whole number that does not fit turns into NULL, and finds nothing.
    let is_exact = (given == kind && !kind.is_floating())
        || (given.is_integer() && kind.is_integer())
        || ((given.is_string() || given == UUID) && kind.is_string());
    let key = cast(&value.to_array().ok().filter(|_| is_exact)?, &kind).ok()?;
    conditions.remove(place);
    Some(key)
}
