//! What a step with memory takes and gives: rows as bytes, sorted by key and commit on the way in. It all blocks.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, BinaryArray, BinaryBuilder, Int64Array, RecordBatch, UInt8Array};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt8Type};

use super::Keyed;
use super::codec::Codec;
use super::rows::Weighted;
use crate::disk::Folder;
use crate::model::batch::{batch_bytes, relabel};
use crate::model::error::Result;
use crate::model::ids::partition_point;
use crate::state::history::spill::{ROW_OVERHEAD_BYTES, Spill, sorted};
use crate::state::runs::shape::numbers;
use crate::state::runs::sorted::{BATCH_BYTES, BATCH_ROWS_MAX, Batches, SortKey, slices};

/// With these, a key that is one number fits the part of it that sorts fastest.
const COMMIT_BYTES: usize = 7;

/// `order` is the key and then the commit.
static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
    let kinds = [
        ("order", DataType::Binary),
        ("row", DataType::Binary),
        ("weight", DataType::Int64),
        ("input", DataType::UInt8),
    ];
    Arc::new(Schema::new(kinds.map(|(name, kind)| Field::new(name, kind, false)).to_vec()))
});

#[derive(Clone, Copy)]
pub(super) struct Event<'a> {
    pub input: usize,
    pub row: &'a [u8],
    pub commit: i64,
    pub weight: i64,
}

pub(super) fn with_commits(keys: &BinaryArray, commits: &[i64]) -> BinaryArray {
    let mut orders =
        BinaryBuilder::with_capacity(commits.len(), keys.value_data().len() + commits.len() * COMMIT_BYTES);
    let mut order = Vec::new();
    for (row, commit) in commits.iter().enumerate() {
        order.clear();
        order.extend_from_slice(keys.value(row));
        order.extend_from_slice(&commit.to_be_bytes()[size_of::<i64>() - COMMIT_BYTES..]);
        orders.append_value(&order);
    }
    orders.finish()
}

pub(super) fn batch(orders: BinaryArray, rows: BinaryArray, weights: Int64Array, input: usize) -> Result<RecordBatch> {
    let inputs = UInt8Array::from_value(input as u8, weights.len());
    let columns: [ArrayRef; 4] = [Arc::new(orders), Arc::new(rows), Arc::new(weights), Arc::new(inputs)];
    Ok(RecordBatch::try_new(SCHEMA.clone(), columns.to_vec())?)
}

pub(super) fn one_for_each_row(step: &Keyed, input: usize, rows: &Weighted) -> Result<RecordBatch> {
    let (key, rest) = rows.batch.columns().split_at(step.key.kinds.len());
    let orders = with_commits(&step.key.encode(key, rows.len())?, rows.commits.values());
    batch(orders, step.rest[input].encode(rest, rows.len())?, rows.weights.clone(), input)
}

/// Sorts by input, row and commit, adds up the events that are alike in those, and drops what cancels.
pub(super) fn consolidate(events: &mut Vec<Event>) {
    events.sort_unstable_by_key(|event| (event.input, event.row, event.commit));
    events.dedup_by(|next, kept| {
        let is_same = (next.input, next.commit) == (kept.input, kept.commit) && next.row == kept.row;
        kept.weight += if is_same { next.weight } else { 0 };
        is_same
    });
    events.retain(|event| event.weight != 0);
}

/// Gathers the events of one step.
#[derive(Default)]
pub(super) struct Sorter {
    held: Vec<RecordBatch>,
    pub held_bytes: usize,
    spill: Option<Spill>,
    pub count: usize,
}

impl Sorter {
    pub(super) fn add(&mut self, events: RecordBatch) {
        if events.num_rows() == 0 {
            return;
        }
        self.held_bytes += batch_bytes(&events) + events.num_rows() * ROW_OVERHEAD_BYTES;
        self.count += events.num_rows();
        self.held.push(events);
    }

    fn take_sorted(&mut self) -> Result<Option<RecordBatch>> {
        self.held_bytes = 0;
        sorted(std::mem::take(&mut self.held), &SortKey::of_bytes(0))
    }

    pub(super) fn spill(&mut self, folder: &Folder) -> Result<()> {
        let Some(part) = self.take_sorted()? else { return Ok(()) };
        let spill = self.spill.take().map_or_else(|| Spill::new(folder), Ok)?;
        self.spill.insert(spill).add(part)
    }

    pub(super) fn has_spilled(&self) -> bool {
        self.spill.is_some()
    }

