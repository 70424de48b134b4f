//! An open file that is read by position, so that threads can share it.

use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder};
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use super::sectors::{SECTOR_BYTES, agree};

/// Counts what lookups read from files, and so did not find in memory.
#[derive(Clone, Debug, Default)]
pub struct BytesRead(Count);

impl BytesRead {
    pub(crate) fn add(&self, bytes: u64) {
        self.0.add(bytes as usize);
    }
    /// For `EXPLAIN ANALYZE`, beside the size of the history's files.
    pub fn shown_in(metrics: &ExecutionPlanMetricsSet, partition: usize, history_bytes: u64) -> Self {
        // The partitions' values are added up.
        let once = if partition == 0 { history_bytes } else { 0 };
        MetricBuilder::new(metrics).counter("history_bytes", partition).add(once as usize);
        Self(MetricBuilder::new(metrics).counter("bytes_read", partition))
    }
}

/// An open file that several readers can read at their own offsets.
#[derive(Clone, Debug)]
pub(crate) struct SharedFile {
    file: Arc<File>,
    read: BytesRead,
    length: u64,
    offset: u64,
    /// The checksums of its sectors, which `get_bytes` checks. They may be none.
    sectors: Bytes,
    /// Its last bytes, if they were read and checked already.
    end: Bytes,
}

impl SharedFile {
    pub(crate) fn new(file: Arc<File>, length: u64) -> Self {
        Self { file, length, offset: 0, read: BytesRead::default(), sectors: Bytes::new(), end: Bytes::new() }
    }

    pub(crate) fn checked_by(self, sectors: Bytes) -> Self {
        Self { sectors, ..self }
    }

    pub(crate) fn ending_with(self, end: Bytes) -> Self {
        Self { end, ..self }
    }

    pub(crate) fn counted(&self, read: &BytesRead) -> Self {
        Self { read: read.clone(), ..self.clone() }
    }

    pub(crate) fn at(&self, offset: u64) -> Self {
        Self { offset, ..self.clone() }
    }
}

impl Length for SharedFile {
    fn len(&self) -> u64 {
        self.length
    }
}

impl Read for SharedFile {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        self.read.0.add(count);
        Ok(count)
    }
}

impl ChunkReader for SharedFile {
    type T = BufReader<Self>;

    fn get_read(&self, offset: u64) -> Result<Self::T, ParquetError> {
        Ok(BufReader::new(self.at(offset)))
    }

    fn get_bytes(&self, offset: u64, length: usize) -> Result<Bytes, ParquetError> {
        if offset.saturating_add(length as u64) > self.length {
            return Err(ParquetError::EOF("a read goes past the end".to_owned()));
        }
        if let Some(inside) = offset.checked_sub(self.length - self.end.len() as u64) {
            return Ok(self.end.slice(inside as usize..).slice(..length));
        }
        let sector = if self.sectors.is_empty() { 1 } else { SECTOR_BYTES as u64 };
        let (start, end) =
            (offset / sector * sector, (offset + length as u64).next_multiple_of(sector).min(self.length));
        let mut bytes = vec![0; (end - start) as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        self.read.0.add(bytes.len());
        if let Some(overlap) = (end + self.end.len() as u64).checked_sub(self.length) {
            bytes[(end - overlap - start) as usize..].copy_from_slice(&self.end[..overlap as usize]);
        }
        if !agree(&self.sectors, start as usize / SECTOR_BYTES, &bytes) {
            return Err(ParquetError::General("a block does not have its checksum".to_owned()));
        }
        Ok(Bytes::from(bytes).slice((offset - start) as usize..).slice(..length))
    }
}
