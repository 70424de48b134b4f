//! Steps whose rows for a key are a function of all its rows, or of its first few: top-N, `min`, windows and their like.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;

use super::Operator;
use super::codec::{Codec, put_number};
use super::events::{Event, Output, consolidate};
use super::index::Index;
use crate::model::batch::relabel;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::limits::Limits;
use crate::state::history::chunk_reader::{EVENT_BYTES_MAX, guarded};

/// What keeping a row in a `Bag` takes, beyond its bytes.
const ROW_OVERHEAD_BYTES: usize = 64;

/// Rows in order, with their weights.
type Bag = BTreeMap<Rc<[u8]>, i64>;
type Rows = Vec<(Rc<[u8]>, i64)>;

/// Takes the sorted rows of one key, and gives the columns that follow the key.
pub type Function = Box<dyn Fn(&RecordBatch) -> Result<Vec<ArrayRef>> + Send + Sync>;

pub(super) enum Reduce {
    /// The rows at these places. If none is ever taken back, no others are kept.
    Top {
        places: Range<i64>,
        only_grows: bool,
    },
    Recompute(Box<Recompute>),
}

pub(super) struct Recompute {
    pub name: String,
    pub function: Function,
    /// With the key.
    pub input: (Codec, SchemaRef),
    pub result: Codec,
}

fn rows_at(bag: &Bag, places: &Range<i64>) -> Rows {
    let (mut rows, mut start) = (Vec::new(), 0_i64);
    for (row, weight) in bag.iter().filter(|(_, weight)| **weight > 0) {
        let count = start.saturating_add(*weight).min(places.end) - start.max(places.start);
        rows.extend((count > 0).then(|| (row.clone(), count)));
        start = start.saturating_add(*weight);
        if start >= places.end {
            break;
        }
    }
    rows
}

/// Visits what must be added to `old` to make `new`, in order. Both are sorted.
fn each_difference(old: &Rows, new: &Rows, mut visit: impl FnMut(&[u8], i64) -> Result<()>) -> Result<()> {
    let (mut old, mut new) = (old.iter().peekable(), new.iter().peekable());
    while let Some(row) = old.peek().into_iter().chain(new.peek()).map(|(row, _)| row).min() {
        let [before, after] = [&mut old, &mut new].map(|side| side.next_if(|own| own.0 == *row).map_or(0, |own| own.1));
        if before != after {
            visit(row, after - before)?;
        }
    }
    Ok(())
}

impl Recompute {
    fn rows(&self, key: &[u8], bag: &Bag) -> Result<Rows> {
        let rows: Vec<(Vec<u8>, i64)> = bag.iter().map(|(row, weight)| ([key, row].concat(), *weight)).collect();
        let copies = || rows.iter().flat_map(|(row, weight)| std::iter::repeat_n(&row[..], (*weight).max(0) as usize));
        let (count, (codec, schema)) = (copies().count(), &self.input);
        if count == 0 {
            return Ok(Rows::new());
        }
        let columns = (self.function)(&relabel(&codec.decode(copies())?, schema, count)?)?;
        let (given, mut bag) = (self.result.encode(&columns, columns.first().map_or(0, |own| own.len()))?, Bag::new());
        given.iter().flatten().for_each(|row| *bag.entry(row.into()).or_default() += 1);
        Ok(bag.into_iter().collect())
    }
}

impl Reduce {
    /// The key's rows, or the message of an error in their place.
    fn result(&self, key: &[u8], bag: &Bag) -> (Rows, Option<String>) {
        match self {
            Self::Top { places, .. } => (rows_at(bag, places), None),
            Self::Recompute(_) if bag.is_empty() => (Rows::new(), None),
            Self::Recompute(own) => match guarded(EVENT_BYTES_MAX, || own.rows(key, bag)) {
                Ok(rows) => (rows, None),
                Err(error) => (Rows::new(), Some(error.to_string())),
            },
        }
    }

