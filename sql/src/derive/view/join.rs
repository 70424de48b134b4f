//! Every kind of join, from inner joins on equal keys. The rows without a match are all rows less those with one.

use arrow::datatypes::SchemaRef;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::state::history::view::steps::Steps;
use datafusion::common::{NullEquality, ScalarValue};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Join, JoinType, LogicalPlan, Operator};
use datafusion::physical_expr::expressions::{cast, is_not_null, lit};
use datafusion::physical_expr::utils::collect_columns;

use super::node::{Key, Node, Physical, column, columns, least, stands_for};
use super::{Compiler, refusal};
use crate::optimize::guards::guarded;

/// A value of each side, which must be equal.
#[derive(Clone)]
struct Pair {
    values: [Physical; 2],
    matches_nulls: bool,
}

/// The two inputs of a join, with what it compares.
struct Sides {
    nodes: [Node; 2],
    pairs: Vec<Pair>,
    /// The rest of the condition, over the columns of both.
    condition: Option<Physical>,
}

/// On the first columns of both, where NULL equals NULL.
pub(super) fn join_alike(steps: &mut Steps, nodes: [Node; 2], values: Vec<Physical>) -> Result<Node> {
    let pairs =
        values.into_iter().enumerate().map(|(place, own)| Pair { values: [own, column(place)], matches_nulls: true });
    Sides { nodes, pairs: pairs.collect(), condition: None }.inner(steps)
}

fn nulls(schema: &SchemaRef) -> Result<Vec<Physical>> {
    schema.fields().iter().map(|field| Ok(lit(ScalarValue::try_from(field.data_type())?))).collect()
}

impl Sides {
    fn values(&self, side: usize) -> Vec<Physical> {
        self.pairs.iter().map(|pair| pair.values[side].clone()).collect()
    }

    /// Whether a row of the other side meets at most one of this.
    fn is_unique(&self, steps: &Steps, side: usize) -> bool {
        let schema = steps.schema(self.nodes[side].step);
        self.nodes[side]
            .is_unique_by(&self.values(side).iter().filter_map(|value| stands_for(value, &schema)).collect())
    }

    /// The keys of the pairs of rows, and with `side`, of those together with that side's rows that have no match.
    fn keys(&self, steps: &Steps, kept: Option<usize>) -> Vec<Key> {
        let starts = [0, self.nodes[0].width(steps)];
        let [lefts, rights] = [0, 1].map(|side| -> Vec<Key> {
            self.nodes[side].keys.iter().map(|key| key.iter().map(|place| place + starts[side]).collect()).collect()
        });
        let mut keys: Vec<Key> = lefts.iter().flat_map(|left| rights.iter().map(move |right| left | right)).collect();
        for (side, own) in [lefts, rights].into_iter().enumerate() {
            keys.extend(
                own.into_iter().filter(|_| self.is_unique(steps, 1 - side) && kept.is_none_or(|kept| kept == side)),
            );
        }
        for pair in self.pairs.iter().filter(|_| kept.is_none()) {
            let place = |side: usize| {
                Some(stands_for(&pair.values[side], &steps.schema(self.nodes[side].step))? + starts[side])
            };
            let Some((left, right)) = place(0).zip(place(1)) else { continue };
            let swapped =
                |key: &Key, old, new| key.iter().map(|place| if *place == old { new } else { *place }).collect();
            keys = least(
                keys.iter()
                    .flat_map(|key| [key.clone(), swapped(key, left, right), swapped(key, right, left)])
                    .collect(),
            );
        }
        least(keys)
    }

    fn inner(&self, steps: &mut Steps) -> Result<Node> {
        let (count, mut inputs, mut places) = (self.pairs.len(), [0; 2], Vec::new());
        for side in [0, 1] {
            let (mut node, own) = self.nodes[side].led_by(steps, self.values(side))?;
            for (place, _) in self.pairs.iter().enumerate().filter(|(_, pair)| !pair.matches_nulls) {
                node = node.filter(steps, is_not_null(column(place))?);
            }
            let shift = if side == 0 { 0 } else { steps.schema(inputs[0]).fields().len() - count };
            places.extend(own.into_iter().map(|place| if place < count { place } else { place + shift }));
            inputs[side] = node.step;
        }
        let joined = Node::unkeyed(steps.join(inputs, count)?).project(steps, columns(places))?;
        let joined = self.condition.iter().fold(joined, |node, condition| node.filter(steps, condition.clone()));
        Ok(Node { keys: self.keys(steps, None), ..joined })
    }

