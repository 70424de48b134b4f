//! The memory of a step: sorted runs of *entries*, each the bytes of a key and a row, with a weight. It all blocks.
//!
//! A round only adds entries, so it writes without reading. A reader adds up the weights in all runs, and entries that cancel go
//! when their runs are joined. An index keeps no past: that can be derived again, and the view's own rows have theirs.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder, Int64Array, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, Fields, Int64Type};
use tokio_util::sync::CancellationToken;

use crate::disk::HISTORY;
use crate::disk::shared_file::BytesRead;
use crate::model::batch::batch_bytes;
use crate::model::column::Column;
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, partition_point};
use crate::model::table::{Table, TableKind};
use crate::state::history::StateContext;
use crate::state::runs::compact::{replace, worth_joining};
use crate::state::runs::file::Caching;
use crate::state::runs::keys::Keys;
use crate::state::runs::shape::{Shape, numbers};
use crate::state::runs::sorted::{BATCH_BYTES, BATCH_ROWS_MAX, SortKey, block_start, merge};
use crate::state::runs::writer::RunWriter;
use crate::state::runs::{Body, Run, Span};

pub(crate) type Runs = Vec<Arc<Run>>;

/// How and where the indexes of one view are kept.
pub(crate) struct Storage {
    pub(super) shape: Shape,
    context: Arc<StateContext>,
}

impl Storage {
    pub(crate) fn of(view: &Table, context: Arc<StateContext>) -> Result<Self> {
        let fields = [Field::new("entry", DataType::Binary, false), Field::new("weight", DataType::Int64, false)];
        let mut table = Table { columns: Column::from_fields(&Fields::from(fields.to_vec()))?, ..view.clone() };
        if let TableKind::State { key, options, materialized, .. } = &mut table.kind {
            (*key, *options, *materialized) = (vec!["entry".to_owned()], Default::default(), None);
        }
        Ok(Self { shape: Shape { key: SortKey::of_bytes(0), ..Shape::new(Arc::new(table))? }, context })
    }

    /// A run that is larger goes to a file.
    pub(super) fn memory_bytes_max(&self) -> usize {
        self.context.limits.recent_history_bytes_max / 8
    }

    /// Calls `visit` with every entry of the runs, in order. Equal entries come one after another.
    pub(super) fn each_entry(
        &self,
        runs: &[Arc<Run>],
        stop: &CancellationToken,
        mut visit: impl FnMut(&[u8], i64) -> Result<()>,
    ) -> Result<()> {
        let streams = runs.iter().map(|run| run.batches(&self.shape, &[0, 1])).collect::<Result<_>>()?;
        for batch in merge(streams, self.shape.key.clone())? {
            let batch = if stop.is_cancelled() { Err(Error::stopping()) } else { batch }?;
            let entries = batch.column(0).as_binary::<i32>().iter().flatten();
            entries.zip(numbers(&batch, 1)).try_for_each(|(entry, weight)| visit(entry, *weight))?;
        }
        Ok(())
    }

    /// One run in place of several, in a file if it has more than `memory_bytes_max`. `None` if all entries cancel.
    pub(super) fn join(
        &self,
        runs: &[Arc<Run>],
        memory_bytes_max: usize,
        stop: &CancellationToken,
    ) -> Result<Option<Run>> {
        let mut writer = Writer::new(self, memory_bytes_max);
        self.each_entry(runs, stop, |entry, weight| writer.add(entry, &[], weight))?;
        writer.finish()
    }
}

/// Makes a run of entries that come in order.
pub(super) struct Writer<'a> {
    storage: &'a Storage,
    memory_bytes_max: usize,
    /// The newest entry, which the next may add to.
    last: (Vec<u8>, i64),
    entries: BinaryBuilder,
    weights: Vec<i64>,
    held: (Vec<RecordBatch>, usize),
    file: Option<RunWriter>,
    rows: usize,
}

impl<'a> Writer<'a> {
    pub(super) fn new(storage: &'a Storage, memory_bytes_max: usize) -> Self {
        let (last, weights, held) = Default::default();
        Self {
            storage,
            memory_bytes_max,
            last,
            entries: BinaryBuilder::with_capacity(0, 0),
            weights,
            held,
            file: None,
            rows: 0,
        }
    }

