//! A run: versions sorted by key and commit, in memory or in a file, read in blocks.

pub(crate) mod compact;
pub mod difference;
pub(crate) mod file;
pub(crate) mod keys;
pub(crate) mod lookup;
pub(crate) mod shape;
pub mod sorted;
pub(crate) mod writer;

use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, AsArray, BooleanBufferBuilder, RecordBatch};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::Int64Type;
use serde::{Deserialize, Serialize};

use crate::model::batch::batch_bytes;
use crate::model::error::Result;
use crate::model::ids::{CommitId, partition_point};
use file::RunFile;
use keys::Keys;
use shape::{Shape, numbers};
use sorted::{BATCH_BYTES, Batches, slices};

/// What a run covers. A run is never empty.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Span {
    pub first_commit: CommitId,
    pub last_commit: CommitId,
    pub rows: usize,
    pub keys: usize,
    /// Every slot in the run is below this.
    pub slot_end: usize,
}

impl Span {
    /// For versions of other keys, or else to be counted anew.
    pub(crate) fn with(self, other: Self) -> Self {
        Self {
            first_commit: self.first_commit.min(other.first_commit),
            last_commit: self.last_commit.max(other.last_commit),
            rows: self.rows + other.rows,
            keys: self.keys + other.keys,
            slot_end: self.slot_end.max(other.slot_end),
        }
    }

    /// Adds a batch of versions from `compact::join` to the counts of rows and keys.
    pub(super) fn count(&mut self, shape: &Shape, versions: &RecordBatch) {
        self.rows += versions.num_rows();
        self.keys += numbers(versions, shape.until()).iter().filter(|until| **until > self.last_commit.0).count();
    }
}

/// Keys and commits, in order, for finding a version.
#[derive(Debug)]
pub(crate) struct Index {
    pub keys: Keys,
    since: ScalarBuffer<i64>,
}

impl Index {
    /// From the key columns followed by the commit column.
    pub(super) fn new(shape: &Shape, columns: &[ArrayRef]) -> Result<Self> {
        let (key_columns, since) = columns.split_at(shape.options.key.len());
        Ok(Self { keys: shape.keys(key_columns)?, since: since[0].as_primitive::<Int64Type>().values().clone() })
    }

    pub(super) fn bytes(&self) -> usize {
        self.keys.bytes() + self.since.len() * size_of::<i64>()
    }

    /// How many entries come no later than the given key at the given commit. The caller knows that the first `known`
    /// do. Sorted probes land close together, so the search goes on from there in growing steps.
    #[inline]
    pub(super) fn count_through(&self, known: usize, keys: &Keys, row: usize, commit: CommitId) -> usize {
        let is_through =
            |entry: usize| self.keys.compare(entry, keys, row).then_with(|| self.since[entry].cmp(&commit.0)).is_le();
        let (mut low, mut step) = (known, 1);
        while low + step <= self.keys.len() && is_through(low + step - 1) {
            low += step;
            step *= 4;
        }
        let unknown = (step - 1).min(self.keys.len() - low);
        low + partition_point(unknown, |offset| is_through(low + offset))
    }
}

/// The versions from one range of commits, sorted by key and commit. It never changes.
#[derive(Debug)]
pub(crate) struct Run {
    pub span: Span,
    pub body: Body,
    /// A bit for each slot in a file's run, once a scan has needed it.
    slots: OnceLock<Vec<u8>>,
}

/// Where a run's versions are.
#[derive(Debug)]
pub(crate) enum Body {
    /// A single block.
    Memory {
        batch: RecordBatch,
        index: Arc<Index>,
    },
    File(RunFile),
}

impl Run {
    pub(super) fn in_memory(shape: &Shape, span: Span, batch: RecordBatch) -> Result<Self> {
        let mut columns = shape.key.columns(batch.columns());
        columns.push(batch.column(shape.since()).clone());
        let index = Arc::new(Index::new(shape, &columns)?);
        Ok(Self { span, body: Body::Memory { batch, index }, slots: OnceLock::new() })
    }

    pub(super) fn in_file(span: Span, file: RunFile) -> Self {
        Self { span, body: Body::File(file), slots: OnceLock::new() }
    }

    pub(super) fn file(&self) -> Option<&RunFile> {
        match &self.body {
            Body::File(file) => Some(file),
            Body::Memory { .. } => None,
        }
    }

    pub(super) fn memory_bytes(&self) -> usize {
        match &self.body {
            Body::Memory { batch, index } => batch_bytes(batch) + index.bytes(),
            Body::File(_) => 0,
        }
    }

    /// All rows of the given columns, which must be in ascending order.
    pub(super) fn batches(&self, shape: &Shape, columns: &[usize]) -> Result<Batches> {
        match &self.body {
            Body::Memory { batch, .. } => Ok(slices(batch.project(columns)?, BATCH_BYTES)),
            Body::File(file) => file.batches(shape, columns),
        }
    }

    /// Sets the bit in `slots` of each key that has a version in this run by `commit`. Slots past its end are ignored.
    pub(crate) fn mark_slots(&self, shape: &Shape, commit: CommitId, slots: &mut BooleanBufferBuilder) -> Result<()> {
        if self.file().is_none() || commit < self.span.last_commit {
            return self.read_slots(shape, commit, slots);
        }
        let all = match self.slots.get() {
            Some(all) => all,
            None => {
                let mut all = BooleanBufferBuilder::new(self.span.slot_end);
                all.append_n(self.span.slot_end, false);
                self.read_slots(shape, commit, &mut all)?;
                self.slots.get_or_init(|| all.as_slice().to_vec())
            }
        };
        slots.as_slice_mut().iter_mut().zip(all).for_each(|(bits, more)| *bits |= more);
        Ok(())
    }

    fn read_slots(&self, shape: &Shape, commit: CommitId, slots: &mut BooleanBufferBuilder) -> Result<()> {
        for batch in self.batches(shape, &[shape.since(), shape.slot()])? {
            let batch = batch?;
            for (since, slot) in numbers(&batch, 0).iter().zip(numbers(&batch, 1)) {
                if *since <= commit.0 && (*slot as usize) < slots.len() {
                    slots.set_bit(*slot as usize, true);
                }
            }
        }
        Ok(())
    }
}