    /// The rows of one side that have a match. `inner` is the inner join, if that is there already.
    fn matched(&self, steps: &mut Steps, side: usize, inner: Option<&Node>) -> Result<Node> {
        let (own, start) = (&self.nodes[side], if side == 0 { 0 } else { self.nodes[0].width(steps) });
        let (width, pairs) =
            (own.width(steps), |steps: &mut Steps| inner.cloned().map_or_else(|| self.inner(steps), Ok));
        let (joined, start) = if self.is_unique(steps, 1 - side) {
            (pairs(steps)?, start)
        } else if let Some(condition) = &self.condition {
            let used = collect_columns(condition).into_iter().filter_map(|used| used.index().checked_sub(start));
            let keyed = self.values(side).iter().flat_map(collect_columns).map(|used| used.index()).collect::<Key>();
            let places: Key = used.filter(|place| *place < width).chain(keyed).collect();
            let found = pairs(steps)?.distinct(steps, columns(places.iter().map(|place| place + start)))?;
            (join_alike(steps, [own.clone(), found], columns(places))?, 0)
        } else {
            let found = self.nodes[1 - side].distinct(steps, self.values(1 - side))?;
            let pairs = self
                .pairs
                .iter()
                .enumerate()
                .map(|(place, pair)| Pair { values: [pair.values[side].clone(), column(place)], ..*pair });
            (Self { nodes: [own.clone(), found], pairs: pairs.collect(), condition: None }.inner(steps)?, 0)
        };
        Ok(Node { keys: own.keys.clone(), ..joined.project(steps, columns(start..start + width))? })
    }

    fn unmatched(&self, steps: &mut Steps, side: usize, inner: Option<&Node>) -> Result<Node> {
        let matched = self.matched(steps, side, inner)?;
        Ok(Node { step: steps.without(self.nodes[side].step, matched.step), ..matched })
    }

    /// `kept` are the sides whose rows stay without a match.
    fn outer(&self, steps: &mut Steps, kept: &[usize]) -> Result<Node> {
        let inner = self.inner(steps)?;
        let mut branches = vec![inner.step];
        for side in kept {
            let alone = self.unmatched(steps, *side, Some(&inner))?;
            let mut parts = [columns(0..alone.width(steps)), nulls(&steps.schema(self.nodes[1 - side].step))?];
            parts.rotate_left(*side);
            branches.push(alone.project(steps, parts.concat())?.step);
        }
        let keys = if let [side] = kept { self.keys(steps, Some(*side)) } else { Vec::new() };
        Ok(Node { step: steps.union(&branches), keys })
    }
}

fn is_of(expr: &Expr, side: &LogicalPlan) -> bool {
    expr.any_column_refs() && expr.column_refs().iter().all(|column| side.schema().has_column(column))
}

impl Compiler<'_> {
    pub(super) fn join(&mut self, join: &Join) -> Result<Node> {
        let nodes = [self.node(&join.left)?, self.node(&join.right)?];
        let matches_nulls = join.null_equality == NullEquality::NullEqualsNull;
        let (mut equal, mut rest): (Vec<_>, _) =
            (join.on.iter().map(|(left, right)| (left, right, matches_nulls)).collect(), Vec::new());
        for condition in join.filter.iter().flat_map(split_conjunction) {
            let sides = match condition {
                Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::Eq | Operator::IsNotDistinctFrom), right }) => {
                    let ways = [(&**left, &**right, *op != Operator::Eq), (right, left, *op != Operator::Eq)];
                    ways.into_iter().find(|(left, right, _)| is_of(left, &join.left) && is_of(right, &join.right))
                }
                _ => None,
            };
            equal.extend(sides);
            rest.extend(sides.is_none().then(|| condition.clone()));
        }
        let mut pairs = Vec::new();
        for (left, right, matches_nulls) in equal {
            let [left_schema, right_schema] = nodes.each_ref().map(|node| self.steps.schema(node.step));
            let (left, right) = (self.physical(left, join.left.schema())?, self.physical(right, join.right.schema())?);
            let right = cast(right, &right_schema, left.data_type(&left_schema)?)?;
            pairs.push(Pair { values: [left, right], matches_nulls });
        }
        let both = join.left.schema().join(join.right.schema())?;
        let condition =
            conjunction(rest).map(|condition| self.physical(&guarded(condition, true)?, &both)).transpose()?;
        let (sides, steps) = (Sides { nodes, pairs, condition }, &mut self.steps);
        match join.join_type {
            JoinType::Inner => sides.inner(steps),
            JoinType::Left => sides.outer(steps, &[0]),
            JoinType::Right => sides.outer(steps, &[1]),
            JoinType::Full => sides.outer(steps, &[0, 1]),
            JoinType::LeftSemi => sides.matched(steps, 0, None),
            JoinType::RightSemi => sides.matched(steps, 1, None),
            JoinType::LeftAnti => sides.unmatched(steps, 0, None),
            JoinType::RightAnti => sides.unmatched(steps, 1, None),
            other => Err(refusal(&format!("a {other} join"))),
        }
    }
}
