//! Turns versions into changes: for each commit and key, the whole row before and after.
//!
//! A batch of changes has the wanted columns, then each row's kind and its commit. Changes come
//! here in the order of their keys. It all blocks.
//!
//! Changes are not stored. They come out in key order, which Paimon needs, and `change_stream` sorts them by commit.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, DynComparator, Int8Array, Int64Array, RecordBatch, UInt32Array, make_comparator, new_null_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{SortOptions, can_cast_types, cast, take_arrays};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};

use super::History;
use super::versions::Window;
use crate::definitions::merge_options::KIND_COLUMN;
use crate::disk::shared_file::BytesRead;
use crate::model::column::{COMMIT, Column, ColumnType};
use crate::model::error::Result;
use crate::model::ids::{CommitId, FieldId};
use crate::state::runs::Run;
use crate::state::runs::lookup::pick;
use crate::state::runs::shape::numbers;
use crate::state::runs::sorted::{Batches, SortKey, last_of_each_key, map, map_in_parts, map_with_next, merge};

/// Row kinds, by Paimon's numbers for them.
pub(crate) const KIND_NAMES: [&str; 4] = ["+I", "-U", "+U", "-D"];
pub(crate) const INSERT: i8 = 0;
pub(crate) const UPDATE_BEFORE: i8 = 1;
pub(crate) const UPDATE_AFTER: i8 = 2;
pub(crate) const DELETE: i8 = 3;

/// An extra column that a reader can ask for: the row's key as bytes, under the definition that the row belongs to.
pub const ROW_KEY_COLUMN: &str = "_version_key";

pub(crate) fn row_key_column() -> Column {
    let name = ROW_KEY_COLUMN.to_owned();
    Column { id: FieldId(0), stored_name: name.clone(), name, kind: ColumnType::Binary, nullable: true }
}

/// Commits whose changes can be read in one pass.
pub(crate) struct Stretch {
    pub window: Window,
    /// The definition that holds at its end.
    pub history: Arc<History>,
    pub from: Origin,
}

/// What the changes of a stretch are worked out from.
pub(crate) enum Origin {
    /// The runs of one epoch.
    Versions(Vec<Arc<Run>>),
    /// The previous definition. The stretch is the one commit that replaced it. For a revert, it is the same one.
    Replaced(Arc<History>),
}

/// Rows with all the columns of one definition.
struct Side<'a> {
    history: &'a History,
    columns: Vec<ArrayRef>,
    present: BooleanBuffer,
}

pub(crate) fn changes_schema(wanted: &[Column]) -> SchemaRef {
    let columns = wanted.iter().map(|column| column.field().with_nullable(true));
    let added = [Field::new(KIND_COLUMN, DataType::Int8, false), Field::new(COMMIT, DataType::Int64, false)];
    Arc::new(Schema::new(columns.chain(added).collect::<Fields>()))
}

impl Stretch {
    /// The stretch's changes, in key order. If `keys` are given, the changes of other keys may be missing or wrong.
    pub(crate) fn changes(&self, wanted: &[Column], keys: Option<&[ArrayRef]>) -> Result<Batches> {
        let (history, wanted) = (self.history.clone(), wanted.to_vec());
        match &self.from {
            Origin::Versions(runs) => {
                let versions = history.versions(runs, self.window, keys)?;
                Ok(map_in_parts(versions, history.context.limits.step_bytes_max, move |batch| {
                    of_versions(&history, batch, &wanted)
                }))
            }
            Origin::Replaced(old) if old.table().has_key_of(history.table()) => {
                difference(old.clone(), history, self.window.through, wanted)
            }
            Origin::Replaced(old) => {
                let commit = self.window.through;
                let removed = all_rows(old.clone(), commit.previous(), DELETE, commit, wanted.clone())?;
                Ok(Box::new(removed.chain(all_rows(history, commit, INSERT, commit, wanted)?)))
            }
        }
    }
}

