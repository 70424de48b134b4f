//! Pairs the rows that an agent was sent with those that its read gave later.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};

use arrow::array::RecordBatch;
use arrow::compute::{SortColumn, concat_batches, lexsort_to_indices, take_record_batch};
use arrow::datatypes::Field;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::text_types::readable_rows;
use asofdb_sql::engine::bounded::Gathered;

use crate::web::values;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    Changed,
    Gone,
    New,
    Same,
}

impl Change {
    /// In the order in which they are shown.
    pub(super) const ALL: [Self; 4] = [Self::Changed, Self::Gone, Self::New, Self::Same];

    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Changed => "changed",
            Self::Gone => "gone",
            Self::New => "new",
            Self::Same => "unchanged",
        }
    }
}

/// Places in the earlier rows and in the later. What is gone, or new, lacks one.
pub(super) type Places = [Option<usize>; 2];

/// What rows were paired by, if they are not equal.
#[derive(Debug, PartialEq)]
pub(super) enum Pairing {
    Key(Vec<String>),
    /// The result has no key that is known, and these first columns tell its rows apart.
    FirstColumns(Vec<String>),
    /// There is one row on each side, such as a total.
    OnlyRow,
    Nothing,
}

pub(super) struct Column {
    pub field: Field,
    pub places: Places,
    pub has_changed: bool,
}

pub(super) struct Comparison {
    pub sides: [RecordBatch; 2],
    /// What the rows are paired by comes first, and then what has changed.
    pub columns: Vec<Column>,
    /// In the order of `Change::ALL`.
    pub rows: Vec<(Change, Places)>,
    pub pairing: Pairing,
}

/// The rows as a client gets them, in one batch. Several batches come in any order, so they are sorted, or each page of them
/// would be cut from another list.
pub(super) fn whole(gathered: &Gathered, key: &[String]) -> Result<RecordBatch> {
    let schema = gathered.batches.first().map_or(gathered.schema.clone(), RecordBatch::schema);
    let rows = readable_rows(&concat_batches(&schema, &gathered.batches)?)?;
    if gathered.batches.iter().filter(|batch| batch.num_rows() > 0).count() <= 1 {
        return Ok(rows);
    }
    let keyed = key.iter().filter_map(|name| rows.column_by_name(name));
    let columns = keyed.chain(rows.columns()).filter(|values| !values.data_type().is_null());
    let order: Vec<_> = columns.map(|values| SortColumn { values: values.clone(), options: None }).collect();
    Ok(lexsort_to_indices(&order, None).and_then(|order| take_record_batch(&rows, &order)).unwrap_or(rows))
}

/// A hash of each value's text, by side, column and row. The texts themselves would take many times the memory.
struct Marks {
    hasher: RandomState,
    sides: [Vec<Vec<u64>>; 2],
    counts: [usize; 2],
}

impl Marks {
    fn of(sides: &[RecordBatch; 2]) -> Result<Self> {
        let hasher = RandomState::new();
        let marks = |side: &RecordBatch| -> Result<Vec<Vec<u64>>> {
            let columns = side.columns().iter();
            columns.map(|column| values::texts(column)?.map(|text| Ok(hasher.hash_one(text?))).collect()).collect()
        };
        let counts = [sides[0].num_rows(), sides[1].num_rows()];
        Ok(Self { sides: [marks(&sides[0])?, marks(&sides[1])?], counts, hasher })
    }

    /// For each side, each row's values in `columns` as one number.
    fn joined(&self, columns: &[&Column]) -> [Vec<u64>; 2] {
        [0, 1].map(|side| {
            let places: Vec<usize> = columns.iter().filter_map(|column| column.places[side]).collect();
            let join = |row| {
                places.iter().fold(0, |all: u64, place| self.hasher.hash_one((all, self.sides[side][*place][row])))
            };
            (0..self.counts[side]).map(|row: usize| join(row)).collect()
        })
    }

    fn tell_rows_apart(&self, columns: &[&Column]) -> bool {
        self.joined(columns).iter().all(|keys| keys.iter().collect::<HashSet<_>>().len() == keys.len())
    }

    fn differs(&self, column: &Column, rows: [usize; 2]) -> bool {
        let [earlier, later] = [0, 1].map(|side| column.places[side].map(|place| self.sides[side][place][rows[side]]));
        earlier != later
    }
}

/// By name, since `*` may have come to mean other columns.
fn columns_of([earlier, later]: &[RecordBatch; 2]) -> Vec<Column> {
    let (earlier, later) = (earlier.schema_ref().fields(), later.schema_ref().fields());
    let place = |fields: &arrow::datatypes::Fields, name: &str| fields.find(name).map(|(place, _)| place);
    let added = later.iter().filter(|field| earlier.find(field.name()).is_none());
    let column = |field: &Field| {
        let places = [place(earlier, field.name()), place(later, field.name())];
        Column { field: field.clone(), places, has_changed: false }
    };
    earlier.iter().chain(added).map(|field| column(field)).collect()
}

