//! One table's rows of the transaction that is arriving, and the large values that its updates leave out.
//!
//! Such a value is taken from the last row before it with the same key: in this transaction, or else in the state table.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray, UInt32Array};
use arrow::compute::{cast, interleave, take_arrays};
use asofdb_catalog::disk::shared_file::BytesRead;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::store::Store;
use asofdb_meter::Account;
use asofdb_sql::write::followed::REMOVALS;
use tokio::task::block_in_place;

use super::connection::garbled;
use super::pgoutput::{Cell, RowChange};
use super::route::Route;
use super::shape::Shape;
use crate::sources::target::{Events, Target};

const DELETE: &str = REMOVALS[0];
/// What a hash takes in a set, with the room for it to grow.
const HASH_BYTES: usize = 32;

struct Row {
    operation: &'static str,
    cells: Vec<Cell>,
    /// The row as it was named before, if an update changed its key.
    moved_from: Option<Vec<Cell>>,
}

impl Row {
    fn before(&self) -> &[Cell] {
        self.moved_from.as_ref().unwrap_or(&self.cells)
    }
}

/// Where a value is: in a row of this transaction, or stored under the key that such a row had before.
#[derive(Clone, Copy)]
enum Origin {
    Sent(usize),
    Stored(usize),
}

/// Why rows cannot be recorded as they are.
pub(super) enum Snag {
    /// Values do not fit, and would in this shape.
    Misfit(Shape),
    /// A value that was left out is nowhere at hand.
    Unknown,
}

pub(super) struct Pending {
    pub route: Arc<Route>,
    rows: Vec<Row>,
    pub bytes: usize,
    /// Hashes of the keys of the rows that have left for the commit, or `None` once they are too many.
    gone: Option<HashSet<u64>>,
    hasher: RandomState,
}

impl Pending {
    pub(super) fn new(route: Arc<Route>) -> Self {
        Self { route, rows: Vec::new(), bytes: 0, gone: Some(HashSet::new()), hasher: RandomState::new() }
    }

