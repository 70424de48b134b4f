//! Orders joins by their estimated sizes, where DataFusion keeps the order in which they were written.
//!
//! Among inner joins, the pair that gives the fewest rows is joined first. Each join then builds its table of the smaller
//! side, whose keys thin out the scans of the other.
//!
//! The smaller side of each join is built, once for all cores. Its keys become a bitmap, which the scans of the other
//! side test before they decode anything else.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, NullEquality};
use datafusion::error::Result;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Join, JoinConstraint, JoinType, LogicalPlan, Projection};
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerContext, OptimizerRule};

use super::estimate::{Domain, Estimate, Estimator, OTHER_SHARE, joined_rows};

/// A side that is wrongly taken for small is built in memory, so this errs on the large side.
const ESTIMATOR: Estimator = Estimator { equal_share: 0.1 };
/// The most tables that are put in order at once, since the work grows with the cube of their number.
const TABLES_MAX: usize = 24;

/// A bit for each of the tables that are being ordered.
pub(crate) type Tables = u32;

/// Takes a plan that is optimised already.
pub(super) fn order_joins(plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<LogicalPlan> {
    if !plan.exists(|node| Ok(matches!(node, LogicalPlan::Join(_))))? {
        return Ok(plan);
    }
    Ok(OptimizeProjections::new().rewrite(ordered(plan)?.0, config)?.data)
}

/// DataFusion's rule for finding join keys, except that it makes none of `IS NOT DISTINCT FROM`. A join treats NULL alike in
/// all its keys, and later rules would mix such keys with ordinary ones. They are made once the joins are in order.
#[derive(Debug)]
pub(super) struct EqualityKeys;

impl OptimizerRule for EqualityKeys {
    fn name(&self) -> &str {
        "extract_equijoin_predicate"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if !matches!(&plan, LogicalPlan::Join(join) if join.filter.is_some()) {
            return Ok(Transformed::no(plan));
        }
        let keyed = ExtractEquijoinPredicate::new().rewrite(plan.clone(), config)?;
        let matches_nulls =
            matches!(&keyed.data, LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull);
        Ok(if matches_nulls { Transformed::no(plan) } else { keyed })
    }
}

fn ordered(plan: LogicalPlan) -> Result<(LogicalPlan, Estimate)> {
    if let Some(graph) = Graph::of(&plan) {
        let (joined, estimate) = graph.join()?;
        return with_columns_of(plan.schema(), joined, estimate);
    }
    let mut inputs = Vec::new();
    let plan = plan.map_children(|input| {
        let (input, estimate) = ordered(input)?;
        inputs.push(estimate);
        Ok(Transformed::yes(input))
    })?;
    match plan.data {
        LogicalPlan::Join(join) => {
            let schema = join.schema.clone();
            let (joined, estimate) = smaller_side_first(join, inputs)?;
            with_columns_of(&schema, joined, estimate)
        }
        plan => Ok(estimated(plan, inputs)),
    }
}

fn estimated(plan: LogicalPlan, inputs: Vec<Estimate>) -> (LogicalPlan, Estimate) {
    let estimate = ESTIMATOR.over(&plan, inputs);
    (plan, estimate)
}

fn with_columns_of(schema: &DFSchema, plan: LogicalPlan, estimate: Estimate) -> Result<(LogicalPlan, Estimate)> {
    if plan.schema().columns() == schema.columns() {
        return Ok((plan, estimate));
    }
    let projection = Projection::try_new(schema.columns().into_iter().map(Expr::Column).collect(), Arc::new(plan))?;
    Ok(estimated(LogicalPlan::Projection(projection), vec![estimate]))
}

fn smaller_side_first(mut join: Join, mut sides: Vec<Estimate>) -> Result<(LogicalPlan, Estimate)> {
    if join.on.is_empty()
        && !join.null_aware
        && let LogicalPlan::Join(keyed) =
            ExtractEquijoinPredicate::new().rewrite(LogicalPlan::Join(join.clone()), &OptimizerContext::new())?.data
    {
        join = keyed;
    }
    let is_larger_first = matches!(&sides[..], [left, right] if left.rows > right.rows);
    if !is_larger_first
        || join.null_aware
        || !join.join_type.supports_swap()
        || !are_told_apart(&[&join.left, &join.right])
    {
        return Ok(estimated(LogicalPlan::Join(join), sides));
    }
    let Join { left, right, on, filter, join_type, null_equality, .. } = join;
    let on = on.into_iter().map(|(left, right)| (right, left)).collect();
    let swapped = Join::try_new(right, left, on, filter, join_type.swap(), JoinConstraint::On, null_equality, false)?;
    sides.reverse();
    Ok(estimated(LogicalPlan::Join(swapped), sides))
}

/// Whether each column name still means one column, in whatever order the tables are joined.
fn are_told_apart(tables: &[&LogicalPlan]) -> bool {
    let fields =
        tables.iter().flat_map(|table| table.schema().iter()).map(|(table, field)| (table.cloned(), field.clone()));
    let all = DFSchema::new_with_metadata(fields.collect(), Default::default());
    all.is_ok_and(|all| {
        all.columns().iter().enumerate().all(|(index, column)| all.maybe_index_of_column(column) == Some(index))
    })
}

/// A value of one table that the joins equate with others.
struct Key {
    expr: Expr,
    table: usize,
    /// Equal for keys that the joins make equal, directly or not.
    class: usize,
    /// Equal for keys that the joins made so far have already made equal, and that need no further comparison.
    tie: usize,
}

/// Some of the tables, joined.
struct Part {
    tables: Tables,
    plan: LogicalPlan,
    estimate: Estimate,
}

/// Inner joins with nothing between them but a choice of columns.
#[derive(Default)]
struct Graph<'a> {
    tables: Vec<&'a LogicalPlan>,
    keys: Vec<Key>,
    /// The conditions that are no keys, each with the tables that it uses.
    filters: Vec<(Tables, Expr)>,
}