/// The rows at the commit `at`, each as a change of one kind in `commit`.
pub(crate) fn all_rows(
    history: Arc<History>,
    at: CommitId,
    kind: i8,
    commit: CommitId,
    wanted: Vec<Column>,
) -> Result<Batches> {
    let schema = changes_schema(&wanted);
    Ok(map(history.rows_at(at)?, move |batch| {
        let mut columns = history.adapt(batch.columns(), &wanted)?;
        columns.push(Arc::new(Int8Array::from_value(kind, batch.num_rows())));
        columns.push(Arc::new(Int64Array::from_value(commit.0, batch.num_rows())));
        Ok(RecordBatch::try_new(schema.clone(), columns)?)
    }))
}

fn of_versions(history: &History, batch: &RecordBatch, wanted: &[Column]) -> Result<RecordBatch> {
    let (shape, rows) = (&history.shape, batch.num_rows());
    let (commits, slots) = (numbers(batch, shape.since()), numbers(batch, shape.slot()));
    let after = Side {
        history,
        columns: batch.columns()[..history.table().columns.len()].to_vec(),
        present: BooleanBuffer::collect_bool(rows, |row| shape.present.is_none_or(|at| batch.column(at).is_valid(row))),
    };

    // The version before each one is the row above it, if that has the same key. Otherwise it has to be looked up.
    let (mut firsts, mut picks) = (Vec::new(), Vec::with_capacity(rows));
    for row in 0..rows {
        if row > 0 && slots[row - 1] == slots[row] {
            picks.push((0, row - 1));
        } else {
            picks.push((1, firsts.len()));
            firsts.push(row as u32);
        }
    }
    let earlier: Vec<CommitId> = firsts.iter().map(|row| CommitId(commits[*row as usize] - 1)).collect();
    let keys = take_arrays(&shape.key.columns(batch.columns()), &UInt32Array::from(firsts), None)?;
    let found = Side::look_up(history, &keys, &earlier)?;
    let columns = after.columns.iter().zip(found.columns).map(|(above, found)| pick(&[above.clone(), found], &picks));
    let present = picks.iter().map(|(source, row)| [&after.present, &found.present][*source].value(*row));
    let before = Side { history, present: present.collect(), columns: columns.collect::<Result<_>>()? };
    between(&before, &after, commits, wanted)
}

/// What replacing a definition changes, found by looking each key of either up in both.
fn difference(old: Arc<History>, new: Arc<History>, commit: CommitId, wanted: Vec<Column>) -> Result<Batches> {
    let schema = Arc::new(new.shape.schema.project(&new.shape.options.key)?);
    let keys_of = |history: &History, at: CommitId| -> Result<Batches> {
        let (key, schema) = (history.shape.key.clone(), schema.clone());
        Ok(map(history.rows_at(at)?, move |rows| {
            Ok(RecordBatch::try_new(schema.clone(), key.columns(rows.columns()))?)
        }))
    };
    let key = SortKey::new(&schema, (0..schema.fields().len()).collect())?;
    let both = merge(vec![keys_of(&old, commit.previous())?, keys_of(&new, commit)?], key.clone())?;
    let keys = map_with_next(both, move |keys, next| last_of_each_key(&key, &keys, next.as_ref()));
    Ok(map_in_parts(keys, new.context.limits.step_bytes_max, move |keys| {
        let before = Side::look_up(&old, keys.columns(), &vec![commit.previous(); keys.num_rows()])?;
        let after = Side::look_up(&new, keys.columns(), &vec![commit; keys.num_rows()])?;
        between(&before, &after, &vec![commit.0; keys.num_rows()], &wanted)
    }))
}

impl<'a> Side<'a> {
    fn look_up(history: &'a History, keys: &[ArrayRef], commits: &[CommitId]) -> Result<Self> {
        let columns: Vec<usize> = (0..history.table().columns.len()).collect();
        let found = history.lookup_as(&history.shape.schema, keys, commits, &columns, &BytesRead::default())?;
        Ok(Self { history, columns: found.columns, present: found.matched.values().clone() })
    }
}

