//! What a record does to its key's row: row kinds, sequences, removal and each column's function.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanBuilder, DynComparator, StringArray, UInt8Array, make_comparator};
use arrow::compute::SortOptions;

use super::functions::{Merger, Step, merger};
use crate::definitions::merge_options::{Function, OnRetraction, Rule};
use crate::model::error::{Error, Result};
use crate::state::runs::shape::Shape;

pub(crate) const ADD: u8 = 0;
const UPDATE_BEFORE: u8 = 1;
pub(crate) const DELETE: u8 = 2;

/// Row kinds in the form that `RowMerger::record` takes.
pub(crate) fn parse_kinds(kinds: &StringArray) -> Result<ArrayRef> {
    let parse = |kind: Option<&str>| match kind {
        Some("+I" | "+U" | "+i" | "+u") => Ok(ADD),
        Some("-U" | "-u") => Ok(UPDATE_BEFORE),
        Some("-D" | "-d") => Ok(DELETE),
        _ => Err(Error::invalid("its row kind is not +I, -U, +U or -D")),
    };
    Ok(Arc::new(UInt8Array::from(kinds.iter().map(parse).collect::<Result<Vec<_>>>()?)))
}

/// The highest value met of some columns, compared in turn, with NULL lowest.
struct Sequence {
    comparators: Vec<DynComparator>,
    highest: usize,
}

impl Sequence {
    fn new<'a>(columns: impl Iterator<Item = &'a ArrayRef>) -> Result<Self> {
        let comparators = columns.map(|values| make_comparator(values, values, SortOptions::default()));
        Ok(Self { comparators: comparators.collect::<Result<_, _>>()?, highest: 0 })
    }

    fn is_below(&self, row: usize, other: usize) -> bool {
        self.comparators
            .iter()
            .map(|compare| compare(row, other))
            .find(|order| order.is_ne())
            .is_some_and(|order| order.is_lt())
    }
}

struct ColumnMerger<'a> {
    name: &'a str,
    rule: &'a Rule,
    merger: Box<dyn Merger>,
}

/// The running row of one key at a time.
pub(crate) struct RowMerger<'a> {
    shape: &'a Shape,
    columns: Vec<ColumnMerger<'a>>,
    sequences: Vec<Sequence>,
    /// The sequence at which the row was last removed. Records below it are ignored for good.
    floor: Sequence,
    floor_columns: Vec<Box<dyn Merger>>,
    null_row: usize,
    pub is_present: bool,
    kept_presence: BooleanBuilder,
    /// For the record at hand, each sequence's step, or `None` if it is left alone.
    steps: Vec<Option<Step>>,
}

impl<'a> RowMerger<'a> {
    /// `arrays` has one array for each of `shape.merged_columns()`: the stored values, the records' values, and a NULL.
    pub(crate) fn new(shape: &'a Shape, arrays: &[ArrayRef], null_row: usize) -> Result<Self> {
        let (merged, options) = (shape.merged_columns(), &shape.options);
        let array_of = |column: &usize| &arrays[merged.partition_point(|other| other < column)];
        let (mut columns, mut floor_columns) = (Vec::new(), Vec::new());
        for (index, values) in merged.iter().zip(arrays) {
            let column = &shape.columns[*index];
            match options.rules.get(*index) {
                Some(rule) => columns.push(ColumnMerger {
                    name: &column.name,
                    rule,
                    merger: merger(&rule.function, &column.kind, values.clone())?,
                }),
                None => floor_columns.push(merger(&Function::Last, &column.kind, values.clone())?),
            }
        }
        Ok(Self {
            shape,
            sequences: options
                .sequences
                .iter()
                .map(|columns| Sequence::new(columns.iter().map(array_of)))
                .collect::<Result<_>>()?,
            floor: Sequence::new(arrays[columns.len()..].iter())?,
            columns,
            floor_columns,
            null_row,
            is_present: false,
            kept_presence: BooleanBuilder::new(),
            steps: Vec::new(),
        })
    }

    /// Begins a key from its stored row.
    pub(crate) fn start(&mut self, row: usize, is_present: bool) {
        self.set_values(row, is_present);
        self.set_floor(row);
    }