    /// A key with more than `key_bytes_max` of events comes in parts. Those end between commits, unless `may_split_commits`.
    pub(super) fn finish(mut self, key_bytes_max: usize, may_split_commits: bool) -> Result<Portions> {
        let batches: Batches = match (self.take_sorted()?, self.spill) {
            (None, None) => Box::new(std::iter::empty()),
            (Some(all), None) => slices(all, BATCH_BYTES.min(key_bytes_max)),
            (rest, Some(mut spill)) => {
                rest.map_or(Ok(()), |part| spill.add(part))?;
                spill.merge(SortKey::of_bytes(0))?
            }
        };
        Ok(Portions { batches: batches.peekable(), rest: None, key_bytes_max, may_split_commits })
    }
}

pub(super) struct Portions {
    batches: std::iter::Peekable<Batches>,
    rest: Option<RecordBatch>,
    key_bytes_max: usize,
    may_split_commits: bool,
}

pub(super) struct Portion {
    pub events: RecordBatch,
    /// Its last key may go on in the next.
    pub is_split: bool,
}

fn key_and_commit(order: &[u8]) -> (&[u8], &[u8]) {
    order.split_at(order.len() - COMMIT_BYTES)
}

impl Portions {
    pub(super) fn next(&mut self) -> Result<Option<Portion>> {
        while let Some(next) = self.batches.next().transpose()? {
            let events = match self.rest.take() {
                Some(rest) => concat_batches(&SCHEMA, [&rest, &next])?,
                None => next,
            };
            if self.batches.peek().is_none() {
                return Ok(Some(Portion { events, is_split: false }));
            }
            let (orders, count) = (events.column(0).as_binary::<i32>(), events.num_rows());
            let last = orders.value(count - 1);
            let (end, is_split) = match partition_point(count, |row| orders.value(row) < key_and_commit(last).0) {
                0 if batch_bytes(&events) < self.key_bytes_max => (0, false),
                0 if self.may_split_commits => (count, true),
                0 => (partition_point(count, |row| orders.value(row) < last), true),
                end => (end, false),
            };
            self.rest = (end < count).then(|| events.slice(end, count - end));
            if end > 0 {
                return Ok(Some(Portion { events: events.slice(0, end), is_split }));
            }
        }
        Ok(None)
    }
}

impl Portion {
    pub(super) fn each_key(&self, mut work: impl FnMut(&[u8], &mut Vec<Event>) -> Result<()>) -> Result<()> {
        let [orders, rows] = [0, 1].map(|column| self.events.column(column).as_binary::<i32>());
        let (weights, inputs) = (numbers(&self.events, 2), self.events.column(3).as_primitive::<UInt8Type>());
        let mut events = Vec::new();
        for (place, weight) in weights.iter().enumerate() {
            let (key, commit) = key_and_commit(orders.value(place));
            let commit = commit.iter().fold(0, |commit, byte| commit << 8 | i64::from(*byte));
            events.push(Event { input: inputs.value(place).into(), row: rows.value(place), commit, weight: *weight });
            if place + 1 == weights.len() || key_and_commit(orders.value(place + 1)).0 != key {
                work(key, &mut events)?;
                events.clear();
            }
        }
        Ok(())
    }
}

/// What a step gives: its rows, or else errors.
pub(super) enum Given {
    Rows(Weighted),
    Errors(Weighted),
}

/// Collects the rows that an operator gives, and hands them on in batches.
pub(super) struct Output<'a> {
    codec: &'a Codec,
    schema: &'a SchemaRef,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    commits: Vec<i64>,
    weights: Vec<i64>,
    hand_on: &'a mut dyn FnMut(Given) -> Result<()>,
}

impl<'a> Output<'a> {
    pub(super) fn new(
        codec: &'a Codec,
        schema: &'a SchemaRef,
        hand_on: &'a mut dyn FnMut(Given) -> Result<()>,
    ) -> Self {
        Self { codec, schema, hand_on, bytes: Vec::new(), ends: vec![0], commits: Vec::new(), weights: Vec::new() }
    }

    /// Gives the row whose bytes are those of `parts` in turn.
    pub(super) fn give(&mut self, parts: &[&[u8]], commit: i64, weight: i64) -> Result<()> {
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.ends.push(self.bytes.len());
        self.commits.push(commit);
        self.weights.push(weight);
        if self.commits.len() >= BATCH_ROWS_MAX || self.bytes.len() >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }

    pub(super) fn fail(&mut self, message: &str, commit: i64, weight: i64) -> Result<()> {
        (self.hand_on)(Given::Errors(Weighted::error(message, commit, weight)?))
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        if self.commits.is_empty() {
            return Ok(());
        }
        let columns = self.codec.decode(self.ends.windows(2).map(|ends| &self.bytes[ends[0]..ends[1]]))?;
        let batch = relabel(&columns, self.schema, self.commits.len())?;
        self.bytes.clear();
        self.ends.truncate(1);
        let [commits, weights] = [&mut self.commits, &mut self.weights].map(|numbers| std::mem::take(numbers).into());
        (self.hand_on)(Given::Rows(Weighted { batch, commits, weights }))
    }
}
