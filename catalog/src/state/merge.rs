//! Merges records into the stored rows, giving one version for each key that a commit changed.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, DynComparator, Int64Array, PrimitiveArray, PrimitiveBuilder, RecordBatch,
    UInt32Array, make_comparator,
};
use arrow::buffer::NullBuffer;
use arrow::compute::{SortOptions, concat, filter, take, take_arrays};
use arrow::datatypes::{ArrowPrimitiveType, Decimal128Type, Float64Type, Int64Type};

use super::feed::Chunk;
use super::lookup::{Found, Probe, Search};
use super::options::Rule;
use super::run::{Run, Span};
use super::shape::Shape;
use crate::{ColumnType, CommitId, Result, SkippedEvent};

pub(super) struct Merged {
    /// `None` if nothing changed.
    pub run: Option<Run>,
    pub skipped: Vec<SkippedEvent>,
    pub slot_end: usize,
}

/// Merges a chunk on top of `runs`, the open epoch. New keys get slots from `slot_end` on.
pub(super) fn merge(shape: &Shape, runs: &[Arc<Run>], chunk: &Chunk, slot_end: usize) -> Result<Merged> {
    if chunk.order.is_empty() {
        return Ok(Merged { run: None, skipped: Vec::new(), slot_end });
    }
    // Copied into key order once, so that every later pass reads memory in sequence.
    let sorted = UInt32Array::from(shape.keys(&shape.key_columns(&chunk.columns))?.sort(&chunk.order));
    let records = take_arrays(&chunk.columns, &sorted, None)?;
    let commits: Vec<i64> = sorted.values().iter().map(|record| chunk.commits[*record as usize]).collect();
    let keys = shape.keys(&shape.key_columns(&records))?;
    let is_first = |record: &usize| *record == 0 || keys.compare(record - 1, &keys, *record).is_ne();
    let starts: Vec<usize> = (0..keys.len()).filter(is_first).chain([keys.len()]).collect();
    let groups: Vec<Range<usize>> = starts.windows(2).map(|pair| pair[0]..pair[1]).collect();

    let values: Vec<usize> = (0..shape.width()).filter(|column| !shape.options.key.contains(column)).collect();
    let fetched = [&values[..], &[shape.slot()]].concat();
    let mut search = Search::new(shape, &keys, &shape.schema, &fetched, groups.len());
    let probes =
        (0..).zip(&groups).map(|(answer, group)| Probe { key: group.start as u32, answer, commit: CommitId::LATEST });
    search.epoch(runs, probes.collect())?;
    let stored = search.finish()?;

    let mut mergers = Vec::new();
    for (column, stored) in values.iter().zip(&stored.columns) {
        let both = concat(&[stored, &records[*column]])?;
        mergers.push(merger(shape.options.rules[*column], &shape.table.columns[*column].kind, both)?);
    }
    let mut skipped = Vec::new();
    let versions = apply(&groups, &commits, &mut mergers, |record, column| {
        let column = &shape.table.columns[values[column]];
        skipped.push(chunk.skip(
            shape,
            sorted.value(record) as usize,
            format!("the sum in column {} overflows {}", column.name, column.kind),
        ));
    });
    let merged = mergers.into_iter().map(|merger| merger.finish()).collect::<Result<Vec<_>>>()?;
    let changed = changed(&versions, &merged, &stored)?;
    let versions: Vec<Version> = changed.values().set_indices().map(|index| versions[index]).collect();

    let firsts =
        UInt32Array::from_iter_values(versions.iter().map(|version| groups[version.group as usize].start as u32));
    let mut merged = merged.iter();
    let mut columns = Vec::new();
    for (index, column) in records.iter().enumerate() {
        columns.push(match values.contains(&index).then(|| merged.next()).flatten() {
            Some(values) => filter(values, &changed)?,
            None => take(column, &firsts, None)?,
        });
    }
    let slots = stored.columns[values.len()].as_primitive::<Int64Type>();
    let Some((span, hidden)) = hidden_columns(&versions, slots, slot_end) else {
        return Ok(Merged { run: None, skipped, slot_end });
    };
    columns.extend(hidden);
    let run = Run::in_memory(shape, span, RecordBatch::try_new(shape.schema.clone(), columns)?)?;
    Ok(Merged { run: Some(run), skipped, slot_end: span.slot_end })
}

