//! Answers a query of one key without optimising it, which would take longer than the read.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, SchemaRef};
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::column::{Column, ColumnType};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::Table;
use asofdb_catalog::model::text_types::UUID;
use asofdb_catalog::scan::state::StateScan;
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, plan_datafusion_err};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, FetchType, LogicalPlan, Operator, SkipType, ident};

use super::guards::guarded;
use super::planner::Planner;

/// A value is worked out anew wherever it is named, which must not double at each level of nested queries.
const COPIED_BYTES_MAX: usize = 1 << 20;
/// What a prepared statement may hold without its being counted as memory of its sender.
const KEPT_BYTES_MAX: usize = 16 << 10;

/// A query of the row of one key, which needs no optimiser.
#[derive(Clone)]
pub(crate) struct KeyRead {
    scan: StateScan,
    key: Vec<KeyPart>,
    /// What else the row must meet. Like `values`, it names the table's own columns.
    condition: Option<Expr>,
    values: Vec<Expr>,
    pub schema: SchemaRef,
    planner: Arc<Planner>,
}

#[derive(Clone)]
enum KeyPart {
    Value(ArrayRef),
    /// The place of one that is not bound yet, and the column's type.
    Parameter(usize, DataType),
}

/// A query's values and conditions, in terms of a node further and further down its plan.
struct Lowered {
    values: Vec<Expr>,
    /// The outermost first.
    conditions: Vec<Expr>,
    copied_bytes: usize,
}

fn size_of_part(part: &Expr) -> usize {
    part.as_literal().map_or(size_of::<Expr>(), |value| value.size())
}

impl Lowered {
    /// Replaces each column of `schema` by what `source` gives for its place.
    fn lower(&mut self, schema: &DFSchema, source: impl Fn(usize) -> Expr) -> Option<()> {
        let mut replace = |expr: Expr| {
            let Expr::Column(column) = &expr else { return Ok(Transformed::no(expr)) };
            let new = source(schema.index_of_column(column)?).unalias();
            new.apply(|part| {
                self.copied_bytes += size_of_part(part);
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

    /// Whether it serves later runs: it is small, and each of `count` parameters is a part of the key.
    pub(crate) fn is_worth_keeping(&self, count: usize) -> bool {
        let (mut bytes, mut has_parameter) = (0, false);
        for expr in self.values.iter().chain(&self.condition) {
            let _ = expr.apply(|part| {
                bytes += size_of_part(part);
                has_parameter |= matches!(part, Expr::Placeholder(_));
                Ok(TreeNodeRecursion::Continue)
            });
        }
        let is_in_key = |place| self.key.iter().any(|part| matches!(part, KeyPart::Parameter(own, _) if *own == place));
        bytes <= KEPT_BYTES_MAX && !has_parameter && (0..count).all(is_in_key)
    }

    /// For one run of a read that was kept.
    pub(crate) fn bound(&self, parameters: &[ArrayRef], commit: CommitId) -> Result<Self> {
        let key = self.key.iter().map(|part| match part {
            KeyPart::Parameter(place, kind) => Ok(KeyPart::Value(cast(&parameters[*place], kind)?)),
            value => Ok(value.clone()),
        });
        Ok(Self { key: key.collect::<Result<_>>()?, scan: self.scan.clone().at(commit), ..self.clone() })
    }

    pub(crate) async fn run(self) -> Result<RecordBatch> {
        let key = self.key.into_iter().map(|part| match part {
            KeyPart::Value(value) => Ok(value),
            KeyPart::Parameter(..) => Err(Error::internal("A parameter of a key is not bound.")),
        });
        let key = key.collect::<Result<Vec<_>>>()?;
        let (whole, mut columns) = (self.scan.schema(), Vec::new());
        for column in self.values.iter().chain(&self.condition).flat_map(Expr::column_refs) {
            columns.push(whole.index_of(&column.name)?);
        }
        columns.sort_unstable();
        columns.dedup();
        let row = self.scan.read_key(&key, &columns, &Arc::new(whole.project(&columns)?)).await?;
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
fn take_key(table: &Table, name: &str, conditions: &mut Vec<Expr>) -> Option<KeyPart> {
    let column = &table.columns[table.column_index(name)?];
    let (place, part) = conditions.iter().enumerate().find_map(|(place, condition)| {
        let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return None };
        Some((place, key_part(column, left, right).or_else(|| key_part(column, right, left))?))
    })?;
    conditions.remove(place);
    Some(part)
}

fn key_part(column: &Column, named: &Expr, value: &Expr) -> Option<KeyPart> {
    // The translator makes such a cast only where it changes no value.
    fn uncast(expr: &Expr) -> &Expr {
        if let Expr::Cast(cast) = expr { &cast.expr } else { expr }
    }
    let (kind, is_column) =
        (column.kind.arrow(), |expr: &Expr| expr.try_as_col().is_some_and(|own| own.name == column.name));
    // A whole number that does not fit turns into NULL, and finds nothing.
    let is_exact =
        |given: &DataType| (*given == kind && !kind.is_floating()) || (given.is_integer() && kind.is_integer());
    if let Expr::Placeholder(Placeholder { id, field: Some(field) }) = uncast(value) {
        // Text that stands for another type may be spelled in several ways.
        let given = field.data_type();
        let is_plain =
            if kind.is_string() { given.is_string() && column.kind == ColumnType::Varchar } else { is_exact(given) };
        let place = id.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)?;
        return (is_plain && is_column(uncast(named))).then_some(KeyPart::Parameter(place, kind));
    }
    let value = value.as_literal().filter(|_| is_column(named))?;
    let given = value.data_type();
    let is_fit = is_exact(&given) || ((given.is_string() || given == UUID) && kind.is_string());
    cast(&value.to_array().ok().filter(|_| is_fit)?, &kind).ok().map(KeyPart::Value)
}