    pub(super) fn add(&mut self, key: &[u8], row: &[u8], weight: i64) -> Result<()> {
        if self.last.0.split_at_checked(key.len()) != Some((key, row)) {
            self.end_entry()?;
            self.last.0.extend_from_slice(key);
            self.last.0.extend_from_slice(row);
        }
        self.last.1 += weight;
        Ok(())
    }

    fn end_entry(&mut self) -> Result<()> {
        if self.last.1 != 0 {
            self.entries.append_value(&self.last.0);
            self.weights.push(std::mem::take(&mut self.last.1));
        }
        self.last.0.clear();
        let is_full = self.weights.len() >= BATCH_ROWS_MAX || self.entries.values_slice().len() >= BATCH_BYTES;
        if is_full { self.end_batch() } else { Ok(()) }
    }

    fn end_batch(&mut self) -> Result<()> {
        let (Storage { shape, context }, count) = (self.storage, self.weights.len());
        if count == 0 {
            return Ok(());
        }
        let unused: ArrayRef = Arc::new(Int64Array::from_value(0, count));
        let own: [ArrayRef; 2] =
            [Arc::new(self.entries.finish()), Arc::new(Int64Array::from(std::mem::take(&mut self.weights)))];
        let batch =
            RecordBatch::try_new(shape.schema.clone(), [&own[..], &[unused.clone(), unused.clone(), unused]].concat())?;
        self.rows += count;
        self.held.1 += batch_bytes(&batch);
        self.held.0.push(batch);
        if self.file.is_none() && self.held.1 > self.memory_bytes_max {
            let name = format!("{}-step-{}.parquet", shape.table.folder_name(), uuid::Uuid::new_v4());
            self.file = Some(RunWriter::create(context.folder.new_file(HISTORY, &name)?, shape, &context.limits)?);
        }
        let Some(file) = &mut self.file else { return Ok(()) };
        self.held.0.drain(..).try_for_each(|batch| file.write(&batch))
    }

    pub(super) fn finish(mut self) -> Result<Option<Run>> {
        self.end_entry().and_then(|()| self.end_batch())?;
        let (Storage { shape, context }, rows) = (self.storage, self.rows);
        let span = Span { first_commit: CommitId(0), last_commit: CommitId(0), rows, keys: rows, slot_end: 0 };
        Ok(match self.file {
            _ if rows == 0 => None,
            Some(file) => Some(Run::in_file(span, file.finish(context.cache.clone())?)),
            None => Some(Run::in_memory(shape, span, concat_batches(&shape.schema, &self.held.0)?)?),
        })
    }
}

/// A place in one run. It only moves forward.
struct Cursor {
    run: Arc<Run>,
    /// Of a file: the first entry of each block, and the block to read next.
    blocks: Option<(Arc<crate::state::runs::Index>, usize)>,
    entries: BinaryArray,
    weights: Int64Array,
    row: usize,
}

impl Cursor {
    fn new(run: &Arc<Run>, shape: &Shape) -> Result<Self> {
        let (blocks, entries, weights) = match &run.body {
            Body::Memory { batch, .. } => {
                (None, batch.column(0).as_binary().clone(), batch.column(1).as_primitive().clone())
            }
            Body::File(file) => (
                Some((file.block_starts(shape, &BytesRead::default())?, 0)),
                BinaryArray::new_null(0),
                Int64Array::new_null(0),
            ),
        };
        Ok(Self { run: run.clone(), blocks, entries, weights, row: 0 })
    }

    fn entry(&self) -> Option<&[u8]> {
        (self.row < self.entries.len()).then(|| self.entries.value(self.row))
    }

    /// Once it has passed its block, reads the next one that can have `key`.
    fn read_on(&mut self, key: Option<&[u8]>, shape: &Shape) -> Result<bool> {
        let (Some((starts, next)), Some(file)) = (&mut self.blocks, self.run.file()) else { return Ok(false) };
        if self.row < self.entries.len() || *next == starts.keys.len() {
            return Ok(false);
        }
        if let Some(key) = key.map(|key| Keys::new(BinaryArray::from_iter_values([block_start(key)]))) {
            let before = partition_point(starts.keys.len(), |block| starts.keys.compare(block, &key, 0).is_lt());
            *next = before.saturating_sub(1).max(*next);
        }
        let column = |place| file.column(shape, place, (&[*next], Caching::Keep), &BytesRead::default());
        for (entries, weights) in column(0)?.into_iter().zip(column(1)?) {
            (self.entries, self.weights) = (entries.as_binary().clone(), weights.as_primitive::<Int64Type>().clone());
        }
        (self.row, *next) = (0, *next + 1);
        Ok(true)
    }

