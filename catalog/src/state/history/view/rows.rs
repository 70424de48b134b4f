//! Rows with their commits and weights, and the steps that need no memory.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, RecordBatch, StringViewArray};
use arrow::datatypes::SchemaRef;

use super::codec::Codec;
use crate::model::batch::relabel;
use crate::model::column::Column;
use crate::model::conform::conform;
use crate::model::error::Result;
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
                let (batch, [commits, weights]) = step.apply(&rows.batch, [&rows.commits, &rows.weights])?;
                Ok(Weighted { batch: relabel(batch.columns(), schema, batch.num_rows())?, commits, weights })
            }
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