    fn set_values(&mut self, row: usize, is_present: bool) {
        self.columns.iter_mut().for_each(|column| column.merger.start(row));
        self.sequences.iter_mut().for_each(|sequence| sequence.highest = row);
        self.is_present = is_present;
    }

    fn set_floor(&mut self, row: usize) {
        self.floor_columns.iter_mut().for_each(|column| column.start(row));
        self.floor.highest = row;
    }

    /// Merges a record. If that cannot be done, says why and leaves the row as it was.
    pub(crate) fn record(&mut self, row: usize, kind: Option<u8>) -> Result<(), String> {
        let options = &self.shape.options;
        let retraction = match kind {
            Some(UPDATE_BEFORE) => Some(options.on_update_before),
            Some(DELETE) => Some(options.on_delete),
            _ => None,
        };
        match retraction {
            Some(OnRetraction::Refuse) => Err("this merge engine cannot take a retraction".to_owned()),
            Some(OnRetraction::Ignore) => Ok(()),
            _ if self.floor.is_below(row, self.floor.highest) => Ok(()),
            Some(OnRetraction::RemoveRow) => {
                if !self.sequences.iter().any(|sequence| sequence.is_below(row, sequence.highest)) {
                    self.set_values(self.null_row, false);
                    self.set_floor(row);
                }
                Ok(())
            }
            Some(OnRetraction::RetractColumns) | None => self.merge_columns(row, retraction.is_some()),
        }
    }

    fn merge_columns(&mut self, row: usize, is_retraction: bool) -> Result<(), String> {
        let (has_groups, null_row) = (self.shape.options.has_groups, self.null_row);
        let whole_row = Step { is_retraction, is_late: false, is_first: !self.is_present };
        self.steps.clear();
        self.steps.extend(self.sequences.iter().map(|sequence| {
            let (is_null, is_late) =
                (|row| !sequence.is_below(null_row, row), sequence.is_below(row, sequence.highest));
            match has_groups {
                true => (!is_null(row)).then(|| Step { is_retraction, is_late, is_first: is_null(sequence.highest) }),
                false => Some(Step { is_late, ..whole_row }),
            }
        }));
        let step_of = |rule: &Rule| {
            let step = rule.sequence.map_or(Some(whole_row), |sequence| self.steps[sequence])?;
            match rule.function {
                _ if rule.is_sequence => Some(Step { is_retraction: false, ..step }),
                _ if is_retraction && rule.ignores_retraction => None,
                // Under `sequence.field` a late record overwrites nothing, not even a first value.
                Function::First | Function::FirstNonNull if !has_groups => Some(Step { is_late: false, ..step }),
                _ => Some(step),
            }
        };
        for column in &self.columns {
            if let Some(problem) = step_of(column.rule).and_then(|step| column.merger.objection(step, row)) {
                return Err(format!("column {} {problem}", column.name));
            }
        }
        for column in &mut self.columns {
            step_of(column.rule).into_iter().for_each(|step| column.merger.apply(step, row));
        }
        for (sequence, step) in self.sequences.iter_mut().zip(&self.steps) {
            if step.is_some_and(|step| !step.is_late) {
                sequence.highest = row;
            }
        }
        // A group's retraction leaves a row as present or absent as it was.
        self.is_present |= !(is_retraction && has_groups);
        Ok(())
    }

    /// Adds the running row to the output.
    pub(crate) fn keep(&mut self) {
        self.columns.iter_mut().for_each(|column| column.merger.keep());
        self.floor_columns.iter_mut().for_each(|column| column.keep());
        self.kept_presence.append_option(self.is_present.then_some(true));
    }

    /// The kept rows: each of `shape.merged_columns()`, and then whether the row is present.
    pub(crate) fn finish(mut self) -> Result<Vec<ArrayRef>> {
        let presence: Arc<dyn Array> = Arc::new(self.kept_presence.finish());
        let mergers = self.columns.into_iter().map(|column| column.merger).chain(self.floor_columns);
        mergers.map(|merger| merger.finish()).chain([Ok(presence)]).collect()
    }
}