    fn seek(&mut self, key: &[u8], shape: &Shape) -> Result<()> {
        loop {
            // Keys are asked for in order, so the next is mostly near.
            let (is_before, mut step) = (|row: usize| self.entries.value(row) < key, 1);
            while self.row + step <= self.entries.len() && is_before(self.row + step - 1) {
                self.row += step;
                step *= 4;
            }
            self.row +=
                partition_point((step - 1).min(self.entries.len() - self.row), |offset| is_before(self.row + offset));
            if !self.read_on(Some(key), shape)? {
                return Ok(());
            }
        }
    }
}

/// One index during a round, which goes through its keys in order.
pub(super) struct Index<'a> {
    storage: &'a Storage,
    old: &'a [Arc<Run>],
    new: Runs,
    /// Made at the first read.
    cursors: Option<Vec<Cursor>>,
    writer: Writer<'a>,
    /// The cursors that are at the key, and the entry at hand.
    scratch: (Vec<usize>, Vec<u8>),
}

impl<'a> Index<'a> {
    pub(super) fn new(storage: &'a Storage, old: &'a [Arc<Run>]) -> Self {
        let writer = Writer::new(storage, storage.memory_bytes_max());
        Self { storage, old, new: Vec::new(), cursors: None, writer, scratch: Default::default() }
    }

    /// Visits the rows of `key` in order, with their weights, for as long as `visit` says. It does not see what was added since
    /// `seal`, and takes each key once.
    pub(super) fn each_row(&mut self, key: &[u8], mut visit: impl FnMut(&[u8], i64) -> Result<bool>) -> Result<()> {
        let (shape, (open, least)) = (&self.storage.shape, &mut self.scratch);
        let cursors = match &mut self.cursors {
            Some(cursors) => cursors,
            none => {
                none.insert(self.old.iter().chain(&self.new).map(|run| Cursor::new(run, shape)).collect::<Result<_>>()?)
            }
        };
        cursors.iter_mut().try_for_each(|cursor| cursor.seek(key, shape))?;
        open.clear();
        open.extend(0..cursors.len());
        loop {
            open.retain(|place| cursors[*place].entry().is_some_and(|entry| entry.starts_with(key)));
            let Some(entry) = open.iter().filter_map(|place| cursors[*place].entry()).min() else { return Ok(()) };
            entry.clone_into(least);
            let mut weight = 0;
            for place in open.iter() {
                let cursor = &mut cursors[*place];
                if cursor.entry() == Some(least) {
                    weight += cursor.weights.value(cursor.row);
                    cursor.row += 1;
                    cursor.read_on(None, shape)?;
                }
            }
            if weight != 0 && !visit(&least[key.len()..], weight)? {
                return Ok(());
            }
        }
    }

    /// In the order of keys, and then of rows.
    pub(super) fn add(&mut self, key: &[u8], row: &[u8], weight: i64) -> Result<()> {
        self.writer.add(key, row, weight)
    }

    /// Makes what was added readable, and lets reading and adding begin again at any key.
    pub(super) fn seal(&mut self, stop: &CancellationToken) -> Result<()> {
        let (storage, bytes_max) = (self.storage, self.storage.memory_bytes_max());
        self.new.extend(std::mem::replace(&mut self.writer, Writer::new(storage, bytes_max)).finish()?.map(Arc::new));
        self.cursors = None;
        while let Some(old) = worth_joining(&self.new).map(|stretch| self.new[stretch].to_vec()) {
            replace(&mut self.new, &old, storage.join(&old, bytes_max, stop)?);
        }
        Ok(())
    }

    /// The runs that the round has added.
    pub(super) fn finish(mut self) -> Result<Runs> {
        self.new.extend(self.writer.finish()?.map(Arc::new));
        Ok(self.new)
    }
}