fn as_inner_join(plan: &LogicalPlan) -> Option<&Join> {
    match plan {
        LogicalPlan::Projection(projection) if projection.expr.iter().all(|expr| expr.try_as_col().is_some()) => {
            as_inner_join(&projection.input)
        }
        LogicalPlan::Join(join)
            if join.join_type == JoinType::Inner && join.null_equality == NullEquality::NullEqualsNothing =>
        {
            plan.expressions().iter().all(|expr| !expr.is_volatile()).then_some(join)
        }
        _ => None,
    }
}

impl<'a> Graph<'a> {
    /// `None` if there are no such joins here, or if they must stay as they are.
    fn of(plan: &'a LogicalPlan) -> Option<Self> {
        let (mut graph, mut joins, mut unseen) = (Self::default(), Vec::new(), vec![plan]);
        while let Some(plan) = unseen.pop() {
            match as_inner_join(plan) {
                Some(join) => {
                    joins.push(join);
                    unseen.extend([&*join.right, &*join.left]);
                }
                None => graph.tables.push(plan),
            }
        }
        if !(3..=TABLES_MAX).contains(&graph.tables.len()) || !are_told_apart(&graph.tables) {
            return None;
        }
        for join in joins {
            for (left, right) in &join.on {
                let (kept, merged) = (graph.class_of(left)?, graph.class_of(right)?);
                graph.keys.iter_mut().filter(|key| key.class == merged).for_each(|key| key.class = kept);
            }
            for filter in join.filter.iter().flat_map(split_conjunction) {
                graph.filters.push((graph.tables_of(filter)?, filter.clone()));
            }
        }
        Some(graph)
    }

    fn tables_of(&self, expr: &Expr) -> Option<Tables> {
        let owner = |column| self.tables.iter().position(|table| table.schema().has_column(column));
        expr.column_refs().into_iter().try_fold(0, |tables, column| Some(tables | 1 << owner(column)?))
    }