#[derive(Clone, Copy)]
struct Version {
    /// Which of the chunk's keys.
    group: u32,
    commit: i64,
}

/// Feeds each key's records to the mergers, and has them keep the row after each commit.
fn apply(
    groups: &[Range<usize>],
    commits: &[i64],
    mergers: &mut [Box<dyn Merger>],
    mut refuse: impl FnMut(usize, usize),
) -> Vec<Version> {
    let mut versions = Vec::with_capacity(groups.len());
    for (group, records) in groups.iter().enumerate() {
        mergers.iter_mut().for_each(|merger| merger.start(group));
        let mut is_touched = false;
        for record in records.clone() {
            // The mergers' arrays hold each key's stored value, and then the records.
            let row = groups.len() + record;
            match mergers.iter().position(|merger| !merger.accepts(row)) {
                Some(column) => refuse(record, column),
                None => {
                    mergers.iter_mut().for_each(|merger| merger.apply(row));
                    is_touched = true;
                }
            }
            let ends_commit = record + 1 == records.end || commits[record + 1] != commits[record];
            if ends_commit && std::mem::take(&mut is_touched) {
                mergers.iter_mut().for_each(|merger| merger.keep());
                versions.push(Version { group: group as u32, commit: commits[record] });
            }
        }
    }
    versions
}

/// Which versions differ from the one before.
fn changed(versions: &[Version], merged: &[ArrayRef], stored: &Found) -> Result<BooleanArray> {
    let comparators = |earlier: &[ArrayRef]| -> Result<Vec<DynComparator>> {
        merged.iter().zip(earlier).map(|(new, old)| Ok(make_comparator(new, old, SortOptions::default())?)).collect()
    };
    let (with_stored, with_merged) = (comparators(&stored.columns)?, comparators(merged)?);
    let differs = |comparators: &[DynComparator], new, old| comparators.iter().any(|compare| compare(new, old).is_ne());
    let changed = versions.iter().enumerate().map(|(index, version)| {
        let group = version.group as usize;
        if index > 0 && versions[index - 1].group == version.group {
            differs(&with_merged, index, index - 1)
        } else {
            !stored.matched.value(group) || differs(&with_stored, index, group)
        }
    });
    Ok(BooleanArray::new(changed.collect(), None))
}

fn hidden_columns(
    versions: &[Version],
    stored_slots: &Int64Array,
    mut slot_end: usize,
) -> Option<(Span, [ArrayRef; 3])> {
    let since: Vec<i64> = versions.iter().map(|version| version.commit).collect();
    let (first, last) = (*since.iter().min()?, *since.iter().max()?);
    let (mut until, mut slots, mut keys) = (Vec::with_capacity(since.len()), Vec::with_capacity(since.len()), 0);
    for versions in versions.chunk_by(|a, b| a.group == b.group) {
        let group = versions[0].group as usize;
        let slot = if stored_slots.is_valid(group) {
            stored_slots.value(group)
        } else {
            slot_end += 1;
            slot_end as i64 - 1
        };
        until.extend(versions[1..].iter().map(|next| next.commit).chain([last + 1]));
        slots.resize(until.len(), slot);
        keys += 1;
    }
    let span = Span { first_commit: CommitId(first), last_commit: CommitId(last), rows: since.len(), keys, slot_end };
    Some((span, [since, until, slots].map(|values| Arc::new(Int64Array::from(values)) as ArrayRef)))
}

/// The running value of one column. Arguments are rows of the array that it was made with.
trait Merger {
    /// Begins a key from its stored value, which is NULL if the key is new.
    fn start(&mut self, row: usize);
    fn accepts(&self, _row: usize) -> bool {
        true
    }
    fn apply(&mut self, row: usize);
    /// Adds the running value to the output.
    fn keep(&mut self);
    fn finish(self: Box<Self>) -> Result<ArrayRef>;
}

