//! Compiles the query of a materialized view into steps.
//!
//! Joins keep the order in which they were written, but for those that would have no key. The plan must be the same at each
//! start, whatever the tables hold by then, or the steps' memory would have to be derived again.

mod aggregate;
mod join;
mod node;
mod order;
pub(crate) mod table;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::state::history::feed::{Feed, FeedStep};
use asofdb_catalog::state::history::view::steps::Steps;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, TableSource};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_plan::execute_stream;
use futures::TryStreamExt;

use self::node::{Node, Physical};
use super::feeds::{check_is_steady, check_lookup_point, lookup_of, source_of, unnesting};
use crate::bind::plans::FeedSource;
use crate::lookup::LookupSource;
use crate::lookup::join::Lookup;
use crate::optimize::planner::Planner;
use crate::optimize::shared::Shared;
use crate::translate::scope::Purpose;

/// Of a series in `FROM`, which is worked out once and kept in memory.
const SERIES_ROWS_MAX: usize = 1_000_000;

struct Compiler<'a> {
    planner: &'a Planner,
    steps: Steps,
    /// The rows of each series, by its source.
    series: HashMap<usize, Vec<RecordBatch>>,
    /// What is read in several places, by the id of its `Shared` node.
    shared: HashMap<u64, Node>,
}

fn refusal(what: &str) -> Error {
    Purpose::Materialize.cannot_have(what)
}

fn identity(source: &Arc<dyn TableSource>) -> usize {
    Arc::as_ptr(source).cast::<()>() as usize
}

