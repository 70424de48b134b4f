//! Rows with their commits and weights, and the steps that need no memory.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, Int64Array, RecordBatch, StringViewArray, UInt32Array, UInt64Array,
};
use arrow::compute::{FilterBuilder, cast, take};
use arrow::datatypes::{DataType, SchemaRef};

use super::codec::Codec;
use crate::model::batch::relabel;
use crate::model::column::Column;
use crate::model::conform::conform;
use crate::model::error::{Error, Result};
use crate::state::history::feed::{Feed, FeedStep};

/// Of a hash that stands for a key.
const HIDDEN_KEY_BYTES: usize = 16;

#[derive(Clone)]
pub(super) struct Weighted {
    pub batch: RecordBatch,
    pub commits: Int64Array,
    pub weights: Int64Array,
}

impl Weighted {
    pub(super) fn len(&self) -> usize {
        self.commits.len()
    }

    pub(super) fn slice(&self, start: usize, count: usize) -> Self {
        Self {
            batch: self.batch.slice(start, count),
            commits: self.commits.slice(start, count),
            weights: self.weights.slice(start, count),
        }
    }

    pub(super) fn error(message: &str, commit: i64, weight: i64) -> Result<Self> {
        let messages: ArrayRef = Arc::new(StringViewArray::from_iter_values([message]));
        let batch = RecordBatch::try_from_iter([("", messages)])?;
        Ok(Self { batch, commits: vec![commit].into(), weights: vec![weight].into() })
    }
}

pub(super) enum Transform {
    /// Gives a register's events the types that the view was planned with.
    Fit(Feed),
    Feed(FeedStep),
    /// The lists at these places become their elements, side by side.
    Unnest(Vec<usize>),
    Negate,
    /// It passes on the rows of all its inputs.
    Union,
    /// Gives rows the table's types, with the key first.
    Conform(Conforming),
}

pub(super) struct Conforming {
    /// The table's columns, each with its place in the input.
    pub columns: Vec<(usize, Column)>,
    pub zone: String,
    /// What a hidden key is the hash of.
    pub hashed: Option<(Vec<usize>, Codec)>,
}

impl Transform {
    pub(super) fn apply(&self, rows: &Weighted, schema: &SchemaRef) -> Result<Weighted> {
        let with = |columns: &[ArrayRef]| Ok(Weighted { batch: relabel(columns, schema, rows.len())?, ..rows.clone() });
        match self {
            Self::Fit(feed) => with(feed.fit(rows.batch.clone())?.columns()),
            Self::Union => with(rows.batch.columns()),
            Self::Negate => Ok(Weighted { weights: rows.weights.unary(|weight| -weight), ..rows.clone() }),
            Self::Feed(step) => {
                let (batch, kept) = step.apply(&rows.batch, rows.commits.values())?;
                let Some(kept) = kept.filter(|kept| kept.true_count() < kept.len()) else {
                    return with(batch.columns());
                };
                let filter = FilterBuilder::new(&kept).optimize().build();
                let numbers = |column: &Int64Array| Ok::<_, Error>(filter.filter(column)?.as_primitive().clone());
                let batch = relabel(filter.filter_record_batch(&batch)?.columns(), schema, filter.count())?;
                Ok(Weighted { batch, commits: numbers(&rows.commits)?, weights: numbers(&rows.weights)? })
            }
            Self::Unnest(places) => unnest(rows, places, schema),
            Self::Conform(Conforming { columns, zone, hashed }) => {
                let hidden = hashed.iter().map(|(places, codec)| {
                    let rows = codec.encode(rows.batch.project(places)?.columns(), rows.len())?;
                    let hashes =
                        rows.iter().flatten().map(|row| blake3::hash(row).as_bytes()[..HIDDEN_KEY_BYTES].to_vec());
                    Ok(Arc::new(BinaryArray::from_iter_values(hashes)) as ArrayRef)
                });
                let own = columns.iter().map(|(place, column)| Ok(conform(rows.batch.column(*place), column, zone)?));
                with(&hidden.chain(own).collect::<Result<Vec<_>>>()?)
            }
        }
    }
}

fn unnest(rows: &Weighted, places: &[usize], schema: &SchemaRef) -> Result<Weighted> {
    let as_list = |place: &usize| cast(rows.batch.column(*place), &DataType::List(schema.fields()[*place].clone()));
    let lists = places.iter().map(as_list).collect::<Result<Vec<_>, _>>()?;
    let length = |lists: &ArrayRef, row| if lists.is_valid(row) { lists.as_list::<i32>().value_length(row) } else { 0 };
    let (mut parents, mut offsets) = (Vec::new(), Vec::new());
    for row in 0..rows.len() {
        let count = lists.iter().map(|lists| length(lists, row)).max().unwrap_or(0);
        parents.extend(std::iter::repeat_n(row as u32, count as usize));
        offsets.extend(0..count);
    }
    let parents = UInt32Array::from(parents);
    let column = |(place, values): (usize, &ArrayRef)| {
        let Some(own) = places.iter().position(|other| *other == place).map(|number| &lists[number]) else {
            return take(values, &parents, None);
        };
        let elements = parents.values().iter().zip(&offsets).map(|(row, offset)| {
            (*offset < length(own, *row as usize))
                .then(|| (own.as_list::<i32>().offsets()[*row as usize] + offset) as u64)
        });
        take(own.as_list::<i32>().values(), &elements.collect::<UInt64Array>(), None)
    };
    let columns = rows.batch.columns().iter().enumerate().map(column).collect::<Result<Vec<_>, _>>()?;
    let numbers = |column: &Int64Array| Ok::<_, Error>(take(column, &parents, None)?.as_primitive().clone());
    let batch = relabel(&columns, schema, parents.len())?;
    Ok(Weighted { batch, commits: numbers(&rows.commits)?, weights: numbers(&rows.weights)? })
}