fn merger(rule: Rule, kind: &ColumnType, values: ArrayRef) -> Result<Box<dyn Merger>> {
    let comparing =
        |wins| Ok::<_, crate::Error>(Some((make_comparator(&values, &values, SortOptions::default())?, wins)));
    let contest = match (rule, kind) {
        (Rule::Sum, ColumnType::Decimal { precision, .. }) => {
            let limit = 10_u128.pow(u32::from(*precision));
            let add = move |a: i128, b| a.checked_add(b).filter(|sum| sum.unsigned_abs() < limit);
            return Ok(Sum::<Decimal128Type, _>::boxed(&values, add));
        }
        (Rule::Sum, ColumnType::Double) => return Ok(Sum::<Float64Type, _>::boxed(&values, |a, b| Some(a + b))),
        (Rule::Sum, _) => return Ok(Sum::<Int64Type, _>::boxed(&values, i64::checked_add)),
        (Rule::Min, _) => comparing(Ordering::Less)?,
        (Rule::Max, _) => comparing(Ordering::Greater)?,
        (Rule::Last | Rule::LastNonNull, _) => None,
    };
    let ignored = values.logical_nulls().filter(|_| rule != Rule::Last);
    Ok(Box::new(Choose { values, ignored, contest, chosen: 0, kept: Vec::new() }))
}

/// A rule whose result is one of its inputs, so that only an index needs to be tracked.
struct Choose {
    values: ArrayRef,
    /// The NULLs, if the rule passes over them.
    ignored: Option<NullBuffer>,
    /// How a value must compare with the chosen one to replace it. `None` if any will do.
    contest: Option<(DynComparator, Ordering)>,
    chosen: usize,
    kept: Vec<u32>,
}

impl Merger for Choose {
    fn start(&mut self, row: usize) {
        self.chosen = row;
    }

    fn apply(&mut self, row: usize) {
        let is_ignored = |row| self.ignored.as_ref().is_some_and(|nulls| nulls.is_null(row));
        let wins =
            |(compare, wins): &(DynComparator, Ordering)| is_ignored(self.chosen) || compare(row, self.chosen) == *wins;
        if !is_ignored(row) && self.contest.as_ref().is_none_or(wins) {
            self.chosen = row;
        }
    }

    fn keep(&mut self) {
        self.kept.push(self.chosen as u32);
    }

    fn finish(self: Box<Self>) -> Result<ArrayRef> {
        Ok(take(&self.values, &UInt32Array::from(self.kept), None)?)
    }
}

struct Sum<T: ArrowPrimitiveType, F> {
    values: PrimitiveArray<T>,
    /// `None` on overflow.
    add: F,
    total: Option<T::Native>,
    kept: PrimitiveBuilder<T>,
}

impl<T: ArrowPrimitiveType, F: Fn(T::Native, T::Native) -> Option<T::Native> + 'static> Sum<T, F> {
    fn boxed(values: &ArrayRef, add: F) -> Box<dyn Merger> {
        let kept = PrimitiveBuilder::new().with_data_type(values.data_type().clone());
        Box::new(Self { values: values.as_primitive::<T>().clone(), add, total: None, kept })
    }

    fn value(&self, row: usize) -> Option<T::Native> {
        self.values.is_valid(row).then(|| self.values.value(row))
    }
}

impl<T: ArrowPrimitiveType, F: Fn(T::Native, T::Native) -> Option<T::Native> + 'static> Merger for Sum<T, F> {
    fn start(&mut self, row: usize) {
        self.total = self.value(row);
    }

    fn accepts(&self, row: usize) -> bool {
        self.total.zip(self.value(row)).is_none_or(|(total, value)| (self.add)(total, value).is_some())
    }

    fn apply(&mut self, row: usize) {
        self.total = match (self.total, self.value(row)) {
            (Some(total), Some(value)) => (self.add)(total, value),
            (total, value) => total.or(value),
        };
    }

    fn keep(&mut self) {
        self.kept.append_option(self.total);
    }

    fn finish(mut self: Box<Self>) -> Result<ArrayRef> {
        Ok(Arc::new(self.kept.finish()))
    }
}
