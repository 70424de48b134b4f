//! Sorts more rows than memory holds. It blocks.

use std::fs::File;
use std::io::{BufWriter, Seek};
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use tokio_util::sync::CancellationToken;

use super::StateContext;
use crate::disk::Folder;
use crate::disk::shared_file::SharedFile;
use crate::model::batch::batch_bytes;
use crate::model::error::{Error, Result};
use crate::state::runs::sorted::{BATCH_BYTES, Batches, SortKey, generate, merge, slices};

/// What sorting needs for each row, beyond its values.
pub(super) const ROW_OVERHEAD_BYTES: usize = 48;
/// Merging holds one batch of each sorted part.
const PART_BATCH_BYTES: usize = 32 << 10;
/// Each column of a batch has a fixed cost, so a batch of many columns is larger.
const COLUMN_BYTES: usize = 512;

/// Sorted parts, one after another in a file that has no name and so cannot be left behind.
pub(crate) struct Spill {
    file: Arc<File>,
    folder: PathBuf,
    starts: Vec<u64>,
}

impl Spill {
    pub(crate) fn new(folder: &Folder) -> Result<Self> {
        let folder = folder.spill();
        let file = tempfile::tempfile_in(&folder).map_err(|cause| Error::file(&folder, cause))?;
        Ok(Self { file: Arc::new(file), folder, starts: Vec::new() })
    }

    pub(crate) fn add(&mut self, part: RecordBatch) -> Result<()> {
        let write = || -> Result<u64, Box<dyn std::error::Error>> {
            let start = self.file.as_ref().stream_position()?;
            let mut writer = StreamWriter::try_new(BufWriter::new(self.file.as_ref()), part.schema_ref())?;
            for batch in slices(part.clone(), PART_BATCH_BYTES.max(COLUMN_BYTES * part.num_columns())) {
                writer.write(&batch?)?;
            }
            writer.into_inner()?.into_inner().map_err(|cause| cause.into_error())?;
            Ok(start)
        };
        let start = write().map_err(|cause| Error::file(&self.folder, cause))?;
        self.starts.push(start);
        Ok(())
    }

    /// Rows with one key come in the order in which they were added.
    pub(crate) fn merge(self, key: SortKey) -> Result<Batches> {
        let part = |start: &u64| {
            let folder = self.folder.clone();
            let failed = move |cause: ArrowError| Error::file(&folder, cause);
            let file = SharedFile::new(self.file.clone(), u64::MAX).at(*start);
            let mut reader = StreamReader::try_new(file, None).map_err(&failed)?;
            Ok(generate(move || reader.next().transpose().map_err(&failed)))
        };
        merge(self.starts.iter().map(part).collect::<Result<_>>()?, key)
    }
}

/// A stable sort. All but a small result is read back from disk, so a slow reader holds little memory.
pub(crate) fn sort(
    batches: Batches,
    key: SortKey,
    context: &StateContext,
    stop: &CancellationToken,
) -> Result<Batches> {
    let (mut held, mut bytes, mut spilling) = (Vec::new(), 0, None);
    for batch in batches {
        if stop.is_cancelled() {
            return Err(Error::stopping());
        }
        let batch = batch?;
        bytes += batch_bytes(&batch) + batch.num_rows() * ROW_OVERHEAD_BYTES;
        held.push(batch);
        if spilling.is_none() && bytes > context.limits.small_sort_bytes_max {
            spilling = Some((context.runtime.block_on(context.large_sorts.acquire()), Spill::new(&context.folder)?));
        }
        if let Some((_, spill)) = &mut spilling
            && bytes > context.limits.sort_part_bytes
        {
            sorted(std::mem::take(&mut held), &key)?.map_or(Ok(()), |part| spill.add(part))?;
            bytes = 0;
        }
    }
    match (sorted(held, &key)?, spilling) {
        (None, None) => Ok(Box::new(std::iter::empty())),
        (Some(all), None) => Ok(slices(all, BATCH_BYTES)),
        (rest, Some((_permit, mut spill))) => {
            rest.map_or(Ok(()), |part| spill.add(part))?;
            spill.merge(key)
        }
    }
}

pub(super) fn sorted(batches: Vec<RecordBatch>, key: &SortKey) -> Result<Option<RecordBatch>> {
    let Some(first) = batches.first() else { return Ok(None) };
    let all = concat_batches(first.schema_ref(), &batches)?;
    drop(batches);
    let order = key.of(all.columns())?.sort(&(0..all.num_rows() as u32).collect::<Vec<_>>());
    Ok(Some(take_record_batch(&all, &UInt32Array::from(order))?))
}