    fn key<'a>(&self, cells: &'a [Cell]) -> Vec<&'a Cell> {
        self.route.shape.key.iter().map(|place| &cells[*place]).collect()
    }

    /// Gives the memory that it takes.
    pub(super) fn push(&mut self, RowChange { old, mut new, is_update }: RowChange) -> Result<usize> {
        let (width, before) = (self.route.shape.columns.len(), self.bytes);
        if old.iter().chain(&new).any(|cells| cells.len() != width) {
            return Err(garbled());
        }
        let both = new.iter_mut().flatten().zip(old.iter().flatten());
        both.filter(|(new, old)| **new == Cell::Unchanged && old.text().is_some())
            .for_each(|(new, old)| *new = old.clone());
        let moved_from = old.filter(|old| new.as_ref().is_none_or(|new| self.key(old) != self.key(new))).map(|old| {
            let cells = old.into_iter().enumerate();
            cells
                .map(|(place, cell)| if self.route.shape.key.contains(&place) { cell } else { Cell::Null })
                .collect::<Vec<_>>()
        });
        let operation = if is_update && moved_from.is_none() { "update" } else { "insert" };
        let removal = moved_from.clone().map(|cells| Row { operation: DELETE, cells, moved_from: None });
        for row in removal.into_iter().chain(new.map(|cells| Row { operation, cells, moved_from })) {
            self.bytes += size_of::<Row>()
                + row.cells.iter().map(|cell| size_of::<Cell>() + cell.text().map_or(0, <[u8]>::len)).sum::<usize>();
            self.rows.push(row);
        }
        Ok(self.bytes - before)
    }

    pub(super) fn row_count(&self) -> usize {
        self.rows.len()
    }

    /// A value that is left out is NULL here. If values do not fit, it gives the shape that would take them.
    pub(super) fn parsed(&self) -> Result<Result<Vec<ArrayRef>, Shape>> {
        self.route
            .parse(0..self.route.shape.columns.len(), |place| self.rows.iter().map(move |row| row.cells[place].text()))
    }

    pub(super) fn operations(&self) -> StringArray {
        StringArray::from_iter_values(self.rows.iter().map(|row| row.operation))
    }

    /// Forgets its rows, for a `TRUNCATE`. It is false if some have left for the commit already.
    pub(super) fn forget(&mut self) -> bool {
        (self.rows, self.bytes) = (Vec::new(), 0);
        self.gone.as_ref().is_some_and(HashSet::is_empty)
    }

    /// For each column that rows leave out, where each row's value is. `None` if one is in a row that has left.
    fn origins(&self) -> Option<Vec<(usize, Vec<Origin>)>> {
        let is_left_out = |place: &usize| self.rows.iter().any(|row| row.cells[*place] == Cell::Unchanged);
        let places = (0..self.route.shape.columns.len()).filter(is_left_out);
        let (mut all, mut last): (Vec<_>, _) = (places.map(|place| (place, Vec::new())).collect(), HashMap::new());
        let row_count = if all.is_empty() { 0 } else { self.rows.len() };
        for (number, row) in self.rows[..row_count].iter().enumerate() {
            let key = self.key(row.before());
            for (place, origins) in &mut all {
                origins.push(match (&row.cells[*place], last.get(&key)) {
                    (Cell::Unchanged, Some(earlier)) => origins[*earlier],
                    (Cell::Unchanged, None) if self.gone.as_ref()?.contains(&self.hasher.hash_one(&key)) => {
                        return None;
                    }
                    (Cell::Unchanged, None) => Origin::Stored(number),
                    _ => Origin::Sent(number),
                });
            }
            if row.operation != DELETE {
                last.insert(self.key(&row.cells), number);
            }
        }
        Some(all)
    }

    /// Some rows of `columns`, with the values that they leave out. `None` if one is not stored. It blocks.
    fn filled(
        &self,
        store: &Store,
        (columns, keys): (&[ArrayRef], &[ArrayRef]),
        origins: &[(usize, Vec<Origin>)],
        rows: Range<usize>,
    ) -> Result<Option<Vec<ArrayRef>>> {
        let mut filled: Vec<ArrayRef> = columns.iter().map(|values| values.slice(rows.start, rows.len())).collect();
        let history = self.route.history(store)?;
        for (place, origins) in origins {
            let mut wanted = Vec::new();
            let picks = origins[rows.clone()].iter().map(|origin| match origin {
                Origin::Sent(row) => (0, *row),
                Origin::Stored(row) => {
                    wanted.push(*row as u32);
                    (1, wanted.len() - 1)
                }
            });
            let picks: Vec<_> = picks.collect();
            let (commits, keys) =
                (vec![store.head().commit; wanted.len()], take_arrays(keys, &UInt32Array::from(wanted), None)?);
            let found = history.lookup(&keys, &commits, &[*place], &BytesRead::default())?;
            if found.columns[0].null_count() > 0 {
                return Ok(None);
            }
            filled[*place] =
                interleave(&[&columns[*place], &cast(&found.columns[0], self.route.kind(*place))?], &picks)?;
        }
        Ok(Some(filled))
    }

    /// Hands its rows to the commit. After a misfit it still has them. `is_last` says that no more will come.
    pub(super) async fn flush(
        &mut self,
        (target, events): (&mut Target, &mut Events),
        time: Timestamp,
        is_last: bool,
    ) -> Result<Result<(), Snag>> {
        let (route, store) = (self.route.clone(), target.store().clone());
        let (columns, origins) = match (self.parsed()?, self.origins()) {
            (Err(wider), _) => return Ok(Err(Snag::Misfit(wider))),
            (_, None) => return Ok(Err(Snag::Unknown)),
            (Ok(columns), Some(origins)) => (columns, origins),
        };
        let operations = self.operations();
        if origins.is_empty() {
            route.push((&store, events), &columns, operations, time).await?;
        } else {
            target.drain().await?;
            route.history(&store)?.reach(store.head().commit).await?;
            let keys = route
                .parse(route.shape.key.clone(), |place| self.rows.iter().map(move |row| row.before()[place].text()))?;
            let keys = keys.map_err(|_| Error::internal("A key fits its type and then does not."))?;
            // Few bytes were sent of rows that may be large, so they go in parts that halve until they fit.
            let (mut start, mut count) = (0, self.rows.len());
            while start < self.rows.len() {
                let rows = start..self.rows.len().min(start + count);
                let bytes_max = if rows.len() > 1 { store.limits().step_bytes_max } else { isize::MAX as usize };
                let fill =
                    || Account::within(bytes_max, || self.filled(&store, (&columns, &keys), &origins, rows.clone()));
                match block_in_place(fill) {
                    Some(Ok(Some(part))) => {
                        route.push((&store, events), &part, operations.slice(start, rows.len()), time).await?
                    }
                    Some(Ok(None)) => return Ok(Err(Snag::Unknown)),
                    Some(Err(error)) if error.kind() != ErrorKind::Exhausted || rows.len() == 1 => return Err(error),
                    None if rows.len() == 1 => {
                        return Err(Error::exhausted("There is no memory for a row's large values."));
                    }
                    _ => {
                        count = rows.len() / 2;
                        continue;
                    }
                }
                (start, count) = (rows.end, count + count.div_ceil(8));
            }
        }
        let rows = std::mem::take(&mut self.rows);
        if let Some(mut gone) = self.gone.take().filter(|_| !is_last) {
            gone.extend(rows.iter().map(|row| self.hasher.hash_one(self.key(&row.cells))));
            self.gone = Some(gone).filter(|gone| gone.len() * HASH_BYTES <= 4 * store.limits().source_chunk_bytes);
        }
        self.bytes = 0;
        Ok(Ok(()))
    }
}