/// Whether a row changed is decided by all of its columns, so that every reader sees the same changes.
fn between(before: &Side, after: &Side, commits: &[i64], wanted: &[Column]) -> Result<RecordBatch> {
    let comparators = after.history.table().columns.iter().zip(&after.columns).map(|(column, new)| {
        let old = before.history.table().column_index(&column.name).map(|index| before.columns[index].clone());
        Ok::<DynComparator, crate::model::error::Error>(match old {
            Some(old) if old.data_type() == new.data_type() => make_comparator(&old, new, SortOptions::default())?,
            old => {
                let new = new.clone();
                Box::new(move |row, _| {
                    (new.is_valid(row) || old.as_ref().is_some_and(|old| old.is_valid(row))).cmp(&false)
                })
            }
        })
    });
    let mut comparators = comparators.collect::<Result<Vec<_>>>()?;
    for (column, old) in before.history.table().columns.iter().zip(before.columns.iter().cloned()) {
        if after.history.table().column_index(&column.name).is_none() {
            comparators.push(Box::new(move |row, _| old.is_valid(row).cmp(&false)));
        }
    }

    let (mut kinds, mut picks) = (Vec::new(), Vec::new());
    for row in 0..commits.len() {
        let made: &[i8] = match (before.present.value(row), after.present.value(row)) {
            (false, true) => &[INSERT],
            (true, false) => &[DELETE],
            (true, true) if comparators.iter().any(|compare| compare(row, row).is_ne()) => {
                &[UPDATE_BEFORE, UPDATE_AFTER]
            }
            _ => &[],
        };
        kinds.extend_from_slice(made);
        picks.extend(made.iter().map(|kind| (usize::from(matches!(*kind, INSERT | UPDATE_AFTER)), row)));
    }
    let sides =
        before.history.adapt(&before.columns, wanted)?.into_iter().zip(after.history.adapt(&after.columns, wanted)?);
    let mut columns = sides.map(|(old, new)| pick(&[old, new], &picks)).collect::<Result<Vec<_>>>()?;
    columns.push(Arc::new(Int8Array::from(kinds)));
    columns.push(Arc::new(Int64Array::from_iter_values(picks.iter().map(|(_, row)| commits[*row]))));
    Ok(RecordBatch::try_new(changes_schema(wanted), columns)?)
}

impl History {
    /// The first stretch of a window, which must not be empty.
    pub(super) fn stretch(self: &Arc<Self>, Window { after, through }: Window) -> Result<Stretch> {
        let (layout, first, history) = (self.readable_layout()?, after.next(), self.clone());
        let (through, from) = match self.revert_after(after) {
            Some(revert) if revert == first => (first, Origin::Replaced(self.clone())),
            revert => {
                let last = layout.epoch_last_commit(first).min(revert.map_or(through, CommitId::previous));
                (through.min(last), Origin::Versions(layout.runs_at(first).to_vec()))
            }
        };
        Ok(Stretch { window: Window { after, through }, history, from })
    }

    /// Picks the `wanted` columns, which may be another definition's, from this definition's `columns` by name.
    fn adapt(&self, columns: &[ArrayRef], wanted: &[Column]) -> Result<Vec<ArrayRef>> {
        let each = wanted.iter().map(|column| {
            if column.name == ROW_KEY_COLUMN {
                let key = &self.shape.key;
                return Ok(Arc::new(key.encode(&key.columns(columns))?) as ArrayRef);
            }
            let own = self.table().column_index(&column.name).map(|index| &columns[index]);
            retyped(own, &column.kind.arrow(), columns[0].len())
        });
        each.collect()
    }
}

/// Casts the values of another definition's column to `kind`. A missing column, or a value that does not fit, gives NULL.
pub(crate) fn retyped(values: Option<&ArrayRef>, kind: &DataType, rows: usize) -> Result<ArrayRef> {
    let Some(values) = values.filter(|values| can_cast_types(values.data_type(), kind)) else {
        return Ok(new_null_array(kind, rows));
    };
    // Some casts fail in place of giving NULL, as for a map's key.
    cast(values, kind).or_else(|_| {
        let one = |row| cast(&values.slice(row, 1), kind).unwrap_or_else(|_| new_null_array(kind, 1));
        pick(&(0..rows).map(one).collect::<Vec<_>>(), &(0..rows).map(|row| (row, 0)).collect::<Vec<_>>())
    })
}
