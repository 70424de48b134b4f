//! Holds rows on disk as a table, so that a query gets exactly the rows whose digest was checked.

use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::error::Result;
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::{TryStreamExt, stream};
use tempfile::{NamedTempFile, TempPath};

pub(super) struct Holding {
    writer: StreamWriter<BufWriter<File>>,
    rows: HeldRows,
}

#[derive(Debug)]
struct HeldRows {
    schema: SchemaRef,
    path: TempPath,
}

impl Holding {
    pub(super) fn new(folder: &Path, schema: SchemaRef) -> Result<Self> {
        let (file, path) = NamedTempFile::with_prefix_in("reads-", folder).map_err(ArrowError::from)?.into_parts();
        Ok(Self { writer: StreamWriter::try_new_buffered(file, &schema)?, rows: HeldRows { schema, path } })
    }

    pub(super) fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        Ok(self.writer.write(&relabel(batch.columns(), &self.rows.schema, batch.num_rows())?)?)
    }

    pub(super) fn finish(mut self) -> Result<Arc<dyn TableProvider>> {
        self.writer.finish().and_then(|()| self.writer.flush())?;
        Ok(Arc::new(StreamingTable::try_new(self.rows.schema.clone(), vec![Arc::new(self.rows)])?))
    }
}

impl PartitionStream for HeldRows {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let file = File::open(&self.path).map_err(ArrowError::from);
        let reader = file.and_then(|file| StreamReader::try_new(BufReader::new(file), None));
        let batches = stream::iter([reader.map(stream::iter)]).try_flatten().err_into();
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}