/// Gives the steps of a query, and the last of them.
async fn compile(plan: LogicalPlan, planner: &Planner) -> Result<(Steps, Node)> {
    let mut scans = Vec::new();
    plan.apply(|node| {
        match node {
            LogicalPlan::TableScan(scan) if source_of(scan).is_none() && LookupSource::of(node).is_none() => {
                scans.push(scan.source.clone())
            }
            LogicalPlan::RecursiveQuery(_) => return Err(refusal("a recursive query").into()),
            _ => {}
        }
        check_is_steady(node, Purpose::Materialize)?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    let mut series = HashMap::new();
    for source in scans {
        let physical = source_as_provider(&source)?.scan(&planner.state, None, &[], None).await?;
        let (mut batches, mut rows, mut count) = (execute_stream(physical, planner.state.task_ctx())?, Vec::new(), 0);
        while let Some(batch) = batches.try_next().await? {
            count += batch.num_rows();
            rows.push(
                Some(batch)
                    .filter(|_| count <= SERIES_ROWS_MAX)
                    .ok_or_else(|| refusal("a series of more than a million rows"))?,
            );
        }
        series.insert(identity(&source), rows);
    }
    let mut compiler = Compiler { planner, steps: Steps::default(), series, shared: HashMap::new() };
    let node = compiler.node(&planner.optimize_for_view(plan)?)?;
    Ok((compiler.steps, node))
}

impl Compiler<'_> {
    fn physical(&self, expr: &Expr, schema: &DFSchema) -> Result<Physical> {
        Ok(create_physical_expr(expr, schema, self.planner.state.execution_props())?)
    }

    fn all_physical<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>, schema: &DFSchema) -> Result<Vec<Physical>> {
        exprs.into_iter().map(|expr| self.physical(expr, schema)).collect()
    }

    /// Its columns are those of the plan, in their order.
    fn node(&mut self, plan: &LogicalPlan) -> Result<Node> {
        Ok(match plan {
            LogicalPlan::TableScan(scan) => self.scan(scan)?,
            LogicalPlan::EmptyRelation(own) => self.constant(plan, &vec![Vec::new(); own.produce_one_row.into()])?,
            LogicalPlan::Values(own) => self.constant(plan, &own.values)?,
            LogicalPlan::Projection(own) => {
                let (input, exprs) = (self.node(&own.input)?, self.all_physical(&own.expr, own.input.schema())?);
                input.project(&mut self.steps, exprs)?
            }
            LogicalPlan::Filter(own) => {
                let (input, predicate) = (self.window_under(own)?, self.physical(&own.predicate, own.input.schema())?);
                input.filter(&mut self.steps, predicate)
            }
            LogicalPlan::Union(own) => {
                let branches =
                    own.inputs.iter().map(|branch| Ok(self.node(branch)?.step)).collect::<Result<Vec<_>>>()?;
                Node::unkeyed(self.steps.union(&branches))
            }
            LogicalPlan::Unnest(own) => {
                let input = self.node(&own.input)?;
                Node::unkeyed(self.steps.map(input.step, unnesting(own)))
            }
            LogicalPlan::Join(own) => self.join(own)?,
            LogicalPlan::Aggregate(own) => self.aggregate(own)?,
            LogicalPlan::Window(own) => self.window(own, None)?,
            LogicalPlan::Limit(own) => self.limit(own)?,
            _ if let Some(join) = lookup_of(plan) => {
                check_lookup_point(join, Purpose::Materialize)?;
                let (input, lookup) = (self.node(&join.left)?, Arc::new(Lookup::new(join, &self.planner.state)?));
                Node { step: self.steps.map(input.step, FeedStep::Lookup(lookup)), ..input }
            }
            _ if let Some(node) = Shared::of(plan).and_then(|shared| self.shared.get(&shared.id)) => node.clone(),
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Sort(_) | LogicalPlan::Extension(_) => {
                let node = self.node(plan.inputs()[0])?;
                self.shared.extend(Shared::of(plan).map(|shared| (shared.id, node.clone())));
                node
            }
            other => return Err(refusal(&other.display().to_string())),
        })
    }

    fn scan(&mut self, scan: &TableScan) -> Result<Node> {
        let all = scan.source.schema();
        let columns = scan.projection.clone().unwrap_or_else(|| (0..all.fields().len()).collect());
        let Some(FeedSource { source, rows_key, .. }) = source_of(scan) else {
            let rows = arrow::compute::concat_batches(&all, &self.series[&identity(&scan.source)])?;
            return Ok(Node::unkeyed(self.steps.constant(rows.project(&columns)?)));
        };
        let key = match rows_key {
            Some(key) => key.clone(),
            None if source.is_changes() => Vec::new(),
            None => SYSTEM_COLUMNS[..2].iter().map(|name| (*name).to_owned()).collect(),
        };
        let places = key.iter().map(|name| columns.iter().position(|column| all.field(*column).name() == name));
        let keys = places.collect::<Option<_>>().filter(|_| !key.is_empty()).into_iter().collect();
        Ok(Node {
            step: self.steps.source(Feed { source: source.clone(), columns, steps: Vec::new() }, rows_key.is_some())?,
            keys,
        })
    }

    fn constant(&mut self, plan: &LogicalPlan, rows: &[Vec<Expr>]) -> Result<Node> {
        let (schema, nothing) = (plan.schema().inner(), relabel(&[], &Arc::new(Schema::empty()), 1)?);
        let value = |row: &Vec<Expr>, place: usize| match row.get(place) {
            Some(expr) => Ok(ScalarValue::try_from_array(&self.planner.evaluate(expr.clone(), &nothing)?, 0)?),
            None => Ok::<_, Error>(ScalarValue::try_from(schema.field(place).data_type())?),
        };
        let column = |place: usize| match rows.is_empty() {
            true => Ok(arrow::array::new_empty_array(schema.field(place).data_type())),
            false => {
                Ok(ScalarValue::iter_to_array(rows.iter().map(|row| value(row, place)).collect::<Result<Vec<_>>>()?)?)
            }
        };
        let columns = (0..schema.fields().len()).map(column).collect::<Result<Vec<_>>>()?;
        let step = self.steps.constant(relabel(&columns, schema, rows.len())?);
        Ok(Node { step, keys: (rows.len() <= 1).then(Default::default).into_iter().collect() })
    }
}