    /// The stored rows that can matter. No more of the first can go than the events take back.
    fn stored(&self, key: &[u8], events: &[Event], index: &mut Index) -> Result<Bag> {
        let mut wanted = match self {
            Self::Top { places, .. } => {
                events.iter().fold(places.end, |end, own| end.saturating_sub(own.weight.min(0)))
            }
            Self::Recompute(_) => i64::MAX,
        };
        let (mut bag, mut bytes) = (Bag::new(), 0);
        index.each_row(key, |row, weight| {
            bytes += row.len() + ROW_OVERHEAD_BYTES;
            if bytes > Limits::ROW_BYTES_MAX * 2 {
                let message = format!(
                    "A materialized view would have to work more than {} MiB of rows out again for each change ({}). Use smaller groups or partitions.",
                    (Limits::ROW_BYTES_MAX * 2) >> 20,
                    self.describe()[0]
                );
                return Err(Error::new(ErrorKind::Stalled, message));
            }
            bag.insert(row.into(), weight);
            wanted -= weight.max(0);
            Ok(wanted > 0)
        })?;
        Ok(bag)
    }
}

impl Operator for Reduce {
    fn describe(&self) -> [String; 2] {
        match self {
            Self::Top { places, only_grows } => [
                format!("rows {} to {} in order", places.start + 1, places.end),
                if *only_grows { "those rows" } else { "all rows, in order" }.to_owned(),
            ],
            Self::Recompute(own) => [own.name.clone(), "all rows, to work out again each key that changes".to_owned()],
        }
    }

    fn apply(&self, key: &[u8], events: &mut Vec<Event>, indexes: &mut [Index], output: &mut Output) -> Result<()> {
        consolidate(events);
        if events.is_empty() {
            return Ok(());
        }
        let mut bag = self.stored(key, events, &mut indexes[0])?;
        let kept = match self {
            Self::Top { places, only_grows: true } => Some((0..places.end, rows_at(&bag, &(0..places.end)))),
            _ => events.iter().try_for_each(|event| indexes[0].add(key, event.row, event.weight)).map(|()| None)?,
        };
        events.sort_by_key(|event| event.commit);
        let mut before = self.result(key, &bag);
        for events in events.chunk_by(|one, other| one.commit == other.commit) {
            for event in events {
                let weight = bag.entry(event.row.into()).or_default();
                *weight += event.weight;
                if *weight == 0 {
                    bag.remove(event.row);
                }
            }
            let (after, commit) = (self.result(key, &bag), events[0].commit);
            each_difference(&before.0, &after.0, |row, weight| output.give(&[key, row], commit, weight))?;
            for (error, weight) in [(&before.1, -1), (&after.1, 1)].into_iter().filter(|_| before.1 != after.1) {
                error.iter().try_for_each(|message| output.fail(message, commit, weight))?;
            }
            before = after;
        }
        let Some((places, old)) = kept else { return Ok(()) };
        each_difference(&old, &rows_at(&bag, &places), |row, weight| indexes[0].add(key, row, weight))
    }
}

/// Numbers the copies of each row from 0, so that they can be told apart. The whole row is the key.
pub(super) struct Copies;

impl Operator for Copies {
    fn describe(&self) -> [String; 2] {
        ["number the equal rows", "a count for each row"].map(str::to_owned)
    }

    fn apply(&self, key: &[u8], events: &mut Vec<Event>, indexes: &mut [Index], output: &mut Output) -> Result<()> {
        consolidate(events);
        let (mut count, mut number) = (0, Vec::new());
        indexes[0].each_row(key, |_, weight| {
            count = weight;
            Ok(false)
        })?;
        for event in events.iter() {
            let [before, after] = [count, count + event.weight].map(|count: i64| count.max(0));
            for copy in before.min(after)..before.max(after) {
                number.clear();
                put_number(&mut number, Some(copy.to_be_bytes()));
                output.give(&[key, &number], event.commit, event.weight.signum())?;
            }
            count += event.weight;
            indexes[0].add(key, &[], event.weight)?;
        }
        Ok(())
    }
}
