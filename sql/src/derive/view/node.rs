//! A step with what is known of its rows, and the small changes that every kind of plan needs.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use asofdb_catalog::model::error::Result;
use asofdb_catalog::state::history::feed::FeedStep;
use asofdb_catalog::state::history::view::steps::Steps;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{CastExpr, Column};

/// Joins multiply the keys that are known. Forgetting one is safe.
const KEYS_MAX: usize = 16;

pub(super) type Physical = Arc<dyn PhysicalExpr>;

/// The places of columns in which no two rows are alike, counting NULL as a value. With none, there is at most one row.
pub(super) type Key = BTreeSet<usize>;

#[derive(Clone)]
pub(super) struct Node {
    pub step: usize,
    pub keys: Vec<Key>,
}

pub(super) fn column(place: usize) -> Physical {
    Arc::new(Column::new("", place))
}

pub(super) fn columns(places: impl IntoIterator<Item = usize>) -> Vec<Physical> {
    places.into_iter().map(column).collect()
}

pub(super) fn place_of(expr: &Physical) -> Option<usize> {
    Some(expr.downcast_ref::<Column>()?.index())
}

/// The column that an expression is, or only widens or labels with a zone.
pub(super) fn stands_for(expr: &Physical, schema: &Schema) -> Option<usize> {
    let Some(cast) = expr.downcast_ref::<CastExpr>() else { return place_of(expr) };
    place_of(cast.expr()).filter(|place| match (schema.field(*place).data_type(), cast.cast_type()) {
        (DataType::Timestamp(unit, Some(_)), DataType::Timestamp(other, Some(_))) => unit == other,
        (from, to) => from.is_integer() && to.is_integer(),
    })
}

/// The fewest and shortest of the keys.
pub(super) fn least(mut keys: Vec<Key>) -> Vec<Key> {
    keys.sort_by_key(Key::len);
    let mut kept = Vec::<Key>::new();
    for key in keys {
        kept.extend((kept.len() < KEYS_MAX && !kept.iter().any(|other| other.is_subset(&key))).then_some(key));
    }
    kept
}

impl Node {
    pub(super) fn unkeyed(step: usize) -> Self {
        Self { step, keys: Vec::new() }
    }

    pub(super) fn width(&self, steps: &Steps) -> usize {
        steps.schema(self.step).fields().len()
    }

    pub(super) fn is_unique_by(&self, places: &Key) -> bool {
        self.keys.iter().any(|key| key.is_subset(places))
    }

    pub(super) fn filter(&self, steps: &mut Steps, predicate: Physical) -> Self {
        Self { step: steps.map(self.step, FeedStep::Filter(predicate)), keys: self.keys.clone() }
    }

    pub(super) fn project(&self, steps: &mut Steps, exprs: Vec<Physical>) -> Result<Self> {
        let schema = steps.schema(self.step);
        if exprs.iter().map(place_of).eq((0..schema.fields().len()).map(Some)) {
            return Ok(self.clone());
        }
        let sources: Vec<_> = exprs.iter().map(|expr| stands_for(expr, &schema)).collect();
        let moved = |key: &Key| key.iter().map(|old| sources.iter().position(|source| *source == Some(*old))).collect();
        let fields = exprs.iter().zip(&sources).map(|(expr, source)| {
            let name = source.map_or("a value", |place| schema.field(place).name());
            Ok(Field::new(name, expr.data_type(&schema)?, true))
        });
        let fields = Arc::new(Schema::new(fields.collect::<Result<Fields>>()?));
        Ok(Self {
            keys: self.keys.iter().filter_map(moved).collect(),
            step: steps.map(self.step, FeedStep::Project(exprs, fields)),
        })
    }

    /// The same rows with `first` in front. Also gives the place that each of its own columns has there.
    pub(super) fn led_by(&self, steps: &mut Steps, mut first: Vec<Physical>) -> Result<(Self, Vec<usize>)> {
        let mut place = |own: usize| {
            first.iter().position(|expr| place_of(expr) == Some(own)).unwrap_or_else(|| {
                first.push(column(own));
                first.len() - 1
            })
        };
        let places = (0..self.width(steps)).map(&mut place).collect();
        Ok((self.project(steps, first)?, places))
    }

    /// Each different value of the expressions once.
    pub(super) fn distinct(&self, steps: &mut Steps, exprs: Vec<Physical>) -> Result<Self> {
        let (count, values) = (exprs.len(), self.project(steps, exprs)?);
        if !values.keys.is_empty() {
            return Ok(values);
        }
        Ok(Self { step: steps.totals(values.step, count, &[])?, keys: vec![(0..count).collect()] })
    }
}
