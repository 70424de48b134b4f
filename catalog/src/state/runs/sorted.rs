//! Streams of sorted batches. They block.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{filter_record_batch, interleave_record_batch};
use arrow::datatypes::Schema;
use arrow::row::{RowConverter, SortField};
use asofdb_meter::Account;

use super::keys::Keys;
use crate::model::batch::batch_bytes;
use crate::model::error::{ErrorKind, Result};

pub(crate) const BATCH_ROWS_MAX: usize = 8192;
pub(crate) const BATCH_BYTES: usize = 1 << 20;
const BLOCK_START_BYTES_MAX: usize = 256;

/// Batches that are made as they are asked for. Asking may block.
pub type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// The columns that a stream is sorted by.
#[derive(Clone, Debug)]
pub(crate) struct SortKey {
    columns: Vec<usize>,
    /// `None` for one column of bytes that sort as they are.
    converter: Option<Arc<RowConverter>>,
}

impl SortKey {
    pub(crate) fn new(schema: &Schema, columns: Vec<usize>) -> Result<Self> {
        let types = columns.iter().map(|column| SortField::new(schema.field(*column).data_type().clone()));
        Ok(Self { converter: Some(Arc::new(RowConverter::new(types.collect())?)), columns })
    }

    /// For keys that are encoded already. None may begin with another.
    pub(crate) fn of_bytes(column: usize) -> Self {
        Self { columns: vec![column], converter: None }
    }

    /// Picks the key's columns from all of a row's.
    pub(crate) fn columns(&self, columns: &[ArrayRef]) -> Vec<ArrayRef> {
        self.columns.iter().map(|index| columns[*index].clone()).collect()
    }

    pub(crate) fn encode(&self, key_columns: &[ArrayRef]) -> Result<BinaryArray> {
        Ok(match &self.converter {
            Some(converter) => converter.convert_columns(key_columns)?.try_into_binary()?,
            None => key_columns[0].as_binary().clone(),
        })
    }

    /// What a file's index keeps of the first key of each block. Bytes are cut short, as they can be whole rows.
    pub(crate) fn shorten(&self, key_columns: &mut [ArrayRef]) {
        if self.converter.is_none() {
            let starts = key_columns[0].as_binary::<i32>().iter().flatten().map(block_start);
            key_columns[0] = Arc::new(BinaryArray::from_iter_values(starts));
        }
    }

    pub(crate) fn of(&self, columns: &[ArrayRef]) -> Result<Keys> {
        self.keys(&self.columns(columns))
    }

    pub(crate) fn keys(&self, key_columns: &[ArrayRef]) -> Result<Keys> {
        Keys::of_whole_numbers(key_columns).map_or_else(|| self.encode(key_columns).map(Keys::new), Ok)
    }
}

pub(crate) fn block_start(key: &[u8]) -> &[u8] {
    &key[..key.len().min(BLOCK_START_BYTES_MAX)]
}

/// The batches that `next` gives, until it gives none. Empty ones are left out.
pub(crate) fn generate(mut next: impl FnMut() -> Result<Option<RecordBatch>> + Send + 'static) -> Batches {
    let batches = std::iter::from_fn(move || next().transpose());
    Box::new(batches.filter(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0)))
}

pub(crate) fn map(
    mut batches: Batches,
    mut change: impl FnMut(RecordBatch) -> Result<RecordBatch> + Send + 'static,
) -> Batches {
    generate(move || batches.next().transpose()?.map(&mut change).transpose())
}

/// Like `map`, but `change` also sees the row that follows the batch.
pub(crate) fn map_with_next(
    batches: Batches,
    mut change: impl FnMut(RecordBatch, Option<RecordBatch>) -> Result<RecordBatch> + Send + 'static,
) -> Batches {
    let mut batches = batches.peekable();
    generate(move || {
        let Some(batch) = batches.next().transpose()? else { return Ok(None) };
        let next = batches.peek().cloned().transpose()?.map(|next| next.slice(0, 1));
        change(batch, next).map(Some)
    })
}

/// One batch, in pieces of a size that is cheap to copy.
pub(crate) fn slices(batch: RecordBatch, bytes: usize) -> Batches {
    Box::new(crate::model::batch::slices(&batch, bytes).map(Ok))
}

/// Takes a stream in parts, for work whose result can be far larger than its input.
pub(crate) struct Parts {
    batches: Batches,
    rest: Option<RecordBatch>,
    /// How many rows to try next. It halves when they take too much memory, and grows slowly while they do not.
    rows: usize,
    bytes_max: usize,
}

impl Parts {
    pub(crate) fn new(batches: Batches, bytes_max: usize) -> Self {
        Self { batches, rest: None, rows: BATCH_ROWS_MAX, bytes_max }
    }

    /// Runs `work` on the next rows. It may be stopped and run again on fewer, so it must change nothing.
    pub(crate) fn next<T>(&mut self, work: impl Fn(&RecordBatch) -> Result<T>) -> Result<Option<T>> {
        let Some(batch) = self.rest.take().map(Ok).or_else(|| self.batches.next()).transpose()? else {
            return Ok(None);
        };
        loop {
            let (rows, count) = (batch.num_rows(), self.rows.min(batch.num_rows()));
            let part = batch.slice(0, count);
            let outcome = if count > 1 { if_it_fits(self.bytes_max, || work(&part)) } else { Some(work(&part)) };
            if let Some(outcome) = outcome {
                self.rest = (count < rows).then(|| batch.slice(count, rows - count));
                self.rows = self.rows.max(count + count.div_ceil(8));
                return outcome.map(Some);
            }
            self.rows = count / 2;
        }
    }
}