    /// `None` if the value is not of one table.
    fn class_of(&mut self, expr: &Expr) -> Option<usize> {
        if let Some(known) = self.keys.iter().find(|key| key.expr == *expr) {
            return Some(known.class);
        }
        let (tables, own) = (self.tables_of(expr).filter(|tables| tables.is_power_of_two())?, self.keys.len());
        self.keys.push(Key { expr: expr.clone(), table: tables.trailing_zeros() as usize, class: own, tie: own });
        Some(own)
    }

    /// The pairs of keys that joining two parts must compare, and each key's tie afterwards.
    fn pairs(&self, left: &Part, right: &Part) -> (Vec<(usize, usize)>, Vec<usize>) {
        let (mut pairs, mut ties) = (Vec::new(), self.keys.iter().map(|key| key.tie).collect::<Vec<_>>());
        let keys_in = |tables: Tables| (0..self.keys.len()).filter(move |key| tables >> self.keys[*key].table & 1 == 1);
        for a in keys_in(left.tables) {
            for b in keys_in(right.tables).filter(|b| self.keys[*b].class == self.keys[a].class) {
                let (kept, merged) = (ties[a], ties[b]);
                if kept != merged {
                    pairs.push((a, b));
                    ties.iter_mut().filter(|tie| **tie == merged).for_each(|tie| *tie = kept);
                }
            }
        }
        (pairs, ties)
    }

    /// The cost of joining two parts: whether they lack a common key, and then their rows. So cross joins go last.
    fn cost(&self, left: &Part, right: &Part) -> (bool, f64) {
        let domain =
            |part: &Part, key: usize| -> Domain { part.estimate.domain(&self.keys[key].expr, part.plan.schema()) };
        let keys: Vec<_> =
            self.pairs(left, right).0.into_iter().map(|(a, b)| (domain(left, a), domain(right, b))).collect();
        let has_filter = self.filters.iter().any(|(tables, _)| tables & !(left.tables | right.tables) == 0);
        let share = if has_filter { OTHER_SHARE } else { 1.0 };
        (keys.is_empty(), joined_rows(left.estimate.rows, right.estimate.rows, &keys) * share)
    }

    fn join(mut self) -> Result<(LogicalPlan, Estimate)> {
        let mut parts = Vec::new();
        for (index, table) in self.tables.iter().enumerate() {
            let (plan, estimate) = ordered((*table).clone())?;
            parts.push(Part { tables: 1 << index, plan, estimate });
        }
        loop {
            let pairs = (0..parts.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
            let costs = pairs.map(|(a, b)| (self.cost(&parts[a], &parts[b]), a, b));
            let Some((_, a, b)) = costs.min_by(|(a, ..), (b, ..)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))) else {
                let Part { plan, estimate, .. } = parts.remove(0);
                return Ok((plan, estimate));
            };
            let (right, left) = (parts.remove(b), parts.remove(a));
            parts.insert(a, self.join_parts(left, right)?);
        }
    }

    fn join_parts(&mut self, left: Part, right: Part) -> Result<Part> {
        let ((pairs, ties), tables) = (self.pairs(&left, &right), left.tables | right.tables);
        self.keys.iter_mut().zip(ties).for_each(|(key, tie)| key.tie = tie);
        let on = pairs.into_iter().map(|(a, b)| (self.keys[a].expr.clone(), self.keys[b].expr.clone())).collect();
        let filter =
            conjunction(self.filters.extract_if(.., |(used, _)| *used & !tables == 0).map(|(_, filter)| filter));
        let (sides, null_equality) = (vec![left.estimate, right.estimate], NullEquality::NullEqualsNothing);
        let join = Join::try_new(
            left.plan.into(),
            right.plan.into(),
            on,
            filter,
            JoinType::Inner,
            JoinConstraint::On,
            null_equality,
            false,
        )?;
        let (plan, estimate) = smaller_side_first(join, sides)?;
        Ok(Part { tables, plan, estimate })
    }
}
