//! An open file that is read by position, so that threads can share it.

use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder};
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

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
}

impl SharedFile {
    pub(crate) fn new(file: Arc<File>, length: u64) -> Self {
        Self { file, length, offset: 0, read: BytesRead::default() }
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
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, offset)?;
        self.read.0.add(length);
        Ok(bytes.into())
    }
}