/// Like `map`, in `Parts`.
pub(crate) fn map_in_parts(
    batches: Batches,
    bytes_max: usize,
    change: impl Fn(&RecordBatch) -> Result<RecordBatch> + Send + 'static,
) -> Batches {
    let mut parts = Parts::new(batches, bytes_max);
    generate(move || parts.next(&change))
}

fn row_bytes(batch: &RecordBatch) -> usize {
    (batch_bytes(batch) / batch.num_rows().max(1)).max(1)
}

pub(crate) fn keep(batch: &RecordBatch, is_kept: impl FnMut(usize) -> bool) -> Result<RecordBatch> {
    let kept = BooleanArray::new(BooleanBuffer::collect_bool(batch.num_rows(), is_kept), None);
    Ok(filter_record_batch(batch, &kept)?)
}

/// The rows of `batch` that are the last with their key. `next` is the row that follows.
pub(crate) fn last_of_each_key(key: &SortKey, batch: &RecordBatch, next: Option<&RecordBatch>) -> Result<RecordBatch> {
    let (keys, next) = (key.of(batch.columns())?, next.map(|next| key.of(next.columns())).transpose()?);
    keep(batch, |row| match row + 1 < keys.len() {
        true => keys.compare(row, &keys, row + 1).is_ne(),
        false => next.as_ref().is_none_or(|next| keys.compare(row, next, 0).is_ne()),
    })
}

/// Merges streams. Rows with one key come in the order of their streams.
pub(crate) fn merge(mut streams: Vec<Batches>, key: SortKey) -> Result<Batches> {
    if streams.len() == 1 {
        return Ok(streams.remove(0));
    }
    let mut heap = Vec::new();
    for (rank, mut batches) in streams.into_iter().enumerate() {
        if let Some(batch) = batches.next().transpose()? {
            let (keys, row_bytes) = (key.of(batch.columns())?, row_bytes(&batch));
            heap.push(Box::new(Cursor { rank, batches, batch, keys, row_bytes, row: 0, source: None }));
        }
    }
    let mut merge = Merge { key, heap };
    (0..merge.heap.len()).rev().for_each(|place| merge.sift_down(place));
    Ok(generate(move || merge.next_batch()))
}

struct Cursor {
    rank: usize,
    batches: Batches,
    batch: RecordBatch,
    keys: Keys,
    row_bytes: usize,
    row: usize,
    /// The place of `batch` among those that the next output is picked from.
    source: Option<usize>,
}

struct Merge {
    key: SortKey,
    /// A heap with the least cursor first. The cursors are boxed, as they are swapped for every row.
    #[expect(clippy::vec_box)]
    heap: Vec<Box<Cursor>>,
}

impl Merge {
    fn sift_down(&mut self, mut place: usize) {
        let precedes =
            |a: &Cursor, b: &Cursor| a.keys.compare(a.row, &b.keys, b.row).then_with(|| a.rank.cmp(&b.rank)).is_lt();
        loop {
            let mut least = place;
            for child in (2 * place + 1..self.heap.len()).take(2) {
                if precedes(&self.heap[child], &self.heap[least]) {
                    least = child;
                }
            }
            if least == place {
                return;
            }
            self.heap.swap(place, least);
            place = least;
        }
    }

    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let (mut sources, mut picks, mut bytes) = (Vec::new(), Vec::new(), 0);
        self.heap.iter_mut().for_each(|cursor| cursor.source = None);
        while picks.len() < BATCH_ROWS_MAX
            && bytes < BATCH_BYTES
            && let Some(cursor) = self.heap.first_mut()
        {
            let source = *cursor.source.get_or_insert_with(|| {
                sources.push(cursor.batch.clone());
                sources.len() - 1
            });
            picks.push((source, cursor.row));
            bytes += cursor.row_bytes;
            cursor.row += 1;
            if cursor.row == cursor.keys.len() {
                match cursor.batches.next().transpose()? {
                    Some(batch) => {
                        (cursor.keys, cursor.row_bytes) = (self.key.of(batch.columns())?, row_bytes(&batch));
                        (cursor.batch, cursor.row, cursor.source) = (batch, 0, None);
                    }
                    None => drop(self.heap.swap_remove(0)),
                }
            }
            self.sift_down(0);
        }
        if picks.is_empty() {
            return Ok(None);
        }
        Ok(Some(interleave_record_batch(&sources.iter().collect::<Vec<_>>(), &picks)?))
    }
}

/// `None` if `work` needs more than `bytes_max`. Arrow refuses an array beyond 2 GiB before it asks for the memory.
pub(crate) fn if_it_fits<T>(bytes_max: usize, work: impl FnOnce() -> Result<T>) -> Option<Result<T>> {
    Account::within(bytes_max, work)
        .filter(|outcome| !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Exhausted))
}
