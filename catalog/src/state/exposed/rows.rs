//! Writes runs, and finds the places of keys in them. It blocks.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{Array, BinaryArray, RecordBatch};
use arrow::compute::cast;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection};
use parquet::errors::ParquetError;
use parquet::file::metadata::PageIndexPolicy;
use roaring::RoaringBitmap;

use super::ledger::{Run, SizedFile};
use crate::disk::Folder;
use crate::disk::file::StoredFile;
use crate::model::batch::relabel;
use crate::model::column::Column;
use crate::model::error::{Error, Result};
use crate::model::ids::Position;
use crate::model::limits::Limits;
use crate::parquet::writer::ParquetWriter;
use crate::register::append::create_writer;
use crate::register::data_file::{DataFile, Summary, stored_schema};
use crate::state::history::History;

/// A change writes its file's whole deletion vector again, which this keeps within about 128 KiB.
const FILE_ROWS_MAX: usize = 1 << 20;
/// A key is looked for among so many rows.
const BLOCK_ROWS: usize = 8192;

/// The places of rows, by the path of their file.
pub(super) type Places = BTreeMap<String, RoaringBitmap>;

pub(super) struct RunWriter<'a> {
    folder: &'a Folder,
    limits: &'a Limits,
    data_folder: String,
    columns: &'a [Column],
    open: Option<(Arc<StoredFile>, ParquetWriter, usize)>,
    written: Vec<DataFile>,
}

impl<'a> RunWriter<'a> {
    pub(super) fn new(folder: &'a Folder, limits: &'a Limits, location: &str, columns: &'a [Column]) -> Self {
        Self { folder, limits, data_folder: format!("{location}/data"), columns, open: None, written: Vec::new() }
    }

    /// Columns after the table's own are left out.
    pub(super) fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let (_, writer, rows) = match &mut self.open {
            Some(open) => open,
            None => {
                let file = self.folder.new_file(&self.data_folder, &format!("{}.parquet", uuid::Uuid::new_v4()))?;
                let writer = create_writer(&file, self.columns, self.limits)?;
                self.open.insert((file, writer, 0))
            }
        };
        writer.write(&relabel(batch.columns(), &stored_schema(self.columns), batch.num_rows())?)?;
        *rows += batch.num_rows();
        if *rows >= FILE_ROWS_MAX || writer.bytes_written() >= self.limits.file_bytes_max {
            self.close()
        } else {
            Ok(())
        }
    }

    fn close(&mut self) -> Result<()> {
        if let Some((file, writer, _)) = self.open.take() {
            let summary = Summary::of(writer.finish()?, (0, self.columns), Position::default(), Position::default())?;
            self.written.push(DataFile { file, summary });
        }
        Ok(())
    }

    /// Returns once the files are durable.
    pub(super) fn finish(mut self) -> Result<Vec<DataFile>> {
        self.close().map(|()| self.written)
    }
}

/// Each file that has been searched, and the first key of each of its blocks. Encoded keys are never stored, so they are
/// read once in each process.
#[derive(Default)]
pub(super) struct KeyIndex(HashMap<String, (Arc<StoredFile>, Vec<Vec<u8>>)>);

/// The encoded keys of some rows of a file, in blocks.
fn read_keys(
    file: &StoredFile,
    history: &History,
    rows: std::ops::Range<usize>,
) -> Result<impl Iterator<Item = Result<BinaryArray>>> {
    let (input, key) = (file.open_checked()?, &history.shape.options.key);
    let open = || -> Result<_, ParquetError> {
        let options = ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Optional);
        let builder = ParquetRecordBatchReaderBuilder::try_new_with_options(input, options)?;
        let mask = ProjectionMask::roots(builder.parquet_schema(), key.iter().copied());
        let selection = RowSelection::from_consecutive_ranges([rows.clone()].into_iter(), rows.end);
        builder.with_projection(mask).with_row_selection(selection).with_batch_size(BLOCK_ROWS).build()
    };
    Ok(open().map_err(|cause| file.error(cause))?.map(move |batch| {
        let batch = batch.map_err(|cause| file.error(cause))?;
        // The reader gives them in the table's order.
        let columns = key.iter().map(|place| {
            cast(
                batch.column(key.iter().filter(|other| *other < place).count()),
                history.shape.schema.field(*place).data_type(),
            )
        });
        history.shape.key.encode(&columns.collect::<Result<Vec<_>, _>>()?)
    }))
}

impl KeyIndex {
    pub(super) fn keep_only(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.0.retain(|path, _| is_kept(path));
    }

    pub(super) fn finder<'a>(
        &'a mut self,
        folder: &Folder,
        history: &'a History,
        runs: &'a [Run],
    ) -> Result<Finder<'a>> {
        for SizedFile { path, rows, .. } in runs.iter().flat_map(|run| &run.files).map(|own| &own.file) {
            if !self.0.contains_key(path) {
                let file = folder.inventory.holder(path).unwrap_or_else(|| folder.file(path.clone()));
                let starts = read_keys(&file, history, 0..*rows as usize)?.map(|keys| Ok(keys?.value(0).to_vec()));
                let starts = starts.collect::<Result<_>>()?;
                self.0.insert(path.clone(), (file, starts));
            }
        }
        let runs = runs.iter().rev().map(|run| (run, None)).collect();
        Ok(Finder { index: self, history, runs, found: Places::new() })
    }
}

/// The keys of one block of a run, with the number of its file and its own number there.
type Block = ((usize, usize), BinaryArray);

/// Takes keys in their order, so that each block is read at most once.
pub(super) struct Finder<'a> {
    index: &'a KeyIndex,
    history: &'a History,
    /// Newest first, each with the block that it read last.
    runs: Vec<(&'a Run, Option<Block>)>,
    pub found: Places,
}

impl Finder<'_> {
    /// Notes the place of a key's present row, which is in the newest run that has the key.
    pub(super) fn note(&mut self, key: &[u8]) -> Result<()> {
        for (run, last) in &mut self.runs {
            let indexed = |own: &SizedFile| &self.index.0[&own.path];
            let files = run.files.partition_point(|own| indexed(&own.file).1[0].as_slice() <= key);
            let Some((number, own)) = files.checked_sub(1).map(|number| (number, &run.files[number].file)) else {
                continue;
            };
            let (file, starts) = indexed(own);
            let block = starts.partition_point(|start| start.as_slice() <= key) - 1;
            let first = block * BLOCK_ROWS;
            if last.as_ref().is_none_or(|(place, _)| *place != (number, block)) {
                let keys = read_keys(file, self.history, first..(first + BLOCK_ROWS).min(own.rows as usize))?.next();
                *last = keys.transpose()?.map(|keys| ((number, block), keys));
            }
            let Some((_, keys)) = last else { continue };
            let row = crate::model::ids::partition_point(keys.len(), |row| keys.value(row) < key);
            if row < keys.len() && keys.value(row) == key {
                self.found.entry(own.path.clone()).or_default().insert((first + row) as u32);
                return Ok(());
            }
        }
        Err(Error::internal(format!("The exposed files of {} lack a row.", self.history.table().name)).into_damage())
    }
}