/// Chooses what to pair by. No two rows of a side may share it, or one row could be shown turning into another.
fn choose<'a>(marks: &Marks, columns: &'a [Column], key: &[String]) -> (Pairing, Vec<&'a Column>) {
    let shared: Vec<&Column> = columns.iter().filter(|column| !column.places.contains(&None)).collect();
    let names = |columns: &[&Column]| columns.iter().map(|column| column.field.name().clone()).collect();
    let (keyed, others): (Vec<&Column>, Vec<&Column>) =
        shared.iter().partition(|column| key.contains(column.field.name()));
    if !keyed.is_empty() && marks.tell_rows_apart(&keyed) {
        return (Pairing::Key(names(&keyed)), keyed);
    }
    if marks.counts == [1, 1] {
        return (Pairing::OnlyRow, Vec::new());
    }
    // A part of a key still counts. More columns never tell fewer rows apart, so the fewest can be found by halving.
    let ordered = [&keyed[..], &others].concat();
    let widths: Vec<usize> = (keyed.len() + 1..ordered.len()).collect();
    match widths.get(widths.partition_point(|width| !marks.tell_rows_apart(&ordered[..*width]))) {
        Some(width) => (Pairing::FirstColumns(names(&ordered[..*width])), ordered[..*width].to_vec()),
        None => (Pairing::Nothing, shared),
    }
}

fn pair([earlier, later]: [Vec<u64>; 2]) -> Vec<Places> {
    let mut free = HashMap::<u64, VecDeque<usize>>::new();
    earlier.iter().enumerate().for_each(|(row, key)| free.entry(*key).or_default().push_back(row));
    let mut pairs: Vec<Places> = (0..earlier.len()).map(|row| [Some(row), None]).collect();
    for (row, key) in later.iter().enumerate() {
        match free.get_mut(key).and_then(VecDeque::pop_front) {
            Some(own) => pairs[own][1] = Some(row),
            None => pairs.push([None, Some(row)]),
        }
    }
    pairs
}

impl Comparison {
    /// For rows that are the same, or that have nothing to be compared with.
    pub(super) fn of_one(rows: RecordBatch) -> Self {
        let (same, sides) =
            ((0..rows.num_rows()).map(|row| (Change::Same, [Some(row); 2])).collect(), [rows.clone(), rows]);
        Self { columns: columns_of(&sides), rows: same, sides, pairing: Pairing::Nothing }
    }

    /// `key` names the columns that are keys of the read's tables or groups, as far as they are known.
    pub(super) fn of(sides: [RecordBatch; 2], key: &[String]) -> Result<Self> {
        let (marks, mut columns) = (Marks::of(&sides)?, columns_of(&sides));
        let (pairing, paired_by) = choose(&marks, &columns, key);
        let pairs = pair(marks.joined(&paired_by));
        let mut judge = |places: Places| match places {
            [Some(earlier), Some(later)] => {
                let mut change = Change::Same;
                for column in columns.iter_mut().filter(|column| marks.differs(column, [earlier, later])) {
                    (column.has_changed, change) = (true, Change::Changed);
                }
                change
            }
            [Some(_), None] => Change::Gone,
            [None, _] => Change::New,
        };
        let mut rows: Vec<_> = pairs.into_iter().map(|places| (judge(places), places)).collect();
        rows.sort_by_key(|(change, _)| *change);
        if let Pairing::Key(names) | Pairing::FirstColumns(names) = &pairing {
            columns.sort_by_key(|column| (!names.contains(column.field.name()), !column.has_changed));
        } else {
            columns.sort_by_key(|column| !column.has_changed);
        }
        Ok(Self { sides, columns, rows, pairing })
    }

    pub(super) fn rows_that(&self, change: Change) -> &[(Change, Places)] {
        let start = self.rows.partition_point(|(own, _)| *own < change);
        &self.rows[start..self.rows.partition_point(|(own, _)| *own <= change)]
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int64Array};

    use super::Change::{Changed, Gone, New, Same};
    use super::*;

    fn compared(sides: [&[[i64; 3]]; 2], key: &[&str]) -> (Pairing, Vec<(Change, Places)>) {
        let batch = |rows: &[[i64; 3]]| {
            let column =
                |place: usize| Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row[place]))) as ArrayRef;
            RecordBatch::try_from_iter([("a", column(0)), ("b", column(1)), ("c", column(2))]).unwrap()
        };
        let comparison = Comparison::of(sides.map(batch), &names(key)).unwrap();
        (comparison.pairing, comparison.rows)
    }

    fn names(names: &[&str]) -> Vec<String> {
        names.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_key_that_repeats_is_not_paired_by() {
        let rows = vec![(Changed, [Some(1), Some(0)]), (Gone, [Some(0), None])];
        for key in [&[][..], &["a"]] {
            let found = compared([&[[0, 1, 10], [0, 2, 20]], &[[0, 2, 25]]], key);
            assert_eq!(found, (Pairing::FirstColumns(names(&["a", "b"])), rows.clone()));
        }
    }

    #[test]
    fn a_lone_row_with_another_key_is_another_row() {
        let sides: [&[[i64; 3]]; 2] = [&[[5, 1, 10]], &[[5, 2, 10]]];
        assert_eq!(compared(sides, &["b"]).1, [(Gone, [Some(0), None]), (New, [None, Some(0)])]);
        assert_eq!(compared(sides, &[]), (Pairing::OnlyRow, vec![(Changed, [Some(0), Some(0)])]));
    }

    #[test]
    fn rows_that_repeat_are_counted() {
        let found = compared([&[[1, 1, 1], [1, 1, 1]], &[[1, 1, 1], [1, 1, 2]]], &[]);
        let rows = vec![(Gone, [Some(1), None]), (New, [None, Some(1)]), (Same, [Some(0), Some(0)])];
        assert_eq!(found, (Pairing::Nothing, rows));
    }
}
